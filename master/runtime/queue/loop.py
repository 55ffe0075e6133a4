"""The thread whose event loop owns the runtime's state, and the calls that others post to it.

Other threads only post and wait, so neither Ctrl-C nor the garbage collector can catch that state
half changed.
"""

from __future__ import annotations

import asyncio
import contextlib
import selectors
import socket
import threading
import time
import traceback
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from ...errors import ClusterError
from ...net.outcome import report_bug

CANCEL_SECONDS = 5  # how long cancelled work may take to stop

_PACKAGE = __name__.partition(".")[0] + "."
_POLL_SECONDS = 0.001  # the longest that a call without haste lies in the inbox
_SELECT_SECONDS = 0.0002  # the longest that a busy loop leaves its sockets unread


class LoopOwner(Protocol):
    """What the loop needs from the part that runs in it."""

    def burst_size(self) -> int:
        """How many posted calls to make before the loop next sends and receives."""

    def note_bug(self, error: BaseException) -> None:
        """Takes an exception that clspan's own code raised, and that no caller waits for."""

    def fail_all(self, error: BaseException) -> None:
        """Fails all work from now on."""


class _Selector(selectors.DefaultSelector):
    """Does not look at the sockets between turns of the loop that follow closely on each other.

    Each look is a system call, and lets a busy caller take the GIL for milliseconds.
    """

    _next_look = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout == 0 and time.perf_counter() < self._next_look:
            return []
        ready = super().select(timeout)
        self._next_look = time.perf_counter() + _SELECT_SECONDS
        return ready


class LoopThread:
    """An asyncio loop in a daemon thread. Posted calls run in the order of their posting."""

    def __init__(self, owner: LoopOwner) -> None:
        self.is_stopping = False
        self._owner = owner
        self._loop = asyncio.SelectorEventLoop(_Selector())  # no other has add_reader on Windows
        self._loop.set_exception_handler(self._handle_exception)
        self._inbox: deque[tuple[Callable[[Any], object], Any]] = deque()
        self._is_awake = self._is_polling = self._should_poll = self._is_closed = False
        # Cheaper than `call_soon_threadsafe`, which reads its socket twice and makes a handle.
        self._wake_writer, self._wake_reader = socket.socketpair()
        self._loop.add_reader(self._wake_reader, self._on_wake)
        self._thread = threading.Thread(target=self._serve, name="clspan", daemon=True)
        self._thread.start()

    def post(
        self, function: Callable[[Any], object], argument: Any, can_wait: bool = False
    ) -> bool:
        """Has the loop call `function(argument)`. Returns False if it may be too late for that.

        It is safe in any thread, and in a finalizer. A call that `can_wait` may be left for a
        millisecond, so that a stream of them wakes the loop once and goes to the nodes together.
        """
        if not self._is_closed:
            self._inbox.append((function, argument))
            if not (can_wait and self._is_polling):
                self._should_poll = can_wait
                self.wake()
        return not self._is_closed

    def wake(self) -> None:
        """Has the loop make the posted calls now. That costs a system call, unless it is awake."""
        if self._inbox and not self._is_awake:
            try:
                self._is_awake = True
                self._wake_writer.send(b"\0")
            except BaseException:
                self._is_awake = False
                if not self._is_closed:
                    raise

    def call_soon(self, function: Callable[[Any], object], argument: Any) -> None:
        """Like `post`, for the loop's own thread."""
        self._inbox.append((function, argument))
        if not self._is_awake:
            self._is_awake = True
            self._loop.call_soon(self._run_burst)

    def stop(self, clean_up: Callable[[], Awaitable[None]]) -> None:
        """Has the loop run `clean_up`, cancel its other tasks, and end. Does not wait for that."""

        async def stop() -> None:
            try:
                await clean_up()
                if others := asyncio.all_tasks() - {asyncio.current_task()}:
                    for task in others:
                        task.cancel()
                    await asyncio.wait(others, timeout=CANCEL_SECONDS)
            finally:
                self._loop.stop()
                self._is_closed = True
                self._owner.fail_all(ClusterError("the cluster is closed"))
                while self._inbox:
                    self._run_burst()

        def start_stopping(_: None) -> None:
            self._stopping = self._loop.create_task(stop())

        self.is_stopping = True
        self.post(start_stopping, None)

    def join(self) -> None:
        """Waits for the thread to end, though not for ever."""
        if threading.current_thread() is not self._thread:
            self._thread.join(3 * CANCEL_SECONDS)

    def _serve(self) -> None:
        asyncio.set_event_loop(self._loop)
        with contextlib.closing(self._loop), self._wake_reader, self._wake_writer:
            while not self._is_closed:
                try:
                    self._loop.run_forever()
                except (KeyboardInterrupt, SystemExit) as error:  # raised by the user's `devices=`
                    self._owner.fail_all(error)

    def _on_wake(self) -> None:
        self._wake_reader.recv(4096)
        self._run_burst()

    def _run_burst(self) -> None:
        """Makes some posted calls. What they say to a node goes in one message, after them."""
        inbox, self._is_awake = self._inbox, True
        if self._should_poll and not self._is_polling:
            self._should_poll, self._is_polling = False, True
            self._loop.call_later(_POLL_SECONDS, self._poll)
        try:
            for _ in range(self._owner.burst_size()):
                if not inbox:
                    break
                function, argument = inbox.popleft()
                function(argument)
        except Exception as error:
            report_bug(error)
        finally:
            self._is_awake = False  # before the last look, or a new call could be missed
            if inbox:
                self._is_awake = True
                self._loop.call_soon(self._run_burst)

    def _poll(self) -> None:
        """Makes the calls that were left in the inbox. Polling goes on while there are some."""
        self._is_polling = False
        if self._inbox:
            self._should_poll = True
            if not self._is_awake:
                self._run_burst()

    def _handle_exception(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """Passes the bug of a callback or a task to the owner.

        Zeroconf's errors and those of discovery's tasks are only logged: strangers can cause them.
        """
        error = context.get("exception")
        frames = traceback.walk_tb(error and error.__traceback__)
        modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
        is_ours = any(module.startswith(_PACKAGE) for module in modules)
        if error and is_ours and "future" not in context and not self.is_stopping:
            self._owner.note_bug(error)
        else:
            loop.default_exception_handler(context)
