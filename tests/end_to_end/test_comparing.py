"""Real runs and evaluations, compared as the manual shows and from Python."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tandem
from benchmarks.browser import CHROMIUM, open_browser, open_report
from tests.support.comparisons import recorded_run, write_evaluation
from tests.support.launches import ACTOR, LETTER_REWARD, MODEL, ROLLOUT, ROOT, letter_task
from trainer import report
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


@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
@pytest.mark.parametrize("with_runs", [False, True])
def test_in_a_browser_code_and_responses_stay_text(tmp_path, capsys, with_runs):
    markup = '</script><img src=x onerror="alert(1)">{{ 7 * 7 }}'
    folders = [
        write_evaluation(tmp_path / name, [(markup, f"{markup} {n}", n, [score]) for n in range(9)])
        for name, score in (("before", 0), ("after", 1))
    ]
    for seed, code in [(1, "score = 1"), (2, "score = 1"), (1, markup)] if with_runs else []:
        steps = {step: {"critic/score/mean": seed * step / 9} for step in (1, 2, 3)}
        folder = tmp_path / f"run_{len(folders)}"
        folders.append(recorded_run(folder, f"trainer.seed={seed}", code=code, steps=steps))
    report.main([*map(str, folders), f"--out={tmp_path}"])
    assert "0.0% -> 100.0%, +100.0 points" in capsys.readouterr().out

    with open_browser() as browser:
        page, events = open_report(browser, tmp_path / "report.html")
        assert ("from the lowest run to the highest" in page.inner_text("body")) == with_runs
        page.click("nav >> text=Compare")
        page.click("details.rose summary")
        assert "after is better" in page.inner_text("table.paired")
        replies = page.locator(".rose .reply .text").all_inner_texts()
        assert replies[:2] == [f"before says 0 to {markup} 0", f"after says 1 to {markup} 0"]
        assert page.locator(".added").all_inner_texts() == [f"+{markup}"] * with_runs
        assert events == [] and not page.locator("img").count()
