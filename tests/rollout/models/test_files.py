import json
import shutil

import pytest
import torch

from config.errors import UserError
from config.schema import PolicyModelConfig
from rollout.engines.settings import EngineSettings
from rollout.engines.vllm.arguments import vllm_arguments
from rollout.models.files import model_folder, weight_files
from rollout.tokenizer import Tokenizer
from tests.support.launches import config_with, needs_vllm
from tests.support.models import BOS, EOS, architecture


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model(), tmp_path / "model")


def test_one_start_token_and_all_end_tokens(folder):
    (folder / "generation_config.json").write_text(
        json.dumps({"eos_token_id": [7, EOS], "top_k": 1})
    )
    tokenizer = Tokenizer(folder, PolicyModelConfig())
    [ids] = tokenizer.encode_rendered([tokenizer.render([{"role": "user", "content": "Hi"}])])
    assert ids.count(BOS) == 1
    assert tokenizer.decode([ids]) == ["u:Hi\na:"]
    assert tokenizer.stop_ids == (EOS, 7)


@pytest.mark.parametrize(
    ("lost", "cause"),
    [("config.json", "holds no config.json"), ("model-00002*", "some of its shards")],
)
def test_an_incomplete_folder_is_named(folder, lost, cause):
    next(folder.glob(lost)).unlink()
    with pytest.raises(UserError, match=cause):
        model_folder(str(folder), "model.path")


@needs_vllm
def test_vllm_knows_the_arguments_for_a_gpu(folder, monkeypatch):
    from vllm import EngineArgs

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    arguments = EngineArgs(
        **vllm_arguments(
            EngineSettings.of(config_with(), "vllm"),
            folder,
            architecture("llama"),
            torch.bfloat16,
            rank=2,
            ranks=4,
        )
    )
    assert (arguments.enable_sleep_mode, arguments.seed, arguments.max_model_len) == (True, 3, 1024)
    assert arguments.compilation_config.pass_config.fuse_allreduce_rms is False


def test_a_stale_index_beside_a_single_file_is_ignored(folder):
    shards = sorted(folder.glob("model-*"))
    shards[0].rename(folder / "model.safetensors")
    assert weight_files(folder) == [folder / "model.safetensors"]


def test_mistrals_own_tokenizer_file_is_left_aside(folder):
    architecture("mistral").save_pretrained(folder)
    (folder / "tekken.json").write_text("{}")
    assert "</s>" in Tokenizer(folder, PolicyModelConfig()).backend.get_added_vocab()
