"""Chooses the macros that tell a kernel about its device, so that all nodes agree with that."""

from __future__ import annotations

import re

from ..analysis.frontend.dialect import USUAL_MACROS, words_in_code
from ..plan.hardware import has_long
from ..plan.tasks import Source
from .device import VirtualDevice
from .extensions import IMAGE_WRITES

_EXTENSION = re.compile(r"cles_\w+|cl_(khr|ext|amd|arm|intel|nv|img|qcom|pocl|clang|APPLE)_\w+")
_FEATURE = re.compile(r"__opencl_c_\w+")  # of OpenCL C 3.0
_UNSUPPORTED_FEATURE = re.compile(r"pipes|device_enqueue|subgroups|program_scope")


def language_version(options: str) -> int:
    """The value of `__OPENCL_C_VERSION__` under these options."""
    *_, (major, minor) = ("1", "2"), *re.findall(r"-cl-std=CL(\d)\.(\d)", options)
    return 100 * int(major) + 10 * int(minor)


def device_macros(source: Source, device: VirtualDevice) -> dict[str, str | None]:
    """Gives the value of each such macro that the source may use, or None if it is undefined."""
    words, version = words_in_code(source.text), language_version(source.options)
    has_int64 = has_long(device.is_embedded, device.extensions)
    is_defined = {
        "__IMAGE_SUPPORT__": device.has_images,
        "__EMBEDDED_PROFILE__": device.is_embedded,
        "__FAST_RELAXED_MATH__": "-cl-fast-relaxed-math" in source.options.split(),
        "__opencl_c_fp64": "cl_khr_fp64" in device.extensions,
        "__opencl_c_fp16": "cl_khr_fp16" in device.extensions,
        "__opencl_c_int64": has_int64,
        "cl_khr_int64": has_int64,  # no extension, but PoCL's word for the same
    }
    for name in sorted({*words.words, *USUAL_MACROS, *device.extensions}.difference(is_defined)):
        if _EXTENSION.fullmatch(name):
            is_defined[name] = name in device.extensions
        elif _FEATURE.fullmatch(name):
            is_lacking = "image" in name and not device.has_images
            is_lacking |= "3d_image_writes" in name and IMAGE_WRITES not in device.extensions
            if version < 300 or is_lacking or _UNSUPPORTED_FEATURE.search(name):
                is_defined[name] = False
    if device.has_imageless_part:
        # Each compiler decides, so that one without images skips them, and builds the rest.
        for name in filter(is_defined.get, ("__IMAGE_SUPPORT__", IMAGE_WRITES)):
            del is_defined[name]
    macros = {name: "1" if holds else None for name, holds in is_defined.items()}
    macros.update(__OPENCL_VERSION__="120", __OPENCL_C_VERSION__=str(version))
    return {name: value for name, value in macros.items() if name in words}
