"""Writes, reads, copies and fills the bytes of cluster arrays.

Each function returns an operation that is yet to be submitted. Regions count from the array's own
start, and their bytes are taken in order. The caller's memory is in use until the operation ends.
"""

from __future__ import annotations

from typing import Any, Protocol

from ..errors import ClusterError
from ..net.outcome import Outcome, together
from ..net.pipes import Bytes, copy_aside
from ..plan.patterns import ZEROS, Pattern
from ..plan.regions import Region
from ..runtime.context import Context
from ..runtime.execute.assign import Pairing, assign, assign_at_once
from ..runtime.memory.buffer import Buffer, Copy
from ..runtime.memory.moves import INLINE_BYTES, QUEUED_BYTES, Queued, all_ended
from ..runtime.queue.operation import Operation
from ..runtime.recovery import spool
from ..runtime.recovery.durable import DurableBuffer
from ..runtime.recovery.entries import Patch
from ..runtime.recovery.transfers import BufferCopy, SmallRead
from ..runtime.recycler import Recycler

MAX_PATTERN_BYTES = 128

_DONE = Outcome()
_DONE.settle()


class BufferView(Protocol):
    """What this module needs of a cluster array."""

    _context: Context
    _start: int

    @property
    def nbytes(self) -> int: ...

    def _buffer_for(self, context: Context) -> DurableBuffer: ...


def write(array: BufferView, region: Region, contents: Bytes, queued: bool = True) -> Operation:
    """Gives the region these bytes. If that fails, the array is as it was.

    With several devices, a queued write leaves on the master the bytes that no device holds yet,
    until a launch shows where they are needed.
    """
    _check_length(region, len(contents), "the contents have")
    return _Writing(array, region, contents, "write", queued)


def fill(array: BufferView, region: Region, pattern: bytes) -> Operation:
    """Repeats the pattern through the region's bytes. If that fails, the array is as it was."""
    if not 1 <= len(pattern) <= MAX_PATTERN_BYTES:
        raise ValueError(f"a pattern has 1 to {MAX_PATTERN_BYTES} bytes, not {len(pattern)}")
    return _Writing(array, region, Pattern.of(bytes(pattern)), "fill", queued=True)


def read(array: BufferView, region: Region, into: Bytes, queued: bool = True) -> Operation:
    """Fetches the region's bytes."""
    _check_length(region, len(into), "the memory for it has")
    return _Fetching(array, region, into, queued)


def copy(
    source: BufferView, source_region: Region, target: BufferView, target_region: Region
) -> Operation:
    """Copies bytes where they lie. If that fails, only the target's region gets the error."""
    _check_length(target_region, source_region.nbytes, "the source's region has")
    context = target._context
    pairing = Pairing(
        *_locate(target, target_region, context), *_locate(source, source_region, context)
    )
    if pairing.source is pairing.target and pairing.origin & pairing.region:
        raise ValueError("the regions of a copy overlap")
    return BufferCopy(pairing, context.fleet, context.lasting_scope).operation()


async def write_now(array: BufferView, region: Region, contents: Bytes) -> None:
    """Does a blocking `write`, from within an operation that writes the array."""
    writing = _Writing(array, region, contents, "write", queued=False)
    try:
        if not writing.at_once(writing):
            await writing.perform(writing)
    finally:
        writing.clear()


def _check_length(region: Region, nbytes: int, what: str) -> None:
    if nbytes != region.nbytes:
        raise ValueError(f"the region has {region.nbytes} bytes, but {what} {nbytes}")


def _locate(array: BufferView, region: Region, context: Context) -> tuple[DurableBuffer, Region]:
    """The array's buffer, and the region within that."""
    if region.start < 0 or region.stop > array.nbytes:
        raise ValueError(f"bytes {region.start} to {region.stop} are outside {array.nbytes} bytes")
    return array._buffer_for(context), region.shifted(array._start)


def _forget_frames(error: BaseException) -> None:
    """Drops a traceback that refers to the caller's memory, since buffers may keep the error."""
    if isinstance(error, ClusterError):
        error.__traceback__ = None


class _RegionOperation(Operation):
    """An operation on a region of one buffer."""

    _context: Context
    _buffer: DurableBuffer
    _region: Region

    def clear(self) -> None:
        super().clear()
        for name in "_context", "_buffer":  # which would keep the cluster open, and memory in use
            vars(self).pop(name, None)


class _Writing(_RegionOperation):
    """Gives bytes values that the master knows, so the journal needs only those."""

    def __init__(
        self, array: BufferView, region: Region, contents: Bytes | Pattern, label: str, queued: bool
    ) -> None:
        self._context, self._contents = array._context, contents
        self._buffer, self._region = _locate(array, region, self._context)
        super().__init__(self.perform, label, (), (self._buffer,), queued, repeat=self.at_once)

    def at_once(self, _: Operation) -> Outcome | None:
        """Does all the work, if none of it needs a wait."""
        buffer, region, contents = self._buffer, self._region, self._contents
        if not region:
            return _DONE
        if contents is ZEROS:  # taking a few bytes out of a block would make launches plan again
            may_queue = region.nbytes <= INLINE_BYTES and region.nbytes < buffer.nbytes
        else:
            may_queue = self._is_fill or region.nbytes < QUEUED_BYTES
        context, queued = self._context, None
        if may_queue:
            pairing, traffic = self._pairing(), self.tally.traffic
            queued = assign_at_once(pairing, context.fleet, context.lasting_scope, traffic)
            pairing.source.clear()
        if queued is None:
            if contents is not ZEROS:
                return None
            buffer.put(region, ZEROS)
        kept = contents if isinstance(contents, Pattern) else contents.copy()
        context.journal.record_patch(Patch(buffer, region, kept))
        return self._end_of(queued or [])

    async def perform(self, _: Operation) -> None:
        """Does the work, while the journal's copy is being made."""
        context, region, pairing = self._context, self._region, self._pairing()
        if isinstance(self._contents, Pattern):
            (saving := Outcome()).settle(self._contents)
        else:
            saving = spool.start_duplicating(self._contents, context.fleet.journal_memory)

        async def keep(staged: Buffer, rest: Region) -> None:
            kept = await saving.result()
            if rest:
                Copy(staged, kept, region, rest)

        try:
            scope, traffic = context.lasting_scope, self.tally.traffic
            queued = await assign(pairing, context.fleet, scope, traffic, keep)
        except BaseException as error:
            await saving.settled_despite_cancel(bool)
            _forget_frames(error)
            raise
        finally:
            pairing.source.clear()
        self._buffer.consolidate()
        context.journal.record_patch(Patch(self._buffer, region, saving.value))
        if not (ended := self._end_of(queued)).done:
            self.issue()
            await ended.settled_despite_cancel(bool)

    def spoil(self, error: BaseException) -> None:
        """Leaves the buffer alone, since a write that fails changes nothing."""

    def conclude(self, value: Any, error: BaseException | None) -> None:
        self._contents = ZEROS  # the caller may reuse its memory from now on
        super().conclude(value, error)

    @property
    def _is_fill(self) -> bool:
        return isinstance(self._contents, Pattern)

    def _pairing(self) -> Pairing:
        source, region = Buffer(self._buffer.nbytes), self._region
        Copy(source, self._contents, region, region)
        return Pairing(self._buffer, region, source, region, is_lazy=self.queued)

    def _end_of(self, queued: list[Queued]) -> Outcome:
        """When the operation ends: at once, unless it is a long fill or a device is far behind.

        Either way it succeeds, since the journal has its bytes.
        """
        is_long = self._is_fill and self._region.nbytes > INLINE_BYTES
        behind = [block.device.note_write(outcome) for block, outcome in queued]
        if not (queued and (is_long or any(behind))):
            return _DONE
        all_ended(queued).when_done((ended := Outcome()).settle)
        return ended


class _Fetching(_RegionOperation):
    """Fetches bytes, and logs those that nodes computed, so that no replay can contradict them."""

    def __init__(self, array: BufferView, region: Region, into: Bytes, queued: bool) -> None:
        self._context, self._into = array._context, into
        self._buffer, self._region = _locate(array, region, self._context)
        self._small: SmallRead | None = None
        reads = (self._buffer,)
        super().__init__(self._perform, "read", reads, (), queued, True, repeat=self._queue)

    def conclude(self, value: Any, error: BaseException | None) -> None:
        if not self.done:
            if self._small and not error:
                self._into[:] = self._small.contents
            del self._into
            self._small = None
        super().conclude(value, error)

    def _queue(self, _: Operation) -> Outcome | None:
        """Queues a small read behind the nodes' work, so that later work need not wait for it."""
        buffer, region = self._buffer, self._region
        if region.nbytes > INLINE_BYTES or not region & buffer.unsaved:
            return None
        small = SmallRead(buffer, region, self._context.lasting_scope)
        if outcome := small.queue(self.tally.traffic):
            self.entry = self._small = small
        return outcome

    async def _perform(self, _: Operation) -> None:
        buffer, region, traffic = self._buffer, self._region, self.tally.traffic
        try:
            parts = [part for _, part in buffer.holders(region) or ()] or [region]
            await together(buffer.fill(self._into, region, part, traffic) for part in parts)
            if news := region & buffer.unsaved:
                kept = await _kept(self._into, region, news, self._context.fleet.journal_memory)
                self._context.journal.record_patch(Patch(buffer, news, kept))
        except BaseException as error:
            _forget_frames(error)
            raise


async def _kept(packed: Bytes, region: Region, part: Region, recycler: Recycler) -> Bytes:
    """The journal's own copy of part of what was read."""
    if part == region:
        saving = spool.start_duplicating(packed, recycler)
        await saving.settled_despite_cancel(bool)
        kept: Bytes = await saving.result()
    else:
        kept = spool.zeros(part.nbytes)
        await copy_aside(kept, Region.span(0, part.nbytes), packed, part.within(region))
    return kept
