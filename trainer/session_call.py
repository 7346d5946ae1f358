"""The process behind a `tandem.Session`. It passes the caller's calls on to the session.

The caller sends (number, verb, weights, pickled arguments). Each answer is (number, kind, content),
where the kind is "done" or that of an error. The number 0 stands for the session as a whole.
"""

import functools
import os
import pickle
import signal
import threading
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from config.checks.sessions import session_problems
from config.command_line import Parser
from config.errors import UserError, first_line
from config.load import load_jobs
from config.output_filter import filtered_output
from tandem_internal.channel import Channel
from tandem_internal.session_values import MAIN, NewAdapter
from trainer.cli import run
from trainer.console.findings import report_findings
from trainer.python_outcomes import failure, new_folder
from workers.runtime.caches import use_writable_caches

if TYPE_CHECKING:
    from trainer.session.session import Session


def serve(caller: Channel) -> None:
    run(functools.partial(_answer, caller), [])


def _answer(channel: Channel, _: list[str]) -> None:
    arguments = channel.receive()
    caller = _Caller(channel)
    threading.Thread(target=caller.listen, daemon=True).start()
    try:
        _run(caller, arguments)
    except Exception as error:
        caller.send(0, *failure(error))


def _run(caller: "_Caller", arguments: list[str]) -> None:
    options = Parser("tandem.Session", "", "session").parse_intermixed_args(arguments)
    [config] = load_jobs(options, session_problems)
    if "trainer.default_local_dir" not in config.given:
        config = config.with_values({"trainer.default_local_dir": new_folder("session")})
    report_findings(use_writable_caches())
    # The import comes only now, so that a mistake in the settings is reported at once.
    from rollout.models.files import adapter_folder
    from trainer.session.start import open_session

    with filtered_output(), open_session(config) as session:
        caller.session = session
        model = session.config.model
        if not model.uses_lora:
            caller.send(0, "done", None)
        else:
            shape = NewAdapter(model.lora_rank, model.lora_alpha, config.trainer.seed)
            if model.lora_adapter_path:
                made = session.load(MAIN, adapter_folder(model.lora_adapter_path), False)
            else:
                made = session.create(MAIN, shape)
            made.add_done_callback(lambda _: caller.report(0, made, shape))
        session.run()


class _Caller:
    """The other end of the channel. It is read on a thread, and written to from any."""

    def __init__(self, channel: Channel) -> None:
        self.session: Session | None = None
        self._channel = channel
        self._lock = threading.Lock()
        self._futures: dict[int, Future[Any]] = {}

    def send(self, number: int, kind: str, content: Any) -> None:
        with self._lock, suppress(OSError):
            self._channel.send((number, kind, content))

    def listen(self) -> None:
        with suppress(OSError):
            while True:
                number, verb, weights, code = self._channel.receive()
                if verb == "cancel":
                    self._futures.get(number, Future()).cancel()
                    continue
                self._futures[number] = future = self._call(verb, weights, code)
                future.add_done_callback(functools.partial(self.report, number))
        # The caller has closed the session, or died.
        if self.session:
            self.session.close()
        else:
            os.kill(os.getpid(), signal.SIGTERM)

    def _call(self, verb: str, weights: Any, code: bytes) -> Future[Any]:
        assert self.session
        future: Future[Any] = Future()
        try:
            arguments = pickle.loads(code)
        except Exception as error:  # A user's loss may refer to anything.
            why = (
                f"The arguments of {verb} cannot be read in the session's process "
                f"({first_line(error)}). Install what they import."
            )
            if verb == "forward_backward":
                self.session.invalidate_gradient(weights, why)
            future.set_exception(UserError(why))
            return future
        if verb == "tokenizer":
            future.set_result(pickle.dumps(self.session.tokenizer.backend))
            return future
        return getattr(self.session, verb)(weights, *arguments)

    def report(self, number: int, future: Future[Any], instead: Any = None) -> None:
        """Send a call's error, or else its result or what is given instead."""
        self._futures.pop(number, None)
        if future.cancelled():
            return
        if error := future.exception():
            self.send(number, *failure(error))
        else:
            self.send(number, "done", instead or future.result())
