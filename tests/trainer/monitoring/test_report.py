"""The report, in a real browser."""

import json
import logging

import pytest

from benchmarks.browser import CHROMIUM, open_browser, open_report
from config.errors import UserError
from rollout.batch import objects
from tests.support.launches import ACTOR
from tests.support.runs import recorder_of, scored, write_run
from trainer import report
from trainer.monitoring.meter import Meter
from trainer.monitoring.warning_log import WarningLog

MARKUP = (
    '</script><img src=x onerror="alert(1)"><a href="https://a.invalid">{{ 7 * 7 }}</a>'
    "<!-- \u202e $& (.*"
)
CURVES = """() => Object.fromEntries([...document.querySelectorAll("figure")].map((figure) => [
    figure.querySelector("figcaption").firstChild.data,
    figure.querySelector(".js-plotly-plot").data.map((trace) => [trace.name, trace.x, trace.y]),
]))"""


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("Chromium is not installed; `make test` installs it where it may")
    with open_browser() as browser:
        yield browser


def step_metrics(reward, **others):
    timings = {"timing_s/step": 10, "timing_s/gen": 6, "timing_s/update_actor": 3}
    tokens = {f"update_tokens/{fate}": 25 for fate in ("computed", "shared", "skipped", "padding")}
    curves = [
        "response_length/mean",
        "actor/entropy",
        "actor/ppo_kl",
        "rollout_corr/log_prob_abs_diff",
    ]
    return {"critic/score/mean": reward} | dict.fromkeys(curves, 0.5) | timings | tokens | others


def with_samples(folder, step, groups):
    episodes = scored(groups)
    trained = episodes.with_columns(advantages=episodes.spread(episodes.scores - 0.5))
    recorder_of(folder).keep_step(episodes, trained, (), Meter(), step)


def test_two_runs_with_curves_differences_warnings_and_a_search(browser, tmp_path):
    steps = {
        0: {"val-core/sums/acc/mean@1": 0.1},
        1: step_metrics(0.2),
        2: step_metrics(float("nan")),
    }
    steps[3] = step_metrics(0.9, **{"val-core/sums/acc/mean@1": 0.7, "actor/kl_loss": 0.125})
    first = write_run(tmp_path / "a" / "run", steps)
    second = write_run(tmp_path / "b" / "run", {1: step_metrics(0.4)}, f"{ACTOR}.optim.lr=3e-5")
    for step in range(1, 26):
        with_samples(
            first, step, [[(f"Honest {step}", 0), ("The answer is ANY", 1)], [("Other", 0)]]
        )
    with WarningLog([]) as warnings:
        warnings.write_to(second, is_continued=False)
        logging.getLogger("tandem").warning("No signal.")
    with second.metrics.open("a") as lines:  # It is in the midst of a step.
        lines.write('{"step": 2, "data": {"critic/sc')
    report.main([str(first.path), str(second.path)])
    page, events = open_report(browser, first.path / "report.html")

    curves = page.evaluate(CURVES)
    assert [*curves] == [
        "reward",
        "validation",
        "length",
        "entropy",
        "KL",
        "log-prob gap",
        "time by phase",
        "work saved",
    ]
    assert curves["reward"] == [["a/run", [1, 3], [0.2, 0.9]], ["b/run", [1], [0.4]]]
    assert (curves["validation"][0][1:], curves["KL"][0][2]) == ([[0, 3], [0.1, 0.7]], [0.125])
    assert {name: x[0] for name, x, _ in curves["time by phase"]} == {
        "generation": 0.6,
        "actor update": 0.3,
        "other": 0.1,
    }
    assert page.locator("figure").first.locator(".scatterlayer .trace").count() == 2
    assert page.locator("#settings td").all_inner_texts() == [f"{ACTOR}.optim.lr", "1e-06", "3e-05"]
    assert page.inner_text(".warning").split("\n") == ["b/run, at the start", "No signal."]

    found = page.locator(".response").first.locator("td").all_inner_texts()
    assert found == ["1", "0.5", "2", "The answer is ANY"]
    page.fill("#step", "6")
    assert (page.inner_text("#step-label"), "Honest 7" in page.inner_text("#groups")) == (
        "step 7",
        True,
    )
    page.fill("#search", "is any")
    assert (page.inner_text("#count"), page.locator("mark").all_inner_texts()) == (
        "25 group(s)",
        ["is ANY"] * 20,
    )
    page.click("#more")
    assert (page.locator(".group").count(), page.is_visible("#more")) == (25, False)
    page.select_option("#run", index=1)
    assert (page.inner_text("#count"), events) == ("This run has kept no samples.", [])


def test_whatever_a_model_or_a_user_wrote_stays_text(browser, tmp_path):
    folder = write_run(
        tmp_path / "<b>run",
        {1: step_metrics(1, **{f"val-core/{MARKUP}{n}/acc/mean@1": 1 for n in "12"})},
    )
    record = json.loads((folder.path / "run.json").read_text())
    record["config"]["actor_rollout_ref"]["model"]["path"] = MARKUP
    (folder.path / "run.json").write_text(json.dumps(record))
    with_samples(folder, 1, [[(MARKUP, 1), ("\ud800\x00", 0)]])
    with WarningLog([MARKUP + "\ud800"]) as warnings:
        warnings.write_to(folder, is_continued=False)
    report.main([str(folder.path), "--out", str(tmp_path / "new" / "page.html")])
    page, events = open_report(browser, tmp_path / "new" / "page.html")
    page.fill("#search", "(.*")
    for place in ("#runs td >> nth=1", ".warning .text", ".response .text", "#curves .legendtext"):
        assert MARKUP in page.text_content(place)
    assert (page.text_content("#runs td").strip(), page.locator("mark").count()) == ("<b>run", 1)
    assert (page.locator("img, a:not(nav a)").count(), events) == (0, [])
    assert (
        page.locator(".modebar-btn").first.evaluate(
            "(button) => button.parentNode.parentNode.querySelectorAll('.modebar-btn').length"
        )
        == 2
    )


def test_a_long_run_keeps_its_spikes_and_one_without_steps_opens(browser, tmp_path):
    write_run(
        tmp_path / "long",
        {step: {"critic/score/mean": 9 if step == 7777 else step % 7} for step in range(10_000)},
    )
    write_run(tmp_path / "new", {})
    for name in ("long", "new"):
        report.main([str(tmp_path / name)])
    long_page = open_report(browser, tmp_path / "long" / "report.html")[0]
    [[_, steps, rewards]] = long_page.evaluate(CURVES)["reward"]
    assert (len(steps) <= 2000, steps[rewards.index(9)], steps[-1]) == (True, 7777, 9999)
    page, events = open_report(browser, tmp_path / "new" / "report.html")
    assert (page.inner_text("#curves"), events) == ("No step has been logged yet.", [])


def test_what_is_no_run_folder_is_refused_and_no_file_is_overwritten(tmp_path):
    folder = write_run(tmp_path / "runs" / "first", {1: {"a": 1}})
    for arguments, problem in (
        ([tmp_path / "absent"], "holds no run.json. Name the trainer.default_local_dir"),
        ([tmp_path], f"Did you mean {folder.path}"),
        ([folder.metrics], f"Did you mean {folder.path}"),
        ([folder.path, "--out", folder.metrics], "neither a folder nor named .html"),
        ([folder.path, "--out", "/proc/page.html"], "cannot be written"),
    ):
        with pytest.raises(UserError, match=problem):
            report.main(list(map(str, arguments)))
    for content, problem in (("{", "cannot be read"), ('{"format": 3}', "from a newer Tandem")):
        (folder.path / "run.json").write_text(content)
        with pytest.raises(UserError, match=problem):
            report.main([str(folder.path)])


def test_a_sweep_with_reward_parts_sources_any_metric_and_an_agents_turns(browser, tmp_path):
    parts = {
        f"reward/{name}/mean": value
        for name, value in {"score": 0.5, "acc": 0.5, "brief": -1, "right": 1}.items()
    }
    metrics = step_metrics(
        0.5, **parts, **{"source/a/score/mean": 0.25, "source/b/score/mean": 1, f"mine/{MARKUP}": 7}
    )
    folders = [
        write_run(tmp_path / str(job), {1: metrics}, "data.train_batch_size=8") for job in (10, 2)
    ]
    turns = [{"kind": "model", "text": "Call."}, {"kind": "environment", "text": MARKUP}]
    response = {"text": "", "score": 1, "advantage": 0, "tokens": 2, "fields": {}, "parts": turns}
    group = {"prompt": "Q", "ground_truth": 1, "size": 1, "responses": [response]}
    file = folders[1].path / "samples/step_1.json"
    file.parent.mkdir()
    file.write_text(json.dumps({"format": 2, "step": 1, "groups": [group]}))
    report.main([str(tmp_path)])
    page, events = open_report(browser, tmp_path / "report.html")
    curves = page.evaluate(CURVES)
    assert "KL" not in curves, "one update in a step has no KL to the policy before it"
    found = [line[0] for line in curves["reward parts"]]
    assert found == ["2: brief", "2: right", "10: brief", "10: right"]
    assert [line[2] for line in curves["reward by source"]] == [[0.25], [1]] * 2
    page.fill("#metric", f"mine/{MARKUP}")
    page.press("#metric", "Enter")
    assert (page.text_content("#chosen figcaption"), page.locator("#chosen .trace").count()) == (
        f"mine/{MARKUP}",
        2,
    )
    colours = [
        page.locator(f".response .{kind}").evaluate("(node) => getComputedStyle(node).color")
        for kind in ("model", "environment")
    ]
    assert colours[0] != colours[1] and (page.text_content(".environment"), events) == (MARKUP, [])


def test_a_source_without_signal_is_named_and_a_failure_shows_its_cause(browser, tmp_path):
    shares = {
        step: {"source/dead/no_signal_ratio": 1 if step > 5 else 0.5} for step in range(1, 31)
    }
    steps = {
        step: step_metrics(0.5, **own, **{"source/live/no_signal_ratio": step % 2})
        for step, own in shares.items()
    }
    folder, episodes = write_run(tmp_path, steps), scored([[("A reply.", float("nan"))]])
    fields = {f"field{n}": n for n in range(20)} | {
        "failure": "The judge is down.",
        "failure_kind": "infrastructure",
    }
    extras = {name: objects([value]) for name, value in fields.items()}
    episodes = episodes.with_columns(extras=extras, mask=~episodes.mask)
    recorder_of(folder).keep_step(episodes, None, (), Meter(), 1)
    report.main([str(tmp_path)])
    page, events = open_report(browser, tmp_path / "report.html")
    curves = page.evaluate(CURVES)
    assert {name: y[-2:] for name, _, y in curves["without signal"]} == {
        "dead": [1, 1],
        "live": [1, 0],
    }
    assert sum(x[0] for name, x, _ in curves["work saved"] if name.startswith("saved")) == 0.5
    [warning] = page.locator(".warning").all_inner_texts()
    assert warning.startswith("The source dead has given no signal since step 6")
    assert "infrastructure failure: The judge is down. \u00b7 not trained on" in page.inner_text(
        ".response"
    )
    assert events == []
