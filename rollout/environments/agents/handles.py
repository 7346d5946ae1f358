"""The service's handles on the launcher and on one agent process."""

import asyncio
import os
import re
import resource
import socket
import sys
from contextlib import suppress

from config.errors import UserError, printable
from config.schema import AgentConfig
from rollout.environments.agents.launcher import FORK_FAILED, KEY_BYTES, STOPPED
from rollout.environments.agents.programs import KEY
from rollout.environments.withheld import variables_without_secrets, withheld_advice
from tandem_internal.child import Child, how_it_ended

MAX_OUTPUT_BYTES = 2**26
"""An agent that prints more than this in one episode is killed."""
KEPT_BYTES, FORWARDED_BYTES = 2**20, 2**16
CLOSE_WAIT_S = 5.0
HIDDEN_KEY = "<the episode's key>"
OUTAGES = {
    FORK_FAILED: "The agent's process cannot be started: the node is out of memory or processes.",
    STOPPED: "The agent was ended by the signal that stops the job.",
}
ESCAPE_CODE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(\x07|\x1b\\)")


class Launcher:
    """The handle on the process that forks the agents, whose endpoint is at `url`.

    Creating it raises a `UserError` if the agent does not load.
    """

    def __init__(self, config: AgentConfig, url: str, startup_timeout_s: float) -> None:
        self._config = config
        self._url = url
        self._startup_timeout_s = startup_timeout_s
        # Each agent takes five descriptors, and the usual limit is 1,024.
        with suppress(ValueError, OSError):
            _, ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (ceiling, ceiling))
        self._start()

    def _start(self) -> None:
        self._child = Child(
            "rollout.environments.agents.launcher",
            variables_without_secrets(self._config.pass_env),
            timeout_s=self._startup_timeout_s,
        )
        problem = (
            f"{KEY}: importing the agent crashed its process, or outlasted "
            "reward.startup_timeout_s."
        )
        with suppress(OSError, ValueError):
            self._child.channel.send((self._config, self._url))
            problem = self._child.channel.receive()
        if problem:
            self._child.kill()
            raise UserError(self.explained(problem))

    def explained(self, failure: str) -> str:
        """Return an agent's failure with its cure, if it is for lack of a withheld secret."""
        mentions = failure
        if self._config.command:  # It has these variables, with the episode's key in them.
            mentions = re.sub("(OPENAI|ANTHROPIC)_API_KEY", "", failure)
        return f"{failure} {withheld_advice(mentions, self._config.pass_env)}".rstrip()

    def fork(self, key: str, descriptors: list[int]) -> None:
        """Have an agent forked, by a new launcher if this one has died."""
        message = [key.encode().ljust(KEY_BYTES)]
        try:
            socket.send_fds(self._child.channel.socket, message, descriptors)
        except OSError:
            self._child.kill()
            self._start()
            socket.send_fds(self._child.channel.socket, message, descriptors)

    def close(self) -> None:
        """End the launcher, which first ends all agents."""
        self._child.kill(CLOSE_WAIT_S)


class AgentProcess:
    """A running agent, with the end of what it has printed in its current episode."""

    def __init__(
        self, launcher: Launcher, key: str, input_descriptor: int, forwards_output: bool
    ) -> None:
        self._loop, self._forwards_output = asyncio.get_running_loop(), forwards_output
        self.ended: asyncio.Future[str | None] = self._loop.create_future()
        """Its result says how the process has failed, or is None if it has not."""
        self.is_outage = False
        """Whether that failure is not the agent's own, such as the death of its launcher."""
        self._outage = "The process that starts the agents has died."
        (stdout, stdout_end), (stderr, stderr_end) = os.pipe(), os.pipe()
        self._outputs = {stdout: bytearray(), stderr: bytearray()}
        self.stdout, self.stderr = self._outputs.values()
        self._control, control_end = socket.socketpair()
        self.begin_episode(key)
        for descriptor in self._outputs:
            os.set_blocking(descriptor, False)
            self._loop.add_reader(descriptor, self._read, descriptor)
        self._loop.add_reader(self._control, self._on_exit)
        try:
            launcher.fork(key, [control_end.fileno(), input_descriptor, stdout_end, stderr_end])
        except (OSError, UserError) as error:  # The control socket now closes, which reports this.
            self._outage = f"The agent's process cannot be started: {error}"
        finally:
            control_end.close()
            os.close(stdout_end)
            os.close(stderr_end)

    def begin_episode(self, key: str) -> None:
        self._key, self._printed = key, 0
        self.stdout.clear()
        self.stderr.clear()
        self._unforwarded = dict.fromkeys(self._outputs, b"")
        """The beginning of each output's current line."""

    def text(self, output: bytes | bytearray) -> str:
        return output.decode(errors="replace").replace(self._key, HIDDEN_KEY)

    def shown(self, output: bytes | bytearray) -> str:
        """Return output for a terminal or a log, without secrets and control codes."""
        return printable(ESCAPE_CODE.sub("", self.text(output)).replace("\r\n", "\n"))

    def kill(self) -> None:
        """Have the process killed, with all that it has started.

        `ended` is set when they are gone.
        """
        with suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)

    def drain(self) -> None:
        """Read what has been printed so far."""
        for descriptor in self._outputs:
            while self._read(descriptor):
                pass
            self._forward(descriptor, b"", is_last=True)

    def _forward(self, descriptor: int, chunk: bytes, is_last: bool) -> None:
        """Show whole lines, since a chunk may end in the middle of a key or of an escape code."""
        waiting = self._unforwarded[descriptor] + chunk
        end = len(waiting) if is_last else waiting.rfind(b"\n") + 1
        self._unforwarded[descriptor] = waiting[end:]
        if end:
            sys.stderr.write(self.shown(waiting[:end]))

    def _read(self, descriptor: int) -> bool:
        try:
            chunk = os.read(descriptor, 2**16)
        except BlockingIOError:
            return False
        if self._forwards_output and self._printed < FORWARDED_BYTES:
            self._forward(descriptor, chunk, is_last=False)
        self._printed += len(chunk)
        _append(self._outputs[descriptor], chunk)
        if self._printed > MAX_OUTPUT_BYTES:
            self.kill()
        if not chunk or self._printed > MAX_OUTPUT_BYTES:
            self._loop.remove_reader(descriptor)
            return False
        return True

    def _on_exit(self) -> None:
        status = self._control.recv(16)
        self.drain()
        for descriptor in (*self._outputs, self._control.detach()):
            self._loop.remove_reader(descriptor)
            os.close(descriptor)
        self._outputs = {}
        if self._printed > MAX_OUTPUT_BYTES:
            failure = (
                f"The agent was killed, since it printed more than {MAX_OUTPUT_BYTES >> 20} MiB."
            )
        elif not status or status in OUTAGES:
            failure = OUTAGES.get(status, self._outage)
            self.is_outage = True
        else:
            failure = f"The agent ended with {how_it_ended(int(status))}." if int(status) else ""
        self.ended.set_result(failure or None)


def _append(output: bytearray, chunk: bytes) -> None:
    """Add a chunk, and drop the lines that end before the last `KEPT_BYTES`. No line is cut."""
    output += chunk
    end = max(len(output) - KEPT_BYTES, 0)
    # Earlier calls have searched what lies before this window.
    del output[: output.rfind(b"\n", max(end - len(chunk), 0), end) + 1]
