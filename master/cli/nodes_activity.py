"""Works out what a device has been doing from two of its node's statuses."""

from __future__ import annotations

from typing import Any

Record = dict[str, Any]

UNKNOWN: Record = dict.fromkeys(("busy", "bytes_in_per_second", "bytes_out_per_second", "masters"))
IDLE = "idle"
# States, which are also the labels that the runtime gives its own runs.
_CHORES = _COMPILING, _MOVING = "compiling", "moving data"
_IDENTITY = "user", "host", "pid", "program", "address"


def device_activity(before: Record, after: Record, device: int) -> Record:
    """A device's busy share and traffic between two statuses, and its masters, idle ones last.

    A figure is None if the statuses cannot give it: the node has just joined, or did not answer.
    """
    if "devices" not in after:
        return UNKNOWN
    now = after["devices"][device]
    seconds = after["clock"] - before["clock"] if "devices" in before else 0
    masters = [_master(each, seconds) for each in now["masters"] if not each["is_asker"]]
    activity = {**UNKNOWN, "masters": sorted(masters, key=lambda each: each["state"] == IDLE)}
    if seconds > 0:
        then = before["devices"][device]
        activity["busy"] = min(max((now["busy_seconds"] - then["busy_seconds"]) / seconds, 0), 1)
        for total in "bytes_in", "bytes_out":
            activity[f"{total}_per_second"] = (now[total] - then[total]) / seconds
    return activity


def _master(use: Record, seconds: float) -> Record:
    """What a master is running now, or else what it did in the last `seconds`."""

    def is_recent(age: float | None) -> bool:
        return age is not None and age <= seconds

    kernel = None if use["running"] in _CHORES else use["running"]
    if use["is_compiling"] or use["running"] == _COMPILING:
        state = _COMPILING
    elif kernel or is_recent(use["since_kernel"]):
        kernel = kernel or use["last_kernel"]
        kernel, state = (None, _MOVING) if kernel == _MOVING else (kernel, "computing")
    else:
        state = _MOVING if use["running"] or is_recent(use["since_transfer"]) else IDLE
    return {**{field: use[field] for field in _IDENTITY}, "state": state, "kernel": kernel}
