"""Cluster arrays, against NumPy arrays that are treated alike."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices
from numpy.testing import assert_array_equal
from services import Service

from master import Cluster, ClusterError

ADD = """
kernel void add(global int *y, global const int *x) { y[get_global_id(0)] += x[get_global_id(0)]; }
"""


@pytest.fixture(scope="module", params=["tls", "local", "small", "own memory"])
def any_cluster(request):
    if request.param == "tls":
        yield request.getfixturevalue("cluster")
        return
    if request.param == "local":
        with Cluster.local(2, split="always") as cluster:
            yield cluster
        return
    small = request.param == "small"
    options = ["--memory", "1M"] if small else []
    environment = {} if small else request.getfixturevalue("oclgrind_environment")
    with Service(*options, environment=environment) as a, Service(*options) as b:  # noqa: SIM117
        with Cluster([a.address, b.address], min_nodes=2, split="always") as cluster:
            yield cluster


@pytest.mark.parametrize(
    "values",
    [
        np.float32(3),
        np.zeros((0, 4)),
        np.arange(300_000, dtype=np.int16).reshape(3, -1).T,
        np.arange(400_000) * 1j,
        np.array([True, False]),
        np.array([(1, 2.5)], [("a", "u1"), ("b", "f4")]),
        np.arange(5, dtype=">i4"),
        [[1, 2], [3, 4]],
    ],
    ids=lambda values: f"{np.asarray(values).dtype}{np.shape(values)}",
)
def test_values_come_back(any_cluster, values):
    array, expected = any_cluster.array(values), np.asarray(values)
    assert (array.shape, array.nbytes) == (expected.shape, expected.nbytes)
    assert_array_equal(array.get(), expected)
    assert_array_equal(np.asarray(array.copy()), expected)


@settings(max_examples=40)
@given(st.data(), array_shapes(min_dims=0, max_dims=3, max_side=70))
def test_slices_read_and_assign_as_in_numpy(any_cluster, data, shape):
    array, twin = any_cluster.zeros(shape, np.int32), np.zeros(shape, np.int32)
    indices = basic_indices(shape, allow_newaxis=True)
    for turn in range(3):
        index, other = data.draw(indices), data.draw(indices)
        values = np.arange(twin[index].size).reshape(twin[index].shape) + 1 if turn else 7
        array[index] = twin[index] = values
        assert type(array[other]) is type(twin[other])
        assert_array_equal(array[other], twin[other])
    assert_array_equal(array, twin)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_operations_take_effect_in_order(any_cluster, seed):
    random, size, updated = np.random.default_rng(seed), 50_000, 48
    places = [any_cluster, *map(any_cluster.on, any_cluster.nodes)]
    kernels = [place.program(ADD).add for place in places]
    twins = [random.integers(0, 9, size, np.int32) for _ in range(8)]
    arrays = [any_cluster.array(twin) for twin in twins]
    for _ in range(150):
        y, x = random.integers(len(arrays), size=2)
        action, part = random.integers(7), slice(*sorted(random.integers(size, size=2)))
        if action < 4:
            offset = int(random.integers(size - updated))
            kernels[action % 3]((updated,), (4,), arrays[y], arrays[x], global_offset=(offset,))
            twins[y][offset : offset + updated] += twins[x][offset : offset + updated]
        elif action == 4:
            arrays[y], twins[y] = arrays[x].copy(), twins[x].copy()
        elif action == 5:
            arrays[y][part] = twins[y][part] = x
        else:
            assert_array_equal(arrays[y][part], twins[y][part])
    assert_array_equal([array.get() for array in arrays], twins)


def test_an_array_is_a_snapshot(any_cluster):
    values = np.ones(100_000, np.float32)
    array = any_cluster.array(values)
    values[:] = 2
    array.get()[:] = 3
    twin = copy.deepcopy(array)
    array.set(values)
    values[:] = 4
    assert (twin.get() == 1).all()
    assert (array.get() == 2).all()


def test_reused_memory_starts_as_zeros(any_cluster):
    add = any_cluster.program(ADD).add
    any_cluster.array(np.full(20_000, 5, np.int32)).free()
    fresh = any_cluster.zeros(20_000, np.int32)
    add((12,), None, fresh, fresh)
    assert not fresh.get().any()


def test_misuse_is_named(cluster, services):
    array = cluster.zeros((2, 3), np.int32)
    for call, error, message in [
        (lambda: array.set(np.zeros((3, 2), np.int32)), ValueError, "shape"),
        (lambda: array.set(np.zeros((2, 3))), TypeError, "float64"),
        (lambda: array[[0, 1]], TypeError, "slices"),
        (lambda: array[2], IndexError, "out of bounds"),
        (lambda: cluster.array([object()]), TypeError, "plain values"),
        (lambda: cluster.zeros(-1), ValueError, "negative"),
        (lambda: pickle.dumps(array), TypeError, "get"),
    ]:
        with pytest.raises(error, match=message):
            call()
    with Cluster([services[0].address]) as other, pytest.raises(ValueError, match="another clus"):
        other.program(ADD).add((6,), None, array, array)
    array.free()
    array.free()
    with pytest.raises(ClusterError, match="freed"):
        array.get()


def test_more_arrays_than_vc4cl_has_buffers(any_cluster):
    add, ones = any_cluster.program(ADD).add, any_cluster.array(np.ones(2, np.int32))
    arrays = [any_cluster.array(np.full(2, number, np.int32)) for number in range(150)]
    for array in arrays:
        add((2,), (2,), array, ones)
    assert [array[1] for array in arrays] == list(range(1, 151))


@pytest.mark.heavy
def test_a_result_is_never_overwritten_while_any_view_of_it_lives(cluster):
    ones, twos = (cluster.array(np.full(5 << 20, value, np.uint8)) for value in (1, 2))
    views = [ones.get()[10:].reshape(2, -1).T, memoryview(ones.get())]
    for _ in range(4):
        assert (twos.get() == 2).all()
    assert all((np.asarray(view) == 1).all() for view in views)


def test_comparisons_and_numbers_use_the_contents(cluster):
    array = cluster.array([0, 3])
    assert_array_equal(array == 0, [True, False])
    assert_array_equal(array != array.copy(), [False, False])
    assert float(cluster.array(2.5)) == 2.5
    for values in None, 1.5, [1.5, 2]:
        with pytest.raises(TypeError, match="cannot set"):
            array.set(values)
    assert_array_equal(array, [0, 3])
