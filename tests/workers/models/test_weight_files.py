import json

import pytest
import torch
from safetensors.torch import save_file

from config.errors import UserError
from workers.models.weight_files import WeightFiles

ROWS, COLUMNS = torch.arange(6)[:, None], torch.arange(8)
BLOCKS = torch.tensor([[1.0, 2.0], [3.0, 4.0]])


@pytest.mark.parametrize(
    ("settings", "suffix", "scales", "expected"),
    [
        (
            {"quant_method": "fp8", "weight_block_size": [4, 4]},
            "_scale_inv",
            BLOCKS,
            BLOCKS[ROWS // 4, COLUMNS // 4],
        ),
        ({"quant_method": "fp8"}, "_scale", torch.tensor([0.5]), 0.5),
        (
            {"quant_method": "compressed-tensors", "format": "float-quantized"},
            "_scale",
            ROWS + 1.0,
            ROWS + 1.0,
        ),
    ],
)
def test_fp8_with_a_scale_for_each_block_tensor_or_row(
    tmp_path, settings, suffix, scales, expected
):
    values = torch.randn(6, 8).to(torch.float8_e4m3fn)
    tensors = {"a.weight": values, f"a.weight{suffix}": scales, "a.input_scale": torch.ones(1)}
    save_file(tensors | {"b.per_dim_scale": torch.ones(2)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings}))
    with WeightFiles(tmp_path) as files:
        assert sorted(files.names) == ["a.weight", "b.per_dim_scale"]
        assert torch.equal(files.lazy("a.weight"), values.float() * expected)


def test_other_quantization_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps({"quantization_config": {"quant_method": "awq"}})
    )
    with pytest.raises(UserError, match=r"quantized with awq.*full-precision release"):
        WeightFiles(tmp_path)
