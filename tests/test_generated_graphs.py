"""Random graphs give ONNX Runtime's values, however they are fused and their batches are cut.

GRAPH_SEEDS=0:2000 tries more of them.
"""

import os

import numpy as np
import onnx
import onnxruntime
import pytest
from generated_graphs import BATCH, RandomGraph

from master.nn import load_onnx

pytestmark = [pytest.mark.heavy, pytest.mark.slow]
SEEDS = range(*map(int, os.environ.get("GRAPH_SEEDS", "0:12").split(":")))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph(cluster, tmp_path, seed):
    graph, path = RandomGraph(seed, is_open=seed % 2 == 0), tmp_path / "model.onnx"
    onnx.save(graph.model(), path)
    x = np.random.default_rng(seed).standard_normal((BATCH, *graph.shape[1:]), np.float32)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    passes = [session.run(None, {"x": each}) for each in x.reshape(-1, *graph.shape)]
    expected = [
        np.concatenate(y) if len(y) == 1 or len(y[0]) == 1 else np.stack(y) for y in zip(*passes)
    ]
    for ours, theirs in zip(load_onnx(path, cluster).predict(x), expected):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4 * max(abs(theirs).max(), 1))
