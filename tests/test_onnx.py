"""Whole networks, against PyTorch and ONNX Runtime."""

import gc
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from farm import commands_of
from networks import Classic, assert_close, export, numbers, run_onnx_runtime, write
from services import wait_until
from torch import nn

from master import Cluster
from master.nn import UnsupportedModelError, load_onnx, prediction
from master.nn.onnx import model
from master.runtime.executor import BoundGraph

pytestmark = [pytest.mark.heavy, pytest.mark.slow]

ANY_SIZE = {"x": {0: "n", 2: "height", 3: "width"}}
DENSE = [("Gemm", "x w b", "h"), ("Tanh", "h", "y")]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.fixture(scope="module")
def classic():
    torch.manual_seed(0)
    return Classic().eval()


def assert_matches(loaded, module, x):
    with torch.no_grad():
        expected = module(torch.from_numpy(x))
    results = loaded.predict(x)
    assert isinstance(results, list)
    for ours, theirs in zip(results, expected):
        assert_close(ours, theirs.numpy())


@pytest.mark.parametrize(
    ("batch", "options"),
    [
        (1, {"dynamo": False, "opset_version": 9, "do_constant_folding": False}),
        (4, {"dynamo": False, "opset_version": 13}),
        (1, {"dynamo": False, "opset_version": 17, "dynamic_axes": ANY_SIZE}),
        (1, {"dynamo": True, "external_data": True}),
    ],
    ids=["opset 9", "batch 4", "any size", "dynamo"],
)
def test_pytorch_exports_take_any_batch(cluster, classic, path, batch, options):
    loaded = load_onnx(export(classic, path, (batch, 3, 30, 26), **options), cluster)
    for count in 1, 7:
        assert_matches(loaded, classic, numbers(count, 3, 30, 26))
    assert len(cluster.last_run.work) == 2
    assert loaded.predict(numbers(0, 3, 30, 26))[0].shape == (0, 11)
    if "dynamic_axes" in options:
        assert_matches(loaded, classic, numbers(2, 3, 41, 19))


@pytest.mark.parametrize("name", ["inception_v1", "inception_v2", "shufflenet", "squeezenet"])
def test_model_zoo_graphs(cluster, path, name):
    """The onnx package has them without their weights, so they get random ones."""
    zoo = onnx.load(Path(onnx.__file__).parent / f"backend/test/data/light/light_{name}.onnx")
    shapes = {each.name: onnx.numpy_helper.to_array(each) for each in zoo.graph.initializer}
    random = np.random.default_rng(0)
    for node in [node for node in zoo.graph.node if node.op_type == "ConstantOfShape"]:
        shape = shapes[node.input[0]]
        weights = random.standard_normal(shape) / np.prod(shape[1:]) ** 0.5
        weights = weights if len(shape) > 1 else random.uniform(0.5, 1, shape)
        zoo.graph.initializer.append(
            onnx.numpy_helper.from_array(np.float32(weights), node.output[0])
        )
        zoo.graph.node.remove(node)
    zoo.ir_version = 7
    zoo.graph.output[0].name = zoo.graph.node[-1].input[0]  # before the softmax flattens it
    onnx.save(zoo, path)
    x = numbers(2, 3, 224, 224)
    expected = np.concatenate([run_onnx_runtime(path, each[None]) for each in x])
    assert_close(load_onnx(path, cluster).predict(x), expected)


def test_opset_3(cluster, path):
    w, scale = numbers(2, 3, 1, 1), numbers(2)
    nodes = [
        ("Conv", "x w", "a"),
        ("Mul", "a scale", "b", {"broadcast": 1, "axis": 1}),
        ("Clip", "b", "c", {"min": -1.0, "consumed_inputs": [0]}),
        ("Dropout", "c", "d mask", {"is_test": 1}),
        ("Concat", "d a", "e"),
        ("Reshape", "e", "y", {"shape": [1, -1]}),
    ]
    loaded = load_onnx(write(path, nodes, (1, 3, 2, 2), {"w": w, "scale": scale}, 3), cluster)
    x = numbers(5, 3, 2, 2)
    a = np.einsum("nchw,oc->nohw", x, w[..., 0, 0])
    expected = np.hstack([np.maximum(a * scale[:, None, None], -1), a]).reshape(5, -1)
    assert_close(loaded.predict(x), expected)


@pytest.mark.parametrize(
    "nodes",
    [
        [("Softmax", "x", "y", {"axis": 0})],
        [("ReduceMean", "x", "m", {"axes": [0]}), ("Sub", "x m", "y")],
        [("Transpose", "x", "y")],
        [
            ("Constant", "", "zero", {"value_ints": [0]}),
            ("Constant", "", "end", {"value_ints": [32]}),
            ("Slice", "x zero end", "y"),
        ],
        [("Shape", "x", "s", {"end": 1}), ("Cast", "s", "n", {"to": 1}), ("Div", "x n", "y")],
    ],
    ids=lambda nodes: nodes[0][0],
)
def test_a_graph_that_mixes_its_samples_sees_them_all(cluster, path, nodes):
    loaded = load_onnx(write(path, nodes, ("n", 3)), cluster)
    for count in 1, 5, 50:
        np.testing.assert_allclose(
            loaded.predict(numbers(count, 3)), run_onnx_runtime(path, numbers(count, 3)), atol=1e-6
        )


def test_a_graph_written_for_one_sample_runs_on_each(cluster, path):
    nodes, x = [("Reshape", "x flat", "v"), ("MatMul", "v w", "y")], numbers(5, 2, 3)
    for batch, flat in (1, [6]), ("n", [1, -1]):
        write(path, nodes, (batch, 2, 3), {"flat": flat, "w": numbers(6, 4)})
        assert_close(load_onnx(path, cluster).predict(x), x.reshape(5, 6) @ numbers(6, 4))


def test_a_fixed_batch_that_is_mixed_takes_only_whole_batches(cluster, path):
    loaded = load_onnx(write(path, [("Transpose", "x", "y")], (4, 4)), cluster)
    assert_close(loaded.predict(numbers(4, 4)), numbers(4, 4).T)
    with pytest.raises(ValueError, match="4 samples together"):
        loaded.predict(numbers(2, 4))


def test_sizes_and_merged_axes_do_not_stop_a_split(cluster, path):
    nodes = [
        ("Shape", "x", "s"),
        ("Reshape", "x rows", "a"),
        ("Softmax", "a", "b"),
        ("Reshape", "b s", "c"),
        ("Cast", "s", "lengths", {"to": 1}),
        ("Div", "c lengths", "y"),
    ]
    loaded = load_onnx(write(path, nodes, ("n", 2, 3), {"rows": [-1, 3]}), cluster)
    assert_close(loaded.predict(numbers(9, 2, 3)), run_onnx_runtime(path, numbers(9, 2, 3)))
    assert len(cluster.last_run.work) == 2


def test_a_layer_padded_after_it_takes_more_samples_than_the_file_says(cluster, path):
    nodes, x = [("Conv", "x w", "a"), ("Pad", "a pads", "y")], numbers(5, 3, 6)
    write(path, nodes, (1, 3, 6), {"w": numbers(4, 3, 2), "pads": [0, 0, 2, 0, 0, 0]})
    expected = np.concatenate([run_onnx_runtime(path, each[None]) for each in x])
    assert_close(load_onnx(path, cluster.on("a")).predict(x), expected)


def test_constants_of_old_input_sizes_are_let_go(cluster, path):
    nodes = [("Shape", "x", "s"), ("ConstantOfShape", "s", "zeros"), ("Add", "x zeros", "y")]
    loaded = load_onnx(write(path, nodes, (1, "length")), cluster)
    for length in range(1, 40):
        assert_close(loaded.predict(numbers(1, length)), numbers(1, length))
    assert len(loaded._constants._alive) <= 2 * model._NETWORKS_KEPT


def test_inputs_of_any_type_and_layout(cluster, path, monkeypatch):
    w, b = numbers(6, 4), numbers(4)
    loaded = load_onnx(write(path, DENSE, (1, 6), {"w": w, "b": b}), cluster)
    monkeypatch.setattr(prediction, "_CONVERTED_BYTES", 100)
    x = numbers(9, 6).round()
    for given in (
        x.astype(float),
        x.astype(np.int8),
        np.asfortranarray(x),
        x.tolist(),
        cluster.array(x),
    ):
        assert_close(loaded.predict(given), np.tanh(x @ w + b))
        assert cluster.last_run.bytes_received >= 9 * 4 * 4
    with pytest.raises(ValueError, match=r"x takes shape \(samples, 6\), not \(6,\)"):
        loaded.predict(x[0])
    with pytest.raises(TypeError, match="takes float32 numbers"):
        loaded.predict([["a"] * 6])


def test_all_that_is_unsupported_is_named_at_once(cluster, path):
    nodes = [
        ("Hardmax", "x", "a"),
        ("Pad", "a pads", "b", {"mode": "symmetric"}),
        ("Relu", "b", "c", {"sharpness": 2}),
        ("Reshape", "c c", "square"),
        ("Dropout", "square ratio on", "d"),
        ("Magic", "d", "y", {"domain": "com.example"}),
        ("Det", "x", "unused"),
    ]
    with pytest.raises(UnsupportedModelError) as caught:
        load_onnx(write(path, nodes, (1, 4), {"pads": [0] * 4, "ratio": 0.5, "on": True}), cluster)
    for name in (
        "Hardmax",
        "the padding mode 'symmetric'",
        "sharpness",
        "Reshape: its input shape is computed from the data",
        "training_mode",
        "com.example.Magic",
    ):
        assert name in str(caught.value)
    assert "Det" not in str(caught.value)


def test_bad_files_are_named(cluster, path):
    with pytest.raises(FileNotFoundError):
        load_onnx(path, cluster)
    whole = write(path, DENSE, (1, 60), {"w": numbers(60, 40), "b": numbers(40)}).read_bytes()
    for contents in b"", b"version https://git-lfs.github.com/spec/v1\n", whole[:-999]:
        path.write_bytes(contents)
        with pytest.raises(ValueError, match=r"model\.onnx is not an ONNX model"):
            load_onnx(path, cluster)
    onnx.save(onnx.load_from_string(whole), path, save_as_external_data=True, location="weights")
    path.with_name("weights").unlink()
    with pytest.raises(ValueError, match="external weights"):
        load_onnx(path, cluster)


def test_a_pass_is_one_fused_batch_and_weights_are_sent_once(cluster, path, monkeypatch):
    nodes = [
        ("Conv", "x w", "a", {"pads": [1] * 4}),
        ("BatchNormalization", "a s s s s", "b"),
        ("Relu", "b", "c"),
        ("Conv", "c w", "d", {"pads": [1] * 4}),
        ("Add", "c d", "e"),
        ("HardSigmoid", "e", "gate"),
        ("Mul", "e gate", "f"),
        ("GlobalAveragePool", "f", "y"),
    ]
    write(path, nodes, (1, 3, 5, 5), {"w": numbers(3, 3, 3, 3), "s": abs(numbers(3))})
    loaded, x, batches = load_onnx(path, cluster.on("a")), numbers(1, 3, 5, 5), []
    loaded.predict(x)

    def run(graph, *arguments, original=BoundGraph.run):
        commands = commands_of(graph._parts[0])
        if commands[0][0] == "launch":
            batches.append([command[3] for command in commands])
        return original(graph, *arguments)

    monkeypatch.setattr(BoundGraph, "run", run)
    assert_close(loaded.predict(x), run_onnx_runtime(path, x))
    assert batches == [["map", "convolve", "convolve", "reduce"]]
    assert cluster.last_run.bytes_sent == x.nbytes


def held(cluster):
    return sum(device.memory._leased for device in cluster._context.fleet.devices)


def test_memory_does_not_grow_with_the_images(start_service, path):
    module = nn.Sequential(nn.Conv2d(3, 64, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
    with Cluster([start_service().address]) as cluster:
        loaded = load_onnx(export(module, path, (1, 3, 256, 256), dynamo=False), cluster)
        loaded.predict(np.ones((18, 3, 256, 256), "f"))
        before = held(cluster)
        loaded.predict(np.ones((180, 3, 256, 256), "f"))
        assert held(cluster) < 1.2 * before
        (device,) = cluster._context.fleet.devices
        del loaded
        gc.collect()
        wait_until(lambda: not device.derived and not device.memory._in_use)


def test_weights_larger_than_the_nodes_memory_stream_through(start_service, path):
    module = nn.Sequential(*(each for _ in range(12) for each in (nn.Linear(300, 300), nn.ELU())))
    export(module, path, (1, 300), dynamo=False)
    with Cluster([start_service("--memory", "2M").address]) as cluster, torch.no_grad():
        x = numbers(50, 300)
        assert_close(load_onnx(path, cluster).predict(x), module(torch.from_numpy(x)).numpy())


def test_a_model_outlives_the_node_that_had_its_weights(services, start_service, classic, path):
    doomed = start_service("--name", "doomed")
    export(classic, path, (1, 3, 30, 26), dynamo=False)
    with Cluster([services[0].address, doomed.address], min_nodes=2, split="always") as cluster:
        loaded = load_onnx(path, cluster)
        assert_matches(loaded, classic, numbers(4, 3, 30, 26))
        doomed.process.kill()
        assert_matches(loaded, classic, numbers(4, 3, 30, 26))
