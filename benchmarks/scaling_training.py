"""A deep perceptron's training step, on more and more emulated nodes."""

from __future__ import annotations

import contextlib
import io
import os
import time

import numpy as np
from lab import Lab
from measure import report
from training import ROUNDS, fashion

from master import nn

DEEP, DEEP_BATCH, DEEP_GFLOPS = (2500, 2000, 1500, 1000, 500, 10), 12_000, 12.0


class Stopwatch(io.StringIO):
    """Notes when each line of a verbose fit is printed."""

    def __init__(self) -> None:
        super().__init__()
        self.times: list[float] = []

    def flush(self) -> None:
        self.times.append(time.perf_counter())


def share_one_core(lab: Lab) -> None:
    """Two busy cores slow each other, which would make an emulated device slower in company."""
    core = {max(os.sched_getaffinity(0))}
    for worker in (each for node in lab.nodes for each in node.processes[1:]):
        for thread in worker.threads():
            os.sched_setaffinity(thread.id, core)


def on_more_nodes() -> None:
    """An epoch is one step. The first also sends the data and the weights, and is not counted."""
    from sklearn.base import clone

    x, y = (each[:DEEP_BATCH] for each in fashion("train"))
    layers = [layer for size in DEEP for layer in (nn.Dense(size), nn.Logistic())][:-1]
    net = nn.Sequential(layers, optimizer=nn.SGD(0.1, 0.9), batch_size=DEEP_BATCH, random_state=0)
    seconds, losses = [], []
    with Lab(5, "1gbit", gflops=DEEP_GFLOPS) as lab, lab.cluster() as cluster:
        clone(net).set_params(epochs=1, cluster=cluster).fit(x, y)  # compiles on every node
        share_one_core(lab)
        for count in 1, 4, 5:
            net.set_params(
                epochs=1 + ROUNDS, verbose=True, cluster=cluster.on(cluster.nodes[:count])
            )
            with contextlib.redirect_stdout(Stopwatch()) as stopwatch:
                losses.append(net.fit(x, y).loss_curve_)
            seconds.append(np.mean(np.diff(stopwatch.times)))
    np.testing.assert_allclose(losses, [losses[0]] * 3, rtol=1e-3)
    (one, four, five), work = seconds, "784-2500-2000-1500-1000-500-10 (emulated)"
    report(f"{work}, four nodes", f"{four:.2f} s", f"one node {one:.2f} s", one / four, ">= 3.5")
    report(f"{work}, five nodes", f"{five:.2f} s", f"four nodes {four:.2f} s", four / five, ">= 1")
