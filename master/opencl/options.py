"""Reads the options of clBuildProgram, clCompileProgram and clLinkProgram."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

# They allow results that are less exact. Linking takes them too.
RELAXATIONS = frozenset(
    f"-cl-{name}"
    for name in (
        *("denorms-are-zero", "no-signed-zeros", "unsafe-math-optimizations"),
        *("finite-math-only", "fast-relaxed-math", "mad-enable"),
    )
)
_PASSED_ON = re.compile(
    r"-(w|g|Werror|cl-(std=CL(1\.[012]|[23]\.0)|single-precision-constant|opt-disable"
    r"|fp32-correctly-rounded-divide-sqrt))"
)
# These change no result, and a node of another make would refuse them.
_IGNORED = re.compile(
    r"-(cl-(kernel-arg-info|strict-aliasing|uniform-work-group-size|no-subgroup-ifp|auto-vectorize-"
    r"\w+|(nv|amd|arm|intel|img|qcom)-\S+)|nv-\S+|qcom-\S+|O[0-5sz]?|W[\w=+#-]+|save-temps\S*"
    r"|f(no-)?(bin-\w+|use-native\S*|per-pointer-uav|kernel-\S+|unroll-loops)|legacy|auto-prefetch\S*)"
)
_WITH_IGNORED_VALUE = "-cl-nv-maxrregcount", "-cl-nv-opt-level", "-cl-nv-arch", "-s"
_SPELLINGS = {"-cl-no-signed-zeroes": "-cl-no-signed-zeros"}  # the specification has both
# Double quotes group anywhere. Single ones group at the start of a word or of a value.
_PART = re.compile(r"""\\(["' ])|"((?:\\"|[^"])*)"|(?<![^\s=ID])'([^']*)'(?!\S)|([^\s"])""")
_WORD = re.compile(f'(?:{_PART.pattern})+|"')
_CHARACTER = re.compile(r"[^\\]|\\.\w{0,2}")
_MACRO = re.compile(r"[^\W\d]\w*(\([^)]*\))?(=.*)?", re.DOTALL)


class CompilerOptions(NamedTuple):
    """The options of a build or a compilation, by who acts on them."""

    folders: list[Path]  # of -I
    macros: list[str]  # the -D and -U options
    passed_on: list[str]  # to the nodes' drivers


def compiler_options(line: str, directory: Path) -> CompilerOptions:
    """Raises ValueError for an option that no driver knows, or one that lacks its value."""
    options, words = CompilerOptions([], [], []), _words(line)
    while words:
        word = words.pop(0)
        if word.startswith(("-I", "-D", "-U")):
            if not (word[2:] or words):
                raise ValueError(f"the option {word} lacks its value")
            value = word[2:] or words.pop(0)
            if word.startswith("-I"):
                options.folders.append(_folder(value, words, directory))
            elif _MACRO.fullmatch(value):
                options.macros.append(word[:2] + value)
            else:
                raise ValueError(f"{word[:2]} must be followed by a macro's name, not {value!r}")
        elif word in _WITH_IGNORED_VALUE:
            del words[: bool(words) and not words[0].startswith("-")]
        elif word in RELAXATIONS or _PASSED_ON.fullmatch(word):
            options.passed_on.append(word)
        elif not _IGNORED.fullmatch(word):
            raise ValueError(f"{word!r:.200} is not an option of the compiler")
    return options


def asks_for_library(line: str) -> bool:
    """Reads a link's options. Raises ValueError for one that linkers do not take.

    The others only permit less exact arithmetic, which a linker need not make use of.
    """
    words = _words(line)
    creates_library = "-create-library" in words
    if "-enable-link-options" in words and not creates_library:
        raise ValueError("-enable-link-options needs -create-library")
    for word in sorted(set(words) - RELAXATIONS - {"-create-library", "-enable-link-options"}):
        if not (_PASSED_ON.fullmatch(word) or _IGNORED.fullmatch(word)):
            raise ValueError(f"{word!r:.200} is not an option of the linker")
    return creates_library


def _words(line: str) -> list[str]:
    words = [match[0] for match in _WORD.finditer(line)]
    if '"' in words:
        raise ValueError("a quotation mark is not closed")
    unquoted = (_PART.sub(_unquoted, word) for word in words)
    return [_SPELLINGS.get(word, word) for word in unquoted if word]


def _unquoted(part: re.Match[str]) -> str:
    escaped, in_double, in_single, plain = part.groups()
    if in_single is not None:
        is_constant = part.string[: part.start()].endswith("=") and _CHARACTER.fullmatch(in_single)
        return part[0] if is_constant else in_single
    return escaped or plain or in_double.replace('\\"', '"')


def _folder(name: str, following: list[str], directory: Path) -> Path:
    """Also takes the `following` words that are the rest of a name with unquoted spaces."""
    for count, word in enumerate(following, 1):
        if word.startswith("-"):
            break
        if (directory / (longer := " ".join([name, *following[:count]]))).is_dir():
            del following[:count]
            return _folder(longer, following, directory)
    return Path(name)
