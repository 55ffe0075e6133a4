"""Runs a job: plans it, keeps every device fed, and goes on when one fails."""

from __future__ import annotations

import asyncio
import time

from node import wire
from node.printed import may_print

from ...errors import BuildError, ClusterError, KernelError
from ...plan.tasks import Launch, Task, launches_of
from ..device import RemoteDevice
from ..executor import Execution
from ..fleet import Fleet, Scope
from ..losses import is_refusal
from ..pool import OutOfMemory
from ..queue.operation import Operation
from .in_place import InPlaceRun, Launches, launches_in_place
from .job import Assignment, CannotSplit, DeviceFailed, Job, PipelinePlan, Restrictions
from .pipeline import PipelineRun
from .repeats import find_repeat, keep_repeat, repeat
from .schedule import ScheduleRun
from .scheduler import Scheduler
from .workspace import Workspace

_CRASHES_PER_DEVICE, _CRASHES_PER_TASK = 2, 5  # both of one task
_CRASHES_PER_JOB = 20


class Dispatch:
    def __init__(self, job: Job, fleet: Fleet, scope: Scope, operation: Operation) -> None:
        self._job, self._fleet, self._scope, self._operation = job, fleet, scope, operation
        self._tally = operation.tally
        self._restrictions = Restrictions(traffic=operation.tally.traffic)
        self._crashes: list[tuple[RemoteDevice, Task | None]] = []
        self._considered: set[RemoteDevice] = set()
        self._build_failures: set[str] = set()  # names of devices
        self._furthest = 0.0  # the largest part of the work that an attempt has done

    async def run(self) -> None:
        try:
            await self._job.gather(self._restrictions.traffic)
            if not await self._repeat():
                await self._run()
        except KernelError as error:
            if self._crashes and (cause := await self._job.why_it_crashed()):
                error.args = (f"{str(error).removesuffix(cause).rstrip()}\n{cause}",)
            raise
        finally:
            self._job.let_go()

    async def _run(self) -> None:
        deadline = 0.0  # of a wait for memory
        while True:
            assignment = await self._plan()
            if not assignment.tasks:
                deadline = deadline or time.monotonic() + self._scope.timeout
                if not self._restrictions.room or time.monotonic() > deadline:
                    raise self._no_device_error()
                self._restrictions.room.clear()  # other masters may be done with the memory soon
                await asyncio.sleep(wire.HEARTBEAT_SECONDS)
                continue
            room, furthest = dict(self._restrictions.room), self._furthest
            try:
                if await self._attempt(assignment):
                    return
            except DeviceFailed as failure:
                self.learn(failure.device, failure.error)
            except CannotSplit as reason:
                self._restrictions.why_whole = str(reason)
                self._tally.retries += 1
            # The wait ends with an attempt that had room, or got further than any before. If any
            # attempt ended it, a job that always runs out of memory would never give up.
            if self._restrictions.room == room or self._furthest > furthest:
                deadline = 0.0

    def _no_device_error(self) -> ClusterError:
        error = no_device_error(self._tally.label, self._tally.left_out)
        is_unbuilt = self._build_failures and self._build_failures >= self._tally.left_out.keys()
        return BuildError(str(error)) if is_unbuilt else error

    async def _plan(self) -> Assignment:
        restrictions, devices = self._restrictions, self._fleet.within(self._scope)
        started = time.perf_counter()
        while True:
            if not devices or self._tally.retries:
                for buffer in self._operation.reads:
                    buffer.raise_if_lost()
            devices = devices or await self._fleet.await_devices(self._scope)
            usable = [device for device in devices if device.name not in restrictions.left_out]
            free = self._without_laggards(usable)
            assignment = await self._job.plan(free, restrictions)
            if not assignment.tasks and free != usable:
                assignment = await self._job.plan(free := usable, restrictions)
            self._considered = set(free)
            if self._leave_out_refusers(assignment):
                continue
            if assignment.tasks or not any(device.link.ended.done for device in devices):
                break
            devices = self._fleet.within(self._scope)
        self._tally.explain(assignment.left_out, assignment.why_whole)
        if assignment.changed:
            self._tally.changed = assignment.changed
            self._tally.replanning_seconds = time.perf_counter() - started
        return assignment

    def _leave_out_refusers(self, assignment: Assignment) -> bool:
        """Returns whether any device is known to refuse its task, so that another plan is needed.

        Finding that out again could cost a replay at every launch.
        """
        found = False
        for device, tasks in assignment.tasks.items():
            launch = device.has_refused and tasks and _only_launch(tasks[0], device)
            if launch and (error := device.refusal(launch)):
                self._leave_out(device, error)
                found = True
        return found

    def _leave_out(self, device: RemoteDevice, error: ClusterError) -> None:
        reason = str(error).removeprefix(f"{self._tally.label} on {device.name}: ")
        self._tally.left_out[device.name] = self._restrictions.left_out[device.name] = reason
        if isinstance(error, BuildError):
            self._build_failures.add(device.name)

    def _without_laggards(self, devices: list[RemoteDevice]) -> list[RemoteDevice]:
        """Leaves out devices that are busy with stale tasks. They may join once they are free.

        A job on cluster arrays keeps them, since leaving one out would move its part of those.
        """
        free = [device for device in devices if not device.is_lagging]
        must_wait = self._scope.always_split or any(s.home is None for s in self._operation.reads)
        if must_wait or not free:
            return devices
        for device in set(devices) - set(free):
            self._tally.left_out[device.name] = "it is still busy with a task that others have done"
        return free

    def workspace(self, device: RemoteDevice) -> Workspace:
        tally = self._tally
        return Workspace(device, tally.traffic, tally.label, self._scope.kernel_timeout)

    async def _attempt(self, assignment: Assignment) -> bool:
        """Runs one plan. Returns False if the job must be planned again."""
        if assignment.schedule:
            workspaces = list(map(self.workspace, assignment.tasks))
            limit = self._scope.kernel_timeout
            await ScheduleRun(self._job, assignment.schedule, workspaces, self._tally, limit).run()
        elif assignment.pipelines:
            return await self._run_pipelines(assignment.pipelines)
        elif launches := self._launches_in_place(assignment):
            await self._await_turn(next(iter(launches)))
            run = InPlaceRun(self._job, launches, self.workspace)
            execution, kept = await run.issue(assignment, self._scope, self._tally)
            if not (self._crashes or self._restrictions.room):  # such trouble may pass
                keep_repeat(kept, self._job.planned_key(), self._fleet, self._scope)
            await self._finish(execution)
        else:
            return await self._run_tasks(assignment)
        return True

    def _launches_in_place(self, assignment: Assignment) -> Launches | None:
        operation = self._operation
        launches = launches_in_place(assignment, self._restrictions) if operation.queued else None
        if launches and not operation.writes:
            # A replay only makes arrays again. It would pass over a launch that does nothing else
            # than print, so such a launch runs as tasks, which are retried.
            sources = (launch.source for own in launches.values() for launch in own)
            if any(may_print(source.text, source.options) for source in sources):
                return None
        return launches

    async def _repeat(self) -> bool:
        """Runs the job from a kept graph, if there is one. Returns whether it did."""
        job, fleet, scope = self._job, self._fleet, self._scope
        if self._operation.queued and (found := find_repeat(job, fleet, scope)):
            await self._await_turn(found.members[0])
            async with found.stocking:
                if not (execution := repeat(job, fleet, scope, self._operation)):
                    await found.stock()
                    execution = repeat(job, fleet, scope, self._operation)
            if execution:
                await self._finish(execution)
                return True
        return False

    async def _await_turn(self, device: RemoteDevice) -> None:
        while earlier := device.congestion():
            await earlier.settled()

    async def _finish(self, execution: Execution) -> None:
        """Lets later operations start, and waits for the end of a graph that runs in place."""
        self._operation.issue()
        await execution.settled_despite_cancel(execution.cancel)
        await execution.result()

    async def _run_tasks(self, assignment: Assignment) -> bool:
        scheduler = Scheduler(
            self._job, assignment, self._tally, self._scope.always_split, self.workspace, self.learn
        )
        try:
            return await scheduler.run(self.usable, self._considered)
        finally:
            self._furthest = max(self._furthest, scheduler.furthest)

    async def _run_pipelines(self, plan: PipelinePlan) -> bool:
        run = PipelineRun(self._job, plan, self.workspace, self._tally, self._scope.kernel_timeout)
        try:
            return await run.run(self.usable, self._considered)
        finally:
            self._furthest = max(self._furthest, self._tally.fraction_done or 0)

    def usable(self) -> list[RemoteDevice]:
        restrictions = self._restrictions
        return [
            device
            for device in self._fleet.within(self._scope)
            if not (
                device.is_lagging
                or device.name in restrictions.left_out
                or device in restrictions.room
            )
        ]

    def learn(self, device: RemoteDevice, error: ClusterError, task: Task | None = None) -> None:
        """Notes a device's failure, so that the job can go on. Raises if it cannot."""
        for buffer in self._operation.reads:
            buffer.raise_if_lost()
        self._tally.retries += 1
        self._tally.left_out[device.name] = str(error)
        kind = error._kind
        if isinstance(error, OutOfMemory):
            self._restrictions.room[device] = min(
                error.room, self._restrictions.memory_of(device) * 3 // 4
            )
        elif kind in (wire.CRASHED, wire.LOST):
            self._crashes.append((device, task))
            devices = [each for each, crashed in self._crashes if crashed is task]
            if len(devices) >= _CRASHES_PER_TASK or len(self._crashes) >= _CRASHES_PER_JOB:
                raise error
            if devices.count(device) >= _CRASHES_PER_DEVICE:
                self._restrictions.left_out[device.name] = str(error)
        elif is_refusal(error) or kind == wire.REFUSED:
            self._leave_out(device, error)
            if task and (launch := _only_launch(task, device)):
                device.note_refusal(launch, error)
        elif kind != wire.UNDELIVERED and not device.link.ended.done:
            raise error


def _only_launch(task: Task, device: RemoteDevice) -> Launch | None:
    launches = list(launches_of(task.steps(device.traits)))
    return launches[0] if len(launches) == 1 else None


def no_device_error(label: str, reasons: dict[str, str]) -> KernelError:
    listed = "".join(f"\n  {name}: {reason}" for name, reason in sorted(reasons.items()))
    return KernelError(f"no device can run {label}:{listed}")
