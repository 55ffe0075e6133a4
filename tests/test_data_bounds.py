"""Indices that come from data are bounded by the least and greatest values that a piece reads."""

import contextlib
import os
import random

import numpy as np
import pytest
from footprints import solved, summary_of, traced_with_data
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from reference import is_split
from tracing import Fault, Tracer, excess, unsound

from master.plan.regions import Region
from master.plan.summaries import Column
from master.plan.work_profile import EVEN, WorkProfile

ITEMS, WIDTH = 256, 4
SEEDS = range(*map(int, os.environ.get("KERNEL_SEEDS", "30").split(":")))
HEAD = """typedef struct { int first; float weight; short count; } Row;
int fetch(global int *p, int at) { return p[at]; }
"""
PARAMETERS = """global const int *row, global int *col, global const int *near,
    global const Row *rows, constant int *sizes, global const float *real,
    global const int *x, global int *y"""
BODIES = {
    "csr": "int s = 0; for (int j = row[i]; j < row[i + 1]; j++) s += x[col[j]]; y[i] = s;",
    "csr_unsigned": """int s = 0; const uint end = row[i / 2 + 1];
        for (uint j = row[i / 2] + i % 2; j < end; j += 2) s += x[col[j]]; y[i] = s;""",
    "csr_pointers": """int s = 0; global int *p = col + row[i];
        while (p < col + row[i + 1]) s += x[*p++]; y[i] = s;""",
    "csr_backwards": """int s = 0;
        for (int j = row[i + 1] - 1; j >= row[i]; j--) s += x[col[j]]; y[i] = s;""",
    "counted": """int s = 0; Row r = rows[i];
        for (int k = 0; k < r.count; k++) s += x[col[r.first + k]]; y[i] = s;""",
    "gather": "y[i] = x[fetch(col, row[i])];",
    "chained": "y[i] = x[row[row[i] / 4] / 3];",
    "scatter": "y[col[row[i]]] = x[i];",
    "neighbours": """int s = 0;
        for (int k = 0; k < 4; k++) { int j = near[4 * i + k]; if (j >= 0) s += x[j]; }
        y[i] = s;""",
    "vector": "int4 j = max(vload4(i, near), i); y[i] = x[j.x] + x[j.w];",
    "sizes": "if (i < sizes[0]) y[i * sizes[1]] = x[i + sizes[2]];",
    "stride": "for (int j = i * 2; j < i * 2 + 2; j += sizes[3]) y[j] = x[j];",
    "scale": "y[i] = x[(int)(i * real[1])];",
    "map": "y[i] = x[(int)real[i + 2]];",
}
CSR = """
kernel void product(global const int *row, global const int *col, global const int *v,
                    global const int *x, global int *y) {
    int i = get_global_id(0), sum = 0;
    for (int j = row[i]; j < row[i + 1]; j++) sum += v[j] * x[col[j]];
    y[i] = sum % 1009;
}
kernel void gather(global const int *index, global const int *x, global int *y) {
    y[get_global_id(0)] = x[index[get_global_id(0)]];
}
kernel void count(global int *c, global const uchar *keys) {
    atomic_inc(c + 2 * keys[get_global_id(0)]); atomic_inc(c + 1024 + keys[get_global_id(0)]);
}
kernel void look(global const int *c, global const int *x, global int *y) {
    y[get_global_id(0)] = x[c[2 * get_global_id(0)]];
}
kernel void turn(global int *index, int by) {
    index[get_global_id(0)] = (get_global_id(0) + by) % get_global_size(0);
}"""
N = 1 << 17


def kernel(name, body):
    return f"kernel void {name}({PARAMETERS}) {{\nint i = get_global_id(0);\n{body}\n}}\n"


def arrays(seed, noise=3):
    """The indices of each work-item lie within `noise` of its own."""
    rng = np.random.default_rng(seed)
    counts = rng.integers(1, 6, ITEMS + 1)
    row = np.concatenate([[0], counts.cumsum()])

    def around(centres):
        return (centres + rng.integers(-noise, noise + 1, len(centres))).clip(0, ITEMS - 1)

    near = around(np.arange(ITEMS).repeat(WIDTH))
    near[rng.random(len(near)) < 0.2] = -1
    rows = np.zeros(
        ITEMS, np.dtype([("first", "i4"), ("weight", "f4"), ("count", "i2")], align=True)
    )
    rows["first"], rows["weight"], rows["count"] = row[:ITEMS], rng.random(ITEMS), counts[:ITEMS]
    real = np.concatenate([[0, 0.75], np.arange(ITEMS) * 1.5]).astype(np.float32)
    row, col, near, sizes, x, y = (
        np.array(each, np.int32)
        for each in (
            *(row, around(np.arange(ITEMS + 1).repeat(counts)), near, [ITEMS - 9, 3, 40, 1]),
            *np.zeros((2, 8 * ITEMS)),
        )
    )
    return row, col, near, rows, sizes, real, x, y


@pytest.fixture(scope="module")
def tracer():
    with contextlib.closing(Tracer()) as tracer:
        yield tracer


@pytest.mark.slow
@pytest.mark.parametrize("name", BODIES)
def test_footprints_hold_the_real_accesses_and_little_more(tracer, name):
    source = HEAD + "".join(kernel(*each) for each in BODIES.items())
    launch = source, name, (ITEMS,), (8,), arrays(0)
    truth, trace = tracer.run(*launch), traced_with_data(*launch)
    for block in (range(32),), (range(8, 16),), (range(24, 32),), (range(3, 4),):
        found, real = solved(*trace, block), truth.of(block)
        assert not unsound(found, real)
        if len(block[0]) == 8:
            assert max(excess(found[each], real[each]) for each in "xy") < 1.8


def random_body(chooser):
    """Chains of loads, in loops and guards. Some kernels also write the arrays that they load."""

    def index(depth, names):
        if not depth:
            return chooser.choice(
                [*names, f"{chooser.choice(names)} + {chooser.randint(0, 3)}", "2"]
            )
        inner, other = index(depth - 1, names), index(chooser.randrange(depth), names)
        return chooser.choice(
            [
                *(f"{array}[{inner}]" for array in ("row", "row", "col", "col")),
                *(f"abs(near[{inner}])", f"(uchar)near[{inner}]", f"sizes[({inner}) & 3]"),
                *(f"rows[({inner}) % 256].{field}" for field in ("first", "count")),
                f"(int)(real[({inner}) % 200] * {chooser.choice(['0.3f', 'real[1]'])})",
                f"(near[{inner}] < 0 ? {other} : col[{inner}])",
                *(f"min((int)({inner}), (int)({other}))", f"({inner}) / sizes[1] + ({other})"),
                f"((global const ushort *)col)[{inner}]",
            ]
        )

    def statement(depth, names):
        at, other, counter = index(chooser.randint(1, 2), names), index(1, names), f"j{depth}"
        if not depth:
            return chooser.choice(
                [f"y[{at}] = 1;", f"y[i] += x[{at}];"] * 4 + [f"col[{at}] = i % 7;"]
            )
        inner, body = statement(depth - 1, [*names, counter]), statement(depth - 1, names)
        kind, step = chooser.choice(["int", "uint", "long"]), chooser.choice([1, 1, 2, "sizes[1]"])
        start = chooser.choice(names)
        return chooser.choice(
            [
                f"for ({kind} {counter} = row[{start}]; {counter} < row[{start} + 1];"
                f" {counter} += {step}) {{ {inner} }}",
                f"for ({kind} {counter} = 0; {counter} < ({other}) % 5; {counter}++) {{ {inner} }}",
                f"if ({at} {chooser.choice(['<', '>=', '=='])} {other}) {{ {body} }}",
                f"{body} {statement(depth - 1, names)}",
            ]
        )

    return statement(chooser.randint(1, 2), ["i", "i", "i / 2"])


@pytest.mark.slow
def test_footprints_of_random_kernels_hold_the_real_accesses(tracer):
    kernels = {f"k{seed}": random_body(random.Random(seed)) for seed in SEEDS}
    source, compared = HEAD + "".join(kernel(*each) for each in kernels.items()), 0
    for seed, (name, body) in zip(SEEDS, kernels.items()):
        launch = name, (32,), (4,), arrays(seed, noise=seed % 3 * 10)
        with contextlib.suppress(Fault):
            truth = tracer.run(source, *launch)
            if not truth.strayed:
                trace = traced_with_data(HEAD + kernel(name, body), *launch)
                for block in (range(8),), (range(2, 5),), (range(7, 8),):
                    assert not unsound(solved(*trace, block), truth.of(block)), f"{seed}: {body}"
                compared += 1
    assert compared > len(SEEDS) / 2


@given(st.sampled_from(["<i1", "<u1", "<u2", "<i4", "<u4", "<i8", "<u8"]), st.data())
def test_a_summary_bounds_every_number_in_a_region(dtype, data):
    size, rng = int(dtype[2]), np.random.default_rng(data.draw(st.integers(0, 99)))
    numbers = rng.integers(-2, 100, data.draw(st.sampled_from([3, 500, 30_000]))).astype(dtype)
    step = data.draw(st.integers(1, 3))
    first, last = sorted(rng.integers(0, len(numbers[::step]), 2))
    summary = summary_of(numbers, Column(dtype, 0, size * step))
    intervals = summary.intervals(Region.span(first * step * size, last * step * size + 1))
    picked = set(numbers[::step][first : last + 1].tolist())
    assert all(any(low <= each <= high for low, high in intervals) for each in picked)
    if len(numbers) < 512:
        assert {end for each in intervals for end in each} <= picked


def test_shares_of_work_and_of_arrays_convert_both_ways():
    skewed, equal = WorkProfile.of_slices([1, 3], [3, 1]), {"a": 0.5, "b": 0.5}
    assert skewed.in_arrays(equal) == pytest.approx({"a": 1 / 6, "b": 5 / 6})
    assert skewed.in_work(skewed.in_arrays(equal)) == pytest.approx(equal)
    assert WorkProfile.ending_at(0.8).in_range(equal) == pytest.approx({"a": 0.4, "b": 0.6})
    assert EVEN.in_work(equal) == equal


def banded(counts):
    row = np.concatenate([[0], np.cumsum(counts)]).astype(np.int32)
    rng, own = np.random.default_rng(0), np.arange(N).repeat(counts)
    col = (own + rng.integers(-50, 51, len(own))).clip(0, N - 1).astype(np.int32)
    return row, col, rng.integers(0, 9, len(own), np.int32)


def multiplied(row, col, v, x):
    return np.add.reduceat(v * x[col], row[:-1]) % 1009


@pytest.fixture(scope="module")
def program(cluster):
    return cluster.program(CSR)


@pytest.mark.slow
def test_each_node_gets_only_its_rows_of_a_matrix(program):
    matrix, (x, y) = banded(np.full(N, 5)), np.arange(2 * N, dtype=np.int32).reshape(2, N)
    run = program.product((N,), None, *matrix, x, y)
    assert_array_equal(y, multiplied(*matrix, x))
    assert is_split(run) and run.bytes_sent < 1.05 * sum(each.nbytes for each in (*matrix, x))
    assert "bounded by the data" in program.product.explain((N,), None, *matrix, x, y).buffers["v"]
    matrix[1][:] = matrix[1][::-1]  # the same NumPy array, with other contents
    program.product((N,), None, *matrix, x, y)
    assert_array_equal(y, multiplied(*matrix, x))


@pytest.mark.slow
def test_an_iteration_moves_only_the_band(cluster, program):
    matrix, expected = banded(np.full(N, 3)), np.arange(N, dtype=np.int32)
    *resident, x, y = map(cluster.array, (*matrix, expected, expected))
    moved = []
    for _ in range(8):
        run = program.product((N,), None, *resident, x, y).wait()
        moved.append(run.bytes_sent + run.bytes_received + run.bytes_between_nodes)
        x, y, expected = y, x, multiplied(*matrix, expected)
    assert_array_equal(x, expected)
    assert 0 < np.median(moved) < 0.01 * x.nbytes


@pytest.mark.slow
def test_long_rows_count_as_more_work(cluster):
    matrix = banded(np.where(np.arange(N) < N // 10, 40, 1))
    product = cluster.program(CSR, "-DNEVER_TIMED").product
    plan = product.explain(
        (N,), None, *map(cluster.array, matrix[:2]), matrix[2], *np.zeros((2, N), "i")
    )
    assert all(0.3 < sent["v"] / matrix[2].nbytes < 0.7 for sent in plan.bytes_sent.values())


@pytest.mark.slow
def test_bounds_are_found_again_whenever_the_indices_change(cluster, program):
    values = np.arange(N, dtype=np.int32)
    index, x, y = map(cluster.array, (values, values, values))
    changes = [
        lambda: program.turn((N,), None, index, N // 2),
        lambda: index.__setitem__(5, 17),
        lambda: index.set(0),
        lambda: index.set(values[::-1]),
        lambda: index.__setitem__(slice(100, 200), 0),
    ]
    for change in changes:
        for _ in range(3):
            program.gather((N,), None, index, x, y)
        change()
        program.gather((N,), None, index, x, y)
        assert_array_equal(y, index.get())


@pytest.mark.slow
def test_numbers_are_found_in_a_copy_that_leaves_out_the_bytes_between_them(cluster, program):
    keys = np.arange(256, dtype=np.uint8).repeat(np.arange(256) * 2)
    counts, x, y = cluster.zeros(1280, np.int32), np.arange(N, dtype=np.int32), np.zeros(256, "i")
    program.count(keys.shape, None, counts, keys)
    program.look((256,), (8,), counts, x, y)
    assert_array_equal(y, np.arange(256) * 2)


def test_a_block_of_a_sparse_product_reads_only_its_band():
    launch = HEAD + kernel("csr", BODIES["csr"]), "csr", (ITEMS,), (8,), (given := arrays(0))
    found, (first, stop) = solved(*traced_with_data(*launch), (range(8, 16),)), given[0][[64, 128]]
    assert found["col"].reads == Region.span(4 * first, 4 * stop)
    assert found["x"].reads == Region.span(4 * 61, 4 * 131) & found["x"].reads
