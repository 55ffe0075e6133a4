"""float32 products, beside NumPy and Dask."""

from __future__ import annotations

import logging
import os
import subprocess
import sys
import tempfile
import time

import numpy as np
from measure import medians, report, services

from master import Cluster


def operands(n: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(n)
    return random.standard_normal((n, n), np.float32), random.standard_normal((n, n), np.float32)


def compare(work: str, n: int, ours: float, peer: float, target: str) -> None:
    rates = (f"{2 * n**3 / seconds / 1e9:.0f} GFLOP/s" for seconds in (ours, peer))
    report(f"{work}, n={n}", *rates, peer / ours, target)


def check(product: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
    np.testing.assert_allclose(product, a @ b, atol=0.01)


def resident() -> None:
    def measure(n: int) -> None:
        a, b = operands(n)
        left, right = cluster.array(a), cluster.array(b)
        check((left @ right).get(), a, b)
        seconds = medians(lambda: (left @ right, cluster.finish()), lambda: a @ b)
        compare("resident, beside NumPy", n, *seconds, ">= 0.9")

    with Cluster.local() as cluster:
        for n in 2048, 2039, 4096, 4099:
            measure(n)


def local() -> None:
    def measure(n: int) -> None:
        a, b = operands(n)
        check(cluster.matmul(a, b), a, b)
        seconds = medians(lambda: cluster.matmul(a, b), lambda: a @ b)
        compare("NumPy arrays in and out, local, beside NumPy", n, *seconds, ">= 0.8")

    with Cluster.local() as cluster:
        for n in 4096, 4099:
            measure(n)


def against_dask() -> None:
    """Dask gets the best of several ways to cut the product."""
    import dask.array
    from distributed import Client, LocalCluster

    def by_blocks(a: np.ndarray, b: np.ndarray, cuts: int) -> np.ndarray:
        rows = client.scatter(np.array_split(a, cuts), direct=True, hash=False)
        whole = client.scatter(b, broadcast=True, direct=True, hash=False)
        products = [client.submit(np.matmul, part, whole) for part in rows]
        return np.concatenate(client.gather(products, direct=True))

    def by_array(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        half = -(len(a) // -2)
        left = dask.array.from_array(a, (half, -1), name=False)
        return (left @ dask.array.from_array(b, (-1, half), name=False)).compute()

    def measure(n: int) -> None:
        a, b = operands(n)
        check(cluster.matmul(a, b), a, b)
        ours, *peers = medians(
            lambda: cluster.matmul(a, b),
            lambda: by_blocks(a, b, 2),
            lambda: by_blocks(a, b, 8),
            lambda: by_array(a, b),
        )
        compare("two one-core services, beside Dask with TLS", n, ours, min(peers), ">= 1.0")

    logging.captureWarnings(True)  # Dask warns of each large graph
    logging.getLogger("py.warnings").setLevel(logging.ERROR)
    workers = LocalCluster(
        n_workers=2, threads_per_worker=1, security=True, host="127.0.0.1", dashboard_address=None
    )
    with services(2, "--threads", 1) as addresses, workers, Client(workers) as client:  # noqa: SIM117
        with Cluster(addresses, min_nodes=2) as cluster:
            for n in 4096, 4099:
                measure(n)


def first_use() -> None:
    """From a new process with empty caches to the first product."""
    script = "import master, numpy; a = numpy.ones((256, 256), 'f4'); "
    script += "master.Cluster.local().matmul(a, a)"
    with tempfile.TemporaryDirectory() as cache:
        started = time.perf_counter()
        environment = {**os.environ, "XDG_CACHE_HOME": cache}
        subprocess.run([sys.executable, "-c", script], env=environment, check=True)
        seconds = time.perf_counter() - started
    report("first product, with tuning (s)", f"{seconds:.1f} s", "", seconds, "<= 15")
