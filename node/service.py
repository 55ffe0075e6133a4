"""Serves this machine's OpenCL devices to masters that hold the cluster key."""

from __future__ import annotations

if __name__ == "__main__":
    import _signal  # type: ignore[import-not-found]

    # As in `bootstrap`, which takes some milliseconds to reach.
    if _signal.getsignal(_signal.SIGINT) is _signal.default_int_handler:
        _signal.signal(_signal.SIGINT, _signal.SIG_DFL)

    import os
    import runpy
    import sys

    # Not imported: under sudo that would leave root's bytecode here before `bootstrap` can object.
    sys.argv.insert(1, "service")
    folder = os.path.dirname(os.path.realpath(__file__))
    runpy.run_path(os.path.join(folder, "bootstrap.py"), run_name="__main__")
    raise SystemExit

import argparse
import contextlib
import errno
import logging
import os
import socket
import sys
import time

from . import network, signals, tls, wire
from .announce import Announcer
from .drivers import NoDeviceError, usable_cores
from .host import choose_cache, default_memory, survey
from .keys import ClusterKey
from .limits import parse_size
from .server import Server

log = logging.getLogger("clspan")

_ADDRESS_CHECK_SECONDS = 1


def memory_size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def parse_options(
    arguments: list[str] | None = None, command: str = "service.py"
) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=command, description=__doc__)
    add = parser.add_argument
    add("--port", type=int, default=wire.DEFAULT_PORT, help="0 picks one (default: %(default)s)")
    add("--name", help="how masters show this node (default: the host name)")
    add("--devices", help="gpu, cpu, device numbers or parts of names, with commas (default: all)")
    add("--threads", type=int, default=usable_cores(), help="PoCL's threads (default: %(default)s)")
    add(
        "--memory",
        type=memory_size,
        default=default_memory(),
        help="the most that masters may hold here, such as 512M (default: 3/4 of RAM)",
    )
    add("--duty", type=float, default=1.0, metavar="F", help="work this fraction of the time")
    options = parser.parse_args(arguments)
    if not 0 <= options.port <= 65535:
        parser.error("--port must be from 0 to 65535")
    if options.threads < 1:
        parser.error("--threads must be at least 1")
    if not 0 < options.duty <= 1:
        parser.error("--duty must be above 0 and at most 1")
    name = options.name
    if name is not None and not (name.isprintable() and 0 < len(name.encode()) <= 200):
        parser.error("--name must be printable text of 1 to 200 bytes")
    return options


def serve(options: argparse.Namespace, wakeup: socket.socket) -> None:
    addresses = network.allowed_addresses()
    key = ClusterKey()
    if key.is_new:
        log.warning("made a new cluster key, %s\n%s", key.path, key.copy_advice)
    if warning := tls.slow_cipher_warning():
        log.warning("%s", warning)
    where = ", ".join(addresses) or "every address"
    try:
        listeners = network.listen(addresses, options.port)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        fix = "Check CLSPAN_INTERFACES"
        if error.errno in (errno.EADDRINUSE, errno.EACCES):
            fix = "Choose another with --port"
        sys.exit(f"clspan: cannot listen on port {options.port} of {where}: {reason}. {fix}.")
    port = listeners[0].getsockname()[1]
    name = options.name or socket.gethostname().partition(".")[0]
    host = survey(name, port, options.devices, options.threads, options.memory, options.duty)
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(contextlib.closing(Server(host, key, listeners, wakeup)))
        announcer = stack.enter_context(contextlib.closing(Announcer(host, port)))
        announcer.refresh()
        log.info("%s is listening on port %d of %s, key %s", name, port, where, key.fingerprint)
        refreshed_at = time.monotonic()
        while not signals.stop_is_requested():
            if time.monotonic() > refreshed_at + _ADDRESS_CHECK_SECONDS:
                announcer.refresh()
                refreshed_at = time.monotonic()
            server.poll(0.5)


def main(arguments: list[str] | None = None, command: str = "service.py") -> None:
    """Serves until a signal comes. `command` is what the help and its errors call the service."""
    options = parse_options(arguments, command)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", datefmt="%F %T")
    # It would repeat itself at each retry, and describe every stranger's malformed packet.
    logging.getLogger("zeroconf").setLevel(logging.CRITICAL)
    try:
        with signals.stopping() as wakeup:
            choose_cache()
            serve(options, wakeup)
    except (NoDeviceError, ValueError) as error:
        sys.exit(f"clspan: {error}")
    log.info("stopped")
