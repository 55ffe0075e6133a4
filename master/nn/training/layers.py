"""The layers of a `Sequential`. Each backward rule sits beside its forward one.

A layer holds only settings. Shapes here are those of one sample.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Union

import numpy as np

from ...ops.tensor import maps, pools
from ...ops.tensor.activations import RELU, Activation
from ...ops.tensor.arch import Epilogue
from ...ops.training import convolutions, folds, gates, norms, sums
from ...ops.training.convolutions import POINT, Weights
from ...plan.tasks import Scratch
from ...plan.views import Shape, View
from ...plan.windows import ConvShape, Window1D, Windows
from .arguments import number, pair, settle, whole
from .tape import AllReduce, Place, Tape

Size = Union[int, tuple[int, int]]
Tensors = dict[str, np.ndarray]


class Batch(NamedTuple):
    """Densely packed samples, which start at an element of a buffer."""

    buffer: Any
    start: int = 0


Backward = Callable[[Scratch], Scratch]  # from dy to dx; it may overwrite dy
Forward = tuple[Batch, Backward]


@dataclass(frozen=True)
class Layer:
    """The base of the layers. By default a layer has no weights and changes nothing."""

    _channels_last: ClassVar[bool | None] = None  # how it takes images, if it minds
    _operator: ClassVar[str] = "Identity"  # in ONNX
    _activates: ClassVar[bool] = False  # its kernel can apply the activation that follows

    def _output_shape(self, shape: Shape) -> Shape:
        return shape

    def _sizes(self, shape: Shape) -> tuple[int, int]:
        """How many weights it learns, and how many more it keeps."""
        return 0, 0

    def _tensors(self, shape: Shape, learnt: np.ndarray, running: np.ndarray) -> Tensors:
        """Views of its weights, with PyTorch's names and shapes, in the order of ONNX's inputs."""
        return {}

    @property
    def _keeps_shifts(self) -> bool:
        """Whether adding a constant to each channel of its input only does so to its output."""
        return False

    def _work(self, shape: Shape) -> int:
        """Counts the multiplications and additions of its products, for one sample."""
        return 0

    def _forward(self, tape: Tape, place: Place, x: Batch, activation: Activation) -> Forward:
        """Writes its forward launches. Returns its result, and what writes its backward ones."""
        return x, lambda dy: dy

    def _onnx(self) -> tuple[str, dict[str, Any]]:
        """Its ONNX operator, and that operator's attributes."""
        return self._operator, {}


@dataclass(frozen=True)
class _Product(Layer):
    """The base of Dense and Conv, which both run as convolutions."""

    _activates = True

    def _convolution(self, shape: Shape, samples: int = 1) -> ConvShape:
        raise NotImplementedError

    def _sizes(self, shape: Shape) -> tuple[int, int]:
        layer = self._convolution(shape)
        return (layer.depth + 1) * layer.outputs, 0

    def _tensors(self, shape: Shape, learnt: np.ndarray, running: np.ndarray) -> Tensors:
        outputs, inputs, *taps = self._convolution(shape).filter_shape
        filters = learnt[:-outputs].reshape(*taps, inputs, outputs).transpose(3, 2, 0, 1)
        is_matrix = len(self._output_shape(shape)) == 1
        return {"weight": filters[..., 0, 0] if is_matrix else filters, "bias": learnt[-outputs:]}

    def _work(self, shape: Shape) -> int:
        layer = self._convolution(shape)
        return 2 * layer.pixels * layer.depth * layer.outputs

    def _forward(self, tape: Tape, place: Place, x: Batch, activation: Activation) -> Forward:
        arch, weights, backprop = tape.arch, Weights(tape.weights, place.start), tape.backprop
        seen = layer = self._convolution(place.shape, tape.samples)
        taken, given = layer.input_shape[1:], layer.output_shape[1:]
        images = tape.images(x.buffer, taken, x.start)
        shape = folds.padded_shape(images.shape, layer.windows)
        if backprop and shape != images.shape and convolutions.reads_windows_in_place(arch, layer):
            bare, images = images, tape.images(tape.keep(math.prod(shape)), shape[1:])
            tape.add(folds.pad(arch, bare, layer.windows, images))
            down, across = (Window1D(*window[:3]) for window in layer.windows)
            seen = layer._replace(height=shape[2], width=shape[3], windows=(down, across))
        y = tape.images(tape.result(given, x.buffer), given)
        tape.add(convolutions.forward(arch, seen, images, weights, Epilogue(y, None, activation)))

        def backward(dy: Scratch) -> Scratch:
            assert backprop
            total = backprop.gradients[place.number]
            tape.add(convolutions.weight_gradient(arch, seen, images, dy, total, backprop.zeros))
            tape.finish(place)
            dx = tape.delta(taken, dy)
            if place.passes_back:
                slopes, target = tape.images(dy, given), tape.images(dx, taken)
                tape.add(convolutions.input_gradient(arch, layer, slopes, weights, target))
            return dx

        return Batch(y.buffer), backward


@dataclass(frozen=True)
class Dense(_Product):
    """A fully connected layer, which flattens its input.

    As the last layer, `Dense()` has as many units as the targets need.
    """

    units: int | None = None
    _channels_last, _keeps_shifts = False, True

    def __post_init__(self) -> None:
        settle(self, units=None if self.units is None else whole("units", self.units))

    def _output_shape(self, shape: Shape) -> Shape:
        if self.units is None:
            raise ValueError("only the last Dense of a net that is fitted may leave out its units")
        return (self.units,)

    def _convolution(self, shape: Shape, samples: int = 1) -> ConvShape:
        return ConvShape(samples, 1, 1, 1, math.prod(shape), self.units or 0, POINT)

    def _onnx(self) -> tuple[str, dict[str, Any]]:
        return "Gemm", {"transB": 1}


class _Sliding:
    """What the layers that slide a window share."""

    size: Any
    stride: Any
    padding: Any
    _operator: ClassVar[str]

    def _settle_window(self, stride: Any) -> None:
        size, padding = pair("size", self.size), self.padding
        stride = pair("stride", stride)
        if isinstance(padding, str) and padding in ("same", "valid"):
            if padding == "same" and (stride != (1, 1) or not size[0] % 2 == size[1] % 2 == 1):
                raise ValueError("padding='same' needs a stride of 1 and an odd size")
            padding = (size[0] // 2, size[1] // 2) if padding == "same" else 0
        settle(self, size=size, stride=stride, padding=pair("padding", padding, 0))

    @property
    def _windows(self) -> Windows:
        down, across = (
            Window1D(size, stride, 1, padding, padding)
            for size, stride, padding in zip(self.size, self.stride, self.padding)
        )
        return down, across

    @property
    def _keeps_shifts(self) -> bool:
        return not any(self.padding)

    def _slid_over(self, shape: Shape) -> Shape:
        if len(shape) != 3:
            raise ValueError("it takes samples of (channels, height, width)")
        result = folds.pooled_shape((1, *shape), self._windows)[1:]
        if min(result) < 1:
            raise ValueError("the window is larger than the padded image")
        return result

    def _onnx(self) -> tuple[str, dict[str, Any]]:
        window = {"kernel_shape": self.size, "strides": self.stride, "pads": self.padding * 2}
        return self._operator, window


@dataclass(frozen=True)
class Conv(_Sliding, _Product):
    """A two-dimensional convolution, with a bias."""

    filters: int
    size: Size
    stride: Size = 1
    padding: Size | str = 0
    _channels_last, _operator = True, "Conv"

    def __post_init__(self) -> None:
        settle(self, filters=whole("filters", self.filters))
        self._settle_window(self.stride)

    def _output_shape(self, shape: Shape) -> Shape:
        return self.filters, *self._slid_over(shape)[1:]

    def _convolution(self, shape: Shape, samples: int = 1) -> ConvShape:
        return ConvShape(samples, shape[1], shape[2], 1, shape[0], self.filters, self._windows)


@dataclass(frozen=True)
class _Pool(_Sliding, Layer):
    size: Size = 2
    stride: Size | None = None
    padding: Size = 0
    _channels_last = True

    def __post_init__(self) -> None:
        self._settle_window(self.size if self.stride is None else self.stride)
        if any(2 * window.before > window.taps for window in self._windows):
            raise ValueError(f"a padding of {self.padding} is over half the size, {self.size}")

    def _output_shape(self, shape: Shape) -> Shape:
        return self._slid_over(shape)

    def _forward(self, tape: Tape, place: Place, x: Batch, activation: Activation) -> Forward:
        arch, windows, shape = tape.arch, self._windows, self._output_shape(place.shape)
        images = tape.images(x.buffer, place.shape, x.start)
        y, is_maximum = tape.images(tape.result(shape, x.buffer), shape), isinstance(self, MaxPool)
        winners = tape.keep(y.size) if is_maximum and tape.backprop and place.passes_back else None
        if winners:
            tape.add(folds.pool_winners(arch, images, windows, y, winners))
        else:
            kind = "maximum" if is_maximum else "padded_mean"
            tape.add(pools.pool(arch, kind, y, images, windows))

        def backward(dy: Scratch) -> Scratch:
            dx = tape.delta(place.shape, dy)
            tape.add(folds.unpool(arch, dy, winners, windows, tape.images(dx, place.shape)))
            return dx

        return Batch(y.buffer), backward


@dataclass(frozen=True)
class MaxPool(_Pool):
    """The maximum of each window."""

    _keeps_shifts, _operator = True, "MaxPool"


@dataclass(frozen=True)
class AveragePool(_Pool):
    """The mean of each window. The padding counts towards it, as in PyTorch."""

    def _onnx(self) -> tuple[str, dict[str, Any]]:
        return "AveragePool", {**super()._onnx()[1], "count_include_pad": 1}


@dataclass(frozen=True)
class _Activating(Layer):
    """The base of the activations. One gets a pass only if the layer before cannot apply it."""

    _activation: ClassVar[Activation]

    def _forward(self, tape: Tape, place: Place, x: Batch, activation: Activation) -> Forward:
        size = tape.samples * math.prod(place.shape)
        y, given = tape.result(place.shape, x.buffer), View(x.buffer, (size,), (1,), x.start)
        tape.add(maps.apply(tape.arch, "copy", View.dense(y, (size,)), given, given, activation))
        return Batch(y), lambda dy: dy


@dataclass(frozen=True)
class ReLU(_Activating):
    _activation, _operator = RELU, "Relu"


@dataclass(frozen=True)
class Logistic(_Activating):
    _activation, _operator = Activation("sigmoid"), "Sigmoid"


@dataclass(frozen=True)
class Tanh(_Activating):
    _activation, _operator = Activation("tanh"), "Tanh"


@dataclass(frozen=True)
class Flatten(Layer):
    _channels_last, _keeps_shifts = False, True

    def _output_shape(self, shape: Shape) -> Shape:
        return (math.prod(shape),)


@dataclass(frozen=True)
class Dropout(Layer):
    """In training, zeroes each element with probability `rate`, and scales up the others."""

    rate: float = 0.5

    def __post_init__(self) -> None:
        settle(self, rate=number("rate", self.rate, below=1))

    def _forward(self, tape: Tape, place: Place, x: Batch, activation: Activation) -> Forward:
        if not (backprop := tape.backprop):
            return x, lambda dy: dy

        def drop(source: Batch, target: Scratch) -> Scratch:
            rows = tape.images(source.buffer, (math.prod(place.shape),), source.start)
            draw = backprop.key, place.number, backprop.first_slot
            tape.add(gates.drop_out(tape.arch, self.rate, rows, target, *draw))
            return target

        return Batch(drop(x, tape.result(place.shape, x.buffer))), lambda dy: drop(Batch(dy), dy)


@dataclass(frozen=True)
class BatchNorm(Layer):
    """Normalises each channel of images, or each element of vectors, over the batch."""

    momentum: float = 0.1
    epsilon: float = 1e-5
    _channels_last = _activates = True

    def __post_init__(self) -> None:
        momentum = 1.0 if self.momentum == 1 else number("momentum", self.momentum, below=1)
        settle(self, momentum=momentum, epsilon=number("epsilon", self.epsilon, positive=True))

    def _output_shape(self, shape: Shape) -> Shape:
        if len(shape) not in (1, 3):
            raise ValueError("it takes vectors, or samples of (channels, height, width)")
        return shape

    def _sizes(self, shape: Shape) -> tuple[int, int]:
        return 2 * shape[0], 2 * shape[0]

    def _tensors(self, shape: Shape, learnt: np.ndarray, running: np.ndarray) -> Tensors:
        names = "weight", "bias", "running_mean", "running_var"
        return dict(zip(names, [*learnt.reshape(2, -1), *running.reshape(2, -1)]))

    def _forward(self, tape: Tape, place: Place, x: Batch, activation: Activation) -> Forward:
        arch, backprop, channels = tape.arch, tape.backprop, place.shape[0]
        pixels = math.prod(place.shape[1:])
        rows = View.dense(x.buffer, (tape.samples * pixels, channels))._replace(start=x.start)
        momentum = 1 if backprop and backprop.is_whole_set else self.momentum
        norm = norms.Norm(tape.weights, *place[2:4], channels, momentum, self.epsilon)
        factors, batch = tape.keep(norms.FACTORS * channels), None
        if backprop:
            moments = tape.summed("moments", place, size := norms.MOMENTS * channels)
            tape.add(norms.moments(arch, rows, moments), AllReduce(moments, size, is_moments=True))
            batch = moments, backprop.kept
        y = View.dense(tape.result(place.shape, x.buffer), rows.shape)
        tape.add(norms.factors(arch, norm, factors, batch))
        tape.add(
            maps.apply(arch, "affine", y, rows, View.dense(factors, (1, channels)), activation)
        )

        def backward(dy: Scratch) -> Scratch:
            assert backprop
            total = tape.summed("sums", place, size := norms.SUMS * channels)
            parts, count = norms.partial_sums(arch, rows, dy, factors)
            tape.add(sums.add_parts(arch, parts, count, (1, size), sums.Total(total)))
            tape.add(sums.add_parts(arch, total, 1, (1, size), backprop.gradients[place.number]))
            if place.passes_back:
                tape.add(AllReduce(total, size))
                tape.add(norms.pass_back(arch, rows, dy, factors, total, backprop.batch * pixels))
            tape.finish(place)
            return dy

        return Batch(y.buffer), backward

    def _onnx(self) -> tuple[str, dict[str, Any]]:
        return "BatchNormalization", {"epsilon": self.epsilon}


KINDS = Dense, Conv, MaxPool, AveragePool, ReLU, Logistic, Tanh, Flatten, Dropout, BatchNorm
