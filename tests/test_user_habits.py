"""Calls that work in pyopencl or on NumPy's views, and that need a hint here."""

import functools
import re
import subprocess
import sys
import warnings

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from services import ROOT

from master import Cluster

SOURCE = """
kernel void bump(global int *x) { x[get_global_id(0)] += 1; }
kernel void take(global int *to, global int *from) {
    global int *alias = from;
    to[get_global_id(0)] = alias[get_global_id(0)];
}
kernel void paint(write_only image2d_t picture) {
    write_imagei(picture, (int2)(get_global_id(0), 0), 99);
}"""
VALUES = np.arange(32, dtype=np.int32).reshape(4, 8)


@pytest.fixture(scope="module")
def cluster():
    with Cluster.local() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def program(cluster):
    return cluster.program(SOURCE)


@pytest.fixture
def m(cluster):
    return cluster.array(VALUES)


@pytest.mark.slow
def test_a_real_queue_and_context_are_to_be_dropped():
    script = f"""
import sys, numpy as np, master
with master.Cluster.local() as cluster:
    program, x = cluster.program({SOURCE!r}), np.zeros(8, np.int32)
    try:
        program.bump("queue", (8,), None, x)
    except TypeError:
        assert "pyopencl" not in sys.modules
    import pyopencl as cl
    queue = cl.CommandQueue(context := cl.Context(cl.get_platforms()[0].get_devices()[:1]))
    for call, *arguments in [
        (program.bump, queue, (8,), None, x),
        (program.bump, queue, (8,), None),
        (program.bump.explain, queue, (8,), None, x),
        (cluster.array, queue, x),
        (cluster.zeros, queue, (8,), np.int32),
        (cluster.matmul, queue, x, x),
        (cluster.program, context, {SOURCE!r}),
        (cluster.image, context, x),
        (master.Cluster, context),
    ]:
        try:
            call(*arguments)
        except TypeError as error:
            print(error)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT)
    assert re.findall(r"drop the (\w+)", done.stdout) == ["queue"] * 6 + ["context"] * 3, done


def test_so_is_whatever_stands_for_the_queue(cluster, program, m):
    for queue in None, cluster:
        with pytest.raises(TypeError, match="takes no queue: drop that argument"):
            program.bump(queue, (8,), None, m)
    with pytest.raises(TypeError, match=r"global_size must be a tuple of integers, not None$"):
        program.bump(None, None, m)
    with pytest.raises(AttributeError, match=r"drop \.build\(\)"):
        program.build()


@pytest.mark.parametrize(
    ("argument", "advice"),
    [
        ("m[2]", "Pass m.view[2],"),
        ("m[np.int64(-1), 2:]", "Pass m.view[-1, 2:],"),
        ("m[1:3].reshape(-1)[4:]", "Pass m.view[1:3],"),
        ("m[:, 2]", "write it back with m[:, 2] = copy"),
        ("m[::2]", "write it back with m[::2] = copy"),
        ("m.get()", "Pass m itself"),
    ],
)
def test_work_on_a_dropped_copy_warns_at_the_users_line(program, m, argument, advice):
    code = compile(f"\n\nbump((4,), None, {argument})\nprint", "user.py", "exec")
    with pytest.warns(RuntimeWarning, match=re.escape(advice)) as caught:
        exec(code, {"bump": program.bump, "m": m, "np": np})
    (warning,) = caught
    assert (warning.filename, warning.lineno) == ("user.py", 3)
    assert "parameter x of bump" in str(warning.message)
    assert_array_equal(m.get(), VALUES)


def test_it_warns_however_the_copy_is_passed(cluster, program, m):
    def step(row):
        program.bump((8,), None, row)

    with pytest.warns(RuntimeWarning, match=r"m\.view\[") as caught:
        step(m[2])
        program.bump((8,), None, *[m[2]], global_offset=(0,))
        functools.partial(program.bump, (8,), None)(m[2])
        program.paint((8, 1), None, cluster.image(m[2:3]))
    assert len(caught) == 4


def test_no_alarm_if_the_copy_is_kept_or_only_read(cluster, program, m):
    def total(row):
        program.bump((8,), None, row)
        return row.sum()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        program.take((8,), None, to := cluster.zeros(8, np.int32), m[2])
        assert_array_equal(to.get(), VALUES[2])
        for n in range(3):
            row = m[n]
            program.bump((4,), None, row[4:].reshape(2, 2))
            assert type(row) is np.ndarray
            assert_array_equal(row[4:], VALUES[n, 4:] + 1)
        program.bump((32,), None, whole := m.get())
        assert_array_equal(whole, VALUES + 1)
        program.bump(*(arguments := ((8,), None, m[1])))
        cluster.submit(program.bump, *arguments).result()
        assert_array_equal(arguments[2], VALUES[1] + 2)
        assert total(m[0]) == VALUES[0].sum() + 8
        del row, whole, arguments
    assert not caught


def test_a_copy_is_checked_as_any_array_is(program, m):
    with pytest.raises(ValueError, match="not C-contiguous"):
        program.bump((4,), None, m[2][::-2])
    (row := m[2]).flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        program.bump((4,), None, row)
