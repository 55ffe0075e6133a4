"""What each device is doing, and for which master.

Sessions only keep totals and leave notes here. All else is worked out when a master asks, in that
master's own thread, so a job pays next to nothing for being watched.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Any

_LONGEST_NAME = 200


class DeviceMeter:
    """One device's totals since the node started, over all masters. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._bytes_in = self._bytes_out = 0
        self._busy_workers = 0
        self._busy_seconds = self._busy_since = 0.0

    def begin_work(self, now: float) -> None:
        with self._lock:
            if not self._busy_workers:
                self._busy_since = now
            self._busy_workers += 1

    def end_work(self, now: float) -> None:
        with self._lock:
            self._busy_workers -= 1
            if not self._busy_workers:
                self._busy_seconds += now - self._busy_since

    def add_traffic(self, bytes_in: int, bytes_out: int) -> None:
        with self._lock:
            self._bytes_in += bytes_in
            self._bytes_out += bytes_out

    def totals(self, now: float) -> dict[str, Any]:
        """The busy seconds include those of work that has not ended."""
        with self._lock:
            unfinished = now - self._busy_since if self._busy_workers else 0
            return {
                "busy_seconds": self._busy_seconds + unfinished,
                "bytes_in": self._bytes_in,
                "bytes_out": self._bytes_out,
            }


class DeviceUse:
    """One master's use of one device."""

    def __init__(self, meter: DeviceMeter) -> None:
        self.has_begun = False  # whether the master has had memory or work there
        self.queued_kernel = ""  # the label of the latest computing stage, until work ends
        self._meter = meter
        self._is_busy = False
        self._last_kernel = ""
        self._computed_at: float | None = None
        self._moved_at: float | None = None

    def begin_work(self) -> None:
        if not self._is_busy:
            self._is_busy = self.has_begun = True
            self._meter.begin_work(time.monotonic())

    def end_work(self, has_held_work: bool = False) -> None:
        """Work that is held back for a transfer may include the queued kernel."""
        if self._is_busy:
            self._is_busy, now = False, time.monotonic()
            self._meter.end_work(now)
            if self.queued_kernel:
                self._last_kernel, self._computed_at = self.queued_kernel, now
                if not has_held_work:
                    self.queued_kernel = ""

    def note_in(self, nbytes: int) -> None:
        self._moved_at = time.monotonic()
        self._meter.add_traffic(nbytes, 0)

    def note_out(self, nbytes: int) -> None:
        self._moved_at = time.monotonic()
        self._meter.add_traffic(0, nbytes)

    def history(self, now: float) -> dict[str, Any]:
        """The kernel that ran last, and how many seconds ago it ended and bytes last moved."""
        return {
            "last_kernel": self._last_kernel,
            "since_kernel": None if self._computed_at is None else now - self._computed_at,
            "since_transfer": None if self._moved_at is None else now - self._moved_at,
        }


# For each device, what a session is doing there, or None if it has not used the device.
UseReport = Callable[[float], "list[dict[str, Any] | None]"]


class NodeActivity:
    """The meters of a node's devices, and the masters that are connected to it."""

    def __init__(self, devices: int) -> None:
        self.meters = [DeviceMeter() for _ in range(devices)]
        self._masters: dict[str, tuple[dict[str, Any], UseReport]] = {}  # by session

    def join(self, session: str, master: dict[str, Any], report: UseReport) -> None:
        self._masters[session] = master, report

    def leave(self, session: str) -> None:
        self._masters.pop(session, None)

    def report(self, asker: str) -> dict[str, Any]:
        """Each device's totals and masters, with the time at which they were read."""
        now = time.monotonic()
        devices = [{**meter.totals(now), "masters": []} for meter in self.meters]
        for session, (master, report) in self._masters.copy().items():
            for device, use in zip(devices, report(now)):
                if use:
                    device["masters"].append({**master, **use, "is_asker": session == asker})
        return {"clock": now, "devices": devices}


def describe_master(claimed: Any, address: str) -> dict[str, Any]:
    """Takes what a master's greeting says of it. Any field may be missing."""
    fields = claimed if isinstance(claimed, dict) else {}
    names = {field: short_name(fields.get(field)) or None for field in ("user", "host", "program")}
    pid = fields.get("pid")
    return {**names, "pid": pid if type(pid) is int else None, "address": address}


def short_name(name: Any) -> str:
    """Cuts a master's text to a length that cannot swell the answers to other masters."""
    return name[:_LONGEST_NAME] if isinstance(name, str) else ""
