"""Loops whose scalars bear on indices give NumPy's results, when they are split."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from reference import is_split
from services import Service
from tracing import QUICK_DRIVER

pytestmark = [pytest.mark.heavy, pytest.mark.slow]

N = 48
SOURCE = """
#define IDS int x = get_global_id(0), y = get_global_id(1), i = y * n + x
kernel void record(global uint *a, global uint *b, global uint *h, int n, int t) {
    IDS;
    b[i] = a[(y + 1) % n * n + x] + ((x + y + t) & 1 ? a[i] : t);
    if (x == 5 && y == n - 2) h[t] = b[i];
}
kernel void eliminate(global uint *a, int n, int k) {
    IDS;
    if (x > k && y > k) a[i] -= a[y * n + k] * a[k * n + x];
}"""


@pytest.fixture(scope="module")
def services():
    start = functools.partial(Service, "--threads", 1, environment=QUICK_DRIVER)
    with start("--name", "a") as a, start("--name", "b") as b:
        yield [a, b]


def square():
    return np.random.default_rng(0).integers(0, 99, (N, N), np.uint32)


def test_recording_a_value_at_each_step(cluster):
    grid, history = square(), np.arange(700, dtype=np.uint32)
    a, b, h = cluster.array(grid), cluster.array(grid), cluster.array(history)
    record, colours = cluster.program(SOURCE).record, np.add(*np.indices((N, N)))
    for t in [*range(300), *range(600, 690, 3)]:
        record((N, N), (8, 1), a, b, h, N, t)
        a, b = b, a
        grid = np.roll(grid, -1, 0) + np.where((colours + t) & 1, grid, np.uint32(t))
        history[t] = grid[N - 2, 5]
        if t == 100:
            assert_array_equal(h.get(), history)
    assert_array_equal(a.get(), grid)
    assert_array_equal(h.get(), history)
    assert is_split(cluster.last_run)


@pytest.mark.parametrize("shrinks", [False, True])
def test_elimination(cluster, shrinks):
    matrix = square()
    a, eliminate = cluster.array(matrix), cluster.program(SOURCE).eliminate
    for k in range(N - 8):
        start = (k + 1) * shrinks
        eliminate((N - start, N - start), (1, 1), a, N, k, global_offset=(start, start))
        matrix[k + 1 :, k + 1 :] -= np.outer(matrix[k + 1 :, k], matrix[k, k + 1 :])
    assert_array_equal(a.get(), matrix)
    assert is_split(cluster.last_run)
