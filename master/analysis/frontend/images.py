"""What OpenCL C says of images and samplers, apart from any launch."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Sequence

from ...plan.images import ADDRESSING_MODES, FILTERS, Sampler
from .syntax import AstNode

IMAGE_ACCESS = re.compile(r"(read|write)_image(f|h|i|ui)")
_ORDERS = "R A RG RA RGB RGBA BGRA ARGB INTENSITY LUMINANCE Rx RGx RGBx"
_CHANNEL_TYPES = """SNORM_INT8 SNORM_INT16 UNORM_INT8 UNORM_INT16 UNORM_SHORT_565 UNORM_SHORT_555
    UNORM_INT_101010 SIGNED_INT8 SIGNED_INT16 SIGNED_INT32 UNSIGNED_INT8 UNSIGNED_INT16
    UNSIGNED_INT32 HALF_FLOAT FLOAT"""

# With the values that clang's own header gives them.
SAMPLER_CONSTANTS = {
    **{"CLK_NORMALIZED_COORDS_FALSE": 0, "CLK_NORMALIZED_COORDS_TRUE": 1},
    **{f"CLK_ADDRESS_{mode.upper()}": 2 * n for n, mode in enumerate(ADDRESSING_MODES)},
    **{"CLK_FILTER_NEAREST": 0x10, "CLK_FILTER_LINEAR": 0x20},
}
IMAGE_CONSTANTS = {
    **SAMPLER_CONSTANTS,
    **{f"CLK_{name}": number for number, name in enumerate(_ORDERS.split(), 0x10B0)},
    **{f"CLK_{name}": number for number, name in enumerate(_CHANNEL_TYPES.split(), 0x10D0)},
}


@functools.lru_cache(maxsize=16)
def samplers_by_number(numbers: tuple[int, ...]) -> dict[int, Sampler]:
    """Decodes with a driver's values of SAMPLER_CONSTANTS. It is empty if any is missing."""
    if len(numbers) < len(SAMPLER_CONSTANTS):
        return {}
    parts = (
        zip((False, True), numbers[:2]),
        zip(ADDRESSING_MODES, numbers[2:-2]),
        # Programs leave the filter out. A linear one reads all that the nearest does.
        [("linear", 0), *zip(FILTERS, numbers[-2:])],
    )
    return {
        a | b | c: Sampler(normalized, mode, filter)
        for (normalized, a), (mode, b), (filter, c) in itertools.product(*parts)
        if normalized or "repeat" not in mode
    }


def pixel_types(functions: Sequence[AstNode]) -> dict[str, frozenset[str]]:
    """Finds the endings, such as `ui`, of the functions that access each of a kernel's images.

    The kernel is the first of the `functions`, and the others are those that it may call.
    """
    images = [each for each in functions[0].parameters if each.type.is_image]
    calls = [e for f in functions if images for e in f.walk() if e.kind == "CALL_EXPR"]
    parameters = {function.name: function.parameters for function in functions}
    found = {}
    for image in images:
        names, endings = [image.declaration], set[str]()
        for name in names:  # grows as it goes
            for call in calls:
                for number, operand in enumerate(call.operands[1:]):
                    if operand.type.is_image and any(e.declaration == name for e in operand.walk()):
                        given = parameters.get(call.name, [])[number : number + 1]
                        names += (e.declaration for e in given if e.declaration not in names)
                        endings.update(m[2] for m in [IMAGE_ACCESS.fullmatch(call.name)] if m)
        found[image.name] = frozenset(endings)
    return found
