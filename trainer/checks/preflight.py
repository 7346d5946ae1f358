"""The checks that need no device. They judge inputs that have been loaded already, and build nothing for the run."""

from collections.abc import Iterator
from contextlib import suppress

from config.errors import raise_problems
from config.failures import Failure
from config.findings import Finding, findings_for
from config.schema import Config, RewardConfig
from reward.pool import RewardPool
from reward.sandbox import protection_finding
from rollout.models.files import is_available_offline, quantization_of
from rollout.models.hub import require_hub
from rollout.tokenizer import Tokenizer
from trainer.algorithms.choice import roles_of
from trainer.checks.agents import agent_findings
from trainer.checks.inputs import Inputs, load_inputs, scorer_problems
from trainer.checks.installation import package_findings
from trainer.checks.models import adapter_findings, measure, model_problems, override_findings
from trainer.checks.output import ParameterCounts, folder_finding
from trainer.cluster.engine_choice import engine_name, engine_problems, vllm_problems
from trainer.cluster.launcher import joins_a_cluster
from trainer.console.findings import report_findings, run_check
from trainer.data.order import PromptOrder
from trainer.data.prompts import PromptSet, has_images
from trainer.data.user_sampler import UserSampler
from trainer.episodes.reward_arguments import made_up_sample
from workers.roles import Role, Roles, distinct_roles, trained_roles
from workers.runtime.node import has_vllm_for

ROUND_TRIP_TEXT = "What is two plus 2.5?\n    It is 4.5, Ann."


def checked_inputs(config: Config, pool: RewardPool) -> tuple[PromptSet, PromptSet]:
    """Load the training and validation rows, and raise unless every check passes."""
    inputs = load_inputs(config)
    report_findings(preflight(config, inputs, pool, is_launch=True), shown=("data",))
    assert inputs.splits
    return inputs.splits


def preflight(config: Config, inputs: Inputs, pool: RewardPool, is_launch: bool = False) -> Iterator[Finding]:
    """Run every check whose inputs could be loaded. No weights are downloaded."""
    tokenizer, splits = inputs.tokenizer, inputs.splits
    config = config.with_values({"has_images": bool(splits and has_images(config, *splits))})
    roles = roles_of(config)
    sizes: dict[str, ParameterCounts] = {}
    yield from package_findings()
    # A cluster's nodes may have vLLM where the driver does not. They are asked later.
    has_vllm = joins_a_cluster(config) or has_vllm_for(config.trainer.device)
    yield from (Finding("engine", "fail", problem) for problem in engine_problems(config, has_vllm))
    yield from inputs.model_failures
    if tokenizer:
        yield from run_check("model", _model_findings(config, roles, tokenizer, sizes))
        if config.needs_engine and engine_name(config.rollout, has_vllm) == "vllm":
            yield from run_check("engine", _vllm_findings(config, roles["actor"]))
        yield from run_check("weights", _weight_findings(roles))
    yield from inputs.data_failures
    if splits:
        yield from run_check("data", _data_findings(config, *splits, is_launch))
    if not config.supervised:
        yield from run_check("reward", _reward_findings(config.reward, pool, splits))
    saved = {} if config.trainer.val_only else trained_roles(roles)
    yield folder_finding(config, {name: size for name, size in sizes.items() if name in saved})


def _model_findings(
    config: Config, roles: Roles, tokenizer: Tokenizer, sizes: dict[str, ParameterCounts]
) -> Iterator[Finding]:
    """Check the models, and store each one's parameter counts in `sizes`."""
    sizes |= {name: measure(name, role) for name, role in distinct_roles(roles).items()}
    adapter = f" and an adapter of {sizes['actor'].trained / 1e6:,.1f}M" if config.model.uses_lora else ""
    passed = f"{config.model.path} has {sizes['actor'].total / 1e6:,.0f}M parameters{adapter}, and suits the launch."
    yield from findings_for("model", model_problems(config, roles, tokenizer), passed)
    for role in distinct_roles(roles).values():
        if role.model.lora_adapter_path:
            yield from adapter_findings(role.model)
        yield from override_findings(role)
        if quantization := quantization_of(role.folder(weights=False)):
            text = f"{role.model.path} is quantized with {quantization.get('quant_method')}. It is dequantized"
            yield Finding("model", "warn", f"{text} on loading, so it takes more memory and its export is larger.")
    yield from _round_trip_findings(tokenizer, config.trainer.model_check)
    yield _stop_finding(tokenizer)


def _vllm_findings(config: Config, actor: Role) -> Iterator[Finding]:
    problems = vllm_problems(config, actor.architecture(), runs_here=not joins_a_cluster(config))
    yield from (Finding("engine", "fail", problem) for problem in problems)


def _round_trip_findings(tokenizer: Tokenizer, on_failure: str) -> Iterator[Finding]:
    [decoded] = tokenizer.decode(tokenizer.encode_rendered([ROUND_TRIP_TEXT]))
    if decoded.strip() != ROUND_TRIP_TEXT and on_failure != "skip":
        text = (
            f"The tokenizer in {tokenizer.folder} turns {ROUND_TRIP_TEXT!r} into {decoded!r:.100}, so the model and "
            "the reward would see other text than yours. Copy the model's own tokenizer.json and tokenizer_config.json "
            "there. To go on regardless, set trainer.model_check=warn."
        )
        yield Finding("tokenizer", "fail" if on_failure == "stop" else "warn", text)


def _weight_findings(roles: Roles) -> Iterator[Finding]:
    for path, role in {role.model.path: role for role in distinct_roles(roles).values()}.items():
        if not is_available_offline(path):
            with suppress(ConnectionError):
                require_hub()
                text = f"{path} is not cached yet. `python -m trainer.doctor --fetch` downloads it beforehand."
                yield Finding("weights", "warn", text)
                continue
        yield Finding("weights", "pass", f"They are in {role.folder()}")


def _data_findings(config: Config, training: PromptSet, validation: PromptSet, is_launch: bool) -> Iterator[Finding]:
    yield from (Finding("data", "pass", text) for text in (*training.summary(), *validation.summary()))
    yield from run_check("agents", agent_findings(config, training.encoder.tools, training.tokenizer, is_launch))
    if not config.trainer.val_only:
        PromptOrder.of(training, config)
        if config.data.sampler.class_path and not is_launch:
            UserSampler(training, config.data).choose(config.data.train_batch_size)
            yield Finding("data", "pass", f"{config.data.sampler.class_name} has chosen a batch.")


def _reward_findings(
    config: RewardConfig, pool: RewardPool, splits: tuple[PromptSet, PromptSet] | None
) -> Iterator[Finding]:
    pool.wait_until_ready()
    if not splits:
        return
    raise_problems(scorer_problems(config, *splits))
    if config.code_execution.enable:
        yield protection_finding(config.code_execution)
    if config.reward_model.enable and splits[0].has_only_rules:
        text = "Every training row has reward_model.style=rule, so the reward model scores them all, as in verl."
        yield Finding("reward", "warn", f"{text} To mix, give the rows that are meant for it the style model.")
    if config.reward_model.enable and config.custom_reward_function.path:
        yield _function_beside_model_finding(splits)
    yield _trial_finding(config, pool, splits)


def _function_beside_model_finding(splits: tuple[PromptSet, PromptSet]) -> Finding:
    """Say which rows the custom function scores, since it leaves out those of the reward model."""
    cure = "To add its score to the reward model's, name it in reward.functions instead."
    training, validation = splits
    if "rule" not in validation.store.styles and ("rule" not in training.store.styles or training.has_only_rules):
        text = "custom_reward_function would never be called, since the reward model scores every row."
        return Finding("reward", "fail", f"{text} {cure}")
    text = "custom_reward_function scores only the rows that the reward model does not."
    return Finding("reward", "warn", f"{text} {cure}")


def _trial_finding(config: RewardConfig, pool: RewardPool, splits: tuple[PromptSet, PromptSet]) -> Finding:
    """Call the reward function on the first and last row of each split, with a made-up response."""
    ends = [rows[row] for rows in splits if len(rows) for row in sorted({0, len(rows) - 1})]
    examples = [example for example in ends if example.style == "rule" or config.functions]
    results = zip(examples, pool.score(list(map(made_up_sample, examples))), strict=True)
    failed = [(example, one) for example, one in results if isinstance(one, Failure) and one.kind != "policy"]
    if not failed:
        sources = {source for rows in splits for source in rows.store.first_location_of_source}
        text = f"{len(sources)} data source(s) have a scorer, and it scored {len(examples)} real rows."
        return Finding("reward", "pass", text)
    example, cause = failed[0]
    is_tolerated = len(failed) < len(examples) or (config.failure_score is not None and not cause.kind)
    frames = [f" ({line.strip()})" for line in cause.splitlines() if line.startswith('  File "')]
    cure = "Make it score any text, or raise tandem.PolicyError for a response that it cannot read."
    text = (
        f"The reward function fails on {len(failed)} of {len(examples)} real rows with a made-up response, such as "
        f"{example.location}: {cause.last_line:.300}{''.join(frames[-1:])}. "
        f"{'Check the server that it calls.' if cause.kind else cure}"
    )
    return Finding("reward", "warn" if is_tolerated else "fail", text)


def _stop_finding(tokenizer: Tokenizer) -> Finding:
    backend, stops, turn_ends = tokenizer.backend, tokenizer.stop_ids, tokenizer.turn_end_ids
    fix = "Responses may run to the length limit. Add it to eos_token_id in the model's generation_config.json."
    if not stops:
        return Finding("tokenizer", "warn", f"The model names no end-of-sequence token. {fix}")
    if turn_ends and not {*turn_ends} & {*stops}:
        token = f"{backend.decode(turn_ends[0])} ({turn_ends[0]})"
        text = f"The chat template ends a turn with {token}, which stops no response."
        return Finding("tokenizer", "warn", f"{text} {fix}")
    template = "It has a chat template" if backend.chat_template else "It has no chat template"
    return Finding("tokenizer", "pass", f"{template}, and responses end at {', '.join(map(backend.decode, stops))}.")
