"""Keep the library from clouds, from installing packages and from the host's shell.

The config is checked first, for the doctor's sake. An environment can also build a judge, an agent
or a sandbox in its code, so the library's functions that reach out check again.
"""

import importlib.metadata
import os
import re
import sys
import tomllib
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

import verifiers.v1 as vf
from packaging.requirements import Requirement
from pydantic import BaseModel
from verifiers.v1 import agent, runtimes
from verifiers.v1.clients import BaseClientConfig
from verifiers.v1.clients import base as base_client
from verifiers.v1.clients import eval as eval_client

from rollout.environments.verifiers.hosted.refusals import NotAllowedError

LOCAL_RUNTIMES = ("subprocess", "docker", "podman", "apptainer")
CLOUD_RUNTIMES = (runtimes.PrimeConfig, runtimes.ModalConfig, runtimes.E2BConfig)
LOOPBACK = ("127.0.0.1", "localhost", "::1")
SCRIPT_HEADER = re.compile(r"^# /// script$(.*?)^# ///$", re.MULTILINE | re.DOTALL)


class Guards:
    """The rules for one environment. `options` are the user's, which the config `key` holds."""

    def __init__(self, options: dict[str, Any], key: str, policy_url: str) -> None:
        self._key, self._policy_url = key, policy_url
        self._named = {value for _, value in _walk(options, key) if isinstance(value, str)}

    def check_config(self, config: Any) -> None:
        """Raise if any role, judge or tool server would leave the machine unasked."""
        for place, value in _walk(config, self._key):
            if isinstance(value, CLOUD_RUNTIMES):
                self._check_runtime(value, f"Set {place}.type to")
            elif isinstance(value, BaseClientConfig):
                self._check_url(value.base_url, f"Set {place}.base_url to a server of your choice.")
                self._check_key(value, place)
            elif isinstance(value, vf.ToolsetConfig | vf.SharedToolsetConfig) and value.url:
                self._check_url(value.url, f"Set {place}.url to a server of your choice.")

    def check_harness(self, harness: Any, runtime: Any, role: str) -> None:
        if harness.EXECUTES_CODE and runtime.type == "subprocess":
            raise NotAllowedError(
                f"The harness {harness.config.id} would run the model's commands on this machine. "
                f"Set {self._key}.{role}.runtime.type to docker, podman or apptainer, or set "
                f"{self._key}.{role}.harness.id=null for a chat with the task's own tools."
            )

    def install(self, timeout_s: float) -> None:
        """Put the checks into the library. `timeout_s` is the agent's."""
        runtime_class, validate_pairing = runtimes._runtime_cls, agent.validate_pairing
        http_client = base_client.build_async_httpx

        def checked_runtime_class(config: Any) -> Any:
            self._check_runtime(config, "Its code names that runtime. Change it to")
            return runtime_class(config)

        def checked_pairing(harness: Any, task_class: Any, runtime: Any, **options: Any) -> None:
            self.check_harness(harness, runtime, "<role>")
            validate_pairing(harness, task_class, runtime, **options)

        def checked_http_client(config: Any) -> Any:
            if config.base_url == self._policy_url:
                return http_client(config)
            self._check_url(config.base_url, "Its code names that server. Change it there.")
            # A server that hangs is an outage. The agent's timeout would make a loss of it.
            read_s = config.timeout.read or timeout_s / 2
            limits = config.timeout.model_copy(update={"read": read_s})
            return http_client(config.model_copy(update={"timeout": limits}))

        runtimes._runtime_cls, agent.validate_pairing = checked_runtime_class, checked_pairing
        base_client.build_async_httpx = eval_client.build_async_httpx = checked_http_client
        runtimes.SubprocessRuntime.prepare_uv_script = _prepare_without_installing

    def _check_runtime(self, config: Any, cure: str) -> None:
        if config.type not in LOCAL_RUNTIMES:
            raise NotAllowedError(
                f"It would run in the cloud sandbox {config.type}, and open a public tunnel to "
                f"this machine. {cure} one of {', '.join(LOCAL_RUNTIMES)}."
            )

    def _check_url(self, url: str, cure: str) -> None:
        if url not in self._named and urlsplit(url).hostname not in LOOPBACK:
            raise NotAllowedError(
                f"It would send the model's text to {url}, which you have not named. {cure}"
            )

    def _check_key(self, client: Any, place: str) -> None:
        if client.api_key_var in self._named and client.api_key_var not in os.environ:
            raise NotAllowedError(
                f"{place}.api_key_var names {client.api_key_var}, which the environment does not "
                "have. Export it, and list it in the agent's pass_env."
            )


def _walk(value: Any, place: str) -> Iterator[tuple[str, Any]]:
    """Yield a value and all that it holds, each with its dotted key."""
    yield place, value
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if isinstance(value, dict | BaseModel):
        for name, item in dict(value).items():
            yield from _walk(item, f"{place}.{name}")


async def _prepare_without_installing(
    runtime: Any, script: str | bytes, *_: Any, **__: Any
) -> list[str]:
    """Return the command for a script in this Python. The library would install its packages."""
    text = script if isinstance(script, str) else script.decode()
    header = SCRIPT_HEADER.search(text)
    declared = tomllib.loads(re.sub(r"(?m)^# ?", "", header[1])) if header else {}
    if missing := [name for name in declared.get("dependencies", []) if not _is_installed(name)]:
        raise NotAllowedError(
            f"One of its scripts needs {', '.join(missing)}, and Tandem installs nothing. Install "
            f"that with {sys.executable} -m pip."
        )
    path = f".script-{os.urandom(8).hex()}.py"
    await runtime.write(path, text.encode())
    return [sys.executable, str(runtime.workdir / path)]


def _is_installed(written: str) -> bool:
    requirement = Requirement(written)
    if requirement.marker and not requirement.marker.evaluate():
        return True
    try:
        version = importlib.metadata.version(requirement.name)
    except importlib.metadata.PackageNotFoundError:
        return False
    return requirement.specifier.contains(version, prereleases=True)
