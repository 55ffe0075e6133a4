"""Who counts as alive, on emulated machines that die, freeze and are cut off."""

import gc
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
from lab import Lab
from machines import ENDLESS, has_ended
from numpy.testing import assert_array_equal
from services import ROOT, wait_until

from master import KernelError

pytestmark = [pytest.mark.heavy, pytest.mark.slow]

BUMP = "kernel void bump(global int *x) { x[get_global_id(0)] += 1; }"
SPIN = f"cluster.program({ENDLESS!r}).f((1,), (1,), np.zeros(2, np.int32))"


@pytest.fixture(scope="module")
def lab():
    with Lab(3, "100mbit") as lab:
        yield lab


@pytest.fixture(scope="module", autouse=True)
def deserted():
    """A node, its workers, and a master that is stopped. Another master is cut off in a kernel.

    Both have bytes in flight. The last test looks at them, so the others fill the wait.
    """
    with Lab(1, "100mbit") as lab:
        (node,) = lab.nodes
        machines = [lab.machine(f"10.77.9.{number}/16") for number in (1, 2)]
        stopped, lost = (machine.master() for machine in machines)
        workers = []
        for master in stopped, lost:
            master.connect(repr([node.address]))
            master("len(x := cluster.array(np.arange(1 << 21, dtype=np.int32))), doubled(cluster)")
            workers += set(node.processes[1:]) - set(workers)
            sent = lab.counters(node).sent
            master("(future := cluster.submit(lambda: int(x.get()[-1]))).done()")
            if master is lost:
                master(f"cluster.submit(lambda: {SPIN}).done()")
            wait_until(lambda: lab.counters(node).sent > sent + 200_000)  # noqa: B023
            if master is stopped:
                master.process.send_signal(signal.SIGSTOP)
        wait_until(lambda: workers[1].cpu_times().user > workers[0].cpu_times().user + 0.2)
        lab.switch.ip(f"link set dev {machines[1].port} nomaster")
        yield node, workers, stopped


def links(cluster):
    return {link.name: link for link in list(cluster._context.fleet.members.links.values())}


def bump(cluster):
    x = np.zeros(64, np.int32)
    run = cluster.program(BUMP).bump((64,), (1,), x)
    assert_array_equal(x, 1)
    return run


def test_silent_nodes_are_given_up_and_rejoin_under_their_names(lab):
    frozen, cut, _ = lab.nodes
    with lab.cluster(split="always") as cluster:
        assert len(bump(cluster).work) == 3
        before = links(cluster)
        lab.freeze(frozen)
        lab.cut(cut)
        assert list(bump(cluster).work) == ["n3/cpu0"]
        for name in "n1", "n2":
            wait_until(lambda: before[name].ended.done)  # noqa: B023
            assert "silent" in str(before[name].ended.error)
        lab.thaw(frozen)
        lab.restart(cut, new_address=True)  # its announcement is lost
        lab.reconnect(cut)
        wait_until(lambda: sorted(links(cluster)) == ["n1", "n2", "n3"], 20)
        assert links(cluster)["n2"].address.startswith(f"{cut.address}:")
        assert links(cluster)["n3"] is before["n3"]
        assert len(bump(cluster).work) == 3
        wait_until(lambda: not cluster._context.fleet.problems(), 20)


def test_a_full_link_and_a_long_message_are_not_death():
    """The message is a program, which takes longer to arrive than a node may be silent."""
    with Lab(1, "3mbit") as lab, lab.cluster() as cluster:
        before, values = links(cluster), np.arange(1 << 15, dtype=np.int32)
        moving = cluster.submit(lambda: cluster.array(values).get())
        x = np.zeros(8, np.int32)
        cluster.program(f"// {'x' * (3 << 19)}\n{BUMP}").bump((8,), (1,), x)
        assert_array_equal(x, 1)
        assert_array_equal(moving.result(), values)
        assert links(cluster) == before
        assert lab.counters(lab.master).sent > lab.counters(lab.master).received > values.nbytes


def test_a_partition_breaks_routes_and_a_stopped_worker_is_replaced(lab):
    a, b, c = lab.nodes
    with lab.cluster() as cluster:
        x = cluster.on("n1").array(np.zeros(64, np.int32))
        for name in "n2", "n1", "n3":
            assert cluster.on(name).program(BUMP).bump((64,), (1,), x).bytes_between_nodes
        before, worker = links(cluster), c.processes[1]
        routes = [before[one].routes[before[other]] for one, other in (("n1", "n2"), ("n2", "n1"))]
        assert all(route.is_open for route in routes)
        worker.suspend()
        held_up = cluster.submit(bump, cluster.on("n3"))
        lab.partition([a], [b])
        wait_until(lambda: not any(route.is_open for route in routes), 20)
        lab.heal()
        assert before["n1"].routes[before["n3"]].is_open
        assert held_up.result(30).work
        assert has_ended(worker) and "was stopped by a signal" in c.service.log
        assert links(cluster) == before


def test_failures_are_forgotten_once_nothing_can_name_them(lab):
    with lab.cluster(nodes=[lab.nodes[0].address], kernel_timeout=0.05) as cluster:
        with pytest.raises(KernelError, match="limit"):
            cluster.program(ENDLESS).f((1,), (1,), np.zeros(2, np.int32))
        bump(cluster)
        failures = links(cluster)["n1"].failures
        wait_until(lambda: (gc.collect(), not failures._by_origin)[1], 20)
        bump(cluster)


def test_the_command_leaves_nothing_behind_when_it_is_killed():
    Lab(0).close()  # skips the test where there can be no lab
    script = "import master; print(master.Cluster(min_nodes=1).nodes[0].name, flush=True); input()"
    command = [sys.executable, "benchmarks/lab.py", "--nodes=1", "--", "python", "-c", script]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as process:
        assert process.stdout.readline() == "n1\n"
        started = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        wait_until(lambda: all(map(has_ended, started)))


def test_a_master_that_is_cut_off_loses_its_session_and_a_stopped_one_does_not(deserted):
    node, (kept, ended), stopped = deserted
    wait_until(lambda: "master 10.77.9.2 left" in node.service.log, 40)
    assert has_ended(ended)
    stopped.process.send_signal(signal.SIGCONT)
    assert stopped("future.result(), doubled(cluster)") == [(1 << 21) - 1, True]
    assert not has_ended(kept)
    assert "10.77.9.1 left" not in node.service.log
