"""Separate compiling and linking, on real nodes. Every linked kernel must split."""

import pytest
from program_objects import Programs, Query, refusal, table_of, text_of

from master.opencl.protocol import as_uint
from master.opencl.status import Status

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def programs(cluster):
    if cluster.devices[0].platform == "Oclgrind":
        pytest.skip("Oclgrind crashes on an object that uses another's variable")
    return Programs(cluster)


def writing(value, before):
    return f"{before}\nkernel void k(global int *out) {{ out[get_global_id(0)] = {value}; }}\n"


HEADERS = {
    "geometry/shapes.h": """
        #ifndef SHAPES_H
        #define SHAPES_H
        #include "units.h"
        typedef struct { int scale; enum { FLAT = 3 } kind; } Box;
        struct __attribute__((packed)) Pair { Box box;
        #define SIDES 4
            Length sides[SIDES]; } __attribute__((aligned(4)));
        typedef struct Secret Secret;
        struct Holder { Secret *secret; };
        #define DECLARE(name) typedef struct { int n; } name##_t; \\
            static int name##_get(name##_t v) { return v.n; } typedef int name
        DECLARE(count);
        __attribute__((always_inline)) inline int twice(int n) { return 2 * n; }
        static constant int first = 1, second = 2;  // café
        extern constant int table[2];
        int area(Box box, struct Pair *pair, count_t n, struct Holder *holder);
        #endif""",
    "geometry/units.h": "#pragma once\ntypedef short Length;",
}
LIBRARY = """
    #define HEADER "geometry/shapes.h"
    #include HEADER
    struct Secret { int n; };
    constant int table[] = {0, 500};
    typedef float real;
    struct Own { real a; };
    enum { LIMIT = 7 };
    static int scale(void);
    static int min(int a) { return 20; }
    #define MAKE(n) static int helper##n(void) { return 30; }
    MAKE(1)
    #undef INT_MAX
    #define LOCAL_ONLY
    int area(Box box, struct Pair *pair, count_t n, struct Holder *holder) {
        struct Own own = {0.5f};
        return box.scale * scale() + pair->box.scale + count_get(n) + 2 * own.a + LIMIT
            + min(1) + helper1() + twice(second) + N;
    }
    static int scale(void) { return 1000; }
"""
MAIN = """
    #include <geometry/shapes.h>
    #ifdef LOCAL_ONLY
    #error a macro has leaked
    #endif
    typedef int real;
    struct Own { real b, scale; };
    enum { LIMIT = 100000 };
    static int scale(void) { return 2; }
    static int helper1(void) { return 200000; }
    int value(void) {
        struct Own own = {.scale = 0.5f};
        struct Pair pair = {{.scale = 4, FLAT}};
        Box box = {scale()};
        count_t n = {SIDES + first};
        return area(box, &pair, n, 0) + table[1] + own.scale + LIMIT + helper1() + min(3, INT_MAX)
            + N;
    }
    kernel void other(global real *scale) {}
"""


@pytest.mark.parametrize("order", [1, -1])
def test_units_share_headers_and_keep_the_rest_private(programs, order):
    library = programs.compiled(LIBRARY, "-DN=10000 -cl-fast-relaxed-math", HEADERS)
    main = programs.compiled(writing("value()", MAIN), "-DN=20000", HEADERS)
    program = programs.linked(*[library, main][::order])
    area = 2000 + 4 + 5 + 1 + 7 + 20 + 30 + 4 + 10_000
    assert programs.result(program) == area + 500 + 300_000 + 3 + 20_000
    table = table_of(program, "other")
    assert (table[0x119A, 0], table[0x1198, 0]) == (b"scale\0", b"real*\0")
    assert text_of(program, Query.BUILD_LOG) == ""


COMPLEX = "#include <pyopencl-complex.h>\ncfloat_t sq(cfloat_t a)"
PAIR = "struct P { int a, b; }; int f(struct P p)"
MACRO_MADE = """#define TYPE(name) typedef int name;
    TYPE(a)
    #define LAST(name) typedef int name
    LAST(b); typedef union { int i; struct { short low, high; }; } U;
    __attribute__((overloadable)) static int o(int x) { return 1; }
    static int __attribute__((overloadable)) o(float x) { return 2; }
    a f(U u, b n)"""


@pytest.mark.parametrize(
    ("others", "before", "value", "expected"),
    [
        ([COMPLEX + "{ return cfloat_mul(a, a); }"], f"{COMPLEX};", "sq(cfloat_new(3, 1)).real", 8),
        ([MACRO_MADE + "{ return u.low + o(1.f); }"], f"{MACRO_MADE};", "f((U){4}, 0) + o(1)", 7),
        (
            ["struct P { float x; };", PAIR + "{ return p.b; }"],
            f"{PAIR};",
            "f((struct P){1, 7})",
            7,
        ),
        (["inline int f(int x) { return x + 1; }"], "int f(int);", "f(1)", 2),
        (
            ["static constant int x = 3; int f(void) { return ((int2)(1, 2)).x + x; }"],
            "int f(void); static constant int x = 30;",
            "f() + x",
            34,
        ),
    ],
    ids=["pyopencl's header", "macros", "three units", "inline", "a component's name"],
)
def test_ways_of_declaring(programs, others, before, value, expected):
    units = map(programs.compiled, [*others, writing(value, before)])
    assert programs.result(programs.linked(*units)) == expected


def test_each_unit_keeps_its_options(programs):
    source = """int NAME(void) {
        #ifdef __FAST_RELAXED_MATH__
        return sizeof(1.5) + sizeof(.5e1) + sizeof(1e1) + sizeof(0x1p2) + sizeof(1.f) + 0x1e1;
        #else
        return 1000 * sizeof(1.5);
        #endif
    }"""
    quick = programs.compiled(
        source, "-DNAME=a -cl-single-precision-constant -cl-fast-relaxed-math"
    )
    main = programs.compiled(writing("a() + b()", f"int a(void); {source}"), "-DNAME=b")
    program = programs.linked(quick, main, options="-cl-fast-relaxed-math")
    literal_size = 8 if "cl_khr_fp64" in programs.device.extensions else 4
    assert programs.result(program) == 20 + 0x1E1 + 1000 * literal_size


ONE, TWO = "int one(void) { return 1; }", "int one(void); int two(void) { return 2 * one(); }"


def test_objects_and_libraries_as_binaries(programs):
    def stored(program, kind):
        loaded = programs.loaded(program.info(Query.BINARIES))
        assert program.info(Query.BINARY_TYPE) == loaded.info(Query.BINARY_TYPE) == as_uint(kind)
        return loaded

    one, two = (stored(programs.compiled(each), 1) for each in (ONE, TWO))
    library = stored(programs.linked(two, one, options="-create-library -enable-link-options"), 2)
    assert refusal(library.describe_kernel, "k").status == Status.INVALID_PROGRAM_EXECUTABLE
    main = programs.compiled(writing("two()", "int two(void);"))
    program = stored(programs.linked(main, library, options="-cl-denorms-are-zero"), 4)
    assert programs.result(program) == 2
    for unfit in program, programs.new(ONE):
        assert refusal(programs.linked, main, unfit).status == Status.INVALID_OPERATION
    assert refusal(programs.linked, main, options="-x").status == Status.INVALID_LINKER_OPTIONS


def test_errors_are_found_when_compiling(programs):
    error = refusal(programs.compiled, '#include "a.h"', "", {"a.h": "\nint f(void) { return x; }"})
    assert error.status == Status.COMPILE_PROGRAM_FAILURE
    assert "a.h:2:" in str(error)


@pytest.mark.parametrize(
    ("other", "main", "named"),
    [
        (ONE, writing("one()", ONE), "one"),
        (f"static {ONE}", writing("one()", "int one(void);"), "one"),
        (ONE, writing("table[0]", "extern constant int table[2];"), "table"),
    ],
    ids=["duplicate", "static", "undefined variable"],
)
def test_symbols_that_do_not_link(programs, other, main, named):
    program = programs.new()
    error = refusal(program.link, "", [programs.compiled(other), programs.compiled(main)])
    assert error.status == Status.LINK_PROGRAM_FAILURE
    assert named in str(error)
    assert named in text_of(program, Query.BUILD_LOG)
