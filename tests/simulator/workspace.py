"""What a job keeps on a simulated node, and how the bytes that it reads get there."""

import itertools
import struct
from collections import Counter
from types import SimpleNamespace

from master.net.link import NodeLost
from master.net.outcome import Outcome, Signal, together
from master.plan.costs import CHUNK_SECONDS
from master.plan.regions import EMPTY, Region
from master.plan.tasks import Derived, Read, Write, inputs, launches_of
from master.plan.tiles import even_parts, round_up
from master.runtime.memory.swarm import (
    _CHOICES,
    _FAN_OUT,
    _LARGEST_CHUNK,
    _PULLS,
    _SMALLEST_CHUNK,
)
from node.wire import DOWNLOAD, UPLOAD

from .machines import VARIANT


class Array:
    """Has what planners read of a buffer. It is on the master, or if `is_placed`, on all nodes."""

    def __init__(self, nbytes, is_placed=False):
        self.nbytes, self.is_placed = nbytes, is_placed
        self.home = None if is_placed else b""
        self.whole = Region.span(0, nbytes)
        self.swarms = {}  # by region
        self.deliveries = Counter()  # of results, by region

    def missing_from(self, node):
        return 0 if self.is_placed else self.nbytes

    def is_delivered_once(self):
        regions = list(self.deliveries.elements())
        return Region.are_disjoint(regions) and Region.union(regions) == self.whole


class Swarm:
    """Follows runtime/memory/swarm.py: the master sends a chunk once, and nodes pass it on."""

    def __init__(self, nbytes, link_speed):
        size = min(max(int(link_speed * CHUNK_SECONDS), _SMALLEST_CHUNK), _LARGEST_CHUNK)
        self._sizes = [len(part) for part in even_parts(nbytes, -(nbytes // -size), size)]
        self._holders = [[] for _ in self._sizes]
        self._takers = [[] for _ in self._sizes]  # now, from the master
        self._changed = Signal()
        self._serving = Counter()  # by holder and chunk

    async def serve(self, node):
        wanted = [number for number, holders in enumerate(self._holders) if node not in holders]
        under_way = set()

        def untaken():
            return next((n for n in wanted if not alive(self._holders[n] + self._takers[n])), None)

        def best_held():
            held = itertools.islice((n for n in wanted if self._best_holder(n)), _CHOICES)
            return min(held, key=lambda n: self._best_holder(n).relays, default=None)

        async def take(number):
            self._takers[number].append(node)
            try:
                await node.transfer(UPLOAD, self._sizes[number])
            finally:
                self._takers[number].remove(node)
            self._holders[number].append(node)

        async def pull(number):
            holder = self._best_holder(number)
            self._serving[holder, number] += 1
            try:
                await node.relay_from(holder, self._sizes[number])
            except NodeLost:
                if node.lost.done:
                    raise
                wanted.append(number)
            else:
                self._holders[number].append(node)
            finally:
                self._serving[holder, number] -= 1

        async def work(choose, fetch):
            while wanted or under_way:
                if (number := choose()) is None:
                    await self._changed.wait()
                    continue
                wanted.remove(number)
                under_way.add(number)
                try:
                    await fetch(number)
                finally:
                    under_way.remove(number)
                    self._changed.notify()

        await together([work(untaken, take), *(work(best_held, pull) for _ in range(_PULLS))])

    def _best_holder(self, number):
        free = [h for h in alive(self._holders[number]) if self._serving[h, number] < _FAN_OUT]
        return min(free[::-1][:_CHOICES], key=lambda node: node.relays, default=None)


def alive(nodes):
    return [node for node in nodes if not node.lost.done]


class Output:
    """Stands for a draft. It downloads itself, and so leaves the runner nothing to keep."""

    def __init__(self, node, write):
        self._node, self._write = node, write

    async def written(self):
        await self._node.transfer(DOWNLOAD, self._write.nbytes)
        self._write.array.deliveries[self._write.region] += 1
        return EMPTY

    def close(self):
        pass


class Workspace:
    """Follows runtime/execute/workspace.py, for built-in kernels."""

    def __init__(self, node):
        self.device, self.drafts = node, {}
        self.traffic = SimpleNamespace(note_execution=bool)
        self._held, self._derived = set(), set()
        self._arriving = {}

    async def issue(self, step, outputs, queued):
        node, cluster = self.device, self.device.cluster
        step = list(launches_of([step]))
        for argument in (each for launch in step for each in launch.arguments):
            if type(argument) is Read:
                await self._fetch(argument)
            elif type(argument) is Derived and argument not in self._derived:
                await node.lease()
                await self.issue([argument.launch], {}, queued)
                self._derived.add(argument)
            elif type(argument) is Write and argument not in outputs:
                await node.lease()
                outputs[argument] = Output(node, argument)
        await cluster.master.spend(cluster.settings.command)
        queued.append(node.compute(sum(operations(each, cluster.settings) for each in step)))

    def seconds_to_fetch(self, task):
        return (
            sum(read.nbytes for read in filter(self._lacks, self.inputs(task))) / self._link_speed()
        )

    async def fetch_early(self, read):
        await self._fetch(read)
        return True

    def inputs(self, task):
        return inputs(task.steps(self.device.traits), self._derived.__contains__)

    def close(self):
        self._derived.clear()

    def _link_speed(self):
        return self.device.link.pipe.bytes_per_second

    def _lacks(self, read):
        # The only real buffers are small tables, which travel with the launches.
        return type(read.array) is Array and not (read.array.is_placed or read in self._held)

    async def _fetch(self, read):
        while read in self._arriving:
            await self._arriving[read].settled()
        if not self._lacks(read):
            return
        self._arriving[read] = Outcome()
        try:
            await self.device.lease()
            if len(self.device.cluster.nodes) == 1:
                await self.device.transfer(UPLOAD, read.nbytes)
            else:
                swarm = Swarm(read.nbytes, self._link_speed())
                await read.array.swarms.setdefault(read.region, swarm).serve(self.device)
            self._held.add(read)
        finally:
            self._arriving.pop(read).settle()


def operations(launch, settings):
    """The floating-point operations that a launch is worth."""
    if launch.kernel == "pack":
        return settings.packing * launch.arguments[0].nbytes / 4
    if launch.kernel == "forward":
        return struct.unpack("d", launch.arguments[-1])[0]
    m, n, k = (int.from_bytes(each, "little") for each in launch.arguments[4:7])
    rows, columns = VARIANT.tile_multiple
    return 2 * round_up(m, rows) * round_up(n, columns) * k
