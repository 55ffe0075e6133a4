"""Keeps a node on each worker of an engine such as Dask, as workers come and go."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import secrets
import socket
import time
from collections.abc import Collection
from typing import Any, Protocol

from node.keys import ClusterKey, generate_pem

from ..errors import NoNodesError
from ..net.addresses import Address, parse_addresses
from ..net.dial import SessionSockets, dial
from ..net.members import Members
from ..net.outcome import spawn, start_thread, together

_POLL_SECONDS = 1.0
_RETRY_SECONDS = 30  # for a worker that could not start a node
_STOP_SECONDS = 3


class Workers(Protocol):
    """The workers of Dask or Spark.

    Both methods block. `tag` names the cluster, and `pem` is its key.
    """

    def current(self, tag: str, pem: str) -> Collection[str]: ...

    def start_node(self, worker: str, tag: str, pem: str) -> dict[str, Any]:
        """Starts a node on a worker if it has none. Returns what `node.hosted.ensure` does."""


class HostedNodes:
    """Polls for the workers, and makes each one's node a member of the cluster."""

    def __init__(self, workers: Workers, members: Members) -> None:
        self.has_looked = False
        self.problem: BaseException | None = None  # of the last look
        self._workers, self._members = workers, members
        self._secrets = secrets.token_hex(8), generate_pem().decode("ascii")
        self._key = ClusterKey.from_pem(self._secrets[1])
        self._sessions: dict[str, tuple[str, str]] = {}  # a worker's last instance and address
        self._refusals: dict[str, tuple[float, str]] = {}
        self._follower = spawn(self._follow(), set())

    async def close(self) -> None:
        """Waits for the nodes to end. Close their links first, which is what ends them."""
        self._follower.cancel()
        addresses = [address for _, address in list(self._sessions.values())]
        waits = (start_thread(functools.partial(_await_end, each)) for each in addresses)
        await together(wait.settled(_STOP_SECONDS) for wait in waits)

    async def _follow(self) -> None:
        members = self._members
        while True:
            look = start_thread(lambda: self._workers.current(*self._secrets))
            await look.settled()
            self.has_looked, self.problem = True, look.error
            if not look.error:  # the nodes may well outlive a scheduler
                for worker in look.value:
                    members.add(worker, worker, functools.partial(self._connect, worker))
                for worker in members.contacts.keys() - set(look.value):
                    members.withdraw(worker)
                    self._refusals.pop(worker, None)
                    instance, _ = self._sessions.pop(worker, ("", ""))
                    if link := members.links.get(instance):
                        link.close("its worker has left")
            members.changed.notify()
            await asyncio.sleep(_POLL_SECONDS)

    def _connect(self, worker: str) -> SessionSockets:
        until, reason = self._refusals.get(worker, (0, ""))
        if time.monotonic() > until:
            try:
                place = self._workers.start_node(worker, *self._secrets)
            except ImportError as error:
                place = {"error": f"install clspan where the worker runs ({error})"}
            if "error" not in place:
                addresses = [Address(host, place["port"]) for host in place["addresses"]]
                session = dial(addresses, self._key, place["instance"])
                self._sessions[worker] = place["instance"], session.address
                return session
            reason = place["error"]
            self._refusals[worker] = time.monotonic() + _RETRY_SECONDS, reason
        raise NoNodesError(f"cannot start a node: {reason}")


def _await_end(address: str) -> None:
    """Waits for a node's port to close, which is the last thing that a node does."""
    (place,) = parse_addresses(address)
    deadline = time.monotonic() + _STOP_SECONDS
    with contextlib.suppress(OSError):
        while time.monotonic() < deadline:
            socket.create_connection(place, _STOP_SECONDS).close()
            time.sleep(0.05)
