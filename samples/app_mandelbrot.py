"""Draws the Mandelbrot set. Its rows differ in cost, so devices take them as they come free."""

from options import add_cluster_options, connect, run_main

# isort: split
import argparse

import numpy as np
from PIL import Image

SOURCE = """
kernel void mandelbrot(global uchar4 *pixels, float2 centre, float span, int limit)
{
    const int x = get_global_id(0), y = get_global_id(1);
    const int width = get_global_size(0), height = get_global_size(1);
    const float2 c = centre + span / width * (float2)(x - 0.5f * width, 0.5f * height - y);
    float2 z = 0;
    int step = 0;
    for (; step < limit && dot(z, z) < 256; step++)
        z = (float2)(z.x * z.x - z.y * z.y, 2 * z.x * z.y) + c;

    float3 colour = 0;
    if (step < limit) {
        const float smooth = fmax(step - log2(log2(dot(z, z))) + 4, 0.0f);
        colour = 127.5f + 127.5f * cos(0.9f * sqrt(smooth) + (float3)(1.6f, 2.2f, 2.8f));
    }
    pixels[y * width + x] = (uchar4)(convert_uchar3_sat(colour), 255);
}
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", nargs="?", default="mandelbrot.png", help="default: %(default)s")
    parser.add_argument("--width", type=int, default=1536)
    parser.add_argument("--height", type=int, default=1024)
    parser.add_argument("--iterations", type=int, default=1000)
    add_cluster_options(parser)
    options = parser.parse_args()
    if min(options.width, options.height, options.iterations) < 1:
        parser.error("the width, height and iterations must be at least 1")

    pixels = np.zeros((options.height, options.width, 4), np.uint8)
    with connect(options, split="auto") as cluster:
        mandelbrot = cluster.program(SOURCE).mandelbrot
        size = options.width, options.height
        print(mandelbrot(size, None, pixels, (-0.7, 0), 3.6, options.iterations))

    Image.fromarray(pixels[..., :3]).save(options.output)
    print(f"wrote {options.output}")


if __name__ == "__main__":
    run_main(main)
