"""Split launches against plain pyopencl, bit for bit."""

import contextlib

import numpy as np
import pyopencl as cl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyopencl import cltypes
from reference import Reference, is_split

seeds = st.integers(0, 2**32 - 1)


@pytest.fixture(scope="module")
def reference():
    with contextlib.closing(Reference()) as reference:
        yield reference


@pytest.fixture(scope="module")
def check(cluster, reference):
    return lambda *launch, **options: reference.check(cluster, *launch, **options)


def noise(shape, dtype=np.float32, seed=0):
    return (np.random.default_rng(seed).random(shape) * 200).astype(dtype)


GEOMETRY = """
#define ASK(what) get_##what(d)
uint group(uint d) { return get_group_id(d); }
size_t place(int d) { return get_global_id(d) - get_global_offset(d); }
kernel void geometry(global uint *out) {
    out += 21 * (place(0) + get_global_size(0) * (place(1) + get_global_size(1) * place(2)));
    for (uint d = 0; d < 3; d++) {
        *out++ = get_global_id(d); *out++ = get_local_id(d); *out++ = group(d);
        *out++ = ASK(num_groups); *out++ = ASK(global_size); *out++ = ASK(global_offset);
        *out++ = get_local_size(d) + 100 * get_work_dim();
    }
}"""


@pytest.mark.parametrize(
    ("size", "local", "offset"),
    [
        ((35,), (5,), (1000,)),
        ((6, 20), (3, 2), None),
        ((26, 3), (2, 3), (7, 2**20)),
        ((4, 6, 18), (2, 1, 3), (1, 2, 3)),
    ],
)
@pytest.mark.slow
def test_work_item_functions_answer_for_the_whole_range(check, size, local, offset):
    out = np.zeros((*size, 21), np.uint32)
    assert is_split(check(GEOMETRY, "geometry", size, local, out, global_offset=offset))


@pytest.mark.slow
def test_the_chosen_local_size_is_the_same_split_or_not(cluster, reference):
    kernel, size = cluster.program(GEOMETRY).geometry, (24, 22)
    out = np.zeros((*size, 21), np.uint32)
    local = kernel.explain(size, None, out).local_size
    assert cluster.on("a").program(GEOMETRY).geometry.explain(size, None, out).local_size == local
    (expected,) = reference.run(GEOMETRY, "geometry", size, local, out)
    assert is_split(kernel(size, None, out))
    np.testing.assert_array_equal(out, expected)


# None of these asks for the size of the range, so one binary serves every example.
WRITES = """
kernel void box(global float x[], int4 shape, int4 start) {
    int4 at = (int4)(get_global_id(0), get_global_id(1), get_global_id(2), 0) - start;
    int i = at.x + shape.x * (at.y + shape.y * at.z);
    x[i] = x[i] * 1.1f + sin((float)(at.x - at.y * at.z));
}
kernel void scatter(global const int *to, global const int *values, global int *out) {
    int i = get_global_id(0);
    if (to[i] >= 0) out[to[i]] = values[i];
}
kernel void scatter_bytes(global const int *to, global const int *values, global int *out) {
    int i = get_global_id(0);
    if (to[i] >= 0) ((global uchar *)out)[to[i]] = values[i];
}
kernel void scatter_words(global const int *to, global const int *values, global uchar *out) {
    ((global int *)out)[to[get_global_id(0)]] = values[get_global_id(0)];
}
kernel void add(global const int *a, global int *b, global int *c) {
    int i = get_global_id(0);
    c[i] = a[i] + b[i];
    b[i] += a[i];
}
typedef struct { int first; char flag; float last; } Record;
kernel void fields(global Record *r, int n) {
    int i = get_global_id(0);
    if (i < n) r[i].first = i + 1; else r[i - n].last = i;
}"""


@given(st.sampled_from([(4,), (3, 2), (2, 1, 2)]), st.data(), seeds)
@settings(max_examples=30)
def test_any_range_updates_each_element_once(check, local, data, seed):
    groups = [data.draw(st.integers(1, 9)) for _ in local]
    offset = tuple(data.draw(st.integers(1, 5000)) for _ in local)
    size = tuple(g * n for g, n in zip(groups, local))
    shape, start = (np.array((*v, 0, 0, 0)[:4], "i4").view(cltypes.int4)[0] for v in (size, offset))
    x = noise(size, seed=seed)
    run = check(WRITES, "box", size, local, x, shape, start, global_offset=offset)
    assert is_split(run) == (max(groups) > 1)


@given(
    st.sampled_from(["scatter", "scatter_bytes"]),
    st.integers(2, 300),
    st.integers(1, 40),
    st.sampled_from([0.02, 0.5, 1]),
    st.booleans(),
    seeds,
)
@settings(max_examples=60)
def test_scattered_writes(cluster, reference, kernel, groups, spread, share, resident, seed):
    """The values are few, so that many a write leaves what was there."""
    random, n = np.random.default_rng(seed), groups * 4
    out = random.integers(0, 3, n * spread, np.int32)
    to = random.permutation(len(out))[:n].astype(np.int32)
    to[random.random(n) > share] = -1
    values = random.integers(0, 3, n, np.int32)
    *_, expected = reference.run(WRITES, kernel, (n,), (4,), to, values, out)
    target = cluster.array(out) if resident else out
    run = cluster.program(WRITES)[kernel]((n,), (4,), to, values, target)
    np.testing.assert_array_equal(target, expected)
    assert is_split(run) or kernel == "scatter_bytes"


@given(st.lists(st.tuples(*[st.integers(0, 3)] * 3, st.sampled_from("ab*")), max_size=8), seeds)
@settings(max_examples=25)
def test_chains_over_numpy_and_cluster_arrays_in_any_roles(cluster, reference, launches, seed):
    """The same array may come in several roles, and each launch may run somewhere else."""
    expected = list(noise((4, 4000), np.int32, seed))
    arrays = [expected[0].copy(), *map(cluster.array, expected[1:])]
    for *roles, place in launches:
        after = reference.run(WRITES, "add", (4000,), (4,), *(expected[role] for role in roles))
        for role, array in zip(roles, after):
            expected[role] = array
        view = cluster if place == "*" else cluster.on(place)
        view.program(WRITES).add((4000,), (4,), *(arrays[role] for role in roles))
    for ours, theirs in zip(arrays, expected):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize(("values", "agree"), [([5, 768], False), ([5, 5], True)])
def test_writes_to_one_element_are_never_blended(cluster, values, agree, resident):
    out = cluster.zeros(3, np.int32) if resident else np.zeros(3, np.int32)
    to, values = np.ones(8, np.int32), np.repeat(np.int32(values), 4)
    run = cluster.program(WRITES).scatter((8,), (4,), to, values, out)
    assert out[1] in values
    assert is_split(run) == agree
    assert agree or ("one element" in run.why_whole and len(run.work) == 1)


def test_nor_are_writes_through_a_cast(cluster):
    out, values = np.zeros(12, np.uint8), np.repeat(np.int32([5, 768]), 4)
    cluster.program(WRITES).scatter_words((8,), (4,), np.ones(8, np.int32), values, out)
    assert out.view(np.int32)[1] in values


def test_work_groups_may_write_different_fields_of_one_struct(check):
    dtype = np.dtype([("first", "i4"), ("flag", "i1"), ("last", "f4")], align=True)
    check(WRITES, "fields", (8,), (4,), np.zeros(4, dtype), np.int32(4))


def test_const_may_be_cast_away(cluster, check):
    if any("VideoCore" in device.platform for device in cluster.devices):
        pytest.skip("VC4CL refuses to compile it")
    source = "kernel void k(global const float4 *x) { ((global float4 *)x)[get_global_id(0)].y++; }"
    assert is_split(check(source, "k", (64,), (4,), noise((64, 4))))


TEXTBOOK = """
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
#if defined(__CUDACC__) || __OPENCL_VERSION__ < 110
#error this is for OpenCL 1.1
#endif
#ifndef M_PI
#define M_PI 3.14159265f
#endif
#define VECTOR(type, n) type##n

__kernel void reduce(__global float *in, __global float *sums, __local volatile float *part) {
    uint me = get_local_id(0);
    part[me] = in[get_global_id(0)] + in[get_global_id(0) + get_global_size(0)];
    for (uint step = get_local_size(0) / 2; step > 0; step >>= 1) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (me < step) part[me] += part[me + step];
    }
    if (me == 0) sums[get_group_id(0)] = part[0] / get_num_groups(0);
}

__kernel __attribute__((reqd_work_group_size(TILE, TILE, 1)))
void product(__global float *c, __global const float *a, __global const float *b, int n) {
    __local float left[TILE][TILE], right[TILE][TILE];
    int x = get_local_id(0), y = get_local_id(1);
    int column = get_group_id(0) * TILE + x, row = get_group_id(1) * TILE + y;
    float sum = 0;
    for (int t = 0; t < n; t += TILE) {
        left[y][x] = a[row * n + t + x];
        right[y][x] = b[(t + y) * n + column];
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int k = 0; k < TILE; k++) sum += left[y][k] * right[k][x];
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    c[row * n + column] = sum;
}

__kernel void histogram(__global const uchar *pixels, __global uint *partial) {
    __local uint bins[4];
    bins[get_local_id(0)] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    atomic_inc(&bins[pixels[get_global_id(0)] % 4]);
    barrier(CLK_LOCAL_MEM_FENCE);
    partial[get_global_id(0)] = bins[get_local_id(0)];
}

typedef struct { float softening; int atom_count; float4 scale; } Settings;
__kernel void forces(__global const VECTOR(float, 3) *at, __global float3 *force, Settings s,
                     float3 wind, __constant float *mass) {
    int i = get_global_id(0);
    float3 sum = wind;
    for (int j = 0; j < s.atom_count; j++) {
        float3 d = at[j] - at[i];
        sum += mass[j] * d * rsqrt(dot(d, d) + s.softening);
    }
    force[i].x = sum.x * s.scale.w;
    force[i].yz = sum.yz;
}

__kernel void rotate_all(__global float2 *z, float2 by) {
    for (int i = get_global_id(0); i < 100; i += get_global_size(0))
        z[i] = (float2)(z[i].x * by.x - z[i].y * by.y, z[i].x * by.y + z[i].y * by.x);
}
__kernel void rotate_twice(__global float2 *z, float2 by) { rotate_all(z, by); rotate_all(z, by); }

__kernel void copy_tiles(__global const float *in, __global float *out, __local float *tile) {
    size_t n = get_local_size(0), first = get_group_id(0) * n;
    event_t copied = async_work_group_copy(tile, in + first, n, 0);
    wait_group_events(1, &copied);
    out[get_global_id(0)] = tile[n - 1 - get_local_id(0)];
}"""

SETTINGS = np.dtype(
    {"names": ["soft", "n", "scale"], "formats": ["f4", "i4", "4f4"], "offsets": [0, 4, 16]}
)
LAUNCHES = {
    "reduce": lambda: (noise(96), noise(12), cl.LocalMemory(16)),
    "histogram": lambda: (noise(48, np.uint8), noise(48, np.uint32)),
    "forces": lambda: (
        *(noise((48, 4)), noise((48, 4), seed=1)),
        np.array([(0.1, 48, (1, 2, 3, 4))], SETTINGS)[0],
        *(np.float32([1, 2, 3, 0]).view(cltypes.float3)[0], noise(48)),
    ),
    "rotate_twice": lambda: (noise(200).view(np.complex64), np.complex64(0.6 + 0.8j)),
    "copy_tiles": lambda: (noise(48), noise(48, seed=1), cl.LocalMemory(16)),
}


@pytest.mark.parametrize("kernel", LAUNCHES)
def test_ordinary_kernels_split(check, kernel):
    assert is_split(check(TEXTBOOK, kernel, (48,), (4,), *LAUNCHES[kernel](), options="-DTILE=3"))


def test_a_required_work_group_size_is_used_and_enforced(cluster, check):
    a, b, c, again = (noise((12, 12), seed=seed) for seed in range(4))
    run = check(TEXTBOOK, "product", (12, 12), (3, 3), c, a, b, np.int32(12), options="-DTILE=3")
    assert is_split(run)
    product = cluster.program(TEXTBOOK, "-DTILE=3").product
    product((12, 12), None, again, a, b, 12)
    np.testing.assert_array_equal(again, c)
    with pytest.raises(ValueError, match=r"requires work-groups of \(3, 3, 1\)"):
        product((12, 12), (2, 2), c, a, b, 12)


def test_kernels_that_use_the_headers_of_pyopencl_split(check):
    source = """
    #include <pyopencl-complex.h>
    #include <pyopencl-random123/philox.cl>
    kernel void k(global cfloat_t *z) {
        philox4x32_ctr_t counter = {{get_global_id(0)}};
        philox4x32_key_t key = {{7}};
        float angle = philox4x32(counter, key).v[0] % 100;
        z[get_global_id(0)] = cfloat_mul(z[get_global_id(0)], cfloat_new(angle, 1));
    }"""
    assert is_split(check(source, "k", (48,), (4,), noise(96).view(np.complex64)))


ATOMICS = """
#include "bump.h"
#define JOIN(a, b) a##b
#if defined(cl_khr_global_int32_base_atomics) || defined(__OPENCL_VERSION__)
#define ON_DRIVERS(n) atomic_inc(n)
#else
#define ON_DRIVERS(n) ++*n
#endif
#ifdef cl_nobody_has_this
#define NOWHERE(n) atomic_inc(n)
#else
#define NOWHERE(n) n[get_global_id(0)] = 1
#endif
kernel void plain(global int *n) { atomic_add(n, 1); }
kernel void included(global int *n) { bump(n); }
kernel void pasted(global int *n) { JOIN(ato, mic_inc)(n); }
kernel void by_driver(global int *n) { ON_DRIVERS(n); }
kernel void by_option(global int *n) { OPTION(n); }
kernel void by_kernel(global int *n) { plain(n); }
kernel void without(global int *n) { NOWHERE(n); }
"""


@pytest.fixture(scope="module")
def atomics(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("atomics")
    (folder / "bump.h").write_text("void bump(global int *n) { atomic_inc(n); }")
    return cluster.program(ATOMICS, ["-I", folder, "-DOPTION=atomic_inc"])


@pytest.mark.parametrize(
    "kernel", ["plain", "included", "pasted", "by_driver", "by_option", "by_kernel"]
)
def test_global_atomics_are_found_however_they_are_spelt(atomics, kernel):
    count = np.zeros(1, np.int32)
    run = atomics[kernel]((1024,), (4,), count)
    assert count[0] == 1024
    assert is_split(run)


def test_atomics_that_a_kernel_cannot_reach_do_not_stop_a_split(atomics):
    out = np.zeros(64, np.int32)
    assert is_split(atomics.without((64,), (4,), out))
    assert out.all()
