"""Which lane has which of a job's tasks, and who should take the next."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterable

from ...net.outcome import Signal
from ...plan.tasks import Task
from .lane import Lane

# Tasks differ in cost, so a lane's pace is only a guide: one must be clearly slower to hold back.
_STEAL_MARGIN = 1.5
_FETCH_MARGIN = 3  # what is fetched late shares its links, and must often be packed too
_RECONSIDER_SECONDS = 0.02


class Board:
    def __init__(self, tasks: Iterable[Task], shares_drafts: bool) -> None:
        self.shares_drafts = shares_drafts
        self.lanes: list[Lane] = []
        self.unfinished = dict.fromkeys(tasks)
        self.orphans: deque[Task] = deque()  # of lanes that failed
        self.done = Signal()
        self._every = list(self.unfinished)
        self._work = sum(task.work for task in self._every)
        self._winners: dict[Task, Lane] = {}
        self._progress = Signal()
        self._started = time.perf_counter()

    @property
    def running(self) -> list[Lane]:
        return [lane for lane in self.lanes if not lane.has_ended]

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    @property
    def fraction_done(self) -> float:
        return sum(task.work for task in self._winners) / self._work

    def is_won(self, task: Task) -> bool:
        return task in self._winners

    def win(self, task: Task, lane: Lane) -> bool:
        """Only the first lane to compute a task delivers it, so a late one can change nothing."""
        self._progress.notify()
        return self._winners.setdefault(task, lane) is lane

    def finish(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            del self.unfinished[task]
        if not self.unfinished:
            self.done.notify()

    def take_back(self, lane: Lane) -> None:
        """Offers to others whatever the lane had, but for results that are safe on the master."""
        lane.abandon()
        finished = {task for each in self.lanes for task in each.finished}
        self.unfinished = {task: None for task in self._every if task not in finished}
        self._winners = {t: w for t, w in self._winners.items() if w is not lane or t in finished}
        held = {task for each in self.running for task in (*each.waiting, *each.claimed)}
        self.orphans = deque(task for task in self.unfinished if task not in held)
        self._progress.notify()

    async def next_task(self, lane: Lane) -> Task | None:
        """A lane works through its own tasks, then takes the last of whoever is furthest behind."""
        while lane.need_not_claim_yet():
            await self._progress.wait()
        while not (lane.waiting or self.orphans):
            # A lane keeps its first task, so that every planned device gets measured.
            others = [other for other in self.lanes if len(other.waiting) > (not other.has_begun)]
            if not others:
                return None
            victim = max(others, key=lambda other: other.seconds_for(0))
            task, their_seconds = victim.waiting[-1], victim.seconds_for(0)
            own_seconds = lane.seconds_for(task.work)
            # One that has not begun may be waiting for memory that is held up by this very wait.
            if not victim.has_begun:
                return victim.waiting.pop()
            # One that has work in hand can wait and see, and take the task only for a sure gain.
            their_seconds *= 1 if lane.is_computing else _STEAL_MARGIN
            if own_seconds < their_seconds:
                extra = lane.seconds_to_fetch(task) - victim.seconds_to_fetch(task)
                # If it matters little who runs what, all keep to one front and so end together.
                if not (extra or lane.seconds_to_fetch(victim.waiting[0])):
                    return victim.waiting.popleft()
                if own_seconds + _FETCH_MARGIN * extra < their_seconds:
                    return victim.waiting.pop()
            await self._progress.wait(_RECONSIDER_SECONDS)
        return (lane.waiting or self.orphans).popleft()
