"""Runs a job: plans it, keeps every device fed, and goes on when one fails."""

from __future__ import annotations

import asyncio
import time
from collections import Counter

from node import wire

from ..errors import BuildError, ClusterError, KernelError
from ..net.link import NodeLost
from ..net.outcome import Signal, together
from ..net.pipes import assume_alike
from ..plan.tasks import Task
from .commit import commit
from .device import RemoteDevice
from .engine import Operation
from .fleet import Fleet, Scope
from .in_place import NotPlaced, update_in_place
from .job import Assignment, CannotSplit, Job, Lessons, credit
from .lane import Lane
from .memory import OutOfMemory
from .workspace import Workspace

_CRASHES_PER_DEVICE = 2
_CRASHES_PER_JOB = 5
# Tasks differ in cost, so a lane's pace is only a guide: one must be clearly slower to hold back.
_STEAL_MARGIN = 1.5
_RECONSIDER_SECONDS = 0.02
_COUNT_SECONDS = 0.1


class Dispatch:
    def __init__(self, job: Job, fleet: Fleet, scope: Scope, operation: Operation) -> None:
        self._job, self._fleet, self._scope, self._operation = job, fleet, scope, operation
        self._tally = operation.tally
        self._lessons = Lessons()
        self._crashes: Counter[RemoteDevice] | None = None
        self._lanes: list[Lane] = []
        self._work = self._next_count = 0.0
        self._progress = Signal()

    async def run(self) -> None:
        try:
            await self._run()
        finally:
            for store in self._job.temporaries:
                store.clear()

    async def _run(self) -> None:
        deadline = time.monotonic() + self._scope.timeout
        while True:
            assignment = await self._plan()
            if not assignment.tasks:
                if not self._lessons.room or time.monotonic() > deadline:
                    raise no_device_error(self._tally.label, self._tally.left_out)
                self._lessons.room.clear()  # other masters may be done with the memory soon
                await asyncio.sleep(wire.HEARTBEAT_SECONDS)
                continue
            try:
                in_place = assignment.may_update_in_place and self._operation.queued
                if await (self._run_in_place if in_place else self._run_lanes)(assignment):
                    return
            except CannotSplit as reason:
                self._lessons.why_whole = str(reason)
                self._tally.retries += 1

    async def _plan(self) -> Assignment:
        lessons, devices = self._lessons, self._fleet.within(self._scope)
        while True:
            if not devices or self._tally.retries:
                for store in self._operation.reads:
                    store.raise_if_lost()
            devices = devices or await self._fleet.await_devices(self._scope)
            usable = [device for device in devices if device.name not in lessons.left_out]
            assume_alike(device.link.pipe for device in usable)
            assignment = await self._job.plan(usable, lessons)
            if assignment.tasks or not any(device.link.ended.done for device in devices):
                break
            devices = self._fleet.within(self._scope)
        self._tally.left_out.update(assignment.left_out)
        self._tally.why_whole = assignment.why_whole
        return assignment

    def _workspace(self, device: RemoteDevice) -> Workspace:
        tally = self._tally
        return Workspace(device, tally.traffic, tally.label, self._scope.kernel_timeout)

    async def _run_in_place(self, assignment: Assignment) -> bool:
        """A queued update needs no second version, and nobody need wait for it."""
        try:
            await update_in_place(self._job, assignment, self._scope, self._operation)
        except NotPlaced as failure:
            self._learn(failure.device, failure.error)
            return False
        return True

    async def _run_lanes(self, assignment: Assignment) -> bool:
        """Returns False if the job must be planned again."""
        tasks = assignment.tasks
        every = [task for listed in tasks.values() for task in listed]
        sample = assignment.largest or max(every, key=lambda task: task.work)
        devices, lanes = list(tasks), []
        self._work = sum(task.work for task in every)
        try:
            while tasks:
                self._lanes = [
                    Lane(self._workspace(d), self._tally.traffic, listed, assignment.rates[d])
                    for d, listed in tasks.items()
                ]
                lanes += self._lanes
                await together(self._run_lane(lane, sample) for lane in self._lanes)
                devices = [device for device in devices if self._is_usable(device)]
                orphans = [task for lane in self._lanes for task in lane.waiting]
                if orphans and not devices:
                    return False
                shares = (orphans[start :: len(devices)] for start in range(len(devices)))
                tasks = {device: share for device, share in zip(devices, shares) if share}
            try:
                await commit(lanes, self._tally.traffic)
            except NodeLost:
                self._tally.retries += 1
                return False
            for lane in lanes:
                if lane.finished:
                    work = sum(task.work for task in lane.finished)
                    credit(self._job, self._tally, lane.device, work, lane.busy_seconds)
            return True
        finally:
            for lane in lanes:
                lane.close()

    async def _run_lane(self, lane: Lane, sample: Task) -> None:
        try:
            await lane.run(sample, self._next_task)
        except ClusterError as error:
            lane.abandon()
            self._learn(lane.device, error)
        finally:
            self._progress.notify()

    async def _next_task(self, lane: Lane) -> Task | None:
        """A lane works through its own tasks, then takes the last of whoever is furthest behind."""
        self._progress.notify()
        if time.monotonic() > self._next_count:  # not for each task, as it looks at them all
            self._next_count = time.monotonic() + _COUNT_SECONDS
            left = sum(each.backlog for each in self._lanes)
            self._tally.fraction_done = max(1 - left / self._work, 0)
        while not lane.waiting:
            # A lane keeps its first task, so that every planned device gets measured.
            others = [other for other in self._lanes if len(other.waiting) > (not other.has_begun)]
            if not others:
                return None
            victim = max(others, key=lambda other: (other.has_ended, other.seconds_for(0)))
            own_seconds = lane.seconds_for(victim.waiting[-1].work)
            # One that has not begun may be waiting for memory that is held up by this very wait.
            is_stalled = victim.has_ended or not victim.has_begun
            if is_stalled or own_seconds < _STEAL_MARGIN * victim.seconds_for(0):
                return victim.waiting.pop()
            await self._progress.wait(_RECONSIDER_SECONDS)
        return lane.waiting.popleft()

    def _is_usable(self, device: RemoteDevice) -> bool:
        lessons = self._lessons
        return not (
            device.link.ended.done or device.name in lessons.left_out or device in lessons.room
        )

    def _learn(self, device: RemoteDevice, error: ClusterError) -> None:
        """Notes a device's failure, so that the job can go on. Raises if it cannot."""
        for store in self._operation.reads:
            store.raise_if_lost()
        self._tally.retries += 1
        self._tally.left_out[device.name] = str(error)
        kind = error._kind if isinstance(error, KernelError) else None
        if isinstance(error, OutOfMemory):
            self._lessons.room[device] = min(error.room, self._lessons.memory_of(device) * 3 // 4)
        elif kind in (wire.CRASHED, wire.LOST):
            self._crashes = self._crashes or Counter()
            self._crashes[device] += 1
            if sum(self._crashes.values()) >= _CRASHES_PER_JOB:
                raise error
            if self._crashes[device] >= _CRASHES_PER_DEVICE:
                self._lessons.left_out[device.name] = str(error)
        elif isinstance(error, BuildError) or kind in (wire.REFUSED, wire.BUILD_FAILED):
            self._lessons.left_out[device.name] = str(error)
        elif kind != wire.UNDELIVERED and not device.link.ended.done:
            raise error


def no_device_error(label: str, reasons: dict[str, str]) -> KernelError:
    listed = "".join(f"\n  {name}: {reason}" for name, reason in reasons.items())
    return KernelError(f"no device can run {label}:{listed}")
