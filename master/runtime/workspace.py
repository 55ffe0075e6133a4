"""Turns the buffers that launches name into blocks on one device, and queues the launches."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

from ..net.outcome import Outcome
from ..plan.tasks import OUTPUT, Derived, Merge, Read, Scratch, Step, Write, scratch_sizes
from .device import RemoteDevice, encode_launch
from .memory import Block
from .moves import Traffic
from .store import Copy


class _Cached:
    """Owns a derived buffer, which can always be made again."""

    def __init__(self, cache: dict[Derived, _Cached], key: Derived, block: Block) -> None:
        if rival := cache.get(key):  # another job made it meanwhile
            rival.drop()
        self._cache, self._key, self.block = cache, key, block
        cache[key] = block.owner = self
        reads = (each for each in key.launch.arguments if isinstance(each, Read))
        self._sources = {read.array for read in reads} if key.lasting else set()
        for store in self._sources:
            store.dependents[self] = None

    def is_dispensable(self) -> bool:
        return True

    def drop(self) -> None:
        del self._cache[self._key]
        for store in self._sources:
            del store.dependents[self]
        self.block.disown()

    async def save(self) -> None:
        """There is nothing to save."""


class Workspace:
    """What one job keeps on one device. Only one `issue` may be under way at a time."""

    def __init__(
        self, device: RemoteDevice, traffic: Traffic, label: str, limit: float | None
    ) -> None:
        self.device = device
        self.merges: dict[Any, Block] = {}  # pinned until `close`
        self._traffic = traffic
        self._label = f"{label} on {device.name}"
        self._limit = limit
        self._derived: dict[Derived, _Cached] = {}
        self._scratch: dict[Hashable, Block] = {}  # pinned until `close`

    async def issue(self, step: Step, outputs: dict[Any, Block], queued: list[Outcome]) -> None:
        """Adds to `queued` all that it queues, and to `outputs` the pinned blocks it allocates."""
        blocks: dict[Any, Block] = {}
        reads: list[Block] = []
        writes: list[Block] = []
        passing: list[Copy] = []
        try:
            await self._grow_scratch(step)
            for launch in step:
                for buffer in launch.arguments:
                    if buffer is None or type(buffer) is bytes or buffer in blocks:
                        continue
                    if isinstance(buffer, Read):
                        reads.append(blocks.setdefault(buffer, await self._read(buffer, passing)))
                    elif isinstance(buffer, Derived):
                        reads.append(blocks.setdefault(buffer, await self._derive(buffer, queued)))
                    elif isinstance(buffer, Scratch):
                        writes.append(blocks.setdefault(buffer, self._scratch[buffer.name]))
                    elif isinstance(buffer, (Write, Merge)) or buffer is OUTPUT:
                        holder = self.merges if isinstance(buffer, Merge) else outputs
                        if buffer not in holder:
                            await self._allocate(buffer, holder)
                        writes.append(blocks.setdefault(buffer, holder[buffer]))
            commands = [
                (
                    "launch",
                    self.device.program(launch.source),
                    *encode_launch(launch, lambda buffer: blocks[buffer].reference),
                )
                for launch in step
            ]
            queued.append(self.device.compute(commands, reads, writes, self._label, self._limit))
            for copy in passing:  # not sooner, or the next upload would wait for this block
                queued[-1].when_done(functools.partial(_drop_if_spare, copy))
        finally:
            for block in reads:
                block.unpin()

    def close(self) -> None:
        for cached in list(self._derived.values()):
            cached.drop()
        for held in self.merges, self._scratch:
            while held:
                held.popitem()[1].unpin()

    async def _grow_scratch(self, step: Step) -> None:
        for name, nbytes in scratch_sizes(step).items():
            if name in self._scratch and self._scratch[name].nbytes < nbytes:
                self._scratch.pop(name).unpin()
            if name not in self._scratch:
                self._scratch[name] = await self.device.memory.allocate(nbytes)

    async def _read(self, buffer: Read, passing: list[Copy]) -> Block:
        is_passing = buffer.once and not buffer.array.current_on(self.device, buffer.region)
        copy = await buffer.array.place_on(self.device, buffer.region, self._traffic)
        if is_passing:
            passing.append(copy)
        block: Block = copy.on_device
        return block

    async def _allocate(self, buffer: Any, holder: dict[Any, Block]) -> None:
        array, region = buffer.array, buffer.region
        if isinstance(buffer, Merge):  # its changes will be found by comparing with this
            (await array.place_on(self.device, region, self._traffic)).on_device.unpin()
        block = holder[buffer] = await self.device.memory.allocate(buffer.nbytes)
        if isinstance(buffer, Merge) or buffer.keep:
            await array.fill(block, region, region, self._traffic)

    async def _derive(self, buffer: Derived, queued: list[Outcome]) -> Block:
        cache: dict[Derived, _Cached] = self.device.derived if buffer.lasting else self._derived
        if (cached := cache.get(buffer)) and not (buffer.lasting and cached.block.error):
            return cached.block.pin()
        block = await self.device.memory.allocate(buffer.nbytes)
        try:
            # Other jobs may come to rely on a lasting one, so it is not this job's to cancel.
            await self.issue([buffer.launch], {OUTPUT: block}, [] if buffer.lasting else queued)
        except BaseException:
            block.unpin()
            raise
        return _Cached(cache, buffer, block).block


def _drop_if_spare(copy: Copy) -> None:
    if copy.valid and not copy.on_device.pins and copy.is_dispensable():
        copy.drop()
