import json
from urllib.parse import quote

import pytest

from config.errors import UserError, printable
from config.secrets import KnownSecrets, redacted
from config.show import stored_settings, without_secrets
from tests.support.launches import config_with

KWARGS = "custom_reward_function.reward_kwargs"


@pytest.mark.parametrize(
    "override",
    [
        *(
            f"{KWARGS}.{name}=open-sesame"
            for name in ("auth", "accessToken", "api_keys.judge", "APIKEY", "db_passwd")
        ),
        *(
            f"{KWARGS}.{name}=[open-sesame]"
            for name in ("api_tokens", "OPENAIKEY", "db_pw", "oauth")
        ),
        f"{KWARGS}.headers=['X-Api-Key: open-sesame','Authorization: Basic open-sesame']",
        f"{KWARGS}.database='host=db password=open-sesame'",
        f"""{KWARGS}.json='{{"model": "a", "api_key": "open-sesame"}}'""",
        f"{KWARGS}.plain=gsk_0sesame0123456789abcdef",
        f"{KWARGS}.plain='${{oc.env:${{vars.name}}}}'",
        f"{KWARGS}.headers={{X-Auth-Id:open-sesame,Cookie:open-sesame}}",
        f"{KWARGS}.judges=[{{clientSecret:open-sesame}}]",
        f"{KWARGS}.url='https://judge/v1?x=1&key=open-sesame'",
        f"{KWARGS}.url='https://me:open@sesame@judge/v1'",
        f"{KWARGS}.header='Bearer open-sesame'",
        f"{KWARGS}.plain=sk-0sesame0123456789abcdef",
        f"{KWARGS}.plain=sesame-of-the-shell",
        f"{KWARGS}.plain=${{oc.env:ANYTHING}}",
        f"{KWARGS}.plain='x/${{oc.env:ANYTHING}}/y'",
        f"{KWARGS}.plain=${{vars.indirect}}",
        f"{KWARGS}.plain='${{oc.decode:${{oc.env:SEVERAL}}}}'",
        "trainer.experiment_name=${oc.env:ANYTHING}",
        "ray_kwargs.ray_init.runtime_env.env_vars.HF_TOKEN=open-sesame",
        "actor_rollout_ref.rollout.agent.command='env SEARCH_KEY=open-sesame python agent.py'",
        "actor_rollout_ref.rollout.agent.command='python agent.py --api-key open-sesame "
        "--token=open-sesame'",
    ],
)
def test_no_form_of_a_secret_is_kept(override, monkeypatch):
    monkeypatch.setenv("ANYTHING", "any sesame")
    monkeypatch.setenv("SEVERAL", '["one-sesame", "two-sesame"]')
    monkeypatch.setenv("SOME_API_KEY", "sesame-of-the-shell")
    monkeypatch.setenv("NAMED", "named sesame")
    config = config_with("vars={indirect:${oc.env:ANYTHING},name:NAMED}", override)
    assert "sesame" not in json.dumps(without_secrets(config))


def test_ordinary_values_stay(monkeypatch):
    monkeypatch.setenv("LR", "0.5")
    kept = {
        "max_tokens": 5,
        "eos_token_id": 2,
        "monkey": "x",
        "url": "http://judge/v1?model=a",
        "use_auth": True,
    }
    kept |= {
        "judge": "/models/hf_Qwen2.5-7B-Instruct",
        "rule": "Bearer authentication is off: see port=80",
    }
    config = config_with(
        "actor_rollout_ref.actor.optim.lr=${oc.env:LR}", "data.prompt_key=question"
    )
    stored = without_secrets(config.with_values({f"reward.{KWARGS}": kept}))
    assert stored["reward"]["custom_reward_function"]["reward_kwargs"] == kept
    assert stored["data"]["prompt_key"] == "question"
    assert stored["actor_rollout_ref"]["actor"]["optim"]["lr"] == 0.5


def test_messages_and_older_runs_show_no_secret():
    config_with(f"{KWARGS}.auth=sesame42")
    assert printable("401 for sesame42") == "401 for <hidden>"
    config_with(f"{KWARGS}.headers.Authorization='Bearer sesame43'")
    assert printable("401 for sesame43") == "401 for <hidden>"
    for unreadable in (f"{KWARGS}.password=se(same", f"{KWARGS}={{password:se(same}}"):
        with pytest.raises(UserError) as refusal:
            config_with(unreadable)
        assert "same" not in str(refusal.value)
    older = {"reward": {"custom_reward_function": {"reward_kwargs": {"auth": "sesame"}}}}
    assert stored_settings(older)[f"reward.{KWARGS}.auth"] == "<hidden>"


def test_a_known_secret_is_hidden_however_it_is_quoted(monkeypatch):
    quoted, lines = 'a"b/c+4sesame', "first0sesame0line\nsecond0sesame0line"
    monkeypatch.setenv("ODD_PASSWORD", quoted)
    monkeypatch.setenv("SIGNING_KEY", lines)
    monkeypatch.setenv("DATABASE_URL", "postgres://me:5sesame5@db/main?sslpassword=6sesame6")
    config_with(f"{KWARGS}.url='https://me:7sesame7@judge/v1'")
    texts = [quoted, json.dumps(quoted), quote(quoted, safe=""), *lines.split(), repr(lines)]
    texts += ["5sesame5", "6sesame6", "7sesame7", "(ghp_0sesame0123456789abcdef)"]
    assert "sesame" not in str(KnownSecrets().hide({"5sesame5": [{"texts": texts}]}))
    assert all(map(KnownSecrets().found_in, texts))


def test_code_that_only_mentions_credentials_stays_as_it_is_in_data_but_not_in_messages():
    code = 'get(f"ssh://git@host/a?key={key}", auth="Bearer {token_here}")  # task-0123456789abcdef'
    assert KnownSecrets().hide([code, 1.5, None]) == [code, 1.5, None]
    assert redacted(code) == (
        'get(f"ssh://<hidden>@host/a?key=<hidden>", auth="Bearer <hidden>")'
        "  # task-0123456789abcdef"
    )


def test_what_a_model_may_have_to_write_stays_in_data(monkeypatch):
    own_session, key = "eyJ0sesame0.of-the-job.signed", "0f1e2d3c-4b5a-6978-8796-a5b4c3d2e1f0"
    variables = {
        "DATA": "openai/gsm8k",
        "EOS_TOKEN": "<|end_of_solution|>",
        "SESSION": own_session,
        "JUDGE": key,
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    config_with(
        f"{KWARGS}={{data:${{oc.env:DATA}},judge:${{oc.env:JUDGE}},stop_token:'</final_answer_tag>'}}"
    )
    ordinary = ["val-core/openai/gsm8k/acc", "<|end_of_solution|>", "</final_answer_tag>"]
    ordinary += [
        "sk_GradientBoostingClassifier",
        "hf_PreTrainedTokenizerFast",
        "eyJhbGciOiJIUzI1NiJ9.e30.of-a-task",
    ]
    assert KnownSecrets().hide(ordinary) == ordinary
    assert not KnownSecrets().found_in(" ".join(ordinary))
    assert KnownSecrets().hide([own_session, key, "hf_" + "aB" * 17]) == ["<hidden>"] * 3
    assert redacted(ordinary[-1]) == "<hidden>"


def test_printed_json_stays_valid():
    printed = json.dumps('GET "https://judge/?key=abc"\nnext')
    assert json.loads(redacted(printed)) == 'GET "https://judge/?key=<hidden>"\nnext'
