"""Parses OpenCL C on the master, with libclang. That needs no OpenCL driver."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_PRELUDE_NAME = "/clspan/prelude.h"
_MAIN_NAME = "clspan-program.cl"
_SCALARS = "char uchar short ushort int uint long ulong half float double"
_INTEGER_MACROS = """CLK_LOCAL_MEM_FENCE CLK_GLOBAL_MEM_FENCE CLK_IMAGE_MEM_FENCE CHAR_BIT CHAR_MAX
    CHAR_MIN SCHAR_MAX SCHAR_MIN UCHAR_MAX SHRT_MAX SHRT_MIN USHRT_MAX INT_MAX INT_MIN UINT_MAX
    LONG_MAX LONG_MIN ULONG_MAX FP_ILOGB0 FP_ILOGBNAN __OPENCL_VERSION__ CLK_NORMALIZED_COORDS_TRUE
    CLK_NORMALIZED_COORDS_FALSE CLK_ADDRESS_NONE CLK_ADDRESS_CLAMP CLK_ADDRESS_CLAMP_TO_EDGE
    CLK_ADDRESS_REPEAT CLK_ADDRESS_MIRRORED_REPEAT CLK_FILTER_NEAREST CLK_FILTER_LINEAR"""
_CONDITION = re.compile(r"(?m)^\s*#\s*(?:el)?if.*")
_DRIVER_MACRO = re.compile(r"\b(?:cl_|__(?!has_)|POCL_|FP_FAST_)\w+")
_LIMITS = "DIG MANT_DIG MAX_10_EXP MAX_EXP MIN_10_EXP MIN_EXP RADIX"
_CONSTANTS = "E LOG2E LOG10E LN2 LN10 PI PI_2 PI_4 1_PI 2_PI 2_SQRTPI SQRT2 SQRT1_2"


@functools.cache
def _prelude() -> str:
    """What clang's own OpenCL header would declare: the wheel does not ship it.

    Only types matter here. The macros' values can be placeholders because the drivers, not this
    preprocessor, choose the branches of `#if`.
    """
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
    return "\n".join(lines + [f"#define {name} {value}" for name, value in _PLACEHOLDERS.items()])


_PLACEHOLDERS = {
    **dict.fromkeys(_INTEGER_MACROS.split(), "1"),
    **dict.fromkeys(["HALF_MAX", "HALF_MIN", "HALF_EPSILON"], "1.0f"),
    **{f"{kind}_{limit}": "1" for kind in ("FLT", "DBL") for limit in _LIMITS.split()},
    **dict.fromkeys(["MAXFLOAT", "HUGE_VALF", "INFINITY", "NAN"], "1.0f"),
    **dict.fromkeys(["FLT_MAX", "FLT_MIN", "FLT_EPSILON"], "1.0f"),
    **dict.fromkeys(["HUGE_VAL", "DBL_MAX", "DBL_MIN", "DBL_EPSILON"], "1.0"),
    **{f"M_{name}": "1.0" for name in _CONSTANTS.split()},
    **{f"M_{name}_F": "1.0f" for name in _CONSTANTS.split()},
}


def parse(
    text: str,
    options: Sequence[str],
    name: str = _MAIN_NAME,
    flags: Sequence[str] = (),
    epilogue: str = "",
) -> Any:
    """A translation unit, whose diagnostics the caller must check. None if clang gave up."""
    from clang import cindex

    # 1.2 reads older code too, and the prelude needs it.
    kept = [each for each in options if each.startswith("-cl-std=") and "CL1." not in each]
    arguments = [
        *("-x", "cl", "-cl-std=CL1.2", "-target", "spir64", "-cl-no-stdinc", "-nostdinc", "-w"),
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
