"""Compiles a queued job to one graph, whose results count as the arrays' contents at once.

The next operation then need not wait for it. What it loses in a fault is made again by a replay.
"""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

from ...net.outcome import together
from ...net.routes import open_route
from ...plan import graphs
from ...plan.graphs import Command, CommandGraph, Exchange, Stage, Transfer
from ...plan.patterns import ZEROS
from ...plan.regions import EMPTY, Region
from ...plan.slowness import Fault, Movement
from ...plan.tasks import Launch, Read, Scratch, footprint, launches_of
from ..device import Block, RemoteDevice
from ..executor import Execution
from ..fleet import Scope
from ..memory import supply
from ..memory.buffer import Buffer, Copy
from ..memory.moves import QUEUED_BYTES, travels
from ..pool import reservation
from ..tally import Tally, Traffic
from .job import Assignment, Job, Restrictions, blame
from .repeats import Recording, Repeat
from .workspace import Bindings, Workspace

# A longer job is worth balancing, unless its plan says otherwise.
_BRIEF_SECONDS, _MOST_TASKS = 0.02, 16
_LONE_SECONDS = 0.25  # likewise, if there is no other device to share it with
_CONSTANT_BYTES = 4096

Launches = dict[RemoteDevice, list[Launch]]
Sources = list[tuple[Copy, Region]]


def launches_in_place(assignment: Assignment, restrictions: Restrictions) -> Launches | None:
    """Each device's tasks as one list of launches, if the job suits being one graph."""
    if assignment.may_update_in_place is False:
        return None
    found: Launches = {}
    is_lone = len(assignment.tasks) == 1 and not assignment.left_out
    for device, tasks in assignment.tasks.items():
        launches = launches_of(step for task in tasks for step in task.steps(device.traits))
        if assignment.may_update_in_place:
            found[device] = list(launches)
            continue
        seconds = sum(task.work for task in tasks) / assignment.rates[device]
        if seconds > (_LONE_SECONDS if is_lone else _BRIEF_SECONDS) or len(tasks) > _MOST_TASKS:
            return None
        found[device] = graphs.inline_derived(launches, None)
        if 2 * sum(footprint([found[device]], device.memory.page)) > restrictions.memory_of(device):
            return None
    return found


class InPlaceRun:
    """Binds a job's launches, adds the moves that they need, and queues all as one graph."""

    def __init__(
        self, job: Job, launches: Launches, workspace: Callable[[RemoteDevice], Workspace]
    ) -> None:
        self._job = job
        self._commands = {
            d: _with_constants(c) if job.temporaries else c for d, c in launches.items()
        }
        self._workspaces = {device: workspace(device) for device in launches}
        self._bindings = {device: Bindings({}, in_place=True) for device in launches}
        self._needs = {d.memory: sum(footprint([c], d.memory.page)) for d, c in launches.items()}

    async def issue(
        self, assignment: Assignment, scope: Scope, tally: Tally
    ) -> tuple[Execution, Repeat]:
        """Queues the graph. Also returns it, ready for later jobs that are alike."""
        async with reservation(self._needs):
            try:
                moves = await self._prepare(tally.traffic)
                # Nothing waits from here on, so the arrays stay as the graph finds them.
                members, graph, blocks = self._compile(moves)
                new = {copy for copy in self._made if not copy.valid}
                recording = Recording(self._job.buffers, new, blocks)
                repeat = Repeat(self._job, assignment, graph, members, recording, self._far(moves))
                execution = repeat.run_first(self._job, blocks, scope, tally)
                recording.finish(self._commit(moves))
                return execution, repeat
            finally:
                for device, bindings in self._bindings.items():
                    self._workspaces[device].close(bindings)

    async def _prepare(self, traffic: Traffic) -> dict[Copy, Sources]:
        """Binds every buffer, and brings the bytes that a graph cannot. Returns the other moves."""
        binding = []
        for device, bindings in self._bindings.items():
            # Those that are there are pinned first, or making room for others might evict them.
            arguments = graphs.buffer_arguments(self._commands[device])
            if absent := [each for each in arguments if not bindings.hold_present(device, each)]:
                binding.append(blame(device, self._workspaces[device].bind(absent, bindings, [])))
        present = {copy for each in self._bindings.values() for copy in each.copies.values()}
        await together(binding)
        needs: dict[Copy, Region] = {}
        for bindings in self._bindings.values():
            for argument, copy in bindings.copies.items():
                needs[copy] = needs.get(copy, EMPTY) | argument.frame.needs
        self._made = needs.keys() - present
        while True:
            moves = {
                c: _sources(c, part) for c, needed in needs.items() if (part := needed - c.valid)
            }
            if all(moves.values()):
                return moves
            await together(
                blame(copy.on_device.device, supply.complete(copy, needs[copy], traffic))
                for copy, sources in moves.items()
                if not sources
            )

    def _compile(
        self, moves: dict[Copy, Sources]
    ) -> tuple[list[RemoteDevice], CommandGraph, list[list[Block]]]:
        """The graph that moves and then launches, with its members and their slots' blocks."""
        members = {device: number for number, device in enumerate(self._commands)}
        stages: list[Any] = []
        exchange = Exchange([])
        for copy, sources in moves.items():
            receiver, local = members[copy.on_device.device], list[Command]()
            stages.append(Stage({receiver: local}, is_move=True))
            for source, part in sources:
                to, origin = part.within(copy.layout), part.within(source.layout)
                if not source.block:
                    local += graphs.span_commands("fill", copy, to, b"\0")
                elif (sender := members.setdefault(source.block.device, len(members))) == receiver:
                    local += graphs.copy_commands(copy, to, source, origin)
                else:
                    exchange.transfers.append(Transfer(sender, source, origin, receiver, copy, to))
        launches = {number: self._commands.get(device, []) for device, number in members.items()}
        stages += exchange, Stage(launches, [exchange])
        starts = {w: n for each in self._bindings.values() for w, n in each.starts.items()}
        graph = graphs.compile_graph(stages, len(members), starts)
        blocks = [
            [
                key.on_device if type(key) is Copy else self._bindings[device].blocks[key]
                for key in keys
            ]
            for device, keys in zip(members, graph.slots)
        ]
        return list(members), graph, blocks

    def _far(self, moves: dict[Copy, Sources]) -> list[Movement]:
        """Sums, for each array, what the graph moves between nodes."""
        totals = collections.Counter[Buffer]()
        for copy, sources in moves.items():
            for source, part in sources:
                if source.block and travels(copy.on_device, source.block):
                    totals[copy.buffer] += part.nbytes
        name_of = self._job.name_of
        return [Movement(Fault.BETWEEN_NODES, name_of(b), n, b.nbytes) for b, n in totals.items()]

    def _commit(self, moves: dict[Copy, Sources]) -> dict[Buffer, Region]:
        """Has the arrays show what the graph will leave. Returns what it writes of each."""
        for copy, sources in moves.items():
            copy.add(Region.union([part for _, part in sources]))
        written: dict[Buffer, dict[Copy, Region]] = collections.defaultdict(dict)
        for bindings in self._bindings.values():
            for window, copy in bindings.copies.items():
                if window.frame.writes:
                    own = written[copy.buffer]  # several views may share the copy
                    own[copy] = own.get(copy, EMPTY) | window.frame.writes
            for draft in bindings.drafts.values():
                written[draft.array][Copy(draft.array, draft.block, draft.layout, EMPTY)] = (
                    draft.sure
                )
        return {buffer: buffer.supersede(parts) for buffer, parts in written.items()}


def _sources(copy: Copy, needed: Region) -> Sources:
    """Where a graph can take these bytes from. Empty if some must come another way."""
    device, found = copy.on_device.device, []
    for source in () if copy.filling else copy.buffer.nearest_first(device):
        if (part := needed & source.valid) and not source.error:
            other = source.block and source.block.device
            is_near = other and part.nbytes <= QUEUED_BYTES and open_route(other.link, device.link)
            if source.place is ZEROS or other is device or is_near:
                found.append((source, part))
                if not (needed := needed - part):
                    return found
    return []


def _with_constants(launches: list[Launch]) -> list[Any]:
    """Has the graph itself write the small tables that the job made on the master."""
    tables: dict[Any, Any] = {
        read: Scratch(("table", read), read.nbytes)
        for read in graphs.buffer_arguments(launches)
        if type(read) is Read and read.array.home is not None and read.nbytes <= _CONSTANT_BYTES
    }
    writes: list[Any] = [
        Command("write", (scratch, graphs.packed_spans(read.region), read.array.home.tobytes()))
        for read, scratch in tables.items()
    ]
    return writes + [
        launch._replace(arguments=tuple(tables.get(each, each) for each in launch.arguments))
        for launch in launches
    ]
