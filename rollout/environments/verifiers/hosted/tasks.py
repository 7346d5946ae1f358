"""Write an environment's tasks as JSON, and build them again from it."""

import json
import random
from typing import Any

import numpy as np
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.envs.single_agent import SingleAgentEnv
from verifiers.v1.utils.compile import resolve_runtime_config, validate_pairing

from rollout.environments.verifiers.hosted.refusals import NotAllowedError

NO_PROMPT = "(The environment opens the conversation.)"


def listed(env: Any, most_if_endless: int, key: str) -> list[dict[str, Any]]:
    """Return each task's opening `messages` and its `data`."""
    # A taskset that draws without a seed must give the same tasks when a run resumes.
    random.seed(0)
    np.random.seed(0)
    taskset = env.taskset if env.taskset.bounded else env.taskset.take(most_if_endless)
    records = []
    for task in taskset:
        data = task.data.model_dump(mode="json")
        _require_rebuilding(env, task, data)
        if isinstance(env, SingleAgentEnv):  # Any other may hand its agents tasks of its own.
            _require_fit(env, task, key)
        records.append({"messages": _messages(task.data), "data": data})
    return records


def rebuilt(env: Any, data: str) -> Any:
    """Return a task as the library's own server builds it, without loading the taskset."""
    task_class = env.taskset.task_type()
    return task_class(task_class.data_type().model_validate_json(data), env.config.taskset.task)


def _require_rebuilding(env: Any, task: Any, data: dict[str, Any]) -> None:
    copy = rebuilt(env, json.dumps(data))
    loses_fields = any(field.exclude for field in type(task.data).model_fields.values())
    if loses_fields or (type(copy), type(copy.data)) != (type(task), type(task.data)):
        raise NotAllowedError(
            f"A {type(task).__name__} cannot be built again from its data. Its Taskset and Task "
            "must name their types, as in Taskset[MyTask, MyConfig] and Task[MyData], and no "
            "field of the data may be excluded."
        )


def _require_fit(env: Any, task: Any, key: str) -> None:
    try:
        runtime = resolve_runtime_config(env.config.agent.runtime, task, env._warned_resources)
        validate_pairing(env._harnesses["agent"], type(task), runtime)
    except ValueError as error:
        raise NotAllowedError(
            f"{str(error).partition(';')[0]}. Set {key}.agent.runtime.type to docker, podman or "
            "apptainer."
        ) from None


def _messages(data: Any) -> list[dict[str, Any]]:
    system = [{"role": "system", "content": data.system_prompt}] if data.system_prompt else []
    if isinstance(data.prompt, list):
        return [*system, *map(message_to_wire, data.prompt)]
    return [*system, {"role": "user", "content": data.prompt or NO_PROMPT}]
