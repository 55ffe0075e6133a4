"""Events, the order of operations, and what a long stream of them leaves behind."""

import asyncio
import contextlib
import gc
import os
import signal
import threading
import weakref

import numpy as np
import pytest
from farm import cut
from numpy.testing import assert_array_equal
from services import wait_until

from master import Cluster, ClusterError
from master.display.progress import Progress
from master.net.outcome import Outcome
from master.ops import transfers
from master.plan.regions import Region
from master.runtime.context import Context
from master.runtime.fleet import Scope
from master.runtime.queue import engine, loop
from master.runtime.queue.event import COMPLETE, FAILED, QUEUED, RUNNING, SUBMITTED, UserEvent
from master.runtime.queue.operation import Operation
from master.runtime.queue.submissions import Submissions
from master.runtime.recovery import journal
from master.runtime.recovery.durable import DurableBuffer
from master.runtime.recovery.entries import Computation

PATIENCE = 30  # seconds, which only a hang uses up
SOURCE = "kernel void bump(global int *x) { x[get_global_id(0)] += 1; }"


@contextlib.contextmanager
def runtime(timeout=PATIENCE):
    context = Context.start(Scope(lambda _: True, False, None, timeout), Progress)
    try:
        yield context
    finally:
        context.engine.shut_down(context.fleet.close)
        context.engine.join()


@pytest.fixture
def context():
    """A runtime with no nodes."""
    with runtime() as context:
        yield context


def queue(context, action=bool, *waits, **buffers):
    """Queues an operation that calls `action`, after some (event, state) pairs."""

    async def body(_):
        action()

    operation = Operation(body, "test", queued=True, **buffers)
    for wait in waits:
        operation.wait_for(*wait)
    context.engine.submit(operation)
    return operation


def flush(context):
    """Returns once the loop has taken in all that was submitted."""
    context.engine.call(lambda _: asyncio.sleep(0))


def test_an_event_passes_through_its_states(context):
    gate, outcomes, x, seen = UserEvent(), [Outcome(), Outcome()], DurableBuffer(4), []
    context.engine.submit(Operation(lambda _: outcomes[0].settled(), writes=[x], queued=True))
    operation = Operation(lambda _: outcomes[1].settled(), reads=[x], queued=True)
    operation.wait_for(gate)
    for state in SUBMITTED, RUNNING, COMPLETE:
        operation.add_callback(lambda event: seen.append(event.state), state)
    context.engine.submit(operation)
    flush(context)
    assert operation.state is QUEUED
    assert not operation.wait(0.01)
    gate.end()
    for count, outcome in enumerate(outcomes, 1):
        wait_until(lambda count=count: len(seen) == count)
        context.engine._loop.post(outcome.settle, None)
    wait_until(lambda: len(seen) == 3)
    assert seen == [SUBMITTED, RUNNING, COMPLETE]
    assert len(set(operation.times)) == 4
    assert operation.times == sorted(operation.times)
    with pytest.raises(ValueError, match="already"):
        gate.end()


def test_each_callback_runs_once_whenever_it_is_added(context):
    calls, operations = [], [Operation(lambda _: asyncio.sleep(0), queued=True) for _ in range(300)]

    def add():
        for operation in operations:
            operation.add_callback(calls.append)

    threads = [threading.Thread(target=add) for _ in range(3)]
    add()
    for thread in threads:
        thread.start()
    for operation in operations:
        context.engine.submit(operation)
    for thread in threads:
        thread.join()
    context.engine.finish()
    add()
    last = threading.Event()
    operations[0].add_callback(lambda _: last.set())
    assert last.wait(PATIENCE)
    assert sorted(calls, key=id) == sorted(5 * operations, key=id)


def test_listening_runs_no_listener_but_ones_own():
    """That of `finish` is safe only in the loop's thread."""
    event, threads = UserEvent(), []
    other = threading.Thread(target=event.listen, args=(bool,))
    event.listen(lambda: (other.start(), other.join()))
    event.listen(lambda: threads.append(threading.current_thread()))
    event.end()
    assert threads == [threading.current_thread()]


def test_a_callback_may_raise_block_or_submit(context, caplog):
    unblock, values = threading.Event(), []

    def leave(_):
        raise SystemExit

    operation = queue(context, lambda: 1 / 0)
    operation.add_callback(leave)
    operation.add_callback(lambda _: unblock.wait(PATIENCE))
    operation.add_callback(
        lambda _: values.append(context.engine.call(lambda _: asyncio.sleep(0, 7)))
    )
    with pytest.raises(ZeroDivisionError):
        context.engine.finish()
    assert operation.state is FAILED
    assert queue(context).wait(PATIENCE)
    assert not values
    unblock.set()
    wait_until(lambda: values == [7])
    assert "callback raised" in caplog.text


def test_an_operation_that_awaits_an_event_holds_up_only_its_followers(context, monkeypatch):
    monkeypatch.setattr(engine, "_QUEUE_DEPTH", 4)
    gate, x, done = UserEvent(), DurableBuffer(4), []
    last = queue(context, lambda: done.append((0, x.is_freed)), (gate,), writes=[x])
    for n in range(1, 10):
        last = queue(
            context, lambda n=n: done.append((n, x.is_freed)), (last, SUBMITTED), writes=[x]
        )
    assert queue(context, lambda: done.append("unrelated"), writes=[x]).wait(PATIENCE)
    context.engine.release(x)
    flush(context)
    gate.end()
    context.engine.finish()
    assert done == ["unrelated", *((n, False) for n in range(10))]
    wait_until(lambda: x.is_freed)


def test_a_failed_event_fails_those_that_need_it_complete(context):
    gate, x, done = UserEvent(), DurableBuffer(4), []
    first = queue(context, lambda: done.append("first"), (gate,), writes=[x])
    second = queue(context, lambda: done.append("second"), (first,))
    queue(context, lambda: done.append("only ordered"), (first, SUBMITTED))
    gate.end(error := ClusterError("no input"))
    with pytest.raises(ClusterError, match="no input"):
        context.engine.finish()
    assert first.error is second.error is error
    assert done == ["only ordered"]
    assert x.version == 0
    assert not x.errors()


def test_waiting_for_an_event_is_ended_by_closing_but_not_by_an_outage():
    with runtime(timeout=0) as context:
        gate, x, y, stuck = UserEvent(), DurableBuffer(4), DurableBuffer(4), Outcome()
        waiting = queue(context, bool, (gate,), writes=[x])
        context.engine.submit(Operation(lambda _: stuck.settled(), writes=[y], queued=True))
        assert queue(context, reads=[y]).wait(PATIENCE)  # the outage has been noticed
        assert not waiting.done
    assert "closed" in str(waiting.error)
    gate.end()


@pytest.mark.slow
def test_waiting_for_an_event_holds_up_no_checkpoint_or_recovery(services, monkeypatch):
    monkeypatch.setattr(journal, "_ENTRIES", 8)
    with Cluster([services[0].address]) as cluster:
        context, bump, gate = cluster._context, cluster.program(SOURCE).bump, UserEvent()
        x, y = cluster.zeros(8, np.int32), cluster.zeros(8, np.int32)
        copy = transfers.copy(x, Region.span(0, 32), y, Region.span(0, 32))
        copy.wait_for(gate)
        context.engine.submit(copy)
        try:
            for _ in range(12):
                bump((8,), (1,), x).wait()
            assert x._buffer.base is not None
            cut(cluster, "a")
            assert_array_equal(x, 12)
            assert_array_equal(y, 0)
        finally:
            gate.end()
        assert copy.wait(PATIENCE)
        cut(cluster, "a")
        assert_array_equal(y, 12)


class Step(Computation):
    """Logged work that is issued at once, and ends in the loop's next turn."""

    def __init__(self, context, reads, writes, bursts):
        super().__init__("step", reads, writes, context.scope)
        self._bursts = bursts

    async def run(self, operation, scope):
        raise AssertionError("nothing is lost")

    def repeat(self, _):
        if not self._bursts or self._bursts[-1][1].done:
            self._bursts.append([0, Outcome()])
            asyncio.get_running_loop().call_soon(self._bursts[-1][1].settle)
        self._bursts[-1][0] += 1
        return self._bursts[-1][1]


def step(context, source, target, bursts):
    entry = Step(context, [source], [target], bursts)
    operation = Operation(None, "", [source], [target], True, entry=entry, repeat=entry.repeat)
    context.engine.submit(operation)
    return operation


def test_a_backlog_is_issued_in_bursts(context):
    x, bursts, stuck = DurableBuffer(4), [], Outcome()
    context.engine.submit(Operation(lambda _: stuck.settled(), writes=[x], queued=True))
    for _ in range(320):
        step(context, x, x, bursts)
    context.engine._loop.post(stuck.settle, None)
    context.engine.finish()
    assert sum(size for size, _ in bursts) == 320
    assert len(bursts) <= 24


def test_one_long_operation_does_not_lift_the_limit_on_a_backlog(context, monkeypatch):
    monkeypatch.setattr(engine, "_QUEUE_DEPTH", 8)
    context.engine.submit(Operation(lambda _: Outcome().settled(), queued=True))
    operations = []
    for _ in range(100):
        operations.append(weakref.ref(queue(context)))
        assert sum(not each.done for ref in operations if (each := ref())) <= 8
    flush(context)
    assert sum(each() is not None for each in operations) <= 8


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_cannot_wait_for_its_parents_work(context):
    run = context.submit(Operation(lambda _: Outcome().settled(), queued=True))
    submissions, gate = Submissions(), threading.Event()
    submissions.submit(lambda: gate.wait(PATIENCE))
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(PATIENCE)
            submissions.wait()
            run.wait()
        except ClusterError as error:
            os._exit("across fork" not in str(error))
        finally:
            os._exit(1)
    gate.set()
    assert os.waitpid(child, 0)[1] == 0


def test_independent_work_and_waits_do_not_wait_for_the_poll(context, monkeypatch):
    monkeypatch.setattr(loop, "_POLL_SECONDS", 10 * PATIENCE)
    x, y = DurableBuffer(4), DurableBuffer(4)
    context.engine.release(DurableBuffer(4))
    wait_until(lambda: context.engine._loop._is_polling)
    assert step(context, y, y, []).wait(PATIENCE)
    never = Outcome()
    context.engine.submit(Operation(None, writes=[x], queued=True, repeat=lambda _: never))
    flush(context)
    follower = step(context, x, x, [])
    assert not follower.wait(0.02)
    context.engine.wait(follower)


def test_a_chain_that_frees_its_arrays_leaves_no_garbage_and_a_short_log(context):
    def chain():
        source = DurableBuffer(4)
        for _ in range(3000):
            step(context, source, target := DurableBuffer(4), [])
            context.engine.release(source)
            source = target
        context.engine.finish()
        assert sum(log.size for log in context.journal._logs) < 5 * journal._ENTRIES
        context.engine.release(source)
        wait_until(lambda: not context.journal._logs)
        flush(context)

    chain()
    gc.collect()
    gc.disable()
    gc.freeze()  # what earlier tests left may become garbage meanwhile, as their threads end
    try:
        before = len(gc.get_objects())
        chain()
        assert len(gc.get_objects()) - before < 100
        assert gc.collect() < 100
    finally:
        gc.unfreeze()
        gc.enable()
