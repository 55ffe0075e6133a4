"""Each class of the master and the node has a name of its own."""

import re
from collections import defaultdict

from services import ROOT


def test_no_two_classes_share_a_name():
    files = defaultdict(list)
    for path in sorted([*ROOT.glob("master/**/*.py"), *ROOT.glob("node/**/*.py")]):
        for name in re.findall(r"(?m)^ *class (\w+)[(:]", path.read_text(encoding="utf-8")):
            files[name].append(path.relative_to(ROOT).as_posix())
    # Spark's stages are public, and are named for the estimators that they wrap.
    assert {name: paths for name, paths in files.items() if len(paths) > 1} == {
        "MLPClassifier": ["master/nn/estimators/mlp.py", "master/nn/spark.py"],
        "StackedAutoencoder": ["master/nn/estimators/autoencoder.py", "master/nn/spark.py"],
    }
