"""Eight emulated nodes, beside the bound that their measured rates and the master's link set."""

from __future__ import annotations

import copy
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
from resnet import resnet_50

from master import Cluster
from master.nn import load_onnx

NODES, GFLOPS = 8, 3.0
ROUNDS = int(os.environ.get("ROUNDS", "3"))  # few, since each takes many seconds
UNEQUAL_GFLOPS = [1, 1, 2, 3, 3, 4, 4, 6]

MANDELBROT = """
kernel void steps(global int *pixels)
{
    const int x = get_global_id(0), y = get_global_id(1);
    const int width = get_global_size(0), height = get_global_size(1);
    const float2 c = (float2)(-0.7f, 0) + 3.6f / width * (float2)(x - width / 2, y - height / 2);
    float2 z = 0;
    int step = 0;
    for (; step < 1000 && z.x * z.x + z.y * z.y < 256; step++)
        z = (float2)(z.x * z.x - z.y * z.y, 2 * z.x * z.y) + c;
    pixels[y * width + x] = step;
}
"""


def draw(kernel: Any, width: int) -> np.ndarray:
    """Each pixel holds the number of steps that it took, so their sum is the work."""
    pixels = np.zeros((width * 2 // 3, width), np.int32)
    kernel(pixels.shape[::-1], None, pixels)
    return pixels


def drawn_by_one_device(width: int) -> np.ndarray:
    with Cluster.local() as alone:
        return draw(alone.program(MANDELBROT).steps, width)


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


def warm_median(
    work: Callable[[], Any], check: Callable[[Any], object], warm_ups: int = 1
) -> float:
    times = []
    for _ in range(ROUNDS + warm_ups):
        started = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - started)
        check(result)
    return statistics.median(times[warm_ups:])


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


def mandelbrot_efficiency(nodes: str, gflops: float | list[int]) -> None:
    def steps_per_second(view: Cluster) -> float:
        steps = draw(view.program(MANDELBROT).steps, 288).sum()
        assert view.last_run
        return float(steps / view.last_run.kernel_seconds)

    width = 1536
    expected = drawn_by_one_device(width)
    with Lab(NODES, "100mbit", gflops=gflops) as lab, lab.cluster() as cluster:
        computing = expected.sum() / summed_rate(cluster, steps_per_second)
        least, origin = bound(lab, computing, 0, expected.nbytes)
        kernel = cluster.program(MANDELBROT).steps
        seconds = warm_median(
            lambda: draw(kernel, width), lambda ours: np.testing.assert_array_equal(ours, expected)
        )
    title = f"emulated: efficiency of Mandelbrot, {nodes}, 100mbit"
    report(title, f"{seconds:.2f} s", origin, least / seconds, ">= 0.9")


def mandelbrot() -> None:
    mandelbrot_efficiency(f"{NODES} nodes", GFLOPS)


def unequal() -> None:
    mandelbrot_efficiency(f"{NODES} nodes that differ sixfold", UNEQUAL_GFLOPS)


def resnet() -> None:
    """Warm, so the weights are on the nodes already.

    There is time to measure each device alone only once, so rates in the job count if better.
    """
    import onnxruntime

    def images_per_second(view: Cluster) -> float:
        alone = copy.copy(model)  # loading it for each view would send the weights again
        alone._context = view._context
        alone.predict(images[:2])
        assert view.last_run
        return 2 / view.last_run.kernel_seconds

    def check(logits: np.ndarray) -> None:
        assert abs(logits - expected).max() < 1e-3
        run = cluster.last_run
        rates.append(len(images) * sum(run.work[d] / run._tally.busy[d] for d in run.work))

    with resnet_50() as (path, images):
        images = images[: 4 * NODES]
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        (expected,) = session.run(None, {"images": images})
        del session
        with Lab(NODES, "100mbit", gflops=GFLOPS) as lab, lab.cluster() as cluster:
            model = load_onnx(path, cluster)
            model.predict(images)
            alone, rates = summed_rate(cluster, images_per_second, tries=1), []
            seconds = warm_median(lambda: model.predict(images), check, warm_ups=0)
            computing = len(images) / max(alone, statistics.median(rates))
            least, origin = bound(lab, computing, images.nbytes, expected.nbytes)
    title = f"emulated: efficiency of ResNet-50 on {len(images)} images, {NODES} nodes, 100mbit"
    report(title, f"{seconds:.2f} s", origin, least / seconds, ">= 0.9")
