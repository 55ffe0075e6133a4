"""The numbers that a launch gives its kernel: scalar arguments, and the range."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Union

from ...plan.images import ImageShape, Sampler
from ...plan.ndrange import NDRange
from ...plan.summaries import Summary
from ...plan.tasks import Local
from ..frontend.syntax import AstNode, Type
from ..solve.accesses import global_id, scalar_input
from ..solve.loads import Question
from ..solve.recurrences import Recurrence
from ..solve.substitution import evaluate
from ..solve.terms import FALSE, TRUE, Atom, Sum, number
from . import reals
from .values import NULL, Pointer, Value, is_followed

_LEAST_WINDOW_BITS, _SPARE_WINDOW_BITS = 16, 4


class BufferOffset(NamedTuple):
    """A pointer argument that is so many bytes into a buffer, or an image that starts there."""

    buffer: int
    offset: int
    image: ImageShape | None = None


class KnownData(NamedTuple):
    """What is known of the arrays' contents. It may follow a launch's arguments, as one more."""

    readable: frozenset[int] = frozenset()  # the buffers whose loads may be followed
    answers: tuple[tuple[Question, Summary], ...] = ()


class Slight(NamedTuple):
    """Names small buffers that are only read, whose hard indices are not worth solving.

    It too may follow a launch's arguments.
    """

    buffers: frozenset[int] = frozenset()


class Unseen(NamedTuple):
    """Numbers the scalar arguments whose values only the nodes know. Their bytes mean nothing.

    It too may follow a launch's arguments.
    """

    arguments: tuple[int, ...]


# A number is a buffer's.
Argument = Union[int, BufferOffset, bytes, Local, Sampler, KnownData, Slight, Unseen, None]


class Field(NamedTuple):
    """The bytes of one number in an argument that is passed by value."""

    argument: int
    start: int
    stop: int
    is_signed: bool

    def read(self, _: NDRange | None, arguments: Sequence[Any]) -> int:
        content = arguments[self.argument][self.start : self.stop]
        return int.from_bytes(content, "little", signed=self.is_signed)


class RangeNumber(NamedTuple):
    """One number of the range: its "size", "local" size or "offset" along an axis."""

    part: str
    axis: int

    def read(self, whole: NDRange, _: Sequence[Any]) -> int:
        return int(getattr(whole, self.part)[self.axis])


Input = Union[Field, RangeNumber]


class Inputs:
    """Hands a launch's numbers to the tracer, and records what the trace assumes about them.

    Those that are `free` become variables, each over a window of values around its own. With
    `follows`, a branch on free scalars goes only the way that this launch takes. A trace is
    right for every launch whose numbers are within the bounds of `symbols`, and pass `guards`.
    """

    def __init__(
        self,
        whole: NDRange,
        arguments: Sequence[Argument],
        free: Collection[Input] = (),
        follows: bool = False,
        is_narrow: bool = False,
    ) -> None:
        self.whole, self.arguments = whole, arguments
        self._free, self._follows, self._is_narrow = free, follows, is_narrow
        self.data = next((each for each in arguments if type(each) is KnownData), KnownData())
        slight = (each.buffers for each in arguments if type(each) is Slight)
        self.slight = frozenset[int]().union(*slight) - self.data.readable
        self._unseen = [n for each in arguments if type(each) is Unseen for n in each.arguments]
        # Each time that a loop was begun: the conditions that led to it, and how it turns.
        self.loops: list[tuple[AstNode, tuple[Sum, ...], Recurrence | None]] = []
        self.symbols: dict[Input, Sum] = {}  # each number that was asked for
        self.guards: dict[Sum, None] = {}
        self.lost_loops: tuple[str, ...] = ()  # how the doubts that they cause begin
        self._scalars: dict[Atom, int] = {}  # the values of the variables for free fields

    @property
    def buffers(self) -> list[int]:
        """The buffer of each pointer argument that has one."""
        numbers = (each.buffer if type(each) is BufferOffset else each for each in self.arguments)
        return [each for each in numbers if type(each) is int]

    def argument(self, index: int, kind: Type, with_reals: bool) -> Value:
        """Gives the value of the kernel's parameter at that index."""

        def decoded(start: int, kind: Type) -> Value:
            field = Field(index, start, start + kind.size, kind.is_signed)
            if not is_followed(kind, with_reals) or kind.kind == "pointer":
                return None
            if kind.is_integer:
                return self._symbol(field, *kind.bounds)
            if kind.kind != "float":
                return tuple(decoded(start + at, t) for at, t in zip(kind.offsets, kind.members))
            if field in self._free:
                return None
            self._symbol(field, 0, 0)
            code = "<d" if kind.size == 8 else "<f"
            return reals.of_constant(*struct.unpack_from(code, given, start))

        given: Any = self.arguments[index]
        if type(given) is bytes:
            is_known = len(given) >= kind.size and index not in self._unseen
            return decoded(0, kind) if is_known else None
        if type(given) is BufferOffset:
            return Pointer.to(given.buffer)._replace(offset=number(given.offset), image=given.image)
        if type(given) is Sampler:
            return given
        return Pointer.to(given) if type(given) is int else NULL if given is None else None

    def distrust(self, buffers: Collection[int]) -> None:
        """Stops following the loads from these buffers, since the launch may write them."""
        self.data = self.data._replace(readable=self.data.readable.difference(buffers))

    def extent(self, part: str, axis: int) -> Sum:
        return self._symbol(RangeNumber(part, axis), 0, (1 << 64) - 1)

    def global_id(self, axis: int) -> Sum:
        """Gives the variable for a work-item's id, counted from the launch's offset."""
        return global_id(axis, self.extent("size", axis).high)

    def decided(self, condition: Sum) -> Sum:
        """Replaces a condition with TRUE or FALSE, if this launch's branch is to be followed."""
        if self._follows and condition.variables and condition.variables <= self._scalars.keys():
            with contextlib.suppress(OverflowError):
                holds = evaluate(condition, dict(self._scalars)) >= 0
                self.guards[condition if holds else ~condition] = None
                return TRUE if holds else FALSE
        return condition

    def note_lost_loop(self, place: str, given: Sequence[Sum]) -> None:
        """Records a loop that is not followed, if other numbers might let it be unrolled."""
        if any(e.atom in term.variables for e in self.symbols.values() for term in given):
            self.lost_loops += (f"{place}: ",)

    def _symbol(self, which: Input, least: int, most: int) -> Sum:
        if which not in self.symbols:
            value = which.read(self.whole, self.arguments)
            symbol = number(value)
            if which in self._free and least <= value <= most:
                low, high = self._window(value)
                symbol = scalar_input(len(self.symbols), max(low, least), min(high, most))
            if symbol.atom and type(which) is Field:
                self._scalars[symbol.atom] = value
            self.symbols[which] = symbol
        return self.symbols[which]

    def _window(self, value: int) -> tuple[int, int]:
        """Keeps the value's sign, and stays far from overflow, since proofs depend on both."""
        if value < 0:
            low, high = self._window(~value)
            return ~high, ~low
        bits = value.bit_length()
        if self._is_narrow:
            return (1 << bits) // 2, (1 << bits) - 1
        return min(value, 1), (1 << max(bits + _SPARE_WINDOW_BITS, _LEAST_WINDOW_BITS)) - 1
