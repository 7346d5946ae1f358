"""Keep a few groups of each step for the report, within a bounded total size."""

import json
from typing import Any

import numpy as np

from config.system.json_values import to_json_value
from config.system.paths import temporary_path
from rollout.batch import Array, Batch, Finish
from rollout.groups import Groups
from rollout.tokenizer import Tokenizer
from trainer.data.prompts import PromptSet
from trainer.monitoring.dumps import finite
from trainer.storage.run_folder import RunFolder, step_files

FORMAT = 2
SPACED_STEPS, LATEST_STEPS = 64, 4
RESPONSES = 8
FIELDS = 8
PARTS = 16
"""The most parts of an agent's episode that are kept. Those in the middle are left out."""
LONGEST_TEXT, LONGEST_FIELD = 2000, 200
"""The limits, in characters, on a prompt or response and on any other field."""


def is_kept(step: int, latest: int) -> bool:
    """Return whether a step's samples are still kept once the run has reached the step `latest`.

    The stride doubles as the run goes on, so a step that has been dropped is never wanted again.
    """
    stride = 1 << ((latest - 1) // SPACED_STEPS).bit_length()
    return step == 1 or step % stride == 0 or step > latest - LATEST_STEPS


def keep_samples(folder: RunFolder, step: int, groups: list[dict[str, Any]]) -> None:
    """Write a step's sampled groups, and delete the files of the steps that are no longer kept."""
    file = folder.step_file("samples", step)
    file.parent.mkdir(exist_ok=True)
    temporary_path(file).write_text(json.dumps({"format": FORMAT, "step": step, "groups": groups}))
    temporary_path(file).replace(file)
    for earlier, old in step_files(folder.path, "samples").items():
        if not is_kept(earlier, step):
            old.unlink()


def sampled_groups(episodes: Batch, trained: Batch | None, prompts: PromptSet, count: int) -> list[dict[str, Any]]:
    """Return `count` groups as JSON data for the report. `trained` holds the rows that have advantages."""
    groups = []
    for group_id in _notable_groups(episodes, count):
        group, prompt = episodes.take(episodes.groups == group_id), episodes.prompts[group_id]
        advantages = _mean_advantages(trained.take(trained.groups == group_id)) if trained else {}
        best_first = np.argsort(-group.scores, kind="stable")
        shown = best_first[np.linspace(0, len(group) - 1, min(len(group), RESPONSES)).round().astype(int)]
        groups.append(
            {
                "prompt": _shortened(prompts.tokenizer.decode([prompt.token_ids])[0], LONGEST_TEXT),
                "ground_truth": _field(prompts[prompt.row].ground_truth),
                "size": len(group),
                "responses": [
                    _response(group, row, advantages.get(group.ids[row])) | _parts(group.take([row]), prompts.tokenizer)
                    for row in shown
                ],
            }
        )
    return finite(to_json_value(groups))


def _notable_groups(episodes: Batch, count: int) -> list[int]:
    """Return the group ids to show: first those where reward hacking would appear, and then arbitrary others.

    Reward hacking appears in the best response, or in the one that is furthest above the mean of its group.
    """
    scores = np.nan_to_num(episodes.scores, nan=-np.inf)
    finite_scores = np.where(np.isfinite(scores), scores, 0)
    lead = np.where(np.isfinite(scores), Groups(episodes).centred(finite_scores), -np.inf)
    group_ids: Array = episodes.groups
    return list(dict.fromkeys([*group_ids[[scores.argmax(), lead.argmax()]].tolist(), *episodes.prompts]))[:count]


def _mean_advantages(rows: Batch) -> dict[int, float]:
    return dict(zip(rows.ids.tolist(), rows.row_sums(rows.advantages) / rows.row_sums(rows.mask), strict=True))


def _response(group: Batch, row: int, advantage: float | None) -> dict[str, Any]:
    fields = {name: column[row] for name, column in group.extras.items() if column[row] is not None}
    names = [name for name in fields if name not in ("score", "acc") or fields[name] != group.scores[row]]
    return {
        "text": _shortened(group.texts[row], LONGEST_TEXT),
        "score": group.scores[row],
        "advantage": advantage,
        "tokens": group.response_lengths[row],
        "was_cut": group.finish[row] == Finish.LENGTH,
        "fields": {name[:LONGEST_FIELD]: _field(fields[name]) for name in names[:FIELDS]},
    }


def _parts(row: Batch, tokenizer: Tokenizer) -> dict[str, Any]:
    """Split an agent's episode into what the model wrote and what it was given, and mark where the context changes."""
    is_sampled, [branches] = row.sampled, row.branches()
    if row.traces is None or (is_sampled.all() and len(branches) == 1):
        return {}
    parts: list[tuple[str, Any]] = []
    for branch in branches:
        if branch.start or not branch.sees_prompt:
            kept = (
                "goes back to an earlier context" if branch.sees_prompt or len(branch.inherited) else "begins a context"
            )
            parts.append(("note", f"The agent {kept}."))
        own = np.arange(branch.start, branch.end)
        for span in np.split(own, np.flatnonzero(np.diff(is_sampled[own])) + 1):
            parts.append(("model" if is_sampled[span[0]] else "environment", row.token_ids[span]))
    if len(parts) > PARTS:
        parts[PARTS // 2 : -PARTS // 2] = [("note", f"{len(parts) - PARTS} parts are left out.")]
    texts = [content if kind == "note" else tokenizer.decode([content])[0] for kind, content in parts]
    limit = 2 * LONGEST_TEXT // len(parts)
    return {
        "parts": [{"kind": kind, "text": _shortened(text, limit)} for (kind, _), text in zip(parts, texts, strict=True)]
    }


def _field(value: Any) -> Any:
    return value if isinstance(value, int | float | None) else _shortened(str(value), LONGEST_FIELD)


def _shortened(text: str, limit: int) -> str:
    """Cut the middle out of a long text, since the end of a response holds its answer."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}[... {len(text) - limit:,} characters ...]{text[-limit // 2 :]}"
