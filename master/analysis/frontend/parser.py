"""Parses OpenCL C on the master, with libclang. That needs no OpenCL driver."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .dialect import (
    CHAR_IS_SIGNED,
    LAYOUT_QUESTIONS,
    LITERAL_SIZE,
    STANDARD_MACROS,
    Dialect,
    is_reserved,
    words_in_code,
)
from .libclang import kind_of, place_of

_PRELUDE_NAME = "/clspan/prelude.h"
_MAIN_NAME = "clspan-program.cl"
_SCALARS = "char uchar short ushort int uint long ulong half float double"
_ATOMICS = "inc dec", "add sub min max and or xor xchg", "cmpxchg"  # by their number of values
_CONDITION = re.compile(r"(?m)^[ \t]*#[ \t]*(?:el)?if.*")
_DRIVER_MACRO = re.compile(r"\b(?:cl_|__(?!has_)|POCL_|FP_FAST_)\w+")
# Only a driver knows what these give. `@` is an error wherever it is used.
_UNANSWERABLE = """__INCLUDE_LEVEL__ __BASE_FILE__ __has_attribute __has_builtin
    __has_c_attribute __has_extension __has_feature __has_warning __is_identifier __is_target_arch
    __is_target_environment __is_target_os __is_target_vendor __has_declspec_attribute"""
# Between them, these lay types out in every way that is known of a driver.
_TARGETS = "spir64", "spir", "aarch64-none-elf", "armv7-none-eabi", "amdgcn-amd-amdhsa"
_SHOWS_BUILT_INS = "__opencl_c_named_address_space_builtins"  # or clang hides vload4 and its kin
_ERROR = 3
_LOCAL_ERRORS = "Semantic Issue", "Parse Issue"  # a preprocessor's may change what comes later


@functools.cache
def _prelude() -> str:
    """Declares what clang's own OpenCL header would, as the wheel does not ship that."""
    lines = [
        "#pragma OPENCL EXTENSION cl_khr_fp16 : enable",
        f"#define {_SHOWS_BUILT_INS} 1",
        *(f"typedef unsigned {name} u{name};" for name in ("char", "short", "int", "long")),
        "typedef __SIZE_TYPE__ size_t; typedef __PTRDIFF_TYPE__ ptrdiff_t;",
        "typedef __INTPTR_TYPE__ intptr_t; typedef __UINTPTR_TYPE__ uintptr_t;",
        "typedef uint cl_mem_fence_flags;",
        "int printf(__constant const char *format, ...);",
        "#define NULL ((void *)0)",
        "#define __kernel_exec(lanes, type) __kernel",
        "#define kernel_exec(lanes, type) __kernel",
    ]
    # Drivers also take 64-bit integers under these names, and not only under the `atom_` ones.
    for scalar, space in itertools.product(["int", "uint", "long", "ulong"], ["global", "local"]):
        head = f"__attribute__((overloadable)) {scalar} atomic_{{}}(volatile __{space} {scalar} *"
        for count, names in enumerate(_ATOMICS):
            lines += (f"{head.format(name)}{f', {scalar}' * count});" for name in names.split())
    lines += (
        f"__attribute__((overloadable)) float atomic_xchg(volatile __{space} float *, float);"
        for space in ("global", "local")
    )
    for scalar in _SCALARS.split():
        for lanes in ("", 2, 3, 4, 8, 16):
            name = f"{scalar}{lanes}"
            if lanes:
                lines.append(f"typedef {scalar} {name} __attribute__((ext_vector_type({lanes})));")
            lines.append(f"#define as_{name}(x) __builtin_astype((x), {name})")
    for name in ("size_t", "ptrdiff_t", "intptr_t", "uintptr_t"):
        lines.append(f"#define as_{name}(x) __builtin_astype((x), {name})")
    macros = {**STANDARD_MACROS, **dict.fromkeys(_UNANSWERABLE.split(), "@")}
    return "\n".join(lines) + redefining(macros, macros.items())


def redefining(names: Iterable[str], macros: Iterable[tuple[str, str]]) -> str:
    lines = [*(f"#undef {name}" for name in names), *(f"#define {n} {text}" for n, text in macros)]
    return "".join(f"\n{line}" for line in lines)


def parse(
    text: str,
    options: Sequence[str],
    name: str = _MAIN_NAME,
    flags: Sequence[str] = (),
    epilogue: str = "",
    mode: int = 0,
    headers: Mapping[Path, str] | None = None,
) -> Any:
    """Parses the text. The caller must check the diagnostics. Returns None if clang gave up."""
    from clang import cindex

    # 1.2 reads older code too, and the prelude needs it.
    kept = [each for each in options if each.startswith("-cl-std=") and "CL1." not in each]
    kept += [each for each in options if each == "-cl-single-precision-constant"]
    arguments = [
        *("-x", "cl", "-cl-std=CL1.2", "-target", "spir64", "-cl-no-stdinc", "-nostdinc", "-w"),
        *("-Xclang", "-cl-ext=+all", "-nogpulib", "-fsigned-char"),
        *("-Xclang", "-fdeclare-opencl-builtins", "-include", _PRELUDE_NAME),
        # Errors in this clang, but only warnings in the older ones inside most drivers.
        *("-Wno-int-conversion", "-Wno-implicit-int", "-Wno-return-type", *kept, *flags),
    ]
    files = [(name, text), (_PRELUDE_NAME, f"{_prelude()}\n{epilogue}")]
    files += ((str(path), each) for path, each in (headers or {}).items())
    try:
        return cindex.Index.create().parse(name, arguments, files, mode)
    except cindex.TranslationUnitLoadError:
        return None


class Parse(NamedTuple):
    """A program as clang has parsed it for one driver."""

    unit: Any  # None if clang gave up
    has_layout: bool  # it lays types out as the driver does
    error: str | None  # the first that may affect any of the program, with its file and line
    broken: dict[str, str]  # the first error in the body of each function that has one


def parse_as_driver(
    text: str, options: Sequence[str], address_bits: int, dialect: Dialect | None
) -> Parse:
    """Parses with the driver's macros and layout, as far as clang can follow them."""
    usual = "-target", "spir64" if address_bits == 64 else "spir"
    flags = _flags_for(dialect.layout) if dialect and dialect.layout else usual
    epilogue = ""
    if dialect:
        macros, words = dict(dialect.macros), words_in_code(text)
        ours = _predefined(flags or usual).union(STANDARD_MACROS)
        doubted = {name for name in ours if name in words and not is_reserved(name)}
        kept = {_SHOWS_BUILT_INS, *(name for name in macros if macros[name] == name)}
        if macros.get("__COUNTER__") == "0":
            kept.add("__COUNTER__")
        else:
            macros["__COUNTER__"] = "@"
        replaced = {name: value for name, value in macros.items() if name not in kept}
        epilogue = redefining(sorted(doubted.union(replaced) - kept), replaced.items())
    unit = parse(text, options, flags=[*(flags or usual), "-ferror-limit=0"], epilogue=epilogue)
    return Parse(unit, bool(flags), *(_errors(unit) if unit else ("clang gave up", {})))


def _errors(unit: Any) -> tuple[str | None, dict[str, str]]:
    """Sorts the errors into those that stay within a function's body, and the first other one."""
    errors = [each for each in unit.diagnostics if each.severity >= _ERROR]
    declared = filter(is_in_program, unit.cursor.get_children()) if errors else ()
    bodies = [
        (function.spelling, part.extent)
        for function in declared
        if kind_of(function) == "FUNCTION_DECL"
        for part in function.get_children()
        if kind_of(part) == "COMPOUND_STMT"
    ]
    broken: dict[str, str] = {}
    for error in errors:
        text, at = f"{place_of(error.location)}: {error.spelling}", error.location.offset
        names = [name for name, body in bodies if body.start.offset < at < body.end.offset - 1]
        is_local = error.severity == _ERROR and error.category_name in _LOCAL_ERRORS
        if not (names and is_local and is_in_program(error)):
            return text, broken
        broken.setdefault(names[0], text)
    return None, broken


def built_ins_among(names: Iterable[str]) -> set[str]:
    """Picks out the names that are also OpenCL's built-in functions."""
    listed = list(names)
    calls = "".join(f"{name}(0, 0, 0, 0, 0, 0, 0, 0, 0);\n" for name in listed)
    unit = parse(f"void clspan_f() {{\n{calls}}}", (), flags=["-ferror-limit=0"])
    undeclared = {d.location.line for d in unit.diagnostics if "undeclared" in d.spelling}
    return {name for line, name in enumerate(listed, 2) if line not in undeclared}


@functools.cache
def _flags_for(layout: tuple[int, ...]) -> tuple[str, ...] | None:
    """Finds flags with which clang lays types out as the driver does, if there are any."""
    answers = {question: n for question, n in zip(LAYOUT_QUESTIONS, layout) if n}
    listed = ", ".join(f"answer_{i} = {question}" for i, question in enumerate(answers))
    extra = ["-cl-single-precision-constant"] * (answers.get(LITERAL_SIZE) == 4)
    extra += ["-funsigned-char"] * (answers.get(CHAR_IS_SIGNED) == 1)
    for target in _TARGETS:
        flags = "-target", target, *extra
        if unit := parse(f"enum {{ {listed} }};", (), flags=flags):
            *_, enum = unit.cursor.get_children()
            ours = [c.enum_value for c in enum.get_children() if c.spelling.startswith("answer_")]
            if ours == list(answers.values()):
                return flags
    return None


@functools.cache
def _predefined(flags: tuple[str, ...]) -> frozenset[str]:
    """Lists the macros that clang defines by itself."""
    from clang import cindex

    with_macros = cindex.TranslationUnit.PARSE_DETAILED_PROCESSING_RECORD
    found = parse("", (), flags=flags, mode=with_macros).cursor.get_children()
    macros = (each for each in found if each.kind == cindex.CursorKind.MACRO_DEFINITION)
    return frozenset(each.spelling for each in macros if not each.location.file)


def is_in_program(declaration: Any) -> bool:
    """Whether a declaration is the user's, rather than in the master's prelude."""
    return bool(declaration.location.file and declaration.location.file.name != _PRELUDE_NAME)


def is_valid(declaration: Any) -> bool:
    """Whether clang understood a declaration. If not, it gives it the type `int`."""
    from clang import cindex

    return not cindex.conf.lib.clang_isInvalidDeclaration(declaration)


def computed_includes(
    text: str,
    path: Path | None,
    macros: Sequence[str],
    folders: Sequence[Path],
    embedded: Mapping[Path, str],
) -> dict[tuple[Path | None, int], set[Path]]:
    """Finds the files that each #include may reach, to resolve `#include MACRO`.

    The choice may hang on macros that only a driver knows, so they are tried unset and set.
    """
    main = Path(path or _MAIN_NAME).resolve()
    flags = [*macros, *(f"-I{folder}" for folder in folders)]
    found: dict[tuple[Path | None, int], set[Path]] = {}

    def follow(epilogue: str) -> None:
        unit = parse(text, (), str(main), flags, epilogue, headers=embedded)
        for inclusion in unit.get_includes() if unit else ():
            if inclusion.source:
                includer = Path(inclusion.source.name).resolve()
                place = None if includer == main and not path else includer
                reached = found.setdefault((place, inclusion.location.line), set())
                reached.add(Path(inclusion.include.name))

    follow("")
    headers = {file for files in found.values() for file in files if file.is_file()}
    texts = (file.read_text("utf-8", "replace") for file in headers)
    code = "\n".join([text, *embedded.values(), *texts])
    names = set(_DRIVER_MACRO.findall("\n".join(_CONDITION.findall(code))))
    names -= {*re.findall(r"#\s*define\s+(\w+)", code), *(m[2:].partition("=")[0] for m in macros)}
    follow("".join(f"#undef {name}\n" for name in names))
    follow("".join(f"#undef {name}\n#define {name} 300\n" for name in names))
    return found
