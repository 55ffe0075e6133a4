"""The job that runs a network over many samples, in micro-batches.

Where each device holds the whole network, a micro-batch is a task. Otherwise it is cut into the
stages of a pipeline. If the devices lack room for that too, weights stream through each task.
"""

from __future__ import annotations

import functools
import statistics
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..ops.builtin import BuiltinJob, Room, TunedFor, in_runs
from ..ops.tensor.arch import Arch
from ..plan.costs import Choice, Offer, levelled
from ..plan.hardware import Traits
from ..plan.regions import Region
from ..plan.tasks import PortedStep, Read, Step, Task, Write, bind
from ..plan.tiles import ceiling, even_parts, round_up
from ..runtime.device import RemoteDevice
from ..runtime.execute.job import (
    Assignment,
    PipelinePlan,
    Restrictions,
    fetch_seconds,
    offer,
    transfer_seconds,
)
from ..runtime.memory.buffer import Buffer
from .graph.network import Form
from .runnable import Runnable
from .stages import Setting, StageMemo, StagePlanner

# A micro-batch is large enough to repay reading the weights, and no larger.
_WORKING_BYTES = {True: 64 << 20, False: 1 << 30}  # on a CPU, and otherwise
_LONGEST_SECONDS = 2.0
_MOST_IN_STAGE = 256  # samples
_MEASURABLE_SECONDS = 0.005


class ForwardMemo:
    """What one model's forward passes have learnt, for the next to plan by."""

    def __init__(self) -> None:
        # Each device's measured rate on the model, as a share of its matmul's.
        self.speeds: weakref.WeakKeyDictionary[RemoteDevice, float] = weakref.WeakKeyDictionary()
        self.supplied: weakref.WeakSet[RemoteDevice] = weakref.WeakSet()  # with the weights
        self.stages = StageMemo()


class ForwardJob(BuiltinJob):
    """Runs a network's forward pass. Its outputs are new NumPy arrays."""

    def __init__(
        self,
        network: Runnable,
        samples: int,
        arrays: tuple[Sequence[Buffer], Sequence[Buffer]],
        dtype: np.dtype[Any],
        tuned_for: TunedFor,
        always_split: bool,
        memo: ForwardMemo,
    ) -> None:
        super().__init__(dtype, tuned_for, always_split)
        self._network, self._speeds, self._stages = network, memo.speeds, memo.stages
        self._left = range(samples)  # less those that an earlier attempt's pipelines delivered
        self._lacks_room = False  # some device that was chosen for tasks cannot hold all weights
        self._inputs, self._outputs = arrays
        self._weights, self._supplied = network.weights, memo.supplied
        self._weight_bytes = sum(buffer.nbytes for buffer in self._weights)
        self._work: dict[Traits, float] = {}

    async def plan(self, devices: list[RemoteDevice], restrictions: Restrictions) -> Assignment:
        tasks, self._lacks_room = None, False
        if not self._stages.orders:
            tasks = await super().plan(devices, restrictions)
            if tasks.tasks and not self._lacks_room:
                return tasks
        left_out = await self._admit_all(devices)
        usable = [device for device in devices if device.name not in left_out]
        whole_on = self._with_room_for_all(usable, restrictions)
        rates = self._stage_rates(usable)
        setting = functools.partial(self._setting, restrictions)
        planner = StagePlanner(
            self._network, len(self._inputs), self._stages, rates, setting, self._always_split
        )
        if pipelines := planner.plan(self._left, whole_on):
            plan = PipelinePlan(pipelines, [*self._inputs, *self._outputs], self._left, self._skip)
            used = [stage.device for pipeline in pipelines for stage in pipeline.stages]
            assignment = Assignment({device: [] for device in used}, rates, {}, pipelines=plan)
        elif used := whole_on:
            assignment = await super().plan(whole_on, restrictions)
        else:
            return tasks or await super().plan(devices, restrictions)
        why = "a stage on it would not fit, or would cost more time than it saves"
        assignment.left_out.update({d.name: why for d in usable if d not in used}, **left_out)
        return assignment

    def observe(self, device: RemoteDevice, work: float, seconds: float) -> None:
        if not self._lacks_room and not self._stages.orders:
            self._supplied.add(device)
        if seconds > _MEASURABLE_SECONDS:
            speed = work / seconds / self._tuned[device].rate
            self._speeds[device] = (self._speeds.get(device, speed) * speed) ** 0.5

    @property
    def _samples(self) -> int:
        return len(self._left)

    @property
    def _most_tasks(self) -> int:
        return self._samples

    def _skip(self, done: int) -> None:
        """Leaves the first `done` samples out of later plans."""
        self._left = range(done, self._left.stop)

    def _with_room_for_all(
        self, devices: list[RemoteDevice], restrictions: Restrictions
    ) -> list[RemoteDevice]:
        """The devices, fastest first, that can all hold the whole network at once."""

        @functools.cache
        def holds(room: Room) -> bool:
            is_hopeless = self._weight_bytes > room.memory
            steps = functools.partial(self._steps, room.memory, 1, False, range(1))
            return not is_hopeless and room.holds(steps(room.traits), 1)

        found: list[RemoteDevice] = []
        for device in sorted(devices, key=self._rate, reverse=True):
            team = [device, *(other for other in found if other.link is device.link)]
            if all(holds(self._room(each, team, restrictions)) for each in team):
                found.append(device)
        return found

    def _stage_rates(self, devices: list[RemoteDevice]) -> dict[RemoteDevice, float]:
        """Rates without the benefit of the doubt, since no device can take over another's stage."""
        usual = statistics.median([self._speeds[d] for d in devices if d in self._speeds] or [1])
        rates = {d: self._tuned[d].rate * self._speeds.get(d, usual) for d in devices}
        return levelled(rates, lambda device: (device.traits, device.duty))

    def _setting(
        self, restrictions: Restrictions, device: RemoteDevice, team: list[RemoteDevice]
    ) -> Setting:
        """Its form does not depend on the number of samples, so neither do its packed weights."""
        room, traits = self._room(device, team, restrictions), device.traits
        arch = Arch.of(self._tuned[device].variant, traits, room.memory)
        usual = min(self._most_samples(traits), _MOST_IN_STAGE)
        return Setting(device, room, Form(arch, usual, may_grow=False))

    def _rate(self, device: RemoteDevice) -> float:
        usual = max(self._speeds.values(), default=1)
        return self._tuned[device].rate * self._speeds.get(device, usual)

    def _sample_work(self, device: RemoteDevice) -> float:
        traits = device.traits
        if traits not in self._work:
            samples = min(self._samples, self._most_samples(traits))
            self._work[traits] = self._network.work(
                self._form(traits, device.memory.capacity, samples)
            )
        return self._work[traits]

    def _most_samples(self, traits: Traits) -> int:
        sample_bytes = max(self._network.working_bytes, 1)
        most = _WORKING_BYTES[traits.type == "cpu"] // sample_bytes
        return max(most, 1) if self._network.scales else 1

    def _form(self, traits: Traits, memory: int, samples: int) -> Form:
        may_grow = 8 * self._weight_bytes < memory
        return Form(Arch.of(self._variants[traits], traits, memory), samples, may_grow)

    def _offer(self, device: RemoteDevice) -> Offer:
        stream = sum(transfer_seconds(buffer, device) for buffer in self._inputs)
        down = sum(fetch_seconds(buffer, device) for buffer in self._outputs)
        lacking = () if device in self._supplied else self._weights
        setup = sum(transfer_seconds(buffer, device) for buffer in lacking)
        compute = self._samples * self._sample_work(device) / self._rate(device)
        return offer(device, compute, setup, stream, down)

    def _tasks(self, choice: Choice[RemoteDevice], rooms: set[Room]) -> list[list[Task]] | None:
        devices, total = choice.chosen, self._samples
        work, memory = self._sample_work(devices[0]), min(room.memory for room in rooms)
        # A slow device must not hold up the end with one long task.
        slowest = min(self._rate(device) for device in devices)
        seconds = (
            min(_LONGEST_SECONDS, choice.seconds / 4) if len(devices) > 1 else _LONGEST_SECONDS
        )
        most = min(*(self._most_samples(room.traits) for room in rooms), seconds * slowest / work)
        count = round_up(ceiling(total, max(int(most), 1)), len(devices))
        largest = ceiling(total, count)
        # If the weights do not fit at once, each layer is a step, and they stream through.
        for in_layers in False, True:
            self._lacks_room |= in_layers
            for size in dict.fromkeys(max(largest >> n, 1) for n in range(largest.bit_length())):
                steps = functools.partial(self._steps, memory, size, in_layers)
                if all(room.holds(steps(range(size), room.traits), 1) for room in rooms):
                    cuts = even_parts(total, max(count, ceiling(total, size)))
                    parts = [self._left[cut.start : cut.stop] for cut in cuts]
                    tasks = [Task(work * len(p), functools.partial(steps, p)) for p in parts]
                    return in_runs(tasks, choice)
        return None

    def _steps(
        self, memory: int, usual: int, in_layers: bool, part: range, traits: Traits
    ) -> list[Step]:
        sizes = self._network.port_bytes
        regions = iter([Region.span(part.start * size, part.stop * size) for size in sizes])
        ports: list[Any] = [Read(x, next(regions), once=x.home is not None) for x in self._inputs]
        ports += (Write(buffer, next(regions)) for buffer in self._outputs)

        form = self._form(traits, memory, usual)
        if in_layers:
            return [bind(layer.launches, ports) for layer in self._network.lowered(form, len(part))]
        return [PortedStep(self._network.whole(form, len(part)), ports)]
