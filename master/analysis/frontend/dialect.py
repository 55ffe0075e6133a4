"""Asks a driver what OpenCL C leaves to it: the values of its macros, and the layout of types."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from node.wire import ANSWER_KERNEL, MAX_ANSWER

from .directives import Vocabulary, vocabulary
from .images import IMAGE_CONSTANTS, SAMPLER_CONSTANTS

_LIMITS = "DIG MANT_DIG MAX_10_EXP MAX_EXP MIN_10_EXP MIN_EXP MAX MIN EPSILON"
_CONSTANTS = {
    **{"E": math.e, "LOG2E": 1 / math.log(2), "LOG10E": 1 / math.log(10), "LN2": math.log(2)},
    **{"LN10": math.log(10), "PI": math.pi, "PI_2": math.pi / 2, "PI_4": math.pi / 4},
    **{"1_PI": 1 / math.pi, "2_PI": 2 / math.pi, "2_SQRTPI": 2 / math.sqrt(math.pi)},
    **{"SQRT2": math.sqrt(2), "SQRT1_2": math.sqrt(0.5)},
}
# With the values that clang's own header gives them. A driver's answers replace these.
STANDARD_MACROS = {
    **{"CHAR_BIT": "8", "CHAR_MAX": "127", "SCHAR_MAX": "127", "SHRT_MAX": "32767"},
    **{"INT_MAX": "__INT_MAX__", "LONG_MAX": "0x7fffffffffffffffL", "UCHAR_MAX": "255"},
    **{"USHRT_MAX": "65535", "UINT_MAX": "(~0u)", "ULONG_MAX": "(~0ul)"},
    **{f"{name}_MIN": f"(-{name}_MAX - 1)" for name in ("CHAR", "SCHAR", "SHRT", "INT", "LONG")},
    **{f"{t}_{limit}": f"__{t}_{limit}__" for t in ("FLT", "DBL") for limit in _LIMITS.split()},
    **{"FLT_RADIX": "2", "DBL_RADIX": "2", "MAXFLOAT": "FLT_MAX", "HUGE_VAL": "(1.0 / 0.0)"},
    **{"HALF_MAX": "65504.0f", "HALF_MIN": "0x1p-14f", "HALF_EPSILON": "0x1p-10f"},
    **{"HUGE_VALF": "INFINITY", "INFINITY": "(1.0f / 0.0f)", "NAN": "(0.0f / 0.0f)"},
    **{f"M_{name}": repr(value) for name, value in _CONSTANTS.items()},
    **{f"M_{name}_F": f"{value!r}f" for name, value in _CONSTANTS.items()},
    **{f"CL_VERSION_{n // 100}_{n // 10 % 10}": str(n) for n in (100, 110, 120, 200, 300)},
    **{"CLK_LOCAL_MEM_FENCE": "1", "CLK_GLOBAL_MEM_FENCE": "2", "CLK_IMAGE_MEM_FENCE": "4"},
    **{name: str(value) for name, value in IMAGE_CONSTANTS.items()},
    **{"FP_ILOGB0": "INT_MIN", "FP_ILOGBNAN": "INT_MAX", "__OPENCL_VERSION__": "120"},
}
_EXTENSIONS = """fp16 fp64 byte_addressable_store 3d_image_writes depth_images subgroups
    global_int32_base_atomics global_int32_extended_atomics int64_base_atomics
    local_int32_base_atomics local_int32_extended_atomics int64_extended_atomics"""
# Asked of a driver all at once, so that one answer serves most programs.
USUAL_MACROS = frozenset(
    [
        *(*STANDARD_MACROS, *(f"cl_khr_{name}" for name in _EXTENSIONS.split())),
        *("__OPENCL_C_VERSION__", "__ENDIAN_LITTLE__", "__IMAGE_SUPPORT__", "__EMBEDDED_PROFILE__"),
        *("__FAST_RELAXED_MATH__", "FP_FAST_FMA", "FP_FAST_FMAF", "FP_FAST_FMA_HALF"),
        *("__clang__", "__clang_major__", "__clang_minor__", "__STDC__", "__STDC_VERSION__"),
        "__COUNTER__",
    ]
)
# Names with a meaning of the language's or the preprocessor's own, which no macro could stand for.
_RESERVED = re.compile(
    r"NULL|_Pragma|__(LINE|FILE|FILE_NAME|DATE|TIME|TIMESTAMP|VA_ARGS|VA_OPT|func)__"
    r"|__(has|is|building|builtin)_\w+|__(kernel|global|local|constant|private|generic)"
    r"|__(read_only|write_only|read_write)|__(attribute|inline|restrict|typeof|const)(__)?"
)
_LAYOUT_WORDS = """struct union enum sizeof _Alignof __alignof __alignof__ __builtin_offsetof
    __typeof __typeof__ _Generic overloadable __overloadable__"""
_DEVICE_LINE = '#line 1 "<device>"\n'
_DEVICE_MACROS = re.compile(rf"{_DEVICE_LINE}(?:#undef \w+\n(?:#define \w+ \d+\n)?)*")
_WORDS_IN_BRACKETS = re.compile(r"\(\s*(\w+(?:\s*,\s*\w+)+)\s*\)")

_DOUBLE, _LONG = "defined(cl_khr_fp64)", "!defined(__EMBEDDED_PROFILE__) || defined(cles_khr_int64)"
LITERAL_SIZE, CHAR_IS_SIGNED = "sizeof(1.0)", "((char)255 < 0) + 1"
# Positive constants, each with the condition under which a driver can be asked for it.
LAYOUT_QUESTIONS = {
    **{
        f"sizeof(struct {{ char a; {scalar}{lanes} b; }})": condition
        for scalar, condition in [
            *((name, "1") for name in ("char", "short", "int", "float")),
            *(("long", _LONG), ("double", _DOUBLE)),
        ]
        for lanes in ("", 2, 3, 4, 8, 16)
    },
    **{f"sizeof({space} char *)": "1" for space in ("global", "local", "constant", "private")},
    **dict.fromkeys(["sizeof(size_t)", "sizeof(bool)", "sizeof(enum { clspan_one = 1 })"], "1"),
    **dict.fromkeys([LITERAL_SIZE, CHAR_IS_SIGNED], "1"),
}
# Drivers have these, if not as macros, wherever the macro beside each is defined.
_NUMBERS = {
    **dict.fromkeys(["CLK_LOCAL_MEM_FENCE", "CLK_GLOBAL_MEM_FENCE"], "__LINE__"),
    **dict.fromkeys(SAMPLER_CONSTANTS, "__IMAGE_SUPPORT__"),
}


class Dialect(NamedTuple):
    """A driver's answers, as far as they can bear on one program."""

    # Each macro in doubt that it defines, and its expansion: the name itself if it takes arguments.
    macros: tuple[tuple[str, str], ...]
    layout: tuple[int, ...]  # for each of LAYOUT_QUESTIONS, or 0; empty if the layout cannot matter
    samplers: tuple[int, ...] = ()  # the values of SAMPLER_CONSTANTS, where they can matter

    @property
    def aligns_by_size(self) -> bool:
        """Whether it aligns even `long16` to its size, as the specification asks."""
        answers = dict(zip(LAYOUT_QUESTIONS, self.layout))
        return answers.get("sizeof(struct { char a; long16 b; })", 0) in (0, 2 * 128)


class Doubts(NamedTuple):
    """What must be asked of a driver before the master can read a text as the driver does."""

    names: frozenset[str]  # that may be the driver's macros
    redefined: frozenset[str]  # the usual ones among them that the text sets for itself
    needs_layout: bool
    pastes: bool  # so the master must at least forget its own clang's macros


def setting_macros(macros: Mapping[str, str | None]) -> str:
    """Writes the directives that give each macro its value, or for None undefine it."""
    return "".join(
        f"#undef {name}\n" + f"#define {name} {value}\n" * (value is not None)
        for name, value in macros.items()
    )


def with_device_macros(text: str, macros: Mapping[str, str | None]) -> str:
    """Overrides a driver's macros about its device with numbers. They are then not in doubt."""
    return _DEVICE_LINE + setting_macros(macros) + text if macros else text


def words_in_code(text: str) -> Vocabulary:
    """Leaves out OpenCL's pragmas, in which an extension's name is not a macro."""
    return vocabulary(re.sub(r"(?m)^[ \t]*#[ \t]*pragma[ \t]+OPENCL[\w :]*$", "", text))


@functools.lru_cache(maxsize=64)
def doubts(text: str) -> Doubts:
    """Finds what in the text may differ from driver to driver.

    A driver's macro that the master lacks stops the parse, unless `##` or `#` swallows it. So
    without those, only names that the master's own clang may define are in doubt.
    """
    overrides = match[0] if (match := _DEVICE_MACROS.match(text)) else ""
    words, settled = words_in_code(text[len(overrides) :]), vocabulary(overrides).redefined
    spelt = set(words.words)
    if words.pastes:
        spelt.update(re.sub(r"[\s,]", "", each) for each in _WORDS_IN_BRACKETS.findall(words.code))
    names = {
        name
        for name in spelt
        if name.startswith(("__", "_ILP", "_LP", "cl_", "cles_", "CLK_"))
        # Not those in lower case, since some drivers rename every built-in function by a macro.
        or ((words.pastes or words.quotes) and name.isidentifier() and not name.islower())
        if not is_reserved(name)
    }
    names.update(name for name in USUAL_MACROS if name in words)
    if any(word.startswith("read_image") for word in words.words):
        names.update(SAMPLER_CONSTANTS)  # a sampler may also be written as a plain number
    needs_layout = any(word in words for word in _LAYOUT_WORDS.split())
    redefined = (words.redefined & USUAL_MACROS) - settled
    return Doubts(frozenset(names - settled), redefined, needs_layout, words.pastes)


def is_reserved(name: str) -> bool:
    return bool(_RESERVED.fullmatch(name))


@functools.lru_cache(maxsize=64)
def probe(names: frozenset[str], redefined: frozenset[str]) -> str:
    """Writes a kernel that reports the layout's numbers, and a line for each defined macro.

    The `redefined` names stay unexpanded in the other macros, which must follow their new values.
    """
    numbers = [*LAYOUT_QUESTIONS.items(), *((n, f"defined({m})") for n, m in _NUMBERS.items())]

    def spelt(chosen: frozenset[str]) -> list[str]:
        return [f'#ifdef {n}\n"{n} " CLSPAN_EXPANDED({n}) "\\n"\n#endif' for n in sorted(chosen)]

    return "\n".join(
        [
            f"#if {_DOUBLE}\n#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n#endif",
            "void clspan_numbers(global uint *out) {",
            *(f"#if {c}\nout[{i}] = {value};\n#endif" for i, (value, c) in enumerate(numbers)),
            "}\n#define CLSPAN_QUOTED(x) #x",
            "#define CLSPAN_EXPANDED(x) CLSPAN_QUOTED((x))",  # the brackets hide commas
            "constant char clspan_macros[] =",
            *spelt(redefined),
            *(f"#undef {name}" for name in sorted(redefined)),
            *spelt(names - redefined),
            '".";',
            f"kernel void {ANSWER_KERNEL}(global uint *out) {{ clspan_numbers(out);",
            f"for (uint i = 0; i < sizeof(clspan_macros) && i < {MAX_ANSWER // 8}; i++)",
            f"out[{len(numbers)} + i] = (uchar)clspan_macros[i];\n}}\n",
        ]
    )


@functools.lru_cache(maxsize=64)
def decode(answer: bytes, wanted: Doubts) -> Dialect:
    """Reads the probe's answer. Raises ValueError if it is not whole."""
    words = np.frombuffer(answer.ljust(MAX_ANSWER, b"\0"), "<u4")
    layout, numbers, text = np.split(words, np.cumsum([len(LAYOUT_QUESTIONS), len(_NUMBERS)]))
    *lines, end = text.astype("u1").tobytes().rstrip(b"\0").decode().split("\n")
    found = [re.fullmatch(r"(\w+) \((.*)\)", line) for line in lines]
    if end != "." or not all(found):
        raise ValueError("the driver's answer is damaged")
    spelt = {m[1]: m[2] for m in found if m}
    known = {"__LINE__", *spelt}
    values = {n: value for (n, m), value in zip(_NUMBERS.items(), numbers.tolist()) if m in known}
    macros = {**{name: str(value) for name, value in values.items()}, **spelt}
    return Dialect(
        tuple(sorted(each for each in macros.items() if each[0] in wanted.names)),
        tuple(layout.tolist()) if wanted.needs_layout else (),
        tuple(
            values[name] for name in SAMPLER_CONSTANTS if name in wanted.names and name in values
        ),
    )
