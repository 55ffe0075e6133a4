"""`cluster.evaluate`: C's meaning, NumPy's values."""

import numpy as np
import pytest
from array_twins import assert_same, need_double, values
from numpy.testing import assert_array_equal

from master import ClusterArray
from master.ops.arithmetic.translation import translate
from master.ops.tensor.expressions import Expression, evaluate, flattened

RANDOM = np.random.default_rng(0)
OPERANDS = {
    "a": RANDOM.uniform(-2, 2, (40, 51)).astype("f4"),
    "b": RANDOM.uniform(0.5, 2, 51).astype("f4"),
    "i": RANDOM.integers(-99, 99, (40, 1), "i1"),
    "m": RANDOM.random((40, 51)) < 0.5,
}
a, b, i, m = OPERANDS.values()
n = i.astype("i4")
CASES = {
    "a * exp(-b) + 0.5 * pow(b, 2) /* a comment */": a * np.exp(-b) + 0.5 * b**2,
    "a > 0 && !m ? i / 7 : i % 7 - (i << 2)": np.where(
        (a > 0) & ~m, np.trunc(n / 7).astype("i4"), np.fmod(n, 7) - 4 * n
    ),
    "(a >= b) | m": (a >= b) | m,
    "m + (a < 0) * 2": (m + (a < 0) * 2).astype("i4"),
    "(uchar)~i": ~i.view("u1"),
    "clamp(a, -1, 1) * M_PI + native_sqrt(b)": np.clip(a, -1, 1) * np.pi + np.sqrt(b),
    "max(i, (char)3) * 1.5f": np.maximum(i, 3).astype("f4") * 1.5,
    "min(i, i)": i,
    "max(m, 0.5) + max(0, a)": np.maximum(m, np.float32(0.5)) + np.maximum(a, 0),
    "(a)": a,
    "(float)i": i.astype("f4"),
}


def in_numpy(text):
    """Works the translation out with no device."""
    leaves = [(name, Expression("load", x.dtype, (), name)) for name, x in OPERANDS.items()]
    terms, found = flattened(translate(text, tuple(leaves), np.dtype("f4")))
    return evaluate(terms, [OPERANDS.get(leaf, leaf) for leaf in found])


@pytest.mark.parametrize("text", CASES)
def test_translations_have_cs_types_and_values(text):
    found = in_numpy(text)
    assert found.dtype == CASES[text].dtype
    np.testing.assert_allclose(found, CASES[text], 1e-5, 1e-6)


def test_one_split_kernel_computes_it(cluster):
    arrays = {name: cluster.array(each) for name, each in OPERANDS.items()}
    for text in list(CASES)[:2]:
        result = cluster.evaluate(text, **arrays)
        assert len(cluster.last_run.work) == 2
        np.testing.assert_allclose(result.get(), CASES[text], 1e-5, 1e-6, strict=True)


@pytest.mark.slow
def test_any_function_of_scalars_may_be_called(cluster):
    text = "isnan(log(a)) ? popcount(as_uint(a)) * as_uint(a < 0)"
    text += " : convert_uint_sat(remainder(a, b) * 9)"
    rest = a - np.rint(a / b) * b
    expected = np.where(a < 0, np.bitwise_count(a.view("u4")), np.maximum(rest * 9, 0).astype("u4"))
    assert_same(cluster.on("a").evaluate(text, a=cluster.array(a), b=cluster.array(b)), expected)


@pytest.mark.parametrize(
    ("text", "operands", "dtype"),
    [
        ("x * k + 0.1", {"x": "f4", "k": 0.1}, "f4"),
        ("x * k", {"x": "f2", "k": 2}, "f4"),
        ("x * k", {"x": "i4", "k": 0.5}, "f8"),
        ("x * k", {"x": "f4", "k": np.float64(2)}, "f8"),
        ("(double)x * 0.1", {"x": "f4"}, "f8"),
        ("x * 0.1 * doubled", {"x": "f4", "doubled": 2}, "f4"),
        ("x + k", {"x": "u1", "k": 2**40}, "i8"),
        ("x < k", {"x": "u1", "k": True}, "?"),
        ("1", {"x": "f4"}, "i4"),
    ],
)
def test_types_of_results(cluster, text, operands, dtype):
    result = cluster.evaluate(text, **{**operands, "x": cluster.zeros((0, 2), operands["x"])})
    assert (result.dtype, result.shape) == (dtype, (0, 2))


def test_numpy_operands_are_read_at_the_call(cluster):
    given, one = a.copy(), cluster.on("a")
    mixed = one.evaluate("x - expression", x=cluster.array(a), expression=given)
    given[:] = 9
    assert type(mixed) is ClusterArray and not mixed.get().any()
    result = one.evaluate("x - y", x=a.astype(">f4").T, y=given.T)
    assert type(result) is np.ndarray
    assert_array_equal(result, a.T - 9)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a + c", "undeclared identifier 'c'; the operands given are: a, i"),
        ("a +", "expected expression"),
        ("", "expected expression"),
        ("a ** 2", r"pow\(a, b\)"),
        ("sqrt(i)", "ambiguous; cast"),
        ("(i + 1) // 2", "starts a comment"),
        ("abs(a)", "fabs"),
        ("a = 1", "cannot assign"),
        ("a, a", "cannot take ','"),
        ("a); a; (a", "one expression"),
        ("a) + (a", "one expression"),
        ("a /* ", "unterminated"),
        ("\n#include <x>\na", "one expression"),
        ("a * get_global_id(0)", "cluster.program"),
        ("(float2)a", "single numbers"),
        ("a" + " + a" * 200, "nests at most 128"),
        ("a" + " + a" * 10**6, "at most 4000 characters"),
    ],
    ids=lambda each: each[:20],
)
def test_mistakes_are_named(cluster, text, message):
    with pytest.raises(ValueError, match=message):
        cluster.evaluate(text, a=a, i=i)


def test_bad_operands_are_named(cluster):
    for operands, error, message in [
        ({"max": a, "local": a}, ValueError, "local cannot be an operand's name"),
        ({"a b": a}, ValueError, "cannot be an operand's name"),
        ({"a": [1]}, TypeError, "an array or a number, not list"),
        ({"a": a * 1j}, TypeError, "not complex64"),
        ({"a": 2**64}, OverflowError, "64 bits"),
        ({"a": a, "b": a.T}, ValueError, "broadcast"),
        ({f"a{k}": a for k in range(25)}, ValueError, "at most 24 arrays"),
    ]:
        with pytest.raises(error, match=message):
            cluster.evaluate("1", **operands)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_every_function_that_runs_in_vectors(cluster, dtype):
    """Drivers have faults in these that only some lanes show, or only beside a special value."""
    if dtype == "f8":
        need_double(cluster)
    names = """sqrt cbrt exp exp2 expm1 log log2 log10 log1p floor ceil rint trunc sin cos tan sinh
        cosh tanh fabs asin acos atan asinh acosh atanh""".split()  # noqa: SIM905
    pairs = ["atan2", "hypot", "fmax", "fmin", "copysign"]
    calls = [*(f"{name}(x)" for name in names), *(f"{name}(x, y)" for name in pairs)]
    random = np.random.default_rng(0)
    x, y = (values(random, 999, dtype) * random.choice([1, 0.1, 1e-9], 999) for _ in "xy")
    x, y, picks = x.astype(dtype), y.astype(dtype), np.arange(len(calls), dtype="i4")[:, None]
    text = "".join(f"k == {number} ? {call} : " for number, call in enumerate(calls)) + "x"
    found = cluster.on("a").evaluate(text, x=x, y=y, k=picks)
    for call, row in zip(calls, found):
        with np.errstate(all="ignore"):
            expected = eval(call, vars(np), {"x": x, "y": y})
        np.testing.assert_allclose(row, expected, 32 * np.finfo(dtype).eps, 1e-30, err_msg=call)
