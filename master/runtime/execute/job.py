"""What an operation gives the runtime to run."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...errors import ClusterError
from ...net.pipes import SocketPipe
from ...plan.costs import Offer
from ...plan.graphs import Schedule
from ...plan.pipelines import StageGraph, StageNeeds
from ...plan.tasks import Task
from ..device import RemoteDevice
from ..memory.buffer import Buffer
from ..tally import Tally, Traffic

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
    traffic: Traffic = field(default_factory=Traffic)  # counts what planning itself fetches

    def memory_of(self, device: RemoteDevice) -> int:
        return self.room.get(device, device.memory.capacity)


class PipelineStage(NamedTuple):
    """One device's part in a pipeline."""

    device: RemoteDevice
    graphs: Mapping[int, StageGraph]  # by the samples in a micro-batch
    needs: StageNeeds  # for any of those
    depth: int  # how many micro-batches may be in it at once
    room: int  # the memory that it may use


class Pipeline(NamedTuple):
    stages: list[PipelineStage]
    batches: list[range]  # the samples of each micro-batch


class PipelinePlan(NamedTuple):
    """Pipelines, each on devices of its own, that share a job's samples."""

    pipelines: list[Pipeline]
    ports: Sequence[Buffer]  # those that are written are new NumPy arrays, so there is no commit
    samples: range
    note_done: Callable[[int], None]  # is told that all samples before this one are delivered


@dataclass
class Assignment:
    """Each device's first tasks. Any of these devices must be able to run any of the tasks."""

    tasks: dict[RemoteDevice, list[Task]]
    rates: dict[RemoteDevice, float]  # expected work a second
    left_out: dict[str, str]
    why_whole: str | None = None
    largest: Task | None = None  # the one that needs most memory, if not the one with most work
    # Whether the tasks can write cluster arrays where they lie. None: only if they are brief.
    may_update_in_place: bool | None = None
    shares_drafts: bool = False  # a device's tasks write to one block, which it delivers at the end
    reads_ahead: bool = False  # later tasks' inputs are worth fetching early
    schedule: Schedule | None = None  # what the devices, in order, do together in place of tasks
    pipelines: PipelinePlan | None = None  # likewise
    changed: Sequence[str] = ()  # the arguments whose new values called for this plan


class Job(ABC):
    temporaries: Sequence[Buffer] = ()  # arrays that it made for itself, freed when it ends
    buffers: Sequence[Buffer] = ()  # all that it uses, in an order that jobs with its keys share
    names: Sequence[str] = ()  # of those, as the user knows them
    arguments: Sequence[Any] = ()  # the values of its variables, which are named by position
    is_racy = False  # as last planned, running it again may give another result

    @abstractmethod
    async def plan(self, devices: list[RemoteDevice], restrictions: Restrictions) -> Assignment:
        """Divides the job among the devices. Assigns nothing if none can run it."""

    @abstractmethod
    async def admit(self, device: RemoteDevice) -> float:
        """Lets a newcomer run the planned tasks, and returns its rate. Raises if it cannot."""

    async def gather(self, traffic: Traffic) -> None:
        """Fetches any values that its keys and its plan depend on. Called before each run."""
        return

    def graph_keys(self) -> Iterable[Hashable]:
        """Keys, any of which finds a graph that suits this job, given how its buffers lie."""
        return ()

    def planned_key(self) -> Hashable:
        """The one of `graph_keys` that its last plan holds for, or None."""
        return next(iter(self.graph_keys()), None)

    def name_of(self, buffer: Buffer) -> str:
        """What a report calls one of its arrays."""
        named = zip(self.buffers, self.names)
        return next((name for each, name in named if each is buffer), "an array")

    def note_repeated(self, is_racy: bool) -> None:
        """Called in place of `plan`, when an earlier job's graph has run for it."""
        self.is_racy = is_racy

    def observe_queued(self, device: RemoteDevice, work: float, seconds: float) -> None:
        """`observe`, for graphs that ran in place. This job itself may never have been planned."""
        return

    def let_go(self) -> None:
        """Frees what it made for itself. Called when it has ended, however that was."""
        for buffer in self.temporaries:
            buffer.clear()

    def check(self) -> None:
        """Judges a schedule's NumPy results. If it raises, no cluster array changes."""
        return

    async def why_it_crashed(self) -> str | None:
        """A fault in its own code that would explain a crash, if one can be proved."""
        return None

    @abstractmethod
    def observe(self, device: RemoteDevice, work: float, seconds: float) -> None:
        """Learns how long the device's kernels took over that much work."""


async def blame(device: RemoteDevice, work: Awaitable[object]) -> None:
    """Awaits work that gets a device ready, and raises its error as that device's failure."""
    try:
        await work
    except ClusterError as error:
        raise DeviceFailed(device, error) from None


def credit(job: Job, tally: Tally, device: RemoteDevice, work: float, seconds: float) -> None:
    """Counts work that a device has done, in the report and in the job's rates."""
    tally.credit(device, work, seconds)
    job.observe(device, work, seconds)


def offer(
    device: RemoteDevice, compute: float, setup: float, up: float, down: float, join: float = 0
) -> Offer:
    """A device's offer, from seconds. `up` and `down` are for bytes divided with the work."""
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
