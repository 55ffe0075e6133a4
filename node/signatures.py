"""What a driver says of a built kernel: its parameters and its limits."""

from __future__ import annotations

from typing import Any

import pyopencl as cl

from . import wire


def describe(kernel: Any, device: Any) -> tuple[Any, ...]:
    query = cl.kernel_work_group_info
    return (
        [_parameter(kernel, index) for index in range(kernel.num_args)],
        kernel.get_work_group_info(query.WORK_GROUP_SIZE, device),
        kernel.get_work_group_info(query.COMPILE_WORK_GROUP_SIZE, device),
        kernel.get_work_group_info(query.LOCAL_MEM_SIZE, device),
        _answer(kernel, device) if kernel.function_name == wire.ANSWER_KERNEL else b"",
    )


def _parameter(kernel: Any, index: int) -> tuple[str, str, str, bool]:
    """Its name, type, address space, and whether it is const. Some drivers tell none of them."""
    query = cl.kernel_arg_info
    try:
        name, type_name, space, qualifiers = (
            kernel.get_arg_info(index, each)
            for each in (query.NAME, query.TYPE_NAME, query.ADDRESS_QUALIFIER, query.TYPE_QUALIFIER)
        )
        space = cl.kernel_arg_address_qualifier.to_string(space).lower()
    except (cl.Error, ValueError):
        name = type_name = ""
    if not (name and type_name):
        return "", "", "", False
    return name, type_name, space, bool(qualifiers & cl.kernel_arg_type_qualifier.CONST)


def _answer(kernel: Any, device: Any) -> bytes:
    """Runs the kernel as one work-item, and returns what it writes to its one buffer."""
    queue, written = cl.CommandQueue(kernel.context, device), bytearray(wire.MAX_ANSWER)
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
    buffer = cl.Buffer(kernel.context, flags, hostbuf=written)
    kernel.set_arg(0, buffer)
    cl.enqueue_nd_range_kernel(queue, kernel, (1,), (1,))
    cl.enqueue_copy(queue, written, buffer)
    return bytes(written).rstrip(b"\0")
