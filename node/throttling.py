"""Asks a Raspberry Pi whether it is throttled or short of voltage, now and since it booted.

The firmware's `get_throttled` file in sysfs is not read. It is deprecated, so reading it puts a
stack trace in the kernel's log, and the kernel clears its "has occurred" bits every 2 s.
"""

from __future__ import annotations

import contextlib
import re
import shutil
import subprocess
import threading
import time
from pathlib import Path
from typing import Any

from . import wire

_SINCE_BOOT_SHIFT = 16
_ANSWER_SECONDS = 1
_FRESH_SECONDS = 1  # however many masters watch, vcgencmd starts no more often than this


class PiFirmware:
    """Reads the throttling bits from `vcgencmd`, and the kernel's under-voltage alarm."""

    def __init__(self, sensors: Path = Path("/sys/class/hwmon")) -> None:
        self._sensors = sensors
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._bits: int | None = None
        self._asked_at = -float("inf")

    def throttling(self) -> dict[str, Any] | None:
        """The conditions that hold `now`, and those seen `since_boot`. None on other machines.

        Without `vcgencmd`, only under-voltage is known, and `since_boot` is None.
        """
        alarm, bits = self._alarm(), self._fresh_bits()
        if bits is None:
            return None if alarm is None else {"now": _conditions(alarm), "since_boot": None}
        now = bits | (alarm or 0)  # the alarm covers 2 s, so it also catches a brief dip
        return {"now": _conditions(now), "since_boot": _conditions(now | bits >> _SINCE_BOOT_SHIFT)}

    def _alarm(self) -> int | None:
        """The `rpi_volt` sensor's alarm, as the bit for under-voltage."""
        for folder in self._sensors.glob("hwmon*"):
            with contextlib.suppress(OSError, ValueError):
                if (folder / "name").read_text().strip() == "rpi_volt":
                    return int(int((folder / "in0_lcrit_alarm").read_text()) != 0)
        return None

    def _fresh_bits(self) -> int | None:
        with self._lock:
            if time.monotonic() - self._asked_at > _FRESH_SECONDS:
                self._bits, self._asked_at = self._ask(), time.monotonic()
            return self._bits

    def _ask(self) -> int | None:
        is_stuck = self._process and self._process.poll() is None
        if is_stuck or not (program := shutil.which("vcgencmd")):
            return None
        try:
            self._process = process = subprocess.Popen(
                [program, "get_throttled"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                close_fds=False,  # which lets Python 3.9 spawn it without forking the node
            )
        except OSError:
            return None
        assert process.stdout
        with process.stdout:
            try:
                answer = process.communicate(timeout=_ANSWER_SECONDS)[0]
            except subprocess.TimeoutExpired:
                process.kill()  # and no wait: one that is stuck in the firmware may never end
                return None
        match = re.search(rb"throttled=(0x[0-9a-fA-F]+)", answer)
        return int(match[1], 16) if match else None


def _conditions(bits: int) -> list[str]:
    return [name for bit, name in enumerate(wire.PI_CONDITIONS) if bits >> bit & 1]
