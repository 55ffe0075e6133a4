"""Events: how far some work has got, and ways to wait for it from any thread."""

from __future__ import annotations

import enum
import functools
import logging
import os
import queue
import threading
from collections.abc import Callable
from time import perf_counter

logger = logging.getLogger("clspan")

POLL_SECONDS = 0.25  # on Windows, Ctrl-C cannot interrupt an endless wait


class EventState(enum.IntEnum):
    """The states of an event, in order. It ends in one of the last two."""

    QUEUED = 0  # not yet in the order of operations, perhaps because it waits for other events
    SUBMITTED = 1  # in the order, so conflicting operations that come later run after it
    RUNNING = 2  # being planned, sent or computed
    COMPLETE = 3
    FAILED = 4


QUEUED, SUBMITTED, RUNNING, COMPLETE, FAILED = EventState


class Event:
    """The state of some work. One thread moves it on, and any thread may watch it.

    It takes no lock, which Ctrl-C could leave held. Each step that threads share is atomic.
    """

    def __init__(self) -> None:
        self.times = [perf_counter()]  # when it reached each state so far, by that state's number
        self.done = False
        self.error: BaseException | None = None
        self._listeners: dict[Callable[[], object], EventState] = {}

    @property
    def state(self) -> EventState:
        if self.done:
            return FAILED if self.error else COMPLETE
        return min(EventState(len(self.times) - 1), RUNNING)

    def has_reached(self, state: EventState) -> bool:
        """Whether it is in that state or past it. One that has ended has passed them all."""
        return self.done or state < min(len(self.times), COMPLETE)

    def add_callback(
        self, callback: Callable[[Event], object], state: EventState = COMPLETE
    ) -> None:
        """Calls `callback(event)` once, when the event has reached `state` or failed.

        Callbacks run one at a time in a thread of their own, so a slow one delays only other
        callbacks. Their errors are logged.
        """
        self.listen(functools.partial(_callbacks(os.getpid()).put, (callback, self)), state)

    def listen(self, listener: Callable[[], object], state: EventState = COMPLETE) -> None:
        """Like `add_callback`, but runs in this thread or in the one that moves the event on.

        So it must not block or raise.
        """
        self._listeners[listener] = state
        self._call_if_due(listener, state)

    def wait(self, timeout: float = float("inf")) -> bool:
        """Blocks until it ends, or for `timeout` seconds. Returns whether it has ended."""
        if not self.done:
            deadline, ended = perf_counter() + timeout, threading.Lock()
            ended.acquire()
            self.listen(ended.release)
            while not self.done and (left := deadline - perf_counter()) > 0:
                ended.acquire(timeout=min(left, POLL_SECONDS))
            self._listeners.pop(ended.release, None)
        return self.done

    def _reach(self, state: EventState) -> None:
        """Moves on from the previous state, unless it has been there before."""
        if len(self.times) == state:
            self.times.append(perf_counter())
            if self._listeners:
                self._notify()

    def _end(self, error: BaseException | None, when: float = 0) -> None:
        """Completes or fails, now or at that time. The states that it skips get the same time."""
        self.error = error
        self.times += [max(when or perf_counter(), self.times[-1])] * (FAILED - len(self.times))
        self.done = True
        if self._listeners:
            self._notify()

    def _notify(self) -> None:
        for listener, state in self._listeners.copy().items():
            self._call_if_due(listener, state)

    def _call_if_due(self, listener: Callable[[], object], state: EventState) -> None:
        """Its own thread and the one that moves the event may both try. Only one pops it."""
        if self.has_reached(state) and self._listeners.pop(listener, None) is not None:
            listener()


class UserEvent(Event):
    """An event that is ended from outside the runtime, by any thread."""

    def __init__(self) -> None:
        super().__init__()
        self._once = threading.Lock()
        self._reach(SUBMITTED)

    def end(self, error: BaseException | None = None) -> None:
        """Completes the event. Given an error, fails it and the operations that wait for it."""
        if not self._once.acquire(blocking=False):
            raise ValueError("the event has ended already")
        self._end(error)


@functools.cache
def _callbacks(process: int) -> queue.SimpleQueue[tuple[Callable[[Event], object], Event]]:
    """Starts the thread that runs callbacks, once in each process, and returns its queue."""
    calls: queue.SimpleQueue[tuple[Callable[[Event], object], Event]] = queue.SimpleQueue()

    def call(callback: Callable[[Event], object], event: Event) -> None:
        try:
            callback(event)
        except BaseException:
            logger.exception("clspan: an event's callback raised")

    def serve() -> None:
        while True:
            call(*calls.get())  # in a function, so that nothing is kept alive between calls

    threading.Thread(target=serve, name="clspan callbacks", daemon=True).start()
    return calls
