"""Looks at the machines while the benchmark rests, to see what else is using them."""

from __future__ import annotations

import asyncio
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from node import status

from ..net.link import Link
from ..net.outcome import together
from ..runtime.context import Context
from .nodes_activity import IDLE, Record, device_activity

MASTER = "this machine"
_REST_SECONDS = 0.1  # ten ticks of the kernel's accounts
_LEAST_BUSY_CORES, _LEAST_BUSY_SHARE = 0.5, 0.2


class RestSample(NamedTuple):
    """One machine, during one rest."""

    busy_cores: float
    cores: int
    load: float
    has_other_master: bool = False
    throttling: Sequence[str] = ()


async def statuses(links: Sequence[Link]) -> dict[str, Record]:
    """The status of each node by its name, and that of the master's own processors."""
    answers = await together(link.status() for link in links)
    return {MASTER: status.processors(), **{k.name: each for k, each in zip(links, answers)}}


def rest(context: Context) -> dict[str, RestSample]:
    """Does nothing for a moment, and returns what each machine did meanwhile."""

    async def look(_: object) -> dict[str, RestSample]:
        links = context.fleet.links
        before = await statuses(links)
        await asyncio.sleep(_REST_SECONDS)
        after = await statuses(links)
        return {name: _sample(before[name], now) for name, now in after.items() if now}

    samples: dict[str, RestSample] = context.engine.call(look)
    return samples


def _sample(before: Record, after: Record) -> RestSample:
    # The load average is the last resort, since it also remembers the benchmark's own work.
    busy = load = after["load"] or 0.0
    if before.get("machine_seconds") and after.get("machine_seconds"):
        busy = (after["machine_seconds"] - before["machine_seconds"]) / (
            after["clock"] - before["clock"]
        )
    devices = [device_activity(before, after, n) for n in range(len(after.get("devices", ())))]
    is_shared = any(master["state"] != IDLE for each in devices for master in each["masters"])
    cores, throttling = after["cores"] or 1, after.get("throttling")
    return RestSample(
        min(busy, cores), cores, load, is_shared, throttling["now"] if throttling else ()
    )


def is_loaded(samples: Sequence[RestSample]) -> bool:
    """Whether other work kept a fair part of the machine busy in most rests."""
    busy = statistics.median(each.busy_cores for each in samples)
    return busy >= max(_LEAST_BUSY_CORES, _LEAST_BUSY_SHARE * samples[0].cores)


def crowding(samples: Sequence[RestSample]) -> float:
    """How many times longer than its processor time a thread may take on this machine."""
    if not samples or not is_loaded(samples):
        return 1.0
    return 1 + max(max(each.load, each.busy_cores) / each.cores for each in samples)


def warnings(machines: dict[str, list[RestSample]]) -> list[str]:
    """A sentence for each thing that makes the times worse than the cluster's best."""
    found = []
    if loaded := [(name, samples) for name, samples in machines.items() if is_loaded(samples)]:
        listed = ", ".join(
            f"{name} ({statistics.median(s.busy_cores for s in own):.1f} of {own[0].cores} cores)"
            for name, own in loaded
        )
        found.append(f"Other work loads {listed}, so the times are slower and noisier.")
    if shared := [name for name, own in machines.items() if any(s.has_other_master for s in own)]:
        found.append(f"Another master was using {', '.join(shared)}.")
    for name, samples in machines.items():
        if conditions := dict.fromkeys(each for sample in samples for each in sample.throttling):
            found.append(f"{name} reported {' and '.join(conditions)}; see `clspan doctor`.")
    return found
