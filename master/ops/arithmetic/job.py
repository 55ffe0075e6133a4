"""The job that computes a formula on cluster arrays."""

from __future__ import annotations

import functools
import math
import time
import weakref
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np

from ...errors import KernelError
from ...plan.costs import NO_MORE_PARTS, NOT_WORTHWHILE
from ...plan.hardware import Traits, has_long
from ...plan.rates import KernelRate
from ...plan.tasks import Launch, Task, Variable
from ...runtime.context import Context
from ...runtime.device import RemoteDevice
from ...runtime.execute.job import Assignment, Job, Restrictions
from ...runtime.memory.buffer import Buffer
from ..gemm import candidates
from ..shares import FULLEST
from ..sources import MAX_ELEMENTS
from ..tensor.arch import Arch
from . import binding
from .formulas import Box, Formula, Portion, boxes, halves
from .sharing import Sharer

_SINGLE, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)
_CYCLES_PER_BYTE = 8  # of one lane, until the formula has been timed
_TASKS_IN_MEMORY, _LARGEST_TASK = 8, 64 << 20


class FormulaJob(Job):
    """Each device computes its share where the arrays lie, or in tasks if it lacks the room."""

    def __init__(
        self,
        context: Context,
        formula: Formula,
        buffers: list[Buffer],
        names: list[str],
        arguments: list[bytes],
    ) -> None:
        """`arguments` has the bytes of each of the formula's variables."""
        self._formula, self.buffers, self.names, self.arguments = formula, buffers, names, arguments
        self._memos, self._always_split = context.memos, context.scope.always_split

    def graph_keys(self) -> Iterable[Hashable]:
        return (self._formula,)

    async def plan(self, devices: list[RemoteDevice], restrictions: Restrictions) -> Assignment:
        formula = self._formula
        left_out = {d.name: why for d in devices if (why := _lacking(d.traits, formula))}
        rates = {device: self._rate(device) for device in devices if device.name not in left_out}
        if not rates:
            return Assignment({}, {}, left_out)
        seconds = {device: formula.size / rate for device, rate in rates.items()}
        sharer = Sharer(formula, self.buffers, seconds, restrictions, self._always_split)
        runs = sharer.divide(self._rates)
        for rate in self._rates.values():
            rate.clear_totals()
        why = NO_MORE_PARTS if len(runs) == sharer.most else NOT_WORTHWHILE
        left_out.update((device.name, why) for device in rates if device not in runs)
        in_place = self._tasks_in_place(runs, restrictions)
        return Assignment(
            in_place or self._small_tasks(runs, restrictions),
            {device: rates[device] for device in runs},
            left_out,
            may_update_in_place=bool(in_place),
        )

    async def admit(self, device: RemoteDevice) -> float:
        if why := _lacking(device.traits, self._formula):
            raise KernelError(why)
        return self._rate(device)

    def observe(self, device: RemoteDevice, work: float, seconds: float) -> None:
        self._rates.setdefault(device, KernelRate()).add(work, seconds, time.monotonic())

    observe_queued = observe

    @property
    def _rates(self) -> dict[RemoteDevice, KernelRate]:
        """Each device's elements a second in this formula, which the cluster keeps."""
        if FormulaJob not in self._memos:
            self._memos[FormulaJob] = weakref.WeakKeyDictionary()
        rates: dict[RemoteDevice, KernelRate] = self._memos[FormulaJob].setdefault(
            self._formula, {}
        )
        return rates

    def _rate(self, device: RemoteDevice) -> float:
        """As measured, or else as it should be beside a device that has been."""
        now, formula = time.monotonic(), self._formula
        nbytes = sum(array.nbytes for array in formula.arrays)
        per_cycle = formula.size / (nbytes * _CYCLES_PER_BYTE)
        for other, rate in self._rates.items():
            per_cycle = rate.current(0, now) / other.nominal_speed or per_cycle
        return self._rates.get(device, KernelRate()).current(per_cycle * device.nominal_speed, now)

    def _tasks_in_place(
        self, runs: dict[RemoteDevice, range], restrictions: Restrictions
    ) -> dict[RemoteDevice, list[Task]] | None:
        """Makes one task for each device, on the arrays' own blocks. None if any does not fit."""
        formula, tasks = self._formula, {}
        if any(
            self.buffers[a.number].nbytes > MAX_ELEMENTS * a.dtype.itemsize for a in formula.arrays
        ):
            return None  # a block may be too long for the kernels' indices
        for device, cells in runs.items():
            portions = [p for box in boxes(formula.grid, cells) for p in formula.portions(box)]
            windows = binding.windows(formula, portions, self.buffers, device)
            sizes = [each.frame.layout.nbytes + device.memory.page for each in windows.values()]
            room = (1 + FULLEST) / 2 * restrictions.memory_of(device)
            if sum(sizes) > room or max(sizes) > device.traits.largest_buffer:
                return None
            bound = [binding.in_windows(portion, windows) for portion in portions]
            tasks[device] = [self._task(len(cells), bound)]
        return tasks

    def _small_tasks(
        self, runs: dict[RemoteDevice, range], restrictions: Restrictions
    ) -> dict[RemoteDevice, list[Task]]:
        formula = self._formula
        memory = min(map(restrictions.memory_of, runs)) // _TASKS_IN_MEMORY
        most = min(memory, _LARGEST_TASK, *(device.traits.largest_buffer for device in runs))

        def tasks(box: Box) -> Iterator[Task]:
            portions = formula.portions(box)
            views = {view for portion in portions for view in portion.views}
            nbytes = sum(view.distinct.size * view.buffer.dtype.itemsize for view in views)
            if nbytes > most and (parts := halves(box)):
                yield from (task for part in parts for task in tasks(part))
            else:
                bound = [binding.packed(portion, self.buffers) for portion in portions]
                yield self._task(math.prod(map(len, box)), bound)

        return {
            device: [task for box in boxes(formula.grid, cells) for task in tasks(box)]
            for device, cells in runs.items()
        }

    def _task(self, cells: int, portions: list[Portion]) -> Task:
        formula, values = self._formula, self.arguments

        def given(argument: Any) -> Any:
            is_variable = type(argument) is Variable
            return Variable(argument.name, values[argument.name]) if is_variable else argument

        @functools.cache
        def steps(traits: Traits) -> list[list[Launch]]:
            arch = _arch(traits, _DOUBLE if _DOUBLE in formula.dtypes else _SINGLE)
            launches = (each for portion in portions for each in formula.launches(arch, portion))
            return [[x._replace(arguments=tuple(map(given, x.arguments))) for x in launches]]

        return Task(formula.size * cells / formula.cells, steps)


def _lacking(traits: Traits, formula: Formula) -> str | None:
    """Why a device cannot compute in one of the formula's types, if it cannot."""
    has_int64 = has_long(traits.is_embedded, traits.extensions)
    for dtype in formula.dtypes:
        if dtype.itemsize == 8 and not (traits.has_double if dtype.kind == "f" else has_int64):
            return f"it does not support {dtype}; use astype() or dtype= to stay within 32 bits"
    return None


@functools.lru_cache(maxsize=256)
def _arch(traits: Traits, real: np.dtype[Any]) -> Arch:
    """Takes the likeliest of matmul's variants untimed, since only its vector width matters."""
    arches = [
        Arch.of(variant, traits, traits.global_memory) for variant in candidates(traits, real)
    ]
    sound = (a for a in arches if a.width * real.itemsize <= (a.widest_vector or math.inf))
    return next(sound, arches[-1])
