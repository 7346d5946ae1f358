"""Read the tensors of a model's files one at a time, and dequantize MXFP4, FP8 and NF4."""

import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from config.errors import UserError, first_line
from rollout.models.files import BITSANDBYTES, quantization_of, weight_files
from workers.models.nf4 import bitsandbytes

MXFP4_VALUES, MXFP4_SCALES = "_blocks", "_scales"
MXFP4_AXES = 4  # They count experts, outputs, blocks and the bytes of a block.
FP8_SCALES = ("_scale_inv", "_scale")
ACTIVATION_SCALES = ("activation_scale", ".input_scale", ".k_scale", ".v_scale")
NF4_STATE = ".quant_state.bitsandbytes__nf4"
NF4_PARTS = (NF4_STATE, ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")


class LoaderRules:
    """The rules by which transformers' loader turns stored names into those of a live model."""

    def __init__(self, network: Any) -> None:
        self.state = network.state_dict(keep_vars=True)
        self.mapping = get_model_conversion_mapping(network)
        self.converters = [entry for entry in self.mapping if isinstance(entry, WeightConverter)]
        self._renamings = [entry for entry in self.mapping if isinstance(entry, WeightRenaming)]
        self._prefix = network.base_model_prefix

    def rename(self, name: str) -> tuple[str, str | None]:
        """Return the live name, and the pattern of a converter that the stored one matches."""
        return rename_source_key(name, self._renamings, self.converters, self._prefix, self.state)


class WeightFiles(ExitStack):
    """The open weight files of a model, which appear as if they had never been quantized."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder, self._quantization = folder, quantization_of(folder)
        self._stored: dict[str, Any] = {}
        for path in weight_files(folder):
            self._stored |= self._open(path)
        self._scales: dict[str, Any] = {}
        self._nf4_parts: dict[str, dict[str, Any]] = {}
        if self._quantization.get("quant_method") == BITSANDBYTES:
            self._set_nf4_parts_aside()
        elif self._quantization:
            self._set_scales_aside()
        self.names = self._stored.keys()

    def lazy(self, name: str) -> Any:
        """Return a view that reads a tensor when it is indexed with `[...]`.

        A quantized one is read at once.
        """
        if name in self._nf4_parts:
            return bitsandbytes().dequantize_4bit(self._stored[name][...], self._nf4_state(name))
        if name not in self._scales:
            return self._stored[name]
        values, scales = self._stored[name][...], self._scales[name][...]
        if values.dtype == torch.uint8:
            from transformers.integrations.mxfp4 import convert_moe_packed_tensors

            return convert_moe_packed_tensors(values, scales)
        if not values.is_floating_point():
            raise UserError(
                f"{self._folder} holds {name} as {values.dtype}. Name the model's full-precision "
                "release."
            )
        return values.float() * self._per_weight(scales, values.shape)

    def shape(self, name: str) -> list[int] | None:
        """Return a tensor's shape, or None if it is packed in MXFP4's blocks."""
        if name in self._nf4_parts:
            return list(self._nf4_state(name).shape)
        stored = self._stored[name]
        shape = list(stored.shape if torch.is_tensor(stored) else stored.get_shape())
        return None if self.is_quantized(name) and len(shape) == MXFP4_AXES else shape

    def is_quantized(self, name: str) -> bool:
        return name in self._scales or name in self._nf4_parts

    def _open(self, path: Path) -> dict[str, Any]:
        try:
            if path.suffix != ".safetensors":
                return torch.load(path, map_location="cpu", mmap=True, weights_only=True)
            file = self.enter_context(safe_open(path, framework="pt"))
            return {name: file.get_slice(name) for name in file.offset_keys()}
        except (SafetensorError, RuntimeError) as error:
            raise UserError(
                f"{path} is damaged ({first_line(error)}). Copy or download it again."
            ) from None

    def _set_scales_aside(self) -> None:
        stored = self._stored
        for name in list(stored):
            if name.endswith(MXFP4_SCALES):
                weight = name.removesuffix(MXFP4_SCALES)
                stored[weight] = stored.pop(weight + MXFP4_VALUES)
                self._scales[weight] = stored.pop(name)
            elif name.endswith(ACTIVATION_SCALES):
                del stored[name]
            for suffix in FP8_SCALES:
                if name.endswith(suffix) and name.removesuffix(suffix) in stored:
                    self._scales[name.removesuffix(suffix)] = stored.pop(name)

    def _set_nf4_parts_aside(self) -> None:
        stored = self._stored
        for weight in [name.removesuffix(NF4_STATE) for name in stored if name.endswith(NF4_STATE)]:
            names = [weight + suffix for suffix in NF4_PARTS if weight + suffix in stored]
            self._nf4_parts[weight] = {name: stored.pop(name) for name in names}

    def _nf4_state(self, name: str) -> Any:
        parts = {key: part[...] for key, part in self._nf4_parts[name].items()}
        state = bitsandbytes().QuantState.from_dict(parts, torch.device("cpu"))
        state.dtype = torch.float32  # From exact values, `load_in_4bit` finds the same codes again.
        return state

    def _per_weight(self, scales: Tensor, shape: torch.Size) -> Tensor:
        """Expand FP8's scales, which are per tensor, per row or per block."""
        scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
        if scales.ndim < len(shape):
            return scales.reshape(*scales.shape, *[1] * (len(shape) - scales.ndim))
        blocks = self._quantization.get("weight_block_size") or (None, None)
        for axis, block in zip((-2, -1), blocks, strict=True):
            # The last block may be partial, so its size cannot always be derived.
            repeats = block or math.ceil(shape[axis] / scales.shape[axis])
            scales = scales.repeat_interleave(repeats, axis).narrow(axis, 0, shape[axis])
        return scales
