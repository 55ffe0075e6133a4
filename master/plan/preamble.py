"""Makes each piece of a cut range believe that it is the whole.

A preamble redefines the range functions. So that one program serves every range, the whole's size
and offset are not written into it. They travel in the piece's global offset, along the axes that
are not cut, where helpers and macros can read them too.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Collection
from typing import NamedTuple

from .ndrange import NDRange

RANGE_FUNCTIONS = (
    "get_global_size",
    "get_num_groups",
    "get_global_offset",
    "get_group_id",
    "get_global_linear_id",
)
CARRIER_FUNCTIONS = "get_global_id", "get_work_dim"  # redefined too, to hide what offsets carry
_USERS = {
    "size": ("get_global_size", "get_num_groups"),
    "offset": ("get_global_offset", "get_group_id"),
}
# Under -cl-opt-disable, PoCL 7.1 fails to link range functions that others call out of line.
_INLINE = "__attribute__((always_inline))"
# A compiler cannot know that this is zero. So it folds no arithmetic on the constants that it is
# added to, which might round otherwise than the whole kernel does at run time.
_ZERO = "(get_work_dim() >> 2)"
_CARRIED_BITS = 30  # so that no id passes 32 bits


class Preamble(NamedTuple):
    """The code to put before a program, and what each axis's offset must carry for it."""

    text: str = ""
    carried: tuple[tuple[int, int], ...] = ()

    def launched(self, piece: NDRange) -> NDRange:
        """Gives the range with which a piece is really launched."""
        if not self.carried:
            return piece
        carried = dict(self.carried)
        more = max(max(carried) + 1 - len(piece.size), 0)
        offset = (carried.get(axis, at) for axis, at in enumerate(piece.offset + (0,) * more))
        return NDRange(piece.size + (1,) * more, piece.local + (1,) * more, tuple(offset))


@functools.lru_cache(maxsize=256)
def preamble_for(
    whole: NDRange, axes: tuple[int, ...], called: frozenset[str], may_carry: bool
) -> Preamble:
    """Makes the `called` functions answer for the whole range, when it is cut along `axes`.

    Only those are redefined, so most kernels need no preamble at all.
    """
    numbers = {(part, axis): getattr(whole, part)[axis] for part in _USERS for axis in axes}
    wanted = [
        (part, axis)
        for (part, axis), number in numbers.items()
        if number and may_carry and not called.isdisjoint(_USERS[part])
    ]
    texts = {key: f"(size_t){number}u" for key, number in numbers.items()}
    carried = _carry({key: numbers[key] for key in wanted}, _spare_axes(whole, axes), texts)

    def answer(name: str, axis: int) -> str:
        size, offset = texts["size", axis], texts["offset", axis]
        return {
            "get_global_size": size,
            "get_num_groups": f"{size} / get_local_size({axis})",
            "get_global_offset": offset,
            "get_group_id": f"(get_global_id({axis}) - {offset}) / get_local_size({axis})",
        }[name]

    answers = {
        name: {axis: f"{answer(name, axis)} + {_ZERO}" for axis in axes}
        for name in RANGE_FUNCTIONS[:-1]
        if name in called
    }
    if carried:
        ids = {axis: f"get_global_id({axis}) - get_global_offset({axis})" for axis in carried}
        answers["get_global_id"] = ids
        if "get_global_offset" in called:
            answers["get_global_offset"] |= dict.fromkeys(carried, _ZERO)
    functions = {name: _by_axis(name, cases) for name, cases in answers.items()}
    if "get_global_linear_id" in called:
        starts = (f"(size_t){carried.get(d, start)}u" for d, start in enumerate(whole.offset))
        terms = (
            f"(get_global_id({d}) - {start}) * (size_t){math.prod(whole.size[:d])}u"
            for d, start in enumerate(starts)
        )
        functions["get_global_linear_id"] = ("size_t", "void", " + ".join(terms))
    if carried:
        functions["get_work_dim"] = "uint", "void", f"{len(whole.size)}u + {_ZERO}"
    definitions = [
        f"{_INLINE} {kind} clspan_{name}({parameter}) {{ return {value}; }}\n"
        for name, (kind, parameter, value) in functions.items()
    ]
    renames = [f"#undef {name}\n#define {name} clspan_{name}\n" for name in functions]
    return Preamble("".join(definitions + renames), tuple(carried.items()))


def _spare_axes(whole: NDRange, axes: Collection[int]) -> list[int]:
    """Lists the axes whose offset is zero in every piece. Those that the range lacks come first."""
    rank = len(whole.size)
    own = (axis for axis, start in enumerate(whole.offset) if not start and axis not in axes)
    return [*range(rank, 3), *(axis for axis in own if not whole.size[axis] >> _CARRIED_BITS)]


def _carry(
    numbers: dict[tuple[str, int], int], spare: list[int], texts: dict[tuple[str, int], str]
) -> dict[int, int]:
    """Packs as many numbers as fit into the spare axes, and notes in `texts` how each is read."""
    bits = _CARRIED_BITS // 2
    if len(numbers) <= len(spare) or any(number >> bits for number in numbers.values()):
        bits = _CARRIED_BITS
    fields = ((axis, shift) for axis in spare for shift in range(0, _CARRIED_BITS, bits))
    carried: dict[int, int] = {}
    for key, (axis, shift) in zip((key for key in numbers if not numbers[key] >> bits), fields):
        carried[axis] = carried.get(axis, 0) | numbers[key] << shift
        texts[key] = f"(get_global_offset({axis}) >> {shift} & {(1 << bits) - 1}u)"
    return carried


def _by_axis(name: str, cases: dict[int, str]) -> tuple[str, str, str]:
    """Gives the type, parameter and value of a function that differs from `name` in these cases."""
    tests = "".join(f"clspan_axis == {axis} ? {value} : " for axis, value in cases.items())
    return "size_t", "uint clspan_axis", f"{tests}{name}(clspan_axis)"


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
