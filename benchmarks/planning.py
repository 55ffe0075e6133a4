"""How long the real planners take for 256 simulated nodes, and how many of those they use."""

from __future__ import annotations

import copy
import time
from typing import Any

import numpy as np
from measure import report, services
from splitting import SOURCE

from master import Cluster
from master.net.pipes import SocketPipe
from master.net.speeds import Trunk
from master.ops.builtin import Tuned
from master.ops.gemm import candidates
from master.ops.product import Operand, ProductJob
from master.runtime.device import RemoteDevice
from master.runtime.execute.job import Job, Restrictions
from master.runtime.memory.buffer import Buffer

NODES, RATE, LINK = 256, 3e9, 118e6


def simulated(real: RemoteDevice, number: int, trunk: Trunk) -> RemoteDevice:
    """It has the real one's traits and builds, and a link of its own that carries nothing."""
    device = copy.copy(real)
    device.link, device.name = copy.copy(real.link), f"node{number}/cpu0"
    device.link.pipe = pipe = SocketPipe(None, None)
    pipe.trunk = trunk
    pipe._rate.observe(LINK, 1, time.monotonic())
    return device


def on_master(nbytes: int) -> Buffer:
    return Buffer.borrow(np.empty(nbytes, np.uint8))  # never touched, so it takes no memory


def many_nodes() -> None:
    async def tuned(device: RemoteDevice) -> Tuned:
        return Tuned(candidates(device.traits, np.dtype("f4"))[0], RATE)

    def product(n: int) -> Job:
        a, b = (Operand(on_master(4 * n * n), 1, n, n, False, np.zeros(1, int)) for _ in "ab")
        return ProductJob(a, b, on_master(4 * n * n), np.dtype("f4"), tuned)

    def plan(name: str, job: Job) -> None:
        async def timed(_: Any) -> tuple[float, int]:
            started = time.perf_counter()
            assignment = await job.plan(devices, Restrictions())
            return time.perf_counter() - started, len(assignment.tasks)

        seconds, used = cluster._context.engine.call(timed)
        title = f"planning {name} for {NODES} simulated nodes (s)"
        report(title, f"uses {used}", "", seconds, "<= 1")

    with services(1, "--threads", 1) as addresses, Cluster(addresses, split="always") as cluster:
        n, trunk = 8192, Trunk()
        diffuse = cluster.program(SOURCE).diffuse
        u, v = (cluster.zeros((n, n), np.float32) for _ in "uv")
        diffuse((8, 8), None, *np.zeros((2, 8, 8), np.float32), 8)
        stencil, _ = diffuse._job(((n, n), None, (0, 0)), (u, v, n))
        trunk._rate.observe(LINK, 1, time.monotonic())
        devices = [simulated(cluster._context.fleet.devices[0], k, trunk) for k in range(NODES)]
        for device in devices:  # so that no build is sent
            device.has_built = lambda _: True
        for size in 4096, 16384:
            plan(f"matmul n={size}", product(size))
        plan(f"a resident {n}² stencil", stencil)
