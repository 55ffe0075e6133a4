"""The job that convolves NCHW images, piece by piece."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..plan.costs import Choice, Offer
from ..plan.hardware import Traits
from ..plan.regions import Region
from ..plan.tasks import Launch, Read, Step, Task, Write, bind
from ..plan.windows import Layer, Piece, choose_cuts, cut_layer
from ..runtime.device import RemoteDevice
from ..runtime.job import transfer_seconds
from ..runtime.store import Store
from .builtin import BuiltinJob, Room
from .tensor.channels_first import convolve_channels_first
from .tensor.kit import Kit
from .tensor.methods import MOVE_COST, Method, choose_method
from .tuning import Tuner


class ConvolutionJob(BuiltinJob):
    def __init__(
        self,
        layer: Layer,
        operands: Sequence[Store],
        result: Store,
        dtype: np.dtype[Any],
        tuner: Tuner,
        always_split: bool,
    ) -> None:
        """`operands` are the images, the weights, and the bias if there is one."""
        super().__init__(dtype, tuner.tuned_for, always_split)
        self._layer, self._result = layer, result
        self._x, self._weights, *self._bias = operands
        self._memory = 0  # the least that a chosen device has
        self._reads_once = True

    def observe(self, device: RemoteDevice, work: float, seconds: float) -> None:
        """Layers differ too much for one to tell of the next, so matmul's rate stands."""

    @property
    def _most_tasks(self) -> int:
        return math.prod(self._layer.output_shape[:3])

    def _work(self, traits: Traits, memory: int) -> float:
        layer = self._layer
        kit = Kit.of(self._variants[traits], traits, memory)
        reordering = MOVE_COST * (math.prod(layer.input_shape) + math.prod(layer.output_shape))
        return reordering + self._method(kit, layer, memory).work

    def _method(self, kit: Kit, layer: Layer, memory: int) -> Method:
        may_grow = 16 * self._weights.nbytes < memory
        return choose_method(kit, layer, self._weights.home is None, may_grow)

    def _offer(self, device: RemoteDevice) -> Offer:
        small, large = sorted((self._x, self._weights), key=lambda store: store.nbytes)
        setup, stream = transfer_seconds(small, device), transfer_seconds(large, device)
        if self._result.home is not None:
            stream += self._result.nbytes / device.link.pipe.bytes_per_second
        work = self._work(device.traits, device.memory.capacity)
        return Offer(work / self._rate(device), stream, setup)

    def _tasks(self, choice: Choice[RemoteDevice], rooms: set[Room]) -> list[Task] | None:
        layer, traits = self._layer, choice.chosen[0].traits
        self._memory = min(room.memory for room in rooms)

        def fits(part: Layer) -> bool:
            sizes = part.input_shape, part.output_shape, part.filter_shape, part.filter_shape[:1]
            nbytes = [math.prod(shape) * self._dtype.itemsize for shape in sizes]
            if sum(nbytes) > self._memory or any(max(nbytes) > r.largest_buffer for r in rooms):
                return False
            stand_ins = [Read(n, Region.span(0, size)) for n, size in enumerate(nbytes)]
            in_flight = 1 if part == layer else 3
            return all(
                room.holds([bind(self._launches(room.traits, part), stand_ins)], in_flight)
                for room in rooms
            )

        unit = self._variants[traits].tile_multiple[1]
        cuts = choose_cuts(layer, self._tasks_wanted(choice), len(choice.chosen), unit, fits)
        if not cuts:
            return None
        self._reads_once = self._x.home is not None and cuts.channels <= layer.groups
        work = self._work(traits, self._memory) / math.prod(layer.output_shape)
        return [
            Task(work * math.prod(piece.layer.output_shape), functools.partial(self._steps, piece))
            for piece in cut_layer(layer, cuts, unit)
        ]

    def _steps(self, piece: Piece, traits: Traits) -> list[Step]:
        layer, size = self._layer, self._dtype.itemsize
        seen = piece.images, piece.input_channels, piece.input_rows
        x = Read(self._x, Region.box(layer.input_shape, size, seen), self._reads_once)
        y = Write(self._result, Region.box(layer.output_shape, size, piece[:3]))
        shapes = layer.filter_shape, layer.filter_shape[:1]
        filters = (
            Read(store, Region.box(shape, size, [piece.channels]))
            for store, shape in zip([self._weights, *self._bias], shapes)
        )
        return [bind(self._launches(traits, piece.layer), [x, y, *filters])]

    def _launches(self, traits: Traits, layer: Layer) -> list[Launch]:
        kit = Kit.of(self._variants[traits], traits, self._memory)
        # As for the whole batch, so that all pieces share one form of the weights.
        whole = self._layer._replace(groups=layer.groups, outputs=layer.outputs)
        convolve = self._method(kit, whole, self._memory).convolve
        return convolve_channels_first(kit, layer, convolve, bool(self._bias))
