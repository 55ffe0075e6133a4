"""The footprint analysis: how close it comes to the truth, and how long it takes."""

from __future__ import annotations

import contextlib
import multiprocessing
import statistics
import time

import numpy as np
from measure import ROUNDS, report, services  # which makes the tests' modules importable
from pyopencl import LocalMemory

from master import Cluster

SIZE, LOCAL, SERVICES = 128, (32, 4, 2), 3


def tightness() -> None:
    from footprints import footprints
    from tracing import Tracer, excess, unsound
    from typical_kernels import LAUNCHES

    ratios = []
    with contextlib.closing(Tracer()) as tracer:
        for name, it in LAUNCHES.items():
            launch = it.source, name, it.size, it.local, it.arguments
            trace = tracer.run(*launch, it.offset)
            for block in it.blocks():
                found, truth = footprints(*launch, block, it.offset), trace.of(block)
                assert not unsound(found, truth), (name, block)
                judged = truth.keys() - it.by_data
                ratios += [(excess(found[each], truth[each]), name, each) for each in judged]
    worst, name, buffer = max(ratios)
    title = f"worst footprint of {len(LAUNCHES)} typical kernels, over the bytes really touched"
    report(title, f"`{buffer}` in `{name}`", "", worst, "<= 1.2")


def plan_once(addresses: list[str], source: str) -> float:
    """All that a first launch does before it sends anything, loading libclang included."""
    n, floats = SIZE, np.float32
    groups = [n // each for each in LOCAL]
    shapes = (19, n**3), (19, n**3), n**3, (n * n, 2), (n**3, 4), groups
    arguments = [np.empty(shape, floats) for shape in shapes]
    arguments += [LocalMemory(4 * np.prod(LOCAL)), n, n, n, 0.02, 0]
    with Cluster(addresses, min_nodes=SERVICES, split="always") as cluster:
        program = cluster.program(source)
        started = time.perf_counter()
        plan = program.lattice_boltzmann.explain((n,) * 3, LOCAL, *arguments)
        seconds = time.perf_counter() - started
    sent = plan.bytes_sent.values()
    assert not any(each["dst"] for each in sent), plan
    assert sum(each["src"] for each in sent) < 1.2 * arguments[0].nbytes, plan
    return seconds


def first_analysis() -> None:
    from typical_kernels import LAUNCHES

    source, spawn = LAUNCHES["lattice_boltzmann"].source, multiprocessing.get_context("spawn")
    with services(SERVICES, "--threads", 1) as addresses:
        times = []
        for _ in range(ROUNDS):
            with spawn.Pool(1) as fresh:
                times.append(fresh.apply(plan_once, [addresses, source]))
    seconds, lines = statistics.median(times), len(source.splitlines())
    title = f"a new process's first plan for a {lines}-line kernel, {SERVICES} services (s)"
    report(title, f"{seconds * 1e3:.0f} ms", "", seconds, "<= 0.3")
