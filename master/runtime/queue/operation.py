"""An operation: one piece of work on buffers, which is also that work's event."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection, Sequence
from time import perf_counter
from typing import Any

from ...net.outcome import Outcome
from ..memory.buffer import Buffer
from ..tally import Tally
from .event import COMPLETE, RUNNING, SUBMITTED, Event, EventState


class Operation(Event):
    """Work that runs once every earlier operation that conflicts with it has been issued.

    It is *issued* when its buffers show its results, or will by the time that later work on the
    nodes uses them. That is when it ends, unless it calls `issue` sooner.
    """

    _ended_at = 0.0
    # Names the arrays of a job that may be a turn of the caller's loop.
    name_of: Callable[[Buffer], str] | None = None

    def __init__(
        self,
        body: Callable[[Operation], Awaitable[Any]] | None,
        label: str = "",
        reads: Collection[Buffer] = (),
        writes: Collection[Buffer] = (),
        queued: bool = False,  # its caller does not wait for it
        reveals: bool = False,  # it shows the user values that come from its buffers
        entry: Any = None,  # what the journal logs when it is issued
        # Tried before `body`. It issues all the work and returns its outcome, or does nothing.
        repeat: Callable[[Operation], Outcome | None] | None = None,
        tally: Tally | None = None,  # if it shares one with other operations
    ) -> None:
        Event.__init__(self)
        self.body, self.repeat, self.entry = body, repeat, entry
        self.reads, self.writes, self.queued, self.reveals = reads, writes, queued, reveals
        self.tally = tally or Tally(label)
        self.prerequisites: Sequence[tuple[Event, EventState]] = ()
        self.after: Sequence[Operation] = ()  # the unfinished operations that it came after
        self.is_issued = self.is_cancelled = False
        self.value: Any = None
        self._interrupt: Callable[[], object] | None = None
        self._on_issue: Callable[[Operation], object] | None = None

    def wait_for(self, event: Event, state: EventState = COMPLETE) -> None:
        """Keeps it out of the order until `event` reaches `state`. Call this before submitting it.

        Meanwhile it holds up no other operation, even on its own buffers. To keep two operations
        in order, have the second wait until the first is SUBMITTED. If an event that it needs
        COMPLETE fails, it fails with the same error, and its buffers keep their contents.
        """
        self.prerequisites = (*self.prerequisites, (event, state))

    def follow(self, after: Sequence[Operation]) -> None:
        """Notes its place in the order."""
        self.after = after
        self._reach(SUBMITTED)

    def start(self, on_issue: Callable[[Operation], object]) -> None:
        """Notes that its turn has come. `on_issue` is called when it is issued."""
        self._on_issue = on_issue
        self._reach(RUNNING)

    def issue(self) -> None:
        """Lets the operations that come after it start."""
        if not self.is_issued:
            self.is_issued = True
            if self._on_issue:
                self._on_issue(self)

    def set_interrupt(self, interrupt: Callable[[], object] | None) -> None:
        """Says how to stop the work that is running, should the operation be cancelled."""
        self._interrupt = interrupt

    def cancel(self) -> bool:
        """Marks it as cancelled. Returns whether there was running work to interrupt."""
        self.is_cancelled, interrupt = True, self._interrupt
        if interrupt:
            interrupt()
        return bool(interrupt)

    def spoil(self, error: BaseException) -> None:
        """Gives this error to the buffers that it was to write, and now never will."""
        for buffer in self.writes:
            buffer.fail(error)

    def drop_entry(self) -> None:
        """Keeps it out of the log, because there is nothing to replay."""
        self.entry = None

    def note_work_ended(self, when: float) -> None:
        """Dates its end, which a node may report some time after."""
        self._ended_at = when

    def work_ended_at(self) -> float:
        """The time that was noted, or else the present."""
        return self._ended_at or perf_counter()

    def conclude(self, value: Any, error: BaseException | None) -> None:
        """Ends its event, unless that has ended already."""
        if not self.done:
            self.value = value
            self.tally.seconds = perf_counter() - self.tally.started  # others may share it
            self._end(error, self._ended_at)

    def clear(self) -> None:
        """Drops its references to buffers and other operations, since a report may keep it."""
        self.reads = self.writes = self.after = self.prerequisites = ()
        self.body = self.repeat = self.entry = self._interrupt = self._on_issue = None
        self.name_of = None
