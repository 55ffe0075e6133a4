"""Users' calls that run in other threads."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

T = TypeVar("T")

_THREADS = 32


class Submissions:
    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(_THREADS, "clspan submit")
        # Each ends after its call's callbacks. The value says whether another of them made it.
        self._turns: weakref.WeakKeyDictionary[Future[None], bool] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()
        self._per_thread = threading.local()

    def submit(self, call: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()

        def run() -> None:
            self._per_thread.is_ours = True
            if future.set_running_or_notify_cancel():
                try:
                    value = call()
                except BaseException as error:
                    future.set_exception(error)
                else:
                    future.set_result(value)

        with self._lock:
            turn = self._executor.submit(run)
            self._turns[turn] = self._is_nested()
        turn.add_done_callback(lambda turn: turn.cancelled() and future.cancel())
        return future

    def wait(self) -> None:
        """For the calls so far, and for whatever they and their callbacks submit."""
        if self._is_nested():  # it would wait for itself
            return
        with self._lock:
            turns = list(self._turns)
        while turns:
            wait(turns)
            with self._lock:
                turns = [turn for turn, nested in self._turns.items() if nested and not turn.done()]

    def shut_down(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)

    def _is_nested(self) -> bool:
        return hasattr(self._per_thread, "is_ours")
