"""The process that lists one driver's devices."""

from __future__ import annotations

import contextlib
import mmap
import sys
from typing import Any

import pyopencl as cl

from . import bootstrap, wire


def _traits(device: Any) -> dict[str, Any]:
    kinds = {cl.device_type.CPU: "cpu", cl.device_type.GPU: "gpu"}
    kind = next((name for bit, name in kinds.items() if device.type & bit), "accelerator")
    # host_unified_memory cannot be trusted: VC4CL and PoCL-Remote claim it, and copy.
    is_this_cpu = kind == "cpu" and not device.type & cl.device_type.GPU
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
        "preferred_vector_width": _vector_width(device),
        "native_vector_width": device.native_vector_width_float,
        "address_bits": device.address_bits,
        "extensions": device.extensions.split(),
        "shares_host_memory": is_this_cpu and _sees_host_writes(device),
        "defect": None,
    }


def _vector_width(device: Any) -> int:
    """On a Zen 4, PyPI's PoCL reports AVX-512 but compiles for Zen 3, and mangles such vectors."""
    width: int = device.preferred_vector_width_float
    return min(width, 8) if device.version.strip().endswith("-znver3") else width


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


def main() -> None:
    bootstrap.end_with_parent(int(sys.argv[2]))
    found = []
    with contextlib.suppress(cl.LogicError):  # the loader found no platform
        for platform_index, platform in enumerate(cl.get_platforms()):
            with contextlib.suppress(cl.Error):  # some platforms have no device
                for index, device in enumerate(platform.get_devices()):
                    if device.available and device.compiler_available:
                        found.append((platform_index, index, _traits(device)))
    with open(int(sys.argv[1]), "wb") as answer:
        answer.write(wire.pack(found))
