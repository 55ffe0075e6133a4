"""Turns SIGTERM, SIGHUP and Ctrl-C into a request to stop, which the node acts on when it can.

Python's own way, an exception at whichever line is running, would break off any clean-up that
was under way. Until `stopping` is entered there is nothing to clean up, and `bootstrap` lets a
signal end the process at once.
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
_is_requested = False


class Stopped(BaseException):
    """Leaves a wait, and the rest of the `stopping` block."""


def stop_is_requested() -> bool:
    return _is_requested


@contextlib.contextmanager
def stopping(on_request: Callable[[], object] = bool) -> Iterator[socket.socket]:
    """Wraps a node's whole life, in the main thread. After it, the signals are ignored.

    Gives a socket that becomes readable with the request, for a selector to watch.
    """

    def handle(*_: object) -> None:
        global _is_requested
        if not _is_requested:
            _is_requested = True
            on_request()

    # One that is ignored already, as under nohup, is meant to be.
    optional = (n for n in (signal.SIGINT, signal.SIGHUP) if signal.getsignal(n) != signal.SIG_IGN)
    numbers = [signal.SIGTERM, *optional]
    reader, writer = socket.socketpair()
    with reader, writer, contextlib.suppress(Stopped):
        writer.setblocking(False)
        signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        for number in numbers:
            signal.signal(number, handle)
        try:
            yield reader
        finally:
            sys.unraisablehook = _report_unless_late_signal
            for number in numbers:
                signal.signal(number, signal.SIG_IGN)
            signal.set_wakeup_fd(-1)


def wait(process: subprocess.Popen[bytes], seconds: float) -> int:
    """As `process.wait`, but raises Stopped if the node is asked to stop meanwhile."""
    deadline = time.monotonic() + seconds
    while not _is_requested:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(min(deadline - time.monotonic(), _LOOK_SECONDS))
        if _is_requested:  # Ctrl-C ends the process too, which is then no failure of its own
            break
        if process.returncode is not None:
            return process.returncode
        if time.monotonic() >= deadline:
            raise subprocess.TimeoutExpired(process.args, seconds)
    raise Stopped


def _report_unless_late_signal(event: Any) -> None:
    """Python prints a traceback for a signal that comes just as it begins to be ignored."""
    if "ignored due to race condition" not in str(event.exc_value):
        sys.__unraisablehook__(event)
