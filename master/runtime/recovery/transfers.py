"""The transfers that a replay must run again, because the master does not know their bytes."""

from __future__ import annotations

import numpy as np

from ...net.outcome import Outcome
from ...plan.patterns import ZEROS, Pattern
from ...plan.regions import Region
from ..execute.assign import Pairing, assign, assign_at_once
from ..fleet import Fleet, Scope
from ..memory import moves
from ..memory.buffer import Buffer, Copy
from ..memory.moves import Queued
from ..queue.operation import Operation
from ..tally import Traffic
from . import spool
from .durable import DurableBuffer, durable
from .entries import Computation

_COPY_BYTES_PER_SECOND = 2e9


class BufferCopy(Computation):
    """Copies bytes of one cluster array to another, or within one, where they lie."""

    def __init__(self, pairing: Pairing, fleet: Fleet, scope: Scope) -> None:
        super().__init__("copy", (pairing.source,), (pairing.target,), scope)
        self._pairing, self._fleet = pairing, fleet
        (self._target,) = durable(self.writes)
        self.seconds = pairing.region.nbytes / _COPY_BYTES_PER_SECOND

    def operation(self) -> Operation:
        """A queued operation that makes the copy."""
        return _Copying(self)

    def queue(self, operation: Operation) -> Outcome | None:
        """Queues the copy behind the nodes' work. Does nothing if that would need a wait."""
        target, region, source, origin, _ = self._pairing
        is_zero = any(copy.place is ZEROS and not origin - copy.valid for copy in source.copies)
        if is_zero and (region.nbytes > moves.INLINE_BYTES or region == target.whole):
            return None  # zeros need no block
        queued = assign_at_once(self._pairing, self._fleet, self.scope, operation.tally.traffic)
        if queued is None:
            return None
        if region == target.whole and not target.placement:
            target.follow(source.placement)
        return moves.all_ended(queued)

    async def run(self, operation: Operation, scope: Scope) -> None:
        pairing, traffic = self._pairing, operation.tally.traffic
        if not (ended := self.queue(operation)):
            ended = moves.all_ended(await assign(pairing, self._fleet, scope, traffic, self._keep))
            self._target.consolidate()
            if pairing.region == pairing.target.whole and pairing.source.placement:
                pairing.target.follow(pairing.source.placement)
        if operation.queued:
            operation.issue()
        await ended.settled_despite_cancel(bool)
        await ended.result()

    def spoil(self, error: BaseException) -> None:
        self._target.fail_part(self._pairing.region, error)

    async def _keep(self, staged: Buffer, rest: Region) -> None:
        """Copies the bytes that stay on the master. A pattern takes no memory there either."""
        pairing = self._pairing
        for copy in pairing.source.copies:
            place, part = copy.place, rest & pairing.in_target(copy.valid)
            if part and isinstance(place, Pattern):
                for piece, unit in place.fills(part, pairing.in_source(part).within(copy.layout)):
                    Copy(staged, Pattern.of(unit), staged.whole, piece)
                rest -= part
        if rest:
            contents, origin = spool.zeros(rest.nbytes), pairing.in_source(rest)
            await pairing.source.fill(contents, origin, origin, Traffic())
            Copy(staged, contents, rest, rest)


class _Copying(Operation):
    def __init__(self, copy: BufferCopy) -> None:
        async def run(operation: Operation) -> None:
            await copy.run(operation, copy.scope)

        super().__init__(run, "copy", copy.reads, copy.writes, True, entry=copy, repeat=copy.queue)

    def spoil(self, error: BaseException) -> None:
        if self.entry:
            self.entry.spoil(error)


class SmallRead(Computation):
    """A read that later work does not wait for. If it is lost, the replay makes it.

    Once it has its bytes, replays put those back instead, so it counts as writing its array.
    """

    def __init__(self, buffer: DurableBuffer, region: Region, scope: Scope) -> None:
        super().__init__("read", (buffer,), (buffer,), scope)
        self._buffer, self._region, self.nbytes = buffer, region, region.nbytes
        self.contents = np.empty(region.nbytes, np.uint8)
        self._has_come = False

    def queue(self, traffic: Traffic) -> Outcome | None:
        """Asks the nodes for the bytes. Does nothing if some have failed."""
        if not (holders := self._buffer.holders(self._region)):
            return None
        queued = []
        for copy, part in holders:
            here, there = part.within(self._region), part.within(copy.layout)
            if copy.block:
                reading = moves.queue_read(copy.block, there, self.contents, here, traffic)
                queued.append(Queued(copy.block, reading))
            else:
                copy.read_on_master(self.contents, here, there)
        ended = moves.all_ended(queued)
        ended.when_done(lambda: setattr(self, "_has_come", not ended.error))
        return ended

    async def run(self, operation: Operation, scope: Scope) -> None:
        buffer, region = self._buffer, self._region
        if self._has_come:
            buffer.adopt([Copy(buffer, self.contents, region, region)])
            buffer.consolidate()
        else:
            self.contents, self._has_come = await buffer.read(region, Traffic()), True

    def spoil(self, error: BaseException) -> None:
        """A read that fails harms nothing."""
