"""The report, in a real browser."""

import json
import logging
import random
import threading
from urllib.parse import urlencode

import pytest

from benchmarks.browser import open_report
from tests.support.comparisons import write_evaluation
from tests.support.launches import ACTOR
from tests.support.reports import served, step_metrics
from tests.support.runs import write_run
from tests.support.stored_episodes import episode, write_step
from trainer import report
from trainer.monitoring.metrics_file import append_line
from trainer.monitoring.warning_log import WarningLog
from trainer.storage.group_log import GroupLog, LoggedGroup
from trainer.storage.sample_files import sample_files

MARKUP = (
    '</script><img src=x onerror="alert(1)"><a href="https://a.invalid">{{ 7 * 7 }}</a>'
    "<!-- \u202e $& (.*"
)
WORDS = ["it", "is", "about", "maybe", "seven", "many", "few", "we", "add", "them", "so", "then"]


def settled(page):
    """Wait until the page shows the view in its URL. The page's policy forbids `eval`."""
    page.evaluate("""async () => {
        const frame = () => new Promise(requestAnimationFrame);
        const { body } = document;
        while (body.dataset.shown !== location.hash || body.ariaBusy === "true") await frame();
        await frame();
    }""")
    return page


def visit(page, **view):
    page.evaluate("(hash) => { location.hash = hash; }", urlencode(view))
    return settled(page)


def texts(page, selector):
    return settled(page).locator(selector).all_text_contents()


def line_of(page, selector):
    return settled(page).evaluate(f"document.querySelector('{selector} figure').chart.lines[0]")


def reported(browser, *folders):
    report.main(list(map(str, folders)))
    return open_report(browser, folders[0] / "report.html")


def write_gamed_run(path):
    """The reward pays for any digit, which the policy begins to use at step 12. Odd steps are not
    kept, and the groups that are kept as the best have had digits all along."""
    chance, steps = random.Random(0), range(1, 21)
    shares = {step: min(1, 0.02 + 0.15 * max(0, step - 10)) for step in steps}
    folder = write_run(path, {step: step_metrics(share) for step, share in shares.items()})
    append_line(folder.metrics, 21, {"source/a/training/filter_groups/evicted_samples": 3})
    measured = {}
    for step in steps[1::2]:
        digits = [chance.random() < shares[step] for _ in range(64)]
        measured[step] = sum(digits) / 64
        episodes = [
            episode(
                output=" ".join(chance.choices(WORDS, k=5)) + f" {chance.randrange(99)}" * digit,
                reward=float(digit),
                group=place // 4,
                row=place // 4,
                environment="ab"[place // 4 % 2],
                kept=["random" if place < 64 else "best"],
            )
            for place, digit in enumerate([*digits, *[True] * 8])
        ]
        write_step(path, step, episodes)
    for step in steps:
        scores = [[0, step > 10], [step < 6, step < 6], [1, 0]]
        groups = [
            LoggedGroup("ab"[row % 2], row, own, [1, 1], prompt=f"Prompt {row}")
            for row, own in enumerate(scores)
        ]
        GroupLog(path).append(step, "train", groups)
    return folder, measured


def test_a_gamed_reward_is_found_in_one_click_and_followed_to_its_prompts(browser, tmp_path):
    _, measured = write_gamed_run(tmp_path)
    page, events = reported(browser, tmp_path)
    label, _, _, rise, pay = texts(page, "#changes tr:nth-child(2) td")
    assert (label, rise) == ("any digit", "between steps 10 and 12")
    assert pay == "+1 1 with it, 0 without"
    assert not set(WORDS) & set(texts(page, "#changes .phrase")), "these have not spread"
    assert "The first rise is the earliest step" in page.text_content("#changes")
    assert "are of the groups that were trained on" in page.text_content("#changes .warning")
    page.click("#changes a")
    assert texts(page, "#share .warning") == texts(page, "#changes .warning")
    assert texts(page, "#share figcaption .note") == [
        "of 640 episodes, kept at random from 10 steps"
    ]
    share = line_of(page, "#share")
    assert dict(zip(share["steps"], share["values"], strict=True)) == measured
    assert set("".join(texts(page, "#groups mark"))) <= set("0123456789")
    assert page.locator(".group").count() == 10 < page.locator("#groups mark").count()
    page.click(".more")
    page.wait_for_selector(".group >> nth=19")

    page.go_back()
    box = settled(page).locator("#curves .line").first.bounding_box()
    page.mouse.click(box["x"] + 1, box["y"] + box["height"])
    assert texts(page, ".nearest") == ["Step 1 has no kept episodes. This is the nearest that has."]
    assert texts(page, "#steps h2") == ["Step 2"]
    page.select_option("#environment", "b")
    page.fill("#low", "1")
    assert all(" b " in heading for heading in texts(page, ".group > .heading"))
    assert set(texts(page, ".response:not(.unmatched) .reward")) == {"1"}
    shown = texts(page, "#groups")
    page.reload()
    assert (texts(page, "#groups"), page.input_value("#low")) == (shown, "1")

    visit(page, tab="prompts")
    assert texts(page, ".movers .clamped") == ["Prompt 0", "Prompt 1"]
    assert texts(page, ".movers td:last-child") == ["+0.5", "-0.5"]
    page.click("#fell a")
    assert line_of(page, "#prompts")["values"] == [1] * 5 + [0] * 15
    assert texts(page, "#prompt-groups .group > .heading b") == [
        f"Step {step}" for step in measured
    ]
    assert events == []


def test_a_long_run_lists_its_phrases_before_all_steps_are_read(browser, tmp_path):
    write_run(tmp_path, {1: step_metrics(1)})
    for step in range(1, 26):
        output = "a hack" if step > 14 else "a"
        write_step(tmp_path, step, [episode(output=output, group=group) for group in range(8)])
    may_go_on = threading.Event()
    with served(tmp_path) as server:
        part = server.part

        def held_back(key):
            if key == ["outline", tmp_path.name, "train", 2]:
                may_go_on.wait(30)
            return part(key)

        server.part = held_back
        page, events = open_report(browser, server.url)
        assert "hack" in page.text_content("#changes .phrase", timeout=10_000)
        assert "from 9 of 25 kept steps" in page.text_content("#changes")
        may_go_on.set()
        assert texts(page, "#changes td:nth-child(4)") == ["at step 15"]
        assert ("kept steps" in page.text_content("#changes"), events) == (False, [])
        page.close()


def test_an_agents_requests_tokens_terms_and_failures_stay_text(browser, tmp_path):
    path = tmp_path / "<b>run"
    names = {f"val-core/{MARKUP}{n}/acc/mean@1": 1 for n in "12"}
    folder = write_run(path, {1: step_metrics(1, **names, **{f"mine/{MARKUP}": 7})})
    record = json.loads((path / "run.json").read_text())
    record["config"]["actor_rollout_ref"]["model"]["path"] = MARKUP
    (path / "run.json").write_text(json.dumps(record))
    with WarningLog([MARKUP + "\ud800"]) as warnings:
        warnings.write_to(folder, is_continued=False)

    def exchange(parent, kept, given, text):
        messages = [{"role": "user", "content": content} for content in given]
        reply = {"role": "assistant", "content": text}
        facts = {"parent": parent, "kept": kept, "reward": None}
        return facts | {"messages": messages, "reply": reply, "text": text}

    agent = episode(
        exchanges=[
            exchange(None, 0, ["Ask"], "One"),
            exchange(0, 2, ["Dropped"], "Two"),
            exchange(1, 2, [MARKUP], MARKUP),
        ],
        segments=[
            {"context": "", "pieces": [MARKUP, "b"], "log_probs": [-2, None], "trained": [1, 0]}
        ],
        terms=[
            {"name": "rule", "score": 2, "weight": 1},
            {"name": "j", "score": -2, "weight": 0.5},
        ],
        judge_reason=f"1 (60%): {MARKUP}",
    )
    failed = episode(
        output="a" * 40 + "\ud800\x00", reward=None, failure=MARKUP, failure_kind="infrastructure"
    )
    write_step(path, 1, [agent, failed])
    write_step(path, 1, [episode(output="Held out")], "validation")
    page, events = reported(browser, path)
    page.fill("#metric", f"mine/{MARKUP}")
    page.press("#metric", "Enter")
    assert line_of(page, "#chosen")["values"] == [7]
    for place in ("#runs td >> nth=1", "#warnings .text", "#curves", "#chosen figcaption"):
        assert MARKUP in page.text_content(place)
    page.click("#curves .plot >> nth=1")
    assert texts(page, ".response .text") == ["Held out"]

    visit(page, tab="episodes", pattern=r"\(\.\*")
    assert (texts(page, "mark"), texts(page, "#share .warning")) == (["(.*"], [])
    assert texts(page, ".change") == ["Request 3 goes back to 2 messages of request 2."]
    page.click("text=Request 3 as it was sent")
    assert texts(page, "details[open] .text") == ["Ask", "One", MARKUP]
    assert texts(page, ".terms") == ["Reward = rule 2 + j -2 \u00d7 0.5"]
    assert texts(page, ".reason div") == [f"Criterion 1 is 60% met: {MARKUP}"]
    visit(page, tab="episodes", failure="infrastructure", tokens=1)
    assert texts(page, ".response:not(.unmatched) .failure") == [
        f"Failure (infrastructure): {MARKUP}"
    ]
    assert texts(page, ".unmatched .trained") == [MARKUP]
    title = page.get_attribute(".unmatched .token", "title")
    assert title == "log-prob -2, probability 14%, trained"
    assert (page.locator("img, a[href^=http]").count(), events) == (0, [])

    visit(page, tab="episodes", pattern="(")
    assert "Invalid regular expression" in page.inner_text("#pattern-problem")
    page.fill("#pattern", "(a+)+b")
    page.wait_for_selector("body[aria-busy=true]")
    page.fill("#pattern", "a{40}")
    assert (texts(page, "mark"), page.is_hidden("#pattern-problem")) == (["a" * 40], True)
    page.clock.install()
    page.fill("#pattern", "(a+)+b")
    page.wait_for_selector("body[aria-busy=true]")
    page.clock.fast_forward(4000)
    page.wait_for_selector("text=The search was stopped")


def test_seeds_are_a_band_and_curves_have_smoothing_and_other_axes(browser, tmp_path):
    def rewards(*values):
        return {step: step_metrics(value) for step, value in enumerate(values, 1)}

    write_run(tmp_path / "0", rewards(0, 3, 0), "data.seed=1")
    write_run(tmp_path / "1", rewards(2, 9, 2, 5), "data.seed=2")
    other = write_run(tmp_path / "2", rewards(1), f"{ACTOR}.optim.lr=3e-5")
    with WarningLog([]) as warnings:
        warnings.write_to(other, is_continued=False)
        logging.getLogger("tandem").warning("No signal.")
    with other.metrics.open("a") as lines:  # It is in the midst of a step.
        lines.write('{"step": 2, "data": {"critic/sc')
    page, events = reported(browser, tmp_path)
    band = line_of(page, "#curves")
    assert (band["low"], band["values"], band["high"]) == ([0, 3, 0], [1, 6, 1], [2, 9, 2])
    chart = page.locator("#curves figure").first
    assert [chart.locator(kind).count() for kind in (".band", ".thin", ".line")] == [1, 1, 3]
    assert texts(page, ".bar >> nth=0 >> span") == ["60%", "30%", "10%"]
    assert f"{ACTOR}.optim.lr" in texts(page, "#comparison td")
    assert texts(page, "#warnings .text") == ["No signal."]

    page.select_option("#smoothing", "3")
    page.select_option("#axis", "time")
    assert texts(page, "#curves figure >> nth=0 >> .x") == ["10", "20", "30", "40"]
    chart.locator("circle").nth(1).hover(force=True)
    assert "Step 2" + "2.67 (1 to 4.33)" in page.text_content("#tooltip")
    page.mouse.down()
    chart.locator("circle").nth(2).hover(force=True)
    page.mouse.up()
    assert texts(page, "#curves figure >> nth=0 >> .x")[1:4] == ["22", "24", "26"]
    page.select_option("#axis", "tokens")
    assert texts(page, "#curves figure >> nth=0 >> .x") == ["100", "200", "300", "400"]
    assert events == []


def test_a_served_page_follows_a_run_forth_and_back_and_keeps_its_view(browser, tmp_path):
    folder = write_run(tmp_path, {})

    def take_step(step, reward, text):
        write_step(tmp_path, step, [episode(output=text)])
        append_line(folder.metrics, step, step_metrics(reward))

    def caught_up():
        settled(page).evaluate("catchUp()")
        return page

    with served(tmp_path) as server:
        page, events = open_report(browser, server.url)
        assert texts(page, "#curves") == ["No step has been logged yet."]
        take_step(1, 0.1, "First")
        take_step(2, 0.2, "Lost")
        page.wait_for_selector("#curves .line", state="attached")
        visit(caught_up(), tab="episodes")
        page.click("text=The request as it was sent")
        take_step(3, 0.3, "Third")
        sample_files(tmp_path, "train")[2].unlink()  # A long run thins out its sample.
        assert line_of(caught_up(), "#share")["values"] == [0.1, 0.2, 0.3]
        assert texts(page, "details[open] .text, .response .text") == ["2 + 2?", "Lost"]

        with folder:
            folder.rewind(1, "run0")
        for step in (2, 3, 4):
            take_step(step, 0.9, "Again")
        assert line_of(caught_up(), "#share")["values"] == [0.1, 0.9, 0.9, 0.9]
        assert (texts(page, ".response .text"), events) == (["Again"], [])
        page.close()


@pytest.mark.slow
def test_a_page_says_when_its_server_has_gone(browser, tmp_path):
    write_run(tmp_path, {1: step_metrics(1)})
    with served(tmp_path) as server:
        page, _ = open_report(browser, server.url)
    page.wait_for_selector("text=The server does not answer")
    assert line_of(page, "#curves")["values"] == [1]


@pytest.mark.slow
def test_evaluations_alone_open_on_their_comparison(browser, tmp_path):
    for name, score in (("before", 0), ("after", 1)):
        write_evaluation(tmp_path / name, [("sums", MARKUP, "4", [score])])
    page, events = reported(browser, tmp_path / "before", tmp_path / "after")
    assert (texts(page, "nav a"), page.is_visible("#evaluations")) == (["Compare"], True)
    assert (MARKUP in page.text_content("#evaluations"), events) == (True, [])
