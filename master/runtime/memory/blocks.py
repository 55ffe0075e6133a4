"""A device's memory, as the master manages it: leases, a pool of spare ones, and eviction."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Mapping
from typing import TYPE_CHECKING, NamedTuple, Protocol

from node import wire
from node.arena import whole_pages

from ...errors import ClusterError
from ...net.outcome import Outcome, Signal
from ...plan.regions import Region

if TYPE_CHECKING:
    from ..device import RemoteDevice

# Fresh shared memory costs several times more to fill than reused memory, so spares are kept.
_SPARE_BYTES = 512 << 20
_SPARE_SECONDS = 20
_OTHERS_YIELD_SECONDS = 3 * wire.HEARTBEAT_SECONDS  # for other masters to drop their spares
_OWN_WORK_SECONDS = 60
_PREPARE_BYTES = 256 << 10
_CONCURRENT_JOBS = 2  # one computing and one getting ready; more would only hold memory


class OutOfMemory(ClusterError):
    def __init__(self, device: RemoteDevice, room: int) -> None:
        super().__init__(f"{device.name} is out of memory: others leave it {room} bytes")
        self.device, self.room = device, room


def pages_of(region: Region, page: int) -> int:
    """How many bytes a sparse block that is backed at `region` is charged."""
    return max(region.widened(page).nbytes, page)


class Owner(Protocol):
    def is_dispensable(self) -> bool:
        """Whether dropping the block would lose nothing."""

    def drop(self) -> None:
        """Disowns the block."""

    async def save(self) -> None:
        """Makes the block dispensable, by copying it to the master."""


class Arrivals(NamedTuple):
    """Parts of a block that are queued to come from other nodes, and its state before them."""

    load: Outcome  # of the last part
    written: Outcome | None
    last_use: Outcome | None
    regions: tuple[Region, ...]


class Block:
    """A buffer on a device. It is spare again once it has neither an owner nor pins."""

    __slots__ = (
        "arrivals",
        "device",
        "id",
        "is_sparse",
        "last_use",
        "nbytes",
        "owner",
        "pins",
        "size",
        "transfers",
        "unstored",
        "written",
    )

    def __init__(self, device: RemoteDevice, number: int, size: int, is_sparse: bool) -> None:
        self.device = device
        self.id = number
        self.size = self.nbytes = size  # what it is charged, and what it holds
        self.is_sparse = is_sparse
        self.pins = 0
        self.owner: Owner | None = None
        self.last_use: Outcome | None = None  # the device runs commands in order
        self.written: Outcome | None = None
        self.unstored = False  # the device's own memory is newer than the node's
        # Unfinished transfers with other nodes, whose end `last_use` does not imply.
        self.transfers: dict[Outcome, Region] = {}
        self.arrivals: Arrivals | None = None

    @property
    def reference(self) -> tuple[int, int]:
        return self.id, self.nbytes

    @property
    def error(self) -> BaseException | None:
        """Why the contents cannot be used, if they cannot."""
        if self.written and self.written.error:
            return self.written.error
        loss = self.device.loss
        if loss and self.unstored and self.written and self.written.ticket < loss._ticket:
            return loss
        return self.device.link.ended.error

    def pin(self) -> Block:
        self.pins += 1
        self.device.memory.touch(self)
        return self

    def unpin(self) -> None:
        self.pins -= 1
        if not self.pins:
            self.device.memory.notice_idle(self)

    def disown(self) -> None:
        self.owner = None
        if not self.pins:
            self.device.memory.notice_idle(self)


class Memory:
    def __init__(self, device: RemoteDevice, capacity: int) -> None:
        self.capacity = capacity
        self.page: int = device.link.description["page"]
        self._device = device
        self._leased = self._spare_bytes = self._reserved = 0
        self._in_use: dict[Block, None] = {}  # least recently used first
        self._spares: dict[int, dict[Block, float]] = {}  # by size, with the time it fell spare
        self._jobs = asyncio.Semaphore(_CONCURRENT_JOBS)
        self._changed = Signal()
        self._patient_until = -float("inf")
        self._sparse_release: Outcome | None = None  # the latest

    @property
    def unused(self) -> int:
        """What could be allocated now without evicting anything."""
        room = min(self.capacity - self._leased, self._device.link.free_memory)
        return room + self._spare_bytes

    async def reserve(self, nbytes: int) -> None:
        """Admits a job that will pin up to `nbytes`, so that jobs cannot starve each other."""
        await self._jobs.acquire()
        try:
            while self._reserved and self._reserved + nbytes > self.capacity:
                await self._changed.wait()
        except asyncio.CancelledError:
            self._jobs.release()
            raise
        self._reserved += nbytes

    def unreserve(self, nbytes: int) -> None:
        self._reserved -= nbytes
        self._jobs.release()
        self._changed.notify()

    def has_to_spare(self, nbytes: int) -> bool:
        return self._reserved + 2 * nbytes <= self.unused

    def affords(self, nbytes: int, reserved: int) -> bool:
        """Whether a job may pin a block of `nbytes` where it has reserved only so much."""
        fits_if_all_do = nbytes * self._reserved <= reserved * self.capacity
        return nbytes <= reserved or fits_if_all_do or self._reserved <= self.unused

    async def allocate(self, nbytes: int, backed: Region | None = None) -> Block:
        """Returns a pinned block.

        If only the offsets in `backed` will ever be read or written, a device that shares the
        node's memory is charged only for their pages. Any other is charged for all.
        """
        size = extent = whole_pages(nbytes, self.page)
        if backed is not None and self._device.traits.shares_host_memory:
            size = min(pages_of(backed, self.page), extent)
        block = await self._obtain(size, extent)
        block.nbytes, block.written, block.unstored = nbytes, None, False
        return block

    def touch(self, block: Block) -> None:
        self._in_use.pop(block, None)
        self._in_use[block] = None

    def notice_idle(self, block: Block) -> None:
        if not block.owner:
            self._in_use.pop(block, None)
            self._spares.setdefault(block.size, {})[block] = time.monotonic()
            self._spare_bytes += block.size
            if block.is_sparse:  # another user would touch other pages
                self._sparse_release = self._release([block])
        self._changed.notify()

    def release_stale_spares(self) -> None:
        """Not during a job, whose later tasks may want them however long it takes."""
        if self._reserved:
            return
        cutoff = time.monotonic() - _SPARE_SECONDS
        groups = self._spares.values()
        self._release([block for group in groups for block, at in group.items() if at < cutoff])

    def yield_to_others(self) -> None:
        """The node refused someone memory. Unless that may have been us, gives up all caches."""
        if not self._reserved:
            for block in list(self._in_use):
                if not block.pins and block.owner and block.owner.is_dispensable():
                    block.owner.drop()
            self._release(self._oldest_spares(self._spare_bytes))

    async def _obtain(self, size: int, extent: int) -> Block:
        started = time.monotonic()
        while size < extent or not self._spares.get(size):
            refused = False
            if self._leased + size <= self.capacity:
                self._release(self._oldest_spares(min(self._spare_bytes - _SPARE_BYTES, size)))
                if leased := await self._lease(size, extent):
                    return leased
                refused = True
                if size == extent and self._spares.get(size):
                    break
            now = time.monotonic()
            if refused and now > self._patient_until + 10 * _OTHERS_YIELD_SECONDS:
                self._patient_until = now + _OTHERS_YIELD_SECONDS
            if await self._make_room(size, may_spill=not refused or now > self._patient_until):
                continue
            if now - started > (2 * _OTHERS_YIELD_SECONDS if refused else _OWN_WORK_SECONDS):
                room = self._leased + self._device.link.free_memory
                raise OutOfMemory(self._device, min(room, self.capacity))
            await self._changed.wait(0.1)
        block = next(iter(self._spares[size]))
        self._take_spare(block)
        return block.pin()

    async def _lease(self, size: int, extent: int) -> Block | None:
        """A pinned block, or None if the node refuses."""

        def take() -> Block | None:
            if outcome.value is None:
                self._leased -= size
                return None
            return Block(self._device, outcome.value, size, size < extent).pin()

        def give_up() -> None:
            if block := take():
                block.unpin()

        self._leased += size
        outcome = self._device.link.ask(wire.LEASE, extent, size)
        try:
            await outcome.result()
        except BaseException:
            outcome.when_done(give_up)
            raise
        block = take()
        if block and size == extent >= _PREPARE_BYTES and self._device.traits.shares_host_memory:
            self._device.run([("prepare", block.reference)])  # while its bytes are on their way
        return block

    async def _make_room(self, size: int, may_spill: bool) -> bool:
        released = self._sparse_release
        if not released or released.done:
            released = self._release(self._oldest_spares(size))
        if released:
            await released.result()
            return True
        owners = [block.owner for block in self._in_use if block.owner and not block.pins]
        if victim := next((owner for owner in owners if owner.is_dispensable()), None):
            victim.drop()
        elif owners and may_spill:
            await owners[0].save()
        else:
            return False
        return True

    def _oldest_spares(self, nbytes: int) -> list[Block]:
        chosen: list[Block] = []
        if nbytes > 0:
            spares = [entry for group in self._spares.values() for entry in group.items()]
            for block, _ in sorted(spares, key=lambda entry: entry[1]):
                if nbytes > 0:
                    chosen.append(block)
                    nbytes -= block.size
        return chosen

    def _take_spare(self, block: Block) -> None:
        self._spare_bytes -= block.size
        del self._spares[block.size][block]
        if not self._spares[block.size]:
            del self._spares[block.size]

    def _release(self, blocks: list[Block]) -> Outcome | None:
        if not blocks:
            return None
        link = self._device.link
        for block in blocks:
            self._take_spare(block)
            link.pipe.forget(block.id)

        def account() -> None:
            self._leased -= sum(block.size for block in blocks)
            self._changed.notify()

        outcome = link.ask(wire.RELEASE, self._device.index, [block.id for block in blocks])
        outcome.when_done(account)
        return outcome


@contextlib.asynccontextmanager
async def reservation(needs: Mapping[Memory, int]) -> AsyncIterator[None]:
    with contextlib.ExitStack() as held:
        # In one order, or two jobs might each hold what the other waits for.
        for memory in sorted(needs, key=id):
            await memory.reserve(needs[memory])
            held.callback(memory.unreserve, needs[memory])
        yield
