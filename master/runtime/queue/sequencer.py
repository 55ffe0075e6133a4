"""Takes each operation from its submission to its end. It runs in the event loop's thread."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

from ...errors import ClusterError
from ...net.outcome import Outcome, call_guarded
from ..losses import is_loss
from ..memory.buffer import Buffer
from .event import COMPLETE, SUBMITTED, Event
from .history import JobHistory
from .loop import CANCEL_SECONDS, LoopThread
from .operation import Operation
from .order import BufferOrder

logger = logging.getLogger("clspan")

_SMALLEST_BURST, _LARGEST_BURST = 16, 256


class Cancelled(ClusterError):
    """The work was given up before it ended."""


class Recorder(Protocol):
    """What the sequencer needs from the journal. `recovery.journal.Journal` explains each."""

    def open(self, on_outage: Callable[[float, ClusterError], None]) -> None: ...
    def admit(self, operation: Operation) -> Outcome | None: ...
    def record(self, operation: Operation) -> None: ...
    def recover(self, operation: Operation, error: BaseException) -> Outcome | BaseException: ...
    def cancel_replay(self, operation: Operation, error: BaseException) -> None: ...
    def leave(self, operation: Operation, error: BaseException | None) -> None: ...
    def free(self, buffer: Buffer) -> Outcome | None: ...
    def close(self) -> None: ...


def mark_reported(error: BaseException) -> None:
    """Notes that a caller has had this error, so that `finish` does not raise it again."""
    vars(error)["_reported"] = True


class Sequencer:
    """Runs operations in the order that their buffers require.

    An operation waits for its prerequisites, takes its place in the order, waits until those
    before it are issued, is admitted by the journal, and runs.
    """

    def __init__(self, journal: Recorder) -> None:
        self.failure: BaseException | None = None  # after which no operation can be trusted
        # Each has the master's own bug, if one was met while it was unfinished.
        self.unfinished: dict[Operation, BaseException | None] = {}
        self._journal, self._order = journal, BufferOrder()
        self._history = JobHistory()
        self._unordered: dict[Operation, None] = {}  # those that wait for prerequisites
        self._running: dict[Operation, object] = {}  # with its task, which the loop holds weakly
        # The calls to make when an operation is issued.
        self._blocked: dict[Operation, list[tuple[Callable[[Any], None], Any]]] = {}
        self._unreported: dict[BaseException, None] = {}
        journal.open(self._give_up)
        self.loop = LoopThread(self)

    def add(self, operation: Operation) -> None:
        """Takes in an operation, and starts it if it can."""
        if self.failure:
            return operation.conclude(None, self.failure)
        self.unfinished[operation] = None
        if operation.prerequisites:
            self._unordered[operation] = None
            for event, state in operation.prerequisites[1:]:  # it need not wait for their turn
                if state >= COMPLETE:
                    event.listen(partial(self.loop.post, self._fail_with, (operation, event)))
            self._check_prerequisites(operation)
        else:
            operation.follow(self._order.add(operation))
            self._advance(operation)

    def free(self, buffer: Buffer) -> None:
        """Frees a buffer, once all the operations that use it have been issued."""
        users = self._order.users(buffer)
        if self._unordered:
            users += (each for each in self._unordered if buffer in (*each.reads, *each.writes))
        if not self._defer(users, self.free, buffer) and (pause := self._journal.free(buffer)):
            pause.when_done(partial(self.loop.call_soon, self.free, buffer))

    def cancel(self, operation: Operation) -> None:
        """Cancels an operation, and the queued ones that it comes after."""
        if operation not in self.unfinished:  # Ctrl-C may have come before it was posted
            operation.conclude(None, self._cancellation(operation))
        pending = [operation]
        while pending:
            operation = pending.pop()
            if operation in self.unfinished and not operation.is_cancelled:
                pending += (earlier for earlier in operation.after if earlier.queued)
                if not operation.cancel():
                    self._abandon(operation, self._cancellation(operation))

    def cancel_all(self) -> None:
        """Cancels every operation, recovery and checkpoint."""
        self._journal.close()
        for operation in list(self.unfinished):
            self.cancel(operation)

    async def finish(self, operation: Operation) -> None:
        """The body of an operation that waits for all queued ones, and raises their first error."""
        operation.follow([other for other in self.unfinished if other.queued])
        for other in reversed(operation.after):
            ended = Outcome()
            other.listen(ended.settle)
            await ended.settled()
        errors = [error for error in self._unreported if not vars(error).get("_reported")]
        self._unreported.clear()
        if errors:
            raise errors[0]

    def forget_error(self, error: BaseException) -> None:
        """Lets go of an error that a caller has had."""
        self._unreported.pop(error, None)

    def burst_size(self) -> int:
        """About as many as nodes have in hand, since they would idle while more were prepared."""
        return min(_SMALLEST_BURST + len(self._running), _LARGEST_BURST)

    def note_bug(self, error: BaseException) -> None:
        """Cancels every unfinished operation with this error, or else keeps it for `finish`."""
        logger.error("clspan: internal error; unfinished calls are cancelled", exc_info=error)
        self._unreported[error] = None
        affected = [operation for operation, bug in self.unfinished.items() if not bug]
        for operation in affected:
            self.unfinished[operation] = error
            self.loop.call_soon(self.cancel, operation)  # not from within the code that failed

        def check_ended() -> None:
            if any(operation in self.unfinished for operation in affected):
                self.fail_all(error)

        asyncio.get_running_loop().call_later(2 * CANCEL_SECONDS, check_ended)

    def fail_all(self, error: BaseException) -> None:
        """Fails every operation from now on, since some may never end."""
        self.failure = error
        for operation in self.unfinished:
            operation.conclude(None, error)

    def _check_prerequisites(self, operation: Operation) -> None:
        """Gives the operation its place in the order, or looks again when the next event moves."""
        if operation not in self._unordered:  # it was cancelled meanwhile
            return
        for event, state in operation.prerequisites:
            if not event.has_reached(state):
                look_again = partial(self.loop.post, self._check_prerequisites, operation)
                return event.listen(look_again, state)
            if event.error and state >= COMPLETE:
                return self._fail_with((operation, event))
        self._put_in_order(operation)

    def _fail_with(self, pair: tuple[Operation, Event]) -> None:
        """Fails an operation that still waits for prerequisites, if this one of them has failed."""
        operation, event = pair
        if event.error and operation in self._unordered:
            operation.clear()  # it was never in the order, so its buffers stay as they are
            self._fail_waiting(operation, event.error)

    def _put_in_order(self, operation: Operation) -> None:
        del self._unordered[operation]
        operation.follow(self._order.add(operation))
        self.loop.call_soon(self._advance, operation)

    def _defer(self, earlier: Sequence[Operation], call: Callable[[Any], None], item: Any) -> bool:
        """If one of these is not yet issued, has `call(item)` made when it is, and returns True."""
        for other in reversed(earlier):
            if not other.is_issued:
                self._blocked.setdefault(other, []).append((call, item))
                return True
        return False

    def _advance(self, operation: Operation) -> None:
        """Starts an operation if its turn has come, and otherwise arranges to try again."""
        # Even a cancelled operation keeps its place, or later ones could overtake earlier.
        if self._defer(operation.after, self._advance, operation):
            return
        is_stopping = self.loop.is_stopping
        if not is_stopping and (pause := self._journal.admit(operation)):
            return pause.when_done(partial(self.loop.call_soon, self._advance, operation))
        operation.start(self._note_issued)
        if operation.is_cancelled or is_stopping:
            return self._end(operation, None, self._cancellation(operation))
        try:
            outcome = operation.repeat(operation) if operation.repeat else None
        except BaseException as error:  # the user's `devices=` may raise anything
            return self._end(operation, None, error)
        if outcome:
            self._running[operation] = outcome
            operation.issue()
            outcome.when_done(partial(self._end_with, operation, outcome))
        else:
            self._running[operation] = asyncio.create_task(self._perform(operation))

    async def _perform(self, operation: Operation) -> None:
        task, loop = asyncio.current_task(), asyncio.get_running_loop()
        assert task and operation.body
        try:
            if operation.is_cancelled:
                raise asyncio.CancelledError
            operation.set_interrupt(task.cancel)
            value = await operation.body(operation)
        except asyncio.CancelledError:
            call_guarded(self._end, operation, None, self._cancellation(operation))
        except BaseException as error:  # even GeneratorExit, which `devices=` may raise too
            if not loop.is_closed():
                call_guarded(self._end, operation, None, error)
        else:
            call_guarded(self._end, operation, value, None)

    def _note_issued(self, operation: Operation) -> None:
        self._journal.record(operation)
        for call, item in self._blocked.pop(operation, ()):
            self.loop.call_soon(call, item)

    def _end_with(self, operation: Operation, outcome: Outcome) -> None:
        operation.note_work_ended(outcome.ended_at)
        self._end(operation, None, outcome.error)

    def _end(self, operation: Operation, value: Any, error: BaseException | None) -> None:
        """Ends an operation whose work has stopped, unless a recovery may yet make it succeed."""
        self._running.pop(operation, None)
        if error and not (error := self._handle_failure(operation, error)):
            return
        operation.issue()
        self._journal.leave(operation, error)
        self._order.remove(operation)
        if not error:
            self._history.add(operation)
        if not operation.queued:
            for buffer in (*operation.reads, *operation.writes):
                if buffer.home is not None:
                    buffer.give_back()
        operation.clear()
        operation.conclude(value, self.unfinished.pop(operation) or error)

    def _handle_failure(self, operation: Operation, error: BaseException) -> BaseException | None:
        """Returns the error to end with, or None if the operation now waits for a recovery."""
        if operation.is_cancelled or self.loop.is_stopping:
            error = self._cancellation(operation) if is_loss(error) else error
        elif isinstance(result := self._journal.recover(operation, error), Outcome):
            operation.set_interrupt(None)
            if operation.is_issued:  # the replay runs it
                result.when_done(partial(self._end_with, operation, result))
            else:
                result.when_done(partial(self.loop.call_soon, self._advance, operation))
            return None
        else:
            error = result
        if not operation.is_issued:
            if operation.queued:
                operation.spoil(error)
            else:
                operation.drop_entry()
        if not operation.is_cancelled:
            self._keep_for_finish(operation, error)
        return error

    def _keep_for_finish(self, operation: Operation, error: BaseException) -> None:
        if operation.queued and not vars(error).get("_reported"):
            self._unreported[error] = None

    def _give_up(self, before: float, error: ClusterError) -> None:
        """Fails the operations that have waited since `before` for a recovery that has no node."""
        for operation in list(self.unfinished):
            is_waiting = not (operation in self._running or operation in self._unordered)
            if is_waiting and not operation.done and operation.times[SUBMITTED] < before:
                self._fail_waiting(operation, error)

    def _fail_waiting(self, operation: Operation, error: BaseException) -> None:
        operation.cancel()
        self._keep_for_finish(operation, error)
        self._abandon(operation, error)

    def _abandon(self, operation: Operation, error: BaseException) -> None:
        """Fails an operation that is not running. Its buffers get the error when its turn comes."""
        self._journal.cancel_replay(operation, error)
        if operation in self._unordered:
            self._put_in_order(operation)
        operation.conclude(None, error)

    def _cancellation(self, operation: Operation) -> BaseException:
        """The error that a cancelled operation ends with."""
        if known := operation.error or self.unfinished.get(operation):
            return known
        cause = "the cluster was closed" if self.loop.is_stopping else "it was interrupted"
        error = Cancelled(f"{operation.tally.label or 'the call'} was cancelled: {cause}")
        mark_reported(error)  # whoever cancelled it knows
        return error
