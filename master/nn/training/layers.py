"""The layers of a `Sequential`. Each holds only settings, and adds its nodes to a graph."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Union

import numpy as np

from ...ops.tensor import folds
from ...ops.tensor.transposed import WEIGHT_ORDER
from ...ops.training.norms import FACTORS
from ...plan.views import View
from ...plan.windows import Window1D, Windows
from ..graph.nodes import BatchNormalize, RandomDrop, WholeBatch
from .arguments import number, pair, settle, whole
from .tracing import LayerTracer

Size = Union[int, tuple[int, int]]
Tensors = dict[str, np.ndarray]
_CHANNELS_LAST = 0, 2, 3, 1


@dataclass(frozen=True)
class Layer:
    """The base of the layers."""

    _operator: ClassVar[str] = "Identity"  # in ONNX
    _is_activation: ClassVar[bool] = False
    _is_product: ClassVar[bool] = False  # it has a matrix of weights, and then biases
    _takes_maximum: ClassVar[bool] = False

    @property
    def _keeps_shifts(self) -> bool:
        """Whether adding a constant to each channel of its input only does so to its output."""
        return False

    def _trace(self, tracer: LayerTracer, x: View) -> View:
        """Adds its nodes to the graph, for a dense batch of samples. Returns its results."""
        raise NotImplementedError

    def _onnx(self) -> tuple[str, dict[str, Any]]:
        """Its ONNX operator, and that operator's attributes."""
        return self._operator, {}


def _flat(tracer: LayerTracer, x: View) -> View:
    return tracer.graph.reshape(x, (x.shape[0], math.prod(x.shape[1:])))


@dataclass(frozen=True)
class Dense(Layer):
    """A fully connected layer, which flattens its input.

    As the last layer, `Dense()` has as many units as the targets need.
    """

    units: int | None = None
    _is_product = _keeps_shifts = True

    def __post_init__(self) -> None:
        settle(self, units=None if self.units is None else whole("units", self.units))

    def _trace(self, tracer: LayerTracer, x: View) -> View:
        if self.units is None:
            raise ValueError("only the last Dense of a net that is fitted may leave out its units")
        x = _flat(tracer, x)
        weights = tracer.learnt("weight", (self.units, x.shape[1]), (1, 0))
        return tracer.graph.dense(x, weights, tracer.learnt("bias", (self.units,)))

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
            spans = [(n - 1) * step for n, step in zip(size, self._dilation)]
            if padding == "same" and (stride != (1, 1) or spans[0] % 2 or spans[1] % 2):
                raise ValueError("padding='same' needs a stride of 1 and an odd size")
            padding = (spans[0] // 2, spans[1] // 2) if padding == "same" else 0
        settle(self, size=size, stride=stride, padding=pair("padding", padding, 0))

    @property
    def _dilation(self) -> Any:
        return 1, 1

    @property
    def _windows(self) -> Windows:
        down, across = map(Window1D, self.size, self.stride, self._dilation, *[self.padding] * 2)
        return down, across

    @property
    def _keeps_shifts(self) -> bool:
        return not any(self.padding)

    def _images(self, tracer: LayerTracer, x: View) -> View:
        if len(x.shape) != 4:
            raise ValueError("it takes samples of (channels, height, width)")
        return tracer.graph.arranged(x, _CHANNELS_LAST)

    def _onnx(self) -> tuple[str, dict[str, Any]]:
        window = {"kernel_shape": self.size, "strides": self.stride, "pads": self.padding * 2}
        return self._operator, window


@dataclass(frozen=True)
class Conv(_Sliding, Layer):
    """A two-dimensional convolution, with a bias."""

    filters: int
    size: Size
    stride: Size = 1
    padding: Size | str = 0
    # Layers in older pickles lack these two, and so have exactly their defaults.
    dilation: Size = (1, 1)
    groups: int = 1
    _is_product, _operator = True, "Conv"

    def __post_init__(self) -> None:
        settle(self, filters=whole("filters", self.filters), groups=whole("groups", self.groups))
        settle(self, dilation=pair("dilation", self.dilation))
        self._settle_window(self.stride)
        if self.filters % self.groups:
            raise ValueError(f"{self.groups} groups do not divide {self.filters} filters")

    @property
    def _dilation(self) -> Any:
        return self.dilation

    def _trace(self, tracer: LayerTracer, x: View) -> View:
        x = self._images(tracer, x)
        inputs, left_over = divmod(x.shape[1], self.groups)
        if left_over:
            raise ValueError(f"{self.groups} groups do not divide {x.shape[1]} channels")
        shape = self.filters, inputs, *(window.taps for window in self._windows)
        weights = tracer.learnt("weight", shape, WEIGHT_ORDER)
        bias = tracer.learnt("bias", (self.filters,))
        return tracer.graph.convolve(x, weights, self.groups, self._windows, bias)

    def _onnx(self) -> tuple[str, dict[str, Any]]:
        return "Conv", {**super()._onnx()[1], "dilations": self.dilation, "group": self.groups}


@dataclass(frozen=True)
class _Pool(_Sliding, Layer):
    size: Size = 2
    stride: Size | None = None
    padding: Size = 0

    def __post_init__(self) -> None:
        self._settle_window(self.size if self.stride is None else self.stride)
        if any(2 * window.before > window.taps for window in self._windows):
            raise ValueError(f"a padding of {self.padding} is over half the size, {self.size}")

    def _trace(self, tracer: LayerTracer, x: View) -> View:
        x, kind = self._images(tracer, x), "maximum" if self._takes_maximum else "padded_mean"
        size = folds.pooled_shape(x.shape, self._windows)[2:]
        return tracer.graph.pool(kind, x, self._windows, size)


@dataclass(frozen=True)
class MaxPool(_Pool):
    """The maximum of each window."""

    _keeps_shifts = _takes_maximum = True
    _operator = "MaxPool"


@dataclass(frozen=True)
class AveragePool(_Pool):
    """The mean of each window. The padding counts towards it, as in PyTorch."""

    def _onnx(self) -> tuple[str, dict[str, Any]]:
        return "AveragePool", {**super()._onnx()[1], "count_include_pad": 1}


@dataclass(frozen=True)
class _Activating(Layer):
    _is_activation = True
    _operation: ClassVar[tuple[Any, ...]]  # its name, and its constants

    def _trace(self, tracer: LayerTracer, x: View) -> View:
        return tracer.graph.apply(self._operation[0], x, *self._operation[1:])


@dataclass(frozen=True)
class ReLU(_Activating):
    _operation, _operator = ("clamp", 0, math.inf), "Relu"


@dataclass(frozen=True)
class Logistic(_Activating):
    _operation, _operator = ("sigmoid",), "Sigmoid"


@dataclass(frozen=True)
class Tanh(_Activating):
    _operation, _operator = ("tanh",), "Tanh"


@dataclass(frozen=True)
class Flatten(Layer):
    _keeps_shifts = True

    def _trace(self, tracer: LayerTracer, x: View) -> View:
        return _flat(tracer, x)


@dataclass(frozen=True)
class Dropout(Layer):
    """In training, zeroes each element with probability `rate`, and scales up the others."""

    rate: float = 0.5

    def __post_init__(self) -> None:
        settle(self, rate=number("rate", self.rate, below=1))

    def _trace(self, tracer: LayerTracer, x: View) -> View:
        if not (training := tracer.training):
            return x
        # The draw follows the order in memory, so released checkpoints resume with the same one.
        y, table = tracer.graph.new(x.shape, order=x.order), (x.shape[0], x.size // x.shape[0])
        rows = [View.dense(each.buffer, table)._replace(start=each.start) for each in (y, x)]
        draw = training.key, tracer.number, training.first_slot
        tracer.graph.add(RandomDrop(rows[0], rows[1], self.rate, *draw))
        return y


@dataclass(frozen=True)
class BatchNorm(Layer):
    """Normalises each channel of images, or each element of vectors, over the batch."""

    momentum: float = 0.1
    epsilon: float = 1e-5

    def __post_init__(self) -> None:
        momentum = 1.0 if self.momentum == 1 else number("momentum", self.momentum, below=1)
        settle(self, momentum=momentum, epsilon=number("epsilon", self.epsilon, positive=True))

    def _trace(self, tracer: LayerTracer, x: View) -> View:
        if len(x.shape) not in (2, 4):
            raise ValueError("it takes vectors, or samples of (channels, height, width)")
        graph, channels, batch = tracer.graph, x.shape[1], None
        order = _CHANNELS_LAST if len(x.shape) == 4 else None
        x, y = graph.arranged(x, order), graph.new(x.shape, order=order)
        table = x.size // channels, channels
        rows = [View.dense(each.buffer, table)._replace(start=each.start) for each in (y, x)]
        scales, _ = (tracer.learnt(name, (channels,)) for name in ("weight", "bias"))
        means, _ = (tracer.running(name, channels) for name in ("running_mean", "running_var"))
        if training := tracer.training:
            momentum = 1 if training.is_whole_set else self.momentum
            batch = WholeBatch(training.batch, momentum, training.kept)
        factors = graph.new((FACTORS, channels))
        graph.add(BatchNormalize(rows[0], rows[1], factors, scales, means, self.epsilon, batch))
        return y

    def _onnx(self) -> tuple[str, dict[str, Any]]:
        return "BatchNormalization", {"epsilon": self.epsilon}


@dataclass(frozen=True)
class Residual(Layer):
    """Adds its input to what its layers make of that input, which must have the same shape."""

    layers: Sequence[Layer]

    def __post_init__(self) -> None:
        settle(self, layers=checked_layers(self.layers))
        if not self.layers:
            raise ValueError("a Residual needs at least one layer")

    def _trace(self, tracer: LayerTracer, x: View) -> View:
        y = tracer.trace(self.layers, x)
        if y.shape != x.shape:
            raise ValueError(f"its layers give shape {y.shape[1:]}, which cannot be added to that")
        return tracer.graph.apply("add", y, x)


KINDS = (
    *(Dense, Conv, MaxPool, AveragePool, ReLU, Logistic, Tanh),
    *(Flatten, Dropout, BatchNorm, Residual),
)


def checked_layers(layers: Any) -> tuple[Layer, ...]:
    if not isinstance(layers, (list, tuple)):
        raise TypeError(f"layers must be a list of layers, not {layers!r:.80}")
    if odd := [layer for layer in layers if type(layer) not in KINDS]:
        raise TypeError(f"layers are such as Dense(10) and ReLU(), not {odd[0]!r:.80}")
    return tuple(layers)
