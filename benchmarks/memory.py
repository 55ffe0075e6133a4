"""Resident memory: of an idle service, and of a master at its peak."""

from __future__ import annotations

import subprocess
import sys
import time

import psutil
from measure import Service, report, services

from master import Cluster

N = 4096
MASTER = f"""
import sys, numpy, master
random = numpy.random.default_rng(0)
a, b = (random.standard_normal(({N}, {N}), numpy.float32) for _ in range(2))
with master.Cluster(sys.argv[1:], min_nodes=2, split="always") as cluster:
    cluster.matmul(a, b)
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def footprints() -> None:
    with Service() as service:
        with Cluster([service.address]) as cluster:
            cluster.matmul([[1.0]], [[1.0]])
        time.sleep(1)
        tree = [psutil.Process(service.process.pid), *service.workers]
        idle = sum(process.memory_info().rss for process in tree) / 1e6
    report("idle service, after a master has left (MB)", f"{idle:.0f} MB", "", idle, "<= 60")
    with services(2, "--threads", 1) as addresses:
        peak = int(subprocess.check_output([sys.executable, "-c", MASTER, *addresses])) * 1024 / 1e6
    bound = 1.3 * 3 * 4 * N * N / 1e6 + 100
    report(f"master's peak over TCP, n={N} (MB)", f"{peak:.0f} MB", "", peak, f"<= {bound:.0f}")
