"""A device's memory, as the master manages it: leases, a pool of spare ones, and eviction."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from typing import Any, Generic, Protocol, TypeVar

from node import wire
from node.arena import whole_pages

from ..errors import ClusterError
from ..net.link import Link, next_ticket
from ..net.outcome import Outcome, Signal, together
from ..plan.regions import Region

L = TypeVar("L", bound="Lease")

# Fresh shared memory costs several times more to fill than reused memory, so spares are kept.
_SPARE_BYTES = 512 << 20
_SPARE_SECONDS = 20
_OTHERS_YIELD_SECONDS = 3 * wire.HEARTBEAT_SECONDS  # for other masters to drop their spares
_OWN_WORK_SECONDS = 60
_CONCURRENT_JOBS = 2  # one computing and one getting ready; more would only hold memory


class OutOfMemory(ClusterError):
    def __init__(self, memory: Memory[Any], node: str, room: int) -> None:
        super().__init__(f"{node} is out of memory: others leave it {room} bytes")
        self.memory, self.room = memory, room


def pages_of(region: Region, page: int) -> int:
    """How many bytes a sparse block that is backed at `region` is charged."""
    return max(region.widened(page).nbytes, page)


class Owner(Protocol):
    def is_dispensable(self) -> bool:
        """Whether dropping the block would lose nothing."""

    def drop(self) -> None:
        """Disowns the block."""

    def note_failure(self) -> None:
        """Learns that the block's contents have failed."""

    async def save(self) -> None:
        """Makes the block dispensable, by copying it to the master."""


class Lease:
    """A buffer on a node. It is spare again once it has neither an owner nor pins."""

    __slots__ = (
        "failure",
        "id",
        "is_sparse",
        "last_use",
        "memory",
        "nbytes",
        "owner",
        "pinned_at",
        "pins",
        "reference",
        "size",
        "transfers",
        "unstored",
        "written",
    )

    def __init__(self, memory: Memory[Any], number: int, size: int, is_sparse: bool) -> None:
        self.memory, self.id, self.is_sparse = memory, number, is_sparse
        self.size = size  # what it is charged
        self.pins = self.pinned_at = 0
        self.owner: Owner | None = None
        self.last_use: Outcome | None = None  # the device runs commands in order
        self.transfers: set[Outcome] = set()  # unfinished moves, which no later use follows
        self.renew(size)

    @staticmethod
    def note_run(
        run: Outcome, used: Iterable[Lease], written: Iterable[Lease], unstored: Iterable[Lease]
    ) -> None:
        """Notes a run in all the leases that it uses, at far less cost than a call for each."""
        for lease in used:
            lease.last_use = run
        for lease in written:
            lease.written = run
        for lease in unstored:
            lease.unstored = True

    def renew(self, nbytes: int) -> None:
        """Gives it a new life, with `nbytes` that nothing has written."""
        self.nbytes = nbytes
        self.written: Outcome | None = None
        self.failure: ClusterError | None = None  # of a step that was to write it
        self.note_stored()

    def spoil(self, ticket: int, error: ClusterError) -> None:
        """Notes that a run failed to write it, unless it has had a new life since."""
        if ticket > self.reference[2] and not self.failure:
            self.failure = error
            if self.owner:
                self.owner.note_failure()

    def note_stored(self) -> None:
        """Notes that the node's memory holds all its contents, whatever happened to it before."""
        self.unstored = False  # whether the device's own memory is newer than the node's
        self.reference = self.id, self.nbytes, next_ticket()

    def pin(self: L) -> L:
        """Keeps it from being evicted or reused until `unpin`."""
        self.pins += 1
        self.pinned_at = next_ticket()
        return self

    def unpin(self) -> None:
        self.pins -= 1
        if not self.pins:
            self.memory.notice_idle(self)

    def pin_until(self, transfer: Outcome) -> None:
        """Keeps it pinned while a move to or from another device is under way."""
        self.pin().transfers.add(transfer)
        transfer.when_done(lambda: self.transfers.remove(transfer))
        transfer.when_done(self.unpin)

    def own(self, owner: Owner | None) -> None:
        """Gives it an owner, which is asked to let go when memory is short, or takes that away."""
        self.owner = owner
        if not (owner or self.pins):
            self.memory.notice_idle(self)


class Memory(Generic[L]):
    """Leases one device's memory, keeps spares, and evicts."""

    def __init__(
        self,
        link: Link,
        index: int,
        capacity: int,
        may_be_sparse: bool,
        make: Callable[[int, int, bool], L],
    ) -> None:
        """`make` takes a new lease's id, its size and whether it is sparse."""
        self.capacity = capacity
        self.page: int = link.description["page"]
        self._link, self._index, self._make = link, index, make
        self._may_be_sparse = may_be_sparse
        self._leased = self._spare_bytes = self._reserved = 0
        self._in_use: set[L] = set()
        self._spares: dict[int, dict[L, float]] = {}  # by size, with the time it fell spare
        self._jobs = asyncio.Semaphore(_CONCURRENT_JOBS)
        self._changed = Signal()
        self._patient_until = -float("inf")
        self._sparse_release: Outcome | None = None  # the latest
        self._last_release: Outcome | None = None
        self.on_node: list[Memory[L]] = [self]  # itself, and the others on its node's budget

    @property
    def unused(self) -> int:
        """What could be allocated now without evicting anything."""
        room = min(self.capacity - self._leased, self._link.free_memory)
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

    async def allocate(self, nbytes: int, backed: Region | None = None) -> L:
        """Returns a pinned block.

        If only the offsets in `backed` will ever be read or written, a device that shares the
        node's memory is charged only for their pages. Any other is charged for all.
        """
        size = extent = whole_pages(nbytes, self.page)
        if backed is not None and self._may_be_sparse:
            size = min(pages_of(backed, self.page), extent)
        block = await self._obtain(size, extent)
        block.renew(nbytes)
        return block

    async def stock(self, nbytes: int, count: int) -> None:
        """Makes sure of so many spare blocks of this size, if that evicts nothing."""
        if self.has_to_spare(count * whole_pages(nbytes, self.page)):
            with contextlib.ExitStack() as held, contextlib.suppress(ClusterError):

                async def hold() -> None:
                    held.callback((await self.allocate(nbytes)).unpin)

                await together(hold() for _ in range(count))

    def take_spare(self, nbytes: int) -> L | None:
        """A pinned block, if one can be had without asking the node."""
        if not (spares := self._spares.get(whole_pages(nbytes, self.page))):
            return None
        # The node need not set up a block again that keeps its length.
        block = next((each for each in spares if each.nbytes == nbytes), None) or next(iter(spares))
        self._take_spare(block)
        self._in_use.add(block)
        block.renew(nbytes)
        return block.pin()

    def notice_idle(self, block: L) -> None:
        if not block.owner:
            self._in_use.discard(block)
            self._spares.setdefault(block.size, {})[block] = time.monotonic()
            self._spare_bytes += block.size
            if block.is_sparse:  # another user would touch other pages
                self._sparse_release = self._release([block])
        self._changed.notify()

    def release_stale_spares(self) -> None:
        """Gives old spares back to the node, unless a job is running, which may yet want them."""
        if self._reserved:
            return
        cutoff = time.monotonic() - _SPARE_SECONDS
        groups = self._spares.values()
        self._release([block for group in groups for block, at in group.items() if at < cutoff])

    def yield_to_others(self) -> None:
        """Gives up all caches, as the node refused someone memory, unless that may have been us."""
        if not self._reserved:
            for block in list(self._in_use):
                if not block.pins and block.owner and block.owner.is_dispensable():
                    block.owner.drop()
            self._release(self._oldest_spares(self._spare_bytes))

    async def _obtain(self, size: int, extent: int) -> L:
        started = time.monotonic()
        while size < extent or not self._spares.get(size):
            refused = False
            if self._leased + size <= self.capacity:
                if await self._make_room_on_node(size):
                    continue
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
                room = self._leased + self._link.free_memory
                raise OutOfMemory(self, self._link.name, min(room, self.capacity))
            await self._changed.wait(0.1)
        block = self.take_spare(size)
        assert block
        return block

    async def _lease(self, size: int, extent: int) -> L | None:
        """A pinned block, or None if the node refuses."""

        def take() -> L | None:
            if outcome.value is None:
                self._leased -= size
                return None
            self._in_use.add(block := self._make(outcome.value, size, size < extent))
            return block.pin()

        def give_up() -> None:
            if block := take():
                block.unpin()

        self._leased += size
        outcome = self._link.ask(wire.LEASE, extent, size, self._index)
        try:
            await outcome.result()
        except BaseException:
            outcome.when_done(give_up)
            raise
        return take()

    async def _make_room_on_node(self, size: int) -> bool:
        """Frees a spare or a cache if this master's devices fill the node. Returns whether it did.

        The node would refuse otherwise, and then they would give up all their caches.
        """
        if sum(memory._leased for memory in self.on_node) + size <= self._link.memory:
            return False
        for memory in self.on_node:
            if await memory._await_release(memory._last_release, size):
                return True
        return _drop_a_cache(_owners(block for memory in self.on_node for block in memory._in_use))

    async def _make_room(self, size: int, may_spill: bool) -> bool:
        if await self._await_release(self._sparse_release, size):
            return True
        if _drop_a_cache(owners := _owners(self._in_use)):
            return True
        if not (owners and may_spill):
            return False
        await owners[0].save()
        return True

    async def _await_release(self, released: Outcome | None, size: int) -> bool:
        """Waits for that release, or else for one of spares. Returns whether there was either."""
        if not released or released.done:
            released = self._release(self._oldest_spares(size))
        if released:
            await released.result()
        return bool(released)

    def _oldest_spares(self, nbytes: int) -> list[L]:
        chosen: list[L] = []
        if nbytes > 0:
            spares = [entry for group in self._spares.values() for entry in group.items()]
            for block, _ in sorted(spares, key=lambda entry: entry[1]):
                if nbytes > 0:
                    chosen.append(block)
                    nbytes -= block.size
        return chosen

    def _take_spare(self, block: L) -> None:
        self._spare_bytes -= block.size
        del self._spares[block.size][block]
        if not self._spares[block.size]:
            del self._spares[block.size]

    def _release(self, blocks: list[L]) -> Outcome | None:
        if not blocks:
            return None
        for block in blocks:
            self._take_spare(block)
            self._link.pipe.forget(block.id)

        def account() -> None:
            self._leased -= sum(block.size for block in blocks)
            self._changed.notify()

        outcome = self._link.ask(wire.RELEASE, self._index, [block.id for block in blocks])
        outcome.when_done(account)
        self._last_release = outcome
        return outcome


def _owners(blocks: Iterable[Lease]) -> list[Owner]:
    """The owners of the blocks that are not pinned, in the order in which they give them up."""
    return [x.owner for x in sorted(blocks, key=_last_needed) if x.owner and not x.pins]


def _drop_a_cache(owners: Iterable[Owner]) -> bool:
    if victim := next((owner for owner in owners if owner.is_dispensable()), None):
        victim.drop()
    return bool(victim)


def _last_needed(lease: Lease) -> int:
    return max(lease.pinned_at, lease.last_use.ticket if lease.last_use else 0)


@contextlib.asynccontextmanager
async def reservation(needs: Mapping[Memory[Any], int]) -> AsyncIterator[None]:
    """Reserves so many bytes of each device's memory meanwhile."""
    with contextlib.ExitStack() as held:
        # In one order, or two jobs might each hold what the other waits for.
        for memory in sorted(needs, key=id):
            await memory.reserve(needs[memory])
            held.callback(memory.unreserve, needs[memory])
        yield
