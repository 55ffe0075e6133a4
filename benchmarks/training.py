"""Training, beside scikit-learn and PyTorch."""

from __future__ import annotations

import functools
import gzip
import itertools
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from comparison import Outcome, comparison
from contender import Configurations, Work, local_cluster, only
from measure import IS_TINY, judge, report

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "samples"))

# Where Debian's dataset-fashion-mnist puts it.
FASHION = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
ROUNDS = int(os.environ.get("ROUNDS", "1" if IS_TINY else "3"))  # few, since each takes long
DQN_MINUTES = float(os.environ.get("DQN_MINUTES", "5"))
PERCEPTRON = {"hidden_layer_sizes": (32,), "activation": "logistic", "solver": "lbfgs"}
ITERATIONS, TRIAL_ITERATIONS = 3 if IS_TINY else 100, 5
EPOCHS, BATCH, TRIAL_SAMPLES = 3, 128, 4096

Samples = tuple[np.ndarray, np.ndarray]


def fashion(part: str) -> Samples:
    import idx2numpy

    if not FASHION.is_dir():
        raise SystemExit("install dataset-fashion-mnist, or set FASHION_MNIST to its folder")
    x, y = (
        idx2numpy.convert_from_string(gzip.decompress((FASHION / f"{part}-{name}").read_bytes()))
        for name in ("images-idx3-ubyte.gz", "labels-idx1-ubyte.gz")
    )
    kept = slice(256 if IS_TINY else None)
    return x[kept, None] / np.float32(255), y[kept].astype(np.int64)


def fits(
    fit: Callable[[int], Any], trial: Callable[[], Any], score: Callable[[Any], float]
) -> Work:
    """Each run has the next seed, and the result is the mean score of those that were timed."""
    seeds, models = itertools.count(), []

    def warm_up() -> None:
        nonlocal seeds
        seeds = itertools.count(1)
        models.clear()
        trial()

    def mean_score(_: object) -> float:
        return float(np.mean(list(map(score, models))))

    return Work(lambda: models.append(fit(next(seeds))), mean_score, warm_up)


def show(outcome: Outcome, work: str, target: str) -> None:
    accuracies = "; ".join(f"{each:.2%}" for each in outcome.results)
    outcome.show(work, "{:.1f} s".format, target, **{"accuracy; the peer's": accuracies})


def perceptron_fits(kind: Callable[..., Any], train: Samples, test: Samples) -> Work:
    def fit(seed: int, iterations: int = ITERATIONS) -> Any:
        return kind(**PERCEPTRON, max_iter=iterations, random_state=seed).fit(*train)

    warnings.filterwarnings("ignore", "lbfgs (did not|failed to) converge")
    return fits(fit, lambda: fit(0, TRIAL_ITERATIONS), lambda model: model.score(*test))


def perceptron_in_clspan(train: Samples, test: Samples) -> Configurations:
    from master.nn import MLPClassifier

    kind = functools.partial(MLPClassifier, cluster=local_cluster(2))
    return only(perceptron_fits(kind, train, test))


def perceptron_in_scikit_learn(train: Samples, test: Samples) -> Configurations:
    from sklearn.neural_network import MLPClassifier
    from threadpoolctl import ThreadpoolController

    def configure(order: str, threads: int) -> Work:
        # SciPy's wheel has a BLAS of its own for L-BFGS, whose idle threads would slow NumPy's.
        pools = ThreadpoolController().select(user_api="blas").lib_controllers
        for pool in pools:
            is_scipys = len(pools) > 1 and Path(pool.filepath).parent.name.startswith("scipy")
            pool.set_num_threads(1 if is_scipys else threads)
        return perceptron_fits(MLPClassifier, (np.asarray(train[0], order=order), train[1]), test)

    return {f"{order} order": functools.partial(configure, order) for order in "CF"}


def perceptron(dtype: str = "float32") -> None:
    sets = [(x.reshape(-1, 784).astype(dtype), y) for x, y in map(fashion, ("train", "t10k"))]
    with comparison("scikit-learn", "numpy") as sides:
        outcome = sides.measure(
            perceptron_in_clspan, perceptron_in_scikit_learn, *sets, rounds=ROUNDS
        )
    show(outcome, work := f"784-32-10, {dtype}", ">= 2.0")
    assert outcome.cold
    judge(f"{work}: cold ratio", outcome.cold[1] / outcome.cold[0], ">= 1.2")
    judge(f"{work}: accuracy lost", outcome.results[1] - outcome.results[0], "<= 0.01")


def perceptron_in_float64() -> None:
    perceptron("float64")


def convnet_in_clspan(nodes: int, padding: int, train: Samples, test: Samples) -> Configurations:
    from master import nn

    def fit(seed: int, samples: int | None = None, epochs: int = EPOCHS) -> Any:
        layers = [
            *(nn.Conv(16, 5, padding=padding), nn.ReLU(), nn.MaxPool(2)),
            *(nn.Conv(32, 5, padding=padding), nn.ReLU(), nn.MaxPool(2)),
            *(nn.Dense(128), nn.ReLU(), nn.Dense(10)),
        ]
        settings = {"epochs": epochs, "batch_size": BATCH, "random_state": seed}
        net = nn.Sequential(layers, **settings, cluster=local_cluster(nodes))
        return net.fit(*(each[:samples] for each in train))

    return only(fits(fit, lambda: fit(0, TRIAL_SAMPLES, 1), lambda net: net.score(*test)))


def convnet_in_pytorch(padding: int, train: Samples, test: Samples) -> Configurations:
    """It pools before the ReLU, as clspan does: the result is the same, for less work."""
    import torch
    from torch import nn

    class Convert(nn.Module):
        def __init__(self, convert: Callable[[Any], Any]) -> None:
            super().__init__()
            self.forward = convert

    def network(layout: str) -> Any:
        relu = nn.ReLU(inplace=layout != "oneDNN's layout")  # whose pooling needs its result again
        features = [
            *(nn.Conv2d(1, 16, 5, padding=padding), nn.MaxPool2d(2), relu),
            *(nn.Conv2d(16, 32, 5, padding=padding), nn.MaxPool2d(2), relu),
        ]
        if layout == "oneDNN's layout":
            features = [Convert(torch.Tensor.to_mkldnn), *features, Convert(torch.Tensor.to_dense)]
        dense = nn.Linear(32 * (7 if padding else 4) ** 2, 128)
        net = nn.Sequential(*features, nn.Flatten(), dense, nn.ReLU(True), nn.Linear(128, 10))
        return net.to(memory_format=torch.channels_last) if layout == "channels-last" else net

    def fit(layout: str, seed: int, samples: int = len(train[0]), epochs: int = EPOCHS) -> Any:
        torch.manual_seed(seed)
        net, (images, labels) = network(layout), (torch.from_numpy(x[:samples]) for x in train)
        adam = torch.optim.Adam(net.parameters(), fused=True)
        for _ in range(epochs):
            for batch in torch.randperm(len(images)).split(BATCH):
                adam.zero_grad()
                nn.functional.cross_entropy(net(images[batch]), labels[batch]).backward()
                adam.step()
        return net

    def score(net: Any) -> float:
        with torch.no_grad():
            return float(np.mean(net(torch.from_numpy(test[0])).argmax(1).numpy() == test[1]))

    def configure(layout: str, threads: int) -> Work:
        torch.set_num_threads(threads)
        return fits(functools.partial(fit, layout), lambda: fit(layout, 0, TRIAL_SAMPLES, 1), score)

    layouts = ["channels-last", "NCHW", *["oneDNN's layout"] * torch.backends.mkldnn.is_available()]
    return {layout: functools.partial(configure, layout) for layout in layouts}


def convnet(nodes: int = 1, padding: int = 0) -> None:
    ours, sets = functools.partial(convnet_in_clspan, nodes), map(fashion, ("train", "t10k"))
    with comparison("torch") as sides:
        outcome = sides.measure(ours, convnet_in_pytorch, padding, *sets, rounds=ROUNDS)
    show(outcome, work := f"padding {padding}, {nodes} node{'s' * (nodes > 1)}", ">= 0.7")
    judge(f"{work}: accuracy in %", 100 * outcome.results[0], ">= 88")


def convnet_variants() -> None:
    for nodes, padding in (2, 0), (1, 2), (2, 2):
        convnet(nodes, padding)


def atari() -> None:
    from app_dqn import train_and_play

    from master import Cluster

    with Cluster.local() as cluster:
        ours, random, steps = train_and_play(cluster, "breakout", minutes=DQN_MINUTES, games=30)
    work = f"Breakout, {DQN_MINUTES:g} minutes ({steps:,} steps)"
    report(work, f"{ours:.1f}", f"random play {random:.2f}", ours / random, ">= 2")
