"""A fused graph, as launches over a few reused buffers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...ops.tensor import maps, pools
from ...ops.tensor.arch import Arch, Epilogue
from ...ops.tensor.filters import Filters
from ...ops.tensor.methods import MOVE_COST, Method, choose_method
from ...plan.caching import cached
from ...plan.tasks import Launch, Port, Scratch
from ...plan.views import View
from ...plan.windows import ConvShape
from ...runtime.memory.buffer import Buffer
from .builder import Graph, Operand
from .constants import Constant, Constants
from .fusion import fuse
from .nodes import Affine, Convolution, Map, Node, Pool, Value, as_images

FORMS_KEPT = 16


class Form(NamedTuple):
    """The choices that decide a forward pass's launches."""

    arch: Arch
    usual_samples: int  # methods are chosen for this many, so that all passes share their weights
    may_grow: bool  # whether there is room for weights that are larger but faster


class LoweredNode(NamedTuple):
    """One node of a graph, as launches for some number of samples."""

    launches: list[Launch]  # their inputs and outputs are ports, still to be bound
    work: float  # in floating-point operations or their like
    live: tuple[Scratch, ...]  # the bytes of scratch memory that later nodes need from here on


class Network:
    """A fused graph, with buffers assigned, that can give the launches of a forward pass.

    One pass takes any number of *samples* if `scales`, and otherwise one.

    A sample is an index of axis 0 if the graph keeps those apart, and else all that was traced.
    """

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[View],
        results: Sequence[Operand],
        constants: Constants,
    ) -> None:
        self.outputs = [graph.copy(result) for result in results]  # fusion drops needless copies
        self._nodes = fuse(graph.nodes, self.outputs)
        self._ports = {view.buffer: n for n, view in enumerate([*inputs, *self.outputs])}
        self._traced = inputs[0].shape[0] if inputs[0].shape else 1
        self.scales = self._keeps_samples_apart([*inputs, *self.outputs])
        self.port_sizes = [self._sample_size(value) for value in self._ports]
        self._itemsize = constants._dtype.itemsize
        self.port_bytes = [size * self._itemsize for size in self.port_sizes]
        self._slots, self._slot_sizes = self._assign_slots()
        self._constants = {node: _constants_of(node, constants) for node in self._nodes}
        self._launches: dict[tuple[Form, int], list[LoweredNode]] = {}

    @property
    def weights(self) -> set[Buffer]:
        return {each.read.array for listed in self._constants.values() for each in listed}

    @property
    def working_bytes(self) -> int:
        """The memory that each sample needs."""
        return (sum(self._slot_sizes) + sum(self.port_sizes)) * self._itemsize

    def work(self, form: Form) -> float:
        """Estimates the cost of one sample, in floating-point operations or their like."""
        return max(sum(self._work(form, node) for node in self._nodes), 1)

    def lowered(self, form: Form, samples: int) -> list[LoweredNode]:
        """Returns the nodes in order, each with its launches for this many samples."""

        def lower() -> list[LoweredNode]:
            last = {id(view.buffer): node for node in self._nodes for view in node.reads}
            live: dict[Value, Scratch] = {}
            made = []
            for node in self._nodes:
                if (value := node.y.buffer) in self._slots:
                    size = samples * self._sample_size(value)
                    live[value] = form.arch.scratch(f"slot {self._slots[value]}", size)
                live = {value: each for value, each in live.items() if last[id(value)] is not node}
                launches, work = self._node_launches(form, samples, node), self._work(form, node)
                made.append(LoweredNode(launches, samples * work, tuple(live.values())))
            return made

        return cached(self._launches, (form, samples), FORMS_KEPT, lower)

    def _work(self, form: Form, node: Node) -> float:
        if isinstance(node, Convolution):
            return self._method(form, node).work / form.usual_samples
        return MOVE_COST * sum(self._scaled(view, 1).size for view in (node.y, *node.reads))

    def _node_launches(self, form: Form, samples: int, node: Node) -> list[Launch]:
        arch, constants = form.arch, (each.read for each in self._constants[node])

        def bound(view: View) -> View:
            value = view.buffer
            buffer: Any
            if not isinstance(value, Value):
                buffer = next(constants)
            elif (port := self._ports.get(value)) is not None:
                buffer = Port(port, samples * self.port_sizes[port] * arch.dtype.itemsize)
            else:
                slot = self._slots[value]
                buffer = arch.scratch(f"slot {slot}", samples * self._slot_sizes[slot])
            return self._scaled(view, samples)._replace(buffer=buffer)

        y, (x, *others) = bound(node.y), map(bound, node.reads)
        if isinstance(node, Pool):
            return [pools.pool(arch, node.kind, y, x, node.windows)]
        if isinstance(node, Map):
            other = others[0] if others else x
            return maps.apply(arch, node.operation, y, x, other, node.activation)
        if isinstance(node, Affine):
            factors = View.dense(next(constants), node.scale.shape)
            return maps.apply(arch, "affine", y, x, factors, node.activation)
        y, x, *others = (_images(view, node) for view in (y, x, *others))
        result = Epilogue(y, others[0] if others else None, node.activation)
        convolve = self._method(form, node).convolve
        filters = Filters(next(constants), next(constants, None))
        return convolve(arch, _layer(node, x), x, filters, result)

    def _method(self, form: Form, node: Convolution) -> Method:
        x = _images(self._scaled(node.x, form.usual_samples), node)
        return choose_method(form.arch, _layer(node, x), True, form.may_grow)

    def _sample_size(self, value: Value) -> int:
        return value.size // self._traced if self.scales else value.size

    def _scaled(self, view: View, samples: int) -> View:
        """Resizes a traced view to this many samples."""
        if not self.scales:
            return view
        rows = view.shape[0] // self._traced  # of each sample
        step = self._sample_size(view.buffer) // rows if isinstance(view.buffer, Value) else 0
        return view._replace(shape=(samples * rows, *view.shape[1:]), steps=(step, *view.steps[1:]))

    def _keeps_samples_apart(self, ports: list[View]) -> bool:
        """True if axis 0 of every view runs evenly through all samples, and no constant's does."""
        if not all(view.shape[:1] == (self._traced,) for view in ports):
            return False
        for view in (view for node in self._nodes for view in (node.y, *node.reads)):
            if not view.shape or view.shape[0] % self._traced:
                return False
            size = view.buffer.size if isinstance(view.buffer, Value) else 0
            if view.shape[0] > 1 and view.steps[0] * view.shape[0] != size:
                return False
        return all(len(node.scale) == 1 for node in self._nodes if isinstance(node, Affine))

    def _assign_slots(self) -> tuple[dict[Value, int], list[int]]:
        """Assigns values to scratch buffers, shared by those never needed at the same time.

        Returns each value's slot, and each slot's size.
        """
        last_reader = {id(view.buffer): node for node in self._nodes for view in node.reads}
        slots: dict[Value, int] = {}
        sizes: list[int] = []
        free: set[int] = set()
        for node in self._nodes:
            value = node.y.buffer
            if value not in slots and value not in self._ports:
                size = self._sample_size(value)
                if not free:
                    free.add(len(sizes))
                    sizes.append(size)
                slot = slots[value] = min(free, key=_misfit(sizes, size))
                free.remove(slot)
                sizes[slot] = max(sizes[slot], size)
            done = (view.buffer for view in node.reads if last_reader[id(view.buffer)] is node)
            free.update(slots[each] for each in done if isinstance(each, Value) and each in slots)
        return slots, sizes


def _misfit(sizes: list[int], size: int) -> Callable[[int], tuple[bool, int, int]]:
    """Makes a sort key that prefers the smallest slot that is large enough, else the largest."""
    return lambda slot: (sizes[slot] < size, abs(sizes[slot] - size), slot)


def _constants_of(node: Node, constants: Constants) -> list[Constant]:
    """Lists a node's constants: those that it reads as views, in order, and then its own."""
    found = [constants.of(view.buffer) for view in node.reads if not isinstance(view.buffer, Value)]
    if isinstance(node, Affine):
        found.append(constants.of(np.stack([node.scale, node.shift])))
    elif isinstance(node, Convolution):
        found.append(constants.of_filters(node.weights, node.scale))
        found += [] if node.bias is None else [constants.of(node.bias)]
    return found


def _images(view: View, node: Convolution) -> View:
    images = as_images(view, node.channel_axis)
    assert images
    return images


def _layer(node: Convolution, x: View) -> ConvShape:
    filters, inputs = node.weights.shape[:2]
    images, _, height, width = x.shape
    return ConvShape(
        images, height, width, node.groups, inputs, filters // node.groups, node.windows
    )
