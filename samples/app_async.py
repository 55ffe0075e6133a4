"""Runs products in the background: futures, callbacks, and choosing one node."""

from options import add_cluster_options, connect, run_main

# isort: split
import argparse
from concurrent.futures import Future, as_completed

import numpy as np


def report(future: Future) -> None:
    print(f"callback: {future.exception() or f'a product of shape {future.result().shape}'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_cluster_options(parser)
    options = parser.parse_args()

    a = np.random.default_rng(0).random((512, 512), np.float32)

    with connect(options, split="auto") as cluster:
        everywhere = cluster.submit(cluster.matmul, a, a)
        everywhere.add_done_callback(report)

        # A view runs only on the nodes or devices that it names.
        by_node = {cluster.submit(cluster.on(node).matmul, a, a): node for node in cluster.nodes}
        print(f"submitted {1 + len(by_node)} products; this thread is free meanwhile")
        for future in as_completed(by_node):
            np.testing.assert_allclose(future.result(), a @ a, rtol=1e-4)
            print(f"{by_node[future].name} is done")
        np.testing.assert_allclose(everywhere.result(), a @ a, rtol=1e-4)

        # Work on cluster arrays needs no future: it is queued, and `get` waits for it.
        resident = cluster.array(a)
        cube = resident @ resident @ resident
        np.testing.assert_allclose(cube.get(), a @ a @ a, rtol=1e-4)

    print("OK: every product matches NumPy")


if __name__ == "__main__":
    run_main(main)
