"""Real services that tests may kill, freeze and cut off, and kernels whose results they know."""

import contextlib
import signal

import numpy as np
import psutil
from services import Service, wait_until

from master import Cluster
from master.runtime.executor import BoundGraph
from node import wire

SOURCE = """
kernel void stir(global uint *x, uint turns) {
    uint value = x[get_global_id(0)];
    for (uint turn = 0; turn < turns; turn++) value = value * value + 12345;
    x[get_global_id(0)] = x[get_global_id(0)] * 5 + 1 + (value == 7 && turns == ~0u);
}
kernel void spread(global uint *to, global const uint *from) {
    int i = get_global_id(0) + 1;
    to[i] = from[i - 1] * 3 + from[i] + from[i + 1] * 7 + 1;
}
kernel void swap(global uint *a, global uint *b) {
    uint old = a[get_global_id(0)];
    a[get_global_id(0)] = b[get_global_id(0)] + 1;
    b[get_global_id(0)] += old;
}
kernel void draw(global uint *x, global uint *seen, global uint *next) {
    x[get_global_id(0)] = seen[get_global_id(0)] += atomic_inc(next);
}
kernel void spin(global uint *x) {
    for (uint n = 1; n; n = n * n * 2 + 1) x[get_global_id(0)] += n != 2;
}
kernel void crash(global uint *x, global const uint *y, int far) {
    x[(long)far << 30] = y[0];
}
"""


def numbers(count, seed=0):
    return np.random.default_rng(seed).integers(1 << 32, size=count, dtype=np.uint32)


def spread(to, values):
    to[1:-1] = values[:-2] * 3 + values[1:-1] + values[2:] * 7 + 1


class Farm:
    """Services n0, n1 and so on. One that was killed can come back at its address."""

    def __init__(self, stack, count):
        self._stack = stack
        self.services = [self._start(number, 0) for number in range(count)]
        self._ports = [service.port for service in self.services]

    def connect(self, count=None, **options):
        self.heal()
        addresses = [service.address for service in self.services[:count]]
        return Cluster(addresses, min_nodes=len(addresses), **{"split": "always", **options})

    def kill(self, number):
        self.services[number].process.kill()
        self.services[number].process.wait()

    def freeze(self, number):
        self.services[number].process.send_signal(signal.SIGSTOP)

    def kill_workers(self, number):
        with contextlib.suppress(psutil.NoSuchProcess):
            for worker in self.services[number].workers:
                worker.kill()

    def heal(self):
        for number, service in enumerate(self.services):
            service.process.send_signal(signal.SIGCONT)
            if service.process.poll() is not None:
                self.services[number] = self._start(number, self._ports[number])

    def _start(self, number, port):
        options = "--name", f"n{number}", "--threads", 1, "--port", port
        return self._stack.enter_context(Service(*options))


def cut(cluster, *names):
    """Drops the connections. The nodes forget this master, which soon dials them again."""

    async def close(_):
        for link in {device.link for device in cluster._context.fleet.devices}:
            if link.name in names:
                link.close("the test cut it off")

    cluster._context.engine.call(close)


def kill_worker_during(monkeypatch, service, is_chosen):
    """Kills the worker while it holds each run for which `is_chosen(device, commands)` is true.

    Returns a list that gains those runs' outcomes.
    """
    run, struck = BoundGraph.run, []

    def signal_workers(number):
        for worker in service.workers:
            worker.send_signal(number)

    def run_and_kill(graph, *arguments):
        parts = zip(graph._members, map(commands_of, graph._parts))
        chosen = [device for device, commands in parts if commands and is_chosen(device, commands)]
        if not chosen:
            return run(graph, *arguments)
        signal_workers(signal.SIGSTOP)  # so that the run cannot end first
        struck.append(run(graph, *arguments))
        # The node answers this only once it has taken the run.
        chosen[0].link.ask(wire.STATUS).when_done(lambda: signal_workers(signal.SIGKILL))
        return struck[-1]

    monkeypatch.setattr(BoundGraph, "run", run_and_kill)
    return struck


def commands_of(part):
    """The commands in one device's part of a graph, as its worker gets them."""
    stages = (step for step in wire.unpack(part.steps) if step[1] == wire.STAGE)
    return [command for stage in stages for command in wire.unpack(stage[-1])]


def wait_for_a_busy_worker(service):
    def seconds():
        return sum(worker.cpu_times().user for worker in service.workers)

    before = seconds()
    wait_until(lambda: seconds() > before + 0.2)
