"""Play one episode through Tandem's endpoint, and read its score or the kind of its failure."""

import copy
import itertools
import os
import traceback
from contextvars import ContextVar
from typing import Any, NamedTuple

import verifiers.v1 as vf
from verifiers.v1 import env as env_module
from verifiers.v1 import errors
from verifiers.v1.clients.eval import EvalClient
from verifiers.v1.interception import InterceptionServer

from config.failures import causes, is_outage, stated_kind
from rollout.environments.verifiers.hosted.refusals import episode_refusals
from rollout.environments.verifiers.hosted.tasks import rebuilt

OUTAGES = (errors.SandboxError, errors.InterceptionError, errors.ToolsetError)
SHOWN_CHARACTERS = 3000
_raised: ContextVar[list[BaseException]] = ContextVar("raised")
"""The errors of the running episode. The library keeps only their text."""


class Outcome(NamedTuple):
    reward: dict[str, float] | None = None
    failure: str | None = None
    is_outage: bool = False


class Player:
    """It plays an environment's episodes against the endpoint at `url`."""

    def __init__(self, env: Any, url: str) -> None:
        self._env, self._url = env, url
        self._numbers = itertools.count()
        _share_connections(url)
        _keep_errors()

    async def play(self, task_data: str, key: str) -> Outcome:
        """Play a task with an episode's key. Each call needs an asyncio task of its own."""
        raised: list[BaseException] = []
        refusals: list[str] = []
        started: list[Any] = []
        _raised.set(raised)
        episode_refusals.set(refusals)
        # The library reads a key from a variable, and hides one with such a name from programs.
        variable = f"TANDEM_API_KEY_{next(self._numbers)}"
        os.environ[variable] = key
        context = vf.ModelContext("policy", _client_config(self._url, variable))
        try:
            task = rebuilt(self._env, task_data)
            episode = await self._env.run_episode(task, context, on_trace=started.append)
        except Exception as error:
            return Outcome(failure=_described(error), is_outage=True)
        finally:
            del os.environ[variable]
        own = [trace for trace in started if trace.agent.config.client == context.client]
        if problem := next(iter(refusals), None) or _untrainable(own):
            return Outcome(failure=problem, is_outage=True)
        return self._outcome(episode, own[0] if own else None, raised)

    def _outcome(self, episode: Any, trace: Any, raised: list[BaseException]) -> Outcome:
        # An environment may go on without one of its other agents, and then says so here.
        if not self._env.complete(episode) and _has_other_role_failed(episode, trace):
            return Outcome(failure=_described(raised[0]), is_outage=True)
        if episode.errors or (trace and not trace.ok):
            return Outcome(failure=_described(raised[0]), is_outage=_is_outage(raised[0]))
        if not trace:
            return Outcome()
        unscored = [name for name, reward in trace.rewards.items() if reward is None]
        if unscored or trace.stop_condition in ("setup_timeout", "finalize_timeout"):
            cause = f"It ended with {trace.stop_condition}, before it was scored in full."
            return Outcome(failure=cause, is_outage=_has_judges(self._env))
        if not trace.rewards:  # The library would call this 0.
            return Outcome()
        scores = {name: reward.score for name, reward in trace.rewards.items()}
        metrics = {name: value for name, value in trace.metrics.items() if value is not None}
        fields = metrics | scores
        if "score" in fields:
            fields["own_score"] = fields["score"]
        return Outcome(fields | {"score": trace.reward})


def _client_config(url: str, variable: str) -> Any:
    return vf.EvalClientConfig(base_url=url, api_key_var=variable)


def _has_other_role_failed(episode: Any, own: Any) -> bool:
    others = [trace for trace in episode.traces if trace is not own]
    if not own or own.ok:  # An error after the model's part, such as about another's verdict.
        return bool(others) and not episode.ok
    # An error in the environment's own step is recorded on every role that is in play.
    own_errors = {error.message for error in own.errors}
    return any(not trace.ok and trace.last_error.message not in own_errors for trace in others)


def _has_judges(env: Any) -> bool:
    """Return whether scoring waits for a server, which is then the likelier cause of a timeout."""
    task = env.config.taskset.task
    return bool(task.judges) or any(isinstance(value, vf.JudgeConfig) for _, value in task)


def _untrainable(traces: list[Any]) -> str | None:
    """Return why the model's part in an episode cannot be trained on with one score."""
    if len(traces) > 1:
        return (
            f"It runs the model's role {len(traces)} times in one episode, and Tandem gives an "
            "episode one score. Use an Env that runs it once: a group already has several attempts."
        )
    if traces and not traces[0].agent.trainable:
        return (
            f"The model plays the role {traces[0].agent.name}, which is not trainable. Give that "
            "role a client and a model of its own, and leave the trainable one without."
        )
    return None


def _is_outage(error: BaseException) -> bool:
    # A hook's error reaches the harness as the status 502, which then hides its real cause.
    if isinstance(error, errors.TaskError) and isinstance(error.__cause__, errors.HarnessError):
        return bool(error.__context__ and _is_outage(error.__context__))
    if kind := stated_kind(error):
        return kind == "infrastructure"
    chain = list(causes(error))
    if any(isinstance(cause, OUTAGES) or _is_from_judge(cause) for cause in chain):
        return True
    return is_outage(error)


def _is_from_judge(error: BaseException) -> bool:
    """An unreadable verdict says as little about the policy as a judge that is down."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(isinstance(frame.f_locals.get("self"), vf.Judge) for frame, _ in frames)


def _described(error: BaseException) -> str:
    """Return the traceback of the first cause, and then the library's words for it."""
    *_, first = causes(error)
    lines = "".join(traceback.format_exception(first, limit=-4, chain=False))[-SHOWN_CHARACTERS:]
    return f"An episode has failed.\n{lines}{type(error).__name__}: {error!s:.{SHOWN_CHARACTERS}}"


def _keep_errors() -> None:
    record_error, as_error = vf.Trace.record_error, env_module._as_error

    def record_trace_error(trace: Any, error: Exception) -> None:
        _raised.get([]).append(error)
        record_error(trace, error)

    def record_episode_error(error: Exception) -> Any:
        _raised.get([]).append(error)
        return as_error(error)

    vf.Trace.record_error, env_module._as_error = record_trace_error, record_episode_error


def _share_connections(url: str) -> None:
    """Let all episodes use one pool. The library would keep one for each key, for ever."""
    shared = EvalClient(_client_config(url, "TANDEM_API_KEY"))
    client_of = InterceptionServer._client

    def client_with_key(server: Any, config: Any) -> Any:
        if config.base_url != url:
            return client_of(server, config)
        client = copy.copy(shared)
        client.api_key = os.environ[config.api_key_var]
        return client

    InterceptionServer._client = client_with_key
