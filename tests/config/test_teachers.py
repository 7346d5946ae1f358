"""The keys of verl's `distillation` section, and those of served models."""

import pytest

from config.errors import UserError
from config.show import without_secrets
from tests.support.launches import ACTOR, REQUIRED, config_with, job_of
from trainer.algorithms.registry import roles_of

TEACHERS, LOSS = "distillation.teacher_models", "distillation.distillation_loss"
ONE = ["distillation.enabled=true", f"{TEACHERS}.teacher_model.url=http://127.0.0.1:1"]
TWO = [*ONE, f"{TEACHERS}.teacher_model.key=openai/gsm8k", f"+{TEACHERS}.b.model_path=org/b"]


def test_an_entry_with_verls_default_name_stays_beside_others():
    engine = f"{TEACHERS}.b.inference.tensor_model_parallel_size=2"
    config = config_with(
        *TWO, f"{TEACHERS}.b.key=[7,code]", engine, f"{LOSS}.use_task_rewards=False"
    )
    stored = without_secrets(config)["distillation"]["teacher_models"]
    assert [one["key"] for one in stored.values()] == [["openai/gsm8k"], ["7", "code"]]
    changed = config.with_values({f"{TEACHERS}.b.model_path": "other"})
    paths = {name: role.model.path for name, role in roles_of(changed).items()}
    assert paths == {"actor": "model", "teacher.b": "other"}
    assert config.value(f"{TEACHERS}.b.model_path") == "org/b"


@pytest.mark.parametrize(
    ("overrides", "problem"),
    [
        (ONE[:1], "needs a teacher"),
        (TWO, r"b\.key is not set"),
        ([*TWO, f"{TEACHERS}.b.key=openai/gsm8k"], "both have the key"),
        ([*ONE, f"{TEACHERS}.b.num_replicas=1"], "b names no model"),
        ([*ONE, f"{TEACHERS}.b.uri=x"], r"Unknown key .*b\.uri\. Did you mean url"),
        ([*ONE, f"{TEACHERS}.url=x"], "is a section"),
        ([*ONE, f"{LOSS}.loss_mode=k1"], "does not depend on the teacher"),
        ([*ONE, f"{LOSS}.loss_mode=forward_kl_topk", f"{LOSS}.topk=null"], "whole vocabulary"),
        ([*ONE, f"{ACTOR}.policy_loss.loss_mode=sdpo"], "the student's top k"),
        ([*ONE, f"{LOSS}.use_task_rewards=false", "algorithm.adv_estimator=gae"], "is wasted"),
        ([*ONE, f"{TEACHERS}.teacher_model.url=host:8000"], "must be an address"),
        ([*ONE, f"{TEACHERS}.teacher_model.url='http://a:sesame@host'"], "without a login"),
        ([*ONE, f"{TEACHERS}.teacher_model.api_key_env=sesame"], "must name an environment"),
        ([*ONE, f"{TEACHERS}.teacher_model.api_key=sesame"], "Did you mean api_key_env"),
    ],
)
def test_a_mistake_is_refused_with_its_cure(overrides, problem):
    with pytest.raises(UserError, match=problem) as refusal:
        job_of(*REQUIRED, *overrides)
    assert "sesame" not in str(refusal.value)
