"""Users' kernels, split: the bytes that cross the network."""

from __future__ import annotations

import contextlib
import functools
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil
from measure import ROUNDS, report, services

from proof.plain import plain_driver

SOURCE = """
kernel void combine(global const float *a, global const float *b, global float *c, int n)
{
    const int i = get_global_id(0);
    if (i < n) c[i] = 2 * a[i] + b[i];
}

kernel void diffuse(global const float *u, global float *v, int n)
{
    const int x = get_global_id(0), y = get_global_id(1), i = y * n + x;
    if (x == 0 || y == 0 || x == n - 1 || y == n - 1)
        v[i] = u[i];
    else
        v[i] = 0.2f * (u[i] + u[i - 1] + u[i + 1] + u[i - n] + u[i + n]);
}
"""
SERVICES, STEPS = 3, 20
TRAFFIC_SIZE = 2048


def diffused(u: np.ndarray, steps: int = 1) -> np.ndarray:
    u = u.copy()
    for _ in range(steps):
        inner = u[1:-1, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] + u[:-2, 1:-1] + u[2:, 1:-1]
        u[1:-1, 1:-1] = np.float32(0.2) * inner
    return u


class Plate:
    """A resident stencil."""

    def __init__(self, cluster: Any, values: np.ndarray) -> None:
        self.diffuse = cluster.program(SOURCE).diffuse
        self.now, self.spare = cluster.array(values), cluster.zeros(values.shape, values.dtype)
        self.cluster = cluster

    def advance(self, steps: int) -> None:
        for _ in range(steps):
            self.diffuse(self.now.shape, None, self.now, self.spare, len(self.now))
            self.now, self.spare = self.spare, self.now
        self.cluster.finish()


def in_a_network_of_its_own(script: str, *arguments: str) -> None:
    """Runs a script where loopback carries nothing else, and pyopencl finds the plain driver.

    Packets are of Ethernet's size, so that headers and acknowledgements count as they would there.
    """
    inside = 'ip link set lo mtu 1500 gso_max_segs 1 up && exec "$@"'
    command = ["unshare", "-rn", "sh", "-c", inside, "sh", sys.executable, script, *arguments]
    subprocess.run(command, env={**os.environ, **plain_driver().environment}, check=True)


def loopback_bytes() -> int:
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


def traffic() -> None:
    in_a_network_of_its_own(__file__)


def count_traffic() -> None:
    from master import Cluster

    def carried(work: Callable[[], object]) -> float:
        """The mean, so that an occasional large move counts."""
        work(), work()
        before = loopback_bytes()
        for _ in range(ROUNDS):
            work()
            assert len(cluster.last_run.work) == SERVICES, cluster.last_run
        return (loopback_bytes() - before) / ROUNDS

    def combine() -> None:
        a, b, c = random.random((3, n * n), np.float32)
        program.combine(c.shape, None, a, b, c, n * n)
        np.testing.assert_allclose(c, 2 * a + b, rtol=1e-6)

    def diffuse() -> None:
        u, v = random.random((2, n, n), np.float32)
        program.diffuse(u.shape, None, u, v, n)
        np.testing.assert_allclose(v, diffused(u), rtol=1e-6)

    n, random = TRAFFIC_SIZE, np.random.default_rng(0)
    start = random.random((n, n), np.float32)
    with contextlib.ExitStack() as stack:
        addresses = stack.enter_context(services(SERVICES, "--threads", 1))
        cluster = stack.enter_context(Cluster(addresses, min_nodes=SERVICES, split="always"))
        program = cluster.program(SOURCE)
        for name, work, arrays in ("element-wise", combine, 3), ("stencil", diffuse, 2):
            ours, least = carried(work), arrays * start.nbytes
            title = f"{name}, NumPy arrays, {SERVICES} services: bytes over inputs plus outputs"
            report(title, f"{ours / 1e6:.1f} MB", f"{least / 1e6:.1f} MB", ours / least, "<= 1.15")
        plate = Plate(cluster, start)
        ours = carried(functools.partial(plate.advance, STEPS)) / STEPS
        np.testing.assert_allclose(plate.now.get(), diffused(start, (ROUNDS + 2) * STEPS), 1e-4)
    title = f"a step of a resident {n}² stencil, {SERVICES} services: bytes, in % of one array"
    sizes = f"{ours / 1e3:.0f} kB", f"{start.nbytes / 1e6:.1f} MB"
    report(title, *sizes, 100 * ours / start.nbytes, "<= 5")


if __name__ == "__main__":
    count_traffic()
