"""A training set, laid out so that any team draws the same batches from what its members hold.

A batch has *slots*. Sample i belongs to slot i mod slots for good, and each epoch shuffles the
samples within each slot. A member holds a run of slots, so its share of every batch is the same,
and no sample ever moves. Rows are stored slot by slot.
"""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

import numpy as np

from ...ops.sources import MAX_ELEMENTS
from ...plan.regions import Region
from ...plan.tasks import Read
from ...plan.tiles import ceiling
from ...runtime.context import Context
from ...runtime.memory.buffer import Buffer
from ...runtime.queue.engine import Engine
from ..graph.values import Constant

_COPIED_ROWS = 1024  # at a time, so that converting needs little more memory than its result
_MOST_TURNS = 256  # in a job
_JOB_SHARE = 0.25  # of the smallest device's memory, for the samples of one job


class Part(enum.IntEnum):
    """The ports of a training routine."""

    X, STARTS, INDICES, TARGETS, IMPORTANCE, ORDER, ZEROS, LOSSES = range(8)
    WEIGHTS, MOMENTS, NEXT_WEIGHTS, NEXT_MOMENTS, GRADIENT = range(8, 13)


class Layout(NamedTuple):
    """How a training set's samples are arranged in slots and rows."""

    total: int
    slots: int
    is_sparse: bool
    targets: int  # in a row; with none, a sample is its own target
    importances: int  # in a row

    @property
    def turns(self) -> int:
        """How many batches an epoch has."""
        return ceiling(self.total, self.slots)

    def batch(self, turn: int) -> int:
        return min(self.slots, self.total - turn * self.slots)

    def first_row(self, slot: Any) -> Any:
        each, spare = divmod(self.total, self.slots)
        return slot * each + np.minimum(slot, spare)

    def stored(self) -> np.ndarray:
        """Which sample is in each row."""
        return np.argsort(np.arange(self.total) % self.slots, kind="stable")

    def order(self, random: np.random.Generator | None) -> np.ndarray:
        """Draws the row for each slot and turn.

        Slots past a short batch's end repeat their first.
        """
        edges = self.first_row(np.arange(self.slots + 1))[:, None]
        picks = np.broadcast_to(np.arange(self.turns), (self.slots, self.turns))
        exists = picks < np.diff(edges, axis=0)
        if random and self.turns > 1:
            picks = np.where(exists, random.random(picks.shape), 1).argsort(1, kind="stable")
        return np.ascontiguousarray(edges[:-1] + picks * exists, "<i4")


class Data(NamedTuple):
    """A training set as the user gave it, with a row for each sample.

    `x` is an array or CSR matrix.
    """

    x: Any
    targets: np.ndarray | None
    importance: np.ndarray | None = None

    def take(self, rows: np.ndarray) -> Data:
        return Data(*(None if part is None else part[rows] for part in self))

    def layout(self, batch: int) -> Layout:
        total = self.x.shape[0]
        widths = (0 if part is None else part.size // total for part in self[1:])
        return Layout(total, min(batch, total), not isinstance(self.x, np.ndarray), *widths)

    def nbytes(self, dtype: np.dtype[Any]) -> int:
        """Its size on the nodes. Each entry of a sparse matrix also has an index."""
        indices = 0 if isinstance(self.x, np.ndarray) else 4 * (self.x.size + self.x.shape[0])
        return int(indices + dtype.itemsize * sum(part.size for part in self if part is not None))


class Samples:
    """Samples converted into buffers, slot by slot.

    Given an engine, their copies stay on the nodes until this is garbage collected.
    """

    def __init__(self, data: Data, batch: int, dtype: np.dtype[Any], engine: Engine | None) -> None:
        x, targets, importance = data
        self.layout = data.layout(batch)
        self._stored = self.layout.stored()
        self._arrays: dict[Part, np.ndarray] = {}
        for part, values in (Part.TARGETS, targets), (Part.IMPORTANCE, importance):
            if values is not None:
                self._arrays[part] = self._by_slots(values, dtype)
        if self.layout.is_sparse:
            x.check_format()  # a kernel would write wherever an index points
            if x.nnz > MAX_ELEMENTS:
                raise ValueError(f"X has {x.nnz} entries; the most is {MAX_ELEMENTS}")
            x = x[self._stored]
            x.sum_duplicates()
            # One more entry, so that no device's part is empty.
            self._arrays[Part.X] = _converted(np.append(x.data, 0), dtype)
            self._arrays[Part.INDICES] = np.append(x.indices, 0).astype("<i4")
            self._arrays[Part.STARTS] = x.indptr.astype("<i4")
        else:
            self._arrays[Part.X] = self._by_slots(x, dtype)
        self.nbytes = sum(array.nbytes for array in self._arrays.values())
        self._constants = {
            part: Constant(x.reshape(-1), None, engine.release)
            for part, x in self._arrays.items()
            if engine
        }
        self.buffers = {
            part: self._constants[part].read.array if engine else Buffer.borrow(array)
            for part, array in self._arrays.items()
        }

    def reads(self, slots: range) -> dict[int, Read]:
        """Says which bytes a device with these slots reads, by port."""
        first, end = (int(self.layout.first_row(slot)) for slot in (slots.start, slots.stop))
        spans = dict.fromkeys(self.buffers, (first, end))
        if self.layout.is_sparse:
            starts = self._arrays[Part.STARTS]
            spans[Part.X] = spans[Part.INDICES] = int(starts[first]), int(starts[end]) + 1
            spans[Part.STARTS] = first, end + 1
        return {
            part: Read(
                self.buffers[part], Region.span(*(n * self._arrays[part][0].nbytes for n in span))
            )
            for part, span in spans.items()
        }

    def _by_slots(self, values: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
        if self.layout.turns == 1 or self.layout.slots == 1:
            return _converted(values, dtype).reshape(len(values), -1)
        rows = np.empty(values.shape, dtype)
        for start in range(0, len(rows), _COPIED_ROWS):
            part = slice(start, start + _COPIED_ROWS)
            rows[part] = _converted(values[self._stored[part]], dtype)
        return rows.reshape(len(rows), -1)


class TrainingSet:
    """The samples of a fit.

    A job uses them all if the nodes can hold them, or else only its part.
    """

    def __init__(
        self, data: Data, batch: int, dtype: np.dtype[Any], context: Context, stays: bool = True
    ) -> None:
        self.layout, self._data, self._dtype = data.layout(batch), data, dtype
        self.context, self._stored = context, self.layout.stored()
        rooms = [device.memory.capacity for device in context.fleet.within(context.scope)]
        nbytes, self.whole = data.nbytes(dtype), None
        if self.layout.turns == 1 or nbytes < (sum(rooms) or np.inf):
            self.whole = Samples(data, batch, dtype, context.engine if stays else None)
        # So that any device that survives alone can do a job again.
        turns = _JOB_SHARE * min(rooms, default=np.inf) / nbytes * self.layout.turns
        self.most_turns = max(int(min(turns, _MOST_TURNS)), 1)

    def part(self, order: np.ndarray, count: int) -> Samples:
        """Takes the first `count` samples of those turns, in the same slots."""
        taken = self._data.take(self._stored[order.T.ravel()[:count]])
        return Samples(taken, self.layout.slots, self._dtype, None)

    def importance(self, rows: np.ndarray) -> float:
        """Adds up the sample weights of those rows."""
        if (given := self._data.importance) is None:
            return len(rows)
        return float(given[self._stored[rows]].reshape(len(rows), -1).mean(1).sum())


def _converted(values: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    try:
        with np.errstate(over="raise"):
            return np.ascontiguousarray(values, dtype)
    except FloatingPointError:
        raise ValueError(f"the training data has a value too large for {dtype}") from None
