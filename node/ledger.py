"""Which of a session's tickets are unfinished, and how the others ended."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any


class Ledger:
    """Lets workers and transfers wait for each other. A ticket that succeeded leaves no entry."""

    def __init__(self) -> None:
        self.events: list[Any] = []  # that the master has yet to hear
        self.unfinished: set[int] = set()
        self.failures: dict[int, Any] = {}  # of runs, which any later ticket may need
        self.undelivered: dict[int, Any] = {}  # of receives, until the run that awaits each begins

    def have_ended(self, tickets: Iterable[int]) -> bool:
        return self.unfinished.isdisjoint(tickets)

    def end(self, ticket: int, failure: Any = None, value: Any = None) -> None:
        self.unfinished.discard(ticket)
        self.events.append((ticket, failure, value))
