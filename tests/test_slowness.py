"""Why a loop is slow: the verdict on made-up times, and what real launches record for it."""

import numpy as np
import pytest
from tracing import QUICK_DRIVER

from master import Cluster
from master.plan.slowness import Fault, Movement, Turn, causes
from master.runtime.queue import history

MS, MB = 1e-3, 1 << 20
TRANSPOSED = Movement(Fault.BETWEEN_NODES, "a", 2 * MB, 4 * MB)
HALO = Movement(Fault.BETWEEN_NODES, "a", 32 << 10, 4 * MB)
SOURCE = """
#define I get_global_id(0)
kernel void bump(global float *x) { x[I] += 1; }
kernel void pick(global float *to, global const float *from, uint n) {
    to[I] = from[as_uint(to[I]) % n];
}
kernel void blur(global float *to, global const float *from, float dt, int seed) {
    to[I + 1] = dt * (from[I] + from[I + 2]) + seed;
}
kernel void shift(global float *to, global const float *from, int by, int t, float s) {
    if ((I + t) & 1) to[I] += s * from[I + by];
}"""
N = 1 << 14


def turn(total, kernel, *movements, label="k", form=0, idle=0, changed=()):
    return Turn(label, form, idle * MS, total * MS, kernel * MS, movements, changed)


def verdict(turns):
    return [cause[:3] for cause in causes(turns)]


@pytest.mark.parametrize(
    "turns",
    [
        pytest.param([], id="nothing"),
        pytest.param([turn(900, 1, TRANSPOSED, changed="t")] * 4, id="too few"),
        pytest.param([turn(5.2, 5, HALO)] * 50, id="stencil"),
        pytest.param([turn(30, 5, HALO)] * 50, id="halo on a loaded machine"),
        pytest.param([turn(110, 100, TRANSPOSED, changed="t")] * 50, id="the kernel dominates"),
        pytest.param([turn(900, 1, TRANSPOSED)] * 2 + [turn(1.1, 1)] * 6, id="warming up"),
        pytest.param([turn(1.1, 1)] * 20 + [turn(500, 1, TRANSPOSED)], id="one move"),
        pytest.param([turn(20, 20), turn(0.5, 0.02, label="tiny")] * 20, id="a tiny helper"),
        pytest.param([turn(20, 20, form=1), *[turn(0.5, 0.02)] * 3] * 20, id="several sizes"),
        pytest.param([turn(9, 1, TRANSPOSED, idle=200)] * 20, id="the caller dominates"),
        pytest.param(
            [turn(9, 1, TRANSPOSED)] * 20 + [turn(9, 1, TRANSPOSED, idle=5000)], id="rest"
        ),
        pytest.param([turn(1, 0.02)] * 20 + [turn(1, 0.02, label="new")], id="first launch"),
        pytest.param([turn(1, 0.02)] * 20 + [turn(900, 899)], id="now long"),
        pytest.param([turn(1, 0.95), turn(1.1, 1), turn(3, 2.9)] * 9, id="1 ms, under load"),
        pytest.param([turn(12, 12), *[turn(0.1, 0.03)] * 7] * 4, id="work at some steps"),
    ],
)
def test_no_alarm(turns):
    assert not causes(turns)


def test_brief_launches_lose_to_overhead():
    overhead = [(Fault.OVERHEAD, "k", "")]
    assert verdict([turn(1, 0.1, HALO)] * 5) == overhead
    assert verdict(([turn(0.01, 0.03)] * 30 + [turn(5, 4), turn(0.01, 0.03)]) * 2) == overhead


def test_load_and_bursts_do_not_hide_overhead():
    overhead = [(Fault.OVERHEAD, "k", "")]
    held_up = [*[turn(0.02, 0.08)] * 7, turn(4, 4)] * 3
    assert verdict(held_up) == overhead
    assert causes(held_up)[0].kernel_seconds == pytest.approx(0.08 * MS)
    assert verdict([turn(4, 0.25), *[turn(0.02, 0.25)] * 3] * 5) == overhead


def test_the_culprit_is_named_whichever_kernel_ran_last():
    turns = [turn(9, 1, TRANSPOSED, label="turn"), turn(4, 1, changed="t"), turn(1, 1, label="z")]
    assert set(verdict(turns * 9)) == {
        (Fault.BETWEEN_NODES, "turn", "a"),
        (Fault.NEW_PLANS, "k", "t"),
    }


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in QUICK_DRIVER.items():
            patch.setenv(name, value)
        # The times are made up, so that a verdict depends only on what was moved and planned.
        patch.setattr(history, "_turn", lambda t: Turn(*t[:2], 0, 9 * MS, 3 * MS, *t[5:]))
        with Cluster.local(2, split="always") as cluster:
            yield cluster


@pytest.fixture(scope="module")
def program(cluster):
    return cluster.program(SOURCE)


def test_a_numpy_array_is_named(program):
    x = np.zeros(N, np.float32)
    first, *_, last = (program.bump((N,), (64,), x) for _ in range(6))
    assert first.why_slow is None
    assert last.why_slow.startswith("bump moves x (131 kB) to or from NumPy")
    assert f"slow: {last.why_slow}" in str(last)
    assert "bump moves x (131 kB)" in last._repr_html_()


def test_so_is_an_array_that_the_user_reads_at_each_step(cluster, program):
    x = cluster.zeros(N, np.float32)
    for _ in range(6):
        run = program.bump((N,), (64,), x)
        x.get()
    assert run.why_slow.startswith("bump moves x (65.5 kB) between the master and the nodes")


def test_an_array_that_changes_hands_is_named_but_a_halo_is_not(cluster, program):
    a, b = cluster.zeros((N + 2,), np.float32), cluster.zeros((N + 2,), np.float32)
    for step in range(24):
        run = program.blur((N,), (64,), a, b, step / 2, step)
        a, b = b, a
    assert run.bytes_between_nodes and run.why_slow is None
    for _ in range(24):
        run = program.pick((N,), (64,), a, b, N)
        a, b = b, a
    assert run.why_slow.startswith("pick moves from (")
    assert "between nodes" in run.why_slow


def test_only_the_argument_that_forces_plans_is_named(cluster, program):
    a, b = cluster.zeros(N, np.float32), cluster.zeros(2 * N, np.float32)
    for step in range(14):
        run = program.shift((N,), (64,), a, b, 100 * step, step, step / 2)
    assert "for each new value of by:" in run.why_slow
    for step in range(6):
        run = program.bump((N // 2,), (64,), b, global_offset=(64 * step,))
    assert "for each new value of global_offset:" in run.why_slow


@pytest.mark.heavy
@pytest.mark.slow
def test_a_products_operands_have_names_too(cluster):
    a, b = cluster.zeros((64, 64), np.float32), np.ones((64, 64), np.float32)
    for _ in range(6):
        cluster.matmul(a, b)
    assert cluster.last_run.why_slow.startswith("matmul moves b (")


@pytest.mark.slow
def test_a_reduction_is_judged_too(cluster, monkeypatch):
    monkeypatch.setattr(history, "_turn", lambda t: Turn(*t[:2], 0, MS, MS / 10, *t[5:]))
    x = cluster.zeros(N, np.float32)
    for _ in range(6):
        x.sum()
        cluster.finish()  # or the last sum might end first, as none needs another
    assert cluster.last_run.why_slow.startswith("launch overhead")
