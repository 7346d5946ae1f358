"""`environments.<name>`: what each takes from the run, and what is refused."""

import pickle

import pytest

from config.commands import COMMANDS
from config.errors import UserError
from config.load import interpret
from config.show import flattened, without_secrets
from tests.support.launches import ROLLOUT, job_of
from trainer.checks.settings import setting_notes

RUN = ["actor_rollout_ref.model.path=m", "algorithm.adv_estimator=grpo", f"{ROLLOUT}.n=4"]
TWO = [*RUN, "environments.a.data.train_files=a.jsonl", "environments.b.data.train_files=b.jsonl"]


def test_an_environment_takes_from_the_run_what_it_does_not_set(tmp_path):
    (tmp_path / "mix.yaml").write_text("""
data: {train_files: all.parquet, val_files: val.parquet, max_prompt_length: 100}
custom_reward_function: {path: run.py, name: own}
actor_rollout_ref: {rollout: {agent: {command: ./agent}}}
environments:
  same: {weight: 3}
  gone: {weight: 1}
  code:
    data: {train_files: code.jsonl, max_response_length: 2000}
    reward: {functions: ["code.py:passes"]}
    actor_rollout_ref: {rollout: {n: 2, agent: {path: agent.py}}}
  aime:
    data: {val_files: aime.jsonl, max_prompt_length: 900}
    custom_reward_function: {path: aime.py}
    actor_rollout_ref: {rollout: {val_kwargs: {n: 32, temperature: 0.6}}}
""")
    config = job_of(f"-cp={tmp_path}", "-cn=mix", *RUN, "environments.gone=null")
    same, code, aime = pickle.loads(pickle.dumps(config)).by_environment.values()
    assert (same.data, same.reward, same.rollout) == (config.data, config.reward, config.rollout)
    assert [own.membership.share.fraction for own in (same, code, aime)] == [0.75, 0.25, 0]
    # Files, rewards and agents are each replaced as a whole.
    assert (code.data.val_files, aime.data.train_files) == ([], [])
    assert (code.reward.custom_reward_function.path, code.rollout.agent.command) == (None, None)
    assert aime.reward.custom_reward_function.name == "compute_score"
    assert code.reward.reward_kwargs.max_resp_len == 2000, "it follows the environment's limit"
    assert [own.context_length for own in (same, code, aime, config)] == [612, 2100, 1412, 2100]
    assert (config.widest.context_length, config.widest.rollout.n) == (2100, 4)
    assert config.actor.loss_scale_factor == 2000
    shown = COMMANDS["ppo"].own_part(without_secrets(config))
    printed, problems = interpret(dict(flattened(shown)))
    assert (printed.by_environment["code"].rollout, problems) == (code.rollout, [])
    assert list(setting_notes(config)) == []


def test_the_runs_key_does_not_go_to_an_environments_own_server():
    served = (
        "reward.reward_model={enable:true,model_path:m,url:'http://localhost:1',api_key_env:KEY}"
    )
    config = job_of(*TWO, served, "environments.b.reward.reward_model.url=http://localhost:2")
    keys = [own.reward.reward_model.api_key_env for own in config.by_environment.values()]
    assert keys == ["KEY", None]
    agent = f"{ROLLOUT}.agent"
    remote = f"{agent}={{openenv_url:'http://localhost:1',openenv_headers:{{Authorization:x}}}}"
    config = job_of(*TWO, remote, f"environments.b.{agent}.openenv_url=http://localhost:2")
    headers = [own.rollout.agent.openenv_headers for own in config.by_environment.values()]
    assert headers == [{"Authorization": "x"}, {}]


def test_the_runs_key_does_not_go_to_an_environments_own_verifiers_client():
    client = f"{ROLLOUT}.agent.verifiers.env.user.client"
    of_run = {"base_url": "http://localhost:1", "api_key_var": "KEY", "headers": {"Token": "x"}}
    config = job_of(
        *TWO,
        f"{client}={{base_url:'http://localhost:1',api_key_var:KEY,headers:{{Token:x}}}}",
        f"environments.b.{client}.base_url=http://localhost:2",
    )
    options = [own.rollout.agent.verifiers.env for own in config.by_environment.values()]
    assert [one["user"]["client"] for one in options] == [
        of_run,
        {"base_url": "http://localhost:2"},
    ]


def test_a_key_of_the_users_own_may_serve_only_one_environment():
    config = job_of(*TWO, "greeting=Hi", "environments.b.data.system_prompt=${greeting}")
    assert [own.data.system_prompt for own in config.by_environment.values()] == [None, "Hi"]
    with pytest.raises(UserError, match="Unknown key greeting"):
        job_of(*TWO, "greeting=Hi")


def test_another_command_stays_in_the_runs_workspace():
    agent = f"{ROLLOUT}.agent"
    run = f"{agent}={{command:first,workspace:{{enable:true}}}}"
    config = job_of(*TWO, run, f"environments.b.{agent}={{command:second,path:null}}")
    assert config.by_environment["b"].rollout.agent.workspace.enable


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("environments.a.data.shufle=true", r"environments\.a: Unknown key .* data\.shuffle\?"),
        ("environments.a.wieght=2", r"environments\.a: Unknown key wieght"),
        ("environments.a.data.train_batch_size=4", "all environments share this setting"),
        ("environments.a.actor_rollout_ref.actor.optim.lr=1", "all environments share"),
        ("environments.a.environments.c.weight=1", "all environments share"),
        ("environments.a.weight=-1", r"environments\.a\.weight must be"),
        ("environments.a.weight=0", r"environments\.a: It neither trains nor validates"),
        ("environments.c=3", "is a section"),
        ("environments.a$b.weight=1", "cannot name an environment"),
        (f"environments.b.{ROLLOUT}.n=1", r"environments\.b: grpo compares"),
        (f"environments.b.{ROLLOUT}.multi_turn.enable=true", r"environments\.b: The tool loop"),
        ("trainer.best_metric=val-core/mean", "needs validation"),
    ],
)
def test_a_mistake_is_refused_with_its_environments_name(override, message):
    with pytest.raises(UserError, match=message) as error:
        job_of(*TWO, override)
    assert len(error.value.problems) == 1


def test_only_rl_has_environments_and_one_must_train():
    with pytest.raises(UserError, match="a setting of RL"):
        job_of("--entry=sft", "model.path=m", "data.train_files=f", "environments.a.weight=1")
    with pytest.raises(UserError, match="No environment trains"):
        job_of(*RUN, "environments.a.data.val_files=a.jsonl")


def test_a_key_without_effect_is_noted_unless_some_environment_uses_it():
    val = ["environments.a.data.val_files=v.jsonl", "trainer.test_freq=2"]
    assert list(setting_notes(job_of(*TWO, *val))) == []
    [note] = setting_notes(job_of(*TWO, *val, "environments.b.data.val_max_samples=3"))
    assert note.startswith("environments.b: environments.b.data.val_max_samples has no effect")
    [note] = setting_notes(job_of(*TWO, "data.train_files=unread.jsonl"))
    assert "Each environment has its own" in note


def test_an_environments_secrets_are_hidden_and_its_column_names_are_not():
    secret = "environments.a.reward.custom_reward_function.reward_kwargs.api_key=hunter2hunter2"
    stored = without_secrets(job_of(*TWO, secret, "environments.a.data.answer_key=answer"))
    assert "hunter2" not in str(stored)
    assert stored["environments"]["a"]["data.answer_key"] == "answer"
