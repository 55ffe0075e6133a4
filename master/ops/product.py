"""The job that multiplies batches of matrices, tile by tile."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np

from ..plan.costs import Choice, Offer
from ..plan.hardware import Traits
from ..plan.regions import Region
from ..plan.tasks import Read, Step, Task, Write
from ..plan.tiles import Extent, Tile, choose_tile, deal_in_grid, order_tiles, steps_of
from ..runtime.device import RemoteDevice
from ..runtime.execute.job import fetch_seconds, offer, transfer_seconds
from ..runtime.memory.buffer import Buffer
from .builtin import BuiltinJob, Room, TunedFor, in_runs
from .gemm import Matrices

_MEASURABLE_SECONDS, _TELLING_SECONDS = 0.005, 0.5
_FEW = 512  # products of a batch whose graph is worth keeping
# Limits on cutting finer: the part of the job's time that computing may lag by anyway, panels
# along a device's side, a tile's seconds on a device, and the master's for a launch or a transfer.
_BEHIND, _MOST_PANELS, _SHORTEST_SECONDS, _COMMAND_SECONDS = 0.025, 10, 0.03, 0.0008


class Operand(NamedTuple):
    """Dense matrices one after another, and which of them each product of the batch takes."""

    buffer: Buffer
    matrices: int
    rows: int
    columns: int
    transposed: bool
    picks: np.ndarray


class ProductJob(BuiltinJob):
    """Multiplies two operands, with a tile of the result in each task."""

    _reads_ahead = True

    def __init__(
        self,
        a: Operand,
        b: Operand,
        result: Buffer,
        dtype: np.dtype,
        tuned_for: TunedFor,
        always_split: bool = False,
    ) -> None:
        super().__init__(dtype, tuned_for, always_split)
        self.temporaries: list[Buffer] = []
        self._operands = a, b
        self._result, self.buffers = result, [a.buffer, b.buffer, result]
        self.names = "a", "b", "the result"
        self._itemsize = dtype.itemsize
        self._whole = Extent(len(a.picks), a.rows, b.columns, a.columns)
        self._parts: dict[tuple[int, range, range, range], Matrices] = {}
        self._batches: dict[range, tuple[list[np.ndarray], Read]] = {}

    def graph_keys(self) -> Iterable[Hashable]:
        a, b = self._operands
        shapes = a[1:5], b[1:5], a.picks.tobytes(), b.picks.tobytes()
        return [(*shapes, self._itemsize, a.buffer is b.buffer)] if len(a.picks) <= _FEW else []

    def observe(self, device: RemoteDevice, work: float, seconds: float) -> None:
        """Updates the device's rate. Brief products run below it, so they count for little."""
        tuned, weight = self._tuned[device], min(seconds / _TELLING_SECONDS, 1) / 2
        if seconds > _MEASURABLE_SECONDS:
            tuned.measured.observe(work / seconds, weight, time.monotonic(), tuned.usual)

    @property
    def _most_tasks(self) -> int:
        return math.prod(self._whole[:3])

    def _offer(self, device: RemoteDevice) -> Offer:
        small, large = sorted((each.buffer for each in self._operands), key=lambda s: s.nbytes)
        setup, stream = transfer_seconds(small, device), transfer_seconds(large, device)
        if all(each.matrices > 1 for each in self._operands):  # then tasks share nothing
            setup, stream = 0.0, setup + stream
        down = fetch_seconds(self._result, device)
        return offer(device, self._whole.work / self._rate(device), setup, stream, down)

    def _tasks(self, choice: Choice[RemoteDevice], rooms: set[Room]) -> list[list[Task]] | None:
        devices, whole = choice.chosen, self._whole

        def fits(tile: Extent) -> bool:
            in_flight = 1 if whole.count(tile) == 1 and tile.k == whole.k else 3
            return all(self._fits(tile, room, in_flight) for room in rooms)

        multiples = self._tuned[devices[0]].variant.tile_multiple
        wanted = self._tasks_wanted(choice)
        if len(devices) > 1 and self._offer(devices[0]).relays:
            link = min(device.link.pipe.bytes_per_second for device in devices)
            each = self._tiles_for_each(choice, wanted // len(devices))
            tiles = deal_in_grid(whole, multiples, choice.speeds, each, self._itemsize / link)
            if tiles and self._holds_grid(tiles, rooms):
                return [[self._task(tile, whole.k) for tile in own] for own in tiles]
        if not (tile := choose_tile(whole, multiples, fits, wanted, len(devices))):
            return None
        tiles = in_runs(order_tiles(whole, tile, len(devices)), choice)
        return [[self._task(each, tile.k) for each in own] for own in tiles]

    def _tiles_for_each(self, choice: Choice[RemoteDevice], wanted: int) -> int:
        """How many tiles a device gets: enough to follow close on arriving operands, if it can.

        With u by u tiles, it is behind by half the time in which a u-th of the operands arrives.
        The master has it compute and send each tile, and fetch and pack each of 2u panels.
        """
        best, computing = self._offer(choice.chosen[0]), choice.compute_seconds
        arriving = (best.setup + best.stream) * best.trunk_share
        seconds = max(arriving, computing)
        side = min(arriving / (2 * _BEHIND * seconds), _MOST_PANELS)
        affordable = math.sqrt(1 + seconds / (2 * _COMMAND_SECONDS * len(choice.chosen))) - 1
        fine = max(wanted, min(side**2, computing / _SHORTEST_SECONDS))
        return round(min(fine, max(affordable**2, min(wanted, 4))))

    def _holds_grid(self, tiles: list[list[Tile]], rooms: set[Room]) -> bool:
        """Whether each device has room for its tiles, and for all its panels, plain and packed."""
        rows, columns = ([{tile[axis] for tile in own} for own in tiles] for axis in (1, 2))
        m, n = (max(len(panel) for own in side for panel in own) for side in (rows, columns))
        widest = max(sum(map(len, (*down, *across))) for down, across in zip(rows, columns))
        largest, held = Extent(1, m, n, self._whole.k), 3 * widest * self._whole.k * self._itemsize
        return all(held <= room.memory and self._fits(largest, room, 3) for room in rooms)

    def _fits(self, tile: Extent, room: Room, in_flight: int) -> bool:
        batch, m, n, k = tile
        if batch * m * n * self._itemsize > min(room.memory, room.largest_buffer):
            return False
        first = Tile(range(batch), range(m), range(n))
        return room.holds(self._steps(first, [range(k)], room.traits), in_flight)

    def _task(self, tile: Tile, depth: int) -> Task:
        work = Extent(len(tile.batch), len(tile.rows), len(tile.columns), self._whole.k).work
        steps = functools.partial(self._steps, tile, steps_of(self._whole.k, depth))
        return Task(work, functools.cache(steps))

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
            table = Buffer.borrow(np.stack(ranks, axis=1).astype("<i4"))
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
                Read(operand.buffer, region), len(used), len(rows), len(columns), operand.transposed
            )
        return self._parts[key]
