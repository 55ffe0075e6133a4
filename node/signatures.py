"""What a driver says of a built kernel: its parameters and its limits."""

from __future__ import annotations

from typing import Any

import pyopencl as cl


def describe(kernel: Any, device: Any) -> tuple[Any, ...]:
    query = cl.kernel_work_group_info
    return (
        [_parameter(kernel, index) for index in range(kernel.num_args)],
        kernel.get_work_group_info(query.WORK_GROUP_SIZE, device),
        kernel.get_work_group_info(query.COMPILE_WORK_GROUP_SIZE, device),
        kernel.get_work_group_info(query.LOCAL_MEM_SIZE, device),
    )


def _parameter(kernel: Any, index: int) -> tuple[str, str, str, bool]:
    space = kernel.get_arg_info(index, cl.kernel_arg_info.ADDRESS_QUALIFIER)
    qualifiers = kernel.get_arg_info(index, cl.kernel_arg_info.TYPE_QUALIFIER)
    return (
        kernel.get_arg_info(index, cl.kernel_arg_info.NAME),
        kernel.get_arg_info(index, cl.kernel_arg_info.TYPE_NAME),
        cl.kernel_arg_address_qualifier.to_string(space).lower(),
        bool(qualifiers & cl.kernel_arg_type_qualifier.CONST),
    )
