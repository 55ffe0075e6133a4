"""Gives part of a cluster array new contents, and decides on which devices they will lie."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from operator import attrgetter
from typing import NamedTuple

from ...errors import ClusterError
from ...net.link import NodeLost
from ...net.outcome import together
from ...plan.graphs import Command, copy_commands
from ...plan.patterns import ZEROS, Pattern
from ...plan.regions import EMPTY, Region
from ...plan.tasks import Read
from ..device import RemoteDevice
from ..fleet import Fleet, Scope
from ..memory import moves, supply
from ..memory.buffer import Buffer, Copy
from ..memory.moves import INLINE_BYTES, QUEUED_BYTES, Queued
from ..pool import OutOfMemory, reservation
from ..tally import Traffic

# A launch's graph can move so small a buffer on from any device, at less cost than a new plan.
_SMALL_BUFFER = 64 << 10

_valid, _room = attrgetter("valid"), attrgetter("room")


class Pairing(NamedTuple):
    """The bytes at `region` of the target, each paired in order with one at `origin` of a source.

    If it `is_lazy`, bytes that are not on a device go to one only if it is clear which.
    """

    target: Buffer
    region: Region
    source: Buffer
    origin: Region
    is_lazy: bool = True

    def in_source(self, part: Region) -> Region:
        """The source's bytes for part of the region."""
        return _paired(part, self.region, self.origin)

    def in_target(self, part: Region) -> Region:
        """The target's bytes for those of the source that are in `part`."""
        return _paired(part & self.origin, self.origin, self.region)


def _paired(part: Region, whole: Region, other: Region) -> Region:
    if not part or whole is other:
        return part
    return other if part.nbytes == whole.nbytes else other.select(part.within(whole))


def assign_at_once(
    pairing: Pairing, fleet: Fleet, scope: Scope, traffic: Traffic
) -> list[Queued] | None:
    """Queues the bytes behind the nodes' work, into the blocks that hold the old ones.

    A buffer that has no block yet takes spare ones. Does nothing, and returns None, if some byte
    has no block or cannot be queued for it.
    """
    target, region = pairing[:2]
    if region != target.whole or any(copy.block for copy in target.copies):
        return _assign_in_place(pairing, traffic, is_placed=False)
    made = []
    for device, pieces in _Placer(pairing, region, fleet.within(scope)).place().items():
        for piece in pieces:
            if block := device.memory.take_spare(piece.nbytes):
                made.append(Copy(target, block, piece, EMPTY))
                block.unpin()
    if (queued := _assign_in_place(pairing, traffic, is_placed=True)) is None:
        for copy in made:
            copy.drop()
    return queued


def _assign_in_place(pairing: Pairing, traffic: Traffic, is_placed: bool) -> list[Queued] | None:
    """The target `is_placed` if its blocks were made for these bytes."""
    target, missing = pairing.target, pairing.region
    homes = [copy for copy in target.copies if copy.block and not copy.error]
    if any(copy.filling for copy in homes):
        return None
    written: dict[Copy, Region] = {}
    plan: list[tuple[Copy, Region, Copy]] = []
    # Every copy that holds a byte gets it, so that launches find the buffer as it was.
    for claim in _valid, _room:
        for home in homes:
            if wanted := (pairing.region if claim is _valid else missing) & claim(home):
                for source, part in _at_hand(pairing, wanted, home, is_placed or claim is _valid):
                    plan.append((home, part, source))
                    written[home] = written.get(home, EMPTY) | part
                    missing -= part
        if not missing:
            break
    else:
        return None
    commands: dict[Copy, list[Command]] = {home: [] for home in written}
    for home, part, source in plan:
        to, origin = part.within(home.layout), pairing.in_source(part).within(source.layout)
        assert not isinstance(source.place, BaseException)
        commands[home] += moves.commands(home.on_device, to, source.place, origin, traffic)
    queued = []
    for home, part in written.items():
        block = home.on_device
        if not home.valid - part:  # so that it inherits no failure from the work before it
            block.renew(block.nbytes)
        home.assignment = block.device.run_in_turn(commands[home])
        queued.append(Queued(block, home.assignment))
    target.supersede(written)
    return queued


def _at_hand(
    pairing: Pairing, wanted: Region, home: Copy, is_home: bool
) -> list[tuple[Copy, Region]]:
    """The source's copies that a command on the home's device can take parts of `wanted` from."""
    device, found = home.on_device.device, []
    for source in pairing.source.nearest_first(device):
        if source.error or not (part := wanted & pairing.in_target(source.valid)):
            continue
        if source.block:
            is_at_hand = source.block.device is device
        else:  # mere room does not show that launches will want many bytes there
            is_at_hand = part.nbytes <= INLINE_BYTES or (is_home and type(source.place) is Pattern)
        if is_at_hand:
            found.append((source, part))
            if not (wanted := wanted - part):
                break
    return found


async def assign(
    pairing: Pairing,
    fleet: Fleet,
    scope: Scope,
    traffic: Traffic,
    keep: Callable[[Buffer, Region], Awaitable[None]],
) -> list[Queued]:
    """Brings the bytes to new blocks, which then replace the old. Failing changes nothing.

    `keep` is awaited once they have moved. It gives a buffer copies, on the master, of the
    bytes that went to no device, if there are any.
    """
    target, region = pairing[:2]
    staged = Buffer(target.nbytes)
    try:
        devices = await _stage_all(staged, pairing, fleet, scope, traffic)
        await keep(staged, region - staged.valid)
        pieces = [copy for copy in staged.copies if copy.block]
        target.adopt(staged.copies[:])
    finally:
        staged.clear()
    blocks = [piece.on_device for piece in pieces]
    queued = [Queued(block, block.written) for block in blocks if block.written]
    if region != target.whole:
        may_take_all = not pairing.is_lazy or _has_plain_home(target, devices)
        with contextlib.suppress(ClusterError, asyncio.CancelledError):  # too late to fail
            for piece in pieces:
                queued += await _absorb(piece, may_take_all, traffic)
    return queued


async def _stage_all(
    staged: Buffer, pairing: Pairing, fleet: Fleet, scope: Scope, traffic: Traffic
) -> list[RemoteDevice]:
    """Gives `staged` the bytes that are to lie on devices. Returns the usable devices."""

    async def stage(device: RemoteDevice, pieces: list[Region]) -> None:
        for piece in pieces:
            async with reservation({device.memory: piece.nbytes}):
                block = await device.memory.allocate(piece.nbytes)
                try:
                    origin = pairing.in_source(piece)
                    await pairing.source.fill(block, origin, origin, traffic)
                    Copy(staged, block, piece, piece)
                finally:
                    block.unpin()

    full: set[object] = set()
    while True:
        pairing.source.raise_if_lost(pairing.origin)
        known = fleet.within(scope) if pairing.is_lazy else await fleet.await_devices(scope)
        devices = [device for device in known if device.memory not in full]
        missing = pairing.region - staged.valid
        if missing and not (devices or pairing.is_lazy):
            raise ClusterError(f"no device has room for {missing.nbytes} more bytes")
        try:
            pieces = _Placer(pairing, missing, devices).place()
            await together(stage(device, own) for device, own in pieces.items())
            return devices
        except OutOfMemory as error:
            full.add(error.memory)
        except NodeLost:
            for copy in [copy for copy in staged.copies if copy.error]:
                copy.drop()


class _Placer:
    """Chooses a device for each part of a region. Each choice sees the memory that others took."""

    def __init__(self, pairing: Pairing, region: Region, devices: list[RemoteDevice]) -> None:
        self._pairing, self._left = pairing, region
        self._devices = sorted(devices, key=lambda device: -device.nominal_speed)
        self._unused = {device: device.memory.unused for device in self._devices}
        self._pieces: dict[RemoteDevice, list[Region]] = {}

    def place(self) -> dict[RemoteDevice, list[Region]]:
        """Returns each device's parts. Any other bytes are to stay on the master."""
        target, region, source, _, is_lazy = pairing = self._pairing
        if not self._devices:
            return {}
        sources, homes = self._copies(source, _valid), self._copies(target, _valid)
        if source.placement and len(source.placement.split.shares) > 1:
            # The device that got the upload still holds it all, but a copy should be divided too.
            sources.sort(key=lambda each: each[1] == source.whole)
        held = [(device, pairing.in_target(part)) for device, part in sources]
        # A few bytes may as well travel now, which leaves the target lying as launches know it.
        is_slight = region.nbytes <= QUEUED_BYTES and region != target.whole
        on_devices = Region.union([part for _, part in held])
        for device, part in homes * is_slight + held:
            self._take_if_room(device, part & on_devices)
        for device, part in held:
            self._spread(self._left & part, device)
        if is_lazy:
            self._place_lazily(homes)
        else:
            # A block may be much longer than the part that its device looks after.
            for device, part in homes + self._copies(target, _room):
                self._take(device, part)
            self._spread(self._left)
        return self._pieces

    def _place_lazily(self, homes: list[tuple[RemoteDevice, Region]]) -> None:
        pairing = self._pairing
        zeros = [copy.valid for copy in pairing.source.copies if copy.place is ZEROS]
        self._left -= pairing.in_target(Region.union(zeros))
        # Many devices get the same bytes sooner from the master, since they pass them on at once.
        if (shared := _held_twice(homes) & self._left).nbytes > QUEUED_BYTES:
            self._left -= shared
        for device, part in homes:
            self._take_if_room(device, part)
        target, device = pairing.target, homes[0][0] if homes else self._devices[0]
        if _has_plain_home(target, self._devices):
            # Small pieces would only be litter, unless one block can take them all.
            is_large = self._left.nbytes >= min(QUEUED_BYTES, target.nbytes)
            if is_large or _fits_easily(target, device) or target.laid_out(device, target.whole):
                self._take_if_room(device, self._left)

    def _copies(
        self, buffer: Buffer, claim: Callable[[Copy], Region]
    ) -> list[tuple[RemoteDevice, Region]]:
        """What each sound copy on the devices claims of the buffer, most first."""
        copies = [c for c in buffer.copies if c.block and c.block.device in self._unused]
        claims = [(copy.on_device.device, claim(copy)) for copy in copies if not copy.error]
        return sorted(claims, key=lambda each: -each[1].nbytes)

    def _spread(self, region: Region, preferred: RemoteDevice | None = None) -> None:
        """Places bytes wherever there is most room, even if others must be evicted."""
        while region:
            size = region.nbytes
            if not (device := next((d for d in self._devices if self._has_room(d, size)), None)):
                device = max(self._devices, key=self._unused.__getitem__)
                size = min(_largest(device) // 4, size)
                if preferred and not self._has_room(device, size):
                    device, size = preferred, min(_largest(preferred) // 4, size)
            self._take(device, piece := region.select(Region.span(0, size)))
            region -= piece

    def _has_room(self, device: RemoteDevice, nbytes: int) -> bool:
        return nbytes <= min(self._unused[device], _largest(device))

    def _take_if_room(self, device: RemoteDevice, part: Region) -> None:
        if self._has_room(device, (part & self._left).nbytes):
            self._take(device, part)

    def _take(self, device: RemoteDevice, part: Region) -> None:
        if part := part & self._left:
            self._pieces.setdefault(device, []).append(part)
            self._unused[device] -= part.nbytes
            self._left -= part


def _held_twice(homes: list[tuple[RemoteDevice, Region]]) -> Region:
    """The bytes that more than one device holds."""
    by_device: dict[RemoteDevice, Region] = {}
    for device, part in homes:
        by_device[device] = by_device.get(device, EMPTY) | part
    once = twice = EMPTY
    for part in by_device.values():
        once, twice = once | part, twice | (once & part)
    return twice


def _has_plain_home(buffer: Buffer, devices: list[RemoteDevice]) -> bool:
    """Whether all of a buffer can go to one device before a launch has shown where it is needed."""
    return len(devices) == 1 or buffer.nbytes <= _SMALL_BUFFER


def _largest(device: RemoteDevice) -> int:
    return min(device.memory.capacity, device.traits.largest_buffer)


def _fits_easily(buffer: Buffer, device: RemoteDevice) -> bool:
    return buffer.nbytes <= min(device.memory.unused // 2, _largest(device))


async def _absorb(piece: Copy, may_take_all: bool, traffic: Traffic) -> list[Queued]:
    """Folds a piece into a larger block beside it, so that many small writes leave no litter."""
    target, device, part = piece.buffer, piece.on_device.device, piece.valid
    if not part:
        return []
    beside = (copy for copy in target.held_by(device) if copy is not piece)
    home = next((copy for copy in beside if not part - copy.room), None)
    if not home and may_take_all and _fits_easily(target, device):
        zeros = next((copy for copy in target.copies if copy.place is ZEROS), None)
        if zeros and zeros.valid | part == target.whole:
            home = await supply.provide(device, Read(target, target.whole), traffic)
            home.on_device.unpin()
    if not home:
        await supply.gather(target, device)
        return []
    block = home.on_device
    if piece.valid and not piece.error:
        if missing := part - home.valid:
            to, origin = missing.within(home.layout), missing.within(piece.layout)
            home.assignment = device.run_in_turn(copy_commands(block, to, piece.on_device, origin))
            home.add(missing)
        piece.drop()
    return [Queued(block, block.written)] if block.written else []
