"""Check a session's settings and model, and start its workers."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from config.errors import UserError
from config.log import forget_warnings
from config.schema import ACTOR_ROLE, MODEL, Config
from rollout.batch import Prompt
from rollout.models.meta_model import context_window
from trainer.algorithms.roles import actor_role
from trainer.checks.preflight import worker_findings
from trainer.cluster.start import start_workers
from trainer.cluster.stop_signals import StopSignals
from trainer.console.findings import report_findings
from trainer.run.model_check import QUESTION, compare_engine
from trainer.session.prompts import Prompts
from trainer.session.session import Session
from trainer.storage.job_paths import with_persistent_paths
from workers.models.adapter_files import StoredAdapter
from workers.roles import Roles

DEFAULT_CONTEXT = 8192
# The memory plan asks how a context divides, and a session cannot know.
PROMPT_SHARE = 4


@contextmanager
def open_session(config: Config) -> Iterator[Session]:
    """Run a session's workers within the block."""
    forget_warnings()
    with (stop := StopSignals()).handled():
        config = _completed(with_persistent_paths(config))
        actor = _roles(config)[ACTOR_ROLE]
        tokenizer = actor.tokenizer()
        report_findings(worker_findings(config, _roles(config), tokenizer, {}))
        actor.folder()  # This downloads it once, and not on every rank.
        vocab_size = actor.architecture().get_text_config().vocab_size
        prompts = Prompts(tokenizer, vocab_size, config.context_length)
        folder = config.trainer.run_folder
        with (
            _snapshot_folder(folder) as snapshots,
            start_workers(config, _roles, folder / "logs", stop) as workers,
        ):
            question = tokenizer.backend.encode(QUESTION)[: config.context_length // 2]
            compare_engine(workers, [Prompt(0, np.array(question, dtype=np.int32))])
            yield Session(workers, prompts, Path(snapshots))


def _roles(config: Config) -> Roles:
    actor = replace(actor_role(config), hosts_adapters=config.model.uses_lora, has_images=False)
    return {ACTOR_ROLE: actor}


def _completed(config: Config) -> Config:
    """Return the config with the values that follow from the model's files."""
    window = context_window(actor_role(config).architecture().get_text_config())
    length = config.rollout.max_model_len or min(window or DEFAULT_CONTEXT, DEFAULT_CONTEXT)
    if window and length > window:
        raise UserError(
            f"rollout.max_model_len is {length} tokens, but the model's context holds {window}. "
            "Lower it."
        )
    prompt = max(1, length // PROMPT_SHARE)
    values: dict[str, Any] = {
        "data.max_prompt_length": prompt,
        "data.max_response_length": length - prompt,
        "has_images": False,
    }
    if config.model.uses_lora:
        rank, alpha = config.model.lora_rank, config.model.lora_alpha
        if path := config.model.lora_adapter_path:
            stored = StoredAdapter(path).settings
            rank, alpha = stored["r"], stored["lora_alpha"]
        values |= {f"{MODEL}.lora_rank": rank, f"{MODEL}.lora_alpha": alpha}
        values["session.max_rank"] = config.session.max_rank or rank
    return config.with_values(values)


def _snapshot_folder(parent: Path) -> tempfile.TemporaryDirectory[str]:
    """Return a folder that is removed at the end. All nodes can read the session's own."""
    try:
        parent.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix="snapshots-", dir=parent)
    except OSError as error:
        raise UserError(
            f"trainer.default_local_dir: {parent} cannot be written ({error.strerror}). Name "
            "another folder."
        ) from None
