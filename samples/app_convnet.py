"""Trains a small convolutional network to classify pictures."""

from __future__ import annotations

from options import add_cluster_options, connect, positive, run_main

# isort: split
import argparse
import math
import time

import numpy as np
from labelled import Samples, add_training_options, load, report
from rescaling import as_pixels
from scipy import sparse

from master.nn import Adam, Conv, Dense, MaxPool, ReLU, Sequential

LAYERS = [
    *(Conv(16, 5, padding=2), ReLU(), MaxPool(2)),
    *(Conv(32, 5, padding=2), ReLU(), MaxPool(2)),
    *(Dense(128), ReLU(), Dense()),
]
BATCH, FEWEST_STEPS = 128, 200


def pictures(samples: Samples, shape: list[int] | None) -> np.ndarray:
    """As NCHW. They are square and grey unless `shape` or their file says otherwise."""
    count, features = samples.x.shape
    if not shape:
        shape = samples.shape if len(samples.shape) in (2, 3) else [math.isqrt(features)] * 2
        if math.prod(shape) != features:
            raise ValueError(f"{features} features do not make a square picture: give --shape")
    if sparse.issparse(samples.x) and features < math.prod(shape):  # the last pixels are blank
        samples.x.resize(count, math.prod(shape))
    elif features != math.prod(shape):
        raise ValueError(f"--shape has {math.prod(shape)} values, but a sample has {features}")
    x = samples.x.toarray() if sparse.issparse(samples.x) else samples.x
    return x.reshape(count, -1, *shape[-2:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_training_options(parser)
    parser.add_argument("--shape", nargs=3, type=positive, metavar=("CHANNELS", "HEIGHT", "WIDTH"))
    parser.add_argument("--epochs", type=positive, help="default: 3, or more for little data")
    add_cluster_options(parser)
    options = parser.parse_args()

    train, test = load(options)
    scaling = as_pixels(train.x)
    train, test = (each._replace(x=scaling.apply(each.x)) for each in (train, test))
    x, test_x = pictures(train, options.shape), pictures(test, options.shape)
    epochs = options.epochs or max(3, FEWEST_STEPS // math.ceil(len(x) / BATCH))
    with connect(options, split="auto") as cluster:
        net = Sequential(
            LAYERS,
            loss="cross_entropy",
            optimizer=Adam(),
            epochs=epochs,
            batch_size=BATCH,
            random_state=0,
            verbose=True,
            cluster=cluster,
        )
        began = time.perf_counter()
        net.fit(x, train.y, checkpoint=options.checkpoint)
        report(net, time.perf_counter() - began, test._replace(x=test_x), scaling, options.onnx)


if __name__ == "__main__":
    run_main(main)
