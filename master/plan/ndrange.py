"""Cuts an NDRange between work-groups, so that each piece believes it is the whole."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

Sizes = tuple[int, ...]

RANGE_FUNCTIONS = (
    "get_global_size",
    "get_num_groups",
    "get_global_offset",
    "get_group_id",
    "get_global_linear_id",
)
_LARGEST_CHOSEN_GROUP = 256
_FEWEST_CHOSEN_GROUPS = 64


class NDRange(NamedTuple):
    size: Sizes
    local: Sizes
    offset: Sizes

    @property
    def groups(self) -> Sizes:
        return tuple(size // local for size, local in zip(self.size, self.local))

    def best_axis(self, pieces: int) -> int:
        """The last axis usually runs over rows, so its pieces write runs of memory."""
        groups = self.groups
        return max(range(len(groups)), key=lambda axis: (min(groups[axis], pieces), axis))

    def cut(self, axis: int, count: int) -> list[NDRange]:
        """At most `count` pieces, of nearly equal size."""
        groups, local = self.groups[axis], self.local[axis]
        count = min(count, groups)
        edges = [groups * piece // count * local for piece in range(count + 1)]
        return [
            NDRange(
                _replaced(self.size, axis, stop - start),
                self.local,
                _replaced(self.offset, axis, self.offset[axis] + start),
            )
            for start, stop in zip(edges, edges[1:])
        ]

    def preamble(self, axis: int, called: Collection[str]) -> str:
        """Code that makes the `called` functions answer for this range in any piece of it.

        Only those are redefined, so that most kernels keep one binary for all sizes.
        """
        size, offset = self.size[axis], self.offset[axis]
        answers = {
            "get_global_size": f"(size_t){size}u",
            "get_num_groups": f"(size_t){self.groups[axis]}u",
            "get_global_offset": f"(size_t){offset}u",
            "get_group_id": f"(get_global_id({axis}) - (size_t){offset}u) / get_local_size({axis})",
        }
        # The added term is zero, but the compiler cannot know. So it folds no arithmetic on
        # these constants, which might round otherwise than the whole kernel does at run time.
        functions = {
            name: f"(uint clspan_axis) {{ return clspan_axis == {axis} "
            f"? {answer} + (get_work_dim() >> 2) : {name}(clspan_axis); }}"
            for name, answer in answers.items()
            if name in called
        }
        if "get_global_linear_id" in called:
            terms = (
                f"(get_global_id({d}) - (size_t){start}u) * (size_t){math.prod(self.size[:d])}u"
                for d, start in enumerate(self.offset)
            )
            functions["get_global_linear_id"] = f"(void) {{ return {' + '.join(terms)}; }}"
        definitions = [f"size_t clspan_{name}{body}\n" for name, body in functions.items()]
        renames = [f"#undef {name}\n#define {name} clspan_{name}\n" for name in functions]
        return "".join(definitions + renames)


def choose_local_size(size: Sizes, group_limit: int, axis_limits: Sequence[int]) -> Sizes:
    """Depends only on the range and the limits, so that splitting never changes the answer."""
    room = min(group_limit, _LARGEST_CHOSEN_GROUP, max(math.prod(size) // _FEWEST_CHOSEN_GROUPS, 1))
    local = []
    for extent, axis_limit in zip(size, axis_limits):
        divisors = (n for n in range(1, min(room, axis_limit) + 1) if extent % n == 0)
        # Multiples of the vector and warp widths are worth a somewhat smaller group.
        local.append(max(divisors, key=lambda n: n * n * math.gcd(n, 32)))
        room //= local[-1]
    return tuple(local)


def _replaced(sizes: Sizes, axis: int, value: int) -> Sizes:
    return (*sizes[:axis], value, *sizes[axis + 1 :])
