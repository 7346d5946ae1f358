"""Validation of single values, and the one constructor of `Config`."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from config.commands import COMMANDS
from config.compat.older_names import is_placeholder
from config.errors import UserError
from config.load import interpret
from config.schema import ACTOR, MODEL, ROLLOUT, SETTINGS, Config, CriticConfig

DEFAULT = interpret({})[0]
SCALARS = st.one_of(
    st.sampled_from([None, True, False, "None", "auto", "true", "1e3", "[1, 2]", "token"]),
    st.integers(-2, 70_000),
    st.floats(),
    st.text("01-.e[], ab", max_size=5),
)


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("data.train_batch_size", "1e3", 1000),
        ("data.train_batch_size", np.int64(8), 8),
        (f"{ACTOR}.grad_clip", 2, 2.0),
        (f"{ACTOR}.optim.betas", "[0.9, '0.95']", [0.9, 0.95]),
        ("data.shuffle", "False", False),
        ("data.shuffle", 1, True),
        ("data.apply_chat_template", "auto", None),
        ("data.system_prompt", "auto", "auto"),
        ("data.system_prompt", "None", None),
        ("trainer.experiment_name", 1e-5, "1e-05"),
        ("trainer.save_episodes", 3, [3]),
        ("trainer.logger", None, []),
        (f"{MODEL}.override_config", None, {}),
    ],
)
def test_lenient_spellings(key, written, value):
    assert repr(DEFAULT.with_values({key: written}).value(key)) == repr(value)


@pytest.mark.parametrize(
    ("key", "written", "expected"),
    [
        ("data.train_batch_size", 1.5, "a whole number"),
        ("data.train_batch_size", True, "a whole number"),
        (f"{ACTOR}.entropy_coeff", "nan", "a number"),
        ("data.shuffle", "yes", "true or false"),
        ("data.prompt_key", False, "text"),
        ("trainer.total_training_steps", "many", "a whole number or null"),
        ("trainer.save_episodes", [1, 0], "at least 1"),
        (f"{ROLLOUT}.temperature", 0, "above 0"),
        (f"{ROLLOUT}.gpu_memory_utilization", 1.1, "at most 1"),
        ("algorithm.rollout_correction.rollout_is", "all", "one of token, sequence or null"),
    ],
)
def test_a_problem_says_what_was_expected(key, written, expected):
    assert interpret({key: written})[1] == [
        f"{key} must be {expected}, not {written!r}. ({SETTINGS[key].description})"
    ]


def test_with_values_lists_all_problems_in_the_users_spelling():
    config = interpret({f"{ROLLOUT}.n_val": 2})[0]
    with pytest.raises(UserError) as error:
        config.with_values(
            {"data.shufle": True, f"{ROLLOUT}.val_kwargs.n": 0, "trainer.device": "tpu"}
        )
    starts = [
        "Unknown key data.shufle. Did you mean data.shuffle?",
        f"{ROLLOUT}.n_val must be",
        "trainer.device must",
    ]
    assert all(
        problem.startswith(start)
        for problem, start in zip(error.value.problems, starts, strict=True)
    )


@given(st.sampled_from(sorted(COMMANDS["ppo"].settings())), SCALARS | st.lists(SCALARS, max_size=2))
def test_with_values_agrees_with_the_loader_and_changes_no_other_setting(key, value):
    assume(not is_placeholder(key, value))
    loaded, problems = interpret({key: value})
    assume(not any("`tandem ppo` does not read" in problem for problem in problems))
    if problems:
        with pytest.raises(UserError) as error:
            DEFAULT.with_values({key: value})
        assert error.value.problems[0] in problems
    else:
        changed = DEFAULT.with_values({key: value})
        assert repr(changed.value(key)) == repr(loaded.value(key))
        assert changed.with_values({key: DEFAULT.value(key)}) == DEFAULT


def test_with_values_leaves_the_settings_that_follow():
    values = {f"{ACTOR}.clip_ratio": 0.1}
    assert interpret(values)[0].actor.clip_ratio_low == 0.1
    assert DEFAULT.with_values(values).actor.clip_ratio_low == 0.2


def test_there_are_no_other_defaults_than_the_loaders():
    with pytest.raises(TypeError):
        Config()
    assert CriticConfig().optim == DEFAULT.critic.optim


def test_a_process_that_unpickles_a_config_does_not_import_pydantic():
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer), 'pydantic' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", code], input=pickle.dumps(DEFAULT))
    assert printed.decode() == f"{DEFAULT} False\n"


def test_every_setting_has_a_description():
    unfinished = [
        key for key, declared in SETTINGS.items() if not declared.description.endswith(".")
    ]
    assert unfinished == []
