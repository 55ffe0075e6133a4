"""Attention, in memory that does not grow with the square of the sequence.

A CPU has kernels/attention_cpu.cl. Other devices take a block of queries at a time through
products, reductions and maps.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...plan.tasks import Launch, Source
from ...plan.tiles import steps_of
from ...plan.views import View, merged_axes
from ..gemm.cpu import CpuVariant
from . import codegen, maps, operands, products, reductions
from .answers import numbers
from .arch import Arch
from .expressions import Expression, Terms, applied, evaluate, flattened, load, scalar

_MOST_DEPTH = 512  # the kernel keeps its queries and sums on the stack
_VECTORS, _MOST_ROWS = 2, 8  # each row of the tile takes a general register


class Attended(NamedTuple):
    """Stacks of matrices with the same leading axes, and a row for each query or key."""

    y: View
    q: View
    k: View
    v: View


def attend(arch: Arch, views: Attended, score: Expression, zeroes_nan: bool) -> list[Launch]:
    """Computes y = softmax(score) @ v, where the variable in `score` is q @ k.T.

    With `zeroes_nan`, a query whose softmax is not a number gives zeros.
    """
    terms, leaves = flattened(score)
    steps = [view.steps[len(views.y.shape) - 2] for view in operands.views_among(leaves)]
    is_small = max(views.q.shape[-1], views.v.shape[-1]) <= _MOST_DEPTH
    if arch.is_cpu and is_small and operands.lanes_for(arch, terms, leaves, steps) > 1:
        return _fused(arch, views, terms, leaves, zeroes_nan)
    return _in_blocks(arch, views, score, zeroes_nan)


def _fused(
    arch: Arch, views: Attended, terms: Terms, leaves: Sequence[Any], zeroes_nan: bool
) -> list[Launch]:
    *stack, queries, value_depth = views.y.shape
    (keys, depth), rank = views.k.shape[-2:], len(stack)
    every = [*views, *operands.views_among(leaves)]
    outer = merged_axes(stack, [view.steps[:rank] for view in every])
    outer = operands.padded_axes(outer, 2, len(every))
    inner = [(0, tuple(view.steps[axis] for view in every)) for axis in (rank + 1, rank)]
    return [
        arch.over_table(
            _source(arch, terms, depth, value_depth),
            "attend",
            (outer[-2][0] * outer[-1][0], queries),
            *(parameter for each in placed[:4] for parameter in each),
            *operands.operand_parameters(arch, terms, leaves, placed[4:]),
            *(keys, outer[-1][0], zeroes_nan),
            weight=keys * (depth + value_depth) // arch.width + depth,
            width=_VECTORS * arch.width,
        )
        for placed in operands.places(every, [*outer, *inner])
    ]


def _in_blocks(arch: Arch, views: Attended, score: Expression, zeroes_nan: bool) -> list[Launch]:
    *stack, queries, _ = views.y.shape
    keys, rank, real = views.k.shape[-2], len(stack), arch.dtype
    most = max(arch.round_bytes // (math.prod(stack) * keys * real.itemsize), 1)
    launches = []

    for block in steps_of(queries, most):
        shape, picked = (*stack, len(block), keys), functools.partial(_rows, rank, block)
        scores = View.dense(arch.scratch("scores", math.prod(shape)), shape)
        joined = View.dense(arch.scratch("joined", math.prod(shape[:-1])), (*shape[:-1], 1))
        each, whole = load(scores, real), load(joined.broadcast(shape), real)
        chance = applied("divide", each, whole)
        if zeroes_nan:
            chance = applied("where", applied("equal", chance, chance), chance, scalar(0, real))
        turned = views.k.transposed([*range(rank), rank + 1, rank])
        launches += [
            *products.multiply(arch, scores, picked(views.q), turned),
            *maps.apply(arch, scores, score.with_views(picked).with_variable(each)),
            *reductions.reduce(arch, "maximum", joined, each, keys),
            *maps.apply(arch, scores, applied("exp", applied("subtract", each, whole))),
            *reductions.reduce(arch, "sum", joined, each, keys),
            *maps.apply(arch, scores, chance),
            *products.multiply(arch, picked(views.y), scores, views.v),
        ]
    return launches


def _rows(axis: int, rows: range, view: View) -> View:
    return view.sliced(axis, rows)


@functools.lru_cache(maxsize=256)
def _source(arch: Arch, terms: Terms, depth: int, value_depth: int) -> Source:
    variant = arch.variant
    assert isinstance(variant, CpuVariant)
    rows = min(variant.rows * variant.vectors // _VECTORS, _MOST_ROWS)

    def check() -> list[Launch]:
        """Checks more than a block of keys, whose scores are those of the example."""
        queries, keys = arch.ragged, 8 * rows + 1
        if not (found := operands.example(terms, (queries, keys), 0)):
            return []
        q, k = abs(numbers(queries, depth)), abs(numbers(keys, depth)) * 4 / depth
        v, leaves, given = numbers(keys, value_depth), found[0], list[Any]()
        for term, leaf in zip(terms, leaves):
            if isinstance(leaf, View):
                leaf = leaf.of_array(np.frombuffer(leaf.buffer.before, term.dtype))
            given.append(q @ k.T if term.operation == "variable" else leaf)
        with np.errstate(all="ignore"):
            scores = np.broadcast_to(evaluate(terms, given), (queries, keys))
            nearby = [x * 1.0001 if t.operation == "variable" else x for t, x in zip(terms, given)]
            if not (abs(evaluate(terms, nearby) - scores) < 0.01).all():
                return []
        powers = np.exp(scores - scores.max(1, keepdims=True))
        y = operands.expected((powers / powers.sum(1, keepdims=True) @ v).astype(arch.dtype))
        views = Attended(y, *(View.dense(arch.known(x), x.shape) for x in (q, k, v)))
        return _fused(arch, views, terms, leaves, False)

    return arch.source(
        ["tensor_operands.cl", "cpu_tiles.cl", "attention_cpu.cl"],
        check,
        macros=codegen.macros(terms, arch.width, arch.dtype),
        ROWS=rows,
        VECTORS=_VECTORS,
        STRIDE=_VECTORS * arch.width,
        DEPTH=depth,
        VALUE_DEPTH=value_depth,
    )
