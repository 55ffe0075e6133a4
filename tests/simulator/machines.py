"""Simulated nodes of one device each, the master that they are linked to, and their faults."""

from __future__ import annotations

import asyncio
import random
import time
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from master.net.link import NodeLost
from master.net.outcome import Outcome, together
from master.net.pipes import SocketPipe
from master.net.speeds import Trunk
from master.ops.gemm import candidates
from master.plan.hardware import Traits
from node.wire import DOWNLOAD, UPLOAD

from .clock import Processor
from .network import Network, Port

TCP_SHARE = 1448 / 1514  # of an Ethernet frame, the part that is data
MEMORY = 4 << 30
CPU = Traits(
    *("simulated", "one core", "1", "cpu", 1, 1500, MEMORY, 1 << 20, MEMORY, 4096, (4096,) * 3),
    *(8, 64, (), True),
)
FLOAT = np.dtype("f4")
VARIANT = candidates(CPU, FLOAT)[0]


@dataclass(frozen=True)
class Settings:
    """Times are in seconds. The benchmarks measure the costs that default to round figures."""

    bits_per_second: float = 1e9
    latency: float = 0.0002  # one way
    flops: float = 3e9
    command: float = 0.0007  # of the master's time, for each batch of kernels and each transfer
    launch: float = 0.0001  # of a device's time, for each batch of kernels
    packing: float = 32  # operations' worth of time, for each element that is packed
    jitter: float = 0.0  # the spread of the logarithm of a kernel's time
    seed: int = 0

    @property
    def bytes_per_second(self):
        return self.bits_per_second / 8 * TCP_SHARE


class Memory:
    """Never runs out."""

    capacity, page = MEMORY, 4096

    async def reserve(self, nbytes):
        pass

    def unreserve(self, nbytes):
        pass


class Batch(Outcome):
    """Stands for an execution."""

    printed = None

    def cancel(self):
        self.settle(error=NodeLost("cancelled"))


class Node:
    """Has what planners and the scheduler read of a device."""

    traits, memory, lagging = CPU, Memory(), None

    def __init__(self, cluster: SimulatedCluster, number: int, flops: float):
        self.cluster, self.number, self.flops = cluster, number, flops
        self.name = f"n{number}/cpu0"
        self.link = SimpleNamespace(pipe=SocketPipe(None, None), memory=MEMORY)
        self.link.pipe.trunk = cluster.trunk
        self.sending, self.receiving = (Port(cluster.settings.bytes_per_second) for _ in "12")
        self.relays = 0  # chunks that it is passing on now
        self.kernels = []  # the start and the seconds of each batch
        self.lost = Outcome()
        self._awake = asyncio.Event()
        self._awake.set()
        self._turns = {kind: asyncio.Lock() for kind in (UPLOAD, DOWNLOAD, "compute")}

    def __hash__(self):
        return self.number  # so that sets are in the same order in every run

    def kill(self):
        self.lost.settle(error=NodeLost(f"lost node {self.name}"))

    def freeze(self):
        """It answers nothing from now on, and the master does not know."""
        self._awake.clear()

    def thaw(self):
        self._awake.set()

    def slow_down(self, factor):
        self.flops /= factor

    def compute(self, operations):
        """Queues a batch of kernels. The outcome's value starts with the seconds that they took."""
        outcome, cluster = Batch(), self.cluster

        async def run():
            await asyncio.sleep(cluster.settings.latency)
            async with self._turns["compute"]:
                if outcome.done:
                    return None
                await self._awake.wait()
                noise = cluster.random.lognormvariate(0, cluster.settings.jitter)
                seconds = cluster.settings.launch + noise * operations / self.flops
                self.kernels.append((time.monotonic(), seconds))
                await asyncio.sleep(seconds)
            await asyncio.sleep(cluster.settings.latency)
            return seconds

        async def report():
            try:
                outcome.settle((await self.doing(run()),))
            except NodeLost as error:
                outcome.settle(error=error)

        cluster.start(report())
        return outcome

    async def lease(self):
        await self.doing(asyncio.sleep(2 * self.cluster.settings.latency))

    async def transfer(self, kind, nbytes):
        """To or from the master, under the product's own admission to the master's link."""
        cluster, pipe = self.cluster, self.link.pipe
        ports = (cluster.sending, self.receiving), (self.sending, cluster.receiving)

        async def move():
            async with self._turns[kind], cluster.trunk.slot(kind, nbytes, pipe.bytes_per_second):
                with cluster.trunk.carrying(kind, nbytes, pipe._rate):
                    await cluster.master.spend(cluster.settings.command)
                    await self._awake.wait()
                    await cluster.network.carry(*ports[kind == DOWNLOAD], nbytes)
                    await asyncio.sleep(cluster.settings.latency)  # the request, or the answer

        await self.doing(move())

    async def relay_from(self, holder, nbytes):
        async def carry():
            await holder.doing(cluster.network.carry(holder.sending, self.receiving, nbytes))

        cluster = self.cluster
        holder.relays += 1
        try:
            await cluster.master.spend(cluster.settings.command)
            await asyncio.sleep(2 * cluster.settings.latency)  # the request and the answer
            await self.doing(carry())
        finally:
            holder.relays -= 1
            cluster.trunk.relays += 1

    async def doing(self, work):
        """Awaits work that needs this node. It stalls if the node freezes, and fails if it dies."""
        if not self.cluster.has_faults:
            return await work

        async def awake():
            result = await task
            await self._awake.wait()
            return result

        task, ended = asyncio.ensure_future(work), Outcome()
        waiter = asyncio.ensure_future(awake())
        waiter.add_done_callback(lambda _: ended.settle())
        self.lost.when_done(ended.settle)
        try:
            await ended.settled()
            if self.lost.error:
                raise self.lost.error
            return waiter.result()
        finally:
            for each in task, waiter:
                each.cancel()
                each.add_done_callback(lambda each: each.cancelled() or each.exception())


class SimulatedCluster:
    """Made inside a simulation."""

    def __init__(self, count: int, settings: Settings, has_faults: bool = False):
        """Only if it `has_faults` may nodes be killed or frozen. That is slower to simulate."""
        self.settings, self.has_faults = settings, has_faults
        self.random = random.Random(settings.seed)
        self.network, self.master, self.trunk = Network(settings.latency), Processor(), Trunk()
        self.sending, self.receiving = (Port(settings.bytes_per_second) for _ in "12")
        self.nodes: list[Node] = []
        self._running = set()
        for _ in range(count):
            self.add()

    def add(self, flops=None):
        self.nodes.append(Node(self, len(self.nodes), flops or self.settings.flops))
        self.trunk.links = len(self.nodes)

    def usable(self):
        return [
            node
            for node in self.nodes
            if not node.lost.done and (not node.lagging or node.lagging.done)
        ]

    def start(self, work):
        self._running.add(task := asyncio.ensure_future(work))
        task.add_done_callback(self._running.discard)

    def after(self, seconds, event, *arguments):
        asyncio.get_running_loop().call_at(time.monotonic() + seconds, event, *arguments)

    async def warm_up(self):
        """Lets the master measure its links, as its first jobs would."""
        nbytes = 8 << 20
        await self.nodes[0].transfer(UPLOAD, nbytes)
        await together(node.transfer(UPLOAD, nbytes) for node in self.nodes[:4])
        self.sending.carried = self.master.busy_seconds = 0
