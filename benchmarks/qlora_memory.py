"""The memory of the trainer's weights under LoRA and QLoRA, beside transformers' 4-bit model."""

import argparse
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from benchmarks import workloads
from config.load import load_config
from config.schema import MODEL
from rollout.models.files import model_folder
from trainer.algorithms.registry import roles_of
from workers.models.sharded_model import ShardedModel
from workers.runtime.device import GIB, Device
from workers.runtime.rounding import local_part


def mebibytes(tensors: Iterable[torch.Tensor]) -> float:
    return sum(local_part(tensor).nbytes for tensor in tensors) / 2**20


def frozen_in_tandem(path: str, is_4bit: bool) -> float:
    line = [f"{MODEL}.path={path}", f"{MODEL}.lora_rank=16", f"{MODEL}.load_in_4bit={is_4bit}"]
    config = load_config([*line, "data.train_files=none", "algorithm.adv_estimator=grpo"])
    device = Device(torch.device("cpu"), torch.bfloat16, 16 * GIB)
    model = ShardedModel(roles_of(config)["actor"], device)
    return mebibytes(weight for weight in model.module.parameters() if not weight.requires_grad)


def frozen_in_transformers(path: str) -> float:
    model = AutoModelForCausalLM.from_pretrained(
        model_folder(path, "--model"),
        quantization_config=BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
        dtype=torch.bfloat16,
        device_map="cpu",
    )
    weights = list(model.parameters())
    scales = [weight.quant_state.absmax for weight in weights if hasattr(weight, "quant_state")]
    return mebibytes([*weights, *scales])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=workloads.MODEL)
    path = parser.parse_args().model
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    print(f"Tandem, LoRA: {frozen_in_tandem(path, is_4bit=False):.1f} MiB")
    print(f"Tandem, QLoRA: {frozen_in_tandem(path, is_4bit=True):.1f} MiB")
    print(f"transformers, NF4: {frozen_in_transformers(path):.1f} MiB")


if __name__ == "__main__":
    main()
