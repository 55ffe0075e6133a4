"""Runs the product's own jobs on a simulated cluster."""

import asyncio
import struct
import time
from typing import NamedTuple

import numpy as np

from master.nn.forward import ForwardJob, ForwardMemo
from master.nn.graph.network import LoweredNode
from master.ops.builtin import Tuned
from master.ops.product import Operand, ProductJob
from master.plan.tasks import Launch, Port, PortedLaunches, Read, Source
from master.runtime.execute.job import Restrictions
from master.runtime.execute.scheduler import Scheduler
from master.runtime.tally import Tally

from .clock import simulate
from .machines import FLOAT, VARIANT, SimulatedCluster
from .workspace import Array, Workspace


class Work(NamedTuple):
    """A job, and what its bound follows from."""

    job: object
    operations: float
    inputs: list
    result: Array

    def bound(self, cluster):
        """The least seconds, as docs/lab.md defines them."""
        moved = max(sum(array.nbytes for array in self.inputs), self.result.nbytes)
        computing = self.operations / sum(node.flops for node in cluster.nodes)
        return max(computing, moved / cluster.settings.bytes_per_second)


class Timing(NamedTuple):
    seconds: float
    bound: float
    tally: Tally
    cluster: SimulatedCluster


async def tuned_for(node):
    return node.__dict__.setdefault("tuned", Tuned(VARIANT, node.flops))


def product(n):
    a, b, c = (Array(4 * n * n) for _ in "abc")
    operands = (Operand(each, 1, n, n, False, np.zeros(1, int)) for each in (a, b))
    return Work(ProductJob(*operands, c, FLOAT, tuned_for), 2 * n**3, [a, b], c)


class ResNet50:
    """Has that network's work and sizes, as one launch. Its weights are on the nodes already."""

    OPERATIONS = 8.2e9
    scales, working_bytes = True, 12_000_000

    def __init__(self):
        self.port_bytes = [4 * 3 * 224 * 224, 4 * 1000]
        self.weights = {Array(102_000_000, is_placed=True)}

    def work(self, form):
        return self.OPERATIONS

    def lowered(self, form, samples):
        ports = (Port(n, samples * size) for n, size in enumerate(self.port_bytes))
        weights = (Read(each, each.whole) for each in self.weights)
        arguments = *ports, *weights, struct.pack("d", samples * self.OPERATIONS)
        launch = Launch(Source(""), "forward", (1,), (1,), arguments)
        return [LoweredNode([launch], samples * self.OPERATIONS, ())]

    def whole(self, form, samples):
        return PortedLaunches(self.lowered(form, samples)[0].launches)


def resnet(images):
    network = ResNet50()
    x, y = (Array(images * size) for size in network.port_bytes)
    job = ForwardJob(network, images, ([x], [y]), FLOAT, tuned_for, False, ForwardMemo())
    return Work(job, images * network.OPERATIONS, [x], y)


async def run(cluster, work, counts_planning=False):
    """Plans and runs the job until it is done. Planning takes its real CPU time if it counts."""
    tally, started = Tally(), time.monotonic()

    def note_failure(node, error, task):
        tally.retries += 1

    while True:
        while not (nodes := cluster.usable()):
            await asyncio.sleep(0.1)
        before = time.thread_time()
        assignment = await work.job.plan(nodes, Restrictions())
        await cluster.master.spend(counts_planning * (time.thread_time() - before))
        scheduler = Scheduler(work.job, assignment, tally, False, Workspace, note_failure)
        if await scheduler.run(cluster.usable, set(nodes)):
            assert work.result.is_delivered_once()
            return Timing(time.monotonic() - started, work.bound(cluster), tally, cluster)
        work.result.deliveries.clear()


def timed(work, count, settings, counts_planning=False):
    """Runs the job on a new cluster of `count` nodes, whose links have been measured."""

    async def main():
        cluster = SimulatedCluster(count, settings)
        await cluster.warm_up()
        return await run(cluster, work, counts_planning)

    return simulate(main)
