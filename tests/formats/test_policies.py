"""A session's saved policies of every format load in this release, and go on as they did.

As a script, it writes a fixture into the current folder.
"""

import json
from contextlib import contextmanager
from pathlib import Path

import pytest

from tandem_internal.session_values import NewAdapter
from tests.support.policies import HOSTING, log_probs, session_workers, step, weighted_batch
from trainer.cluster.adapters import Adapters
from trainer.cluster.policies import FullPolicy

MODEL = Path(__file__).with_name("format_6") / "model"
BATCH = weighted_batch(0, group_sizes=(2,), vocabulary=200)
KINDS = ("adapter", "full")


@contextmanager
def new_policy(kind, model=MODEL):
    with session_workers(model, *[HOSTING] * (kind == "adapter")) as workers:
        if kind == "full":
            yield FullPolicy(workers.models)
        else:
            yield Adapters(workers.models).create(kind, NewAdapter(2, 4, head=True))


def after_a_step(policy):
    step(policy, BATCH)
    return log_probs(policy, BATCH).tolist()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fixture", sorted(Path(__file__).parent.glob("policies_*")))
def test_it_goes_on_as_recorded(fixture, kind):
    expected = json.loads((fixture / "expected.json").read_text())[kind]
    with new_policy(kind) as policy:
        policy.load(fixture / kind, with_optimizer=True)
        assert after_a_step(policy) == pytest.approx(expected, abs=1e-4)


def write_fixture():
    # An adapter's config names its base, which must not be a path of this machine.
    model = Path("model")
    model.symlink_to(MODEL)
    expected = {}
    for kind in KINDS:
        with new_policy(kind, model) as policy:
            step(policy, BATCH)
            policy.save(Path(kind), with_optimizer=True)
            expected[kind] = after_a_step(policy)
    model.unlink()
    Path("expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    write_fixture()
