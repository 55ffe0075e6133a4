"""The job that multiplies batches of matrices, tile by tile."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..errors import ClusterError
from ..net.outcome import together
from ..plan.costs import Choice, Offer, apportion
from ..plan.hardware import Traits
from ..plan.regions import Region
from ..plan.tasks import Read, Step, Task, Write, footprint, largest_buffer
from ..plan.tiles import Extent, Tile, choose_tile, order_tiles, steps_of
from ..runtime.device import RemoteDevice
from ..runtime.job import Assignment, Job, Lessons, transfer_seconds
from ..runtime.store import Store
from .gemm import Matrices, Variant

_TASK_SECONDS = 0.02  # long enough to hide the cost of a task
_TASKS_PER_DEVICE = 16
_MEASURABLE_SECONDS = 0.005
_MAX_ELEMENTS = 2**31 - 1  # the kernels index with int


class Operand(NamedTuple):
    """Dense matrices one after another, and which of them each product of the batch takes."""

    store: Store
    matrices: int
    rows: int
    columns: int
    transposed: bool
    picks: np.ndarray


@dataclass
class Tuned:
    """The variant that a device uses, and its rate in units of `Extent.work` a second."""

    variant: Variant
    rate: float


class ProductJob(Job):
    def __init__(
        self,
        a: Operand,
        b: Operand,
        result: Store,
        dtype: np.dtype,
        tuned_for: Callable[[RemoteDevice], Awaitable[Tuned]],
        always_split: bool = False,
    ) -> None:
        self.temporaries: list[Store] = []
        self._operands = a, b
        self._result = result
        self._itemsize = dtype.itemsize
        self._tuned_for = tuned_for
        self._always_split = always_split
        self._whole = Extent(len(a.picks), a.rows, b.columns, a.columns)
        self._tuned: dict[RemoteDevice, Tuned] = {}
        self._variants: dict[Traits, Variant] = {}
        self._parts: dict[tuple[int, range, range, range], Matrices] = {}
        self._batches: dict[range, tuple[list[np.ndarray], Read]] = {}

    async def plan(self, devices: list[RemoteDevice], lessons: Lessons) -> Assignment:
        left_out: dict[str, str] = {}

        async def prepare(device: RemoteDevice) -> None:
            try:
                self._tuned[device] = await self._tuned_for(device)
                self._variants[device.traits] = self._tuned[device].variant
            except ClusterError as error:
                left_out[device.name] = str(error)

        await together(prepare(device) for device in devices if device not in self._tuned)
        offers = {device: self._offer(device) for device in devices if device.name not in left_out}
        batch, m, n, _ = whole = self._whole
        while offers:
            choice = Choice(offers, batch * m * n, self._always_split)
            if tile := self._choose_tile(choice, lessons):
                break
            smallest = min(choice.chosen, key=lessons.memory_of)
            left_out[smallest.name] = f"{lessons.memory_of(smallest)} bytes of memory are too few"
            del offers[smallest]
        else:
            return Assignment({}, {}, left_out)
        tiles = order_tiles(whole, tile, len(choice.chosen))
        tasks = (self._task(each, tile.k) for each in tiles)
        counts = apportion(len(tiles), choice.speeds)
        return Assignment(
            {d: list(itertools.islice(tasks, count)) for d, count in zip(choice.chosen, counts)},
            {device: self._tuned[device].rate for device in choice.chosen},
            {**left_out, **{device.name: why for device, why in choice.left_out.items()}},
            "its result is one number" if batch * m * n == 1 else None,
        )

    def observe(self, device: RemoteDevice, work: float, seconds: float) -> None:
        if seconds > _MEASURABLE_SECONDS:
            tuned = self._tuned[device]
            tuned.rate = (tuned.rate * work / seconds) ** 0.5

    def _offer(self, device: RemoteDevice) -> Offer:
        small, large = sorted((each.store for each in self._operands), key=lambda s: s.nbytes)
        setup, stream = transfer_seconds(small, device), transfer_seconds(large, device)
        if all(each.matrices > 1 for each in self._operands):  # then tasks share nothing
            setup, stream = 0.0, setup + stream
        if self._result.home is not None:
            stream += self._result.nbytes / device.link.pipe.bytes_per_second
        return Offer(self._whole.work / self._tuned[device].rate, stream, setup)

    def _choose_tile(self, choice: Choice[RemoteDevice], lessons: Lessons) -> Extent | None:
        devices, whole = choice.chosen, self._whole
        each = min(max(int(choice.seconds / _TASK_SECONDS), 1), _TASKS_PER_DEVICE)
        if len(devices) == 1:  # then tiles only serve to overlap transfers with computing
            offer = self._offer(devices[0])
            each = min(each, max(int((offer.setup + offer.stream) / _TASK_SECONDS * 2), 1))
        elif self._always_split:
            each = max(each, 4)
        # A node's devices share its memory.
        neighbours = {d: sum(other.link is d.link for other in devices) for d in devices}
        limits = {
            (d.traits, d.memory.page, min(lessons.memory_of(d), d.link.memory // neighbours[d]))
            for d in devices
        }

        def fits(tile: Extent) -> bool:
            share = 1 if whole.count(tile) == 1 and tile.k == whole.k else 3  # for the pipeline
            return all(
                self._fits(tile, traits, page, room // share) for traits, page, room in limits
            )

        multiples = self._tuned[devices[0]].variant.tile_multiple
        return choose_tile(whole, multiples, fits, each * len(devices), len(devices))

    def _fits(self, tile: Extent, traits: Traits, page: int, memory: int) -> bool:
        batch, m, n, k = tile
        largest = min(traits.largest_buffer, _MAX_ELEMENTS * self._itemsize)
        if batch * m * n * self._itemsize > min(memory, largest):
            return False
        first = Tile(range(batch), range(m), range(n))
        steps = self._steps(first, [range(k)], traits)
        return sum(footprint(steps, page)) <= memory and largest_buffer(steps) <= largest

    def _task(self, tile: Tile, depth: int) -> Task:
        work = Extent(len(tile.batch), len(tile.rows), len(tile.columns), self._whole.k).work
        return Task(work, functools.partial(self._steps, tile, steps_of(self._whole.k, depth)))

    def _steps(self, tile: Tile, depths: list[range], traits: Traits) -> list[Step]:
        result = Write(self._result, Region.box(self._whole[:3], self._itemsize, tile))
        _, pairs = self._batch(tile.batch)
        return [
            self._variants[traits].multiply(
                self._part(0, tile.batch, tile.rows, depth),
                self._part(1, tile.batch, depth, tile.columns),
                result,
                pairs,
                len(tile.batch),
                accumulate=depth.start > 0,
            )
            for depth in depths
        ]

    def _batch(self, batch: range) -> tuple[list[np.ndarray], Read]:
        """The matrices of each operand that these products take, and how they pair up."""
        if batch not in self._batches:
            used, ranks = zip(
                *(
                    np.unique(operand.picks[batch.start : batch.stop], return_inverse=True)
                    for operand in self._operands
                )
            )
            table = Store.borrow(np.stack(ranks, axis=1).astype("<i4"))
            self.temporaries.append(table)
            self._batches[batch] = list(used), Read(table, table.whole)
        return self._batches[batch]

    def _part(self, side: int, batch: range, rows: range, columns: range) -> Matrices:
        key = side, batch, rows, columns
        if key not in self._parts:
            operand, used = self._operands[side], self._batch(batch)[0][side]
            order = -1 if operand.transposed else 1
            shape = operand.matrices, *(operand.rows, operand.columns)[::order]
            region = Region.box(shape, self._itemsize, [used, *(rows, columns)[::order]])
            self._parts[key] = Matrices(
                Read(operand.store, region), len(used), len(rows), len(columns), operand.transposed
            )
        return self._parts[key]
