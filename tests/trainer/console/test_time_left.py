"""The short line and its time left, in a file."""

from trainer.console import time_left
from trainer.monitoring.loggers import ConsoleLogger


def test_the_estimate_leaves_out_the_first_step_and_what_came_before_a_resume(monkeypatch):
    clock = iter([1000, 1100, 1110, 1140, 1150, 1160])
    monkeypatch.setattr(time_left, "time", type("Time", (), {"monotonic": clock.__next__}))
    estimate = time_left.TimeLeft(4 / 8)
    found = [estimate.after_step(step / 8) for step in (5, 6, 7, 8)]
    assert found == [300, 20, 20, None]


def test_a_file_gets_both_lines_and_stdout_only_verls(tmp_path, capsys):
    logger = ConsoleLogger({}, tmp_path)
    logger.expect_end(150)
    logger.log(7, {"critic/score/mean": 0.25, "timing_s/step": 2.0, "perf/total_num_tokens": 10})
    out, err = capsys.readouterr()
    assert out == "step:7 - critic/score/mean:0.25 - timing_s/step:2 - perf/total_num_tokens:10\n"
    assert " ".join(err.split()) == "step 7 reward 0.25 5 tokens/s 2.0 s 2.5 min left"
