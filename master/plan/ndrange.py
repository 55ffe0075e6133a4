"""Cuts an NDRange between work-groups, and chooses their size."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

Sizes = tuple[int, ...]

_USUAL_GROUP, _WARP = 256, 32
_FEWEST_CHOSEN_GROUPS, _PLENTY_OF_GROUPS = 64, 1024


class NDRange(NamedTuple):
    """A launch's global size, work-group size and offset, or those of a block of it."""

    size: Sizes
    local: Sizes
    offset: Sizes

    @property
    def groups(self) -> Sizes:
        return tuple(size // local for size, local in zip(self.size, self.local))

    def cut(self, axis: int, count: int) -> list[NDRange]:
        """Cuts an axis into at most `count` pieces, of nearly equal size."""
        groups = self.groups[axis]
        count = min(count, groups)
        return self._between(axis, [groups * piece // count for piece in range(count + 1)])

    def divide(self, axis: int, shares: Sequence[float]) -> list[NDRange]:
        """Cuts a piece for each share. The axis must have at least as many work-groups."""
        groups, total, edges = self.groups[axis], sum(shares), [0]
        for number, reached in enumerate(itertools.accumulate(shares), 1):
            edge = max(round(groups * reached / total), edges[-1] + 1)
            edges.append(min(edge, groups - (len(shares) - number)))
        return self._between(axis, edges)

    def _between(self, axis: int, edges: Sequence[int]) -> list[NDRange]:
        local = self.local[axis]
        return [
            NDRange(
                _replaced(self.size, axis, (stop - start) * local),
                self.local,
                _replaced(self.offset, axis, self.offset[axis] + start * local),
            )
            for start, stop in zip(edges, edges[1:])
        ]


def choose_local_size(size: Sizes, group_limit: int, axis_limits: Sequence[int]) -> Sizes:
    """Picks a work-group size from the range and the limits alone, split or not."""
    items = math.prod(size)
    most = min(group_limit, max(items // _FEWEST_CHOSEN_GROUPS, 1))
    room = min(most, _USUAL_GROUP)
    width = _best_divisor(size[0], min(room, axis_limits[0]))
    if width % _WARP:
        # A CPU pays for each group, and for each row that ends in part of a vector. So rows that
        # divide badly, as a prime number does, are worth a larger group.
        wider = most if width < _WARP else min(most, items // _PLENTY_OF_GROUPS)
        width = _best_divisor(size[0], min(max(wider, room), axis_limits[0]))
    local = [width]
    for extent, axis_limit in zip(size[1:], axis_limits[1:]):
        local.append(_best_divisor(extent, min(room // math.prod(local), axis_limit)))
    return tuple(local)


def _best_divisor(extent: int, limit: int) -> int:
    divisors = (n for n in range(1, limit + 1) if extent % n == 0)
    # Multiples of the vector and warp widths are worth a somewhat smaller group.
    return max(divisors, key=lambda n: n * n * math.gcd(n, _WARP), default=1)


def _replaced(sizes: Sizes, axis: int, value: int) -> Sizes:
    return (*sizes[:axis], value, *sizes[axis + 1 :])
