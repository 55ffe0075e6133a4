"""Transformers, detectors, U-Nets, and quantised and scikit-learn models, against their makers."""

import re
import warnings
from collections import Counter

import numpy as np
import onnxruntime
import pytest
import torch
from networks import assert_close, export, layer, numbers, write
from onnx import TensorProto, numpy_helper, parser, save
from onnxruntime import quantization
from skl2onnx import to_onnx
from sklearn import preprocessing
from sklearn.datasets import load_wine
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from torch import nn
from transformers_like import WORDS, Detector, Segmenter, Text, Vision

from master import Cluster
from master.nn import UnsupportedModelError, load_onnx

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
]
EXPORTERS = {"script": {"dynamo": False, "opset_version": 16}, "dynamo": {"dynamo": True}}
OPSET_23 = {"dynamo": True, "opset_version": 23}  # which has an operator for attention


@pytest.fixture
def path(tmp_path):
    torch.manual_seed(0)
    return tmp_path / "model.onnx"


def export_open(module, path, given, axes, exporter):
    """Leaves the lengths of those axes open, in every input."""
    names, options = [f"x{n}" for n in range(len(given))], dict(EXPORTERS.get(exporter, OPSET_23))
    if options["dynamo"]:
        options["dynamic_shapes"] = [dict.fromkeys(axes, torch.export.Dim.DYNAMIC)] * len(given)
    else:
        options["dynamic_axes"] = {name: {axis: f"n{axis}" for axis in axes} for name in names}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tensors = tuple(map(torch.from_numpy, given))
        torch.onnx.export(module.eval(), tensors, path, input_names=names, verbose=False, **options)
    return path


def sentences(count, length):
    random = np.random.default_rng(length)
    mask = np.arange(length) < random.integers(1, length + 1, (count, 1))
    return random.integers(WORDS, size=(count, length)), mask.astype(np.int64)


def assert_matches(loaded, module, *given):
    with torch.no_grad():
        expected = module(*map(torch.from_numpy, given))
    results = loaded.predict(*given)
    pairs = zip(results, expected) if isinstance(expected, tuple) else [(results, expected)]
    for ours, theirs in pairs:
        assert ours.dtype == theirs.numpy().dtype
        assert_close(ours, theirs.numpy())


def network_of(loaded, *given):
    return loaded._network_for([x.shape for x in given], {})[0]


@pytest.mark.parametrize(
    ("style", "is_causal", "exporter"),
    [
        ("in full", False, "script"),
        ("merged heads", False, "script"),
        ("sdpa", False, "dynamo"),
        ("sdpa", False, "opset 23"),
        ("sdpa", True, "script"),
        ("causal", True, "script"),
        ("causal", True, "dynamo"),
    ],
)
def test_text_of_any_length_is_fused_and_split(cluster, path, style, is_causal, exporter):
    module = Text(style, is_causal)
    loaded = load_onnx(export_open(module, path, sentences(2, 9), (0, 1), exporter), cluster)
    for count, length in (1, 1), (1, 6), (5, 83):
        assert_matches(loaded, module, *sentences(count, length))
    assert len(cluster.last_run.work) == 2
    nodes = network_of(loaded, *sentences(5, 83)).nodes
    kinds = Counter(type(node).__name__ for node in nodes)
    assert (kinds["Attention"], kinds["LayerNormalize"], kinds["MatrixProduct"]) == (2, 4, 0)
    assert sum(bool(node.activation.curve) for node in nodes if hasattr(node, "activation")) == 2
    short, long = (network_of(loaded, *sentences(2, n)) for n in (1000, 4000))
    assert long.working_bytes < 4.1 * short.working_bytes
    assert sum(x.nbytes for x in long.weights) < 4.1 * sum(x.nbytes for x in short.weights)


def test_a_long_sequence_runs_where_its_scores_would_not_fit(start_service, path):
    module = Text("sdpa", is_causal=True)
    export_open(module, path, sentences(2, 9), (0, 1), "script")
    with Cluster([start_service("--memory", "8M").address]) as cluster:
        assert_matches(load_onnx(path, cluster), module, *sentences(1, 3000))


def test_a_token_outside_the_vocabulary_is_named(cluster, path):
    module = Text("in full")
    loaded = load_onnx(export_open(module, path, sentences(2, 9), (0, 1), "script"), cluster)
    ids, mask = sentences(5, 83)
    for wrong in WORDS, -WORDS - 1, 2**32:
        ids[3, 2] = wrong
        with pytest.raises(ValueError, match=r"sample 3: at Gather words, .* table of 50 entries"):
            loaded.predict(ids, mask)
    with pytest.raises(TypeError, match="takes int64 numbers, not float64"):
        loaded.predict(ids / 2, mask)


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("kind", [Vision, Segmenter, Detector])
def test_pictures(cluster, path, kind, exporter):
    module = kind()
    loaded = load_onnx(export_open(module, path, [numbers(2, 3, 12, 16)], [0], exporter), cluster)
    assert_matches(loaded, module, numbers(5, 3, 12, 16))
    assert len(cluster.last_run.work) == 2


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self._left = iter([{"x0": numbers(9, 3, 8, 8)}])

    def get_next(self):
        return next(self._left, None)


class Quantizable(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = layer(3, 6, 3), layer(6, 6, 3, groups=6, activation=nn.LeakyReLU)
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(12, 20))
        self.last = nn.Linear(20, 5, bias=False)

    def forward(self, x):
        x = nn.functional.max_pool2d(self.first(x), 2)
        x = torch.cat([x + self.second(x), x * x.sigmoid()], 1)
        return self.last(self.head(nn.functional.avg_pool2d(x, 2)))


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_quantised_files(cluster, path, form):
    plain = export_open(
        Quantizable(), path.with_name("plain"), [numbers(2, 3, 8, 8)], [0], "script"
    )
    if form == "dynamic":
        quantization.quantize_dynamic(plain, path, weight_type=quantization.QuantType.QUInt8)
    else:
        types = dict.fromkeys(("activation_type", "weight_type"), quantization.QuantType.QUInt8)
        how = quantization.QuantFormat[form]
        quantization.quantize_static(plain, path, Samples(), how, per_channel=True, **types)
    x = numbers(6, 3, 8, 8)
    options = onnxruntime.SessionOptions()  # or it would quantise what the file does not
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (expected,) = onnxruntime.InferenceSession(path, options).run(None, {"x0": x})
    errors = abs(load_onnx(path, cluster.on("a")).predict(x) - expected)
    # A value that lies between two steps may be rounded either way.
    assert np.median(errors) < 1e-6 and errors.max() < np.ptp(expected) / 100


@pytest.mark.parametrize(
    ("scaler", "classes"),
    [("StandardScaler", [7, 3, 5]), ("MinMaxScaler", [0, 1, 1]), ("Normalizer", ["a", "b", "c"])],
)
def test_scikit_learns_classifiers(cluster, path, scaler, classes):
    x, y = load_wine(return_X_y=True)
    x, y = x.astype("f"), np.array(classes)[y]
    steps = getattr(preprocessing, scaler)(), MLPClassifier(9, max_iter=40, random_state=0)
    fitted = make_pipeline(*steps).fit(x, y)
    path.write_bytes(to_onnx(fitted, x).SerializeToString())
    with pytest.raises(UnsupportedModelError, match="ZipMap") as caught:
        load_onnx(path, cluster)
    hint = re.search(r"ask for its input, '(\w+)', with outputs=", str(caught.value))
    loaded = load_onnx(path, cluster, outputs=[hint[1]])
    assert_close(loaded.predict(x), fitted.predict_proba(x))
    if y.dtype.kind == "i":
        labels = load_onnx(path, cluster, outputs="output_label").predict(x)
        np.testing.assert_array_equal(labels, fitted.predict(x))
        assert len(cluster.last_run.work) == 2


def test_scikit_learns_regressor_in_float64(cluster, path):
    x, y = load_wine(return_X_y=True)
    steps = (
        preprocessing.RobustScaler(),
        MLPRegressor(hidden_layer_sizes=9, activation="tanh", max_iter=5),
    )
    fitted = make_pipeline(*steps).fit(x, y)
    path.write_bytes(to_onnx(fitted, x).SerializeToString())
    np.testing.assert_allclose(load_onnx(path, cluster).predict(x)[:, 0], fitted.predict(x), 1e-9)


def test_outputs_chooses_among_a_files_values(cluster, path):
    nodes = [("Relu", "x", "hidden"), ("ArgMax", "hidden", "best", {"axis": 1}), ("Det", "x", "y")]
    loaded, x = load_onnx(write(path, nodes, ("n", 4)), cluster, ["best", "hidden"]), numbers(3, 4)
    assert [(y.name, y.shape, y.dtype) for y in loaded.outputs] == [
        ("best", (None, 1), np.int64),
        ("hidden", (None, 4), np.float32),
    ]
    best, hidden = loaded.predict(x)
    np.testing.assert_array_equal(hidden, np.maximum(x, 0))
    np.testing.assert_array_equal(best[:, 0], hidden.argmax(1))
    with pytest.raises(ValueError, match="no value named 'hiden'; it has hidden"):
        load_onnx(path, cluster, ["hiden"])
    with pytest.raises(ValueError, match="one or more names"):
        load_onnx(path, cluster, [])


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({"memory": nn.LSTM(4, 4), "volume": nn.Conv3d(1, 1, 1)})

    def forward(self, x):
        return self.parts.volume(self.parts.memory(x)[0][:, None, None]).to(torch.bfloat16).float()


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_a_refusal_names_the_layer_in_plain_words(cluster, path, exporter):
    export(Recurrent(), path, (2, 3, 4), **EXPORTERS[exporter])
    with pytest.raises(UnsupportedModelError) as caught:
        load_onnx(path, cluster)
    assert "a recurrent layer (in the layer" in str(caught.value) and "memory)" in str(caught.value)
    assert "a conversion to bfloat16 numbers, which devices lack" in str(caught.value)


def test_integers_are_exact_and_must_fit_their_input(cluster, path):
    nodes = [
        ("Mul", "x x", "square"),
        ("Mod", "square m", "rest"),
        ("Cast", "rest", "y", {"to": 1}),
    ]
    write(path, nodes, ("n", 2), {"m": 1000}, dtype=TensorProto.INT64)
    x = np.array([[2**31 + 1, 3], [-(2**30) - 7, 0]])
    np.testing.assert_array_equal(load_onnx(path, cluster).predict(x), x * x % 1000)
    write(path, [("Cast", "x", "y", {"to": 1})], ("n", 2), dtype=TensorProto.UINT8)
    with pytest.raises(ValueError, match="takes uint8, which cannot hold 1 to 256"):
        load_onnx(path, cluster).predict([[1, 256]])


def parsed(path, text, **constants):
    model = parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 18, "com.microsoft": 1]> g {text}'
    )
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()
    )
    save(model, path)
    return path


@pytest.mark.parametrize(
    "body",
    [
        "r = Resize(small,,,size) q = Tanh(r) s = Softmax(q) a = Add(x, s) y = Softmax(a)",
        "a = Conv(x, w) t = Transpose<perm=[0,2,3,1]>(a) y = Add(t, positions)",
        "r = Resize(small,,,size) a = Conv(r, w) y = Add(a, x)",
        "r = Resize(small,,,size) a = Conv(x, w) y = Add(a, r)",
    ],
)
def test_samples_share_a_constant_of_their_own_size(cluster, path, body):
    """In a file with a batch of one, no shape tells the two apart."""
    size = [1, 16, 6, 1]
    given = {"small": numbers(1, 16, 3, 1), "positions": numbers(1, 6, 1, 16), "size": size}
    parsed(
        path, f"(float{size} x) => (float[1,a,b,c] y) {{{body}}}", w=numbers(16, 16, 1, 1), **given
    )
    x, session = numbers(5, *size), onnxruntime.InferenceSession(path)
    expected = np.concatenate([session.run(None, {"x": each})[0] for each in x])
    assert_close(load_onnx(path, cluster).predict(x[:, 0]), expected)


def test_integer_inputs_keep_a_file_in_float64(cluster, path):
    text = "(int64[n,2] m) => (double[n,2] y) {f = Cast<to=11>(m) t = Mul(f, low) y = Softmax(t)}"
    loaded = load_onnx(parsed(path, text, low=np.finfo(float).min), cluster)
    assert loaded.predict([[0, 1]]).tolist() == [[1, 0]]
    text = "(int64[n] x) => (int64[n] y) {f = Cast<to=11>(x) g = Floor(f) y = Cast<to=7>(g)}"
    assert load_onnx(parsed(path, text), cluster).predict([2**24 + 1]) == [2**24 + 1]


def test_first_axes_may_differ_if_their_names_do(cluster, path):
    text = "(float[n,8] q, float[m,8] d) => (float[n,m] y) {y = Gemm<transB=1>(q, d)}"
    loaded = load_onnx(parsed(path, text), cluster)
    for queries, documents in (numbers(2, 8), numbers(5, 8)), (numbers(3, 8), numbers(3, 8)):
        assert_close(loaded.predict(queries, documents), queries @ documents.T)
    loaded = load_onnx(parsed(path, text.replace("[m,", "[n,")), cluster)
    with pytest.raises(ValueError, match="differ in their number of samples"):
        loaded.predict(numbers(2, 8), numbers(5, 8))


@pytest.mark.parametrize(
    "step",
    [
        "QLinearSoftmax<axis=1, opset=13>(q, s, z, fine, zero)",
        "QLinearWhere(picks, q, s, z, q, fine, zero, s, z)",
    ],
)
def test_onnx_runtimes_rarer_quantised_operators(cluster, path, step):
    body = f"q = com.microsoft.QuantizeLinear(x, s, z) y = com.microsoft.{step}"
    given = {"s": np.float32(0.03), "z": np.uint8(120), "picks": numbers(4, 9) > 0}
    given |= {"fine": np.float32(1 / 256), "zero": np.uint8(0)}
    parsed(path, f"(float[4,9] x) => (uint8[4,9] y) {{{body}}}", **given)
    (expected,) = onnxruntime.InferenceSession(path).run(None, {"x": numbers(4, 9)})
    ours = load_onnx(path, cluster).predict(numbers(4, 9))
    np.testing.assert_allclose(ours.astype(int), expected, rtol=0, atol=1)
