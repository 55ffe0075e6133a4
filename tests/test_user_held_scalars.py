"""A 0-d cluster array serves as a kernel's scalar, and the caller never waits for its value."""

import asyncio
import contextlib

import numpy as np
import pytest
from farm import cut
from numpy.testing import assert_array_equal
from reference import is_split
from services import Service, wait_until
from tracing import QUICK_DRIVER

from master import Cluster, KernelError
from master.runtime.execute import repeats
from master.runtime.execute.dispatch import Dispatch
from master.runtime.queue.event import UserEvent
from master.runtime.queue.operation import Operation

N = 256
SOURCE = """
#define I get_global_id(0)
typedef struct { int a; float b; } Pair;
kernel void count(global int *t) { *t += 1; }
kernel void add(global float *x, float a) { if (a > 0) x[I] += a; }
kernel void mix(global int *x, int a) { x[I] = 3 * x[I] + a; }
kernel void shift(global int *to, global const int *from, int by) { to[I] += from[I + by]; }
kernel void zoom(global int *to, global const int *from, float by) { to[I] = from[(int)(I * by)]; }
kernel void others(global float *x, float2 z, Pair p) { x[I] = z.x + z.y + p.a + p.b; }
"""
RAMP = np.arange(2 * N, dtype=np.int32)


@pytest.fixture(
    scope="module", params=["shared memory", pytest.param("own", marks=pytest.mark.slow)]
)
def cluster(request):
    is_own = request.param == "own"
    environments = QUICK_DRIVER, request.getfixturevalue("oclgrind_environment") if is_own else None
    with contextlib.ExitStack() as stack:
        services = [
            stack.enter_context(Service("--name", name, environment=each or QUICK_DRIVER))
            for name, each in zip("ab", environments)
        ]
        addresses = [each.address for each in services]
        yield stack.enter_context(Cluster(addresses, min_nodes=2, split="always"))


@pytest.fixture(scope="module")
def program(cluster):
    return cluster.program(SOURCE)


@pytest.fixture
def plans(monkeypatch):
    monkeypatch.setattr(repeats, "_SECONDS_PER_DEVICE", 1e6)
    plan, made = Dispatch._plan, []
    monkeypatch.setattr(Dispatch, "_plan", lambda self: made.append(None) or plan(self))
    return made


def count_and_use(cluster, program, steps, between=lambda step: None):
    """Each launch must see the counter as it is at that point of the loop."""
    t, ramp = cluster.array(np.int32(0)), cluster.array(RAMP)
    x, y = cluster.zeros(N, np.int32), cluster.zeros(N, np.int32)
    twin = np.zeros(N, np.int32)
    for step in range(1, steps + 1):
        program.count((1,), None, t)
        mixed, shifted = program.mix((N,), (8,), x, t), program.shift((N,), (8,), y, ramp, t)
        twin = 3 * twin + np.int32(step)
        between(step)
    t.free()
    assert_array_equal(x.get(), twin)
    assert_array_equal(y.get(), steps * RAMP[:N] + steps * (steps + 1) // 2)
    return mixed, shifted


def test_only_a_value_that_bears_on_an_index_is_fetched(cluster, program):
    mixed, shifted = count_and_use(cluster, program, 6)
    assert is_split(mixed) and is_split(shifted)
    assert (mixed.bytes_received, shifted.bytes_received) == (0, 4)


def test_a_new_value_needs_no_new_plan(cluster, program, plans):
    x = cluster.zeros(N, np.float32)
    for step in range(30):
        if step == 10:
            cluster.finish()
            plans.clear()
        run = program.add((N,), (8,), x, cluster.array(np.float32(step)))
    assert_array_equal(x.get(), sum(range(30)))
    assert not plans and not run.bytes_received


def test_the_call_returns_before_the_value_is_known(cluster, program):
    t, y, gate = cluster.array(np.int32(3)), cluster.zeros(N, np.int32), UserEvent()
    ramp, engine = cluster.array(RAMP), cluster._context.engine

    async def hold(_):
        while not gate.done:
            await asyncio.sleep(0.01)

    engine.submit(Operation(hold, writes=[t._buffer], queued=True))
    program.shift((N,), (8,), y, ramp, t)
    program.mix((N,), (8,), y, t)
    gate.end()
    t.set(100)
    assert_array_equal(y.get(), 3 * (RAMP[:N] + 3) + 3)


def test_numbers_and_arrays_can_alternate_and_share_bytes(cluster, program):
    x, twin = cluster.array(RAMP), RAMP.copy()
    for step in range(6):
        last = x._view(4 * (2 * N - 1), (), np.int32)
        program.mix((2 * N,), (8,), x, last if step % 2 else step)
        twin = 3 * twin + (twin[-1] if step % 2 else step)
    program.mix((2 * N,), (8,), on_master := twin.copy(), last)
    assert_array_equal(x.get(), twin)
    assert_array_equal(on_master, 3 * twin + twin[-1])


def test_an_index_may_come_from_a_float(cluster, program):
    y, arguments = np.zeros(N, np.int32), (RAMP, cluster.array(np.float64(0.5)))
    assert " B of 2.05 kB" in program.zoom.explain((N,), (8,), y, *arguments).buffers["from"]
    program.zoom((N,), (8,), y, *arguments)
    assert_array_equal(y, RAMP[:N] // 2)


def test_values_are_converted_as_scalars_are(cluster, program):
    x, y = cluster.zeros(N, np.float32), cluster.zeros(N, np.int32)
    for value in np.float64(0.5), np.float16(2), np.int64(4), np.True_:
        program.add((N,), (8,), x, cluster.array(value))
    for value in np.int64(-1), np.uint32(2**32 - 1), np.uint8(200):
        program.mix((N,), (8,), y, cluster.array(value))
    assert_array_equal(x.get(), 7.5)
    assert_array_equal(y.get(), 188)
    pair = cluster.array(np.array((4, 8), [("a", "i4"), ("b", "f4")]))
    program.others((N,), (8,), x, cluster.array(np.complex64(1 + 2j)), pair)
    assert_array_equal(x.get(), 15)


def test_what_does_not_suit_is_refused_at_the_call(cluster, program):
    x, freed = cluster.zeros(N, np.int32), cluster.zeros((), np.int32)
    freed.free()
    for value, kind, text in [
        (cluster.array(np.float32(1)), TypeError, "it takes an integer, not float"),
        (cluster.zeros(1, np.int32), TypeError, r"not a cluster array of shape \(1,\)"),
        (freed, ValueError, "the array was freed"),
    ]:
        with pytest.raises(kind, match=rf"parameter a \(int\) of mix: .*{text}"):
            program.mix((N,), (8,), x, value)


def test_a_value_out_of_range_fails_its_launch(cluster, program):
    large, ramp = cluster.array(np.int64(1 << 40)), cluster.array(RAMP)
    for kernel, *others in (program.mix,), (program.shift, ramp):
        kernel((N,), (8,), x := cluster.zeros(N, np.int32), *others, large)
        with pytest.raises(
            ValueError, match=r"parameter \w+ \(int\): \d+ is out of range"
        ) as error:
            x.get()
        assert isinstance(error.value, KernelError)
        with pytest.raises(ValueError, match="out of range"):
            kernel((N,), (8,), np.zeros(N, np.int32), *others, large)
    assert large.get() == 1 << 40


@pytest.mark.parametrize("lost", "ab")
def test_a_replay_gives_each_launch_its_own_value(cluster, program, lost):
    def lose_a_node(step):
        if step == 5:
            cluster.finish()
        if step == 7:
            cut(cluster, lost)

    wait_until(lambda: len(cluster.nodes) == 2)
    count_and_use(cluster, program, 9, lose_a_node)
