"""Random batches, and models with random weights and a token for each byte, made offline."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from rollout.batch import Batch
from rollout.models.meta_model import build_meta_model, stored_tensors
from workers.checkpoint.export import write_model

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def byte_tokenizer(template: str | None = TEMPLATE, special: Sequence[str] = ()) -> Any:
    pieces = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    # Both encoding and the template write a start token, as Llama's do.
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 0)]
    )
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        chat_template=template,
        extra_special_tokens=list(special),
    )


def write_random_model(architecture: Any, folder: Path, device: str) -> Path:
    """In bf16, as models are published. The weights are drawn on `device`, a tensor at a time."""
    random = torch.Generator(device).manual_seed(0)

    def weights() -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in stored_tensors(build_meta_model(architecture, torch.bfloat16)).items():
            noise = architecture.initializer_range * torch.randn(
                tensor.shape, generator=random, device=device
            )
            yield name, (noise + 1 if "norm" in name else noise).bfloat16()

    def describe(target: Path) -> None:
        architecture.save_pretrained(target)
        byte_tokenizer().save_pretrained(target)

    write_model(weights(), describe, folder)
    return folder


def random_batch(
    vocabulary: int, prompts: int, samples: int, prompt_length: int, lengths: range, seed: int = 0
) -> Batch:
    """Return random tokens and advantages. An update's time does not depend on what they say."""
    random = np.random.default_rng(seed)
    rows = [
        (prompt, random.integers(vocabulary, size=length).tolist())
        for prompt in random.integers(vocabulary, size=(prompts, prompt_length)).tolist()
        for length in random.integers(lengths.start, lengths.stop, samples)
    ]
    batch = Batch.of_rows(rows)
    return batch.with_columns(
        advantages=batch.spread(random.normal(size=len(batch))).astype(np.float32)
    )
