"""What a terminal shows while the caller waits for queued work."""

import asyncio
import io
import re
import sys

import pytest

from master.display import progress
from master.runtime.context import Context
from master.runtime.fleet import Scope
from master.runtime.memory.buffer import Buffer
from master.runtime.queue import backlog, engine
from master.runtime.queue.operation import Operation


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def queue(monkeypatch):
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    monkeypatch.setattr(backlog, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(engine, "_QUEUE_DEPTH", 8)
    context = Context.start(Scope(bool, False, None, 30), progress.Progress)
    yield context.engine
    context.engine.shut_down(context.fleet.close)
    context.engine.join()


def run_loop(queue, monkeypatch, count, awaited, finish):
    """Each step in `awaited` lasts until its pattern shows, so no timing matters."""
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    x, numbers = Buffer(1), iter(range(count))

    async def step(_):
        pattern = awaited.get(next(numbers), "")
        while not re.search(pattern, terminal.getvalue()):
            await asyncio.sleep(0.01)

    for _ in range(count):
        queue.submit(Operation(step, "step", [x], [x], queued=True))
    if finish:
        queue.finish()
    else:
        queue.call(lambda _: asyncio.sleep(0), label="read", reads=[x])
    assert not terminal.getvalue().rstrip("\r").rpartition("\r")[2].strip(), "it is not erased"
    return terminal.getvalue()


@pytest.mark.parametrize("finish", [False, True])
def test_one_long_launch_shows_the_time_so_far(queue, monkeypatch, finish):
    assert "%" not in run_loop(queue, monkeypatch, 1, {0: r"step: \d\d:\d\d elapsed"}, finish)


@pytest.mark.parametrize("finish", [False, True])
def test_a_wait_counts_the_launches_before_it(queue, monkeypatch, finish):
    awaited = {0: "0 of 4 done", 3: r"step: +75%\|.*, 3 of 4 done"}
    run_loop(queue, monkeypatch, 4, awaited, finish)


def test_a_loop_that_is_held_back_keeps_one_count(queue, monkeypatch):
    awaited = {0: "step: .* 0 done, 8 queued", 2: "2 done, 6 queued", 8: "8 of 10 done"}
    run_loop(queue, monkeypatch, 10, awaited, finish=True)
