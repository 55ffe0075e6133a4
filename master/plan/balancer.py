"""Decides which device runs which of a job's tasks, while the job runs.

`Balancer` is a state machine. Each of its event methods takes what happened and the time, and
returns the decisions to carry out. It has no socket, coroutine or clock.

A device goes round this cycle, and `failed` may cut it short at any point:

    START -> ready -> (RUN -> computed -> DELIVER -> delivered)... -> STOP -> stopped
"""

from __future__ import annotations

import enum
import math
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from .tasks import Task

D = TypeVar("D", bound=Hashable)

_MOST_COMPUTING = 2  # one runs while the next is sent; more would keep tasks from faster devices
_LONG_SECONDS, _SLIGHT = 0.2, 0.01
_RECENT = 6  # tasks that show a device's pace: its first ones may have waited long for their inputs
# Tasks differ in cost, so a device's pace is only a guide: one must be clearly slower to be robbed.
_STEAL_MARGIN = 1.5
_FETCH_MARGIN = 3  # what is fetched late shares its links, and must often be packed too
# A task is run a second time only if that should save a third, and this part of the job so far.
_DUPLICATE_MARGIN, _DUPLICATE_SHARE = 1.5, 0.02
_MOST_ATTEMPTS = 3  # at one task, at the same time


class Action(enum.Enum):
    START = "reserve the device's memory for the job"
    RUN = "send the task's inputs and compute it"
    DELIVER = "keep the task's results; without this decision they are dropped"
    STOP = "deliver the shared drafts, and free the memory"
    CANCEL = "stop waiting for the device, because others do its tasks"


class Decision(NamedTuple):
    action: Action
    device: Any
    task: Task | None = None


class Patience(NamedTuple):
    """How late a device may be before others run its tasks too, in seconds."""

    least_saving: float = 0.5
    first_task: float = 1.0  # a driver may compile at any launch, and mostly at the first


class DeviceState:
    """One device's tasks in each stage, and how fast it has been. A pace is seconds for work."""

    def __init__(self, rate: float) -> None:
        self.waiting: deque[Task] = deque()
        self.computing: list[Task] = []
        self.delivering: list[Task] = []
        self.drafted: list[Task] = []  # their results are in a draft that its tasks share
        self.finished: list[Task] = []
        self.is_active = self.is_ready = self.is_cancelled = False
        self.depth = 0  # how many tasks it may hold now
        self.kernel_pace = 1 / rate
        self._kernel_seconds = self._work = 0.0
        self._marks: deque[tuple[float, float]] = deque(maxlen=_RECENT + 1)  # time, work so far

    @property
    def held(self) -> list[Task]:
        return [*self.drafted, *self.delivering, *self.computing, *self.waiting]

    @property
    def has_room(self) -> bool:
        computing = len(self.computing)
        return computing < _MOST_COMPUTING and computing + len(self.delivering) < self.depth

    @property
    def is_measured(self) -> bool:
        """Whether it has computed a task since it last started."""
        return len(self._marks) > 1

    def start(self, tasks: Iterable[Task], now: float) -> None:
        self.waiting.extend(tasks)
        self.is_active, self.is_ready = True, False
        self._marks.clear()
        self._marks.append((now, self._work))

    def open(self, depth: int, now: float) -> None:
        self.is_ready, self.depth = True, depth
        self._marks[0] = now, self._work

    def close(self, is_cancelled: bool = False) -> None:
        """Takes no more tasks."""
        self.depth, self.is_cancelled = 0, is_cancelled

    def end(self) -> None:
        self.is_active, self.depth = False, 0
        for tasks in self.waiting, self.computing, self.delivering, self.drafted:
            tasks.clear()

    def note_computed(self, task: Task, seconds: float, now: float) -> None:
        self.computing.remove(task)
        self._kernel_seconds += seconds
        self._work += task.work
        self.kernel_pace = self._kernel_seconds / self._work
        self._marks.append((now, self._work))

    def seconds_for(self, extra_work: float, now: float) -> float:
        """How soon it would be through its own tasks and `extra_work` more."""
        pace = self._pace(0)
        if self.computing:  # it is no faster than if its present task ended now
            since, work_then = self._marks[0]
            pace = max(pace, (now - since) / (self._work - work_then + self.computing[0].work))
        return pace * (sum(task.work for task in (*self.computing, *self.waiting)) + extra_work)

    def outlook(self, least_pace: float, patience: float, now: float) -> dict[Task, float]:
        """The seconds that each task in hand has to go. One that is late will be as late again."""
        pace, due, found = self._pace(least_pace), self._marks[-1][0], {}
        if self.is_measured or now > due + patience:
            lateness = max(now - due - pace * sum(task.work for task in self.computing[:1]), 0)
            for task in self.computing if self.is_ready else self.waiting:
                due += pace * task.work
                found[task] = due - now + 2 * lateness
        return found

    def overdue(self, now: float) -> tuple[float, float] | None:
        """If its present task is late: that task's work, and the seconds that it has had so far."""
        work, seconds = sum(task.work for task in self.computing[:1]), now - self._marks[-1][0]
        return (work, seconds) if work and work * self.kernel_pace < seconds else None

    def _pace(self, least: float) -> float:
        """Of its recent tasks, with their waits for inputs."""
        (since, work_then), (until, work) = self._marks[0], self._marks[-1]
        if self.is_measured:
            return (until - since) / (work - work_then)
        return max(self.kernel_pace, least)


class Balancer(Generic[D]):
    """Gets every task delivered exactly once, as soon as the devices allow.

    A device works through its own tasks, then those of failed devices, and then steals from
    whichever is furthest behind. An idle device duplicates a task that is late.
    """

    def __init__(
        self,
        seconds_to_fetch: Callable[[D, Task], float],
        patience: Patience,
        shares_drafts: bool = False,
    ) -> None:
        """With `shares_drafts`, a device has no result for any task until it has stopped."""
        self.devices: dict[D, DeviceState] = {}
        self.duplicates = 0
        self._seconds_to_fetch = seconds_to_fetch
        self._patience, self._shares_drafts = patience, shares_drafts
        self._tasks: list[Task] = []
        self._orphans: deque[Task] = deque()  # of devices that failed
        self._winners: dict[Task, D] = {}  # the first to compute each
        self._handed_over: set[Task] = set()  # once each, as a task may simply be long
        self._began = 0.0
        self.is_done = False  # for good: later events change nothing

    @property
    def fraction_done(self) -> float:
        return sum(task.work for task in self._winners) / sum(task.work for task in self._tasks)

    def begin(
        self, tasks: Mapping[D, Sequence[Task]], rates: Mapping[D, float], now: float
    ) -> list[Decision]:
        """The job starts, with each device's planned tasks and its expected work a second."""
        self._tasks, self._began = [task for own in tasks.values() for task in own], now
        self.devices = {device: DeviceState(rate) for device, rate in rates.items()}
        return [self._start(device, own, now) for device, own in tasks.items()]

    def joined(self, device: D, rate: float, now: float) -> list[Decision]:
        """A device that was not in the plan can now run the tasks."""
        self.devices[device] = DeviceState(rate)
        return [] if self.is_done else [self._start(device, [], now)]

    def ready(self, device: D, depth: int, now: float) -> list[Decision]:
        """The device has memory for `depth` tasks at once."""
        if not self.devices[device].is_cancelled:
            self.devices[device].open(depth, now)
        return self._advance([device], now)

    def computed(self, device: D, task: Task, seconds: float, now: float) -> list[Decision]:
        """The task's kernels took `seconds`. Only the first device to compute it delivers it."""
        state, decisions = self.devices[device], []
        state.note_computed(task, seconds, now)
        if task not in self._winners:
            self._winners[task] = device
            state.delivering.append(task)
            decisions.append(Decision(Action.DELIVER, device, task))
        return decisions + self._advance([device], now)

    def delivered(self, device: D, task: Task, now: float) -> list[Decision]:
        """The task's results are kept, except for those in shared drafts."""
        state = self.devices[device]
        state.delivering.remove(task)
        (state.drafted if self._shares_drafts else state.finished).append(task)
        return self._advance([device], now)

    def stopped(self, device: D, now: float) -> list[Decision]:
        """The device has done as STOP said."""
        state = self.devices[device]
        state.finished.extend(state.drafted)
        state.end()
        return self._advance([], now)

    def failed(self, device: D, lost_results: bool, now: float) -> list[Decision]:
        """The device gave up the tasks that it held, and perhaps those that it had finished."""
        state = self.devices[device]
        state.end()
        if lost_results and not self.is_done:
            state.finished.clear()
        kept = set(state.finished)
        self._winners = {t: d for t, d in self._winners.items() if d != device or t in kept}
        held = {task for each in self.devices.values() for task in each.held}
        self._orphans = deque(t for t in self._tasks if t not in held and t not in self._winners)
        return self._advance(self.devices, now)

    def tick(self, usable: Iterable[D], now: float) -> list[Decision]:
        """Time has passed. The `usable` devices may be started again, if they are needed."""
        states = self.devices
        decisions = self._advance([d for d, state in states.items() if not state.computing], now)
        idle = [d for d in usable if d in states and not states[d].is_active]
        able = [d for d in idle if not (states[d].is_cancelled or self.is_done)]
        for rank, device in enumerate(sorted(able, key=lambda d: states[d].kernel_pace)):
            if rank < len(self._orphans):
                decisions.append(self._start(device, [], now))
            elif not self._orphans and (decision := self._duplicate(device, now)):
                decisions.append(decision)
            else:
                break
        return decisions

    def _start(self, device: D, tasks: Iterable[Task], now: float) -> Decision:
        self.devices[device].start(tasks, now)
        return Decision(Action.START, device)

    def _cancel(self, device: D) -> Decision:
        self.devices[device].close(is_cancelled=True)
        return Decision(Action.CANCEL, device)

    def _active(self) -> dict[D, DeviceState]:
        return {d: s for d, s in self.devices.items() if s.is_active and not s.is_cancelled}

    def _advance(self, devices: Iterable[D], now: float) -> list[Decision]:
        """Gives these devices tasks, stops any that has nothing to do, and sees if that was all."""
        decisions = []
        if sum(len(state.finished) for state in self.devices.values()) == len(self._tasks):
            self.is_done = True
            decisions = [self._cancel(d) for d, state in self._active().items() if state.computing]
        for device in devices:
            state = self.devices[device]
            while state.has_room and (task := self._next_task(device, now)):
                if task not in self._winners:  # a duplicate may have become needless
                    state.computing.append(task)
                    decisions.append(Decision(Action.RUN, device, task))
        if not (self._orphans or any(self._victims())):
            for device, state in self.devices.items():
                if state.depth and not (state.computing or state.delivering):
                    state.close()
                    decisions.append(Decision(Action.STOP, device))
        return decisions

    def _victims(self) -> Iterator[tuple[D, DeviceState]]:
        """The devices that have tasks to steal. Each keeps its first, so that it gets measured."""
        return ((d, s) for d, s in self.devices.items() if len(s.waiting) > (not s.is_ready))

    def _next_task(self, device: D, now: float) -> Task | None:
        state = self.devices[device]
        if state.computing and state.is_measured:
            # A long task that is quick to start is left open to others for as long as can be.
            task = (state.waiting or state.computing)[0]
            seconds = state.kernel_pace * task.work
            if seconds > _LONG_SECONDS and self._seconds_to_fetch(device, task) < _SLIGHT * seconds:
                return None
        if own := state.waiting or self._orphans:
            return own.popleft()
        return self._steal(device, now)

    def _steal(self, thief: D, now: float) -> Task | None:
        """Takes a task from whichever device is furthest behind, if that pays."""
        backlogs = {device: state.seconds_for(0, now) for device, state in self._victims()}
        if not backlogs:
            return None
        victim, fetch = max(backlogs, key=backlogs.__getitem__), self._seconds_to_fetch
        ours, theirs = self.devices[thief], self.devices[victim]
        # One that is not ready may be waiting for memory that the thief holds.
        if not theirs.is_ready:
            return theirs.waiting.pop()
        task = theirs.waiting[-1]
        own_seconds = ours.seconds_for(task.work, now)
        # One that has work in hand can wait and see, and take the task only for a sure gain.
        their_seconds = backlogs[victim] * (1 if ours.computing else _STEAL_MARGIN)
        if own_seconds < their_seconds:
            extra = fetch(thief, task) - fetch(victim, task)
            # If it matters little who runs what, all keep to one front and so end together.
            if not (extra or fetch(thief, theirs.waiting[0])):
                return theirs.waiting.popleft()
            if own_seconds + _FETCH_MARGIN * extra < their_seconds:
                return theirs.waiting.pop()
        return None

    def _duplicate(self, helper: D, now: float) -> Decision | None:
        """Has an idle device take on what another is late with, if it would be through sooner."""
        pace, active = self.devices[helper].kernel_pace, self._active()
        floor = max(self._patience.least_saving, _DUPLICATE_SHARE * (now - self._began))
        late = [
            (seconds, device, task)
            for device, state in active.items()
            for task, seconds in state.outlook(pace, self._patience.first_task, now).items()
            if seconds > floor and task not in self._winners and task not in self._handed_over
        ]
        for seconds, device, task in sorted(late, key=lambda each: -each[0]):
            state = active[device]
            rivals = [each for each in active.values() if each is not state and task in each.held]
            least = min((r.outlook(pace, 0, now).get(task, 0) for r in rivals), default=math.inf)
            tasks = state.held if self._shares_drafts else [task]
            own_seconds = pace * sum(t.work for t in tasks) + self._seconds_to_fetch(helper, task)
            is_sooner = min(seconds, least) > max(_DUPLICATE_MARGIN * own_seconds, floor)
            if is_sooner and len(rivals) + 1 < _MOST_ATTEMPTS:
                self.duplicates += len(tasks)
                if self._shares_drafts:  # its tasks become orphans once it has failed
                    self._handed_over.update(state.drafted, state.computing)
                    return self._cancel(device)
                if not state.is_ready:
                    state.waiting.remove(task)
                return self._start(helper, tasks, now)
        return None
