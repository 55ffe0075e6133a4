"""Multiplies two random matrices on the cluster, and checks the product against NumPy."""

import argparse
import sys
import warnings

import numpy as np

from master import Cluster, ClusterError


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def connect(options: argparse.Namespace) -> Cluster:
    # Left to itself, the cluster would not use a node that saves no time.
    if options.local:
        return Cluster.local(options.local, split="always")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "no clspan node was found")
        cluster = Cluster(options.nodes, split="always")
    if any(node.address != "local" for node in cluster.nodes):
        return cluster
    cluster.close()
    print("The network has no node, so two start on this machine.")
    return Cluster.local(2, split="always")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", "--size", type=positive, default=2048, help="default: %(default)s")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--nodes", nargs="+", metavar="HOST[:PORT]", help="default: find them")
    where.add_argument("--local", type=positive, metavar="N", help="start N nodes on this machine")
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
    try:
        main()
    except (ClusterError, ValueError) as error:
        sys.exit(f"error: {error}")
