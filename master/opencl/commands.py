"""OpenCL's queues and events, on top of the runtime's operations.

The runtime orders only operations that share a buffer, and runs the rest side by side. A program
cannot tell, because it hears of a command's end only after the end of all that the command follows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from ..errors import ClusterError
from ..runtime.queue.engine import Engine
from ..runtime.queue.event import COMPLETE, RUNNING, SUBMITTED, Event, UserEvent
from ..runtime.queue.operation import Operation
from .status import OpenCLError, Status, status_of

_WAIT_FAILED = Status.EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST
_LEAST_SECONDS = 1e-6  # programs divide by a command's time


class QueueEntry:
    """What a program holds as a `cl_event`: a command in a queue, or a user event."""

    awaited: Sequence[QueueEntry] = ()  # its wait list, with any of which it fails
    queue: CommandQueue | None = None
    was_held = False  # when it came, a user event or a late write stood in its way
    fetch: Callable[[], object] | None = None  # asks for a late write's bytes, when its turn comes
    is_ended = False
    # Its profiling times. Until it ends, both of these ends are the latest of those before it.
    started_at = ended_at = 0.0
    really_ended_at = 0.0
    error: BaseException | None = None

    def __init__(self, number: int, event: Event, output: Callable[[], bytes] = bytes) -> None:
        """`output` gives the bytes that go to the program, if the event succeeds."""
        self.number, self.event, self.output = number, event, output
        self.unended = 1  # its event, and the entries that it follows
        self.followers: list[QueueEntry] = []

    @property
    def is_held(self) -> bool:
        """Whether it is outside the runtime's order, until the program does something."""
        return self.was_held and not self.event.has_reached(SUBMITTED if self.queue else COMPLETE)

    @property
    def status(self) -> int:
        """As CL_EVENT_COMMAND_EXECUTION_STATUS gives it."""
        if self.is_ended:
            return status_of(self.error)
        if self.event.has_reached(RUNNING):
            return Status.RUNNING
        return Status.SUBMITTED if self.event.has_reached(SUBMITTED) else Status.QUEUED

    def fetch_if_due(self) -> None:
        if self.fetch and self.unended == 1 and not self.event.done:
            self.fetch()

    def end(self) -> None:
        """Settles its error and its times, once its event and all that it follows have ended."""
        event, times = self.event, self.event.times
        self.is_ended, self.error = True, event.error
        if self.awaited and any(each.error for each in self.awaited):
            self.error = OpenCLError(_WAIT_FAILED, "an event in its wait list failed")
        self.awaited = ()
        end, turn = times[COMPLETE], times[RUNNING]
        if turn < self.really_ended_at < end:
            turn = self.really_ended_at
        seconds = (type(event) is Operation and event.tally.kernel_seconds) or end - turn
        # Commands that ran side by side are shown in turn, so these times may run ahead.
        self.started_at = max(end - seconds, self.ended_at, times[SUBMITTED])
        self.ended_at = self.started_at + max(seconds, _LEAST_SECONDS)
        self.really_ended_at = max(self.really_ended_at, end)

    def follow(self, other: QueueEntry) -> None:
        """Takes note of the end of an entry that it follows."""
        self.ended_at = max(self.ended_at, other.ended_at)
        self.really_ended_at = max(self.really_ended_at, other.really_ended_at)
        if other.error and other in self.awaited:  # it has failed, whatever the others do
            for each in self.awaited:
                if not each.is_ended:
                    each.followers.remove(self)
                    self.unended -= 1
            self.awaited = [other]


class CommandQueue:
    """Knows which of its unfinished commands a new one must follow."""

    def __init__(self, is_out_of_order: bool) -> None:
        self._is_out_of_order = is_out_of_order
        self._barrier: QueueEntry | None = None  # in order, every command is one
        self._others: dict[QueueEntry, None] = {}

    def append(self, entry: QueueEntry, follows_all: bool, is_barrier: bool) -> list[QueueEntry]:
        """Puts a command last, and returns those that it follows."""
        before = [self._barrier] if self._barrier else []
        if follows_all:
            before += self._others
        if is_barrier or not self._is_out_of_order:
            self._barrier = entry
            if follows_all:
                self._others.clear()
        else:
            self._others[entry] = None
        entry.queue = self
        return before

    def remove(self, entry: QueueEntry) -> None:
        """Forgets a command that has ended."""
        if entry is self._barrier:
            self._barrier = None
        else:
            self._others.pop(entry, None)


class Commands:
    """One program's unfinished commands and user events. It is used only in the event loop."""

    def __init__(self, engine: Engine, on_end: Callable[[QueueEntry], object]) -> None:
        """`on_end` is called for each command, after it has been for those that it follows."""
        self.backlog = 0  # the commands that will end without any help from the program
        self.entries: dict[int, QueueEntry] = {}  # failed ones stay until they are released
        self._engine, self._on_end = engine, on_end
        self._latest_end = 0.0  # that the program has been told of

    def enqueue(
        self,
        entry: QueueEntry,
        queue: CommandQueue,
        waits: Sequence[int],
        follows_all: bool = False,
        is_barrier: bool = False,
    ) -> None:
        """Starts a command, which also follows the events whose numbers are in `waits`."""
        operation, entries = entry.event, self.entries
        assert isinstance(operation, Operation)
        before = queue.append(entry, follows_all, is_barrier)
        for other in before:
            if other.is_held:
                operation.wait_for(other.event, SUBMITTED)
        if waits:
            entry.awaited = [entries[number] for number in waits if number in entries]
            entry.awaited = [each for each in entry.awaited if each.error] or entry.awaited
            for other in entry.awaited:
                if other.is_held or other.event.error:
                    operation.wait_for(other.event)
            before += entry.awaited
        entry.was_held, entry.ended_at = bool(operation.prerequisites), self._latest_end
        self.backlog += not entry.was_held
        self._add(entry, before)
        self._engine.add(operation)

    def add_user_event(self, number: int) -> None:
        entry = QueueEntry(number, UserEvent())
        entry.was_held = True
        self._add(entry, ())

    def set_status(self, number: int, status: int) -> None:
        """Ends a user event."""
        event = self.entries[number].event
        assert isinstance(event, UserEvent)
        event.end(ClusterError(f"a user event was set to {status}") if status < 0 else None)

    def release(self, number: int) -> None:
        """Forgets an event. The commands that wait for it keep it."""
        self.entries.pop(number, None)

    def cancel_all(self) -> None:
        for entry in list(self.entries.values()):
            if isinstance(entry.event, Operation):
                self._engine.cancel(entry.event)

    def _add(self, entry: QueueEntry, before: Iterable[QueueEntry]) -> None:
        for other in before:
            if not other.is_ended:
                other.followers.append(entry)
                entry.unended += 1
        self.entries[entry.number] = entry
        entry.event.listen(lambda: self._count_down(entry))
        entry.fetch_if_due()

    def _count_down(self, first: QueueEntry) -> None:
        due = [first]
        for entry in due:  # not by recursion, since thousands may end at once
            entry.unended -= 1
            if not entry.unended:
                self._end(entry)
                for follower in entry.followers:
                    follower.follow(entry)
                due += entry.followers
                entry.followers.clear()
            else:
                entry.fetch_if_due()

    def _end(self, entry: QueueEntry) -> None:
        entry.end()
        if not entry.error:
            self.entries.pop(entry.number, None)
        elif entry.event.error:
            self._engine.note_reported(entry.event.error)
        if entry.queue:
            entry.queue.remove(entry)
            self._latest_end = max(self._latest_end, entry.ended_at)
            self.backlog -= not entry.was_held
            self._on_end(entry)
