"""The nodes and devices that a cluster has now, and the part of them that a call may use."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from ..errors import NoNodesError
from ..net.link import Link
from ..net.members import Members
from ..net.pipes import SocketPipe
from ..net.speeds import Trunk
from ..plan.hardware import Device, Node
from .device import RemoteDevice
from .recycler import Recycler

_SWEEP_SECONDS = 5


@dataclass(frozen=True, eq=False)
class Scope:
    """A cluster's options, and the devices that it or a view of it is limited to."""

    admits: Callable[[Device], object]
    always_split: bool
    kernel_timeout: float | None
    timeout: float
    outer: Scope | None = None  # of the cluster or view that this is a view of
    cache: dict[int, list[RemoteDevice]] = field(default_factory=dict, init=False)


class Fleet:
    def __init__(self) -> None:
        self.members = Members(self._join)
        self.devices: list[RemoteDevice] = []  # replaced, never changed, so any thread may read it
        self.results = Recycler(2)  # for the NumPy arrays that calls return
        self.journal_memory = Recycler(256)  # a log drops its copies of transfers all at once
        self.graphs: dict[Hashable, Any] = {}  # of earlier jobs on these devices, oldest first
        self._trunk = Trunk()
        self._generation = 0
        self._names: dict[tuple[str, str], str] = {}  # by the node's own name and tag
        self._names_are_final = False

    async def close(self) -> None:
        self.results.close()
        self.journal_memory.close()
        self.graphs.clear()
        await self.members.close()

    def keep_names(self) -> None:
        """Users have seen the names, so from now on only a newcomer's may be changed."""
        self._names_are_final = True

    def within(self, scope: Scope) -> list[RemoteDevice]:
        generation = self._generation
        devices = scope.cache.get(generation)
        if devices is None:
            devices = [device for device in self.devices if scope.admits(device.record)]
            scope.cache.clear()
            scope.cache[generation] = devices
        return devices

    @property
    def links(self) -> list[Link]:
        """Each connected node's link, in the order of the devices."""
        return list(dict.fromkeys(device.link for device in self.devices))

    def nodes(self, scope: Scope) -> list[Node]:
        links = dict.fromkeys(device.link for device in self.within(scope))
        return [Node(link.name, link.address, link.memory) for link in links]

    async def await_devices(self, scope: Scope) -> list[RemoteDevice]:
        deadline = time.monotonic() + scope.timeout
        while not (devices := self.within(scope)):
            if (remaining := deadline - time.monotonic()) <= 0:
                raise self.outage(scope)
            await self.members.changed.wait(remaining)
        return devices

    def outage(self, scope: Scope) -> NoNodesError:
        return NoNodesError(
            f"every node{' of this view' if scope.outer else ''} is lost, "
            f"and none came in {scope.timeout:g} s{self.problems()}"
        )

    def problems(self) -> str:
        contacts = list(self.members.contacts.values())
        return "".join(
            f"\n  {contact.label}: {contact.problem or 'it has not answered yet'}"
            for contact in contacts
            if not contact.is_live
        )

    def _join(self, link: Link) -> None:
        joined = [RemoteDevice(link, index) for index in range(len(link.description["devices"]))]
        for device in joined:
            device.memory.on_node += [each.memory for each in joined if each is not device]

        def yield_memory() -> None:
            for device in joined:
                device.memory.yield_to_others()

        def sweep() -> None:
            self.results.release_stale()
            self.journal_memory.release_stale()
            if not link.ended.done:
                for device in joined:
                    device.memory.release_stale_spares()
                asyncio.get_running_loop().call_later(_SWEEP_SECONDS, sweep)

        sweep()
        if isinstance(link.pipe, SocketPipe):
            link.pipe.trunk = self._trunk
        link.on_pressure = yield_memory
        link.ended.when_done(lambda: self._list([d for d in self.devices if d.link is not link]))
        if self._names_are_final:
            self._name(link, clashes=False)
        else:
            self._names.clear()
            links = sorted(self.members.links.values(), key=_identity)
            counts = Counter(other.description["name"] for other in links)
            for other in links:
                other.name = ""
            for other in links:
                self._name(other, clashes=counts[other.description["name"]] > 1)
        self._list(self.devices + joined)

    def _name(self, link: Link, clashes: bool) -> None:
        """Nodes that share a name all get their tag added. A node that restarts keeps its name."""
        identity = own, tag = _identity(link)
        live = {other.name for other in self.members.links.values() if other is not link}
        name = self._names.get(identity)
        if name is None:
            taken = any(other == own for other, _ in self._names) or own in self._names.values()
            name = self._names[identity] = f"{own}-{tag}" if clashes or taken else own
        link.name = f"{own}-{link.description['instance']}" if name in live else name

    def _list(self, devices: list[RemoteDevice]) -> None:
        for device in devices:
            device.rename()
        self.devices = sorted(devices, key=lambda device: (device.link.name, device.index))
        self._trunk.links = len({device.link for device in devices})
        self._generation += 1
        self.graphs.clear()


def _identity(link: Link) -> tuple[str, str]:
    return link.description["name"], link.description["tag"]
