"""What the master and the nodes hold, before and after long use."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import psutil
from lab import Lab
from measure import IS_TINY, judge, print_row, report
from services import Service, wait_until

from master import Cluster

LAUNCHES, CONNECTS = 10_000, 200
MANY_LAUNCHES = int(os.environ.get("LAUNCHES", 10_000 if IS_TINY else 1_000_000))
_SOURCE = """
kernel void bump(global int *x) { x[get_global_id(0)] += 1; }

kernel void mark(global int *x, int t) { x[(t + get_global_id(0)) % 1024] += 1; }

kernel void shift(global const uint *u, global uint *v, uint t)
{
    const int i = get_global_id(0);
    v[i] = i ? u[i - 1] : t;
}
"""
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


def settle() -> None:
    """Lets go of the memory that the master no longer uses."""
    time.sleep(1.5)
    gc.collect()
    # glibc keeps freed pages for each thread, which moves the figure by megabytes either way.
    getattr(ctypes.CDLL(None), "malloc_trim", bool)(0)


def compare(lab: Lab, work: str, use: Callable[[int], None], count: int) -> None:
    def holdings() -> list[Holdings]:
        settle()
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


class Mixture:
    """Launches in thousands, of the kinds that a master or a node might keep something for."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._program = cluster, cluster.program(_SOURCE)
        self._line = [cluster.zeros(4096, np.uint32) for _ in range(3)]
        self._marks = cluster.zeros(1024, np.int32)
        self._thousands = 0

    def launch_thousand(self) -> None:
        """950 stencil steps, 30 with a new index, and 20 on arrays that come and go."""
        line, turn = self._line, self._thousands
        for t in range(950 * turn, 950 * (turn + 1)):
            self._program.shift((4096,), None, line[0], line[1], t)
            line.append(line.pop(0))
        for t in range(30 * turn, 30 * (turn + 1)):
            self._program.mark((64,), None, self._marks, t)
        launch(self._cluster, 20)
        self._thousands += 1

    def check(self) -> None:
        steps = 950 * self._thousands
        assert (self._line[0].get() == np.maximum(steps - 1 - np.arange(4096), 0)).all()
        marked = np.add.outer(np.arange(30 * self._thousands), np.arange(64)) % 1024
        assert (self._marks.get() == np.bincount(marked.ravel(), minlength=1024)).all()


def many_launches() -> None:
    """Measures the memory of the master and of two nodes after each tenth of the launches."""
    with contextlib.ExitStack() as stack:
        nodes = [stack.enter_context(Service("--threads", 1)) for _ in range(2)]
        addresses = [node.address for node in nodes]
        mixture = Mixture(stack.enter_context(Cluster(addresses, min_nodes=2, split="always")))
        tenths = []
        for _ in range(10):
            for _ in range(MANY_LAUNCHES // 10_000):
                mixture.launch_thousand()
            settle()
            groups = {
                "the master": [psutil.Process()],
                "two supervisors": [psutil.Process(node.process.pid) for node in nodes],
                "two workers": [worker for node in nodes for worker in node.workers],
            }
            tenths.append([Holdings.of(group).megabytes for group in groups.values()])
        mixture.check()
    for name, (first, *later) in zip(groups, zip(*tenths)):
        cells = {"process": name, f"after {MANY_LAUNCHES // 10:,} launches": f"{first:.1f} MB"}
        cells |= {f"after {MANY_LAUNCHES:,}": f"{later[-1]:.1f} MB"}
        print_row({**cells, "greatest growth": f"{max(later) - first:.1f} MB"})
        judge(f"{name}: more MB than after a tenth", max(later) - first, f"<= {_FLAT_MEGABYTES}")
