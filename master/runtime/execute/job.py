"""What an operation gives the runtime to run."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...errors import ClusterError
from ...net.pipes import SocketPipe
from ...plan.costs import Offer
from ...plan.routines import Lockstep
from ...plan.tasks import Launch, Task
from ..device import RemoteDevice
from ..memory.buffer import Buffer
from ..tally import Tally

# A copy of a cluster array stays for later jobs, so one job bears only part of its cost.
_SHARE_OF_LASTING_COPY = 0.25
_DUPLEX_LOSS = 0.05  # each direction carries the other's acknowledgements


class CannotSplit(Exception):
    """The job must start again, on one device."""


class DeviceFailed(Exception):
    """The attempt has changed nothing, and may be planned again."""

    def __init__(self, device: RemoteDevice, error: ClusterError) -> None:
        self.device, self.error = device, error


@dataclass
class Restrictions:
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
    largest: Task | None = None  # the one that needs most memory, if not the one with most work
    # Each device has one task of one launch, whose windows' writes do not overlap.
    may_update_in_place: bool = False
    shares_drafts: bool = False  # a device's tasks write to one block, which it delivers at the end
    reads_ahead: bool = False  # later tasks' inputs are worth fetching early
    lockstep: Lockstep | None = None  # what the devices, in order, do together in place of tasks


class Update(NamedTuple):
    """One device's launch, which changes the arrays in its windows where they lie."""

    device: RemoteDevice
    work: float
    launch: Launch


class Repeat(NamedTuple):
    """A whole job as one update, whose windows are whole arrays."""

    update: Update
    left_out: dict[str, str]
    why_whole: str | None


class Job(ABC):
    temporaries: Sequence[Buffer] = ()  # arrays that it made for itself, freed when it ends
    is_racy = False  # as last planned, running it again may give another result

    @abstractmethod
    async def plan(self, devices: list[RemoteDevice], restrictions: Restrictions) -> Assignment:
        """Assigns nothing if no device can run the job."""

    @abstractmethod
    async def admit(self, device: RemoteDevice) -> float:
        """Lets a newcomer run the planned tasks, and returns its rate. Raises if it cannot."""

    def repeat(self, devices: list[RemoteDevice]) -> Repeat | None:
        """An earlier plan, if it is still the best one should the arrays be on its device."""
        return None

    def let_go(self) -> None:
        """Called when it has ended, however that was."""
        for buffer in self.temporaries:
            buffer.clear()

    def check(self) -> None:
        """Called once a team's NumPy results are in. If it raises, no cluster array changes."""
        return

    async def why_it_crashed(self) -> str | None:
        """A fault in its own code that would explain a crash, if one can be proved."""
        return None

    @abstractmethod
    def observe(self, device: RemoteDevice, work: float, seconds: float) -> None:
        """Learns how long the device's kernels took over that much work."""


def credit(job: Job, tally: Tally, device: RemoteDevice, work: float, seconds: float) -> None:
    tally.work[device.name] = tally.work.get(device.name, 0) + work
    tally.busy[device.name] = tally.busy.get(device.name, 0) + seconds
    tally.arithmetics.add(device.traits.arithmetic)
    job.observe(device, work, seconds)


def offer(
    device: RemoteDevice, compute: float, setup: float, up: float, down: float, join: float = 0
) -> Offer:
    """All are seconds. `up` and `down` are for the bytes that are divided with the work."""
    pipe = device.link.pipe
    if not isinstance(pipe, SocketPipe):
        return Offer(compute, up + down, setup, join)
    stream = max(up, down) + _DUPLEX_LOSS * min(up, down)
    return Offer(
        compute, stream, setup, join, pipe.bytes_per_second / pipe.trunk.bytes_per_second, True
    )


def transfer_seconds(buffer: Buffer, device: RemoteDevice) -> float:
    """The cost of bringing the device what it lacks of an array."""
    seconds = buffer.missing_from(device) / device.link.pipe.bytes_per_second
    if buffer.home is not None:
        return seconds
    return 2 * seconds * _SHARE_OF_LASTING_COPY


def fetch_seconds(result: Buffer, device: RemoteDevice) -> float:
    return 0 if result.home is None else result.nbytes / device.link.pipe.bytes_per_second
