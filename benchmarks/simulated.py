"""Up to 64 simulated nodes, with the costs of a real master and real nodes measured first."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import psutil
from comparison import NOTES
from lab import Lab, bits_per_second
from matmul import operands
from measure import IS_TINY, ROUNDS, judge, print_row, services
from planning import simulated
from resnet import resnet_50
from scaling import GFLOPS, NODES, link_speeds
from scaling import ROUNDS as LAB_ROUNDS

from master import Cluster
from master.net.speeds import Trunk
from master.nn import load_onnx
from master.plan.tasks import Window
from master.runtime.execute.job import Restrictions

from services import Service  # isort: skip  (measure makes these importable)
from simulator import jobs  # isort: skip
from simulator.machines import TCP_SHARE, Settings  # isort: skip
from simulator.stencil import Step, seconds_a_step  # isort: skip

COUNTS = range(2, 5 if IS_TINY else 65)
SHOWN = 2, 4, 8, 16, 32, 64
LINKS = "100mbit", "1gbit"

STEP_SECONDS = 0.01
WIDTH, ROWS = 4096, 1216  # of each node's part: 10 ms of six operations a cell, at 3 GFLOP/s
STENCIL = """
kernel void diffuse(global const float *u, global float *v, int n, int rows)
{
    const int x = get_global_id(0), y = get_global_id(1), i = y * n + x;
    if (x == 0 || y == 0 || x == n - 1 || y == rows - 1)
        v[i] = u[i];
    else
        v[i] = 0.2f * (u[i] + u[i - 1] + u[i + 1] + u[i - n] + u[i + n]);
}
"""


def engine_seconds(cluster: Cluster) -> float:
    """The CPU time so far of the one thread that runs the master's operations."""

    async def read(_: Any) -> float:
        return time.thread_time()

    return float(cluster._context.engine.call(read))


def command_seconds() -> float:
    """The master's time for a batch of kernels or a transfer, in a real product over TLS."""
    a, b = operands(512 if IS_TINY else 1536)
    with services(4, "--threads", 1, "--duty", 0.1) as nodes, Cluster(nodes, min_nodes=4) as c:
        costs = []
        for _ in range(ROUNDS + 1):
            before = engine_seconds(c)
            c.matmul(a, b)
            costs.append((engine_seconds(c) - before) / len(c.last_run._tally.traffic.events))
    seconds = statistics.median(costs[1:])
    NOTES[f"A batch of kernels or a transfer took the master {seconds * 1e6:.0f} µs."] = None
    return seconds


def sweep(name: str, make: Callable[[int], jobs.Work], settings: Settings, target: float) -> None:
    """`make` gives the job for a number of nodes, which also runs with one node more."""
    ratios, slowing, latest = {}, {}, None
    for count in COUNTS:
        work = make(count)
        is_same = latest and latest[0] == work.operations
        timing = latest[1] if is_same else jobs.timed(work, count, settings, True)
        latest = work.operations, jobs.timed(make(count), count + 1, settings, True)
        ratios[count] = timing.seconds / timing.bound
        slowing[count + 1] = latest[1].seconds / timing.seconds
    title = f"simulated: {name}, {settings.bits_per_second / 1e6:.0f} Mbit"
    worst, slowest = (max(each, key=each.__getitem__) for each in (ratios, slowing))
    cells = {f"{count} nodes": f"{ratios[count]:.2f}" for count in SHOWN if count in ratios}
    cells["worst"] = f"{ratios[worst]:.2f} on {worst}"
    cells["over the target on"] = ", ".join(str(n) for n in ratios if ratios[n] > target) or "none"
    cells["most added by a node"] = f"{slowing[slowest] - 1:+.1%}, by node {slowest}"
    print_row({"time over the bound": title, **cells})
    judge(title, ratios[worst], f"<= {target}")
    judge(f"{title}, with another node", slowing[slowest], "<= 1.03")


def matmul() -> None:
    command = command_seconds()
    for link in LINKS:
        settings = Settings(bits_per_second(link), command=command)
        sweep("matmul n=4096", lambda _: jobs.product(4096), settings, 1.35)


def resnet() -> None:
    command = command_seconds()
    for link in LINKS:
        settings = Settings(bits_per_second(link), command=command)
        sweep("ResNet-50, 16 images a node", lambda n: jobs.resnet(16 * n), settings, 1.15)


def real_steps(count: int, duty: float, steps: int) -> np.ndarray:
    """Runs a stencil of a few full-length rows over TLS. Returns four times, each for one step:

    its longest kernel, the master's CPU time, and beyond the kernel, both the time that passed and
    the CPU time of a node that has two neighbours.
    """

    def clocks() -> np.ndarray:
        node = [psutil.Process(started[1].process.pid), *started[1].workers]
        theirs = (time.clock_gettime(~each.pid << 3 | 2) for each in node)  # Linux's CPU clocks
        return np.array([time.process_time(), time.perf_counter(), sum(theirs)])

    with contextlib.ExitStack() as stack:
        options = (("--name", f"n{n}", "--threads", 1, "--duty", duty) for n in range(count))
        started = [stack.enter_context(Service(*each)) for each in options]
        addresses = [service.address for service in started]
        cluster = stack.enter_context(Cluster(addresses, min_nodes=count, split="always"))
        kernel, rows, found = cluster.program(STENCIL).diffuse, 8 * count, []
        u, v = (cluster.zeros((rows, WIDTH), np.float32) for _ in "uv")
        for _ in range(ROUNDS + 1):
            before, runs = clocks(), []
            for _ in range(steps):
                runs.append(kernel((WIDTH, rows), (256, 1), u, v, WIDTH, rows))
                u, v = v, u
            cluster.finish()
            master, elapsed, node = (clocks() - before) / steps
            longest = statistics.mean(run.kernel_seconds for run in runs)
            own = statistics.mean(run._tally.busy["n1/cpu0"] for run in runs)
            found.append((longest, master, elapsed - longest, node - own * duty))
        return np.median(found[1:], axis=0)


def step_costs() -> tuple[float, float]:
    """The master's seconds for each node in a step, and a node's between two of its kernels.

    Devices are slowed until a step is about as long as the simulated one, so that no more messages
    travel together than would there. Both measures of a node overstate: the time that passed counts
    waits for a shared core, and its CPU time counts what it does during a kernel.
    """
    steps, count = (20, 3) if IS_TINY else (200, 8)
    duty = min(0.1 * real_steps(3, 0.1, 50)[0] / STEP_SECONDS, 0.5)
    kernel, _, elapsed, cpu = real_steps(3, duty, steps)
    master = real_steps(count, duty, steps)[1] / count
    NOTES[
        f"In real steps of {kernel * 1e3:.0f} ms, the master took {master * 1e6:.0f} µs for each "
        f"node. Between kernels {elapsed * 1e6:.0f} µs passed, and a node used {cpu * 1e6:.0f} µs "
        "of CPU time; the lesser counts."
    ] = None
    return master, min(elapsed, cpu)


def planned_step(cluster: Cluster, count: int) -> tuple[list[float], dict[tuple[int, int], int]]:
    """Each node's seconds, and the halos' bytes, as the real planner divides the stencil."""

    async def plan(_: Any) -> Any:
        assignment = await job.plan(devices, Restrictions())
        for device, (task,) in assignment.tasks.items():
            job.observe(device, task.work, STEP_SECONDS * task.work / (WIDTH * ROWS))
        return assignment

    def windows(device: Any, own: list[Any]) -> list[Window]:
        launches = (each for task in own for (each,) in task.steps(device.traits))
        return [each for launch in launches for each in launch.arguments if type(each) is Window]

    rows, kernel, trunk = count * ROWS, cluster.program(STENCIL).diffuse, Trunk()
    kernel((256, 8), (256, 1), *np.zeros((2, 8, 256), np.float32), 256, 8)
    u, v = (cluster.zeros((rows, WIDTH), np.float32) for _ in "uv")
    job, _ = kernel._job(((WIDTH, rows), (256, 1), (0, 0)), (u, v, WIDTH, rows))
    devices = [simulated(cluster._context.fleet.devices[0], n, trunk) for n in range(count)]
    for device in devices:  # so that no build is sent
        device.has_built = lambda _: True
    for _ in range(20):  # the first plans go by a guessed rate, and allow for building
        assignment = cluster._context.engine.call(plan)
    assert assignment.may_update_in_place
    shares = list(assignment.tasks.values())
    frames = [[window.frame for window in windows(*each)] for each in assignment.tasks.items()]
    halos = {
        (sender, receiver): (written.writes & read.needs).nbytes
        for sender, (_, written) in enumerate(frames)
        for receiver, (read, _) in enumerate(frames)
        if sender != receiver and written.writes & read.needs
    }
    return [STEP_SECONDS * own[0].work / (WIDTH * ROWS) for own in shares], halos


def stencil() -> None:
    master, node = step_costs()
    with services(1, "--threads", 1) as addresses, Cluster(addresses) as cluster:
        for count in SHOWN[:2] if IS_TINY else SHOWN:
            kernels, halos = planned_step(cluster, count)
            seconds = seconds_a_step(Step(kernels, halos, master, node), Settings())
            title = f"simulated: a stencil of {WIDTH} x {ROWS} on each of {count} nodes, 1 Gbit"
            cells = {"nodes used": str(len(kernels)), "a step": f"{seconds * 1e3:.2f} ms"}
            print_row({"work": title, **cells, "efficiency": f"{STEP_SECONDS / seconds:.3f}"})
            if count == 32:
                judge(title, STEP_SECONDS / seconds, ">= 0.9")


def against_the_lab() -> None:
    """Times a product and a network in the lab, and simulates both with the rates seen there.

    The simulated devices are as fast as the lab's were in the same jobs, so this tests the model of
    links, relays and the master, and not how steady the lab's devices are.
    """

    def compare(name: str, call: Callable[[], object], make: Callable[[], jobs.Work]) -> None:
        times, rates = [], []
        for _ in range(LAB_ROUNDS + 1):
            started = time.perf_counter()
            call()
            times.append(time.perf_counter() - started)
            rates.append(make().operations / sum(cluster.last_run._tally.busy.values()))
        seconds, rate = statistics.median(times[1:]), statistics.median(rates[1:])
        # Packing and launching are in the rate. The lab's links have no delay of their own.
        settings = Settings(bits, 0.00005, rate, command, launch=0, packing=0)
        predicted = jobs.timed(make(), NODES, settings, True).seconds
        title = f"{name}, {NODES} nodes of {rate / 1e9:.1f} GFLOP/s, {link}"
        cells = {"emulated": f"{seconds:.2f} s", "simulated": f"{predicted:.2f} s"}
        print_row({"work": title, **cells, "error": f"{predicted / seconds - 1:+.1%}"})
        judge(f"the simulator's error for {title}", abs(predicted / seconds - 1), "<= 0.15")

    command, n = command_seconds(), 1024 if IS_TINY else 4096
    a, b = operands(n)
    with resnet_50() as (path, images), Lab(NODES, "1gbit", gflops=GFLOPS) as lab:
        images = images[: 4 * NODES]
        for link in reversed(LINKS):
            for host in lab.master, *lab.nodes:
                lab.shape(host.machine, bits_per_second(link))
            bits = 8 * link_speeds(lab)[0] / TCP_SHARE
            with lab.cluster() as cluster:
                compare(f"matmul n={n}", partial(cluster.matmul, a, b), partial(jobs.product, n))
                if link == "100mbit":
                    predict = partial(load_onnx(path, cluster).predict, images)
                    name = f"ResNet-50 on {len(images)} images"
                    compare(name, predict, partial(jobs.resnet, len(images)))
