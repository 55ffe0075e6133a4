"""Sources that drivers may read otherwise than the master would guess, against one device.

KERNEL_SEEDS chooses the generated programs, as in test_generated_kernels.py.
"""

import contextlib
import functools
import os

import numpy as np
import pytest
from generated_preprocessing import Program
from reference import Reference, is_split
from services import Service
from tracing import QUICK_DRIVER

from master.ops.user import division

pytestmark = [pytest.mark.heavy, pytest.mark.slow]

ITEMS, GROUP = 768, 16
SEEDS = range(*map(int, os.environ.get("KERNEL_SEEDS", "4").split(":")))
JOIN = "#define JOIN(a, b) a##b\n#define PASTE(a, b) JOIN(a, b)\n"
QUOTE = "#define QUOTE(a) #a\n#define TEXT(a) QUOTE(a)\n"


@pytest.fixture(scope="module")
def services():
    start = functools.partial(Service, "--threads", 1, environment=QUICK_DRIVER)
    with start("--name", "a") as a, start("--name", "b") as b, start("--name", "c") as c:
        yield [a, b, c]


@pytest.fixture(scope="module")
def check(cluster):
    def launch(source, kernel="k", options=""):
        out, given = np.full(4 * ITEMS, -1, np.int32), np.arange(4 * ITEMS, dtype=np.int32) + 9
        return reference.check(
            cluster, source, kernel, (ITEMS,), (GROUP,), out, given, options=options
        )

    with contextlib.closing(Reference(**QUICK_DRIVER)) as reference:
        yield launch


def kernel(before, body):
    head = "kernel void k(global int *o, global const int *x) { int i = get_global_id(0);"
    return f"{before}\n{head}\n{body}\n}}\n"


def is_tight(run):
    """Whether each device was sent only about its own part of the arrays."""
    return is_split(run) and run.bytes_sent < 4 * 4 * ITEMS


@pytest.mark.parametrize("is_shifted", [False, True])
@pytest.mark.parametrize(
    "before",
    [
        "#define get_global_size(d) ((int)get_global_size(d))",
        "#undef get_group_id",
        "#define char short\n#define unsigned long",
        "%:undef get_gro\\\nup_id",
        '#pragma push_macro("get_group_id")\n#define get_group_id 1\n'
        '#pragma pop_macro("get_group_id")',
        f"{JOIN}#define get_group_id(d) (JOIN(get_, group_id)(d) + 1)",
        "#ifndef get_group_id\n#define get_group_id(d) (2 * get_group_id(d))\n#endif",
    ],
)
def test_the_source_cannot_cancel_what_a_split_defines(check, before, is_shifted, monkeypatch):
    if is_shifted:
        monkeypatch.setattr(division, "_SHIFT_BYTES", 0)
    assert is_tight(check(kernel(before, "o[i] = get_group_id(0) * get_global_size(0) + x[i];")))


def chosen_by(condition):
    return f"{condition}\no[i] = x[i + 40] + get_group_id(0);\n#else\no[i + 40] = x[i];\n#endif"


@pytest.mark.parametrize(
    ("before", "body", "options"),
    [
        ("", "o[i + CLK_ADDRESS_REPEAT] = x[i + CLK_FILTER_LINEAR];", ""),
        ("", "if (CLK_GLOBAL_MEM_FENCE == 1) o[i] = 1; else o[i + 40] = x[i];", ""),
        ("enum { N = CLK_ADDRESS_CLAMP }; typedef int T[N];", "o[i + sizeof(T)] = x[i + N];", ""),
        ("", "o[i + sizeof(1.0)] = x[i + sizeof(0.5)];", "-cl-single-precision-constant"),
        ("\n" * 40, chosen_by("#if __LINE__ > 30"), ""),
        ("\n" * 40, chosen_by("#if 0\n#line 1\n#if 1\n#endif\n#elif __LINE__ == 47"), ""),
        ("#if 0\n#line 900\n#endif", chosen_by("#if __LINE__ == 5"), ""),
        ("%:ifdef __SPIR__\n%:define N 1\n%:else\n%:define N 40\n%:endif", "o[i + N] = x[i];", ""),
        (
            '#define N 1\n_Pragma("push_macro(\\"N\\")")\n#undef N\n_Pragma("pop_macro(\\"N\\")")',
            chosen_by("#ifdef N"),
            "",
        ),
        ("#define HAS defined(get_group_id)", chosen_by("#if !HAS"), ""),
        (f"{JOIN}#define HAS(a, b) defined(a##b)", chosen_by("#if !HAS(get_, group_id)"), ""),
        (JOIN, "o[i + JOIN(__OPENCL_, VERSION__)] = x[i + JOIN(__OPENCL_C, _VERSION__)];", ""),
        (f"{JOIN}enum {{ N0x02 = 40, N2 = 9 }};", "o[i + PASTE(N, CLK_GLOBAL_MEM_FENCE)] = 1;", ""),
        (QUOTE, "o[i + sizeof TEXT(__SPIR__)] = 1;", ""),
        (QUOTE + JOIN, "o[i + sizeof TEXT(JOIN(__x86, _64__))] = 1;", ""),
        ("#undef SCHAR_MAX\n#define SCHAR_MAX 40", "o[i] = x[i + CHAR_MAX];", ""),
        (f"{JOIN}typedef char PASTE(check, __COUNTER__)[1];", "o[i + 9 * __COUNTER__] = 1;", ""),
        ("// what??'s this\n__kernel_exec(16, int) void other() {}", "o[i] = x[i];", ""),
        ("int rotate(int a, float n) { return a + n; }", "o[rotate(i, 1.f)] = 1;", ""),
    ],
)
def test_what_the_driver_chooses_is_asked_of_it(check, before, body, options):
    assert is_tight(check(kernel(before, body), options=options))


@pytest.mark.parametrize(
    ("before", "body"),
    [
        ("#if __COUNTER__ == 0\n#endif", "o[i + 40 * __COUNTER__] = x[i];"),
        ("", chosen_by("#ifdef get_group_id") + "\no[2000] = __has_builtin(none);"),
        (
            "#warning see kernels/*.cl\n#ifdef __SPIR__\n"
            "#define N 0 /* */\n#else\n#define N 40\n#endif",
            "o[i + N] = 1;",
        ),
        ("int rotate(int a, uint n) { return (a + n) % 768; }", "o[i] = x[rotate(i, 1)];"),
        (QUOTE, "o[i] = sizeof TEXT(get_group_id(0)) + get_group_id(0);"),
        ("", "o[i + 40 * __has_builtin(__builtin_elementwise_bitreverse)] = x[i];"),
        ("#define SIZE(x) __SIZEOF_##x##__", "o[i] = x[i + SIZE(POINTER)];"),
        ("#define L 70\n#line L", chosen_by("#if __LINE__ == 71")),
        (
            "// is this a continued line??/\n#define N 40\n#ifndef N\n#define N 0\n#endif",
            "o[i + N] = 1;",
        ),
    ],
)
def test_what_cannot_be_established_is_unknown(check, before, body):
    assert not is_tight(check(kernel(before, body)))


@pytest.mark.parametrize(
    ("before", "body", "cause"),
    [
        ('size_t group(uint d) __asm__("_Z12get_group_idj");', "o[i] = group(0);", "asm"),
        (
            f'{JOIN}size_t group(uint d) JOIN(__as, m__)("_Z12get_group_idj");',
            "o[i] = group(0);",
            "asm",
        ),
        ("size_t _Z12get_group_idj(uint d);", "o[i] = _Z12get_group_idj(0);", "neither"),
    ],
)
def test_code_that_is_reached_unseen_runs_whole(cluster, check, before, body, cause):
    if any("Portable" not in device.platform for device in cluster.devices):
        pytest.skip("only PoCL is known to link these")
    assert cause in check(kernel(before, body)).why_whole


def test_a_line_directive_outlasts_an_include(check, tmp_path):
    (tmp_path / "lines.h").write_text("\n" * 9)
    source = kernel(f'#line 100\n#include "{tmp_path}/lines.h"', "o[i + __LINE__] = 1;")
    assert is_tight(check(source))


def test_a_function_may_be_called_alias(check):
    source = kernel("__attribute__((const)) int alias(int i) { return i; }", "o[alias(i)] = 1;")
    assert is_tight(check(source))


@pytest.mark.parametrize("seed", SEEDS)
def test_generated_preprocessing(check, seed):
    program = Program(seed)
    for name in program.kernels:
        assert is_tight(check(program.text, name, program.options)), program.text


def test_a_parameters_type_is_not_taken_from_a_branch_that_is_only_guessed(cluster):
    source = """
    #warning /*
    #ifdef __SPIR__
    typedef float T; /* */
    #else
    typedef int T;
    #endif
    kernel void k(global T *o, T n) { o[get_global_id(0)] = n; }"""
    out = np.zeros(ITEMS, np.int32)
    cluster.program(source).k((ITEMS,), (GROUP,), out, np.int32(3))
    assert (out == 3).all()
