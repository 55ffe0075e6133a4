"""PyTorch's equivalents of clspan's layers."""

import numpy as np
import torch
from torch import nn as tnn

from master import nn


class Flat(tnn.Linear):
    def forward(self, x):
        return super().forward(x.flatten(1))


class Added(tnn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def module_of(layer, shape):
    """`shape` is that of a sample that it takes."""
    if isinstance(layer, nn.Dense):
        return Flat(int(np.prod(shape)), layer.units)
    if isinstance(layer, nn.Conv):
        window = layer.size, layer.stride, layer.padding, layer.dilation
        return tnn.Conv2d(shape[0], layer.filters, *window, layer.groups)
    if isinstance(layer, nn.Residual):
        return Added(*modules_of(layer.layers, shape))
    if isinstance(layer, (nn.MaxPool, nn.AveragePool)):
        kind = tnn.MaxPool2d if isinstance(layer, nn.MaxPool) else tnn.AvgPool2d
        return kind(layer.size, layer.stride, layer.padding)
    if isinstance(layer, nn.BatchNorm):
        kind = tnn.BatchNorm2d if len(shape) == 3 else tnn.BatchNorm1d
        return kind(shape[0], layer.epsilon, layer.momentum)
    plain = {
        nn.ReLU: tnn.ReLU,
        nn.Logistic: tnn.Sigmoid,
        nn.Tanh: tnn.Tanh,
        nn.Flatten: tnn.Flatten,
    }
    return plain[type(layer)]()


def modules_of(layers, shape):
    modules = []
    for layer in layers:
        modules.append(module_of(layer, shape))
        shape = tuple(modules[-1].eval()(torch.zeros(1, *shape)).shape[1:])
    return modules


def twin_of(net, shape):
    """In float64, with the same weights."""
    twin = tnn.Sequential(*modules_of(net.layers, shape)).double().train()
    weights = {name: torch.from_numpy(x) for name, x in net.get_weights().items()}
    assert not twin.load_state_dict(weights, strict=False).unexpected_keys
    return twin


def loss_of(twin, x, y, weights=None):
    """Integers are classes, and reals are targets."""
    outputs, y = twin(torch.from_numpy(x).double()), torch.from_numpy(y)
    if y.is_floating_point():
        each = (outputs - y) ** 2
    else:
        each = tnn.functional.cross_entropy(outputs, y, reduction="none")
    if weights is None:
        return each.mean()
    weights = torch.from_numpy(weights)
    weights = weights.reshape(weights.shape + (1,) * (each.ndim - weights.ndim)).expand_as(each)
    return (each * weights).sum() / weights.sum()


def assert_alike(ours, theirs, tolerance=3e-5):
    """Relative to the largest of all, since some gradients are zero but for rounding."""
    theirs = {name: np.asarray(x) for name, x in theirs.items() if "num_batches" not in name}
    assert ours.keys() == theirs.keys()
    scale = max(abs(x).max() for x in theirs.values())
    for name, x in theirs.items():
        np.testing.assert_allclose(ours[name], x, rtol=0, atol=tolerance * scale, err_msg=name)


def check_gradients(cluster, layers, shape, samples=5, dtype="float32", loss=None):
    random = np.random.default_rng(0)
    loss = loss or ("cross_entropy" if isinstance(layers[-1], nn.Dense) else "squared_error")
    net = nn.Sequential(layers, loss=loss, random_state=0, dtype=dtype, cluster=cluster)
    weights = net.build(shape).get_weights()
    net.set_weights(
        {k: x + random.uniform(0, 0.1, x.shape) * (x.ndim == 1) for k, x in weights.items()}
    )
    twin, x = twin_of(net, shape), random.normal(size=(samples, *shape)).astype(dtype)
    tolerance = 3e-5 if dtype == "float32" else 1e-12
    expected = twin.eval()(torch.from_numpy(x).double()).detach().numpy()
    assert_alike({"outputs": net.outputs(x)}, {"outputs": expected}, tolerance)
    if loss == "cross_entropy":
        y = random.integers(expected.shape[1], size=samples)
    else:
        y = random.normal(size=expected.shape)
    value, gradients = net.gradients(x, y)
    (theirs := loss_of(twin.train(), x, y)).backward()
    assert_alike({"loss": value}, {"loss": theirs.item()}, tolerance)
    assert_alike(gradients, {name: each.grad for name, each in twin.named_parameters()}, tolerance)
