"""Cuts an NDRange between work-groups, so that each piece believes it is the whole."""

from __future__ import annotations

import itertools
import math
import re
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
# Under -cl-opt-disable, PoCL 7.1 fails to link range functions that others call out of line.
_INLINE = "__attribute__((always_inline))"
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

    def preamble(self, axes: Collection[int], called: Collection[str]) -> str:
        """Writes code that makes the `called` functions answer for this range when it is cut.

        Only those are redefined, so that most kernels keep one binary for all sizes.
        """

        def answer(name: str, axis: int) -> str:
            offset = f"(size_t){self.offset[axis]}u"
            return {
                "get_global_size": f"(size_t){self.size[axis]}u",
                "get_num_groups": f"(size_t){self.groups[axis]}u",
                "get_global_offset": offset,
                "get_group_id": f"(get_global_id({axis}) - {offset}) / get_local_size({axis})",
            }[name]

        # The added term is zero, but the compiler cannot know. So it folds no arithmetic on
        # these constants, which might round otherwise than the whole kernel does at run time.
        functions = {
            name: "(uint clspan_axis) { return "
            + "".join(
                f"clspan_axis == {axis} ? {answer(name, axis)} + (get_work_dim() >> 2) : "
                for axis in axes
            )
            + f"{name}(clspan_axis); }}"
            for name in RANGE_FUNCTIONS[:-1]
            if name in called
        }
        if "get_global_linear_id" in called:
            terms = (
                f"(get_global_id({d}) - (size_t){start}u) * (size_t){math.prod(self.size[:d])}u"
                for d, start in enumerate(self.offset)
            )
            functions["get_global_linear_id"] = f"(void) {{ return {' + '.join(terms)}; }}"
        definitions = [
            f"{_INLINE} size_t clspan_{name}{body}\n" for name, body in functions.items()
        ]
        renames = [f"#undef {name}\n#define {name} clspan_{name}\n" for name in functions]
        return "".join(definitions + renames)


def with_own_range_functions(text: str, redefined: Collection[str]) -> str:
    """Renames the range functions that the text `redefined` as macros, to wrappers of them.

    No macro can make the name that follows `#define` or `#undef`. So the new text cannot cancel
    a preamble's macros, and it means the same with none.
    """
    wrappers = ""
    for name in sorted(redefined):
        alias, axis = f"clspan_wrapped_{name}", "" if "linear" in name else "clspan_axis"
        spelling = r"(?:\\[ \t]*\n)*".join(name)  # a line may be continued inside it
        text = re.sub(rf"\b{spelling}\b", r"clspan_wrapped_\g<0>", text)
        wrappers += (
            f"{_INLINE} size_t {alias}({f'uint {axis}' if axis else 'void'})"
            f" {{ return {name}({axis}); }}\n"
            f"#undef {name}\n#define {name} {alias}\n"  # for names that `##` makes
        )
    return wrappers + text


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
