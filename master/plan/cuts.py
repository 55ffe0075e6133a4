"""Cuts a network's layers into the stages of pipelines, by the devices' memory and speed.

A *table* is indexed by [start, stop], and describes the stage that has those layers. A *band* is
indexed by [length, stop], and so can leave out the many stages that are too long for a device.
"""

from __future__ import annotations

import math
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from .pipelines import FULL_DEPTH, LayerNeeds
from .tiles import ceiling

D = TypeVar("D", bound=Hashable)

# What these cost, as shares of a pipeline's time: one more stage, and moving all its weights.
_STAGE_COST, _MOVE_COST = 0.02, 0.5
_EXPOSED = 0.1  # the part of a transfer's time that computing does not hide
# A stage should leave this share of its memory free, or larger inputs would make weights move.
# Leaving less has a cost too, which grows to this with none free.
_FREE, _FULL_COST = 0.25, 0.25
# Cuts are tried whose slowest stage takes up to so many times the least possible.
_SLACKS = 1.05, 1.1, 1.2, 1.35, 1.6, 2.0
_MOST_ORDERS = 6  # of each family
_FINALISTS = 3  # orders that are tried with every slack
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
    ample_memory: np.ndarray  # at full depth, once the weights are packed
    largest_buffer: np.ndarray


class StageCutter(Generic[D]):
    """Cuts one network for some devices. A cut gives each of its devices a stage, in order."""

    def __init__(self, candidates: Mapping[D, Candidate], uses_all: bool = False) -> None:
        """If it `uses_all`, all devices get a stage if they can, even where that does not pay."""
        self._candidates, self._uses_all = candidates, uses_all
        self._edges = edges = _edges(next(iter(candidates.values())).layers)
        kinds = {id(each.layers): each.layers for each in candidates.values()}
        runs = {kind: [own[a:b] for a, b in zip(edges, edges[1:])] for kind, own in kinds.items()}
        tables = {kind: _tables(own) for kind, own in runs.items()}
        self._tables = {device: tables[id(each.layers)] for device, each in candidates.items()}
        self._seconds = {device: self._seconds_on(device) for device in candidates}
        self._least_seconds = {device: band.min(1) for device, band in self._seconds.items()}

        # Only arrays that some device holds can be moved. Any cut must send the others.
        sizes = [
            {weight.array: weight.sent for layer in run for weight in layer.weights}
            for run in next(iter(runs.values()))
        ]
        places = {array: place for place, own in enumerate(sizes) for array in own}
        total = sum(sizes[place][array] for array, place in places.items()) or 1
        held = {d: {a for a in places if a in each.held} for d, each in candidates.items()}
        placed = set().union(*held.values())
        self._moved = {}  # the share of the weights that each stage would move
        for device, own in held.items():
            lacked = placed - own
            shares = [{array: run[array] / total for array in lacked & run.keys()} for run in sizes]
            self._moved[device] = _band(_union_sums(shares), len(self._seconds[device]))
        self._overheads = {device: self._overheads_on(device) for device in candidates}
        self._centres = {d: sum(map(places.__getitem__, o)) / len(o) for d, o in held.items() if o}

    def pipelines(self) -> list[dict[D, StageCost]]:
        """The best pipeline, then the best of the devices that it leaves, and so on."""
        found, left = [], list(self._candidates)
        while left and (cut := self._best(left, not self._uses_all) or self._best(left, True)):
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

    def _best(self, devices: list[D], may_skip: bool) -> dict[D, StageCost] | None:
        orders = self._orders(devices)
        paces = [_least_pace([self._seconds[d] for d in order], may_skip) for order in orders]
        if not math.isfinite(least := min(paces)):
            return None

        def cut(order: list[D], limit: float) -> dict[D, range]:
            parts = _cheapest([self._costs(device, limit) for device in order], may_skip)
            return {device: part for device, part in zip(order, parts) if part}

        tried = [(cut(o, pace), o) for o, pace in zip(orders, paces) if math.isfinite(pace)]
        tried.sort(key=lambda each: self._score(each[0]))
        others = (cut(order, slack * least) for _, order in tried[:_FINALISTS] for slack in _SLACKS)
        return self._cut(min([tried[0][0], *filter(None, others)], key=self._score))

    def _costs(self, device: D, limit: float) -> np.ndarray:
        """What each stage costs, among those that take no longer than the limit."""
        seconds = self._seconds[device]
        rows = 1 + np.flatnonzero(self._least_seconds[device] <= limit).max(initial=0)
        seconds = seconds[:rows]
        evenness = 1e-3 * (np.minimum(seconds, limit) / limit) ** 2
        return np.where(seconds <= limit, self._overheads[device][:rows] + evenness, np.inf)

    def _score(self, cut: Mapping[D, range]) -> float:
        pace = max(self._seconds[device][len(part), part.stop] for device, part in cut.items())
        costs = (self._overheads[device][len(part), part.stop] for device, part in cut.items())
        return float(pace * math.exp(sum(costs)))

    def _orders(self, devices: list[D]) -> list[list[D]]:
        """Orders worth trying. The best one hangs on where the large layers and the weights lie."""

        def kind(device: D) -> Hashable:
            each = self._candidates[device]
            return id(each.layers), *each[1:5], self._centres.get(device)

        loaded = sorted(filter(self._centres.__contains__, devices), key=self._centres.__getitem__)
        empty = [device for device in devices if device not in self._centres]
        # Devices that hold nothing fill the widest gaps, such as the one that a lost node left.
        centres = [self._centres[device] for device in loaded]
        first, last = (centres[0], centres[-1]) if centres else (0, 0)
        marks = [-first, *centres, 2 * (len(self._edges) - 2) - last]  # mirrored at both ends
        gaps = np.argsort(-np.diff(marks), kind="stable")[:_MOST_ORDERS]
        orders = [[*loaded[:gap], *empty, *loaded[gap:]] for gap in gaps]
        by_memory = sorted(devices, key=lambda device: self._candidates[device].memory)
        turns = range(0, len(devices), ceiling(len(devices), _MOST_ORDERS))
        for order in by_memory, by_memory[::-1]:
            orders += [order[turn:] + order[:turn] for turn in turns]
        distinct: dict[Hashable, list[D]] = {}
        for order in orders:
            distinct.setdefault(tuple(map(kind, order)), order)
        return list(distinct.values())

    def _seconds_on(self, device: D) -> np.ndarray:
        """A band of each stage's seconds for a sample: infinite if it is empty or does not fit."""
        each, tables = self._candidates[device], self._tables[device]
        computing = tables.work / each.rate
        seconds = _seconds(computing, tables.received, tables.sent, each.bytes_per_second)
        fits = (tables.least_memory <= each.memory) & (tables.largest_buffer <= each.largest_buffer)
        starts, stops = np.nonzero(fits := np.triu(fits, 1))
        rows = 1 + (stops - starts).max(initial=0)
        return _band(np.where(fits, np.maximum(seconds, _TINY), np.inf), rows)

    def _overheads_on(self, device: D) -> np.ndarray:
        """A band of what each stage costs besides its time."""
        moved = self._moved[device]
        free = 1 - self._tables[device].ample_memory / self._candidates[device].memory
        lack = _band(np.clip(1 - free / _FREE, 0, 1), len(moved))
        costs: np.ndarray = _STAGE_COST + _MOVE_COST * moved + _FULL_COST * lack**2
        return costs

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
        kept + working + (FULL_DEPTH - 1) * (received + sent),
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


def _band(table: np.ndarray, rows: int) -> np.ndarray:
    band = np.full((rows, len(table)), np.inf)
    for length in range(rows):
        band[length, length:] = table.diagonal(length)
    return band


def _at_starts(values: np.ndarray, rows: int) -> np.ndarray:
    """A band of the value at each stage's start."""
    padded = np.concatenate([np.full(rows - 1, np.inf), values])
    return np.lib.stride_tricks.sliding_window_view(padded, len(values))[::-1]


def _least_pace(seconds: Sequence[np.ndarray], may_skip: bool) -> float:
    """The least time of the slowest stage, if devices with these bands follow each other."""
    best = np.full(seconds[0].shape[1], np.inf)  # by how many layers are dealt
    best[0] = 0
    for band in seconds:
        with_it = np.maximum(_at_starts(best, len(band)), band).min(0)
        best = np.minimum(best, with_it) if may_skip else with_it
    return float(best[-1])


def _cheapest(costs: Sequence[np.ndarray], may_skip: bool) -> list[range]:
    """Each device's layers in the cut whose costs have the least sum. Empty if there is none."""
    best = np.full(costs[0].shape[1], np.inf)
    best[0] = 0
    lengths = []
    for band in costs:
        totals = _at_starts(best, len(band)) + band
        if may_skip:
            totals[0] = best
        lengths.append(totals.argmin(0))
        best = totals.min(0)
    if not np.isfinite(best[-1]):
        return []
    edges = [len(best) - 1]
    for own in reversed(lengths):
        edges.insert(0, edges[0] - int(own[edges[0]]))
    return list(map(range, edges, edges[1:]))
