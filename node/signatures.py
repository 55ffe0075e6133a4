"""What a driver says of a built kernel: its parameters and its limits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pyopencl as cl

from . import wire


def describe(kernel: Any, device: Any) -> dict[str, Any]:
    query = cl.kernel_work_group_info
    limits = {
        "group_limit": query.WORK_GROUP_SIZE,
        "required_group": query.COMPILE_WORK_GROUP_SIZE,
        "local_bytes": query.LOCAL_MEM_SIZE,
    }
    return {
        **{name: kernel.get_work_group_info(each, device) for name, each in limits.items()},
        "parameters": [_parameter(kernel, index) for index in range(kernel.num_args)],
        "private_bytes": _ask(kernel.get_work_group_info, query.PRIVATE_MEM_SIZE, device) or 0,
        "group_multiple": (
            _ask(kernel.get_work_group_info, query.PREFERRED_WORK_GROUP_SIZE_MULTIPLE, device) or 1
        ),
        "attributes": _ask(kernel.get_info, cl.kernel_info.ATTRIBUTES) or "",
        "answer": _answer(kernel, device) if kernel.function_name == wire.ANSWER_KERNEL else b"",
    }


def _ask(query: Callable[..., Any], *arguments: Any) -> Any:
    """Returns None if the driver does not answer."""
    try:
        return query(*arguments)
    except (cl.Error, ValueError):
        return None


def _parameter(kernel: Any, index: int) -> tuple[str, str, str, int, int]:
    """Its name, type and address space, and OpenCL's numbers for its type and access qualifiers.

    Some drivers tell none of them.
    """
    query = cl.kernel_arg_info
    name, type_name, space, qualifiers, access = (
        _ask(kernel.get_arg_info, index, getattr(query, each))
        for each in ("NAME", "TYPE_NAME", "ADDRESS_QUALIFIER", "TYPE_QUALIFIER", "ACCESS_QUALIFIER")
    )
    space = space and _ask(cl.kernel_arg_address_qualifier.to_string, space)
    if not (name and type_name and space) or qualifiers is None:
        return "", "", "", 0, 0
    return name, type_name, space.lower(), int(qualifiers), int(access or 0)


def _answer(kernel: Any, device: Any) -> bytes:
    """Runs the kernel as one work-item, and returns what it writes to its one buffer."""
    queue, written = cl.CommandQueue(kernel.context, device), bytearray(wire.MAX_ANSWER)
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
    buffer = cl.Buffer(kernel.context, flags, hostbuf=written)
    kernel.set_arg(0, buffer)
    cl.enqueue_nd_range_kernel(queue, kernel, (1,), (1,))
    cl.enqueue_copy(queue, written, buffer)
    return bytes(written).rstrip(b"\0")
