"""Nodes pass operands on, help a straggler, and join a job that is under way."""

import contextlib
import os
import signal
import socket
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from services import Service, wait_until
from tracing import QUICK_DRIVER

from master import Cluster
from master.net.outcome import Outcome
from master.plan.balancer import Patience
from master.runtime.execute import scheduler
from master.runtime.memory import moves

pytestmark = [pytest.mark.heavy, pytest.mark.slow]

SOURCE = """
uint churn(uint n, int turns) { while (turns--) n = n * n + 12345; return n; }
kernel void bump(global int *x, int turns) {
    int i = get_global_id(0);
    x[i] += 1 + (churn(i, turns) == 7 && turns == -1 - i);
}
kernel void count(global int *x, int turns) {
    int i = get_global_id(0);
    atomic_add(x + i % 4, 1 + (churn(i, turns) == 7 && turns == -1 - i));
}
kernel void look_up(global const int *table, global int *x) {
    x[get_global_id(0)] = table[x[get_global_id(0)]];
}
"""


@pytest.fixture(scope="module")
def services():
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Service("--name", name, "--threads", 1)) for name in "abc"]


def test_the_master_sends_each_matrix_once(cluster):
    a, b = np.random.default_rng(0).integers(-4, 5, (2, 1024, 1024)).astype(np.float32)
    assert_array_equal(cluster.matmul(a, b), a @ b)
    run = cluster.last_run
    assert len(run.work) == 3
    assert run.bytes_sent < 1.01 * (a.nbytes + b.nbytes)
    assert run.bytes_between_nodes >= b.nbytes


def look_up(cluster):
    table = np.arange(2_000_000, dtype=np.int32)[::-1].copy()
    x = np.random.default_rng(0).integers(0, len(table), 3000, np.int32)
    expected = table[x]
    run = cluster.program(SOURCE).look_up(x.shape, None, table, x)
    assert_array_equal(x, expected)
    return run.bytes_sent / table.nbytes, run.bytes_between_nodes / table.nbytes


def test_a_table_that_all_read_is_passed_on(cluster):
    assert look_up(cluster) == pytest.approx((1, 2), abs=0.01)


def test_nodes_that_cannot_pass_it_on_get_it_from_the_master(cluster, monkeypatch):
    async def no_route(*_):
        return None

    monkeypatch.setattr(moves, "find_route", no_route)
    assert look_up(cluster) == pytest.approx((3, 0), abs=0.01)


@pytest.mark.parametrize("kernel", ["bump", "count"])
def test_a_straggler_is_helped_and_its_late_result_ignored(services, kernel, monkeypatch):
    monkeypatch.setitem(scheduler.PATIENCE, True, Patience(0.3, 0.3))
    with Cluster([each.address for each in services[:2]], min_nodes=2, split="always") as cluster:
        before = set(services[1].workers)
        launch = getattr(cluster.program(SOURCE), kernel)
        x = np.zeros(64 if kernel == "bump" else 4, np.int32)
        launch((64,), (1,), x, 1000)
        workers = set(services[1].workers) - before
        for worker in workers:
            worker.suspend()
        run = launch((64,), (1,), x, 1000)
        for worker in workers:
            worker.resume()
        assert run.duplicates
        assert list(run.work) == ["a/cpu0"]
        launch((64,), (1,), x, 1000)
        assert_array_equal(x, 3 * 64 // len(x))


def test_a_job_that_fails_ends_the_kernels_that_it_had_given_up(services, monkeypatch):
    monkeypatch.setitem(scheduler.PATIENCE, True, Patience(0.3, 0.3))
    source = """kernel void spin(global const int *n, global int *x) {
        uint v = get_global_id(0) == 0;
        while (v & n[0]) v = v * v * 2 + 1;
        atomic_add(x, v);
    }"""
    with Cluster([each.address for each in services[:2]], min_nodes=2, split="always") as cluster:
        spin, devices = cluster.program(source).spin, cluster._context.fleet.devices

        def interrupt():
            wait_until(lambda: any(device.is_lagging for device in devices))
            os.kill(os.getpid(), signal.SIGINT)

        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            spin((64,), (1,), np.int32([1]), np.int32([0]))
        wait_until(lambda: not any(device.is_lagging for device in devices))


def test_a_busy_device_is_waited_for_if_no_other_will_do(services, start_service):
    small = start_service("--memory", "1M", "--name", "small")
    with Cluster([services[0].address, small.address], min_nodes=2) as cluster:
        cluster._context.fleet.devices[0].lagging = Outcome()
        assert look_up(cluster) == pytest.approx((1, 0), abs=0.01)


@pytest.mark.filterwarnings("ignore:some nodes are left out")
def test_a_node_that_appears_joins_the_running_job(start_service):
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        port = spare.getsockname()[1]
    first = start_service("--threads", 1, "--duty", 0.02, environment=QUICK_DRIVER)
    with Cluster([first.address, f"127.0.0.1:{port}"]) as cluster:
        bump, x = cluster.program(SOURCE).bump, np.zeros(1 << 15, np.int32)
        future = cluster.submit(bump, x.shape, (1,), x, 30_000)
        wait_until(lambda: first.workers[0].cpu_times().user > 0.3)
        start_service("--name", "late", "--port", port, "--threads", 1, environment=QUICK_DRIVER)
        assert "late/cpu0" in future.result().work
    assert_array_equal(x, 1)
