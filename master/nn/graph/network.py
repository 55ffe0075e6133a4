"""A fused graph, as launches over a few reused buffers."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...ops.tensor.arch import Arch
from ...plan.caching import cached
from ...plan.tasks import Launch, Port, PortedLaunches, Read, Scratch
from ...plan.views import View
from ...runtime.memory.buffer import Buffer
from .batching import Batching
from .builder import Graph, Operand
from .fusion import fuse
from .lowering import Target, lower
from .nodes import Convolution, Map, Primitive
from .values import Constant, Value

FORMS_KEPT = 16


class Form(NamedTuple):
    """The choices that decide a pass's launches."""

    arch: Arch
    usual_samples: int  # methods are chosen for this many, so that all passes share their weights
    may_grow: bool  # whether there is room for weights that are larger but faster


class LoweredNode(NamedTuple):
    """One node of a graph, as launches for some number of samples."""

    launches: list[Launch]  # their inputs and outputs are ports, still to be bound
    work: float  # in floating-point operations or their like
    live: tuple[Scratch, ...]  # the bytes of scratch memory that later nodes need from here on


class Network:
    """A fused graph, with buffers assigned, that can give the launches of a pass.

    One pass takes any number of *samples* if `scales`, and otherwise one. A sample is an index of
    the ports' axis 0 if the graph keeps those apart, and else all that was traced.

    Its ports are the inputs that it reads, and then the outputs that are not empty. The graph's
    faults are outputs too, after the results.
    """

    def __init__(self, graph: Graph, inputs: Sequence[View], results: Sequence[Operand]) -> None:
        self.real, self.fault_messages = graph.real, list(graph.faults.values())
        # Fusion drops the needless ones among these copies.
        self.outputs = [graph.copy(result) for result in (*results, *graph.faults)]
        self.nodes = fuse(graph, self.outputs)
        self._last_readers = {view.buffer: node for node in self.nodes for view in node.reads}
        self.inputs = {n: x for n, x in enumerate(inputs) if x.buffer in self._last_readers}
        ports = [*self.inputs.values(), *(y for y in self.outputs if y.size)]
        self._ports = {view.buffer: number for number, view in enumerate(ports)}
        every = [*inputs, *self.outputs]
        batching = Batching.find(self.nodes, every, graph.samples) if inputs else None
        self.scales, self._batching = bool(batching), batching or Batching(1, {})
        self.port_bytes = [self._bytes(value, 1) for value in self._ports]
        self._slots = self._assign_slots()
        self._lowered: dict[tuple[Form, int], list[LoweredNode]] = {}
        self._wholes: dict[tuple[Form, int], PortedLaunches] = {}
        self._works: dict[Form, list[float]] = {}

    @functools.cached_property
    def weights(self) -> set[Buffer]:
        values = (
            value for value in self._last_readers if isinstance(value, Constant) or value.bound
        )
        reads = (value.read if isinstance(value, Constant) else value.bound for value in values)
        return {read.array for read in reads if isinstance(read, Read)}

    @functools.cached_property
    def working_bytes(self) -> int:
        """The memory that each sample needs."""
        return sum(self._slot_bytes(1).values()) + sum(self.port_bytes)

    def work(self, form: Form) -> float:
        """Estimates the cost of one sample, in floating-point operations or their like."""
        return max(sum(self._node_works(form)), 1)

    def lowered(self, form: Form, samples: int) -> list[LoweredNode]:
        """Returns the nodes in order, each with its launches for this many samples."""
        return cached(
            self._lowered, (form, samples), FORMS_KEPT, lambda: self._lower(form, samples)
        )

    def whole(self, form: Form, samples: int) -> PortedLaunches:
        """Returns the launches of all the nodes together."""

        def join() -> PortedLaunches:
            return PortedLaunches(
                [x for node in self.lowered(form, samples) for x in node.launches]
            )

        return cached(self._wholes, (form, samples), FORMS_KEPT, join)

    def _lower(self, form: Form, samples: int) -> list[LoweredNode]:
        slots = {n: Scratch(f"slot {n}", size) for n, size in self._slot_bytes(samples).items()}

        def bound(view: View, _: bool) -> View:
            value = view.buffer
            if value in self._ports:
                return view._replace(buffer=Port(self._ports[value], self._bytes(value, samples)))
            if value in self._slots:
                return view._replace(buffer=slots[self._slots[value]])
            return view._replace(buffer=value.read if isinstance(value, Constant) else value.bound)

        live: dict[Value, Scratch] = {}
        made = []
        for node, work in zip(self.nodes, self._node_works(form)):
            for value in (view.buffer for view in node.writes if view.buffer in self._slots):
                live[value] = Scratch(slots[self._slots[value]].name, self._bytes(value, samples))
            live = {
                v: each for v, each in live.items() if self._last_readers.get(v, node) is not node
            }
            resized = self._batching.resized(node, samples).with_views(bound)
            launches = list(lower(resized, self._target(form, node)))
            made.append(LoweredNode(launches, samples * work, tuple(live.values())))
        return made

    def _target(self, form: Form, node: Primitive) -> Target:
        return Target(form.arch, self._batching.resized(node, form.usual_samples), form.may_grow)

    def _node_works(self, form: Form) -> list[float]:
        def work(node: Primitive) -> float:
            target = self._target(form, node)
            total: float = (target.method if isinstance(node, Convolution) else target.usual).work
            return total / form.usual_samples

        return cached(self._works, form, FORMS_KEPT, lambda: list(map(work, self.nodes)))

    def _bytes(self, value: Value, samples: int) -> int:
        return self._batching.size(value, samples) * value.dtype.itemsize

    def _slot_bytes(self, samples: int) -> dict[int, int]:
        sizes: dict[int, int] = {}
        for value, slot in self._slots.items():
            sizes[slot] = max(sizes.get(slot, 0), self._bytes(value, samples))
        return sizes

    def _assign_slots(self) -> dict[Value, int]:
        """Assigns values to scratch buffers, shared by those never needed at the same time."""
        slots: dict[Value, int] = {}
        sizes: list[int] = []
        free: set[int] = set()
        for node in self.nodes:
            done = {view.buffer for view in node.reads if self._last_readers[view.buffer] is node}
            for value in (view.buffer for view in node.writes):
                if value in slots or value in self._ports or value.bound:
                    continue
                size = self._bytes(value, 1)
                # What all samples share is as large as one sample's, but the next still needs it.
                alike = (x for x in _in_place(node) if self._bytes(x, 2) == self._bytes(value, 2))
                if spent := next((x for x in alike if x in done and x in slots), None):
                    done.remove(spent)
                    slot = slots[spent]
                elif free:
                    slot = min(free, key=functools.partial(_misfit, sizes, size))
                    free.remove(slot)
                else:
                    slot = len(sizes)
                    sizes.append(size)
                slots[value], sizes[slot] = slot, max(sizes[slot], size)
            free.update(slots[value] for value in done if value in slots)
        return slots


def _in_place(node: Primitive) -> list[Any]:
    """The values that a map may overwrite, as it reads each element just where it writes one."""
    y = node.y
    if not isinstance(node, Map) or y.size != y.buffer.size:
        return []
    unlike = {view.buffer for view in node.reads if not view.is_like(y)}
    values = (view.buffer for view in node.reads if view.buffer not in unlike)
    return [x for x in values if (x.size, x.dtype) == (y.size, y.buffer.dtype)]


def _misfit(sizes: list[int], size: int, slot: int) -> tuple[bool, int, int]:
    """A sort key that prefers the smallest slot that is large enough, and else the largest."""
    return sizes[slot] < size, abs(sizes[slot] - size), slot
