"""One call's turn in the engine, and the waiting that its caller does."""

from __future__ import annotations

import threading
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

from ...display.progress import Progress
from ...net.outcome import Outcome
from ..memory.buffer import Buffer
from ..recovery.log import Deed, Patch, durable
from ..tally import Tally

if TYPE_CHECKING:
    from ..recovery.journal import Journal

_POLL_SECONDS = 0.25  # on Windows, Ctrl-C cannot interrupt an endless wait


class Operation:
    """`body` runs once every earlier operation that conflicts with it has been issued."""

    # Tried before `body`. It issues the whole operation and returns its outcome, or does nothing.
    express: Callable[[Operation], Outcome | None] | None = None
    interrupt: Callable[[], object] | None = None  # set while it runs
    journal: Journal | None = None  # while it is admitted, and so its arrays are not replayed
    progress: Progress | None = None  # of the call that it is only a part of
    deed: Deed | None = None  # for the journal, even if it fails, unless it blocks
    patches: Sequence[Patch] = ()  # for the journal
    reveals = False  # it shows the user values that come from its arrays
    is_release = False  # nobody waits for it, so it is never given up
    bug: BaseException | None = None  # of the master's, met while this was unfinished
    setbacks = 0

    def __init__(
        self,
        body: Callable[[Operation], Awaitable[Any]] | None,
        label: str = "",
        reads: Collection[Buffer] = (),
        writes: Collection[Buffer] = (),
        queued: bool = False,
    ) -> None:
        self.body = body
        self.reads, self.writes, self.queued = reads, writes, queued
        self.arrays = durable((*reads, *writes))
        self.tally = Tally(label)
        self.issued = Outcome()  # its arrays now show its results, or promises of them
        self.ended = Outcome()
        self.after: list[Operation] = []
        self.is_cancelled = self.done = False
        self.value: Any = None
        self.error: BaseException | None = None
        self.started = time.perf_counter()
        self.gate = threading.Lock()  # open once done
        self.gate.acquire()

    def issue(self) -> None:
        if not self.issued.done:
            if self.journal:
                self.journal.record(self)
            self.issued.settle()

    def conclude(self, value: Any, error: BaseException | None) -> None:
        if not self.done:
            self.tally.seconds += time.perf_counter() - self.started
            self.value, self.error, self.done = value, error, True
            self.gate.release()

    def block(self, timeout: float = float("inf")) -> None:
        while not self.done and timeout > 0:
            if self.gate.acquire(timeout=_POLL_SECONDS):
                self.gate.release()
            timeout -= _POLL_SECONDS

    def block_with_progress(self) -> None:
        """One that only waits for others, such as a read, shows their progress."""
        self.block(_POLL_SECONDS)
        if self.done:
            return
        progress = self.progress or Progress()
        try:
            while not self.done:
                parts = [self] if self.tally.fraction_done is not None else self.after[:]
                fractions = [1 if each.done else each.tally.fraction_done for each in parts]
                if any(each is not None for each in fractions):
                    mean = sum(each or 0 for each in fractions) / len(parts)
                    progress.show(parts[-1].tally.label, mean)
                self.block(_POLL_SECONDS)
        finally:
            if not self.progress:
                progress.close()
