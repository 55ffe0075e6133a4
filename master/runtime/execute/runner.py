"""Runs the tasks that one device is given, and keeps their results aside until the commit."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from node.printed import add_printed

from ...net.outcome import together
from ...net.pipes import SharedPipe
from ...plan.balancer import Action, Balancer, Decision
from ...plan.ndrange import Sizes
from ...plan.regions import Region
from ...plan.tasks import Read, Task, footprint, launches_of
from ..device import Block, RemoteDevice
from ..executor import Execution, cancel
from ..memory import moves
from ..memory.buffer import Buffer, Copy
from .drafts import Draft, Result
from .job import Assignment
from .workspace import Workspace

# One task is being sent, one computes, and one is being fetched.
_DEPTH = 3
# So few devices all wait for one input. Asking for several keeps the master's link busy while they
# pass that one on. More devices keep it busy anyway, and would only get their inputs out of order.
_FEW_DEVICES = 3


class DeviceRunner:
    """Sends one device its tasks, and tells the balancer how far each has come."""

    def __init__(
        self,
        workspace: Workspace,
        balancer: Balancer[RemoteDevice],
        tell: Callable[..., list[Decision]],
        printed: dict[Sizes, bytes],
    ) -> None:
        """`tell` passes one of the balancer's events to it, and carries out the decisions.

        All of a job's runners add what its tasks print to `printed`.
        """
        self.device: RemoteDevice = workspace.device
        self.results: dict[Task, list[Result]] = {}
        self.left_running: list[Execution] = []
        self.seconds_to_fetch = workspace.seconds_to_fetch
        self._workspace, self._traffic = workspace, workspace.traffic
        self._balancer, self._tell, self._printed = balancer, tell, printed
        self._borrowed: list[Block] = []
        self._room_to_borrow = 0
        self._one_at_a_time = asyncio.Lock()

    async def run(self, largest: Task, assignment: Assignment) -> None:
        """Runs posted tasks until it is told to stop."""
        memory, state = self.device.memory, self._balancer.devices[self.device]
        per_job, per_task = footprint(largest.steps(self.device.traits), memory.page)
        room = (memory.capacity - per_job) // per_task
        depth = max(min(room, _DEPTH, len(state.waiting) or _DEPTH), 1)
        self._inbox: asyncio.Queue[Task | None] = asyncio.Queue()

        async def work() -> None:
            while task := await self._inbox.get():
                await self._run_task(task)
            self.post(None)  # for the other workers

        async def read_ahead() -> None:
            """Keeps the links busy with what later tasks read, while the device computes."""
            for read in upcoming:
                if type(read) is Read and read not in asked:
                    asked.add(read)
                    if not await self._workspace.fetch_early(read):
                        return

        held = (task for task in state.held if task in state.held)  # as of each task's turn
        upcoming = (read for task in held for read in self._workspace.inputs(task))
        asked: set[Read] = set()
        needed = per_job + depth * per_task
        self._room_to_borrow = (memory.capacity - needed) // 2 - sum(b.size for b in self._borrowed)
        await memory.reserve(needed)
        try:
            self._tell(self._balancer.ready, self.device, depth)
            readers = _DEPTH if len(assignment.tasks) <= _FEW_DEVICES else 1
            workers = [work] * depth + [read_ahead] * (readers * assignment.reads_ahead)
            await together(each() for each in workers)
            for draft in self._workspace.drafts.values():
                await self._keep(draft, state.drafted[0])
        finally:
            self._workspace.close()
            memory.unreserve(needed)

    def post(self, task: Task | None) -> None:
        """Gives it a task to run, or with None, tells it to stop."""
        self._inbox.put_nowait(task)

    def has_lost_results(self) -> bool:
        results = (result for own in self.results.values() for result in own)
        return any(copy.error for result in results for copy in result.version.copies)

    def abandon(self, finished: Collection[Task]) -> bool:
        """Drops all results but those of `finished` tasks, and those too if any is on the device.

        Returns whether it dropped all.
        """
        results = (result for task in finished for result in self.results.get(task, ()))
        is_on_device = any(result.array.home is None for result in results)
        self.close(() if is_on_device else finished)
        return is_on_device

    def close(self, kept: Collection[Task] = ()) -> None:
        """Frees its results, except those of the `kept` tasks."""
        for task in self.results.keys() - kept:
            for result in self.results.pop(task):
                result.version.clear()
        while self._borrowed and not kept:
            self._borrowed.pop().unpin()

    async def _run_task(self, task: Task) -> None:
        outputs: dict[Any, Draft] = {}
        try:
            seconds = await self._compute(task, outputs)
            decisions = self._tell(self._balancer.computed, self.device, task, seconds)
            if Decision(Action.DELIVER, self.device, task) not in decisions:
                return
            for draft in outputs.values():
                await self._keep(draft, task)
        finally:
            for draft in outputs.values():
                draft.close()
        self._tell(self._balancer.delivered, self.device, task)

    async def _compute(self, task: Task, outputs: dict[Any, Draft]) -> float:
        """Returns the seconds that the task's kernels took."""
        queued: list[Execution] = []
        try:
            async with self._one_at_a_time:
                for step in task.steps(self.device.traits):
                    await self._workspace.issue(step, outputs, queued)
            seconds: list[float] = [(await outcome.result())[0] for outcome in queued]
        finally:
            if not self._balancer.devices[self.device].is_cancelled:
                cancel(queued)
            elif queued:  # ending a kernel costs the node its worker, which is worse than waiting
                self.device.lagging = queued[-1]
                self.left_running += queued
        for outcome in queued:
            self._traffic.note_execution(outcome)
            if outcome.printed:
                self._keep_printed(task, outcome.printed[0])
        return sum(seconds)

    def _keep_printed(self, task: Task, text: bytes) -> None:
        """Files it under the place of the task's work-groups, unless the task has run before."""
        (launch,) = launches_of(task.steps(self.device.traits))  # only users' kernels print
        place = (launch.global_offset or (0,) * len(launch.global_size))[::-1]
        if place not in self._printed:
            add_printed(self._printed, place, text)

    async def _keep(self, draft: Draft, owner: Task) -> None:
        """Makes a draft a result. One for a NumPy array is fetched, so the commit cannot fail."""
        if not (written := await draft.written()):
            return
        array, block, layout = draft.array, draft.block, draft.layout
        there, pipe = written.within(layout), self.device.link.pipe
        if array.home is not None:
            self._traffic.note_moved(array, written.nbytes)
        if array.is_result and array.home is not None:
            await moves.move(array.home, written, block, there, self._traffic)
            return
        version = Buffer(array.nbytes)
        result = Result(array, draft.base, version, draft.unit, draft.reductions)
        self.results.setdefault(owner, []).append(result)
        if array.home is None:
            Copy(version, block, layout, written, draft.room)
        elif isinstance(pipe, SharedPipe) and block.size <= self._room_to_borrow:
            self._room_to_borrow -= block.size  # as good as the master's own memory, while pinned
            started = time.perf_counter()
            await moves.store(block, there)
            with self.device.link.in_use():
                Copy(version, pipe.view(block.reference), layout, written)
            self._borrowed.append(block.pin())
            self._traffic.received += written.nbytes
            self._traffic.note(self.device, "download", started, written.nbytes)
        else:
            packed = np.empty(written.nbytes, np.uint8)
            await moves.move(packed, Region.span(0, len(packed)), block, there, self._traffic)
            Copy(version, packed, written, written)
