"""Operators, reductions and views of cluster arrays. CLSPAN_ARITHMETIC_SEEDS=N tries more."""

import collections
import copy
import math
import os
import re

import numpy as np
import pytest
from array_twins import (
    assert_same,
    check_operator,
    check_reduction,
    check_some_operator,
    check_some_reduction,
    need_double,
    values,
)
from gemm_variants import families
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices
from IPython.lib.pretty import pretty
from numpy.testing import assert_array_equal

from master import Cluster, ClusterError, KernelError
from master.net.outcome import Outcome
from master.ops.arithmetic import job
from master.ops.arithmetic.formulas import boxes

SEEDS = int(os.environ.get("CLSPAN_ARITHMETIC_SEEDS", "0"))
STENCIL = """
kernel void stencil(global const float *u, global float *v, int side)
{
    const int x = get_global_id(0), y = get_global_id(1), i = y * side + x;
    v[i] = 4 * u[i] - (x ? u[i - 1] : 0) - (x < side - 1 ? u[i + 1] : 0)
                    - (y ? u[i - side] : 0) - (y < side - 1 ? u[i + side] : 0);
}
"""


def floats(*shape):
    return values(np.random.default_rng(math.prod(shape)), shape, "f4", extremes=False)


def moved(run):
    return run.bytes_sent + run.bytes_received + run.bytes_between_nodes


@pytest.fixture
def checked(start_service, oclgrind_environment):
    """Connects to two nodes of Oclgrind, which compiles quickly and checks every access."""
    environment = {**oclgrind_environment, "OCLGRIND_DATA_RACES": "1"}
    nodes = [start_service(environment=environment) for _ in range(2)]
    with Cluster([node.address for node in nodes], min_nodes=2, split="always") as cluster:
        yield cluster
    for node in nodes:
        assert not re.search(r"Kernel:|OCLGRIND FATAL", node.log), node.log[:4000]


@pytest.fixture
def use_family(monkeypatch):
    job._arch.cache_clear()
    yield lambda name: monkeypatch.setattr(job, "candidates", lambda _, real: families(real)[name])
    job._arch.cache_clear()


@pytest.mark.slow
@pytest.mark.timeout(240 + 10 * SEEDS)
def test_seeded_calls_on_the_installed_driver(cluster):
    need_double(cluster)
    for seed in range(SEEDS or 10):
        check_some_operator(cluster, seed, 100_000)
        check_some_reduction(cluster, seed, 100_000)


@pytest.mark.slow
@pytest.mark.heavy
@pytest.mark.timeout(240 + 10 * SEEDS)
@pytest.mark.parametrize("family", ["cpu", "gpu"])
def test_seeded_calls_under_oclgrind(checked, use_family, family):
    use_family(family)
    for seed in range(SEEDS or 25):
        check_some_operator(checked, (seed, ord(family[0])), 200)
        check_some_reduction(checked, (seed, ord(family[0])), 200)


@pytest.mark.slow
def test_the_kernels_for_vc4cl(checked, use_family):
    use_family("videocore")
    x, y = floats(3, 37), values(np.random.default_rng(0), (3, 37), "i4")
    for name, axis in ("add", None), ("floordiv", 0), ("lt", 1):
        check_operator(checked, name, x, x[0])
        check_operator(checked, name, y, y[:, :1])
        check_reduction(checked, "sum", x, axis=axis)


@pytest.mark.parametrize(
    ("name", "left", "right"),
    [
        ("floordiv", "f4", "f4"),
        ("mod", "f8", "f8"),
        ("floordiv", "i4", "i4"),
        ("pow", "u8", "u8"),
        ("pow", "f8", "f8"),
        ("le", "i8", "u8"),
        ("itruediv", "f2", "f2"),
        ("lt", "u1", -1),
        ("ge", "i1", 300),
        ("add", "?", "?"),
        ("sub", "?", "?"),
        ("add", "u1", 256),
        ("iadd", "i4", 0.5),
        ("pow", "i2", -1),
    ],
)
@pytest.mark.slow
def test_the_rules_that_c_lacks(cluster, name, left, right):
    if left == "f8":
        need_double(cluster)
    random, one = np.random.default_rng(0), cluster.on("a")
    a, b = (values(random, (999,), x) if isinstance(x, str) else x for x in (left, right))
    check_operator(one, name, a, b)


@pytest.mark.parametrize("shape", [(70_001,), (7, 20_011), (301, 257), (9, 7, 3, 900)])
def test_any_shape_is_split_anywhere(cluster, shape):
    x = floats(*shape)
    for other in x, x[0], x[..., :1]:
        check_operator(cluster, "sub", x, np.asarray(other))
        assert len(cluster.last_run.work) == 2
    for axis in None, 0, -1, tuple(range(0, len(shape), 2)):
        check_reduction(cluster, "mean", x, axis=axis)
        assert len(cluster.last_run.work) == 2


def test_arrays_of_no_elements(cluster):
    x = cluster.zeros((0, 3), np.float32)
    assert_same(x - 1, np.zeros((0, 3), "f4"))
    assert_same(x.sum(axis=0), np.zeros(3, "f4"))
    assert_same(x.mean(), np.float32("nan"))
    assert_same(x.max(axis=1), np.zeros(0, "f4"))
    assert_same(x.reshape(-1) @ x.reshape(-1), np.float32(0))
    with pytest.raises(ValueError, match="no elements"):
        x.min()


def test_fill_and_astype(cluster):
    x = cluster.array(twin := floats(50_000) * 100)
    assert_same(x.astype(np.int8), twin.astype(np.int32).astype(np.int8))
    assert x.astype("f4", copy=False) is x and x.astype("f4") is not x
    x.view[7:].fill(x.view[3])
    x.view[:2].fill(1.5)
    twin[7:], twin[:2] = twin[3], 1.5
    assert_same(x, twin)
    with pytest.raises(OverflowError):
        cluster.zeros(2, np.uint8).fill(256)


@given(st.data(), array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=5))
def test_a_view_shares_exactly_what_is_contiguous(cluster, data, shape):
    twin = np.arange(math.prod(shape), dtype=np.int16).reshape(shape)
    index = data.draw(basic_indices(shape, allow_newaxis=True))
    x, picked = cluster.array(twin), np.asarray(twin[index])
    if not (np.diff(picked.ravel()) == 1).all():
        with pytest.raises(ValueError, match="contiguous run"):
            x.view[index]
        return
    assert_same(x.view[index], picked)
    x.view[index].reshape(-1).fill(-1)
    twin[index] = -1
    assert_same(x, twin)


def test_views_that_overlap_are_updated_as_in_numpy(cluster):
    m = cluster.array(twin := floats(200, 301))
    for ours, theirs in (m.view, twin), (m.reshape(-1).view, twin.reshape(-1)):
        for array in ours, theirs:
            array[1:] -= array[:-1]
            array[:] -= array[3]
            array[2] -= array[190]
            array[5:9] = array[6:10]
        assert_same(m, twin)


def test_a_view_keeps_its_array_and_serves_everywhere(cluster):
    twin = floats(3, 64, 64)
    part = cluster.array(twin).view[1:].view[1]
    result = cluster.zeros((2, 64, 64), np.float32)
    cluster.program(STENCIL).stencil((64, 64), None, part, result.view[1], 64)
    neighbours = twin[2, [4, 6, 5, 5], [5, 5, 4, 6]]
    assert result[1, 5, 5] == pytest.approx(4 * twin[2, 5, 5] - neighbours.sum(), abs=1e-4)
    assert not result[0].any()
    assert_array_equal(part.copy().get(), twin[2])
    part.free()
    with pytest.raises(ClusterError, match="freed"):
        part.reshape(-1)


def test_a_view_takes_any_cluster_array(cluster):
    z = cluster.array(twin := np.arange(8) * 1j)
    z.view[:6], twin[:6] = z.view[None, 2:], twin[2:].copy()
    assert_same(z, twin)


def test_work_row_by_row_leaves_few_blocks(cluster):
    one = cluster.on("a")
    m, row = one.zeros((6000, 64), np.float32), one.array(floats(64))
    for number in range(0, 6000, 100):
        m.view[number] -= row
    assert_array_equal(m[::100], [-floats(64)] * 60)
    assert sum(bool(each.block) for each in m._buffer.copies) <= 2


@pytest.mark.slow
def test_a_product_converts_cluster_arrays_on_the_nodes(cluster):
    need_double(cluster)
    a, b = floats(200, 300), floats(300).astype(float)
    product = cluster.on("a").array(a) @ cluster.on("a").array(b)
    assert cluster.last_run.bytes_sent < 100
    np.testing.assert_allclose(product.get(), a @ b, atol=1e-9)


def test_a_full_queue_waits_for_a_run_that_has_not_ended(cluster):
    """A run on one device may end before an earlier one on several. Waiting for it would spin."""
    device = copy.copy(cluster._context.fleet.devices[0])
    device._backlog, runs = collections.deque(), [Outcome() for _ in range(5)]
    for run in runs:
        device.note_queued(run, 1.0)
    assert device.congestion() is runs[2]
    runs[2].settle()
    assert device.congestion() is runs[0]


def test_a_row_is_worked_on_where_it_lies(cluster):
    m = cluster.array(floats(512, 512)) - 1
    m.view[500] -= 1
    assert (list(cluster.last_run.work), moved(cluster.last_run)) == ([cluster.devices[1].name], 0)


def test_the_copy_of_a_divided_array_is_divided(cluster):
    x = cluster.array(floats(600, 512))
    (x - 1).get()
    x.copy() - 1
    assert (len(cluster.last_run.work), moved(cluster.last_run)) == (2, 0)


def test_arithmetic_follows_the_borders_of_coarse_work_groups(cluster):
    stencil, u = cluster.program(STENCIL).stencil, cluster.array(floats(330, 330))
    v = u.copy()
    for _ in range(4):
        stencil((330, 330), (2, 30), u, v, 330)
        u = u - v
    assert (len(cluster.last_run.work), moved(cluster.last_run)) == (2, 0)


def solve(cluster, side, iterations, between=lambda: None):
    """Conjugate gradients. Returns the solution, and the runs of the last iteration."""
    stencil, r = cluster.program(STENCIL).stencil, cluster.array(floats(side * side))
    x, p, q, square = cluster.zeros(r.shape, r.dtype), r.copy(), r.copy(), r @ r

    def noted(result):
        runs.append(cluster.last_run)
        return result

    for _ in range(iterations):
        runs = []
        noted(stencil((side, side), None, p, q, side))
        alpha = noted(square / noted(p @ q))
        x -= noted(alpha * p)
        r -= noted(alpha * q)
        previous, square = noted(square), noted(r @ r)
        p = noted(r - noted(noted(square / (0 - previous)) * p))
        between()
    return x.get(), runs


@pytest.mark.heavy
@pytest.mark.parametrize("side", [1024, 1000])
def test_a_solver_moves_only_halos_and_gives_one_devices_bits(cluster, side):
    x, runs = solve(cluster, side, 8)
    assert not any(run.bytes_sent or run.bytes_received for run in runs)
    assert len(runs[0].work) == len(runs[1].work) == len(runs[-1].work) == 2
    assert sum(map(moved, runs)) < 0.02 * x.nbytes
    assert_array_equal(x, solve(cluster.on("a"), side, 8)[0])


@pytest.mark.heavy
@pytest.mark.slow
def test_a_lost_node_changes_no_bit_of_a_solution(services, start_service, cluster):
    doomed, turns = start_service("--threads", 1), iter(range(12))
    addresses = [each.address for each in (*services, doomed)]
    with Cluster(addresses, min_nodes=3, split="always") as trio:

        def lose_one():
            if next(turns) == 6:
                trio.finish()
                doomed.stop()

        x, runs = solve(trio, 300, 12, lose_one)
        assert len(runs[-1].work) == 2
    assert_array_equal(x, solve(cluster, 300, 12)[0])


@pytest.mark.heavy
@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2, 400_000), (900, 1000), (250_000,)])
def test_arrays_larger_than_the_nodes(start_service, shape):
    nodes = [start_service("--memory", "2M").address for _ in range(2)]
    with Cluster(nodes, min_nodes=2) as small:
        x = floats(*shape)
        check_operator(small, "sub", x, x)
        check_operator(small, "isub", x, np.asarray(x[0]))
        for axis in None, 0:
            check_reduction(small, "mean", x, axis=axis)


def test_a_loop_is_planned_once_whatever_its_numbers(cluster, monkeypatch):
    x, plans, plan = cluster.on("a").zeros(100, np.float32), [], job.FormulaJob.plan
    monkeypatch.setattr(job.FormulaJob, "plan", lambda *given: plans.append(1) or plan(*given))
    for number in range(200):
        x = x - number
    assert_same(x, np.full(100, -199 * 100, "f4"))
    assert len(plans) < 50


def test_misuse_is_named(cluster, services):
    x = cluster.zeros((2, 3), np.float32)
    for call, error, message in [
        (lambda: x + cluster.zeros(2), ValueError, r"\(2, 3\).*\(2,\)"),
        (lambda: x.view[0].__iadd__(x), ValueError, "cannot hold a result"),
        (lambda: x * 1j, TypeError, "not complex64"),
        (lambda: cluster.zeros(2, "S3").sum(), TypeError, "takes booleans, integers and floats"),
        (lambda: x + "1", TypeError, "unsupported operand"),
        (lambda: x.sum(axis=2), ValueError, "axis 2 is out of bounds"),
        (lambda: x.sum(axis=(0, 0)), ValueError, "repeated axis"),
        (lambda: x.reshape(4), ValueError, "cannot reshape"),
        (lambda: x.view(np.int32), TypeError, "astype"),
        (lambda: x.argmax(), AttributeError, r"x.get\(\).argmax"),
        (lambda: x.fill([1, 2, 3]), ValueError, "one value"),
    ]:
        with pytest.raises(error, match=message):
            call()
    with Cluster([services[0].address]) as other, pytest.raises(ValueError, match="another clus"):
        x + other.zeros(3)


def test_a_device_without_a_type_is_left_out(cluster, monkeypatch):
    monkeypatch.setattr(job.Traits, "has_double", False)
    with pytest.raises(KernelError, match="does not support float64"):
        (cluster.array([1, 2]) / 2).get()


def test_a_number_prints_as_its_value(cluster):
    total = cluster.array(np.float32(2.5))
    assert (str(total), f"{total:.2f}") == ("2.5", "2.50")
    assert (total.item(), round(total, 1), pretty(total)) == (
        2.5,
        2.5,
        "ClusterArray(2.5, dtype=float32)",
    )
    assert repr(total) == "ClusterArray(shape=(), dtype=float32)"


@given(st.data(), array_shapes(max_dims=4, max_side=4))
def test_boxes_cover_a_run_in_order(data, grid):
    start, stop = sorted(data.draw(st.integers(0, math.prod(grid))) for _ in range(2))
    cells = np.arange(math.prod(grid)).reshape(grid)
    found = list(boxes(grid, range(start, stop)))
    assert [n for box in found for n in cells[np.ix_(*box)].ravel()] == list(range(start, stop))
    assert len(found) < 2 * len(grid)
