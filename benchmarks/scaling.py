"""Eight emulated nodes, beside the bound that their measured rates and the master's link set."""

from __future__ import annotations

import os
import socket
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from lab import Lab, bits_per_second, matmul_rate
from matmul import operands
from measure import report

from master import Cluster

NODES, GFLOPS = 8, 3.0
ROUNDS = int(os.environ.get("ROUNDS", "3"))  # few, since each takes many seconds


def link_speeds(lab: Lab) -> tuple[float, float]:
    """Bytes a second that bare TCP carries from the master, and to it."""

    def carry(sender: socket.socket, receiver: socket.socket) -> float:
        def send() -> None:
            deadline = time.perf_counter() + 0.7
            while time.perf_counter() < deadline:
                sender.sendall(zeros)
            sender.shutdown(socket.SHUT_WR)

        with ThreadPoolExecutor(1) as thread:
            thread.submit(send)
            receiver.recv_into(space)
            started, total = time.perf_counter(), 0
            while count := receiver.recv_into(space):
                total += count
            return total / (time.perf_counter() - started)

    node, zeros, space = lab.nodes[0], bytes(1 << 18), bytearray(1 << 20)
    with node.machine.call(lambda: socket.create_server((node.address, 0))) as server:
        ours = lab.master.machine.call(lambda: socket.create_connection(server.getsockname()))
        with ours, server.accept()[0] as theirs:
            return carry(ours, theirs), carry(theirs, ours)


def summed_rate(cluster: Cluster, rate: Callable[[Cluster], float], tries: int = 2) -> float:
    """Each device's best rate while the others rest, so that noise does not loosen a bound."""
    views = [cluster.on(device) for device in cluster.devices]
    for future in [cluster.submit(rate, view) for view in views]:
        future.result()
    return sum(max(rate(view) for _ in range(tries)) for view in views)


def warm_median(work: Callable[[], Any], check: Callable[[Any], object]) -> float:
    times = []
    for _ in range(ROUNDS + 1):
        started = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - started)
        check(result)
    return statistics.median(times[1:])


def bound(lab: Lab, computing: float, sent: int, received: int) -> tuple[float, str]:
    """The least seconds, and what they come from."""
    up, down = link_speeds(lab)
    moving, speed = max((sent / up, up), (received / down, down))
    origin = f"{moving:.2f} s at {speed * 8e-6:.0f} Mbit/s, {computing:.2f} s of computing"
    return max(moving, computing), f"bound: {origin}"


def matmul() -> None:
    def measure(link: str) -> None:
        for host in lab.master, *lab.nodes:
            lab.shape(host.machine, bits_per_second(link))
        least, origin = bound(lab, 2 * n**3 / rate, a.nbytes + b.nbytes, expected.nbytes)
        with lab.cluster() as cluster:
            seconds = warm_median(lambda: cluster.matmul(a, b), check)
        title = f"emulated: matmul n={n}, {NODES} nodes of {rate / NODES / 1e9:.1f} GFLOP/s, {link}"
        report(title, f"{seconds:.2f} s", origin, seconds / least, "<= 1.35")

    def check(product: np.ndarray) -> None:
        assert abs(product - expected).max() < 0.01

    n = 4096
    a, b = operands(n)
    expected = a @ b
    with Lab(NODES, "1gbit", gflops=GFLOPS) as lab:
        with lab.cluster() as cluster:
            rate = summed_rate(cluster, lambda view: matmul_rate(view, 1024))
        measure("100mbit")
        measure("1gbit")
