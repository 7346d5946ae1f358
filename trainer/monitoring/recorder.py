"""Write a step's episodes to disk: for replay, as dumps, as a sample, and to the group log."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

from config.schema import Config
from config.secrets import KnownSecrets
from rollout.batch import Batch
from rollout.chat.request import text_of
from trainer.data.mixed_rows import MixedRows
from trainer.monitoring.dumps import dump, finite, writing
from trainer.monitoring.episodes.fields import Record
from trainer.monitoring.episodes.groups import GroupWriter, Outcome, outcomes_of
from trainer.monitoring.episodes.record import Describer
from trainer.monitoring.episodes.sample import sampled_records
from trainer.monitoring.episodes.size_limit import within_limit
from trainer.monitoring.hidden_tokens import without_secrets
from trainer.monitoring.meter import Meter
from trainer.storage.atomic import write_atomically
from trainer.storage.budget_file import BudgetState, never_solved
from trainer.storage.episode_files import SavedStep
from trainer.storage.group_log import GroupLog
from trainer.storage.run_folder import NEVER_SOLVED, RunFolder
from trainer.storage.sample_files import write_sample
from trainer.storage.snapshot import Snapshot
from trainer.storage.upgrade import record_text

MOST_LISTED, LISTED_CHARACTERS = 100, 1000


class Recorder:
    """A writer of all that a run keeps of its episodes.

    A failure to write logs a warning, and training goes on.
    """

    def __init__(
        self, config: Config, folder: RunFolder, training: MixedRows, validation: MixedRows
    ) -> None:
        self.training = Describer(training, config)
        self.validation = Describer(validation, config)
        self._group_size = config.widest.rollout.n
        self._config = folder.trainer_config
        self._folder = folder
        self._prompts = training
        self._keeps_text = self._config.sampled_groups != 0
        log = GroupLog(folder.path)
        self._groups = {
            split: GroupWriter(log, split, rows, self._keeps_text)
            for split, rows in (("train", training), ("validation", validation))
        }

    def keep_for_replay(
        self,
        episodes: Batch,
        step: int,
        total_steps: int,
        algorithm_state: dict[str, Any],
        meter: Meter,
    ) -> None:
        """Save the episodes if the config asks. Call it before the update, which may fail."""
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

    @contextmanager
    def dumping_on_failure(self, episodes: Batch, step: int) -> Iterator[None]:
        """Dump the episodes without advantages if the update fails, since they may be the cause."""
        try:
            yield
        except Exception:
            self._dump(episodes, None, step, Meter())
            raise

    def keep_step(
        self,
        episodes: Batch,
        trained: Batch | None,
        dropped: Iterable[Outcome],
        meter: Meter,
        step: int,
    ) -> None:
        """Record a step of training. `trained` holds the rows that have advantages."""
        if episodes.scores is None:  # SFT's rows have none.
            return
        self._log_groups(step, "train", chain(outcomes_of(episodes), dropped))
        self._dump(episodes, trained, step, meter)
        count = self._config.sampled_groups
        self._keep_sample(
            step, "train", sampled_records(episodes, trained, self.training, count, seed=step)
        )

    def keep_validation(self, batches: Sequence[Batch], step: int) -> None:
        """Record a validation, which has a batch for each environment."""
        self._log_groups(step, "validation", chain.from_iterable(map(outcomes_of, batches)))
        if folder := self._config.validation_data_dir:
            records = (one for own in batches for one in self.validation.records(own, step=step))
            dump(records, folder, step)
        # With one seed the prompts are the same each time, so that they can be followed.
        count = self._config.sampled_groups
        samples = (sampled_records(own, None, self.validation, count, seed=0) for own in batches)
        self._keep_sample(step, "validation", (one for own in samples for one in own))

    def _log_groups(self, step: int, split: str, outcomes: Iterable[Outcome]) -> None:
        with writing("The group log"):
            self._groups[split].write(step, outcomes)

    def _dump(self, episodes: Batch, trained: Batch | None, step: int, meter: Meter) -> None:
        if (folder := self._config.rollout_data_dir) and episodes.scores is not None:
            with meter.time("dump_rollout_generations"):
                dump(self.training.records(episodes, trained, step=step), folder, step)

    def _keep_sample(self, step: int, split: str, records: Iterator[Record]) -> None:
        if self._keeps_text:
            with writing("The sample of episodes"):
                kept = within_limit(list(map(finite, records)), split)
                write_sample(self._folder.path, step, split, kept)

    def keep_never_solved(self, snapshot: Snapshot) -> None:
        """List, for the report, the rows with the most responses and no score above 0."""
        snapshots = snapshot.environments or {"": snapshot}
        if not (budgets := {name: own.budget for name, own in snapshots.items() if own.budget}):
            return
        with writing("The prompts that were never solved"):
            entries = [one for pair in budgets.items() for one in self._never_solved(*pair)]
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
