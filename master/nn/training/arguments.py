"""Checks of the settings that users give to layers, optimisers and estimators."""

from __future__ import annotations

import math
import numbers
from typing import Any


def whole(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r:.80}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return int(value)


def pair(name: str, value: Any, least: int = 1) -> tuple[int, int]:
    values = value if isinstance(value, (tuple, list)) else (value, value)
    if len(values) != 2:
        raise ValueError(f"{name} must be a number, or a pair for down and across, not {value}")
    return whole(name, values[0], least), whole(name, values[1], least)


def number(name: str, value: Any, below: float = math.inf, positive: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r:.80}")
    if not 0 <= float(value) < below or (positive and not value):
        limit = "finite" if below == math.inf else f"below {below:g}"
        least = "above 0" if positive else "at least 0"
        raise ValueError(f"{name} must be {least} and {limit}, not {value}")
    return float(value)


def one_of(name: str, value: Any, *options: str) -> str:
    if not (isinstance(value, str) and value in options):
        raise ValueError(
            f"{name} must be one of {', '.join(map(repr, options))}, not {value!r:.80}"
        )
    return value


def settle(frozen: object, **checked: Any) -> None:
    """Gives a frozen dataclass's fields their checked values."""
    vars(frozen).update(checked)
