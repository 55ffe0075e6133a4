"""Command graphs: what each of several devices does, over numbered slots, as plain data.

The devices of a graph are its *members*, counted from 0. A graph is written as a list of stages and
exchanges whose arguments are any hashable stand-ins for buffers. `compile_graph` numbers those, and
encodes each member's steps as docs/protocol.md describes.
"""

from __future__ import annotations

import itertools
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar, Union

from node import wire

from .images import ImageShape, Sampler
from .regions import Region
from .tasks import (
    ALIGNMENT,
    OUTPUT,
    Derived,
    Interior,
    Launch,
    Local,
    Offset,
    Origin,
    Port,
    PortedStep,
    Read,
    Scratch,
    Source,
    Step,
    Variable,
    Window,
    Write,
)
from .tiles import round_up

T = TypeVar("T")

_NO_WINDOWS: Mapping[Window, int] = MappingProxyType({})
_VALUES = frozenset(
    [type(None), bytes, int, str, Local, Origin, Interior, Offset, Sampler, Variable, Source]
)
_WRITERS = "write", "fill", "load", "copy", "reduce", "merge"  # each writes its first argument
RUN_SPANS = 16 * wire.MAX_SPANS  # of a region in one run, whose message must not be too long


class Command(NamedTuple):
    """One of the commands of node/buffers.py, or `describe`."""

    name: str
    arguments: tuple[Any, ...]


class Transfer(NamedTuple):
    """Bytes that go from one member to another. The regions are offsets in their buffers."""

    sender: int
    source: Any
    origin: Region
    receiver: int
    target: Any
    to: Region


@dataclass(eq=False)
class Exchange:
    """Transfers that run beside later stages. None may touch their bytes before awaiting them."""

    transfers: list[Transfer]


@dataclass(eq=False)
class Stage:
    """Commands for some members, each of which first waits for its part in some exchanges.

    A stage that `is_move` only brings arrays' bytes to other places, so it is never cancelled.
    """

    commands: Mapping[int, Sequence[Launch | Command]]
    awaits: list[Exchange] = field(default_factory=list)
    is_move: bool = False


class Subgraph:
    """One member's encoded steps, and what they do to its buffer slots."""

    _numbers = itertools.count()

    def __init__(self) -> None:
        self.number = next(self._numbers)  # by which a node keeps it
        self.steps = b""
        self.programs: dict[Source, int] = {}
        self.routes: dict[tuple[int, int], int] = {}  # by sender and receiver
        self.used: set[int] = set()  # slots that its device's queue works on or waits for
        self.written: set[int] = set()
        self.computed: set[int] = set()  # slots whose new bytes stay in the device's own memory
        self.received: dict[int, int] = {}  # bytes, by sender


class CommandGraph(NamedTuple):
    stages: Sequence[Stage | Exchange]
    parts: list[Subgraph]
    slots: list[list[Any]]  # for each member, the `slot_key` of each buffer slot
    variables: list[Variable]  # for each scalar slot
    outputs: Container[Hashable]

    def bind(self, tables: Sequence[Mapping[Hashable, T]]) -> list[list[T]]:
        """Looks up each member's buffer slots in its table."""
        return [[table[key] for key in keys] for table, keys in zip(tables, self.slots)]


def compile_graph(
    stages: Sequence[Stage | Exchange],
    members: int = 1,
    starts: Mapping[Window, int] = _NO_WINDOWS,
    outputs: Container[Hashable] = (),
) -> CommandGraph:
    """Numbers the stages' slots and encodes them.

    `starts` says where in its buffer each window's block starts. `outputs` are the slot keys of
    buffers that launches write, though their type does not show it.
    """
    encoder = _Encoder(members, starts, outputs)
    awaited = {each for stage in stages if type(stage) is Stage for each in stage.awaits}
    for stage in stages:
        if isinstance(stage, Stage):
            encoder.add_stage(stage)
        else:
            encoder.add_exchange(stage, stage in awaited)
    slots = [list(own) for own in encoder.slots.values()]
    return CommandGraph(stages, encoder.finish(), slots, list(encoder.variables), outputs)


def compile_step(step: Step, starts: Mapping[Window, int]) -> CommandGraph:
    """Compiles one step of a task. One with ports has them as its slots."""
    if not isinstance(step, PortedStep):
        return compile_graph([Stage({0: step})], 1, starts, [OUTPUT])
    shared, ports = step
    if CommandGraph not in shared.memo:
        written = [(Port, number) for number in shared.ports if type(ports[number]) is Write]
        shared.memo[CommandGraph] = compile_graph([Stage({0: shared.launches})], 1, {}, written)
    graph: CommandGraph = shared.memo[CommandGraph]
    return graph


def slot_key(buffer: Any) -> Hashable:
    """What tells one buffer of a graph from another. Its size may differ from use to use."""
    kind = type(buffer)
    if kind is Port:
        return Port, buffer.number
    return (Scratch, buffer.name) if kind is Scratch else buffer


def buffer_arguments(launches: Iterable[Launch | Command]) -> list[Any]:
    """The distinct buffers that the launches name, in order."""
    named = (each for launch in launches for each in launch.arguments if type(each) not in _VALUES)
    return list(dict.fromkeys(named))


def packed_spans(region: Region) -> bytes:
    return region.spans.astype("<i8", copy=False).tobytes()


def span_commands(name: str, buffer: Any, part: Region, *rest: Any) -> list[Command]:
    """The command on `part` of a buffer, cut so that none has too many spans."""
    pieces = part.pieces(part.nbytes, wire.MAX_SPANS)
    return [Command(name, (buffer, packed_spans(piece), *rest)) for piece in pieces]


def copy_commands(target: Any, to: Region, source: Any, origin: Region) -> list[Command]:
    """The commands that copy bytes between two buffers of one device."""
    return [
        Command("copy", (target, packed_spans(there), source, packed_spans(here)))
        for there, here in to.paired_pieces(origin, wire.MAX_SPANS)
    ]


def inline_derived(launches: Iterable[Launch], made: dict[Derived, Scratch] | None) -> list[Launch]:
    """Replaces derived buffers with scratch, and adds the launches that fill it.

    A lasting one is filled once, and noted in `made`. Without `made`, it stays as it is.
    """
    result: list[Launch] = []

    def add(launch: Launch, output: Scratch | None, place: tuple[int, ...]) -> None:
        arguments = list(launch.arguments)
        for index, argument in enumerate(arguments):
            if argument is OUTPUT:
                arguments[index] = output
            elif type(argument) is Derived and not argument.lasting:
                arguments[index] = scratch = Scratch((*place, index), argument.nbytes)
                add(argument.launch, scratch, (*place, index))
            elif type(argument) is Derived and made is not None:
                if argument not in made:
                    made[argument] = Scratch(("lasting", len(made)), argument.nbytes)
                    add(argument.launch, made[argument], (*place, index))
                arguments[index] = made[argument]
        result.append(launch._replace(arguments=tuple(arguments)))

    for launch in launches:
        add(launch, None, ())
    return result


class Routine(NamedTuple):
    """A graph over ports, scratch and variables, with the sizes of each member's scratch."""

    graph: CommandGraph
    scratch: list[dict[Hashable, int]]


class Round(NamedTuple):
    routine: Routine
    values: Mapping[str, bytes]  # of its variables


PortBinding = Union[Read, Window]


class Schedule(NamedTuple):
    """Routines that the members run one after another, on the same arrays.

    A window either needs bytes or writes them. Members that write the same ones must agree.
    """

    ports: Sequence[Mapping[int, PortBinding]]  # for each member, as is `work`
    work: Sequence[float]
    rounds: Sequence[Round]
    successors: Mapping[int, int]  # after the first round, each of these ports stands for another

    def scratch(self, member: int) -> list[Scratch]:
        """The member's scratch buffers, each as large as any round needs it."""
        sizes: dict[Hashable, int] = {}
        for routine in {id(each.routine): each.routine for each in self.rounds}.values():
            for name, nbytes in routine.scratch[member].items():
                sizes[name] = max(nbytes, sizes.get(name, 0))
        return list(itertools.starmap(Scratch, sizes.items()))

    def buffers(self, member: int, page: int) -> list[int]:
        """The size of each buffer that the member holds."""
        sizes = [each.nbytes for each in self.scratch(member)]
        for bound in self.ports[member].values():
            sizes.append(bound.nbytes if isinstance(bound, Read) else bound.frame.layout.nbytes)
        return [round_up(max(size, 1), page) for size in sizes]


class _Encoder:
    def __init__(
        self, members: int, starts: Mapping[Window, int], outputs: Container[Hashable]
    ) -> None:
        self.variables: dict[Variable, int] = {}
        self._starts, self._outputs = starts, outputs
        self._parts = [Subgraph() for _ in range(members)]
        self.slots: dict[Subgraph, dict[Hashable, int]] = {part: {} for part in self._parts}
        self._steps: list[list[Any]] = [[] for _ in range(members)]
        self._offset = 1  # the run itself has ticket 0
        self._started: dict[tuple[Exchange, int], list[Any]] = {}

    def finish(self) -> list[Subgraph]:
        for part, steps in zip(self._parts, self._steps):
            part.steps = wire.pack(steps)
        return self._parts

    def add_exchange(self, exchange: Exchange, is_awaited: bool) -> None:
        first = self._offset
        for sender, source, origin, receiver, target, to in exchange.transfers:
            received = self._parts[receiver].received
            received[sender] = received.get(sender, 0) + to.nbytes
            for there, here in to.paired_pieces(origin, wire.MAX_SPANS):
                ends = (sender, wire.SEND, source, here), (receiver, wire.RECEIVE, target, there)
                for member, kind, buffer, region in ends:
                    if (own := self._started.get((exchange, member))) is None:
                        own = self._started[exchange, member] = []
                        self._steps[member].append((first, wire.EXCHANGE, is_awaited, own))
                    part = self._parts[member]
                    route, slot = _number(part.routes, (sender, receiver)), self._slot(part, buffer)
                    own.append((self._offset, kind, route, slot, packed_spans(region)))
                self._offset += wire.TRANSFER_TICKETS

    def add_stage(self, stage: Stage) -> None:
        for member, commands in stage.commands.items():
            part = self._parts[member]
            if ends := [e for each in stage.awaits for e in self._started.get((each, member), ())]:
                # One for each buffer, so that bytes that fail to come spoil no other.
                for slot in dict.fromkeys(end[3] for end in ends):
                    sends = [e[0] for e in ends if e[3] == slot and e[1] == wire.SEND]
                    receives = [(e[0], e[4]) for e in ends if e[3] == slot and e[1] != wire.SEND]
                    part.used.add(slot)
                    part.written.update([slot] if receives else ())
                    self._add(member, wire.WAIT, slot, sends, receives)
            if commands:
                slots: dict[int, bool] = {}  # and whether each is written
                encoded = wire.pack([self._command(part, each, slots) for each in commands])
                writes = [slot for slot, is_written in slots.items() if is_written]
                computes = any(type(each) is Launch or each[0] == "copy" for each in commands)
                part.written.update(writes)
                part.used.update(slots)
                part.computed.update(writes if computes else ())
                self._add(member, wire.STAGE, stage.is_move, computes, list(slots), writes, encoded)

    def _slot(self, part: Subgraph, buffer: Any) -> int:
        return _number(self.slots[part], slot_key(buffer))

    def _lead(self, window: Window) -> int:
        """How far the window's array starts after its block does. It may be negative."""
        return window.frame.base - self._starts.get(window, window.frame.base)

    def _add(self, member: int, *step: Any) -> None:
        self._steps[member].append((self._offset, *step))
        self._offset += 1

    def _command(self, part: Subgraph, command: Launch | Command, slots: dict[int, bool]) -> Any:
        fields: list[Any] = []
        argument: Any
        for argument in command.arguments:
            kind = type(argument)
            if kind not in _VALUES:
                slot = self._slot(part, argument)
                if isinstance(command, Command):
                    is_written = not fields and command.name in _WRITERS
                else:
                    is_written = (
                        kind is Scratch or kind is Write or slot_key(argument) in self._outputs
                    )
                    is_written |= kind is Window and argument.is_written
                slots[slot] = is_written or slots.get(slot, False)
                lead = self._lead(argument) if kind is Window else 0
                if kind is Read and argument.by_value:
                    argument = {"buffer": (wire.BUFFERS, slot), "value": argument.by_value}
                else:
                    argument = (wire.BUFFERS, slot, lead) if lead > 0 else (wire.BUFFERS, slot)
            elif kind is Interior:
                lead = self._lead(argument.window) + argument.offset
                argument = wire.BUFFERS, self._slot(part, argument.window), max(lead, 0)
            elif kind is Variable:
                argument = wire.SCALARS, _number(self.variables, argument)
            elif kind is Source:
                argument = wire.PROGRAMS, _number(part.programs, argument)
            elif kind is Origin:
                start = max(-self._lead(argument.window) - argument.offset, 0)
                argument = (start // ALIGNMENT).to_bytes(4, "little")
            elif kind is Offset:
                start = self._lead(argument.window) // argument.window.unit + argument.element
                argument = start.to_bytes(4, "little")
            elif kind is Local:
                argument = argument.nbytes
            elif kind is Sampler:
                argument = {"sampler": argument.numbers}
            fields.append(argument)
        if isinstance(command, Command):
            return command.name, fields
        source, kernel, size, local, arguments, offset, images = command
        for number, shape in images:
            fields[number] = _image(fields[number], arguments[number], shape)
        return "launch", fields, _number(part.programs, source), kernel, size, local, offset


def _image(slot: Any, argument: Any, shape: ImageShape) -> dict[str, Any]:
    """Encodes a window, or a pointer into one, as an image with the bytes that are in use."""
    window, offset = argument if type(argument) is Interior else (argument, 0)
    frame = window.frame
    used = (frame.needs | frame.writes).shifted(-frame.base - offset) & Region.span(0, shape.nbytes)
    span = (used.start, used.stop) if used else None
    return {"buffer": slot, "image": shape, "bytes": span, "is_written": window.is_written}


def _number(table: dict[Any, int], key: Hashable) -> int:
    return table.setdefault(key, len(table))
