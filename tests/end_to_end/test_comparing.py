"""Real runs and evaluations, compared as the manual shows and from Python."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tandem
from tests.support.launches import ACTOR, LETTER_REWARD, MODEL, ROLLOUT, ROOT, letter_task
from trainer.monitoring.comparison.compare import Comparison

pytestmark = pytest.mark.slow


def test_the_manuals_examples_on_a_tiny_model(tmp_path, tiny_model):
    (tmp_path / "letters.py").write_text(LETTER_REWARD.replace("/ 6", "/ 16"))
    tiny = (
        f"{MODEL}.path={tiny_model()} {ROLLOUT}.name=hf {ACTOR}.optim.lr=5e-3 "
        "data.max_prompt_length=128 trainer.launcher=local custom_reward_function.path=letters.py"
    )
    blocks = re.findall(r"(?s)```sh\n(.*?)```", (ROOT / "docs/comparing.md").read_text())
    script = "\n".join(blocks).replace("--config-name demo", f"--config-name demo {tiny}")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    subprocess.run(["bash", "-euc", script], cwd=tmp_path, env=environment, check=True)

    runs = tmp_path / "runs"
    comparison = Comparison.of([runs / name for name in ("a", "a2", "before", "after")])
    assert comparison.curves == {"2 seeds": ["seed=1", "seed=2"]}
    [pair] = comparison.pairs
    assert pair.sources["arithmetic"].accuracy.difference.low > 0 and not pair.warnings
    forked = Comparison.of([runs / "a", runs / "fork"])
    fork = forked.runs["lr=3e-06 fork_of=a/global_step_20"]
    assert (fork.forked_at, fork.last_step) == (20, 30) and "no record" not in forked.section()


def test_functions_from_python_are_compared_by_their_source(tmp_path, tiny_model):
    line = [one for one in letter_task(tmp_path, tiny_model()) if "custom_reward" not in one]

    def train(name, seed, bonus):
        api_key = "swordfish"

        def length(completions, **_):
            return [len(str(text)) * bool(api_key) + bonus for text in completions]

        own = [f"trainer.seed={seed}", f"trainer.default_local_dir={tmp_path / name}"]
        return tandem.train([*line, *own, "trainer.total_training_steps=1"], rewards=length).folder

    runs = [train("a", 1, 0), train("b", 2, 0), train("c", 1, 0.5)]
    comparison = Comparison.of(runs)
    assert [len(seeds) for seeds in comparison.curves.values()] == [2, 1]
    assert "+bonus = 0.5" in comparison.section()
    [text] = json.loads((runs[0] / "provenance.json").read_text())["texts"].values()
    assert "def length(" in text and "swordfish" not in text
