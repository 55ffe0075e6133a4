"""Whole networks, with NumPy arrays in and out of one local node, beside ONNX Runtime."""

from __future__ import annotations

import functools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from comparison import comparison
from contender import Configurations, Work, local_cluster, only
from measure import IS_TINY, judge
from resnet import resnet_50  # which makes the samples' modules importable

Inputs = list[np.ndarray]


def in_clspan(path: str, inputs: Inputs) -> Configurations:
    from master.nn import load_onnx

    return only(Work(functools.partial(load_onnx(path, local_cluster()).predict, *inputs)))


def in_onnx_runtime(path: str, inputs: Inputs) -> Configurations:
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
        names = [each.name for each in session(threads).get_inputs()]
        parts = [dict(zip(names, x)) for x in zip(*(np.split(x, count // batch) for x in inputs))]
        return Work(lambda: np.concatenate([session(threads).run(None, x)[0] for x in parts]))

    count = len(inputs[0])
    batches = sorted({min(batch, count) for batch in (1, 8, 32, count)})
    return {f"batch {batch}": functools.partial(configure, batch) for batch in batches}


def compare(path: str | Path, unit: str, *rows: tuple[Inputs, str]) -> None:
    """Each row is the inputs, and the target for clspan's speed over the peer's."""
    with comparison("onnxruntime") as sides:
        for inputs, target in rows:
            outcome = sides.measure(in_clspan, in_onnx_runtime, str(path), inputs)
            count, error = len(inputs[0]), abs(np.subtract(*outcome.results)).max()
            name = f"{count} {unit}{'s' * (count > 1)}"
            name += f" of {inputs[0].shape[1]} tokens" * (unit == "sentence")
            rate = functools.partial(_rate, count, unit)
            outcome.show(name, rate, target, **{"results differ by": f"{error:.1e}"})
            judge("the results' largest difference, in thousandths", 1e3 * error, "<= 1")


def _rate(count: int, unit: str, seconds: float) -> str:
    return f"{count / seconds:.1f} {unit}s/s"


def images(count: int) -> Inputs:
    shape = min(count, 2) if IS_TINY else count, 3, 224, 224
    return [np.random.default_rng(0).standard_normal(shape, np.float32)]


def sentences(count: int, length: int) -> Inputs:
    """Tokens, their mask and their types. Each sentence is at least half as long as the longest."""
    random, count = np.random.default_rng(0), 2 if IS_TINY else count
    mask = np.arange(length) < random.integers(length // 2, length + 1, (count, 1))
    tokens = random.integers(1000, 30000, mask.shape) * mask
    return [tokens, mask.astype(np.int64), np.zeros_like(tokens)]


def resnet() -> None:
    with resnet_50() as (path, _):
        compare(path, "image", (images(32), ">= 1.1"), (images(1), ">= 0.9"))


def mobilenet() -> None:
    from mobilenet import write_mobilenet

    with tempfile.TemporaryDirectory() as folder:
        write_mobilenet(path := Path(folder, "model.onnx"))
        compare(path, "image", (images(32), ">= 1.0"), (images(1), ">= 0.6"))


def vit() -> None:
    from hub_vit import write_vit

    with tempfile.TemporaryDirectory() as folder:
        write_vit(Path(folder))
        compare(Path(folder, "model.onnx"), "image", (images(8), ">= 0.9"), (images(1), ">= 0.9"))


def minilm() -> None:
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    compare(path, "sentence", *((sentences(256, length), ">= 0.9") for length in (24, 128)))
