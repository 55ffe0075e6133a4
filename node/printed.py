"""What kernels print, as both master and node handle it."""

from __future__ import annotations

from typing import Any

from .wire import MAX_PRINTED

# One byte more than is shown, so that the master can tell that some were dropped.
KEPT_BYTES = MAX_PRINTED + 1


def may_print(text: str, options: str) -> bool:
    """Whether a program's kernels may call printf. The others are spared all that it costs."""
    return "printf" in text or "printf" in options


def add_printed(parts: dict[Any, bytes], place: Any, text: bytes) -> None:
    """Adds to what one part of a launch printed, and drops what then lies past the limit.

    `parts` are by their places, which sort them in the order of their work-groups.
    """
    parts[place] = parts.get(place, b"") + text
    if sum(map(len, parts.values())) > KEPT_BYTES:
        room = KEPT_BYTES
        for each in sorted(parts):
            parts[each] = parts[each][:room]
            room -= len(parts[each])
