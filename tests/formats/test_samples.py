"""The samples and group logs of every format open in this release.

As a script, this writes a new fixture into the current folder. README.md says how to run it.
"""

import json
import shutil
from pathlib import Path

import pytest

from trainer.monitoring.episodes.reader import StoredEpisodes
from trainer.storage.group_log import GroupLog

FOLDER = Path(__file__).parent
AGENT = """def run(row, conversation):
    first = conversation.generate(row["messages"], max_tokens=3)
    conversation.add_reward(0.5)
    conversation.generate([*row["messages"], first.message, {"role": "user", "content": "More."}])
"""


@pytest.mark.parametrize("file", sorted(FOLDER.glob("format_*/*/samples/step_1.json")), ids=str)
def test_the_shortened_groups_of_earlier_formats_become_episodes(file):
    groups = json.loads(file.read_text())["groups"]
    expected = [
        (group["prompt"], one["text"], one["score"], one["advantage"], one["fields"])
        for group in groups
        for one in group["responses"]
    ]
    episodes = StoredEpisodes(file.parents[1]).read(1)
    names = "input", "output", "reward", "advantage", "fields"
    assert [tuple(one[name] for name in names) for one in episodes] == expected
    assert len({one["group"] for one in episodes}) == len(groups)


@pytest.mark.parametrize("fixture", sorted(FOLDER.glob("samples_*")), ids=str)
def test_a_sample_and_its_group_log_agree_with_the_runs_metrics(fixture):
    run = fixture / "run"
    logged = [json.loads(line)["data"] for line in (run / "metrics.jsonl").read_text().splitlines()]
    stored, log = StoredEpisodes(run), GroupLog(run)
    assert (stored.steps(), stored.steps("validation")) == ([1, 2], [0, 2])
    groups = log.table("train", [2]).to_pylist()
    mean = sum(group["mean_score"] for group in groups) / len(groups)
    assert mean == pytest.approx(logged[2]["critic/score/mean"])
    for episode in stored.read(2):
        [group] = [group for group in groups if group["row"] == episode["row"]]
        assert group["scores"][episode["sample"]] == pytest.approx(episode["reward"])
        assert group["lengths"][episode["sample"]] == episode["tokens"]
        assert log.prompts([group["prompt_id"]]) == {group["prompt_id"]: f"Say {episode['row']}"}
        assert [term["name"] for term in episode["terms"]] == ["agent", "rule"]
        assert len(episode["exchanges"]) == 2 and episode["segments"][0]["pieces"]


def write_fixture():
    from tests.formats.write_fixture import COMMON, write_inputs
    from trainer import main_ppo

    write_inputs()
    Path("agent.py").write_text(AGENT)
    overrides = [
        "algorithm.adv_estimator=grpo",
        "actor_rollout_ref.rollout={n:2,agent:{path:agent.py}}",
        "data.max_response_length=32",
        "trainer={launcher:local,total_training_steps:2,default_local_dir:all/run}",
    ]
    main_ppo.main([*COMMON, *overrides])
    Path("run").mkdir()
    for name in ("samples", "validation_samples", "groups.bin", "metrics.jsonl"):
        Path("all/run", name).rename(Path("run", name))
    for path in set(Path().iterdir()) - {Path("run")}:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


if __name__ == "__main__":
    write_fixture()
