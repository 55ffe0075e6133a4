"""Measures the network while the devices rest.

A job's own transfers would not tell: they also wait for kernels, and for busy processors.
"""

from __future__ import annotations

import ipaddress
import math
import time
from typing import NamedTuple

import numpy as np

from node import network, wire

from ..errors import ClusterError
from ..net.addresses import parse_addresses
from ..net.link import Link
from ..net.outcome import together
from ..plan.regions import Region
from ..runtime.context import Context
from .bench_machines import MASTER, RestSample, crowding, statuses
from .bench_verdicts import LinkSample, Record

_LEAST_BYTES, _MOST_BYTES = 64 << 10, 4 << 20  # in one transfer
_TRANSFER_SECONDS = 0.25  # long beside a round trip, and beside TCP's delayed acknowledgements


class LinkProbe(NamedTuple):
    """The rate between the master and some nodes at once, and what it cost their processors."""

    bytes_per_second: float
    cores_used: dict[str, float]  # by machine; infinite if it did not answer
    is_loopback: bool

    def sample(self, machines: dict[str, list[RestSample]]) -> LinkSample:
        """Allows for other work: a process that waits for a core uses little, yet sets the pace."""
        uses = {name: n * crowding(machines.get(name, [])) for name, n in self.cores_used.items()}
        both_ends = uses.pop(MASTER, 0) + max(uses.values())  # they often work by turns
        return LinkSample(self.bytes_per_second, both_ends, self.is_loopback)


def probe_link(context: Context, seconds: float) -> LinkProbe:
    """Moves bytes to and from all these nodes, and returns the slower direction's figures."""
    probe: LinkProbe = context.engine.call(lambda _: _measure(context, seconds))
    return probe


async def _measure(context: Context, seconds: float) -> LinkProbe:
    links = list({device.link for device in await context.fleet.await_devices(context.scope)})
    buffers: dict[Link, tuple[int, int]] = {}

    async def probe(kind: str) -> LinkProbe:
        before, started = await statuses(links), time.perf_counter()
        moved = await together(
            _stream(*each, kind, seconds, len(links)) for each in buffers.items()
        )
        elapsed, after = time.perf_counter() - started, await statuses(links)
        used = {name: _cores_used(before[name], after[name], elapsed) for name in after}
        return LinkProbe(sum(moved) / elapsed, used, all(map(_is_loopback, links)))

    try:
        for link in links:
            size = min(_MOST_BYTES, link.memory // 4)
            number = await link.ask(wire.LEASE, size, size, 0).result()
            if number is None:
                raise ClusterError(f"{link.name} has no memory to spare; is another master on it?")
            buffers[link] = number, size
        probes = await probe(wire.UPLOAD), await probe(wire.DOWNLOAD)
        return min(probes, key=lambda each: each.bytes_per_second)
    finally:
        for link, (number, _) in buffers.items():
            link.ask(wire.RELEASE, 0, [number])


def _cores_used(before: Record, after: Record, seconds: float) -> float:
    if "process_seconds" not in before or "process_seconds" not in after:
        return math.inf
    return float(after["process_seconds"] - before["process_seconds"]) / seconds


def _is_loopback(link: Link) -> bool:
    host = parse_addresses(link.address)[0].host
    return ipaddress.ip_address(host).is_loopback or host in network.own_addresses()


async def _stream(
    link: Link, buffer: tuple[int, int], kind: str, seconds: float, streams: int
) -> int:
    """Moves bytes to or from a node for about `seconds`, and returns how many.

    Transfers are sized by the speed that jobs have shown, and grow if they prove brief.
    """
    move = link.pipe.upload if kind == wire.UPLOAD else link.pipe.download
    memory = np.zeros(buffer[1], np.uint8)
    wanted = int(link.pipe.bytes_per_second / streams * _TRANSFER_SECONDS)
    size = min(max(wanted, _LEAST_BYTES), len(memory))
    moved, deadline = 0, time.perf_counter() + seconds
    while not moved or time.perf_counter() < deadline:
        started, span = time.perf_counter(), Region.span(0, size)
        with link.in_use():
            await move(buffer, span, memory, span)
        moved += size
        if time.perf_counter() - started < _TRANSFER_SECONDS / 2:
            size = min(2 * size, len(memory))
    return moved
