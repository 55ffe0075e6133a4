"""What an operation gives the runtime to run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from ..plan.tasks import Task
from .device import RemoteDevice
from .store import Store

# A copy of a cluster array stays for later jobs, so one job bears only part of its cost.
_SHARE_OF_LASTING_COPY = 0.25


class CannotSplit(Exception):
    """The job must start again, on one device."""


@dataclass
class Lessons:
    """What earlier attempts at a job found out. Its next plan must respect them."""

    left_out: dict[str, str] = field(default_factory=dict)
    room: dict[RemoteDevice, int] = field(default_factory=dict)
    why_whole: str | None = None

    def memory_of(self, device: RemoteDevice) -> int:
        return self.room.get(device, device.memory.capacity)


@dataclass
class Assignment:
    """Each device's first tasks. Any of these devices must be able to run any of the tasks."""

    tasks: dict[RemoteDevice, list[Task]]
    rates: dict[RemoteDevice, float]  # expected work a second
    left_out: dict[str, str]
    why_whole: str | None = None


class Job(Protocol):
    @property
    def temporaries(self) -> Sequence[Store]:
        """Arrays that it made for itself, to be freed when it ends."""

    async def plan(self, devices: list[RemoteDevice], lessons: Lessons) -> Assignment:
        """Assigns nothing if no device can run the job."""

    def observe(self, device: RemoteDevice, work: float, seconds: float) -> None:
        """Learns how long the device's kernels took over that much work."""


def transfer_seconds(store: Store, device: RemoteDevice, is_written: bool = False) -> float:
    """The cost of bringing the device what it lacks of an array."""
    seconds = store.missing_from(device) / device.link.pipe.bytes_per_second
    if store.home is not None:
        return seconds
    return 2 * seconds * (1 if is_written else _SHARE_OF_LASTING_COPY)  # down, then up
