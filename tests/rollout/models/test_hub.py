"""Whatever transformers loads by name from a mirror that cannot list files, Tandem loads."""

import json
import shutil

import huggingface_hub
import pytest

from config.errors import UserError
from rollout.models import hub
from rollout.models.files import has_image_processor, model_folder
from tests.support.launches import (
    ACTOR,
    MODEL,
    job_of,
    letter_task,
    read_metrics,
    series,
    write_parquet,
)
from tests.support.mirror import open_mirror
from tests.support.models import stock_model, write_adapter, write_classifier
from trainer.data.published import DATA_SETS
from trainer.run.launch import launch


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    with open_mirror() as server:
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        hub.download_description.cache_clear()
        yield server


@pytest.fixture
def published(mirror, tmp_path, tiny_model):
    """The folder that the mirror serves as org/tiny."""
    mirror.repositories["org/tiny"] = shutil.copytree(tiny_model(), tmp_path / "published")
    return mirror.repositories["org/tiny"]


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_every_role_comes_from_the_mirror_and_trains_as_from_its_folder(
    mirror, tmp_path, tiny_model
):
    mirror.repositories |= {
        "org/policy": tiny_model(),
        "org/teacher": tiny_model("mistral"),
        "org/reward": write_classifier(tmp_path / "reward"),
        "org/adapter": write_adapter(tmp_path / "adapter", tiny_model()),
    }

    def train(name, paths):
        (folder := tmp_path / name).mkdir()
        roles = [
            f"{MODEL}.lora_adapter_path={paths['org/adapter']}",
            f"reward_model.model.path={paths['org/reward']}",
        ]
        roles += [
            f"{ACTOR}.self_distillation.teacher_path={paths['org/teacher']}",
            "reward_model.enable=true",
        ]
        options = [f"{ACTOR}.policy_loss.loss_mode=sdpo", "trainer.total_training_steps=1"]
        launch(job_of(*letter_task(folder, paths["org/policy"]), *roles, *options))
        return [
            series(read_metrics(folder), metric)
            for metric in ("critic/score/mean", "actor/grad_norm")
        ]

    by_name = train("by_name", {name: name for name in mirror.repositories})
    assert by_name == train("by_folder", mirror.repositories)
    assert by_name[1][0] > 0


@pytest.mark.parametrize("absent_status", [403, 404])
@pytest.mark.parametrize("shard_size", ["1GB", "20KB"])
def test_a_model_arrives_whole_and_then_needs_no_request(
    mirror, published, absent_status, shard_size
):
    model = stock_model(published)
    for file in list(published.glob("model*")):
        file.unlink()
    model.save_pretrained(published, max_shard_size=shard_size)
    mirror.absent_status = absent_status
    with pytest.raises(huggingface_hub.errors.HfHubHTTPError):
        huggingface_hub.HfApi(mirror.url).list_repo_files("org/tiny")

    assert not list(model_folder("org/tiny", "model.path", weights=False).glob("*.safetensors"))
    assert contents(model_folder("org/tiny", "model.path")) == contents(published)
    hub.download_description.cache_clear()
    mirror.asked.clear()
    model_folder("org/tiny", "model.path")
    assert mirror.asked == []


def test_remote_code_comes_with_what_it_imports_and_reads(published):
    settings = json.loads((published / "tokenizer_config.json").read_text())
    settings["auto_map"] = {"AutoTokenizer": ["own_tokenizer.Own", None]}
    (published / "tokenizer_config.json").write_text(json.dumps(settings))
    (published / "own_tokenizer.py").write_text("from .parts import FILE\n")
    (published / "parts.py").write_text("FILE = 'qwen.tiktoken'\n")
    (published / "qwen.tiktoken").write_text("IQ== 0\n")
    assert contents(model_folder("org/tiny", "model.path")) == contents(published)


def test_an_outage_is_not_taken_for_a_missing_file(mirror, published, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    mirror.statuses["generation_config.json"] = 500
    with pytest.raises(UserError, match="the hub did not supply it"):
        model_folder("org/tiny", "model.path")
    mirror.statuses.clear()
    assert contents(model_folder("org/tiny", "model.path")) == contents(published)


def test_cached_weights_get_their_tokenizer(published):
    for file in [published / "config.json", *published.glob("model*")]:
        huggingface_hub.hf_hub_download("org/tiny", file.name)
    assert contents(model_folder("org/tiny", "model.path")) == contents(published)


def test_a_missing_image_processor_is_asked_for_but_not_required(published, monkeypatch):
    (published / "config.json").write_text('{"vision_config": {}}')
    model_folder("org/tiny", "model.path")
    (published / "preprocessor_config.json").write_text("{}")
    hub.download_description.cache_clear()
    with monkeypatch.context() as offline:
        offline.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        assert not has_image_processor(model_folder("org/tiny", "model.path"))
    assert has_image_processor(model_folder("org/tiny", "model.path"))


def test_a_wrong_name_and_an_adapter_in_a_models_place_are_explained(mirror, tmp_path, tiny_model):
    mirror.repositories["org/adapter"] = write_adapter(tmp_path / "adapter", tiny_model())
    with pytest.raises(UserError, match=r"org/other is not a local folder.*it has no config\.json"):
        model_folder("org/other", "model.path")
    with pytest.raises(UserError, match=r"org/adapter is a LoRA adapter.*lora_adapter_path"):
        model_folder("org/adapter", "model.path")


def test_gsm8k_is_asked_for_by_name(mirror, tmp_path):
    (tmp_path / "main").mkdir()
    for split in ("train", "test"):
        rows = [{"question": f"What is the {split} sum?", "answer": "It is two.\n#### 2"}]
        write_parquet(tmp_path / f"main/{split}-00000-of-00001.parquet", rows)
    mirror.repositories["datasets/openai/gsm8k"] = tmp_path
    assert (
        DATA_SETS["gsm8k"].build(None)["test"][0]["extra_info"]["question"]
        == "What is the test sum?"
    )
