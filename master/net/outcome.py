"""Waiting, within the event loop."""

from __future__ import annotations

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeVar

T = TypeVar("T")


def report_bug(error: Exception) -> None:
    """Passes an error that has no caller to the loop's handler, which raises it in users' calls."""
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        raise error from None
    loop.call_exception_handler({"message": "a bug in clspan", "exception": error})


def call_guarded(callback: Callable[..., object], *arguments: Any) -> None:
    """Calls another part's callback, whose bug must not stop what the caller has yet to do."""
    try:
        callback(*arguments)
    except Exception as error:
        report_bug(error)


def spawn(work: Coroutine[Any, Any, T], running: set[asyncio.Future[T]]) -> asyncio.Future[T]:
    """Starts a task whose error nobody waits for. It is in `running` until it ends."""

    def note_end(task: asyncio.Future[T]) -> None:
        running.discard(task)
        if not task.cancelled() and isinstance(error := task.exception(), Exception):
            report_bug(error)

    task = asyncio.ensure_future(work)
    running.add(task)  # the loop holds it only weakly
    task.add_done_callback(note_end)
    return task


class Outcome:
    """A future that many may wait for: cancelling a waiter does not cancel it."""

    __slots__ = ("_callbacks", "done", "ended_at", "error", "label", "ticket", "value")

    def __init__(self, ticket: int = 0, label: str = "") -> None:
        self.ticket = ticket
        self.label = label
        self.done = False
        self.ended_at = 0.0  # by perf_counter; it may be set before settling
        self.value: Any = None
        self.error: BaseException | None = None
        self._callbacks: list[Callable[[], object]] = []

    def settle(self, value: Any = None, error: BaseException | None = None) -> None:
        if not self.done:
            self.done, self.value, self.error = True, value, error
            self.ended_at = self.ended_at or time.perf_counter()
            for callback in self._callbacks:
                call_guarded(callback)
            self._callbacks.clear()

    def when_done(self, callback: Callable[[], object]) -> None:
        if self.done:
            callback()
        else:
            self._callbacks.append(callback)

    async def settled(self, timeout: float | None = None) -> None:
        if self.done:
            return
        loop = asyncio.get_running_loop()
        waiter = loop.create_future()

        def wake() -> None:
            if not waiter.done():
                waiter.set_result(None)

        self._callbacks.append(wake)
        timer = None if timeout is None else loop.call_later(timeout, wake)
        try:
            await waiter
        finally:
            if timer:
                timer.cancel()
            if not self.done:
                self._callbacks.remove(wake)

    async def result(self) -> Any:
        await self.settled()
        if self.error:
            raise self.error
        return self.value

    async def settled_despite_cancel(self, on_cancel: Callable[[], object]) -> bool:
        """Waits to the end in any case. Returns whether the waiter was cancelled meanwhile."""
        cancelled = False
        while not self.done:
            try:
                await self.settled()
            except asyncio.CancelledError:
                cancelled = True
                on_cancel()
        return cancelled


class Signal:
    """Wakes whoever waits for something to change."""

    def __init__(self) -> None:
        self._next: Outcome | None = None

    def notify(self) -> None:
        if self._next:
            waiting, self._next = self._next, None
            waiting.settle()

    async def wait(self, timeout: float | None = None) -> None:
        self._next = self._next or Outcome()
        await self._next.settled(timeout)


def start_thread(function: Callable[[], object]) -> Outcome:
    """Daemon threads rather than an executor, which refuses work once the main thread has ended."""
    loop, outcome = asyncio.get_running_loop(), Outcome()
    pending = [function]  # so that the thread lets go of its memory before it is seen to end

    def run() -> None:
        value = failure = None
        try:
            value = pending.pop()()
        except Exception as error:
            failure = error
        with contextlib.suppress(RuntimeError):  # the loop is closed
            loop.call_soon_threadsafe(outcome.settle, value, failure)

    threading.Thread(target=run, name="clspan helper", daemon=True).start()
    return outcome


async def in_thread(function: Callable[[], T], on_cancel: Callable[[], object] = bool) -> T:
    """Even when cancelled, returns only after the thread is done with the memory it uses."""
    outcome = start_thread(function)
    if await outcome.settled_despite_cancel(on_cancel):
        raise asyncio.CancelledError
    value: T = await outcome.result()
    return value


async def together(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like `gather`, but the first error cancels the others, and none outlives the call."""
    listed = list(coroutines)
    if len(listed) <= 1:
        return [await listed[0]] if listed else []
    tasks = [asyncio.ensure_future(coroutine) for coroutine in listed]
    ended = Outcome()
    errors: list[BaseException] = []

    def cancel_all() -> None:
        for task in tasks:
            task.cancel()

    def note_end(task: asyncio.Future[T]) -> None:
        running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            errors.append(error)
            if len(errors) == 1:
                cancel_all()
        if not running:
            ended.settle()

    running: set[asyncio.Future[T]] = set(tasks)
    for task in tasks:
        task.add_done_callback(note_end)
    if await ended.settled_despite_cancel(cancel_all):
        raise asyncio.CancelledError
    if errors:
        raise errors[0]
    return [task.result() for task in tasks]
