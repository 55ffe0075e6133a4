"""One member's part in a training step: its samples, forward, the loss, and backward."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...ops.tensor.arch import Arch
from ...ops.training import batches, losses, sums
from ...ops.training.sums import Total
from ...plan.tasks import Launch, Port, Scratch, Variable
from ...plan.tiles import ceiling, even_parts
from ...plan.views import View
from .chain import Chain
from .layers import Batch
from .samples import Layout, Part
from .tape import AllReduce, Backprop, Finished, Mark, Tape

PORTS = {part: Port(part.value, 0) for part in Part}
_BUCKET_BYTES = 256 << 10  # smaller gradients are summed together, to save messages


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
        for part in reversed(self.chain.learnt.values()):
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
    starts = {bucket.start for bucket in recipe.buckets}
    for part in parts:
        entries += (
            entry
            for entry in _pass(recipe, share, batch, part)
            if not isinstance(entry, Finished) or (part is parts[-1] and entry.start in starts)
        )
    return entries


def _idle(recipe: Recipe, share: Share, batch: int) -> list[Launch | Mark]:
    """Lists the step of a device that a short batch leaves no sample: it adds zeros to each sum."""
    arch, buckets = share.arch, iter(recipe.buckets)
    entries: list[Launch | Mark] = [
        sums.add_parts(arch, PORTS[Part.ZEROS], 0, (1, 1), _loss(False))
    ]
    for entry in member_step(recipe, Share(arch, range(1), 1), batch):
        if isinstance(entry, AllReduce):
            entries += sums.clear(arch, entry.buffer, entry.size), entry
        elif isinstance(entry, Finished):
            bucket = next(buckets)
            entries += sums.clear(arch, gradient_of(arch, bucket), len(bucket)), entry
    return entries


def _loss(accumulate: bool) -> Total:
    return Total(PORTS[Part.LOSSES], Variable("turn"), accumulate)


def _pass(recipe: Recipe, share: Share, batch: int, part: range) -> list[Launch | Mark]:
    """Lists the forward and backward launches for some of a device's samples.

    `part` counts from the member's first slot. Passes after the first add to its results.
    """
    arch, chain, layout, is_later = share.arch, recipe.chain, recipe.layout, part.start > 0
    gradients = {
        number: Total(gradient_of(arch, bucket), learnt.start - bucket.start, is_later)
        for number, learnt in chain.learnt.items()
        for bucket in recipe.buckets
        if learnt.start in bucket
    }
    kept = PORTS[Part.NEXT_WEIGHTS if recipe.rule else Part.GRADIENT]
    slot = share.slots.start + part.start
    backprop = Backprop(
        batch, slot, gradients, kept, Variable("key"), PORTS[Part.ZEROS], not recipe.rule
    )
    tape = Tape(arch, PORTS[Part.WEIGHTS], len(part), backprop)

    def take(which: Part, width: int) -> View:
        table, source = (len(part), width), PORTS[which]
        is_sparse = layout.is_sparse and which is Part.X
        if layout.turns == 1 and not is_sparse:
            return View.dense(source, table)._replace(start=part.start * width)
        taken: Any = arch.scratch(which.name, len(part) * width)
        turn, first_row = (Variable("turns"), Variable("turn")), layout.first_row(share.slots.start)
        order = batches.RowOrder(PORTS[Part.ORDER], *turn, part.start, first_row)
        if is_sparse:
            rows = PORTS[Part.STARTS], PORTS[Part.INDICES], source
            tape.add(sums.clear(arch, taken, len(part) * width))
            tape.add(batches.take_sparse_rows(arch, order, rows, taken, table))
        else:
            tape.add(batches.take_rows(arch, order, source, taken, table))
        return View.dense(taken, table)

    x = take(Part.X, chain.input_size)
    targets = take(Part.TARGETS, layout.targets) if layout.targets else x
    importance = take(Part.IMPORTANCE, layout.importances) if layout.importances else None
    y, pass_back = chain.forward(tape, Batch(x.buffer, x.start))
    outputs = View.dense(y.buffer, (len(part), chain.output_size))
    each, dy = arch.scratch("losses", len(part)), tape.delta(outputs.shape[1:], None)
    tape.add(
        losses.loss(arch, recipe.loss, outputs, targets, importance, Variable("scale"), each, dy)
    )
    tape.add(sums.sum_rows(arch, each, (len(part), 1), _loss(is_later)))
    pass_back(dy)
    return tape.entries
