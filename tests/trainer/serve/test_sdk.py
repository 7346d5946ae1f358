"""The real SDK against the server, compared with stock transformers and peft."""

import pickle
import uuid
from unittest import mock

import numpy as np
import pytest
import tinker
import torch
from tinker import types

from tandem_internal.session_values import Row
from tests.support.models import EOS, stock_adapted, stock_model
from tests.support.tinker_servers import datum, lesson
from trainer.serve.datums import Datum
from trainer.serve.layout import Layout
from trainer.session.session import Session

PROMPT = list(range(40, 64))
ASK = types.ModelInput.from_ints(PROMPT)
# A step then moves each weight by -g / (|g| + EPS), which shows the gradient g.
EPS = 1000.0
REVEALING = types.AdamParams(learning_rate=1, beta1=0, beta2=0, eps=EPS)
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def client(server, service):
    """An adapter whose matrices are no longer zero."""
    client = service.create_lora_training_client(server.model, rank=4, seed=1).result()
    client.forward_backward([lesson()], "cross_entropy")
    client.optim_step(types.AdamParams(learning_rate=0.003)).result()
    return client


@pytest.fixture
def stock(server, client, tmp_path):
    """Gives the adapter as it is now, exported and loaded by stock peft."""

    def load():
        path = client.save_weights_external(name := uuid.uuid4().hex).result().path
        return stock_adapted(stock_model(server.model), server.download(path, tmp_path / name))

    return load


def all_log_probs(model, tokens):
    return model(torch.tensor([tokens])).logits[0].log_softmax(-1)


def column(one, name):
    return one.loss_fn_inputs[name].to_torch()


def log_probs_of(model, one):
    targets = column(one, "target_tokens")
    every = all_log_probs(model, one.model_input.to_ints())
    return every.gather(1, targets.reshape(len(targets), -1)).reshape(targets.shape)


def assert_as_stock(client, stock, data, submit, loss_of):
    """`loss_of` takes a datum, its log-probs and the model."""
    before = stock()
    passed, stepped = submit(), client.optim_step(REVEALING)
    log_probs = [log_probs_of(before, one) for one in data]
    loss = sum(loss_of(one, own, before) for one, own in zip(data, log_probs, strict=True))
    loss.backward()
    assert passed.result().metrics["loss:sum"] == pytest.approx(loss.item(), rel=1e-4, abs=1e-4)
    for output, expected in zip(passed.result().loss_fn_outputs, log_probs, strict=True):
        torch.testing.assert_close(output["logprobs"].to_torch(), expected, atol=1e-4, rtol=0)
    stepped.result()
    after = dict(stock().named_parameters())
    trained = {name: one for name, one in before.named_parameters() if one.requires_grad}
    assert any("lm_head" in name for name in trained)
    moved = torch.cat([(one - after[name]).flatten() for name, one in trained.items()])
    gradient = torch.cat([one.grad.flatten() for one in trained.values()])
    expected = gradient / (gradient.abs() + EPS)
    assert (moved - expected).norm() < 2e-3 * expected.norm()


def weighted(one, log_probs, _=None):
    return -(column(one, "weights") * log_probs).sum()


def responses(**columns):
    """Three responses to one prompt, and one to another."""
    generator = np.random.default_rng(0)
    data = []
    for prompt, length in [(PROMPT, 3), ([9, 8], 2), (PROMPT, 5), (PROMPT, 1)]:
        zeros = [0.0] * (len(prompt) - 1)
        own = {
            name: zeros + generator.normal(*how, length).tolist() for name, how in columns.items()
        }
        data.append(datum(prompt + generator.integers(2, 300, length).tolist(), **own))
    return data


def test_cross_entropy_and_its_gradient_are_those_of_stock_peft(client, stock):
    data = responses(weights=(0, 1))

    def submit():
        return client.forward_backward(data, "cross_entropy")

    assert_as_stock(client, stock, data, submit, weighted)


@slow
def test_targets_may_be_any_tokens_at_any_width_and_sparse(client, stock):
    shifted, *_ = responses(weights=(0, 1))
    wide = torch.zeros(len(PROMPT), 9, dtype=torch.int64)
    wide[-2:, :3] = torch.tensor([[7, 9, 7], [3, 0, 2]])
    other = wide.clone()
    other[3, 1] = 17  # It has no weight, but a log-prob of its own.
    weights = (wide > 0) * 0.5
    data = [
        *(types.Datum(ASK, {"target_tokens": t, "weights": weights}) for t in (wide, wide, other)),
        shifted,
        datum([5, 6, 7], target_tokens=[[1, 2], [3, 4]], weights=[[1.0, -1.0], [0.5, 2.0]]),
    ]
    assert data[0].loss_fn_inputs["weights"].sparse_crow_indices
    unshifted = [datum([5, 6, 7, 8], target_tokens=[9, 9, 2], weights=[1.0, 2.0, 3.0]), shifted]
    for own in (data, unshifted):
        assert_as_stock(
            client, stock, own, lambda d=own: client.forward_backward(d, "cross_entropy"), weighted
        )


def clipped(ratio, advantages, low, high):
    return -torch.minimum(ratio * advantages, ratio.clamp(low, high) * advantages)


def gspo(new, old, advantages):
    ratio = (new - old)[old != 0].mean().exp().detach() * (new - new.detach()).exp()
    return clipped(ratio, advantages, 0.9, 1.1)


BAND = {"clip_low_threshold": 0.9, "clip_high_threshold": 1.1}
FORMULAS = {
    "importance_sampling": ({}, lambda new, old, a: -(new - old).exp() * a),
    "ppo": ({}, lambda new, old, a: clipped((new - old).exp(), a, 0.8, 1.2)),
    "cispo": (BAND, lambda new, old, a: -(new - old).exp().clamp(0.9, 1.1).detach() * new * a),
    "dro": ({"beta": 0.3}, lambda new, old, a: -new * a + 0.15 * (new - old) ** 2 * (old != 0)),
    "gspo": (BAND, gspo),
}


@slow
@pytest.mark.parametrize("loss", FORMULAS)
def test_a_policy_loss_follows_its_formula(client, stock, loss):
    data, (options, formula) = responses(logprobs=(-6, 0.5), advantages=(0, 1)), FORMULAS[loss]

    def loss_of(one, log_probs, _):
        return formula(log_probs, column(one, "logprobs"), column(one, "advantages")).sum()

    assert_as_stock(
        client, stock, data, lambda: client.forward_backward(data, loss, options), loss_of
    )


@slow
def test_a_custom_loss_has_its_gradient(client, stock):
    def squares(_, log_probs):
        return sum((own[-2:] ** 2).sum() for own in log_probs), {}

    data = responses()
    assert_as_stock(
        client,
        stock,
        data,
        lambda: client.forward_backward_custom(data, squares),
        lambda _, own, __: squares(None, [own])[0],
    )


def with_spans(sequence, advantage, offset=0):
    zeros, length = [0.0] * (len(PROMPT) - 1), len(sequence.tokens)
    one = datum(
        PROMPT + sequence.tokens,
        logprobs=zeros + sequence.logprobs,
        advantages=zeros + [advantage] * length,
    )
    own = {"sequence_id": sequence.sequence_id}
    spans = [
        types.PromptProvenanceSpan(**own, offset=1, length=len(zeros)),
        types.SampledProvenanceSpan(**own, offset=offset, length=length),
    ]
    return one.with_provenance(model_input=spans, loss_fn_inputs=spans)


@slow
def test_score_centering_stands_in_for_stable_reinforce(server, service, client, stock, messages):
    sampler = service.create_sampling_client(base_model=server.model, record_stability_info=True)
    params = types.SamplingParams(max_tokens=4, temperature=0.3, seed=1)
    group = sampler.result().sample(ASK, 3, params).result().sequences
    data = [with_spans(one, advantage) for one, advantage in zip(group, (1, -2, 0.5), strict=True)]
    base = stock_model(server.model)

    def in_band(ratio):
        return ratio * ((ratio >= 0.5) & (ratio <= 5))

    def loss_of(one, log_probs, model):
        tokens, sampled = one.model_input.to_ints(), slice(len(PROMPT) - 1, None)
        q, ids = (all_log_probs(base, tokens)[sampled] / 0.3).softmax(-1).topk(8)
        top = all_log_probs(model, tokens)[sampled].gather(1, ids)
        p = top.exp()
        assert (in_band(p / q) == 0).any()
        has_tail = in_band((1 - p.sum(1, keepdim=True)) / (1 - q.sum(1, keepdim=True))) > 0
        centre = ((q * in_band(p / q) - has_tail * p).detach() * top).sum(1)
        weight = in_band((log_probs - column(one, "logprobs"))[sampled].exp()).detach()
        return -(column(one, "advantages")[sampled] * (weight * log_probs[sampled] - centre)).sum()

    assert_as_stock(
        client, stock, data, lambda: client.forward_backward(data, "stable_reinforce"), loss_of
    )
    assert "score centering in its place" in messages.text
    unrecorded = service.create_sampling_client(base_model=server.model).result()
    wrong = {
        "differ from the sample": with_spans(group[0], 1, offset=1),
        "record_stability_info": with_spans(
            unrecorded.sample(ASK, 1, params).result().sequences[0], 1
        ),
        "with_provenance": responses(logprobs=(-6, 1), advantages=(0, 1))[0],
    }
    for cause, one in wrong.items():
        with pytest.raises(tinker.BadRequestError, match=cause):
            client.forward([one], "stable_reinforce").result()


def test_datums_share_a_beginning_that_has_no_loss():
    def of(tokens, first_weighted):
        weights = (np.arange(len(tokens) - 1) >= first_weighted).astype(np.float32)
        return Datum(np.array(tokens[:-1]), np.array(tokens[1:]), {"weights": weights})

    shared = [of([*PROMPT, 7, last], len(PROMPT) - 1) for last in (1, 2, 3)]
    rows = Layout([*shared, of([*PROMPT, 7, 1], 0)]).rows
    assert [(len(row.prompt), len(row)) for row in rows] == [(1, 23), *[(24, 2)] * 3, (1, 25)]


def test_samples_and_their_prompt_have_the_log_probs_of_stock_peft(client, stock):
    sampler, model = client.save_weights_and_get_sampling_client().result(), stock()
    targets = torch.full((len(PROMPT) - 1, 4), -1)
    targets[2, 1], targets[-1, 3] = 0, 77
    answer = sampler.sample(
        ASK,
        2,
        types.SamplingParams(max_tokens=3, stop=[]),
        include_prompt_logprobs=True,
        topk_prompt_logprobs=3,
        topk_sample_logprobs=2,
        target_prompt_logprobs=types.TensorData.from_torch_sparse(targets, pad_value=-1),
    ).result()
    for sequence in answer.sequences:
        every = all_log_probs(model, PROMPT + sequence.tokens).detach()[:-1]
        own = every[range(len(every)), (PROMPT + sequence.tokens)[1:]]
        assert answer.prompt_logprobs[0] is None and sequence.stop_reason == "length"
        np.testing.assert_allclose(answer.prompt_logprobs[1:] + sequence.logprobs, own, atol=1e-4)
        tops = np.array(answer.topk_prompt_logprobs[1:]), np.array(sequence.topk_logprobs)
        for top, expected in zip(tops, (every[:-3].topk(3), every[-3:].topk(2)), strict=True):
            np.testing.assert_array_equal(top[..., 0], expected.indices)
            np.testing.assert_allclose(top[..., 1], expected.values, atol=1e-4)
    expected = every[:-3].gather(1, targets.clamp(min=0)) * (targets >= 0)
    np.testing.assert_allclose(answer.target_prompt_logprobs.to_numpy(), expected, atol=1e-4)
    last = sampler.compute_logprobs(ASK, prompt_logprobs_last_n=2).result()
    assert last[:-2] == [None] * (len(PROMPT) - 2)
    assert last[-2:] == pytest.approx(answer.prompt_logprobs[-2:], abs=1e-4)
    assert sampler.compute_logprobs(types.ModelInput.from_ints([5])).result() == [None]


@slow
def test_prompts_that_wait_together_are_scored_together(server, service, session):
    sampler = service.create_sampling_client(base_model=server.model).result()
    prompts = [PROMPT[start:] for start in range(20)]
    scoring = mock.patch.object(Session, "forward", autospec=True, side_effect=Session.forward)
    with scoring as passes:
        session.forward(None, [Row([5], [6] * 500)] * 40)  # The first prompt waits for this.
        asked = [sampler.compute_logprobs(types.ModelInput.from_ints(one)) for one in prompts]
        answers = [one.result() for one in asked]
    assert passes.call_count < 10
    model = stock_model(server.model)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert answer[1:] == pytest.approx(log_probs_of(model, datum(prompt)).tolist(), abs=1e-4)


@slow
def test_seeds_stops_and_pickled_samplers(server, service):
    sampler = service.create_sampling_client(base_model=server.model).result()

    def tokens(own=sampler, **params):
        params = types.SamplingParams(**{"max_tokens": 30, "seed": 2**64 - 1} | params)
        return own.sample(ASK, 1, params).result().sequences[0].tokens

    whole = tokens(stop=[])
    assert len(whole) == 30 and EOS not in whole
    assert tokens(pickle.loads(pickle.dumps(sampler))) == whole != tokens(seed=None)
    assert tokens(stop=[whole[3]]) == whole[: whole.index(whole[3]) + 1]
    texts = [sampler.get_tokenizer().decode([token]) for token in whole]
    letter = next(text for text in texts if text.isascii() and text.isalpha())
    assert tokens(stop=letter) == whole[: texts.index(letter) + 1]


@slow
def test_a_snapshot_stays_and_an_in_flight_sampler_follows_saves(server, service):
    client = service.create_lora_training_client(server.model, rank=2).result()
    snapshot = client.save_weights_and_get_sampling_client().result()
    in_flight = client.save_weights_and_get_sampling_client(kind="inflight").result()
    before = snapshot.compute_logprobs(ASK).result()
    client.forward_backward([lesson()], "cross_entropy")
    client.optim_step(types.AdamParams(learning_rate=0.01)).result()
    assert in_flight.compute_logprobs(ASK).result() == before
    folders = len(server.saved_folders())
    newer = client.save_weights_and_get_sampling_client(kind="inflight").result()
    assert len(server.saved_folders()) == folders
    assert (
        in_flight.compute_logprobs(ASK).result() == newer.compute_logprobs(ASK).result() != before
    )
    assert snapshot.compute_logprobs(ASK).result() == before


@slow
def test_a_batch_of_several_requests_keeps_its_order(client):
    data = [datum([5, 2 + index % 300], weights=[1.0]) for index in range(1100)]
    outputs = client.forward(data, "cross_entropy").result().loss_fn_outputs
    values = [output["logprobs"].data[0] for output in outputs]
    assert values[900:] == pytest.approx(values[:200], abs=1e-5) and len(set(values)) > 250


def after_a_step(client):
    client.forward_backward([lesson(3.0)], "cross_entropy")
    client.optim_step(types.AdamParams(learning_rate=0.01))
    return client.forward([lesson()], "cross_entropy").result().metrics["loss:sum"]


@slow
def test_checkpoints_are_resumed_listed_and_deleted(server, service):
    notes, rest = {"renderer_name": "plain"}, server.rest()
    client = service.create_lora_training_client(server.model, 2, user_metadata=notes).result()
    client.save_state("a")
    after_a_step(client)
    with pytest.raises(tinker.RequestFailedError, match="overwrite=True"):
        client.save_state("a").result()
    state = client.save_state("a", overwrite=True).result().path
    weights = client.save_weights_for_sampler("b", ttl_seconds=3600).result().path
    expected = after_a_step(client)
    resumed = service.create_training_client_from_state_with_optimizer(state).result()
    assert after_a_step(resumed) == expected
    assert after_a_step(service.create_training_client_from_state(weights).result()) != expected
    with pytest.raises(tinker.BadRequestError, match="has no optimizer"):
        service.create_training_client_from_state_with_optimizer(weights).result()

    run = rest.get_training_run_by_tinker_path(state).result()
    assert (run.user_metadata, run.lora_rank, run.last_checkpoint.tinker_path) == (notes, 2, state)
    assert run in rest.list_training_runs().result().training_runs
    assert rest.get_weights_info_by_tinker_path(state).result().base_model == server.model
    newer, older = rest.list_checkpoints(client.model_id).result().checkpoints
    assert newer.expires_at and not older.expires_at and older.size_bytes > 2 * newer.size_bytes
    assert rest.list_user_checkpoints(limit=1).result().checkpoints == [newer]
    sampler = service.create_sampling_client(weights).result()
    assert sampler.get_base_model() == server.model
    rest.set_checkpoint_ttl_from_tinker_path(weights, None).result()
    rest.delete_checkpoint_from_tinker_path(state).result()
    [left] = rest.list_checkpoints(client.model_id).result().checkpoints
    assert (left.tinker_path, left.expires_at) == (weights, None)
    rest.delete_checkpoint_from_tinker_path(weights).result()
    with pytest.raises(tinker.BadRequestError, match="deleted"):
        sampler.compute_logprobs(ASK).result()
    with pytest.raises(tinker.NotFoundError, match="no checkpoint"):
        service.create_training_client_from_state(state).result()


@slow
def test_what_the_server_lacks_fails_by_name(server, service):
    client = service.create_lora_training_client(server.model, 2).result()
    sampler = service.create_sampling_client(base_model=server.model).result()
    image = types.ModelInput(chunks=[types.ImageChunk(data=b"x", format="png", expected_tokens=1)])
    shown = types.Datum(image, {"target_tokens": [5], "weights": [1.0]})
    params, dimuon = types.SamplingParams(max_tokens=1), types.DimuonOptimizerConfig()
    calls = [
        ("only the base model", service.create_lora_training_client("Qwen/Qwen3-8B")),
        ("only the base model", service.create_sampling_client(base_model="Qwen/Qwen3-8B")),
        ("not 'dimuon'", service.create_lora_training_client(server.model, 2, optimizer=dimuon)),
        ("not 'dimuon'", client.optim_step(types.DimuonParams(learning_rate=1))),
        ("type image", client.forward([shown], "cross_entropy")),
        ("type image", sampler.sample(image, 1, params)),
        ("prompt_alt_tokens_k", sampler.sample(ASK, 1, params, prompt_alt_tokens_k=1)),
        ("no option 'kl_coeff'", client.forward([lesson()], "stable_reinforce", {"kl_coeff": 1})),
        (
            "does not have POST",
            server.rest().publish_checkpoint_from_tinker_path("tinker://a/weights/b"),
        ),
    ]
    for cause, future in calls:
        with pytest.raises(tinker.APIStatusError, match=cause):
            future.result(timeout=20)
    assert np.isfinite(after_a_step(client))
