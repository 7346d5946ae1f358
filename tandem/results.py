"""What the calls return."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tandem.process import run_command


@dataclass(frozen=True)
class Result:
    """A run that has ended."""

    folder: Path
    model_path: Path | None
    """The Hugging Face folder of the trained model. A run that only validates has none."""
    metrics: list[dict[str, Any]] = field(repr=False)
    """The metrics of each step, with its number as `step`. Validation before training is step 0."""

    @staticmethod
    def read(folder: Path, model_path: Path | None) -> "Result":
        file = folder / "metrics.jsonl"
        metrics = []
        for line in file.read_bytes().splitlines() if file.exists() else ():
            with suppress(ValueError):  # A crash may have cut a line short.
                logged = json.loads(line)
                metrics.append({"step": logged["step"], **logged["data"]})
        return Result(folder, model_path, metrics)

    def report(self) -> Path:
        """Write the run's report, and return the path of that HTML file."""
        run_command("report", [str(self.folder)])
        return self.folder / "report.html"


@dataclass(frozen=True)
class Evaluation:
    """The outcome of `evaluate`."""

    folder: Path
    metrics: dict[str, dict[str, float]]
    """Each data source's `accuracy` and, with several samples of a prompt, its `pass@k`."""

    @staticmethod
    def read(folder: Path) -> "Evaluation":
        sources = json.loads((folder / "results.json").read_bytes())["sources"]
        values = {
            source: {name: one["value"] for name, one in own["metrics"].items()}
            for source, own in sources.items()
        }
        return Evaluation(folder, values)

    def samples(self) -> list[dict[str, Any]]:
        """Return every response, with its score, its data's `row`, and `messages` for `sft`."""
        return list(map(json.loads, (self.folder / "samples.jsonl").read_bytes().splitlines()))
