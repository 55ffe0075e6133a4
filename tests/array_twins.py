"""Draws seeded calls on cluster arrays, and compares each with the same call in NumPy."""

import operator

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from master import ClusterArray

TYPES = [np.dtype(code) for code in "? i1 u1 i2 u2 i4 u4 i8 u8 f2 f4 f8".split()]  # noqa: SIM905
ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"]
BINARY = [*ARITHMETIC, *(f"i{name}" for name in ARITHMETIC), "lt", "le", "gt", "ge"]
NUMBERS = [True, 0, 1, 2, 3, -1, -7, 200, 70_000, 2**63, -(2**70), 0.5, -2.5, 0.1, 1e30, np.inf]


def need_double(cluster):
    if not all(device.traits.has_double for device in cluster._context.fleet.devices):
        pytest.skip("a device lacks double")


def values(random, shape, dtype, extremes=True):
    """Small numbers, mixed with those that are most often got wrong."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        limits = np.finfo(dtype)
        hard = [0, -0.0, np.inf, -np.inf, np.nan, limits.max, limits.tiny, 0.1, 1, -1, 3]
        plain = random.uniform(-9, 9, shape)
    elif dtype.kind == "b":
        return np.asarray(random.random(shape) < 0.5)
    else:
        limits = np.iinfo(dtype)
        hard = [0, 1, limits.min, limits.max, limits.max // 2 + 1, max(limits.min, -1)]
        plain = random.integers(max(limits.min, -20), 20, shape)
    picked = np.array(hard, dtype)[random.integers(len(hard), size=shape)]
    return np.where(random.random(shape) < 0.4 * extremes, picked, np.asarray(plain).astype(dtype))


def some_shape(random, longest):
    shape = [int(random.choice([1, 2, 3, 5, 19])) for _ in range(random.integers(6))]
    if shape:
        room = max(longest // int(np.prod(shape)), 1)
        shape[random.integers(len(shape))] *= int(random.integers(1, room + 1))
    return tuple(shape)


def narrowed(random, shape):
    """A shape that broadcasts to this one."""
    kept = shape[random.integers(len(shape) + 1) :] if random.random() < 0.3 else shape
    return tuple(1 if random.random() < 0.25 else length for length in kept)


def assert_same(result, expected, tolerance=0.0):
    assert type(result) is ClusterArray
    found, expected = result.get(), np.asarray(expected)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    if tolerance:
        assert_allclose(found, expected, tolerance, np.finfo(found.dtype).tiny)
    else:
        assert_array_equal(found, expected)
        if found.dtype.kind == "f":
            assert_array_equal(*(np.signbit(x) & ~np.isnan(x) for x in (found, expected)))


def check_operator(cluster, name, *operands):
    """Operands are NumPy arrays and Python numbers. Errors must be of one kind too."""
    function = getattr(operator, f"__{name}__")
    is_array = isinstance(operands[-1], np.ndarray)
    types = (getattr(each, "dtype", type(each)(0)) for each in operands)
    if name.endswith("pow") and np.result_type(*types).kind == "i" and is_array:
        operands = operands[0], np.asarray(np.maximum(operands[1], False))  # or NumPy refuses
    ours = [cluster.array(x) if isinstance(x, np.ndarray) else x for x in operands]
    try:
        with np.errstate(all="ignore"):
            expected = function(*(x.copy() if isinstance(x, np.ndarray) else x for x in operands))
    except (TypeError, ValueError, OverflowError) as error:
        kind = next(k for k in (TypeError, ValueError, OverflowError) if isinstance(error, k))
        with pytest.raises(kind):
            function(*ours)
        return
    result = function(*ours)
    assert (result is ours[0]) == (name in BINARY[7:14] and isinstance(ours[0], ClusterArray))
    is_rounded = name.endswith("pow") and expected.dtype.kind == "f"
    assert_same(result, expected, 16 * float(np.finfo(expected.dtype).eps) if is_rounded else 0)


def check_some_operator(cluster, seed, longest, types=TYPES):
    random = np.random.default_rng(seed)
    shape, (first, second) = some_shape(random, longest), random.choice(np.array(types, object), 2)
    a = values(random, shape if random.random() < 0.7 else narrowed(random, shape), first)
    b = values(random, narrowed(random, shape), first if random.random() < 0.5 else second)
    name = str(random.choice([*BINARY, "neg", "abs"]))
    if name in ("neg", "abs"):
        check_operator(cluster, name, a)
    elif random.random() < 0.4:
        pair = a, NUMBERS[random.integers(len(NUMBERS))]
        check_operator(cluster, name, *pair[:: random.choice([1, 1, -1])])
    else:
        check_operator(cluster, name, a, b)


def check_reduction(cluster, name, x, **options):
    result = getattr(cluster.array(x), name)(**options)
    with np.errstate(all="ignore"):
        expected = np.asarray(getattr(x, name)(**options))
    if name in ("min", "max") or expected.dtype.kind != "f":
        assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
        assert_array_equal(result.get(), expected)
        return
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    exact, size = (getattr(each.astype(float), name)(**options) for each in (x, abs(x)))
    assert (abs(result.get() - exact) <= 8 * np.finfo(result.dtype).eps * size).all()


def check_some_reduction(cluster, seed, longest, types=TYPES):
    random = np.random.default_rng(seed)
    shape, dtype = some_shape(random, longest), types[random.integers(len(types))]
    name = str(random.choice(["sum", "mean", "min", "max"]))
    axes = tuple(axis for axis in range(-len(shape), 0) if random.random() < 0.5)
    axis = None if random.random() < 0.3 else axes[0] if len(axes) == 1 else axes
    is_exact = name in ("min", "max") or (name == "sum" and dtype.kind != "f")
    x = values(random, shape, dtype, is_exact)
    check_reduction(cluster, name, x, axis=axis, keepdims=bool(random.integers(2)))
