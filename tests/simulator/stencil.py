"""A queued stencil on cluster arrays, whose steps repeat a graph that the nodes keep."""

import asyncio
import time
from collections import deque
from typing import NamedTuple

from master.net.outcome import Outcome, together
from master.runtime.device import _SECONDS_AHEAD

from .clock import simulate
from .machines import SimulatedCluster


class Step(NamedTuple):
    """What one step takes. Times are in seconds."""

    kernels: list  # of each node
    halos: dict  # bytes, by sender and receiver
    master: float  # for each node: its message, its answer, and a share of planning
    node: float  # a node's own work between two kernels


def seconds_a_step(step, settings, steps=100):
    """From the first call to the last answer. A node ends a kernel, trades halos, and launches."""

    async def main():
        cluster = SimulatedCluster(len(step.kernels), settings)
        nodes, latency = cluster.nodes, settings.latency
        queued = [Outcome() for _ in range(steps)]
        ended = [[Outcome() for _ in nodes] for _ in range(steps)]
        arrived = [{pair: Outcome() for pair in step.halos} for _ in range(steps)]

        async def queue_all():
            backlog = deque()
            for number in range(steps):
                if len(backlog) * max(step.kernels) > _SECONDS_AHEAD:
                    for _ in range(len(backlog) // 2 + 1):
                        await together(each.settled() for each in backlog.popleft())
                await cluster.master.spend(step.master * len(nodes))
                cluster.after(latency, queued[number].settle)
                backlog.append(ended[number])
            await together(each.settled() for each in ended[-1])

        async def trade(number, pair, own):
            if pair[0] == own:
                sender, receiver = (nodes[each] for each in pair)
                await cluster.network.carry(sender.sending, receiver.receiving, step.halos[pair])
                arrived[number][pair].settle()
            await arrived[number][pair].settled()

        async def run_all(own):
            for number in range(steps):
                await queued[number].settled()
                await asyncio.sleep(step.node)
                await together(trade(number, pair, own) for pair in step.halos if own in pair)
                noise = cluster.random.lognormvariate(0, settings.jitter)
                await asyncio.sleep(noise * step.kernels[own])
                cluster.after(latency, ended[number][own].settle)

        await together([queue_all(), *map(run_all, range(len(nodes)))])
        return time.monotonic() / steps

    return simulate(main)
