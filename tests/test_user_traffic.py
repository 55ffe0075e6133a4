"""Launches move, and make room for, only the bytes that they touch."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from reference import is_split
from services import Service
from tracing import QUICK_DRIVER

from master import Cluster
from master.ops.user import division, survey

pytestmark = pytest.mark.heavy

SOURCE = """
#define X get_global_id(0)
#define Y get_global_id(1)
kernel void add(global const int *a, global const int *restrict const b, global int c[], float t) {
    if (t < 1e9f) c[X] = a[X] + b[X]; else c[X] = 0;
}
kernel void blur(global const int *u, global int *v, int n) {
    int x = X, y = Y;
    v[y * n + x] = (u[max(y - 1, 0) * n + x] + u[min(y + 1, n - 1) * n + x] + u[y * n + x]) % 1009;
}
kernel void blur_across(global const int *u, global int *v, int n) {
    int y = X, x = Y;
    v[y * n + x] = u[max(y - 1, 0) * n + x] + u[y * n + x];
}
kernel void column(global const int *m, global int *out, int n, int c) { out[X] = m[X * n + c]; }
kernel void mark(global const uchar *flags, global int *out) { if (flags[X]) out[X] = 7; }
kernel void look_up(global const int *table, global const int *index, global int *out) {
    out[X] = table[index[X]];
}
kernel void bump(global int *x, global const int *optional) { /* } */
    #pragma OPENCL FP_CONTRACT OFF
    x[X] += optional ? optional[X] : 1;
}
kernel void product(global const int *a, global const int *b, global int *c, int k, int n) {
    int sum = 0;
    for (int i = 0; i < k; i++) sum += a[Y * k + i] * b[X * k + i];
    c[Y * n + X] = sum;
}
#define DEFINE(name) kernel void name(global int *x) { x[X] = x[X] * 3 + 1; }
DEFINE(by_macro)

kernel void count(global const uchar *pixels, global uint *bins) { atomic_inc(bins + pixels[X]); }
kernel void statistics(global const int *x, global int *s, global uint *largest) {
    atomic_add(s, x[X]); atomic_sub(s + 1, 2); atomic_dec(s + 2);
    atomic_min(s + 3, x[X]); atomic_max(s + 4, x[X]);
    atomic_and(s + 5, x[X] | 0x5555); atomic_or(s + 6, x[X] & 0x1111); atomic_xor(s + 7, x[X]);
    atomic_max(largest, x[X]);
}
typedef struct { int count, least; } Bin;
kernel void summarise(global const int *key, global Bin *bins) {
    atomic_inc(&bins[key[X]].count); atomic_min(&bins[key[X]].least, X);
}
kernel void ticket(global int *n, global int *out) { out[atomic_inc(n)] = 1; }
kernel void peek(global int *n, global int *out) { atomic_inc(n); out[X] = n[0] >= 0; }
kernel void clash(global int *n, global int *out) { atomic_add(n, 0); atomic_max(n, 5); }
kernel void swap(global int *n, global int *out) { atomic_xchg(n, 5); }
"""
N = 640


def integers(shape, low=0, high=1000, dtype=np.int32, seed=0):
    return np.random.default_rng(seed).integers(low, high, shape, dtype)


def blurred(u, steps=1):
    for _ in range(steps):
        u = (np.vstack([u[:1], u[:-1]]) + np.vstack([u[1:], u[-1:]]) + u) % 1009
    return u


@pytest.fixture(scope="module")
def services():
    options = "--threads", 1, "--memory", "12M"
    started = [Service("--name", name, *options, environment=QUICK_DRIVER) for name in "abc"]
    with started[0], started[1], started[2]:
        yield started


@pytest.fixture(scope="module")
def program(cluster):
    return cluster.program(SOURCE)


def test_only_inputs_go_and_only_outputs_come(program):
    a, b, c = integers((3, 400_000))
    expected = np.concatenate([(a + b)[:300_000], c[300_000:]])
    plan = program.add.explain((300_000,), None, a, b, c, 0)
    run = program.add((300_000,), None, a, b, c, 0)
    assert_array_equal(c, expected)
    assert (run.bytes_sent, run.bytes_received, len(run.work)) == (2_400_000, 1_200_000, 3)
    assert sum(sum(each.values()) for each in plan.bytes_sent.values()) == run.bytes_sent
    assert sum(sum(each.values()) for each in plan.bytes_received.values()) == run.bytes_received
    assert plan.buffers["c"] == "overwrites 1.2 MB of 1.6 MB"


def test_one_device_too_gets_only_what_it_needs(cluster):
    matrix, out = integers((N, N)), np.zeros(N, np.int32)
    run = cluster.on("a").program(SOURCE).column((N,), None, matrix, out, N, 5)
    assert_array_equal(out, matrix[:, 5])
    assert (run.bytes_sent, run.bytes_received) == (out.nbytes, out.nbytes)


def test_the_cut_runs_along_the_rows_whichever_dimension_counts_them(program):
    u, v = integers((2, N, N))
    assert program.blur.explain((N, N), None, u, v, N).cut_dimensions == (1,)
    assert program.blur_across.explain((N, N), (8, 8), u, v, N).cut_dimensions == (0,)
    run = program.blur((N, N), None, u, v, N)
    assert_array_equal(v, blurred(u))
    assert u.nbytes < run.bytes_sent < 1.06 * u.nbytes


def test_of_what_may_be_written_only_changes_come_back(program, monkeypatch):
    monkeypatch.setattr(division, "_COMPARE_BYTES_PER_SECOND", float("inf"))
    flags, out = np.zeros(400_000, np.uint8), integers(400_000, 10)
    flags[[5, 200_000, 399_999]] = 1
    expected = np.where(flags, 7, out)
    assert program.mark(flags.shape, None, flags, out).bytes_received == 12
    assert_array_equal(out, expected)


def test_an_index_from_data_costs_only_its_own_buffer(program):
    table, index, out = integers(1000), integers(400_000), np.zeros(400_000, np.int32)
    plan = program.look_up.explain(out.shape, None, table, index, out)
    line = 1 + SOURCE.split("\n").index("    out[X] = table[index[X]];")
    assert f"<source>:{line}: `out[X] = table[index[X]];`" in plan.buffers["table"]
    assert plan.buffers["index"] == "reads all 1.6 MB"
    run = program.look_up(out.shape, None, table, index, out)
    assert_array_equal(out, table[index])
    assert run.bytes_sent == index.nbytes + 3 * table.nbytes


def test_a_scalar_that_bears_on_no_index_causes_no_new_analysis(program, monkeypatch):
    made = []
    monkeypatch.setattr(survey, "Survey", lambda *a, real=survey.Survey: made.append(1) or real(*a))
    a, b, c = integers((3, 3000))
    for time in range(10):
        program.add(c.shape, None, a, b, c, time)
    assert len(made) <= 2
    matrix, out = integers((60, 50)), np.zeros(60, np.int32)
    for column in [0, 1, 2, 1, 0]:
        program.column((60,), None, matrix, out, 50, column)
        assert_array_equal(out, matrix[:, column])
    assert len(made) <= 5


@pytest.mark.parametrize("nodes", ["a", "abc"])
@pytest.mark.parametrize("kernel", ["bump", "by_macro"])
def test_arrays_may_be_larger_than_all_the_memory(cluster, nodes, kernel):
    x = integers(10_000_000)
    expected, rest = (x + 1, [None]) if kernel == "bump" else (3 * x + 1, [])
    run = cluster.on(*nodes).program(SOURCE)[kernel](x.shape, None, x, *rest)
    assert_array_equal(x, expected)
    assert run.bytes_sent == run.bytes_received == x.nbytes


def test_a_range_is_cut_both_ways_if_memory_requires(cluster):
    a, b = integers((2, 8, 500_000), high=3)
    c = np.zeros((8, 8), np.int32)
    launch = c.shape, (1, 1), a, b, c, a.shape[1], 8
    product = cluster.on("a", "b").program(SOURCE).product
    assert product.explain(*launch).cut_dimensions == (0, 1)
    product(*launch)
    assert_array_equal(c, a @ b.T)


def test_local_nodes_take_arrays_larger_than_their_memory(monkeypatch):
    from master.runtime import device

    real = device.Memory
    monkeypatch.setattr(device, "Memory", lambda *given: real(*given[:2], 4 << 20, *given[3:]))
    x = integers(3_000_000)
    expected = x + 1
    with Cluster.local() as cluster:
        cluster.program(SOURCE).bump(x.shape, None, x, None)
    assert_array_equal(x, expected)


def advance(program, u, v, steps):
    runs = []
    for _ in range(steps):
        runs.append(program.blur(u.shape, None, u, v, len(u)))
        u, v = v, u
    return runs


@pytest.mark.parametrize("n", [N, 1600, 2048])  # the larger pairs fit no one node
def test_cluster_arrays_stay_put_and_exchange_only_halos(cluster, program, n):
    start = integers((n, n))
    u, v = cluster.array(start), cluster.zeros((n, n), np.int32)
    runs = advance(program, u, v, 12)
    assert_array_equal(u.get(), blurred(start, 12))
    assert not any(copy.block is None for each in (u, v) for copy in each._buffer.copies)
    for run in runs[4:]:
        assert (run.bytes_sent, run.bytes_received, len(run.work)) == (0, 0, 3)
        assert run.bytes_between_nodes == 4 * start[0].nbytes


def test_divided_arrays_serve_every_other_operation(cluster, program):
    start = integers((N, N))
    u, v = cluster.array(start), cluster.zeros((N, N), np.int32)
    advance(program, u, v, 2)
    expected = blurred(start, 2)
    u[100:500, 3] = expected[100:500, 3] = 5
    program.bump((N * N,), None, u, v.copy())
    expected += blurred(start)
    out = np.zeros(N, np.int32)
    assert program.column((N,), None, u, out, N, 3).bytes_between_nodes < 0.02 * u.nbytes
    assert_array_equal(out, expected[:, 3])
    cluster.on("c").program(SOURCE).bump((N * N,), None, u, None)
    advance(program, u, v, 2)
    assert_array_equal(u.get(), blurred(expected + 1, 2))


def test_a_device_with_its_own_memory_touches_nothing_outside_its_blocks(
    start_service, oclgrind_environment, monkeypatch
):
    monkeypatch.setattr(division, "_SHIFT_BYTES", 0)
    services = [start_service("--name", name, environment=oclgrind_environment) for name in "xy"]
    start, pixels = integers((48, 48)), integers(3000, high=256, dtype=np.uint8)
    with Cluster([each.address for each in services], min_nodes=2, split="always") as cluster:
        program = cluster.program(SOURCE)
        u, v = cluster.array(start), cluster.zeros(start.shape, np.int32)
        assert all(map(is_split, advance(program, u, v, 4)))
        assert_array_equal(u.get(), blurred(start, 4))
        bins, out = np.zeros(256, np.uint32), np.zeros(30_000, np.int32)
        assert is_split(program.count(pixels.shape, None, pixels, bins))
        assert_array_equal(bins, np.bincount(pixels, minlength=256))
        program.mark(out.shape, None, np.tile(pixels, 10), out)
        assert_array_equal(out, 7 * (np.tile(pixels, 10) > 0))
    assert not any("Invalid" in each.log for each in services)


@pytest.mark.parametrize("is_resident", [False, True])
def test_a_histogram_spreads(cluster, program, is_resident):
    pixels, before = integers(500_000, high=256, dtype=np.uint8), integers(256, dtype=np.uint32)
    place = cluster.array if is_resident else np.copy
    given, bins = place(pixels), place(before)
    runs = [program.count(pixels.shape, None, given, bins) for _ in range(2)]
    assert_array_equal(bins, before + 2 * np.bincount(pixels))
    assert all(map(is_split, runs))
    assert runs[1].bytes_sent == (0 if is_resident else pixels.nbytes)


def test_every_kind_of_reduction_is_combined_exactly(program):
    x = integers(30_000, -(2**31), 2**31)
    s, largest = np.int32([5, 5, 5, 0, 0, -1, 2, 5, 99]), np.uint32([3])
    expected = [
        np.add.reduce(x, dtype=np.int32, initial=5),
        *(5 - 2 * len(x), 5 - len(x), x.min(), x.max()),
        np.bitwise_and.reduce(x | 0x5555),
        np.bitwise_or.reduce(x & 0x1111, initial=2),
        *(np.bitwise_xor.reduce(x, initial=5), 99),
    ]
    assert is_split(program.statistics(x.shape, None, x, s, largest))
    assert_array_equal(s, expected)
    assert largest[0] == x.view(np.uint32).max()


def test_fields_of_one_struct_may_be_reduced_differently(program):
    keys, bins = integers(9000, high=50), np.int32([[0, 1 << 30]] * 50)
    assert is_split(program.summarise(keys.shape, None, keys, bins))
    assert_array_equal(bins.T, np.unique(keys, return_index=True, return_counts=True)[:0:-1])


@pytest.mark.slow
def test_a_node_with_little_memory_gets_a_share_that_it_can_keep(services, start_service):
    small = start_service("--memory", "2M", "--threads", 1, environment=QUICK_DRIVER)
    addresses, start = [services[0].address, small.address], integers((1024, 1024))
    with Cluster(addresses, min_nodes=2, split="always") as cluster:
        u, v = cluster.array(start), cluster.zeros(start.shape, np.int32)
        *_, run = advance(cluster.program(SOURCE), u, v, 6)
        assert_array_equal(u.get(), blurred(start, 6))
        assert (run.bytes_sent, run.bytes_between_nodes) == (0, 2 * start[0].nbytes)


@pytest.mark.parametrize(
    ("kernel", "result"), [("ticket", 1024), ("peek", 1024), ("clash", 5), ("swap", 5)]
)
def test_other_atomics_run_whole(program, kernel, result):
    n, out = np.zeros(1, np.int32), np.zeros(1024, np.int32)
    run = program[kernel]((1024,), (4,), n, out)
    assert n[0] == result
    assert "global atomics" in run.why_whole
    assert (len(run.work), run.retries) == (1, 0)


def test_a_kernel_that_does_not_build_when_shifted_still_splits(cluster):
    source = """kernel void k(global int *x) {
        int clspan_origin_x = 2;
        x[get_global_id(0)] += clspan_origin_x;
    }"""
    x = np.zeros(400_000, np.int32)
    assert is_split(cluster.program(source).k(x.shape, None, x))
    assert (x == 2).all()


def test_a_device_with_a_thin_share_does_not_turn_the_cut_across_the_rows(cluster, program):
    """Its halo is large beside its rows, but turning the cut would move both arrays whole."""
    start = integers((N, N))
    u, v = cluster.array(start), cluster.zeros((N, N), np.int32)
    program.blur(u.shape, (160, 4), u, v, N).wait()
    placement = u._buffer.placement
    shares = dict(zip(placement.split.shares, (0.6, 0.025, 0.375)))
    placement.change_to(dataclasses.replace(placement.split, shares=shares))
    assert program.blur.explain(u.shape, (160, 4), v, u, N).cut_dimensions == (1,)
