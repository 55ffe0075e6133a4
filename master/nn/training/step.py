"""Builds the routine of a training step from the members' passes and the sums between them.

A bucket's gradient sets off as soon as it is ready, and is awaited only when the next one is, so
it travels while the backward pass goes on. The members that sum a slice of it also update those
weights, and they alone keep their moments. They then send the new weights to the others.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...ops.tensor import maps
from ...ops.training import norms, sums, updates
from ...ops.training.sums import AllReduce
from ...plan.graphs import (
    Exchange,
    Routine,
    Stage,
    Transfer,
    buffer_arguments,
    compile_graph,
    inline_derived,
    slot_key,
)
from ...plan.regions import Region
from ...plan.tasks import Derived, Launch, Scratch, Variable, scratch_sizes
from ...plan.totals import Slice, slices
from ...plan.views import View
from .passes import PORTS, Finished, Recipe, Share, gradient_of, member_step
from .samples import Part

_WRITTEN = Part.NEXT_WEIGHTS, Part.NEXT_MOMENTS, Part.GRADIENT, Part.LOSSES
_OUTPUTS = {slot_key(PORTS[part]) for part in _WRITTEN}
_SETTINGS = updates.Settings(*map(Variable, updates.Settings._fields))


class Lineup(NamedTuple):
    shares: tuple[Share, ...]
    is_alike: bool  # all the members round alike


def bucket_slices(recipe: Recipe, lineup: Lineup, bucket: range) -> list[Slice]:
    members, itemsize = len(lineup.shares), recipe.chain.dtype.itemsize
    return slices(len(bucket), itemsize, members, lineup.is_alike and bool(recipe.rule), True)


def summed_by(recipe: Recipe, lineup: Lineup, member: int) -> list[range]:
    """The weights whose gradient that member gets whole."""
    return [
        bucket[elements.start : elements.stop]
        for bucket in recipe.buckets
        for elements, summers in bucket_slices(recipe, lineup, bucket)
        if member in summers
    ]


class StepBuilder:
    def __init__(self, recipe: Recipe, lineup: Lineup) -> None:
        self._recipe, self._lineup = recipe, lineup
        self._archs = [share.arch for share in lineup.shares]
        self._members = range(len(self._archs))
        self._stages: list[Stage | Exchange] = []
        self._made: list[dict[Derived, Scratch]] = [{} for _ in self._members]
        self._open_stage()

    def build(self, batch: int) -> Routine:
        recipe = self._recipe
        steps = [iter(member_step(recipe, share, batch)) for share in self._lineup.shares]
        travelling: tuple[range, Exchange] | None = None
        updated: list[Exchange] = []
        while True:
            for member, step in enumerate(steps):
                while isinstance(entry := next(step, None), Launch):
                    self._add(member, [entry])
            if isinstance(entry, AllReduce):
                self._sum(entry)
                continue
            earlier, travelling = travelling, None
            if isinstance(entry, Finished):
                bucket = entry.bucket
                parts = bucket_slices(recipe, self._lineup, bucket)
                travelling = bucket, self._gather(gradient_of(self._archs[0], bucket), parts)
            if earlier:
                updated.append(self._update(*earlier))
            if not travelling:
                break
        for exchange in updated:
            self._await(exchange)
        computes = [stage for stage in self._stages if isinstance(stage, Stage)]
        scratch = [
            scratch_sizes(
                each for stage in computes for each in buffer_arguments(stage.commands[member])
            )
            for member in self._members
        ]
        return Routine(compile_graph(self._stages, len(scratch), {}, _OUTPUTS), scratch)

    def _open_stage(self) -> None:
        self._launches: dict[int, list[Launch]] = {member: [] for member in self._members}
        self._stage = Stage(self._launches)
        self._stages.append(self._stage)

    def _add(self, member: int, launches: Sequence[Launch]) -> None:
        self._launches[member] += inline_derived(launches, self._made[member])

    def _start(self, transfers: list[Transfer]) -> Exchange:
        exchange = Exchange(transfers)
        if transfers:
            self._stages.append(exchange)
            self._open_stage()
        return exchange

    def _await(self, exchange: Exchange) -> None:
        if exchange.transfers:
            if any(self._launches.values()):
                self._open_stage()
            self._stage.awaits.append(exchange)

    def _bytes(self, start: int, size: int) -> Region:
        itemsize = self._recipe.chain.dtype.itemsize
        return Region.span(start * itemsize, (start + size) * itemsize)

    def _inbox(self, buffer: Scratch, part: range) -> Scratch:
        return self._archs[0].scratch(f"inbox of {buffer.name}", (len(self._archs) - 1) * len(part))

    def _gather(self, buffer: Scratch, parts: list[Slice]) -> Exchange:
        transfers = []
        for part, summers in parts:
            origin, inbox = self._bytes(part.start, len(part)), self._inbox(buffer, part)
            for summer in summers:
                for n, sender in enumerate(each for each in self._members if each != summer):
                    to = self._bytes(n * len(part), len(part))
                    transfers.append(Transfer(sender, buffer, origin, summer, inbox, to))
        return self._start(transfers)

    def _add_inbox(self, member: int, buffer: Scratch, part: range) -> None:
        if others := len(self._archs) - 1:
            inbox, total = self._inbox(buffer, part), sums.Total(buffer, part.start, True)
            self._add(
                member, [sums.add_parts(self._archs[member], inbox, others, (1, len(part)), total)]
            )

    def _spread(self, buffer: Any, start: int, parts: list[Slice]) -> Exchange:
        transfers: list[Transfer] = []
        for part, summers in parts:
            region = self._bytes(start + part.start, len(part))
            others = (each for each in self._members if each not in summers)
            transfers += (Transfer(summers[0], buffer, region, n, buffer, region) for n in others)
        return self._start(transfers)

    def _sum(self, mark: AllReduce) -> None:
        buffer, size, is_moments = mark
        if others := len(self._archs) - 1:
            ((part, summers),) = parts = slices(size, 1, others + 1, True, may_cut=False)
            self._await(self._gather(buffer, parts))
            for member in summers:
                if is_moments:
                    given = self._inbox(buffer, part), others, size // norms.MOMENTS, buffer, True
                    self._add(member, [norms.merge_moments(self._archs[member], *given)])
                else:
                    self._add_inbox(member, buffer, part)
            self._await(self._spread(buffer, 0, parts))

    def _update(self, bucket: range, arrival: Exchange) -> Exchange:
        recipe, gradient = self._recipe, gradient_of(self._archs[0], bucket)
        parts = bucket_slices(recipe, self._lineup, bucket)
        self._await(arrival)
        for part, summers in parts:
            for member in summers:
                self._add_inbox(member, gradient, part)
                self._add(member, self._use(member, bucket, bucket[part.start : part.stop]))
        return self._spread(PORTS[Part.NEXT_WEIGHTS], bucket.start, parts if recipe.rule else [])

    def _use(self, member: int, bucket: range, weights: range) -> list[Launch]:
        arch, recipe = self._archs[member], self._recipe
        gradient = gradient_of(arch, bucket)
        if not recipe.rule:
            y = View(PORTS[Part.GRADIENT], (len(weights),), (1,), weights.start)
            return maps.copy(arch, y, y._replace(buffer=gradient, start=y.start - bucket.start))
        penalised = recipe.chain.penalised if recipe.spares_biases else [weights]
        inner = {edge for part in penalised for edge in (part.start, part.stop) if edge in weights}
        edges = sorted({weights.start, *inner, weights.stop})
        state = Part.WEIGHTS, Part.MOMENTS, Part.NEXT_WEIGHTS, Part.NEXT_MOMENTS
        learnt = updates.Learnt([PORTS[part] for part in state], recipe.chain.learnt_size)
        launches = []
        for start, stop in zip(edges, edges[1:]):
            decay = Variable("decay") if any(start in part for part in penalised) else 0.0
            given = range(start, stop), (gradient, start - bucket.start), decay, _SETTINGS
            launches.append(updates.update(arch, recipe.rule, learnt, *given))
        return launches
