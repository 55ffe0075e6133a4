"""Grid-stride loops get a work-item for each turn, but only where that changes no result."""

import contextlib
import os
import random

import numpy as np
import pytest
from footprints import spread
from numpy.testing import assert_array_equal
from reference import Reference, is_split
from tracing import QUICK_DRIVER

SEEDS = range(*map(int, os.environ.get("KERNEL_SEEDS", "30").split(":")))
HEAD = """#define ID get_global_id(0)
#define ALL get_global_size(0)
#define EACH for (int i = ID; i < n; i += ALL)
typedef union { struct { int x, y; }; struct { int real, imag; }; } Complex;
int twice(int x) { return 2 * x; }
void bump(int *x) { ++*x; }
typedef struct { global int *p; } Holder;
void count(global int *p) { atomic_inc(p); }
void count_in(Holder held) { count(held.p); }
int mine() { return ID; }
"""
SOURCE = """
kernel void axpy(global int *z, long offset, global const int *x, int a, long n) {
    int lid = get_local_id(0), all = get_global_size(0);
    int first = get_local_size(0) * get_group_id(0);
    z = (global int *)((global char *)z + offset);
    long i;
    for (i = first + lid; i < n; i += all) z[i] = (z[i] + a * x[i]) % 1009;
}
kernel void sums(global int *out, global const int *x, int each, int n) {
    int sum = 0, i = get_global_id(0) * each;
    for (int k = 0; k < each && i + k < n; k++) sum += x[i + k];
    out[get_global_id(0)] = sum;
}
kernel void blur(global int *v, global const int *u) {
    int x = get_global_id(0), y = get_global_id(1);
    v[y * 512 + x] = u[max(y - 1, 0) * 512 + x] + u[y * 512 + x];
}"""


def kernel(body, name="k"):
    return f"kernel void {name}(global int *a, global int b[], int n) {{ {body} }}\n"


def larger(body, size=(16,)):
    arguments = np.zeros(4096, np.int32), np.zeros(4096, np.int32), np.int32(100)
    found = spread(HEAD + kernel(body), "k", size, (4,) * len(size), arguments)
    return found and found.size


@pytest.mark.parametrize(
    "body",
    [
        "EACH a[i] += twice(b[i + 1]);",
        "uint i = ID; while (i < n) { a[i] = 1; i += get_num_groups(0) * get_local_size(0); }",
        "int j, t; EACH { t = b[i]; if (!t) continue; for (j = 0; j < 3; j++) a[3 * i + j] = t; }",
        "const int scale = b[0], table[2] = {3, 4}; EACH a[i] = scale * table[i & 1];",
        "EACH { int t = 0; bump(&t); atomic_add(a + (b[i] & 15), t); }",
        "if (n < 0) EACH b[i] = 0; else for (long i = n - 1 - ID; i >= 0; i -= ALL) a[i] = 1;",
        "for (int i = 2 * ID; i < 2 * n; i += 2 * ALL) vstore2(vload2(0, b + i), 0, a + i);",
        "if (ID >= n) return; int t = twice(n); EACH a[i] = t;",
        "EACH { a[i] = 1; for (int k = 1; k < 4; k++) a[k * n + i] = a[i]; }",
        "int t; EACH { if (b[i]) t = 1; else t = 2; a[i] = t; }",
        "EACH ((global Complex *)a)[i].real = ((global Complex *)b)[i].y;",
        "for (int t = 0; t < 3; t++) { EACH a[i] += t; EACH b[i] = a[i]; }",
    ],
)
def test_independent_turns_each_get_a_work_item(body):
    assert larger(body) == (100,)


def test_loops_over_two_axes_are_both_spread():
    outer = "for (int y = get_global_id(1); y < 30; y += get_global_size(1))"
    assert larger(f"{outer} EACH a[y * n + i] = b[i];", (16, 8)) == (100, 32)
    assert larger("EACH a[get_global_id(1) * n + i] = 1;", (16, 8)) == (100, 8)


@pytest.mark.parametrize(
    "body",
    [
        "int sum = 0; EACH sum += b[i]; a[ID] = sum;",
        "float last = 0; EACH { a[i] = last; last = b[i]; }",
        "int t = 0; EACH { if (b[i]) t = 1; a[i] = t; }",
        "int t = 0; EACH { bump(&t); a[i] = t; }",
        "int t = 0, *p = &t; EACH a[i] = ++*p;",
        "int t[2] = {0, 0}; EACH a[i] = t[i & 1]++;",
        "int2 t = 0; EACH { t.x += 1; a[i] = t.x; }",
        "int t[1] = {0}; EACH { bump(t); a[i] = t[0]; }",
        "int t[1] = {0}; EACH { volatile int *p = t; a[i] = ++*p; }",
        "int t = 0; EACH { for (int k = 0; k < b[i]; k++) t = k; a[i] = t; }",
        "int o = popcount((int)ID); for (int i = ID + o; i < n + o; i += ALL) atomic_add(a, i);",
        "Holder held = {b}; count_in(held); EACH a[i] = 1;",
        "for (int2 p = (int2)(ID, 0); p.x < n; p += (int2)(ALL, 1)) a[p.x] = p.y;",
        "if (ID >= n) return count(b); EACH a[i] = 1;",
        "int k = 0; do { EACH a[i] += 1; if (ALL < 20) return; } while (++k < 3);",
        "if (ID >= 8) return; EACH a[i] = 1;",
        "if (ID >= 50) return; EACH a[i] = 1;",
        "if (sqrt((float)ID) > 5) return; EACH a[i] = 1;",
        "EACH { a[i] = 1; a[n - 1 + i] += 2; }",
        "EACH a[i + 16] = a[i];",
        "EACH a[i % 16] += b[i];",
        "EACH a[b[i]] = i;",
        "EACH a[i] = ID;",
        "EACH a[i] = mine();",
        "float seed = ID; EACH a[i] = seed;",
        "int t = 0; if (ID) t = 1; EACH a[i] = t;",
        "int t = b[ID]; EACH a[i] = 1;",
        "EACH { if (b[i]) break; a[i] = 1; }",
        "EACH { if (b[i]) return; a[i] = 1; }",
        "EACH { a[i] = 1; i += b[i]; }",
        "for (int i = ID; i < n && b[i]; i += ALL) a[i] = 1;",
        "for (int i = ID; i < n; i += 2 * ALL) a[i] = 1;",
        "for (int i = ID + ALL; i < n; i += ALL) a[i] = 1;",
        "for (int i = ID; i < n + ALL; i += ALL) a[i] = 1;",
        "for (int i = ID; i < n; i += ALL - ALL + 16) a[i] += 1;",
        "for (int i = ID, k = 0; i < n; i += ALL, k++) a[i] = k;",
        "int i = ID; EACH a[i] = 1; b[i] = 1;",
        "b[0] = 1; EACH a[i] = 1;",
        "EACH a[i] = 1; EACH b[i] = a[i + 16];",
        "EACH { a[i] = 1; barrier(CLK_GLOBAL_MEM_FENCE); }",
        "local int t[4]; EACH a[i] = t[i & 3]++;",
        'EACH printf("%d", a[i]);',
        "EACH a[i] = atomic_inc(b);",
    ],
)
def test_anything_short_of_proof_keeps_its_range(body):
    assert larger(body) is None


def test_work_groups_grow_only_while_they_stay_many_and_light():
    def local(body, n):
        arguments = *np.zeros((2, n), np.int32), np.int32(n)
        return spread(HEAD + kernel(body), "k", (16,), (1,), arguments).local

    assert (local("EACH a[i] = 1;", 250), local("EACH a[i] = 1;", 10_000)) == ((1,), (8,))
    assert local("EACH { int h[9000]; h[b[i]] = 1; a[i] = h[0]; }", 10_000) == (1,)


def random_body(chooser):
    """A grid-stride loop, in each part of which something may tie turns to their work-items."""

    def pick(usual, *others):
        return chooser.choice(others if chooser.random() < 0.15 else usual)

    before = pick(["", "t = b[3];", "t = n;"], "t = ID;", "if (ID & 1) t = 2;", "a[ID] += 1;")
    start = pick(
        ["ID", "get_group_id(0) * get_local_size(0) + get_local_id(0)", "ID + 3"], "2 * ID"
    )
    test = pick(["i < n", "i <= n", "2 * i < n + 90"], "i < n + ALL", "i < n - ID", "i < n + t")
    step = pick(["ALL", "get_num_groups(0) * get_local_size(0)"], "2 * ALL", "16 + ALL - ALL")
    first = pick(["", "t = b[i];", "if (i % 3 == 0) continue;"], "t += i;", "if (i == 40) break;")
    at = pick(["i", "3 * i + 1", "200 - i", "2 * i + (t & 1)"], "i % 16", "i + 16 * (i & 16)")
    value = pick(
        ["t + i", "twice(b[i + 1])", f"a[{at}] * 3"], "a[i + 16]", "mine()", "(bump(&t), t)"
    )
    loop = f"for (int i = {start}; {test}; i += {step}) {{ {first} a[{at}] += {value}; }}"
    return f"int t = 1; {before} {loop} {pick([''], 'b[ID] = t;')}"


@pytest.mark.slow
def test_random_kernels_give_the_same_results_on_the_larger_range():
    kernels = {f"k{seed}": kernel(random_body(random.Random(seed)), f"k{seed}") for seed in SEEDS}
    source, widened = HEAD + "".join(kernels.values()), 0
    arguments = *np.random.default_rng(0).integers(0, 99, (2, 1024), np.int32), np.int32(100)
    with contextlib.closing(Reference(**QUICK_DRIVER)) as driver:
        for name, text in kernels.items():
            if found := spread(HEAD + text, name, (16,), (4,), arguments):
                expected = driver.run(source, name, (16,), (4,), *arguments)
                results = driver.run(source, name, found.size, found.local, *arguments)
                assert_array_equal(results[:2], expected[:2], text)
                widened += 1
    assert widened > len(SEEDS) / 10


@pytest.mark.slow
def test_kernels_of_every_shape_settle_on_one_layout(cluster):
    """An element-wise kernel, a stencil, and sums whose range reaches well past the array."""
    program, n = cluster.program(SOURCE), 512 * 512
    u = np.arange(n, dtype=np.int32) % 1000
    x, y, sums = cluster.array(u), cluster.zeros(n, np.int32), cluster.zeros(1024, np.int32)
    moved = []
    for step in range(6):
        runs = [
            program.blur((512, 512), (16, 8), y, x),
            program.axpy((256,), (32,), x, 0, y, step, n),
            program.sums((1024,), (4,), sums, x, 320, n),
        ]
        assert all(is_split(run.wait()) for run in runs)
        moved.append(sum(run.bytes_between_nodes + run.bytes_sent for run in runs))
        u = (u + step * (np.concatenate([u[:512], u[:-512]]) + u)) % 1009
    assert_array_equal(x, u)
    assert sums.get().sum() == u.sum()
    assert np.median(moved) < 0.01 * x.nbytes
    program.axpy((256,), (32,), x, 40, y, 0, n - 100)  # other numbers need another range
    program.axpy((256,), (32,), x, 0, x, 1, n // 2)
    assert_array_equal(x, np.concatenate([2 * u[: n // 2] % 1009, u[n // 2 :]]))
