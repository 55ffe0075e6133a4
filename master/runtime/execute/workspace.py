"""Turns the buffers that launches name into blocks on one device, and queues the launches."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

from ...net.outcome import Outcome
from ...plan.tasks import (
    OUTPUT,
    Derived,
    Read,
    Scratch,
    Step,
    Task,
    Window,
    Write,
    inputs,
    scratch_sizes,
)
from ..device import RemoteDevice, encode_launch
from ..memory.blocks import Block
from ..memory.buffer import Buffer, Copy
from ..tally import Traffic
from .drafts import Draft


class _Cached:
    """Owns a derived buffer, which can always be made again."""

    def __init__(self, cache: dict[Derived, _Cached], key: Derived, block: Block) -> None:
        if rival := cache.get(key):  # another job made it meanwhile
            rival.drop()
        self._cache, self._key, self.block = cache, key, block
        cache[key] = block.owner = self
        reads = (each for each in key.launch.arguments if isinstance(each, Read))
        self._sources = {read.array for read in reads} if key.lasting else set()
        for buffer in self._sources:
            buffer.dependents[self] = None

    def is_dispensable(self) -> bool:
        return True

    def drop(self) -> None:
        del self._cache[self._key]
        for buffer in self._sources:
            del buffer.dependents[self]
        self.block.disown()

    async def save(self) -> None:
        """There is nothing to save."""


class Workspace:
    """What one job keeps on one device. Only one `issue` may be under way at a time."""

    def __init__(
        self, device: RemoteDevice, traffic: Traffic, label: str, limit: float | None
    ) -> None:
        self.device = device
        self.drafts: dict[Buffer, Draft] = {}  # those that its tasks share, open until `close`
        self.traffic = traffic
        self._label = f"{label} on {device.name}"
        self._limit = limit
        self._derived: dict[Derived, _Cached] = {}
        self._scratch: dict[Hashable, Block] = {}  # pinned until `close`

    async def issue(
        self,
        step: Step,
        outputs: dict[Any, Draft],
        queued: list[Outcome],
        output: Block | None = None,
    ) -> None:
        """Adds to `queued` all that it queues, and to `outputs` the task's own open drafts."""
        blocks: dict[Any, Block] = {}
        starts: dict[Window, int] = {}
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
                    elif isinstance(buffer, Write):
                        if buffer not in outputs:
                            outputs[buffer] = await Draft.of_write(self.device, buffer)
                        writes.append(blocks.setdefault(buffer, outputs[buffer].block))
                    elif isinstance(buffer, Window) and buffer.frame.writes:
                        draft = await self._draft(buffer, outputs)
                        writes.append(blocks.setdefault(buffer, draft.block))
                        starts[buffer] = draft.layout.start
                    elif isinstance(buffer, Window):
                        copy = await self._look_through(buffer, passing)
                        reads.append(blocks.setdefault(buffer, copy.on_device))
                        starts[buffer] = copy.layout.start
                    elif buffer is OUTPUT:
                        assert output
                        writes.append(blocks.setdefault(buffer, output))
            commands = [
                (
                    "launch",
                    self.device.program(launch.source),
                    *encode_launch(launch, lambda buffer: blocks[buffer].reference, starts),
                )
                for launch in step
            ]
            queued.append(self.device.compute(commands, reads, writes, self._label, self._limit))
            for copy in passing:  # not sooner, or the next upload would wait for this block
                queued[-1].when_done(copy.drop_if_spare)
        finally:
            for block in reads:
                block.unpin()

    def seconds_to_fetch(self, task: Task) -> float:
        missing = 0
        for each in self._inputs(task):
            if isinstance(each, Window):
                missing += each.array.missing_from(self.device, each.frame.needs)
            elif not each.array.current_on(self.device, each.region):
                missing += each.nbytes  # working out a panel's overlaps would take too long
        return float(missing / self.device.link.pipe.bytes_per_second)

    async def fetch_early(self, task: Task) -> bool:
        """Brings what a later task reads. Returns False if there is no room to spare for that."""
        for read in self._inputs(task):
            if isinstance(read, Read) and not read.array.current_on(self.device, read.region):
                if not self.device.memory.has_to_spare(read.nbytes):
                    return False
                copy = await read.array.place_on(self.device, read.region, self.traffic)
                copy.on_device.unpin()
        return True

    def close(self) -> None:
        for cached in list(self._derived.values()):
            cached.drop()
        while self.drafts:
            self.drafts.popitem()[1].close()
        while self._scratch:
            self._scratch.popitem()[1].unpin()

    def _inputs(self, task: Task) -> Iterable[Read | Window]:
        steps = task.steps(self.device.traits)
        return inputs(steps, lambda each: each in self._derived or each in self.device.derived)

    async def _grow_scratch(self, step: Step) -> None:
        for name, nbytes in scratch_sizes(step).items():
            if name in self._scratch and self._scratch[name].nbytes < nbytes:
                self._scratch.pop(name).unpin()
            if name not in self._scratch:
                self._scratch[name] = await self.device.memory.allocate(nbytes)

    async def _read(self, buffer: Read, passing: list[Copy]) -> Block:
        is_passing = buffer.once and not buffer.array.current_on(self.device, buffer.region)
        copy = await buffer.array.place_on(self.device, buffer.region, self.traffic)
        if is_passing:
            passing.append(copy)
        block: Block = copy.on_device
        return block

    async def _look_through(self, window: Window, passing: list[Copy]) -> Copy:
        copy: Copy = await window.array.expose(self.device, window.frame, self.traffic)
        if window.array.home is not None and not window.frame.is_shared:
            passing.append(copy)
        return copy

    async def _draft(self, window: Window, outputs: dict[Any, Draft]) -> Draft:
        holder = self.drafts if window.frame.is_shared else outputs
        if window.array not in holder:
            holder[window.array] = await Draft.of_window(self.device, window)
        await holder[window.array].extend(window.frame, self.traffic)
        return holder[window.array]

    async def _derive(self, buffer: Derived, queued: list[Outcome]) -> Block:
        cache: dict[Derived, _Cached] = self.device.derived if buffer.lasting else self._derived
        if (cached := cache.get(buffer)) and not (buffer.lasting and cached.block.error):
            return cached.block.pin()
        block = await self.device.memory.allocate(buffer.nbytes)
        try:
            # Other jobs may come to rely on a lasting one, so it is not this job's to cancel.
            await self.issue([buffer.launch], {}, [] if buffer.lasting else queued, block)
        except BaseException:
            block.unpin()
            raise
        return _Cached(cache, buffer, block).block
