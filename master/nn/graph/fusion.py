"""Merges each node into the one that feeds it, wherever one kernel can do both."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from ...ops.tensor.activations import IDENTITY
from ...plan.views import View
from .nodes import Affine, Convolution, Map, Node, Pool, Value, as_images

# x * gate(x), as exporters write these in opsets that lack them.
_GATED = {"hard_sigmoid": "hard_swish", "sigmoid": "swish"}


def fuse(nodes: Sequence[Node], outputs: Sequence[View]) -> list[Node]:
    """Fuses nodes in place, and returns those that are still needed."""
    _join_gates(nodes)
    nodes = _needed(nodes, outputs)
    readers = Counter(_values([*outputs, *(view for node in nodes for view in node.reads)]))
    writers = Counter(node.y.buffer for node in nodes)
    makers: dict[int, Node] = {}  # by the buffer's id, since arrays cannot be keys
    fused: dict[Node, None] = {}
    for node in nodes:
        for view in node.reads:
            maker = makers.get(id(view.buffer))
            is_private = maker and readers[view.buffer] == writers[view.buffer] == 1
            if maker and is_private and view.is_like(maker.y) and _absorb(maker, node, view):
                del fused[maker]  # it moves here, to where its residual is ready
                maker.y, node = node.y, maker
                break
        fused[node] = None
        makers[id(node.y.buffer)] = node
    return list(fused)


def _values(views: Sequence[View]) -> list[Value]:
    return [view.buffer for view in views if isinstance(view.buffer, Value)]


def _needed(nodes: Sequence[Node], outputs: Sequence[View]) -> list[Node]:
    wanted, kept = set(_values(outputs)), []
    for node in reversed(nodes):
        if node.y.buffer in wanted:
            wanted.update(_values(node.reads))
            kept.append(node)
    return kept[::-1]


def _join_gates(nodes: Sequence[Node]) -> None:
    """Turns each x * sigmoid(x), and its hard form, into one activation."""
    gates = {
        id(node.y.buffer): node
        for node in nodes
        if isinstance(node, Map) and node.activation.name in _GATED
    }
    for node in nodes:
        if isinstance(node, Map) and node.operation == "multiply":
            for x, other in node.reads, node.reads[::-1]:
                gate = gates.get(id(other.buffer))
                is_own = gate and gate.x.buffer is x.buffer and gate.x.is_like(x)
                if gate and is_own and gate.y.is_like(other):
                    node.x, node.operation, node.other = x, "copy", None
                    node.activation = gate.activation._replace(name=_GATED[gate.activation.name])


def _absorb(maker: Node, node: Node, view: View) -> bool:
    """Makes `maker` do the work of `node`, which reads its result as `view`, if it can."""
    if isinstance(maker, Pool) or isinstance(node, (Pool, Convolution)):
        return False
    if not _can_write(maker, node.y):
        return False
    is_copy = isinstance(node, Map) and node.operation == "copy"
    if is_copy and node.activation == IDENTITY:
        return True
    if maker.activation != IDENTITY:
        return False
    if isinstance(node, Affine):
        if not _fold(maker, node):
            return False
    elif not is_copy:
        residual = node.other if view is node.x else node.x
        if node.operation != "add" or not isinstance(maker, Convolution) or maker.residual:
            return False
        if not residual or not _can_write(maker, residual):
            return False
        maker.residual = residual
    maker.activation = node.activation
    return True


def _can_write(maker: Node, y: View) -> bool:
    """Whether the node's kernel can write to a view that is laid out as `y`."""
    if isinstance(maker, Convolution):
        if y.shape[0] == 1:  # its pixels must stay evenly spaced when there are more samples
            step = y.buffer.size if isinstance(y.buffer, Value) else 0
            y = y._replace(shape=(2, *y.shape[1:]), steps=(step, *y.steps[1:]))
        images = as_images(y, maker.channel_axis)
        return bool(images and images.pixel_step)
    return y.order == maker.y.order


def _fold(maker: Node, affine: Affine) -> bool:
    """Folds a scale and shift into the node before, if it can."""
    scale, shift = affine.scale, affine.shift
    if isinstance(maker, Affine):
        maker.scale, maker.shift = maker.scale * scale, maker.shift * scale + shift
        return True
    if not isinstance(maker, Convolution) or maker.residual:
        return False
    if scale.size != scale.shape[maker.channel_axis]:
        return False
    scale, shift = (np.broadcast_to(each.ravel(), len(maker.weights)) for each in (scale, shift))
    maker.scale = scale if maker.scale is None else scale * maker.scale
    maker.bias = shift if maker.bias is None else scale * maker.bias + shift
    return True
