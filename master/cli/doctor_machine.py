"""The doctor's checks of this machine's drivers."""

from __future__ import annotations

import shutil
from collections.abc import Iterator

from node.drivers import NoDeviceError, find_devices, usable_cores
from node.host import choose_cache
from node.problems import LINKER_FIX, Duplicate, Problem

from .doctor_findings import FAILED, OK, WARNING, Finding

DRIVER_FIX = (
    "install a driver, such as `sudo apt install pocl-opencl-icd`; reinstall or remove one that "
    "fails, and check OCL_ICD_VENDORS if it is set"
)
_SKIPPED_FIX = "if you need this driver, reinstall it; otherwise remove its .icd file"


def drivers() -> Iterator[Finding]:
    choose_cache()
    try:
        devices, problems = find_devices(usable_cores(), None)
    except NoDeviceError as error:
        fixes = [problem.fix for problem in error.args if problem.fix]
        detail = "; ".join(problem.cause for problem in error.args)
        yield Finding("driver", FAILED, detail, "; or ".join(fixes) or DRIVER_FIX)
    else:
        for device in devices:
            yield Finding("driver", OK, str(device))
            if device.traits["defect"]:
                defect = Problem.parse(device.traits["defect"])
                yield Finding("driver", WARNING, defect.cause, defect.fix)
        for problem in problems:
            detail = f"skipped: {problem.cause}"
            if isinstance(problem, Duplicate):
                yield Finding("driver", OK, detail)
            elif problem.fix != LINKER_FIX:
                yield Finding("driver", WARNING, detail, problem.fix or _SKIPPED_FIX)
    if linker := shutil.which("ld"):
        yield Finding("linker", OK, linker)
    else:
        yield Finding("linker", WARNING, "ld is not on the PATH, and PoCL needs it", LINKER_FIX)
