"""Nodes that die, freeze and are cut off: how soon work resumes, and whether answers hold."""

from __future__ import annotations

import contextlib
import faulthandler
import logging
import multiprocessing
import os
import random
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

import numpy as np
from lab import Host, Lab
from measure import report
from services import wait_until

from master import Cluster

SEEDS = range(*map(int, os.environ.get("FAULT_SEEDS", "0:200").split(":")))
_LABS = 4  # side by side, since most of a run is waiting
_HANG_SECONDS = 60

SOURCE = """
kernel void spin(global uint *x, int turns)
{
    uint value = x[0];
    for (int turn = 0; turn < turns; turn++) value = value * value + 12345;
    x[0] = value;
}

kernel void stir(global uint *y, global const uint *x)
{
    const int i = get_global_id(0);
    uint value = y[i];
    for (int turn = 0; turn < 64; turn++) value = value * 1664525 + x[i];
    y[i] = value;
}

kernel void blend(global const uint *u, global uint *v, int n)
{
    const int x = get_global_id(0), y = get_global_id(1), i = y * n + x;
    if (x == 0 || y == 0 || x == n - 1 || y == n - 1)
        v[i] = u[i];
    else
        v[i] = 3 * u[i] + u[i - 1] + u[i + 1] + u[i - n] + u[i + n];
}
"""


def mend(lab: Lab, cluster: Cluster) -> None:
    """Undoes every fault, and waits until all are members."""
    lab.heal()
    for node in lab.nodes:
        lab.reconnect(node)
        lab.thaw(node)
        if not node.processes:
            lab.restart(node, wait=False)
    wait_until(lambda: len(cluster.nodes) == len(lab.nodes), _HANG_SECONDS / 2)


def recovery() -> None:
    """The job is one task, and its node fails while computing it."""

    def cpu_seconds(node: Host) -> float:
        return sum(worker.cpu_times().user for worker in node.processes[1:])

    def measure(fault: Callable[[Host], None]) -> float:
        mend(lab, cluster)
        for node in lab.nodes:
            expected = np.ones(1, np.uint32)
            cluster.on(node.name).program(SOURCE).spin((1,), (1,), expected, turns)
        x, before = np.ones(1, np.uint32), {node: cpu_seconds(node) for node in lab.nodes}
        future = cluster.submit(cluster.program(SOURCE).spin, (1,), (1,), x, turns)
        (victim,) = wait_until(lambda: [n for n in before if cpu_seconds(n) > before[n] + 0.05])
        failed_at = time.perf_counter()
        fault(victim)
        events = future.result(_HANG_SECONDS)._tally.traffic.events
        assert x == expected
        elsewhere = (each for each in events if not each.device.startswith(f"{victim.name}/"))
        return min(each.start for each in elsewhere if each.kind == "compute") - failed_at

    turns = 300_000_000
    with Lab(2, "100mbit") as lab, lab.cluster() as cluster:
        for name, fault in ("killed", lab.kill), ("frozen", lab.freeze), ("cut off", lab.cut):
            seconds = measure(fault)
            title = f"emulated: seconds until the work of a node that is {name} resumes elsewhere"
            report(title, f"{seconds:.2f} s", "", seconds, "<= 5")


# Each job yields, for as long as it is asked, whether its latest result was right.


def stirred(y: np.ndarray, x: np.ndarray) -> np.ndarray:
    for _ in range(64):
        y = y * np.uint32(1664525) + x
    return y


def numpy_products(cluster: Cluster, numbers: np.random.Generator) -> Iterator[bool]:
    while True:
        a, b = numbers.integers(-4, 5, (2, 500, 500)).astype(np.float32)
        yield np.array_equal(cluster.matmul(a, b), a @ b)


def numpy_updates(cluster: Cluster, numbers: np.random.Generator) -> Iterator[bool]:
    stir = cluster.program(SOURCE).stir
    x, y = numbers.integers(1 << 32, size=(2, 1 << 17), dtype=np.uint32)
    while True:
        expected = stirred(y, x)
        stir(y.shape, None, y, x)
        yield np.array_equal(y, expected)


def resident_updates(cluster: Cluster, numbers: np.random.Generator) -> Iterator[bool]:
    stir = cluster.program(SOURCE).stir
    x, expected = numbers.integers(1 << 32, size=(2, 1 << 16), dtype=np.uint32)
    y, resident_x = cluster.array(expected), cluster.array(x)
    while True:
        for _ in range(numbers.integers(1, 8)):
            stir(y.shape, None, y, resident_x if numbers.random() < 0.8 else x)
            expected = stirred(expected, x)
        yield np.array_equal(y.get(), expected)


def resident_stencil(cluster: Cluster, numbers: np.random.Generator) -> Iterator[bool]:
    blend, n = cluster.program(SOURCE).blend, 384
    u = numbers.integers(1 << 32, size=(n, n), dtype=np.uint32)
    now, spare = cluster.array(u), cluster.zeros(u.shape, u.dtype)
    while True:
        for _ in range(numbers.integers(1, 40)):
            blend(u.shape, None, now, spare, n)
            now, spare = spare, now
            around = u[1:-1, :-2] + u[1:-1, 2:] + u[:-2, 1:-1] + u[2:, 1:-1]
            u[1:-1, 1:-1] = 3 * u[1:-1, 1:-1] + around
        yield np.array_equal(now.get(), u)


def resident_products(cluster: Cluster, numbers: np.random.Generator) -> Iterator[bool]:
    """One factor only permutes and negates, so that the products stay exact."""
    n = 400
    turn = (numbers.permutation(np.eye(n)) * numbers.choice([-1, 1], n)).astype(np.float32)
    expected = numbers.integers(-99, 100, (n, n)).astype(np.float32)
    x, resident_turn = cluster.array(expected), cluster.array(turn)
    while True:
        for _ in range(numbers.integers(1, 4)):
            x, expected = x @ resident_turn, expected @ turn
        yield np.array_equal(x.get(), expected)


JOBS = numpy_products, numpy_updates, resident_updates, resident_stencil, resident_products


def schedule(lab: Lab, dice: random.Random) -> list[tuple[float, str, Callable[[], None]]]:
    """Seconds, and what happens then. One node stays up, and within the master's reach."""
    _, *victims = dice.sample(lab.nodes, len(lab.nodes))

    def fault(node: Host) -> tuple[str, Callable[[], None], Callable[[], None]]:
        others, moves = [each for each in lab.nodes if each is not node], dice.random() < 0.5
        return dice.choice(
            [
                ("kill", lambda: lab.kill(node), lambda: lab.restart(node, moves, wait=False)),
                ("freeze", lambda: lab.freeze(node), lambda: lab.thaw(node)),
                ("cut", lambda: lab.cut(node), lambda: lab.reconnect(node)),
                ("part from master", lambda: lab.partition([node], [lab.master]), lab.heal),
                ("part from nodes", lambda: lab.partition([node], others), lab.heal),
            ]
        )

    steps = []
    for node in victims[: dice.randint(1, len(victims))]:
        (name, begin, end), when = fault(node), dice.uniform(0.05, 0.8)
        steps.append((when, f"{name}: {node.name}", begin))
        if dice.random() < 0.4:
            steps.append((when + dice.choice([0.2, 1, 3]) * dice.uniform(1, 1.3), "undo", end))
    return sorted(steps, key=lambda step: step[0])


def run_seed(lab: Lab, cluster: Cluster, seed: int) -> str:
    """Repeats a job until all its faults have happened, and once more."""

    def inflict() -> None:
        started = time.monotonic()
        for when, _, action in steps:
            time.sleep(max(started + when - time.monotonic(), 0))
            action()

    dice = random.Random(seed)
    job, steps = dice.choice(JOBS), schedule(lab, dice)
    verdict, detail = "right", ""
    with ThreadPoolExecutor(1) as thread:
        faults, is_last = thread.submit(inflict), False
        try:
            for is_right in job(cluster, np.random.default_rng(seed)):
                if not is_right:
                    verdict = "wrong"
                if is_last or not is_right:
                    break
                is_last = faults.done()
            cluster.finish()
        except Exception as error:
            verdict, detail = "raised", repr(error)
        faults.result()
    if verdict != "right":
        story = ", ".join(f"{when:.2f} s {name}" for when, name, _ in steps)
        print(f"seed {seed} {verdict}: {job.__name__}; {story}. {detail}", file=sys.stderr)
    return verdict


def serve_seeds(seeds: list[int], split: str, verdicts: Connection) -> None:
    """In a process of its own, so that a hang can be ended."""
    logging.getLogger("clspan").setLevel(logging.ERROR)
    with Lab(3, "100mbit", duty=0.25) as lab, lab.cluster(split=split) as cluster:
        for job in JOBS:
            next(job(cluster, np.random.default_rng()))
        verdicts.send("ready")
        for seed in seeds:
            faulthandler.dump_traceback_later(_HANG_SECONDS - 1)
            mend(lab, cluster)
            verdicts.send(run_seed(lab, cluster, seed))


def watch(number: int) -> Counter[str]:
    """Gives one lab its seeds, and replaces the lab after a run that hangs or goes wrong."""
    seeds, counts = [seed for seed in SEEDS if seed % _LABS == number], Counter[str]()
    spawning = multiprocessing.get_context("spawn")
    while seeds:
        verdicts, theirs = spawning.Pipe(duplex=False)
        split = "always" if number else "auto"
        process = spawning.Process(target=serve_seeds, args=[seeds, split, theirs], daemon=True)
        process.start()
        theirs.close()
        with contextlib.ExitStack() as stack:
            stack.callback(process.join)
            stack.callback(process.kill)
            verdict = verdicts.recv()
            while seeds and verdict in ("ready", "right"):
                seed = seeds.pop(0)
                verdict = verdicts.recv() if verdicts.poll(_HANG_SECONDS) else "hung"
                counts[verdict] += 1
            if verdict == "hung":
                print(f"seed {seed} hung", file=sys.stderr)
    return counts


def seeded_runs() -> None:
    with Lab(1) as lab, lab.cluster() as cluster:  # makes the key and tunes, once
        next(numpy_products(cluster, np.random.default_rng()))
    with ThreadPoolExecutor(_LABS) as threads:
        counts = sum(threads.map(watch, range(_LABS)), Counter[str]())
    summary = ", ".join(f"{counts[each]} {each}" for each in ("right", "wrong", "raised", "hung"))
    title = f"emulated: {len(SEEDS)} runs with kills, freezes and partitions: those not right"
    report(title, summary, "", len(SEEDS) - counts["right"], "<= 0")
