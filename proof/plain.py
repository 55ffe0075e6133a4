"""The plain driver: the one that a node on this machine computes with, used without clspan."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import NamedTuple

from node.drivers import NoDeviceError, find_devices, usable_cores

from .packages import ProofError


class PlainDriver(NamedTuple):
    description: str
    environment: dict[str, str]  # makes it the only driver that a program sees


@functools.cache
def plain_driver() -> PlainDriver:
    try:
        (device, *_), _ = find_devices(usable_cores(), None)
    except NoDeviceError as error:
        raise ProofError(f"this machine has no OpenCL driver to compare with: {error}") from None
    environment = {}
    if name := device.environment.get("OCL_ICD_VENDORS"):
        # pip's PoCL is named without its folder, which only pyopencl's own loader searches.
        file = Path(name)
        beside = file.parent / file.read_text().strip() if file.suffix == ".icd" else file
        environment["OCL_ICD_VENDORS"] = str(beside if beside.exists() else file)
    return PlainDriver(str(device), environment)
