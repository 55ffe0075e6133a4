"""Finds the bytes that a block of work-groups may read, may write and is sure to write."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from ...plan.ndrange import NDRange
from ...plan.regions import EMPTY, Region
from ...plan.tasks import Reduction
from .. import steps
from ..memo import Memo
from .accesses import READ, WRITE, Access, Trace, Use, global_id
from .boxes import Boxes, Ids, as_boxes
from .loads import bounded, sources_in
from .reach import Solver
from .spread import Reach, spend_on, union
from .terms import FALSE, Sum, variable

# What one buffer may take in one block: a share of the steps that are left, less a part of the
# whole budget. That part is kept for cheaper work in later blocks.
_AT_FIRST, _AFTER_RUNNING_OUT = (1 / 3, 0), (0.1, steps.RESERVE)
_FOR_BOUNDS = 0.1, steps.RESERVE / 2
_NARROWING_SHARE = 2 / 3  # of the buffer's
_GROUP_STEPS = 12
_MOST_BOXED, _HEAVIEST_BOX = 12, 24  # more groups are solved together; heavier ones are no boxes


Reductions = tuple[tuple[Reduction, Region], ...]


class Footprint(NamedTuple):
    """What a block of work-groups does to one buffer."""

    reads: Region = EMPTY  # of what the buffer held before the launch
    writes: Region = EMPTY
    overwrites: Region = EMPTY  # the part of `writes` that is sure to be written
    why: str | None = None  # what defeated the analysis, if anything did
    reductions: Reductions = ()  # if nothing else touches the buffer
    has_atomics: bool = False  # a reduction may reach it, whatever else does

    def joined(self, other: Footprint) -> Footprint:
        """Combines two footprints into that of a block which may do either."""
        same = self.reductions == other.reductions
        return Footprint(
            self.reads | other.reads,
            self.writes | other.writes,
            self.overwrites & other.overwrites,
            self.why or other.why,
            self.reductions if same else (),
            self.has_atomics or other.has_atomics,
        )


_UNTOUCHED = Footprint()
Proof = dict[str, Region]  # by verb: the bytes that are sure to be reached, in the buffer or not


class _AccessGroup(NamedTuple):
    """Accesses whose offsets differ by a constant, as a stencil's do, are solved as one."""

    access: Access
    base: Region  # what they reach where the offset is 0
    # The part of that which counts as proof. Narrowing would hide that a condition is on data.
    sure: Region


class _Reached(NamedTuple):
    """The bytes that one group of accesses may reach in a block, and is sure to."""

    access: Access
    region: Region
    proven: Region
    why: str | None


class Footprints:
    """Solves a trace for any block of its launch. `sizes` has each buffer's length.

    With the `memo` of an earlier launch, buffers whose accesses are the same are not solved again.
    """

    def __init__(
        self, trace: Trace, whole: NDRange, sizes: Sequence[int], memo: Memo | None = None
    ) -> None:
        self._memo, self._solver = memo or Memo(), Solver()
        listed: list[list[Access]] = [[] for _ in sizes]
        for access in trace.accesses:
            listed[access.buffer].append(access)
        escapes = dict(trace.escapes)
        self._settings = [(escapes.get(n), size, whole) for n, size in enumerate(sizes)]
        # The accesses to each buffer that has loads in its formulas. They differ for each block.
        self._on_data = {
            number: tuple(accesses)
            for number, accesses in enumerate(listed)
            if any(sources_in(each.variables) for each in accesses if not each.is_sure)
        }
        self._buffers = [
            self._for(number, () if number in self._on_data else tuple(accesses))
            for number, accesses in enumerate(listed)
        ]
        # The simplest come first, so that hard ones spoil no others when the steps run out.
        self._order = sorted(
            range(len(sizes)), key=lambda n: (n in self._on_data, self._buffers[n].weight)
        )
        self._by_block: dict[NDRange, tuple[list[_BufferFootprints], int]] = {}

    def of(self, block: NDRange) -> list[Footprint]:
        return [footprint for footprint, _ in self.with_proofs(block)]

    def with_proofs(self, block: NDRange) -> list[tuple[Footprint, Proof]]:
        with steps.budgeted():
            buffers, _ = self._in(block)
            found = {n: buffers[n].solve(block, self._solver, self._memo) for n in self._order}
        return [found[number] for number in range(len(buffers))]

    def cost(self, block: NDRange) -> int:
        """Counts the steps that solving the block took, in this launch or an earlier one."""
        buffers, bounding = self._in(block)
        return bounding + sum(each.costs[block] for each in buffers)

    def place_of(self, block: NDRange, buffer: int, verb: str, region: Region) -> str | None:
        """Finds the line of an access that is sure to reach some of the region, if it can."""
        with steps.budgeted():
            ours = self._in(block)[0][buffer]
            inside = _inside(ours.ids_in(block))
            with contextlib.suppress(steps.OutOfSteps, RecursionError), steps.portion(*_AT_FIRST):
                for access in ours.accesses:
                    if access.verb == verb and access.is_sure:
                        case = self._solver.narrowed(access.offset, (*access.conditions, *inside))
                        base = Region.span(0, access.size)
                        if self._solver.reach(*case, base).proven(base) & region:
                            return access.place
        return None

    def _for(self, number: int, accesses: tuple[Access, ...]) -> _BufferFootprints:
        return self._memo.call(_BufferFootprints, accesses, *self._settings[number])

    def _in(self, block: NDRange) -> tuple[list[_BufferFootprints], int]:
        """Bounds the loads by what the block reads. Also returns the steps which that took."""
        if not self._on_data:
            return self._buffers, 0
        if block not in self._by_block:
            buffers, pending, begun = list(self._buffers), dict(self._on_data), set()

            ids = {a: variable(a.name, low, high) for a, low, high in buffers[0].ids_in(block)}

            def prepare(number: int) -> None:
                if accesses := pending.pop(number, None):
                    begun.add(number)
                    buffers[number] = self._for(number, bounded(accesses, ids, reads))
                    begun.remove(number)

            def reads(number: int) -> Region | None:
                prepare(number)
                if number in begun:  # its own loads decide what is read of it
                    return None
                return buffers[number].solve(block, self._solver, self._memo)[0].reads

            before = steps.spent()
            for number in self._on_data:
                prepare(number)
            solving = sum(each.costs.get(block, 0) for each in buffers)
            self._by_block[block] = buffers, max(steps.spent() - before - solving, 0)
        return self._by_block[block]


class _BufferFootprints:
    """Solves the accesses to one buffer. `escape` says why it may have others too, if it may."""

    def __init__(
        self, accesses: tuple[Access, ...], escape: str | None, size: int, whole: NDRange
    ) -> None:
        self.accesses, self._escape, self._whole = accesses, escape, whole
        self._buffer = Region.span(0, size)
        self._ids = [global_id(axis, each).atom for axis, each in enumerate(whole.size)]
        is_written, groups = any(each.use == WRITE for each in accesses), []
        for access in accesses:
            base = Region.span(0, access.size)
            sure = base if access.is_sure else EMPTY
            if sure and access.used is not None and is_written:
                sure = access.used
            if sure or not escape:  # those of a buffer that has escaped serve only as proof
                groups.append(_AccessGroup(_bounded(access, size), base, sure))
        self._groups = sorted(_grouped(groups), key=_weight)
        self.weight = sum(map(_weight, self._groups))
        self._boxes: list[Boxes | None] = []  # of each group, once they are known
        self.costs: dict[NDRange, int] = {}  # in steps
        self._solved: dict[NDRange, tuple[Footprint, Proof]] = {}
        # For when the steps have run out: the groups with only their plain conditions, and for
        # each use a span that holds for every block.
        self._rough: list[_AccessGroup] = []
        self._whole_reach: list[_Reached] = []

    def ids_in(self, block: NDRange) -> Ids:
        sides = zip(self._ids, block.offset, self._whole.offset, block.size)
        return tuple([(atom, at - zero, at - zero + n - 1) for atom, at, zero, n in sides if atom])

    def solve(self, block: NDRange, solver: Solver, memo: Memo) -> tuple[Footprint, Proof]:
        """Finds a block's footprint and proof, or recalls them."""
        if not (found := self._solved.get(block)):
            before = steps.spent()
            reached = self._reached(self.ids_in(block), solver, memo)
            if block == self._whole:
                self._whole_reach = reached
            found = self._solved[block] = self._summed_up(reached)
            self.costs[block] = steps.spent() - before
        if self._rough:
            steps.note_shortage()
        return found

    def _reached(self, ids: Ids, solver: Solver, memo: Memo) -> list[_Reached]:
        """Solves exactly while the steps last, then by bounds, and then as for the whole range."""
        reached: list[_Reached] = []
        with steps.portion(*_AFTER_RUNNING_OUT if self._rough else _AT_FIRST):
            others = self._solve_boxes(ids, memo, reached)
            if not (unsolved := others and _solve(others, ids, solver, reached)):
                return reached
        self._rough = self._rough or _grouped(map(_roughened, self._groups))
        why = f"{unsolved.place}: {steps.RAN_OUT}"
        try:
            with steps.portion(*_FOR_BOUNDS):
                inside = _inside(ids)
                bounds = [self._bounds(group, inside, solver, why) for group in self._rough]
        except steps.OutOfSteps:
            uses = {group.access.use: group.access for group in self._rough}
            spans = _spans(self._whole_reach) or dict.fromkeys(uses, self._buffer)
            bounds = [_Reached(uses[use], span, EMPTY, why) for use, span in spans.items()]
        return reached + bounds

    def _solve_boxes(self, ids: Ids, memo: Memo, reached: list[_Reached]) -> list[_AccessGroup]:
        """Adds the groups that are boxes to `reached`. Returns the others."""
        if len(self._groups) > _MOST_BOXED or self._rough:
            return self._groups
        try:
            for group in self._groups[len(self._boxes) :]:
                case = group.access.offset, group.access.conditions
                is_light = _weight(group) <= _HEAVIEST_BOX
                self._boxes.append(memo.call(as_boxes, *case) if is_light else None)
            for group, boxes in zip(self._groups, self._boxes):
                if boxes:
                    reached.append(_reached(group, functools.partial(_moved, memo, boxes, ids)))
        except steps.OutOfSteps:
            return self._groups
        return [group for group, boxes in zip(self._groups, self._boxes) if boxes is None]

    def _bounds(self, group: _AccessGroup, inside: list[Sum], solver: Solver, why: str) -> _Reached:
        access, base, _ = group
        steps.spend(_GROUP_STEPS)
        offset, conditions = solver.narrowed(access.offset, (*access.conditions, *inside))
        start = max(offset.low + base.start, 0)
        stop = min(offset.high + base.stop, self._buffer.stop)
        is_reached = start < stop and FALSE not in conditions
        return _Reached(access, Region.span(start, stop) if is_reached else EMPTY, EMPTY, why)

    def _summed_up(self, reached: list[_Reached]) -> tuple[Footprint, Proof]:
        if not (self._escape or any(each.region for each in reached)):
            return _UNTOUCHED, {}
        unions: dict[tuple[Region, ...], Region] = {}  # the proof is mostly of the same regions

        def united(regions: list[Region]) -> Region:
            if len(regions) == 1:
                return regions[0]
            return unions.get(key := tuple(regions)) or unions.setdefault(key, union(regions))

        proven: dict[str, list[Region]] = {}
        for each in reached:
            if each.proven:
                proven.setdefault(each.access.verb, []).append(each.proven)
        proof = {verb: united(each) for verb, each in proven.items()}
        buffer, why = self._buffer, None
        if self._escape:
            is_reduced = any(isinstance(each.use, Reduction) for each in self.accesses)
            return Footprint(buffer, buffer, EMPTY, self._escape, (), is_reduced), proof
        uses: dict[Use | None, list[Region]] = {}
        for access, region, sure, reason in sorted(reached, key=lambda e: bool(e.access.guard)):
            if not (inside := region & buffer):
                continue
            why, others = why or reason, uses.setdefault(access.use, [])
            if access.guard and not why:  # it is to blame only if it adds bytes
                others[:] = [union(others)]
                why = access.guard if inside - others[0] else None
            others.append(inside)
            if sure is region and access.use == WRITE and not access.has_padding:
                uses.setdefault(None, []).append(inside)
        return _footprint({use: united(each) for use, each in uses.items()}, why), proof


def _inside(ids: Ids) -> list[Sum]:
    """Gives the conditions under which the ids are within those bounds."""
    return [c for atom, low, high in ids for c in (atom.value - low, -atom.value + high)]


def _solve(
    groups: list[_AccessGroup], ids: Ids, solver: Solver, reached: list[_Reached]
) -> Access | None:
    """Adds to `reached`. Returns the access at which the steps ran out, if they did."""
    narrowed, access, unsolved = [], groups[0].access, None
    try:
        with steps.portion(_NARROWING_SHARE):
            inside = _inside(ids)
            for access, base, sure in groups:
                steps.spend(_GROUP_STEPS)
                case = solver.narrowed(access.offset, (*access.conditions, *inside))
                access = access._replace(offset=case[0], conditions=case[1])
                narrowed.append(_AccessGroup(access, base, sure))
    except (steps.OutOfSteps, RecursionError):
        unsolved = access
    try:
        # Within one block most guards always hold, which makes more accesses alike.
        for group in _grouped(narrowed):
            case = (access := group.access).offset, access.conditions
            reached.append(_reached(group, functools.partial(solver.reach, *case)))
    except (steps.OutOfSteps, RecursionError):
        unsolved = access
    return unsolved


def _moved(memo: Memo, boxes: Boxes, ids: Ids, base: Region) -> Reach:
    """Solves for a base at zero, so that the answer serves launches that only shift an index."""
    region, flaw = memo.call(Boxes.reach, boxes, ids, base.shifted(-base.start))
    return Reach(region.shifted(base.start), flaw)


def _reached(group: _AccessGroup, reach_from: Callable[[Region], Reach]) -> _Reached:
    access, base, sure = group
    reach = reach_from(base)
    spend_on(reach.region)
    flaw = f"{access.place}: {reach.flaw}" if sure and reach.flaw else None
    proven = (reach if sure == base else reach_from(sure)).proven(sure) if sure else EMPTY
    return _Reached(access, reach.region, proven, access.offset.doubt or flaw)


def _weight(group: _AccessGroup) -> int:
    return sum(1 + each.depth for each in (group.access.offset, *group.access.conditions))


def _roughened(group: _AccessGroup) -> _AccessGroup:
    """Drops all of a group's conditions but those that bound a variable of its offset."""
    variables = group.access.offset.variables
    plain = tuple(each for each in group.access.conditions if each.atom in variables)
    return _AccessGroup(group.access._replace(conditions=plain, guard=None), group.base, EMPTY)


def _spans(reached: list[_Reached]) -> dict[Use, Region]:
    ends: dict[Use, list[int]] = {}
    for access, region, _, _ in reached:
        if region:
            ends.setdefault(access.use, []).extend((region.start, region.stop))
    return {use: Region.span(min(each), max(each)) for use, each in ends.items()}


def _bounded(access: Access, nbytes: int) -> Access:
    """Keeps a reduction inside its buffer, or it would be widened over a struct's other fields."""
    if not (isinstance(access.use, Reduction) and access.offset.doubt):
        return access
    return access._replace(conditions=(*access.conditions, access.offset, ~access.offset + nbytes))


def _grouped(groups: Iterable[_AccessGroup]) -> list[_AccessGroup]:
    alike: dict[object, list[tuple[_AccessGroup, int]]] = {}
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
        found.append(_AccessGroup(access._replace(offset=access.offset - shift), base, sure))
    return found


def _joined(parts: Iterable[tuple[Region, int]]) -> Region:
    return union([part.shifted(by) for part, by in dict.fromkeys(parts)])


def _shift(offset: Sum) -> int:
    return offset.constant if abs(offset.constant) < 1 << 48 else 0


def _footprint(uses: Mapping[Use | None, Region], why: str | None) -> Footprint:
    """Makes a footprint of each use's bytes. `uses[None]` is what is sure to be written."""
    reads, writes, overwrites = (uses.get(use, EMPTY) for use in (READ, WRITE, None))
    reductions = sorted((use, each) for use, each in uses.items() if isinstance(use, Reduction))
    if not reductions:
        return Footprint(reads, writes, overwrites, why)
    reduced = Region.union([region for _, region in reductions])
    are_apart = reduced.nbytes == sum(region.nbytes for _, region in reductions)
    pure = tuple(reductions) if are_apart and len(reductions) == len(uses) else ()
    return Footprint(reads | reduced, writes | reduced, overwrites, why, pure, has_atomics=True)
