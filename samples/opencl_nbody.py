"""Moves bodies under each other's gravity, with plain pyopencl.

python opencl_nbody.py [BODIES] [STEPS]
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

STEP, SOFTENING, GROUP = 0.01, 0.01, 64
SOURCE = """
// A body is x, y, z and its mass.
__kernel void advance(__global const float4 *bodies, __global float4 *moved,
                      __global float4 *velocities, int count, float step, float softening) {
    int i = get_global_id(0);
    if (i >= count) return;
    float4 body = bodies[i];
    float x = 0, y = 0, z = 0;
    for (int j = 0; j < count; j++) {
        float4 other = bodies[j];
        float dx = other.x - body.x, dy = other.y - body.y, dz = other.z - body.z;
        float square = dx * dx + dy * dy + dz * dz + softening;
        float pull = other.w / (square * sqrt(square));
        x += pull * dx, y += pull * dy, z += pull * dz;
    }
    float4 velocity = velocities[i] + step * (float4)(x, y, z, 0);
    velocities[i] = velocity;
    moved[i] = body + step * velocity;
}
"""

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("bodies", nargs="?", type=int, default=32768)
parser.add_argument("steps", nargs="?", type=int, default=4)
options = parser.parse_args()
count, steps = options.bodies, options.steps
if count < 2 or steps < 1:
    parser.error("it takes 2 or more bodies, and 1 or more steps")

start = np.random.default_rng(0).standard_normal((count, 4), np.float32)
start[:, 3] = 1 / count

context = cl.create_some_context()
queue = cl.CommandQueue(context)
advance = cl.Program(context, SOURCE).build().advance
flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
bodies = cl.Buffer(context, flags, hostbuf=start)
moved = cl.Buffer(context, cl.mem_flags.READ_WRITE, start.nbytes)
velocities = cl.Buffer(context, flags, hostbuf=np.zeros_like(start))
scalars = np.int32(count), np.float32(STEP), np.float32(SOFTENING)
items = -(-count // GROUP) * GROUP
before, after, velocity_before, velocity = (np.empty_like(start) for _ in range(4))

started = time.perf_counter()
for step in range(steps):
    if step == steps - 1:  # for the check below
        cl.enqueue_copy(queue, before, bodies)
        cl.enqueue_copy(queue, velocity_before, velocities)
    advance(queue, (items,), (GROUP,), bodies, moved, velocities, *scalars)
    bodies, moved = moved, bodies
cl.enqueue_copy(queue, after, bodies)
cl.enqueue_copy(queue, velocity, velocities)
print(f"{time.perf_counter() - started:.3f} seconds", file=sys.stderr)

# Takes the last step again in NumPy, for some bodies from all over the array.
for i in np.linspace(0, count - 1, 32, dtype=int):
    offsets = before[:, :3].astype(float) - before[i, :3]
    pulls = before[:, 3] / ((offsets**2).sum(axis=1) + SOFTENING) ** 1.5
    expected = velocity_before[i, :3] + STEP * pulls @ offsets
    is_right = np.allclose(velocity[i, :3], expected, rtol=1e-3, atol=1e-6)
    if not (is_right and np.allclose(after[i], before[i] + STEP * velocity[i], atol=1e-6)):
        sys.exit(f"wrong result for body {i}")
print(f"{count} bodies, {steps} steps: correct, checksum {zlib.crc32(after.tobytes()):08x}")
