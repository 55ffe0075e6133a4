"""Asks the nodes about themselves, for `clspan nodes`."""

from __future__ import annotations

import asyncio
import itertools
import weakref

import numpy as np

from ..errors import ClusterError
from ..net.link import Link
from ..net.outcome import Outcome, spawn, together
from ..ops.tuning import Tuner
from ..runtime.device import RemoteDevice
from .nodes_activity import IDLE, Record, device_activity
from .scan import NodeScan

_TUNING_SECONDS = 300  # several builds, of up to 30 s each on a slow Pi


class NodeLister:
    """Makes reports on the nodes. If it `measures`, it finds each device's speed once."""

    def __init__(self, scan: NodeScan, measures: bool) -> None:
        self._scan, self._measures = scan, measures
        self._speeds = weakref.WeakKeyDictionary[RemoteDevice, Outcome]()
        self._statuses = weakref.WeakKeyDictionary[Link, Record]()  # each node's latest answer
        self._tasks: set[asyncio.Future[None]] = set()

    def listing(self) -> Record:
        """Describes the nodes, and waits for their devices' speeds."""
        report: Record = self._scan.context.engine.call(lambda _: self._list())
        return report

    def look(self) -> Record:
        """Describes the nodes, with what each device has done since the last look.

        It waits for no speed, and measures none on a node that is at work.
        """
        report: Record = self._scan.context.engine.call(lambda _: self._look())
        return report

    async def _list(self) -> Record:
        nodes, _ = await self._ask()  # first, since measuring would add to the load and the heat
        if self._measures:
            devices = self._scan.context.fleet.devices
            await together([self._speed(device).settled(_TUNING_SECONDS) for device in devices])
        return self._report(nodes, {})

    async def _look(self) -> Record:
        nodes, statuses = await self._ask()
        activities = {
            device: device_activity(self._statuses.get(link, {}), statuses[link], device.index)
            for device in self._scan.context.fleet.devices
            if (link := device.link) in statuses
        }
        self._statuses.update((link, status) for link, status in statuses.items() if status)
        at_work = {device.link for device, each in activities.items() if not _is_at_rest(each)}
        for device in activities:
            if self._measures and device.link not in at_work:
                self._speed(device)
        return self._report(nodes, activities)

    async def _ask(self) -> tuple[dict[Link, Record], dict[Link, Record]]:
        """Each node's record, and the status that it was made from."""
        links = self._scan.context.fleet.links
        statuses = dict(zip(links, await together(link.status() for link in links)))
        return {link: _node(link, status) for link, status in statuses.items()}, statuses

    def _report(self, nodes: dict[Link, Record], activities: dict[RemoteDevice, Record]) -> Record:
        present = []
        for link, own in itertools.groupby(self._scan.context.fleet.devices, lambda d: d.link):
            if link in nodes:
                devices = [{**self._device(each), **activities.get(each, {})} for each in own]
                present.append({**nodes[link], "devices": devices})
        return {"nodes": present, "unusable": [each._asdict() for each in self._scan.unusable()]}

    def _speed(self, device: RemoteDevice) -> Outcome:
        async def measure(outcome: Outcome) -> None:
            try:
                tuned = await Tuner.of(self._scan.context, np.dtype(np.float32)).tuned_for(device)
                outcome.settle(tuned.usual / 1e9)
            except ClusterError as error:
                outcome.settle(error=error)

        if device not in self._speeds:
            self._speeds[device] = Outcome()
            spawn(measure(self._speeds[device]), self._tasks)
        return self._speeds[device]

    def _device(self, device: RemoteDevice) -> Record:
        speed = self._speeds.get(device, Outcome())
        fields = "name", "type", "model", "platform", "driver", "memory"
        return {
            **{field: getattr(device.record, field) for field in fields},
            "gflops": speed.value,
            "problem": str(speed.error) if speed.error else None,
        }


def _is_at_rest(activity: Record) -> bool:
    if activity["masters"] is None:  # the node cannot tell
        return True
    return activity["busy"] is not None and all(m["state"] == IDLE for m in activity["masters"])


def _node(link: Link, status: Record) -> Record:
    return {
        "name": link.name,
        "address": link.address,
        "version": link.description.get("version"),
        "cipher": link.description["cipher"],
        "memory": link.memory,
        # The figure comes with every answer, so without one it is not yet known.
        "memory_in_use": link.memory - link.free_memory if status else None,
        **{field: status.get(field) for field in ("load", "cores", "temperature", "throttling")},
    }
