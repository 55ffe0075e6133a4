"""Turns the buffers that launches name into blocks on one device, and queues the launches."""

from __future__ import annotations

from typing import Any

from ..net.outcome import Outcome
from ..plan.tasks import OUTPUT, Derived, Merge, Read, Step, Write
from .device import RemoteDevice, encode_launch
from .memory import Block
from .moves import Traffic


class _Cached:
    """Owns a derived buffer, which can always be made again."""

    def __init__(self, cache: dict[Derived, _Cached], key: Derived, block: Block) -> None:
        self._cache, self._key, self.block = cache, key, block
        cache[key] = block.owner = self

    def is_dispensable(self) -> bool:
        return True

    def drop(self) -> None:
        del self._cache[self._key]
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

    async def issue(self, step: Step, outputs: dict[Any, Block], queued: list[Outcome]) -> None:
        """Adds to `queued` all that it queues, and to `outputs` the pinned blocks it allocates."""
        blocks: dict[Any, Block] = {}
        reads: list[Block] = []
        writes: list[Block] = []
        try:
            for launch in step:
                for buffer in launch.arguments:
                    if buffer is None or type(buffer) is bytes or buffer in blocks:
                        continue
                    if isinstance(buffer, Read):
                        copy = await buffer.array.place_on(
                            self.device, buffer.region, self._traffic
                        )
                        reads.append(blocks.setdefault(buffer, copy.on_device))
                    elif isinstance(buffer, Derived):
                        reads.append(blocks.setdefault(buffer, await self._derive(buffer, queued)))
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
        finally:
            for block in reads:
                block.unpin()

    def close(self) -> None:
        for cached in list(self._derived.values()):
            cached.drop()
        for block in self.merges.values():
            block.unpin()
        self.merges.clear()

    async def _allocate(self, buffer: Any, holder: dict[Any, Block]) -> None:
        array, region = buffer.array, buffer.region
        if isinstance(buffer, Merge):  # its changes will be found by comparing with this
            (await array.place_on(self.device, region, self._traffic)).on_device.unpin()
        block = holder[buffer] = await self.device.memory.allocate(buffer.nbytes)
        if isinstance(buffer, Merge) or buffer.keep:
            await array.fill(block, region, region, self._traffic)

    async def _derive(self, buffer: Derived, queued: list[Outcome]) -> Block:
        if cached := self._derived.get(buffer):
            return cached.block.pin()
        block = await self.device.memory.allocate(buffer.nbytes)
        try:
            await self.issue([buffer.launch], {OUTPUT: block}, queued)
        except BaseException:
            block.unpin()
            raise
        return _Cached(self._derived, buffer, block).block
