"""How busy and how hot this machine is now."""

from __future__ import annotations

import contextlib
import os
import re
import time
from pathlib import Path
from typing import Any

from .throttling import PiFirmware

# Only processors: asking a disk for its temperature is slow, and may wake it.
_PROCESSOR = re.compile(r"cpu|gpu|soc|x86_pkg|coretemp|k10temp|zenpower|bcm2835|nouveau|radeon")
_SENSORS = (("thermal/thermal_zone*", "type", "temp"), ("hwmon/hwmon*", "name", "temp*_input"))
_HOTTEST = 150  # an absent sensor may read as anything

_firmware = PiFirmware()


def read() -> dict[str, Any]:
    # The clock is read last, since the sensors may be slow.
    return {"temperature": temperature(), "throttling": _firmware.throttling(), **processors()}


def processors() -> dict[str, Any]:
    """The load, and the processor time so far of this process and of the whole machine."""
    load = None
    with contextlib.suppress(AttributeError, OSError):  # a master on Windows calls this too
        load = os.getloadavg()[0]
    return {
        "load": load,
        "cores": os.cpu_count(),
        "clock": time.monotonic(),
        "process_seconds": time.process_time(),
        "machine_seconds": _machine_seconds(),
    }


def _machine_seconds() -> float | None:
    """How long the cores have been busy since boot, added up. Only Linux tells."""
    ticks = _text(Path("/proc/stat")).partition("\n")[0].split()[1:9]
    if len(ticks) < 8 or not hasattr(os, "sysconf"):
        return None
    user, nice, system, _idle, _waiting, *interrupts_and_stolen = map(int, ticks)
    return (user + nice + system + sum(interrupts_and_stolen)) / os.sysconf("SC_CLK_TCK")


def temperature(classes: Path = Path("/sys/class")) -> float | None:
    """Of the hottest CPU or GPU sensor, in degrees Celsius."""
    readings = []
    for folders, label, files in _SENSORS:
        for folder in classes.glob(folders):
            if _PROCESSOR.search(_text(folder / label).lower()):
                for file in folder.glob(files):
                    with contextlib.suppress(ValueError):
                        readings.append(int(_text(file)) / 1000)
    return max((each for each in readings if 0 < each < _HOTTEST), default=None)


def _text(file: Path) -> str:
    try:
        return file.read_text(errors="replace")
    except OSError:  # as from a GPU that is asleep
        return ""
