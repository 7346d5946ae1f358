"""Read what `tandem evaluate` has written, and keep of each row what a comparison needs."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from config.errors import UserError, first_line
from config.secrets import KnownSecrets
from config.show import stored_settings
from trainer.monitoring.comparison.subject import Subject, as_text
from trainer.storage.evaluation_folder import RESULTS, SAMPLES, Sample, sample_groups
from trainer.storage.upgrade import read_record

LONGEST_TEXT = 2000
BY_HASH, BY_MESSAGES, BY_INPUT = "hash", "messages", "input"
"""The ways to recognise a prompt, the best first. Earlier formats lack the first, or two."""


class Response(NamedTuple):
    """One sample, as the report shows it."""

    text: str
    score: float | None
    is_right: bool
    failure: str


@dataclass(frozen=True)
class Row:
    """The outcome of one row of the data."""

    identities: dict[str, Any]
    """What it asks, in each way that its format allows."""
    row_hash: str | None
    prompt: str
    truth: str
    """The ground truth as JSON, or nothing if the row has none."""
    right: list[bool]
    scores: list[float]
    responses: list[Response]
    """The best response, and the worst if that has scored less."""


@dataclass(frozen=True)
class Evaluation:
    """A finished evaluation."""

    subject: Subject
    model: str
    right_from: float
    results: dict[str, Any]
    """The counts and metrics of each source or environment."""
    rows: dict[str, list[Row]]

    @staticmethod
    def of(folder: Path) -> "Evaluation":
        """Read an evaluation's folder. Raise `UserError` if it is unfinished or damaged."""
        if not (folder / RESULTS).exists():
            raise UserError(
                f"The evaluation in {folder} has not finished: it has no {RESULTS}. Wait for it, "
                "or evaluate again."
            )
        try:
            record = read_record("evaluation", folder / RESULTS)
            subject = Subject.of(folder, stored_settings(record["config"]))
            rows, secrets = defaultdict(list), KnownSecrets()
            for group in sample_groups(folder):
                source = group[0].get("environment") or group[0]["data_source"]
                rows[source].append(_row(group, secrets))
            _require_all_rows(record["sources"], rows)
            model = secrets.hide(record["model"])
            return Evaluation(subject, model, record["right_from"], record["sources"], dict(rows))
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(
                f"{folder} cannot be read ({first_line(error)}). Copy it again."
            ) from None


def _require_all_rows(results: dict[str, Any], rows: dict[str, list[Row]]) -> None:
    counted = sum(own["prompts"] * own["samples_per_prompt"] for own in results.values())
    found = sum(len(row.right) for own in rows.values() for row in own)
    if found < counted:
        raise ValueError(f"{SAMPLES} has {found:,} of {counted:,} samples")


def _row(group: list[Sample], secrets: KnownSecrets) -> Row:
    # An agent may have failed before it has shown the model anything.
    first = next((sample for sample in group if sample["input"]), group[0])
    asked = _first_request(first)
    identities = {
        BY_HASH: first.get("prompt_hash"),
        BY_MESSAGES: hash(as_text(asked)) if "messages" in first else None,
        BY_INPUT: hash(first["input"]),
    }
    ranked = sorted(group, key=_rank, reverse=True)
    shown = ranked[:1] if _rank(ranked[0]) == _rank(ranked[-1]) else [ranked[0], ranked[-1]]
    prompt = "\n\n".join(text for _, text in asked) or first["input"]
    return Row(
        {way: identity for way, identity in identities.items() if identity is not None},
        first.get("row_hash"),
        _clipped(secrets.hide(prompt)),
        "" if first["gts"] in (None, "") else secrets.hide(as_text(first["gts"])),
        [sample["right"] for sample in group],
        [sample["score"] for sample in group if sample["score"] is not None],
        [_response(sample, secrets) for sample in shown],
    )


def _first_request(sample: Sample) -> list[tuple[str, str]]:
    exchanges = sample.get("exchanges")
    messages = exchanges[0]["messages"] if exchanges else sample.get("messages", [])[:-1]
    contents = ((message["role"], message.get("content") or "") for message in messages)
    return [(role, text if isinstance(text, str) else as_text(text)) for role, text in contents]


def _rank(sample: Sample) -> tuple[bool, bool, float]:
    return sample["right"], sample["score"] is not None, sample["score"] or 0


def _response(sample: Sample, secrets: KnownSecrets) -> Response:
    text, failure = secrets.hide([sample["output"], sample.get("failure") or ""])
    return Response(_clipped(text), sample["score"], sample["right"], _clipped(failure))


def _clipped(text: str) -> str:
    if len(text) <= LONGEST_TEXT:
        return text
    half = LONGEST_TEXT // 2
    return f"{text[:half]}\n[{len(text) - LONGEST_TEXT:,} characters are left out]\n{text[-half:]}"
