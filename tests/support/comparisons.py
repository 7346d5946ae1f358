"""Made-up runs and evaluations to compare, with the records that real ones write."""

import json
from dataclasses import replace
from zlib import crc32

from config.show import without_secrets
from tests.support.launches import config_with
from tests.support.runs import write_run
from trainer.run.provenance import ProvenanceRecorder
from trainer.storage.provenance import TANDEM, Commit, Rows, read_provenance, write_provenance
from trainer.storage.upgrade import record_text

REWARD = "reward.custom_reward_function.path"


def record(folder, overrides, code, data="0", step=0):
    """Record a start whose reward file lies beside `folder`, and return its config."""
    (file := folder.parent / f"{folder.name}_code" / "score.py").parent.mkdir(exist_ok=True)
    file.write_text(code)
    config = config_with(f"{REWARD}={file}", *overrides)
    ProvenanceRecorder(config).write(folder, config, {}, {}, step, is_continued=bool(step))
    *earlier, start = read_provenance(folder)
    # Otherwise a comparison would depend on whether this checkout has uncommitted changes.
    commits = {TANDEM: Commit("0" * 40, is_dirty=False)}
    start = replace(start, data={"training": Rows(9, data, data)}, commits=commits)
    write_provenance(folder, [*earlier, start])
    return config


def recorded_run(folder, *overrides, code="score = 1\n", data="0", steps=None):
    folder.mkdir()
    config = record(folder, overrides, code, data)
    write_run(folder, steps or {}, f"{REWARD}={config.value(REWARD)}", *overrides)
    return folder


def write_evaluation(folder, rows, *overrides, code="score = 1\n"):
    """Each row is a source, a prompt, a ground truth, and the score of each sample."""
    folder.mkdir()
    lines, sources = [], {}
    for source, prompt, truth, scores in rows:
        accuracy = {"value": 0.5, "low": 0, "high": 1}
        empty = {"prompts": 0, "failed_samples": 0, "metrics": {"accuracy": accuracy}}
        sources.setdefault(source, empty | {"samples_per_prompt": len(scores)})["prompts"] += 1
        row = {"data_source": source, "gts": truth, "input": f"{folder.name}: {prompt}"}
        row |= {"prompt_hash": str(crc32(prompt.encode())), "row_hash": str(len(lines))}
        for number, score in enumerate(scores):
            reply = f"{folder.name} says {score} to {prompt}"
            messages = [{"role": "user", "content": prompt}, {"role": "assistant"}]
            sample = {"sample": number, "score": score, "right": score >= 0.5, "output": reply}
            lines.append(json.dumps(row | sample | {"messages": messages}) + "\n")
    (folder / "samples.jsonl").write_text("".join(lines))
    config = without_secrets(record(folder, overrides, code))
    results = {"model": "model", "right_from": 0.5, "sources": sources, "config": config}
    (folder / "results.json").write_text(record_text("evaluation", results))
    return folder
