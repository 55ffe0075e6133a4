"""The process that lists one driver's devices."""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
from typing import Any

import pyopencl as cl

from . import bootstrap, icd, images, pocl, queries, wire
from .drivers import CLSPAN, FPGA_EMULATOR, POCL, RUSTICL

_CLSPAN_FIX = "unset OCL_ICD_VENDORS, or set it to this machine's own driver"
_RUSTICL_FIX = (
    "set RUSTICL_ENABLE to the Mesa driver of the device: radeonsi for AMD, iris for Intel, "
    "v3d for a Pi 4 or 5, or llvmpipe for the CPU"
)


def _describe(device: Any) -> dict[str, Any]:
    """The fields of `drivers.Found` that the driver can fill."""
    traits = _traits(device)
    platform = traits["platform"]
    # Oclgrind claims every type at once. PoCL-Remote lists the CPUs of other machines.
    is_host_cpu = traits["shares_host_memory"] if platform == POCL else _is_only_cpu(device)
    if platform == POCL and is_host_cpu and (defect := pocl.find_defect(device)):
        traits["defect"] = str(defect.problem)
        for width in "preferred_vector_width", "native_vector_width":
            traits[width] = min(traits[width], defect.safe_width)
            for kind, size in queries.TYPE_BYTES.items():
                name = f"{width}_{kind}"
                traits["queries"][name] = min(
                    traits["queries"][name], 4 * defect.safe_width // size
                )
    return {"traits": traits, "is_host_cpu": is_host_cpu or platform == FPGA_EMULATOR}


def _is_only_cpu(device: Any) -> bool:
    return bool(device.type & cl.device_type.CPU and not device.type & cl.device_type.GPU)


def _traits(device: Any) -> dict[str, Any]:
    kinds = {cl.device_type.CPU: "cpu", cl.device_type.GPU: "gpu"}
    kind = next((name for bit, name in kinds.items() if device.type & bit), "accelerator")
    return {
        "platform": device.platform.name.strip(),
        "model": device.name.strip(),
        "driver": device.driver_version.strip(),
        "type": kind,
        "compute_units": device.max_compute_units,
        "clock_mhz": device.max_clock_frequency,
        "global_memory": device.global_mem_size,
        "local_memory": device.local_mem_size,
        "largest_buffer": device.max_mem_alloc_size,
        "max_work_group_size": device.max_work_group_size,
        "max_work_item_sizes": device.max_work_item_sizes,
        "preferred_vector_width": device.preferred_vector_width_float,
        "native_vector_width": device.native_vector_width_float,
        "address_bits": device.address_bits,
        "extensions": device.extensions.split(),
        # host_unified_memory cannot be trusted: VC4CL and PoCL-Remote claim it, and copy.
        "shares_host_memory": _is_only_cpu(device) and _sees_host_writes(device),
        "defect": None,
        "is_embedded": device.profile.strip() == "EMBEDDED_PROFILE",
        "queries": queries.query(cl._cl.__file__, device.int_ptr),
        "image_formats": images.formats(device),
    }


def _sees_host_writes(device: Any) -> bool:
    """Whether a buffer made over host memory is that memory, rather than a copy of it."""
    context = cl.Context([device])
    queue = cl.CommandQueue(context)
    page = mmap.mmap(-1, mmap.PAGESIZE)
    buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR, hostbuf=page)
    cl.enqueue_copy(queue, buffer, b"\1")
    page[1] = 2
    seen = bytearray(2)
    cl.enqueue_copy(queue, seen, buffer)
    return page[0] == 1 and seen == b"\1\2"


def _why_no_device(platforms: list[Any], driver: str) -> tuple[str, str | None]:
    """The cause, and the fix if one is known."""
    names = [platform.name.strip() for platform in platforms]
    if names == [CLSPAN]:
        return "it is the driver of `clspan run`, which no node can use", _CLSPAN_FIX
    if RUSTICL in names:
        if enabled := os.environ.get("RUSTICL_ENABLE"):
            return f"Rusticl finds none with RUSTICL_ENABLE={enabled}", _RUSTICL_FIX
        return "Rusticl hides its devices unless RUSTICL_ENABLE names their driver", _RUSTICL_FIX
    if names:
        return f"{', '.join(names)} lists none that is available and has a compiler", None
    return icd.why_not_loaded(driver) if driver else "it found no platform", None


def main() -> None:
    descriptor, parent, driver = sys.argv[1:]
    bootstrap.end_with_parent(int(parent))
    platforms, found = [], []
    with contextlib.suppress(cl.LogicError):  # the loader found no platform
        platforms = cl.get_platforms()
    for platform_index, platform in enumerate(platforms):
        if platform.name == CLSPAN:
            continue
        with contextlib.suppress(cl.Error):  # some platforms have no device
            for index, device in enumerate(platform.get_devices()):
                if device.available and device.compiler_available:
                    found.append({"platform": platform_index, "device": index, **_describe(device)})
    with open(int(descriptor), "wb") as answer:
        answer.write(wire.pack((found, None if found else _why_no_device(platforms, driver))))
