"""Choose the parts that the single file holds, so that it stays small enough to open at once."""

import itertools
import json
from collections import deque
from collections.abc import Iterator
from typing import Any

from trainer.reporting.contents import Contents, Key
from trainer.reporting.episodes import SPLITS

OUTLINE_BYTES, DETAIL_BYTES = 16_000_000, 8_000_000


def as_json(data: Any) -> str:
    """Return JSON that a browser can parse, and that cannot end the script element around it."""
    try:
        text = json.dumps(data, allow_nan=False)
    except ValueError:
        text = json.dumps(json.loads(json.dumps(data), parse_constant=lambda _: None))
    return text.replace("<", "\\u003c")


def embedded_parts(contents: Contents) -> dict[str, str]:
    """Return the JSON of each part by the JSON of its key."""
    parts: dict[str, str] = {}

    def add(key: Key, data: Any) -> int:
        text = parts[json.dumps(key)] = as_json(data)
        return len(text)

    def add_prompts(run: str, split: str, rows: list[dict[str, Any]]) -> int:
        keys = (["prompt", run, split, one["environment"], one["row"]] for one in rows)
        return sum(add(key, contents.part(key)) for key in keys if json.dumps(key) not in parts)

    overview = contents.part(["overview"])
    for name in overview["metrics"]:
        add(["metric", name], contents.part(["metric", name]))
    for run, split in itertools.product(contents.folders, SPLITS):
        add(["movers", run, split], movers := contents.part(["movers", run, split]))
        add_prompts(run, split, movers["rose"] + movers["fell"])

    outline_bytes = detail_bytes = 0
    for run, split, step in _in_turns(overview["runs"]):
        if outline_bytes > OUTLINE_BYTES:
            break
        groups = contents.part(key := ["outline", run, split, step])
        outline_bytes += add(key, groups) + add_prompts(run, split, groups)
        if detail_bytes <= DETAIL_BYTES:
            detail_bytes += add(key := ["details", run, split, step], contents.part(key))

    for run in overview["runs"]:
        held = {
            split: [
                step for step in steps if json.dumps(["outline", run["id"], split, step]) in parts
            ]
            for split, steps in run["sampled"].items()
        }
        left_out = {split: len(run["stored"][split]) - len(held[split]) for split in SPLITS}
        run |= {"sampled": held, "stored": held, "left_out": left_out}
    add(["overview"], overview)
    return parts


def _in_turns(runs: list[dict[str, Any]]) -> Iterator[tuple[str, str, int]]:
    """Yield a step of each run and split in turn, so that all get their share of the file."""
    queues = [
        [(run["id"], split, step) for step in _coarse_to_fine(run["sampled"][split])]
        for split in SPLITS
        for run in runs
    ]
    return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*queues)))


def _coarse_to_fine(steps: list[int]) -> Iterator[int]:
    """Yield the last and the first step, and then ever the middle of the widest gap."""
    yield from dict.fromkeys([*steps[-1:], *steps[:1]])
    gaps = deque([steps[1:-1]])
    while gaps:
        if gap := gaps.popleft():
            middle = len(gap) // 2
            yield gap[middle]
            gaps += [gap[:middle], gap[middle + 1 :]]
