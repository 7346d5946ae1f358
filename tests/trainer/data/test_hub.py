"""A name on the hub stands for the rows that `load_dataset` reads from the same repository."""

import json
import shutil

import datasets
import pytest
import yaml
from huggingface_hub import constants

from config.errors import UserError
from config.schema import DataConfig
from tests.support.mirror import open_mirror
from trainer.data.files import read_rows
from trainer.data.locations import find_files

MAIN, OLD = "0" * 40, "a" * 40
SPLITS = [
    {"split": "train", "path": ["v2/b.jsonl", "v2/a*"]},
    {"split": "hard.v1", "path": "**/hard.jsonl"},
]
REPOSITORIES = {
    "card": (
        [
            {"config_name": "raw", "data_files": "data/train-*"},
            {"config_name": "clean", "data_files": SPLITS, "default": True},
            {"config_name": "de", "data_dir": "by_language/de"},
        ],
        "data/train-00000-of-00001.jsonl v2/a1.jsonl v2/a2.jsonl v2/b.jsonl v2/x/hard.jsonl "
        ".old/hard.jsonl by_language/de/train.jsonl by_language/de/dev.jsonl",
        ["@train", "@hard.v1", ":raw@train", ":de@train", ":de@validation"],
    ),
    "shards": (
        None,
        "data/train-00000-of-00002.jsonl data/train-00001-of-00002.jsonl old/train-0.jsonl "
        "train.jsonl",
        ["@train"],
    ),
    "words": (
        None,
        "my_train.jsonl train2.jsonl pretrain.jsonl math-dev.jsonl",
        ["@train", "@validation"],
    ),
    "folders": (
        None,
        "train/a.jsonl train/b/c.jsonl eval/a.jsonl train.jsonl",
        ["@train", "@test"],
    ),
    "unnamed": (None, "a.jsonl b/c.json config.json notes.csv", ["@train"]),
}


def write_repository(folder, configs, names):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(
            "file\nx\n" if name.endswith(".csv") else json.dumps({"file": name})
        )
    metadata = {"configs": configs} if configs else {"license": "mit"}
    (folder / "README.md").write_text(f"---\n{yaml.safe_dump(metadata)}---\n# Sums\n")
    return folder


def rows_of(name):
    return [
        row["file"] for file in find_files(name, "key") for _, row in read_rows(file, DataConfig())
    ]


@pytest.fixture
def snapshots(tmp_path, monkeypatch):
    """The folder of the revisions of team/sums, in the cache of a machine that is offline."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    (refs := tmp_path / "hub" / "datasets--team--sums" / "refs").mkdir(parents=True)
    (refs / "main").write_text(MAIN)
    (refs / "v1.0").write_text(OLD)
    return refs.with_name("snapshots")


@pytest.mark.parametrize("kind", REPOSITORIES)
def test_the_files_are_those_of_load_dataset(snapshots, tmp_path, kind):
    configs, names, choices = REPOSITORIES[kind]
    folder = shutil.copytree(write_repository(snapshots / MAIN, configs, names), tmp_path / kind)
    for choice in choices:
        subset, _, split = choice.removeprefix(":").partition("@")
        expected = datasets.load_dataset(str(folder), subset or None, streaming=True)[split]
        assert rows_of(f"team/sums{choice}") == [row["file"] for row in expected], choice


def test_a_revision_is_a_tag_or_a_commit(snapshots):
    write_repository(snapshots / MAIN, None, "new_train.jsonl")
    write_repository(snapshots / OLD, None, "old_train.jsonl")
    assert rows_of("team/sums@train") == ["new_train.jsonl"]
    assert (
        rows_of("team/sums@train@v1.0") == rows_of(f"team/sums@train@{OLD}") == ["old_train.jsonl"]
    )


def test_what_cannot_be_chosen_is_named(snapshots):
    configs = [{"config_name": name, "data_files": f"{name}/*"} for name in ("en", "de")]
    write_repository(snapshots / MAIN, configs, "en/train.jsonl de/train-00000-of-00002.jsonl")
    for name, cause in {
        "@train": "has several subsets. Name one of en, de",
        ":fr@train": "has no subset fr",
        ":en@test": "no split test, only train",
        ":de@train": "the cache has 1 of the 2 files",
        ":en@train@v9": "cannot be listed",
    }.items():
        with pytest.raises(UserError, match=cause):
            rows_of(f"team/sums{name}")


def test_a_card_names_only_files_of_its_repository(snapshots, tmp_path):
    (tmp_path / "private.jsonl").write_text(json.dumps({"file": "private"}))
    for pattern in (f"{tmp_path}/*", f"a::file://{tmp_path}/*"):
        write_repository(snapshots / MAIN, [{"config_name": "a", "data_files": pattern}], "a.jsonl")
        with pytest.raises(UserError, match="no Parquet, Arrow, JSON or CSV file matches"):
            rows_of("team/sums@train")


def test_a_mirror_that_cannot_list_serves_the_files_that_the_card_names(tmp_path, monkeypatch):
    configs = [
        {"config_name": "default", "data_files": [{"split": "train", "path": "clean.jsonl"}]}
    ]
    with open_mirror() as mirror:
        mirror.repositories["datasets/team/sums"] = write_repository(
            tmp_path / "a", configs, "clean.jsonl train.jsonl"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "ENDPOINT", mirror.url)
        template = mirror.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        assert rows_of("team/sums@train") == ["clean.jsonl"]
        assert "train.jsonl" not in mirror.asked
