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
    """Return the header and the rows of the table under a heading, as lists of cells without their
    links."""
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


@pytest.fixture
def problems_of(tmp_path, tiny_model, monkeypatch):
    """Give a function that returns the problems that the checks find in a launch with some
    features."""
    monkeypatch.chdir(ROOT)

    def problems(*features):
        arguments = [*BASE, *(override for feature in features for override in FEATURES[feature])]
        if "SFT" in features:
            arguments += ["--entry", "sft"]
        try:
            raise_problems(engine_problems(job_of(*arguments), has_vllm=True))
            if "Images" in features:  # Images are turned on by the data, so the data check decides.
                row = {"question": "<image>?", "answer": "7", "images": [saved(noise(60, 40, 0))]}
                file = write_parquet(
                    tmp_path / "images.parquet", [row | {"reward_model": {"ground_truth": "7"}}]
                )
                data = [
                    f"data.train_files={file}",
                    f"data.val_files={file}",
                    "data.prompt_key=question",
                ]
                doctor.main(
                    [
                        "--only",
                        "data",
                        *arguments,
                        *data,
                        f"{MODEL}.path={tiny_model('qwen2_5_vl')}",
                    ]
                )
        except UserError as error:
            return list(error.problems)
        return []

    return problems


def test_the_matrix_has_a_mark_for_every_pair_of_features():
    assert MATRIX.keys() == set(itertools.combinations(FEATURES, 2))
    assert set(MATRIX.values()) == {ACCEPTED, REFUSED, ALTERNATIVES}
    assert [name for name, overrides in FEATURES.items() if not overrides] == ["SFT", "Images"]


@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature_is_accepted_by_itself(problems_of, feature):
    """This shows that a refused pair is refused for being a pair."""
    assert problems_of(feature) == []


@pytest.mark.parametrize(("first", "second"), pairs_marked(ACCEPTED))
def test_a_pair_with_a_tick_is_accepted(problems_of, first, second):
    assert problems_of(first, second) == []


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
