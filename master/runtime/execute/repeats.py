"""Runs a queued job from the graph of an earlier one that was alike, without planning it."""

from __future__ import annotations

import asyncio
import collections
import operator
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

from ...net.routes import open_route
from ...plan.graphs import CommandGraph, Stage
from ...plan.regions import EMPTY, Region
from ...plan.slowness import Movement
from ...plan.tasks import Launch
from ..device import Block, RemoteDevice
from ..executor import BoundGraph, Execution
from ..fleet import Fleet, Scope
from ..memory.buffer import Buffer, Copy
from ..memory.residence import Change, residence_of
from ..queue.operation import Operation
from ..tally import Tally
from .job import Assignment, Job
from .workspace import DerivedBlock

_REPEATS_KEPT, _BINDINGS_KEPT = 256, 8
# A graph is planned again after so much kernel time for each device, which makes planning a small
# part of the whole. While the plan stays the same that time grows, up to a limit.
_SECONDS_PER_DEVICE, _BACK_OFF, _LONGEST_SECONDS = 0.025, 4, 2.0
_STOCK_BLOCKS, _STOCK_BYTES = 32, 1 << 20
_OBSERVED_SECONDS = 0.005  # of kernel time, that the job hears of at once

_is_open = operator.attrgetter("is_open")


class Recording:
    """Where a graph's blocks come from, and what it does to its arrays' copies.

    Blocks are numbered: first those of the arrays' copies, then derived ones, then fresh ones.
    """

    def __init__(
        self, buffers: Sequence[Buffer], new: Collection[Copy], blocks: list[list[Block]]
    ) -> None:
        """Made before the graph changes the arrays. The `new` copies were made for it."""
        self._before = {b: [copy for copy in b.copies if copy not in new] for b in buffers}
        self._buffers = buffers
        self.residences = [residence_of(each.nbytes, self._before[each]) for each in buffers]
        held = [copy.block for buffer in buffers for copy in self._before[buffer]]
        known = set(held)
        others = [b for b in dict.fromkeys(b for own in blocks for b in own) if b not in known]
        self.derived = [b.owner for b in others if isinstance(b.owner, DerivedBlock)]
        fresh = [b for b in others if not isinstance(b.owner, DerivedBlock)]
        self.fresh = [(block.memory, block.nbytes) for block in fresh]
        others = [each.block for each in self.derived] + fresh
        self._numbers = {block: number for number, block in enumerate([*held, *others])}
        self.slots = [[self._numbers[block] for block in own] for own in blocks]
        # Spare blocks are dense, and a table that the job made for itself goes with the job.
        self.is_repeatable = not any(
            block.is_sparse or (isinstance(block.owner, Copy) and block.owner.buffer not in buffers)
            for block in fresh
        )
        self.changes: list[tuple[int, Change]] = []  # by the array's place among the job's

    def finish(self, written: Mapping[Buffer, Region]) -> None:
        """Notes what the arrays' copies have become, and lets go of them."""
        for buffer, before in self._before.items():
            number = self._buffers.index(buffer)
            if buffer in written or buffer.residence is not self.residences[number]:
                new = (copy for copy in buffer.copies if copy not in before)
                added = [(self._numbers[c.block], c.layout, c.valid, c.room) for c in new]
                valid, region = [copy.valid for copy in before], written.get(buffer, EMPTY)
                dropped = [n for n, copy in enumerate(before) if copy not in buffer.copies]
                change = Change(region, valid, dropped[::-1], added, buffer.residence)
                self.changes.append((number, change))
        del self._before, self._buffers, self._numbers


class Repeat:
    """A job's graph, with all that running it for another such job takes."""

    def __init__(
        self,
        job: Job,
        assignment: Assignment,
        graph: CommandGraph,
        members: list[RemoteDevice],
        recording: Recording,
        movements: Sequence[Movement],
    ) -> None:
        self.members, self.recording, self._movements = members, recording, movements
        self._parts, self._names = graph.parts, [variable.name for variable in graph.variables]
        self._is_racy = job.is_racy
        self._placements = [buffer.placement for buffer in job.buffers]
        self._work = [sum(task.work for task in assignment.tasks.get(d, ())) for d in members]
        self._seconds = max(
            work / assignment.rates[d] for d, work in zip(assignment.tasks, self._work)
        )
        self._patience = self.seconds_left = _SECONDS_PER_DEVICE * len(members)
        self._unobserved, self._seconds_to_observation = 0, 0.0  # runs; kernel time
        self.stocking = asyncio.Lock()  # the calls that wait for spares share one `stock`
        self._bound: dict[tuple[int, ...], BoundGraph] = {}
        pairs = (pair for part in graph.parts for pair in part.routes)
        self._routes: Any = {(a, b): open_route(members[a].link, members[b].link) for a, b in pairs}
        stage = graph.stages[-1]
        assert isinstance(stage, Stage)
        # Without their arguments, which would keep the arrays alive.
        self._only_launches = {
            member: commands[0]._replace(arguments=())
            for member, commands in stage.commands.items()
            if len(commands) == 1 and isinstance(commands[0], Launch)
        }

    def follow(self, earlier: Repeat) -> None:
        """Takes over from the graph that it replaces. If nothing changed, it will last longer."""
        if [part.steps for part in self._parts] == [part.steps for part in earlier._parts]:
            longer = min(_BACK_OFF * earlier._patience, _LONGEST_SECONDS)
            self._patience = self.seconds_left = max(longer, self._patience)

    def run_first(
        self, job: Job, blocks: list[list[Block]], scope: Scope, tally: Tally
    ) -> Execution:
        """Queues the run that is being recorded."""
        self._reasons = dict(tally.left_out), tally.why_whole
        bound = BoundGraph(self._parts, self.members, blocks, self._routes)
        return self._start(bound, job, scope, tally)

    async def stock(self) -> None:
        """Leases the fresh blocks that a run takes, and spares in case its results stay."""
        for (memory, nbytes), count in collections.Counter(self.recording.fresh).items():
            await memory.stock(nbytes, count + min(_STOCK_BYTES // nbytes, _STOCK_BLOCKS))

    def run(self, job: Job, scope: Scope, tally: Tally) -> Execution | None:
        """Queues the graph for this job's arrays. Does nothing if it needs what is not at hand."""
        recording, buffers = self.recording, job.buffers
        if not all(map(_is_open, self._routes.values())):
            return None
        if any(each.block.owner is not each or each.block.failure for each in recording.derived):
            return None
        fresh: Any = [memory.take_spare(nbytes) for memory, nbytes in recording.fresh]
        try:
            if None in fresh or self.members[0].congestion():
                return None
            key, blocks = tuple([buffer.generation for buffer in buffers]), []
            if fresh or not (bound := self._bound.get(key)):
                blocks = [copy.block for buffer in buffers for copy in buffer.copies]
                blocks += [each.block for each in recording.derived] + fresh
                bound = self._bind(blocks, None if fresh else key)
            execution = self._start(bound, job, scope, tally)
            for number, change in recording.changes:
                buffers[number].apply(change, blocks)
                if not buffers[number].placement:  # a new array, which planning has never seen
                    buffers[number].follow(self._placements[number])
        finally:
            for block in filter(None, fresh):
                block.unpin()
        job.note_repeated(self._is_racy)
        tally.explain(*self._reasons)
        return execution

    def _bind(self, blocks: list[Any], key: tuple[int, ...] | None) -> BoundGraph:
        slots = [[blocks[number] for number in own] for own in self.recording.slots]
        bound = BoundGraph(self._parts, self.members, slots, self._routes, is_kept=True)
        if key:
            if len(self._bound) >= _BINDINGS_KEPT:
                del self._bound[next(iter(self._bound))]
            self._bound[key] = bound
        return bound

    def _start(self, bound: BoundGraph, job: Job, scope: Scope, tally: Tally) -> Execution:
        def note_end() -> None:
            if execution.error:
                self._note_failure(execution)
            else:
                tally.note_execution(execution, self._work)
                tally.graph_movements = self._movements
                self._note_success(execution, job)

        scalars = [job.arguments[name] for name in self._names]
        execution = bound.run(tally.label, scalars, scope.kernel_timeout)
        execution.when_done(note_end)
        self.seconds_left -= self._seconds
        self.members[0].note_queued(execution, self._seconds)
        return execution

    def _note_success(self, execution: Execution, job: Job) -> None:
        """Tells the job how long a run took. Of many brief runs, one stands for all."""
        self._seconds = execution.value[0]
        self._unobserved += 1
        self._seconds_to_observation -= self._seconds
        if self._seconds_to_observation <= 0:
            runs, self._unobserved = self._unobserved, 0
            self._seconds_to_observation = _OBSERVED_SECONDS * len(self.members)
            for device, work, seconds in zip(self.members, self._work, execution.seconds):
                if work:
                    job.observe_queued(device, runs * work, runs * seconds)

    def _note_failure(self, execution: Execution) -> None:
        self.seconds_left = 0
        for member, error in execution.errors.items():
            # A failure that was inherited from an earlier run says nothing of this launch.
            if error._ticket >= execution.ticket and member in self._only_launches:
                self.members[member].note_refusal(self._only_launches[member], error)


def repeat(job: Job, fleet: Fleet, scope: Scope, operation: Operation) -> Execution | None:
    """Queues the job from a kept graph. Without one, it does nothing and returns None."""
    if found := find_repeat(job, fleet, scope):
        if execution := found.run(job, scope, operation.tally):
            operation.set_interrupt(execution.cancel)
        return execution
    return None


def find_repeat(job: Job, fleet: Fleet, scope: Scope) -> Repeat | None:
    setting = _setting([buffer.residence for buffer in job.buffers], fleet, scope)
    for key in job.graph_keys():
        if (found := fleet.graphs.get((key, setting))) and found.seconds_left > 0:
            kept: Repeat = found
            return kept
    return None


def keep_repeat(new: Repeat, key: Hashable, fleet: Fleet, scope: Scope) -> None:
    """Keeps a graph for later jobs that have this key."""
    if key is not None and new.recording.is_repeatable:
        key = key, _setting(new.recording.residences, fleet, scope)
        if earlier := fleet.graphs.pop(key, None):
            new.follow(earlier)
        elif len(fleet.graphs) >= _REPEATS_KEPT:
            del fleet.graphs[next(iter(fleet.graphs))]
        fleet.graphs[key] = new


def _setting(residences: list[Any], fleet: Fleet, scope: Scope) -> Hashable:
    """All that a graph depends on but the job itself."""
    return scope.always_split, *residences, *fleet.within(scope)
