"""Random ONNX graphs of views, maps, reductions and layers, which try fusion and batching.

NumPy follows only the shapes here. ONNX Runtime gives the right values.
"""

import math
import random

import numpy as np
from onnx import TensorProto, helper, numpy_helper

BATCH = 7  # no other length is a multiple of it, so it shows which axis has the samples


class RandomGraph:
    """Values are (name, shape), and all are finite floats.

    Its input `x` has an open batch size, or else a batch of one.
    """

    def __init__(self, seed, is_open):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.constants = [], []
        lengths = self.random.choices([1, 2, 3, 4, 6, 17, 18], k=self.random.choice([1, 2, 3, 3]))
        self.shape = (BATCH if is_open else 1, *lengths)
        values = [("x", self.shape)]
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        while len(values) < 12:
            given = self.random.choice(values[-2:])
            made = self.random.choice(steps)(*given, self.random.choice(values))
            if made and math.prod(made[1]) < 50_000:
                values.append(made)
        self.outputs = [values[-1][0], self.random.choice(values[1:-1])[0]]

    def model(self):
        shape = ["samples" if self.shape[0] == BATCH else 1, *self.shape[1:]]
        graph = helper.make_graph(
            self.nodes,
            "random",
            [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)],
            [helper.make_tensor_value_info(y, TensorProto.FLOAT, None) for y in self.outputs],
            self.constants,
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)

    def add(self, operator, *inputs, **attributes):
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        self.nodes.append(helper.make_node(operator, names, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, value):
        array = np.asarray(value)
        array = array.astype("f") if array.dtype.kind == "f" else array
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def normal(self, *shape):
        return self.numbers.standard_normal(shape)

    def axis(self, shape):
        """Mostly one without the samples."""
        others = [axis for axis, length in enumerate(shape) if length % BATCH]
        return self.random.choice(
            others if others and self.random.random() < 0.93 else range(len(shape))
        )

    def broadcastable(self, shape):
        kept = [n if n % BATCH and self.random.random() < 0.5 else 1 for n in shape]
        return self.normal(*kept[self.random.randrange(len(kept) + 1) :])

    def step_function(self, x, shape, _):
        return self.add(self.random.choice(["Relu", "Tanh", "Neg", "HardSwish"]), x), shape

    def step_gate(self, x, shape, _):
        return self.add(
            "Mul", x, self.add(self.random.choice(["Sigmoid", "HardSigmoid"]), x)
        ), shape

    def step_with_constant(self, x, shape, _):
        operands = [x, self.broadcastable(shape)][:: self.random.choice([1, -1])]
        return self.add(self.random.choice(["Add", "Sub", "Mul"]), *operands), shape

    def step_with_positions(self, x, shape, _):
        """Adds what is as large as a sample. A Resize keeps it from being folded."""
        size = [n if n % BATCH else 1 for n in shape]
        positions = self.normal(*size)
        if self.random.random() < 0.5:
            positions = self.add("Resize", self.normal(*size[:-1], 2), "", "", size)
            positions = (self.step_convolution(positions, size, _, size[1:2]) or [positions])[0]
        return self.add("Add", x, positions), shape

    def step_with_other(self, x, shape, other):
        if len(shape) == len(other[1]) and all(
            a == b or 1 in (a, b) for a, b in zip(shape, other[1])
        ):
            both = np.broadcast_shapes(shape, other[1])
            return self.add(self.random.choice(["Add", "Add", "Max"]), x, other[0]), both

    def step_mask(self, x, shape, _):
        return self.add("Where", self.broadcastable(shape) > 0, x, 0.5), shape

    def step_transpose(self, x, shape, _):
        order = self.random.sample(range(len(shape)), len(shape))
        return self.add("Transpose", x, perm=order), tuple(shape[axis] for axis in order)

    def step_reshape(self, x, shape, _):
        axis = self.random.randrange(len(shape))
        if shape[axis] % 2 == 0 and len(shape) < 6:
            shape = *shape[:axis], *self.random.sample([2, shape[axis] // 2], 2), *shape[axis + 1 :]
        else:
            shape = *shape[:axis], math.prod(shape[axis : axis + 2]), *shape[axis + 2 :]
        return self.add("Reshape", x, list(shape)), shape

    def step_slice(self, x, shape, _):
        axis, step = self.axis(shape), self.random.choice([1, 1, 2, -1])
        start, end = self.random.randrange(shape[axis]), 999 if step > 0 else -999
        length = len(range(shape[axis])[start:end:step])
        return self.add("Slice", x, [start], [end], [axis], [step]), _with(shape, axis, length)

    def step_concat(self, x, shape, other):
        axis = self.axis(shape)
        name, theirs = other if _with(other[1], axis, 0) == _with(shape, axis, 0) else (x, shape)
        if len(theirs) == len(shape):
            return self.add("Concat", x, name, axis=axis), _with(
                shape, axis, shape[axis] + theirs[axis]
            )

    def step_pad(self, x, shape, _):
        axis, mode = self.axis(shape), self.random.choice(["constant", "edge", "reflect", "wrap"])
        if shape[axis] > 2:
            y = self.add("Pad", x, [2, 1], 0.0, [axis], mode=mode)
            return y, _with(shape, axis, shape[axis] + 3)

    def step_gather(self, x, shape, _):
        axis = self.axis(shape)
        picks = self.numbers.integers(-shape[axis], shape[axis], 3)
        return self.add("Gather", x, picks, axis=axis), _with(shape, axis, 3)

    def step_expand(self, x, shape, _):
        if 1 in shape:
            wider = _with(shape, shape.index(1), 3)
            return self.add("Expand", x, list(wider)), wider

    def step_reduce(self, x, shape, _):
        axes = sorted({self.axis(shape), self.axis(shape)})
        name = self.random.choice(["ReduceMean", "ReduceMax", "ReduceL2"])
        return self.add(name, x, axes), tuple(1 if a in axes else n for a, n in enumerate(shape))

    def step_along_an_axis(self, x, shape, _):
        axis, name = self.axis(shape), self.random.choice(["Softmax", "CumSum"])
        return self.add(name, x, axis) if name == "CumSum" else self.add(name, x, axis=axis), shape

    def step_layer_norm(self, x, shape, _):
        return self.add("LayerNormalization", x, *self.normal(2, shape[-1]), epsilon=0.1), shape

    def step_dense(self, x, shape, _):
        outputs = self.random.choice([1, 4, 18])
        weights = self.normal(shape[-1], outputs) / shape[-1] ** 0.5
        return self.add("MatMul", x, weights), (*shape[:-1], outputs)

    def step_attention(self, x, shape, _):
        if (rank := len(shape)) > 1 and shape[-2] < 100:
            turned = self.add("Transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2])
            scores = self.add("Mul", self.add("MatMul", x, turned), 0.5 / shape[-1])
            scores = self.add("Add", scores, self.broadcastable((*shape[:-1], shape[-2])))
            return self.add("MatMul", self.add("Softmax", scores), x), shape

    def step_convolution(self, x, shape, _, channels=()):
        if len(shape) == 4:
            taps, groups = self.random.choice([1, 3]), self.random.choice([1, shape[1]])
            outputs = self.random.choice(channels or [groups, 2 * groups, 4 * groups])
            weights = self.normal(outputs, shape[1] // groups, taps, taps) / taps
            y = self.add(
                "Conv", x, weights, self.normal(outputs), group=groups, pads=[taps // 2] * 4
            )
            return y, _with(shape, 1, outputs)


def _with(shape, axis, length):
    return *shape[:axis], length, *shape[axis + 1 :]
