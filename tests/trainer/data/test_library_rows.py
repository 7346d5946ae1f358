"""Tasks that verifiers and reasoning-gym give by name, and what is refused before a run."""

import json
import sys

import pytest

from config.errors import UserError
from reward.scorers import default_compute_score
from tests.support.launches import ROLLOUT, ROOT, config_with
from tests.support.peers import needs_verifiers
from trainer.data.gym_tasks import gym_rows
from trainer.data.library_rows import LibraryRows

CASES = f"verifiers:{ROOT}/tests/support/verifiers_environments/cases.py"
EXAMPLE = f"verifiers:{ROOT}/examples/verifiers/pick_word.py"
KEY = f"{ROLLOUT}.agent.verifiers"


def splits(train, *overrides, val=None):
    files = {"data.train_files": train, "data.val_files": val or train}
    config = config_with(*(f"{key}='{entry}'" for key, entry in files.items()), *overrides)
    library = LibraryRows(config)
    return [[row for _, row in library.rows(entry, key)] for key, entry in files.items()]


def prompts(rows):
    return {row["prompt"][-1]["content"] for row in rows}


def numbers(rows):
    return {json.loads(row["extra_info"]["verifiers_task"])["number"] for row in rows}


@pytest.mark.slow
def test_reasoning_gym_gives_by_name_what_prepare_builds():
    train, val = splits("reasoning-gym:chain_sum", "data.generated_rows=50")
    prepared = gym_rows(["chain_sum"], 50)
    assert (train, val) == (prepared["train"], prepared["test"])
    truth = val[0]["reward_model"]["ground_truth"]
    answer = f"<answer>{json.loads(truth)['entry']['answer']}</answer>"
    assert default_compute_score(val[0]["data_source"], answer, truth)["score"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "task", ["isomorphic_strings", "list_functions", "polynomial_multiplication", "ransom_note"]
)
def test_generators_that_differ_between_processes_give_the_same_rows(task):
    first, second = (splits(f"reasoning-gym:{task}", "data.generated_rows=20") for _ in range(2))
    assert first == second


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "override", "cause"),
    [
        ("chain_sun", "data.generated_rows=5", "reasoning-gym:chain_sun.*Did you mean chain_sum"),
        ("sokoban", "reward.startup_timeout_s=2", "Lower data.generated_rows"),
    ],
)
def test_reasoning_gym_says_why_it_gives_no_rows(task, override, cause):
    with pytest.raises(UserError, match=cause):
        splits(f"reasoning-gym:{task}", override)


@pytest.mark.slow
def test_seeds_of_reasoning_gym_that_overlap_stay_apart():
    seeds = [f"chain_sum:{{seed: {seed}}}" for seed in (1, 20)]
    named = [f"reasoning-gym:{task}" for task in seeds]
    train, val = splits(named[0], "data.generated_rows=50", val=named[1])
    assert (len(train), len(val)) == (40, 5) and not prompts(train) & prompts(val)
    first, second = config_with(
        "data.generated_rows=50",
        f"environments.a.data.train_files='{named[0]}'",
        f"environments.b.data.val_files='{named[1]}'",
    ).by_environment.values()
    assert len(list(LibraryRows(first, [second]).rows(named[0], "data.train_files"))) == 40
    prepared = gym_rows(seeds, 50)
    assert not prompts(prepared["train"]) & prompts(prepared["test"])


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["data.train_files=verifiers:"], "names no tasks"),
        (["data.train_files=[verifiers:a,rows.parquet]"], "not those of rows.parquet"),
        (["data.train_files=verifiers:a", "data.val_files=verifiers:b"], "those of verifiers:b"),
        (["data.train_files=verifiers:a", f"{ROLLOUT}.agent.command=sh"], "its own episodes"),
        (["data.train_files=verifiers:a", f"+{KEY}.val_taskset.task.x=1"], "only chooses tasks"),
    ],
)
def test_settings_that_conflict(overrides, cause):
    with pytest.raises(UserError, match=cause):
        config_with(*overrides)


def test_in_a_mix_only_its_own_environment_is_played_by_verifiers():
    config = config_with(
        f"{ROLLOUT}.agent.command=sh",
        "+environments.theirs.data.train_files=verifiers:a",
        "+environments.ours.data.train_files=rows.parquet",
    )
    agents = [own.rollout.agent for own in config.by_environment.values()]
    assert {(one.verifiers.name, one.command) for one in agents} == {("a", None), (None, "sh")}


@pytest.mark.parametrize(
    ("python", "cause"), [(sys.executable, "Install the extra"), ("/no/python", "no program")]
)
def test_a_python_without_verifiers(python, cause):
    with pytest.raises(UserError, match=cause):
        splits(CASES, f"{KEY}.python={python}")


@pytest.mark.slow
@needs_verifiers
class TestVerifiers:
    def test_an_endless_taskset_is_bounded_and_takes_its_options(self):
        options = "data.generated_rows=3000", f"+{KEY}.env.taskset.num_words=2"
        train, val = splits(EXAMPLE, *options)
        assert len(prompts(val)) == len(val) > 100 and 2500 < len(train) <= 3000 - len(val)
        assert not prompts(train) & prompts(val)
        assert {prompt.count(",") for prompt in prompts(train)} == {1}
        assert val[0]["data_source"] == "verifiers/pick_word"

    def test_tasks_that_share_a_prompt_are_held_out_together(self):
        train, val = splits(CASES, f"+{KEY}.env.taskset.prompts=10")
        assert (len(train), len(val), len(prompts(val))) == (45, 5, 1)
        assert not prompts(train) & prompts(val)

    def test_the_tasks_of_a_game_differ_in_what_the_prompt_hides(self):
        train, val = splits(CASES, f"+{KEY}.env.taskset.prompts=1")
        assert (len(train), len(val)) == (45, 5) and not numbers(train) & numbers(val)

    def test_the_environments_own_split_is_validated_whole_and_never_trained_on(self):
        train, val = splits(CASES, f"+{KEY}.val_taskset.first=30")
        assert (numbers(train), numbers(val)) == (set(range(30)), set(range(30, 80)))

    def test_tasks_without_a_seed_are_the_same_on_a_resume(self):
        first, second = (splits(CASES, f"+{KEY}.env.taskset.is_random=true") for _ in range(2))
        assert first == second

    @pytest.mark.parametrize(
        ("options", "cause"),
        [
            ("{taskset:{cont:3}}", r"env\.taskset\.cont: Extra"),
            ("{agent:{runtime:{type:prime}}}", r"cloud sandbox prime.*env\.agent\.runtime\.type"),
            ("{agent:{harness:{id:bash}}}", "commands on this machine"),
            ("{taskset:{task:{judges:[{id:reference}]}}}", r"not named.*judges\.0\.base_url"),
            ("{id:user-sim}", "would play 2"),
            ("{agent:{model:other}}", "asks for the model other"),
            ("{taskset:{image:python}}", "requires image.*docker"),
            (
                "{taskset:{task:{judges:[{id:reference,base_url:'http://localhost',"
                "api_key_var:JUDGE}]}}}",
                "names JUDGE.*pass_env",
            ),
        ],
    )
    def test_what_is_refused_before_any_episode(self, options, cause):
        with pytest.raises(UserError, match=cause):
            splits(CASES, f"{KEY}.env={options}")

    def test_yamls_null_names_the_harness(self):
        assert splits(CASES, f"+{KEY}.env.agent.harness.id=null")

    @pytest.mark.parametrize(
        ("source", "cause"),
        [
            (None, "no such environment"),
            ("import absent_library", "No module named 'absent_library'"),
            ("def load_environment(): ...", "0.3 or earlier"),
            ("import verifiers.utils.import_utils", "0.3 or earlier"),
            ("import os; os._exit(4)", "exit status 4"),
        ],
    )
    def test_an_environment_that_does_not_load(self, tmp_path, source, cause):
        if source:
            (tmp_path / "mine.py").write_text(source)
        with pytest.raises(UserError, match=cause):
            splits(f"verifiers:{tmp_path}/mine.py" if source else "verifiers:mine")
