import signal

import pytest

from tandem_internal.machine import STOP_SIGNALS
from trainer.cluster.stop_signals import StoppedError, StopSignals


def test_a_signal_that_a_library_turns_into_another_error_still_stops_the_run():
    try:
        with pytest.raises(StoppedError, match="SIGTERM"), StopSignals().handled():
            try:
                signal.raise_signal(signal.SIGTERM)
            except StoppedError as error:
                raise SystemError("returned a result with an exception set") from error
    finally:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
