import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from config.errors import UserError
from config.schema import ModelConfig
from rollout.models.meta_model import build_meta_model, read_architecture
from rollout.models.specs import MODEL_SPECS
from tests.zoo.checkpoints import write_checkpoint
from tests.zoo.test_training import short_run
from trainer import export, plugins
from workers.checkpoint.source import in_layout_of
from workers.models.loading import file_weights


def test_fp8_experts_are_exported_the_way_round_that_the_source_has_them(tmp_path):
    folder = write_checkpoint("qwen3_vl_moe", tmp_path)
    tensors = load_file(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    experts = {
        name: tensor.to(torch.float8_e4m3fn)
        for name, tensor in tensors.items()
        if ".experts." in name
    }
    scales = {
        f"{name}_scale_inv": torch.ones(len(tensor), 1, 1) for name, tensor in experts.items()
    }
    save_file(tensors | experts | scales, folder / "model.safetensors")
    (folder / "config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": "fp8"}})
    )

    def build():
        return build_meta_model(read_architecture(folder, ModelConfig(str(folder))), torch.float32)

    exported = dict(
        in_layout_of(folder, build(), file_weights(build(), folder, None, checkpoint_names=False))
    )
    assert all(torch.equal(exported[name], tensor.float()) for name, tensor in experts.items())


def test_an_export_takes_the_spec_from_a_plugin_that_it_is_given(zoo, tmp_path, monkeypatch):
    plugin = tmp_path / "spec.py"
    spec = 'ModelSpec(model_class="AutoModelForImageTextToText", language_model="language_model")'
    plugin.write_text(f'from trainer.plugins import *\nregister_model_spec("mistral3", {spec})')
    monkeypatch.delitem(MODEL_SPECS, "mistral3")
    checkpoint = short_run(tmp_path, zoo("mistral3"), f"trainer.plugins=[{plugin}]")
    del MODEL_SPECS["mistral3"]  # The export is a process of its own.
    plugins.import_plugin.cache_clear()
    with pytest.raises(UserError, match="name it with --plugin"):
        export.main([str(checkpoint), str(tmp_path / "out")])
    export.main([str(checkpoint), str(tmp_path / "out"), f"--plugin={plugin}"])
    assert (tmp_path / "out/model.safetensors").is_file()
