"""Measures the network while the devices rest.

A job's own transfers would not tell: they also wait for kernels, and for busy processors.
"""

from __future__ import annotations

import time

import numpy as np

from node import wire

from ..errors import ClusterError
from ..net.link import Link
from ..net.outcome import together
from ..plan.regions import Region
from ..runtime.context import Context

_FIRST_BYTES, _MOST_BYTES = 64 << 10, 4 << 20  # in one transfer


def link_rate(context: Context, seconds: float) -> float:
    """Bytes a second between the master and all these nodes at once, in the slower direction."""
    rate: float = context.engine.call(lambda _: _measure(context, seconds))
    return rate


async def _measure(context: Context, seconds: float) -> float:
    links = {device.link for device in await context.fleet.await_devices(context.scope)}
    buffers: dict[Link, tuple[int, int]] = {}

    async def rate(kind: str) -> float:
        started = time.perf_counter()
        moved = await together(_stream(*each, kind, seconds) for each in buffers.items())
        return sum(moved) / (time.perf_counter() - started)

    try:
        for link in links:
            size = min(_MOST_BYTES, link.memory // 4)
            number = await link.ask(wire.LEASE, size, size).result()
            if number is None:
                raise ClusterError(f"{link.name} has no memory to spare; is another master on it?")
            buffers[link] = number, size
        return min(await rate(wire.UPLOAD), await rate(wire.DOWNLOAD))
    finally:
        for link, (number, _) in buffers.items():
            link.ask(wire.RELEASE, 0, [number])


async def _stream(link: Link, buffer: tuple[int, int], kind: str, seconds: float) -> int:
    """Moves bytes to or from a node for about `seconds`, and returns how many.

    Transfers grow to hide the round trips, but not so far that a slow link overruns the time.
    """
    move = link.pipe.upload if kind == wire.UPLOAD else link.pipe.download
    memory = np.zeros(buffer[1], np.uint8)
    size, moved, deadline = _FIRST_BYTES, 0, time.perf_counter() + seconds
    while not moved or time.perf_counter() < deadline:
        started, span = time.perf_counter(), Region.span(0, size)
        with link.in_use():
            await move(buffer, span, memory, span)
        moved += size
        if time.perf_counter() - started < seconds / 8:
            size = min(2 * size, len(memory))
    return moved
