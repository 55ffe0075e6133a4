"""Cuts a network's layers into the stages of pipelines, by the devices' memory and speed.

Tables here are indexed by [start, stop], and describe the stage that has those layers.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from .pipelines import FULL_DEPTH, LayerNeeds

D = TypeVar("D", bound=Hashable)

# What these cost, as shares of a pipeline's time: one more stage, and moving all its weights.
_STAGE_COST, _MOVE_COST = 0.02, 0.5
_EXPOSED = 0.1  # the part of a transfer's time that computing does not hide
# A stage should leave room for larger inputs, so one that is fuller than this counts as slower.
_FULL, _FULL_COST = 7 / 8, 1.25
# Cuts are tried whose slowest stage takes up to so many times the least possible.
_SLACKS = 1.0, 1.05, 1.1, 1.2, 1.35, 1.6, 2.0
_MOST_ROTATIONS = 6
_TINY = 1e-9


class Candidate(NamedTuple):
    """What a device offers a pipeline."""

    layers: Sequence[LayerNeeds]  # for one sample. Like devices share one list.
    rate: float  # work a second
    bytes_per_second: float
    memory: int
    largest_buffer: int
    held: Container[Any] = ()  # the arrays that an earlier cut gave it


class StageCost(NamedTuple):
    """A stage's layers, with their work and the bytes that come and go for each sample."""

    layers: range
    work: float
    received: float
    sent: float

    def seconds(self, rate: float, bytes_per_second: float) -> float:
        """How long each sample occupies the stage."""
        return float(_seconds(self.work / rate, self.received, self.sent, bytes_per_second))


class _Tables(NamedTuple):
    work: np.ndarray
    received: np.ndarray
    sent: np.ndarray
    least_memory: np.ndarray
    ample_memory: np.ndarray  # at full depth
    largest_buffer: np.ndarray


class StageCutter(Generic[D]):
    """Cuts one network for some devices. A cut gives each of its devices a stage, in order."""

    def __init__(self, candidates: Mapping[D, Candidate], uses_all: bool = False) -> None:
        """If it `uses_all`, a device gets a stage even where that does not pay."""
        self._candidates = candidates
        self._stage_cost = -1.0 if uses_all else _STAGE_COST
        self._edges = edges = _edges(next(iter(candidates.values())).layers)
        kinds = {id(each.layers): each.layers for each in candidates.values()}
        runs = {kind: [own[a:b] for a, b in zip(edges, edges[1:])] for kind, own in kinds.items()}
        tables = {kind: _tables(own) for kind, own in runs.items()}
        self._tables = {device: tables[id(each.layers)] for device, each in candidates.items()}
        self._seconds = {device: self._seconds_on(device) for device in candidates}

        # Only arrays that some device holds can be moved. Any cut must send the others.
        sizes = [
            {weight.array: weight.sent for layer in run for weight in layer.weights}
            for run in next(iter(runs.values()))
        ]
        places = {array: place for place, own in enumerate(sizes) for array in own}
        total = sum(sizes[place][array] for array, place in places.items()) or 1
        held = {d: {a for a in places if a in each.held} for d, each in candidates.items()}
        placed = set().union(*held.values())
        self._moved = {
            device: _union_sums([{a: o[a] / total for a in o.keys() & lacked} for o in sizes])
            for device, lacked in ((device, placed - own) for device, own in held.items())
        }
        self._centres = {d: sum(map(places.__getitem__, o)) / len(o) for d, o in held.items() if o}

    def pipelines(self) -> list[dict[D, StageCost]]:
        """The best pipeline, then the best of the devices that it leaves, and so on."""
        found, left = [], list(self._candidates)
        while left and (cut := self._best(left)):
            found.append(cut)
            left = [device for device in left if device not in cut]
        return found

    def refit(self, order: Sequence[D]) -> dict[D, StageCost] | None:
        """The cut for just these devices that moves fewest weights, whatever their speeds."""
        costs = []
        for device in order:
            seconds = self._seconds[device]
            longest = seconds[np.isfinite(seconds)].max(initial=_TINY)
            costs.append(self._moved[device] + 1e-15 * (seconds / longest) ** 2)
        parts = _cheapest(costs, may_skip=False)
        return self._cut(dict(zip(order, parts))) if parts else None

    def _best(self, devices: list[D]) -> dict[D, StageCost] | None:
        orders = self._orders(devices)
        paces = [_least_pace([self._seconds[device] for device in order]) for order in orders]
        if not math.isfinite(least := min(paces)):
            return None
        scored = []
        for slack, (order, pace) in itertools.product(
            _SLACKS if self._stage_cost > 0 else (*_SLACKS, 1 / _TINY), zip(orders, paces)
        ):
            if pace <= (limit := slack * least):
                parts = _cheapest([self._costs(device, limit) for device in order], may_skip=True)
                cut = {device: part for device, part in zip(order, parts) if part}
                scored.append((self._score(cut), cut))
        return self._cut(min(scored, key=lambda each: each[0])[1])

    def _costs(self, device: D, limit: float) -> np.ndarray:
        """What each stage costs, among those that take no longer than the limit."""
        seconds = self._seconds[device]
        evenness = 1e-3 * (np.minimum(seconds, limit) / limit) ** 2
        costs = self._stage_cost + _MOVE_COST * self._moved[device] + evenness
        return np.where(seconds <= limit, costs, np.inf)

    def _score(self, cut: Mapping[D, range]) -> tuple[int, float]:
        pace = max(self._seconds[device][part.start, part.stop] for device, part in cut.items())
        moved = sum(self._moved[device][part.start, part.stop] for device, part in cut.items())
        unused = -len(cut) if self._stage_cost < 0 else 0
        return unused, pace * (1 + _STAGE_COST) ** len(cut) * (1 + _MOVE_COST * moved)

    def _orders(self, devices: list[D]) -> list[list[D]]:
        """Orders worth trying. The best one hangs on where the large layers and the weights lie."""

        def kind(device: D) -> Hashable:
            each = self._candidates[device]
            return id(each.layers), *each[1:5], self._centres.get(device)

        def spread(count: int) -> Iterable[int]:
            return range(0, count, -(-count // _MOST_ROTATIONS))

        loaded = sorted(filter(self._centres.__contains__, devices), key=self._centres.__getitem__)
        empty = [device for device in devices if device not in self._centres]
        orders = [[*loaded[:gap], *empty, *loaded[gap:]] for gap in range(len(loaded) + 1)]
        by_memory = sorted(devices, key=lambda device: self._candidates[device].memory)
        for order in by_memory, by_memory[::-1]:
            orders += [order[turn:] + order[:turn] for turn in spread(len(order))]
        distinct: dict[Hashable, list[D]] = {}
        for order in orders:
            distinct.setdefault(tuple(map(kind, order)), order)
        return list(distinct.values())

    def _seconds_on(self, device: D) -> np.ndarray:
        """Each stage's seconds for a sample: infinite if it is empty or does not fit."""
        each, tables = self._candidates[device], self._tables[device]
        computing = tables.work / each.rate
        seconds = _seconds(computing, tables.received, tables.sent, each.bytes_per_second)
        seconds *= np.where(tables.ample_memory > _FULL * each.memory, _FULL_COST, 1)
        fits = (tables.least_memory <= each.memory) & (tables.largest_buffer <= each.largest_buffer)
        return np.where(np.triu(fits, 1), np.maximum(seconds, _TINY), np.inf)

    def _cut(self, parts: Mapping[D, range]) -> dict[D, StageCost]:
        return {
            device: StageCost(
                range(self._edges[part.start], self._edges[part.stop]),
                *(float(table[part.start, part.stop]) for table in self._tables[device][:3]),
            )
            for device, part in parts.items()
        }


def _seconds(computing: Any, received: Any, sent: Any, bytes_per_second: float) -> Any:
    moving = np.maximum(received, sent) / bytes_per_second
    return np.maximum(computing, moving) + _EXPOSED * np.minimum(computing, moving)


def _edges(layers: Sequence[LayerNeeds]) -> list[int]:
    """Where stages may start or stop: between two layers with weights, where least is live."""
    weighted = [number for number, layer in enumerate(layers) if layer.weights]
    inner = (
        1 + min(range(first, second), key=lambda number: sum(layers[number].live.values()))
        for first, second in zip(weighted, weighted[1:])
    )
    return [0, *inner, len(layers)]


def _tables(runs: Sequence[Sequence[LayerNeeds]]) -> _Tables:
    """Tabulates the stages that these runs of layers can form."""
    weights = [[weight for layer in run for weight in layer.weights] for run in runs]
    kept = loading = np.zeros((len(runs) + 1,) * 2)
    for size in sorted({weight.sent for own in weights for weight in own}, reverse=True):
        alike = [[weight for weight in own if weight.sent == size] for own in weights]
        kept = kept + _union_sums([{each.argument: each.kept for each in own} for own in alike])
        passing = _maxima([max((each.passing for each in own), default=0) for own in alike])
        loading = np.maximum(loading, kept + passing)  # the largest are brought first
    working = sum(
        _maxima([max(layer.buffers.get(key, 0) for layer in run) for run in runs])
        for key in dict.fromkeys(key for run in runs for layer in run for key in layer.buffers)
    )
    live = np.array([0, *(sum(run[-1].live.values()) for run in runs)])
    inputs = [{n: size for layer in run for n, size in layer.inputs.items()} for run in runs]
    outputs = [{n: size for layer in run for n, size in layer.outputs.items()} for run in runs]
    received, sent = _union_sums(inputs) + live[:, None], _union_sums(outputs) + live
    work = np.cumsum([0, *(sum(layer.work for layer in run) for run in runs)])
    return _Tables(
        work - work[:, None],
        received,
        sent,
        np.maximum(kept + working, loading),
        np.maximum(kept + working + (FULL_DEPTH - 1) * (received + sent), loading),
        _maxima([max(layer.largest_buffer for layer in run) for run in runs]),
    )


def _union_sums(sizes: Sequence[Mapping[Any, float]]) -> np.ndarray:
    """Adds up what each stage's layers list, counting once what several of them do."""
    table = np.zeros((len(sizes) + 1,) * 2)
    seen: dict[Any, int] = {}
    for stop, own in enumerate(sizes, 1):
        for key, size in own.items():
            table[seen.get(key, 0) : stop, stop] += size
            seen[key] = stop
    return table.cumsum(1)


def _maxima(values: Sequence[float]) -> np.ndarray:
    rows = np.tile(np.array([0, *values], float), (len(values) + 1, 1))
    return np.maximum.accumulate(np.triu(rows, 1), 1)


def _least_pace(seconds: Sequence[np.ndarray]) -> float:
    """The least time of the slowest stage, if devices with these tables follow each other."""
    best = np.full(len(seconds[0]), np.inf)  # by how many layers are dealt
    best[0] = 0
    for table in seconds:
        best = np.minimum(best, np.maximum(best[:, None], table).min(0))
    return float(best[-1])


def _cheapest(costs: Sequence[np.ndarray], may_skip: bool) -> list[range]:
    """Each device's layers in the cut whose costs have the least sum. Empty if there is none."""
    best = np.full(len(costs[0]), np.inf)
    best[0] = 0
    starts = []
    for table in costs:
        totals = best[:, None] + table
        if may_skip:
            np.fill_diagonal(totals, best)
        starts.append(totals.argmin(0))
        best = totals.min(0)
    if not np.isfinite(best[-1]):
        return []
    edges = [len(best) - 1]
    for own in reversed(starts):
        edges.insert(0, int(own[edges[0]]))
    return list(map(range, edges, edges[1:]))
