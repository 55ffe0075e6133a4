"""The onnx package's own cases for each supported operator.

As a script, this prints how many cases pass, which docs/networks.md states.
"""

import collections
import functools
import importlib
import re
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as node_cases

from master import Cluster
from master.nn import load_onnx
from master.nn.onnx.proto import EXPANDED
from master.nn.onnx.registry import OPERATORS
from master.nn.onnx.schemas import kind_of

pytestmark = [pytest.mark.heavy, pytest.mark.slow]

# The package has no cases for the rest, which test_onnx_models.py compares with ONNX Runtime.
WITHOUT_CASES = "com.microsoft.", "ai.onnx.ml.Normalizer", "ai.onnx.ml.Scaler"
SUPPORTED = sorted(x for x in (*OPERATORS, *EXPANDED) if not x.startswith(WITHOUT_CASES))
OTHER_MODULES = {"batchnorm", "instancenorm", "greaterequal", "lessequal"}
# What devices lack, 3-D windows, and training.
DOCUMENTED = r"not a tensor of NumPy numbers|which devices lack|3-D window|training_mode"


@functools.cache
def cases():
    """By operator. Importing a module makes its cases, which for all operators takes long."""
    stems = {name.rpartition(".")[2].lower() for name in SUPPORTED} | OTHER_MODULES
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        folder = Path(node_cases.__file__).parent
        for path in folder.glob("**/[a-z]*.py"):
            if path.stem.replace("_", "") in stems:
                module = ".".join(path.relative_to(folder).with_suffix("").parts)
                importlib.import_module(f"{node_cases.__name__}.{module}")
    found = collections.defaultdict(list)
    for case in node_cases._NodeTestCases:
        if len(case.model.graph.node) == 1 and "_expanded" not in case.name:
            found[kind_of(case.model.graph.node[0])].append(case)
    return found


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def run_case(case, cluster, path):
    """Returns why it is refused, or None."""
    ((inputs, outputs),) = case.data_sets
    onnx.save(case.model, path)
    try:
        results = load_onnx(path, cluster).predict(*map(as_array, inputs))
    except ValueError as error:
        return str(error).replace(str(path), "")
    for result, expected in zip(results if len(outputs) > 1 else [results], map(as_array, outputs)):
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype), case.name
        np.testing.assert_allclose(result, expected, case.rtol, case.atol, err_msg=case.name)
    return None


@pytest.mark.parametrize("operator", SUPPORTED)
def test_each_case_passes_or_is_refused_at_load(cluster, tmp_path, operator):
    refusals = [
        run_case(case, cluster.on("a"), tmp_path / "case.onnx") for case in cases()[operator]
    ]
    assert None in refusals
    assert [each for each in refusals if each and not re.search(DOCUMENTED, each)] == []


if __name__ == "__main__":
    with Cluster.local() as cluster, tempfile.TemporaryDirectory() as folder:
        total = passed = 0
        for operator in SUPPORTED:
            refusals = [run_case(c, cluster, Path(folder, "case.onnx")) for c in cases()[operator]]
            total, passed = total + len(refusals), passed + refusals.count(None)
            print(f"{operator} {refusals.count(None)}/{len(refusals)}")
            for case, refusal in zip(cases()[operator], refusals):
                if refusal:
                    print(f"    {case.name}:", " ".join(refusal.split()))
        print(f"{passed} of {total} pass, with onnx {onnx.__version__}")
