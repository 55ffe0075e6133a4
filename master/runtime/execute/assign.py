"""Gives part of a cluster array new contents, on the nodes."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import Iterator
from operator import attrgetter

from ...errors import ClusterError
from ...net.link import NodeLost
from ...net.outcome import Outcome
from ...plan.regions import Region
from ...plan.tasks import Read
from ..device import RemoteDevice
from ..fleet import Fleet, Scope
from ..memory import supply
from ..memory.buffer import Buffer, Copy
from ..memory.moves import ZEROS
from ..pool import OutOfMemory, reservation
from ..tally import Traffic


async def assign(
    target: Buffer,
    region: Region,
    source: Buffer,
    fleet: Fleet,
    scope: Scope,
    condition: Outcome | None = None,
    shift: int = 0,
) -> None:
    """Copies a region of `source` into `target`, on the devices where either has it now.

    In `source`, the bytes lie `shift` further on.

    Failing changes nothing. It also fails if `condition` does, which is awaited once the bytes
    have moved.
    """
    staged, traffic = Buffer(target.nbytes), Traffic()
    full: set[object] = set()
    try:
        while missing := region - staged.valid:
            source.raise_if_lost()
            devices = [
                device for device in await fleet.await_devices(scope) if device.memory not in full
            ]
            if not devices:
                raise ClusterError(f"no device has room for {missing.nbytes} more bytes")
            try:
                for device, piece in _placement(missing, [(target, 0), (source, shift)], devices):
                    await _stage(staged, device, piece, source, shift, traffic)
            except OutOfMemory as error:
                full.add(error.memory)
            except NodeLost:
                for copy in [copy for copy in staged.copies if copy.error]:
                    copy.drop()
        if condition:
            await condition.result()
        copies = staged.copies[:]
        target.adopt(copies)
    finally:
        staged.clear()
    if region != target.whole:
        with contextlib.suppress(ClusterError, asyncio.CancelledError):  # too late to fail
            for copy in copies:
                await _absorb(target, copy, traffic)


def _placement(
    region: Region, homes: list[tuple[Buffer, int]], devices: list[RemoteDevice]
) -> Iterator[tuple[RemoteDevice, Region]]:
    """Yields a device for each part of the region. Each choice sees the memory that others took."""
    # A block may be much longer than the part that its device looks after.
    for claim, (buffer, shift) in itertools.product(
        [attrgetter("valid"), attrgetter("room")], homes
    ):
        for copy in sorted(buffer.copies, key=lambda copy: -claim(copy).nbytes):
            block = copy.block
            if (
                block
                and block.device in devices
                and not copy.error
                and (part := region & claim(copy).shifted(-shift))
            ):
                yield block.device, part
                region -= part
    devices = sorted(devices, key=lambda device: -device.nominal_speed)
    while region:
        fitting = (d for d in devices if region.nbytes <= min(d.memory.unused, _largest(d)))
        if device := next(fitting, None):
            yield device, region
            return
        device = max(devices, key=lambda device: device.memory.unused)
        size = min(_largest(device) // 4, region.nbytes)
        yield device, (piece := region.select(Region.span(0, size)))
        region -= piece


def _largest(device: RemoteDevice) -> int:
    return min(device.memory.capacity, device.traits.largest_buffer)


async def _stage(
    staged: Buffer,
    device: RemoteDevice,
    piece: Region,
    source: Buffer,
    shift: int,
    traffic: Traffic,
) -> None:
    async with reservation({device.memory: piece.nbytes}):
        block = await device.memory.allocate(piece.nbytes)
        try:
            await source.fill(block, piece.shifted(shift), piece.shifted(shift), traffic)
            Copy(staged, block, piece, piece)
        finally:
            block.unpin()


async def _absorb(target: Buffer, piece: Copy, traffic: Traffic) -> None:
    """Folds a piece into a larger block beside it, so that many small writes leave no litter."""
    if not piece.block or not piece.valid:
        return
    device, part = piece.block.device, piece.valid
    beside = (c for c in target.copies if c.block and c.block.device is device and c is not piece)
    home = next((c for c in beside if not c.error and not part - c.room), None)
    if not home and target.nbytes <= min(device.memory.unused // 2, _largest(device)):
        zeros = next((copy for copy in target.copies if copy.place is ZEROS), None)
        if zeros and zeros.valid | part == target.whole:
            home = await supply.provide(device, Read(target, target.whole), traffic)
            home.on_device.unpin()
    if home and piece.valid:
        await target.fill(home.on_device, home.layout, part - home.valid, traffic)  # never waits
        home.add(part)
        piece.drop()
