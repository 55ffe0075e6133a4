"""Crashes, time limits, Ctrl-C, lost nodes and competing masters."""

import contextlib
import dataclasses
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from farm import wait_for_a_busy_worker
from numpy.testing import assert_array_equal
from services import ROOT, wait_until

from master import Cluster, ClusterError, KernelError, NoNodesError
from master.plan.balancer import Balancer
from master.plan.tasks import Launch, Source
from master.runtime.execute.runner import DeviceRunner
from master.runtime.pool import OutOfMemory
from node import wire

pytestmark = pytest.mark.heavy

SOURCE = """
kernel void bump(global int *x, int turns) {
    int i = get_global_id(0);
    uint noise = i;
    for (int turn = 0; turn < turns; turn++) noise = noise * noise + 12345;
    x[i] += 1 + (noise == 7 && turns == -1 - i);
}
kernel void spin(global int *x) {
    x[get_global_id(0)] = 9;
    for (uint n = 1; n; n = n * n * 2 + 1) x[get_global_id(0)] += x[n % 8] != 0;
}
kernel void crash(global int *x, int far) { x[get_global_id(0)] = 9; x[(long)far << 30] = 1; }
"""


def assert_usable(cluster):
    values = np.zeros(8, np.int32)
    cluster.program(SOURCE).bump((8,), (1,), values, 0)
    assert_array_equal(values, 1)


@pytest.fixture(scope="module")
def program(cluster):
    if any(device.type != "cpu" for device in cluster.devices):
        pytest.skip("wild writes and endless kernels are safe to try only on a CPU")
    return cluster.program(SOURCE)


def test_a_crash_harms_no_array(cluster, program):
    values, bystander = np.zeros(8, np.int32), cluster.array(np.arange(8))
    with pytest.raises(KernelError, match=r"crash.*signal"):
        program.crash((8,), (1,), values, 1 << 30)
    assert_array_equal(values, 0)
    assert_array_equal(bystander, np.arange(8))
    assert_usable(cluster)


def test_a_queued_failure_stays_with_its_array_until_set(cluster, program):
    view = cluster.on("a")
    program, array = view.program(SOURCE), view.zeros(8, np.int32)
    program.crash((8,), (1,), array, 1 << 30)
    program.bump((8,), (1,), array, 0)
    with pytest.raises(KernelError, match="crash"):
        view.finish()
    for use in array.get, lambda: array.copy().get():
        with pytest.raises(KernelError, match="crash"):
            use()
    array.set(np.arange(8))
    program.bump((8,), (1,), array, 0)
    assert_array_equal(array, np.arange(1, 9))
    view.finish()


def test_a_kernel_past_its_limit_is_ended(services, program):
    values = np.zeros(8, np.int32)
    with Cluster([services[0].address], kernel_timeout=0.3) as cluster:
        with pytest.raises(KernelError, match=r"limit of 0\.3 s"):
            cluster.program(SOURCE).spin((8,), (1,), values)
        assert_array_equal(values, 0)
        assert_usable(cluster)


@pytest.mark.parametrize("resident", [False, True])
def test_ctrl_c_cancels_the_call(cluster, services, program, resident):
    values = cluster.zeros(8, np.int32) if resident else np.zeros(8, np.int32)

    def interrupt():
        wait_for_a_busy_worker(services[0])
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        program.spin((8,), (1,), values).wait()
    assert resident or not values.any()
    assert_usable(cluster)
    cluster.finish()


def test_a_lost_node_costs_only_time(services, start_service, program):
    doomed, values = start_service("--threads", 1), np.arange(256, dtype=np.int32)
    with Cluster([services[0].address, doomed.address], min_nodes=2, split="always") as cluster:
        assert_usable(cluster)
        future = cluster.submit(cluster.program(SOURCE).bump, (256,), (1,), values, 4_000_000)
        wait_for_a_busy_worker(doomed)
        doomed.process.kill()
        assert future.result().retries
        assert_array_equal(values, np.arange(1, 257))
        assert [node.name for node in cluster.nodes] == ["a"]


def test_with_every_node_lost_a_call_waits_then_raises(start_service):
    service = start_service()
    with Cluster([service.address], timeout=0.5) as cluster:
        bump, values = cluster.program(SOURCE).bump, np.zeros(8, np.int32)
        service.stop()
        with pytest.raises(NoNodesError, match="every node is lost"):
            bump((8,), (1,), values, 0)
        assert_array_equal(values, 0)


def test_a_killed_master_frees_what_it_held(start_service, program):
    service = start_service("--memory", "8M")
    script = f"""
import numpy as np, master
cluster = master.Cluster([{service.address!r}])
run = cluster.program({SOURCE!r}).spin((8,), (1,), cluster.array(np.ones(1_500_000, np.int32)))
print(flush=True)
run.wait()
"""
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as master:
        master.stdout.readline()
        wait_for_a_busy_worker(service)
        master.kill()
    wait_until(lambda: not service.workers)
    with Cluster([service.address]) as cluster:
        assert cluster.program(SOURCE).bump((8,), (1,), np.ones(1_500_000, np.int32), 0).work


@pytest.mark.slow
def test_masters_share_a_nodes_memory(start_service):
    address = start_service("--memory", "4M").address
    a = np.random.default_rng(0).integers(-4, 5, (600, 600)).astype(np.float32)
    with Cluster([address]) as first, Cluster([address]) as second:
        futures = [each.submit(each.matmul, a, a) for each in (first, second) * 2]
        for future in futures:
            assert_array_equal(future.result(), a @ a)


@pytest.mark.slow
def test_a_launch_that_fits_no_device_is_refused(start_service):
    scatter = "kernel void k(global int *x) { x[x[get_global_id(0)]] = 1; }"
    with Cluster([start_service("--memory", "1M").address]) as cluster:
        with pytest.raises(ClusterError, match=r"bytes of memory.*most is for x.*<source>:1"):
            cluster.program(scatter).k((8,), (1,), np.zeros(1 << 20, np.int32))
        assert_usable(cluster)


def test_an_array_outlives_the_view_that_made_it(services, start_service):
    doomed = start_service("--name", "doomed")
    with Cluster([services[0].address, doomed.address], min_nodes=2, timeout=20) as cluster:
        array = cluster.on("doomed").array([1, 2])
        doomed.process.kill()
        wait_until(lambda: len(cluster.nodes) == 1)
        array.set(5)
        assert_array_equal(array, [5, 5])


@pytest.mark.heavy
@pytest.mark.slow
def test_split_jobs_that_compete_for_memory_all_end(start_service):
    nodes = [start_service("--memory", "5M", "--threads", 1) for _ in range(2)]
    source = "kernel void add(global int *y, global const int *x) { y[get_global_id(0)] += x[0]; }"
    with Cluster([node.address for node in nodes], min_nodes=2, split="always") as cluster:
        add = cluster.program(source).add

        def work(size):
            y, x = cluster.zeros(size, np.int32), cluster.array(np.ones(size, np.int32))
            for _ in range(12):
                add((size,), None, y, x)
            return y.get()

        for future in [cluster.submit(work, 1 << bits) for bits in (18, 18, 16, 18, 6, 16)]:
            assert_array_equal(future.result(120), 12)


def queue_on_the_node(cluster, script):
    """Runs `await script(device, spin)`, where `spin(turns)` queues a launch that takes so long."""
    source = Source(
        """kernel void k(int turns) {
            volatile uint n = 1;
            for (int turn = 0; turn != turns; turn += turns > 0) n = n * n + 1;
        }""",
        "",
    )

    async def body(_):
        device = cluster._context.fleet.devices[0]
        await device.build(source)

        def spin(turns):
            return device.run([Launch(source, "k", (1,), (1,), (np.int32(turns).tobytes(),))])

        await spin(0).result()
        await script(device, spin)

    cluster._context.engine.call(body)


@pytest.mark.slow
def test_cancelling_a_queued_run_harms_no_other(services, program):
    async def script(device, spin):
        (worker,) = set(services[0].workers) - others
        runs = [spin(500_000_000), spin(-1), spin(1000)]
        runs[1].cancel()
        await runs[-1].settled()
        assert [run.error and run.error._kind for run in runs] == [None, wire.CANCELLED, None]
        assert worker in services[0].workers

    others = set(services[0].workers)
    with Cluster([services[0].address]) as cluster:
        queue_on_the_node(cluster, script)


def test_reports_do_not_share_their_reasons(services):
    with Cluster([each.address for each in services], min_nodes=2) as cluster:
        bump, values = cluster.program(SOURCE).bump, cluster.zeros(8, np.int32)
        runs = [bump((8,), (1,), values, 0).wait() for _ in range(4)]
        assert len({id(run._tally.left_out) for run in runs}) == len(runs)


@pytest.mark.slow
@pytest.mark.parametrize("gets_further", [False, True])
def test_each_wait_for_memory_has_its_own_deadline(services, monkeypatch, gets_further):
    """Four shortages, which together outlast the timeout."""
    run, shortages = DeviceRunner.run, iter([0.2, 0.4, 0.6, 0.8])

    async def run_short(runner, *arguments):
        if fraction := next(shortages, None):
            monkeypatch.setattr(Balancer, "fraction_done", fraction * gets_further)
            raise OutOfMemory(runner.device.memory, runner.device.name, 0)
        await run(runner, *arguments)

    with Cluster([services[0].address]) as cluster:
        scope = dataclasses.replace(cluster._context.scope, timeout=0.7)
        cluster._context = dataclasses.replace(cluster._context, scope=scope)
        monkeypatch.setattr(DeviceRunner, "run", run_short)
        with (
            contextlib.nullcontext() if gets_further else pytest.raises(KernelError, match="memory")
        ):
            assert_usable(cluster)
