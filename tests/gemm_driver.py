"""Runs the matrix product kernels through plain pyopencl, and compares them with NumPy.

A script, so that each driver is loaded in a process of its own. It prints the name of each
variant that passed, leaves out those that the device cannot run, and stops at the first failure.
"""

from __future__ import annotations

import argparse
import itertools
import os
import sys
import warnings
from pathlib import Path

import numpy as np
import pyopencl as cl

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from gemm_variants import families

from master.ops import gemm
from master.plan.tasks import OUTPUT, Derived, Known
from node.drivers import find_devices, usable_cores


class Runner:
    """The least runtime that can run launches over `Known` and `Derived` buffers."""

    def __init__(self, device):
        self.context = cl.Context([device])
        self.queue = cl.CommandQueue(self.context)
        self.kernels = {}

    def run(self, launches):
        """Returns the final bytes of each `Known` buffer."""
        buffers = {}
        for launch in launches:
            self._enqueue(launch, buffers)
        results = {}
        for known, buffer in buffers.items():
            if isinstance(known, Known):
                results[known] = bytearray(known.nbytes)
                cl.enqueue_copy(self.queue, results[known], buffer)
        return results

    def kernels_of(self, source):
        if source not in self.kernels:
            program = cl.Program(self.context, source.text).build(source.options)
            self.kernels[source] = {each.function_name: each for each in program.all_kernels()}
        return self.kernels[source]

    def _enqueue(self, launch, buffers, output=None):
        arguments = [
            output if argument is OUTPUT else self._argument(argument, buffers)
            for argument in launch.arguments
        ]
        kernel = self.kernels_of(launch.source)[launch.kernel]
        kernel(self.queue, launch.global_size, launch.local_size, *arguments)

    def _argument(self, argument, buffers):
        if isinstance(argument, bytes):
            return argument
        if argument not in buffers:
            derived = isinstance(argument, Derived)
            contents = b"\xff" * argument.nbytes if derived else argument.before  # 0xff: NaN
            flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
            buffers[argument] = cl.Buffer(self.context, flags, hostbuf=contents)
            if derived:
                self._enqueue(argument.launch, buffers, buffers[argument])
        return buffers[argument]


def multiply(runner, variant, a, b, pairs, transposes=(False, False), start=None):
    """`a` and `b` are stacks of matrices. Accumulates onto `start`, if it is given."""

    def operand(stack, transposed):
        stored = stack.swapaxes(1, 2) if transposed else stack
        return gemm.Matrices(Known(stored.tobytes()), *stack.shape, transposed)

    shape = (len(pairs), a.shape[1], b.shape[2])
    c = Known((np.full(shape, np.nan, a.dtype) if start is None else start).tobytes())
    operands = map(operand, (a, b), transposes)
    indices = Known(np.asarray(pairs, "<i4").tobytes())
    launches = variant.multiply(*operands, c, indices, len(pairs), start is not None)
    return np.frombuffer(runner.run(launches)[c], a.dtype).reshape(shape)


def check_known_answers(runner, variant):
    results = runner.run([each for source in variant.sources for each in source.check()])
    for number, known in enumerate(each for each in results if each.after is not None):
        np.testing.assert_array_equal(
            np.frombuffer(results[known], variant.dtype),
            np.frombuffer(known.after, variant.dtype),
            f"known answer {number}",
        )
        assert results[known] == known.after


def check_product(runner, variant, random, shape, transposes, special_values):
    """Small integers make the answer exact, so that one missing term in a million shows."""
    batch, m, n, k = shape
    a = random.integers(-4, 5, (random.integers(1, batch + 1), m, k)).astype(variant.dtype)
    b = random.integers(-4, 5, (random.integers(1, batch + 1), k, n)).astype(variant.dtype)
    if special_values and random.random() < 0.5:
        for stack, value in itertools.product((a, b), (np.inf, np.nan)):
            stack.flat[random.choice([0, stack.size - 1, random.integers(stack.size)])] = value
    pairs = random.integers(0, (len(a), len(b)), (batch, 2))
    start = random.integers(-4, 5, (batch, m, n)).astype(a.dtype) if random.integers(2) else None
    expected = np.einsum("zik,zkj->zij", a[pairs[:, 0]], b[pairs[:, 1]])
    np.testing.assert_array_equal(
        multiply(runner, variant, a, b, pairs, transposes, start),
        expected if start is None else expected + start,
        f"batch, m, n, k = {shape}, transposed: {transposes}, accumulating: {start is not None}",
    )


def check_rounding(runner, variant, random):
    """Real numbers keep their precision, and round the same in a tile as in the whole."""
    a = random.standard_normal((1, 130, 700)).astype(variant.dtype)
    b = random.standard_normal((1, 700, 150)).astype(variant.dtype)
    whole = multiply(runner, variant, a, b, [(0, 0)])
    tolerance = 2000 * np.finfo(variant.dtype).eps
    np.testing.assert_allclose(whole, a.astype(float) @ b.astype(float), rtol=0, atol=tolerance)
    for rows, columns in [(slice(7, 90), slice(3, 101)), (slice(125, 130), slice(1, 150))]:
        tile = multiply(runner, variant, a[:, rows], b[:, :, columns], [(0, 0)])
        np.testing.assert_array_equal(tile, whole[:, rows, columns])


# As (batch, m, n, k). An emulator gets each small shape in one layout; a real device gets all.
SMALL_SHAPES = [
    (1, 1, 1, 1),
    (2, 1, 1, 70),
    (1, 13, 1, 37),
    (1, 1, 53, 35),
    (5, 3, 3, 3),
    (1, 2, 17, 1),
    (1, 27, 3, 33),
    (1, 26, 50, 9),
    (1, 34, 67, 5),
]
LARGE_SHAPES = [
    (1, 128, 256, 64),
    (1, 193, 401, 530),
    (3, 67, 131, 258),
    (1, 300, 200, 1),
    (2, 1, 1, 50_001),
    (1, 3, 5, 40_000),
    (1, 1, 9001, 70),
    (1, 9001, 1, 70),
    (2, 7, 2100, 270),
    (2, 2100, 7, 270),
    (3000, 4, 4, 4),
    (200, 17, 9, 33),
]


def check_variant(runner, variant, emulated, special_values):
    random = np.random.default_rng(list(variant.name.encode()))
    layouts = list(itertools.product((False, True), repeat=2))
    check_known_answers(runner, variant)
    if emulated:
        cases = [(shape, layouts[random.integers(4)]) for shape in SMALL_SHAPES]
    else:
        drawn = np.exp(random.uniform(0, np.log([5, 200, 200, 600]), (12, 4))).astype(int)
        cases = itertools.product(SMALL_SHAPES + LARGE_SHAPES + drawn.tolist(), layouts)
        check_rounding(runner, variant, random)
    for shape, transposes in cases:
        check_product(runner, variant, random, shape, transposes, special_values)


def can_run(device, family, variant):
    if variant.dtype == np.float64 and "cl_khr_fp64" not in device.extensions:
        return False
    if "VideoCore" in device.platform.name:
        return family == "videocore"
    return family != "gpu" or (
        variant.group_size <= device.max_work_group_size
        and variant.local_memory <= device.local_mem_size
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="+", help="names of variants or of families")
    parser.add_argument("--dtype", type=np.dtype, default=np.dtype("float32"))
    parser.add_argument("--devices", help="as for a node; the first that matches is used")
    options = parser.parse_args()

    warnings.simplefilter("ignore", cl.CompilerWarning)
    found = find_devices(usable_cores(), options.devices)[0][0]
    os.environ.update(found.environment)
    device = cl.get_platforms()[found.platform].get_devices()[found.device]
    runner = Runner(device)
    emulated = any(name in device.platform.name for name in ("Oclgrind", "VideoCore"))
    special_values = bool(device.single_fp_config & cl.device_fp_config.INF_NAN)
    for family, variants in families(options.dtype).items():
        for variant in variants:
            if {family, variant.name} & set(options.variants) and can_run(device, family, variant):
                check_variant(runner, variant, emulated, special_values)
                print(variant.name, flush=True)


if __name__ == "__main__":
    main()
