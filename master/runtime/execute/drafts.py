"""A device's own copy of what tasks write. It becomes part of the array only at the commit."""

from __future__ import annotations

from typing import NamedTuple

from ...plan.regions import EMPTY, Region
from ...plan.tasks import Frame, Reduction, Window, Write
from ..device import Block, RemoteDevice
from ..memory import moves, supply
from ..memory.buffer import Buffer, Copy
from ..tally import Traffic

_COMPARED_GAP = 4096  # a shorter gap is quicker to compare than to step over


class Result(NamedTuple):
    array: Buffer
    base: int  # tells apart the views of one buffer
    version: Buffer  # holds only what was written
    unit: int  # the size of an element, if other results may claim the same ones
    reductions: dict[Reduction, Region]  # where it holds partial results


class Draft:
    """A block that tasks write in place of an array. It is pinned until `close`."""

    def __init__(
        self,
        array: Buffer,
        block: Block,
        layout: Region,
        room: Region,
        unit: int,
        sure: Region = EMPTY,
        base: int = 0,
    ) -> None:
        self.array, self.block, self.layout, self.room, self.unit = array, block, layout, room, unit
        self.reductions: dict[Reduction, Region] = {}
        self.base = base
        self.sure = sure  # the bytes that are written, whether or not they change
        self._held = self._unsure = EMPTY
        self._original: Copy | None = None

    @classmethod
    async def of_write(cls, device: RemoteDevice, write: Write) -> Draft:
        block = await device.memory.allocate(write.nbytes)
        return cls(write.array, block, write.region, write.region, 0, write.region)

    @classmethod
    async def of_window(cls, device: RemoteDevice, window: Window) -> Draft:
        frame = window.frame
        block = await supply.allocate_frame(device, frame)
        return cls(window.array, block, frame.layout, frame.room, window.unit, base=frame.base)

    async def extend(self, frame: Frame, traffic: Traffic) -> None:
        """Gets ready for one more piece, and keeps what earlier ones wrote."""
        if frame.unsure:
            if not self._original:
                twin = frame._replace(touched=self.room, needs=EMPTY)
                self._original = await supply.claim(self.block.device, Window(self.array, twin, 0))
            await supply.complete(self._original, frame.unsure, traffic)
        await self.array.fill(self.block, self.layout, frame.needs - self._held, traffic)
        for how, part in frame.reductions:
            if fresh := part - self._held:
                moves.fill(self.block, fresh.within(self.layout), how.identity)
                self.reductions[how] = self.reductions.get(how, EMPTY) | fresh
        self._held |= frame.needs | frame.writes
        self.sure |= frame.writes - frame.unsure
        self._unsure |= frame.unsure

    async def written(self) -> Region:
        """The bytes that it has new values for. Call this once its launches have ended."""
        if not (self._original and (unsure := self._unsure - self.sure)):
            return self.sure
        start, original = self.layout.start, self._original
        compared = (unsure.bridged(_COMPARED_GAP) & self.room).shifted(-start)
        distance = start - original.layout.start
        changed = await moves.changes(self.block, compared, original.on_device, distance)
        # Whole elements, so that two devices that change one are seen to collide.
        return self.sure | (changed.shifted(start).widened(self.unit) & unsure)

    def close(self) -> None:
        self.block.unpin()
        if self._original:
            self._original.on_device.unpin()
            if self.array.home is not None:
                self._original.drop_if_spare()
