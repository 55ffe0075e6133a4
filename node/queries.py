"""The numbers that a node reports of each device, beyond those that planning needs.

The master combines them into its description of the whole cluster as one OpenCL device.
"""

from __future__ import annotations

import ctypes
import sys

# Bytes in each type whose vector widths a device reports.
TYPE_BYTES = {"char": 1, "short": 2, "int": 4, "long": 8, "float": 4, "double": 8, "half": 2}

# The names of clGetDeviceInfo, without CL_DEVICE_.
QUERIES = {
    "preferred_vector_width_char": 0x1006,
    "preferred_vector_width_short": 0x1007,
    "preferred_vector_width_int": 0x1008,
    "preferred_vector_width_long": 0x1009,
    "preferred_vector_width_float": 0x100A,
    "preferred_vector_width_double": 0x100B,
    "max_read_image_args": 0x100E,
    "max_write_image_args": 0x100F,
    "image2d_max_width": 0x1011,
    "image2d_max_height": 0x1012,
    "image3d_max_width": 0x1013,
    "image3d_max_height": 0x1014,
    "image3d_max_depth": 0x1015,
    "image_support": 0x1016,
    "max_samplers": 0x1018,
    "image_max_buffer_size": 0x1040,
    "image_max_array_size": 0x1041,
    "max_parameter_size": 0x1017,
    "mem_base_addr_align": 0x1019,
    "single_fp_config": 0x101B,
    "global_mem_cache_type": 0x101C,
    "global_mem_cacheline_size": 0x101D,
    "global_mem_cache_size": 0x101E,
    "max_constant_buffer_size": 0x1020,
    "max_constant_args": 0x1021,
    "local_mem_type": 0x1022,
    "error_correction_support": 0x1024,
    "endian_little": 0x1026,
    "double_fp_config": 0x1032,
    "half_fp_config": 0x1033,
    "preferred_vector_width_half": 0x1034,
    "native_vector_width_char": 0x1036,
    "native_vector_width_short": 0x1037,
    "native_vector_width_int": 0x1038,
    "native_vector_width_long": 0x1039,
    "native_vector_width_float": 0x103A,
    "native_vector_width_double": 0x103B,
    "native_vector_width_half": 0x103C,
    "printf_buffer_size": 0x1049,
}


def query(library: str, device: int) -> dict[str, int]:
    """Asks a device each query, since pyopencl lacks some. One that it refuses gives 0.

    `library` is the file of any library that is linked to OpenCL, and `device` is a handle.
    """
    get_info = ctypes.CDLL(library).clGetDeviceInfo
    pointer = ctypes.c_void_p
    get_info.argtypes = pointer, ctypes.c_uint32, ctypes.c_size_t, pointer, pointer
    answers = {}
    for name, code in QUERIES.items():
        value, size = ctypes.create_string_buffer(8), ctypes.c_size_t()
        has_failed = get_info(device, code, len(value), value, ctypes.byref(size))
        answers[name] = 0 if has_failed else int.from_bytes(value.raw[: size.value], sys.byteorder)
    return answers
