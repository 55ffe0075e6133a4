"""One device's part in a job: it takes tasks, and keeps their results aside until the commit."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from ...net.outcome import Outcome, together
from ...net.pipes import SharedPipe
from ...plan.regions import Region
from ...plan.tasks import Task, footprint
from ..device import RemoteDevice
from ..memory import moves
from ..memory.blocks import Block
from ..memory.buffer import Buffer, Copy
from .drafts import Draft, Result
from .workspace import Workspace

if TYPE_CHECKING:
    from .board import Board

# One task is being sent, one computes, and one is being fetched.
_STAGES = 3
_LONG_SECONDS, _SLIGHT = 0.2, 0.01
_RECENT = 6  # tasks that show a lane's pace: its first ones may have waited long for their inputs


class Lane:
    def __init__(self, workspace: Workspace, board: Board, tasks: list[Task], rate: float):
        self.device: RemoteDevice = workspace.device
        self.waiting = deque(tasks)
        self.claimed: list[Task] = []  # their results are not in hand yet
        self.finished: list[Task] = []
        self.results: list[Result] = []  # of the finished
        self.left_running: list[Outcome] = []  # once it is excused
        self.culprit: Task | None = None  # what it was computing when it failed
        self.busy_seconds = 0.0
        self.has_begun = self.has_ended = self.is_excused = False
        self.seconds_to_fetch = workspace.seconds_to_fetch
        self._workspace, self._board, self._traffic = workspace, board, workspace.traffic
        self._expected_rate = rate
        self._computing: list[Task] = []
        self._computed_work = 0.0
        self._started = self._last_computed = time.perf_counter()
        self._marks = deque([(self._started, 0.0)], _RECENT + 1)  # times, and the work done by then
        self._provisional: dict[Task | None, list[Result]] = {}
        self._borrowed: list[Block] = []
        self._room_to_borrow = 0
        self._one_at_a_time = asyncio.Lock()

    @property
    def is_computing(self) -> bool:
        return bool(self._computing)

    @property
    def measured_pace(self) -> float:
        """Seconds in kernels for a unit of work, or 0 if there have been none."""
        return self._computed_work and self.busy_seconds / self._computed_work

    def seconds_for(self, extra_work: float) -> float:
        """How soon this lane would be through its own tasks and `extra_work` more."""
        pace = self._pace(0)
        if self._computing:  # it is no faster than if its present task ended now
            since, work_then = self._marks[0]
            work = self._computed_work - work_then + self._computing[0].work
            pace = max(pace, (time.perf_counter() - since) / work)
        return pace * (sum(task.work for task in (*self._computing, *self.waiting)) + extra_work)

    def outlook(self, least_pace: float, patience: float) -> Iterator[tuple[Task, float]]:
        """The seconds that each task in hand has to go. One that is late will be as late again."""
        pace, now, due = self._pace(least_pace), time.perf_counter(), self._last_computed
        if self._computed_work or now > self._started + patience:
            lateness = max(now - due - pace * sum(task.work for task in self._computing[:1]), 0)
            for task in self._computing if self.has_begun else self.waiting:
                due += pace * task.work
                yield task, due - now + 2 * lateness

    def need_not_claim_yet(self) -> bool:
        """A long task that is quick to start is left open to others for as long as can be."""
        if not (self._computing and self._computed_work):
            return False
        task = self.waiting[0] if self.waiting else self._computing[0]
        seconds = self.measured_pace * task.work
        return seconds > _LONG_SECONDS and self.seconds_to_fetch(task) < _SLIGHT * seconds

    def has(self, task: Task) -> bool:
        return task in self.claimed or task in self.waiting

    def seconds_until(self, task: Task, least_pace: float) -> float:
        return dict(self.outlook(least_pace, 0)).get(task, 0)

    async def run(self, sample: Task, reads_ahead: bool) -> None:
        """`sample` is as large as any task of the job."""
        memory = self.device.memory
        per_job, per_task = footprint(sample.steps(self.device.traits), memory.page)
        room = (memory.capacity - per_job) // per_task
        stages = max(min(room, _STAGES, len(self.waiting) or _STAGES), 1)
        ahead = asyncio.Semaphore(2)  # more claims would only keep tasks from faster devices

        async def pull() -> None:
            while await self._attempt_next(ahead):
                pass

        self._room_to_borrow = (memory.capacity - per_job - stages * per_task) // 2
        await memory.reserve(per_job + stages * per_task)
        try:
            self._started = self._last_computed = time.perf_counter()
            self._marks[0] = self._started, 0
            await together(each() for each in [pull] * stages + [self._read_ahead] * reads_ahead)
            for draft in self._workspace.drafts.values():
                await self._keep(draft, None)
            self._finish(self.claimed[:], list(self._provisional))
        finally:
            self.has_ended = True
            self.culprit = next(iter(self._computing), None)
            self._computing.clear()
            self._workspace.close()
            memory.unreserve(per_job + stages * per_task)

    def excuse(self) -> tuple[float, float] | None:
        """Others have done its tasks. Returns work, and seconds that were too few for it."""
        self.is_excused = True
        work, seconds = (
            sum(t.work for t in self._computing[:1]),
            time.perf_counter() - self._last_computed,
        )
        return (work, seconds) if 0 < work < seconds * self._expected_rate else None

    def has_lost_results(self) -> bool:
        return any(copy.error for result in self.results for copy in result.version.copies)

    def abandon(self) -> None:
        """Gives up every task whose result is not safe on the master."""
        self.has_ended = True
        if any(result.array.home is None for result in self.results):
            self.finished.clear()
            self.close()
        self.waiting.clear()
        self.claimed.clear()
        self._drop_provisional()

    def close(self) -> None:
        self._drop_provisional()
        while self.results:
            self.results.pop().version.clear()
        while self._borrowed:
            self._borrowed.pop().unpin()

    def _drop_provisional(self) -> None:
        while self._provisional:
            for result in self._provisional.popitem()[1]:
                result.version.clear()

    def _pace(self, least: float) -> float:
        if self._computed_work:
            since, work_then = self._marks[0]
            return (self._last_computed - since) / (self._computed_work - work_then)
        return max(1 / self._expected_rate, least)

    def _finish(self, tasks: list[Task], owners: list[Task | None]) -> None:
        for owner in owners:
            self.results += self._provisional.pop(owner, ())
        self.claimed = [task for task in self.claimed if task not in tasks]
        self.finished += tasks
        self._board.finish(tasks)

    async def _read_ahead(self) -> None:
        """Keeps the links busy with what later tasks read, while the device computes."""
        for task in list(self.waiting):
            if self.has(task) and not await self._workspace.fetch_early(task):
                return

    async def _attempt_next(self, ahead: asyncio.Semaphore) -> bool:
        outputs: dict[Any, Draft] = {}
        try:
            async with ahead:
                if not (task := await self._board.next_task(self)):
                    return False
                self.has_begun = True
                self.claimed.append(task)
                await self._compute(task, outputs)
            if not self._board.win(task, self):
                self.claimed.remove(task)
                return True
            for draft in outputs.values():
                await self._keep(draft, task)
            if not self._board.shares_drafts:
                self._finish([task], [task])
            return True
        finally:
            for draft in outputs.values():
                draft.close()

    async def _compute(self, task: Task, outputs: dict[Any, Draft]) -> None:
        queued: list[Outcome] = []
        self._computing.append(task)
        try:
            async with self._one_at_a_time:
                for step in task.steps(self.device.traits):
                    await self._workspace.issue(step, outputs, queued)
            seconds = [(await outcome.result())[0] for outcome in queued]
        finally:
            if not self.is_excused:
                self.device.cancel(queued)
            elif queued:  # ending a kernel costs its worker, which is worse than waiting
                self.device.lagging = queued[-1]
                self.left_running += queued
        for outcome in queued:
            self._traffic.note_kernels(self.device, outcome)
        self.busy_seconds += sum(seconds)
        self._computing.remove(task)
        self._computed_work += task.work
        self._last_computed = time.perf_counter()
        self._marks.append((self._last_computed, self._computed_work))

    async def _keep(self, draft: Draft, owner: Task | None) -> None:
        """Results for a NumPy array come to the master at once, so that the commit cannot fail."""
        if not (written := await draft.written()):
            return
        array, block, layout = draft.array, draft.block, draft.layout
        there, pipe = written.within(layout), self.device.link.pipe
        if array.is_result and array.home is not None:
            await moves.move(array.home, written, block, there, self._traffic)
            return
        version = Buffer(array.nbytes)
        result = Result(array, version, draft.unit, draft.reductions)
        self._provisional.setdefault(owner, []).append(result)
        if array.home is None:
            Copy(version, block, layout, written, draft.room)
        elif isinstance(pipe, SharedPipe) and block.size <= self._room_to_borrow:
            self._room_to_borrow -= block.size  # as good as the master's own memory, while pinned
            await moves.store(block, there)
            with self.device.link.in_use():
                Copy(version, pipe.view(block.reference), layout, written)
            self._borrowed.append(block.pin())
            self._traffic.received += written.nbytes
        else:
            packed = np.empty(written.nbytes, np.uint8)
            await moves.move(packed, Region.span(0, len(packed)), block, there, self._traffic)
            Copy(version, packed, written, written)
