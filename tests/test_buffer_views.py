"""Cluster arrays that are views of one buffer see each other's writes, at any offset."""

import gc

import numpy as np
import pytest
from farm import numbers, spread
from numpy.testing import assert_allclose, assert_array_equal

from master import ClusterError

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
    with pytest.raises(ValueError, match="partly overlaps"):
        program.spread((8,), None, part(whole, 0, 10), part(whole, 9, 10))
