"""Options, views, futures, threads and the life of a cluster."""

import asyncio
import gc
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal
from services import wait_until

from master import Cluster, ClusterError, NoNodesError

SCALE = "kernel void scale(global int *x, int by) { x[get_global_id(0)] *= by; }"


def test_records_describe_nodes_and_devices(cluster):
    assert [node.name for node in cluster.nodes] == ["a", "b"]
    assert len({device.name for device in cluster.devices}) == len(cluster.devices)
    for device in cluster.devices:
        assert device.node in ("a", "b")
        assert device.type in ("cpu", "gpu", "accelerator")
        assert min(device.memory, device.max_work_group_size, device.preferred_vector_width) > 0


def test_a_view_runs_only_there_and_shares_arrays(cluster):
    array = cluster.array(np.ones(24, np.int32))
    for place in cluster.nodes[0], cluster.devices[-1], "b":
        with cluster.on(place) as view:
            run = view.program(SCALE).scale((24,), None, array, 2)
            assert set(run.work) == {device.name for device in view.devices}
            assert len(view.nodes) == 1
    assert_array_equal(array, 8)
    with pytest.raises(ValueError, match="nowhere"):
        cluster.on("nowhere")


def test_devices_can_be_chosen(services):
    addresses = [each.address for each in services]
    with Cluster(addresses, devices=lambda device: device.node == "b") as cluster:
        assert [node.name for node in cluster.nodes] == ["b"]
    with pytest.raises(NoNodesError, match="no device matches"):
        Cluster(addresses, devices=lambda device: device.memory > 1e18)


@pytest.mark.parametrize(
    "options",
    [{"split": "never"}, {"devices": "tpu"}, {"timeout": -1}, {"kernel_timeout": 0}],
    ids=str,
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Cluster.local(**options)


def test_a_small_job_goes_to_one_device(services):
    with Cluster([each.address for each in services], min_nodes=2) as cluster:
        run = cluster.program(SCALE).scale((24,), None, np.ones(24, np.int32), 2)
        assert run is cluster.last_run
        assert len(run.work) == 1
        assert "more time than it saves" in str(run)
        assert (run.bytes_sent, run.bytes_received, run.retries) == (96, 96, 0)


def test_futures_carry_results_errors_and_callbacks(cluster):
    scale, values, called = cluster.program(SCALE).scale, np.ones(24, np.int32), threading.Event()
    future = cluster.submit(scale, (12,), None, values, 3, global_offset=(12,))
    future.add_done_callback(lambda _: called.set())
    failing = cluster.submit(scale, (12,), None, values)
    assert isinstance(future, Future)
    assert len(future.result().work) == 2
    assert called.wait(60)
    assert isinstance(failing.exception(), TypeError)
    assert_array_equal(values, [1] * 12 + [3] * 12)


def test_threads_share_a_cluster(cluster):
    scale, shared = cluster.program(SCALE).scale, cluster.array(np.ones(48, np.int32))

    def work(number):
        values = np.arange(20_000, dtype=np.int32)
        run = scale((120,), (4,), values, number)
        assert cluster.last_run is run
        assert_array_equal(values[:120], np.arange(120) * number)
        scale((48,), (4,), shared, 2)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(30)))
    assert_array_equal(shared, 2**30)


def test_it_works_inside_an_event_loop(services):
    async def main():
        with Cluster([services[0].address]) as cluster:
            return await asyncio.wrap_future(cluster.submit(cluster.array([1, 2]).get))

    assert_array_equal(asyncio.run(main()), [1, 2])


def test_a_closed_cluster_refuses_use(services):
    cluster = Cluster([services[0].address])
    array, program, view = cluster.zeros(4, np.int32), cluster.program(SCALE), cluster.on("a")
    future = cluster.submit(program.scale, (4,), None, array, 2)
    cluster.close()
    cluster.close()
    assert future.result().work
    for use in [
        array.get,
        lambda: view.zeros(1),
        lambda: program.scale((4,), None, array, 2),
        lambda: cluster.matmul(np.ones(1), np.ones(1)),
        lambda: cluster.submit(print),
    ]:
        with pytest.raises(ClusterError, match="closed"):
            use()


def test_a_forgotten_cluster_leaves_nothing_behind():
    process = psutil.Process()
    before = set(process.children()), set(threading.enumerate()), process.num_fds()
    array = Cluster.local().array([1, 2])
    gc.collect()
    assert_array_equal(array, [1, 2])
    del array
    gc.collect()
    wait_until(lambda: set(process.children()) <= before[0])
    wait_until(lambda: set(threading.enumerate()) <= before[1])
    assert process.num_fds() <= before[2]


def test_repeated_launches_keep_their_order_and_their_own_arguments(services):
    source = """kernel void mix_in(global uint *x, global const uint *y, uint by) {
        size_t i = get_global_id(0); x[i] = x[i] * by + y[i]; }"""
    random = np.random.default_rng(0)
    values = list(random.integers(0, 9, (3, 24), np.uint32))
    with Cluster([each.address for each in services], min_nodes=2) as cluster:
        mix_in, arrays = cluster.program(source).mix_in, [cluster.array(x) for x in values]
        for step, (to, other) in enumerate(random.integers(0, 3, (150, 2))):
            place = cluster.on("b").program(source).mix_in if step % 40 == 39 else mix_in
            run = place((24,), None, arrays[to], arrays[other], step)
            values[to] = values[to] * np.uint32(step) + values[other]
            if step % 25 == 24:
                arrays[other][3] = values[other][3] = 7
        assert list(run.work.values()) == [1]
        assert len(run.left_out) == len(cluster.devices) - 1
        assert_array_equal(arrays, values)


@pytest.mark.heavy
@pytest.mark.slow
def test_a_node_is_not_left_out_for_want_of_a_measured_link(services):
    a = np.ones((600, 600), np.float32)
    with Cluster([each.address for each in services], min_nodes=2) as cluster:
        cluster.on("a").matmul(a, a)
        cluster.matmul(a[:8], a[:, :8])
        assert len({link.pipe.bytes_per_second for link in links(cluster)}) == 1


def links(cluster):
    return [device.link for device in cluster._context.fleet.devices]


def test_closing_waits_for_callbacks_and_what_calls_submit(services):
    results, attached = [], threading.Event()
    with Cluster([services[0].address]) as cluster:

        def later(_):
            time.sleep(0.1)
            results.append(cluster.submit(lambda: time.sleep(0.1) or cluster.array([7]).get()))

        cluster.submit(attached.wait).add_done_callback(later)
        attached.set()
    assert_array_equal(results[0].result(0), [7])


def test_one_conflict_does_not_stop_later_launches_from_splitting(cluster):
    source = "kernel void put(global int *x, int n) { int i = get_global_id(0); x[i % n] = i + 1; }"
    put, array = cluster.program(source).put, cluster.zeros(24, np.int32)
    assert put((24,), (1,), array, 1).why_whole
    assert len(put((24,), (1,), array, 24).work) == 2
