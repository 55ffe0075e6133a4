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
from ..plan.tasks import Launch, Read, Step, Task, Write
from ..plan.tiles import ceiling
from ..plan.views import View
from ..plan.windows import Cuts, Layer, Piece, choose_cuts, cut_layer
from ..runtime.device import RemoteDevice
from ..runtime.job import transfer_seconds
from ..runtime.store import Store
from .builtin import BuiltinJob, Room
from .tensor import maps, thin
from .tensor.filters import Filters
from .tensor.kit import Kit, Result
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
            sizes = (part.input_shape, part.filter_shape, part.output_shape)
            nbytes = [math.prod(shape) * self._dtype.itemsize for shape in sizes]
            if sum(nbytes) > self._memory or any(max(nbytes) > r.largest_buffer for r in rooms):
                return False
            x, weights, y = (Read(name, Region.span(0, n)) for name, n in enumerate(nbytes))
            in_flight = 1 if part == layer else 3
            return all(
                room.holds([self._launches(room.traits, part, x, Filters(weights), y)], in_flight)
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
        filters = Filters(
            Read(self._weights, Region.box(layer.filter_shape, size, [piece.channels])),
            *(
                Read(bias, Region.box(layer.filter_shape[:1], size, [piece.channels]))
                for bias in self._bias
            ),
        )
        y = Write(self._result, Region.box(layer.output_shape, size, piece[:3]))
        return [self._launches(traits, piece.layer, x, filters, y)]

    def _launches(
        self, traits: Traits, layer: Layer, x: Any, filters: Filters, y: Any
    ) -> list[Launch]:
        """In rounds, each of which turns a few images or rows channels-last and back."""
        kit = Kit.of(self._variants[traits], traits, self._memory)
        if thin.suits_planes(kit, layer):
            return [thin.convolve_planes(kit, layer, x, filters, y)]
        # As for the whole batch, so that all pieces share one form of the weights.
        whole = self._layer._replace(groups=layer.groups, outputs=layer.outputs)
        convolve = self._method(kit, whole, self._memory).convolve
        # Each round reads all of the weights, so it should not be much smaller than they are.
        round_bytes = min(max(kit.round_bytes, 2 * filters.weights.nbytes), 4 * kit.round_bytes)
        launches = []
        for part in cut_layer(layer, Cuts(ceiling(x.nbytes + y.nbytes, round_bytes), 1), 1):
            source = View.dense(x, layer.input_shape).sliced(0, part.images)
            source = source.sliced(2, part.input_rows)
            target = View.dense(y, layer.output_shape).sliced(0, part.images).sliced(2, part.rows)
            inputs, outputs = source, target
            if not source.has_inner_channels:
                inputs = View.channels_last(kit.scratch("inputs", source.size), source.shape)
                launches += maps.copy(kit, inputs, source)
            if not target.pixel_step:
                outputs = View.channels_last(kit.scratch("outputs", target.size), target.shape)
            launches += convolve(kit, part.layer, inputs, filters, Result(outputs))
            if outputs is not target:
                launches += maps.copy(kit, target, outputs)
        return launches
