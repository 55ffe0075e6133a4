"""What the tracer hands to the solver: a kernel's accesses to buffers, as formulas."""

from __future__ import annotations

from typing import Any, NamedTuple, Union

from ...plan.regions import Region
from ...plan.tasks import Reduction
from .terms import Atom, Sum, variable

READ, WRITE, UPDATE = "read", "write", "update"  # the last stands for any atomic
Use = Union[str, Reduction]


class Access(NamedTuple):
    """A work-item uses `size` bytes at `offset` in a buffer, if all the conditions hold."""

    buffer: int
    use: Use
    offset: Sum
    size: int
    conditions: tuple[Sum, ...]
    place: str  # file and line
    guard: str | None = None  # why it is not known which turns of a loop make it, if it is not
    used: Region | None = None  # of a read's bytes, those that the code uses; None for all
    has_padding: bool = False  # which a write may skip

    @property
    def is_sure(self) -> bool:
        """Whether the ids and arguments alone decide if it is made, and where."""
        return not (self.offset.doubt or any(each.doubt for each in self.conditions))

    @property
    def variables(self) -> frozenset[Atom]:
        return self.offset.variables.union(*(each.variables for each in self.conditions))

    @property
    def verb(self) -> str:
        return self.use if isinstance(self.use, str) else UPDATE


class Trace(NamedTuple):
    """What any work-item of one launch does."""

    accesses: tuple[Access, ...]
    escapes: tuple[tuple[int, str], ...]  # buffers that may have other accesses too, and why
    signals: str | None  # why work-groups may see each other's work
    wanted: tuple[Any, ...] = ()  # questions on the arrays' contents, whose answers could help


def global_id(axis: int, size: int) -> Sum:
    """Makes the variable for a work-item's id, counted from the launch's offset."""
    return variable(-1 - axis, 0, size - 1)


def scalar_input(index: int, low: int, high: int) -> Sum:
    """Makes the variable for one of a launch's numbers that is left symbolic."""
    return variable(-4 - index, low, high)


def is_id(atom: Atom) -> bool:
    return type(atom.name) is int and -3 <= atom.name < 0


def is_from_launch(atom: Atom) -> bool:
    """Whether it is an id or an input, rather than a loop's turn or a value that is not known."""
    return type(atom.name) is int and atom.name < 0
