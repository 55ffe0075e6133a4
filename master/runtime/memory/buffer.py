"""Where the current bytes of an array are."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable

import numpy as np

from ...errors import ClusterError
from ...net.outcome import Outcome
from ...net.pipes import Bytes, SocketPipe
from ...plan.placement import Placement
from ...plan.regions import EMPTY, Region
from ...plan.tasks import ALIGNMENT, Frame
from ..device import RemoteDevice
from ..tally import Traffic
from .blocks import Block, Owner
from .moves import QUEUED_BYTES, ZEROS, Place, move
from .swarm import Swarm

_SWARM_BYTES = 64 << 10  # less is sent again sooner than it could be passed on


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
        self.buffer = buffer
        self.place = place
        self.layout = layout
        self.valid = valid
        self.room = room or layout
        self.block = place if isinstance(place, Block) else None
        self.filling: Outcome | None = None
        buffer.copies.append(self)
        if self.block:
            self.block.owner = self

    @property
    def error(self) -> BaseException | None:
        if self.block:
            return self.block.error
        return self.place if isinstance(self.place, BaseException) else None

    @property
    def on_device(self) -> Block:
        assert self.block
        return self.block

    def drop(self) -> None:
        self.valid = EMPTY
        self.buffer.copies.remove(self)
        for region, swarm in list(self.buffer.swarms.items()):
            swarm.leave(self)
            if not swarm.members:
                del self.buffer.swarms[region]
        if self.block:
            self.block.disown()

    def is_dispensable(self) -> bool:
        return not self._unique()

    def drop_if_spare(self) -> None:
        block = self.on_device
        if block.owner is self and not block.pins and self.is_dispensable():
            self.drop()

    def suits(self, frame: Frame) -> bool:
        layout = self.layout
        is_aligned = layout.start == 0 if frame.is_anchored else layout.start % ALIGNMENT == 0
        # The end is rounded up as a frame's is, for drivers that load 3 lanes as 4.
        is_aligned &= layout.stop % ALIGNMENT == 0 or layout.stop == self.buffer.nbytes
        return is_aligned and len(layout.spans) == 1 and not frame.touched - self.room

    async def complete(self, region: Region, traffic: Traffic) -> None:
        """Makes `region` valid. The caller keeps the block pinned."""
        while self.filling:
            await self.filling.settled()
        if missing := region - self.valid:
            self.filling = filling = Outcome()
            try:
                if swarm := self._swarm(region, missing):
                    await swarm.serve(self, traffic)
                else:
                    await self.buffer.fill(self.on_device, self.layout, missing, traffic)
                self.valid |= missing
            finally:
                self.filling = None
                filling.settle()

    async def save(self) -> None:
        buffer, version, unique = self.buffer, self.buffer.version, self._unique()
        saved = self.error or await buffer.read(unique, Traffic())
        if buffer is self.buffer and buffer.version == version and self.valid:
            Copy(buffer, saved, unique, unique)
            if self.error:
                self.drop()

    def _swarm(self, region: Region, missing: Region) -> Swarm | None:
        """Those who want the same bytes, if it is worth getting them together."""
        buffer, device = self.buffer, self.on_device.device
        pipe = device.link.pipe
        if (
            missing.nbytes < _SWARM_BYTES
            or not isinstance(pipe, SocketPipe)
            or pipe.trunk.links < 2
        ):
            return None
        missing -= buffer.nearby(device)
        is_on_master = any(type(c.place) is np.ndarray and c.valid & missing for c in buffer.copies)
        if missing.nbytes <= (_SWARM_BYTES if is_on_master else QUEUED_BYTES):
            return None
        if region not in buffer.swarms:
            buffer.swarms[region] = Swarm(region, pipe)
        return buffer.swarms[region]

    def _unique(self) -> Region:
        unique = self.valid
        for other in self.buffer.copies:
            if unique and other is not self and not other.error:
                unique -= other.valid
        return unique


class Buffer:
    """An array's bytes. Each is valid in at least one copy, though that copy may have failed."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.whole = Region.span(0, nbytes)
        self.copies: list[Copy] = []
        self.version = 0
        self.dependents: dict[Owner, None] = {}  # made from this version, and dropped with it
        self.swarms: dict[Region, Swarm] = {}  # of this version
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
        """What the copies cover, which is not everything in a store of partial results."""
        return functools.reduce(operator.or_, (copy.valid for copy in self.copies), EMPTY)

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
        """Lets go of a borrowed array now, though the store may linger in a reference cycle."""
        self.clear()
        self.home = np.empty(0, np.uint8)

    def fail(self, error: BaseException) -> None:
        self.clear()
        Copy(self, error, self.whole, self.whole)

    def adopt(self, copies: Iterable[Copy]) -> None:
        """Makes these the only holders of their valid bytes. They come from any store."""
        adopted = {copy: copy.valid for copy in copies}
        for copy in adopted:
            copy.buffer.copies.remove(copy)
            copy.buffer = self
        self.copies += adopted
        self.supersede(adopted)

    def supersede(self, written: dict[Copy, Region]) -> None:
        """These of its copies now hold the next version of these bytes."""
        stale = Region.union(list(written.values()))
        self.note_written(stale)
        for copy in self.copies[:]:
            own = written.get(copy, EMPTY)
            copy.valid = copy.valid | own if own is stale else (copy.valid - stale) | own
            if not copy.valid:
                copy.drop()

    def note_written(self, region: Region) -> None:
        """Starts a new version, in which `region` has changed."""
        self._change()

    def missing_from(self, device: RemoteDevice, region: Region | None = None) -> int:
        """How many bytes would have to travel for the device to hold the region, or all."""
        missing = self.whole if region is None else region
        for copy in self.copies:
            if copy.place is ZEROS or (copy.block and copy.block.device is device):
                missing -= copy.valid
        return missing.nbytes

    def nearby(self, device: RemoteDevice) -> Region:
        """The bytes that the device can have for nothing."""
        zeros = [copy for copy in self.copies if copy.place is ZEROS]
        return Region.union([copy.valid for copy in zeros + self._held_by(device)])

    def raise_if_lost(self) -> None:
        for copy in self.copies:
            if (error := copy.error) and not copy.is_dispensable():
                raise error

    async def read(self, region: Region, traffic: Traffic) -> Bytes:
        packed = np.empty(region.nbytes, np.uint8)
        await self.fill(packed, region, region, traffic)
        return packed

    def current_on(self, device: RemoteDevice, region: Region) -> Copy | None:
        """What `place_on` would return, unpinned, if it would have nothing to do."""
        copy = self._laid_out(device, region)
        return copy if copy and copy.valid.nbytes == region.nbytes else None

    async def place_on(self, device: RemoteDevice, region: Region, traffic: Traffic) -> Copy:
        """A current copy whose layout is `region`, with its block pinned."""
        frame = Frame(region, region, region, region)
        return await self._provide(device, frame, lambda: self._laid_out(device, region), traffic)

    async def expose(self, device: RemoteDevice, frame: Frame, traffic: Traffic) -> Copy:
        """A copy that suits the frame and holds what it needs, with its block pinned."""
        return await self._provide(device, frame, lambda: self.suiting(device, frame), traffic)

    def suiting(self, device: RemoteDevice, frame: Frame) -> Copy | None:
        suited = [
            copy
            for copy in self._held_by(device)
            if copy.suits(frame) and device.memory.affords(copy.room.nbytes, frame.room.nbytes)
        ]
        if len(suited) < 2:
            return suited[0] if suited else None
        # The longest serves the most kernels, so the others fall out of use.
        return min(suited, key=lambda c: ((frame.needs - c.valid).nbytes, -c.room.nbytes))

    async def fill(
        self, target: Block | Bytes, layout: Region, needed: Region, traffic: Traffic
    ) -> None:
        """Brings `needed` into a place that holds `layout`, from the nearest copies."""
        device = target.device if isinstance(target, Block) else None
        while needed:
            before = needed
            # Eviction adds and drops copies while this waits, hence the outer loop.
            for copy in sorted(self.copies, key=lambda copy: _distance(copy, device)):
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
        while self.dependents:
            next(iter(self.dependents)).drop()

    def _held_by(self, device: RemoteDevice) -> list[Copy]:
        return [c for c in self.copies if c.block and c.block.device is device and not c.error]

    def _laid_out(self, device: RemoteDevice, region: Region) -> Copy | None:
        for copy in self._held_by(device):
            if copy.layout == region and copy.room.nbytes == region.nbytes:
                return copy
        return None

    async def _provide(
        self, device: RemoteDevice, frame: Frame, find: Callable[[], Copy | None], traffic: Traffic
    ) -> Copy:
        if copy := find():
            copy.on_device.pin()
        else:
            block = await allocate_frame(device, frame)
            if find():  # another task got there first
                block.unpin()
                return await self._provide(device, frame, find, traffic)
            copy = Copy(self, block, frame.layout, EMPTY, frame.room)
        try:
            await copy.complete(frame.needs, traffic)
        except BaseException:
            copy.on_device.unpin()
            raise
        return copy


async def allocate_frame(device: RemoteDevice, frame: Frame) -> Block:
    backed = None if frame.room == frame.layout else frame.room.within(frame.layout)
    return await device.memory.allocate(frame.layout.nbytes, backed)


def _distance(copy: Copy, device: RemoteDevice | None) -> float:
    if copy.block:
        there = copy.block.device
        return 0 if there is device else 1 + 1 / there.link.pipe.bytes_per_second
    return -1 if copy.place is ZEROS else 1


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
    return True
