"""The job that takes a run of training steps, or works out one gradient."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...errors import ClusterError
from ...net.outcome import in_thread
from ...ops.builtin import Room, TunedJob
from ...ops.tensor.arch import Arch
from ...ops.tuning import Tuner
from ...plan.costs import NOT_WORTHWHILE
from ...plan.graphs import PortBinding, Round, Schedule
from ...plan.regions import EMPTY, Region
from ...plan.tasks import Frame, Read, Window
from ...runtime.context import Context
from ...runtime.device import RemoteDevice
from ...runtime.execute.job import Assignment, Restrictions
from ...runtime.memory.buffer import Buffer
from .passes import Recipe, Share
from .samples import Part, TrainingSet
from .step import Lineup, summed_by
from .team import Slots, TeamPlanner

# A CPU's pass stays in its cache, unless that leaves too little work for each launch or weight.
_CPU_PASS_BYTES, _PASS_BYTES = 4 << 20, 1 << 30
_PASS_PER_WEIGHT, _WORK_PER_NODE = 4, 4e8  # elements; operations, for each core
_MEASURABLE_SECONDS = 0.005
# The first step leaves the state as it was, in case the job fails. The others update its results.
_SUCCESSORS: dict[int, int] = {Part.WEIGHTS: Part.NEXT_WEIGHTS, Part.MOMENTS: Part.NEXT_MOMENTS}


class DivergenceError(ClusterError, ValueError):
    """The loss or the weights stopped being finite."""

    @classmethod
    def of(cls, what: str) -> DivergenceError:
        return cls(
            f"training diverged: {what}. Lower the learning rate, or scale the inputs and targets"
        )


class Step(NamedTuple):
    number: int  # counted from the network's first
    batch: int
    values: Mapping[str, bytes]


class TrainingJob(TunedJob):
    def __init__(
        self,
        context: Context,
        recipe: Recipe,
        data: TrainingSet,
        order: np.ndarray,
        steps: Sequence[Step],
        state: tuple[Buffer, Buffer],
    ) -> None:
        """`state` is the weights, and their moments or the place for their gradient."""
        dtype = recipe.chain.dtype
        super().__init__(dtype, Tuner.of(context, dtype).tuned_for, context.scope.always_split)
        self._context, self._recipe, self._data, self._steps = context, recipe, data, steps
        self._weights, self._other = state
        self._picks, self._zeros = order, Buffer.borrow(np.zeros(2, "<i4"))
        self._whole_order = Buffer.borrow(order)
        most = min(len(context.fleet.devices) + 1, recipe.layout.slots)
        self._table = np.zeros((most, len(steps)), dtype)  # of each member's losses
        self._losses = Buffer.borrow(self._table, is_result=True)
        buffers = data.whole.buffers.values() if data.whole else ()
        self.reads = {*buffers, self._whole_order, self._zeros, self._weights}
        self.writes = {self._other, self._losses}
        if recipe.rule:
            self.reads.add(self._other)
            self.writes.add(self._weights)
        self.losses = np.zeros(0)  # each step's sum
        self.team: Slots = {}
        self.planned_at = 0.0
        self.planner = TeamPlanner.of(context, recipe)

    async def plan(self, devices: list[RemoteDevice], restrictions: Restrictions) -> Assignment:
        left_out, data = await self._admit_all(devices), self._data
        self.let_go()
        if data.whole:
            self._samples, self._order = data.whole, self._whole_order
            assignment = self._assign(devices, restrictions, dict(left_out))
            if assignment.tasks or data.layout.turns == 1:
                return assignment
        count = sum(step.batch for step in self._steps)
        self._samples = await in_thread(lambda: data.part(self._picks, count))
        self._order = Buffer.borrow(self._samples.layout.order(None))
        self.temporaries = [*self._samples.buffers.values(), self._order]
        return self._assign(devices, restrictions, left_out)

    def let_go(self) -> None:
        """The log keeps a job for long, and must not keep the samples that it was sent."""
        super().let_go()
        self.temporaries = ()
        vars(self).pop("_samples", None)

    def _assign(
        self, devices: list[RemoteDevice], restrictions: Restrictions, left_out: dict[str, str]
    ) -> Assignment:
        recipe = dataclasses.replace(self._recipe, layout=self._samples.layout)
        self.planner = TeamPlanner.of(self._context, recipe)
        usable = [device for device in devices if device.name not in left_out]
        usable = sorted(usable, key=self._rate, reverse=True)[: len(self._table)]
        while usable:
            rates = {device: self._rate(device) for device in usable}
            rooms = {device: self._room(device, usable, restrictions) for device in usable}
            self.team = self.planner.deal(rates, rooms, self._samples.nbytes, self._always_split)
            schedule, needs = self._fitted(rooms)
            if not needs:
                why = NOT_WORTHWHILE
                why = "the batch has too few samples" if self._always_split else why
                left_out = {**{d.name: why for d in devices if d not in self.team}, **left_out}
                self.planned_at = time.perf_counter()
                tasks = {device: [] for device in self.team}  # type: ignore[var-annotated]
                return Assignment(tasks, rates, left_out, schedule=schedule)
            smallest = min(needs, key=lambda device: rooms[device].memory)
            left_out[smallest.name] = needs[smallest]
            usable.remove(smallest)
        return Assignment({}, {}, left_out)

    def check(self) -> None:
        assert self._losses.home is not None
        table = self._losses.home.view(self._dtype).reshape(-1, len(self._steps))
        self.losses = table[: len(self.team)].sum(0, dtype=float)
        for step, loss in zip(self._steps, self.losses):
            if not np.isfinite(loss):
                raise DivergenceError.of(f"the loss is {loss} at step {step.number + 1}")

    def observe(self, device: RemoteDevice, work: float, seconds: float) -> None:
        if seconds > _MEASURABLE_SECONDS:
            self.planner.observe_speed(device, work / seconds / self._tuned[device].rate)

    def _rate(self, device: RemoteDevice) -> float:
        return self._tuned[device].rate * self.planner.speed(device)

    def _fitted(
        self, rooms: Mapping[RemoteDevice, Room]
    ) -> tuple[Schedule, dict[RemoteDevice, str]]:
        """Makes passes smaller until they fit. Also says why, for devices where none do."""
        shares = {device: self._share(device, rooms[device]) for device in self.team}
        is_alike = len({device.traits.arithmetic for device in self.team}) == 1
        loads: dict[RemoteDevice, float] = {}
        while True:
            is_hopeless = self.planner.recipe.chain.norms > 0  # statistics need all samples at once
            schedule, needs = self._schedule(Lineup(tuple(shares.values()), is_alike)), {}
            for member, device in enumerate(self.team):
                room = rooms[device]
                sizes = schedule.buffers(member, room.page)
                load = max(sum(sizes) / room.memory, max(sizes) / room.largest_buffer)
                if load > 1:
                    # All further halvings together would save about as much as the last one.
                    is_hopeless |= 2 * load - loads.get(device, 2 * load) > 1
                    is_hopeless |= shares[device].most == 1
                    loads[device] = load
                    needs[device] = (
                        f"its share needs {sum(sizes)} bytes of memory and a buffer of "
                        f"{max(sizes)}, but its limits are {room.memory} and {room.largest_buffer}"
                    )
            if not needs or is_hopeless:
                return schedule, needs
            for device in needs:
                shares[device] = shares[device]._replace(most=shares[device].most // 2)

    def _share(self, device: RemoteDevice, room: Room) -> Share:
        chain, slots, traits = self.planner.recipe.chain, self.team[device], device.traits
        arch = Arch.of(self._variants[traits], traits, room.memory)
        best = _CPU_PASS_BYTES * traits.compute_units if traits.type == "cpu" else _PASS_BYTES
        size = max(best // self._dtype.itemsize, _PASS_PER_WEIGHT * chain.size)
        work = _WORK_PER_NODE * len(chain.nodes) * traits.compute_units * (traits.type == "cpu")
        most = max(size // chain.working_size, int(work / self.planner.sample_work), 1)
        most = len(slots) if chain.norms else most
        return Share(arch, slots, min(most, len(slots)))

    def _schedule(self, lineup: Lineup) -> Schedule:
        planner, steps = self.planner, self._steps
        routines = {batch: planner.routine(lineup, batch) for batch in {s.batch for s in steps}}
        work = [
            planner.sample_work * sum(len(slots[: max(s.batch - slots.start, 0)]) for s in steps)
            for _, slots, _ in lineup.shares
        ]
        ports = [self._ports(lineup, member) for member in range(len(work))]
        rounds = [Round(routines[step.batch], step.values) for step in steps]
        return Schedule(ports, work, rounds, _SUCCESSORS)

    def _ports(self, lineup: Lineup, member: int) -> dict[int, PortBinding]:
        recipe, slots, turns = self.planner.recipe, lineup.shares[member].slots, len(self._steps)
        chain, itemsize = recipe.chain, self._dtype.itemsize

        def region(*parts: range) -> Region:
            return Region(sorted((part.start * itemsize, part.stop * itemsize) for part in parts))

        def window(buffer: Buffer, needs: Region, writes: Region, layout: Region = EMPTY) -> Window:
            layout = layout or buffer.whole
            return Window(buffer, Frame(layout, layout, layout, needs, writes), itemsize, not needs)

        own_losses = region(range(member * turns, (member + 1) * turns))
        ports: dict[int, PortBinding] = {
            **self._samples.reads(slots),
            Part.LOSSES: window(self._losses, EMPTY, own_losses, own_losses),
            Part.WEIGHTS: Read(self._weights, self._weights.whole),
            Part.ZEROS: Read(self._zeros, self._zeros.whole),
        }
        if recipe.layout.turns > 1 or recipe.layout.is_sparse:
            own = Region.span(slots.start * turns * 4, slots.stop * turns * 4)
            ports[Part.ORDER] = Read(self._order, own)
        summed = summed_by(recipe, lineup, member)
        # Members' running weights may differ in rounding, so only the first's are kept.
        running = range(chain.learnt_size, chain.learnt_size if member else chain.size)
        if recipe.rule:
            starts = range(0, self._other.nbytes // itemsize, chain.learnt_size)
            moments = region(*(range(n + p.start, n + p.stop) for n in starts for p in summed))
            ports[Part.NEXT_WEIGHTS] = window(self._weights, EMPTY, region(range(running.stop)))
            if moments:
                ports[Part.MOMENTS] = window(self._other, moments, EMPTY)
                ports[Part.NEXT_MOMENTS] = window(self._other, EMPTY, moments)
        else:
            ports[Part.GRADIENT] = window(self._other, EMPTY, region(*summed, running))
        return ports
