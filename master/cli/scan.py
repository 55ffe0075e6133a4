"""Connects to the nodes that can be used, and records why the others cannot.

Unlike `Cluster()`, it makes no key, starts no node, and waits for none that is absent.
"""

from __future__ import annotations

import asyncio
import dataclasses
import socket
from collections.abc import Container
from typing import NamedTuple

from node.keys import ClusterKey, generate_pem, key_path

from ..display.progress import Progress
from ..errors import AuthError
from ..net.addresses import Address
from ..net.dial import VersionError
from ..runtime.context import Context
from ..runtime.fleet import Scope

_BROWSE_SECONDS = 1.5  # where a firewall drops direct answers, multicast ones take over a second
_ANSWER_SECONDS = 8  # longer than a dial may take, but for looking up a name

NO_NODES = (
    "no node was found. Start one with `clspan node` or `clspan deploy`; "
    "where multicast does not pass, name the nodes as arguments or in CLSPAN_NODES"
)


class UnusableNode(NamedTuple):
    """A node that was listed or announced, and cannot be used."""

    node: str
    cause: str  # "key", "protocol", "name" or "connection"
    problem: str


def random_key() -> ClusterKey:
    """Makes a key that no node holds, which is enough to learn that nodes are there."""
    return ClusterKey.from_pem(generate_pem().decode())


def existing_key() -> ClusterKey | None:
    """Loads the key if there is one. Making one would get in the way of the cluster's own."""
    return ClusterKey() if key_path().exists() else None


def unusable_node(label: str, problem: BaseException | None, has_key: bool = True) -> UnusableNode:
    """Classifies and describes the error that kept a node out."""
    if isinstance(problem, AuthError):
        lack = "it needs the cluster key, and this machine has no usable one"
        return UnusableNode(label, "key", str(problem) if has_key else lack)
    if isinstance(problem, VersionError):
        return UnusableNode(label, "protocol", str(problem))
    if isinstance(problem, socket.gaierror):
        return UnusableNode(label, "name", f"its name is not known ({problem.strerror})")
    if problem is None or isinstance(problem, socket.timeout):
        return UnusableNode(label, "connection", "it does not answer")
    return UnusableNode(label, "connection", getattr(problem, "strerror", None) or str(problem))


def only_on(context: Context, names: Container[str]) -> Context:
    """Limits a context to these nodes or devices. Its work fails at once if they are lost."""
    scope = Scope(lambda device: device.name in names or device.node in names, False, None, 0)
    return dataclasses.replace(context, scope=scope)


class NodeScan:
    """A context manager that connects to the nodes.

    They go on joining and leaving while it is open.
    """

    def __init__(self, addresses: list[Address], key: ClusterKey | None) -> None:
        self.browse_problem = ""
        self._addresses = addresses
        self._key, self._has_key = key or random_key(), bool(key)

    def __enter__(self) -> NodeScan:
        self.context = Context.start(Scope(lambda _: True, False, None, 0), Progress)
        self._members = self.context.fleet.members
        try:
            self.context.engine.call(lambda _: self._call())
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.context.engine.shut_down(self.context.fleet.close)
        self.context.engine.join()

    def unusable(self) -> list[UnusableNode]:
        """The nodes that were listed or announced, and are not connected now."""
        return sorted(
            unusable_node(contact.label, contact.problem, self._has_key)
            for contact in list(self._members.contacts.values())
            if contact.wanted and not contact.is_live
        )

    async def _call(self) -> None:
        members = self._members
        members.add_listed(self._addresses, self._key)
        if not self._addresses:
            try:
                members.browse(self._key)
            except OSError as error:
                self.browse_problem = str(error)
            else:
                await asyncio.sleep(_BROWSE_SECONDS)
        await members.until(members.all_tried, _ANSWER_SECONDS)
        self.context.fleet.keep_names()
