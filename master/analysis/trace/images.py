"""Follows the built-in functions on images: coordinates become offsets in the image's bytes."""

from __future__ import annotations

from ...plan.images import ImageShape, Sampler
from ..frontend.images import IMAGE_ACCESS
from ..frontend.syntax import AstNode
from ..solve.accesses import READ, WRITE
from ..solve.terms import ZERO, Sum, maximum, minimum, modulo, number
from . import reals
from .arithmetic import Arithmetic
from .machine import Machine
from .reals import UNIT, Real
from .storage import Storage
from .unknowns import FROM_REAL
from .values import Pointer, Value

_AXES = {"get_image_width": 0, "get_image_height": 1, "get_image_depth": 2}
_NO_SAMPLER = Sampler(addressing="none")
_FILTER_ERROR = UNIT >> 6  # a GPU keeps only 8 bits of a coordinate's fraction
_ANY_LAYER = "drivers differ on the layer that a normalized coordinate means"
_UNDEFINED = "OpenCL does not define what this sampler reads at such coordinates"


class ImageFunctions:
    def __init__(self, machine: Machine, storage: Storage, arithmetic: Arithmetic) -> None:
        self._machine, self._storage, self._arithmetic = machine, storage, arithmetic
        self._unknowns = machine.unknowns

    def call(self, name: str, node: AstNode, operands: list[AstNode], values: list[Value]) -> Value:
        """Calls a function whose first operand is an image."""
        image, access = values[0], IMAGE_ACCESS.fullmatch(name)
        shape = image.image if type(image) is Pointer else None
        if shape and name.startswith("get_image_"):
            if answer := _size(name, shape):
                return answer
        elif shape and access and len(values) == 3 and access[1] == "write":
            self._write(image, self._coordinates(values[1], operands[1], shape), node)
        elif shape and access and access[1] == "read" and len(values) == 2:
            self._read(image, _NO_SAMPLER, values[1], operands[1], node)
        elif shape and access and len(values) == 3 and operands[1].type.is_sampler:
            self._read(image, self._sampler(values[1]), values[2], operands[2], node)
        else:
            self._machine.escape(tuple(values), node, f"an image is passed to {name}")
        return self._unknowns.any(node.type, node, f"a value comes from {name}")

    def _sampler(self, value: Value) -> Sampler | None:
        if type(value) is Sum and not value.terms:
            return self._machine.tree.samplers.get(value.constant)
        return value if type(value) is Sampler else None

    def _coordinates(self, value: Value, operand: AstNode, shape: ImageShape) -> list[Value]:
        return self._arithmetic.lanes_of(value, operand.type, operand)[: len(shape.size)]

    def _write(self, image: Pointer, at: list[Sum], node: AstNode) -> None:
        """What is written outside the image is undefined, and drivers drop it."""
        assert image.image
        inside = [each for x, side in zip(at, image.image.size) for each in (x, ~x + side)]
        self._touch(image, WRITE, at, node, *(each for each in inside if each.low < 0))

    def _read(
        self, image: Pointer, sampler: Sampler | None, value: Value, operand: AstNode, node: AstNode
    ) -> None:
        shape = image.image
        assert shape
        at = self._coordinates(value, operand, shape)
        is_real = (operand.type.element or operand.type).kind == "float"
        if not sampler or (sampler.normalized and not is_real):
            anywhere = [self._unknowns.within(0, side - 1, node, _UNDEFINED) for side in shape.size]
            return self._touch(image, READ, anywhere, node)
        sides = shape.sides
        indices = [self._index(x, side, sampler, node) for x, side in zip(at, sides)]
        pixel = [_addressed(x, side, sampler.addressing) for x, side in zip(indices, sides)]
        if shape.kind.is_array:
            pixel.append(self._layer(at[-1], shape.size[-1], sampler, node))
        self._touch(image, READ, pixel, node)

    def _index(self, x: Value, side: int, sampler: Sampler, node: AstNode) -> Sum:
        """Gives any of the pixels that a coordinate picks on one axis, inside the image or not."""
        is_linear = sampler.filter == "linear"
        if type(x) is Sum:
            return x + self._unknowns.within(-is_linear, is_linear, node, FROM_REAL)
        if x and sampler.normalized:
            # A driver may scale it after wrapping it, which rounds as a coordinate of 2 does.
            x = reals.operate("*", x, Real(number(side * UNIT), 0))
            x = x and x._replace(error=x.error + (side * UNIT >> 19))
        if not x:
            return self._unknowns.within(0, side - 1, node, FROM_REAL)
        error = x.error + _FILTER_ERROR if x.error or is_linear else 0
        first = self._arithmetic.rounded(
            Real(x.scaled - UNIT // 2 * is_linear, error), "floor", node
        )
        # A pixel of no weight may still bring a NaN. Mesa reads one even after clamping.
        first = first if "repeat" in sampler.addressing else maximum(first, ZERO)
        return first + self._unknowns.within(0, is_linear, node, FROM_REAL)

    def _layer(self, x: Value, count: int, sampler: Sampler, node: AstNode) -> Sum:
        if sampler.normalized:  # PoCL scales the layer too, which OpenCL says not to
            return self._unknowns.within(0, count - 1, node, _ANY_LAYER)
        if type(x) is Real:
            x = self._arithmetic.rounded(x, "nearest", node)
        x = x or self._unknowns.within(0, count - 1, node, FROM_REAL)
        return _addressed(x, count, "clamp")

    def _touch(
        self, image: Pointer, use: str, at: list[Sum], node: AstNode, *provided: Sum
    ) -> None:
        shape = image.image
        assert shape
        offset, step = image.offset, shape.pixel_bytes
        for x, side in zip(at, shape.size):
            offset, step = offset + x * step, step * side
        pixel = image._replace(offset=offset)
        self._storage.touch(pixel, use, shape.pixel_bytes, node, *provided, kind=None)


def _size(name: str, shape: ImageShape) -> Value:
    """Answers `get_image_width` and its kin. Returns None for any other query."""
    sides = shape.sides
    if name == "get_image_dim":
        return tuple(map(number, sides if len(sides) == 2 else (*sides, 0)))
    if name == "get_image_array_size":
        return number(shape.size[-1])
    return number(sides[_AXES[name]]) if _AXES.get(name, 3) < len(sides) else None


def _addressed(x: Sum, side: int, mode: str) -> Sum:
    """Brings an index into the image. Where a mode gives a border colour, the edge stands in."""
    if mode == "repeat":
        return modulo(x, number(side))
    if mode == "mirrored_repeat":
        x = modulo(x, number(2 * side))
        x = minimum(x, ~x + 2 * side)
    return minimum(maximum(x, ZERO), number(side - 1))
