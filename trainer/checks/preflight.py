"""The checks that need no device. A launch goes on to use what they have loaded."""

from collections.abc import Iterator
from contextlib import suppress

from config.errors import raise_problems
from config.findings import Finding, verdict
from config.schema import Config
from reward.pool import RewardPool
from reward.sandbox import protection_finding
from rollout.models.files import is_available_offline, require_hub
from rollout.tokenizer import Tokenizer
from trainer.checks.inputs import engine_problems, file_problems, scorer_problems
from trainer.checks.installation import package_findings
from trainer.checks.models import adapter_findings, measure, model_problems
from trainer.checks.output import Size, folder_finding
from trainer.cluster.launcher import joins_a_cluster
from trainer.console.findings import attempt
from trainer.data.order import PromptOrder
from trainer.data.prompts import PromptSet
from trainer.data.splits import load_splits
from trainer.episodes.agents import agent_findings
from trainer.models import all_models, trained_models
from workers.runtime.node import has_vllm_for


class Preflight:
    tokenizer: Tokenizer
    training: PromptSet
    validation: PromptSet

    def __init__(self, config: Config, pool: RewardPool) -> None:
        self._config = config
        self._pool = pool
        self._sizes: dict[str, Size] = {}

    def findings(self) -> Iterator[Finding]:
        """No weights are downloaded. A check is left out where one that it builds on has failed."""
        config = self._config
        yield from package_findings()
        # A cluster's nodes may have vLLM where the driver does not. They are asked later.
        has_vllm = joins_a_cluster(config) or has_vllm_for(config.trainer.device)
        yield from (Finding("engine", "fail", problem) for problem in engine_problems(config, has_vllm))
        yield from attempt("model", self._model)
        yield from attempt("weights", self._weights) if hasattr(self, "tokenizer") else ()
        yield from attempt("data", self._data)
        yield from () if config.supervised else attempt("reward", self._reward)
        yield folder_finding(config, {} if config.trainer.val_only else self._sizes)

    def _model(self) -> Iterator[Finding]:
        config, models = self._config, all_models(self._config)
        folders = {role: model.folder(weights=False) for role, model in models.items()}
        self.tokenizer = tokenizer = Tokenizer(folders["actor"], config.model, learns_turn_end=config.supervised)
        sizes = {role: measure(role, model, folders[role]) for role, model in models.items()}
        self._sizes = {role: sizes[role] for role in trained_models(config)}
        adapter = f" and an adapter of {sizes['actor'].trained / 1e6:,.1f}M" * config.model.uses_lora
        passed = (
            f"{config.model.path} has {sizes['actor'].whole / 1e6:,.0f}M parameters{adapter}, and suits the launch."
        )
        yield from verdict("model", model_problems(config, folders, tokenizer), passed)
        for model in models.values():
            yield from adapter_findings(model.settings) if model.settings.lora_adapter_path else ()
        yield _stop_finding(tokenizer)

    def _weights(self) -> Iterator[Finding]:
        for path, model in {model.settings.path: model for model in all_models(self._config).values()}.items():
            if not is_available_offline(path):
                with suppress(ConnectionError):
                    require_hub()
                    text = f"{path} is not cached yet. `python -m trainer.doctor --fetch` downloads it beforehand."
                    yield Finding("weights", "warn", text)
                    continue
            yield Finding("weights", "pass", f"They are in {model.folder()}")

    def _data(self) -> Iterator[Finding]:
        config = self._config
        raise_problems(file_problems(config))
        if not hasattr(self, "tokenizer"):
            return
        self.training, self.validation = load_splits(config, self.tokenizer)
        yield from (Finding("data", "pass", line) for line in (*self.training.summary(), *self.validation.summary()))
        yield from attempt("agents", lambda: agent_findings(config, self.training.encoder.tools, self.tokenizer))
        if not config.trainer.val_only:
            PromptOrder(len(self.training), config.data, config.trainer)

    def _reward(self) -> Iterator[Finding]:
        config = self._config
        self._pool.wait_until_ready()
        if not hasattr(self, "training"):
            return
        raise_problems(scorer_problems(config, self.training, self.validation))
        if config.reward.code_execution.enable:
            yield protection_finding(config.reward.code_execution)
        if config.reward.reward_model.enable and self.training.has_only_rules:
            text = "Every training row has reward_model.style=rule, so the reward model scores them all, as in verl."
            yield Finding("reward", "warn", f"{text} To mix, give the rows that are meant for it the style model.")
        splits = filter(len, (self.training, self.validation))
        ends = [rows[row] for rows in splits for row in sorted({0, len(rows) - 1})]
        examples = [example for example in ends if example.style == "rule"]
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


def _stop_finding(tokenizer: Tokenizer) -> Finding:
    backend, stops = tokenizer.backend, tokenizer.stop_ids
    fix = "Responses may run to the length limit. Add it to eos_token_id in the model's generation_config.json."
    if not stops:
        return Finding("tokenizer", "warn", f"The model names no end-of-sequence token. {fix}")
    if (marks := tokenizer.turn_end_ids) and not {*marks} & {*stops}:
        text = f"The chat template ends a turn with {backend.decode(marks[0])} ({marks[0]}), which stops no response."
        return Finding("tokenizer", "warn", f"{text} {fix}")
    template = "It has a chat template" if backend.chat_template else "It has no chat template"
    return Finding("tokenizer", "pass", f"{template}, and responses end at {', '.join(map(backend.decode, stops))}.")
