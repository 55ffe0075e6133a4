"""Follows light through a cube of scattering tissue by Monte Carlo, with plain pyopencl.

python opencl_photons.py [PHOTONS] [--save FILE]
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

SIDE, VOXEL = 64, 0.25  # the grid, and a voxel's edge in mm
ABSORPTION, SCATTERING, ANISOTROPY = 0.1, 10, 0.9  # the first two for each mm
EACH, GROUP = 16, 64  # photons of a work-item, and work-items of a group
SOURCE = """
void add(volatile __global float *sum, float amount) {
    volatile __global uint *bits = (volatile __global uint *)sum;
    uint seen = *bits, expected;
    do {
        expected = seen;
        seen = atomic_cmpxchg(bits, expected, as_uint(as_float(expected) + amount));
    } while (seen != expected);
}

// Marsaglia's xorshift128, as a number above 0 and up to 1.
float draw(uint4 *state) {
    uint t = state->x ^ (state->x << 11), w = state->w;
    *state = (uint4)(state->yzw, w ^ (w >> 19) ^ t ^ (t >> 8));
    return ((state->w >> 8) + 1) * 0x1p-24f;
}

// Turns a direction by an angle from Henyey and Greenstein's distribution.
float3 scattered(float3 way, float g, uint4 *state) {
    float ratio = (1 - g * g) / (1 - g + 2 * g * draw(state));
    float cosine = clamp((1 + g * g - ratio * ratio) / (2 * g), -1.0f, 1.0f);
    float sine = sqrt(1 - cosine * cosine), turn = 2 * M_PI_F * draw(state);
    float3 u = normalize(cross(way, fabs(way.z) < 0.9f ? (float3)(0, 0, 1) : (float3)(1, 0, 0)));
    return cosine * way + sine * (cos(turn) * u + sin(turn) * cross(way, u));
}

// A square beam enters the middle of the face z = 0. Lengths are in voxels.
__kernel void transport(__global const uint4 *seeds, __global float *absorbed,
                        __global float *escaped, int photons, int side,
                        float free_path, float albedo, float g) {
    int i = get_global_id(0);
    uint4 state = seeds[i];
    float lost = 0;
    for (int photon = 0; photon < photons; photon++) {
        float x = side * (0.25f + 0.5f * draw(&state));
        float y = side * (0.25f + 0.5f * draw(&state));
        float3 place = (float3)(x, y, 0), way = (float3)(0, 0, 1);
        float weight = 1;
        while (weight > 0) {
            place -= free_path * log(draw(&state)) * way;
            int3 voxel = convert_int3(floor(place));
            if (any(voxel < 0) || any(voxel >= side)) break;
            float kept = weight > 1e-3f ? weight * albedo : 0;
            add(&absorbed[(voxel.z * side + voxel.y) * side + voxel.x], weight - kept);
            weight = kept;
            way = scattered(way, g, &state);
        }
        lost += weight;
    }
    escaped[i] = lost;
}
"""

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("photons", nargs="?", type=int, default=1 << 18)
parser.add_argument("--save", metavar="FILE", help="writes each voxel's energy, for numpy.load")
options = parser.parse_args()
if options.photons < 1:
    parser.error("it takes 1 or more photons")
items = -(-options.photons // (EACH * GROUP)) * GROUP
photons = items * EACH

seeds = np.random.default_rng(0).integers(1, 1 << 32, (items, 4), np.uint32)
absorbed, escaped = np.zeros((SIDE,) * 3, np.float32), np.zeros(items, np.float32)
extinction = ABSORPTION + SCATTERING
medium = np.float32([1 / (extinction * VOXEL), SCATTERING / extinction, ANISOTROPY])

context = cl.create_some_context()
queue = cl.CommandQueue(context)
transport = cl.Program(context, SOURCE).build().transport
flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
buffers = [cl.Buffer(context, flags, hostbuf=array) for array in (seeds, absorbed, escaped)]

started = time.perf_counter()
transport(queue, (items,), (GROUP,), *buffers, np.int32(EACH), np.int32(SIDE), *medium)
cl.enqueue_copy(queue, absorbed, buffers[1])
cl.enqueue_copy(queue, escaped, buffers[2])
print(f"{time.perf_counter() - started:.3f} seconds", file=sys.stderr)

if options.save:
    np.save(options.save, absorbed)
inside, outside = (array.sum(dtype=float) / photons for array in (absorbed, escaped))
if not abs(inside + outside - 1) < 1e-3:
    sys.exit(f"wrong result: {inside:.2%} of the energy is absorbed, and {outside:.2%} escapes")
# The atomic sums have no fixed order, so only what escapes is the same in every run.
checksum = zlib.crc32(escaped.tobytes())
print(f"{photons} photons: {outside:.2%} escapes, correct, checksum {checksum:08x}")
