"""Solves Poisson's equation on a square by conjugate gradients, with plain pyopencl.array.

python opencl_cg.py [SIDE] [ITERATIONS]

pyopencl needs Mako for its dot products.
"""

import signal

# Ctrl-C ends it as it would a C program: at once, even within a kernel, and with no traceback.
if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, signal.SIG_DFL)

import argparse
import sys
import time
import zlib

import numpy as np
import pyopencl as cl
import pyopencl.array as cla

TOLERANCE = 1e-3  # of the residual, beside the right-hand side
SOURCE = """
// Minus the five-point Laplacian, with zero outside the square.
__kernel void stencil(__global const float *u, __global float *v, int side) {
    int x = get_global_id(0), y = get_global_id(1), i = y * side + x;
    float sum = 4 * u[i];
    if (x > 0) sum -= u[i - 1];
    if (x < side - 1) sum -= u[i + 1];
    if (y > 0) sum -= u[i - side];
    if (y < side - 1) sum -= u[i + side];
    v[i] = sum;
}
"""

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("side", nargs="?", type=int, default=2048)
parser.add_argument("iterations", nargs="?", type=int, default=100, help="at most")
options = parser.parse_args()
side, most = options.side, options.iterations
if not 2 <= side <= 32768 or most < 1:
    parser.error("it takes a side from 2 to 32768, and 1 or more iterations")

charges = np.random.default_rng(0).standard_normal((side, side), np.float32)

context = cl.create_some_context()
queue = cl.CommandQueue(context)
stencil = cl.Program(context, SOURCE).build().stencil

started = time.perf_counter()
r = cla.to_device(queue, charges)
x, p, q = cla.zeros_like(r), r.copy(), cla.empty_like(r)
square = first_square = cla.dot(r, r).get()
iterations = 0
while iterations < most and square > TOLERANCE**2 * first_square:
    stencil(queue, (side, side), None, p.data, q.data, np.int32(side))
    alpha = square / cla.dot(p, q).get()
    x += alpha * p
    r -= alpha * q
    previous, square = square, cla.dot(r, r).get()
    p = r + (square / previous) * p
    iterations += 1
solution = x.get()
print(f"{time.perf_counter() - started:.3f} seconds", file=sys.stderr)

# The iteration never computes the residual from the solution, so this checks every step.
u = np.pad(solution, 1)
rest = charges - (4 * solution - u[1:-1, :-2] - u[1:-1, 2:] - u[:-2, 1:-1] - u[2:, 1:-1])
residual = np.sqrt(square / first_square)
if not np.isclose(np.linalg.norm(rest) / np.linalg.norm(charges), residual, 0.01, TOLERANCE):
    sys.exit("wrong result: the solution has another residual than the iteration")
outcome = f"residual {residual:.3g}, correct, checksum {zlib.crc32(solution.tobytes()):08x}"
print(f"{side} x {side} points, {iterations} iterations: {outcome}")
