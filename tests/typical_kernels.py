"""Launches of the kernels in typical/, which are written in the styles that people use.

The sizes are ragged on purpose, so that guards matter. Every kernel is free of races.
"""

from __future__ import annotations

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pyopencl import LocalMemory, cltypes

FOLDER = Path(__file__).with_name("typical")
_PIECES = 3
_random = np.random.default_rng(0)
i32, u32, f32 = np.int32, np.uint32, np.float32


class Launch(NamedTuple):
    family: str
    kernel: str
    size: tuple[int, ...]
    local: tuple[int, ...]
    arguments: tuple
    offset: tuple[int, ...] | None
    by_data: tuple[str, ...]  # the buffers in which data chooses what is touched

    @property
    def source(self):
        return (FOLDER / f"{self.family}.cl").read_text()

    def blocks(self):
        """The whole range, and the pieces of a three-way split along each dimension."""
        whole = tuple(range(n // each) for n, each in zip(self.size, self.local))
        yield whole
        for axis, ids in enumerate(whole):
            edges = [len(ids) * piece // _PIECES for piece in range(_PIECES + 1)]
            for start, stop in zip(edges, edges[1:]):
                yield (*whole[:axis], ids[start:stop], *whole[axis + 1 :])


LAUNCHES: dict[str, Launch] = {}


def _add(family, kernel, size, local, *arguments, offset=None, by_data=""):
    plain = tuple({int: i32, float: f32}.get(type(each), lambda x: x)(each) for each in arguments)
    LAUNCHES[kernel] = Launch(family, kernel, size, local, plain, offset, tuple(by_data.split()))


def reals(*shape):
    return _random.standard_normal(shape, f32)


def wholes(dtype, *shape):
    return _random.integers(0, 256, shape).astype(dtype)


add = functools.partial(_add, "blas")
add("axpy", (1008,), (8,), 1001, 1.5, reals(1001), reals(1001))
add("axpy_float4", (240,), (8,), 1.5, reals(240, 4), reals(240, 4))
add("axpy_vload4", (256,), (8,), u32(1003), 1.5, reals(1003), reals(1003))
add("copy_strided", (96,), (8,), 500, reals(1507), 7, 3, reals(1000), 2)
add("gemv", (72,), (8,), 67, 45, reals(67, 45), reals(45), reals(67))
add("gemv_transposed", (72,), (8,), 45, 67, reals(45, 67), reals(45), reals(67))
a, b, c = reals(19, 40), reals(29, 24), reals(29, 37)
add("gemm_naive", (36, 30), (4, 2), 35, 29, 19, a, 40, b, 24, 0.5, c, 37)
add("gemm_tiled", (36, 40), (4, 4), 38, 33, 22, reals(38, 22), reals(22, 33), reals(38, 33))
add("transpose", (36, 50), (4, 2), reals(36, 50), reals(50, 36))
add("transpose_tiled", (40, 52), (4, 4), reals(38, 49), reals(49, 38), 38, 49, LocalMemory(80))
add("triangular", (72,), (8,), 72, reals(72, 72), reals(72), reals(72))

add = functools.partial(_add, "stencils")
add("smooth_1d", (1008,), (8,), reals(1001), reals(1001), 1001)
add("jacobi_2d", (60, 48), (4, 2), reals(50, 62), reals(50, 62), np.uint64(62), offset=(1, 1))
add("laplace_3d", (24, 26, 28), (2, 2, 2), reals(28, 26, 24), reals(28, 26, 24), 24, 26, 28)
add("heat_flattened", (2504,), (8,), reals(61, 41), reals(61, 41), 41, 61, 0.2)
add("life_periodic", (48, 42), (4, 2), wholes("u1", 42, 48), wholes("u1", 42, 48), 48, 42)
add("wave_clamped", (48, 42), (4, 2), reals(42, 48), reals(42, 48), 0.1)
add("tile_with_halo", (48, 60), (4, 4), reals(60, 48), reals(60, 48), 48, 60)
add("red_black", (32, 48), (4, 2), reals(49, 63), 63, 49, 1)

add = functools.partial(_add, "images")
a, b = wholes("u1", 2, 37, 45, 4)
add("blur", (48, 38), (4, 2), a, b, abs(reals(25)) / 20, 45, 37, 2)
add("sobel", (48, 38), (4, 2), wholes("u1", 37, 45), wholes("u1", 37, 45), u32(45), u32(37))
add("rgb_to_grey", (44, 38), (4, 2), wholes("u1", 38, 144), wholes("u1", 38, 44), 44, 144)
a, b = wholes("u2", 2, 37, 45)
add("dilate_int2", (48, 38), (4, 2), a, b, i32([45, 37]).view(cltypes.int2)[0])
add("resize_nearest", (48, 36), (4, 2), wholes("u4", 50, 70), 70, 50, wholes("u4", 36, 48), 48, 36)
add("resize_bilinear", (60, 50), (4, 2), reals(30, 36), 36, 30, reals(50, 60), 60, 0.6)
a, b = wholes("u1", 2, 38, 44)
add("flip_and_map", (44, 38), (4, 2), a, wholes("u1", 256), b, by_data="table")

add = functools.partial(_add, "reductions")
add("sum_tree", (504,), (8,), reals(1001), reals(63), LocalMemory(32), u32(1001))
add("dot_grid_stride", (96,), (8,), reals(2001), reals(2001), reals(96), 2001)
add("argmax_chunks", (96,), (8,), reals(2001), wholes("i4", 96), 2001)
add("column_sums", (96,), (8,), reals(37, 96), reals(96), u32(37), u32(96))
a, b = wholes("i4", 2, 480)
add("scan_blocks", (480,), (8,), a, b, wholes("i4", 60), LocalMemory(32))
add("softmax_rows", (48,), (8,), reals(48, 21), reals(48, 21), 21)
add("histogram", (2008,), (8,), wholes("u1", 2001), 2001, wholes("u4", 256), by_data="counts")
add("histogram_local", (96,), (8,), wholes("u1", 2001), 2001, wholes("u4", 16))

add = functools.partial(_add, "sorts")
add("bitonic_pairs", (512,), (8,), wholes("u4", 1024), u32(7), u32(2))
add("bitonic_xor", (1024,), (8,), reals(1024), reals(1024), 64, 256)
add("odd_even", (504,), (8,), wholes("i4", 1001), 1001, 3)
add("rank_sort", (120,), (8,), wholes("i4", 120), wholes("i4", 120), by_data="out")
add("insertion_rows", (48,), (8,), wholes("i4", 48, 13), 13, by_data="keys")

add = functools.partial(_add, "graphs")
starts = np.cumsum([0, *_random.integers(0, 7, 256)], dtype=i32)
columns = wholes("i4", starts[-1])
a, b, c = reals(len(columns)), reals(256), reals(256)
add("spmv_csr", (264,), (8,), 256, starts, columns, a, b, c, by_data="columns values x")
a = wholes("i4", 256) % 4 - 1
everything = "starts columns level next changed"
add("bfs_level", (256,), (8,), starts, columns, a, a.copy(), i32([0]), 2, by_data=everything)
add("floyd_warshall", (48, 48), (4, 2), *wholes("u4", 2, 48, 48), u32(48), u32(17))

add = functools.partial(_add, "physics")
add("fft_butterfly", (512,), (8,), reals(1024, 2), reals(1024, 2), 16)
add("nbody_tiled", (96,), (8,), *reals(3, 96, 4), LocalMemory(128), 0.01)
settings = np.array([(301, 0.1)], [("count", i32), ("dt", f32)])[0]
add("particles", (304,), (8,), reals(301, 4), settings)

a, b, c, d = 1 + abs(reals(19, 9, 6, 7)), reals(19, 9, 6, 7), reals(9, 6, 7), reals(9, 7, 2)
arrays = a, b, c, d, reals(9, 6, 7, 4), reals(5, 3, 4), LocalMemory(32)
_add("fluids", "lattice_boltzmann", (8, 6, 10), (2, 2, 2), *arrays, 7, 6, 9, 0.02, 0.001)
