"""Check that every row has a reward, and try the reward function on real rows."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from config.errors import raise_problems
from config.failures import Failure
from config.findings import Finding, findings_for
from config.schema import Config, RewardConfig
from reward.client import RewardClient
from reward.sandbox import protection_finding
from trainer.algorithms.roles import reward_model_role
from trainer.checks.inputs import scorer_problems
from trainer.checks.models import reward_model_problems
from trainer.data.prompts import PromptSet
from trainer.episodes.reward_arguments import made_up_sample
from trainer.served.classifier import ServedClassifier

PARTS_OF_TRUTH_TRIED, REPEATS = 4, 4


def reward_findings(
    config: RewardConfig,
    reward_client: RewardClient,
    splits: tuple[PromptSet, PromptSet] | None,
    has_own_agent: bool,
) -> Iterator[Finding]:
    reward_client.wait_until_ready()
    if not splits:
        return
    raise_problems(scorer_problems(config, *splits))
    if config.code_execution.enable:
        yield protection_finding(config.code_execution)
    if config.reward_model.enable and splits[0].has_only_rules:
        yield Finding(
            "reward",
            "warn",
            "Every training row has reward_model.style=rule, so the reward model scores them all, "
            "as in verl. To mix, give the rows that are meant for it the style model.",
        )
    if config.reward_model.enable and config.custom_reward_function.path:
        yield _function_beside_model_finding(splits)
    if config.judge_replaces_rule:
        return
    trial = _trial_finding(config, reward_client, splits)
    if trial.status == "fail" and has_own_agent:
        trial = Finding(
            "reward",
            "warn",
            f"{trial.text} That is expected if it reads what an episode leaves behind.",
        )
    yield trial
    if _looks_for_the_prompt(config, reward_client, splits[0] if len(splits[0]) else splits[1]):
        yield Finding(
            "reward",
            "fail",
            "The reward function tells a right answer from a wrong one only if solution_str begins "
            "with the prompt, as in Logic-RL and Search-R1. Set "
            "reward.custom_reward_function.prepend_prompt=true.",
        )


def reward_server_findings(config: Config, longest_wait_s: float) -> Iterator[Finding]:
    """Check a reward model that has a URL: its files here, and then its server."""
    settings, role = config.reward.reward_model, reward_model_role(config)
    raise_problems(reward_model_problems(role))
    wait_s = min(settings.requests.startup_timeout_s, longest_wait_s)
    model = ServedClassifier(settings, role.tokenizer(), settings.requests.for_checks, wait_s)
    has_activation = role.architecture().problem_type != "regression"
    problems = model.problems(settings.max_length, has_activation)
    yield from findings_for(
        "reward", problems, f"The reward model at {settings.url} suits the launch."
    )


def _function_beside_model_finding(splits: tuple[PromptSet, PromptSet]) -> Finding:
    """Say which rows the custom function scores, since it leaves out those of the reward model."""
    cure = "To add its score to the reward model's, name it in reward.functions instead."
    training, validation = splits
    trains_on_rules = "rule" in training.store.styles and not training.has_only_rules
    if not (trains_on_rules or "rule" in validation.store.styles):
        return Finding(
            "reward",
            "fail",
            "custom_reward_function would never be called, since the reward model scores every "
            f"row. {cure}",
        )
    return Finding(
        "reward",
        "warn",
        f"custom_reward_function scores only the rows that the reward model does not. {cure}",
    )


def _trial_finding(
    config: RewardConfig, reward_client: RewardClient, splits: tuple[PromptSet, PromptSet]
) -> Finding:
    """Call the reward function on the first and last row of each split, with a made-up response."""
    ends = [rows[row] for rows in splits if len(rows) for row in sorted({0, len(rows) - 1})]
    examples = [example for example in ends if example.style == "rule" or config.functions]
    results = zip(examples, reward_client.score(list(map(made_up_sample, examples))), strict=True)
    failed = [
        (example, one)
        for example, one in results
        if isinstance(one, Failure) and one.kind != "policy"
    ]
    if not failed:
        sources = {source for rows in splits for source in rows.store.first_location_of_source}
        return Finding(
            "reward",
            "pass",
            f"{len(sources)} data source(s) have a scorer, and it scored {len(examples)} real "
            "rows.",
        )
    example, cause = failed[0]
    has_failure_score = config.failure_score is not None and not cause.kind
    is_tolerated = len(failed) < len(examples) or has_failure_score
    frames = [f" ({line.strip()})" for line in cause.splitlines() if line.startswith('  File "')]
    cure = "Make it score any text, or raise tandem.PolicyError for a response that it cannot read."
    return Finding(
        "reward",
        "warn" if is_tolerated else "fail",
        f"The reward function fails on {len(failed)} of {len(examples)} real rows with a made-up "
        f"response, such as {example.location}: {cause.last_line:.300}{''.join(frames[-1:])}. "
        f"{'Check the server that it calls.' if cause.kind else cure}",
    )


def _looks_for_the_prompt(
    config: RewardConfig, reward_client: RewardClient, rows: PromptSet
) -> bool:
    """Return whether a function that reads <answer> tags would score all responses alike."""
    custom = config.custom_reward_function
    files = (
        [custom.path] if custom.path else [entry.rpartition(":")[0] for entry in config.functions]
    )
    # Other functions are spared the calls, which may go to a paid judge.
    reads_tags = any(b"<answer>" in Path(file).expanduser().read_bytes() for file in files)
    if custom.prepend_prompt or not reads_tags or not len(rows):
        return False
    example, (prompt, _) = rows[0], rows.first_as_text()
    answers = ["?", *_texts_in(example.ground_truth)[:PARTS_OF_TRUTH_TRIED]]

    def scores(prefix: str) -> list[float]:
        texts = [f"{prefix}<think>A trial.</think><answer>{answer}</answer>" for answer in answers]
        results = reward_client.score(
            [made_up_sample(example) | {"solution_str": text} for text in texts]
        )
        return [result["score"] if isinstance(result, dict) else 0 for result in results]

    def is_blind_without_it() -> bool:
        return len(set(scores(""))) == 1 and max(with_prompt := scores(prompt)) > with_prompt[0]

    return all(is_blind_without_it() for _ in range(REPEATS))  # A noisy reward may look so once.


def _texts_in(value: Any) -> list[str]:
    if not isinstance(value, dict | list):
        return [str(value)]
    items = value.values() if isinstance(value, dict) else value
    return [text for item in items for text in _texts_in(item)]
