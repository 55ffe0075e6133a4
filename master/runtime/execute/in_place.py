"""Compiles a queued job to one graph, whose results count as the arrays' contents at once.

The next operation then need not wait for it. What it loses in a fault is made again by a replay.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from ...errors import ClusterError
from ...net.outcome import together
from ...net.routes import open_route
from ...plan import graphs
from ...plan.graphs import Command, CommandGraph, Exchange, Stage, Transfer
from ...plan.regions import EMPTY, Region
from ...plan.tasks import Launch, Read, Scratch, Window, footprint
from ..device import RemoteDevice
from ..executor import Execution
from ..fleet import Scope
from ..memory import supply
from ..memory.buffer import Buffer, Copy
from ..memory.moves import QUEUED_BYTES, ZEROS
from ..pool import reservation
from ..tally import Tally
from .job import Assignment, DeviceFailed, Job, Restrictions
from .repeats import Recording, Repeat
from .workspace import Bindings, Workspace

# A longer job is worth balancing, unless its plan says otherwise.
_BRIEF_SECONDS, _MOST_TASKS = 0.02, 16
_CONSTANT_BYTES = 4096

Commands = dict[RemoteDevice, list[Any]]


def commands_in_place(assignment: Assignment, restrictions: Restrictions) -> Commands | None:
    """Each device's tasks as one list of commands, if the job suits being one graph."""
    commands: Commands = {}
    for device, tasks in assignment.tasks.items():
        is_brief = sum(task.work for task in tasks) < _BRIEF_SECONDS * assignment.rates[device]
        if assignment.may_update_in_place is None:
            if not is_brief or len(tasks) > _MOST_TASKS:
                return None
        elif not assignment.may_update_in_place:
            return None
        launches = (each for task in tasks for step in task.steps(device.traits) for each in step)
        commands[device] = graphs.inline_derived(launches, None)
        needed = sum(footprint([commands[device]], device.memory.page))
        if assignment.may_update_in_place is None and 2 * needed > restrictions.memory_of(device):
            return None
    return commands


class InPlaceRun:
    """Binds a job's commands, adds the moves that they need, and queues all as one graph."""

    def __init__(
        self, job: Job, commands: Commands, workspace: Callable[[RemoteDevice], Workspace]
    ) -> None:
        self._job, self._commands = job, {d: _with_constants(c) for d, c in commands.items()}
        self._workspaces = {device: workspace(device) for device in commands}
        self._bindings = {device: Bindings({}, in_place=True) for device in commands}
        self._needs = {d.memory: sum(footprint([c], d.memory.page)) for d, c in commands.items()}

    async def issue(
        self, assignment: Assignment, scope: Scope, tally: Tally
    ) -> tuple[Execution, Repeat]:
        """Queues the graph. Also returns it, ready for later jobs that are alike."""
        async with reservation(self._needs):
            try:
                await together(map(self._bind, self._commands))
                while far := {c: part for c, part in self._missing() if not _sources(c, part)}:
                    await together(self._complete(copy, part) for copy, part in far.items())
                # Nothing waits from here on, so the arrays stay as the graph finds them.
                return self._compile_and_start(assignment, scope, tally)
            finally:
                for device, bindings in self._bindings.items():
                    self._workspaces[device].close(bindings)

    async def _bind(self, device: RemoteDevice) -> None:
        def is_absent(argument: Any) -> bool:
            return not (isinstance(argument, (Read, Window)) and supply.find(device, argument))

        # Those that are there come first, or making room for the others might evict them.
        arguments = sorted(graphs.buffer_arguments(self._commands[device]), key=is_absent)
        try:
            await self._workspaces[device].bind(arguments, self._bindings[device], [])
        except ClusterError as error:
            raise DeviceFailed(device, error) from None

    def _missing(self) -> Iterator[tuple[Copy, Region]]:
        """Each bound copy that lacks bytes, with those bytes."""
        needs: dict[Copy, Region] = {}
        for bindings in self._bindings.values():
            for argument, copy in bindings.copies.items():
                needs[copy] = needs.get(copy, EMPTY) | argument.frame.needs
        return ((copy, part) for copy, needed in needs.items() if (part := needed - copy.valid))

    async def _complete(self, copy: Copy, part: Region) -> None:
        device = copy.on_device.device
        try:
            # All that it needs, since devices that ask for the same region share the fetching.
            needs = [a.frame.needs for a, c in self._bindings[device].copies.items() if c is copy]
            await supply.complete(copy, Region.union(needs), self._workspaces[device].traffic)
        except ClusterError as error:
            raise DeviceFailed(device, error) from None

    def _compile_and_start(
        self, assignment: Assignment, scope: Scope, tally: Tally
    ) -> tuple[Execution, Repeat]:
        members, missing = list(self._commands), list(self._missing())
        graph = self._compile(members, missing)
        tables = [self._bindings[d].blocks if d in self._bindings else {} for d in members]
        blocks = [
            [table.get(key) or key.on_device for key in keys]
            for table, keys in zip(tables, graph.slots)
        ]
        claimed = {
            copy for bindings in self._bindings.values() for copy in bindings.copies.values()
        }
        recording = Recording(self._job.buffers, {c for c in claimed if not c.valid}, blocks)
        repeat = Repeat(self._job, assignment, graph, members, recording)
        execution = repeat.run_first(self._job, scope, tally)
        for copy, part in missing:
            copy.add(part)
        written: dict[Buffer, dict[Copy, Region]] = {}
        for bindings in self._bindings.values():
            for window, copy in bindings.copies.items():
                if window.frame.writes:
                    written.setdefault(copy.buffer, {})[copy] = window.frame.writes
            for draft in bindings.drafts.values():
                copy = Copy(draft.array, draft.block, draft.layout, EMPTY)
                written.setdefault(draft.array, {})[copy] = draft.sure
        for buffer, parts in written.items():
            buffer.supersede(parts)
        recording.finish({b: Region.union(list(parts.values())) for b, parts in written.items()})
        return execution, repeat

    def _compile(
        self, members: list[RemoteDevice], missing: list[tuple[Copy, Region]]
    ) -> CommandGraph:
        """The graph that brings the missing bytes and then launches. Senders join `members`."""
        numbers = {device: number for number, device in enumerate(members)}
        local: dict[int, list[Command]] = {}
        exchange = Exchange([])
        for copy, needed in missing:
            receiver = numbers[copy.on_device.device]
            for source, part in _sources(copy, needed):
                to, origin = part.within(copy.layout), part.within(source.layout)
                if not source.block:
                    local.setdefault(receiver, []).extend(
                        graphs.span_commands("fill", copy, to, b"\0")
                    )
                elif (sender := numbers.setdefault(source.block.device, len(numbers))) == receiver:
                    local.setdefault(receiver, []).extend(
                        graphs.copy_commands(copy, to, source, origin)
                    )
                else:
                    exchange.transfers.append(Transfer(sender, source, origin, receiver, copy, to))
        members[:] = numbers
        launches = {number: self._commands.get(device, []) for device, number in numbers.items()}
        stages: list[Any] = [Stage(local, is_move=True), exchange, Stage(launches, [exchange])]
        starts = {w: n for each in self._bindings.values() for w, n in each.starts.items()}
        return graphs.compile_graph(stages, len(members), starts)


def _sources(copy: Copy, needed: Region) -> list[tuple[Copy, Region]]:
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
    if not tables:
        return launches
    writes: list[Any] = [
        Command("write", (scratch, graphs.packed_spans(read.region), read.array.home.tobytes()))
        for read, scratch in tables.items()
    ]
    return writes + [
        launch._replace(arguments=tuple(tables.get(each, each) for each in launch.arguments))
        for launch in launches
    ]
