"""The bytes that move for a sparse product, an image filter and an unchanged solver."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import programs
import scipy.sparse
from measure import IS_TINY, report, services
from splitting import in_a_network_of_its_own, loopback_bytes
from unchanged import clspan_run

from master import Cluster

SPARSE = """
kernel void multiply(global const int *starts, global const int *columns,
                     global const float *values, global const float *x, global float *y, int rows)
{
    const int row = get_global_id(0);
    if (row >= rows) return;
    float sum = 0;
    for (int k = starts[row]; k < starts[row + 1]; k++)
        sum += values[k] * x[columns[k]];
    y[row] = sum;
}
"""
BLUR = """
constant sampler_t edge = CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_CLAMP_TO_EDGE
                        | CLK_FILTER_NEAREST;

kernel void blur(read_only image2d_t picture, write_only image2d_t blurred, int radius)
{
    const int2 here = (int2)(get_global_id(0), get_global_id(1));
    float4 sum = 0;
    for (int dy = -radius; dy <= radius; dy++)
        for (int dx = -radius; dx <= radius; dx++)
            sum += read_imagef(picture, edge, here + (int2)(dx, dy));
    write_imagef(blurred, here, sum / ((2 * radius + 1) * (2 * radius + 1)));
}
"""
SERVICES = 4
ROWS, BAND, EACH_ROW = (1 << 14, 32, 9) if IS_TINY else (1 << 20, 1024, 9)
PICTURE, RADIUS = ((256, 256) if IS_TINY else (1080, 1920)), 2
EARLY_STEPS, STEPS = (2, 2) if IS_TINY else (4, 10)
_BYTES = "bytes_sent", "bytes_received", "bytes_between_nodes"


@contextlib.contextmanager
def split_cluster() -> Iterator[Cluster]:
    with services(SERVICES, "--threads", 1) as addresses:  # noqa: SIM117
        with Cluster(addresses, min_nodes=SERVICES, split="always") as cluster:
            yield cluster


@contextlib.contextmanager
def plain_kernel(source: str) -> Iterator[tuple[Any, Any]]:
    """Gives a queue of the plain driver, and the source's one kernel."""
    import pyopencl as cl

    context = cl.create_some_context(interactive=False)
    with cl.CommandQueue(context) as queue:
        yield queue, cl.Program(context, source).build().all_kernels()[0]


def banded_matrix() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row has entries at random within the band. They add up to 1, so powers stay finite."""
    random = np.random.default_rng(0)
    rows = np.repeat(np.arange(ROWS), random.integers(1, 2 * EACH_ROW, ROWS))
    columns = np.clip(rows + random.integers(-BAND, BAND + 1, len(rows)), 0, ROWS - 1)
    weights = 1 - random.random(len(rows))
    values = (weights / np.bincount(rows, weights)[rows]).astype(np.float32)
    matrix = scipy.sparse.csr_matrix((values, (rows, columns)), (ROWS, ROWS))
    return matrix.indptr.astype(np.int32), matrix.indices.astype(np.int32), matrix.data


def plain_powers(matrix: tuple[np.ndarray, ...], start: np.ndarray, steps: int) -> np.ndarray:
    import pyopencl.array as cla

    with plain_kernel(SPARSE) as (queue, multiply):
        *parts, x, y = (cla.to_device(queue, each) for each in (*matrix, start, start))
        for _ in range(steps):
            multiply(queue, (ROWS,), None, *(a.data for a in (*parts, x, y)), np.int32(ROWS))
            x, y = y, x
        return x.get()


def plain_blur(picture: np.ndarray) -> np.ndarray:
    import pyopencl as cl

    blurred, size = np.empty_like(picture), PICTURE[::-1]
    with plain_kernel(BLUR) as (queue, blur):
        source, target = (
            cl.image_from_array(queue.context, picture, 4, mode, norm_int=True) for mode in "rw"
        )
        blur(queue, size, None, source, target, np.int32(RADIUS))
        cl.enqueue_copy(queue, blurred, target, origin=(0, 0), region=size)
    return blurred


def report_bytes(title: str, ours: float, least: int, target: str) -> None:
    report(title, f"{ours / 1e6:.2f} MB", f"{least / 1e6:.2f} MB", ours / least, target)


def report_step(title: str, ours: float, vector: int, target: str) -> None:
    sizes = f"{ours / 1e3:.1f} kB", f"{vector / 1e6:.2f} MB"
    report(f"{title}: bytes, in % of a vector", *sizes, 100 * ours / vector, target)


def count_sparse_product() -> None:
    matrix, start = banded_matrix(), np.random.default_rng(1).random(ROWS, np.float32)
    title = f"CSR product, {ROWS} rows within {BAND} of the diagonal, {SERVICES} services"
    with split_cluster() as cluster:
        multiply, product = cluster.program(SPARSE).multiply, np.zeros_like(start)
        before = loopback_bytes()
        run = multiply((ROWS,), None, *matrix, start, product, ROWS)
        carried = loopback_bytes() - before
        assert len(run.work) == SERVICES, run
        np.testing.assert_array_equal(product, plain_powers(matrix, start, 1))
        least = sum(array.nbytes for array in (*matrix, start, product))
        report_bytes(f"{title}: the first launch over its arrays", carried, least, "<= 1.15")

        *parts, x, y = map(cluster.array, (*matrix, start, np.zeros_like(start)))
        runs = []
        for _ in range(EARLY_STEPS + STEPS):
            runs.append(multiply((ROWS,), None, *parts, x, y, ROWS))
            x, y = y, x
        np.testing.assert_array_equal(x.get(), plain_powers(matrix, start, len(runs)))
        assert all(len(run.work) == SERVICES for run in runs), runs
        moved = sum(getattr(run, name) for run in runs[EARLY_STEPS:] for name in _BYTES)
        report_step(f"{title}: a resident step", moved / STEPS, start.nbytes, "<= 5")


def count_image_filter() -> None:
    picture = np.random.default_rng(0).integers(0, 256, (*PICTURE, 4), np.uint8)
    blurred, size = np.zeros_like(picture), PICTURE[::-1]
    with split_cluster() as cluster:
        blur = cluster.program(BLUR).blur
        before = loopback_bytes()
        run = blur(size, None, cluster.image(picture), cluster.image(blurred), RADIUS)
        carried = loopback_bytes() - before
        assert len(run.work) == SERVICES, run
    np.testing.assert_array_equal(blurred, plain_blur(picture))
    title = f"a blur of a {size[0]} x {size[1]} image, {SERVICES} services: bytes over in plus out"
    report_bytes(title, carried, 2 * picture.nbytes, "<= 1.2")


def sparse_product() -> None:
    in_a_network_of_its_own(__file__, "count_sparse_product")


def image_filter() -> None:
    in_a_network_of_its_own(__file__, "count_image_filter")


def conjugate_gradients() -> None:
    """The difference between two runs leaves out what moves only at the start and the end."""
    totals = []
    with services(SERVICES, "--threads", 1) as addresses:
        options = "--nodes", ",".join(addresses), "--min-nodes", SERVICES, "--split", "always"
        for iterations in EARLY_STEPS, EARLY_STEPS + STEPS:
            program = programs.conjugate_gradients(iterations)
            with clspan_run(*options) as cluster:
                program.run(cluster).check(program.on_the_plain_driver())
                kernels = {kernel["name"]: kernel for kernel in cluster.kernels()}
            stencil = kernels["stencil"]
            assert (stencil["launches"], len(stencil["work"])) == (iterations, SERVICES), stencil
            totals.append(sum(kernel[name] for kernel in kernels.values() for name in _BYTES))
    title = f"an iteration of opencl_cg.py, {programs.CG_SIDE}², {SERVICES} services"
    report_step(title, (totals[1] - totals[0]) / STEPS, 4 * programs.CG_SIDE**2, "<= 2")


if __name__ == "__main__":
    globals()[sys.argv[1]]()
