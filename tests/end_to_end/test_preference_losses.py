"""Whole runs of each preference loss, step by step beside TRL's, and under every split."""

import pytest
import torch
from torch.nn.functional import logsigmoid

from tests.support.launches import RAY
from tests.support.models import write_chat_model, write_classifier
from tests.support.peers import needs_peers
from tests.support.preference_runs import (
    gradient_gap,
    labelled_rows,
    pair_rows,
    tandem_steps,
    trl_steps,
)

slow = pytest.mark.slow
PAIRS, TEXTS = pair_rows(12), pair_rows(12, as_text=True)
WITH_MARGINS = [row | {"margin": n / 8} for n, row in enumerate(PAIRS)]
SIMPO = {"loss_type": "simpo", "cpo_alpha": 0, "beta": 2.0}
CENTRED = {"center_rewards_coefficient": 0.05}
CASES = {
    "dpo": (PAIRS, [], "DPO", {}),
    "dpo on text": (TEXTS, ["beta=0.3"], "DPO", {"beta": 0.3}),
    "robust": (PAIRS, ["loss=robust"], "DPO", {"loss_type": "robust", "label_smoothing": 0.1}),
    "ipo": (PAIRS, ["loss=ipo"], "DPO", {"loss_type": "ipo"}),
    # On messages, these two trainers append a second end of sequence to the template's.
    "simpo": (TEXTS, ["loss=simpo", "beta=2"], "CPO", SIMPO),
    "orpo": (TEXTS, ["loss=orpo"], "ORPO", {}),
    "kto": (
        labelled_rows(12),
        ["loss=kto", "undesirable_weight=2"],
        "KTO",
        {"undesirable_weight": 2},
    ),
    "rm": (WITH_MARGINS, ["center_rewards_coefficient=0.05"], "Reward", CENTRED),
    "rm on text": (TEXTS, [], "Reward", {}),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {
        "dpo": write_chat_model(tmp_path_factory.mktemp("chat")),
        "rm": write_classifier(tmp_path_factory.mktemp("classifier")),
    }


def steps_of(case, folder, models, *overrides):
    rows, settings, method, _ = CASES[case]
    entry = "rm" if method == "Reward" else "dpo"
    own = [f"preference.{setting}" for setting in settings]
    return tandem_steps(folder, models[entry], rows, entry, *own, *overrides)


@needs_peers
@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=slow if " " in case else ()) for case in CASES]
)
def test_three_steps_have_trls_losses_and_gradients(case, tmp_path, models):
    rows, _, method, settings = CASES[case]
    metrics, gradients = steps_of(case, tmp_path, models)
    model = models["rm" if method == "Reward" else "dpo"]
    losses, expected = trl_steps(tmp_path, model, rows, method, **settings)
    assert len(losses) == 3
    assert [step["train/loss"] for step in metrics] == pytest.approx(losses, rel=1e-4)
    assert max(map(gradient_gap, gradients, expected)) < 1e-4
    assert all(step["update_tokens/shared"] > 0 for step in metrics)
    assert case != "kto" or metrics[1]["train/kl"] > 1


@slow
def test_smoothing_follows_its_formula(tmp_path, models):
    """TRL's DPOTrainer has no such loss. Its first gradient is DPO's times 1 - 2 epsilon."""
    _, plain = steps_of("dpo", tmp_path / "plain", models)
    _, smoothed = steps_of("dpo", tmp_path, models, "preference.loss=smoothed")
    assert gradient_gap(smoothed[0], {name: 0.8 * one for name, one in plain[0].items()}) < 1e-5
    metrics, _ = steps_of(
        "dpo", tmp_path / "one", models, "preference.label_smoothing=0.2", "data.train_batch_size=1"
    )
    margin = torch.tensor(metrics[-1]["train/margin"])
    expected = -0.8 * logsigmoid(margin) - 0.2 * logsigmoid(-margin)
    assert metrics[-1]["train/loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert margin > 0.1


TWO_RANKS = [RAY, "trainer.n_gpus_per_node=2"]
SPLITS = {
    "a pair in each micro-batch": (["data={use_dynamic_bsz:false,micro_batch_size_per_gpu:1}"], 0),
    "each side alone": (["data.max_token_len_per_gpu=16"], 4),
    "two ranks": (TWO_RANKS, 0),
    "sides on two ranks": ([*TWO_RANKS, "data.max_token_len_per_gpu=16"], 4),
    "sequence parallelism": ([*TWO_RANKS, "engine.ulysses_sequence_parallel_size=2"], 0),
}
QUICK = [
    ("dpo", "each side alone"),
    ("orpo", "each side alone"),
    ("rm", "a pair in each micro-batch"),
]


@pytest.mark.parametrize(
    ("case", "split"),
    [
        pytest.param(case, split, marks=() if (case, split) in QUICK else slow)
        for case in ("dpo", "orpo", "kto", "rm")
        for split in SPLITS
    ],
)
def test_no_split_changes_the_gradient(tmp_path, models, case, split):
    overrides, divided_pairs = SPLITS[split]
    whole, expected = steps_of(case, tmp_path / "whole", models)
    metrics, gradients = steps_of(case, tmp_path, models, *overrides)
    assert max(map(gradient_gap, gradients, expected)) < 1e-4
    assert metrics[-1]["train/loss"] == pytest.approx(whole[-1]["train/loss"], rel=1e-4)
    assert case == "kto" or metrics[-1]["train/divided_pairs"] == divided_pairs
