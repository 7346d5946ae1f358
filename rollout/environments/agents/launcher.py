"""The process that forks a replica's agents, and kills whatever they leave behind.

It imports the user's file once.

For each agent, the service sends a key and four descriptors: a control socket, the input, and the
two outputs. Closing the control socket kills the agent, and its exit status comes back there. When
the service's socket closes, all end.
"""

import gc
import os
import selectors
import signal
import socket
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from config.errors import UserError
from rollout.environments.agents.programs import Program, load_program
from tandem_internal.channel import Channel
from tandem_internal.keeper import (
    PR_SET_CHILD_SUBREAPER,
    PR_SET_PDEATHSIG,
    children,
    kill_children_but,
    kill_one,
    prctl,
)
from tandem_internal.machine import STOP_SIGNALS

KEY_BYTES = 64
DESCRIPTORS = 4
FORK_FAILED, STOPPED = b"unforked", b"stopped"
"""What the control socket gets in place of an exit status, if the agent is not at fault."""


def serve(channel: Channel) -> None:
    """Load the agent, report null or why it cannot be loaded, and then fork on request."""
    try:
        program = load_program(*channel.receive())
    except UserError as error:
        return channel.send_json(str(error))
    prctl(PR_SET_CHILD_SUBREAPER, 1)
    gc.freeze()  # Otherwise each collection in an agent would copy the pages that it shares.
    channel.send_json(None)
    _Launcher(channel.socket, program).run()
    os._exit(0)  # A thread that the user's file has started must not keep it alive.


class _Launcher:
    def __init__(self, service: socket.socket, program: Program) -> None:
        self._service, self._program = service, program
        self._controls: dict[int, socket.socket] = {}
        """The control socket of each running agent, by its process id."""
        self._spared = children()
        """The processes that the user's file started when it was imported."""
        self._signals, self._wakeup = socket.socketpair()
        self._wakeup.setblocking(False)
        signal.set_wakeup_fd(self._wakeup.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._stops: list[int] = []
        """The signals with which a scheduler has told all of the job's processes to stop."""
        self._earlier_stops: dict[int, int] = {}
        """How many of those had come before each running agent was forked."""
        for number in STOP_SIGNALS:
            signal.signal(number, lambda received, _: self._stops.append(received))
        self._selector = selectors.PollSelector()
        for connection in (service, self._signals):
            self._selector.register(connection, selectors.EVENT_READ)

    def run(self) -> None:
        """Serve until the service closes its end. The keeper then kills all agents."""
        while True:
            ready = {key.fileobj: key.data for key, _ in self._selector.select()}
            for control, pid in ready.items():
                if pid:
                    self._selector.unregister(control)
                    kill_one(pid)
            if self._signals in ready:
                self._signals.recv(2**16)
                self._reap()
            if self._service in ready:
                message, descriptors, *_ = socket.recv_fds(self._service, KEY_BYTES, DESCRIPTORS)
                if not message:
                    return
                self._fork(message.decode().strip(), descriptors)

    def _fork(self, key: str, descriptors: list[int]) -> None:
        control, streams = socket.socket(fileno=descriptors[0]), descriptors[1:]
        earlier_stops = len(self._stops)
        try:
            if not (pid := os.fork()):
                control.close()
                self._become_agent(key, streams)
        except OSError:  # The agents that are running need not suffer for it.
            with suppress(OSError), control:
                control.sendall(FORK_FAILED)
            return
        finally:
            for stream in streams:
                os.close(stream)
        self._controls[pid], self._earlier_stops[pid] = control, earlier_stops
        self._selector.register(control, selectors.EVENT_READ, pid)

    def _become_agent(self, key: str, streams: list[int]) -> NoReturn:
        try:
            signal.set_wakeup_fd(-1)
            for one in (self._service, self._signals, self._wakeup, *self._controls.values()):
                one.close()
            for number in (*STOP_SIGNALS, signal.SIGCHLD):
                signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, [])
            os.setsid()
            prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
            # Its daemons stay its own until it ends, and then fall to the launcher.
            prctl(PR_SET_CHILD_SUBREAPER, 1)
            # If memory runs out, the kernel should end an agent, and not a worker.
            with suppress(OSError):
                Path("/proc/self/oom_score_adj").write_text("1000")
            for standard, stream in enumerate(streams):
                os.dup2(stream, standard)
                os.close(stream)
            self._program(key)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            sys.stderr.flush()
        finally:
            os._exit(1)

    def _reap(self) -> None:
        ended = {}
        with suppress(ChildProcessError):
            while (waited := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = waited
                if control := self._controls.pop(pid, None):
                    code = os.waitstatus_to_exitcode(status)
                    was_stopped = self._earlier_stops.pop(pid) < len(self._stops)
                    ended[control] = STOPPED if code and was_stopped else str(code).encode()
        kill_children_but(self._spared | self._controls.keys())
        for control, ending in ended.items():
            with suppress(KeyError):
                self._selector.unregister(control)
            with suppress(OSError), control:
                control.sendall(ending)
