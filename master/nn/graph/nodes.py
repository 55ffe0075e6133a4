"""The few operations that every network is made of, forwards and backwards.

Views have `Value`s for buffers. Images are NCHW views whose channels are innermost in memory.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeVar

from ...ops.tensor.activations import IDENTITY, Activation
from ...ops.tensor.expressions import Expression
from ...ops.tensor.methods import MOVE_COST
from ...ops.training.sums import Total
from ...plan.views import View
from ...plan.windows import ConvShape, Windows

N = TypeVar("N", bound="Primitive")


@dataclass(eq=False)
class Primitive:
    """A node of a graph. It writes the view `y`, and reads the views in its other fields."""

    y: View
    _WRITTEN: ClassVar[tuple[str, ...]] = ("y",)
    _SHARED: ClassVar[tuple[str, ...]] = ()  # views whose axes are not those of `y`

    @property
    def independent_axes(self) -> int:
        """How many leading axes it treats one index at a time."""
        return 1

    @property
    def work(self) -> float:
        """Estimates its cost, in floating-point operations or their like."""
        return MOVE_COST * sum(view.distinct.size for view in self.aligned)

    @property
    def writes(self) -> list[View]:
        return self._views(lambda name: name in self._WRITTEN)

    @property
    def reads(self) -> list[View]:
        return self._views(lambda name: name not in self._WRITTEN)

    @property
    def aligned(self) -> list[View]:
        """The views that share its independent axes."""
        return self._views(lambda name: name not in self._SHARED)

    @property
    def shared(self) -> list[View]:
        """The views, such as weights, that serve every index of its independent axes."""
        return self._views(lambda name: name in self._SHARED)

    def with_views(self: N, change: Callable[[View, bool], View]) -> N:
        """Makes a copy. `change` takes each view, and whether it is aligned."""
        changed: dict[str, Any] = {}
        for name, field in vars(self).items():
            if isinstance(field, View):
                changed[name] = change(field, name not in self._SHARED)
            elif isinstance(field, Expression):
                changed[name] = field.with_views(lambda view: change(view, True))
        return dataclasses.replace(self, **changed)

    def _views(self, is_wanted: Callable[[str], bool]) -> list[View]:
        found: list[View] = []
        for name, field in vars(self).items():
            if isinstance(field, (View, Expression)) and is_wanted(name):
                found += [field] if isinstance(field, View) else field.views
        return found


@dataclass(eq=False)
class Map(Primitive):
    """y = an expression, element by element. That covers copies, casts and gathers."""

    expression: Expression

    @property
    def independent_axes(self) -> int:
        return len(self.y.shape)

    @property
    def work(self) -> float:
        return MOVE_COST * sum(min(view.distinct.size, self.y.size) for view in self.aligned)


@dataclass(eq=False)
class Reduce(Primitive):
    """y = the sum, mean, maximum or minimum of an expression along its last axis."""

    expression: Expression
    kind: str
    length: int  # of that axis, which has one element in y

    @property
    def independent_axes(self) -> int:
        return len(self.y.shape) - 1

    @property
    def work(self) -> float:
        return MOVE_COST * self.y.size * self.length


@dataclass(eq=False)
class Convolution(Primitive):
    """y = activation(x * weights + bias + residual). A dense layer is a 1 by 1 one."""

    x: View
    weights: View  # OIHW, with evenly spaced taps
    groups: int
    windows: Windows
    bias: View | None = None
    residual: View | None = None
    activation: Activation = IDENTITY
    _SHARED = "weights", "bias"

    @property
    def layer(self) -> ConvShape:
        return _layer(self.x, self.y, self.groups, self.windows)

    @property
    def work(self) -> float:
        return super().work + 2 * self.y.size * self.layer.depth


@dataclass(eq=False)
class TransposedConvolution(Primitive):
    """Spreads each pixel of x over a window of y. It is the gradient of a convolution's input."""

    x: View
    weights: View  # that convolution's
    groups: int
    windows: Windows
    _SHARED = ("weights",)

    @property
    def layer(self) -> ConvShape:
        return _layer(self.y, self.x, self.groups, self.windows)

    @property
    def work(self) -> float:
        return super().work + 2 * self.x.size * self.layer.depth


@dataclass(eq=False)
class MatrixProduct(Primitive):
    """y = a @ b, for stacks of matrices."""

    a: View
    b: View

    @property
    def independent_axes(self) -> int:
        return len(self.y.shape) - 2

    @property
    def work(self) -> float:
        return super().work + 2 * self.y.size * self.a.shape[-1]


@dataclass(eq=False)
class Pool(Primitive):
    """y = the maximum or mean of each window of x. `winners` notes which tap a maximum was."""

    x: View
    kind: str
    windows: Windows
    winners: View | None = None
    _WRITTEN = "y", "winners"


@dataclass(eq=False)
class RunningSum(Primitive):
    """Each element of y is the sum of its row of x, up to and with that place."""

    x: View


@dataclass(eq=False)
class TopPositions(Primitive):
    """Each row of y has the positions of the largest or smallest elements of its row of x."""

    x: View
    is_largest: bool


# Fusion makes these two out of the others.


@dataclass(eq=False)
class LayerNormalize(Primitive):
    """Gives each row of x a mean of 0 and a variance of 1, and then scales and shifts it."""

    x: View
    scale: View
    shift: View
    epsilon: float
    _SHARED = "scale", "shift"


@dataclass(eq=False)
class Attention(Primitive):
    """y = softmax(score) @ v, where the variable in `score` is q @ k.T."""

    q: View
    k: View
    v: View
    score: Expression
    zeroes_nan: bool

    @property
    def independent_axes(self) -> int:
        return len(self.y.shape) - 2

    @property
    def work(self) -> float:
        scores = math.prod(self.y.shape[:-1]) * self.k.shape[-2]
        return scores * (2 * (self.q.shape[-1] + self.v.shape[-1]) + 2 * MOVE_COST)


# Only training has these.


class WholeBatch(NamedTuple):
    """The batch over which a batch norm takes its statistics, on all devices together."""

    samples: int
    momentum: float
    kept: Any  # the buffer that takes the next running statistics


@dataclass(eq=False)
class BatchNormalize(Primitive):
    """Normalises each column of x: by the running statistics, or in training by the batch's."""

    x: View
    factors: View  # as kernels/train_norm.cl describes them
    weights: View  # the scales, and then the shifts
    running: View
    epsilon: float
    batch: WholeBatch | None
    activation: Activation = IDENTITY
    _WRITTEN, _SHARED = ("y", "factors"), ("factors", "weights", "running")


@dataclass(eq=False)
class RandomDrop(Primitive):
    """Zeroes elements of x by a draw that depends on `key`, `layer`, and each one's place."""

    x: View  # with a row for each sample
    rate: float
    key: Any
    layer: int
    first_slot: int


@dataclass(eq=False)
class LossGradient(Primitive):
    """y = `scale` times the gradient of each row's loss. The losses are added up in `total`."""

    x: View
    targets: View
    importance: View | None
    kind: str
    scale: Any
    total: Total


@dataclass(eq=False)
class FilterGradient(Primitive):
    """y (+)= the gradient of a convolution's weights, which its biases' follows in memory."""

    x: View
    dy: View
    groups: int
    windows: Windows
    accumulate: bool
    zeros: Any  # a buffer of two integers
    _SHARED = ("y",)

    @property
    def layer(self) -> ConvShape:
        return _layer(self.x, self.dy, self.groups, self.windows)


@dataclass(eq=False)
class PoolGradient(Primitive):
    """y = the gradient of a pool's input. Without `winners`, the pool is a mean."""

    dy: View
    winners: View | None
    windows: Windows


@dataclass(eq=False)
class BatchNormGradient(Primitive):
    """y (+)= the gradient of a batch norm's weights, and `dx` that of its input, if wanted."""

    dx: View | None
    x: View
    dy: View
    factors: View
    rows: int  # of the whole batch
    accumulate: bool
    layer: int  # tells its sums from other layers'
    _WRITTEN, _SHARED = ("y", "dx"), ("y", "factors")


def _layer(x: View, y: View, groups: int, windows: Windows) -> ConvShape:
    images, channels, height, width = x.shape
    sizes = groups, channels // groups, y.shape[1] // groups
    return ConvShape(images, height, width, *sizes, windows)
