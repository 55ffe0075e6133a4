"""Runs a job's independent tasks: tells the balancer what happens, and does what it decides."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any

from ...errors import ClusterError
from ...net.link import NodeLost
from ...net.outcome import Signal
from ...plan.balancer import Action, Balancer, Decision, Patience
from ...plan.ndrange import Sizes
from ...plan.tasks import Task, fits
from ..device import RemoteDevice
from ..executor import cancel
from ..tally import Tally
from .commit import commit
from .job import Assignment, Job, credit
from .runner import DeviceRunner
from .workspace import Workspace

_TICK_SECONDS = 0.02
# By whether each device must have a share: then a slow compiler must not cost it that share.
PATIENCE = {False: Patience(), True: Patience(least_saving=3.0, first_task=30.0)}


class Scheduler:
    """One attempt at a job, from its first tasks to its commit."""

    def __init__(
        self,
        job: Job,
        assignment: Assignment,
        tally: Tally,
        always_split: bool,
        workspace: Callable[[RemoteDevice], Workspace],
        on_failure: Callable[[RemoteDevice, ClusterError, Task | None], None],
    ) -> None:
        """`on_failure` is told of each device's failure, and raises if the job cannot go on."""
        self.furthest = 0.0  # the largest part of the work that was done when a device failed
        self._job, self._assignment, self._tally = job, assignment, tally
        self._workspace, self._on_failure = workspace, on_failure
        every = (task for own in assignment.tasks.values() for task in own)
        self._largest = assignment.largest or max(every, key=lambda task: task.work)
        self._balancer: Balancer[RemoteDevice] = Balancer(
            lambda device, task: self._runner(device).seconds_to_fetch(task),
            PATIENCE[always_split],
            assignment.shares_drafts,
        )
        self._runners: dict[RemoteDevice, DeviceRunner] = {}
        self._busy: dict[asyncio.Future[None], RemoteDevice] = {}  # being admitted, or running
        self._printed: dict[Sizes, bytes] = {}
        self._changed = Signal()
        self._is_over = False
        self._error: BaseException | None = None

    async def run(
        self, usable: Callable[[], list[RemoteDevice]], considered: set[RemoteDevice]
    ) -> bool:
        """Returns False if the job must be planned again. Devices not `considered` may join."""
        try:
            try:
                await self._balance(usable, considered)
            finally:
                await self._end_runners()
            return self._balancer.is_done and await self._commit()
        finally:
            for runner in self._runners.values():
                runner.close()

    async def _balance(
        self, usable: Callable[[], list[RemoteDevice]], considered: set[RemoteDevice]
    ) -> None:
        balancer = self._balancer
        self._tell(balancer.begin, self._assignment.tasks, self._assignment.rates)
        while self._busy:
            await self._changed.wait(_TICK_SECONDS)
            if self._error:
                raise self._error
            if balancer.is_done:
                return
            self._tally.fraction_done = balancer.fraction_done
            for device, runner in list(self._runners.items()):
                if not balancer.devices[device].is_active and runner.has_lost_results():
                    self._tally.retries += 1
                    self._note_failure(device)
            devices = usable()
            for device in (device for device in devices if device not in considered):
                considered.add(device)
                self._spawn(device, self._admit(device))
            self._tell(balancer.tick, devices)

    async def _end_runners(self) -> None:
        """Waits for them even if it is cancelled, as they use the caller's memory."""
        self._is_over, is_cancelled = True, False
        self._tally.duplicates += self._balancer.duplicates
        for future in self._busy:
            future.cancel()
        while self._busy:
            try:
                await self._changed.wait()
            except asyncio.CancelledError:
                is_cancelled = True
        for runner in () if self._balancer.is_done else self._runners.values():
            cancel(runner.left_running)  # these may never end
        if is_cancelled:
            raise asyncio.CancelledError

    async def _commit(self) -> bool:
        kept = (own for runner in self._runners.values() for own in runner.results.values())
        results = [result for own in kept for result in own]
        try:
            await commit(results, self._tally.traffic)
        except NodeLost:
            self._tally.retries += 1
            return False
        self._tally.sums_floats |= any(how.is_float for each in results for how in each.reductions)
        for device, state in self._balancer.devices.items():
            if work := sum(task.work for task in state.finished):
                credit(self._job, self._tally, device, work, work * state.kernel_pace)
        if self._printed:
            self._tally.note_printed(self._printed)
        return True

    def _tell(self, event: Callable[..., list[Decision]], *facts: Any) -> list[Decision]:
        """Passes an event to the balancer, and carries out its decisions."""
        now = time.perf_counter()
        decisions = [] if self._is_over else event(*facts, now)
        for action, device, task in decisions:
            if action is Action.START:
                self._spawn(device, self._work(device))
            elif action is Action.CANCEL:
                [future for future, each in self._busy.items() if each is device][-1].cancel()
                if overdue := self._balancer.devices[device].overdue(now):
                    self._job.observe(device, *overdue)
            elif action is not Action.DELIVER:  # that one is the answer to the runner's own event
                self._runners[device].post(task)
        if self._balancer.is_done:
            self._changed.notify()
        return decisions

    def _runner(self, device: RemoteDevice) -> DeviceRunner:
        if device not in self._runners:
            workspace = self._workspace(device)
            self._runners[device] = DeviceRunner(
                workspace, self._balancer, self._tell, self._printed
            )
        return self._runners[device]

    async def _admit(self, device: RemoteDevice) -> None:
        """Gets a newcomer ready for the job's tasks, and has it join."""
        try:
            rate = await self._job.admit(device)
        except ClusterError as error:
            self._tally.left_out[device.name] = str(error)
            return
        steps = self._largest.steps(device.traits)
        if fits(steps, device.traits, device.memory.capacity, device.memory.page):
            self._tell(self._balancer.joined, device, rate)
        else:
            self._tally.left_out[device.name] = "it came late, and has no room for the job's tasks"

    async def _work(self, device: RemoteDevice) -> None:
        """Runs a device from START until it stops, fails or is cancelled."""
        try:
            await self._runner(device).run(self._largest, self._assignment)
        except (ClusterError, asyncio.CancelledError) as error:
            # Once the job is done, its results must stay as they are for the commit.
            if not (self._is_over or self._balancer.is_done):
                culprit = next(iter(self._balancer.devices[device].computing), None)
                self._note_failure(device)
                if isinstance(error, ClusterError):
                    self._on_failure(device, error, culprit)
        else:
            self._tell(self._balancer.stopped, device)

    def _note_failure(self, device: RemoteDevice) -> None:
        self.furthest = max(self.furthest, self._balancer.fraction_done)
        lost_results = self._runners[device].abandon(self._balancer.devices[device].finished)
        self._tell(self._balancer.failed, device, lost_results)

    def _spawn(self, device: RemoteDevice, work: Coroutine[Any, Any, None]) -> None:
        future = asyncio.ensure_future(work)
        self._busy[future] = device
        future.add_done_callback(self._note_end)

    def _note_end(self, future: asyncio.Future[None]) -> None:
        del self._busy[future]
        self._changed.notify()
        if error := not future.cancelled() and future.exception():
            self._error = self._error or error
