"""Adding up what the members of a team each hold: who sums which part, and what that costs."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

from .tiles import even_parts

D = TypeVar("D", bound=Hashable)

_SLICE_BYTES = 256 << 10  # a smaller slice costs more in messages than it saves in bytes
_SLICE_UNIT = 32  # elements, so that slices are whole vectors
_HOP_SECONDS = 0.0004
_TRANSFER_SECONDS = 0.00006  # of the master's time
_EXPOSED = 0.4  # the part of an exchange that the backward pass does not hide
_WORTHWHILE = 0.95


class Slice(NamedTuple):
    """A part of a vector, and the members that sum it.

    Every other member sends its values to each summer. The first sends the sum to non-summers.
    """

    elements: range
    summers: tuple[int, ...]


def slices(size: int, itemsize: int, members: int, is_alike: bool, may_cut: bool) -> list[Slice]:
    """Cuts a vector into slices, and says who sums each.

    Two members that round alike get one sum in either order, so both sum, and save a hop.
    """
    count = min(max(size * itemsize // _SLICE_BYTES, 1), members) if may_cut else 1
    if members == 2 and is_alike and size * itemsize < 4 * _SLICE_BYTES:
        return [Slice(range(size), (0, 1))]
    return [Slice(part, (n,)) for n, part in enumerate(even_parts(size, count, _SLICE_UNIT))]


class Recruit(NamedTuple):
    """What one device would bring to a step."""

    alone: float  # seconds for all of the work that is divided
    fixed: float  # and for the work that each member repeats
    bytes_per_second: float


def step_seconds(team: Sequence[Recruit], totals: Sequence[int], waits: int) -> float:
    """Estimates a step. `totals` are each sum's bytes, and nothing overlaps `waits` of them."""
    size = len(team)
    compute = 1 / sum(1 / each.alone for each in team) + max(each.fixed for each in team)
    if size == 1:
        return compute
    link = min(each.bytes_per_second for each in team)
    moving = transfers = 0.0
    for nbytes in totals:
        summers = len(slices(nbytes, 1, size, False, True))
        moving += 2 * nbytes * (size - 1) / max(summers, 2) / link
        transfers += 2 * summers * (size - 1)
    hops = waits * min(size - 1, 2) * _HOP_SECONDS
    return max(compute + _EXPOSED * moving, moving) + hops + transfers * _TRANSFER_SECONDS


def choose_team(
    recruits: dict[D, Recruit],
    totals: Sequence[int],
    waits: int,
    sizes: range,
    measured: Callable[[frozenset[D]], float],
) -> list[D]:
    """Picks the fastest devices, as many as save time. `measured` is 0 for an untried team."""
    ranked = sorted(recruits, key=lambda device: recruits[device].alone + recruits[device].fixed)
    best, least = ranked[: sizes[0]], float("inf")
    unexplained = 0.0  # what a smaller team took beyond its estimate, a larger will take too
    for size in sizes:
        team = ranked[:size]
        estimate = step_seconds([recruits[device] for device in team], totals, waits)
        seconds = measured(frozenset(team)) or estimate + unexplained
        unexplained = max(seconds - estimate, 0)
        if seconds < least * _WORTHWHILE ** (1 / max(size - 1, 1)):
            best, least = team, seconds
    return best
