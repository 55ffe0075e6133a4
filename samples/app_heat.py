"""Moves a torch over a metal plate, and writes an animation of the heat spreading.

The plate stays on the nodes. Between steps, they exchange only the edges of their parts.
"""

from options import add_cluster_options, connect, positive, run_main

# isort: split
import argparse

import numpy as np
from PIL import Image

SOURCE = """
#define AT(x, y) (clamp(y, 0, n - 1) * n + clamp(x, 0, n - 1))  // no heat crosses the rim

kernel void diffuse(global const float *before, global float *after, int n,
                    float2 torch, float loss)
{
    const int x = get_global_id(0), y = get_global_id(1);
    const float around = before[AT(x - 1, y)] + before[AT(x + 1, y)]
                       + before[AT(x, y - 1)] + before[AT(x, y + 1)];
    const float2 away = (float2)(x, y) - torch;
    const bool is_lit = dot(away, away) < 0.001f * n * n;
    after[y * n + x] = is_lit ? 1 : (1 - loss) * 0.2f * (before[y * n + x] + around);
}

kernel void shade(global const float *plate, global uchar *levels)
{
    const size_t i = get_global_id(0);
    levels[i] = convert_uchar_sat_rte(255 * plate[i]);
}
"""
GLOW = (3 * np.arange(256)[:, None] - [0, 255, 510]).clip(0, 255).astype(np.uint8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", nargs="?", default="heat.gif", help="default: %(default)s")
    parser.add_argument("-n", "--size", type=positive, default=384, help="default: %(default)s")
    parser.add_argument("--frames", type=positive, default=60, help="default: %(default)s")
    parser.add_argument("--steps", type=positive, default=30, help="a frame; default: %(default)s")
    add_cluster_options(parser)
    options = parser.parse_args()

    n, steps = options.size, options.frames * options.steps
    angles = np.linspace(0, 2 * np.pi, steps)
    path = n * (0.5 + np.stack([0.38 * np.sin(angles), 0.3 * np.sin(2 * angles)], axis=1))
    frames = []
    with connect(options) as cluster:
        program = cluster.program(SOURCE)
        plate, spare = (cluster.zeros((n, n), np.float32) for _ in range(2))
        for stretch in np.split(path, options.frames):
            for torch in stretch:  # these launches are queued
                run = program.diffuse((n, n), None, plate, spare, n, tuple(torch), 0.8 / steps)
                plate, spare = spare, plate
            levels = np.empty((n, n), np.uint8)
            program.shade((n * n,), None, plate, levels)
            frames.append(Image.fromarray(levels))
            frames[-1].putpalette(GLOW.tobytes())
        print(f"The last of {steps} steps: {run}")

    frames[0].save(options.output, save_all=True, append_images=frames[1:], duration=50, loop=0)
    print(f"Wrote {options.output}")


if __name__ == "__main__":
    run_main(main)
