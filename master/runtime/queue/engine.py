"""The thread that runs operations, in the order that their arrays require.

Callers only post to it and wait, so neither Ctrl-C nor the garbage collector can catch the
runtime's state half changed.
"""

from __future__ import annotations

import asyncio
import logging
import os
import threading
import traceback
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

from ...errors import ClusterError
from ...net.outcome import call_guarded, spawn
from ..memory.buffer import Buffer
from ..recovery.durable import DurableBuffer, is_loss
from ..recovery.journal import Journal
from ..recovery.setbacks import MOST_SETBACKS, last_word
from ..report import Run
from .operation import Operation

log = logging.getLogger("clspan")

_PACKAGE = __name__.partition(".")[0] + "."
_QUEUE_DEPTH = 1024  # per thread; a caller that is further ahead waits
_CANCEL_SECONDS = 5
_BURST = 64  # operations that go in one message; nodes would idle while more were made


class Cancelled(ClusterError):
    """The work was given up before it ended."""


class Engine:
    def __init__(self, journal: Journal) -> None:
        self.closed = False
        self._journal, journal.give_up = journal, self._give_up
        self._process = os.getpid()
        self._loop = asyncio.SelectorEventLoop()  # the only kind with add_reader on Windows
        self._loop.set_exception_handler(self._handle_exception)
        self._fatal: BaseException | None = None  # a bug after which no operation can be trusted
        self._inbox: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._is_awake = False
        self._unfinished: dict[Operation, None] = {}
        self._woken: deque[Operation] = deque()
        self._tasks: set[asyncio.Future[None]] = set()
        self._unreported: dict[BaseException, None] = {}
        self._per_thread = threading.local()
        self._thread = threading.Thread(target=self._serve, name="clspan", daemon=True)
        self._thread.start()

    @property
    def is_idle(self) -> bool:
        return all(operation.is_release for operation in list(self._unfinished))

    def check_open(self) -> None:
        if self.closed:
            raise ClusterError("the cluster is closed")
        if self._fatal:
            raise ClusterError(f"the cluster was stopped by {self._fatal!r}") from self._fatal
        if os.getpid() != self._process:
            raise ClusterError("a cluster cannot be used across fork; make one in this process")

    def submit(self, operation: Operation) -> Run:
        """Queues it, or for a blocking operation runs it to its end."""
        self.check_open()
        if not operation.queued:
            self.wait(operation, start=True)
        else:
            backlog = self._per_thread.__dict__.setdefault("backlog", deque())
            while backlog and backlog[0].done:
                backlog.popleft()
            if len(backlog) >= _QUEUE_DEPTH:
                backlog[_QUEUE_DEPTH // 2].block()
            backlog.append(operation)
            self._start(operation)
        return Run(operation.tally, lambda: self.wait(operation), lambda: operation.done)

    def call(
        self, body: Callable[[Operation], Awaitable[Any]], reveals: bool = False, **arrays: Any
    ) -> Any:
        operation = Operation(body, **arrays)
        operation.reveals = reveals
        self.submit(operation)
        value, operation.value = operation.value, None
        return value

    def wait(self, operation: Operation, start: bool = False) -> None:
        """Ctrl-C cancels the operation, and the unfinished ones that it waits for."""
        try:
            if start:
                self._start(operation)
            operation.block_with_progress()
        except BaseException:
            self._post(self._cancel, operation)
            operation.block(_CANCEL_SECONDS)
            raise
        if error := operation.error:
            vars(error)["_reported"] = True
            self._post(self._unreported.pop, error, None)
            raise error.with_traceback(None) if isinstance(error, ClusterError) else error

    def finish(self) -> None:
        """Waits for all queued work, and raises the first of its errors not yet raised."""

        async def drain(operation: Operation) -> None:
            operation.after = [other for other in self._unfinished if other.queued]
            for other in operation.after:
                if not other.done:
                    await other.ended.settled()
            errors = [error for error in self._unreported if not vars(error).get("_reported")]
            self._unreported.clear()
            if errors:
                raise errors[0]

        self.call(drain)

    def release(self, buffer: Buffer) -> None:
        """Frees an array once its users are done. Safe in a finalizer."""

        async def clear(_: Operation) -> None:
            buffer.free() if isinstance(buffer, DurableBuffer) else buffer.clear()

        operation = Operation(clear, writes=[buffer])
        operation.is_release = True
        self._post(self._begin, operation)

    def shut_down(self, clean_up: Callable[[], Awaitable[None]]) -> None:
        """Abandons what is unfinished. Does not wait, so it is safe in a finalizer."""

        async def stop() -> None:
            try:
                self._journal.close()
                for operation in list(self._unfinished):
                    self._cancel(operation)
                await clean_up()
                if others := asyncio.all_tasks() - {asyncio.current_task()}:
                    for task in others:
                        task.cancel()
                    await asyncio.wait(others, timeout=_CANCEL_SECONDS)
            finally:
                self._loop.stop()

        def begin_stopping() -> None:
            self._stopping = self._loop.create_task(stop())

        if not self.closed and os.getpid() == self._process:
            self.closed = True
            self._post(begin_stopping)

    def join(self) -> None:
        if threading.current_thread() is not self._thread:
            self._thread.join(3 * _CANCEL_SECONDS)

    def _start(self, operation: Operation) -> None:
        self._post(self._begin, operation)
        if self._loop.is_closed():  # it closed just now, and may have missed this
            operation.conclude(None, ClusterError("the cluster is closed"))

    def _post(self, function: Callable[..., object], *arguments: Any) -> None:
        self._inbox.append((function, arguments))
        if not self._is_awake:  # waking costs a system call, and lets go of the GIL
            try:
                self._is_awake = True
                self._loop.call_soon_threadsafe(self._read_inbox)
            except RuntimeError:  # the loop is closed
                self._inbox.clear()
                self._is_awake = False
            except BaseException:
                self._is_awake = False
                raise

    def _read_inbox(self) -> None:
        self._is_awake = False
        for _ in range(len(self._inbox)):
            function, arguments = self._inbox.popleft()
            call_guarded(function, *arguments)

    def _serve(self) -> None:
        asyncio.set_event_loop(self._loop)
        while True:
            try:
                self._loop.run_forever()
                break
            except (KeyboardInterrupt, SystemExit) as error:  # raised by the user's `devices=`
                self._stop_for(error)
        self._loop.close()
        late = [
            arguments[0] for function, arguments in list(self._inbox) if function == self._begin
        ]
        for operation in [*self._unfinished, *late]:
            operation.conclude(None, ClusterError("the cluster is closed"))

    def _handle_exception(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """Raises a callback's or task's bug in every unfinished call, or else in `finish`.

        Zeroconf's errors and those of discovery's tasks are only logged: strangers can cause them.
        """
        error = context.get("exception")
        frames = traceback.walk_tb(error and error.__traceback__)
        is_ours = any(
            frame.f_globals.get("__name__", "").startswith(_PACKAGE) for frame, _ in frames
        )
        if not (error and is_ours) or "future" in context or self.closed:
            return loop.default_exception_handler(context)
        log.error("clspan: internal error; unfinished calls are cancelled", exc_info=error)
        self._unreported[error] = None
        struck = [each for each in self._unfinished if not (each.is_release or each.bug)]
        for operation in struck:
            operation.bug = error
            loop.call_soon(self._cancel, operation)  # not from within the code that failed

        def check_ended() -> None:
            if any(operation in self._unfinished for operation in struck):
                self._stop_for(error)

        loop.call_later(2 * _CANCEL_SECONDS, check_ended)

    def _stop_for(self, error: BaseException) -> None:
        """Fails every call from now on, since some operation may never end."""
        self._fatal = error
        for operation in self._unfinished:
            operation.conclude(None, error)

    def _begin(self, operation: Operation) -> None:
        if self._fatal:
            return operation.conclude(None, self._fatal)
        after = operation.after
        for buffer in operation.reads:
            if buffer.writer:
                after.append(buffer.writer)
            buffer.readers[operation] = None
        for buffer in operation.writes:
            if buffer.writer:
                after.append(buffer.writer)
            after += (reader for reader in buffer.readers if reader is not operation)
            buffer.writer, buffer.readers = operation, {}
        self._unfinished[operation] = None
        self._advance(operation)

    def _wake(self, operation: Operation) -> None:
        """A chain of express operations goes in one turn of the loop, and so one message."""
        self._woken.append(operation)
        if len(self._woken) == 1:
            self._loop.call_soon(self._advance_woken)

    def _advance_woken(self) -> None:
        for _ in range(_BURST):
            call_guarded(self._advance, self._woken[0])
            self._woken.popleft()
            if not self._woken:
                return
        self._loop.call_soon(self._advance_woken)

    def _advance(self, operation: Operation) -> None:
        # Even a cancelled operation keeps its place, or later ones could overtake earlier.
        for earlier in operation.after:
            if not earlier.issued.done:
                earlier.issued.when_done(lambda: self._wake(operation))
                return
        if operation.arrays and not self.closed and (hold := self._journal.enter(operation)):
            hold.when_done(lambda: self._wake(operation))
        elif operation.is_cancelled or self.closed:
            self._end(operation, None, self._cancellation(operation))
        else:
            self._run(operation)

    def _run(self, operation: Operation) -> None:
        try:
            outcome = operation.express(operation) if operation.express else None
        except BaseException as error:  # the user's `devices=` may raise anything
            return self._end(operation, None, error)
        if outcome:
            operation.issue()
            outcome.when_done(lambda: self._end(operation, None, outcome.error))
        else:
            spawn(self._perform(operation), self._tasks)

    async def _perform(self, operation: Operation) -> None:
        value = None
        error: BaseException | None = None
        try:
            if operation.is_cancelled:
                raise asyncio.CancelledError
            task = asyncio.current_task()
            assert task and operation.body
            operation.interrupt = task.cancel
            value = await operation.body(operation)
        except asyncio.CancelledError:
            error = self._cancellation(operation)
        except GeneratorExit:  # the loop has closed
            raise
        except BaseException as failure:
            error = failure
        self._end(operation, value, error)

    def _end(self, operation: Operation, value: Any, error: BaseException | None) -> None:
        if error and operation.journal:
            if operation.is_cancelled or self.closed:
                error = self._cancellation(operation) if is_loss(error) else error
            elif recovery := self._journal.excuse(operation, error):
                operation.interrupt = None
                operation.tally.retries += 1
                recovery.when_done(lambda: self._resume(operation))
                return
            elif operation.setbacks >= MOST_SETBACKS:
                error = last_word(error, operation.tally)
        if error and not operation.issued.done:
            if operation.queued:
                for buffer in operation.writes:
                    buffer.fail(error)
            else:
                operation.deed = None
        if error and not operation.is_cancelled:
            self._keep_for_finish(operation, error)
        operation.issue()
        if operation.arrays:
            self._journal.leave(operation, error)
        self._forget(operation)
        operation.conclude(value, operation.bug or error)
        operation.ended.settle()

    def _resume(self, operation: Operation) -> None:
        if operation.issued.done and operation.deed:
            self._end(operation, None, operation.deed.error)
        else:
            self._wake(operation)

    def _keep_for_finish(self, operation: Operation, error: BaseException) -> None:
        if operation.queued and not vars(error).get("_reported"):
            self._unreported[error] = None

    def _forget(self, operation: Operation) -> None:
        for buffer in (*operation.reads, *operation.writes):
            buffer.readers.pop(operation, None)
            if buffer.writer is operation:
                buffer.writer = None
            if buffer.home is not None:
                buffer.give_back()
        del self._unfinished[operation]
        operation.after, operation.reads, operation.writes = [], (), ()
        operation.arrays, operation.deed, operation.patches = [], None, ()
        operation.body = operation.express = operation.interrupt = None

    def _cancel(self, operation: Operation) -> None:
        if operation not in self._unfinished:  # Ctrl-C may have come before it was posted
            operation.conclude(None, self._cancellation(operation))
        pending = [operation]
        while pending:
            operation = pending.pop()
            if operation in self._unfinished and not operation.is_cancelled:
                operation.is_cancelled = True
                pending += (earlier for earlier in operation.after if earlier.queued)
                if operation.interrupt:
                    operation.interrupt()
                else:
                    self._abandon(operation, self._cancellation(operation))

    def _give_up(self, before: float, error: ClusterError) -> None:
        """Fails the calls that have waited too long for a recovery that has no node to run on."""
        for operation in list(self._unfinished):
            is_waiting = not (operation.journal or operation.done or operation.is_release)
            if is_waiting and operation.arrays and operation.started < before:
                operation.is_cancelled = True
                self._keep_for_finish(operation, error)
                self._abandon(operation, error)

    def _abandon(self, operation: Operation, error: BaseException) -> None:
        """Its caller has the error now. Its arrays get it when its turn comes."""
        self._journal.withdraw(operation, error)
        operation.conclude(None, error)
        operation.ended.settle()

    def _cancellation(self, operation: Operation) -> BaseException:
        if known := operation.error or operation.bug:
            return known
        cause = "the cluster was closed" if self.closed else "it was interrupted"
        error = Cancelled(f"{operation.tally.label or 'the call'} was cancelled: {cause}")
        vars(error)["_reported"] = True  # whoever cancelled it knows
        return error
