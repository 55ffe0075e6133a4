"""What the master concludes from a kernel's source. No driver is involved."""

import pytest

from master.analysis.compiled import Compiled
from master.analysis.frontend.branches import keep_taken
from master.analysis.program import Analysis
from master.ops.user.source import prepare

HELPERS = """
typedef struct { int a; float v[4]; float4 q; } S;
typedef const global float *Input;
float peek(const global float *x) { return *x; }
void poke(global float *x) { *x = 1; }
void count(volatile global int *x) { atomic_inc(x); }
void count_here(volatile local int *x) { atomic_inc(x); }
__attribute__((overloadable)) void either(local int *x) { *x = 1; }
__attribute__((overloadable)) void either(global int *x) { atomic_inc(x); }
kernel void other(global int *x) { atomic_dec(x); }
#define JOIN(a, b) a##b
"""


def facts_of(declared, body, helpers=HELPERS, options=""):
    declared = declared if "[" in declared else f"{declared} p"
    source = f"{helpers}\nkernel void k({declared}, global float *out) {{ int i = 1; {body}; }}"
    parameters = (
        ("p", "unknown*", "global", "const" in declared),
        ("out", "float*", "global", False),
    )
    analysis = Analysis(prepare(source, options))
    facts = analysis.facts(Compiled("k", "k", parameters, 1, (), 0, ""))
    # Otherwise it assumes the worst, and a test of a hazard passes for the wrong reason.
    assert facts.is_read == ("vendor" not in body)
    return facts


@pytest.mark.parametrize(
    ("declared", "body"),
    [
        *(
            (declared, body)
            for declared in ("global float *", "global float p[]")
            for body in (
                *("p[i] = 1", "p[i] += 1", "*p = 1", "*(p + i) = 1", "i[p] = 1", "(p)[i] = 1"),
                *("*p++ = 1", "*(p)++ = 1", "*&p[i] = 1", "out[0] = p[i] = 2", "(0, p)[i] = 1"),
                *("poke(p)", "poke(&p[i])", "vstore4((float4)0, i, p)", "out[0] = sincos(1.f, p)"),
                *("(i ? p : out)[0] = 1", "out = p; *out = 1", "global float *q = p; *q = 1"),
                *("((global int *)p)[i] = 1", "*(global float *)(size_t)p = 1", "**&p = 1"),
                *("vstore_half(1.f, i, (global half *)p)", "atomic_xchg(p, 1.f)"),
                *("*({ p; }) = 1", "global float *all[] = {out, p}; *all[i] = 1"),
                "local float t[2]; async_work_group_copy(p, t, 2, 0)",
                "const global float *q = p; *(global float *)q = 1",
            )
        ),
        *(("global int *", body) for body in ("p[i]++", "*out = ++p[i]", "*out = (p[i])--")),
        *(
            ("global float4 *", body)
            for body in ("p[i].x = 1", "p->xy = 1", "p[i].lo.y += 1", "p[i][2] = 1", "p[i] = 0")
        ),
        *(
            ("global S *", body)
            for body in ("p->a = 1", "p[i].v[1] = 1", "poke(p->v)", "p->q.w = 1", "p[0] = p[1]")
        ),
        *(
            (declared, body)
            for declared in ("const global float *", "const global float p[8]")
            for body in (
                *("((global float *)p)[i] = 1", "poke(p)", "global float *q = p; *q = 1"),
                *("((global float4 *)p)[i] = 1", "((global float (*)[4])p)[i][0] = 1"),
                *("*(global float *)(ulong)p = 1", "**(global float **)&p = 1"),
                *("*(global float *)&p[i] = 1", "*(global float *)(global void *)p = 1"),
                "union { Input a; global float *b; } u = {p}; *u.b = 1",
            )
        ),
        ("const global float4 *", "((global float4 *)p)[i].x = 1"),
        ("const global float4 *", "**(global float4 **)&p = 1"),
        ("global float p[][4]", "p[i][1] = 1"),
        ("global float (*p)[4]", "poke(*p)"),
        ("const global float p[][4]", "*(global float *)p[i] = 1"),
        ("const global S *", "*(global float *)p->v = 1"),
    ],
)
def test_every_way_of_writing_is_seen(declared, body):
    assert "p" in facts_of(declared, body).written


@pytest.mark.parametrize(
    ("declared", "body"),
    [
        *(
            (declared, body)
            for declared in ("global float *", "const global float *restrict", "global float p[]")
            for body in (
                *("*out = p[i]", "out[(int)*p] = 1", "*out += *(p + i) * 2", "*out = peek(p + i)"),
                *("*out = vload4(i, p).x", "*out = ((const global float4 *)p)[i].y"),
                *("Input q = p + i; *out = *q", "*out = i ? p[0] : -p[1]", "*out = sin(p[i])"),
            )
        ),
        ("const global float *", "p += i; *out = *p++"),
        ("global float p[][4]", "*out = p[i][1]"),
        ("const global float (*p)[4]", "*out = peek(p[i])"),
        ("Input", "global float *q = NULL, *r = 0; *out = *p"),
        ("global float4 *", "*out = p[i].x + dot(p[0], p[1].wzyx)"),
        ("const global float4 *", "p += i; *out = p->x"),
        ("global S *", "S s = p[i]; *out = p->a + p[i].v[2] + p->q.x + s.a"),
    ],
)
def test_an_array_that_is_only_read_is_known_to_be(declared, body):
    assert facts_of(declared, body).written == {"out"}


@pytest.mark.parametrize(
    "body",
    [
        *("atomic_inc(p)", "atom_add(p + i, 2)", "count(p)", "other(p)", "JOIN(ato, mic_inc)(p)"),
        *("local int n; either(&n); either(p)", "local int n; either(p); either(&n)"),
        *(
            "__sync_fetch_and_add(p, 1)",
            "__atomic_fetch_add(p, 1, 0)",
            "(atomic_inc)(p)",
            '__asm__("nop")',
            "JOIN(__ato, mic_load_n)(p, 0)",
        ),
        *("while (!*(volatile global int *)p)", "vendor_extension(); atomic_inc(p)", "BUMP(p)"),
    ],
)
def test_global_atomics_are_found(body):
    assert facts_of("global int *", body, options="-DBUMP=atomic_inc").why_whole


@pytest.mark.parametrize(
    "body",
    [
        *("local int n; atomic_inc(&n)", "local int n[2]; count_here(n); either(n)"),
        *("int atom_count = 1; *p = atom_count", "*p = JOIN(i, ) /* atomic_inc(p) */"),
        *('printf("atomic_inc(p)")', "local int n[2]; volatile local int *v = n; *p = *v"),
        *("*p = __builtin_expect(i, 1)", "*p = __OPENCL_VERSION__ + INT_MAX * M_PI_F"),
        "const sampler_t s = CLK_ADDRESS_CLAMP | CLK_FILTER_NEAREST",
    ],
)
def test_what_only_looks_like_global_atomics_is_not(body):
    assert facts_of("global int *", body).why_whole is None


@pytest.mark.parametrize(
    ("body", "needed"),
    [
        *((body, True) for body in ("double x = 1", "*p = (double)i", "*p = ((double2)(1)).x")),
        ("*p = convert_double(i)", True),
        ("*p = sqrt(2.0) * 0.5 * M_PI", False),
    ],
)
def test_double_is_needed_only_where_it_is_spelt_out(body, needed):
    assert facts_of("global float *", body).uses_double == needed


def test_array_syntax_hides_neither_atomics_nor_types():
    assert facts_of("global int p[]", "atomic_inc(p)").why_whole
    assert facts_of("volatile global int p[]", "*out = *p").why_whole
    assert facts_of("global S p[]", "", options="-cl-std=CL1.1").parameters[0].value.size == 48


def test_every_family_of_built_ins_is_understood():
    body = """
    float f = 1; float4 v = 1; int4 n = 1; uint u = 1; long l = 1; local float t[8]; local uint a;
    v = fract(v, &v) + modf(v, &v) + frexp(v, &n) + sincos(v, &v) + remquo(v, v, &n);
    v = lgamma_r(v, &n) + ldexp(v, 2) + pown(v, n) + fmax(v, 0.f) + fma(v, v, v) + nan((uint4)0);
    v = native_sin(v) + half_exp(v) + clamp(v, 0.f, 1.f) + mix(v, v, f) + smoothstep(0.f, f, v);
    v = cross(v, v) + normalize(v) + fast_length(v) + select(v, v, isnan(v)) + bitselect(v, v, v);
    u = abs(i) + mad24(u, u, u) + mul_hi(u, u) + rotate(u, u) + popcount(u) + clz(u) + any(n);
    l = upsample(i, u) + add_sat(l, l) + as_long(v.xy) + convert_int_sat_rte(f) + vec_step(v);
    v = shuffle(v, (uint4)0) + shuffle2(v, v, (uint4)0) + vload4(0, t) + vload3(0, p).xyzz;
    v = vload_half4(0, (const global half *)p) + vloada_half4(0, (const global half *)p);
    vstore8((float8)(v, v), 0, out); vstore_half_rtz(f, 0, (global half *)out);
    event_t e = async_work_group_strided_copy(t, p, 4, 2, 0); wait_group_events(1, &e);
    prefetch(p, 4); mem_fence(CLK_GLOBAL_MEM_FENCE); read_mem_fence(CLK_LOCAL_MEM_FENCE);
    atomic_cmpxchg(&a, 0, 1); atom_max(&a, u); u = get_work_dim() + as_size_t(l) + true;
    f = INFINITY + FLT_EPSILON + M_SQRT1_2_F + pow(f, 2) + min(i, 2) + exp(1.0)"""
    facts = facts_of("global float *", body)
    assert (facts.written, facts.why_whole) == ({"out"}, None)


def test_unreadable_source_is_assumed_to_write_everything():
    facts = facts_of("const global float *", "*out = vendor(get_group_id(0))", helpers="")
    assert facts.written == {"p", "out"}
    assert facts.range_functions == {"get_group_id"}
    assert facts.why_whole is None


def test_only_the_branches_taken_are_kept():
    text = "a\n#if X\nb\n# ifdef Y\nc\n#else\nd\n#endif\n#elif Z /*\n#else */\ne\n#endif\nf"
    assert keep_taken(text, "1010").split() == ["a", "b", "d", "f"]
    assert keep_taken(text, "0001").split() == ["a", "e", "f"]


def test_a_line_of_many_comments_is_no_trouble():
    assert "/* 99 */" in prepare("".join(f"/* {n} */ " for n in range(100)) + "x;", "").text


@pytest.mark.parametrize("mistake", ["return vendor_call(x)", "vendor_type y; return y", "x +"])
def test_an_error_spoils_only_the_kernels_that_reach_it(mistake):
    helpers = f"int hard(int x) {{\n{mistake}; }}\nint middle(int x) {{ return hard(x); }}"
    assert facts_of("global int *", "*out = p[i]", helpers).written == {"out"}
    why = facts_of("global int *", "int vendor = middle(i); atomic_inc(p)", helpers).why_whole
    assert "its clang stops at <source>:2: " in why
    assert ("vendor_" in why) == ("vendor_" in mistake)


def test_atomics_take_long_integers():
    body = "atomic_cmpxchg(p, 1UL << 40, 2UL); atomic_add(p, 1); atomic_xchg(out, 1.f)"
    assert "global atomics" in facts_of("global ulong *", body).why_whole
