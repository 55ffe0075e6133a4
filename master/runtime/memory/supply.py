"""Gives a device a copy of what a launch reads, and brings the bytes that the copy lacks."""

from __future__ import annotations

import numpy as np

from ...net.pipes import SocketPipe
from ...plan.regions import EMPTY, Region
from ...plan.tasks import Frame, Read, Window
from ..device import Block, RemoteDevice
from ..tally import Traffic
from .buffer import Buffer, Copy
from .moves import QUEUED_BYTES
from .swarm import Swarm

_MOST_COPIES = 16
_SWARM_BYTES = 64 << 10  # less is sent again sooner than it could be passed on


def find(device: RemoteDevice, argument: Read | Window) -> Copy | None:
    """The device's copy that can serve as this argument, whatever it lacks."""
    array: Buffer = argument.array
    if isinstance(argument, Read):
        return array.laid_out(device, argument.region)
    return array.suiting(device, argument.frame)


async def claim(device: RemoteDevice, argument: Read | Window) -> Copy:
    """`find`, or else a new and empty copy. Its block is pinned."""
    if not (copy := find(device, argument)):
        if (frame := argument.frame).base:
            await gather(argument.array, device)
        block = await allocate_frame(device, frame)
        if not (copy := find(device, argument)):  # unless another task got there first
            return Copy(argument.array, block, frame.layout, EMPTY, frame.room)
        block.unpin()
    copy.on_device.pin()
    return copy


async def provide(device: RemoteDevice, argument: Read | Window, traffic: Traffic) -> Copy:
    """A copy that holds all that the argument needs. Its block is pinned."""
    copy = await claim(device, argument)
    try:
        await complete(copy, argument.frame.needs, traffic)
    except BaseException:
        copy.on_device.unpin()
        raise
    return copy


async def complete(copy: Copy, region: Region, traffic: Traffic) -> None:
    """Makes `region` valid in a copy. The caller keeps its block pinned."""
    while copy.filling:
        await copy.filling.settled()
    if missing := region - copy.valid:
        with copy.receiving(missing):
            if swarm := _swarm(copy, region, missing):
                await swarm.serve(copy, traffic)
            else:
                await copy.buffer.fill(copy.on_device, copy.layout, missing, traffic)


async def allocate_frame(device: RemoteDevice, frame: Frame) -> Block:
    backed = None if frame.room == frame.layout else frame.room.within(frame.layout)
    return await device.memory.allocate(frame.layout.nbytes, backed)


async def gather(buffer: Buffer, device: RemoteDevice) -> None:
    """Joins a device's copies of a buffer if views have left many, since each slows planning."""
    copies = buffer.held_by(device)
    room = min(device.memory.unused // 2, device.traits.largest_buffer)
    if len(copies) > _MOST_COPIES and buffer.nbytes <= room:
        whole = await claim(device, Read(buffer, buffer.whole))
        try:
            await complete(whole, Region.union([copy.valid for copy in copies]), Traffic())
            for copy in copies:
                copy.drop_if_spare()
        finally:
            whole.on_device.unpin()


def _swarm(copy: Copy, region: Region, missing: Region) -> Swarm | None:
    """The group of copies that want the same bytes, if it is worth getting them together."""
    buffer, device = copy.buffer, copy.on_device.device
    pipe = device.link.pipe
    if missing.nbytes < _SWARM_BYTES or not isinstance(pipe, SocketPipe) or pipe.trunk.links < 2:
        return None
    missing -= buffer.nearby(device)
    is_on_master = any(type(c.place) is np.ndarray and c.valid & missing for c in buffer.copies)
    if missing.nbytes <= (_SWARM_BYTES if is_on_master else QUEUED_BYTES):
        return None
    swarm: Swarm = buffer.swarms.get(region) or buffer.swarms.setdefault(
        region, Swarm(region, pipe)
    )
    return swarm
