"""Passes an expression's views and numbers to a kernel, and makes examples of them for checks."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...plan.tasks import Known, Offset, Window
from ...plan.views import Shape, View
from .arch import Arch
from .expressions import BOOL, CALL, Terms, evaluate
from .operations import OPERATIONS

AXES = 4  # along which a kernel steps through each operand
Axis = tuple[int, Shape]  # its length, and its step in each view
_CANDIDATES, _TABLE_LENGTH = 256, 3


def views_among(leaves: Sequence[Any]) -> list[View]:
    return [leaf for leaf in leaves if isinstance(leaf, View)]


def lanes_for(arch: Arch, terms: Terms, leaves: Sequence[Any], steps: Sequence[int]) -> int:
    """How many elements to evaluate at once. `steps` are the views' from lane to lane."""
    numbers = (number for number, leaf in enumerate(leaves) if isinstance(leaf, View))
    step_of = dict(zip(numbers, steps))
    for operation, dtype, inputs in terms:
        if dtype not in (arch.dtype, BOOL) and (dtype.kind == "f" or not arch.has_any_vector):
            return 1
        if operation.startswith(CALL) or (operation == "take" and step_of[inputs[0]]):
            return 1
        scalar_kinds = OPERATIONS[operation].scalar_kinds if operation in OPERATIONS else ""
        if dtype.kind in scalar_kinds or dtype.char in scalar_kinds:
            return 1
    stores_bool = any(t.dtype == BOOL and t.operation == "load" for t in terms)
    is_plain = not (stores_bool or terms[-1].dtype == BOOL)
    return arch.width if is_plain or arch.has_any_vector else 1


def padded_axes(axes: list[Axis], count: int, views: int) -> list[Axis]:
    """Adds outer axes of length 1, until there are at least `count`."""
    return [(1, (0,) * views)] * (count - len(axes)) + axes


def start_of(view: View, distance: int = 0) -> int | Offset:
    """A kernel's parameter for the element that lies so far from the view's first."""
    start = view.start + distance
    return Offset(view.buffer, start) if type(view.buffer) is Window else start


def places(views: Sequence[View], axes: Sequence[Axis]) -> Iterator[list[tuple[Any, ...]]]:
    """Yields each view's buffer and STEPS, once for each launch that it takes to cover the axes.

    The axes are listed from the outermost. A kernel walks only the last AXES of them.
    """
    outer, inner = axes[:-AXES], axes[-AXES:]
    for index in itertools.product(*(range(length) for length, _ in outer)):
        yield [
            (
                view.buffer,
                start_of(view, sum(i * steps[n] for i, (_, steps) in zip(index, outer))),
                *(steps[n] for _, steps in reversed(inner)),
            )
            for n, view in enumerate(views)
        ]


def operand_parameters(
    arch: Arch, terms: Terms, leaves: Sequence[Any], placed: Sequence[tuple[Any, ...]]
) -> list[Any]:
    """The kernels' OPERANDS. `placed` is what `places` gave for the views among the leaves."""
    parameters: list[Any] = []
    remaining = iter(placed)
    for (operation, dtype, _), leaf in zip(terms, leaves):
        if isinstance(leaf, View):
            parameters += next(remaining)
            parameters += (leaf.shape[-1], leaf.steps[-1]) if operation == "take" else ()
        elif operation == "scalar":
            is_real = dtype == arch.dtype and isinstance(leaf, bytes)
            parameters.append(float(np.frombuffer(leaf, dtype)[0]) if is_real else leaf)
    return parameters


def example(terms: Terms, shape: Shape, lane_axis: int) -> tuple[list[Any], np.ndarray] | None:
    """Makes leaves of known buffers, and the values that the terms then have.

    Only inputs whose result is moderate, and does not hang on rounding, can tell a wrong build from
    a right one. Returns None if it finds none, or if NumPy lacks one of the functions.
    """
    if any(term.operation.startswith(CALL) for term in terms):
        return None
    random = np.random.RandomState(len(terms))
    indices = {term.inputs[0] for term in terms if term.operation == "take"}
    drawn: list[Any] = []
    for number, (operation, dtype, _) in enumerate(terms):
        size = (_CANDIDATES, _TABLE_LENGTH)[: 1 + (operation == "take")]
        values = random.uniform(0.25, 2, size) if dtype.kind == "f" else random.randint(0, 4, size)
        values = np.ones(size, dtype) if number in indices else values.astype(dtype)
        drawn.append(values[0].tobytes() if operation == "scalar" else values)
    answers = np.broadcast_to(evaluate(terms, drawn), _CANDIDATES)
    is_sound = abs(answers.astype(float)) < 1e3
    for _ in range(8):
        nudged = [_nudged(each, random) for each in drawn]
        is_sound &= np.isclose(evaluate(terms, nudged), answers, 2e-4, 2e-4)
    if not is_sound.any():
        return None
    picks = np.resize(np.flatnonzero(is_sound), shape)
    leaves: list[Any] = []
    for number, (term, leaf) in enumerate(zip(terms, drawn)):
        if term.operation in ("load", "take"):
            leaf = View.dense(Known(leaf[picks].tobytes()), leaf[picks].shape)
        if number in indices:  # vectors need them to be alike in all lanes
            leaf = leaf.sliced(lane_axis, range(1)).broadcast(shape)
        leaves.append(leaf)
    return leaves, answers[picks]


def expected(values: np.ndarray) -> View:
    """Makes a check's output, of any type, which must end as these values."""
    contents = np.ascontiguousarray(values).tobytes()
    tolerance = (values.dtype.str, 1e-3) if values.dtype.kind == "f" else None
    return View.dense(Known(b"\xff" * len(contents), contents, tolerance), values.shape)


def _nudged(leaf: Any, random: np.random.RandomState) -> Any:
    if isinstance(leaf, bytes) or leaf.dtype.kind != "f":
        return leaf
    return (leaf * (1 + random.choice([-1e-5, 1e-5], leaf.shape))).astype(leaf.dtype)
