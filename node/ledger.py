"""Which of a session's tickets are unfinished, and how the others ended."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import Any

_DEEP_QUEUE, _GATHER_SECONDS = 16, 0.05


class Ledger:
    """Lets workers and transfers wait for each other. A ticket that succeeded leaves no entry."""

    def __init__(self) -> None:
        self.events: list[Any] = []  # that the master has yet to hear
        self.unfinished: set[int] = set()
        self.failures: dict[int, Any] = {}  # of runs, which any later ticket may need
        self.undelivered: dict[int, Any] = {}  # of receives, until the run that awaits each begins
        self._due = 0.0

    def have_ended(self, tickets: Iterable[int]) -> bool:
        return self.unfinished.isdisjoint(tickets)

    def end(self, ticket: int, failure: Any = None, value: Any = None) -> None:
        if failure or ticket not in self.unfinished:
            self._due = 0
        elif not self.events:
            self._due = time.monotonic() + _GATHER_SECONDS
        self.unfinished.discard(ticket)
        self.events.append((ticket, failure, value, time.monotonic()))

    def seconds_until_due(self) -> float:
        """While much is still queued, good news is gathered, since each reply costs both sides."""
        if len(self.unfinished) < max(_DEEP_QUEUE, len(self.events)):
            return 0
        return max(self._due - time.monotonic(), 0)

    def take_events(self) -> list[Any]:
        """Each with its age, since the two machines' clocks do not agree."""
        events, self.events, self._due, now = self.events, [], 0, time.monotonic()
        return [(ticket, failure, value, now - when) for ticket, failure, value, when in events]

    def dismiss(self, tickets: Iterable[int]) -> None:
        for ticket in tickets:
            self.failures.pop(ticket, None)
            self.undelivered.pop(ticket, None)
