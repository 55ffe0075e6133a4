"""Estimates from footprints how a launch's work is spread along an axis."""

from __future__ import annotations

from ..plan.ndrange import NDRange
from ..plan.work_profile import EVEN, WorkProfile
from .pieces import Cutter, Parts

_FIRST_SLICES, _MOST_HALVINGS = 8, 12
_EVEN_ENOUGH, _HEAVIEST = 1.1, 1 / 24
_MOST_OVERLAP = 1.5
_LEAST_IDLE = 0.002


def implied_by_data(cutter: Cutter, axis: int) -> WorkProfile:
    """Takes work to go with the bytes of those arrays that are divided among the work-groups.

    That is so for the rows of a sparse matrix, and for lists of neighbours.
    """
    slices = cutter.whole.cut(axis, _FIRST_SLICES)
    columns = zip(cutter.uses(cutter.whole), *map(cutter.uses, slices))
    divided = [
        number
        for number, (whole, *parts) in enumerate(columns)
        if sum(each.touched.nbytes for each in parts) <= _MOST_OVERLAP * whole.touched.nbytes
    ]

    def weight(block: NDRange) -> float:
        uses = cutter.uses(block)
        return sum(uses[number].touched.nbytes for number in divided) + 1e-3 * block.size[axis]

    densities = [weight(each) / each.size[axis] for each in slices]
    if max(densities) <= _EVEN_ENOUGH * min(densities):
        return EVEN
    for _ in range(_MOST_HALVINGS):
        heaviest = max(slices, key=lambda each: weight(each) * (each.groups[axis] > 1))
        if heaviest.groups[axis] == 1 or weight(heaviest) < _HEAVIEST * sum(map(weight, slices)):
            break
        place = slices.index(heaviest)
        slices[place : place + 1] = heaviest.cut(axis, 2)
    return WorkProfile.of_slices([each.size[axis] for each in slices], list(map(weight, slices)))


def with_idle_end(cutter: Cutter, axis: int, parts: Parts, array: int) -> WorkProfile:
    """Finds whether the last work-groups lie past the end of an array, as in a padded range."""
    whole, (middle, _) = cutter.whole, cutter.middle(axis, parts)
    part, used = (cutter.uses(each)[array].touched for each in (middle, whole))
    if not used or middle.offset[axis] == whole.offset[axis]:
        return EVEN
    # A halo can only make a part start earlier than its place in the range suggests.
    before = (middle.offset[axis] - whole.offset[axis]) / whole.size[axis]
    if part and (part.start - used.start) * (1 - _LEAST_IDLE) <= before * (used.stop - used.start):
        return EVEN
    groups = whole.groups[axis]
    busy, idle = 0, groups  # the groups from the first on touch the array; from the second, none
    while idle - busy > 1:
        edge = groups - 1 if idle == groups else (busy + idle) // 2
        is_used = cutter.uses(whole.divide(axis, [edge, groups - edge])[1])[array].touched
        busy, idle = (edge, idle) if is_used else (busy, edge)
    return EVEN if idle == groups else WorkProfile.ending_at(idle / groups)
