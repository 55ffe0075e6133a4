"""Records array operations as nodes. Those that only rearrange elements give views, at no cost."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Union

import numpy as np

from ...ops.tensor import reductions
from ...ops.tensor.expressions import BOOL, Expression, applied, evaluate, flattened, load, scalar
from ...ops.tensor.operations import OPERATIONS
from ...ops.tensor.transposed import WEIGHT_ORDER
from ...plan.views import Shape, View
from ...plan.windows import POINT, Windows
from . import nodes
from .nodes import Map, Primitive
from .values import Constant, Constants, Value, contents

Operand = Union[View, np.ndarray]
MOST_AXES = 64  # as in NumPy
MOST_ELEMENTS = 2**31 - 1  # in one sample of a value, since kernels index with int
_MOST_POSITIONS = 1 << 24


def is_expansion(results: int, operands: int) -> bool:
    """Whether so many constant results take too much room, beside their operands' elements.

    A mask with an element for each pair of tokens is best worked out where it is used.
    """
    return results > max(4096, 4 * operands)


def dtype_of(x: Operand) -> np.dtype[Any]:
    dtype: np.dtype[Any] = x.buffer.dtype if isinstance(x, View) else x.dtype
    return dtype


def expression_of(x: View) -> Expression:
    """Reads a view. A constant that is the same everywhere is passed as a number."""
    if x.distinct.size == 1 and (elements := contents(x.distinct)) is not None:
        return scalar(elements, dtype_of(x))
    return load(x, dtype_of(x))


class Graph:
    """A list of nodes, with a method to add each operation. Unsuitable shapes raise ValueError.

    Its floating-point numbers all have one type, `real`.
    """

    def __init__(self, constants: Constants, samples: int = 1) -> None:
        self.constants, self.real, self.samples = constants, constants.real, max(samples, 1)
        self.nodes: list[Primitive] = []
        self.place = ""  # what is being traced, for messages
        self.faults: dict[View, str] = {}  # truth values that are set by bad input, and its message

    def new(self, shape: Sequence[int], dtype: Any = float, order: Any = None) -> View:
        """Makes a value. `order` lists its axes from the outermost in memory."""
        self.check_size(shape)
        return View.dense(Value(math.prod(shape), self.constants.stored_type(dtype)), shape, order)

    def new_images(self, shape: Sequence[int]) -> View:
        if min(shape[2:]) < 1:
            raise ValueError("the window is larger than the padded image")
        return self.new(shape, order=(0, 2, 3, 1))

    def check_size(self, shape: Sequence[int]) -> None:
        size = math.prod(filter(None, shape))
        if size > MOST_ELEMENTS * self.samples or len(shape) > MOST_AXES:
            limit = f"a sample may have {MOST_ELEMENTS:,} elements, on {MOST_AXES} axes"
            raise ValueError(f"shape {tuple(shape)} is too large: {limit}")

    def positions(self, length: int, added: int = 0) -> np.ndarray:
        """The indices of an axis, for tables on the master that have up to `added` entries more."""
        if length + added > _MOST_POSITIONS:
            limit = f"the most is {_MOST_POSITIONS:,}"
            raise ValueError(f"an axis of {length + added:,} is too long to index: {limit}")
        return np.arange(length, dtype=np.int32)

    def add(self, node: Primitive) -> View:
        if node.y.size:
            self.nodes.append(node)
        return node.y

    def view(self, x: Any) -> View:
        """Takes a view, an array or a number."""
        return x if isinstance(x, View) else self.constants.view(np.asarray(x))

    def assign(self, y: View, x: Any) -> View:
        """Writes part or all of a value, which must come before any operation reads it."""
        return self.add(Map(y, expression_of(self.cast(x, dtype_of(y)).broadcast(y.shape))))

    def copy(self, x: Operand, order: Sequence[int] | None = None) -> View:
        return self.assign(self.new(x.shape, dtype_of(x), order), x)

    def arranged(self, x: Operand, order: Sequence[int] | None = None) -> View:
        """Returns `x` dense, with its axes in this order in memory. It copies only if it must."""
        x, order = self.view(x), list(range(len(x.shape)) if order is None else order)
        if x.is_like(View.dense(x.buffer, x.shape, order)._replace(start=x.start)):
            return x
        if (elements := contents(x)) is not None:
            return View.dense(
                self.constants.dense(elements.transpose(order)).buffer, x.shape, order
            )
        return self.copy(x, order)

    def reshape(self, x: Operand, shape: Sequence[int]) -> View:
        if math.prod(shape) != x.size or min(shape, default=0) < 0 or len(shape) > MOST_AXES:
            raise ValueError(f"shape {x.shape} cannot become {tuple(shape)}")
        if not x.size:
            return self.new(shape, dtype_of(x))
        if same := (x := self.view(x)).reshaped(shape):
            return same
        if (elements := contents(x)) is not None:
            return self.view(elements.reshape(shape))
        # Images most likely go on to a convolution, as after a channel shuffle.
        y = self.new(shape, dtype_of(x), (0, 2, 3, 1) if len(shape) == 4 else None)
        if not (target := y.reshaped(x.shape)):
            y = self.new(shape, dtype_of(x))
            target = View.dense(y.buffer, x.shape)
        self.assign(target, x)
        return y

    def cast(self, x: Any, dtype: Any) -> View:
        dtype = self.constants.stored_type(dtype)
        if not isinstance(x, View):
            with np.errstate(all="ignore"):
                given = np.asarray(x)
                if given.dtype != dtype:  # an axis that repeats stays one that takes no memory
                    distinct = given[(..., *(slice(None if s else 1) for s in given.strides))]
                    given = np.broadcast_to(distinct.astype(dtype), given.shape)
                return self.view(given)
        if dtype_of(x) == dtype:
            return x
        if (elements := contents(x)) is not None:
            return self.cast(elements, dtype)
        return self._map(lambda a: Expression("cast", dtype, (a,)), [x])

    def apply(self, operation: str, *operands: Any) -> View:
        """Adds one of the element-wise OPERATIONS. Its operands are broadcast, and get one type."""
        conditions = [self.cast(operands[0], BOOL)] if operation == "where" else []
        views = [*conditions, *self.alike(operands[len(conditions) :])]
        if (dtype := dtype_of(views[-1])).kind not in OPERATIONS[operation].kinds:
            raise ValueError(f"it does not take {dtype} values")
        return self._map(lambda *given: applied(operation, *given), views)

    def alike(self, operands: Sequence[Any]) -> list[View]:
        """Converts operands to one type. A Python integer takes that of the others."""
        arrays = [x if isinstance(x, View) else np.asarray(x) for x in operands]
        types = [dtype_of(x) for x in arrays if isinstance(x, View) or x.dtype.kind not in "biu"]
        types = types or [dtype_of(x) for x in operands if isinstance(x, np.ndarray)]
        dtype = np.result_type(*map(self.constants.stored_type, types or [np.dtype(int)]))
        return [self.cast(x, dtype) for x in arrays]

    def take(self, table: View, indices: View, order: Sequence[int] | None = None) -> View:
        """Picks along the last axis of `table`. Its other axes are broadcast with `indices`."""
        *others, length = table.shape
        shape = np.broadcast_shapes(tuple(others), indices.shape)
        if not length and math.prod(shape):
            raise ValueError("it picks from an axis that is empty")
        table, indices = table.broadcast((*shape, length)), indices.broadcast(shape)
        lengths = np.broadcast_shapes(table.distinct.shape[:-1], indices.distinct.shape)
        picks = load(indices._replace(shape=lengths), dtype_of(indices))
        taken = Expression(
            "take", dtype_of(table), (picks,), table._replace(shape=(*lengths, length))
        )
        return self.add(Map(self.new(lengths, taken.dtype, order), taken)).broadcast(shape)

    def reduce(self, kind: str, x: Operand, axes: Sequence[int]) -> View:
        """Adds a sum, mean, maximum or minimum over some axes, which stay with length 1."""
        x, dtype = self.view(x), dtype_of(self.view(x))
        shape = tuple(1 if axis in axes else n for axis, n in enumerate(x.shape))
        length = math.prod(x.shape[axis] for axis in axes)
        if dtype == BOOL:
            return self.cast(self.reduce(kind, self.cast(x, np.uint8), axes), BOOL)
        if not x.size:
            nothing = math.nan if kind == "mean" else reductions.identity(kind, dtype)
            return self.cast(nothing, dtype).broadcast(shape)
        if kind == "mean" and dtype != self.real:
            return self.apply("divide", self.reduce("sum", x, axes), length)
        kept = [axis for axis in range(len(shape)) if axis not in axes]
        distinct = (n if axis in kept else x.shape[axis] for axis, n in enumerate(x.distinct.shape))
        x = x._replace(shape=tuple(distinct))
        moved = x.transposed([*kept, *(axis for axis in x.order if axis in axes)])
        lengths = *moved.shape[: len(kept)], length
        table = moved.reshaped(lengths) or self.reshape(self.copy(moved), lengths)
        y = self.new((*lengths[:-1], 1), dtype, table.order)
        self.add(nodes.Reduce(y, load(table, dtype), kind, length))
        steps = {axis: step for axis, n, step in zip(kept, *y[1:3]) if n > 1}
        return View(y.buffer, shape, tuple(steps.get(axis, 0) for axis in range(len(shape))))

    def convolve(
        self,
        x: Operand,
        weights: Operand,
        groups: int,
        windows: Windows,
        bias: Operand | None = None,
    ) -> View:
        """Adds a convolution of NCHW images with OIHW weights."""
        filters, inputs, *taps = weights.shape
        if not 0 < x.shape[1] == inputs * groups:
            raise ValueError(f"shape {x.shape} does not suit weights {weights.shape}")
        if not filters or filters % groups:
            raise ValueError(f"{groups} groups do not divide {filters} filters")
        if bias is not None and bias.shape != (filters,):
            raise ValueError(f"a bias of shape {bias.shape} does not suit weights {weights.shape}")
        lengths = [window.outputs(length) for window, length in zip(windows, x.shape[2:])]
        y, weights = self.new_images((x.shape[0], filters, *lengths)), self.cast(weights, float)
        if not weights.reshaped((filters, inputs, math.prod(taps))):
            weights = self.arranged(weights)
        added = None if bias is None else self.arranged(self.cast(bias, float))
        return self.add(nodes.Convolution(y, self._images(x), weights, groups, windows, added))

    def convolve_transposed(
        self, x: Operand, weights: Operand, groups: int, windows: Windows, size: Shape
    ) -> View:
        """Adds the transpose of a convolution that takes images of this height and width."""
        if not 0 < x.shape[1] == weights.shape[0] or not weights.size:
            raise ValueError(f"shape {x.shape} does not suit weights {weights.shape}")
        if groups < 1 or x.shape[1] % groups:
            raise ValueError(f"{groups} groups do not divide {x.shape[1]} channels")
        y = self.new_images((x.shape[0], weights.shape[1] * groups, *size))
        weights = self.arranged(self.cast(weights, float), WEIGHT_ORDER)
        return self.add(nodes.TransposedConvolution(y, self._images(x), weights, groups, windows))

    def dense(self, x: Operand, weights: Operand, bias: Operand | None = None) -> View:
        """Adds x @ weights.T + bias, for a matrix of weights."""
        outputs, inputs = weights.shape
        if x.shape[-1:] != (inputs,) or not weights.size:
            raise ValueError(f"shape {x.shape} does not suit weights of {inputs} inputs")
        x, last = self.view(x), len(x.shape) - 1
        order = [*(axis for axis in x.order if axis != last), last]  # so that the rows merge
        moved, rows = x.transposed(order), x.size // inputs
        images = self.reshape(moved, (rows, inputs, 1, 1))
        y = self.convolve(images, self.reshape(weights, (outputs, inputs, 1, 1)), 1, POINT, bias)
        y = self.reshape(y, (*moved.shape[:-1], outputs))
        return y.transposed(np.argsort(order).tolist())

    def matmul(self, left: Operand, right: Operand) -> View:
        """Adds a product, by NumPy's rules. One of integers is exact, but slow."""
        a, b = self.alike([left, right])
        if dtype_of(a) == BOOL:
            raise ValueError("it does not take bool values")
        if not (a.shape and b.shape) or a.shape[-1] != b.shape[-min(len(b.shape), 2)]:
            raise ValueError(f"shape {a.shape} does not suit shape {b.shape}")
        if len(b.shape) == 1:
            y = self.matmul(a, self.reshape(b, (*b.shape, 1)))
            return self.reshape(y, y.shape[:-1])
        if len(a.shape) == 1:
            y = self.matmul(self.reshape(a, (1, *a.shape)), b)
            return self.reshape(y, (*y.shape[:-2], y.shape[-1]))
        stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        shape = *stack, a.shape[-2], b.shape[-1]
        if not (a.size and b.size):
            return self.cast(0, dtype_of(a)).broadcast(shape)
        if (
            dtype_of(a) == self.real
            and b.size == math.prod(b.shape[-2:])
            and contents(b) is not None
        ):
            return self.reshape(
                self.dense(a, self.reshape(b, b.shape[-2:]).transposed((1, 0))), shape
            )
        a, b = (each.broadcast((*stack, *each.shape[-2:])) for each in (a, b))
        y = self.new(shape, dtype_of(a))
        if dtype_of(a) == self.real:
            return self.add(nodes.MatrixProduct(y, a, b))
        terms = *shape, a.shape[-1]
        rows = View(a.buffer, terms, (*a.steps[:-1], 0, a.steps[-1]), a.start)
        columns = View(b.buffer, terms, (*b.steps[:-2], 0, b.steps[-1], b.steps[-2]), b.start)
        product = applied("multiply", load(rows, dtype_of(a)), load(columns, dtype_of(a)))
        self.add(nodes.Reduce(View.dense(y.buffer, (*shape, 1)), product, "sum", terms[-1]))
        return y

    def pool(self, kind: str, x: Operand, windows: Windows, size: Shape) -> View:
        """Adds pooling of NCHW images, with outputs of this height and width."""
        if not x.size:
            raise ValueError(f"shape {x.shape} is empty")
        return self.add(
            nodes.Pool(self.new_images((*x.shape[:2], *size)), self._images(x), kind, windows)
        )

    def running_sum(self, x: Operand) -> View:
        """Adds cumulative sums along the last axis."""
        rows = self._rows(x)
        y = self.add(nodes.RunningSum(self.new(rows.shape, dtype_of(rows)), rows))
        return self.reshape(y, x.shape)

    def top_positions(self, x: Operand, count: int, is_largest: bool) -> View:
        """Adds the positions of the largest or smallest elements along the last axis, in order."""
        rows = self._rows(x)
        y = self.add(
            nodes.TopPositions(self.new((rows.shape[0], count), np.int32), rows, is_largest)
        )
        return self.reshape(y, (*x.shape[:-1], count))

    def refuse_if(self, condition: View, message: str) -> None:
        """Has a run end with this message if the condition holds of any element."""
        if condition.size:
            groups = self.samples if (condition.shape or (1,))[0] % self.samples == 0 else 1
            table = self.reshape(condition, (groups, condition.size // groups))
            fault = self.reduce("maximum", table, [1]).broadcast((self.samples, 1))
            self.faults[fault] = f"at {self.place}, {message}"

    def _rows(self, x: Operand) -> View:
        return self.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))

    def _images(self, x: Operand) -> View:
        """Returns reals with their channels innermost in memory, copying them if need be."""
        x = self.cast(x, float)
        return x if x.has_inner_channels else self.arranged(x, (0, 2, 3, 1))

    def _map(self, express: Any, views: Sequence[View]) -> View:
        """Adds an expression of these views. It is not worked out again along axes that repeat."""
        try:
            shape = np.broadcast_shapes(*(view.shape for view in views))
        except ValueError:
            listed = " and ".join(str(view.shape) for view in views)
            raise ValueError(f"shapes {listed} do not broadcast together") from None
        views = [view.broadcast(shape) for view in views]
        lengths = np.broadcast_shapes(*(view.distinct.shape for view in views))
        views = [view._replace(shape=lengths) for view in views]
        expression = express(*map(expression_of, views))
        is_constant = all(isinstance(view.buffer, Constant) for view in views)
        if is_constant and not is_expansion(
            math.prod(lengths), sum(x.distinct.size for x in views)
        ):
            terms, leaves = flattened(expression)
            given = [contents(x.distinct) if isinstance(x, View) else x for x in leaves]
            return self.view(evaluate(terms, given)).broadcast(shape)
        # It is laid out as its fullest operand is, and as a computed one rather than a constant.
        like = max(views, key=lambda view: (view.distinct.size, type(view.buffer) is Value))
        return self.add(Map(self.new(lengths, expression.dtype, like.order), expression)).broadcast(
            shape
        )
