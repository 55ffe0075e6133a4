"""ONNX files that are damaged, very deep, or have their weights in other files."""

import os
import random
import warnings

import numpy as np
import onnx
import pytest
from mutations import damage_bytes, damage_model
from onnx import TensorProto, helper, numpy_helper

from master.nn import load_onnx

X = np.random.default_rng(0).standard_normal((2, 4), np.float32)
W = np.arange(12, dtype="f").reshape(4, 3)
IMAGE = 1, 2, 5, 5
FILTERS = np.ones((2, 2, 3, 3), "f")
OPSETS = [helper.make_opsetid("", 17), helper.make_opsetid("own", 1)]
SEEDS = range(*map(int, os.environ.get("DAMAGE_SEEDS", "0:400").split(":")))


def node(operator, inputs, outputs="y", **attributes):
    """A dash stands for an empty name."""
    ends = ([name.strip("-") for name in each.split()] for each in (inputs, outputs))
    return helper.make_node(operator, *ends, **attributes)


def model_of(*nodes, shape=(2, 4), functions=(), **constants):
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [
            x if isinstance(x, TensorProto) else numpy_helper.from_array(np.asarray(x), name)
            for name, x in constants.items()
        ],
    )
    return helper.make_model(graph, opset_imports=OPSETS, ir_version=8, functions=functions)


def function(name, *nodes):
    return helper.make_function("own", name, ["x"], ["y"], nodes, OPSETS)


def call(name, *ends):
    return node(name, *ends, domain="own")


@pytest.fixture
def load(cluster, tmp_path):
    def load(model):
        contents = model if isinstance(model, bytes) else model.SerializeToString()
        (tmp_path / "model.onnx").write_bytes(contents)
        return load_onnx(tmp_path / "model.onnx", cluster.on("a"))

    return load


def write_external(folder, location="weights", **entries):
    """x @ W + 1, with W an initializer, and the ones in an attribute in a function."""
    ones = node("Constant", "", "b", value=numpy_helper.from_array(np.ones(3, "f")))
    shift = function("Shift", ones, node("Add", "x b"))
    model = model_of(node("MatMul", "x w", "h"), call("Shift", "h"), functions=[shift], w=W)
    data = b""
    for tensor in model.graph.initializer[0], model.functions[0].node[0].attribute[0].t:
        given = {"location": location, "offset": len(data), "length": len(tensor.raw_data)}
        for key, value in {**given, **entries}.items():
            tensor.external_data.add(key=key, value=str(value))
        data += tensor.raw_data
        tensor.ClearField("raw_data")
        tensor.data_location = TensorProto.EXTERNAL
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx", data


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def move_and_link(path, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    path.rename(target)
    path.symlink_to(os.path.relpath(target, path.parent))


@pytest.mark.parametrize("location", ["model.onnx_data", "./data/weights"])
@pytest.mark.parametrize("subfolder", ["", "onnx"])
@pytest.mark.slow
def test_weights_are_found_in_hugging_faces_cache(cluster, tmp_path, subfolder, location):
    def check():
        loaded = load_onnx(path, cluster.on("a"))
        np.testing.assert_allclose(loaded.predict(X), X @ W + 1, atol=1e-5)

    blobs, store = tmp_path / "models--a--b/blobs", tmp_path / "blobs"
    path, data = write_external(blobs.parent / "snapshots/0123" / subfolder, location)
    put(path.parent / location, data)
    check()
    move_and_link(path, blobs / "aa11")
    check()
    move_and_link(path.parent / location, blobs / "bb22")
    check()
    # Newer caches link each large blob on to a store that all repositories share.
    move_and_link(blobs / "bb22", store / "bb/bb22")
    with pytest.raises(ValueError, match="outside the model's folder"):
        check()
    (store / ".huggingface-shared-blobs").write_text("1")
    check()
    move_and_link(blobs / "aa11", store / "aa/aa11")
    check()


def test_a_link_to_the_model_alone_finds_the_weights_beside_the_real_file(cluster, tmp_path):
    path, data = write_external(tmp_path / "real")
    put(path.with_name("weights"), data)
    (tmp_path / "latest.onnx").symlink_to(path)
    loaded = load_onnx(tmp_path / "latest.onnx", cluster.on("a"))
    np.testing.assert_allclose(loaded.predict(X), X @ W + 1, atol=1e-5)


@pytest.mark.parametrize("is_linked", [False, True])
@pytest.mark.parametrize(
    "location", ["../other/data", "a/../../other/data", "/", "link", "in/data"]
)
def test_weights_outside_the_models_folder_are_refused(cluster, tmp_path, location, is_linked):
    outside = tmp_path / "other/data"
    path, data = write_external(tmp_path / "model", outside if location == "/" else location)
    put(outside, data)
    path.with_name("link").symlink_to(outside)
    path.with_name("in").symlink_to(outside.parent)
    if is_linked:
        move_and_link(path, tmp_path / "oth/aa11")
    with pytest.raises(ValueError, match=r"external weights.*outside the model's folder"):
        load_onnx(path, cluster)


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"location": "absent"}, "there is no file"),
        ({"location": ""}, "there is no file"),
        ({"location": "loop"}, "there is no file"),
        ({"location": "pipe"}, "there is no file"),
        ({"length": 2**70}, "has only 60"),
        ({"offset": -1}, "not a number of bytes"),
        ({"length": 8}, "too little data|cannot be decoded"),
    ],
)
def test_external_weights_that_cannot_be_read_are_named(cluster, tmp_path, entries, cause):
    path, data = write_external(tmp_path, **entries)
    put(tmp_path / "weights", data)
    (tmp_path / "loop").symlink_to("loop")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match=cause):
        load_onnx(path, cluster)


def tensor(data_type, *dims):
    return TensorProto(name="w", data_type=data_type, dims=dims, raw_data=bytes(16))


def doubling_functions():
    steps = [(call(f"F{n + 1}", "x", "h"), call(f"F{n + 1}", "h")) for n in range(60)]
    return [function(f"F{n}", *nodes) for n, nodes in enumerate([*steps, [node("Relu", "x")]])]


ADD = node("Add", "x w")
DAMAGED = {
    "Add y: its input B is missing": model_of(node("Add", "x -")),
    "its input A is missing": model_of(node("Mul", "- x")),
    "its input W is missing": model_of(node("Conv", "x"), shape=IMAGE),
    "its input inputs is missing": model_of(node("Concat", "x -", axis=0)),
    "its output Y is missing": model_of(node("Relu", "x", "-"), node("Relu", "x")),
    "it has 2 inputs, and the most is 1": model_of(node("Relu", "x x")),
    "its attribute axis is missing": model_of(node("Concat", "x x")),
    "axis is STRING, and should be INT": model_of(node("Softmax", "x", axis="last")),
    "the attribute bias": model_of(node("Conv", "x w", bias=1.0), shape=IMAGE, w=FILTERS),
    "y is defined 2 times": model_of(node("Relu", "x"), node("Tanh", "x")),
    "its input y comes from nowhere": model_of(node("Add", "x y")),
    "unknown element type 99": model_of(ADD, w=tensor(99, 4)),
    "impossible shape": model_of(ADD, w=tensor(TensorProto.FLOAT, -1)),
    "too little data": model_of(ADD, w=tensor(TensorProto.FLOAT, 2**40)),
    "w cannot be decoded": model_of(ADD, w=tensor(TensorProto.FLOAT, 5)),
    "holds object, not real numbers": model_of(ADD, w=np.array(["a"], object)),
    "holds float64, not integers": model_of(node("Reshape", "x w"), w=[np.inf]),
    "makes 2 parts, but has 3": model_of(node("Split", "x w", "a b y"), w=[1, 1]),
    "no index 2 among 2": model_of(node("Gather", "x w"), w=[2]),
    "3 amounts for 2 axes": model_of(node("Pad", "x w"), w=[1, 1, 1]),
    "is too large": model_of(node("Pad", "x w"), w=[0, 0, 0, 2**40]),
    "out of range": model_of(node("Conv", "x w", strides=[1, 2**40]), shape=IMAGE, w=FILTERS),
    "does not suit weights": model_of(node("Conv", "x w", group=0), shape=IMAGE, w=FILTERS),
    "would take 4,398,046,511,104 bytes": model_of(
        node("ConstantOfShape", "s", "w"), ADD, s=[2**20, 2**20]
    ),
    "F calls itself": model_of(call("F", "x"), functions=[function("F", call("F", "x"))]),
    "more than 1,000,000 nodes": model_of(call("F0", "x"), functions=doubling_functions()),
    r"R\\xfflu: this operator": model_of(node("Relu", "x"))
    .SerializeToString()
    .replace(b"Relu", b"R\xfflu"),
    "which opset": onnx.ModelProto(ir_version=8, graph=model_of(node("Relu", "x")).graph),
}


@pytest.mark.parametrize("cause", DAMAGED)
def test_damage_is_named_at_load(load, cause):
    with pytest.raises(ValueError, match=cause):
        load(DAMAGED[cause])


def test_optional_values_may_be_empty_and_nodes_may_be_of_another_opset(load):
    nodes = (
        node("Clip", "x - w", "a"),
        node("Dropout", "a", "b -"),
        node("Unsqueeze", "b", axes=[1]),
    )
    result = load(model_of(*nodes, w=np.float32(0.5))).predict(X)
    np.testing.assert_array_equal(result, np.minimum(X, 0.5)[:, None])


@pytest.mark.parametrize("opset", [5, 7, 8, 9])
def test_old_opsets_may_work_out_shapes_in_integers(load, opset):
    def constant(name, value):
        return node("Constant", "", name, value=numpy_helper.from_array(np.array(value)))

    model = model_of(
        node("Shape", "x", "shape"),
        constant("factors", [2, 1]),
        node("Mul", "shape factors", "doubled"),
        constant("first", [0]),
        node("Gather", "doubled first", "rows"),
        constant("rest", [-1]),
        node("Concat", "rows rest", "lengths", axis=0),
        node("Reshape", "x lengths"),
    )
    model.opset_import[0].version = opset
    np.testing.assert_array_equal(load(model).predict(X), X.reshape(4, 2))


def test_a_node_of_constants_may_leave_an_optional_input_out(load):
    model = model_of(node("Clip", "c - top", "w"), ADD, c=W[:, 0], top=np.float32(4))
    np.testing.assert_array_equal(load(model).predict(X), X + np.minimum(W[:, 0], 4))


def test_a_split_may_leave_parts_unnamed(load):
    model = model_of(node("Split", "x w", "- y -", axis=1), w=[1, 2, 1])
    np.testing.assert_array_equal(load(model).predict(X), X[:, 1:3])


@pytest.mark.slow
@pytest.mark.heavy
def test_deep_graphs_run(load):
    depth = 1501  # of computed values, and of constants
    nodes = [node("Neg", f"c{n}", f"c{n + 1}") for n in range(depth)]
    nodes += [node("Add", f"x c{depth}", "v0")]
    nodes += [node("Neg" if n % 2 else "Abs", f"v{n}", f"v{n + 1}") for n in range(depth)]
    model = model_of(*nodes, node("Identity", f"v{depth}"), c0=np.float32(1))
    np.testing.assert_allclose(load(model).predict(X), abs(X - 1), atol=1e-6)


def sound_models():
    """Between them, they have every kind of operator."""
    window = {"kernel_shape": [2, 2], "strides": [1, 1], "pads": [1, 0, 0, 1]}
    layers = [
        node("Conv", "x w s", "a", kernel_shape=[3, 3], pads=[1] * 4, dilations=[1, 1], group=1),
        node("BatchNormalization", "a s s s s", "b", epsilon=0.1),
        node("MaxPool", "b", "c", **window),
        node("AveragePool", "c", "d", **window),
        node("LRN", "d", "e", size=3),
        node("GlobalAveragePool", "e", "f"),
        node("Flatten", "f", "g", axis=1),
        node("Gemm", "g m s", "h", transB=1),
        node("LayerNormalization", "h s s", "i"),
        node("MatMul", "i m"),
    ]
    moves = [
        node("Pad", "x pads half", "a"),
        node("Slice", "a zero two one one", "b"),
        node("Split", "b halves", "c d", axis=1),
        node("Concat", "d c", "e", axis=1),
        node("Gather", "e halves", "f", axis=1),
        node("Unsqueeze", "f one", "g"),
        node("Transpose", "g", "h", perm=[0, 2, 1]),
        node("Squeeze", "h two", "i"),
        node("Dropout", "i half no", "j"),
        node("Clip", "j half half", "k"),
        node("ReduceSum", "k one", keepdims=0),
    ]
    folded = [
        node("Constant", "", "a", value=numpy_helper.from_array(np.array([1, 4]))),
        node("ConstantOfShape", "a", "b"),
        node("Tile", "b ones", "c"),
        node("Shape", "x", "d"),
        node("Expand", "c d", "e"),
        node("PRelu", "x e", "f"),
        call("F", "f", "g"),
        node("Reshape", "g d", "h"),
        node("Cast", "h", to=1),
    ]
    lists = {"pads": [0, 1, 0, 1], "zero": [0], "one": [1], "two": [2], "halves": [1, 1]}
    softmax = function("F", node("Softmax", "x", "h", axis=1), node("Sum", "h x"))
    return [
        model_of(*layers, shape=IMAGE, w=FILTERS, s=np.ones(2, "f"), m=np.eye(2, dtype="f")),
        model_of(*moves, shape=("n", 4), half=np.float32(0.5), no=False, **lists),
        model_of(*folded, functions=[softmax], ones=[1, 1]),
    ]


def damaged(seed, models):
    generator, model = random.Random(seed), onnx.ModelProto()
    model.CopyFrom(models[seed % len(models)])
    if seed % 4 == 0:
        return damage_bytes(generator, model.SerializeToString())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(generator.choice([1, 1, 2])):
            damage_model(generator, model)
    return model.SerializeToString()


def predict_if_small(loaded):
    shapes = [[n or 2 for n in each.shape or (2, 4)] for each in loaded.inputs]
    if max(np.prod(shape, dtype=float) for shape in shapes) > 1e4:
        return
    network, _ = loaded._network_for(list(map(tuple, shapes)), {})
    if network.working_bytes < 4e5:
        loaded.predict(*(np.ones(shape, x.dtype) for shape, x in zip(shapes, loaded.inputs)))


@pytest.mark.slow
@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_file_damaged_at_random_runs_or_raises_value_error(load):
    models, refused = sound_models(), 0
    for model in models:
        predict_if_small(load(model))
    for seed in SEEDS:
        try:
            predict_if_small(load(damaged(seed, models)))
        except ValueError:
            refused += 1
        except Exception as error:
            raise AssertionError(f"with DAMAGE_SEEDS={seed}:{seed + 1}") from error
    assert len(SEEDS) < 100 or 0.5 < refused / len(SEEDS) < 0.95
