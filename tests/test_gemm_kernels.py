"""The matrix product kernels, on the installed driver and under Oclgrind.

OCL_ICD_VENDORS chooses the driver. OpenCL is loaded only by gemm_driver.py, in a subprocess.
"""

from __future__ import annotations

import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gemm_variants import families

from master.ops import gemm
from master.plan.hardware import Traits
from master.plan.tasks import Derived, Known

FLOAT32, FLOAT64 = np.dtype("float32"), np.dtype("float64")
CPU = Traits(
    platform="Portable Computing Language",
    model="imaginary",
    driver="1",
    type="cpu",
    compute_units=4,
    clock_mhz=2000,
    global_memory=1 << 33,
    local_memory=1 << 15,
    largest_buffer=1 << 31,
    max_work_group_size=1024,
    max_work_item_sizes=(1024, 1024, 64),
    preferred_vector_width=8,
    address_bits=64,
    extensions=("cl_khr_fp64",),
    shares_host_memory=True,
)
GPU = dataclasses.replace(CPU, platform="NVIDIA CUDA", type="gpu", preferred_vector_width=1)
VIDEOCORE = dataclasses.replace(
    GPU, platform="OpenCL for the Raspberry Pi VideoCore IV GPU", extensions=()
)


def every_variant(dtype):
    return [variant for variants in families(dtype).values() for variant in variants]


def names(variants):
    return [variant.name for variant in variants]


def run_driver(*arguments, **environment):
    """Returns the names of the variants that passed, and what the driver logged."""
    command = [sys.executable, Path(__file__).with_name("gemm_driver.py"), *map(str, arguments)]
    environment = {**os.environ, "PYOPENCL_NO_CACHE": "1", **environment}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, f"passed: {done.stdout.split()}\n{done.stderr[-4000:]}"
    return done.stdout.split(), done.stderr


@pytest.mark.parametrize(
    ("dtype", "variants"),
    [
        (FLOAT32, ["cpu-6x16", "cpu-6x64-512k", "cpu-8x12-192k"]),
        (FLOAT32, ["gpu-64x64x16-by-256", "gpu-8x16x4-by-8"]),
        (FLOAT32, ["videocore"]),
        (FLOAT64, ["cpu-6x8"]),
    ],
    ids=["cpu", "gpu", "videocore", "float64"],
)
@pytest.mark.slow
def test_kernels_agree_with_numpy(dtype, variants):
    passed, _ = run_driver(*variants, "--dtype", dtype)
    if not passed:
        pytest.skip("this device cannot run these variants")


@pytest.fixture
def oclgrind(oclgrind_environment):
    """Runs variants under Oclgrind, and fails on any race or bad access that it reports."""

    def run(variants, **settings):
        passed, log = run_driver(
            *names(variants),
            *("--dtype", variants[0].dtype, "--devices", "Oclgrind"),
            OCLGRIND_DATA_RACES="1",
            OCLGRIND_UNIFORM_WRITES="1",
            **oclgrind_environment,
            **settings,
        )
        # Every report about a kernel names it, and none changes the exit status.
        assert not re.search(r"Kernel:|OCLGRIND FATAL", log), log[:4000]
        assert sorted(passed) == sorted(names(variants))

    return run


@pytest.mark.parametrize("family", ["cpu", "gpu", "videocore"])
@pytest.mark.slow
def test_oclgrind_finds_no_fault(oclgrind, family):
    oclgrind(families(FLOAT32)[family], OCLGRIND_LOCAL_MEM_SIZE=str(48 * 1024))


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_candidates_run_in_work_groups_of_twelve(oclgrind, dtype):
    variants = []
    for traits in (CPU, GPU, VIDEOCORE):
        limited = dataclasses.replace(traits, max_work_group_size=12)
        variants += gemm.candidates(limited, dtype)
    oclgrind(variants, OCLGRIND_MAX_WGSIZE="12")


def with_derived(launches):
    for launch in launches:
        yield from with_derived(
            argument.launch for argument in launch.arguments if isinstance(argument, Derived)
        )
        yield launch


def plan(variant, m, n, k, batch=1):
    """Every launch of a product of imaginary buffers."""
    a = gemm.Matrices("a", batch, m, k, False)
    b = gemm.Matrices("b", batch, k, n, False)
    return list(with_derived(variant.multiply(a, b, "c", "pairs", batch, False)))


def derived_buffers(launches):
    arguments = (argument for launch in launches for argument in launch.arguments)
    return {argument for argument in arguments if isinstance(argument, Derived)}


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_names_are_unique(dtype):
    variants = every_variant(dtype)
    assert len(set(names(variants))) == len(set(variants)) == len(variants)


@pytest.mark.parametrize("variant", every_variant(FLOAT32), ids=lambda variant: variant.name)
def test_known_answer_check_is_small_and_reaches_every_kernel(variant):
    known = set()
    for source in variant.sources:
        launches = list(with_derived(source.check()))
        kernels = re.findall(r"^kernel .*?void (\w+)", source.text, re.MULTILINE)
        assert {launch.kernel for launch in launches} == set(kernels)
        known.update(x for launch in launches for x in launch.arguments if isinstance(x, Known))
    assert sum(each.nbytes for each in known) < 128 * 1024


@pytest.mark.parametrize("group_limit", [1, 12, 64, 256])
@pytest.mark.parametrize("traits", [CPU, GPU, VIDEOCORE], ids=["cpu", "gpu", "videocore"])
def test_candidates_fit_the_device(traits, group_limit):
    traits = dataclasses.replace(traits, max_work_group_size=group_limit, local_memory=1024)
    variants = gemm.candidates(traits, FLOAT32)
    assert 1 <= len(variants) <= 5
    for variant in variants:
        assert getattr(variant, "local_memory", 0) <= traits.local_memory
        for launch in with_derived([each for source in variant.sources for each in source.check()]):
            assert np.prod(launch.local_size) <= group_limit


@pytest.mark.parametrize(
    ("preferred", "native", "first"),
    [(1, 16, "cpu-6x64"), (1, 8, "cpu-6x16"), (8, 1, "cpu-6x16"), (4, 4, "cpu-8x12-192k")],
)
def test_tiles_suit_the_wider_of_the_two_vector_widths(preferred, native, first):
    traits = dataclasses.replace(CPU, preferred_vector_width=preferred, native_vector_width=native)
    assert gemm.candidates(traits, FLOAT32)[0].name == first


def test_unsupported_types():
    assert gemm.candidates(VIDEOCORE, FLOAT64) == []
    with pytest.raises(TypeError, match="int32"):
        gemm.candidates(CPU, np.dtype("int32"))


def test_tiles_of_one_product_share_packed_operands():
    variant = gemm.candidates(CPU, FLOAT32)[0]
    wide, narrow, short = (
        derived_buffers(plan(variant, m, n, 700)) for m, n in [(500, 900), (500, 100), (80, 900)]
    )
    assert len(wide & narrow) == len(wide & short) == 1
    assert wide <= narrow | short


@pytest.mark.parametrize("shape", [(1, 1, 10**6), (3, 3, 3), (33, 65, 999), (5000, 33, 999)])
def test_scratch_memory_is_near_the_size_of_the_operands(shape):
    m, n, k = shape
    for variant in every_variant(FLOAT32):
        scratch = sum(each.nbytes for each in derived_buffers(plan(variant, m, n, k, batch=10)))
        assert scratch <= 2 * 10 * (m + n) * k * FLOAT32.itemsize


@pytest.mark.parametrize("cores", [1, 4, 64])
@pytest.mark.parametrize(
    "shape", [(512, 1024, 4096, 1), (8192, 1, 8192, 1), (1, 1, 10**7, 1), (4, 4, 4, 10**6)]
)
def test_every_core_gets_work(cores, shape):
    variant = gemm.candidates(dataclasses.replace(CPU, compute_units=cores), FLOAT32)[0]
    for launch in plan(variant, *shape):
        assert launch.kernel == "sum_slices" or np.prod(launch.global_size) >= cores
