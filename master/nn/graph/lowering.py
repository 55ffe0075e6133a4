"""Turns each kind of node into launches."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...ops.tensor import attention, folds, maps, pools, products, reductions, rows, transposed
from ...ops.tensor.arch import Arch, Epilogue
from ...ops.tensor.expressions import applied, load
from ...ops.tensor.filters import Filters
from ...ops.tensor.methods import Method, choose_method
from ...ops.training import convolutions, dropout, losses, norms, sums
from ...ops.training.sums import AllReduce, Total
from ...plan.graphs import inline_derived
from ...plan.views import View
from . import nodes
from .values import Constant


class Target(NamedTuple):
    """What a node is lowered for."""

    arch: Arch
    usual: Any  # the node as it was traced, but resized to the usual number of samples
    may_grow: bool  # whether there is room for weights that are larger but faster

    @property
    def method(self) -> Method:
        """A convolution's method. All passes take the usual one's, and so share their weights."""
        keeps_weights = isinstance(self.usual.weights.buffer, Constant)
        return choose_method(self.arch, self.usual.layer, keeps_weights, self.may_grow)


@functools.singledispatch
def lower(node: nodes.Primitive, target: Target) -> Sequence[Any]:
    """Returns the launches of a node whose views are of real buffers.

    In training, there is also an `AllReduce` wherever the devices must add up their results.
    """
    raise NotImplementedError(node)


@lower.register
def _map(node: nodes.Map, target: Target) -> Sequence[Any]:
    return maps.apply(target.arch, node.y, node.expression)


@lower.register
def _reduce(node: nodes.Reduce, target: Target) -> Sequence[Any]:
    return reductions.reduce(target.arch, node.kind, node.y, node.expression, node.length)


@lower.register
def _convolution(node: nodes.Convolution, target: Target) -> Sequence[Any]:
    layer, bias = node.layer, node.bias
    weights = node.weights.reshaped((*node.weights.shape[:2], layer.taps))
    assert weights
    biases = (bias.buffer, bias.start) if bias else (None, 0)
    filters = Filters(weights.buffer, biases[0], weights.start, weights.steps, biases[1])
    result = Epilogue(node.y, node.residual, node.activation)
    return _fresh(target, target.method.convolve(target.arch, layer, node.x, filters, result))


@lower.register
def _transposed(node: nodes.TransposedConvolution, target: Target) -> Sequence[Any]:
    given = node.layer, node.y, node.x, node.weights
    return _fresh(target, transposed.convolve_transposed(target.arch, *given))


def _fresh(target: Target, launches: Sequence[Any]) -> Sequence[Any]:
    """Has weights that are computed, or are inputs, packed in every pass rather than kept."""
    values = (view.buffer for view in target.usual.shared)
    is_lasting = all(isinstance(value, Constant) or value.bound for value in values)
    return launches if is_lasting else inline_derived(launches, {})


@lower.register
def _product(node: nodes.MatrixProduct, target: Target) -> Sequence[Any]:
    return products.multiply(target.arch, node.y, node.a, node.b)


@lower.register
def _pool(node: nodes.Pool, target: Target) -> Sequence[Any]:
    if node.winners:
        return [folds.pool_winners(target.arch, node.x, node.windows, node.y, node.winners.buffer)]
    return [pools.pool(target.arch, node.kind, node.y, node.x, node.windows)]


@lower.register
def _running_sum(node: nodes.RunningSum, target: Target) -> Sequence[Any]:
    return [rows.accumulate(target.arch, target.usual.x.buffer.dtype, node.y, node.x)]


@lower.register
def _top_positions(node: nodes.TopPositions, target: Target) -> Sequence[Any]:
    return [rows.top_k(target.arch, target.usual.x.buffer.dtype, node.y, node.x, node.is_largest)]


@lower.register
def _layer_normalize(node: nodes.LayerNormalize, target: Target) -> Sequence[Any]:
    return [rows.normalize(target.arch, node.y, node.x, node.scale, node.shift, node.epsilon)]


@lower.register
def _attention(node: nodes.Attention, target: Target) -> Sequence[Any]:
    views = attention.Attended(node.y, node.q, node.k, node.v)
    return attention.attend(target.arch, views, node.score, node.zeroes_nan)


@lower.register
def _batch_normalize(node: nodes.BatchNormalize, target: Target) -> Sequence[Any]:
    arch, weights, channels = target.arch, node.weights, node.x.shape[1]
    entries: list[Any] = []
    momentum, batch = 0.0, None
    if node.batch:
        size = norms.MOMENTS * channels
        moments = arch.scratch(f"moments {weights.start}", size)
        entries += norms.moments(arch, node.x, moments), AllReduce(moments, size, is_moments=True)
        momentum, batch = node.batch.momentum, (moments, node.batch.kept)
    starts = weights.start, node.running.start
    norm = norms.Norm(weights.buffer, *starts, channels, momentum, node.epsilon)
    entries.append(norms.factors(arch, norm, node.factors.buffer, batch))
    scale, shift = (
        load(node.factors.sliced(0, range(n, n + 1)).broadcast(node.x.shape), arch.dtype)
        for n in range(2)
    )
    affine = applied("add", applied("multiply", load(node.x, arch.dtype), scale), shift)
    return entries + maps.apply(arch, node.y, node.activation.applied_to(affine))


@lower.register
def _random_drop(node: nodes.RandomDrop, target: Target) -> Sequence[Any]:
    draw = node.key, node.layer, node.first_slot
    return [dropout.drop_out(target.arch, node.rate, node.x, node.y.buffer, *draw)]


@lower.register
def _loss_gradient(node: nodes.LossGradient, target: Target) -> Sequence[Any]:
    arch, samples = target.arch, node.x.shape[0]
    each, given = arch.scratch("losses", samples), (node.x, node.targets, node.importance)
    return [
        losses.loss(arch, node.kind, *given, node.scale, each, node.y.buffer),
        sums.sum_rows(arch, each, (samples, 1), node.total),
    ]


@lower.register
def _filter_gradient(node: nodes.FilterGradient, target: Target) -> Sequence[Any]:
    total = _total(node.y, node.accumulate)
    given = node.layer, node.x, node.dy.buffer
    return convolutions.weight_gradient(target.arch, *given, total, node.zeros)


@lower.register
def _pool_gradient(node: nodes.PoolGradient, target: Target) -> Sequence[Any]:
    winners = node.winners and node.winners.buffer
    return [folds.unpool(target.arch, node.dy.buffer, winners, node.windows, node.y)]


@lower.register
def _batch_norm_gradient(node: nodes.BatchNormGradient, target: Target) -> Sequence[Any]:
    arch, size = target.arch, norms.SUMS * node.x.shape[1]
    total, given = arch.scratch(f"sums {node.layer}", size), (node.dy.buffer, node.factors.buffer)
    parts, count = norms.partial_sums(arch, node.x, *given)
    entries: list[Any] = [
        sums.add_parts(arch, parts, count, (1, size), Total(total)),
        sums.add_parts(arch, total, 1, (1, size), _total(node.y, node.accumulate)),
    ]
    if node.dx:
        back = norms.pass_back(arch, node.x, *given, total, node.rows, node.dx.buffer)
        entries += AllReduce(total, size), back
    return entries


def _total(y: View, accumulate: bool) -> Total:
    return Total(y.buffer, y.start, accumulate)
