"""Kernels that race, leave their arrays, depend on the compiler's order or defeat the analysis."""

import contextlib

import hard_kernels
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from reference import Reference, is_split
from services import Service
from tracing import QUICK_DRIVER

from master import Cluster, KernelError
from master.analysis import steps

pytestmark = [pytest.mark.heavy, pytest.mark.slow]

N, RANGE = 768, ((768,), (16,))
HEAD = """typedef struct { int low, high; } S;
typedef struct { int key; char flag; } P;
S make(int *n) { *n += 300; S made = {*n, 1}; return made; }
int next(int *n) { return *n += 300; }
int hop(global int **p) { *p += 300; return 1; }
int set(global int *p) { return *p = 7; }
int add(int x, int y) { return x + y; }
"""
ORDERS = {
    "struct": "((global S *)a)[i] = make(&i);",
    "scalar": "a[i] = next(&i);",
    "compound": "a[i] += next(&i);",
    "variable": "i += next(&i); a[i] = 1;",
    "operands": "a[i + next(&i)] = 1;",
    "arguments": "a[add(next(&i), i)] = 1;",
    "listed": "S s = {i, next(&i)}; a[s.low] = 1;",
    "literal": "a[((int2)(i, next(&i))).x] = 1;",
    "pointer": "a[i] = hop(&a);",
    "memory": "b[i] = a[i] + set(a + i);",
    "updated": "a[i] += set(a + i);",
}
RACES = {
    "seed": "if (i == 0) a[0] = 42; barrier(CLK_GLOBAL_MEM_FENCE); b[i] = a[0] + i;",
    "neighbour": "a[i + 1] = a[i] + 1;",
    "counter": "if (get_local_id(0) == 0) a[0] += 1;",
    "escaped": "if (i == 0) a[0] = 42; b[i] = a[0] + ((size_t)a & 1);",
    "either_branch": "if (i == 0) a[0] = 42; b[i] = b[i] % 3 ? a[0] : -a[0];",
    "first_turn": "if (i == 0) a[0] = 42; while (n++ < 9) if ((b[i] += a[0]) > 99) break;",
    "padded": "global P *p = (global P *)a; if (i == 0) *p = (P){42, 1}; b[i] = p->key;",
    "before_goto": "if (i == 0) a[0] = 42; again: b[i] += a[0]; if (++n < 3) goto again;",
    "copied": "if (i == 0) a[1] = 42; S s = *(global S *)a; b[i] = s.high;",
}
SOUND = {
    "running_total": "int t = n ? a[0] : 0; t += 2 * n; b[i] = 1; if (i == 0) a[0] = t;",
    "own": "a[i] = i; barrier(CLK_GLOBAL_MEM_FENCE); b[i] = a[i ^ 15];",
    "red_black": "if (i % 2) a[i] = a[i - 1] + a[i + 1];",
    "widened_read": "a[i] = a[b[i] + 1000];",
    "unsure_read": "a[i] = b[i] < 0 ? a[0] : 1;",
    "unsure_write": "if (b[i] < 0) a[0] = 1; b[i] = a[0];",
    "other_field": "global S *s = (global S *)a; S near = s[i + 1]; s[i].high = near.low;",
    "other_lane": "int4 near = vload4(767 - i, a); a[4 * i + 3] = near.x + near.z;",
}
OTHERS = {
    "aliased": "if (i == 0) a[0] = 42; barrier(CLK_GLOBAL_MEM_FENCE); a[i + 1] = b[0];",
    "stray": "a[i + n] = 1;",
    "far": "a[i] = b[i + ((long)n << 30)];",
    "far_by_data": "a[(long)b[i] << 30] = 1;",
    "overflowing": "a[i * 100000000] = 1;",
    "bump": "a[i] += 1;",
}
KERNELS = {**ORDERS, **RACES, **SOUND, **OTHERS}
SOURCE = HEAD + "".join(
    f"kernel void k_{name}(global int *a, global int *b, int n) {{ int i = get_global_id(0);\n"
    f"{body} }}\n"
    for name, body in KERNELS.items()
)


def line_of(name):
    return f"<source>:{SOURCE.splitlines().index(f'{KERNELS[name]} }}') + 1}"


def arguments(length=4 * N, n=0):
    return np.arange(length, dtype=np.int32), np.arange(length, dtype=np.int32), np.int32(n)


@pytest.fixture(scope="module")
def services():
    options = "--threads", 1, "--memory", "8M"
    with contextlib.ExitStack() as stack:
        started = [Service("--name", name, *options, environment=QUICK_DRIVER) for name in "abc"]
        yield [stack.enter_context(each) for each in started]


@pytest.fixture(scope="module")
def reference():
    with contextlib.closing(Reference(**QUICK_DRIVER)) as reference:
        yield reference


@pytest.fixture(scope="module")
def program(cluster):
    return cluster.program(SOURCE)


def compared(cluster, reference, name, is_resident, given):
    """Launches on one device and on the cluster, and returns the cluster's run."""
    expected = reference.run(SOURCE, f"k_{name}", *RANGE, *given)
    placed = {id(each): cluster.array(each) if is_resident else each for each in given[:2]}
    arrays = [placed[id(each)] for each in given[:2]]
    run = cluster.program(SOURCE)[f"k_{name}"](*RANGE, *arrays, given[2])
    for ours, theirs in zip(arrays, expected):
        assert_array_equal(ours, theirs)
    return run


@pytest.mark.parametrize("is_resident", [False, True])
@pytest.mark.parametrize("name", [*ORDERS, *SOUND])
def test_these_split_and_match_one_device(cluster, reference, name, is_resident):
    assert is_split(compared(cluster, reference, name, is_resident, arguments()))


@pytest.mark.parametrize("is_resident", [False, True])
@pytest.mark.parametrize("name", [*RACES, "aliased"])
def test_a_proven_race_runs_whole(cluster, program, reference, name, is_resident):
    for _ in range(2):  # the second launch finds the first one's survey
        a, b, n = arguments()
        given = a, a if name == "aliased" else b, n
        run = compared(cluster, reference, name, is_resident, given)
        assert (len(run.work), run.retries) == (1, 0)
        assert f"(at {line_of(name)}) that another writes (at {line_of(name)})" in run.why_whole
    assert "reads bytes of a" in run.why_whole
    assert program[f"k_{name}"].explain(*RANGE, *given).why_whole == run.why_whole


def test_a_race_is_not_cut_to_suit_one_devices_memory(cluster):
    seed = cluster.on("a").program(SOURCE).k_seed
    a, b, _ = arguments(1_500_000)
    run = seed(b.shape, (16,), a[:1], b, 0)  # fits, though it would be cut to overlap transfers
    assert_array_equal(b, 42 + np.arange(len(b)))
    assert len(run.work) == 1
    a, b, _ = arguments(3_000_000)
    with pytest.raises(KernelError, match="cannot be cut, since work-groups race"):
        seed(b.shape, (16,), a[:1], b, 0)
    assert_array_equal(b, np.arange(len(b)))


def test_copying_a_neighbours_struct_does_not_keep_a_launch_to_one_devices_memory(program):
    a = arguments(3_000_002)[0]
    run = program.k_other_field((1_500_000,), (16,), a, None, 0)
    assert run.why_whole is None
    assert_array_equal(a[1:-2:2], np.arange(2, len(a), 2))


@pytest.mark.parametrize(
    ("n", "words"),
    [(1, "writes 4 B past the end"), (-25, "writes 100 B before the start")],
)
def test_explain_tells_of_an_overrun(program, n, words):
    plan = program.k_stray.explain(*RANGE, *arguments(N, n))
    assert f"{words} of a (3.07 kB), at {line_of('stray')}: `a[i + n] = 1;" in str(plan)


def test_and_of_one_that_comes_before_an_overflow(program):
    assert "writes 6 GB past the end of a" in str(
        program.k_overflowing.explain(*RANGE, *arguments())
    )


@pytest.mark.parametrize("name", ["stray", "far_by_data", "widened_read"])
def test_but_not_of_one_that_is_unproven(program, name):
    plan = str(program[f"k_{name}"].explain(*RANGE, *arguments(N)))
    assert "past the end" not in plan and "before the start" not in plan


@pytest.mark.parametrize("how", ["split", "alone", "queued", "repeated"])
def test_a_crash_names_the_overrun(services, how):
    addresses = [each.address for each in (services if how == "split" else services[:1])]
    with Cluster(addresses, min_nodes=len(addresses), split="always") as cluster:
        if any(device.type != "cpu" for device in cluster.devices):
            pytest.skip("wild accesses are safe to try only on a CPU")
        far, (a, b, _) = cluster.program(SOURCE).k_far, arguments(N)
        if how in ("queued", "repeated"):
            a, b = cluster.array(a), cluster.array(b)
        for _ in range(3 * (how == "repeated")):
            far(*RANGE, a, b, 0).wait()
        with pytest.raises(KernelError) as caught:
            far(*RANGE, a, b, 1 << 30).wait()
    assert str(caught.value).count("k_far reads 4.61 EB") == 1
    assert f"past the end of b (3.07 kB), at {line_of('far')}" in str(caught.value)


def test_a_crash_by_data_claims_no_overrun(cluster):
    if any(device.type != "cpu" for device in cluster.devices):
        pytest.skip("wild accesses are safe to try only on a CPU")
    a, b, n = arguments(N)
    with pytest.raises(KernelError) as caught:
        cluster.on("a").program(SOURCE).k_far_by_data(*RANGE, a, b + (1 << 29), n)
    assert "past the end" not in str(caught.value)


@pytest.mark.parametrize("name", ["nested guards with writes", "doubling calls that write"])
def test_a_launch_that_spends_the_budget_still_splits_exactly(cluster, reference, name):
    source, (a, b, n) = hard_kernels.source(name), arguments(N, 40)
    launch, options = (*RANGE, a, b, b.copy(), n), "-cl-opt-disable"
    assert steps.RAN_OUT in str(cluster.program(source, options).k.explain(*launch))
    assert is_split(reference.check(cluster, source, "k", *launch, options=options))


def test_a_launch_that_would_not_fit_gets_more_steps(program, monkeypatch):
    monkeypatch.setattr(steps, "USUAL", 50)
    small, large = arguments(2 * N)[0], arguments(8_000_000)[0]
    assert steps.RAN_OUT in str(program.k_bump.explain(small.shape, (16,), small, None, 0))
    run = program.k_bump(large.shape, (16,), large, None, 0)
    assert_array_equal(large, np.arange(1, len(large) + 1))
    assert run.bytes_sent == large.nbytes
