"""Gives each turn of a grid-stride loop a work-item of its own, by making the range larger.

Neighbouring work-groups then use neighbouring bytes, so a piece of the range has one run of each
array. The kernel is traced on both ranges, to prove that it makes the same turns, and that in the
new range no two work-items share a byte that is written.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..plan.ndrange import NDRange
from ..plan.regions import Region
from ..plan.tasks import Reduction
from .frontend.grid_stride import StridedLoop
from .frontend.syntax import AstNode
from .solve.accesses import READ, Access, Trace, global_id
from .solve.reach import Solver
from .solve.recurrences import Recurrence
from .solve.spread import spread as copies
from .solve.spread import union
from .solve.substitution import Substitution
from .solve.terms import ZERO, Sum
from .trace.inputs import Argument, Inputs

_LARGEST_GROUP, _FEWEST_GROUPS = 256, 1024


class _Turns(NamedTuple):
    """The values that all work-items together give a loop's counter."""

    loop: AstNode
    first: Sum
    step: int
    length: int


def spread(
    loops: dict[AstNode, StridedLoop],
    trace: Callable[[Inputs], Trace],
    whole: NDRange,
    arguments: Sequence[Argument],
    largest_group: int,
) -> NDRange | None:
    """Finds the larger range, if there is one. `loops` are the kernel's.

    The work-groups of a 1-D range may grow to `largest_group`.
    """

    def traced(launch: NDRange) -> tuple[Trace, dict[int, set[_Turns | None]]]:
        found, turns = trace(inputs := Inputs(launch, arguments)), dict[int, set[_Turns | None]]()
        for loop, path, recurrence in inputs.loops:
            if loop in loops and (axis := loops[loop].axis) < len(launch.size):
                guards = path if loops[loop].is_guarded else ()
                turns.setdefault(axis, set()).add(_turns(loop, guards, recurrence, launch, axis))
        return found, turns

    size, local = list(whole.size), list(whole.local)
    lengths, (_, before) = list(size), traced(whole)
    for axis, turns in before.items():
        if None not in turns and (most := max(e.length for e in turns if e)) > size[axis]:
            if len(size) == 1 and all(each.may_grow for each in loops.values()):
                room = min(_LARGEST_GROUP, largest_group, most // _FEWEST_GROUPS)
                local[axis] = max(local[axis], 1 << room.bit_length() >> 1)
            lengths[axis], size[axis] = most, -(-most // local[axis]) * local[axis]
    if (larger := NDRange(tuple(size), tuple(local), whole.offset)) == whole:
        return None
    found, after = traced(larger)
    is_same = all(after.get(a) == before[a] for a in before if size[a] != whole.size[a])
    return larger if is_same and _are_independent(found, larger, lengths) else None


def _turns(
    loop: AstNode, guards: Sequence[Sum], recurrence: Recurrence | None, launch: NDRange, axis: int
) -> _Turns | None:
    """Returns None unless the work-items take turns in rotation, up to a limit that all share."""
    if not (recurrence and (counter := recurrence.only_counter())):
        return None
    (start, step, limit), items = counter, launch.size[axis]
    if step.terms or limit.fall.terms or step.constant % items or limit.fall.constant % items:
        return None
    position, stride, fall = (
        global_id(axis, items),
        step.constant // items,
        limit.fall.constant // items,
    )
    first, room = start - position * stride, limit.start + position * fall
    if room.terms or first.doubt or not position.variables.isdisjoint(first.variables):
        return None
    length = room.constant // fall + 1
    if guards and length > 0:  # they must stop no work-item that has a turn
        busy = Substitution(
            {atom: global_id(axis, min(length, items)) for atom, _ in position.terms}
        )
        if any(busy(each).low < 0 for each in guards):
            return None
    return _Turns(loop, first, stride, length)


def _are_independent(trace: Trace, launch: NDRange, lengths: list[int]) -> bool:
    """Whether no work-item uses a byte that another writes. Those past `lengths` do nothing."""
    if trace.signals or trace.escapes:
        return False
    ids = [global_id(axis, size) for axis, size in enumerate(launch.size)]
    for buffer in {each.buffer for each in trace.accesses if each.use != READ}:
        accesses = [each for each in trace.accesses if each.buffer == buffer]
        is_reduced = len({e.use for e in accesses}) == 1 and type(accesses[0].use) is Reduction
        if not (is_reduced or _are_apart(accesses, ids, lengths)):
            return False
    return True


def _are_apart(accesses: list[Access], ids: list[Sum], lengths: list[int]) -> bool:
    """Whether all work-items use one pattern of bytes, each moved to where no other's lies."""
    factors = dict(accesses[0].offset.terms)
    strides = [factors.get(each.atom, 0) if each.atom else 0 for each in ids]
    cell = sum((each * stride for each, stride in zip(ids, strides)), ZERO)
    parts = ((each.offset - cell, Region.span(0, each.size)) for each in accesses)
    used = union([Solver().reach(rest, (), base).region for rest, base in parts])
    for stride, length in sorted(zip(map(abs, strides), lengths)):
        if stride >= used.stop - used.start:
            used = Region.span(used.start, used.stop + stride * (length - 1))
        elif length > 1:
            every, flaw = copies(used, stride, Region.span(0, length))
            if flaw or every.nbytes != length * used.nbytes:
                return False
            used = every
    return True
