"""Programs and launches as users meet them: includes, options, arguments, errors and plans."""

import copy
import dataclasses
import re

import numpy as np
import pyopencl as cl
import pytest
from reference import is_split

from master import BuildError, Cluster, KernelError

SOURCE = """
typedef float real;
typedef struct { int a; float b; } Pair;
typedef int image_index;
kernel void scale(global real *out, global float *in, real by, int length) {
    int i = get_global_id(0);
    if (i < length) out[i] = in[i] * by;
}
kernel void values(global float *out, uchar small, float3 v, Pair p, image_index i, local int *t) {
    vstore8((float8)(small, v, p.a, p.b, i, 0), 0, out);
}
kernel void triples(global float3 *v, global Pair *pairs) {}
kernel void step(global int *x) { x[get_global_id(0)] += 1; }
kernel void class(global int *x) { x[get_global_id(0)] += 2; }
kernel void __init__(global int *x) { x[get_global_id(0)] += 3; }
kernel void explain(global int *x) { x[get_global_id(0)] += 4; }
kernel void nothing(void) {}
"""
PAIR = np.dtype([("a", "i4"), ("b", "f4")])
FILL = "kernel void fill(global int *x) { x[get_global_id(0)] = VALUE; }\n"


@pytest.fixture(scope="module")
def program(cluster):
    return cluster.program(SOURCE)


def floats(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def filled_by(program):
    x = np.zeros(1, np.int32)
    program.fill((1,), None, x)
    return x[0]


def test_includes_as_people_save_them(cluster, tmp_path):
    library = tmp_path / "my library"
    (library / "sub").mkdir(parents=True)
    files = {
        tmp_path / "main.cl": b'\xef\xbb\xbf#include "near.h"\r\n # include <sub/far.h> // far\r\n'
        b'/* two\r\nlines */ #include /* again */ "near.h"\r\n#include LAST\r\n'
        b'#if 0\r\n#include "absent.h"\r\n#endif\r\n// #include "absent.h"\r\n'
        b"#define VALUE near() + \\ \r\n far() + last()\r\n" + FILL.encode(),
        tmp_path / "near.h": b"// caf\xe9, isn't it\n#pragma once\nint near() { return 1; }",
        library / "sub/far.h": b'#ifndef _FAR\r#define _FAR\r#include "loop.h"\r#endif',
        library / "sub/loop.h": b'#include "far.h"\nint far() { return 20; } // no newline',
        library / "last.h": b"int last() { return 300; }\n",
    }
    for path, contents in files.items():
        path.write_bytes(contents)
    for options in (
        f'-I "{library}" -DLAST="<last.h>"',
        ["-I", library, '-DLAST="last.h"'],
        [f"-I{library} -D LAST=<last.h>"],
    ):
        assert filled_by(cluster.on("a").program(tmp_path / "main.cl", options)) == 321


@pytest.mark.parametrize(
    "options",
    [
        "-D 'TWICE(x)=(2 * x)' -DON -DOFF -UOFF -D VALUE='TWICE(48) + ON' -cl-mad-enable -w",
        ["-DVALUE='b' - ON", "-D", "ON", "-cl-std=CL1.2 -Werror"],
    ],
)
def test_macros_in_options_may_hold_spaces_and_quotes(cluster, options):
    source = f"#ifdef OFF\n#error\n#endif\n{FILL}"
    assert filled_by(cluster.on("a").program(source, options)) == 97


def test_build_errors_have_the_users_line_numbers(cluster, tmp_path):
    (tmp_path / "good.h").write_text("\n" * 30)
    (tmp_path / "bad.h").write_text('#include "good.h"\n\nint f() { return in_header; }\n')
    source = (
        '#if 0\n#include "good.h"\n#endif\n#include "bad.h"\n'
        "kernel void k(global int *x) {\n x[get_group_id(0)] = in_main; }"
    )
    with pytest.raises(BuildError) as caught:
        cluster.program(source, f"-DA -DB -I{tmp_path}")
    for line in r"bad\.h:3:.*in_header", r"<source>:6:.*in_main":
        assert re.search(line, str(caught.value))
    with pytest.raises(BuildError, match=r"<source>:2:.*cannot find.*absent\.h"):
        cluster.program('\n#include "absent.h"')


def test_a_split_keeps_line_numbers(cluster):
    x = np.zeros(8, np.int32)
    program = cluster.program("\n\n" + FILL, "-DVALUE=100*__LINE__+get_group_id(0)")
    assert is_split(program.fill((8,), (1,), x))
    np.testing.assert_array_equal(x, 300 + np.arange(8))


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        ("kernels/heat.cl", "", ValueError, "pathlib.Path"),
        (None, "", TypeError, "text or a pathlib.Path"),
        (FILL.encode("utf-16-le").decode(), "", ValueError, "UTF-8"),
        (FILL, 4, TypeError, "options"),
        (FILL, "-DVALUE='1", ValueError, "options"),
        (FILL, "-D", ValueError, "lacks its value"),
    ],
)
def test_bad_programs_are_refused(cluster, source, options, error, message):
    with pytest.raises(error, match=message):
        cluster.program(source, options)


def test_kernels_may_have_any_name(program):
    x = np.zeros(8, np.int32)
    for kernel in program.step, program["class"], program["__init__"], program.explain:
        assert is_split(kernel((8,), (1,), x))
    assert (x == 10).all()
    assert "step" in copy.copy(program)
    program.nothing((4,), None).wait()
    with pytest.raises(AttributeError, match="scale"):
        program.absent  # noqa: B018
    with pytest.raises(KeyError, match="scale"):
        program["absent"]


def test_python_values_are_converted(program):
    out, pair = floats(8), np.array((5, 6), PAIR)
    program.values(1, None, out, np.int64(1), (2, 3, 4.5), pair, True, cl.LocalMemory(4))
    assert out.tolist() == [1, 2, 3, 4.5, 5, 6, 1, 0]


X = floats(8)
FROZEN = np.frombuffer(X.tobytes(), np.float32)
VALUES = X, 1, (1, 2, 3), np.zeros((), PAIR), 1


@pytest.mark.parametrize(
    ("kernel", "arguments", "error", "message"),
    [
        ("scale", (X, X), TypeError, "missing: by, length"),
        ("scale", (X, X, 1, 1, 1), TypeError, "takes 4 arguments.*got 5"),
        ("scale", (X, X.astype("f8"), 1, 1), TypeError, "parameter in .*float64"),
        ("scale", (X.astype("i4"), X, 1, 1), TypeError, "parameter out .*int32"),
        ("scale", (X, X.astype(">f4"), 1, 1), TypeError, "parameter in .*byte order"),
        ("scale", (X, [1.0], 1, 1), TypeError, "parameter in .*list"),
        ("scale", (X, 1.0, 1, 1), TypeError, "parameter in .*float"),
        ("scale", (X, X, X, 1), TypeError, "parameter by "),
        ("scale", (X, X, "1", 1), TypeError, "parameter by "),
        ("scale", (X, X, 1, 1.5), TypeError, "parameter length .*integer"),
        ("scale", (X, X, 1, 2**31), ValueError, "parameter length .*range"),
        ("scale", (X[::2], X, 1, 1), ValueError, "parameter out .*contiguous"),
        ("scale", (X, floats(2, 4).T, 1, 1), ValueError, "parameter in .*contiguous"),
        ("scale", (X[:5], X[4:], 1, 1), ValueError, "parameter in .*overlaps.* out"),
        ("scale", (FROZEN, X, 1, 1), ValueError, "parameter out .*read-only"),
        ("values", (*VALUES, X), TypeError, "parameter t .*LocalMemory"),
        ("values", (X, 1, (1, 2), *VALUES[3:], None), ValueError, "parameter v .*3 numbers"),
        ("values", (*VALUES[:3], np.int32(1), 1, None), TypeError, "parameter p .*8 bytes"),
        ("triples", (floats(4, 3), None), ValueError, "parameter v .*room of 4"),
        ("triples", (X, np.zeros(2, "i4,f8")), TypeError, "parameter pairs .*8 bytes"),
    ],
)
def test_a_bad_argument_is_named(program, kernel, arguments, error, message):
    with pytest.raises(error, match=message):
        program[kernel]((1,), None, *arguments)


@pytest.mark.parametrize(
    ("size", "local", "offset"),
    [
        *((size, None, None) for size in ((), (1, 1, 1, 1), (-1,), (2.0,), None, (2**64,))),
        *(((8,), local, None) for local in ((3,), (0,), (2, 2))),
        *(((8,), None, offset) for offset in ((-1,), (0, 0))),
    ],
)
def test_bad_ranges_are_refused(program, size, local, offset):
    with pytest.raises((TypeError, ValueError), match=r"global_|local_size"):
        program.nothing(size, local, global_offset=offset)


def test_read_only_inputs_and_neighbouring_views(program):
    both = floats(2, 8)
    program.scale((8,), (1,), both[0], FROZEN, 2, 8)
    program.scale((8,), (1,), both[1], both[0], 2, 8)
    np.testing.assert_array_equal(both, [2 * FROZEN, 4 * FROZEN])


def test_empty_ranges_and_arrays(cluster, program):
    x, empty = floats(8), floats(0)
    assert program.scale((0,), None, x, x, 2, 8).work == {}
    assert program.scale.explain((4, 0), (1, 1), x, x, 2, 8).work == {}
    assert "not finished" not in repr(program.scale((8,), (1,), empty, empty, 2, 0))
    program.scale((8,), (1,), cluster.array(empty), None, 2, 0).wait()
    np.testing.assert_array_equal(x, floats(8))


def test_explain_runs_nothing(cluster, program):
    out, given, before = floats(64), floats(100), cluster.last_run
    plan = program.scale.explain((64,), (1,), out, given, 2, 64)
    assert set(plan.work) == {device.name for device in cluster.devices}
    assert sum(sent["in"] for sent in plan.bytes_sent.values()) == 256
    assert "in: reads 256 B of 400 B" in str(plan)
    assert "single work-group" in program.scale.explain((1,), None, out, given, 2, 1).why_whole
    assert cluster.last_run is before
    np.testing.assert_array_equal(out, floats(64))


def test_a_device_without_double_is_left_out(cluster, monkeypatch):
    devices = cluster._context.fleet.within(cluster._context.scope)
    if not all(device.traits.has_double for device in devices):
        pytest.skip("the device has no double")
    for device in devices:
        if device.record.node == "b":
            monkeypatch.setattr(device, "traits", dataclasses.replace(device.traits, extensions=()))
    source = """
    float third(float x) { double wide = x; return wide / 3; }
    kernel void inside(global float *x) { x[get_global_id(0)] = third(3); }
    kernel void outside(global double *x) {}
    kernel void literal(global float *x) { x[get_global_id(0)] *= 0.5; }"""
    program, x = cluster.program(source), floats(8)
    run = program.inside((8,), (1,), x)
    assert all("double" in why for why in run.left_out.values()) and run.left_out
    assert is_split(program.literal((8,), (1,), x))
    assert (x == 0.5).all()
    with pytest.raises(KernelError, match=r"b/\w+: .*double"):
        cluster.on("b").program(source).outside((8,), (1,), np.zeros(8))


@pytest.mark.slow
def test_unlike_devices(services, start_service, oclgrind_environment):
    environment = {
        **oclgrind_environment,
        "OCLGRIND_MAX_WGSIZE": "12",
        "OCLGRIND_BUILD_OPTIONS": "-DSMALL",  # stands for a driver's own macro
    }
    small = start_service("--name", "small", environment=environment)
    source = """
    #ifdef SMALL
    typedef short number;
    #define COUNT(x) atomic_inc(x)
    #else
    typedef int number;
    #define COUNT(x) *x
    kernel void only_large(global int *x) {}
    #endif
    kernel void step(global int *x, int length) { x[get_global_id(0)] += get_group_id(0) + length; }
    kernel void typed(global number *x) { x[get_global_id(0)] = 1; }
    kernel void count(global int *x) { COUNT(x); }"""
    with Cluster([services[0].address, small.address], min_nodes=2, split="always") as cluster:
        program, x = cluster.program(source), np.zeros(64, np.int32)

        def why_not_small(run):
            return next(why for name, why in run.left_out.items() if name.startswith("small/"))

        assert is_split(program.step((64,), (4,), x, 1))
        np.testing.assert_array_equal(x, np.arange(64) // 4 + 1)
        assert "other parameters" in why_not_small(program.typed((64,), (4,), x))
        assert "no kernel" in why_not_small(program.only_large((64,), (4,), x))
        assert "atomics" in program.count((64,), (4,), x).why_whole
        largest = max(device.max_work_group_size for device in cluster.devices)
        if largest >= 16:
            assert "limit is 12" in why_not_small(program.step((64,), (16,), x, 1))
        with pytest.raises(KernelError, match=r"(?s)a/\w+: .*too large.*small/\w+: .*too large"):
            program.step((2 * largest,), (2 * largest,), x, 1)


def test_a_device_that_comes_later_may_read_the_kernel_otherwise(
    services, start_service, oclgrind_environment
):
    environment = {**oclgrind_environment, "OCLGRIND_BUILD_OPTIONS": "-DLATE"}
    late = start_service("--name", "late", environment=environment)
    source = """
    kernel void k(global int *x, global int *y) {
        x[get_global_id(0)] = 1;
    #ifdef LATE
        y[get_global_id(0)] = 1;
    #endif
    }"""
    with Cluster([services[0].address, late.address], min_nodes=2, split="always") as cluster:
        kernel, (x, y) = cluster.on("a").program(source).k, np.zeros((2, 8), np.int32)
        kernel._context = cluster._context  # as if the other node had only now joined
        assert "writes y" in str(kernel((8,), (1,), x, y).left_out)
        assert is_split(kernel((8,), (1,), x, y))
        assert x.all() and y.any()


HEADERS = {
    "seven.h": "#define V 7\n",
    "eight.h": "#define V 8\n",
    "twice.h": "#ifndef A\n#define A\nv += 1;\n#include <twice.h>\n#else\nv += 10;\n#endif\n",
    "once.h": '_Pragma("once")\nv += 1;\n',
    "pick.h": "#undef V\n#include H\n",
}


def with_headers(folder, body):
    for name, text in HEADERS.items():
        (folder / name).write_text(text)
    return f"kernel void k(global int *x) {{ int v = 0;\n{body}\nx[get_group_id(0)] = v; }}"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ('#if __has_include("seven.h") && !__has_include(<none.h>)\nv = 7;\n#endif', 7),
        ('#include "twice.h"', 11),
        ('#include "once.h"\n#include "once.h"', 1),
        ("#ifdef get_group_id\nv = 2;\n#endif", 0),
    ],
)
def test_unusual_preprocessing(cluster, tmp_path, body, expected):
    values = np.full(4, -1, np.int32)
    cluster.program(with_headers(tmp_path, body), ["-I", tmp_path]).k((4,), (1,), values)
    assert values.tolist() == [expected] * 4


@pytest.mark.parametrize(
    "body",
    [
        '#define H "seven.h"\n#include "pick.h"\n#undef H\n#define H "eight.h"\n#include "pick.h"',
        '#if __OPENCL_VERSION__ >= 120\n#define H "seven.h"\n#else\n#define H "eight.h"\n#endif\n'
        "#include H",
    ],
)
def test_an_include_that_could_mean_two_files_is_refused(cluster, tmp_path, body):
    with pytest.raises(BuildError, match="cannot tell which file H means"):
        cluster.program(with_headers(tmp_path, body), ["-I", tmp_path])
