"""What SDPO's teacher is shown."""

import numpy as np
import pytest

from config.errors import StopError
from rollout.batch import Batch, Prompt, objects
from rollout.tokenizer import Tokenizer
from tests.support.launches import ACTOR, MODEL, config_with, job_of, verl_row, write_parquet
from tests.support.models import EOS
from trainer.algorithms.distillation import Distillation, add_teacher_prompts
from trainer.data.mixed_rows import MixedRows
from trainer.data.splits import load_splits
from trainer.monitoring.meter import Meter

TEXTS = ["no", "<think>hm</think>\n yes {0}", "also", "bad", "worse", "failed call"]
TEMPLATES = [
    "reprompt_template='{prompt}|{solution}|{feedback}'",
    "solution_template='S {successful_previous_attempt}'",
    "feedback_template='F {feedback_raw}'",
]


def taught(tmp_path, model, *options, scores=(0, 1, 0.5, 0, 0, np.nan)):
    file = write_parquet(tmp_path / "rows.parquet", [verl_row("A?"), verl_row("B?")])
    line = [
        f"data.train_files={file}",
        f"{MODEL}.path={model}",
        f"{ACTOR}.policy_loss.loss_mode=sdpo",
    ]
    config = job_of(
        *line,
        "actor_rollout_ref.rollout.n=3",
        *(f"{ACTOR}.self_distillation.{o}" for o in (*TEMPLATES, *options)),
    )
    prompts, _ = load_splits(config, tokenizer := Tokenizer(model, config.model))
    encoded = prompts.encode([prompts[0], prompts[1]])
    batch = Batch.of_rows([(encoded[row // 3], [5]) for row in range(6)]).with_columns(
        prompts={row: Prompt(row, np.array(ids), row) for row, ids in enumerate(encoded)},
        texts=objects(TEXTS),
        scores=np.array(scores),
        extras={"feedback": objects(["wrong", "", "", "end</s>", " ", None])},
    )
    batch = add_teacher_prompts(batch, MixedRows({"": prompts}), config.sdpo, 512, meter := Meter())
    assert not any(EOS in ids for ids in batch.teacher_prompts), "feedback stays text"
    texts = [tokenizer.backend.decode(ids) for ids in batch.teacher_prompts]
    assert all(text.endswith("\na:") for text in texts if text)
    return [text.removeprefix("<s>u:").removesuffix("\na:") for text in texts], meter


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], ["A?|S yes {0}|", "A?|S also|", "A?|S yes {0}|", "B?||F end</s>"]),
        (
            ["dont_reprompt_on_self_success=false", "include_environment_feedback=false"],
            ["A?|S yes {0}|"] * 3 + [""],
        ),
        (
            ["environment_feedback_only_without_solution=false", "success_reward_threshold=1"],
            ["A?|S yes {0}|F wrong", "", "A?|S yes {0}|", "B?||F end</s>"],
        ),
        (
            ["remove_thinking_from_demonstration=false", "max_reprompt_len=14"],
            ["A?|S <th", "A?|S als", "A?|S <th", "B?||F en"],
        ),
    ],
)
def test_prompts(tmp_path, tiny_model, options, expected):
    assert taught(tmp_path, tiny_model(), *options)[0] == [*expected, "", ""]


def test_a_replay_names_what_the_estimator_misses_too():
    line = f"{ACTOR}.policy_loss.loss_mode=sdpo", "algorithm.adv_estimator=remax"
    missing = Distillation.missing_columns(config_with(*line), Batch.of_rows([([1], [2])]))
    assert [one.partition(",")[0] for one in missing] == [
        "no greedy baselines",
        "no teacher's prompts",
    ]


def test_metrics(tmp_path, tiny_model):
    assert {
        name.partition("/")[2]: value for name, value in taught(tmp_path, tiny_model())[1].items()
    } == pytest.approx(
        {
            "success_group_fraction": 1 / 2,
            "success_sample_fraction": 3 / 6,
            "feedback_available_fraction": 2 / 6,
            "feedback_used_fraction": 1 / 6,
            "reprompt_sample_fraction": 4 / 6,
            "reprompt_truncated_fraction": 0,
            "empty_target_batch": 0,
        }
    )
    _, meter = taught(tmp_path, tiny_model(), "max_reprompt_len=18")
    assert meter["self_distillation/reprompt_truncated_fraction"] == 3 / 4
    _, meter = taught(tmp_path, tiny_model(), "include_environment_feedback=false", scores=[0] * 6)
    assert meter["self_distillation/empty_target_batch"] == 1


def test_a_prompt_that_must_not_be_cut(tmp_path, tiny_model):
    with pytest.raises(StopError, match="row 1: the teacher's prompt has 19 tokens, and 14 fit"):
        taught(tmp_path, tiny_model(), "max_reprompt_len=14", "reprompt_truncation=error")
