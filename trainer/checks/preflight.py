"""The checks that need no device.

They judge inputs that have been loaded already, and build nothing for the run.
"""

import itertools
import math
from collections.abc import Iterator
from contextlib import suppress

from config.checks.environments import in_each_environment
from config.findings import Finding, findings_for
from config.schema import ACTOR_ROLE, Config
from reward.client import RewardClient
from rollout.models.files import is_available_offline
from rollout.models.hub import require_hub
from rollout.tokenizer import Tokenizer
from trainer.algorithms.registry import algorithm_class, roles_of
from trainer.checks.agents import agent_findings
from trainer.checks.inputs import Inputs, RewardClients, about, load_inputs
from trainer.checks.installation import package_findings
from trainer.checks.judge import judge_findings
from trainer.checks.models import adapter_findings, measure, model_problems, override_findings
from trainer.checks.output import ParameterCounts, folder_finding
from trainer.checks.quantization import quantization_findings
from trainer.checks.rewards import reward_findings, reward_server_findings
from trainer.checks.workspaces import workspace_findings
from trainer.cluster.engine_choice import engine_name, engine_problems, vllm_problems
from trainer.cluster.launcher import joins_a_cluster
from trainer.cluster.precision import precision_problems
from trainer.console.findings import report_findings, run_check
from trainer.curriculum.order import Order
from trainer.curriculum.sampler import UserSampler
from trainer.data.mixed_rows import MixedRows, mixed_splits
from trainer.data.prompts import PromptSet, has_images
from trainer.storage.checkpoint import Progress
from workers.roles import Role, Roles, distinct_roles
from workers.runtime.node import has_vllm_for

ROUND_TRIP_TEXT = "What is two plus 2.5?\n    It is 4.5, Ann."
# A launch waits for a server that is starting, and the doctor should answer soon.
DOCTORS_WAIT_S = 5.0


def checked_inputs(
    config: Config, reward_clients: RewardClients
) -> tuple[Config, MixedRows, MixedRows]:
    """Load the training and validation rows, and raise unless every check passes.

    The config is returned with what the rows say about it.
    """
    inputs = load_inputs(config)
    report_findings(preflight(config, inputs, reward_clients, is_launch=True), shown=("data",))
    training, validation = mixed_splits(inputs.splits)
    from_data = algorithm_class(config).settings_from_data(training.first)
    return with_images_known(config, inputs).with_values(from_data), training, validation


def with_images_known(config: Config, inputs: Inputs) -> Config:
    prompt_sets = itertools.chain(*inputs.splits.values())
    return config.with_values({"has_images": has_images(config, prompt_sets)})


def preflight(
    config: Config, inputs: Inputs, reward_clients: RewardClients, is_launch: bool = False
) -> Iterator[Finding]:
    """Run every check whose inputs could be loaded. No weights are downloaded."""
    tokenizer, config = inputs.tokenizer, with_images_known(config, inputs)
    roles = roles_of(config)
    sizes: dict[str, ParameterCounts] = {}
    yield from worker_findings(config, roles, tokenizer, sizes)
    yield from inputs.model_failures
    yield from inputs.data_failures
    for name, own in config.by_environment.items():
        splits = inputs.splits.get(name)
        yield from about(own, _environment_findings(own, splits, reward_clients[name], is_launch))
    yield folder_finding(config, roles, {} if config.trainer.val_only else sizes)


def worker_findings(
    config: Config, roles: Roles, tokenizer: Tokenizer | None, sizes: dict[str, ParameterCounts]
) -> Iterator[Finding]:
    """Check the packages, the engine and the models, and store the models' `sizes`."""
    yield from package_findings()
    # A cluster's nodes may have vLLM where the driver does not. They are asked later.
    has_vllm = joins_a_cluster(config) or has_vllm_for(config.trainer.device)
    problems = in_each_environment(config, lambda own: engine_problems(own, has_vllm))
    yield from (Finding("engine", "fail", problem) for problem in problems)
    if tokenizer:
        yield from run_check("model", _model_findings(config, roles, tokenizer, sizes))
        if config.needs_engine and engine_name(config.rollout, has_vllm) == "vllm":
            yield from run_check("engine", _vllm_findings(config, roles[ACTOR_ROLE]))
        yield from run_check("weights", _weight_findings(roles))


def _environment_findings(
    config: Config,
    splits: tuple[PromptSet, PromptSet] | None,
    reward_client: RewardClient,
    is_launch: bool,
) -> Iterator[Finding]:
    if splits:
        yield from run_check("data", _data_findings(config, *splits, is_launch))
    if not config.supervised:
        yield from run_check(
            "reward",
            reward_findings(config.reward, reward_client, splits, config.rollout.agent.is_custom),
        )
    wait_s = math.inf if is_launch else DOCTORS_WAIT_S
    if config.reward.reward_model.is_served and config.needs_engine:
        yield from run_check("reward", reward_server_findings(config, wait_s))
    if config.reward.judge.is_on and config.needs_engine and splits:
        yield from run_check("judge", judge_findings(config, splits, wait_s))
    if splits and config.trains:
        own = algorithm_class(config).findings(config, splits[0].tokenizer, splits[0], wait_s)
        yield from run_check("algorithm", own)


def _model_findings(
    config: Config, roles: Roles, tokenizer: Tokenizer, sizes: dict[str, ParameterCounts]
) -> Iterator[Finding]:
    """Check the models, and store each one's parameter counts in `sizes`."""
    sizes |= {name: measure(name, role) for name, role in distinct_roles(roles).items()}
    adapter = (
        f" and an adapter of {sizes[ACTOR_ROLE].trained / 1e6:,.1f}M"
        if config.model.uses_lora
        else ""
    )
    yield from findings_for(
        "model",
        [*model_problems(config, roles, tokenizer), *precision_problems(config, roles)],
        f"{config.model.path} has {sizes[ACTOR_ROLE].total / 1e6:,.0f}M parameters{adapter}, and "
        "suits the launch.",
    )
    for role in distinct_roles(roles).values():
        if role.model.lora_adapter_path:
            yield from adapter_findings(role.model)
        yield from override_findings(role)
        yield from quantization_findings(role, runs_here=not joins_a_cluster(config))
    yield from _round_trip_findings(tokenizer, config.trainer.model_check)
    yield _stop_finding(tokenizer)


def _vllm_findings(config: Config, actor: Role) -> Iterator[Finding]:
    problems = vllm_problems(config, actor.architecture(), runs_here=not joins_a_cluster(config))
    yield from (Finding("engine", "fail", problem) for problem in problems)


def _round_trip_findings(tokenizer: Tokenizer, on_failure: str) -> Iterator[Finding]:
    [decoded] = tokenizer.decode(tokenizer.encode_rendered([ROUND_TRIP_TEXT]))
    if decoded.strip() != ROUND_TRIP_TEXT and on_failure != "skip":
        yield Finding(
            "tokenizer",
            "fail" if on_failure == "stop" else "warn",
            f"The tokenizer in {tokenizer.folder} turns {ROUND_TRIP_TEXT!r} into {decoded!r:.100}, "
            "so the model and the reward would see other text than yours. Copy the model's own "
            "tokenizer.json and tokenizer_config.json there. To go on regardless, set "
            "trainer.model_check=warn.",
        )


def _weight_findings(roles: Roles) -> Iterator[Finding]:
    for path, role in {role.model.path: role for role in distinct_roles(roles).values()}.items():
        if not is_available_offline(path):
            with suppress(ConnectionError):
                require_hub()
                yield Finding(
                    "weights",
                    "warn",
                    f"{path} is not cached yet. `python -m trainer.doctor --fetch` downloads it "
                    "beforehand.",
                )
                continue
        yield Finding("weights", "pass", f"They are in {role.folder()}")


def _data_findings(
    config: Config, training: PromptSet, validation: PromptSet, is_launch: bool
) -> Iterator[Finding]:
    yield from (
        Finding("data", "pass", text) for text in (*training.summary(), *validation.summary())
    )
    yield from run_check(
        "agents", agent_findings(config, training.encoder.tools, training.tokenizer, is_launch)
    )
    if config.rollout.agent.workspace.enable:
        yield from run_check("workspace", workspace_findings(config, training, validation))
    if config.trains:
        order = Order(training, config.data, config.trainer, config.rollout.n, Progress())
        if config.data.sampler.class_path and not is_launch:
            UserSampler(order, training, config.data).draw(config.data.train_batch_size, step=1)
            yield Finding("data", "pass", f"{config.data.sampler.class_name} has chosen a batch.")


def _stop_finding(tokenizer: Tokenizer) -> Finding:
    backend, stops, turn_ends = tokenizer.backend, tokenizer.stop_ids, tokenizer.turn_end_ids
    fix = (
        "Responses may run to the length limit. Add it to eos_token_id in the model's "
        "generation_config.json."
    )
    if not stops:
        return Finding("tokenizer", "warn", f"The model names no end-of-sequence token. {fix}")
    if turn_ends and not {*turn_ends} & {*stops}:
        return Finding(
            "tokenizer",
            "warn",
            f"The chat template ends a turn with {backend.decode(turn_ends[0])} ({turn_ends[0]}), "
            f"which stops no response. {fix}",
        )
    return Finding(
        "tokenizer",
        "pass",
        f"It has {'a' if backend.chat_template else 'no'} chat template, and responses end at "
        f"{', '.join(map(backend.decode, stops))}.",
    )
