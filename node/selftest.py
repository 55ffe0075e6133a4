"""The installer's checks. Each prints its answer as JSON.

The installer runs them under the service's own unit, so they have its user, settings and limits.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import os
import shlex
import socket
import struct
import sys
import time
from typing import Any

from . import network, wire
from .drivers import NoDeviceError, find_devices
from .host import choose_cache, survey
from .keys import ClusterKey
from .problems import POCL_FIX, Problem
from .service import parse_options
from .session import Session

_KERNEL = "kernel void square(global int *x) { int i = get_global_id(0); x[i] = i * i; }"
_SQUARES = struct.pack("96i", *(i**2 for i in range(96)))
_KERNEL_SECONDS = 900  # the node's own limit on compiling comes first
_START_SECONDS = 300


class _Failure(Exception):
    """A device did not pass."""


class _Master:
    """Sends a session the messages that a master would, one at a time."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._tickets = itertools.count(wire.RUN_TICKETS, wire.RUN_TICKETS)

    def square(self, device: int) -> bytes:
        """Builds and runs the kernel in the device's worker, and returns what it wrote."""
        size = len(_SQUARES)
        buffer, slot = (self._ask(wire.LEASE, size, size, device), size, 0), (wire.BUFFERS, 0)
        self._session.exchange(wire.pack((wire.DEFINE, device, 0, _KERNEL, "", None)))
        launch = "launch", [slot], 0, "square", (96,), None, None
        commands = wire.pack([launch, ("read", [slot, wire.SPAN.pack(0, size)])])
        graph = wire.pack([(1, wire.STAGE, False, True, [0], [0], commands)])
        part = device, graph, [buffer], [0], ()
        _, values, failures, _ = self._ask(wire.RUN, (), None, [part])
        for _, text, _ in (failures or {}).values():
            raise _Failure(text)
        return bytes(values[0])

    def _ask(self, kind: str, *fields: Any) -> Any:
        ticket = next(self._tickets)
        message = wire.pack((kind, ticket, *fields))
        deadline = time.monotonic() + _KERNEL_SECONDS
        while time.monotonic() < deadline:
            events, *_ = wire.unpack(self._session.exchange(message))
            message = b""
            for ended, _, value, _ in events:
                if ended == ticket:
                    return value
        raise _Failure(f"there was no answer in {_KERNEL_SECONDS} s")


def _compute(options: argparse.Namespace) -> list[str]:
    """Runs a kernel on each device, through the session and workers that serve masters."""
    host = survey("self-test", 0, options.devices, options.threads, options.memory)
    ours, theirs = socket.socketpair()
    with ours, theirs, contextlib.closing(Session(host, theirs)) as session:
        master = _Master(session)
        for index, device in enumerate(host.devices):
            try:
                if master.square(index) != _SQUARES:
                    raise _Failure("the answer was wrong")
            except _Failure as failure:
                sys.exit(
                    f"a kernel on {device} failed: {failure}\nTo leave that device out, add "
                    "--devices to CLSPAN_OPTIONS in /etc/clspan/environment."
                )
    return [device.traits["model"] for device in host.devices]


def _why_pocl_is_needed(options: argparse.Namespace) -> str | None:
    """None if the CPU has a sound driver, or if the user has chosen other drivers or devices."""
    if os.environ.get("OCL_ICD_VENDORS"):
        return None
    try:
        devices, problems = find_devices(1, options.devices)
    except NoDeviceError as error:
        devices, problems = [], list(error.args)
    for device in devices:
        if device.traits["defect"]:
            return Problem.parse(device.traits["defect"]).cause
    if any(device.is_host_cpu or options.devices for device in devices):
        return None
    causes = (problem.cause for problem in problems if problem.fix == POCL_FIX)
    return next(causes, "no OpenCL driver serves this CPU")


def _greet(port: int) -> dict[str, object]:
    """Waits until the service answers under the installed key."""
    if not port:
        sys.exit("a deployed node needs a fixed port; take --port 0 out of CLSPAN_OPTIONS")
    key = ClusterKey()
    address = (network.allowed_addresses() or ["127.0.0.1"])[0], port
    deadline = time.monotonic() + _START_SECONDS
    while True:
        try:
            plain = socket.create_connection(address, _START_SECONDS)
            with plain, key.client.wrap_socket(plain) as connection:
                # Asked for another instance, a node names its own and opens no session.
                wire.send_message(connection, {"protocol": wire.PROTOCOL, "instance": ""})
                return {"port": port, "instance": wire.receive_message(connection)["instance"]}
        except OSError as error:
            if time.monotonic() > deadline or not _is_running():
                sys.exit(f"the service does not answer on port {port}: {error}")
            time.sleep(0.3)


def _is_running() -> bool:
    """Unlike `systemctl is-active`, this needs no D-Bus, which a minimal system lacks."""
    return os.path.islink("/run/systemd/units/invocation:clspan.service")


def main() -> None:
    test = sys.argv[1]
    try:
        options = parse_options(shlex.split(os.environ.get("CLSPAN_OPTIONS", "")))
        if test == "greet":
            answer: object = _greet(options.port)
        else:
            choose_cache()
            answer = _compute(options) if test == "compute" else _why_pocl_is_needed(options)
    except (NoDeviceError, ValueError) as error:
        sys.exit(str(error))
    print(json.dumps(answer))


if __name__ == "__main__":
    main()
