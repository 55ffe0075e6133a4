"""The footprint analysis: how close it comes to the truth, and how long it takes."""

from __future__ import annotations

import contextlib
import multiprocessing
import statistics
import time

import numpy as np
from measure import ROUNDS, report  # which makes the tests' modules importable
from pyopencl import LocalMemory

SIZE, LOCAL, PIECES = 128, (32, 4, 2), 4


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


def analyse_once(source: str) -> float:
    """From the text to each piece's footprints, loading libclang on the way."""
    from footprints import footprints

    n, floats = SIZE, np.float32
    groups = [range(n // each) for each in LOCAL]
    shapes = (19, n**3), (19, n**3), n**3, (n * n, 2), (n**3, 4), [len(each) for each in groups]
    arguments = [np.empty(shape, floats) for shape in shapes]
    arguments += [LocalMemory(4 * np.prod(LOCAL)), *np.int32([n, n, n]), floats(0.02), floats(0)]
    layers = len(groups[2]) // PIECES
    blocks = [(*groups[:2], range(k * layers, (k + 1) * layers)) for k in range(PIECES)]
    started = time.perf_counter()
    found = [footprints(source, "lattice_boltzmann", (n,) * 3, LOCAL, arguments, b) for b in blocks]
    seconds = time.perf_counter() - started
    for each in found:
        assert each["dst"].overwrites.nbytes == arguments[1].nbytes // PIECES, each["dst"]
        assert each["src"].reads.nbytes < 1.2 * arguments[0].nbytes / PIECES, each["src"]
    return seconds


def first_analysis() -> None:
    from typical_kernels import LAUNCHES

    source = LAUNCHES["lattice_boltzmann"].source
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh:
        seconds = statistics.median(fresh.apply(analyse_once, [source]) for _ in range(ROUNDS))
    lines = len(source.splitlines())
    title = f"a new process's analysis of a {lines}-line kernel, {SIZE}³ in {PIECES} pieces (s)"
    report(title, f"{seconds * 1e3:.0f} ms", "", seconds, "<= 0.3")
