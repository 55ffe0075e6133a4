"""What expressions evaluate to.

An integer is a `Sum`; a vector, array or struct is a tuple. None is a value that is not followed.
As a pointer, None reaches only memory that is not followed: no buffer or variable, unless that has
escaped.
"""

from __future__ import annotations

from typing import Any, NamedTuple, TypeVar

from ...plan.images import ImageShape
from ..frontend.syntax import AstNode, Type
from ..solve.terms import ZERO, Sum, checked, number, wrapped

NOWHERE, ELSEWHERE = -1, -2  # the targets of a null pointer, and of None
MOST_MEMBERS = 64

Value = Any
T = TypeVar("T")


class Unsupported(Exception):
    """The tracer cannot follow the code at this node."""

    def __init__(self, node: AstNode, why: str) -> None:
        super().__init__(f"{node.place}: {why}")
        self.node, self.why = node, why


class Pointer(NamedTuple):
    """A pointer into one of a few buffers."""

    which: Sum  # one of the targets
    offset: Sum  # in bytes
    targets: frozenset[int]
    image: ImageShape | None = None  # if it stands for an image that starts there

    @classmethod
    def to(cls, target: int) -> Pointer:
        return cls(number(target), ZERO, frozenset([target]))


NULL = Pointer.to(NOWHERE)


class VariableRef(NamedTuple):
    """A private variable, or the part of it that these members' numbers lead to."""

    variable: int
    steps: tuple[Sum, ...] = ()


class Lanes(NamedTuple):
    """Some components of the vector at a place. They are None if it is not known which."""

    place: Any
    vector: Type
    lanes: list[Sum] | None


def is_followed(kind: Type, with_reals: bool) -> bool:
    """Whether the tracer keeps track of values of that type."""
    if kind.kind in ("array", "vector"):
        return (
            kind.count > 0
            and kind.scalars <= MOST_MEMBERS
            and is_followed(kind.element, with_reals)
        )
    if kind.kind == "struct":
        return not kind.is_union and any(is_followed(each, with_reals) for each in kind.members)
    return kind.kind != "other" and (with_reals or kind.kind != "float")


def fitted(value: Sum, kind: Type) -> Sum:
    """Fits a result into its type. Where a signed one overflows, a compiler may give anything."""
    return (checked if kind.is_signed and kind.size >= 4 else wrapped)(value, *kind.bounds)


def zeros(kind: Type) -> Value:
    if kind.is_integer or kind.kind == "pointer":
        return ZERO if kind.is_integer else NULL
    return tuple(map(zeros, kind.members)) if is_followed(kind, False) else None


def take(items: list[T], kept: int) -> list[T]:
    """Removes all but the first `kept` items from the list, and returns them."""
    removed = items[kept:]
    del items[kept:]
    return removed
