"""Adds two vectors with a kernel of one's own, vectorised to the devices' preferred width."""

from options import add_cluster_options, connect, run_main

# isort: split
import argparse

import numpy as np

SOURCE = """
kernel void sum(global const VECTOR *a, global const VECTOR *b, global VECTOR *c)
{
    const size_t i = get_global_id(0);
    c[i] = a[i] + b[i];
}
"""
LENGTH = 1 << 18  # a multiple of every width


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_cluster_options(parser)
    options = parser.parse_args()

    a, b = np.random.default_rng(0).random((2, LENGTH), np.float32)
    c = np.empty_like(a)

    with connect(options) as cluster:
        # The widest, since a narrower device just takes several steps for each vector.
        width = max(device.preferred_vector_width for device in cluster.devices)
        vector = f"float{width}" if width > 1 else "float"
        program = cluster.program(SOURCE, options=f"-DVECTOR={vector}")
        print(program.sum((LENGTH // width,), None, a, b, c))

    np.testing.assert_allclose(c, a + b, rtol=1e-6)  # VC4CL rounds towards zero
    print(f"OK: added {LENGTH} numbers as {vector}")


if __name__ == "__main__":
    run_main(main)
