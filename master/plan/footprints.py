"""Which bytes of each buffer a block of work-groups may read, may write and is sure to write."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Union

import numpy as np

from .ndrange import NDRange
from .reach import Conditions, Solver
from .regions import EMPTY, Region
from .terms import Atom, Sum, variable

READ, WRITE = "read", "write"


class Reduction(NamedTuple):
    """An atomic whose result is not used."""

    operation: str  # a NumPy ufunc's name
    dtype: str

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def identity(self) -> bytes:
        limits = np.iinfo(self.dtype)
        values = {"minimum": limits.max, "maximum": limits.min, "bitwise_and": limits.max}
        return np.array(values.get(self.operation, 0), self.dtype).tobytes()


Use = Union[str, Reduction]


class Access(NamedTuple):
    buffer: int
    use: Use
    offset: Sum
    size: int
    conditions: tuple[Sum, ...]
    place: str  # file and line
    guard: str | None = None  # why it is not known which turns of a loop make it, if it is not


class Trace(NamedTuple):
    """What any work-item of one launch does."""

    accesses: tuple[Access, ...]
    escapes: tuple[tuple[int, str], ...]  # buffers that may have other accesses too, and why
    signals: str | None  # why work-groups may see each other's work


class Footprint(NamedTuple):
    reads: Region = EMPTY  # of what the buffer held before the launch
    writes: Region = EMPTY
    overwrites: Region = EMPTY
    why: str | None = None  # what defeated the analysis, if anything did
    reductions: tuple[tuple[Reduction, Region], ...] = ()  # if nothing else touches the buffer
    has_atomics: bool = False  # a reduction may reach it, whatever else does

    def joined(self, other: Footprint) -> Footprint:
        """What holds of a block that may do either."""
        same = self.reductions == other.reductions
        return Footprint(
            self.reads | other.reads,
            self.writes | other.writes,
            self.overwrites & other.overwrites,
            self.why or other.why,
            self.reductions if same else (),
            self.has_atomics or other.has_atomics,
        )


def global_id(whole: NDRange, axis: int) -> Sum:
    """Counted from the launch's offset."""
    return variable(-1 - axis, 0, whole.size[axis] - 1)


def is_global_id(atom: Atom) -> bool:
    return type(atom.name) is int and atom.name < 0


class Footprints:
    def __init__(self, trace: Trace, whole: NDRange, sizes: Sequence[int]) -> None:
        self._whole, self._escapes = whole, dict(trace.escapes)
        self._buffers = [Region.span(0, size) for size in sizes]
        self._reduced = {each.buffer for each in trace.accesses if isinstance(each.use, Reduction)}
        self._solver = Solver()
        accesses = (_bounded(access, sizes[access.buffer]) for access in trace.accesses)
        groups = _grouped([(access, Region.span(0, access.size)) for access in accesses])
        self._groups = [each for each in groups if each[0].buffer not in self._escapes]

    def of(self, block: NDRange) -> list[Footprint]:
        inside = []
        for axis, (size, start) in enumerate(zip(block.size, block.offset)):
            position = global_id(self._whole, axis) - (start - self._whole.offset[axis])
            inside += [position, ~position + size]
        narrowed = []
        for access, base in self._groups:
            conditions = frozenset([*access.conditions, *inside])
            offset, conditions = self._solver.narrowed(access.offset, conditions)
            # Narrowing would hide that a condition is on data, and so may not hold.
            is_sure = not (access.offset.doubt or any(each.doubt for each in access.conditions))
            narrowed.append(((access, offset, conditions, is_sure), base))
        reached: list[dict[Use | None, list[Region]]] = [{} for _ in self._buffers]
        reasons: dict[int, str] = {}
        guarded: list[tuple[Access, Region]] = []
        self._solver.refill()
        for access, offset, conditions, is_sure, base in _regrouped(narrowed):
            region, flaw = self._solver.reach(base, offset, conditions)
            if region := region & self._buffers[access.buffer]:
                if access.guard:
                    guarded.append((access, region))
                else:
                    reached[access.buffer].setdefault(access.use, []).append(region)
                if is_sure and not flaw and access.use == WRITE:
                    reached[access.buffer].setdefault(None, []).append(region)
                if why := offset.doubt or (is_sure and flaw and f"{access.place}: {flaw}"):
                    reasons.setdefault(access.buffer, why)
        for access, region in guarded:
            others = reached[access.buffer].setdefault(access.use, [])
            if access.guard and access.buffer not in reasons:
                others[:] = [Region.union(others)]
                if region - others[0]:
                    reasons[access.buffer] = access.guard
            others.append(region)
        return [
            Footprint(buffer, buffer, EMPTY, self._escapes[number], (), number in self._reduced)
            if number in self._escapes
            else _footprint(
                {use: Region.union(each) for use, each in uses.items()}, reasons.get(number)
            )
            for number, (buffer, uses) in enumerate(zip(self._buffers, reached))
        ]


def _bounded(access: Access, nbytes: int) -> Access:
    """An endless reduction would be widened, and then overlap those on a struct's other fields."""
    if not (isinstance(access.use, Reduction) and access.offset.doubt):
        return access
    return access._replace(conditions=(*access.conditions, access.offset, ~access.offset + nbytes))


def _grouped(accesses: Sequence[tuple[Access, Region]]) -> list[tuple[Access, Region]]:
    """Accesses whose offsets differ by a constant, as a stencil's do, are solved as one."""
    groups: dict[Access, tuple[Access, list[Region]]] = {}
    for access, base in accesses:
        shift = _shift(access.offset)
        access = access._replace(offset=access.offset - shift)
        key = access._replace(size=0, place="")
        groups.setdefault(key, (access, []))[1].append(base.shifted(shift))
    return [(access, Region.union(bases)) for access, bases in groups.values()]


def _regrouped(
    narrowed: Sequence[tuple[tuple[Access, Sum, Conditions, bool], Region]],
) -> list[tuple[Access, Sum, Conditions, bool, Region]]:
    """Within one block most guards always hold, which makes more accesses alike."""
    groups: dict[object, tuple[Access, Sum, Conditions, bool, list[Region]]] = {}
    for (access, offset, conditions, is_sure), base in narrowed:
        shift = _shift(offset)
        fields = offset - shift, conditions, is_sure
        key = access.buffer, access.use, access.guard, fields
        group = groups.setdefault(key, (access, *fields, []))
        group[4].append(base.shifted(shift))
    return [(*group[:4], Region.union(group[4])) for group in groups.values()]


def _shift(offset: Sum) -> int:
    return offset.constant if abs(offset.constant) < 1 << 48 else 0


def _footprint(uses: Mapping[Use | None, Region], why: str | None) -> Footprint:
    """`uses[None]` is what is sure to be written."""
    reductions = sorted((use, each) for use, each in uses.items() if isinstance(use, Reduction))
    reduced = Region.union([region for _, region in reductions])
    is_pure = len(reductions) == len(uses) and reduced.nbytes == sum(
        r.nbytes for _, r in reductions
    )
    return Footprint(
        uses.get(READ, EMPTY) | reduced,
        uses.get(WRITE, EMPTY) | reduced,
        uses.get(None, EMPTY),
        why,
        tuple(reductions) if is_pure else (),
        bool(reductions),
    )
