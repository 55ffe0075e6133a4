"""What the jobs that run built-in kernels share: tuned devices, and tasks that fit them."""

from __future__ import annotations

import itertools
import time
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..errors import ClusterError
from ..net.outcome import together
from ..plan.costs import Choice, Offer, apportion
from ..plan.hardware import Traits
from ..plan.rates import Rate
from ..plan.tasks import Step, Task, footprint, largest_buffer
from ..runtime.device import RemoteDevice
from ..runtime.execute.job import Assignment, Job, Restrictions
from .gemm import Variant
from .sources import MAX_ELEMENTS

T = TypeVar("T")

_TASK_SECONDS = 0.02  # long enough to hide the cost of a task
_LONG_TASK_SECONDS = 1.0
_TASKS_PER_DEVICE = 16


@dataclass
class Tuned:
    """The variant that a device uses, and its rate in units of `Extent.work` a second."""

    variant: Variant
    usual: float  # as tuned, and scaled to this device
    measured: Rate = field(default_factory=Rate)

    @property
    def rate(self) -> float:
        return self.measured.current(self.usual, time.monotonic())


TunedFor = Callable[[RemoteDevice], Awaitable[Tuned]]


class Room(NamedTuple):
    """What a task may use on some of the chosen devices."""

    traits: Traits
    page: int
    memory: int
    largest_buffer: int

    def holds(self, steps: Sequence[Step], in_flight: int) -> bool:
        per_job, per_task = footprint(steps, self.page)
        fits = per_job + in_flight * per_task <= self.memory
        return fits and largest_buffer(steps) <= self.largest_buffer


def in_runs(tasks: list[T], choice: Choice[RemoteDevice]) -> list[list[T]]:
    """Gives each device a run of neighbouring tasks, in proportion to its speed."""
    remaining = iter(tasks)
    return [list(itertools.islice(remaining, n)) for n in apportion(len(tasks), choice.speeds)]


class TunedJob(Job):
    """A job that runs on each device the kernel variant that was tuned for it."""

    def __init__(self, dtype: np.dtype[Any], tuned_for: TunedFor, always_split: bool) -> None:
        self._dtype = dtype
        self._tuned_for = tuned_for
        self._always_split = always_split
        self._tuned: dict[RemoteDevice, Tuned] = {}
        self._variants: dict[Traits, Variant] = {}

    async def admit(self, device: RemoteDevice) -> float:
        self._tuned[device] = await self._tuned_for(device)
        self._variants[device.traits] = self._tuned[device].variant
        return self._rate(device)

    async def _admit_all(self, devices: list[RemoteDevice]) -> dict[str, str]:
        """Tunes the devices that are new to the job. Returns why any cannot take part, by name."""
        left_out: dict[str, str] = {}

        async def prepare(device: RemoteDevice) -> None:
            try:
                await self.admit(device)
            except ClusterError as error:
                left_out[device.name] = str(error)

        await together(prepare(device) for device in devices if device not in self._tuned)
        return left_out

    def _rate(self, device: RemoteDevice) -> float:
        return self._tuned[device].rate

    def _room(
        self, device: RemoteDevice, team: list[RemoteDevice], restrictions: Restrictions
    ) -> Room:
        sharing = sum(other.link is device.link for other in team)  # the node's memory
        memory = min(restrictions.memory_of(device), device.link.memory // sharing)
        largest = min(device.traits.largest_buffer, MAX_ELEMENTS * self._dtype.itemsize)
        return Room(device.traits, device.memory.page, memory, largest)


class BuiltinJob(TunedJob):
    """A job of built-in kernels whose tasks are independent, so that any device may take any."""

    _reads_ahead = False  # tasks share inputs, and later ones need others than the first

    @property
    @abstractmethod
    def _most_tasks(self) -> int: ...

    @abstractmethod
    def _offer(self, device: RemoteDevice) -> Offer: ...

    @abstractmethod
    def _tasks(self, choice: Choice[RemoteDevice], rooms: set[Room]) -> list[list[Task]] | None:
        """Makes each chosen device's tasks. Returns None if no task fits the rooms."""

    async def plan(self, devices: list[RemoteDevice], restrictions: Restrictions) -> Assignment:
        left_out = await self._admit_all(devices)
        offers = {device: self._offer(device) for device in devices if device.name not in left_out}
        while offers:
            choice = Choice(offers, self._most_tasks, self._always_split)
            rooms = {self._room(device, choice.chosen, restrictions) for device in choice.chosen}
            if tasks := self._tasks(choice, rooms):
                break
            smallest = min(choice.chosen, key=restrictions.memory_of)
            room = restrictions.memory_of(smallest)
            left_out[smallest.name] = f"{room} bytes of memory are too few"
            del offers[smallest]
        else:
            return Assignment({}, {}, left_out)
        shares = dict(zip(choice.chosen, tasks))
        return Assignment(
            shares,
            {device: self._rate(device) for device in choice.chosen},
            {**left_out, **{device.name: why for device, why in choice.left_out.items()}},
            "it cannot be cut into parts" if self._most_tasks == 1 else None,
            reads_ahead=self._reads_ahead and len(shares) > 1 and offers[choice.chosen[0]].relays,
        )

    def _tasks_wanted(self, choice: Choice[RemoteDevice]) -> int:
        each = min(max(int(choice.seconds / _TASK_SECONDS), 1), _TASKS_PER_DEVICE)
        if len(choice.chosen) == 1:  # then tasks overlap transfers, and let a newcomer help
            offer = self._offer(choice.chosen[0])
            overlapping = (offer.setup + offer.stream) / _TASK_SECONDS * 2
            each = min(each, int(max(overlapping, choice.seconds / _LONG_TASK_SECONDS, 1)))
        else:  # waiting for the network is no reason for tasks too brief to run well
            each = min(each, int(choice.compute_seconds / _TASK_SECONDS / 2) + 2)
            each = max(each, 4) if self._always_split else each
        return each * len(choice.chosen)
