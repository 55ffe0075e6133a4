"""The few operations that every network is made of."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Union

import numpy as np

from ...ops.tensor.activations import IDENTITY, Activation
from ...plan.views import View
from ...plan.windows import Windows


@dataclass(eq=False)
class Value:
    """The buffer of a view whose elements are computed. Any other view's is a NumPy array."""

    size: int


@dataclass(eq=False)
class _Node:
    """An operation that writes the view `y`, from the view `x` and perhaps others."""

    y: View
    x: View

    @property
    def reads(self) -> list[View]:
        return [self.x]


@dataclass(eq=False)
class Convolution(_Node):
    """y = activation(scale * (x * weights) + bias + residual). A dense layer is a 1 by 1 one."""

    channel_axis: int
    weights: np.ndarray  # OIHW
    groups: int
    windows: Windows
    scale: np.ndarray | None = None
    bias: np.ndarray | None = None
    residual: View | None = None
    activation: Activation = IDENTITY

    @property
    def reads(self) -> list[View]:
        return [self.x, self.residual] if self.residual else [self.x]


@dataclass(eq=False)
class Map(_Node):
    """y = activation(x operation other), element by element."""

    operation: str = "copy"
    other: View | None = None
    activation: Activation = IDENTITY

    @property
    def reads(self) -> list[View]:
        return [self.x, self.other] if self.other else [self.x]


@dataclass(eq=False)
class Affine(_Node):
    """y = activation(x * scale + shift), where the constants have as many axes as x."""

    scale: np.ndarray
    shift: np.ndarray
    activation: Activation = IDENTITY


@dataclass(eq=False)
class Pool(_Node):
    """y = the maximum, sum or mean of each window of x. Both views are NCHW."""

    kind: str
    windows: Windows


Node = Union[Convolution, Map, Affine, Pool]


def as_images(view: View, channel_axis: int) -> View | None:
    """Views it as NCHW with inner channels, or returns None. Other ranks become a single column."""
    images: View | None = view
    if (len(view.shape), channel_axis) != (4, 1):
        rest = [axis for axis in range(1, len(view.shape)) if axis != channel_axis]
        moved = view.transposed([0, channel_axis, *rest])
        images = moved.reshaped((*moved.shape[:2], math.prod(moved.shape[2:]), 1))
    return images if images and images.has_inner_channels else None
