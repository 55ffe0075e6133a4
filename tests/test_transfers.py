"""Writes, reads, copies and fills of any bytes of a buffer, against NumPy."""

import contextlib
import gc
import os
import sys

import numpy as np
import pytest
from farm import SOURCE, Farm, cut, numbers, spread
from services import Service, wait_until
from twin_buffers import Buffer

from master import Cluster, ClusterError, KernelError
from master.ops import transfers
from master.ops.user.launch import LaunchJob
from master.plan.regions import Region
from master.plan.tasks import Local
from master.runtime.queue.event import UserEvent
from master.runtime.recovery import journal
from node import wire

MORE = """
kernel void scale(global uint *y, global const uint *x, constant uint *by, global uint *sum) {
    y[get_global_id(0)] = x[get_global_id(0)] * by[0];
    if (get_global_id(0) == 0) *sum += by[0];
}
kernel void set(global uint *x, uint value) { x[get_global_id(0)] = value; }
kernel void add_up(global uint *sum, global const uint *x) { atomic_add(sum, x[get_global_id(0)]); }
kernel void values(global uchar *out, global double4 *unused, char a, float2 b, local int *t) {
    t[0] = a + b.y;
    out[0] = t[0];
}
"""
LARGE = 1 << 21


def rows(random, limit, count, length):
    """So many rows with a random pitch, somewhere below `limit`."""
    pitch = (
        int(random.integers(length, min((limit - length) // max(count - 1, 1), limit) + 1))
        if count > 1
        else length
    )
    starts = random.integers(limit - (count - 1) * pitch - length + 1) + pitch * np.arange(count)
    return Region(np.stack([starts, starts + length], axis=1))


def work_at_random(cluster, seed, sizes, steps, disturb=lambda step: None):
    random, program = np.random.default_rng(seed), cluster.program(SOURCE)
    buffers, checks = [Buffer(cluster, size) for size in sizes], []

    def part_of(buffer):
        start = 128 * int(random.integers(len(buffer.twin) // 256))
        return (
            Buffer(cluster, len(buffer.twin) // 2, buffer, start)
            if random.random() < 0.3
            else buffer
        )

    for step in range(steps):
        disturb(step)
        action, (y, x) = random.integers(12), random.integers(len(buffers), size=2)
        target, source = part_of(buffers[y]), part_of(buffers[x])
        limit = min(len(target.twin), len(source.twin))
        a, b = (int(random.choice([1, 1, 3, 20])) for _ in "ab")
        unit = max(int(limit * random.random() ** 3) // (a * b), 1)
        region, origin = rows(random, limit, a, b * unit), rows(random, limit, b, a * unit)
        if random.random() < 0.25:
            region = origin = Region.span(0, limit)
        is_apart = not np.may_share_memory(target.twin, source.twin)
        if action < 2:
            target.write(region, step)
        elif action == 2:
            target.fill(random.bytes(random.choice([1, 3, 4, 16, 128])), region)
        elif action == 3:
            target.fill(bytes(4), region)
        elif action < 6:
            if y != x or not region.shifted(target.array._start) & origin.shifted(
                source.array._start
            ):
                target.copy_from(source, origin, region)
        elif action < 8:
            checks.append(source.read(origin))
        elif action < 11:
            count = (limit // 4 - 2) // 8 * 8
            if is_apart:
                program.spread((count,), (8,), target.array, source.array)
                spread(target.words[: count + 2], source.words[: count + 2])
            else:
                program.stir((count,), (8,), target.array, bytes(4))
                target.words[:count] = target.words[:count] * 5 + 1
        else:
            buffers[y] = Buffer(cluster, sizes[y])
            while checks:
                checks.pop()()
    for check in checks + [buffer.read() for buffer in buffers]:
        check()
    cluster.finish()


@pytest.fixture(scope="module")
def program(cluster):
    return cluster.program(SOURCE + MORE)


@pytest.fixture
def plans(monkeypatch):
    """The launches that are planned, and not repeated from a graph."""
    made, plan = [], LaunchJob.plan
    monkeypatch.setattr(LaunchJob, "plan", lambda job, *rest: made.append(job) or plan(job, *rest))
    return made


SEEDS = range(int(os.environ.get("CLSPAN_FAULT_SEEDS", "1")))
SIZES = [1003, 1003, 150_000, 150_000, LARGE + 2, LARGE + 2]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.slow
def test_random_operations(cluster, nodes, seed):
    work_at_random(cluster.on(*cluster.nodes[:nodes]), [nodes, seed], SIZES, 150)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("memory", ["1M", "3M"])
def test_random_operations_on_buffers_that_no_node_can_hold(start_service, memory, seed):
    services = [start_service("--memory", memory, "--threads", 1) for _ in range(3)]
    with Cluster([each.address for each in services], min_nodes=3) as cluster:
        work_at_random(cluster, seed, [1003, 150_000, *[2 * LARGE] * 2], 100)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_random_operations_on_devices_with_their_own_memory(oclgrind_environment, services, seed):
    with Service(environment=oclgrind_environment) as checked:  # noqa: SIM117
        with Cluster(
            [checked.address, services[0].address], min_nodes=2, split="always"
        ) as cluster:
            work_at_random(cluster, seed, [1003, 1003, 70_000, 70_000], 100)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_random_operations_while_nodes_are_lost(monkeypatch, seed):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(journal, "_ENTRIES", int(random.choice([16, 1024])))
    with contextlib.ExitStack() as stack:
        farm = Farm(stack, 3)
        cluster = stack.enter_context(farm.connect())

        def disturb(step):
            if step == 200:
                farm.kill(0)
            elif step == 120:
                farm.kill_workers(1)
            elif step % 35 == 34:
                cut(cluster, f"n{random.integers(3)}")

        work_at_random(cluster, seed, SIZES, 250, disturb)


@pytest.mark.slow
def test_new_bytes_wait_on_the_master_until_a_launch_needs_them(cluster, program):
    x = Buffer(cluster, LARGE)
    x.write()
    assert x.places == ["ndarray"]
    run = program.stir((LARGE // 4,), (8,), x.array, 0).wait()
    assert (run.bytes_sent, run.bytes_between_nodes) == (LARGE, 0)
    x.write(seed=1)
    assert x.places == ["a", "b"]
    assert not program.stir((LARGE // 4,), (8,), x.array, 0).wait().bytes_sent
    x.words[:] = x.words * 5 + 1
    x.read()()


def test_with_one_device_bytes_go_at_once(cluster):
    x = Buffer(cluster.on("a"), LARGE)
    x.write()
    assert x.places == ["a"]


def test_copies_and_fills_move_no_bytes(cluster, program):
    x, y, z = (Buffer(cluster, LARGE) for _ in range(3))
    made = [x.fill(b"abcd")]
    run = program.stir((LARGE // 4,), (8,), x.array, 0).wait()
    x.words[:] = x.words * 5 + 1
    made += y.copy_from(x), x.fill(b"xyz"), z.fill(bytes(16)), x.copy_from(y), y.fill(b"12")
    assert (x.places, y.places, z.places) == (["a", "b"], ["a", "b"], ["Pattern"])
    assert y.array._buffer.placement is x.array._buffer.placement
    for traffic in (each.tally.traffic for each in made):
        assert traffic.sent == traffic.received == traffic.between_nodes == 0
    assert not run.bytes_sent
    cut(cluster, "a")
    for each in x, y, z:
        each.read()()
    wait_until(lambda: len(cluster.nodes) == 2)


def test_a_rectangle_of_a_pattern_is_copied_as_a_pattern(cluster):
    x, y = Buffer(cluster, LARGE), Buffer(cluster, LARGE)
    x.fill(b"abcd")
    y.copy_from(x, Region.strided(1, 1003_000, 501, 1003), Region.strided(0, 600_000, 501, 600))
    assert set(y.places) == {"Pattern"}
    y.read()()


@pytest.mark.slow
@pytest.mark.parametrize("nodes", [1, 2])
def test_a_column_has_more_rows_than_a_message_could_list(cluster, nodes, monkeypatch):
    monkeypatch.setattr(wire, "MAX_MESSAGE", 12 << 20)
    cluster, count = cluster.on(*cluster.nodes[:nodes]), 1 << 19
    x, y = Buffer(cluster, 4 * count), Buffer(cluster, 4 * count)
    for each in x, y:
        cluster.program(SOURCE).stir((count,), (64,), each.array, 0)
        each.words[:] = 1
    x.write(Region.strided(1, 4 * count, 2, 4))
    y.copy_from(x, Region.strided(1, 4 * count, 1, 4), Region.strided(0, 2 * count, 1, 2))
    y.read(Region.strided(0, 4 * count, 3, 4))()


def test_a_few_bytes_in_a_long_buffer_take_little_room(cluster):
    x = Buffer(cluster, 1 << 27)
    for n in range(40):
        x.write(region := Region.span(n << 21, (n << 21) + 4), n)
    assert len(x.places) < 12
    assert sum(getattr(copy.place, "nbytes", 0) for copy in x.array._buffer.copies) == 160
    x.read(region | Region.span(0, 100))()


@pytest.mark.slow
def test_buffers_that_no_node_can_hold_stay_on_the_nodes(start_service):
    services = [start_service("--memory", "10M", "--threads", 1, "--name", name) for name in "abc"]
    with Cluster([each.address for each in services], min_nodes=3) as cluster:
        stir, (x, y) = cluster.program(SOURCE).stir, (Buffer(cluster, 11 << 20) for _ in "xy")
        x.write()
        for turn in range(3):
            run = stir((len(x.words),), (64,), x.array, 0).wait()
            x.words[:] = x.words * 5 + 1
            assert run.bytes_sent == (0 if turn else len(x.twin))
            y.copy_from(x)
            x.fill(b"abc", Region.span(turn, 10 << 20))
            assert set(x.places) == set(y.places) == {"a", "b", "c"}
        x.read()()
        y.read()()


def test_a_large_reduction_on_one_device_is_read_without_a_checkpoint(cluster):
    one = cluster.on("a")
    program, x, total = one.program(SOURCE + MORE), Buffer(one, 2 * LARGE), Buffer(one, 4)
    program.set((len(x.words),), (64,), x.array, 3)
    program.add_up((len(x.words),), (64,), total.array, x.array)
    total.words[0] = 3 * len(x.words)
    total.read()()
    assert x.array._buffer.unsaved == x.whole


@pytest.mark.parametrize("nodes", [1, 2])
def test_small_transfers_leave_a_loop_repeating(cluster, plans, nodes):
    view = cluster.on(*cluster.nodes[:nodes])
    scale = view.program(SOURCE + MORE).scale
    x, by, total, history = (Buffer(view, size) for size in (4096, 64, 4, 400))
    x.write()
    for step in range(100):
        if step == 20:
            plans.clear()
        by.write(Region.span(0, 4), step)
        total.fill(bytes(4))
        y = Buffer(view, 4096)
        scale((1024,), (8,), y.array, x.array, by.array, total.array)
        y.words[:], total.words[:] = x.words * by.words[0], by.words[0]
        history.copy_from(total, region=Region.span(4 * step, 4 * step + 4))
        x.copy_from(y)
        x.fill(b"\1", Region.span(step, step + 1))
        total.read()()
    assert len(plans) <= 4
    for each in x, by, history:
        each.read()()
        assert len(each.places) <= nodes + 1


@pytest.mark.parametrize("nodes", [1, 2])
def test_writing_row_by_row_leaves_few_copies(cluster, nodes):
    x = Buffer(cluster.on(*cluster.nodes[:nodes]), 300 * 1000)
    for row in range(300):
        x.write(Region.span(1000 * row, 1000 * row + 900), row)
    assert len(x.places) < 12
    x.read()()


def test_small_transfers_wait_for_no_kernel(services):
    with Cluster([services[0].address], kernel_timeout=60) as cluster:
        x, y, program = Buffer(cluster, 64), Buffer(cluster, 64), cluster.program(SOURCE)
        for each in x, y:
            each.write()
            program.stir((8,), (8,), each.array, 0).wait()
            each.words[:8] = each.words[:8] * 5 + 1
        for worker in services[0].workers:
            worker.suspend()
        try:
            program.stir((8,), (8,), x.array, 0)
            x.words[:8] = x.words[:8] * 5 + 1
            check = x.read()
            copying = y.copy_from(x)
            assert x.write(Region.span(4, 9)).wait(60) and y.fill(b"ab", Region.span(1, 9)).wait(60)
            assert not copying.done
            assert not [x.write(seed=n) for n in range(300)][-1].wait(0.2)  # but only so many
        finally:
            for worker in services[0].workers:
                worker.resume()
        for each in check, x.read(), y.read():
            each()


def test_a_cancelled_transfer_harms_no_more_than_it_must(cluster):
    x, y, gate = Buffer(cluster, 1000), Buffer(cluster, 1000), UserEvent()
    x.write()
    contents, part = np.ones(100, np.uint8), Region.span(100, 200)
    failing = [
        transfers.write(x.array, part, contents),
        transfers.fill(x.array, part, b"1"),
        transfers.read(x.array, part, contents),
        transfers.copy(y.array, part, x.array, part.shifted(800)),
    ]
    for operation in failing:
        operation.wait_for(gate)
        x.engine.cancel(x.submit(operation))
    assert all(each.wait(60) and each.error for each in failing)
    with pytest.raises(ClusterError, match="copy was cancelled"):
        x.read()()
    x.read(Region.span(0, 900))()
    cut(cluster, "a")
    x.read(Region.span(0, 900))()
    x.fill(b"good", Region.span(900, 1000))
    x.read()()
    wait_until(lambda: len(cluster.nodes) == 2)


@pytest.mark.slow
@pytest.mark.parametrize("is_known", [False, True], ids=["queued behind it", "after it failed"])
def test_a_failed_kernels_buffer_is_good_where_it_is_overwritten(services, is_known):
    with Cluster([services[0].address], kernel_timeout=0.3) as cluster:
        program, (x, y, z) = cluster.program(SOURCE + MORE), (Buffer(cluster, 400) for _ in "xyz")
        for seed, each in enumerate([x, y, z]):
            each.write(seed=seed)
        run = program.spin((100,), (1,), x.array)
        if is_known:
            with pytest.raises(KernelError):
                run.wait()
        x.write(Region.span(0, 10))
        x.fill(b"abc", Region.span(10, 20))
        x.copy_from(y, Region.span(0, 10), Region.span(20, 30))
        y.copy_from(x, Region.span(40, 50), Region.span(390, 400))
        z.copy_from(x, Region.span(0, 30), Region.span(5, 35))
        for check in x.read(Region.span(0, 30)), y.read(Region.span(0, 390)), z.read():
            check()
        for each in x, y:
            with pytest.raises(KernelError):
                each.read()()
        program.set((100,), (1,), x.array, 7)
        x.words[:] = 7
        x.read()()


@pytest.mark.parametrize("nbytes", [100, LARGE])
def test_the_callers_memory_is_let_go(cluster, program, nbytes):
    x, memory = Buffer(cluster, nbytes), np.zeros(nbytes, np.uint8)
    before = sys.getrefcount(memory)
    gc.disable()
    try:
        for transfer in [transfers.write, transfers.read] * 2:
            operation = x.submit(transfer(x.array, x.whole, memory))
            program.stir((8,), (8,), x.array, 0).wait()
            assert operation.wait(60) and sys.getrefcount(memory) == before
    finally:
        gc.enable()


def test_launches_take_packed_values_and_untyped_arrays(cluster, program):
    out, short = Buffer(cluster, 3), Buffer(cluster, 5)
    pair = np.float32([1, 40]).tobytes()
    program.values((1,), (1,), out.array, short.array, b"\2", pair, Local(4))
    out.twin[0] = 42
    out.read()()
    with pytest.raises(TypeError, match=r"parameter a .* takes 1 bytes, not 4"):
        program.values((1,), (1,), out.array, short.array, bytes(4), pair, Local(4))


def test_bad_transfers_are_refused(cluster):
    x, span = cluster.array(numbers(4)), Region.span
    for call, message in [
        (lambda: transfers.write(x, span(8, 20), np.zeros(12, np.uint8)), "outside 16 bytes"),
        (lambda: transfers.read(x, span(0, 4), np.zeros(3, np.uint8)), "has 4 bytes"),
        (lambda: transfers.copy(x, span(0, 8), x, span(4, 12)), "overlap"),
        (lambda: transfers.fill(x, span(0, 8), b""), "1 to 128 bytes"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
