"""Convolutions, beside PyTorch."""

from __future__ import annotations

import functools
import statistics
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from comparison import Comparison, comparison
from contender import Configurations, Work, local_cluster, only
from measure import IS_TINY, judge, print_text

# As (batch, inputs, outputs, side, taps, stride).
IN_AND_OUT = [
    (32, 48, 48, 56, 3, 1),
    (32, 64, 64, 56, 3, 1),
    (32, 256, 256, 14, 3, 1),
    (16, 67, 101, 45, 3, 1),
    (32, 128, 128, 56, 3, 2),
    (1, 64, 64, 512, 3, 1),
    (32, 48, 128, 27, 5, 1),
    (32, 96, 256, 27, 5, 1),
    (8, 48, 48, 32, 5, 1),
    (1, 64, 64, 56, 3, 1),
]


def resnet_layers() -> list[tuple[int, ...]]:
    """Its 23 different ones."""
    layers, inputs, side = [(3, 64, 224, 7, 2)], 64, 56
    for width, stride in (64, 1), (128, 2), (256, 2), (512, 2):
        layers += (inputs, width, side, 1, 1), (width, width, side, 3, stride)
        layers.append((inputs, 4 * width, side, 1, stride))
        inputs, side = 4 * width, side // stride
        layers += (
            (width, inputs, side, 1, 1),
            (inputs, width, side, 1, 1),
            (width, width, side, 3, 1),
        )
    return [(32, *layer) for layer in dict.fromkeys(layers)]


def in_clspan(is_resident: bool, arrays: list[np.ndarray], *window: int) -> Configurations:
    cluster = local_cluster()
    given = [cluster.array(array) for array in arrays] if is_resident else arrays

    def run() -> Any:
        y = cluster.conv2d(*given, *window)
        cluster.finish()
        return y

    return only(Work(run, np.asarray))


def in_pytorch(
    is_resident: bool, arrays: list[np.ndarray], stride: int, padding: int
) -> Configurations:
    """With resident arrays clspan keeps its weights packed, so PyTorch may too. It then also gets
    its images in whichever layout it likes, and leaves the result so. Otherwise both start from
    NCHW arrays in each call, and end with one."""
    import torch
    from torch.nn.functional import conv2d

    warnings.simplefilter("ignore")  # that TorchScript is deprecated
    torch.set_grad_enabled(False)
    x, w, bias = map(torch.from_numpy, arrays)
    window = [stride] * 2, [padding] * 2

    def last(tensor: Any) -> Any:
        return tensor.contiguous(memory_format=torch.channels_last)

    def module() -> Any:
        layer = torch.nn.Conv2d(x.shape[1], len(w), w.shape[2], *window)
        layer.load_state_dict({"weight": w, "bias": bias})
        return layer.eval()

    def packed_channels_last() -> Callable[[], Any]:
        """The operators that `torch.compile` chooses for frozen weights."""
        onednn, geometry = torch.ops.mkldnn, (*window[::-1], [1, 1], 1)
        packed = onednn._reorder_convolution_weight(last(w), *geometry, x.shape)
        given = last(x), packed, bias, *geometry, "none", [], ""
        return functools.partial(onednn._convolution_pointwise, *given)

    def packed_blocked() -> Callable[[], Any]:
        """A layer that changes nothing gives the images as another layer would leave them."""
        from torch.utils.mkldnn import to_mkldnn

        images = conv2d(x.to_mkldnn(), torch.eye(x.shape[1])[..., None, None])
        given = images if x.shape[1] >= 8 else x.to_mkldnn()  # a first layer reads planes
        return functools.partial(to_mkldnn(module()), given)

    def frozen() -> Callable[[], Any]:
        script = torch.jit.optimize_for_inference(torch.jit.trace(module(), x, check_trace=False))
        script(x), script(x)  # it profiles one call, and optimises in the next
        return functools.partial(script, x)

    def as_array(y: Any) -> np.ndarray:
        return y.to_dense().contiguous().numpy()

    def configure(prepare: Callable[[], Callable[[], Any]], threads: int) -> Work:
        torch.set_num_threads(threads)
        run = prepare()
        return Work(run, as_array) if is_resident else Work(lambda: as_array(run()))

    ways = {"NCHW": lambda: lambda: conv2d(x, w, bias, *window)}
    if is_resident:
        ways["channels-last"] = lambda: functools.partial(conv2d, last(x), last(w), bias, *window)
    else:
        ways["channels-last"] = lambda: lambda: conv2d(last(x), last(w), bias, *window)
    if is_resident and torch.backends.mkldnn.is_available():
        ways["packed, channels-last"], ways["packed, blocked"] = (
            packed_channels_last,
            packed_blocked,
        )
        ways["frozen TorchScript"] = frozen
    return {name: functools.partial(configure, prepare) for name, prepare in ways.items()}


def compare(
    sides: Comparison, layer: tuple[int, ...], is_resident: bool, target: str = ""
) -> float:
    """Rates count the operations of a direct sum. Returns their ratio."""
    batch, inputs, outputs, side, taps, stride = layer
    batch, side = (1, min(side, 14)) if IS_TINY else (batch, side)
    random = np.random.default_rng(layer)
    shapes = (batch, inputs, side, side), (outputs, inputs, taps, taps), outputs
    arrays = [random.standard_normal(shape, np.float32) for shape in shapes]
    outcome = sides.measure(in_clspan, in_pytorch, is_resident, arrays, stride, taps // 2)
    ours, expected = outcome.results
    assert ours.shape == expected.shape
    assert abs(ours - expected).max() <= 2e-5 * abs(expected).max()
    operations = 2 * expected.size * inputs * taps**2
    name = f"{batch} x {inputs} x {side}², {outputs} filters of {taps}², stride {stride}"
    outcome.show(name, lambda seconds: f"{operations / seconds / 1e9:.0f} GFLOP/s", target)
    return outcome.ratio


def resident() -> None:
    with comparison("torch") as sides:
        ratios = [compare(sides, layer, True) for layer in resnet_layers()[:: 5 if IS_TINY else 1]]
    mean = statistics.geometric_mean(ratios)
    print_text(f"The geometric mean of the ratios is {mean:.2f}.")
    judge("ResNet-50's layers", mean, ">= 1.0")


def in_and_out() -> None:
    with comparison("torch") as sides:
        for layer in IN_AND_OUT[:: 5 if IS_TINY else 1]:
            compare(sides, layer, False, ">= 0.7")
