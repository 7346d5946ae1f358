"""Keep a few groups of each step for the report, within a bounded total size."""

from typing import Any

import numpy as np

from config.secrets import KnownSecrets
from rollout.batch import Batch, Finish
from rollout.groups import Groups
from trainer.data.mixed_rows import MixedRows
from trainer.monitoring.dumps import finite
from trainer.monitoring.transcripts import Part, opens_with_prompt, parts_of
from trainer.storage.atomic import replacing
from trainer.storage.run_folder import RunFolder, step_files
from trainer.storage.upgrade import record_text

SPACED_STEPS, LATEST_STEPS = 64, 4
RESPONSES = 8
FIELDS = 8
PARTS = 24
"""The most parts of an agent's episode that are kept. Those in the middle are left out."""
LONGEST_TEXT, LONGEST_FIELD = 2000, 200
"""The limits, in characters, on a prompt or response and on any other field."""
LONGEST_EPISODE, LONGEST_FAILURE = 6000, 600
FAILURE_FIELDS = ("failure", "failure_kind")
JUDGES_REASON, LONGEST_REASON = "judge_reason", 1000
JUDGES_COST = "judge_cost"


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
    with replacing(file) as partial:
        partial.write_text(record_text("samples", {"step": step, "groups": groups}))
    for earlier, old in step_files(folder.path, "samples").items():
        if not is_kept(earlier, step):
            old.unlink()


def sampled_groups(
    episodes: Batch, trained: Batch | None, rows: MixedRows, count: int
) -> list[dict[str, Any]]:
    """Return `count` groups as JSON data for the report.

    `trained` holds the rows that have advantages.
    """
    groups, secrets = [], KnownSecrets()
    for group_id in _notable_groups(episodes, count):
        group, prompt = episodes.take(episodes.groups == group_id), episodes.prompts[group_id]
        advantages = _mean_advantages(trained.take(trained.groups == group_id)) if trained else {}
        best_first = np.argsort(-group.scores, kind="stable")
        places = np.linspace(0, len(group) - 1, min(len(group), RESPONSES)).round().astype(int)
        # Secrets are hidden before a text is shortened, which could leave half of one.
        prompts = rows.of(prompt)
        example, [text] = prompts[prompt.row], prompts.tokenizer.decode([prompt.token_ids])
        groups.append(
            {
                "group": group_id,
                "row": prompts.row_in_data(prompt.row),
                "data_source": _field(secrets.hide(prompt.environment or example.data_source)),
                "prompt": _shortened(secrets.hide(text), LONGEST_TEXT),
                "is_prompt_seen": any(opens_with_prompt(group)),
                "ground_truth": _field(secrets.hide(example.ground_truth)),
                "size": len(group),
                "responses": [
                    _response(group.take([row]), advantages.get(group.ids[row]), secrets)
                    for row in best_first[places]
                ],
            }
        )
    return finite(groups)


def _notable_groups(episodes: Batch, count: int) -> list[int]:
    """Return the group ids to show: first where reward hacking would appear, and then others.

    Reward hacking appears in the best response, or in the one that is furthest above the mean of
    its group.
    """
    scores = np.nan_to_num(episodes.scores, nan=-np.inf)
    finite_scores = np.where(np.isfinite(scores), scores, 0)
    lead = np.where(np.isfinite(scores), Groups(episodes).centred(finite_scores), -np.inf)
    suspects = episodes.groups[[scores.argmax(), lead.argmax()]].tolist()
    # Otherwise the last of several environments would seldom be seen.
    of_each = {one.environment: key for key, one in episodes.prompts.items() if one.environment}
    chosen = list(dict.fromkeys([*suspects, *episodes.prompts]))[:count]
    seen = {episodes.prompts[group_id].environment for group_id in chosen}
    return chosen + [key for name, key in of_each.items() if name not in seen]


def _mean_advantages(rows: Batch) -> dict[int, float]:
    return dict(
        zip(
            rows.ids.tolist(),
            rows.row_sums(rows.advantages) / rows.row_sums(rows.mask),
            strict=True,
        )
    )


def _response(row: Batch, advantage: float | None, secrets: KnownSecrets) -> dict[str, Any]:
    [score] = row.scores
    fields = secrets.hide(
        {name: column[0] for name, column in row.extras.items() if column[0] is not None}
    )
    cause, kind = (fields.pop(name, None) for name in FAILURE_FIELDS)
    if isinstance(fields.get(JUDGES_COST), dict):  # Any other is a user's field of that name.
        del fields[JUDGES_COST]
    reason = fields.pop(JUDGES_REASON, None)
    if fields.get("feedback") == reason:
        fields.pop("feedback", None)
    names = [name for name in fields if name not in ("score", "acc") or fields[name] != score]
    response = {
        "text": _shortened(secrets.hide(row.texts[0]), LONGEST_TEXT),
        "score": score,
        "advantage": advantage,
        "tokens": row.response_lengths[0],
        "trained_tokens": row.mask.sum(),
        "was_cut": row.finish[0] == Finish.LENGTH,
        "fields": {name[:LONGEST_FIELD]: _field(fields[name]) for name in names[:FIELDS]},
    }
    if reason:
        response["fields"][JUDGES_REASON] = _shortened(str(reason), LONGEST_REASON)
    if cause or kind:
        response["failure"] = {
            "kind": _field(kind),
            "cause": _shortened(str(cause or ""), LONGEST_FAILURE),
        }
    if row.traces is not None and row.traces[0]:
        parts = list(parts_of(row.traces[0], shows_first_request=not opens_with_prompt(row)[0]))
        if len(parts) > 1:
            response["parts"] = _within_limits(parts, secrets)
    return response


def _within_limits(parts: list[Part], secrets: KnownSecrets) -> list[Part]:
    """Leave out the middle of a long episode, and shorten its longest parts until all fit."""
    if len(parts) > PARTS:
        note = {"kind": "note", "label": "", "text": f"{len(parts) - PARTS} parts are left out."}
        parts = [*parts[: PARTS // 2], note, *parts[-PARTS // 2 :]]
    parts = secrets.hide(parts)
    left, limit = LONGEST_EPISODE, 0
    # Short parts stay whole, and the others share what those leave.
    for done, length in enumerate(sorted(len(part["text"]) for part in parts)):
        limit = left // (len(parts) - done)
        if length > limit:
            break
        left -= length
    return [
        part | {"label": _field(part["label"]), "text": _shortened(part["text"], limit)}
        for part in parts
    ]


def _field(value: Any) -> Any:
    return value if isinstance(value, int | float | None) else _shortened(str(value), LONGEST_FIELD)


def _shortened(text: str, limit: int) -> str:
    """Cut the middle out of a long text, since the end of a response holds its answer."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}[... {len(text) - limit:,} characters ...]{text[-limit // 2 :]}"
