"""Typed formulas that are worked out element by element, over views of one shape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...plan.views import View
from .operations import OPERATIONS

BOOL, HALF = np.dtype(bool), np.dtype(np.float16)
CALL = "call "


class Expression(NamedTuple):
    """One of OPERATIONS on its arguments, or else one of these:

    - "load": the elements of the view `leaf`.
    - "scalar": the number whose bytes are `leaf`, or that a `Variable` gives at each run.
    - "take": `leaf` is a view with one more axis, along which its argument, a load, picks.
    - "cast": its argument, converted as C does. Half floats can only be loaded and cast.
    - "call " and a name: any of OpenCL's functions, on one element at a time.
    - "variable": a number that the kernel has just computed, such as a convolution's sum.
    """

    operation: str
    dtype: np.dtype[Any]
    arguments: tuple[Expression, ...] = ()
    leaf: Any = None

    @property
    def number(self) -> Any:
        """Its value if it is a scalar, and otherwise None."""
        return np.frombuffer(self.leaf, self.dtype)[0] if self.operation == "scalar" else None

    @property
    def size(self) -> int:
        """Counts its operations and leaves."""
        return 1 + sum(each.size for each in self.arguments)

    @property
    def views(self) -> list[View]:
        own = [self.leaf] if isinstance(self.leaf, View) else []
        return own + [view for each in self.arguments for view in each.views]

    def with_views(self, change: Callable[[View], Any]) -> Expression:
        leaf = change(self.leaf) if isinstance(self.leaf, View) else self.leaf
        arguments = tuple(each.with_views(change) for each in self.arguments)
        return Expression(self.operation, self.dtype, arguments, leaf)

    def with_variable(self, value: Expression) -> Expression:
        arguments = tuple(each.with_variable(value) for each in self.arguments)
        return value if self.operation == "variable" else self._replace(arguments=arguments)

    def with_loads(self, change: Callable[[Expression], Expression]) -> Expression:
        """Replaces each load, except the indices of a take."""
        if self.operation in ("load", "take"):
            return change(self) if self.operation == "load" else self
        return self._replace(arguments=tuple(each.with_loads(change) for each in self.arguments))


def load(view: View, dtype: np.dtype[Any]) -> Expression:
    # An axis of one element has no step to speak of, and loads of the same elements must be equal.
    steps = tuple(step if length > 1 else 0 for length, step in zip(view.shape, view.steps))
    return Expression("load", dtype, (), View(view.buffer, view.shape, steps, view.start))


def scalar(value: Any, dtype: np.dtype[Any]) -> Expression:
    with np.errstate(over="ignore"):
        return Expression("scalar", dtype, (), np.asarray(value).astype(dtype).tobytes())


def applied(operation: str, *arguments: Expression) -> Expression:
    dtype = BOOL if OPERATIONS[operation].gives_bool else arguments[-1].dtype
    return Expression(operation, dtype, arguments)


def cast(expression: Expression, dtype: np.dtype[Any]) -> Expression:
    """Converts as NumPy does, in as many of C's casts as that takes."""
    given = expression.dtype
    if given == dtype:
        return expression
    if HALF in (given, dtype) and not given.kind == dtype.kind == "f":
        expression = cast(expression, np.dtype(np.float32))
    elif given.kind == "f" and dtype.kind in "iu" and dtype.itemsize < 4:
        expression = cast(expression, np.dtype(np.int32))  # so that a large number wraps round
    return Expression("cast", dtype, (expression,))


class Term(NamedTuple):
    """A step of a flattened expression. Its inputs are earlier steps, by number."""

    operation: str
    dtype: np.dtype[Any]
    inputs: tuple[int, ...]


Terms = tuple[Term, ...]


def flattened(expression: Expression) -> tuple[Terms, list[Any]]:
    """Lists the different steps in order, and each one's leaf or None.

    Expressions with equal terms share a program, whatever their views and numbers are.
    """
    numbers: dict[tuple[Term, Any], int] = {}

    def add(part: Expression) -> int:
        term = Term(part.operation, part.dtype, tuple(map(add, part.arguments)))
        return numbers.setdefault((term, part.leaf), len(numbers))

    add(expression)
    return tuple(term for term, _ in numbers), [leaf for _, leaf in numbers]


def evaluate(terms: Terms, leaves: Sequence[Any]) -> np.ndarray:
    """Works the terms out in NumPy. Their leaves are arrays here, or the bytes of scalars."""
    values: list[np.ndarray] = []
    for (operation, dtype, inputs), leaf in zip(terms, leaves):
        given = [values[number] for number in inputs]
        with np.errstate(all="ignore"):
            if operation in OPERATIONS:
                value = OPERATIONS[operation].function(*given)
            elif operation == "take":
                value = np.take_along_axis(leaf, given[0].astype(int)[..., None], -1)[..., 0]
            elif operation == "scalar":
                value = np.frombuffer(leaf, dtype)[0]
            else:
                value = given[0] if operation == "cast" else leaf
            values.append(np.asarray(value).astype(dtype))
    return values[-1]
