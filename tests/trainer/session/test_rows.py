"""A session's rows and losses, compared with their formulas on stock transformers."""

import pickle

import numpy as np
import pytest
import torch

from config.errors import UserError
from rollout.batch import SAMPLE_BITS, Batch
from rollout.kept_sets import encode_sets
from tandem_internal.session_values import AsSampled, Row
from tests.support import naive
from tests.support.kept_sets import bitmaps
from tests.support.launches import ACTOR
from tests.support.models import VOCABULARY, stock_model
from tests.support.peers import needs_peers
from tests.support.trl_centering import trl_losses
from tests.support.workers import RecordingWorker, local_workers
from trainer.session.rows import batch_of_rows, output_columns, output_of
from workers.losses.summed import summed_loss

SMALL_MICRO_BATCHES = f"{ACTOR}.ppo_max_token_len_per_gpu=25"
PROMPTS = [[5, 6, 7], [9], [5, 6, 7], [8, 8, 3, 4], [9]]


def distribution(model, row):
    """Return a row's log-probs as sampled, and those over the whole vocabulary."""
    logits = model(torch.tensor([[*row.prompt, *row.response]])).logits[0, len(row.prompt) - 1 : -1]
    logits = logits / (row.as_sampled.temperature or 1)
    return logits.masked_fill(~row.kept, -torch.inf).log_softmax(-1), logits.log_softmax(-1)


def sampled_rows(model):
    """Return rows from a sampler that is far from the model, each in a way of its own."""
    torch.manual_seed(0)
    rows = []
    for number, (prompt, temperature) in enumerate(
        zip(PROMPTS, [1, 0.2, 0, 0.1, 1.4], strict=True)
    ):
        length = 2 * number + 1
        row = Row(prompt, torch.randint(2, VOCABULARY, (length,)))
        row.kept = torch.rand(length, VOCABULARY) < (1.1, 0.01, 1.1, 0.04, 0.5)[number]
        row.kept[range(length), row.response] = True
        sets = () if row.kept.all() else tuple(encode_sets(bitmaps(row.kept.numpy())))
        row.as_sampled = AsSampled(temperature, sets)
        own = distribution(model, row)[0].detach()
        sampler = (own + torch.randn_like(own)).log_softmax(-1)
        top = sampler.topk(8 - number % 2)
        row.columns = {
            "advantages": torch.randn(length) if number % 2 else number - 1.5,
            "weights": torch.randn(length).tolist(),
            "mask": np.arange(length) != 2,
            "sequence_ratio_mask": np.arange(length) != 1,
            "sampler_log_probs": sampler[range(length), row.response],
            "sampler_top_ids": top.indices * top.values.isfinite(),
            "sampler_top_log_probs": top.values,
        }
        rows.append(row)
    return rows


def formula(name, row, policy):
    c = {key: torch.as_tensor(value) for key, value in row.columns.items()}
    own, A, q = policy[range(len(row)), row.response], c["advantages"], c["sampler_log_probs"]
    r = (own - q).exp()
    s = (own - q)[c["mask"] & c["sequence_ratio_mask"]].mean().exp().detach()
    s = s * (own - own.detach()).exp()
    top = c["sampler_top_ids"], c["sampler_top_log_probs"]
    entropy = -(policy.exp() * policy.nan_to_num(neginf=0)).sum(-1)
    return {
        "cross_entropy": lambda: -c["weights"] * own,
        "importance_sampling": lambda: -r * A,
        "ppo": lambda: -torch.min(r * A, r.clamp(0.8, 1.2) * A),
        "cispo": lambda: -r.clamp(0.6, 4).detach() * own * A,
        "dro": lambda: -own * A + 0.15 * (own - q) ** 2,
        "gspo": lambda: -torch.min(s * A, s.clamp(1 - 3e-4, 1 + 4e-4) * A),
        "score_centering": lambda: trl_losses(policy, row.response, A, q, *top),
        with_entropy: lambda: -own * A - 0.7 * entropy,
    }[name]()[c["mask"]].sum()


def with_entropy(log_probs, advantages, entropy, bonus):
    return -log_probs * advantages - bonus * entropy


CASES = {
    "cross_entropy": {},
    "importance_sampling": {},
    "ppo": {},
    "cispo": {"clip_low_threshold": 0.6},
    "dro": {"beta": 0.3},
    "gspo": {},
    "score_centering": {},
    with_entropy: {"bonus": 0.7},
}


def run(workers, rows, name, options=None):
    actor, batch = workers.models.actor, batch_of_rows(rows, VOCABULARY, 64)
    loss = pickle.loads(pickle.dumps(summed_loss(name, options or {}, batch)))
    columns = output_columns(batch, loss)
    actor.forward_backward(batch, loss, **columns)
    actor.optim_step(0.0)
    output = output_of(actor.forward(batch, **columns), loss)
    return output, workers.group.gradients("actor")[0][-1]


def assert_equal_to_formulas(workers, model, names=CASES):
    rows = sampled_rows(model)
    for name in names:
        loss = sum(formula(name, row, distribution(model, row)[0]) for row in rows)
        output, gradient = run(workers, rows, name, CASES[name])
        assert naive.relative_error(gradient, naive.gradients(model, loss)) < 2e-4, name
        # Where the top is the whole kept set, rounding decides on a term that has no gradient.
        if name != "score_centering":
            assert output.loss == pytest.approx(loss.item(), rel=1e-4), name


@pytest.fixture(scope="module")
def workers(tiny_model):
    with local_workers(tiny_model(), SMALL_MICRO_BATCHES, worker_class=RecordingWorker) as started:
        yield started


@needs_peers
def test_each_loss_has_the_value_and_the_gradient_of_its_formula(workers, tiny_model):
    assert_equal_to_formulas(workers, stock_model(tiny_model()))


@pytest.mark.parametrize("shape", [(), (3,)])
def test_targets_are_scored_in_place_of_the_response(workers, tiny_model, shape):
    model = stock_model(tiny_model())
    rows, expected = sampled_rows(model), []
    for row in rows:
        targets = torch.randint(VOCABULARY, (len(row), *shape))
        row.columns = {"targets": targets, "weights": torch.randn(targets.shape)}
        whole = distribution(model, row)[1]
        expected.append(whole.gather(-1, targets.view(len(row), -1)).view_as(targets))
    loss = -sum(
        (row.columns["weights"] * own).sum() for row, own in zip(rows, expected, strict=True)
    )
    wanted = naive.gradients(model, loss)
    for name in ("cross_entropy", lambda log_probs, weights: -weights * log_probs):
        output, gradient = run(workers, rows, name)
        assert naive.relative_error(gradient, wanted) < 1e-4
        assert output.loss == pytest.approx(loss.item(), rel=1e-4)
        for found, own in zip(output.log_probs, expected, strict=True):
            np.testing.assert_allclose(found, own.detach(), atol=1e-4, strict=True)


@pytest.mark.parametrize("name", ["importance_sampling", "ppo", "cispo", "dro", "gspo"])
def test_a_dummy_log_prob_without_an_advantage_adds_nothing(workers, name):
    columns = {"advantages": [0, 0, 1.0], "sampler_log_probs": [-np.inf, 0, -5.7]}
    with_dummies = run(workers, [Row([5], [6, 7, 8], **columns)], name)
    without = run(workers, [Row([5, 6, 7], [8], advantages=1, sampler_log_probs=-5.7)], name)
    assert with_dummies[0].loss == pytest.approx(without[0].loss, rel=1e-5)
    assert naive.relative_error(with_dummies[1], without[1]) < 1e-4


def fails_in_backward(log_probs):
    return log_probs.exp().add_(1).sum()


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda log_probs: log_probs[len(log_probs) // (len(log_probs) - 1) - 2], "ZeroDivision"),
        (fails_in_backward, "inplace operation"),
        (lambda log_probs: log_probs.sum().item(), "returned a float"),
    ],
)
def test_a_function_that_fails_loses_only_its_gradient(workers, function, words):
    rows = [Row([5], [6, 7]), Row([4], [3])]
    version = workers.models.actor.version
    with pytest.raises(UserError, match=words):
        run(workers, rows, function)
    assert workers.models.actor.version == version
    assert run(workers, rows, "cross_entropy")[0].loss > 0
    assert workers.models.actor.version == version + 1


def changed_after_sampling():
    row = Row([1], [2, 3])
    row.as_sampled = AsSampled(1.0, (b"\2\0\0\0",))
    return row


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (([1], [2]), "it is a tuple"),
        (Row([], [2]), "the prompt is empty"),
        (Row("Hello", [2]), "the prompt holds text"),
        (Row([1], [2.0]), "the response has the type float64"),
        (Row([1], torch.tensor([[2]])), r"the response has the shape \(1, 1\)"),
        (Row([1], [[2], [3, 4]]), "the response is no array"),
        (Row([1], [2**32 + 2]), "the response has the id 4294967298"),
        (Row([1] * 60, [2] * 5), r"it has 60 \+ 5 tokens, but the context holds 64"),
        (Row([1], [2], weights=[1, 2]), r"weights has the shape \(2,\)"),
        (Row([1], [2], weights=None), "weights holds something other"),
        (Row([1], [2], weights=np.nan), "weights has a NaN"),
        (Row([1], [2], targets=[-100]), "targets has the id -100.*the column mask"),
        (Row([1], [2], mask=0.5), "mask must be True or False"),
        (Row([1], [2], sampler_top_ids=[[1]]), "sampler_top_ids and sampler_top_log_probs go"),
        (Row([1], [2]), "it lacks, but row 0 has, the column weights"),
        (changed_after_sampling(), "it was sampled with top-p or top-k as 1 tokens"),
    ],
)
def test_a_bad_row_is_named(row, words):
    with pytest.raises(UserError, match=f"Row 1: {words}"):
        batch_of_rows([Row([1], [2], weights=1), row], VOCABULARY, 64)


@pytest.mark.parametrize(
    ("loss", "options", "columns", "words"),
    [
        ("pppo", {}, {}, "Did you mean ppo"),
        ("ppo", {}, {"advantage": 1}, "needs the column advantages.*Did you mean advantage"),
        ("ppo", {"beta": 1}, {"advantages": 1}, "has no option beta"),
        ("ppo", {"clip_high_threshold": 0.2}, {"advantages": 1}, "either side of 1"),
        ("dro", {"beta": "1"}, {"advantages": 1}, "Give a number"),
        ("ppo", {}, {"advantages": 1e300}, "Row 0: advantages is infinite"),
        ("ppo", {}, {"advantages": 1, "sampler_log_probs": -np.inf}, "log_probs is infinite"),
        ("ppo", {}, {"advantages": 1, "targets": [[1, 2]]}, "Leave out the column targets"),
        ("score_centering", {}, {"advantages": 1}, "Sample with top_log_probs"),
        ("cross_entropy", {}, {"weight": 2}, "does not read the column weight"),
        ("cross_entropy", {}, {"weights": [[1, 2]]}, "Give it the shape of targets"),
        (with_entropy, {"bonus": 1}, {}, "takes advantages, but the rows have no such column"),
        (with_entropy, {"bonus": 1, "x": 1}, {"advantages": 1}, "no parameter for the option x"),
        (lambda: 0, {}, {}, "must take a row's log-probs"),
    ],
)
def test_a_loss_that_cannot_run_is_refused(loss, options, columns, words):
    with pytest.raises(UserError, match=words):
        summed_loss(loss, options, batch_of_rows([Row([1], [2], **columns)], VOCABULARY, 64))


def test_equal_prompts_form_groups_however_many_they_are():
    rows = [Row(prompt, [2]) for prompt in PROMPTS]
    assert batch_of_rows(rows, VOCABULARY, 64).groups.tolist() == [0, 1, 0, 2, 1]
    batch = Batch.of_rows([([1], [2])] * (2**SAMPLE_BITS + 1) + [([3], [2])])
    assert len({*batch.ids.tolist()}) == len(batch)
    assert [batch.prompts[group].token_ids[0] for group in batch.groups[-3:]] == [1, 1, 3]
