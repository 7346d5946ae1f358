"""The engine on which the doctor plays episodes: the real model if a CPU can run it quickly."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

from config.schema import ACTOR_ROLE, Config
from rollout.engines.builtin.engine import BuiltinEngine, Limits
from rollout.engines.grammars import Grammars
from rollout.models.files import is_available_offline, quantization_of
from rollout.models.meta_model import stored_tensors
from rollout.models.tiny_model import write_tiny_model
from trainer.algorithms.registry import roles_of
from workers.roles import Role

MOST_PARAMETERS = 7e8


class TrialEngine(NamedTuple):
    engine: BuiltinEngine
    is_real: bool

    @property
    def model_name(self) -> str:
        return "the real model on a CPU" if self.is_real else "a tiny random model"


def trial_engine(config: Config, wants_real: bool) -> TrialEngine:
    transformers.logging.disable_progress_bar()
    actor = roles_of(config)[ACTOR_ROLE]
    if wants_real and _runs_quickly(actor):
        return TrialEngine(_engine_of(actor, config), is_real=True)
    with tempfile.TemporaryDirectory(prefix="agent-trial-") as name:
        write_tiny_model(actor.folder(weights=False), actor.model, Path(name), actor.auto_class)
        tiny = replace(actor, model=replace(actor.model, path=name, override_config={}))
        return TrialEngine(_engine_of(tiny, config), is_real=False)


def _runs_quickly(actor: Role) -> bool:
    """Return whether the weights are at hand, are few, and are the policy as they stand."""
    if not is_available_offline(actor.model.path) or actor.model.lora_adapter_path:
        return False
    is_small = actor.meta_model().num_parameters() <= MOST_PARAMETERS
    return is_small and not quantization_of(actor.folder(weights=False))


def _engine_of(actor: Role, config: Config) -> BuiltinEngine:
    meta_model = actor.meta_model()
    model = type(meta_model).from_pretrained(actor.folder(), config=actor.architecture())
    grammars = Grammars(actor.tokenizer(), meta_model.config.get_text_config().vocab_size)
    limits = Limits(config.rollout.max_num_seqs)
    engine = BuiltinEngine(meta_model, torch.device("cpu"), limits, grammars=grammars)
    engine.load(stored_tensors(model).items(), version=0)
    return engine
