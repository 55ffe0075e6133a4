"""The counts and times that the runtime keeps of one operation, for its report."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import NamedTuple

from ..net.outcome import Outcome
from .device import RemoteDevice


class Interval(NamedTuple):
    """Times are by `perf_counter`."""

    device: str
    kind: str  # compute, upload, download, or relay: to this device from another node
    start: float
    end: float
    nbytes: int = 0


@dataclass
class Traffic:
    sent: int = 0
    received: int = 0
    between_nodes: int = 0
    events: list[Interval] = field(default_factory=list)

    def note(self, device: RemoteDevice, kind: str, started: float, nbytes: int) -> None:
        self.events.append(Interval(device.name, kind, started, time.perf_counter(), nbytes))

    def note_queued(self, device: RemoteDevice, arrival: Outcome, nbytes: int) -> None:
        """It waits on the nodes for a time that the master cannot see, so only its end is known."""

        def note() -> None:
            start = arrival.ended_at - nbytes / device.link.pipe.bytes_per_second
            self.events.append(Interval(device.name, "relay", start, arrival.ended_at, nbytes))

        arrival.when_done(note)

    def note_kernels(self, device: RemoteDevice, outcome: Outcome) -> None:
        end = outcome.ended_at
        self.events.append(Interval(device.name, "compute", end - outcome.value[0], end))


@dataclass
class Tally:
    """Filled in by the runtime as a job goes."""

    label: str = ""
    seconds: float = 0.0
    started: float = field(default_factory=time.perf_counter)
    retries: int = 0
    duplicates: int = 0
    fraction_done: float | None = None  # once its tasks have begun
    why_whole: str | None = None
    traffic: Traffic = field(default_factory=Traffic)
    work: dict[str, float] = field(default_factory=dict)
    busy: dict[str, float] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    arithmetics: set[tuple[str, str, str]] = field(default_factory=set)

    @property
    def kernel_seconds(self) -> float:
        """How long the busiest device spent in kernels."""
        return max(self.busy.values(), default=0.0)
