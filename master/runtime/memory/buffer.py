"""Where the current bytes of an array are."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from node import wire

from ...errors import ClusterError, KernelError
from ...net.outcome import Outcome
from ...net.pipes import Bytes
from ...plan.patterns import ZEROS, Pattern
from ...plan.placement import Placement
from ...plan.regions import EMPTY, Region
from ...plan.summaries import Column, Summary
from ...plan.tasks import ALIGNMENT, Frame
from ..device import Block, RemoteDevice
from ..losses import is_loss
from ..pool import Owner
from ..tally import Traffic
from .moves import Place, move, move_on_master, travels
from .residence import Change, Residence, residence_of

_generations = itertools.count()


class Copy:
    """A place that holds `layout` packed, of which `valid` is current.

    A sparse block has memory only for `room`.
    """

    def __init__(
        self,
        buffer: Buffer,
        place: Place | BaseException,
        layout: Region,
        valid: Region,
        room: Region | None = None,
    ) -> None:
        self.place = place
        self.layout = layout
        self._valid = valid
        self.room = room or layout
        self.block = place if isinstance(place, Block) else None
        self.filling: Outcome | None = None
        self.assignment: Outcome | None = None  # the latest write, copy or fill into its block
        self.buffer = buffer
        buffer.enter(self)
        if self.block:
            self.block.own(self)

    @property
    def valid(self) -> Region:
        return self._valid

    @valid.setter
    def valid(self, region: Region) -> None:
        if region is not self._valid:
            self._valid = region
            self.buffer.forget_residence()

    @property
    def error(self) -> BaseException | None:
        if self.block:
            return self.block.error
        return self.place if isinstance(self.place, BaseException) else None

    @property
    def on_device(self) -> Block:
        assert self.block
        return self.block

    def add(self, region: Region) -> None:
        """Counts more of its bytes as current."""
        self.valid |= region

    @contextlib.contextmanager
    def receiving(self, region: Region) -> Iterator[None]:
        """Marks it as being filled meanwhile, and adds the region if that succeeds."""
        self.filling = filling = Outcome()
        try:
            yield
            self.add(region)
        finally:
            self.filling = None
            filling.settle()

    def move_to(self, buffer: Buffer) -> None:
        self.buffer.leave(self)
        self.buffer = buffer
        buffer.enter(self)

    def drop(self) -> None:
        self._valid = EMPTY
        self.buffer.leave(self)
        if self.block:
            self.block.own(None)

    def note_failure(self) -> None:
        block = self.on_device
        if self.assignment and not self.assignment.done and not is_loss(block.failure):
            # The failure holds for only some of its bytes, and a replay will find out which.
            block.failure = KernelError.of_failure(str(block.failure), wire.LOST, 0)
        self.buffer.forget_residence()

    def read_on_master(self, memory: Bytes, here: Region, there: Region) -> None:
        """Copies bytes at `there` in its place, which is not on a device, to `here` in memory."""
        assert isinstance(self.place, (np.ndarray, Pattern))
        move_on_master(memory, here, self.place, there)

    def is_dispensable(self) -> bool:
        return not self.unique()

    def drop_if_spare(self) -> None:
        block = self.on_device
        if block.owner is self and not block.pins and self.is_dispensable():
            self.drop()

    def suits(self, frame: Frame) -> bool:
        """Whether a kernel can be given its block for a window with this frame."""
        layout, start = self.layout, self.layout.start - frame.base
        if start < 0:  # the kernel gets a sub-buffer, on the boundary that its driver demands
            is_aligned = start % self.on_device.device.alignment == 0
        else:
            is_aligned = start == 0 if frame.is_anchored else start % ALIGNMENT == 0
        # The end is rounded up as a frame's is, for drivers that load 3 lanes as 4.
        is_aligned &= (
            layout.stop - frame.base
        ) % ALIGNMENT == 0 or layout.stop >= frame.layout.stop
        return is_aligned and len(layout.spans) == 1 and not frame.touched - self.room

    async def save(self) -> None:
        buffer, version, unique = self.buffer, self.buffer.version, self.unique()
        saved = self.error or await buffer.read(unique, Traffic())
        if buffer is self.buffer and buffer.version == version and self.valid:
            Copy(buffer, saved, unique, unique)
            if self.error:
                self.drop()

    def unique(self) -> Region:
        """Its valid bytes that no other sound copy holds."""
        unique = self.valid
        for other in self.buffer.copies:
            if unique and other is not self and not other.error:
                unique -= other.valid
        return unique


class Buffer:
    """Untyped bytes, and the copies of them. Each is valid in some copy, which may have failed."""

    carried = 0  # the bytes that the user has read and written, since a job last used it

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.whole = Region.span(0, nbytes)
        self.copies: list[Copy] = []
        self.version = 0
        self.generation = 0  # changes with the list of copies, and is no other buffer's
        self._residence: Residence | None = None
        self.dependents: dict[Owner, None] = {}  # made from this version, and dropped with it
        self.summaries: dict[Column, Summary] = {}  # of this version
        self.swarms: dict[Region, Any] = {}  # that spread parts of this version
        self.home: Bytes | None = None  # a NumPy array's memory, where writes must end up
        self.is_result = False  # `home` is new, so nobody sees it until the job has succeeded
        self.placement: Placement[RemoteDevice] | None = None

    @classmethod
    def borrow(cls, array: np.ndarray, is_result: bool = False) -> Buffer:
        """Stands for a C-contiguous NumPy array during one blocking call."""
        buffer = cls(array.nbytes)
        buffer.home = np.asarray(array).reshape(-1).view(np.uint8)
        buffer.is_result = is_result
        Copy(buffer, buffer.home, buffer.whole, buffer.whole)
        return buffer

    @classmethod
    def zeros(cls, nbytes: int) -> Buffer:
        buffer = cls(nbytes)
        Copy(buffer, ZEROS, buffer.whole, buffer.whole)
        return buffer

    @property
    def valid(self) -> Region:
        """What the copies cover, which is not everything in a buffer of partial results."""
        return functools.reduce(operator.or_, (copy.valid for copy in self.copies), EMPTY)

    @property
    def residence(self) -> Residence:
        self._residence = self._residence or residence_of(self.nbytes, self.copies)
        return self._residence

    def forget_residence(self) -> None:
        self._residence = None

    def enter(self, copy: Copy) -> None:
        self.copies.append(copy)
        self.generation, self._residence = next(_generations), None

    def leave(self, copy: Copy) -> None:
        self.copies.remove(copy)
        self.generation, self._residence = next(_generations), None
        if self.swarms:
            self.swarms = {part: swarm for part, swarm in self.swarms.items() if swarm.leave(copy)}

    def apply(self, change: Change, blocks: Sequence[Any]) -> None:
        """Takes on what a graph has left, without any region arithmetic."""
        if change.written:
            self.note_written(change.written)
        for copy, valid in zip(self.copies, change.valid):
            copy._valid = valid
        for number in change.dropped:
            self.copies[number].drop()
        for number, *regions in change.added:
            Copy(self, blocks[number], *regions)
        self._residence = change.residence

    def follow(self, placement: Placement[RemoteDevice] | None) -> None:
        """Has launches on it divided as they are on the other arrays that have this placement."""
        self.placement = placement

    def clear(self) -> None:
        self._change()
        for copy in self.copies[:]:
            copy.drop()

    def lend(self, home: Bytes) -> None:
        """Borrows memory anew, for a job that runs again."""
        self.clear()
        self.home = home
        Copy(self, home, self.whole, self.whole)

    def give_back(self) -> None:
        """Lets go of a borrowed array now, though the buffer may linger in a reference cycle."""
        self.clear()
        self.home = np.empty(0, np.uint8)

    def fail(self, error: BaseException) -> None:
        self.clear()
        Copy(self, error, self.whole, self.whole)

    def adopt(self, copies: Iterable[Copy]) -> None:
        """Makes these the only holders of their valid bytes. They come from any store."""
        adopted = {copy: copy.valid for copy in copies}
        for copy in adopted:
            copy.move_to(self)
        self.supersede(adopted)

    def supersede(self, written: dict[Copy, Region]) -> Region:
        """Has these of its copies hold the next version of these bytes. Returns all those bytes."""
        stale = Region.union(list(written.values()))
        self.note_written(stale)
        for copy in self.copies[:]:
            own = written.get(copy, EMPTY)
            copy.valid = copy.valid | own if own is stale else (copy.valid - stale) | own
            if not copy.valid:
                copy.drop()
        return stale

    def note_written(self, region: Region) -> None:
        """Starts a new version, in which `region` has changed."""
        self._change()

    def missing_from(self, device: RemoteDevice, region: Region | None = None) -> int:
        """How many bytes would have to travel for the device to hold the region, or all."""
        missing = self.whole if region is None else region
        for copy in self.copies:
            if type(copy.place) is Pattern or (copy.block and copy.block.device is device):
                missing -= copy.valid
        return missing.nbytes

    def only_on_master(self, region: Region) -> int:
        """How many of the region's bytes would have to travel for any device to hold them."""
        for copy in self.copies:
            if type(copy.place) is Pattern or (copy.block and not copy.error):
                region -= copy.valid
        return region.nbytes

    def nearby(self, device: RemoteDevice) -> Region:
        """The bytes that the device can have for nothing."""
        patterns = [copy for copy in self.copies if type(copy.place) is Pattern]
        return Region.union([copy.valid for copy in patterns + self.held_by(device)])

    def raise_if_lost(self, region: Region | None = None) -> None:
        """Raises the error of any bytes that have failed, in the region or else anywhere."""
        for copy in self.copies:
            if (error := copy.error) and copy.unique() & (self.whole if region is None else region):
                raise error

    def holders(self, region: Region) -> list[tuple[Copy, Region]] | None:
        """The copies that the master gets each part from at least cost. None if some has failed."""
        found = []
        for copy in self.nearest_first(None):
            if (part := region & copy.valid) and not copy.error:
                found.append((copy, part))
                region -= part
        return None if region else found

    async def read(self, region: Region, traffic: Traffic) -> Bytes:
        packed = np.empty(region.nbytes, np.uint8)
        await self.fill(packed, region, region, traffic)
        return packed

    def is_current_on(self, device: RemoteDevice, region: Region) -> bool:
        """Whether the device holds just this region, packed and current."""
        copy = self.laid_out(device, region)
        return bool(copy and copy.valid.nbytes == region.nbytes)

    def suiting(self, device: RemoteDevice, frame: Frame) -> Copy | None:
        """The device's best copy for a window with this frame, if any will do."""
        suited = [
            copy
            for copy in self.held_by(device)
            if copy.suits(frame) and device.memory.affords(copy.room.nbytes, frame.room.nbytes)
        ]
        if len(suited) < 2:
            return suited[0] if suited else None
        # The longest serves the most kernels, so the others fall out of use.
        return min(suited, key=lambda c: ((frame.needs - c.valid).nbytes, -c.room.nbytes))

    def nearest_first(self, device: RemoteDevice | None) -> list[Copy]:
        """Its copies, by what their bytes cost the device, or with None the master."""
        return sorted(self.copies, key=lambda copy: _distance(copy, device))

    async def fill(
        self, target: Block | Bytes, layout: Region, needed: Region, traffic: Traffic
    ) -> None:
        """Brings `needed` into a place that holds `layout`, from the nearest copies."""
        device = target.device if isinstance(target, Block) else None
        while needed:
            before = needed
            # Eviction adds and drops copies while this waits, hence the outer loop.
            for copy in self.nearest_first(device):
                part = needed & copy.valid
                if part and not copy.error and await _supply(copy, part, target, layout, traffic):
                    needed -= part
            if needed is before:
                failed = (copy.error for copy in self.copies if needed & copy.valid)
                if error := next(failed, ClusterError("the array was freed")):
                    raise error

    def _change(self) -> None:
        self.version += 1
        self.swarms.clear()
        self.summaries.clear()
        while self.dependents:
            next(iter(self.dependents)).drop()

    def held_by(self, device: RemoteDevice) -> list[Copy]:
        """Its sound copies on the device."""
        return [c for c in self.copies if c.block and c.block.device is device and not c.error]

    def laid_out(self, device: RemoteDevice, region: Region) -> Copy | None:
        """The device's copy whose layout is this region, if it has one."""
        for copy in self.held_by(device):
            if copy.layout == region and copy.room.nbytes == region.nbytes:
                return copy
        return None


def _distance(copy: Copy, device: RemoteDevice | None) -> float:
    if copy.block:
        there = copy.block.device
        return 0 if there is device else 1 + 1 / there.link.pipe.bytes_per_second
    return -1 if type(copy.place) is Pattern else 1


async def _supply(
    copy: Copy, part: Region, target: Block | Bytes, layout: Region, traffic: Traffic
) -> bool:
    """Returns False if the copy turns out to have failed."""
    assert not isinstance(copy.place, BaseException)
    if copy.block:
        copy.block.pin()
    try:
        await move(target, part.within(layout), copy.place, part.within(copy.layout), traffic)
    except ClusterError:
        if not copy.error:
            raise
        return False
    finally:
        if copy.block:
            copy.block.unpin()
    if travels(target, copy.place):
        traffic.note_moved(copy.buffer, part.nbytes)
    return True
