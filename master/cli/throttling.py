"""Puts what a Raspberry Pi reports of its throttling into words, with the cure."""

from __future__ import annotations

from typing import Any

from node import wire

_UNDER_VOLTAGE, *_, _SOFT_LIMIT = wire.PI_CONDITIONS
_POWER_FIX = "use a stronger power supply, or a shorter and thicker cable"
_HEAT_FIX = "add a heat sink or a fan, or lower the node's --duty"


def describe(report: dict[str, Any] | None) -> str:
    """Names the conditions that hold now, and those that have passed. Empty if there are none."""
    if not report:
        return ""
    now = report["now"]
    earlier = [each for each in report["since_boot"] or () if each not in now]
    parts = (now, "now"), (earlier, "earlier since boot")
    return "; ".join(
        f"{' and '.join(conditions)} {when}" for conditions, when in parts if conditions
    )


def cure(report: dict[str, Any]) -> str:
    """A Pi also slows itself when its voltage is low, so then that alone is no sign of heat."""
    seen = {*report["now"], *(report["since_boot"] or ())}
    if _UNDER_VOLTAGE not in seen:
        return _HEAT_FIX
    is_hot = _SOFT_LIMIT in seen or (report["now"] and _UNDER_VOLTAGE not in report["now"])
    return f"{_POWER_FIX}; {_HEAT_FIX}" if is_hot else _POWER_FIX
