"""Loops of atomic exchanges: those that only add are split, and no others."""

import numpy as np
import pytest
from footprints import footprints, traced
from numpy.testing import assert_array_equal

from master.plan.regions import Region
from master.plan.tasks import Reduction

# F is the floating-point type, and U the integer of its size. Each adds v to *p.
SUMS = {
    "unions": """union { U u; F f; } old, sum;
        do { old.f = *p; sum.f = old.f + v; } while (CAS(p, old.u, sum.u) != old.u);""",
    "result as the next guess": """union { U u; F f; } next, expected, current;
        current.f = *p;
        do {
            expected.f = current.f;
            next.f = expected.f + v;
            current.u = CAS(p, expected.u, next.u);
        } while (current.u != expected.u);
        return current.f;""",
    "break": """while (true) {
            U old = *(volatile global U *)p;
            if (CAS(p, old, AS_U(AS_F(old) + v)) == old) break;
        }""",
    "sum made ahead": """U old = AS_U(p[0]), sum = AS_U(v + AS_F(old)), found;
        while ((found = CAS(p, old, sum)) != old) { old = found; sum = AS_U(AS_F(old) + v); }""",
    "flag and pointer casts": """bool done = false;
        while (!done) {
            F old = *p, sum = old;
            sum += v;
            done = CAS(p, *(U *)&old, *(U *)&sum) == *(U *)&old;
        }""",
    "first guess of zero": """for (U guess = 0, found;; guess = found) {
            found = CAS(p, guess, AS_U(mad(v, (F)1, AS_F(guess))));
            if (found == guess) return AS_F(found);
        }""",
    "subtraction": """F minus = -v; U old;
        do old = AS_U(*p); while (old != CAS(p, old, AS_U(AS_F(old) - minus)));""",
    "swap": "while ((v = SWAP(p, SWAP(p, 0) + v)) != 0);",
    "swap in steps": """F rest = v, sum;
        do { sum = SWAP(p, 0); sum += rest; rest = SWAP(p, sum); } while (rest != 0.0f);""",
}
LOOP = "U old; do old = AS_U(*p); while (CAS(p, old, AS_U(AS_F(old) + v)) != old);"
OTHERS = {
    "product": LOOP.replace("+ v", "* v"),
    "maximum": LOOP.replace("AS_F(old) + v", "fmax(AS_F(old), v)"),
    "reversed difference": LOOP.replace("AS_F(old) + v", "v - AS_F(old)"),
    "twice the old": LOOP.replace("+ v", "+ AS_F(old) + v"),
    "rounded": LOOP.replace("AS_F(old) + v", "(AS_F(old) + v + (F)12582912) - (F)12582912"),
    "integer sum": LOOP.replace("AS_U(AS_F(old) + v)", "old + 1"),
    "conversion": LOOP.replace("AS_F(old)", "(F)old"),
    "second load": LOOP.replace("AS_F(old)", "*p"),
    "guess from elsewhere": LOOP.replace("AS_U(*p)", "AS_U(p[1])"),
    "wrong way round": LOOP.replace("!=", "=="),
    "compared as numbers": "F old; do old = *p;"
    "while (AS_F(CAS(p, AS_U(old), AS_U(old + v))) != old);",
    "old value kept": f"{LOOP} *kept = AS_F(old);",
    "old value copied": "U old, copy; do copy = old = AS_U(*p);"
    "while (CAS(p, old, AS_U(AS_F(old) + v)) != old); *kept = copy;",
    "old value by pointer": LOOP.replace("U old;", "U old, *q = &old;") + "*kept = *q;",
    "old value steers": f"{LOOP} if (old) return 0; *kept = 1;",
    "old value added next": LOOP + LOOP.replace("old", "two").replace("+ v", "+ AS_F(old)"),
    "old value copied before the next": f"{LOOP} U copy = old;"
    + LOOP.replace("old", "two")
    + "*kept = copy;",
    "attempts counted": "int n = 0; " + LOOP.replace("do old", "do n += 1, old") + "*kept = n;",
    "addend grows": LOOP.replace("do old", "do v += 1, old"),
    "gives up": "U old; for (int n = 0; n < 9; n++) { old = AS_U(*p);"
    "if (CAS(p, old, AS_U(AS_F(old) + v)) == old) break; }",
    "limit": "U old; do { old = AS_U(*p); if (AS_F(old) > 9) break; }"
    "while (CAS(p, old, AS_U(AS_F(old) + v)) != old);",
    "stale guess": LOOP.replace("U old; do old = AS_U(*p);", "U old = AS_U(*p); do;"),
    "lock": "while (CAS(p, 0, 1) != 0);",
    "lock by swap": "while (SWAP(p, 1) != 0);",
    "free slot": "while ((v = SWAP(p, v)) != 0);",
    "swap drops": "while (SWAP(p, SWAP(p, 0) + v) != 0);",
    "swap leaves its rest": "for (int n = 0; n < 2; n++) while ((v = SWAP(p, SWAP(p, 0) + v)));",
    "no loop": "U old = AS_U(*p); CAS(p, old, AS_U(AS_F(old) + v));",
}


def source(bodies, size):
    floating, integer = ("float", "uint") if size == 4 else ("double", "ulong")
    helpers = (
        f"F add{n}(volatile global F *p, F v, global F *kept) {{ {body} return 0; }}\n"
        for n, body in enumerate(bodies)
    )
    calls = (f"add{n}(sums + (x[i] & 7), x[i] + {n}, kept + i);" for n in range(len(bodies)))
    return f"""
        typedef {floating} F; typedef {integer} U;
        #define AS_F as_{floating}
        #define AS_U as_{integer}
        #define CAS(p, a, b) atomic_cmpxchg((volatile global U *)(p), a, b)
        #define SWAP(p, v) AS_F(atom_xchg((volatile global U *)(p), AS_U((F)(v))))
        {"".join(helpers)}
        kernel void k(global F *sums, global const int *x, global F *kept) {{
            int i = get_global_id(0);
            {" ".join(calls)}
        }}"""


def launch(size):
    return (
        "k",
        (64,),
        (8,),
        (np.empty(16, f"f{size}"), np.empty(64, "i4"), np.empty(64, f"f{size}")),
    )


@pytest.mark.parametrize("size", [4, 8])
@pytest.mark.parametrize("name", SUMS)
def test_a_sum_is_a_reduction(name, size):
    text = source([SUMS[name]], size)
    assert traced(text, *launch(size))[0].signals is None
    found = footprints(text, *launch(size), (range(1, 2),))["sums"]
    assert found.reductions == ((Reduction("add", f"<f{size}"), Region.span(0, 8 * size)),)


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_loop_signals(name):
    assert "unread" not in (why := traced(source([OTHERS[name]], 4), *launch(4))[0].signals)
    assert why.startswith("it uses")


def test_a_result_that_is_used_signals():
    for name in "result as the next guess", "first guess of zero":
        text = source([SUMS[name]], 4).replace("add0(sums", "kept[i] = add0(sums")
        assert traced(text, *launch(4))[0].signals


def test_a_wrapper_may_return_the_old_value_if_nobody_uses_it():
    wrapper = "F outer(global F *p, F v, global F *kept) { return add0(p, v, kept); }\nkernel"
    text = source([SUMS["first guess of zero"]], 4).replace("add0(sums", "outer(sums")
    text = text.replace("kernel", wrapper)
    assert traced(text, *launch(4))[0].signals is None
    assert traced(text.replace("outer(sums", "kept[i] = outer(sums"), *launch(4))[0].signals


def test_sums_in_the_kernel_itself_may_share_variables():
    add = "do {{ old.f = {0}; sum.f = old.f + x[i]; }} while (CAS(&{0}, old.u, sum.u) != old.u);"
    body = f"union {{ U u; F f; }} old, sum; {add.format('sums[x[i] & 1]')}"
    body += f"for (int j = 2; j < 4; j++) {{ {add.format('sums[j]')} }}"
    text = source([], 4).replace("get_global_id(0);", f"get_global_id(0); {body}")
    found = footprints(text, *launch(4), (range(1, 2),))["sums"]
    assert found.reductions == ((Reduction("add", "<f4"), Region.span(0, 16)),)


@pytest.mark.parametrize("size", [4, pytest.param(8, marks=pytest.mark.slow)])
def test_they_are_split_and_add_up(cluster, size):
    kernel = cluster.program(source(list(SUMS.values()), size).replace("atomic_c", "atom_c")).k
    x = np.random.default_rng(0).integers(7, size=4096, dtype="i4")  # so that no order rounds
    sums, kept = np.arange(16, dtype=f"f{size}"), np.zeros(4096, f"f{size}")
    sums[7:].view(f"u{size}")[0] = sums.dtype.type(np.inf).view(f"u{size}") + 1  # a signalling NaN
    expected, there = sums.copy(), cluster.array(sums)
    np.add.at(expected, x, len(SUMS) * x + sum(range(len(SUMS))))
    for array in sums, there:
        run = kernel(x.shape, (64,), array, x, kept)
        assert (len(run.work), run.why_whole, run.sums_floats) == (2, None, True)
        assert "rounding depends on their order" in str(run)
        assert_array_equal(np.asarray(array).view("u1"), expected.view("u1"))
