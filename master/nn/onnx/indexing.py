"""The ONNX operators that pick or place elements by their indices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...plan.views import View
from ..graph.builder import Graph, dtype_of
from ..graph.values import contents
from .registry import among, axis_of, integer, integers, operator

_SCATTERS = {"none": None, "mul": "multiply", "max": "maximum", "min": "minimum"}
_SCATTERS |= {"add": "add", "mean": "add"}
_MOST_REPEATS = 256  # of one place in a scatter, each of which costs a pass


def take_along(graph: Graph, x: View, axis: int, indices: Any) -> View:
    """As NumPy's `take`, with indices that are known to be in range."""
    picks = graph.view(indices)
    if (given := contents(picks)) is not None:
        offsets = given.astype(np.int64) % max(x.shape[axis], 1) * x.steps[axis]
        if view := _evenly_spaced(x, axis, axis + 1, offsets):
            return view
        picks = graph.cast(picks, np.int32)
    others, added = [n for n in range(len(x.shape)) if n != axis], len(picks.shape)
    table = x.transposed([*others, axis])
    table = graph.reshape(table, (*table.shape[:axis], *[1] * added, *table.shape[axis:]))
    picks = graph.reshape(picks, (*picks.shape, *[1] * (len(others) - axis)))
    return graph.take(table, picks, x.order if added == 1 else None)


def _evenly_spaced(x: View, first: int, end: int, offsets: np.ndarray) -> View | None:
    """Replaces some axes of `x` with those of the offsets along them, if steps can reach these."""
    if not offsets.size:
        return None
    start = int(offsets.flat[0])
    seconds = (
        tuple(int(a == axis and n > 1) for a in range(offsets.ndim))
        for axis, n in enumerate(offsets.shape)
    )
    steps = [int(offsets[index]) - start for index in seconds]
    grids = np.indices(offsets.shape, sparse=True)
    if (offsets != start + _offsets(grids, steps)).any():
        return None
    shape = *x.shape[:first], *offsets.shape, *x.shape[end:]
    return View(x.buffer, shape, (*x.steps[:first], *steps, *x.steps[end:]), x.start + start)


def checked(graph: Graph, indices: View, length: int) -> View:
    """Refuses indices that are out of range: constants at once, and others in each run."""
    if dtype_of(indices).kind not in "iu":
        raise ValueError(f"its indices are {dtype_of(indices)}, not integers")
    if (given := contents(indices.distinct)) is not None:
        if (outside := given[(given < -length) | (given >= length)]).size:
            raise ValueError(f"there is no index {outside[0]} among {length}")
        return indices
    wide = indices if dtype_of(indices).itemsize >= 4 else graph.cast(indices, np.int32)
    is_outside = graph.apply("less_equal", length, wide)
    if dtype_of(wide).kind == "i":
        is_outside = graph.apply("or", is_outside, graph.apply("less", wide, -length))
    graph.refuse_if(is_outside, f"an index is outside its table of {length:,} entries")
    return wide


@operator("Gather", indices=[1])
def gather(graph: Graph, x: View, indices: View, *, axis: int = 0) -> View:
    axis = axis_of(axis, len(x.shape))
    graph.check_size((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    return take_along(graph, x, axis, checked(graph, indices, x.shape[axis]))


@operator("GatherElements", indices=[1])
def gather_elements(graph: Graph, x: View, indices: View, *, axis: int = 0) -> View:
    axis = axis_of(axis, len(x.shape))
    pairs = (pair for n, pair in enumerate(zip(indices.shape, x.shape)) if n != axis)
    if len(indices.shape) != len(x.shape) or any(ours > theirs for ours, theirs in pairs):
        raise ValueError(f"indices of shape {indices.shape} do not suit shape {x.shape}")
    steps = *x.steps[:axis], 0, *x.steps[axis + 1 :], x.steps[axis]
    table = View(x.buffer, (*indices.shape, x.shape[axis]), steps, x.start)
    return graph.take(table, checked(graph, indices, x.shape[axis]))


def _components(graph: Graph, indices: View, lengths: Sequence[int]) -> list[View]:
    """Splits tuples of indices, which lie along the last axis, and checks each against its axis."""
    if not indices.shape or not 0 < indices.shape[-1] <= len(lengths):
        raise ValueError(f"indices of shape {indices.shape} do not suit axes of {tuple(lengths)}")
    last, parts = len(indices.shape) - 1, []
    for number, length in zip(range(indices.shape[-1]), lengths):
        part = graph.reshape(indices.sliced(last, range(number, number + 1)), indices.shape[:-1])
        part = graph.cast(checked(graph, part, length), np.int64)
        parts.append(graph.apply("remainder", part, max(length, 1)))
    return parts


def _offsets(parts: Sequence[Any], steps: Sequence[int]) -> np.ndarray:
    return np.asarray(sum(part * step for part, step in zip(parts, steps)))


@operator("GatherND", indices=[1])
def gather_nd(graph: Graph, x: View, indices: View, *, batch_dims: int = 0) -> View:
    shared = x.shape[: axis_of(batch_dims, len(indices.shape))]
    if batch_dims < 0 or shared != indices.shape[:batch_dims]:
        raise ValueError(f"indices of shape {indices.shape} do not suit shape {x.shape}")
    parts = _components(graph, indices, x.shape[batch_dims:])
    end, flat = batch_dims + len(parts), parts[0]
    if not batch_dims and contents(indices) is not None:
        offsets = _offsets(list(map(contents, parts)), x.steps)
        if view := _evenly_spaced(x, 0, end, offsets):
            return view
    for part, length in zip(parts[1:], x.shape[batch_dims + 1 :]):
        flat = graph.apply("add", graph.apply("multiply", flat, length), part)
    rest, added = x.shape[end:], [1] * (len(flat.shape) - batch_dims)
    table = graph.reshape(x, (*shared, math.prod(x.shape[batch_dims:end]), *added, *rest))
    order = [*(n for n in range(len(table.shape)) if n != batch_dims), batch_dims]
    return graph.take(table.transposed(order), graph.reshape(flat, (*flat.shape, *[1] * len(rest))))


@operator("ScatterND", constants=[1], reduction=among("the reduction", *_SCATTERS))
def scatter_nd(
    graph: Graph, x: View, indices: np.ndarray, updates: View, *, reduction: str = "none"
) -> View:
    parts = [contents(part) for part in _components(graph, graph.view(indices), x.shape)]
    count, rest = len(parts), x.shape[len(parts) :]
    if updates.shape != (*indices.shape[:-1], *rest):
        raise ValueError(f"updates of shape {updates.shape} do not suit its indices and {x.shape}")
    places = _offsets(parts, View.dense(None, x.shape[:count]).steps).ravel()
    if not (operation := _SCATTERS[reduction]) and len(np.unique(places)) == len(places):
        y = graph.copy(x)
        if target := _evenly_spaced(y, 0, count, _offsets(parts, y.steps)):
            graph.assign(target, updates)  # as PyTorch writes an assignment to a slice
            return y
    y = graph.reshape(x, (math.prod(x.shape[:count]), math.prod(rest)))
    rows, waiting = graph.reshape(updates, (len(places), y.shape[1])), np.arange(len(places))
    for _ in range(_MOST_REPEATS):
        if not len(waiting):
            counts = np.bincount(places, minlength=y.shape[0])[:, None] + 1
            return graph.reshape(_mean(graph, y, counts) if reduction == "mean" else y, x.shape)
        targets, firsts = np.unique(places[waiting], return_index=True)
        sources = np.full(y.shape[0], -1)
        sources[targets], waiting = waiting[firsts], np.delete(waiting, firsts)
        new = take_along(graph, rows, 0, sources)
        new = graph.apply(operation, y, new) if operation else new
        y = graph.apply("where", sources[:, None] >= 0, new, y)
    raise ValueError(f"it updates one place more than {_MOST_REPEATS - 1} times")


def _mean(graph: Graph, sums: View, counts: np.ndarray) -> View:
    if dtype_of(sums) != graph.real:  # integers are rounded down
        sums = graph.apply("subtract", sums, graph.apply("remainder", sums, counts))
    return graph.apply("divide", sums, counts)


@operator("Trilu", constants=[1])
def triangle(graph: Graph, x: View, k: Any = 0, *, upper: int = 1) -> View:
    axis_of(-2, len(x.shape))
    height, width = x.shape[-2:]
    shift = min(max(integer("k", 0 if k is None else k), -height), width)
    diagonal = np.arange(shift, height + shift, dtype=np.int32)[:, None]
    pair = diagonal, np.arange(width, dtype=np.int32)
    return graph.apply("where", graph.apply("less_equal", *pair[:: 1 if upper else -1]), x, 0)


def padded(graph: Graph, x: View, pads: Sequence[tuple[int, int]], value: Any) -> View:
    """Surrounds `x` with one number."""
    if not any(map(any, pads)):
        return x
    y = inner = graph.new([sum(pad, n) for pad, n in zip(pads, x.shape)], dtype_of(x), x.order)
    for axis, (before, _) in enumerate(pads):
        end = before + x.shape[axis]
        for border in range(before), range(end, y.shape[axis]):
            graph.assign(inner.sliced(axis, border), value)
        inner = inner.sliced(axis, range(before, end))
    graph.assign(inner, x)
    return y


@operator("Pad", (1, 3), mode=among("the padding mode", "constant", "reflect", "edge", "wrap"))
def pad(
    graph: Graph,
    x: View,
    pads: Any = None,
    value: Any = None,
    axes: Any = None,
    *,
    mode: Any = "constant",
    paddings: Any = None,
) -> View:
    amounts, rank = integers(pads) or integers(paddings), len(x.shape)
    listed = [axis_of(axis, rank) for axis in integers(axes) or range(rank)]
    if len(amounts) != 2 * len(listed):
        raise ValueError(
            f"it has {len(amounts)} amounts for {len(listed)} axes, and needs two each"
        )
    added = [(0, 0)] * rank
    for axis, before, after in zip(listed, amounts, amounts[len(listed) :]):
        length = x.shape[axis]
        kept = range(max(-before, 0), length - max(-after, 0))  # negative amounts crop
        if (size := before + length + after) < 0:
            raise ValueError(f"{(before, after)} crops more than there is of {x.shape}")
        first = min(max(before, 0), size)
        x, added[axis] = x.sliced(axis, kept), (first, size - first - len(kept))
    if mode == "constant":
        return padded(graph, x, added, graph.reshape(graph.view(0 if value is None else value), ()))
    graph.check_size([sum(pair, length) for pair, length in zip(added, x.shape)])
    for axis, pair in enumerate(added):
        if any(pair):
            x = take_along(
                graph, x, axis, np.pad(graph.positions(x.shape[axis], sum(pair)), pair, mode)
            )
    return x
