"""A network's launches as the stages of a pipeline: what each one keeps, takes and hands on.

A *layer* is one node of a network. A *stage* is a run of layers on one device.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from .graphs import (
    Command,
    CommandGraph,
    Stage,
    buffer_arguments,
    compile_graph,
    inline_derived,
    slot_key,
    span_commands,
)
from .regions import Region
from .tasks import Derived, Launch, Port, Read, Scratch, inputs, largest_buffer
from .tiles import round_up

# A stage receives one micro-batch, computes on another, and sends a third.
FULL_DEPTH = 3


class Lowered(Protocol):
    """One layer, as launches over ports and scratch for some number of samples."""

    @property
    def launches(self) -> Sequence[Launch]: ...

    @property
    def work(self) -> float: ...

    @property
    def live(self) -> Sequence[Scratch]:
        """The bytes of scratch memory that later layers need."""


class Weight(NamedTuple):
    """A buffer that stays on a stage's device: an array as it is, or a packed form of one."""

    argument: Read | Derived
    array: Any  # the largest that it is made from
    sent: int  # that array's bytes
    kept: int  # the memory that it takes for good
    passing: int  # and besides, only while it is packed


class LayerNeeds(NamedTuple):
    """What a layer needs of its device. Buffers are named by their `slot_key`."""

    work: float
    weights: Sequence[Weight]
    buffers: Mapping[Hashable, int]  # the memory of all others, with those that only pass through
    largest_buffer: int
    inputs: Mapping[int, int]  # the bytes that it reads of each input port
    outputs: Mapping[int, int]  # and of each output port that is complete after it
    live: Mapping[Hashable, int]  # the bytes that later layers need


class StageGraph(NamedTuple):
    """What a stage does with one micro-batch. Sizes are in bytes, by port or by `slot_key`."""

    graph: CommandGraph
    work: float
    inputs: dict[int, int]
    outputs: dict[int, int]
    live: Mapping[Hashable, int]  # goes on to the next stage


class StageNeeds(NamedTuple):
    """The memory that a stage needs. Buffers are named by their `slot_key`."""

    weights: list[Weight]  # in the order in which to bring them
    shared: dict[Hashable, int]  # working memory, which micro-batches use in turn
    own: dict[Hashable, int]  # each micro-batch in the stage has its own, since bytes come or go
    largest_buffer: int

    def memory(self, depth: int) -> int:
        """The most that it holds, with so many micro-batches in it at once."""
        working = sum(self.shared.values()) + depth * sum(self.own.values())
        kept = sum(weight.kept for weight in self.weights)
        return max(kept + working, loading_peak(self.weights))


def layer_needs(layers: Sequence[Lowered], input_ports: int, page: int) -> list[LayerNeeds]:
    """Works out what each layer needs. The ports after the first `input_ports` are outputs."""
    arguments = [buffer_arguments(inline_derived(layer.launches, None)) for layer in layers]
    ports = [{a.number: a.nbytes for a in own if type(a) is Port} for own in arguments]
    last_use = {port: number for number, own in enumerate(ports) for port in own}
    needs: list[LayerNeeds] = []
    begun: dict[int, int] = {}  # output ports that a later layer uses too
    for number, (layer, own) in enumerate(zip(layers, arguments)):
        read = {port: size for port, size in ports[number].items() if port < input_ports}
        begun.update({port: size for port, size in ports[number].items() if port not in read})
        complete = {port: begun.pop(port) for port in list(begun) if last_use[port] == number}
        live = {slot_key(each): each.nbytes for each in layer.live}
        live.update({(Port, port): size for port, size in begun.items()})
        # Launches give a slot the size of the largest value that any layer keeps in it.
        values = _greatest([*live.items(), *(needs[-1].live.items() if needs else ())])
        used = _greatest((slot_key(a), a.nbytes) for a in own if type(a) in (Port, Scratch))
        buffers = {key: _pages(size, page) for key, size in {**used, **values}.items()}
        weights = [_weight(each, page) for each in own if type(each) in (Read, Derived)]
        largest = max([largest_buffer([layer.launches]), *live.values()])
        needs.append(LayerNeeds(layer.work, weights, buffers, largest, read, complete, live))
    return needs


def stage_graph(
    layers: Sequence[Lowered], needs: Sequence[LayerNeeds], part: range, shares_host_memory: bool
) -> StageGraph:
    """Compiles the stage that has this part of the layers."""
    own = needs[part.start : part.stop]
    read = {port: size for each in own for port, size in each.inputs.items()}
    written = {port: size for each in own for port, size in each.outputs.items()}
    leaving = dict(own[-1].live)
    leaving.update({(Port, port): size for port, size in written.items()})
    stages = [Stage({0: inline_derived((a for n in part for a in layers[n].launches), None)})]
    if not shares_host_memory:  # or sending the results would wait for later micro-batches
        stores: list[Command] = []
        for key, size in leaving.items():
            stores += span_commands("store", key, Region.span(0, size))
        stages.append(Stage({0: stores}, is_move=True))
    graph = compile_graph(stages, outputs=leaving)
    return StageGraph(graph, sum(each.work for each in own), read, written, own[-1].live)


def stage_needs(passes: Sequence[Sequence[LayerNeeds]], part: range) -> StageNeeds:
    """What the stage with this part of the layers needs, to run any of these passes."""
    layers = [needs[number] for needs in passes for number in part]
    shared = _greatest(item for layer in layers for item in layer.buffers.items())
    edges = [part.stop - 1, part.start - 1] if part.start else [part.stop - 1]
    moving = [key for needs in passes for number in edges for key in needs[number].live]
    moving += [(Port, port) for layer in layers for port in (*layer.inputs, *layer.outputs)]
    own = {key: shared.pop(key) for key in dict.fromkeys(moving)}
    weights = {weight.argument: weight for layer in layers for weight in layer.weights}
    largest = max(layer.largest_buffer for layer in layers)
    return StageNeeds(_largest_first(list(weights.values())), shared, own, largest)


def loading_peak(weights: Sequence[Weight]) -> int:
    """The most memory that is in use while the weights are brought in this order."""
    kept = itertools.accumulate(weight.kept for weight in weights)
    return max((total + weight.passing for total, weight in zip(kept, weights)), default=0)


def to_hold_first(
    weights: Sequence[Weight], is_present: Callable[[Weight], bool], memory: int
) -> list[Weight]:
    """The weights that a device has already, and can keep while it is brought the others."""
    present = {weight: None for weight in weights if is_present(weight)}
    while present:
        rest = [weight for weight in weights if weight not in present]
        if not rest or sum(weight.kept for weight in present) + loading_peak(rest) <= memory:
            break
        present.popitem()
    return list(present)


def _largest_first(weights: list[Weight]) -> list[Weight]:
    """Orders weights so that the largest are packed while most memory is free.

    All forms of one array are neighbours, with the array itself first, so that it is sent once.
    """
    places = {weight.array: number for number, weight in enumerate(weights)}
    return sorted(weights, key=lambda each: (-each.sent, places[each.array], each.passing))


def _weight(argument: Read | Derived, page: int) -> Weight:
    kept = _pages(argument.nbytes, page)
    if isinstance(argument, Read):
        return Weight(argument, argument.array, argument.nbytes, kept, 0)
    sources = [each for each in inputs([[argument.launch]]) if isinstance(each, Read)]
    made = [each for each in argument.launch.arguments if isinstance(each, (Derived, Scratch))]
    passing = sum(_pages(each.nbytes, page) for each in (*sources, *made))
    largest = max(sources, key=lambda each: each.nbytes)
    return Weight(argument, largest.array, largest.nbytes, kept, passing)


def _greatest(sizes: Iterable[tuple[Hashable, int]]) -> dict[Hashable, int]:
    greatest: dict[Hashable, int] = {}
    for key, size in sizes:
        greatest[key] = max(size, greatest.get(key, 0))
    return greatest


def _pages(nbytes: int, page: int) -> int:
    return round_up(max(nbytes, 1), page)
