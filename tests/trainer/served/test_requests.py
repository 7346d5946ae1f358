"""Requests to a served model: their contexts, their faults, and the checks before a run."""

import copy
import json
import threading
import time

import numpy as np
import pytest
import torch
import transformers as tf

from config.errors import StopError, UserError
from config.schema import RequestConfig, ServedConfig
from rollout.batch import Batch
from rollout.tokenizer import Tokenizer
from tests.support import naive
from tests.support.launches import config_with, wait_until
from tests.support.servers import free_port, stand_in
from trainer.served import identity
from trainer.served import server as client
from trainer.served.language_model import ServedModel
from trainer.served.server import ModelCard, Server
from trainer.served.teacher import teacher_problems

COMPLETIONS = "/v1/completions"
ROW = Batch.of_rows([([5, 6], [7, 8, 9])])


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    monkeypatch.setattr(client, "FIRST_PAUSE_S", 0.005)
    monkeypatch.setattr(client, "CHECK_INTERVAL_S", 0.01)
    monkeypatch.setattr(identity, "CODE_POINTS", [range(0x200)])


@pytest.fixture
def server(tiny_model):
    with stand_in(tiny_model()) as server:
        yield server


def client_of(url, api_key_env=None, served_model_name=None, **limits):
    served = ServedConfig(url, served_model_name, api_key_env)
    return Server("teacher", served, RequestConfig(**limits), "requests")


def model_of(server, top_k=0, **limits):
    return ServedModel(client_of(server.url, **limits), server.name, top_k)


def test_each_branch_is_scored_after_the_context_in_which_it_was_sampled(server):
    row = Batch.of_rows([([5, 6], range(10, 22))]).with_columns(
        mask=np.array([1, 1, 0, 1, 0, 1, 1, 0, 0, 1, 1, 0], bool),
        forks=np.array([0, 0, 0, 0, 2, 0, 0, 0, 0, 0, 0, 0]),
        restarts=np.arange(12) == 7,
    )
    contexts = [[5, 6, 10, 11, 12, 13], [5, 6, 10, 11, 14, 15, 16], [17, 18, 19, 20]]
    expected = {}
    for ids in contexts:
        with torch.no_grad():
            log_probs = server.model(torch.tensor([ids])).logits[0].log_softmax(-1)
        expected |= dict(zip(ids[1:], log_probs.numpy(), strict=False))
    trained = row.token_ids[row.mask].tolist()

    found = model_of(server).forward(row, teacher_log_probs="log_probs").teacher_log_probs
    assert sorted(body["prompt"] for body in server.sent_to(COMPLETIONS)) == contexts
    assert found[row.mask] == pytest.approx([expected[one][one] for one in trained], abs=1e-5)
    ids = model_of(server, 20).forward(row, listed_ids="top_ids").listed_ids[row.mask]
    assert list(map(set, ids)) == [set(expected[one].argsort()[-20:]) for one in trained]


def changing_entries(change):
    def fault(path, answer):
        entries = answer["choices"][0]["prompt_logprobs"]
        return {"choices": [{"prompt_logprobs": change(entries)}]}

    return fault


FAULTS = {
    "status 503": lambda *_: 503,
    "status 429": lambda *_: 429,
    "timed out": lambda *_: time.sleep(0.3),
    "missing required field": lambda *_: {"error": "none"},
    "log-probs for 4 of 5 tokens": changing_entries(lambda entries: entries[:-1]),
    "lacks the token": changing_entries(lambda entries: [None, *entries[:-1]]),
    "got `null`": changing_entries(lambda entries: [*entries[:-1], {9: {"logprob": None}}]),
    "malformed": changing_entries(lambda entries: [*entries[:-1], {9: {"logprob": np.nan}}]),
    "above 0": changing_entries(lambda entries: [*entries[:-1], {9: {"logprob": 2.0}}]),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_is_retried_and_stops_the_run_if_it_lasts(server, cause):
    timeout_s = 0.1 if cause == "timed out" else 60
    server.fault = FAULTS[cause]
    with pytest.raises(StopError, match=f"has been failing .*{cause}"):
        model_of(server, outage_timeout_s=0.01, timeout_s=timeout_s).forward(ROW)
    faults = [FAULTS[cause]]
    server.fault = lambda *given: faults.pop()(*given) if faults else None
    found = model_of(server, timeout_s=timeout_s).forward(ROW, teacher_log_probs="log_probs")
    expected = naive.log_probs_and_entropy(server.model, ROW)[0][0].detach()
    assert found.teacher_log_probs == pytest.approx(expected, abs=1e-5)


def test_an_outage_that_ends_before_the_driver_waits_costs_nothing(server, messages):
    server.fault = lambda *_: 502
    model = model_of(server, outage_timeout_s=0)
    model.begin(ROW)
    wait_until(lambda: len(server.requests) > 2)
    server.fault = lambda *_: None
    wait_until(lambda: "answers again" in messages.text)
    count = len(server.requests)
    model.forward(ROW)
    assert (len(server.requests), messages.text.count("are retried")) == (count, 1)


def test_requests_are_bounded_and_those_of_dropped_groups_are_not_sent(server):
    batch, may_answer = naive.random_batch(), threading.Event()
    server.fault = lambda *_: may_answer.wait(60) and None
    model = model_of(server, max_concurrent=3)
    model.begin(batch)
    wait_until(lambda: len(server.requests) == 3)
    model.cancel({2, 3})
    time.sleep(0.05)
    assert len(server.requests) == 3
    may_answer.set()
    model.forward(kept := batch.where(~np.isin(batch.groups, [2, 3])))
    assert len(server.requests) == len(kept)


def test_a_server_that_is_starting_is_waited_for_up_to_a_deadline(server, messages):
    with pytest.raises(StopError, match=r"not answered within 0.03 s: .*startup_timeout_s"):
        client_of(f"http://127.0.0.1:{free_port()}").models(0.03)
    server.fault = lambda *_: 503 if len(server.requests) < 3 else None
    assert [card.id for card in client_of(f"{server.url}/v1/").models(60)] == [server.name]
    assert messages.text.count("does not answer yet") == 2


def test_the_key_is_sent_and_never_shown(server, monkeypatch, messages):
    server.key = "sesame"
    with pytest.raises(UserError, match="names TEACHER_KEY, which is not set"):
        model_of(server, api_key_env="TEACHER_KEY")
    monkeypatch.setenv("TEACHER_KEY", "barley")
    with pytest.raises(StopError, match=r"401, 'Bearer <hidden> is wrong'. Check the API key"):
        model_of(server, api_key_env="TEACHER_KEY").forward(ROW)
    monkeypatch.setenv("TEACHER_KEY", "sesame\n")
    server.fault = lambda *_: 500 if len(server.requests) == 1 else None
    model_of(server, api_key_env="TEACHER_KEY").forward(ROW)
    assert "Down, for" in messages.text and "sesame" not in messages.text


def test_the_model_is_chosen_by_its_name_or_path_and_never_guessed():
    base, alias, adapter = ModelCard("a", "org/a"), ModelCard("b", "org/a"), ModelCard("c", "lora")

    def chosen(cards, *paths, name=None):
        return identity.chosen_model(client_of("http://127.0.0.1:1", None, name), cards, paths).id

    assert chosen([base, alias]) == chosen([adapter, base], "org/a") == "a"
    assert chosen([base, adapter], "org/a", name="c") == "c"
    for arguments in ([[base, adapter]], [[base], "org/b"], [[]]):
        with pytest.raises(StopError, match=r"name the model that you mean in teacher\.served_"):
            chosen(*arguments)


def problems_of(server, folder, *overrides):
    teacher = f"distillation.teacher_models.one.url={server.url}"
    config = config_with("distillation.enabled=true", teacher, *overrides)
    tokenizer = Tokenizer(folder, config.model)
    return " ".join(teacher_problems(config.distillation, "one", tokenizer, 100, 0))


@pytest.mark.parametrize(
    ("swapped", "problem"),
    [("xy", "id 89 is 'y' there, and 'x' here"), ("¡¢", "'¡' has the id 97"), ("ĠĊ", "has the id")],
)
def test_two_tokens_that_have_changed_places_are_found(server, tiny_model, swapped, problem):
    files = json.loads((tiny_model() / "tokenizer.json").read_text())
    ids, (first, second) = files["model"]["vocab"], swapped
    ids[first], ids[second] = ids[second], ids[first]
    backend = type(server.tokenizer.backend_tokenizer).from_str(json.dumps(files))
    server.tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=backend)
    assert problem in problems_of(server, tiny_model())


def test_a_teacher_may_have_further_tokens_and_must_have_room(server, tiny_model):
    server.tokenizer = copy.deepcopy(server.tokenizer)
    server.tokenizer.add_tokens(["<think>", "a\nb"])
    assert problems_of(server, tiny_model()) == ""
    server.context = 100
    top_k = "distillation.distillation_loss.loss_mode=forward_kl_topk"
    problems = problems_of(server, tiny_model(), top_k)
    assert "--max-model-len 101" in problems and "--max-logprobs 32" in problems
