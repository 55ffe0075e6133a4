"""Detects a PoCL whose compiler and built-in library were chosen for different processors.

A PoCL before 5.0 that is built for many processors, as pip's is, picks its library of built-in
functions by the processor's features, but compiles for the model that its LLVM recognises. The two
disagree on any processor newer than that LLVM, and under hypervisors that change the features:

- The model has narrower registers: a Zen 4 is taken for a Zen 3, and Intel's recent desktop
  processors for an Atom. Wider vectors then go to and from built-in functions in the wrong place,
  which gives wrong results, or a compiler that crashes or never ends. Other programs work.
- The model has wider registers, so kernels use instructions that the processor lacks.
- No model is recognised, as on a Zen 5, and nothing compiles.
"""

from __future__ import annotations

import contextlib
import os
import re
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyopencl as cl

from . import wire
from .problems import POCL_FIX, Problem

# It fails in the preprocessor, and the options leave out clang's headers, so it takes about 15 ms.
_WIDTH_OPTIONS = "-D_OPENCL_H_ -D_OPENCL_BASE_H_"
_WIDTH_SOURCE = """
#if defined __AVX512F__
#error floats in a register: 16
#elif defined __AVX__
#error floats in a register: 8
#elif defined __x86_64__
#error floats in a register: 4
#else
#error another architecture
#endif
"""

# Of the types' codes in mangled names.
_BYTES = {"a": 1, "c": 1, "h": 1, "s": 2, "t": 2, "Dh": 2, "i": 4, "j": 4, "f": 4}
_BYTES.update({"l": 8, "m": 8, "d": 8})
_CODE = "|".join(_BYTES)
_POINTER = r"P(?:U\d+CL(?:global|local|constant|private|generic))?[rVK]*"
_TYPE_BYTES = {"char": 1, "short": 2, "half": 2, "int": 4, "float": 4, "long": 8, "double": 8}


class Defect(NamedTuple):
    problem: Problem
    safe_width: int  # the widest vector of floats that works, or 0 if no kernel does


def find_defect(device: Any) -> Defect | None:
    """What is wrong with a CPU device of PoCL's, if anything."""
    release = re.search(r"(?i)pocl (\d+)\.\d+\S*", device.platform.version)
    if not release or int(release[1]) >= 5 or "DISTRO" not in device.platform.version:
        return None
    if "+debian" in release[0] and "POCL_KERNELLIB_NAME" in os.environ:
        return None  # Debian's then takes both from that variable, and not from the features
    program = cl.Program(cl.Context([device]), _WIDTH_SOURCE)
    with contextlib.suppress(cl.Error):
        program.build(_WIDTH_OPTIONS)
    log = program.get_build_info(device, cl.program_build_info.LOG)
    compilers = re.search(r"floats in a register: (\d+)", log)
    processors: int = device.native_vector_width_float  # from the features, like the library
    if "unknown target CPU" in log:
        width, effect = 0, "does not know this processor, and compiles nothing for it"
    elif not compilers or int(compilers[1]) == processors:
        return None
    elif int(compilers[1]) > processors:
        width, effect = 0, "compiles to vector instructions that this processor lacks"
    else:
        width = int(compilers[1])
        effect = (
            "takes this processor for an older one, and miscompiles built-in functions of "
            f"vectors wider than {4 * width} bytes, such as float{2 * width}"
        )
    return Defect(Problem(f"{release[0]} {effect}", POCL_FIX), width)


def wide_calls(context: Any, text: str, options: str, safe_bytes: int) -> list[str]:
    """The built-in functions to or from which a program passes vectors of more than `safe_bytes`.

    They are read from the symbols of the compiled program, so no macro, pragma or option hides one.
    Compiling without linking stops short of the steps that go wrong.
    """
    program = cl.Program(context, text)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            program.compile(f"{options} -w {wire.UNLINKED}")
    except (cl.Error, ValueError):
        return []  # the real build will say why
    calls = _built_in_calls(program.binaries[0])
    return sorted({name for name, types in calls if _widest_vector(name, types) > safe_bytes})


def _built_in_calls(binary: bytes) -> Iterator[tuple[str, str]]:
    """Each one's name, and the mangled types of its parameters."""
    for length, rest in re.findall(r"_Z(\d+)((?:(?!_Z\d)\w)+)", binary.decode("latin-1"), re.ASCII):
        name, types = rest[: int(length)], rest[int(length) :]
        if name.startswith("_cl_") or name == "ctz":  # PoCL renames all the others
            yield name.removeprefix("_cl_"), types


def _widest_vector(name: str, types: str) -> int:
    """In bytes, among a built-in function's arguments and its result."""
    vectors = re.findall(rf"({_POINTER})?Dv(\d+)_({_CODE})", types)
    widest = max(
        (_vector_bytes(length, _BYTES[code]) for pointer, length, code in vectors if not pointer),
        default=0,
    )
    # A mangled name lacks the result's type. Only these return more than they are given.
    if name == "upsample":
        return 2 * widest
    if load := re.fullmatch(r"vloada?(_half)?(\d+)", name):
        element = re.search(f"{_POINTER}({_CODE})", types)
        return _vector_bytes(load[2], _BYTES[element[1]] if element and not load[1] else 4)
    # A conversion without a suffix is always inlined and calls nothing, so its result is safe.
    if conversion := re.fullmatch(r"convert_u?([a-z]+)(\d+)_\w+", name):
        return max(widest, _vector_bytes(conversion[2], _TYPE_BYTES[conversion[1]]))
    return widest


def _vector_bytes(length: str, element_bytes: int) -> int:
    return (4 if length == "3" else int(length)) * element_bytes
