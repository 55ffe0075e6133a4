"""A queued call that is like an earlier one runs that call's graph, and gives the same result."""

import contextlib
import time

import numpy as np
import pytest
from farm import SOURCE, numbers, spread, wait_for_a_busy_worker
from numpy.testing import assert_allclose, assert_array_equal
from services import Service

from master import Cluster, KernelError
from master.net import routes
from master.runtime import device
from master.runtime.execute import repeats
from master.runtime.execute.dispatch import Dispatch

MORE = """
kernel void mix(global uint *to, global const uint *a, global const uint *b, uint t) {
    int i = get_global_id(0) + 1;
    to[i] = a[i - 1] + 3 * a[i + 1] + b[i] * t;
}
kernel void join(global uint *to, global const uint *a, global const uint *b) {
    int i = get_global_id(0) + 1;
    to[i] = a[i - 1] + a[i + 1] + b[i - 1] + b[i + 1];
}
kernel void shift(global uint *to, global const uint *from, int by) {
    to[get_global_id(0)] += from[get_global_id(0) + by];
}
kernel void add(global uint *to, global const uint *from) {
    to[get_global_id(0)] += 2 * from[get_global_id(0)] + get_local_size(0);
}
kernel void edge(global uint *x, global const uint *b) {
    x[get_global_id(0)] += get_global_id(0) ? 1 : b[0];
}
kernel void reset(global uint *x) { x[get_global_id(0)] = 7; }
kernel void stall(global uint *to, global const uint *from, uint turns) {
    int i = get_global_id(0) + 1;
    uint n = from[i - 1] + from[i + 1];
    for (uint turn = 0; turn != turns; turn += turns != ~0u) n = n * n + 1;
    to[i] = n;
}
"""
N = 770


@pytest.fixture(autouse=True)
def plans(monkeypatch):
    """A list that gains an entry for each plan. No graph is planned again only for its age."""
    monkeypatch.setattr(routes, "_PATIENCE_SECONDS", 30)
    monkeypatch.setattr(repeats, "_SECONDS_PER_DEVICE", 1e6)
    plan, made = Dispatch._plan, []
    monkeypatch.setattr(Dispatch, "_plan", lambda self: made.append(None) or plan(self))
    return made


@pytest.fixture(
    scope="module",
    params=[
        "services",
        *(pytest.param(n, marks=pytest.mark.slow) for n in ("local", "own memory")),
    ],
)
def nodes(request, services):
    with contextlib.ExitStack() as stack:
        if request.param == "local":
            yield stack.enter_context(Cluster.local(3, split="always"))
            return
        listed = list(services)
        if request.param == "own memory":
            environment = request.getfixturevalue("oclgrind_environment")
            listed.append(stack.enter_context(Service("--name", "c", environment=environment)))
        addresses = [each.address for each in listed]
        yield stack.enter_context(Cluster(addresses, min_nodes=len(listed), split="always"))


@pytest.fixture(scope="module")
def program(nodes):
    return nodes.program(SOURCE + MORE)


def rotate(program, arrays, twins, times):
    for t in times:
        run = program.mix((N - 2,), (8,), *arrays, t)
        twins[0][1:-1] = twins[1][:-2] + 3 * twins[1][2:] + twins[2][1:-1] * np.uint32(t)
        for group in arrays, twins:
            group[:] = group[2], group[0], group[1]
    return run


def test_arrays_in_rotation_are_planned_a_few_times(nodes, program, plans):
    twins = [numbers(N, seed) for seed in range(3)]
    arrays = list(map(nodes.array, twins))
    rotate(program, arrays, twins, range(12))
    nodes.finish()
    plans.clear()
    run = rotate(program, arrays, twins, range(12, 150))
    assert len(run.work) == len(nodes.devices)
    assert run.bytes_sent == run.bytes_received == 0
    assert run.bytes_between_nodes == 8 * (len(nodes.devices) - 1)
    assert run.kernel_seconds > 0
    assert {event["name"] for event in run.trace()["traceEvents"]} >= {"mix", "relay"}
    assert not plans
    assert_array_equal(arrays, twins)


def test_a_loop_repeats_though_a_piece_does_not_touch_an_array(nodes, program, plans):
    x, b = nodes.zeros(N, np.uint32), nodes.array(np.ones(N, np.uint32))
    for _ in range(40):
        program.edge((N,), (1,), x, b)
    assert_array_equal(x, 40)
    assert len(plans) < 5


def test_what_a_graph_depends_on_tells_calls_apart(nodes, program):
    x, y = numbers(N), numbers(N, 1)
    a, b = nodes.array(x), nodes.array(y)
    for _ in range(4):
        for by in 0, 2, 300:
            program.shift((384,), (8,), a, b, by)
            x[:384] += y[by : by + 384]
        for size, local, offset in (384, 8, 0), (384, 4, 0), (384, 8, 80), (768, 8, 0):
            part = slice(offset, offset + size)
            for target, source, to, origin in (a, b, x, y), (b, b, y, y), (b, a, y, x):
                program.add((size,), (local,), target, source, global_offset=(offset,))
                to[part] += 2 * origin[part] + local
    assert_array_equal([a, b], [x, y])


@pytest.mark.parametrize("seed", range(2))
def test_loops_mixed_with_reads_writes_copies_and_views_of_the_cluster(nodes, program, seed):
    random, twins = np.random.default_rng(seed), [numbers(N, seed) for seed in range(3)]
    arrays, alone = list(map(nodes.array, twins)), nodes.on(nodes.nodes[-1]).program(SOURCE)
    for _ in range(60):
        i, j = random.choice(3, 2, replace=False)
        start, action = random.integers(N - 40), random.integers(7)
        if action < 2:
            rotate(program, arrays, twins, range(random.integers(1, 8)))
        elif action == 2:
            arrays[i][start : start + 40] = twins[i][start : start + 40] = numbers(40, start)
        elif action == 3:
            assert_array_equal(arrays[i][start:], twins[i][start:])
        elif action == 4:
            arrays[i], twins[i] = arrays[j].copy(), twins[j].copy()
        elif action == 5:
            arrays[i], twins[i] = nodes.zeros(N, np.uint32), np.zeros(N, np.uint32)
        else:
            alone.spread((N - 2,), (8,), arrays[i], arrays[j])
            spread(twins[i], twins[j])
    assert_array_equal(arrays, twins)


def test_graphs_and_programs_that_a_node_has_dropped_are_sent_again(services, monkeypatch):
    monkeypatch.setattr(device, "_GRAPHS_KEPT", 1)
    monkeypatch.setattr(device, "_PROGRAMS_KEPT", 4)
    with Cluster([each.address for each in services], min_nodes=2, split="always") as cluster:
        program, twins = cluster.program(MORE), [numbers(N, seed) for seed in range(3)]
        arrays = list(map(cluster.array, twins))
        for turn in range(3):
            rotate(program, arrays, twins, range(6))
            for _ in range(3):
                program.add((N,), (1,), *arrays[:2])
                twins[0] += 2 * twins[1] + 1
            cluster.program(f"kernel void other(int x) {{ x = {turn}; }}")
        assert_array_equal(arrays, twins)


@pytest.mark.parametrize("split", ["auto", "always"])
@pytest.mark.slow
def test_a_chain_of_products_is_planned_a_few_times(services, plans, split):
    random = np.random.default_rng(0)
    twin, weights = random.random((48, 48)), np.linalg.qr(random.random((2, 48, 48)))[0]
    with Cluster([each.address for each in services], min_nodes=2, split=split) as cluster:
        x, w = cluster.array(twin), [cluster.array(each) for each in weights]
        for turn in range(80):
            if turn == 20:
                cluster.finish()
                plans.clear()
            x, twin = x @ w[turn % 2], twin @ weights[turn % 2]
        assert_allclose(x, twin, atol=1e-10)
        assert len(plans) < 10
        for _ in range(2):
            (w[1] @ w[0]).get()
        plans.clear()
        kept = [w[1] @ w[0] for _ in range(50)]
        assert_allclose(kept, [weights[1] @ weights[0]] * 50, atol=1e-12)
        assert len(plans) < 10
        for _ in range(3):
            assert_allclose(w[0] @ w[1], weights[0] @ weights[1], atol=1e-12)
            assert_allclose(w[0] @ w[0], weights[0] @ weights[0], atol=1e-12)


@pytest.mark.slow
def test_a_chain_of_convolutions_follows_its_filters(services, plans):
    random = np.random.default_rng(0)
    twin, filters = random.random((1, 8, 9, 9)), random.random((2, 8, 8, 3, 3)) / 36
    with Cluster([services[0].address]) as cluster:
        x, w, kept = cluster.array(twin), [cluster.array(each) for each in filters], []
        for turn in range(60):
            if turn == 40:
                filters[0] *= -1
                w[0].set(filters[0])
            x = cluster.conv2d(x, w[turn % 2], padding=1)
            padded = np.pad(twin[0], [(0, 0), (1, 1), (1, 1)])
            windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
            twin = np.einsum("chwij,fcij->fhw", windows, filters[turn % 2])[None]
            kept += [(x, twin)] * (turn % 9 == 0)
        for array, expected in [*kept, (x, twin)]:
            assert_allclose(array, expected, rtol=1e-9)
        assert len(plans) < 30


def test_a_repeat_that_runs_too_long_spoils_only_what_it_writes(services):
    addresses = [each.address for each in services]
    with Cluster(addresses, min_nodes=2, split="always", kernel_timeout=0.3) as cluster:
        program, values = cluster.program(MORE), numbers(N)
        a, b, c = cluster.array(values), cluster.zeros(N, np.uint32), cluster.zeros(N, np.uint32)
        for turns in [0] * 6 + [2**32 - 1]:
            program.add((N,), (1,), a, a)  # so that halos have to travel again
            values = 3 * values + 1
            run = program.stall((N - 2,), (8,), b, a, turns)
            program.add((N,), (1,), a, a)
            values = 3 * values + 1
            program.join((N - 2,), (8,), c, b, a)  # needs halos of the spoiled and the sound
        with pytest.raises(KernelError, match=r"stall on .*limit"):
            run.wait()
        with pytest.raises(KernelError, match="limit"):
            b.get()
        with pytest.raises(KernelError, match="limit"):
            c.get()
        cluster.finish()  # the one failure has been raised
        assert_array_equal(a, values)
        b.set(0)
        program.stall((N - 2,), (8,), b, a, 0)
        assert_array_equal(b[1:-1], values[:-2] + values[2:])


def test_a_kept_launch_that_overwrites_a_failed_array_mends_it(services):
    addresses = [each.address for each in services]
    with Cluster(addresses, min_nodes=2, split="always", kernel_timeout=0.3) as cluster:
        program, (a, b) = cluster.program(MORE), (cluster.zeros(N, np.uint32) for _ in range(2))
        for turns in [0] * 4 + [2**32 - 1, 0]:
            program.reset((N,), (1,), b)
            assert_array_equal(b, 7)
            with pytest.raises(KernelError) if turns else contextlib.nullcontext():
                program.stall((N - 2,), (8,), b, a, turns).wait()


@pytest.mark.slow
def test_a_worker_killed_in_a_split_launch_is_a_loss_before_the_other_node_ends(services):
    addresses, others = [each.address for each in services], set(services[0].workers)
    with Cluster(addresses, min_nodes=2, split="always") as cluster:
        program, alone = cluster.program(MORE), cluster.on("a").program(MORE)
        a, b, seen = cluster.zeros(N, np.uint32), cluster.zeros(N, np.uint32), np.ones(8, np.uint32)
        program.stall((N - 2,), (8,), b, a, 0).wait()
        alone.shift((8,), (8,), seen, b, 1)
        program.stall((N - 2,), (8,), b, a, 2_000_000)
        wait_for_a_busy_worker(services[0])
        for worker in set(services[0].workers) - others:
            worker.kill()
        alone.shift((8,), (8,), seen, b, 1)
        assert_array_equal(seen, b[1:9] + 1)


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["node", "worker"])
def test_a_loss_in_a_repeating_loop_costs_only_time(services, start_service, victim):
    doomed = start_service("--name", "doomed", "--threads", 1)
    addresses = [each.address for each in (*services, doomed)]
    with Cluster(addresses, min_nodes=3, split="always") as cluster:
        program, twins = cluster.program(MORE), [numbers(N, seed) for seed in range(3)]
        arrays = list(map(cluster.array, twins))
        rotate(program, arrays, twins, range(20)).wait()
        rotate(program, arrays, twins, range(600))
        time.sleep(0.05)
        for process in [doomed.process] if victim == "node" else doomed.workers:
            process.kill()
        rotate(program, arrays, twins, range(100))
        assert_array_equal(arrays, twins)
