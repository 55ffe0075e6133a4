"""Brings one large region to several nodes, which pass its chunks on to each other.

Each node takes from the source only chunks that no other has or is getting. So the source sends
every byte once, and all the links work at the same time.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator

from node import wire

from ...errors import ClusterError
from ...net.outcome import Signal, together
from ...net.pipes import SocketPipe
from ...plan.costs import CHUNK_SECONDS
from ...plan.regions import Region
from ..tally import Traffic
from . import moves
from .buffer import Copy

_SMALLEST_CHUNK, _LARGEST_CHUNK = 256 << 10, 16 << 20
_PULLS = 2  # from other nodes at once, to hide the master's part in each
_FAN_OUT = 2  # nodes that get a chunk from one holder at once; the rest get it sooner from those
_CHOICES = 8  # of chunks, and of holders for each
_TOO_SLOW = 0.3  # a node with so much slower a link than another's would hold that one up


class Swarm:
    def __init__(self, region: Region, pipe: SocketPipe) -> None:
        size = int(pipe.bytes_per_second * CHUNK_SECONDS)
        size = min(max(size, _SMALLEST_CHUNK), _LARGEST_CHUNK)
        self.region, self.trunk = region, pipe.trunk
        self.chunks = list(region.pieces(size, wire.MAX_SPANS))
        edges = list(itertools.accumulate((chunk.nbytes for chunk in self.chunks), initial=0))
        self._packed = list(map(Region.span, edges, edges[1:]))
        self.members: set[Copy] = set()
        self.filling: set[Copy] = set()
        self.holders: list[dict[Copy, None]] = [{} for _ in self.chunks]
        self.takers: list[set[Copy]] = [set() for _ in self.chunks]  # now, from the source
        self.passing: Counter[tuple[Copy, int]] = Counter()  # now, by holder and chunk
        self.changed = Signal()

    async def serve(self, copy: Copy, traffic: Traffic) -> None:
        """Fills a copy, which then serves others until it leaves. The caller keeps it pinned."""
        self.members.add(copy)
        self.filling.add(copy)
        member = _Downloader(self, copy, traffic)
        try:
            await together([member.take(), *(member.pull() for _ in range(_PULLS))])
        finally:
            self.filling.discard(copy)
            self.changed.notify()

    def place_in(self, copy: Copy, number: int) -> Region:
        is_packed = copy.layout == self.region
        return self._packed[number] if is_packed else self.chunks[number].within(copy.layout)

    def leave(self, copy: Copy) -> bool:
        """Forgets a copy that was dropped. Returns whether any member is left."""
        self.members.discard(copy)
        for holders in self.holders:
            holders.pop(copy, None)
        return bool(self.members)


class _Downloader:
    def __init__(self, swarm: Swarm, copy: Copy, traffic: Traffic) -> None:
        self._swarm, self._copy, self._traffic = swarm, copy, traffic
        self._block = copy.on_device
        self._shunned: set[Copy] = set()
        self._wanted: dict[int, None] = {}
        self._under_way = 0
        nearby = copy.buffer.nearby(self._block.device) & swarm.region
        self._nearby = [n for n, chunk in enumerate(swarm.chunks) if nearby and not chunk - nearby]
        for number, chunk in enumerate(swarm.chunks):
            if chunk - copy.valid:
                self._wanted[number] = None
            else:
                swarm.holders[number][copy] = None

    async def take(self) -> None:
        swarm, copy = self._swarm, self._copy

        def untaken() -> Iterator[int]:
            # First, as others may be waiting for what only this device has.
            yield from (number for number in self._nearby if number in self._wanted)
            faster = [
                c for c in swarm.filling if _speed(copy) < _TOO_SLOW * _speed(c) and _is_free(c)
            ]
            for number in () if any(map(self._can_serve, faster)) else self._wanted:
                if not any(map(self._can_serve, (*swarm.holders[number], *swarm.takers[number]))):
                    yield number

        while (number := await self._claim(lambda: next(untaken(), None))) is not None:
            if _is_free(copy):
                swarm.takers[number].add(copy)
            try:
                missing = swarm.chunks[number] - copy.valid
                await copy.buffer.fill(self._block, copy.layout, missing, self._traffic)
            finally:
                swarm.takers[number].discard(copy)
            self._settle(number, has_come=True)

    async def pull(self) -> None:
        def offers() -> Iterator[tuple[float, int]]:
            for number in self._wanted:
                if holder := self._best_holder(number):
                    yield _delay(holder), number

        def choose() -> int | None:
            return min(itertools.islice(offers(), _CHOICES), default=(0, None))[1]

        while (number := await self._claim(choose)) is not None:
            holder = self._best_holder(number)
            assert holder
            to, origin = (self._swarm.place_in(each, number) for each in (self._copy, holder))
            source = holder.on_device.pin()
            source.device.link.relays += 1
            self._swarm.passing[holder, number] += 1
            try:
                has_come = await moves.hand_on(
                    self._block, to, source, origin, self._traffic, may_queue=False
                )
            except ClusterError:
                if not holder.error:
                    raise
                has_come = False
            finally:
                source.device.link.relays -= 1
                self._swarm.passing[holder, number] -= 1
                source.unpin()
                self._swarm.trunk.relays += 1
            if has_come:
                self._traffic.note_moved(self._copy.buffer, to.nbytes)
            else:
                self._shunned.add(holder)
            self._settle(number, has_come)

    async def _claim(self, choose: Callable[[], int | None]) -> int | None:
        """None once the copy is complete."""
        while self._wanted or self._under_way:
            if (number := choose()) is not None:
                del self._wanted[number]
                self._under_way += 1
                return number
            await self._swarm.changed.wait()
        return None

    def _settle(self, number: int, has_come: bool) -> None:
        self._under_way -= 1
        if has_come:
            self._swarm.holders[number][self._copy] = None
        else:
            self._wanted[number] = None
        self._swarm.changed.notify()

    def _best_holder(self, number: int) -> Copy | None:
        able = filter(self._can_serve, reversed(self._swarm.holders[number]))
        free = (holder for holder in able if self._swarm.passing[holder, number] < _FAN_OUT)
        return min(itertools.islice(free, _CHOICES), key=_delay, default=None)

    def _can_serve(self, other: Copy) -> bool:
        theirs, ours = other.on_device.device, self._block.device
        return not (other.error or other in self._shunned or theirs is ours) and moves.reaches(
            theirs, ours
        )


def _is_free(copy: Copy) -> bool:
    """Others must not come to wait for a kernel that holds up this block."""
    last_use = copy.on_device.last_use
    return not last_use or last_use.done


def _speed(copy: Copy) -> float:
    return copy.on_device.device.link.pipe.bytes_per_second


def _delay(holder: Copy) -> float:
    return (1 + holder.on_device.device.link.relays) / _speed(holder)
