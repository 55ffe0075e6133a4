"""The job that convolves NCHW images, piece by piece."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..plan.costs import Choice, Offer
from ..plan.hardware import Traits
from ..plan.regions import Region
from ..plan.tasks import Launch, Read, Step, Task, Write, bind
from ..plan.windows import ConvPiece, ConvShape, Cuts, choose_cuts, cut_layer
from ..runtime.device import RemoteDevice
from ..runtime.execute.job import fetch_seconds, offer, transfer_seconds
from ..runtime.memory.buffer import Buffer
from .builtin import BuiltinJob, Room, in_runs
from .gemm import Variant
from .tensor.arch import Arch
from .tensor.channels_first import choose, convolve_channels_first
from .tensor.methods import Convolve
from .tuning import Tuner


class ConvRecipe(NamedTuple):
    """All that decides a layer's launches, but for the device. Calls alike share their plans."""

    layer: ConvShape
    has_bias: bool
    keeps_weights: bool
    memory: int = 0  # the least that a chosen device has

    def work(self, variant: Variant, traits: Traits) -> float:
        return self._method(Arch.of(variant, traits, self.memory), self.layer)[1]

    def launches(self, variant: Variant, traits: Traits, part: ConvShape) -> list[Launch]:
        arch = Arch.of(variant, traits, self.memory)
        # As for the whole batch, so that all pieces share one form of the weights.
        whole = self.layer._replace(groups=part.groups, outputs=part.outputs)
        return convolve_channels_first(arch, part, self._method(arch, whole)[0], self.has_bias)

    def _method(self, arch: Arch, layer: ConvShape) -> tuple[Convolve | None, float]:
        may_grow = 16 * math.prod(self.layer.filter_shape) * arch.dtype.itemsize < self.memory
        return choose(arch, layer, self.keeps_weights, may_grow)


@functools.lru_cache(maxsize=256)
def _cuts(
    recipe: ConvRecipe, rooms: frozenset[tuple[Room, Variant]], wanted: int, devices: int, unit: int
) -> Cuts | None:
    def fits(part: ConvShape, room: Room, variant: Variant) -> bool:
        shapes = part.input_shape, part.output_shape, part.filter_shape, part.filter_shape[:1]
        sizes = [math.prod(shape) * variant.dtype.itemsize for shape in shapes]
        if sum(sizes) > room.memory or max(sizes) > room.largest_buffer:
            return False
        stand_ins = [Read(n, Region.span(0, size)) for n, size in enumerate(sizes)]
        step = bind(recipe.launches(variant, room.traits, part), stand_ins)
        return room.holds([step], in_flight=1 if part == recipe.layer else 3)

    return choose_cuts(
        recipe.layer, wanted, devices, unit, lambda part: all(fits(part, *each) for each in rooms)
    )


class ConvolutionJob(BuiltinJob):
    def __init__(
        self,
        layer: ConvShape,
        operands: Sequence[Buffer],
        result: Buffer,
        dtype: np.dtype[Any],
        tuner: Tuner,
        always_split: bool,
    ) -> None:
        """`operands` are the images, the weights, and the bias if there is one."""
        super().__init__(dtype, tuner.tuned_for, always_split)
        self._layer, self._result = layer, result
        self._x, self._weights, *self._bias = operands
        self._recipe = ConvRecipe(layer, bool(self._bias), self._weights.home is None)
        self._reads_once = True
        self.buffers = [*operands, result]
        self.names = *("x", "w", "bias")[: len(operands)], "the result"

    def graph_keys(self) -> Iterable[Hashable]:
        # With the filters themselves, as a graph uses the form of them that its devices keep.
        return [(self._layer, self._dtype, self._weights, *self._bias, self._x in self.buffers[1:])]

    def observe(self, device: RemoteDevice, work: float, seconds: float) -> None:
        """Layers differ too much for one to tell of the next, so matmul's rate stands."""

    @property
    def _most_tasks(self) -> int:
        return math.prod(self._layer.output_shape[:3])

    def _offer(self, device: RemoteDevice) -> Offer:
        small, large = sorted((self._x, self._weights), key=lambda buffer: buffer.nbytes)
        setup, stream = transfer_seconds(small, device), transfer_seconds(large, device)
        recipe = self._recipe._replace(memory=device.memory.capacity)
        work = recipe.work(self._variants[device.traits], device.traits)
        return offer(
            device, work / self._rate(device), setup, stream, fetch_seconds(self._result, device)
        )

    def _tasks(self, choice: Choice[RemoteDevice], rooms: set[Room]) -> list[list[Task]] | None:
        layer, traits = self._layer, choice.chosen[0].traits
        self._recipe = self._recipe._replace(memory=min(room.memory for room in rooms))
        rooms_and_variants = frozenset((room, self._variants[room.traits]) for room in rooms)
        unit = self._variants[traits].tile_multiple[1]
        wanted, devices = self._tasks_wanted(choice), len(choice.chosen)
        cuts = _cuts(self._recipe, rooms_and_variants, wanted, devices, unit)
        if not cuts:
            return None
        self._reads_once = self._x.home is not None and cuts.channels <= layer.groups
        work = self._recipe.work(self._variants[traits], traits) / math.prod(layer.output_shape)
        tasks = [
            Task(work * math.prod(piece.layer.output_shape), functools.partial(self._steps, piece))
            for piece in cut_layer(layer, cuts, unit)
        ]
        return in_runs(tasks, choice)

    def _steps(self, piece: ConvPiece, traits: Traits) -> list[Step]:
        layer, size = self._layer, self._dtype.itemsize
        seen = piece.images, piece.input_channels, piece.input_rows
        x = Read(self._x, Region.box(layer.input_shape, size, seen), self._reads_once)
        y = Write(self._result, Region.box(layer.output_shape, size, piece[:3]))
        shapes = layer.filter_shape, layer.filter_shape[:1]
        filters = (
            Read(buffer, Region.box(shape, size, [piece.channels]))
            for buffer, shape in zip([self._weights, *self._bias], shapes)
        )
        launches = self._recipe.launches(self._variants[traits], traits, piece.layer)
        return [bind(launches, [x, y, *filters])]
