"""One device's part in a job: it takes tasks, and keeps their results aside until the commit."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np

from ..net.outcome import Outcome, together
from ..net.pipes import SharedPipe
from ..plan.regions import Region
from ..plan.tasks import Task, footprint
from . import moves
from .device import RemoteDevice
from .drafts import Draft, Result
from .memory import Block
from .moves import Traffic
from .store import Copy, Store
from .workspace import Workspace

# One task is being sent, one computes, and one is being fetched.
_STAGES = 3


class Lane:
    def __init__(self, workspace: Workspace, traffic: Traffic, tasks: list[Task], rate: float):
        self.device: RemoteDevice = workspace.device
        self.waiting = deque(tasks)
        self.claimed: list[Task] = []  # their results are not in hand yet
        self.finished: list[Task] = []
        self.results: list[Result] = []
        self.busy_seconds = 0.0
        self.has_begun = self.has_ended = False
        self._workspace = workspace
        self._traffic = traffic
        self._expected_rate = rate
        self._computing: list[Task] = []
        self._computed_work = 0.0
        self._started = self._last_computed = time.perf_counter()
        self._borrowed: list[Block] = []
        self._room_to_borrow = 0
        self._one_at_a_time = asyncio.Lock()

    @property
    def backlog(self) -> float:
        return sum(task.work for task in (*self._computing, *self.waiting))

    def seconds_for(self, extra_work: float) -> float:
        """How soon this lane would be through its own tasks and `extra_work` more."""
        now, pace = time.perf_counter(), 1 / self._expected_rate
        if self._computed_work:
            pace = (self._last_computed - self._started) / self._computed_work
        if self._computing:  # it is no faster than if its present task ended now
            pace = max(
                pace, (now - self._started) / (self._computed_work + self._computing[0].work)
            )
        return pace * (self.backlog + extra_work)

    async def run(self, sample: Task, next_task: Callable[[Lane], Awaitable[Task | None]]) -> None:
        """`sample` is as large as any task of the job."""
        memory = self.device.memory
        per_job, per_task = footprint(sample.steps(self.device.traits), memory.page)
        stages = max(min((memory.capacity - per_job) // per_task, _STAGES, len(self.waiting)), 1)
        ahead = asyncio.Semaphore(2)  # more claims would only keep tasks from faster devices

        async def pull() -> None:
            while await self._attempt_next(ahead, next_task):
                pass

        self._room_to_borrow = (memory.capacity - per_job - stages * per_task) // 2
        await memory.reserve(per_job + stages * per_task)
        try:
            self._started = time.perf_counter()
            await together(pull() for _ in range(stages))
            for draft in self._workspace.drafts.values():
                await self._keep(draft)
            self.finished += self.claimed
            self.claimed.clear()
        finally:
            self.has_ended = True
            self._computing.clear()
            self._workspace.close()
            memory.unreserve(per_job + stages * per_task)

    def abandon(self) -> None:
        """After a failure, offers to others every task whose result is not safe on the master."""
        if self.results:
            self.claimed += self.finished
            self.finished.clear()
        self.waiting.extendleft(reversed(self.claimed))
        self.claimed.clear()
        self.close()

    def close(self) -> None:
        for result in self.results:
            result.version.clear()
        for block in self._borrowed:
            block.unpin()
        self.results.clear()
        self._borrowed.clear()

    async def _attempt_next(
        self, ahead: asyncio.Semaphore, next_task: Callable[[Lane], Awaitable[Task | None]]
    ) -> bool:
        outputs: dict[Any, Draft] = {}
        try:
            async with ahead:
                if not (task := await next_task(self)):
                    return False
                self.has_begun = True
                self.claimed.append(task)
                await self._compute(task, outputs)
            for draft in outputs.values():
                await self._keep(draft)
            if not self._workspace.drafts:
                self.claimed.remove(task)
                self.finished.append(task)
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
            for outcome in queued:
                seconds, _ = await outcome.result()
                self.busy_seconds += seconds
        finally:
            self.device.cancel(queued)
        self._computing.remove(task)
        self._computed_work += task.work
        self._last_computed = time.perf_counter()

    async def _keep(self, draft: Draft) -> None:
        """Results for a NumPy array come to the master at once, so that the commit cannot fail."""
        if not (written := await draft.written()):
            return
        array, block, layout = draft.array, draft.block, draft.layout
        there, pipe = written.within(layout), self.device.link.pipe
        if array.is_result and array.home is not None:
            await moves.move(array.home, written, block, there, self._traffic)
            return
        version = Store(array.nbytes)
        self.results.append(Result(array, version, draft.unit, draft.reductions))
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
