"""Cluster arrays that are views of one buffer see each other's writes, at any offset."""

import gc

import numpy as np
import pytest
from farm import numbers, spread
from numpy.testing import assert_allclose, assert_array_equal
from services import Service

from master import Cluster, ClusterError

SOURCE = """
kernel void spread(global uint *to, global const uint *from) {
    int i = get_global_id(0) + 1;
    to[i] = from[i - 1] * 3 + from[i] + from[i + 1] * 7 + 1;
}
kernel void count(global uint *bins, global uint *marks, global const uint *x, global uint *host) {
    uint i = get_global_id(0);
    atomic_inc(&bins[x[i] % 8]);
    if (x[i] & 1) marks[i] = x[i];
    host[i] = i;
}
kernel void chain(global uint *a, global uint *b, global uint *out, int gap) {
    int i = get_global_id(0);
    a[i + gap] += 5;
    out[i] = b[i] * 3;
    b[i] += 1;
}
kernel void add(global uint *to, global const uint *a, global const uint *b) {
    to[get_global_id(0)] = a[get_global_id(0)] + b[get_global_id(0)];
}
kernel void pair(global uint *a, global uint *b) {
    a[get_global_id(0)] = 1;
    b[get_global_id(0)] = 2;
}
kernel void stray(global uint *out, global const uint *x, int far) {
    int i = get_global_id(0);
    uint outside = x[i - far] | x[i + far] | x[i - 1] | x[i + 1];
    out[i] = x[i] + (outside & (far < 0 ? ~0u : 0));
}
"""


@pytest.fixture(scope="module")
def program(cluster):
    return cluster.program(SOURCE)


def part(array, start, count):
    return array._view(4 * start, (count,), np.uint32)


@pytest.mark.parametrize("n", [258, 300_002], ids=["small", "with shifted pointers"])
def test_launches_on_parts_and_on_the_whole(cluster, program, n):
    twin = numbers(3 * n + 10)
    whole, other = cluster.array(twin), cluster.zeros(twin.shape, np.uint32)
    for _ in range(4):
        for to, origin in (1, n + 3), (n + 3, 2 * n + 7), (2 * n + 7, 1), (1, 2 * n + 7):
            run = program.spread((n - 2,), (8,), part(whole, to, n), part(whole, origin, n))
            spread(twin[to : to + n], twin[origin : origin + n])
        program.spread((len(twin) - 2,), (2,), other, whole)
    expected = np.zeros_like(twin)
    spread(expected, twin)
    assert len(run.work) == 2
    assert_array_equal(whole, twin)
    assert_array_equal(other, expected)


def test_a_blocking_launch_reduces_into_one_view_and_writes_another(cluster, program):
    twin = numbers(1000)
    whole, x = cluster.array(twin), twin[600:856].copy()
    views = part(whole, 3, 8), part(whole, 11, 256), part(whole, 600, 256)
    assert len(program.count((256,), (8,), *views, np.zeros(256, np.uint32)).work) == 2
    twin[3:11] += np.bincount(x % 8).astype(np.uint32)
    twin[11:267][x % 2 == 1] = x[x % 2 == 1]
    assert_array_equal(whole, twin)


def test_going_through_rows_leaves_few_copies(cluster, program):
    twin = numbers(80 * 18).reshape(80, 18)
    matrix = cluster.array(twin)
    for row in range(1, 80):
        program.spread((16,), (8,), part(matrix, 18 * row, 18), part(matrix, 18 * (row - 1), 18))
        spread(twin[row], twin[row - 1])
    assert_array_equal(matrix, twin)
    assert len(matrix._buffer.copies) < 40


@pytest.mark.slow
def test_reads_writes_copies_and_products_of_a_view(cluster):
    twin = np.random.default_rng(0).random(100)
    whole = cluster.array(twin)
    matrix, same = whole._view(8 * 7, (6, 6), np.float64), twin[7:43].reshape(6, 6)
    matrix[2, 1:4] = same[2, 1:4] = 5
    assert_array_equal(matrix[:, 2], same[:, 2])
    assert_array_equal(matrix.copy(), same)
    assert_allclose(matrix @ matrix, same @ same)
    assert_array_equal(matrix._view(48, (16,), np.uint8), same[1, :2].view(np.uint8))
    assert_array_equal(whole, twin)


def test_a_view_keeps_its_buffer_until_that_is_freed(cluster):
    view = part(cluster.array(numbers(8)), 2, 4)
    gc.collect()
    assert_array_equal(view, numbers(8)[2:6])
    inner = part(view, 1, 1)
    view.free()
    with pytest.raises(ClusterError, match="freed"):
        inner.get()


def test_bad_views_are_refused(cluster, program):
    whole = cluster.zeros(64, np.uint32)
    with pytest.raises(ValueError, match="outside"):
        part(whole, 60, 5)
    with pytest.raises(ValueError, match="not a multiple of its 4-byte elements"):
        program.spread((8,), None, part(whole, 0, 10), whole._view(38, (10,), np.uint32))


@pytest.fixture(scope="module", params=["shared memory", "own memory"])
def either(request, cluster):
    if request.param == "shared memory":
        yield cluster
        return
    with Service(environment=request.getfixturevalue("oclgrind_environment")) as service:  # noqa: SIM117
        with Cluster([service.address]) as checked:
            yield checked


def test_a_kernel_sees_its_own_writes_through_an_overlapping_view(either):
    chain, twin = either.program(SOURCE).chain, numbers(1000)
    whole, out = either.array(twin), either.zeros(256, np.uint32)
    for first, second in [(0, 32), (64, 320), (0, 32), (0, 32)]:
        gap = second - first
        run = chain((256,), (8,), part(whole, first, gap + 256), part(whole, second, 300), out, gap)
        twin[second : second + 256] += 5
        assert_array_equal(out, twin[second : second + 256] * 3)
        twin[second : second + 256] += 1
        assert len(run.work) == len(either.devices)
    assert_array_equal(whole, twin)


@pytest.mark.parametrize("start", [9, 32], ids=["unaligned", "with shifted pointers"])
def test_large_overlapping_views_are_split(cluster, program, start):
    n, twin = 400_000, numbers(400_100)
    whole, out = cluster.array(twin), cluster.zeros(n, np.uint32)
    for _ in range(3):
        run = program.chain((n,), (8,), whole, part(whole, start, n), out, start)
        twin[start : start + n] += 6
    assert len(run.work) == 2
    assert_array_equal(whole, twin)
    assert_array_equal(out, (twin[start : start + n] - 1) * 3)


def test_views_that_are_only_read_may_overlap_anywhere(cluster, program):
    twin = numbers(300)
    whole, out = cluster.array(twin), cluster.zeros(256, np.uint32)
    assert len(program.add((256,), (8,), out, whole, part(whole, 7, 256)).work) == 2
    assert_array_equal(out, twin[:256] + twin[7:263])


def test_a_race_through_overlapping_views_runs_whole(cluster, program):
    whole = cluster.zeros(400, np.uint32)
    run = program.add((256,), (8,), part(whole, 32, 256), whole, whole)
    assert len(run.work) == 1
    assert "race" in run.why_whole


def test_aligned_views_use_their_buffers_block(either):
    one, twin = either.on(either.nodes[0]), numbers(1024)
    whole, add = one.array(twin), one.program(SOURCE).add
    (block,) = (copy.block for copy in whole._buffer.copies)
    for to, a, b in [(0, 1, 2), (3, 0, 1), (1, 3, 2)] * 2:
        add((256,), (8,), *(part(whole, 256 * each, 256) for each in (to, a, b)))
        quarters = twin.reshape(4, 256)
        quarters[to] = quarters[a] + quarters[b]
    one.program(SOURCE).chain((256,), (8,), part(whole, 0, 256), whole, part(whole, 512, 256), 0)
    twin[512:768] = (twin[:256] + 5) * 3
    twin[:256] += 6
    one.program(SOURCE).pair((256,), (8,), part(whole, 256, 256), part(whole, 768, 256))
    twin[256:512], twin[768:] = 1, 2
    assert_array_equal(whole, twin)
    assert [copy.block for copy in whole._buffer.copies] == [block]


def test_a_kernel_may_stray_a_little_outside_its_arrays(cluster, program):
    twin = numbers(1024)
    x, out = cluster.array(twin), cluster.zeros(1024, np.uint32)
    assert not program.stray((1024,), (8,), out, x, 20_000).retries
    assert_array_equal(out, twin)
