"""Runs the calls that users pass to `Cluster.submit`, in a pool of threads."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

T = TypeVar("T")

_THREADS = 32


class Submissions:
    """A thread pool that can wait for its calls, their callbacks, and what those submit."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(_THREADS, "clspan submit")
        # Each ends after its call's callbacks. The value says whether another of them made it.
        self._tasks: weakref.WeakKeyDictionary[Future[None], bool] = weakref.WeakKeyDictionary()
        self._lock, self._process = threading.Lock(), os.getpid()
        self._per_thread = threading.local()

    def submit(self, call: Callable[[], T]) -> Future[T]:
        """Starts a call in another thread."""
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
            task = self._executor.submit(run)
            self._tasks[task] = self._is_nested()
        task.add_done_callback(lambda task: task.cancelled() and future.cancel())
        return future

    def wait(self) -> None:
        """Waits for the calls so far, and for whatever they and their callbacks submit."""
        if self._is_nested() or os.getpid() != self._process:  # it would wait for ever
            return
        with self._lock:
            tasks = list(self._tasks)
        while tasks:
            wait(tasks)
            with self._lock:
                tasks = [task for task, nested in self._tasks.items() if nested and not task.done()]

    def shut_down(self) -> None:
        """Cancels the calls that have not started."""
        self._executor.shutdown(wait=False, cancel_futures=True)

    def _is_nested(self) -> bool:
        return hasattr(self._per_thread, "is_ours")
