"""Which bytes of each buffer a block of work-groups may read, may write and is sure to write."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Union

from ...plan.ndrange import NDRange
from ...plan.regions import EMPTY, Region
from ...plan.tasks import Reduction
from .. import steps
from .reach import Solver, spend_on, union
from .terms import FALSE, Atom, Sum, variable

READ, WRITE, UPDATE = "read", "write", "update"  # the last stands for any atomic
# What one buffer may take in one block: a share of the steps that are left, less a part of the
# whole budget. That part is kept for cheaper work in later blocks.
_AT_FIRST, _AFTER_RUNNING_OUT, _FOR_BOUNDS = (
    (1 / 3, 0),
    (0.1, steps.RESERVE),
    (0.1, steps.RESERVE / 2),
)
_NARROWING_SHARE = 2 / 3  # of the buffer's
_GROUP_STEPS = 12


Use = Union[str, Reduction]


class Access(NamedTuple):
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
    def verb(self) -> str:
        return self.use if isinstance(self.use, str) else UPDATE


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


Proof = dict[str, Region]  # by verb: the bytes that are sure to be reached, in the buffer or not


class _Group(NamedTuple):
    """Accesses whose offsets differ by a constant, as a stencil's do, are solved as one."""

    access: Access
    base: Region  # what they reach where the offset is 0
    # The part of that which counts as proof. Narrowing would hide that a condition is on data.
    sure: Region


class _Reached(NamedTuple):
    access: Access
    region: Region
    proven: Region
    why: str | None


class Footprints:
    def __init__(self, trace: Trace, whole: NDRange, sizes: Sequence[int]) -> None:
        self._whole, self._escapes, self._accesses = whole, dict(trace.escapes), trace.accesses
        self._buffers = [Region.span(0, size) for size in sizes]
        self._reduced = {each.buffer for each in trace.accesses if isinstance(each.use, Reduction)}
        self._solver = Solver()
        listed: list[list[_Group]] = [[] for _ in sizes]
        written = {each.buffer for each in trace.accesses if each.use == WRITE}
        for access in trace.accesses:
            base = _element(access.size)
            sure = base if access.is_sure else EMPTY
            if sure and access.used is not None and access.buffer in written:
                sure = access.used
            # Those of a buffer that has escaped serve only as proof.
            if sure or access.buffer not in self._escapes:
                access = _bounded(access, sizes[access.buffer])
                listed[access.buffer].append(_Group(access, base, sure))
        # The simplest come first, so that hard ones spoil no others when the steps run out.
        self._groups = [sorted(_grouped(each), key=_weight) for each in listed]
        self._order = sorted(range(len(sizes)), key=lambda n: sum(map(_weight, self._groups[n])))
        # By buffer, for those that have run out: the groups with only their plain conditions, and
        # for each use a span that holds for every block.
        self._rough: dict[int, list[_Group]] = {}
        self._spans: dict[int, dict[Use, Region]] = {}

    def of(self, block: NDRange) -> list[Footprint]:
        return [footprint for footprint, _ in self.with_proofs(block)]

    def with_proofs(self, block: NDRange) -> list[tuple[Footprint, Proof]]:
        with steps.budgeted():
            inside = self._inside(block)
            reached = {number: self._reached(number, inside) for number in self._order}
            if block == self._whole:
                self._spans = {number: _spans(each) for number, each in reached.items()}
            return [
                (self._footprint(number, reached[number]), _proof(reached[number]))
                for number in range(len(self._buffers))
            ]

    def place_of(self, block: NDRange, buffer: int, verb: str, region: Region) -> str | None:
        """The line of an access that is sure to reach some of the region, if one is found."""
        with steps.budgeted():
            inside = self._inside(block)
            with contextlib.suppress(steps.OutOfSteps, RecursionError), steps.portion(*_AT_FIRST):
                for access in self._accesses:
                    if (access.buffer, access.verb) == (buffer, verb) and access.is_sure:
                        case = self._solver.narrowed(access.offset, (*access.conditions, *inside))
                        base = _element(access.size)
                        if self._solver.reach(base, *case).proven(base) & region:
                            return access.place
        return None

    def _inside(self, block: NDRange) -> list[Sum]:
        inside = []
        for axis, (size, start) in enumerate(zip(block.size, block.offset)):
            position = global_id(self._whole, axis) - (start - self._whole.offset[axis])
            inside += [position, ~position + size]
        return inside

    def _reached(self, number: int, inside: list[Sum]) -> list[_Reached]:
        """Exact while the steps last. Then by bounds, and failing those as in the whole range."""
        reached: list[_Reached] = []
        groups = self._groups[number]
        with steps.portion(*_AFTER_RUNNING_OUT if number in self._rough else _AT_FIRST):
            if not (unsolved := self._solve(groups, inside, reached)):
                return reached
        steps.note_shortage()
        if number not in self._rough:
            self._rough[number] = _grouped(map(_roughened, groups))
        why = f"{unsolved.place}: {steps.RAN_OUT}"
        try:
            with steps.portion(*_FOR_BOUNDS):
                bounds = [self._bounds(group, inside, why) for group in self._rough[number]]
        except steps.OutOfSteps:
            uses = {group.access.use: group.access for group in self._rough[number]}
            spans = self._spans.get(number) or dict.fromkeys(uses, self._buffers[number])
            bounds = [_Reached(uses[use], span, EMPTY, why) for use, span in spans.items()]
        return reached + bounds

    def _solve(
        self, groups: list[_Group], inside: list[Sum], reached: list[_Reached]
    ) -> Access | None:
        """Adds to `reached`. Returns the access at which the steps ran out, if they did."""
        narrowed, unsolved = [], None
        try:
            with steps.portion(_NARROWING_SHARE):
                for access, base, sure in groups:
                    steps.spend(_GROUP_STEPS)
                    case = self._solver.narrowed(access.offset, (*access.conditions, *inside))
                    access = access._replace(offset=case[0], conditions=case[1])
                    narrowed.append(_Group(access, base, sure))
        except (steps.OutOfSteps, RecursionError):
            unsolved = access
        try:
            # Within one block most guards always hold, which makes more accesses alike.
            for access, base, sure in _grouped(narrowed):
                reach = self._solver.reach(base, access.offset, access.conditions)
                spend_on(reach.region)
                flaw = f"{access.place}: {reach.flaw}" if sure and reach.flaw else None
                proven = reach.proven(base) if sure else EMPTY
                if sure and sure != base:
                    proven = self._solver.reach(sure, access.offset, access.conditions).proven(sure)
                reached.append(_Reached(access, reach.region, proven, access.offset.doubt or flaw))
        except (steps.OutOfSteps, RecursionError):
            unsolved = access
        return unsolved

    def _bounds(self, group: _Group, inside: list[Sum], why: str) -> _Reached:
        (access, base, _), size = group, self._buffers[group.access.buffer].stop
        steps.spend(_GROUP_STEPS)
        offset, conditions = self._solver.narrowed(access.offset, (*access.conditions, *inside))
        start, stop = max(offset.low + base.start, 0), min(offset.high + base.stop, size)
        is_reached = start < stop and FALSE not in conditions
        return _Reached(access, Region.span(start, stop) if is_reached else EMPTY, EMPTY, why)

    def _footprint(self, number: int, reached: list[_Reached]) -> Footprint:
        buffer, why = self._buffers[number], None
        if number in self._escapes:
            is_reduced = number in self._reduced
            return Footprint(buffer, buffer, EMPTY, self._escapes[number], (), is_reduced)
        uses: dict[Use | None, list[Region]] = {}
        for access, region, proven, reason in sorted(reached, key=lambda e: bool(e.access.guard)):
            if not (inside := region & buffer):
                continue
            why, others = why or reason, uses.setdefault(access.use, [])
            if access.guard and not why:  # it is to blame only if it adds bytes
                others[:] = [union(others)]
                why = access.guard if inside - others[0] else None
            others.append(inside)
            if proven is region and access.use == WRITE and not access.has_padding:
                uses.setdefault(None, []).append(inside)
        return _footprint({use: union(each) for use, each in uses.items()}, why)


@functools.lru_cache(maxsize=64)
def _element(size: int) -> Region:
    return Region.span(0, size)


def _weight(group: _Group) -> int:
    return sum(1 + each.depth for each in (group.access.offset, *group.access.conditions))


def _roughened(group: _Group) -> _Group:
    """With only the conditions that bound one of its offset's variables."""
    variables = group.access.offset.variables
    plain = tuple(each for each in group.access.conditions if each.atom in variables)
    return _Group(group.access._replace(conditions=plain, guard=None), group.base, EMPTY)


def _proof(reached: list[_Reached]) -> Proof:
    verbs = dict.fromkeys(each.access.verb for each in reached if each.proven)
    return {v: union([e.proven for e in reached if e.access.verb == v and e.proven]) for v in verbs}


def _spans(reached: list[_Reached]) -> dict[Use, Region]:
    ends: dict[Use, list[int]] = {}
    for access, region, _, _ in reached:
        if region:
            ends.setdefault(access.use, []).extend((region.start, region.stop))
    return {use: Region.span(min(each), max(each)) for use, each in ends.items()}


def _bounded(access: Access, nbytes: int) -> Access:
    """An endless reduction would be widened, and then overlap those on a struct's other fields."""
    if not (isinstance(access.use, Reduction) and access.offset.doubt):
        return access
    return access._replace(conditions=(*access.conditions, access.offset, ~access.offset + nbytes))


def _grouped(groups: Iterable[_Group]) -> list[_Group]:
    alike: dict[object, list[tuple[_Group, int]]] = {}
    for group in groups:
        access, shift = group.access, _shift(group.access.offset)
        steps.spend(_GROUP_STEPS + len(access.conditions) // 16)
        how = access.use, access.guard, access.has_padding, bool(group.sure)
        alike.setdefault((access.offset - shift, access.conditions, how), []).append((group, shift))
    found = []
    for members in alike.values():
        (access, _, sure), shift = members[0]
        base = _joined((group.base, by) for group, by in members)
        if all(group.sure is group.base for group, _ in members):
            sure = base
        elif sure:
            sure = _joined((group.sure, by) for group, by in members)
        found.append(_Group(access._replace(offset=access.offset - shift), base, sure))
    return found


def _joined(parts: Iterable[tuple[Region, int]]) -> Region:
    return union([part.shifted(by) for part, by in dict.fromkeys(parts)])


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
