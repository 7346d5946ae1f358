"""Opening someone else's checkpoint runs none of its code, and reads no file outside it."""

import base64
import io
import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint.metadata import BytesStorageMetadata, MetadataIndex

from config.errors import UserError
from trainer import export, main_ppo, report

CHECKPOINT = Path("ppo/global_step_2")
SHARDS, RECORD = CHECKPOINT / "actor/shards", CHECKPOINT / "checkpoint.json"
MARKING_CODE = "import os\nos.mkdir('marker')\n"
SAMPLER = """
import collections, dataclasses, os, random
import numpy as np
import torch

@dataclasses.dataclass
class Tally:
    count: int = 0

class Sampler:
    def __init__(self, rows):
        self.tallies = collections.defaultdict(Tally)
        self.python, self.numpy = random.Random(0), np.random.default_rng(0)
        self.older, self.torch = np.random.RandomState(0), torch.Generator().manual_seed(0)
        self.weights, self.offsets = torch.ones(4), np.zeros(2, int)

    def choose(self, count):
        self.tallies["calls"].count += 1
        self.offsets += self.numpy.integers(3, size=2) + self.older.randint(3)
        self.weights += torch.rand(4, generator=self.torch)
        first = self.tallies["calls"].count + self.offsets.sum() + int(self.weights.sum())
        rows = [(first + self.python.randrange(24)) % 24 for _ in range(count)]
        print(*rows, file=open("chosen.log", "a"))
        return rows
"""
WITH_SAMPLER = "data.sampler={class_path:sampler.py,class_name:Sampler}"


class Marking:
    """Unpickling this makes the folder `marker`."""

    def __reduce__(self):
        return os.mkdir, ("marker",)


class InATensor:
    def __reduce__(self):
        return torch.storage._load_from_bytes, (saved(Marking()),)


@pytest.fixture(autouse=True)
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format_3"), tmp_path / "copy"))
    yield
    assert not Path("marker").exists(), "the checkpoint's code has run"


def saved(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def change_json(file, change):
    change(content := json.loads(file.read_text()))
    file.write_text(json.dumps(content))


def replace(file, content):
    """Replace one of the checkpoint's files, and its recorded size."""
    file.write_bytes(content)
    change_json(
        RECORD,
        lambda record: record["files"].update({str(file.relative_to(CHECKPOINT)): len(content)}),
    )


def resume(*overrides):
    line = json.loads(Path("expected.json").read_text())["ppo"]["overrides"]
    main_ppo.main([*line, "trainer.launcher=local", *overrides])


def replay():
    resume("trainer.replay_episodes=later_episodes/*.npz", f"trainer.resume_from_path={CHECKPOINT}")


def export_it(*flags):
    export.main(["ppo", "out", *flags])


@pytest.mark.parametrize("use", [resume, replay, export_it])
def test_code_in_the_index_is_refused(use):
    replace(SHARDS / ".metadata", pickle.dumps(Marking()))
    with pytest.raises(UserError, match="mkdir, which could run code"):
        use()


@pytest.mark.parametrize("claims_a_tensor", [False, True])
def test_code_in_place_of_a_tensor_is_refused(claims_a_tensor):
    index, key = pickle.loads((SHARDS / ".metadata").read_bytes()), "model/model.norm.weight"
    [place] = [place for item, place in index.storage_data.items() if item.fqn == key]
    place.relative_path, place.offset = "other", 0
    place.length = (SHARDS / "other").write_bytes(saved(Marking()))
    if not claims_a_tensor:
        index.state_dict_metadata[key] = BytesStorageMetadata()
        index.storage_data[MetadataIndex(key)] = place
    replace(SHARDS / ".metadata", pickle.dumps(index))
    with pytest.raises(
        UserError, match="Weights only" if claims_a_tensor else "BytesStorageMetadata"
    ):
        export_it()


def test_a_shard_outside_the_checkpoint_is_refused():
    index = pickle.loads((SHARDS / ".metadata").read_bytes())
    elsewhere = Path(shutil.copy(SHARDS / "__0_0.distcp", "elsewhere")).absolute()
    for place in index.storage_data.values():
        place.relative_path = str(elsewhere)
    replace(SHARDS / ".metadata", pickle.dumps(index))
    with pytest.raises(UserError, match="elsewhere is outside its folder"):
        export_it()


@pytest.mark.parametrize(
    "change",
    [
        lambda record: record.update(run_id="../../elsewhere"),
        lambda record: record["files"].update({"actor/../../../reward.py": 180}),
        lambda record: record["progress"].update(step="2/../../elsewhere"),
    ],
)
def test_a_record_that_leads_out_of_the_folder_is_refused(change):
    change_json(RECORD, change)
    with pytest.raises(UserError, match=r"checkpoint\.json cannot be read"):
        export.main([str(CHECKPOINT), "out"])


def test_links_are_not_followed_out_of_the_folder():
    (private := Path("private").absolute()).write_text("mine")
    Path("ppo/.report.html.partial").symlink_to(private)
    report.main(["ppo"])
    assert private.read_text() == "mine"
    (CHECKPOINT / "actor/config/token.txt").symlink_to(private)
    with pytest.raises(UserError, match="leads out of the checkpoint"):
        export_it()


def test_a_checkpoint_in_the_hubs_cache_is_exported():
    Path("blobs").mkdir()
    for number, file in enumerate([file for file in CHECKPOINT.rglob("*") if file.is_file()]):
        file.symlink_to(file.rename(f"blobs/{number}").absolute())
    export_it()
    assert Path("out/tokenizer.json").is_file()


def test_a_stored_model_name_does_not_read_out_the_environment(monkeypatch, messages):
    monkeypatch.setenv("PRIVATE", "confidential")
    monkeypatch.setattr(
        "rollout.models.files._from_hub", lambda name, *_: pytest.fail(f"{name} was asked for")
    )
    name = "someone/${oc.env:PRIVATE}"
    change_json(
        RECORD, lambda record: record["config"]["actor_rollout_ref"]["model"].update(path=name)
    )
    export_it()
    assert "--base" in messages.text and "confidential" not in messages.text


def test_code_that_only_the_stored_config_names_is_not_imported():
    Path("theirs.py").write_text(MARKING_CODE)

    def name_code(record):
        record["config"]["trainer"]["plugins"] = ["theirs.py"]
        record["config"]["reward"]["custom_reward_function"]["path"] = "theirs.py"

    for file in (RECORD, Path("ppo/run.json")):
        change_json(file, name_code)
    export_it()
    report.main(["ppo"])
    resume()


def test_a_models_own_code_runs_only_with_the_flag(monkeypatch, tmp_path):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules")
    )
    monkeypatch.syspath_prepend(tmp_path / "modules")
    file = CHECKPOINT / "actor/config/config.json"
    file.with_name("theirs.py").write_text(MARKING_CODE)
    remote = {"model_type": "theirs", "auto_map": {"AutoConfig": "theirs.Config"}}
    replace(file, json.dumps(json.loads(file.read_text()) | remote).encode())
    change_json(
        RECORD,
        lambda record: record["config"]["actor_rollout_ref"]["model"].update(
            trust_remote_code=True
        ),
    )
    with pytest.raises(UserError, match="add --trust-remote-code"):
        export_it()
    assert not Path("marker").exists()
    with pytest.raises(UserError, match="Config"):  # The file defines no class.
        export_it("--trust-remote-code")
    Path("marker").rmdir()


def test_a_chat_template_runs_in_a_sandbox():
    """A finished run's model, with its template, can be named as the model to evaluate."""
    Path("model/chat_template.jinja").write_text(
        "{{ cycler.__init__.__globals__.os.mkdir('marker') }}"
    )
    with pytest.raises(UserError, match="unsafe"):
        resume("trainer.val_only=true")


@pytest.mark.parametrize(
    "state",
    [
        pickle.dumps(Marking()),
        pickle.dumps(InATensor()),
        pickle.dumps(({}, pickle.dumps(Marking()), 0)),
        b"\x80\x04cuser_sampler\nos.mkdir\n(Vmarker\ntR.",
    ],
    ids=["itself", "in a tensor", "in its iterator's origin", "through the sampler's imports"],
)
def test_code_in_a_samplers_state_is_refused(state):
    Path("sampler.py").write_text(SAMPLER)
    change_json(
        RECORD,
        lambda record: record["progress"].update(sampler_state=base64.b64encode(state).decode()),
    )
    change_json(
        RECORD, lambda record: record["config"]["data"]["sampler"].update(class_name="Sampler")
    )
    with pytest.raises(
        UserError, match=r"cannot take the checkpoint's state.*(could run code|Weights only)"
    ):
        resume(WITH_SAMPLER)


def test_a_sampler_with_arrays_generators_and_classes_of_its_own_resumes():
    Path("sampler.py").write_text(SAMPLER)
    resume(WITH_SAMPLER, "trainer.save_freq=1")
    resume(WITH_SAMPLER, "trainer={resume_mode:resume_path,resume_from_path:ppo/global_step_3}")
    third, fourth, fourth_again = Path("chosen.log").read_text().splitlines()
    assert third != fourth == fourth_again


def test_a_sampler_that_could_not_resume_is_refused_at_the_start():
    Path("sampler.py").write_text(
        SAMPLER.replace("self.weights, self", "self.log = os.write\n        self.weights, self")
    )
    with pytest.raises(UserError, match=r"needs `state_dict`.*posix.write"):
        resume(WITH_SAMPLER)


@pytest.mark.parametrize("use", [resume, export_it])
def test_a_flipped_bit_in_a_weight_is_found(use):
    index = pickle.loads((SHARDS / ".metadata").read_bytes())
    [place] = [
        place for item, place in index.storage_data.items() if item.fqn == "model/model.norm.weight"
    ]
    content = bytearray((SHARDS / place.relative_path).read_bytes())
    weight = torch.load(io.BytesIO(content[place.offset : place.offset + place.length]))
    content[content.index(weight.numpy().tobytes(), place.offset)] ^= 1
    (SHARDS / place.relative_path).write_bytes(content)
    with pytest.raises(UserError, match="fails its checksum"):
        use()
