"""Keeps a job's devices at work: replaces those that fail, takes in newcomers, helps stragglers."""

from __future__ import annotations

import asyncio
import functools
import math
from collections.abc import Coroutine
from typing import Any, Protocol

from ...errors import ClusterError
from ...net.outcome import Outcome
from ...plan.tasks import Task, fits
from ..device import RemoteDevice
from ..tally import Tally
from .board import Board
from .job import Assignment, Job
from .lane import Lane
from .workspace import Workspace

_TICK_SECONDS = 0.05
# A task is run a second time only if that is expected to save a third, this long, and this
# part of the job's time so far.
# A driver may compile at any launch, and mostly at the first. Where each device must have a share
# (True), that must not cost it the share.
_RESCUE_MARGIN, _RESCUE_SECONDS, _RESCUE_SHARE = 1.5, {False: 0.5, True: 3.0}, 0.02
_FIRST_TASK_SECONDS = {False: 1.0, True: 30.0}
_MOST_ATTEMPTS = 3  # at one task, at the same time


class Foreman(Protocol):
    """What a crew needs of whoever runs the job."""

    def workspace(self, device: RemoteDevice) -> Workspace: ...

    def usable(self) -> list[RemoteDevice]: ...

    def learn(self, device: RemoteDevice, error: ClusterError, task: Task | None) -> None:
        """Notes a device's failure. Raises if the job cannot go on."""


class Crew:
    def __init__(
        self, job: Job, assignment: Assignment, foreman: Foreman, tally: Tally, always_split: bool
    ) -> None:
        every = [task for listed in assignment.tasks.values() for task in listed]
        self.board = Board(every, assignment.shares_drafts)
        self.furthest = 0.0  # the largest part of the work that was done when a device failed
        self._job, self._assignment, self._foreman, self._tally = job, assignment, foreman, tally
        self._sample = assignment.largest or max(every, key=lambda task: task.work)
        self._least_saving = _RESCUE_SECONDS[always_split]
        self._patience = _FIRST_TASK_SECONDS[always_split]
        self._rates = dict(assignment.rates)  # of the devices that can run the tasks
        self._latest: dict[RemoteDevice, Lane] = {}
        self._busy: dict[RemoteDevice, tuple[asyncio.Future[None], Outcome]] = {}
        self._handed_over: set[Task] = set()  # once each, as a task may simply be long
        self._error: BaseException | None = None

    async def run(self, considered: set[RemoteDevice]) -> bool:
        """Returns False if no device is left. Others than the `considered` ones may join."""
        board = self.board
        for device, tasks in self._assignment.tasks.items():
            self._start(device, tasks)
        try:
            while self._busy:
                await board.done.wait(_TICK_SECONDS)
                if self._error:
                    raise self._error
                if not board.unfinished:
                    self._excuse(board.running)
                    return True
                self._tally.fraction_done = board.fraction_done
                self._look_around(considered)
            return False
        finally:
            busy = list(self._busy.values())
            for future, _ in busy:
                future.cancel()
            cancels = [await ended.settled_despite_cancel(bool) for _, ended in busy]
            for lane in board.lanes if board.unfinished else ():  # these may never end
                lane.device.cancel(lane.left_running)
            if any(cancels):
                raise asyncio.CancelledError

    def _look_around(self, considered: set[RemoteDevice]) -> None:
        board = self.board
        for lane in board.lanes:
            if lane.has_ended and lane.has_lost_results():
                self._tally.retries += 1
                board.take_back(lane)
        idle = [device for device in self._foreman.usable() if device not in self._busy]
        for device in idle:
            if device not in considered:
                considered.add(device)
                self._spawn(device, self._admit(device))
        able = [device for device in idle if device in self._rates]
        for rank, device in enumerate(sorted(able, key=self._pace)):
            if rank < len(board.orphans):
                self._start(device, [])
            elif not (board.orphans or self._rescue(device)):
                break

    def _pace(self, device: RemoteDevice) -> float:
        lane = self._latest.get(device)
        return (lane and lane.measured_pace) or 1 / self._rates[device]

    def _rescue(self, device: RemoteDevice) -> bool:
        """Starts the device on what another is overdue with, if it would be through sooner."""
        board, pace = self.board, self._pace(device)
        floor = max(self._least_saving, _RESCUE_SHARE * board.seconds)
        late = [
            (seconds, lane, task)
            for lane in board.running
            for task, seconds in lane.outlook(pace, self._patience)
            if seconds > floor and not lane.is_excused and not board.is_won(task)
        ]
        for seconds, lane, task in sorted(late, key=lambda each: -each[0]):
            rivals = [other for other in board.running if other is not lane and other.has(task)]
            least = min((other.seconds_until(task, pace) for other in rivals), default=math.inf)
            # A lane whose tasks share a draft has no result for any of them until it ends.
            tasks = [*lane.claimed, *lane.waiting] if board.shares_drafts else [task]
            fetching = self._foreman.workspace(device).seconds_to_fetch(task)
            own_seconds = pace * sum(each.work for each in tasks) + fetching
            is_sooner = min(seconds, least) > max(_RESCUE_MARGIN * own_seconds, floor)
            if is_sooner and len(rivals) + 1 < _MOST_ATTEMPTS and task not in self._handed_over:
                self._tally.duplicates += len(tasks)
                if board.shares_drafts:
                    self._handed_over.update(lane.claimed)
                    self._excuse([lane])
                    self._busy[lane.device][0].cancel()
                    del self._rates[lane.device]
                else:
                    self._start(device, tasks)
                return True
        return False

    def _excuse(self, lanes: list[Lane]) -> None:
        for lane in lanes:
            if slowness := lane.excuse():
                self._job.observe(lane.device, *slowness)

    async def _admit(self, device: RemoteDevice) -> None:
        try:
            rate = await self._job.admit(device)
        except ClusterError as error:
            self._tally.left_out[device.name] = str(error)
            return
        steps = self._sample.steps(device.traits)
        if fits(steps, device.traits, device.memory.capacity, device.memory.page):
            self._rates[device] = rate
            await self._work(self._lane(device, []))
        else:
            self._tally.left_out[device.name] = "it came late, and has no room for the job's tasks"

    def _lane(self, device: RemoteDevice, tasks: list[Task]) -> Lane:
        workspace = self._foreman.workspace(device)
        lane = self._latest[device] = Lane(workspace, self.board, tasks, 1 / self._pace(device))
        self.board.lanes.append(lane)
        return lane

    def _start(self, device: RemoteDevice, tasks: list[Task]) -> None:
        self._spawn(device, self._work(self._lane(device, tasks)))

    async def _work(self, lane: Lane) -> None:
        try:
            await lane.run(self._sample, self._assignment.reads_ahead)
        except ClusterError as error:
            self.furthest = max(self.furthest, self.board.fraction_done)
            self.board.take_back(lane)
            self._foreman.learn(lane.device, error, lane.culprit)
        except asyncio.CancelledError:
            if lane.is_excused and self.board.unfinished:
                self.board.take_back(lane)
            raise

    def _spawn(self, device: RemoteDevice, work: Coroutine[Any, Any, None]) -> None:
        future = asyncio.ensure_future(work)
        self._busy[device] = future, Outcome()
        future.add_done_callback(functools.partial(self._note_end, device))

    def _note_end(self, device: RemoteDevice, future: asyncio.Future[None]) -> None:
        if not future.cancelled():
            error = future.exception()
            self._error = self._error or error
        self._busy.pop(device)[1].settle()
        self.board.done.notify()
