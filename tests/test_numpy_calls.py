"""NumPy's operands and functions give fetched NumPy results, as in the first release."""

import operator
import warnings

import dask.array
import numpy as np
import pytest
from array_twins import BINARY
from numpy.testing import assert_array_equal

from master import ClusterArray

TWIN = np.arange(1, 7, dtype=np.float32).reshape(2, 3)


def assert_as_in_numpy(call, array):
    found, expected = call(array), call(TWIN.copy())
    assert type(found) is type(expected)
    assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("other", [TWIN, np.float32(3), np.float64(3), np.int8(3), np.array(3)])
def test_operators_with_numpy_on_either_side(cluster, other):
    x = cluster.array(TWIN)
    for name in [*BINARY, "eq", "ne"]:
        function, plain = (getattr(operator, f"__{n}__") for n in (name, name.removeprefix("i")))
        assert_as_in_numpy(lambda y: (function if y is x else plain)(y, other), x)  # noqa: B023
        assert_as_in_numpy(lambda y: plain(other, y), x)  # noqa: B023
    assert_array_equal(x.get(), TWIN)


@pytest.mark.filterwarnings("ignore:the matrix subclass")
def test_functions_do_not_call_the_arrays_methods(cluster):
    x = cluster.array(TWIN)
    for call in [
        *(np.sum, np.mean, np.min, np.max, np.amin, np.amax, np.ptp, np.std, np.nanmax, np.ravel),
        *(np.shape, np.abs, np.negative, np.zeros_like, np.average, np.transpose, np.ma.min),
        lambda y: np.sum(a=y, axis=0, dtype=np.float64, keepdims=True),
        lambda y: np.mean(y, 1, out=np.zeros(2)),
        lambda y: np.max(y, where=TWIN < 3, initial=0),
        lambda y: np.reshape(y, (3, 2)),
        lambda y: np.reshape(y, -1, order="F"),
        lambda y: np.concatenate([y, TWIN]),
        lambda y: np.concatenate([y, dask.array.from_array(TWIN)]),
        lambda y: y == y,
        lambda y: TWIN.T.view(np.matrix) * y,
    ]:
        assert_as_in_numpy(call, x)
    assert type(TWIN.T @ x) is ClusterArray


def test_functions_that_would_write_to_a_copy_are_refused(cluster):
    x = cluster.array(TWIN)
    for call in lambda: np.copyto(x, 0), lambda: np.add(x, 1, out=x), lambda: np.put(x, 0, 1):
        with pytest.raises(TypeError):
            call()


def test_a_large_fetch_warns_once_and_names_the_better_form(cluster):
    x = cluster.zeros(1 << 18, np.float32)
    for call, form in [
        (lambda: x + np.ones(1), "x + cluster.array(y)"),
        (lambda: np.float32(2) * x, "x * y.item()"),
        (lambda: x.set(x), "y.view[index] = x"),
        (lambda: np.sum(x), "x.sum()"),
        (lambda: np.reshape(x, (2, -1)), "x.reshape(shape)"),
        (lambda: np.arctan2(x, x), 'cluster.evaluate("atan2(x, y)", x=x, y=y)'),
    ]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            call(), call()
        (warning,) = caught
        assert form in str(warning.message) and warning.filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        np.asarray(x), np.shape(x), x.get() + 1, np.mean(x.view[:100])
