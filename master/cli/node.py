"""`clspan node`: serves this machine's devices, as `python3 service.py` does."""

from __future__ import annotations

import signal
from typing import Any

from node import bootstrap


def add_to(commands: Any) -> None:
    """Only lists the command. Its options are the service's, which `serve` hands them to."""
    commands.add_parser("node", help="serve this machine's OpenCL devices, as service.py does")


def serve(arguments: list[str]) -> None:
    # As in service.py: until the node has something to clean up, Ctrl-C simply ends it.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    bootstrap.run("service", arguments, "clspan node")
