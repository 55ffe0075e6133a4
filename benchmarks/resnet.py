"""Pretrained ResNet-50, split between two services."""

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
from measure import IS_TINY, medians, report, services

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "samples"))

IMAGES = 2 if IS_TINY else 64


@contextlib.contextmanager
def resnet_50() -> Iterator[tuple[str, np.ndarray]]:
    """The pretrained network as an ONNX file, and images of noise."""
    from hub_resnet import write_resnet

    with tempfile.TemporaryDirectory() as folder:
        write_resnet(Path(folder, "resnet.onnx"))
        images = np.random.default_rng(0).standard_normal((IMAGES, 3, 224, 224), np.float32)
        yield f"{folder}/resnet.onnx", images


def rate(images: int, seconds: float) -> str:
    return f"{images / seconds:.1f} images/s"


def run_alone(address: str, path: str, orders: Any) -> None:
    from master import Cluster
    from master.nn import load_onnx

    with Cluster([address]) as cluster:
        model, images = load_onnx(path, cluster), orders.recv()
        while orders.recv():
            started = time.perf_counter()
            model.predict(images)
            orders.send(time.perf_counter() - started)


def on_two_services() -> None:
    """Beside two masters at once, each with one of the services and all of the images."""
    from master import Cluster
    from master.nn import load_onnx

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
    rates = rate(IMAGES, ours), rate(IMAGES, peer)
    report("ResNet-50 on two one-core services", *rates, peer / ours, ">= 0.9")
