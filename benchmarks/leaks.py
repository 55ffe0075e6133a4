"""What the master and the nodes hold, before and after long use."""

from __future__ import annotations

import ctypes
import gc
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import psutil
from lab import Lab
from measure import report
from services import wait_until

from master import Cluster

LAUNCHES, CONNECTS = 10_000, 200
_SOURCE = "kernel void bump(global int *x) { x[get_global_id(0)] += 1; }"
_SIZES = 64, 1000, 20_000  # the largest goes by the data connections
_FLAT_MEGABYTES = 2


class Holdings(NamedTuple):
    megabytes: float
    threads: int
    descriptors: int

    @classmethod
    def of(cls, processes: list[psutil.Process]) -> Holdings:
        return cls(
            sum(each.memory_info().rss for each in processes) / 1e6,
            sum(each.num_threads() for each in processes),
            sum(each.num_fds() for each in processes),
        )

    def __str__(self) -> str:
        return "{:.1f} MB, {} threads, {} descriptors".format(*self)


def launch(cluster: Cluster, count: int) -> None:
    """Half block, on NumPy arrays. Half are queued, on cluster arrays that come and go."""
    bump = cluster.program(_SOURCE).bump
    for turn in range(count // 10):
        values = np.zeros(_SIZES[turn % len(_SIZES)], np.int32)
        for _ in range(5):
            bump(values.shape, None, values)
        resident = cluster.array(values)
        for _ in range(5):
            bump(values.shape, None, resident)
        assert (resident.get() == 10).all()


def connect(lab: Lab, count: int) -> None:
    """Each finds the nodes by zeroconf, and runs kernels on one of them."""

    def visit(turn: int) -> None:
        with lab.master.machine.call(lambda: Cluster(min_nodes=len(lab.nodes))) as cluster:
            launch(cluster.on(cluster.nodes[turn % len(lab.nodes)]), 10)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(visit, range(count)))


def compare(lab: Lab, work: str, use: Callable[[int], None], count: int) -> None:
    def holdings() -> list[Holdings]:
        time.sleep(1.5)
        gc.collect()
        # glibc keeps freed pages for each thread, which moves the figure by megabytes either way.
        getattr(ctypes.CDLL(None), "malloc_trim", bool)(0)
        nodes = [process for node in lab.nodes for process in node.processes]
        return [Holdings.of([psutil.Process()]), Holdings.of(nodes)]

    use(count // 5)  # pools and caches fill
    earlier = holdings()
    use(count)
    for side, before, after in zip(("the master", "the nodes"), earlier, holdings()):
        title = f"emulated: {count:,} {work}, {side}:"
        megabytes, threads, descriptors = np.subtract(after, before)
        sides = f"after: {after}", f"before: {before}"
        report(f"{title} more MB", *sides, megabytes, f"<= {_FLAT_MEGABYTES}")
        report(f"{title} more threads or descriptors", "", "", max(threads, descriptors), "<= 0")


def long_use() -> None:
    with Lab(2, "1gbit") as lab:
        with lab.cluster(split="always") as cluster:
            compare(lab, "launches", lambda count: launch(cluster, count), LAUNCHES)
        wait_until(lambda: all(len(node.processes) == 1 for node in lab.nodes))
        with lab.as_master():
            compare(lab, "connects", lambda count: connect(lab, count), CONNECTS)
