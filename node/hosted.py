"""A node that a worker of Dask or Spark starts for one master, under that master's one-off key.

It is not announced. It ends when the master leaves or never comes, or when its host process ends.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

from . import bootstrap, network, signals
from .keys import ClusterKey

# A worker on Windows imports this module too, to learn that it cannot have a node.
if bootstrap.can_run_nodes():
    import fcntl

    from .drivers import NoDeviceError, usable_cores
    from .host import choose_cache, default_memory, survey
    from .server import Server

_MASTER_SECONDS = 60  # for it to connect
_POLL_SECONDS = 0.05


class Request(NamedTuple):
    pem: str
    record: str  # a file that says where the node is, for as long as it runs
    owner: int  # the process that it ends with
    name: str
    threads: int | None = None
    memory: int | None = None
    address: str | None = None  # by which its host is known


def ensure(request: Request, environment: dict[str, str] | None = None) -> dict[str, Any]:
    """Starts the node unless it runs. Returns its `instance`, `addresses` and `port`, or `error`.

    Any number of processes may call this at once.
    """
    if not bootstrap.can_run_nodes():
        return {"error": bootstrap.NEEDS_UNIX}
    with open(request.record, "a+") as record:
        with contextlib.suppress(OSError):  # NFS may have no locks; Dask calls only once at a time
            fcntl.flock(record, fcntl.LOCK_EX)
        record.seek(0)
        if (text := record.read()) and _is_alive((place := json.loads(text))["process"]):
            return dict(place)
        process = subprocess.Popen(
            bootstrap.command("hosted"),
            env={**os.environ, **(environment or {})},
            stdin=subprocess.PIPE,  # other users can read arguments, so the key goes here
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError), process.stdin:  # it has ended already
            process.stdin.write(json.dumps(request).encode() + b"\n")
        with process.stdout:
            line = process.stdout.readline()
        threading.Thread(target=process.wait, name="clspan node", daemon=True).start()
        place = json.loads(line) if line else {"error": "it ended at once; see the worker's log"}
        if "error" in place:
            Path(request.record).unlink(missing_ok=True)
        else:
            record.truncate(0)
            record.write(line.decode())
        return dict(place)


def _is_alive(process: int) -> bool:
    try:
        os.kill(process, 0)
    except OSError:
        return False
    return True


def _open(request: Request, wakeup: socket.socket) -> tuple[Server, dict[str, Any]]:
    key = ClusterKey.from_pem(request.pem)
    allowed, known = network.allowed_addresses(), request.address
    if not allowed and known in ("127.0.0.1", "::1"):  # nothing beyond this machine needs it
        allowed = [known]
    listeners = network.listen(allowed, 0)
    port = listeners[0].getsockname()[1]
    threads = min(request.threads or sys.maxsize, usable_cores())
    memory = min(request.memory or sys.maxsize, default_memory())
    name = f"{socket.gethostname().partition('.')[0]}-{request.name}"
    host = survey(name, 0, None, threads, memory)
    addresses = allowed or [*filter(None, [known]), *network.own_addresses()]
    place = {"instance": host.instance, "addresses": addresses, "port": port}
    return Server(host, key, listeners, wakeup), {**place, "process": os.getpid()}


def _answer(place: dict[str, Any]) -> None:
    """Raises BrokenPipeError if `ensure` is no longer waiting."""
    os.write(1, json.dumps(place).encode() + b"\n")
    os.dup2(2, 1)  # for what drivers print, now that nobody reads the pipe


def _serve(request: Request, wakeup: socket.socket) -> None:
    try:
        server, place = _open(request, wakeup)
    except (NoDeviceError, OSError, ValueError) as error:
        _answer({"error": str(error)})
        return
    deadline = time.monotonic() + _MASTER_SECONDS
    with contextlib.closing(server):
        try:
            _answer(place)
            while _is_alive(request.owner) and not (
                server.is_deserted or signals.stop_is_requested()
            ):
                if not server.has_served and time.monotonic() > deadline:
                    break
                server.poll(_POLL_SECONDS)
        finally:
            Path(request.record).unlink(missing_ok=True)


def main() -> None:
    if not (line := sys.stdin.readline()):  # the process that started it has ended
        return
    logging.basicConfig(level=logging.ERROR, format="clspan node: %(message)s")
    with signals.stopping() as wakeup, contextlib.suppress(BrokenPipeError):
        choose_cache()
        _serve(Request(*json.loads(line)), wakeup)
