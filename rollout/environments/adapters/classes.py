"""Play an environment: a class with `reset` and `step`, or with methods that are tools."""

import asyncio
import functools
import inspect
import itertools
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import pydantic

from config.errors import UserError, first_line
from config.secrets import redacted
from config.user_code import accepted_arguments
from rollout.chat.interface import LimitReachedError, Reply, with_images
from rollout.chat.tool_calls import ToolCall
from rollout.chat.tool_values import describe_error, function_schema, text_and_images
from rollout.environments.adapters.snapshot import public_attributes
from rollout.environments.remote import Agent, RemoteConversation
from rollout.environments.tool_errors import is_tool_outage

NOT_TOOLS = ("reset", "get_reward", "close")


class OutageError(Exception):
    """An environment has failed for a reason that the model cannot have caused."""

    failure_kind = "infrastructure"


class Step(NamedTuple):
    """An environment's answer to one action."""

    observation: Any
    reward: float | None = None
    done: bool = False
    has_failed: bool = False
    """Whether the observation is the error of a tool."""


class Actions(NamedTuple):
    """How a model acts: by calling tools if there are `schemas`, or else by its reply's text."""

    schemas: list[dict[str, Any]]
    take: Callable[[Any], Step]
    """It takes a `ToolCall`, or the text."""
    gives_rewards: bool = True


def play(
    row: dict[str, Any], conversation: RemoteConversation, opening: Step, actions: Actions
) -> float | None:
    """Alternate replies and steps until either side is done.

    Return 0 if the steps gave rewards, which then count.
    """
    if opening.done:
        said = text_and_images(opening.observation)[0]
        raise OutageError(f"The environment is done as soon as it is reset: {said:.300}")
    messages = _with_opening(row["messages"], opening.observation)
    take = functools.partial(_call_tool, conversation, actions) if actions.schemas else actions.take
    rewarded = None
    # An episode in which no step gives one has earned 0, unless its row can be scored.
    if actions.gives_rewards:
        conversation.tell("mark", flag="rewards_turns")
    for turn in itertools.count():
        try:
            reply: Reply = conversation.generate(messages, tools=actions.schemas)
        except LimitReachedError as error:
            if not turn:
                raise ValueError(
                    "The environment's opening and its tools leave no room for a reply."
                ) from error
            break
        if actions.schemas and not reply.tool_calls:
            break
        messages.append(reply.message)
        for action in reply.tool_calls if actions.schemas else [reply.message["content"]]:
            step = take(action)
            if step.reward is not None:
                conversation.add_reward(step.reward)
                rewarded = 0.0
            if step.done:
                return rewarded
            observation = "" if step.observation is None else step.observation
            content = with_images(*text_and_images(observation))
            messages.append({"role": "tool" if actions.schemas else "user", "content": content})
    if actions.gives_rewards:
        conversation.tell("mark", flag="left_unfinished")
    return rewarded


def _with_opening(messages: list[dict[str, Any]], opening: Any) -> list[dict[str, Any]]:
    """Add the first observation to the last message, if that is the user's."""
    if opening is None:
        return list(messages)
    *earlier, last = (
        messages if messages[-1]["role"] == "user" else [*messages, {"role": "user", "content": ""}]
    )
    text, images = text_and_images(opening)
    gap = "\n\n" if last["content"][-1:].strip() and text[:1].strip() else ""
    return [*earlier, last | {"content": with_images(last["content"] + gap + text, images)}]


def _call_tool(conversation: RemoteConversation, actions: Actions, call: ToolCall) -> Step:
    if problem := call.problem([schema["function"]["name"] for schema in actions.schemas]):
        step, fault = Step(problem[0], has_failed=True), problem[1]
    else:
        step, fault = actions.take(call), "exception"
    conversation.tell("count_call", fault=fault if step.has_failed else None)
    if not step.has_failed:
        return step
    return step._replace(observation=f"Error: {redacted(text_and_images(step.observation)[0])}")


def environment_agent(kind: type, origin: str) -> Agent:
    """Check an environment class, and return an agent that plays a new instance in each episode."""
    if not callable(getattr(kind, "reset", None)):
        raise UserError(
            f"{origin}: the environment {kind.__name__} has no method `reset`. Add one."
        )
    try:
        inspect.signature(kind).bind()
    except TypeError as error:
        raise UserError(
            f"{origin}: {kind.__name__} is created without arguments, but: {error}. Take the row's "
            "fields in `reset`."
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
                    f"{origin}: {kind.__name__}.{name} cannot be a tool: {first_line(error):.200} "
                    "Give it hints of types that JSON has, or start its name with an underscore."
                ) from None
    if not schemas:
        raise UserError(
            f"{origin}: the environment {kind.__name__} needs a method `step`, or methods that are "
            "tools."
        )
    return schemas


def _play_instance(
    kind: type, schemas: list[Any], row: dict[str, Any], conversation: RemoteConversation
) -> Any:
    with asyncio.Runner() as runner:
        instance = _Instance(kind(), runner)
        try:
            actions = Actions(
                schemas, instance.call if schemas else instance.step, gives_rewards=not schemas
            )
            reward = instance.final_reward(play(row, conversation, instance.reset(row), actions))
            conversation.tell(
                "keep_environment", attributes=public_attributes(instance.environment)
            )
            return reward
        finally:
            instance.close()


class _Instance:
    """One episode's environment, whose methods may each be async."""

    def __init__(self, environment: Any, runner: asyncio.Runner) -> None:
        self.environment, self._runner = environment, runner
        self._actions: list[Any] = []

    def reset(self, row: dict[str, Any]) -> Step:
        reset = self.environment.reset
        fields = row["extra_info"] | {
            name: row[name] for name in ("data_source", "ground_truth", "extra_info")
        }
        opening = self._resolved(
            reset(**accepted_arguments(reset, fields | {"prompt": row["messages"]}))
        )
        # This is Gymnasium's.
        if isinstance(opening, tuple) and len(opening) == 2 and isinstance(opening[1], dict):
            return Step(opening[0])
        return Step(
            getattr(opening, "observation", opening), done=bool(getattr(opening, "done", False))
        )

    def step(self, text: str) -> Step:
        return _as_step(self._run(self.environment.step, text))

    def call(self, call: ToolCall) -> Step:
        method = pydantic.validate_call(getattr(self.environment, call.name))
        try:
            return Step(self._run(lambda arguments: method(**arguments), call.arguments))
        except OutageError:
            raise
        except (Exception, SystemExit) as error:
            return Step(describe_error(error), has_failed=True)

    def final_reward(self, played: float | None) -> Any:
        """Return the reward of `get_reward`, or else the result of `play`."""
        has_own = hasattr(self.environment, "get_reward")
        reward = self._run(self.environment.get_reward) if has_own else None
        return without_accuracy(played) if reward is None else reward

    def close(self) -> None:
        try:
            if hasattr(self.environment, "close"):
                self._resolved(self.environment.close())
        except Exception:
            # The episode is over, so this must not replace its reward or its failure.
            traceback.print_exc()

    def _run(self, method: Callable[..., Any], *action: Any) -> Any:
        """Call a method, and raise an outage as one.

        It is not tried again, since it may have changed the state.
        """
        self._actions += action
        try:
            return self._resolved(method(*action))
        except Exception as error:
            if is_tool_outage(error, list(action), self._actions):
                raise OutageError(
                    f"The environment is out of service. {describe_error(error)}"
                ) from error
            raise

    def _resolved(self, value: Any) -> Any:
        return self._runner.run(value) if inspect.iscoroutine(value) else value


def without_accuracy(reward: float | None) -> dict[str, float] | None:
    """Return the result of `play` as an agent's reward.

    A bare number would also be logged as an accuracy.
    """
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
    raise TypeError(
        f"`step` must return (observation, reward, done), and returned {result!r:.200}."
    )
