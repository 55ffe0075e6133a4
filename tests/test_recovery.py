"""Cluster arrays outlive their nodes. CLSPAN_FAULT_SEEDS=N runs more of the random trials."""

import contextlib
import os
import signal
import threading
import time

import numpy as np
import pytest
from farm import SOURCE, Farm, cut, numbers, spread, wait_for_a_busy_worker
from numpy.testing import assert_array_equal
from services import wait_until

from master import Cluster, ClusterError, KernelError, NoNodesError
from master.net.link import NodeLost
from master.runtime.recovery import computations, journal, spool

pytestmark = [pytest.mark.heavy, pytest.mark.slow]

N = 4098
SLOW = 400_000_000  # turns that take some tenths of a second


@pytest.fixture(scope="module")
def farm():
    with contextlib.ExitStack() as stack:
        farm = Farm(stack, 3)
        with farm.connect() as cluster:
            if any(device.type != "cpu" for device in cluster.devices):
                pytest.skip("wild writes and endless kernels are safe to try only on a CPU")
        yield farm


@pytest.fixture(scope="module")
def trio(farm):
    with farm.connect() as cluster:
        yield cluster


@pytest.fixture
def cluster(farm, trio):
    farm.heal()
    wait_until(lambda: len(trio.nodes) == 3)
    yield trio
    trio.finish()


@pytest.fixture
def view(cluster):
    """Of one node, since each that is cut off must then start a worker and build again."""
    return cluster.on("n0")


def logs(cluster):
    return list(cluster._context.journal._logs)


def entries(cluster):
    return sum(len(log.entries) for log in logs(cluster))


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_a_stencil_goes_on_when_a_node_is_lost(farm, cluster, fault):
    step, twins = cluster.program(SOURCE).spread, [numbers(N), numbers(N, 1)]
    arrays, runs = [cluster.array(twin) for twin in twins], []
    for turn in range(60):
        if turn == 20:
            assert len(runs[-1].work) == 3
            farm.freeze(1)
        if turn == 40 and fault == "kill":
            farm.kill(1)
        runs.append(step((N - 2,), (64,), *arrays))
        spread(*twins)
        arrays.reverse()
        twins.reverse()
    assert_array_equal([array.get() for array in arrays], twins)
    assert runs[20].retries
    assert not runs[19].retries


def test_every_kind_of_operation_is_replayed(cluster):
    random, program = np.random.default_rng(0), cluster.program(SOURCE)
    a, b = random.integers(-3, 4, (2, 48, 48)).astype(np.float32)
    operand, filters = b.copy(), np.full((1, 1, 1, 1), 2, np.float32)
    left = cluster.array(a)
    product = (left @ operand) @ left
    image = cluster.conv2d(cluster.array(a[None]), filters)
    x, host = cluster.array(numbers(N)), numbers(N, 1)
    program.swap((N - 2,), (64,), x, host)
    twin = x.copy()
    x[5:900:3] = 7
    untouched = cluster.array(numbers(N, 2))
    left.free()
    operand[:] = filters[:] = host[:] = 0
    cluster.finish()
    cut(cluster, "n0", "n1", "n2")
    expected = np.append(numbers(N, 1)[:-2] + 1, numbers(N)[-2:])
    assert_array_equal(twin, expected)
    expected[5:900:3] = 7
    assert_array_equal(x, expected)
    assert_array_equal(product, a @ b @ a)
    assert_array_equal(image, 2 * a[None])
    assert_array_equal(untouched, numbers(N, 2))
    assert not host.any()


def test_recovery_starts_unasked_and_leaves_a_lost_view(farm, cluster):
    view = cluster.on("n2")
    stir, x = view.program(SOURCE).stir, view.array(numbers(64))
    stir((64,), (64,), x, 0).wait()
    farm.freeze(2)
    run = stir((64,), (64,), x, 0)
    cut(cluster, "n2")
    assert run.retries
    (name,) = run.work
    assert not name.startswith("n2")
    version = x._buffer.version
    cut(cluster, name.split("/")[0])
    wait_until(lambda: x._buffer.version > version)
    assert_array_equal(x, (numbers(64) * 5 + 1) * 5 + 1)


def test_a_launch_outlives_its_worker(farm, view):
    stir, x = view.program(SOURCE).stir, view.array(numbers(1))
    stir((1,), (1,), x, 0).wait()
    run = stir((1,), (1,), x, SLOW)
    wait_for_a_busy_worker(farm.services[0])
    farm.kill_workers(0)
    assert run.retries
    assert_array_equal(x, (numbers(1) * 5 + 1) * 5 + 1)


def test_a_crash_poisons_only_what_it_writes_and_stays_so(view):
    program = view.program(SOURCE)
    x, y = view.array(numbers(64)), view.array(numbers(64))
    program.stir((64,), (64,), y, 0)
    program.crash((1,), (1,), x, y, 1 << 30)
    program.stir((64,), (64,), y, 0)
    with pytest.raises(KernelError, match=r"crash.*signal"):
        view.finish()
    x[:8] = 3
    for _ in range(2):
        assert_array_equal(y, (numbers(64) * 5 + 1) * 5 + 1)
        assert_array_equal(x[:8], 3)
        with pytest.raises(KernelError, match=r"crash.*signal"):
            x.get()
        cut(view, "n0")


def test_an_array_outlives_a_devices_own_memory(start_service, oclgrind_environment):
    service = start_service(environment=oclgrind_environment)
    with Cluster([service.address]) as cluster:
        stir, x = cluster.program(SOURCE).stir, cluster.array(numbers(1))
        stir((1,), (1,), x, 0).wait()
        for worker in service.workers:
            worker.kill()
        assert_array_equal(x, numbers(1) * 5 + 1)


def test_a_timeout_is_not_tried_again(farm):
    with farm.connect(1, kernel_timeout=0.2) as cluster:
        x = cluster.zeros(1, np.uint32)
        run = cluster.program(SOURCE).spin((1,), (1,), x)
        for use in run.wait, x.get, lambda: (cut(cluster, "n0"), x.get()):
            with pytest.raises(KernelError, match="limit"):
                use()
        assert not run._tally.retries


def test_ctrl_c_ends_the_replay_of_an_endless_launch(farm, view):
    program = view.program(SOURCE)
    x, y = view.zeros(64, np.uint32), view.array(numbers(64))
    program.swap((64,), (64,), x, y).wait()
    run = program.spin((1,), (1,), x)

    def interrupt():
        wait_for_a_busy_worker(farm.services[0])
        farm.kill_workers(0)
        wait_until(lambda: run._tally.retries)
        wait_for_a_busy_worker(farm.services[0])
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        x.get()
    assert_array_equal(y, numbers(64))
    with pytest.raises(ClusterError, match="cancelled"):
        x.get()


def test_calls_give_up_in_an_outage_but_arrays_do_not(farm):
    with farm.connect(1, timeout=0.3) as cluster:
        stir = cluster.program(SOURCE).stir
        x, y = cluster.array(numbers(64)), cluster.array(numbers(64))
        for array in x, y:
            stir((64,), (64,), array, 0).wait()
        farm.freeze(0)
        cut(cluster, "n0")
        for _ in range(50):
            stir((64,), (64,), y, 0)
        for use in cluster.finish, x.get:
            with pytest.raises(NoNodesError):
                use()
        farm.heal()
        wait_until(lambda: cluster.nodes)
        assert_array_equal(x, numbers(64) * 5 + 1)
        with pytest.raises(NoNodesError):
            y.get()


def test_a_replay_keeps_what_was_read(view):
    stir, x = view.program(SOURCE).stir, view.array(numbers(64))
    stir((64,), (16,), x, 0)
    seen = x[10:20]
    x._buffer.base[:] = 0  # so that the replay differs, as it may on an unlike device
    cut(view, "n0")
    assert_array_equal(x, [*[1] * 10, *seen, *[1] * 44])


@pytest.mark.parametrize("way", ["read", "derived", "returned"])
def test_a_race_is_saved_before_it_is_seen(view, way):
    program = view.program(SOURCE)
    x, seen, counter = (view.zeros(64, np.uint32) for _ in range(3))
    host = np.zeros(64, np.uint32)
    program.draw((64,), (1,), x, host if way == "returned" else seen, counter)
    if way == "read":
        host = seen.get()
    elif way == "derived":
        program.swap((64,), (16,), host, seen.copy())
        host -= 1
    assert not (x._buffer.unsaved or counter._buffer.unsaved)
    cut(view, "n0")
    assert_array_equal(x, host)
    assert counter[0] == 64


def test_a_race_that_cannot_be_saved_is_taken_back(view, monkeypatch):
    async def lose_once(store):
        monkeypatch.undo()
        raise NodeLost("the test lost it")

    monkeypatch.setattr(computations, "fetch_unsaved", lose_once)
    x, counter = view.zeros(64, np.uint32), view.zeros(1, np.uint32)
    host = np.zeros(64, np.uint32)
    assert view.program(SOURCE).draw((64,), (1,), x, host, counter).retries
    assert_array_equal(x, host)
    assert counter[0] == 64


def test_the_log_is_bounded(view, monkeypatch):
    program, x, twin = view.program(SOURCE), view.array(numbers(64)), numbers(64)
    runs = [program.stir((64,), (64,), x, 0) for _ in range(3000)]
    assert not sum(run.bytes_received for run in runs)
    assert entries(view) < 1500
    large = np.zeros(1 << 20, np.uint32)
    for _ in range(24):
        program.swap((64,), (64,), x, large)
        assert sum(log.nbytes for log in logs(view)) <= 1.5 * journal._KEPT_BYTES
    for _ in runs:
        twin = twin * 5 + 1
    other = np.zeros(64, np.uint32)
    for _ in range(24):
        twin, other = other + 1, other + twin
    monkeypatch.setattr(journal, "_SECONDS", 0.01)
    view._context.journal._seconds = 0.01
    program.stir((1,), (1,), x, SLOW // 10).wait()
    twin[:1] = twin[:1] * 5 + 1
    wait_until(lambda: x._buffer not in view._context.journal._log_of)
    cut(view, "n0")
    assert_array_equal(x, twin)


def test_freed_arrays_leave_nothing(view):
    x = view.array(numbers(64))
    view.program(SOURCE).stir((64,), (16,), x, 0).wait()
    store = x._buffer
    del x
    wait_until(lambda: store.base is None and not store.copies)
    wait_until(lambda: store not in view._context.journal._log_of)


@pytest.mark.parametrize("is_writable", [True, False])
def test_large_bases_go_to_files(view, monkeypatch, tmp_path, is_writable):
    monkeypatch.setattr(spool, "_FILE_BYTES", 100)
    folder = tmp_path if is_writable else tmp_path / "file"
    (tmp_path / "file").touch()
    monkeypatch.setattr(spool.platformdirs, "user_cache_path", lambda _: folder)
    x = view.array(numbers(N))
    assert x._buffer.base.flags.owndata != is_writable
    cut(view, "n0")
    assert_array_equal(x, numbers(N))
    assert os.listdir(tmp_path) == ["file"]


def work_at_random(cluster, seed, is_over):
    random = np.random.default_rng(seed)
    size = int(random.choice([130, N, 300_034]))
    program, items = cluster.program(SOURCE), ((size - 2,), (32,))
    twins = [numbers(size, number) for number in range(4)]
    arrays = [cluster.array(twin) for twin in twins]
    square = random.integers(-9, 9, (40, 40)).astype(np.float32)
    resident, counter, count = cluster.array(square), cluster.zeros(1, np.uint32), 0
    while not is_over.is_set():
        y, x = random.choice(4, 2, replace=False)
        action, part = random.integers(13), slice(*sorted(random.integers(size, size=2)))
        if action < 4:
            program.spread(*items, arrays[y], arrays[x])
            spread(twins[y], twins[x])
        elif action < 6:
            program.stir(*items, arrays[y], 0)
            twins[y][:-2] = twins[y][:-2] * 5 + 1
        elif action == 6:
            host, old = twins[x].copy(), twins[y].copy()
            program.swap(*items, arrays[y], host)
            twins[y][:-2] = twins[x][:-2] + 1
            assert_array_equal(host[:-2], (twins[x] + old)[:-2])
        elif action == 7:
            arrays[y], twins[y] = arrays[x].copy(), twins[x].copy()
        elif action == 8:
            part = slice(None) if x == 0 else slice(part.start, part.stop, x)
            arrays[y][part] = twins[y][part] = twins[x][part]
        elif action == 9:
            shuffle = np.eye(40, dtype=np.float32)[random.permutation(40)]
            resident = resident @ (cluster.array(shuffle) if x % 2 else shuffle)
            square = square @ shuffle
        elif action == 10:
            assert_array_equal(arrays[y][part], twins[y][part])
        elif action == 11:
            drawn, host = cluster.zeros(32, np.uint32), np.zeros(32, np.uint32)
            program.draw((32,), (1,), drawn, host, counter)
            assert_array_equal(np.sort(host), np.arange(32) + count)
            assert_array_equal(drawn, host)
            count += 32
        elif cluster.last_run:
            cluster.last_run.wait()
    assert_array_equal([array.get() for array in arrays], twins)
    assert_array_equal(resident, square)


@pytest.mark.parametrize("seed", range(int(os.environ.get("CLSPAN_FAULT_SEEDS", "1"))))
def test_random_faults_change_no_result(farm, monkeypatch, seed):
    random, is_over = np.random.default_rng(seed), threading.Event()
    monkeypatch.setattr(journal, "_ENTRIES", int(random.choice([8, 64, 1024])))
    with farm.connect(split=str(random.choice(["always", "always", "auto"]))) as cluster:
        calls = [cluster.submit(work_at_random, cluster, [seed, n], is_over) for n in range(2)]
        try:
            wait_until(lambda: entries(cluster) or any(call.done() for call in calls))
            time.sleep(0.5)
            for _ in range(4):
                time.sleep(random.uniform(0, 0.6))
                number, fault = random.integers(3), random.integers(4)
                farm.heal()
                if fault == 0:
                    farm.kill(number)
                elif fault == 1:
                    farm.kill_workers(number)
                else:
                    if fault == 2:
                        farm.freeze(number)
                        time.sleep(0.2)
                    cut(cluster, f"n{number}")
        finally:
            is_over.set()
            farm.heal()
        for call in calls:
            call.result(120)
