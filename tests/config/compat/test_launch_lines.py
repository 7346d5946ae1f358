"""The commands and keys collected from verl and its forks, if they are beside the clone."""

import csv
import json
import re

import pytest

from config.command_line import written_keys
from config.errors import UserError
from config.load import interpret
from tests.support.launches import REQUIRED, SHARED, job_of
from trainer.checks.settings import setting_notes

COMPAT = SHARED / "compat"
pytestmark = pytest.mark.skipif(
    not COMPAT.is_dir(), reason="the collected launch commands are not here"
)
LAUNCHES, KEYS = [], []
if COMPAT.is_dir():
    LAUNCHES = [json.loads(line) for line in (COMPAT / "launches.jsonl").read_text().splitlines()]
    NEWER = [json.loads(line) for line in (COMPAT / "launches-2608.jsonl").read_text().splitlines()]
    WANTED = r"verl2608-(grpo-qwen3.*_fsdp|(async|one_step_off|fully_async)-.*)"
    LAUNCHES += [launch for launch in NEWER if re.fullmatch(WANTED, launch["id"])]
    KEYS = list(
        csv.DictReader(
            (COMPAT / "keys.tsv").read_text().splitlines(), delimiter="\t", quoting=csv.QUOTE_NONE
        )
    )
BATCHES = 12
BY_NAME = r"which Tandem does not offer|Tandem does not offer \w+\."
SWITCHED_ON = (
    r"adv_estimator=.*token_baseline|global_profiler.tool=nsys|sandbox_fusion.url=|hdfs_dir=hdfs"
)


@pytest.mark.parametrize("launch", LAUNCHES, ids=lambda launch: launch["id"])
def test_a_command_passes_or_is_refused_by_the_name_of_a_feature(launch):
    arguments = [
        f"--entry={launch['entry']}",
        f"--config-name={launch['config_name'] or 'ppo_trainer'}",
        *launch["overrides"],
    ]
    last_values = dict(override.lstrip("+").split("=", 1) for override in launch["overrides"])
    settings = [f"{key}={value}" for key, value in last_values.items()]
    if any(re.search(SWITCHED_ON, setting, re.IGNORECASE) for setting in settings):
        with pytest.raises(UserError) as refusal:
            job_of(*arguments)
        unnamed = [problem for problem in refusal.value.problems if not re.search(BY_NAME, problem)]
        assert unnamed == []
    else:
        assert all("\n" not in note for note in setting_notes(job_of(*arguments)))


def keys_in_batches():
    """Yield an entry and some of its overrides, since each reading of a config takes a while."""
    for entry in ("ppo", "sft"):
        overrides = [f"{key['key']}={key['example']}" for key in KEYS if entry in key["entry"]]
        # These would let an unknown key beside them pass.
        alone = [one for one in overrides if "${" in one or "custom_cls" in one]
        batches = [[one] for one in alone]
        others = sorted({*overrides} - {*alone})
        batches += [others[start::BATCHES] for start in range(min(BATCHES, len(others)))]
        for batch in batches:
            yield pytest.param(entry, batch, id=f"{entry}-{batch[0].partition('=')[0]}")


@pytest.mark.parametrize(("entry", "overrides"), list(keys_in_batches()))
def test_every_key_is_known(entry, overrides):
    written = written_keys([*REQUIRED, *overrides], None, "ppo_trainer")
    _, problems = interpret(written, "sft" if entry == "sft" else "ppo")
    assert [problem for problem in problems if not re.search(BY_NAME, problem)] == []
