"""What callers use to submit operations and to wait for them."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable
from typing import Any

from ...errors import ClusterError
from ..memory.buffer import Buffer
from .backlog import Backlog, ProgressBar
from .loop import CANCEL_SECONDS
from .operation import Operation
from .sequencer import Recorder, Sequencer, mark_reported

_QUEUE_DEPTH = 1024  # per thread; a caller that is further ahead waits

_forks: list[None] = []  # one for each fork that led to this process; `getpid` is a system call
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _forks.append(None))


class Engine:
    """Passes operations to the sequencer's thread. Any thread may use it."""

    def __init__(self, journal: Recorder, new_progress: Callable[[], ProgressBar]) -> None:
        self._sequencer = Sequencer(journal)
        self._loop = self._sequencer.loop
        self._forks = len(_forks)
        self._backlog = Backlog(new_progress)

    @property
    def closed(self) -> bool:
        return self._loop.is_stopping

    @property
    def is_idle(self) -> bool:
        return not self._sequencer.unfinished

    def check_open(self) -> None:
        """Raises ClusterError if no more operations can be submitted."""
        if self._loop.is_stopping:
            raise ClusterError("the cluster is closed")
        if failure := self._sequencer.failure:
            raise ClusterError(f"the cluster was stopped by {failure!r}") from failure
        if len(_forks) != self._forks:
            raise ClusterError("a cluster cannot be used across fork; make one in this process")

    def submit(self, operation: Operation, progress: ProgressBar | None = None) -> None:
        """Queues an operation. If it is a blocking one, also waits for it as `wait` does."""
        self.check_open()
        backlog = self._backlog.drop_ended()
        if not operation.queued:
            return self.wait(operation, progress, start=True)
        if len(backlog) >= _QUEUE_DEPTH:
            backlog = self._backlog.hold_back()
        # One that needs the result of unfinished work cannot be keeping a node idle.
        can_wait = bool(backlog) and not set(backlog[-1].writes).isdisjoint(operation.reads)
        self._start(operation, can_wait)
        if not operation.prerequisites:  # or this thread might wait for an event that it is to end
            backlog.append(operation)

    def add(self, operation: Operation) -> None:
        """Like `submit`, for a queued operation and a caller in the event loop. It never waits."""
        self._sequencer.add(operation)

    def call_soon(self, function: Callable[[Any], object], argument: Any) -> None:
        """Has the event loop call `function(argument)`. It is for callers in that loop.

        The loop sends and receives between bursts of such calls, so that nodes do not idle.
        """
        self._loop.call_soon(function, argument)

    def cancel(self, operation: Operation) -> None:
        """Cancels an operation, and the queued ones that it comes after. Does not wait for that."""
        self._loop.post(self._sequencer.cancel, operation)

    def note_reported(self, error: BaseException) -> None:
        """Notes that a caller has had an operation's error, so that `finish` does not raise it."""
        mark_reported(error)
        self._loop.post(self._sequencer.forget_error, error)

    def call(self, body: Callable[[Operation], Awaitable[Any]], **options: Any) -> Any:
        """Runs a coroutine as a blocking operation with these options, and returns its value."""
        self.submit(operation := Operation(body, **options))
        return operation.value

    def wait(
        self, operation: Operation, progress: ProgressBar | None = None, start: bool = False
    ) -> None:
        """Waits for an operation, showing progress if that takes long, and raises its error.

        Ctrl-C cancels the operation, and the queued ones that it comes after.
        """
        if not operation.done and len(_forks) != self._forks:
            self.check_open()  # no thread in this process would end it
        try:
            if start:
                self._start(operation)
            if not operation.done:
                self._loop.wake()
                self._backlog.wait_for(operation, progress)
        except BaseException:
            self.cancel(operation)
            operation.wait(CANCEL_SECONDS)
            raise
        if error := operation.error:
            self.note_reported(error)
            raise error.with_traceback(None) if isinstance(error, ClusterError) else error

    def finish(self) -> None:
        """Waits for all queued work, and raises the first of its errors not yet raised."""
        self.call(self._sequencer.finish)

    def release(self, buffer: Buffer) -> None:
        """Frees a buffer once the operations so far are done with it. Safe in a finalizer."""
        self._loop.post(self._sequencer.free, buffer, True)

    def shut_down(self, clean_up: Callable[[], Awaitable[None]]) -> None:
        """Cancels all work and then runs `clean_up`. Does not wait, so is safe in a finalizer."""

        async def stop() -> None:
            self._sequencer.cancel_all()
            await clean_up()

        if not self.closed and len(_forks) == self._forks:
            self._loop.stop(stop)

    def join(self) -> None:
        """Waits for `shut_down` to take effect."""
        self._loop.join()

    def _start(self, operation: Operation, can_wait: bool = False) -> None:
        if not self._loop.post(self._sequencer.add, operation, can_wait):
            operation.conclude(None, ClusterError("the cluster is closed"))
