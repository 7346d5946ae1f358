"""Check the tables of docs/features.md against the checks that a launch runs.

Nothing is trained.
"""

import itertools
import re

import pytest

from config.errors import UserError, raise_problems
from tests.support.launches import MODEL, ROOT, job_of, write_parquet
from tests.support.vision import noise, saved
from trainer import doctor
from trainer.cluster.engine_choice import engine_problems

PAGE = (ROOT / "docs" / "features.md").read_text()
ACCEPTED, REFUSED, ALTERNATIVES = "✓", "✗", "\N{EN DASH}"
BASE = ["data.train_files=train.parquet", "data.val_files=test.parquet", f"{MODEL}.path=model"]


def table(heading):
    """Return the header and rows of the table under a heading, as lists of cells without links."""
    section = PAGE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    lines = re.findall(r"(?m)^\|(.*)\|$", re.sub(r"\[(.*?)\]\(.*?\)", r"\1", section))
    header, _, *rows = ([cell.strip() for cell in line.split("|")] for line in lines)
    return header, rows


def overrides_in(cell):
    return re.findall(r"`([^`]+=[^`]+)`", cell)


def read_matrix():
    (_, *columns), rows = table("Compatibility matrix")
    return {
        (column, row): mark
        for row, *marks in rows
        for column, mark in zip(columns, marks, strict=True)
        if mark
    }


FEATURES = {name: overrides_in(settings) for name, settings in table("Turning a feature on")[1]}
MATRIX = read_matrix()


def pairs_marked(mark):
    return [pair for pair in MATRIX if MATRIX[pair] == mark]


def accepted_sets():
    """Return a few sets of features that hold all pairs with a tick, and no other pair."""
    accepted = list(map(set, pairs_marked(ACCEPTED)))
    sets = []
    for pair in accepted:
        if not any(pair <= features for features in sets):
            features = set(pair)
            for name in FEATURES:
                if all({name, other} in accepted for other in features):
                    features.add(name)
            sets.append(features)
    return [[name for name in FEATURES if name in features] for features in sets]


@pytest.fixture
def problems_of(tmp_path, tiny_model, monkeypatch):
    """Give a function that returns what the checks find in a launch with some features."""
    monkeypatch.chdir(ROOT)

    def check_images(arguments):
        row = {
            "question": "<image>?",
            "answer": "7",
            "images": [saved(noise(60, 40, 0))],
            "reward_model": {"ground_truth": "7"},
        }
        file = write_parquet(tmp_path / "images.parquet", [row])
        data = [f"data.train_files={file}", f"data.val_files={file}", "data.prompt_key=question"]
        model = f"{MODEL}.path={tiny_model('qwen2_5_vl')}"
        doctor.main(["--only", "data", *arguments, *data, model])

    def problems(*features):
        arguments = [*BASE, *(override for feature in features for override in FEATURES[feature])]
        if "SFT" in features:
            arguments += ["--entry", "sft"]
        try:
            raise_problems(engine_problems(job_of(*arguments), has_vllm=True))
            if "Images" in features:  # Images are turned on by the data, so the data check decides.
                check_images(arguments)
        except UserError as error:
            return list(error.problems)
        return []

    return problems


def test_the_matrix_has_a_mark_for_every_pair_of_features():
    assert MATRIX.keys() == set(itertools.combinations(FEATURES, 2))
    assert set(MATRIX.values()) == {ACCEPTED, REFUSED, ALTERNATIVES}
    assert [name for name, overrides in FEATURES.items() if not overrides] == ["SFT", "Images"]


@pytest.mark.parametrize("features", accepted_sets())
def test_features_with_ticks_are_accepted_together(problems_of, features):
    assert problems_of(*features) == []


@pytest.mark.slow
@pytest.mark.parametrize("features", [*zip(FEATURES), *pairs_marked(ACCEPTED)], ids=" and ".join)
def test_a_feature_or_a_pair_with_a_tick_needs_no_other_feature(problems_of, features):
    assert problems_of(*features) == []


@pytest.mark.parametrize(("first", "second"), pairs_marked(REFUSED))
def test_a_pair_with_a_cross_is_refused(problems_of, first, second):
    assert problems_of(first, second) != []


def test_exactly_the_pairs_that_give_one_key_two_values_are_alternatives():
    def clash(first, second):
        overrides = {*FEATURES[first], *FEATURES[second]}
        return len({override.partition("=")[0] for override in overrides}) < len(overrides)

    assert [pair for pair in MATRIX if clash(*pair)] == pairs_marked(ALTERNATIVES)


def test_exactly_the_refused_pairs_have_a_reason():
    _, rows = table("Why pairs are refused")
    explained = [
        sorted((feature, other))
        for feature, others, reason in rows
        if reason
        for other in others.split(", ")
    ]
    assert sorted(explained) == sorted(map(sorted, pairs_marked(REFUSED)))


@pytest.mark.parametrize(
    "settings", [settings for settings, _ in table("Other refused settings")[1]]
)
def test_other_settings_are_accepted_alone_and_refused_together(settings):
    base, (first, second) = [*BASE, "actor_rollout_ref.rollout.n=8"], overrides_in(settings)
    job_of(*base, first)
    job_of(*base, second)
    with pytest.raises(UserError):
        job_of(*base, first, second)
