"""Convolutions beside PyTorch, and ResNet-50 beside ONNX Runtime."""

from __future__ import annotations

import contextlib
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from measure import medians, report, services

from master import Cluster
from master.nn import load_onnx

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "samples"))

IMAGES = 64
# As (batch, inputs, outputs, side, taps, stride).
IN_AND_OUT = [
    (32, 48, 48, 56, 3, 1),
    (32, 64, 64, 56, 3, 1),
    (32, 256, 256, 14, 3, 1),
    (16, 67, 101, 45, 3, 1),
    (32, 128, 128, 56, 3, 2),
    (1, 64, 64, 512, 3, 1),
    (32, 48, 128, 27, 5, 1),
    (32, 96, 256, 27, 5, 1),
    (8, 48, 48, 32, 5, 1),
    (1, 64, 64, 56, 3, 1),
]


def resnet_layers() -> list[tuple[int, ...]]:
    """Its 23 different ones."""
    layers, inputs, side = [(3, 64, 224, 7, 2)], 64, 56
    for width, stride in (64, 1), (128, 2), (256, 2), (512, 2):
        layers += (inputs, width, side, 1, 1), (width, width, side, 3, stride)
        layers.append((inputs, 4 * width, side, 1, stride))
        inputs, side = 4 * width, side // stride
        layers += (
            (width, inputs, side, 1, 1),
            (inputs, width, side, 1, 1),
            (width, width, side, 3, 1),
        )
    return [(32, *layer) for layer in dict.fromkeys(layers)]


def compare(cluster: Cluster, layer: tuple[int, ...], is_resident: bool) -> tuple[Any, ...]:
    """The layer's name, both rates as a direct sum would count them, and their ratio."""
    import torch

    batch, inputs, outputs, side, taps, stride = layer
    random = np.random.default_rng(layer)
    shapes = (batch, inputs, side, side), (outputs, inputs, taps, taps), outputs
    arrays = [random.standard_normal(shape, np.float32) for shape in shapes]
    tensors = [torch.from_numpy(array) for array in arrays]
    arrays = [cluster.array(array) for array in arrays] if is_resident else arrays

    def ours() -> Any:
        y = cluster.conv2d(*arrays, stride, taps // 2)
        cluster.finish()
        return y

    def peer() -> Any:
        return torch.nn.functional.conv2d(*tensors, stride, taps // 2).numpy()

    expected = peer()
    np.testing.assert_allclose(ours(), expected, rtol=0, atol=2e-5 * abs(expected).max())
    seconds = medians(ours, peer, settle=0.02)
    rates = (f"{2 * expected.size * inputs * taps**2 / each / 1e9:.0f} GFLOP/s" for each in seconds)
    name = f"{batch} x {inputs} x {side}², {outputs} filters of {taps}², stride {stride}"
    return name, *rates, seconds[1] / seconds[0]


def resident() -> None:
    with Cluster.local() as cluster:
        ratios = []
        for layer in resnet_layers():
            *columns, ratio = compare(cluster, layer, is_resident=True)
            print(f"| {' | '.join(columns)} | {ratio:.2f} | |", flush=True)
            ratios.append(ratio)
    mean = statistics.geometric_mean(ratios)
    report("ResNet-50's layers, resident, beside PyTorch: geometric mean", "", "", mean, ">= 1.0")


def in_and_out() -> None:
    with Cluster.local() as cluster:
        for layer in IN_AND_OUT:
            report(*compare(cluster, layer, is_resident=False), ">= 0.7")


@contextlib.contextmanager
def resnet_50() -> Iterator[tuple[str, np.ndarray]]:
    """The pretrained network as an ONNX file, and images of noise."""
    from hub_resnet import write_resnet

    with tempfile.TemporaryDirectory() as folder:
        write_resnet(Path(folder, "resnet.onnx"))
        images = np.random.default_rng(0).standard_normal((IMAGES, 3, 224, 224), np.float32)
        yield f"{folder}/resnet.onnx", images


def rate(seconds: float) -> str:
    return f"{IMAGES / seconds:.1f} images/s"


def against_onnx_runtime() -> None:
    """ONNX Runtime gets the best of three batch sizes."""
    import onnxruntime

    def peer(batch: int) -> np.ndarray:
        parts = np.split(images, IMAGES // batch)
        return np.concatenate([session.run(None, {"images": part})[0] for part in parts])

    with resnet_50() as (path, images), Cluster.local() as cluster:
        model = load_onnx(path, cluster)
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        error = abs(model.predict(images) - peer(8)).max()
        ours, *peers = medians(
            lambda: model.predict(images), lambda: peer(1), lambda: peer(8), lambda: peer(IMAGES)
        )
    report(
        "ResNet-50, beside ONNX Runtime", rate(ours), rate(min(peers)), min(peers) / ours, ">= 0.8"
    )
    report(
        "the logits' largest difference, in thousandths", f"{error:.1e}", "", error * 1e3, "<= 1"
    )


def run_alone(address: str, path: str, orders: Any) -> None:
    with Cluster([address]) as cluster:
        model, images = load_onnx(path, cluster), orders.recv()
        while orders.recv():
            started = time.perf_counter()
            model.predict(images)
            orders.send(time.perf_counter() - started)


def on_two_services() -> None:
    """Beside two masters at once, each with one of the services and all of the images."""

    def side_by_side() -> None:
        for orders in pipes:
            orders.send(True)
        summed.append(sum(1 / orders.recv() for orders in pipes))

    pipes, summed, spawning = [], [], multiprocessing.get_context("spawn")
    with resnet_50() as (path, images), services(2, "--threads", 1) as addresses:
        for address in addresses:
            orders, theirs = spawning.Pipe()
            spawning.Process(target=run_alone, args=[address, path, theirs], daemon=True).start()
            orders.send(images)
            pipes.append(orders)
        with Cluster(addresses, min_nodes=2) as cluster:
            model = load_onnx(path, cluster)
            ours, _ = medians(lambda: model.predict(images), side_by_side)
        for orders in pipes:
            orders.send(False)
    peer = 1 / statistics.median(summed[2:])
    report("ResNet-50 on two one-core services", rate(ours), rate(peer), peer / ours, ">= 0.9")
