"""The contents of tests/pickles. It uses only public names, so that any version can run it.

`python tests/saved_estimators.py NAME` writes NAME.pickle and NAME.joblib there, with whichever
`master` is on the path.
"""

import copy
import pickle
import sys
from pathlib import Path

import joblib
import numpy as np

from master import Cluster, nn

FOLDER = Path(__file__).parent / "pickles"
IMAGES = np.sin(np.arange(12 * 72, dtype="f") ** 2).reshape(12, 2, 6, 6)
ROWS, LABELS = IMAGES[:, 0, 0], np.array(list("abc") * 4)


def unfitted():
    """Together they have every kind of layer and of optimiser."""
    images = [nn.Conv(2, 3, padding="same"), nn.BatchNorm(), nn.ReLU(), nn.MaxPool()]
    images += nn.AveragePool(2, 1), nn.Flatten(), nn.Dropout(0.25), nn.Dense()
    dense, same = [nn.Dense(3), nn.Tanh(), nn.Dense(3), nn.Logistic(), nn.Dense()], {"epochs": 2}
    same["random_state"] = 0
    return {
        "images": nn.Sequential(images, optimizer=nn.Adam(0.01), **same),
        "sgd": nn.Sequential(dense, optimizer=nn.SGD(0.1, 0.9), **same),
        "lbfgs": nn.Sequential(dense, optimizer=nn.LBFGS(history=3), **same),
        "mlp": nn.MLPClassifier((3,), max_iter=2, random_state=0),
        "autoencoder": nn.StackedAutoencoder((3, 2), solver="adam", max_iter=2, random_state=0),
    }


def samples(name):
    return IMAGES if name == "images" else ROWS


def results(name, estimator, cluster):
    """What a fitted estimator gives, and what it gives after training on from its saved state."""
    estimator, x = copy.deepcopy(estimator).set_params(cluster=cluster), samples(name)
    if name == "autoencoder":
        return [estimator.transform(x), estimator.inverse_transform(estimator.transform(x))]
    before = estimator.predict_proba(x)
    if name == "mlp":
        estimator.partial_fit(x, LABELS)
    else:
        estimator.set_params(warm_start=True).fit(x, LABELS)
    return [before, estimator.predict_proba(x), estimator.loss_curve_]


def contents(cluster):
    fitted = {
        name: estimator.set_params(cluster=cluster).fit(samples(name), LABELS)
        for name, estimator in unfitted().items()
    }
    return {
        "unfitted": unfitted(),
        "fitted": fitted,
        "results": {name: results(name, each, cluster) for name, each in fitted.items()},
        "names": {name: getattr(nn, name) for name in dir(nn)},
    }


if __name__ == "__main__":
    with Cluster.local() as local:
        saved = contents(local)
        (FOLDER / f"{sys.argv[1]}.pickle").write_bytes(pickle.dumps(saved, 4))
        joblib.dump(saved, FOLDER / f"{sys.argv[1]}.joblib", protocol=4)
