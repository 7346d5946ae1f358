"""The copy in host memory from which a checkpoint is written."""

import torch

from workers.checkpoint.shards import ShardFiles


def test_a_shard_in_a_shared_block_is_copied_without_the_block(tmp_path):
    block = torch.arange(1000.0)
    staged = ShardFiles(tmp_path).stage({"shard": block[10:14]})["shard"]
    block.zero_()
    assert staged.tolist() == [10, 11, 12, 13]
    assert staged.untyped_storage().nbytes() == staged.nbytes
