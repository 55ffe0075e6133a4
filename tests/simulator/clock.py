"""An event loop whose time jumps to the next timer, so that waiting takes none."""

import asyncio
import selectors
import time
from unittest import mock


class Hang(Exception):
    """The simulation did not end by its time limit, or had nothing left to wait for."""


class Clock(selectors.SelectSelector):
    """Stands in for the loop's selector: where that would sleep, this adds to the time."""

    def __init__(self, limit):
        super().__init__()
        self.now, self._limit = 0.0, limit

    def select(self, timeout=None):
        if timeout is None or self.now > self._limit:
            self._limit = float("inf")  # so that what is still running can be cancelled
            raise Hang(f"at {self.now:.1f} s")
        self.now += timeout
        return []


def simulate(work, limit=3600):
    """Runs the coroutine that `work` makes, with the `time` module's clocks replaced."""
    clock = Clock(limit)
    loop, bugs = asyncio.SelectorEventLoop(clock), []
    loop.set_exception_handler(lambda _, context: bugs.append(context))
    with mock.patch.multiple(time, monotonic=lambda: clock.now, perf_counter=lambda: clock.now):
        try:
            result = loop.run_until_complete(work())
        finally:
            while tasks := asyncio.all_tasks(loop):
                for task in tasks:
                    task.cancel()
                loop.run_until_complete(asyncio.wait(tasks))
            loop.close()
    assert not bugs, bugs
    return result


class Processor:
    """Does one thing at a time, in the order in which they were asked for."""

    def __init__(self):
        self.busy_seconds = self._free_at = 0.0

    async def spend(self, seconds):
        now = time.monotonic()
        self.busy_seconds += seconds
        self._free_at = max(self._free_at, now) + seconds
        await asyncio.sleep(self._free_at - now)
