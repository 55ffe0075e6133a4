"""Multiplies two random matrices on the cluster, and checks the product against NumPy."""

from options import add_cluster_options, connect, positive, run_main

# isort: split
import argparse
import sys

import numpy as np


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", "--size", type=positive, default=2048, help="default: %(default)s")
    add_cluster_options(parser)
    options = parser.parse_args()

    n = options.size
    a, b = np.random.default_rng(0).standard_normal((2, n, n), np.float32)
    with connect(options) as cluster:
        for device in cluster.devices:
            print(f"{device.name}: {device.model}")
        cluster.matmul(a[:256, :256], b[:256, :256])  # tunes and compiles
        c = cluster.matmul(a, b)
        run = cluster.last_run

    print(run)
    print(f"{n} x {n}: {2 * n**3 / run.seconds / 1e9:.1f} GFLOP/s, transfers included")
    expected = a @ b
    error = np.abs(c - expected).max() / np.abs(expected).max()
    if not error < 1e-4:
        sys.exit(f"WRONG: the product differs from NumPy's by {error:.1e} of its largest value")
    print(f"OK: matches NumPy to {error:.1e} of the largest value")


if __name__ == "__main__":
    run_main(main)
