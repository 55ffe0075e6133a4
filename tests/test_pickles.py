"""Estimators that earlier versions pickled still load, and new pickles name only public paths."""

import io
import pickle
import subprocess
import sys

import joblib
import pytest
from numpy.testing import assert_allclose
from saved_estimators import FOLDER, LABELS, results, samples, unfitted

from master import nn

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
FILES = [f"{commit}.{kind}" for commit in ("4ff5479", "9b54ed2") for kind in ("pickle", "joblib")]


def load(file):
    path = FOLDER / file
    return joblib.load(path) if path.suffix == ".joblib" else pickle.loads(path.read_bytes())


@pytest.mark.parametrize("file", FILES)
def test_old_pickles_give_todays_classes_and_settings(file):
    saved = load(file)
    assert len(saved["names"]) == 21
    assert all(value is getattr(nn, name) for name, value in saved["names"].items())
    for name, expected in unfitted().items():
        for loaded in saved["unfitted"][name], saved["fitted"][name]:
            assert type(loaded) is type(expected) and loaded.get_params() == expected.get_params()


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize(
    "name",
    [name if name == "mlp" else pytest.param(name, marks=pytest.mark.slow) for name in unfitted()],
)
@pytest.mark.slow
def test_old_pickles_predict_and_train_on_as_they_did(cluster, file, name):
    saved = load(file)
    refitted = saved["unfitted"][name].set_params(cluster=cluster).fit(samples(name), LABELS)
    for estimator in saved["fitted"][name], refitted, pickle.loads(pickle.dumps(refitted)):
        for ours, theirs in zip(results(name, estimator, cluster), saved["results"][name]):
            assert_allclose(ours, theirs, atol=2e-4)


@pytest.mark.slow
def test_an_old_pickle_loads_before_anything_is_imported():
    script = "import pickle, sys; print(*pickle.load(sys.stdin.buffer)['fitted']['mlp'].classes_)"
    given = (FOLDER / FILES[0]).read_bytes()
    printed = subprocess.check_output([sys.executable, "-c", script], input=given)
    assert printed.strip() == b"a b c"


def test_new_pickles_name_only_the_public_module():
    modules = set()

    class Listing(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    Listing(io.BytesIO(pickle.dumps(load(FILES[0])))).load()
    assert {module for module in modules if not module.startswith("numpy")} == {"master.nn"}
