"""float32 products, beside NumPy and Dask."""

from __future__ import annotations

import functools
import logging
import os
import subprocess
import sys
import tempfile
import time
from typing import Any

import numpy as np
from comparison import Comparison, comparison
from contender import RESOURCES, Configurations, Setup, Work, local_cluster, only, tls_cluster
from measure import IS_TINY, report


def operands(n: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(n)
    return random.standard_normal((n, n), np.float32), random.standard_normal((n, n), np.float32)


def on_cluster_arrays(a: np.ndarray, b: np.ndarray) -> Configurations:
    cluster = local_cluster()
    left, right = cluster.array(a), cluster.array(b)
    return only(Work(lambda: (left @ right, cluster.finish()), lambda result: result[0].get()))


def on_a_local_node(a: np.ndarray, b: np.ndarray) -> Configurations:
    return only(Work(functools.partial(local_cluster().matmul, a, b)))


def on_two_services(a: np.ndarray, b: np.ndarray) -> Configurations:
    return only(Work(functools.partial(tls_cluster(2).matmul, a, b)))


def in_numpy(a: np.ndarray, b: np.ndarray) -> Configurations:
    from threadpoolctl import threadpool_limits

    def with_threads(threads: int) -> Work:
        threadpool_limits(threads)
        return Work(lambda: a @ b)

    return {"": with_threads}


@functools.cache
def dask_client() -> Any:
    from distributed import Client, LocalCluster

    logging.captureWarnings(True)  # Dask warns of each large graph
    logging.getLogger("py.warnings").setLevel(logging.ERROR)
    workers = LocalCluster(
        n_workers=2, threads_per_worker=1, security=True, host="127.0.0.1", dashboard_address=None
    )
    return RESOURCES.enter_context(Client(RESOURCES.enter_context(workers)))


def in_dask(a: np.ndarray, b: np.ndarray) -> Configurations:
    import dask.array

    def by_rows(cuts: int) -> np.ndarray:
        rows = client.scatter(np.array_split(a, cuts), direct=True, hash=False)
        whole = client.scatter(b, broadcast=True, direct=True, hash=False)
        products = [client.submit(np.matmul, part, whole) for part in rows]
        return np.concatenate(client.gather(products, direct=True))

    def by_array() -> np.ndarray:
        half = -(len(a) // -2)
        left = dask.array.from_array(a, (half, -1), name=False)
        return (left @ dask.array.from_array(b, (-1, half), name=False)).compute()

    client = dask_client()
    return {
        "2 bands of rows": lambda _: Work(lambda: by_rows(2)),
        "8 bands of rows": lambda _: Work(lambda: by_rows(8)),
        "`dask.array`": lambda _: Work(by_array),
    }


def compare(sides: Comparison, ours: Setup, peer: Setup, n: int, target: str) -> None:
    n = n // 32 if IS_TINY else n
    outcome = sides.measure(ours, peer, *operands(n))
    np.testing.assert_allclose(*outcome.results, atol=0.01)
    outcome.show(f"n={n}", lambda seconds: f"{2 * n**3 / seconds / 1e9:.0f} GFLOP/s", target)


def resident() -> None:
    with comparison("numpy") as sides:
        for n in 1024, 1021, 2048, 2039, 4096, 4099:
            compare(sides, on_cluster_arrays, in_numpy, n, ">= 1.0" if n > 2000 else ">= 0.9")


def local() -> None:
    with comparison("numpy") as sides:
        for n in 4096, 4099:
            compare(sides, on_a_local_node, in_numpy, n, ">= 0.8")


def against_dask() -> None:
    with comparison("distributed", "numpy", threads=[1]) as sides:
        for n in 4096, 4099:
            compare(sides, on_two_services, in_dask, n, ">= 1.0")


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
