"""Small networks with the shapes of the classic ones, and ways to write and check them."""

import math
import warnings
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper
from torch import nn
from torch.nn import functional

from master.ops.tensor import columns

onnxruntime.set_default_logger_severity(3)
torch.set_num_threads(1)


def numbers(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def turning_images(is_turned):
    """Within it, conv2d on a CPU always turns its images channels-last, or never does."""
    usual = columns.work

    def work(arch, layer):
        return math.inf if is_turned or usual(arch, layer) == math.inf else 0

    return mock.patch.object(columns, "work", work)


def layer(inputs, outputs, taps, stride=1, groups=1, activation=nn.ReLU):
    convolution = nn.Conv2d(inputs, outputs, taps, stride, taps // 2, groups=groups, bias=False)
    norm = nn.BatchNorm2d(outputs)
    for values in norm.weight.data, norm.bias.data, norm.running_mean, norm.running_var:
        values.uniform_(0.5, 1.5)
    return nn.Sequential(convolution, norm, activation())


class Classic(nn.Module):
    """One block of each: ResNet, Inception, DenseNet, ShuffleNet v2, MobileNet v2 and v3."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(layer(3, 10, 5, 2), nn.MaxPool2d(3, 2, ceil_mode=True))
        self.residual = nn.Sequential(layer(10, 6, 1), layer(6, 10, 3, activation=nn.Identity))
        self.branches = nn.ModuleList([layer(10, 5, 1), nn.Conv2d(10, 7, (1, 3), padding=(0, 1))])
        self.dense = nn.Sequential(nn.BatchNorm2d(22), nn.ReLU(), nn.Conv2d(22, 18, 1))
        self.half_ = layer(9, 9, 3, groups=9, activation=nn.ReLU6)
        self.expand = layer(18, 36, 1, groups=2, activation=nn.Hardswish)
        self.squeeze = nn.Sequential(nn.Conv2d(36, 4, 1), nn.SiLU(), nn.Conv2d(4, 36, 1))
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(36, 11))

    def forward(self, x):
        x = torch.cat([x[:, n].unsqueeze(1) * (n + 1) - 0.5 for n in range(3)], 1)
        x = self.stem(x)
        x = functional.relu(x + self.residual(x))
        pooled = functional.avg_pool2d(x, 3, 1, 1)
        x = self.dense(torch.cat([*(branch(x) for branch in self.branches), pooled], 1))
        kept, changed = x.chunk(2, 1)
        x = torch.cat([kept, self.half_(changed)], 1)
        n, _, height, width = x.shape
        x = x.view(n, 2, 9, height, width).transpose(1, 2).reshape(n, -1, height, width)
        x = self.expand(x)
        x = x * functional.hardsigmoid(self.squeeze(functional.adaptive_avg_pool2d(x, 1)))
        return self.head(x.mean([2, 3])), x.flatten(1).softmax(1)


def export(module, path, shape, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module.eval(), (torch.zeros(shape),), path, input_names=["x"], **options)
    return path


def write(path, nodes, shape, constants=None, opset=17, dtype=onnx.TensorProto.FLOAT):
    """Each node is (operator, inputs, output, attributes). The input is x, and the output y."""
    graph = helper.make_graph(
        [helper.make_node(op, xs.split(), y.split(), **dict(*rest)) for op, xs, y, *rest in nodes],
        "test",
        [helper.make_tensor_value_info("x", dtype, shape)],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        [numpy_helper.from_array(np.asarray(v), name) for name, v in (constants or {}).items()],
    )
    opsets = [helper.make_opsetid("", opset)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)
    return path


def run_onnx_runtime(path, x):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run(None, {session.get_inputs()[0].name: x})[0]


def assert_close(ours, expected):
    assert ours.shape == expected.shape
    np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-4 * abs(expected).max())
