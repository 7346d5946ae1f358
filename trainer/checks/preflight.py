"""The checks that need no device. A launch goes on to use what they have loaded."""

import importlib.util
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch
from transformers import AutoModel, AutoModelForCausalLM

from config.errors import UserError, first_line, refuse
from config.findings import Finding, verdict
from config.schema import MODEL, Config, ModelConfig
from reward.pool import RewardPool
from rollout.model_files import is_at_hand, model_folder, require_hub
from rollout.skeleton import build_skeleton, read_architecture
from rollout.tokenizer import Tokenizer
from trainer.advantages import ESTIMATORS
from trainer.checks.inputs import engine_problems, file_problems, model_problems, scorer_problems
from trainer.checks.installation import package_findings
from trainer.checks.output import folder_finding
from trainer.checks.report import attempt
from trainer.data.order import PromptOrder
from trainer.data.prompts import PromptSet, load_prompts


def trained_models(config: Config) -> dict[str, tuple[str, ModelConfig]]:
    """By role: the key of the model's path, and its settings."""
    models: dict[str, tuple[str, ModelConfig]] = {"actor": (f"{MODEL}.path", config.model)}
    if not config.trainer.val_only and ESTIMATORS[config.algorithm.adv_estimator].needs_critic:
        models["critic"] = ("critic.model.path", config.critic.model)
    return models


class Preflight:
    tokenizer: Tokenizer
    training: PromptSet
    validation: PromptSet

    def __init__(self, config: Config, pool: RewardPool) -> None:
        self._config = config
        self._pool = pool
        self._parameters: dict[str, int] = {}

    def findings(self) -> Iterator[Finding]:
        """No weights are downloaded. A check is left out where one that it builds on has failed."""
        config = self._config
        yield from package_findings()
        # A cluster's nodes may have vLLM where the driver does not. They are asked later.
        joins = os.environ.get("RAY_ADDRESS") or config.ray_kwargs.ray_init.get("address")
        has_vllm = bool(joins or importlib.util.find_spec("vllm"))
        yield from (Finding("engine", "fail", problem) for problem in engine_problems(config, has_vllm))
        yield from attempt("model", self._model)
        yield from attempt("weights", self._weights) if hasattr(self, "tokenizer") else ()
        yield from attempt("data", self._data)
        yield from attempt("reward", self._reward)
        yield folder_finding(config, {} if config.trainer.val_only else self._parameters)

    def _model(self) -> Iterator[Finding]:
        config, models = self._config, trained_models(self._config)
        folders = {role: model_folder(model.path, key, weights=False) for role, (key, model) in models.items()}
        self.tokenizer = tokenizer = Tokenizer(folders["actor"], config.model)
        self._parameters = {role: _count_parameters(folders[role], role, model) for role, (_, model) in models.items()}
        passed = f"{config.model.path} has {self._parameters['actor'] / 1e6:,.0f}M parameters, and suits the launch."
        yield from verdict("model", model_problems(config, folders, tokenizer), passed)
        yield _stop_finding(tokenizer)

    def _weights(self) -> Iterator[Finding]:
        for key, model in {model.path: (key, model) for key, model in trained_models(self._config).values()}.values():
            if not is_at_hand(model.path):
                with suppress(ConnectionError):
                    require_hub()
                    text = (
                        f"{model.path} is not cached yet. `python -m trainer.doctor --fetch` downloads it beforehand."
                    )
                    yield Finding("weights", "warn", text)
                    continue
            yield Finding("weights", "pass", f"They are in {model_folder(model.path, key)}")

    def _data(self) -> Iterator[Finding]:
        config = self._config
        refuse(file_problems(config))
        if not hasattr(self, "tokenizer"):
            return
        self.training, self.validation = load_prompts(config, self.tokenizer)
        yield from (Finding("data", "pass", line) for line in (*self.training.summary(), *self.validation.summary()))
        if not config.trainer.val_only:
            PromptOrder(len(self.training), config.data, config.trainer)

    def _reward(self) -> Iterator[Finding]:
        config = self._config
        self._pool.wait_until_ready()
        if not hasattr(self, "training"):
            return
        refuse(scorer_problems(config, self.training, self.validation))
        splits = filter(len, (self.training, self.validation))
        examples = [rows[row] for rows in splits for row in sorted({0, len(rows) - 1})]
        responses = [
            f"A trial. The answer is \\boxed{{{row.ground_truth}}}.\n#### {row.ground_truth}" for row in examples
        ]
        results = self._pool.score([row.sample(text) for row, text in zip(examples, responses, strict=True)])
        failed = [(row, result) for row, result in zip(examples, results, strict=True) if isinstance(result, str)]
        if not failed:
            sources = {*self.training.store.first_place_of_source, *self.validation.store.first_place_of_source}
            yield Finding(
                "reward",
                "pass",
                f"{len(sources)} data source(s) have a scorer, and it scored {len(results)} real rows.",
            )
            return
        tolerated = len(failed) < len(results) or config.reward.failure_score is not None
        row, cause = failed[0]
        place = next((line.strip() for line in reversed(cause.splitlines()) if line.startswith('  File "')), "")
        yield Finding(
            "reward",
            "warn" if tolerated else "fail",
            f"The reward function fails on {len(failed)} of {len(results)} real rows with a made-up response, such as "
            f"{row.place}: {cause.splitlines()[-1]:.300}{f' ({place})' if place else ''}. "
            "Make it score any text, or set reward.failure_score.",
        )


def _count_parameters(folder: Path, role: str, model: ModelConfig) -> int:
    kind = AutoModelForCausalLM if role == "actor" else AutoModel
    architecture = read_architecture(folder, model)
    try:
        skeleton = build_skeleton(architecture, torch.float32, model.trust_remote_code, kind)
    except Exception as error:  # Each family validates its config in its own way.
        raise UserError(
            f"{model.path} cannot be built as the {role}'s language model: {first_line(error):.200}"
        ) from None
    return sum(parameter.numel() for parameter in skeleton.parameters())


def _stop_finding(tokenizer: Tokenizer) -> Finding:
    backend, stops = tokenizer.backend, tokenizer.stop_ids
    cure = "Responses may run to the length limit. Add it to eos_token_id in the model's generation_config.json."
    if not stops:
        return Finding("tokenizer", "warn", f"The model names no end-of-sequence token. {cure}")
    with suppress(Exception):  # There may be no template, or one that refuses this exchange.
        exchange = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "REPLY"}]
        [ending] = tokenizer.encode_rendered(
            [backend.apply_chat_template(exchange, tokenize=False).rpartition("REPLY")[2]]
        )
        if (marks := [token for token in ending if token in backend.added_tokens_decoder]) and not {*marks} & {*stops}:
            text = (
                f"The chat template ends a turn with {backend.decode(marks[0])} ({marks[0]}), which stops no response."
            )
            return Finding("tokenizer", "warn", f"{text} {cure}")
    template = "It has a chat template" if backend.chat_template else "It has no chat template"
    return Finding("tokenizer", "pass", f"{template}, and responses end at {', '.join(map(backend.decode, stops))}.")
