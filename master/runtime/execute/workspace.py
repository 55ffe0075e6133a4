"""Binds the buffers that launches name to blocks on one device."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

from ...plan.graphs import compile_step, slot_key
from ...plan.tasks import (
    OUTPUT,
    Derived,
    Port,
    PortedStep,
    Read,
    Scratch,
    Step,
    Task,
    Window,
    Write,
    buffers_of,
    inputs,
)
from ..device import Block, RemoteDevice
from ..executor import BoundGraph, Execution
from ..memory import supply
from ..memory.buffer import Copy
from ..tally import Traffic
from .drafts import Draft


def holds(device: RemoteDevice, argument: Read | Derived) -> bool:
    """Whether the device has these bytes, or this lasting buffer, with nothing to send or make."""
    if isinstance(argument, Read):
        return bool(argument.array.is_current_on(device, argument.region))
    return argument in device.derived and not device.derived[argument].block.error


class DerivedBlock:
    """Owns a derived buffer, which can always be made again."""

    def __init__(self, cache: dict[Derived, DerivedBlock], key: Derived, block: Block) -> None:
        if rival := cache.get(key):  # another job made it meanwhile
            rival.drop()
        self._cache, self._key, self.block = cache, key, block
        cache[key] = self
        block.own(self)
        reads = (each for each in key.sources if isinstance(each, Read))
        self._sources = {read.array for read in reads} if key.lasting else set()
        for buffer in self._sources:
            buffer.dependents[self] = None

    def is_dispensable(self) -> bool:
        return True

    def drop(self) -> None:
        del self._cache[self._key]
        for buffer in self._sources:
            del buffer.dependents[self]
        self.block.own(None)

    def note_failure(self) -> None:
        """A lasting one is made again when it is next needed."""

    async def save(self) -> None:
        """There is nothing to save."""


class Bindings:
    """The blocks of one graph's slots on one device. Those that it reads stay until `close`."""

    def __init__(self, drafts: dict[Any, Draft], in_place: bool = False) -> None:
        """New drafts are added to `drafts`. `in_place`, windows are the arrays' own copies.

        Such copies are not filled, since the graph itself may bring what they lack.
        """
        self.drafts, self.in_place = drafts, in_place
        self.blocks: dict[Hashable, Block] = {}  # by slot key
        self.starts: dict[Window, int] = {}  # of each window's block in its buffer
        self.copies: dict[Read | Window, Copy] = {}
        self.pinned: list[Block] = []

    def hold(self, argument: Any, copy: Copy) -> Block:
        """Binds an argument to a copy, whose block the caller pins."""
        self.copies[argument], self.starts[argument] = copy, copy.layout.start
        self.blocks[argument] = block = copy.on_device
        self.pinned.append(block)
        return block

    def hold_present(self, device: RemoteDevice, argument: Any) -> bool:
        """Binds an argument if the device has a copy that serves. Returns whether it has."""
        copy = isinstance(argument, (Read, Window)) and supply.find(device, argument)
        return bool(copy and self.hold(argument, copy).pin())

    def close(self) -> None:
        while self.pinned:
            self.pinned.pop().unpin()


class Workspace:
    """What one job keeps on one device. Only one `bind` or `issue` may be under way at a time."""

    def __init__(
        self, device: RemoteDevice, traffic: Traffic, label: str, limit: float | None
    ) -> None:
        self.device = device
        self.drafts: dict[Any, Draft] = {}  # those that its tasks share, open until `close`
        self.traffic = traffic
        self._label, self._limit = label, limit
        self._derived: dict[Derived, DerivedBlock] = {}
        self._scratch: dict[Hashable, Block] = {}  # pinned until `close`

    async def bind(self, arguments: list[Any], bindings: Bindings, queued: list[Execution]) -> None:
        """Finds or makes a block for each buffer. Adds to `queued` the launches that derive any."""
        # Scratch comes last, since deriving a buffer may replace it with a larger block.
        for argument in sorted(arguments, key=lambda each: type(each) is Scratch):
            bindings.blocks[slot_key(argument)] = await self._block(argument, bindings, queued)

    async def issue(
        self,
        step: Step,
        outputs: dict[Any, Draft],
        queued: list[Execution],
        output: Block | None = None,
    ) -> None:
        """Binds and queues one step. Adds its runs to `queued`, and its drafts to `outputs`."""
        bindings, arguments = Bindings(outputs), list(buffers_of(step))
        bindings.blocks.update({OUTPUT: output} if output else {})
        passing = list(filter(self._is_passing, arguments))
        try:
            await self.bind(arguments, bindings, queued)
            blocks, is_kept = bindings.blocks, isinstance(step, PortedStep)
            if isinstance(step, PortedStep):
                blocks.update({(Port, n): blocks[step.ports[n]] for n in step.shared.ports})
            graph = compile_step(step, bindings.starts)
            bound = BoundGraph(graph.parts, [self.device], graph.bind([blocks]), {}, is_kept)
            queued.append(bound.run(self._label, [v.value for v in graph.variables], self._limit))
            for argument in passing:  # not sooner, or the next upload would wait for this block
                queued[-1].when_done(bindings.copies[argument].drop_if_spare)
        finally:
            bindings.close()

    def seconds_to_fetch(self, task: Task) -> float:
        missing = 0
        for each in self.inputs(task):
            if isinstance(each, Window):
                missing += each.array.missing_from(self.device, each.frame.needs)
            elif not each.array.is_current_on(self.device, each.region):
                missing += each.nbytes  # working out a panel's overlaps would take too long
        return float(missing / self.device.link.pipe.bytes_per_second)

    async def fetch_early(self, read: Read) -> bool:
        """Brings what a later task reads. Returns False if there is no room to spare for that."""
        if not read.array.is_current_on(self.device, read.region):
            if not self.device.memory.has_to_spare(read.nbytes):
                return False
            (await supply.provide(self.device, read, self.traffic)).on_device.unpin()
        return True

    def close(self, bindings: Bindings | None = None) -> None:
        """Lets go of all its blocks, and of these bindings' too, with their drafts."""
        if bindings:
            bindings.close()
            for draft in bindings.drafts.values():
                draft.close()
        for cached in list(self._derived.values()):
            cached.drop()
        while self.drafts:
            self.drafts.popitem()[1].close()
        while self._scratch:
            self._scratch.popitem()[1].unpin()

    def inputs(self, task: Task) -> Iterable[Read | Window]:
        """What the task takes from arrays, less that for derived buffers which exist."""
        steps = task.steps(self.device.traits)
        return inputs(steps, lambda each: each in self._derived or each in self.device.derived)

    def _is_passing(self, argument: Any) -> bool:
        """Whether the argument's copy is of no use after its step."""
        if isinstance(argument, Read):
            return argument.once and not argument.array.is_current_on(self.device, argument.region)
        is_input = isinstance(argument, Window) and not argument.is_written
        return is_input and argument.array.home is not None and not argument.frame.is_shared

    async def _block(self, argument: Any, bindings: Bindings, queued: list[Execution]) -> Block:
        device, kind = self.device, type(argument)
        if kind is Scratch:
            if (
                argument.name in self._scratch
                and self._scratch[argument.name].nbytes < argument.nbytes
            ):
                self._scratch.pop(argument.name).unpin()
            if argument.name not in self._scratch:
                self._scratch[argument.name] = await device.memory.allocate(argument.nbytes)
            return self._scratch[argument.name]
        if kind is Derived:
            bindings.pinned.append(await self._derive(argument, queued))
            return bindings.pinned[-1]
        if kind is Write:
            if argument not in bindings.drafts:
                bindings.drafts[argument] = await Draft.of_write(device, argument)
            return bindings.drafts[argument].block
        if kind is Window and argument.is_written and not bindings.in_place:
            holder = self.drafts if argument.frame.is_shared else bindings.drafts
            if (view := (argument.array, argument.frame.base)) not in holder:
                holder[view] = await Draft.of_window(device, argument)
            await (draft := holder[view]).extend(argument.frame, self.traffic)
            bindings.starts[argument] = draft.layout.start
            return draft.block
        if bindings.in_place:
            copy = await supply.claim(device, argument)
        else:
            copy = await supply.provide(device, argument, self.traffic)
        return bindings.hold(argument, copy)

    async def _derive(self, buffer: Derived, queued: list[Execution]) -> Block:
        cache: dict[Derived, DerivedBlock] = (
            self.device.derived if buffer.lasting else self._derived
        )
        if (cached := cache.get(buffer)) and not (buffer.lasting and cached.block.error):
            return cached.block.pin()
        block = await self.device.memory.allocate(buffer.nbytes)
        try:
            # Other jobs may come to rely on a lasting one, so it is not this job's to cancel.
            await self.issue([buffer.launch], {}, [] if buffer.lasting else queued, block)
        except BaseException:
            block.unpin()
            raise
        return DerivedBlock(cache, buffer, block).block
