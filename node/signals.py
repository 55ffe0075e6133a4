"""Turns SIGTERM, SIGHUP and Ctrl-C into a request to stop, which the node acts on when it can.

Python's own way, an exception at whichever line is running, would break off the clean-up that
the first of two signals began. Until `stopping` is entered there is nothing to clean up, and
`bootstrap` lets a signal end the process at once.
"""

from __future__ import annotations

import contextlib
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

_LOOK_SECONDS = 0.05
_requests: list[int] = []  # the signals that have come


class Stopped(BaseException):
    """Ends an `interruptible` block."""


class Stop:
    """A selector finds it readable once a signal has come."""

    def __init__(self, on_request: Callable[[], object]) -> None:
        self.is_requested = False
        self._on_request = on_request
        self._may_raise = False
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)

    def fileno(self) -> int:
        return self._reader.fileno()

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """For a long wait that can be given up: the first request raises Stopped in it."""
        try:
            self._may_raise = True
            if self.is_requested:
                raise Stopped
            yield
        finally:
            self._may_raise = False
        if self.is_requested:  # a finalizer swallowed the exception
            raise Stopped

    def _handle(self, number: int, _: object) -> None:
        _requests.append(number)
        if not self.is_requested:
            self.is_requested = True
            self._on_request()
            if self._may_raise:
                raise Stopped


@contextlib.contextmanager
def stopping(on_request: Callable[[], object] = bool) -> Iterator[Stop]:
    """Wraps a node's whole life, in the main thread. After it, the signals are ignored."""
    stop = Stop(on_request)
    # One that is ignored already, as under nohup, is meant to be.
    optional = (n for n in (signal.SIGINT, signal.SIGHUP) if signal.getsignal(n) != signal.SIG_IGN)
    numbers = [signal.SIGTERM, *optional]
    sys.unraisablehook = _report_unless_from_a_signal
    signal.set_wakeup_fd(stop._writer.fileno(), warn_on_full_buffer=False)
    for number in numbers:
        signal.signal(number, stop._handle)
    try:
        with contextlib.suppress(Stopped):
            yield stop
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_IGN)
        signal.set_wakeup_fd(-1)
        stop._reader.close()
        stop._writer.close()


def wait(process: subprocess.Popen[bytes], seconds: float) -> int:
    """As `process.wait`, but raises Stopped if the node is asked to stop meanwhile."""
    deadline = time.monotonic() + seconds
    while not _requests:
        try:
            return process.wait(min(deadline - time.monotonic(), _LOOK_SECONDS))
        except subprocess.TimeoutExpired:
            if time.monotonic() >= deadline:
                raise
    raise Stopped


def _report_unless_from_a_signal(event: Any) -> None:
    """Python complains of a Stopped in a finalizer, and of a signal just as it becomes ignored."""
    error = event.exc_value
    if not isinstance(error, Stopped) and "ignored due to race condition" not in str(error):
        sys.__unraisablehook__(event)
