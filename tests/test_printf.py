"""What kernels print reaches the master, once and in order."""

import contextlib
import io
import logging
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from farm import Farm, cut, kill_worker_during, wait_for_a_busy_worker
from reference import is_split
from services import Service, wait_until

from master import Cluster
from master.plan.balancer import Patience
from master.runtime.execute import scheduler
from node import capture, wire
from node.ledger import Ledger
from node.printed import KEPT_BYTES

SOURCE = r"""
#define SAY(tag) printf("%d: item %d\n", tag, (int)get_global_id(0))
kernel void say(int tag) { SAY(tag); }
kernel void look(global const int *x, int tag) { SAY(tag + x[get_global_id(0)] / 1000); }
kernel void count(global int *x, int tag) { x[get_global_id(0)] += 1; SAY(tag); }
kernel void clash(global int *x, global const int *at) {
    x[at[get_global_id(0)]] = get_global_id(0) + 1;
    SAY(0);
}
kernel void dawdle(global uint *x, uint turns) {
    uint value = x[get_global_id(0)];
    for (uint turn = 0; turn < turns; turn++) value = value * value + 12345;
    x[get_global_id(0)] = value;
    SAY(0);
}
#define TEN "123456789 "
#define HUNDRED TEN TEN TEN TEN TEN TEN TEN TEN TEN TEN
kernel void flood(global int *x) {
    x[get_global_id(0)] += 1;
    printf("%07d %s%s%s%s%s\n", (int)get_global_id(0), HUNDRED, HUNDRED, HUNDRED, HUNDRED, HUNDRED);
}
"""
N = 16


def lines(*tags):
    return "".join(f"{tag}: item {item}\n" for tag in tags for item in range(N))


def build(cluster):
    if any("VideoCore" in device.platform for device in cluster.devices):
        pytest.skip("VC4CL has no printf")
    return cluster.program(SOURCE)


@pytest.fixture(scope="module")
def farm():
    with contextlib.ExitStack() as stack:
        yield Farm(stack, 2)


@pytest.fixture(scope="module")
def cluster(farm):
    with farm.connect() as cluster:
        yield cluster


@pytest.fixture
def program(cluster):
    wait_until(lambda: len(cluster.nodes) == 2)
    return build(cluster)


def test_a_launch_without_a_buffer_is_split_and_prints_in_order(farm, program, capsys):
    run = program.say((N,), (1,), 7).wait()
    assert is_split(run)
    assert run._tally.printed.decode() == capsys.readouterr().out == lines(7)
    assert not any("item" in service.log for service in farm.services)


def test_a_blocking_launch_has_printed_when_it_returns(program, capsys):
    assert is_split(program.count((N,), (1,), np.zeros(N, np.int32), 1))
    assert capsys.readouterr().out == lines(1)


def test_queued_and_repeated_launches_print_in_turn(cluster, program, capsys):
    x = cluster.zeros(N, np.int32)
    runs = [program.count((N,), (1,), x, tag) for tag in range(40)]
    cluster.finish()
    assert capsys.readouterr().out == lines(*range(40))
    assert [run._tally.printed.decode() for run in runs] == list(map(lines, range(40)))
    assert is_split(runs[-1])


def test_a_launch_that_is_run_again_whole_prints_once(program, capsys):
    run = program.clash((N,), (1,), np.zeros(N, np.int32), np.zeros(N, np.int32))
    assert run.retries and run.why_whole
    assert capsys.readouterr().out == lines(0)


def test_a_replay_prints_nothing(cluster, program, capsys):
    x = cluster.zeros(N, np.int32)
    program.count((N,), (1,), x, 1).wait()
    cut(cluster, "n0")
    program.count((N,), (1,), x, 2).wait()
    assert x.get().tolist() == [2] * N
    assert capsys.readouterr().out == lines(1, 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["say", "look", "count"])
def test_a_launch_whose_worker_dies_prints_once(farm, cluster, program, capsys, monkeypatch, name):
    arguments = [] if name == "say" else [cluster.zeros(N, np.int32)]
    program[name]((N,), (1,), *arguments, 1).wait()

    def is_chosen(device, commands):
        return not struck and device.link.name == "n1" and commands[-1][0] == "launch"

    struck = kill_worker_during(monkeypatch, farm.services[1], is_chosen)
    assert program[name]((N,), (1,), *arguments, 2).retries
    assert capsys.readouterr().out == lines(1, 2)


@pytest.mark.slow
@pytest.mark.parametrize("is_queued", [False, True])
def test_a_launch_that_loses_a_node_prints_once(farm, cluster, program, capsys, is_queued):
    x = cluster.zeros(N, np.uint32) if is_queued else np.zeros(N, np.uint32)
    program.dawdle((N,), (1,), x, 1).wait()
    capsys.readouterr()
    with ThreadPoolExecutor() as pool:
        run = pool.submit(program.dawdle, (N,), (1,), x, 100_000_000)
        wait_for_a_busy_worker(farm.services[0])
        cut(cluster, "n0")
        assert run.result().retries
    assert capsys.readouterr().out == lines(0)


@pytest.mark.slow
def test_duplicated_tasks_print_once(farm, cluster, program, capsys, monkeypatch):
    monkeypatch.setitem(scheduler.PATIENCE, True, Patience(0.3, 0.3))
    x = np.zeros(N, np.int32)
    program.count((N,), (1,), x, 0)
    workers = farm.services[1].workers
    for worker in workers:
        worker.suspend()
    try:
        assert program.count((N,), (1,), x, 1).duplicates
    finally:
        for worker in workers:
            worker.resume()
    wait_until(lambda: not any(each.is_lagging for each in cluster._context.fleet.devices))
    assert capsys.readouterr().out == lines(0, 1)


@pytest.mark.slow
@pytest.mark.parametrize("is_queued", [False, True])
def test_a_flood_is_cut_at_a_line(cluster, program, capsys, caplog, is_queued):
    count, width = 1 << 17, 509
    x = cluster.zeros(count, np.int32) if is_queued else np.zeros(count, np.int32)
    with caplog.at_level(logging.WARNING, "clspan"):
        printed = program.flood((count,), (64,), x).wait()._tally.printed
    assert "flood printed over 16 MiB" in caplog.text
    assert [int(line[:7]) for line in printed.splitlines()] == [*range(wire.MAX_PRINTED // width)]
    assert len(capsys.readouterr().out) == len(printed) == wire.MAX_PRINTED // width * width
    assert (np.asarray(x) == 1).all()
    program.say((N,), (1,), 3).wait()
    assert capsys.readouterr().out == lines(3)


def test_a_driver_that_prints_through_stdio(oclgrind_environment, capsys):
    with (
        Service(environment=oclgrind_environment) as service,
        Cluster([service.address]) as cluster,
    ):
        program, x = build(cluster), cluster.zeros(N, np.int32)
        for tag in range(3):
            program.count((N,), (N,), x, tag)
        cluster.finish()
        program.say((N,), (N,), 3).wait()
        assert capsys.readouterr().out == lines(0, 1, 2, 3)
        assert "item" not in service.log


def test_a_program_under_the_driver_gets_it_and_the_master_does_not(driver, program, capsys):
    script = f"""
        import numpy as np, pyopencl as cl
        queue = cl.CommandQueue(cl.create_some_context())
        program = cl.Program(queue.context, {SOURCE!r}).build()
        say, count, x = program.say, program.count, cl.Buffer(queue.context, 0, 4 * {N})
        for tag in range(0, 6, 2):
            say(queue, ({N},), (1,), np.int32(tag))
            count(queue, ({N},), (1,), x, np.int32(tag + 1))
        queue.finish()
    """
    assert driver.python(script).stdout == lines(*range(6))
    assert len(driver.kernels["say"]["work"]) == 2
    assert capsys.readouterr().out == ""


def test_a_closed_stream_does_not_fail_the_launch(program, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.StringIO())
    sys.stdout.close()
    assert program.say((N,), (1,), 1).wait()._tally.printed.decode() == lines(1)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the file is on disk")
def test_a_workers_file_keeps_threads_apart_and_stops_growing():
    with open(capture._new_file(), "r+b", buffering=0) as file, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda byte: [file.write(byte * 64) for _ in range(2000)], [b"a", b"b"] * 2))
        assert file.tell() == 4 * 2000 * 64
        with pytest.raises(PermissionError):
            for _ in range(100):
                file.write(bytes(1 << 20))
        assert KEPT_BYTES < file.tell() <= 2 * KEPT_BYTES


def test_a_node_spreads_floods_over_several_messages():
    ledger, text = Ledger(), bytes(KEPT_BYTES)
    for ticket in 100, 200, 300:
        run = ledger.open(ticket, 5, is_kept=True)
        for member in reversed(range(5)):
            ledger.begin(ticket + 1 + member, run, member, (), True)
            ledger.end(ticket + 1 + member, None, (0, [], text))
        ledger.end(ticket)
    for ticket in 100, 200, 300:
        assert ledger.seconds_until_due() == 0
        ((reported, _, value, _),) = ledger.take_events()
        assert (reported, [len(value[3][n]) for n in range(5)]) == (
            ticket,
            [KEPT_BYTES, 0, 0, 0, 0],
        )
    assert not ledger.events
