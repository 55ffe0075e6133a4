"""One member's part in a training step: its samples, forward, the loss, and backward."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple, Union

from ...ops.tensor.arch import Arch
from ...ops.training import batches, sums
from ...ops.training.sums import AllReduce, Total
from ...plan.tasks import Launch, Port, Scratch, Variable
from ...plan.tiles import ceiling, even_parts
from ...plan.views import View
from ..graph.builder import Graph
from ..graph.gradients import WeightGradients, differentiate
from ..graph.network import Form, Network
from ..graph.nodes import LossGradient
from ..graph.values import Constants, Value
from .chain import Chain
from .samples import Layout, Part
from .tracing import Training

PORTS = {part: Port(part.value, 0) for part in Part}
_BUCKET_BYTES = 256 << 10  # smaller gradients are summed together, to save messages


class Finished(NamedTuple):
    """A mark among launches: this device's gradient of the next bucket is complete."""

    bucket: range


Mark = Union[AllReduce, Finished]


@dataclass(frozen=True)
class Recipe:
    """All that decides a step's launches, apart from who runs it."""

    chain: Chain
    layout: Layout
    loss: str
    rule: str | None  # with none, the gradient goes to the master
    spares_biases: bool = False  # from weight decay

    @functools.cached_property
    def buckets(self) -> list[range]:
        """The ranges of weights whose gradients are summed together, the last layers' first."""
        buckets, end = [], self.chain.learnt_size
        for part in reversed(self.chain.learnt):
            if (end - part.start) * self.chain.dtype.itemsize >= _BUCKET_BYTES or not part.start:
                buckets.append(range(part.start, end))
                end = part.start
        return buckets


class Share(NamedTuple):
    """One device's part of each batch."""

    arch: Arch
    slots: range
    most: int  # samples in one pass


def gradient_of(arch: Arch, bucket: range) -> Scratch:
    return arch.scratch(f"gradient {bucket.start}", len(bucket))


def member_step(recipe: Recipe, share: Share, batch: int) -> list[Launch | Mark]:
    """Lists one device's launches for a step, with marks where the devices must exchange sums.

    Every device has the same marks. Those of gradients are for whole buckets.
    """
    arch, slots = share.arch, range(share.slots.start, min(share.slots.stop, batch))
    if not slots:
        return _idle(recipe, share, batch)
    entries: list[Launch | Mark] = []
    parts = even_parts(len(slots), ceiling(len(slots), share.most), arch.variant.tile_multiple[0])
    for part in parts:
        entries += (
            entry
            for entry in _pass(recipe, share, batch, part)
            if not isinstance(entry, Finished) or part is parts[-1]
        )
    return entries


def _idle(recipe: Recipe, share: Share, batch: int) -> list[Launch | Mark]:
    """Lists the step of a device that a short batch leaves no sample: it adds zeros to each sum."""
    arch = share.arch
    entries: list[Launch | Mark] = [
        sums.add_parts(arch, PORTS[Part.ZEROS], 0, (1, 1), _loss(False))
    ]
    for entry in member_step(recipe, Share(arch, range(1), 1), batch):
        if isinstance(entry, AllReduce):
            entries += sums.clear(arch, entry.buffer, entry.size), entry
        elif isinstance(entry, Finished):
            entries += sums.clear(arch, gradient_of(arch, entry.bucket), len(entry.bucket)), entry
    return entries


def _loss(accumulate: bool) -> Total:
    return Total(PORTS[Part.LOSSES], Variable("turn"), accumulate)


def _pass(recipe: Recipe, share: Share, batch: int, part: range) -> list[Launch | Mark]:
    """Lists the forward and backward launches for some of a device's samples.

    `part` counts from the member's first slot. Passes after the first add to its results.
    """
    arch, chain, layout, is_later = share.arch, recipe.chain, recipe.layout, part.start > 0
    entries: list[Launch | Mark] = []
    graph = Graph(Constants(chain.dtype), len(part))

    def take(which: Part, shape: tuple[int, ...]) -> View:
        width, source = math.prod(shape), PORTS[which]
        table, is_sparse = (len(part), width), layout.is_sparse and which is Part.X
        view = graph.new((len(part), *shape))
        if layout.turns == 1 and not is_sparse:
            view.buffer.bound = source
            return view._replace(start=part.start * width)
        taken = view.buffer.bound = arch.scratch(which.name, view.size)
        turn, first_row = (Variable("turns"), Variable("turn")), layout.first_row(share.slots.start)
        order = batches.RowOrder(PORTS[Part.ORDER], *turn, part.start, first_row)
        if is_sparse:
            rows = PORTS[Part.STARTS], PORTS[Part.INDICES], source
            entries.append(sums.clear(arch, taken, view.size))
            entries.append(batches.take_sparse_rows(arch, order, rows, taken, table))
        else:
            entries.append(batches.take_rows(arch, order, source, taken, table))
        return view

    x = take(Part.X, chain.input_shape)
    targets = take(Part.TARGETS, (layout.targets,)) if layout.targets else x
    importance = take(Part.IMPORTANCE, (layout.importances,)) if layout.importances else None
    kept = PORTS[Part.NEXT_WEIGHTS if recipe.rule else Part.GRADIENT]
    slot = share.slots.start + part.start
    training = Training(batch, slot, kept, Variable("key"), not recipe.rule)
    weights = Value(chain.size, chain.dtype, PORTS[Part.WEIGHTS])
    y = graph.reshape(chain.trace(graph, x, weights, training), (len(part), chain.output_size))
    given = y, graph.reshape(targets, (len(part), targets.size // len(part))), importance
    loss = LossGradient(graph.new(y.shape), *given, recipe.loss, Variable("scale"), _loss(is_later))
    sums_of = {
        each: Value(len(each), chain.dtype, gradient_of(arch, each)) for each in recipe.buckets
    }

    def place_of(view: View) -> View:
        bucket = next(each for each in recipe.buckets if view.start in each)
        return view._replace(buffer=sums_of[bucket], start=view.start - bucket.start)

    results = WeightGradients(weights, place_of, is_later, PORTS[Part.ZEROS])
    differentiate(graph, y, graph.add(loss), results)
    network = Network(graph, [], [])
    last_writers = {node.y.buffer: node for node in network.nodes}
    finishing = {last_writers[value]: bucket for bucket, value in sums_of.items()}
    for node, lowered in zip(network.nodes, network.lowered(Form(arch, 1, True), 1)):
        entries += lowered.launches
        if bucket := finishing.get(node):
            entries += *_zero_idle_biases(arch, chain, bucket), Finished(bucket)
    return entries


def _zero_idle_biases(arch: Arch, chain: Chain, bucket: range) -> list[Launch]:
    """Their gradient is only rounding, which Adam would make into whole steps."""
    buffer = gradient_of(arch, bucket)
    return [
        sums.add_parts(arch, buffer, 0, (1, len(idle)), Total(buffer, idle.start - bucket.start))
        for idle in chain.idle_biases
        if idle.start in bucket
    ]
