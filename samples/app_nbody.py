"""Follows a ball of stars under their own gravity, and checks that their energy is conserved."""

from options import add_cluster_options, connect, positive, run_main

# isort: split
import argparse
import sys

import numpy as np
from pyopencl import LocalMemory

SOURCE = """
// A star is its position, and in w its mass. Softening keeps close passes gentle.
float nearness(float3 d) { return rsqrt(dot(d, d) + 0.01f); }

kernel void drift(global float4 *stars, global const float4 *speeds, int n, float dt)
{
    const int i = get_global_id(0);
    if (i < n) stars[i] += dt * speeds[i];
}

kernel void kick(global const float4 *stars, global float4 *speeds, int n, float dt)
{
    const int i = get_global_id(0);
    if (i >= n) return;
    float3 pull = 0;
    for (int j = 0; j < n; j++) {
        const float3 d = stars[j].xyz - stars[i].xyz;
        const float near = nearness(d);
        pull += stars[j].w * near * near * near * d;
    }
    speeds[i] += (float4)(dt * pull, 0);
}

void sum_group(float mine, local float *parts, global float *sums)
{
    const int me = get_local_id(0);
    parts[me] = mine;
    for (int apart = get_local_size(0) / 2; apart > 0; apart /= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (me < apart) parts[me] += parts[me + apart];
    }
    if (me == 0) sums[get_group_id(0)] = parts[0];
}

// The first pass leaves one sum for each work-group, on whichever node ran it.
kernel void energies(global const float4 *stars, global const float4 *speeds, int n,
                     local float *parts, global float *sums)
{
    const int i = get_global_id(0);
    float energy = 0;
    if (i < n) {
        for (int j = 0; j < n; j++)
            if (j != i) energy -= stars[j].w * nearness(stars[j].xyz - stars[i].xyz);
        energy = 0.5f * stars[i].w * (energy + dot(speeds[i], speeds[i]));
    }
    sum_group(energy, parts, sums);
}

// The second is one work-group, which adds those up.
kernel void total(global const float *sums, int count, local float *parts, global float *result)
{
    float mine = 0;
    for (int i = get_local_id(0); i < count; i += get_local_size(0)) mine += sums[i];
    sum_group(mine, parts, result);
}
"""
DT = 0.01


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "output", nargs="?", help="a .npy file for the stars and speeds as reported"
    )
    parser.add_argument("-n", "--stars", type=positive, default=4096, help="default: %(default)s")
    parser.add_argument("--reports", type=positive, default=10, help="default: %(default)s")
    parser.add_argument("--steps", type=positive, default=10, help="a report; default: %(default)s")
    add_cluster_options(parser)
    options = parser.parse_args()

    n, history, states = options.stars, [], []
    start = np.random.default_rng(0).normal(0, [[[0.5]], [[0.3]]], (2, n, 4))
    start[..., 3] = [[1 / n], [0]]
    with connect(options) as cluster:
        program = cluster.program(SOURCE)
        limit = min(64, *(device.max_work_group_size for device in cluster.devices))
        group = 1 << (limit.bit_length() - 1)
        groups, parts = -(-n // group), LocalMemory(4 * group)
        stars, speeds = (cluster.array(each, np.float32) for each in start)
        sums, energy = cluster.zeros(groups, np.float32), np.zeros(1, np.float32)
        launch = (groups * group,), (group,), stars, speeds, n
        for report in range(options.reports + 1):
            for _ in range(options.steps if report else 0):  # leapfrog
                program.drift(*launch, DT / 2)
                run = program.kick(*launch, DT)
                program.drift(*launch, DT / 2)
            program.energies(*launch, parts, sums)
            program.total((group,), (group,), sums, groups, parts, energy)
            history.append(energy[0])
            print(f"time {report * options.steps * DT:5.2f}: energy {energy[0]:.6f}")
            if options.output:
                states.append([stars.get(), speeds.get()])
        print(run)

    if options.output:
        np.save(options.output, states)
    change = np.ptp(history) / abs(history[0])
    if not change < 0.01:
        sys.exit(f"WRONG: the energy changed by {change:.1e} of itself")
    print(f"OK: the energy is conserved to {change:.1e} of itself")


if __name__ == "__main__":
    run_main(main)
