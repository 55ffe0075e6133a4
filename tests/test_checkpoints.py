"""Checkpoints and ONNX files of trained networks."""

import json
import os

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import safetensors
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal
from services import ROOT
from sklearn.base import clone
from sklearn.datasets import load_digits
from test_gradients import EVERY_KIND

from master.nn import (
    SGD,
    Adam,
    BatchNorm,
    Conv,
    Dense,
    DivergenceError,
    Dropout,
    Flatten,
    MLPClassifier,
    Sequential,
    StackedAutoencoder,
    Tanh,
    load_checkpoint,
    load_onnx,
)
from master.nn.training import fitting, samples
from master.nn.training.learner import Learner

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
]

X, Y = (each[:100] for each in load_digits(return_X_y=True))
X = (X / 16).astype("f")
SMALL = {"batch_size": 16, "random_state": 0}
ESTIMATORS = {
    "sequential": Sequential(
        [Dense(9), BatchNorm(), Tanh(), Dropout(), Dense()], optimizer=Adam(0.01), epochs=4, **SMALL
    ),
    "regressor": Sequential([Dense()], loss="squared_error", optimizer=SGD(0.01, 0.9), **SMALL),
    "mlp": MLPClassifier((9,), max_iter=6, early_stopping=True, **SMALL),
    "autoencoder": StackedAutoencoder((9, 4), solver="adam", max_iter=2, **SMALL),
}


def results(estimator, x=X):
    name = next(n for n in ("predict_proba", "transform", "outputs") if hasattr(estimator, n))
    return getattr(estimator, name)(x)


class Interrupted(BaseException):
    pass


def interrupt(monkeypatch, method, call):
    """Takes every checkpoint that it can, and ends the run at that call of a Learner's method."""
    real, calls = getattr(Learner, method), iter(range(call - 1, -1, -1))

    def counted(*arguments):
        if next(calls) == 0:
            raise Interrupted
        return real(*arguments)

    monkeypatch.setattr(Learner, method, counted)
    monkeypatch.setattr(fitting, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(fitting, "_CHECKPOINT_SHARE", float("inf"))
    monkeypatch.setattr(samples, "_MOST_TURNS", 3)


@pytest.mark.parametrize("call", [5, 10])
@pytest.mark.parametrize("name", ESTIMATORS)
def test_an_interrupted_run_resumes_on_other_nodes(cluster, tmp_path, monkeypatch, name, call):
    path, estimator = tmp_path / "run.safetensors", clone(ESTIMATORS[name])
    expected = results(estimator.set_params(cluster=cluster).fit(X, Y))
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        interrupt(patch, "descend", call)
        clone(estimator).fit(X, Y, checkpoint=path)
    stored = load_checkpoint(path)._learners
    assert sum(each.history.steps for each in stored) >= 2 * (call - 1)
    resumed = clone(estimator).set_params(cluster=cluster.on("b")).fit(X, Y, checkpoint=path)
    assert_allclose(results(resumed), expected, atol=1e-4)
    assert resumed.n_iter_ == estimator.n_iter_
    assert_array_equal(results(load_checkpoint(path, cluster.on("b"))), results(resumed))
    assert os.listdir(tmp_path) == [path.name]


def test_lbfgs_resumes_from_its_last_iteration(cluster, tmp_path, monkeypatch):
    path, mlp = tmp_path / "run", MLPClassifier(9, solver="lbfgs", max_iter=12, cluster=cluster)
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        interrupt(patch, "gradient", 9)
        mlp.fit(X, Y, checkpoint=path)
    before = load_checkpoint(path).loss_curve_
    curve = mlp.fit(X, Y, checkpoint=path).loss_curve_
    assert 2 < len(before) < len(curve) == 12 and curve[: len(before)] == before
    assert (np.diff(curve) < 0).all()


def test_a_finished_run_goes_on_only_for_more_epochs(cluster, tmp_path):
    path, net = tmp_path / "run", clone(ESTIMATORS["regressor"]).set_params(cluster=cluster)
    expected = clone(net).set_params(epochs=3).fit(X, Y)
    first = net.set_params(epochs=2).fit(X, Y, checkpoint=path).loss_curve_
    assert net.fit(X, Y, checkpoint=path).loss_curve_ == first
    net.set_params(epochs=3).fit(X, Y, checkpoint=path)
    assert_allclose(net.predict(X), expected.predict(X), atol=1e-4)


def test_warm_starts_go_on_past_their_checkpoint(cluster, tmp_path):
    net = Sequential([Dense()], epochs=2, warm_start=True, cluster=cluster)
    assert [net.fit(X, Y, checkpoint=tmp_path / "run").n_iter_ for _ in range(3)] == [2, 4, 6]
    net.save(tmp_path / "run")
    with pytest.raises(ValueError, match=r"save\(\) wrote it"):
        clone(net).fit(X, Y, checkpoint=tmp_path / "run")


def test_a_run_that_diverged_goes_on_at_a_lower_rate(cluster, tmp_path):
    path, net = tmp_path / "run", clone(ESTIMATORS["regressor"]).set_params(cluster=cluster)
    curve = net.set_params(epochs=2).fit(X, Y, checkpoint=path).loss_curve_
    path.chmod(0o600)
    with pytest.raises(DivergenceError):
        net.set_params(epochs=4, optimizer__learning_rate=1e30).fit(X, Y, checkpoint=path)
    net.set_params(optimizer__learning_rate=0.001).fit(X, Y, checkpoint=path)
    assert net.loss_curve_[:2] == curve and net.n_iter_ == 4 and path.stat().st_mode & 0o77 == 0


def test_another_runs_checkpoint_is_refused_and_kept(cluster, tmp_path):
    path, net = tmp_path / "run", Sequential([Dense()], epochs=1, cluster=cluster)
    net.fit(X, Y, checkpoint=path)
    contents = path.read_bytes()
    for other, x, cause in [
        (net, X[::-1], "the training data was not the same"),
        (clone(net).set_params(batch_size=7), X, "batch_size was 128"),
        (MLPClassifier(cluster=cluster), X, "it holds a Sequential"),
    ]:
        with pytest.raises(ValueError, match=f"checkpoint of another run: {cause}"):
            other.fit(x, Y, checkpoint=path)
    assert path.read_bytes() == contents


def test_bad_files_are_named(cluster, tmp_path, monkeypatch):
    path, net = tmp_path / "net", Sequential([Dense(10)], cluster=cluster).build(64)
    net.save(path)
    whole, tensors = path.read_bytes(), safetensors.numpy.load_file(path)
    with safetensors.safe_open(path, "np") as file:
        metadata = file.metadata()
    for contents, cause in [
        (b"", "header"),
        (whole[:-9], "header"),
        (safetensors.numpy.save(tensors), "clspan did not write it"),
        (safetensors.numpy.save(tensors, {**metadata, "format_version": "2"}), "version is 2"),
        (safetensors.numpy.save({"0.bias": tensors["0.bias"]}, metadata), "lack '0.weight'"),
    ]:
        path.write_bytes(contents)
        with pytest.raises(ValueError, match=f"net cannot be read as a checkpoint: .*{cause}"):
            load_checkpoint(path)
    with pytest.raises(FileNotFoundError, match="no/such"):
        net.fit(X, Y, checkpoint=tmp_path / "no/such")

    def full(_):
        raise OSError(28, "No space left on device")

    path.write_bytes(whole)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        net.save(path)
    assert path.read_bytes() == whole and os.listdir(tmp_path) == ["net"]


@pytest.mark.parametrize(
    "labels", [Y % 2 > 0, Y.astype("u1"), Y * 1.0, np.array(list('aé"七')).take(Y % 4)]
)
def test_labels_and_feature_names_are_kept(cluster, tmp_path, labels):
    frame = pd.DataFrame(X, columns=[f"pixel {n}" for n in range(64)])
    mlp = MLPClassifier(3, max_iter=1, cluster=cluster).fit(frame, labels)
    mlp.save(tmp_path / "mlp")
    loaded = load_checkpoint(tmp_path / "mlp", cluster)
    assert_array_equal(loaded.predict(frame), mlp.predict(frame), strict=True)
    assert_array_equal(loaded.feature_names_in_, frame.columns)
    assert loaded.get_params() == mlp.get_params()


@pytest.mark.parametrize("name", ESTIMATORS)
def test_files_of_format_1_still_open(cluster, name):
    folder = ROOT / "tests/format_1"
    loaded = load_checkpoint(folder / f"{name}.safetensors", cluster)
    expected = json.loads((folder / "results.json").read_text())[name]
    assert_allclose(results(loaded, X[:2]), expected, atol=1e-5)
    assert type(loaded) is type(ESTIMATORS[name]) and loaded._learners[0].moments.any()


IMAGES = np.random.default_rng(0).normal(size=(100, 3, 7, 9)).astype("f")


@pytest.mark.parametrize(
    ("estimator", "x", "y"),
    [
        *((each, X, Y) for each in ESTIMATORS.values()),
        (ESTIMATORS["mlp"], X, Y > 4),
        (ESTIMATORS["mlp"], X, np.stack([Y > 4, Y < 2], 1)),
        (Sequential([*EVERY_KIND[:7], Flatten(), Dropout(), Dense()], epochs=1), IMAGES, Y),
        (Sequential([Conv(3, 3, padding=1)], loss="squared_error", epochs=1), IMAGES, IMAGES),
    ],
)
def test_onnx_runtime_gives_the_same_outputs(cluster, tmp_path, estimator, x, y):
    path, estimator = tmp_path / "net.onnx", clone(estimator).set_params(cluster=cluster).fit(x, y)
    estimator.export_onnx(path)
    onnx.checker.check_model(path, full_check=True)
    (theirs,) = onnxruntime.InferenceSession(path).run(None, {"input": x})
    assert_allclose(results(estimator, x), theirs, atol=1e-5)
    assert_allclose(load_onnx(path, cluster).predict(x), theirs, atol=1e-5)
