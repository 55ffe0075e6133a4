"""Finds a cluster's first nodes, and says what is wrong when there are too few."""

from __future__ import annotations

import asyncio
import functools
import logging
import os
import warnings

from node import bootstrap, tls
from node.keys import ClusterKey, KeyFileError

from ..errors import AuthError, NoNodesError
from ..net.addresses import Address
from ..net.dial import VersionError
from ..runtime.context import Context
from ..runtime.fleet import Fleet, Scope
from .hosted import HostedNodes, Workers
from .local import LocalNodes

log = logging.getLogger("clspan")

_USERS_FRAME = 5  # how far a warning is from the user's own call
_BROWSE_SECONDS = 0.5
_BROWSE_AGAIN_SECONDS = 0.8  # more: where a firewall drops direct answers, multicast ones are slow
_STRAGGLER_SECONDS = 0.5  # once there are enough nodes, others can join later


class Connector:
    """Brings a cluster its nodes, and owns any that it starts.

    Its coroutines run in the event loop.
    """

    def __init__(self, fleet: Fleet, scope: Scope) -> None:
        self._fleet, self._scope, self._members = fleet, scope, fleet.members
        self._key: ClusterKey | None = None
        self._local: LocalNodes | None = None
        self._hosted: HostedNodes | None = None

    def connect(
        self,
        context: Context,
        addresses: list[Address],
        key: str | os.PathLike[str] | None,
        min_nodes: int | None,
    ) -> None:
        """Connects to `addresses`, else to the nodes that zeroconf finds, else starts one here."""
        try:
            self._key = ClusterKey(key)
        except (KeyFileError, tls.NoTlsError) as error:
            raise AuthError(str(error)) from None
        if self._key.is_new:
            log.warning(
                "clspan: made a new cluster key, %s\n%s", self._key.path, self._key.copy_advice
            )
        if addresses:
            context.engine.call(lambda _: self._dial(addresses, min_nodes or 1))
            if problems := self._refusals() or self._fleet.problems():
                warnings.warn(f"some nodes are left out:{problems}", stacklevel=_USERS_FRAME)
        elif not context.engine.call(lambda _: self._discover(min_nodes)):
            if not bootstrap.can_run_nodes():
                raise NoNodesError(
                    f"no clspan node was found, and none can start here: {bootstrap.NEEDS_UNIX}. "
                    f"Start one elsewhere, or list the nodes' addresses{self._fleet.problems()}"
                )
            warnings.warn(
                f"no clspan node was found, so one starts on this machine{self._fleet.problems()}",
                stacklevel=_USERS_FRAME,
            )
            self.start_local(context, 1)
        elif problems := self._refusals():
            warnings.warn(f"some nodes are left out:{problems}", stacklevel=_USERS_FRAME)

    def start_local(self, context: Context, count: int) -> None:
        """Starts `count` nodes on this machine, and connects to them."""
        if not bootstrap.can_run_nodes():
            raise NoNodesError(
                f"cannot start a node on this machine: {bootstrap.NEEDS_UNIX}. Use remote ones"
            )
        self._local = nodes = LocalNodes(count)
        context.engine.call(lambda _: self._start(nodes))

    def start_hosted(self, context: Context, workers: Workers, min_nodes: int | None) -> None:
        """Starts a node on each worker of Dask or Spark, and connects to them."""
        try:
            tls.check()
        except tls.NoTlsError as error:
            raise AuthError(str(error)) from None
        context.engine.call(lambda _: self._host(workers, 1 if min_nodes is None else min_nodes))
        if problems := self._fleet.problems():
            warnings.warn(f"some workers are left out:{problems}", stacklevel=_USERS_FRAME + 1)

    async def close(self) -> None:
        await self._fleet.close()
        if self._local:
            self._local.stop()
        if self._hosted:
            await self._hosted.close()

    async def _dial(self, addresses: list[Address], needed: int) -> None:
        assert self._key
        self._members.add_listed(addresses, self._key)
        contacts = self._members.contacts.values()

        def is_settled() -> bool:
            """Whether there are enough nodes, or all that are missing have refused this master."""
            unsettled = sum(not _is_refusal(each.problem) for each in contacts if not each.is_live)
            return self._count() >= needed or (self._members.all_tried() and not unsettled)

        await self._members.until(is_settled, self._scope.timeout)
        await self._conclude(needed, patience=4 * _STRAGGLER_SECONDS)

    async def _discover(self, min_nodes: int | None) -> bool:
        """Connects to the nodes that zeroconf finds.

        Returns False if the network has no node, and the caller did not insist on one.
        """
        assert self._key
        try:
            self._members.browse(self._key)
        except OSError as error:
            problem = f"{error}; list their addresses"
            if min_nodes:
                raise NoNodesError(problem) from None
            log.warning("clspan: %s", problem)
            return False
        members, timeout = self._members, self._scope.timeout
        await asyncio.sleep(_BROWSE_SECONDS)
        if min_nodes:
            await members.until(lambda: self._count() >= min_nodes, timeout - _BROWSE_SECONDS)
        else:
            await members.until(lambda: bool(members.contacts), _BROWSE_AGAIN_SECONDS)
            await members.until(lambda: self._count() > 0 or members.all_tried(), timeout)
            if not self._members.links and not self._refusals():
                return False
        await self._conclude(min_nodes or 1, _STRAGGLER_SECONDS)
        return True

    async def _start(self, nodes: LocalNodes) -> None:
        names = [f"local-{number}" for number in range(nodes.count)]
        for number, name in enumerate(names):
            self._members.add(name, name, functools.partial(nodes.start, number))
        await self._members.until(self._members.all_tried, float("inf"))
        for contact in self._members.contacts.values():
            if contact.problem:
                raise NoNodesError(f"cannot start a node on this machine: {contact.problem}")
        await self._conclude(1, patience=0)

    async def _host(self, workers: Workers, needed: int) -> None:
        self._hosted = hosted = HostedNodes(workers, self._members)
        contacts = self._members.contacts.values()

        def is_settled() -> bool:
            """Every worker that there is has been tried, and waiting for more would not help."""
            has_failed = contacts and all(isinstance(c.problem, NoNodesError) for c in contacts)
            is_over = self._count() >= needed or bool(has_failed or hosted.problem)
            return hosted.has_looked and self._members.all_tried() and is_over

        await self._members.until(is_settled, self._scope.timeout)
        if hosted.problem and self._count() < needed:
            raise NoNodesError(f"cannot start nodes on the workers: {hosted.problem}")
        await self._conclude(needed, patience=0)

    async def _conclude(self, needed: int, patience: float) -> None:
        """Waits `patience` seconds for slow nodes, and raises an error if there are too few."""
        await self._members.until(self._members.all_tried, patience)
        self._fleet.keep_names()
        count, devices = self._count(), self._fleet.devices
        if count >= needed:
            return
        problems = [each.problem for each in self._members.contacts.values()]
        if not devices and any(isinstance(problem, AuthError) for problem in problems):
            raise AuthError(f"no node accepts this master's key:{self._refusals()}")
        if devices and not count:
            listed = ", ".join(f"{each.name} ({each.traits.model})" for each in devices)
            raise NoNodesError(f"no device matches `devices=`; the nodes have {listed}")
        details = self._refusals() or self._fleet.problems()
        raise NoNodesError(f"found {count} of the {needed} nodes needed{details}")

    def _refusals(self) -> str:
        """The nodes' problems and the fix, if any node answered but could not be used."""
        problems = [each.problem for each in list(self._members.contacts.values())]
        if not any(map(_is_refusal, problems)):
            return ""
        text = self._fleet.problems()
        if self._key and any(isinstance(problem, AuthError) for problem in problems):
            key = self._key
            text += f"\nThis master's key is {key.path} ({key.fingerprint}).\n{key.copy_advice}"
        return text

    def _count(self) -> int:
        return len(self._fleet.nodes(self._scope))


def _is_refusal(problem: BaseException | None) -> bool:
    return isinstance(problem, (AuthError, VersionError))
