"""Which of a session's tickets are unfinished, and how the others ended."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import Any

from . import wire
from .printed import add_printed

# Successes are gathered while this many runs are unfinished, and so long for each of them. The
# master soon wants to know of a task, but seldom of one step of a loop, which is a kept graph.
_DEEP_QUEUE = {False: 16, True: 4}  # by whether the run's graph is kept
_GATHER_SECONDS_PER_RUN = 0.004


class GraphRun:
    """Collects what the steps of one run give, for the single event that reports it."""

    __slots__ = (
        "cancellable",
        "failures",
        "is_kept",
        "label",
        "printed",
        "remaining",
        "seconds",
        "ticket",
        "values",
    )

    def __init__(self, ticket: int, members: int, is_kept: bool, label: str) -> None:
        self.ticket, self.is_kept, self.label = ticket, is_kept, label
        self.remaining = 0  # steps
        self.cancellable: list[int] = []
        self.seconds = [0.0] * members
        self.values: list[Any] = []
        self.printed: dict[int, bytes] | None = None  # by member
        # By member, and the slots that the step was to write.
        self.failures: dict[tuple[int, Any], Any] = {}

    def add(self, ticket: int, is_cancellable: bool) -> None:
        self.remaining += 1
        if is_cancellable:
            self.cancellable.append(ticket)

    def note(self, member: int, writes: Any, is_timed: bool, failure: Any, value: Any) -> bool:
        """Takes in one step's end. Returns whether it was the last."""
        if failure:
            known = self.failures.get((member, writes))
            if not known or known[0] == wire.UNDELIVERED != failure[0]:  # a cause beats an effect
                self.failures[member, writes] = failure
        elif value and is_timed:
            self.seconds[member] += value[0]
            self.values += value[1]
            if value[2]:
                self.printed = self.printed or {}
                add_printed(self.printed, member, value[2])
        self.remaining -= 1
        return not self.remaining


class Ledger:
    """Lets stages and transfers wait for each other. A ticket that succeeded leaves no entry."""

    def __init__(self) -> None:
        self.events: list[Any] = []  # that the master has yet to hear
        self.label = ""  # of the runs that are opened from now on
        self.ends = 0  # how many tickets have ended
        self.runs: dict[int, GraphRun] = {}  # the unfinished ones
        self.unfinished: dict[int, tuple[GraphRun, int, Any, bool]] = {}  # their steps
        self.failures: dict[int, Any] = {}  # that later tickets may inherit
        self.have_ended = self.unfinished.keys().isdisjoint  # whether all these tickets have
        self._due = 0.0
        self._printed: dict[int, int] = {}  # the bytes in those events that hold any, by ticket

    def open(self, ticket: int, members: int, is_kept: bool) -> GraphRun:
        """Begins a run. It cannot be reported until `end` is called with its own ticket."""
        run = self.runs[ticket] = GraphRun(ticket, members, is_kept, self.label)
        self.begin(ticket, run, 0, (), False)
        return run

    def begin(
        self, ticket: int, run: GraphRun, member: int, writes: tuple[int, ...], is_cancellable: bool
    ) -> None:
        """Adds a step to a run. Of the stages, only launches can be cancelled, or are timed."""
        self.unfinished[ticket] = run, member, writes, is_cancellable
        run.add(ticket, is_cancellable)

    def first_failure(self, tickets: Iterable[int]) -> Any:
        return next(filter(None, map(self.failures.get, tickets)), None) if self.failures else None

    def end(
        self, ticket: int, failure: Any = None, value: Any = None, is_inherited: bool = False
    ) -> None:
        """Notes a ticket's end. If its failure `is_inherited`, tickets that need it fail too."""
        self.ends += 1
        if failure and is_inherited:
            self.failures[ticket] = failure
        now, due = time.monotonic(), 0.0
        if step := self.unfinished.pop(ticket, None):
            run, member, writes, is_timed = step
            if not run.note(member, writes, is_timed, failure, value):
                return
            del self.runs[run.ticket]
            ticket, failure = run.ticket, None
            value = run.seconds, run.values, run.failures or None, run.printed
            if run.printed:
                self._printed[ticket] = sum(map(len, run.printed.values()))
            if not run.failures and len(self.runs) >= _DEEP_QUEUE[run.is_kept]:
                due = now + _GATHER_SECONDS_PER_RUN * len(self.runs)
        self._due = min(self._due, due) if self.events else due
        self.events.append((ticket, failure, value, now))

    def seconds_until_due(self) -> float:
        """How long the events may wait. They go once half of the runs have ended."""
        if len(self.runs) <= len(self.events) or (self._printed and self._first_left_over()):
            return 0
        return max(self._due - time.monotonic(), 0)

    def take_events(self) -> list[Any]:
        """Returns the events, each with its age, since the two machines' clocks do not agree."""
        events, self.events, now = self.events, [], time.monotonic()
        if self._printed:
            if left_over := self._first_left_over():
                count = [event[0] for event in events].index(left_over)
                events, self.events, self._due = events[:count], events[count:], 0.0
            for event in events:
                self._printed.pop(event[0], None)
        return [(ticket, failure, value, now - when) for ticket, failure, value, when in events]

    def _first_left_over(self) -> int | None:
        """The ticket of the first event for whose printed text the next message has no room."""
        total = 0
        for ticket, nbytes in self._printed.items():
            if total and total + nbytes > wire.MAX_PRINTED:
                return ticket
            total += nbytes
        return None
