"""A thread's queued operations, and the progress that it shows while it waits for them."""

from __future__ import annotations

import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Protocol

from .event import POLL_SECONDS, SUBMITTED
from .operation import Operation


class ProgressBar(Protocol):
    """Shows how much of a long call is done. `display.progress.Progress` explains each method."""

    def begin_part(self, start: float, share: float, note: str = "") -> None: ...
    def show(self, label: str, fraction: float) -> None: ...
    def close(self) -> None: ...


class Backlog(threading.local):
    """Each thread's queued operations, from the first that is unfinished."""

    def __init__(self, new_progress: Callable[[], ProgressBar]) -> None:
        self.operations: deque[Operation] = deque()
        self._new_progress = new_progress
        # A loop that is held back waits many times, and all those waits share a clock and a count.
        self._progress: ProgressBar | None = None
        self._dropped = 0  # operations that have ended since the queue was last empty

    def drop_ended(self) -> deque[Operation]:
        """Drops those at the front that have ended, and returns the rest."""
        operations = self.operations
        while operations and operations[0].done:
            operations.popleft()
            self._dropped += 1
        if not operations:
            self._progress, self._dropped = None, 0
        return operations

    def hold_back(self) -> deque[Operation]:
        """Waits until half of them have ended, and returns the rest. The loop's end is unknown."""
        operations = self.operations
        progress = self._progress = self._progress or self._new_progress()
        middle, label = operations[len(operations) // 2], _commonest_label(operations)
        try:
            while not middle.done:
                ended = sum([each.done for each in operations])
                note = f"{self._dropped + ended:,} done, {len(operations) - ended:,} queued"
                progress.begin_part(0, 1, note)
                progress.show(label, 0)
                middle.wait(POLL_SECONDS)
        finally:
            progress.close()  # the caller may print next
        # Not only from the front, where one long operation may stay while thousands end.
        self.operations = deque(each for each in operations if not each.done)
        self._dropped += len(operations) - len(self.operations)
        return self.operations

    def wait_for(self, operation: Operation, shared: ProgressBar | None) -> None:
        """Waits for an operation. Until it begins, the progress is of those that it comes after."""
        if operation.wait(POLL_SECONDS):
            return
        progress, tally = shared or self._progress or self._new_progress(), operation.tally
        parts: list[Operation] = []
        try:
            while not operation.done:
                if not (parts or shared):
                    parts = self._parts_of(operation)
                if waiting := [each for each in parts if not each.done]:
                    total = len(parts) + (self._dropped if self._progress else 0)
                    _show_count(progress, _commonest_label(parts), waiting, total)
                elif tally.label:
                    if not shared:
                        progress.begin_part(0, 1)
                    progress.show(tally.label, tally.fraction_done or 0)
                operation.wait(POLL_SECONDS)
        finally:
            if not shared:
                progress.close()

    def _parts_of(self, operation: Operation) -> list[Operation]:
        """Finds the unfinished work that a wait is for, and a held-back loop's ended work."""
        if not operation.has_reached(SUBMITTED):
            return []
        found = {operation: None} if operation.queued else {}
        pending = list(operation.after)
        while pending:
            if (other := pending.pop()) not in found and not other.done:
                found[other] = None
                pending += other.after
        if found and self._progress:
            found.update((each, None) for each in self.operations if each.done)
        return list(found)


def _show_count(progress: ProgressBar, label: str, waiting: list[Operation], total: int) -> None:
    """Counts each operation alike."""
    ended, begun = total - len(waiting), sum(each.tally.fraction_done or 0 for each in waiting)
    progress.begin_part(0, 1, f"{ended:,} of {total:,} done" if total > 1 else "")
    progress.show(label, (ended + begun) / total)


def _commonest_label(operations: Sequence[Operation]) -> str:
    return Counter([each.tally.label for each in operations]).most_common(1)[0][0]
