"""Whether another node ever makes a job slower. It also draws docs/scaling.svg."""

from __future__ import annotations

import contextlib
import functools
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from lab import Lab
from matmul import operands
from measure import report
from scaling import GFLOPS, MANDELBROT, draw, drawn_by_one_device
from splitting import SOURCE

from master import Cluster

COUNTS = 1, 2, 3, 5, 8
PLOT = Path(__file__).resolve().parents[1] / "docs/scaling.svg"
_WARM_UPS = 2
_LEAST_ROUNDS, _MOST_ROUNDS = int(os.environ.get("ROUNDS", "3")), 41
_SECONDS_PER_JOB = 5  # brief jobs get more rounds

# Makes the call to be timed on a cluster; and what that call must return.
Job = tuple[Callable[[Cluster], Callable[[], np.ndarray]], np.ndarray]


def product(n: int) -> Job:
    a, b = operands(n)
    return lambda cluster: functools.partial(cluster.matmul, a, b), a @ b


def picture(width: int) -> Job:
    def prepare(cluster: Cluster) -> Callable[[], np.ndarray]:
        return functools.partial(draw, cluster.program(MANDELBROT).steps, width)

    return prepare, drawn_by_one_device(width)


def element_wise(n: int) -> Job:
    def combine(kernel: Callable[..., object]) -> np.ndarray:
        c = np.zeros_like(a)
        kernel((n,), None, a, b, c, n)
        return c

    a, b = np.random.default_rng(n).random((2, n), np.float32)
    return lambda cluster: functools.partial(combine, cluster.program(SOURCE).combine), 2 * a + b


JOBS: dict[str, Callable[[], Job]] = {
    "element-wise, 64": lambda: element_wise(64),
    "element-wise, 131,072": lambda: element_wise(1 << 17),
    "matmul n=64": lambda: product(64),
    "matmul n=384": lambda: product(384),
    "matmul n=1280": lambda: product(1280),
    "Mandelbrot 48 wide": lambda: picture(48),
    "Mandelbrot 384 wide": lambda: picture(384),
}


def warm_medians(clusters: list[Cluster], job: Job) -> list[float]:
    """The clusters take turns, so that all meet the same noise."""

    def timed(call: Callable[[], np.ndarray]) -> float:
        started = time.perf_counter()
        result = call()
        seconds = time.perf_counter() - started
        assert abs(result - expected).max() < 0.01
        return seconds

    prepare, expected = job
    calls = [prepare(cluster) for cluster in clusters]
    for call in calls * _WARM_UPS:
        timed(call)
    rounds: list[list[float]] = []
    deadline = time.monotonic() + _SECONDS_PER_JOB
    while len(rounds) < (_MOST_ROUNDS if time.monotonic() < deadline else _LEAST_ROUNDS):
        rounds.append([timed(call) for call in calls])
    return [statistics.median(times) for times in zip(*rounds)]


def more_nodes() -> None:
    """Each count is compared with the quickest of all smaller counts."""
    results = {}
    with contextlib.ExitStack() as stack:
        lab = stack.enter_context(Lab(max(COUNTS), "100mbit", gflops=GFLOPS))
        addresses = [node.address for node in lab.nodes]
        clusters = [stack.enter_context(lab.cluster(nodes=addresses[:n])) for n in COUNTS]
        for name, make in JOBS.items():
            times = results[name] = warm_medians(clusters, make())
            steps = [(min(times[:i]), times[i]) for i in range(1, len(times))]
            worst = max((after - before) / max(0.05 * before, 0.002) for before, after in steps)
            counts = ", ".join(map(str, COUNTS))
            title = f"emulated: {name}, on {counts} nodes: worst slowing, over 5% or 2 ms"
            report(title, ", ".join(f"{1e3 * t:.1f}" for t in times) + " ms", "", worst, "<= 1")
    plot(results)


def plot(results: dict[str, list[float]]) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    axes.plot(COUNTS, COUNTS, color="grey", linestyle=":", label="linear")
    for (name, times), marker in zip(results.items(), "osv^DPX"):
        label = f"{name} ({1e3 * times[0]:,.0f} ms on one)"
        axes.plot(COUNTS, [times[0] / each for each in times], marker=marker, label=label)
    axes.set(xticks=COUNTS, xlabel="nodes", ylabel="speed-up over one node", ylim=(0, None))
    axes.set_title(f"Emulated nodes of about {GFLOPS:g} GFLOP/s, on 100 Mbit links")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(frameon=False, fontsize="small")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "clspan"}):
        figure.savefig(PLOT, metadata={"Date": None})
