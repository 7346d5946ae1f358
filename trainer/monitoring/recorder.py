"""Write a step's episodes to disk: for replay, as text dumps, and as samples for the report."""

from collections.abc import Iterator
from typing import Any

from config.schema import TrainerConfig
from config.secrets import KnownSecrets
from rollout.batch import Batch
from rollout.chat.request import text_of
from trainer.data.mixed_rows import MixedRows
from trainer.monitoring.dumps import dump, records, writing
from trainer.monitoring.hidden_tokens import without_secrets
from trainer.monitoring.meter import Meter
from trainer.monitoring.samples import keep_samples, sampled_groups
from trainer.storage.atomic import write_atomically
from trainer.storage.budget_file import BudgetState, never_solved
from trainer.storage.episode_files import SavedStep
from trainer.storage.run_folder import NEVER_SOLVED, RunFolder
from trainer.storage.snapshot import Snapshot
from trainer.storage.upgrade import record_text

MOST_LISTED, LISTED_CHARACTERS = 100, 1000


class Recorder:
    """A writer of all that a run keeps of its episodes.

    A failure to write logs a warning, and training goes on.
    """

    def __init__(
        self, config: TrainerConfig, folder: RunFolder, prompts: MixedRows, group_size: int = 1
    ) -> None:
        self._group_size = group_size
        self._config = config
        self._folder = folder
        self._prompts = prompts

    def keep_episodes(
        self,
        episodes: Batch,
        step: int,
        total_steps: int,
        algorithm_state: dict[str, Any],
        meter: Meter,
    ) -> None:
        """Save and dump the episodes if the config asks for it.

        Call it before the update, which may fail.
        """
        if step in self._config.save_episodes:
            tokenizer = self._prompts.tokenizer
            with (
                writing(f"The episodes of step {step}"),
                meter.time("dump_rollout_generations"),
            ):
                harmless = without_secrets(episodes, tokenizer)
                saved = SavedStep(
                    harmless, step, total_steps, algorithm_state, tokenizer.vocabulary_digest
                )
                saved.write(self._folder.step_file("episodes", step))
        if folder := self._config.rollout_data_dir:
            with meter.time("dump_rollout_generations"):
                dump(records(episodes, self._prompts, step=step), folder, step)

    def keep_samples(self, episodes: Batch, trained: Batch | None, step: int) -> None:
        """Save a few groups for the report. `trained` holds the rows that have advantages."""
        # SFT's rows have no scores.
        if self._config.sampled_groups and episodes.scores is not None:
            groups = sampled_groups(episodes, trained, self._prompts, self._config.sampled_groups)
            with writing("Samples for the report"):
                keep_samples(self._folder, step, groups)

    def keep_never_solved(self, snapshot: Snapshot) -> None:
        """List, for the report, the rows with the most responses and no score above 0."""
        snapshots = snapshot.environments or {"": snapshot}
        if not (budgets := {name: own.budget for name, own in snapshots.items() if own.budget}):
            return
        entries = [one for pair in budgets.items() for one in self._never_solved(*pair)]
        with writing("The prompts that were never solved"):
            write_atomically(
                self._folder.path / NEVER_SOLVED,
                record_text("never_solved", {"rows": entries}, indent=1),
            )

    def _never_solved(self, environment: str, budget: BudgetState) -> Iterator[dict[str, Any]]:
        secrets = KnownSecrets()
        for row in never_solved(budget.rows, self._group_size)[:MOST_LISTED].tolist():
            example = self._prompts.by_environment[environment][row]
            question, answer = secrets.hide(
                [text_of(example.messages[-1]), str(example.ground_truth)]
            )
            yield {
                "row": row,
                "responses": int(budget.rows["unsolved"][row]),
                "data_source": secrets.hide(environment or example.data_source),
                "prompt": question[-LISTED_CHARACTERS:],
                "ground_truth": answer[:LISTED_CHARACTERS],
            }
