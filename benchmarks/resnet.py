"""Pretrained ResNet-50: beside ONNX Runtime, and split between two services."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from comparison import comparison
from contender import Configurations, Work, local_cluster, only
from measure import IS_TINY, judge, medians, report, services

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


def in_clspan(path: str, images: np.ndarray) -> Configurations:
    from master.nn import load_onnx

    return only(Work(functools.partial(load_onnx(path, local_cluster()).predict, images)))


def in_onnx_runtime(path: str, images: np.ndarray) -> Configurations:
    import onnxruntime

    @functools.cache
    def session(threads: int) -> Any:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.intra_op_num_threads = threads
        # Its threads spin within a run, but must not slow a session that is tried after it.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

    def configure(batch: int, threads: int) -> Work:
        def run_part(part: np.ndarray) -> np.ndarray:
            return session(threads).run(None, {"images": part})[0]

        parts = np.split(images, len(images) // batch)
        return Work(lambda: np.concatenate(list(map(run_part, parts))))

    batches = sorted({1, min(8, len(images)), len(images)})
    return {f"batch {batch}": functools.partial(configure, batch) for batch in batches}


def against_onnx_runtime() -> None:
    with resnet_50() as (path, images), comparison("onnxruntime") as sides:
        for given in images[:32], images[:1]:
            outcome = sides.measure(in_clspan, in_onnx_runtime, path, given)
            error = abs(np.subtract(*outcome.results)).max()
            name = f"{len(given)} image{'s' * (len(given) > 1)}"
            target, more = ">= 0.8" * (len(given) > 1), {"logits differ by": f"{error:.1e}"}
            outcome.show(name, functools.partial(rate, len(given)), target, **more)
            judge("the logits' largest difference, in thousandths", 1e3 * error, "<= 1")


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
