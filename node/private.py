"""A node that one master started for itself, and reaches through an inherited socket."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import sys
import threading
import time

from . import signals, wire
from .drivers import NoDeviceError, usable_cores
from .host import choose_cache, default_memory, survey
from .session import Session


def _end_with(master: int) -> None:
    """The socket alone would not tell: a child that the master forked keeps it open."""
    while os.getppid() == master:
        time.sleep(wire.HEARTBEAT_SECONDS)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def main() -> None:
    descriptor, master, number, count = map(int, sys.argv[1:])
    control = socket.socket(fileno=descriptor)
    cores = usable_cores()
    threads = max(cores // count + (number < cores % count), 1)
    # A request to stop then looks like the master's leaving, so there is one way out.
    with signals.stopping(lambda: wire.hang_up(control)), contextlib.suppress(OSError, EOFError):
        choose_cache()
        threading.Thread(target=_end_with, args=(master,), daemon=True).start()
        try:
            host = survey(f"local-{number}", 0, None, threads, default_memory() // count)
        except (NoDeviceError, ValueError) as error:
            wire.send_message(control, {"protocol": wire.PROTOCOL, "error": str(error)})
            return
        handover, masters_side = socket.socketpair()
        with contextlib.closing(Session(host, control, handover=handover)) as session:
            wire.send_message(control, session.description())
            socket.send_fds(control, [b"\0"], [session.arena.descriptor])
            with masters_side:
                socket.send_fds(control, [b"\0"], [masters_side.fileno()])
            session.serve()
