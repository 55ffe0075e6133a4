"""Parses OpenCL C on the master, with libclang. That needs no OpenCL driver."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_PRELUDE_NAME = "/clspan/prelude.h"
_MAIN_NAME = "clspan-program.cl"
_SCALARS = "char uchar short ushort int uint long ulong half float double"
_FLAGS = """CLK_LOCAL_MEM_FENCE CLK_GLOBAL_MEM_FENCE CLK_IMAGE_MEM_FENCE FP_ILOGB0 FP_ILOGBNAN
    __OPENCL_VERSION__ CLK_NORMALIZED_COORDS_TRUE CLK_NORMALIZED_COORDS_FALSE CLK_ADDRESS_NONE
    CLK_ADDRESS_CLAMP CLK_ADDRESS_CLAMP_TO_EDGE CLK_ADDRESS_REPEAT CLK_ADDRESS_MIRRORED_REPEAT
    CLK_FILTER_NEAREST CLK_FILTER_LINEAR"""
# Macros whose value here may not be the driver's.
UNSURE_MACRO = re.compile(
    r"\b(FP_ILOGB\w+|FP_FAST_\w+|cl_khr_\w+|__(?!LINE__|FILE__)[A-Z][A-Z_\d]+|__(clang|opencl)_\w+)\b"
)
_CONDITION = re.compile(r"(?m)^\s*#\s*(?:el)?if.*")
_DRIVER_MACRO = re.compile(r"\b(?:cl_|__(?!has_)|POCL_|FP_FAST_)\w+")
_LIMITS = "DIG MANT_DIG MAX_10_EXP MAX_EXP MIN_10_EXP MIN_EXP MAX MIN EPSILON"
_CONSTANTS = {
    **{"E": math.e, "LOG2E": 1 / math.log(2), "LOG10E": 1 / math.log(10), "LN2": math.log(2)},
    **{"LN10": math.log(10), "PI": math.pi, "PI_2": math.pi / 2, "PI_4": math.pi / 4},
    **{"1_PI": 1 / math.pi, "2_PI": 2 / math.pi, "2_SQRTPI": 2 / math.sqrt(math.pi)},
    **{"SQRT2": math.sqrt(2), "SQRT1_2": math.sqrt(0.5)},
}
_MACROS = {
    **dict.fromkeys(_FLAGS.split(), "1"),
    **{"CHAR_BIT": "8", "CHAR_MAX": "127", "SCHAR_MAX": "127", "SHRT_MAX": "32767"},
    **{"INT_MAX": "__INT_MAX__", "LONG_MAX": "__LONG_MAX__", "UCHAR_MAX": "255"},
    **{"USHRT_MAX": "65535", "UINT_MAX": "(~0u)", "ULONG_MAX": "(~0ul)"},
    **{f"{name}_MIN": f"(-{name}_MAX - 1)" for name in ("CHAR", "SCHAR", "SHRT", "INT", "LONG")},
    **{f"{t}_{limit}": f"__{t}_{limit}__" for t in ("FLT", "DBL") for limit in _LIMITS.split()},
    **{"FLT_RADIX": "2", "DBL_RADIX": "2", "MAXFLOAT": "FLT_MAX", "HUGE_VAL": "(1.0 / 0.0)"},
    **{"HALF_MAX": "65504.0f", "HALF_MIN": "0x1p-14f", "HALF_EPSILON": "0x1p-10f"},
    **{"HUGE_VALF": "INFINITY", "INFINITY": "(1.0f / 0.0f)", "NAN": "(0.0f / 0.0f)"},
    **{f"M_{name}": repr(value) for name, value in _CONSTANTS.items()},
    **{f"M_{name}_F": f"{value!r}f" for name, value in _CONSTANTS.items()},
}


@functools.cache
def _prelude() -> str:
    """What clang's own OpenCL header would declare: the wheel does not ship it."""
    lines = [
        "#pragma OPENCL EXTENSION cl_khr_fp16 : enable",
        "#define __opencl_c_named_address_space_builtins 1",  # or clang hides vload4 and its kin
        *(f"typedef unsigned {name} u{name};" for name in ("char", "short", "int", "long")),
        "typedef __SIZE_TYPE__ size_t; typedef __PTRDIFF_TYPE__ ptrdiff_t;",
        "typedef __INTPTR_TYPE__ intptr_t; typedef __UINTPTR_TYPE__ uintptr_t;",
        "typedef uint cl_mem_fence_flags;",
        "int printf(__constant const char *format, ...);",
        "#define NULL ((void *)0)",
        "#define __kernel_exec(lanes, type) __kernel",
        "#define kernel_exec(lanes, type) __kernel",
    ]
    for scalar in _SCALARS.split():
        for lanes in ("", 2, 3, 4, 8, 16):
            name = f"{scalar}{lanes}"
            if lanes:
                lines.append(f"typedef {scalar} {name} __attribute__((ext_vector_type({lanes})));")
            lines.append(f"#define as_{name}(x) __builtin_astype((x), {name})")
    for name in ("size_t", "ptrdiff_t", "intptr_t", "uintptr_t"):
        lines.append(f"#define as_{name}(x) __builtin_astype((x), {name})")
    return "\n".join(lines + [f"#define {name} {value}" for name, value in _MACROS.items()])


def parse(
    text: str,
    options: Sequence[str],
    name: str = _MAIN_NAME,
    flags: Sequence[str] = (),
    epilogue: str = "",
    address_bits: int = 64,
) -> Any:
    """A translation unit, whose diagnostics the caller must check. None if clang gave up."""
    from clang import cindex

    # 1.2 reads older code too, and the prelude needs it.
    kept = [each for each in options if each.startswith("-cl-std=") and "CL1." not in each]
    target = "spir64" if address_bits == 64 else "spir"
    arguments = [
        *("-x", "cl", "-cl-std=CL1.2", "-target", target, "-cl-no-stdinc", "-nostdinc", "-w"),
        *("-Xclang", "-fdeclare-opencl-builtins", "-include", _PRELUDE_NAME),
        # Errors in this clang, but only warnings in the older ones inside most drivers.
        *("-Wno-int-conversion", "-Wno-implicit-int", "-Wno-return-type", *kept, *flags),
    ]
    files = [(name, text), (_PRELUDE_NAME, f"{_prelude()}\n{epilogue}")]
    try:
        return cindex.Index.create().parse(name, arguments, files)
    except cindex.TranslationUnitLoadError:
        return None


def is_valid(declaration: Any) -> bool:
    """After an error, clang gives `int` to a declaration whose type it does not know."""
    from clang import cindex

    return not cindex.conf.lib.clang_isInvalidDeclaration(declaration)


def computed_includes(
    text: str, path: Path | None, macros: Sequence[str], folders: Sequence[Path]
) -> dict[tuple[Path | None, int], set[Path]]:
    """The files that each #include may reach, by its place. This resolves `#include MACRO`.

    The choice may hang on macros that only a driver knows, so they are tried unset and set.
    """
    main = Path(path or _MAIN_NAME).resolve()
    flags = [*macros, *(f"-I{folder}" for folder in folders)]
    found: dict[tuple[Path | None, int], set[Path]] = {}

    def follow(epilogue: str) -> None:
        unit = parse(text, (), str(main), flags, epilogue)
        for inclusion in unit.get_includes() if unit else ():
            if inclusion.source:
                includer = Path(inclusion.source.name).resolve()
                place = None if includer == main and not path else includer
                reached = found.setdefault((place, inclusion.location.line), set())
                reached.add(Path(inclusion.include.name))

    follow("")
    headers = {file for files in found.values() for file in files if file.is_file()}
    code = "\n".join([text, *(file.read_text("utf-8", "replace") for file in headers)])
    names = set(_DRIVER_MACRO.findall("\n".join(_CONDITION.findall(code))))
    names -= {*re.findall(r"#\s*define\s+(\w+)", code), *(m[2:].partition("=")[0] for m in macros)}
    follow("".join(f"#undef {name}\n" for name in names))
    follow("".join(f"#undef {name}\n#define {name} 300\n" for name in names))
    return found
