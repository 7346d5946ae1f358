"""Run a cluster's launch line on this machine's CPU: the user's data, reward and algorithm, on a tiny model."""

import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import transformers

from config.errors import RunError, refuse
from config.schema import ACTOR, DISTILLATION, FSDP_SECTIONS, MODEL, REF, ROLLOUT, ULYSSES, Config
from rollout.miniature import write_miniature
from rollout.tokenizer import Tokenizer
from single_controller.ray import connect
from trainer.checks.models import measure, model_problems
from trainer.job_paths import OUTPUTS
from trainer.launch import launch
from trainer.models import NamedModel, all_models

PROMPTS, RESPONSE_TOKENS, STEPS = 4, 8, 2
OFFLINE_LOGGERS = ("wandb", "tensorboard", "file")


def rehearsal(config: Config) -> Iterator[str]:
    transformers.logging.disable_progress_bar()
    models = all_models(config)
    sources = {role: model.folder(weights=False) for role, model in models.items()}
    refuse(model_problems(config, sources, Tokenizer(sources["actor"], config.model)))
    with tempfile.TemporaryDirectory(prefix="rehearsal-") as name:
        folder, changes = Path(name), _smaller(config)
        yield "Shrunk: " + ", ".join(
            f"{key} {config.value(key)} -> {value}" for key, value in changes.items() if config.value(key) != value
        )
        for role, model in models.items():
            measure(role, model, sources[role])
            size = write_miniature(sources[role], model.settings, folder / role, model.kind) / 1e6
            changes |= _stand_in(role, model, folder / role)
            yield f"The {role} is a random model of {size:.1f}M parameters in the form of {model.settings.path}."
        small = config.with_values(changes | _redirected(config, folder))
        environment = {"WANDB_MODE": "offline", "TENSORBOARD_DIR": name, "VERL_FILE_LOGGER_PATH": f"{name}/file.jsonl"}
        with mock.patch.dict(os.environ, environment), connect(address="local", num_gpus=0):
            launch(small)
            if not config.trainer.val_only:
                launch(small.with_values({"trainer.total_training_steps": STEPS + 1}))
        logged = [json.loads(line) for line in (folder / "run" / "metrics.jsonl").read_text().splitlines()]
    yield from _outcome(config, logged)
    yield "Not checked: " + "; ".join(_unchecked(config)) + "."


def _stand_in(role: str, model: NamedModel, folder: Path) -> dict[str, Any]:
    if not (section := {"actor": MODEL, "critic": "critic.model"}.get(role)):
        return {model.key: str(folder)}
    values: dict[str, Any] = {"path": str(folder), "override_config": {}}
    if model.settings.uses_lora:  # Its layers and shapes were checked against the real model.
        values |= {"lora_adapter_path": None, "lora_rank": 4, "target_modules": "all-linear", "exclude_modules": []}
    return {f"{section}.{name}": value for name, value in values.items()}


def _smaller(config: Config) -> dict[str, Any]:
    trainer, lengths = config.trainer, config.reward.reward_kwargs
    caps = {
        "data.train_batch_size": PROMPTS,
        "data.gen_batch_size": PROMPTS,
        "data.max_response_length": RESPONSE_TOKENS,
        "data.train_max_samples": 256,
        "data.val_max_samples": PROMPTS,
        f"{ROLLOUT}.n": 4,
        f"{ROLLOUT}.val_kwargs.n": 2,
        "reward.num_workers": 1,
    }
    changes: dict[str, Any] = {
        key: value if 0 < (value := config.value(key) or 0) < cap else cap for key, cap in caps.items()
    }
    changes["trainer.critic_warmup"] = min(trainer.critic_warmup, STEPS)
    for role in (ACTOR, "critic"):
        changes |= {f"{role}.ppo_mini_batch_size": PROMPTS // 2, f"{role}.ppo_max_token_len_per_gpu": None}
        changes[f"{role}.ppo_epochs"] = min(config.value(f"{role}.ppo_epochs"), 2)
    changes |= {f"{role}.log_prob_max_token_len_per_gpu": None for role in (ROLLOUT, REF, "critic")}
    if lengths.overlong_buffer_cfg.enable:
        changes["reward.reward_kwargs.max_resp_len"] = RESPONSE_TOKENS
        changes["reward.reward_kwargs.overlong_buffer_cfg.len"] = RESPONSE_TOKENS // 2
    for section in FSDP_SECTIONS.values():
        changes |= {f"{section}.{ULYSSES}": min(config.value(f"{section}.{ULYSSES}"), 2), f"{section}.fsdp_size": -1}
    if config.distillation:  # So that a random model's responses reach the teacher.
        changes[f"{DISTILLATION}.success_reward_threshold"] = -1e9
    return changes | {
        "trainer.device": "cpu",
        "trainer.nnodes": 1,
        "trainer.n_gpus_per_node": 2,
        "trainer.total_training_steps": STEPS,
        f"{ROLLOUT}.name": "hf",
        f"{ROLLOUT}.tensor_model_parallel_size": 1,
        # A random model's rewards are all equal. It would fill no batch, and no row would get a backward pass.
        "algorithm.filter_groups.enable": False,
        f"{ACTOR}.entropy_coeff": config.actor.entropy_coeff or 0.001 * (not config.supervised),
    }


def _redirected(config: Config, folder: Path) -> dict[str, Any]:
    """Nothing is written outside the folder, or read from an earlier run."""
    return {key: str(folder / key) for key in OUTPUTS if config.value(key)} | {
        "trainer.default_local_dir": str(folder / "run"),
        "trainer.logger": [name for name in config.trainer.logger if name in OFFLINE_LOGGERS],
        "trainer.total_epochs": STEPS + 1,
        "trainer.precision": "auto",
        "trainer.test_freq": STEPS,
        "trainer.save_freq": STEPS,
        "trainer.resume_mode": "auto",
        "trainer.resume_from_path": None,
        "trainer.replay_episodes": [],
        "trainer.max_restarts": 0,
        **{
            f"{role}.checkpoint.{key}_contents": ["model", "optimizer"]
            for role in (ACTOR, "critic")
            for key in ("save", "load")
        },
    }


def _outcome(config: Config, logged: list[dict[str, Any]]) -> Iterator[str]:
    failures = sum(
        line["data"].get(name, 0) for line in logged for name in ("reward/failures", "val-aux/reward/failures")
    )
    if skipped := [
        name for line in logged for name, value in line["data"].items() if "skipped_updates" in name and value
    ]:
        raise RunError(
            f"The rehearsal met gradients that are not finite ({skipped[0]}). Check the loss and the rewards."
        )
    done = ["training"] * (not config.trainer.val_only)
    done += ["validation"] * any(name.startswith(("val-", "val/")) for line in logged for name in line["data"])
    done += ["save", "resume"] * (not config.trainer.val_only)
    yield f"The rehearsal went through {', '.join(done)}. {failures:g} reward call(s) failed."


def _unchecked(config: Config) -> Iterator[str]:
    yield "the real weights, memory and speed"
    yield "GPUs, vLLM, the nodes and the run folder (run the doctor on the cluster)"
    if not config.supervised:
        yield "rewards of right answers, which a random model does not give"
    yield "the lengths of all prompts (use --only data)"
    if config.algorithm.filter_groups.enable:
        yield "dynamic sampling"
    if others := [name for name in config.trainer.logger if name not in (*OFFLINE_LOGGERS, "console")]:
        yield f"the logger(s) {', '.join(others)}, which may not work offline"
