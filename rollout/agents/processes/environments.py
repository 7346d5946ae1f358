"""Play an environment: a class with `reset` and `step`, or one whose methods are tools, as in TRL."""

import asyncio
import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import pydantic

from config.errors import UserError, first_line
from config.secrets import redacted
from config.system.tool_values import describe_error, function_schema, text_and_images
from config.system.user_code import accepted_arguments
from rollout.agents.interface import LimitReachedError, Reply, with_images
from rollout.agents.processes.remote import Agent, RemoteConversation
from rollout.agents.tool_calls import ToolCall

NOT_TOOLS = ("reset", "get_reward", "close")


class Step(NamedTuple):
    """An environment's answer to one action."""

    observation: Any
    reward: float | None = None
    done: bool = False


class Actions(NamedTuple):
    """How a model acts: by calling tools if there are `schemas`, and otherwise with its reply's text."""

    schemas: list[dict[str, Any]]
    take: Callable[[Any], Step]
    """It takes a `ToolCall`, or the text."""
    gives_rewards: bool = True


def play(row: dict[str, Any], conversation: RemoteConversation, opening: Any, actions: Actions) -> float | None:
    """Alternate replies and steps until either side is done. Return 0 if the steps gave rewards, which then count."""
    messages, rewarded = _with_opening(row["messages"], opening), None
    if actions.gives_rewards:  # An episode in which no step gives one has earned 0, unless its row can be scored.
        conversation.expect_rewards()
    for turn in itertools.count():
        try:
            reply: Reply = conversation.generate(messages, tools=actions.schemas)
        except LimitReachedError as error:
            if not turn:
                raise ValueError("The environment's opening and its tools leave no room for a reply.") from error
            break
        if actions.schemas and not reply.tool_calls:
            break
        messages.append(reply.message)
        for action in reply.tool_calls if actions.schemas else [reply.message["content"]]:
            step = _call_tool(conversation, actions, action) if actions.schemas else actions.take(action)
            if step.reward is not None:
                conversation.add_reward(step.reward)
                rewarded = 0.0
            if step.done:
                return rewarded
            content = with_images(*text_and_images("" if step.observation is None else step.observation))
            messages.append({"role": "tool" if actions.schemas else "user", "content": content})
    return rewarded


def _with_opening(messages: list[dict[str, Any]], opening: Any) -> list[dict[str, Any]]:
    """Add the first observation to the last message, if that is the user's."""
    if opening is None:
        return list(messages)
    *earlier, last = messages if messages[-1]["role"] == "user" else [*messages, {"role": "user", "content": ""}]
    text, images = text_and_images(opening)
    gap = "\n\n" if last["content"][-1:].strip() and text[:1].strip() else ""
    return [*earlier, last | {"content": with_images(last["content"] + gap + text, images)}]


class ToolError(Exception):
    """A tool has failed in a way that the model should hear of. Any other error fails the episode."""


def _call_tool(conversation: RemoteConversation, actions: Actions, call: ToolCall) -> Step:
    problem = call.problem([schema["function"]["name"] for schema in actions.schemas])
    try:
        step = Step(None) if problem else actions.take(call)
    except ToolError as error:
        problem = str(error), "exception"
    conversation.count_call(problem[1] if problem else None)
    return Step(f"Error: {redacted(problem[0])}") if problem else step


def environment_agent(kind: type, origin: str) -> Agent:
    """Check an environment class, and return an agent that plays a new instance in each episode."""
    if not callable(getattr(kind, "reset", None)):
        raise UserError(f"{origin}: the environment {kind.__name__} has no method `reset`. Add one.")
    try:
        inspect.signature(kind).bind()
    except TypeError as error:
        raise UserError(
            f"{origin}: {kind.__name__} is created without arguments, but: {error}. Take the row's fields in `reset`."
        ) from None
    schemas = [] if hasattr(kind, "step") else _method_schemas(kind, origin)
    return functools.partial(_play_instance, kind, schemas)


def _method_schemas(kind: type, origin: str) -> list[dict[str, Any]]:
    schemas = []
    for name, method in inspect.getmembers(kind, inspect.isfunction):
        if not name.startswith("_") and name not in NOT_TOOLS:
            try:
                is_static = isinstance(inspect.getattr_static(kind, name), staticmethod)
                schemas.append(function_schema(method if is_static else method.__get__(object())))
            except Exception as error:  # pydantic refuses a hint in several ways.
                raise UserError(
                    f"{origin}: {kind.__name__}.{name} cannot be a tool: {first_line(error):.200} Give it hints of "
                    "types that JSON has, or start its name with an underscore."
                ) from None
    if not schemas:
        raise UserError(f"{origin}: the environment {kind.__name__} needs a method `step`, or methods that are tools.")
    return schemas


def _play_instance(kind: type, schemas: list[Any], row: dict[str, Any], conversation: RemoteConversation) -> Any:
    with asyncio.Runner() as runner:

        def resolved(value: Any) -> Any:
            return runner.run(value) if inspect.iscoroutine(value) else value

        def take(action: Any) -> Step:
            if not schemas:
                return _as_step(resolved(environment.step(action)))
            try:
                return Step(resolved(pydantic.validate_call(getattr(environment, action.name))(**action.arguments)))
            except Exception as error:
                raise ToolError(describe_error(error)) from None

        environment = kind()
        fields = row["extra_info"] | {name: row[name] for name in ("data_source", "ground_truth", "extra_info")}
        try:
            opening = resolved(
                environment.reset(**accepted_arguments(environment.reset, fields | {"prompt": row["messages"]}))
            )
            is_gym_pair = isinstance(opening, tuple) and len(opening) == 2 and isinstance(opening[1], dict)
            opening = opening[0] if is_gym_pair else getattr(opening, "observation", opening)
            reward = play(row, conversation, opening, Actions(schemas, take, gives_rewards=not schemas))
            return (
                resolved(environment.get_reward()) if hasattr(environment, "get_reward") else without_accuracy(reward)
            )
        finally:
            if hasattr(environment, "close"):
                resolved(environment.close())


def without_accuracy(reward: float | None) -> dict[str, float] | None:
    """Return the result of `play` as an agent's reward. A bare number would also be logged as an accuracy."""
    return None if reward is None else {"score": reward}


def _as_step(result: Any) -> Step:
    match result:
        case (observation, reward, terminated, truncated, _):
            return Step(observation, reward, bool(terminated or truncated))
        case (observation, reward, done) | (observation, reward, done, _):
            return Step(observation, reward, bool(done))
        case {"observation": observation}:
            return Step(observation, result.get("reward"), bool(result.get("done")))
        case object(observation=observation, reward=reward, done=done):
            return Step(observation, reward, bool(done))
    raise TypeError(f"`step` must return (observation, reward, done), and returned {result!r:.200}.")
