"""A model on four emulated nodes, none of which can hold it."""

from __future__ import annotations

import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
from lab import Lab
from measure import IS_TINY, report
from scaling import GFLOPS, bound, warm_median

from master.nn import load_onnx

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "samples"))

NODES, LINK = 4, "1gbit"
ROOM = 0.4  # each node's memory, as a share of the weights
IMAGES = 4 if IS_TINY else 64


def vit() -> None:
    from hub_vit import write_vit

    with tempfile.TemporaryDirectory() as folder:
        write_vit(Path(folder))
        pooled("ViT-base", Path(folder, "model.onnx"))


def seconds_an_image(path: Path, images: np.ndarray) -> float:
    """In kernels, on one node of the same speed that holds the whole model."""
    with Lab(1, LINK, gflops=GFLOPS) as lab, lab.cluster() as cluster:
        model, seconds = load_onnx(path, cluster), []
        for _ in range(2):
            model.predict(images)
            assert cluster.last_run
            seconds.append(cluster.last_run.kernel_seconds / len(images))
    return min(seconds)


def pooled(name: str, path: Path) -> None:
    """Warm, so each stage's weights are on its node already.

    The work is that of the whole model on one node, or that of the timed runs if it is less.
    """
    import onnxruntime

    def check(logits: np.ndarray) -> None:
        assert abs(logits - expected).max() < 1e-3
        run = cluster.last_run
        assert run
        sent_again.append(run.bytes_sent - images.nbytes)
        busy.append(sum(run._tally.busy.values()) / NODES)
        idle.append(1 - busy[-1] / run.seconds)

    images = np.random.default_rng(0).standard_normal((IMAGES, 3, 224, 224), np.float32)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (expected,) = session.run(None, {session.get_inputs()[0].name: images})
    del session
    unsplit = IMAGES * seconds_an_image(path, images[:2]) / NODES
    sent_again: list[int] = []
    busy: list[float] = []
    idle: list[float] = []
    options = "--memory", f"{int(ROOM * path.stat().st_size) >> 10}K"
    with Lab(NODES, LINK, gflops=GFLOPS, options=options) as lab, lab.cluster() as cluster:
        model = load_onnx(path, cluster)
        model.predict(images[:1])
        assert cluster.last_run
        first = cluster.last_run.bytes_sent - images[0].nbytes
        seconds = warm_median(lambda: model.predict(images), check, warm_ups=0)
        computing = min(unsplit, statistics.median(busy))
        least, origin = bound(lab, computing, images.nbytes, expected.nbytes)
    title = f"{name} on {IMAGES} images, {NODES} nodes with room for {ROOM:.0%} of it, {LINK}"
    ours = f"{seconds:.2f} s, with devices idle for {statistics.median(idle):.1%}"
    report(f"emulated: efficiency of {title}", ours, origin, least / seconds, ">= 0.8")
    ours, beside = f"{first / 1e6:.1f} MB at first", f"a file of {path.stat().st_size / 1e6:.1f} MB"
    report("bytes of its weights that later calls sent", ours, beside, sum(sent_again), "<= 0")
