"""Makes one self-contained text of a program, since nodes cannot see the master's files."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from node.wire import MAX_SOURCE

from ...analysis.frontend.directives import BLANK, DIRECTIVE, name_of, without_comments
from ...analysis.frontend.parser import computed_includes
from ...plan.tasks import Source
from .survey import LOCK

_MAX_OPTIONS = 64 << 10
_MAX_INCLUDE_DEPTH = 100
_MAX_SELF_INCLUDES = 8
_EMBEDDED = Path("/<headers>")  # the folder in which headers that are not files seem to lie
_NEXT_OPTION = re.compile(r"\s+(?=-(?:[DUIW]|cl-|[wg](?:\s|$)))")
_HEADER_NAME = re.compile(rf'{BLANK}(?:"(?P<quoted>[^"]+)"|<(?P<angled>[^>]+)>)')
_HAS_INCLUDE = re.compile(rf"\b__has_include{BLANK}\({_HEADER_NAME.pattern}{BLANK}\)")
_PRAGMA_ONCE = re.compile(r'^[ \t]*_Pragma[ \t]*\([ \t]*"once"[ \t]*\)[ \t]*$', re.MULTILINE)
_LINE = re.compile(r'\s*(\d{1,9})\b(?:\s*"([^"\n]*)")?')
_GUARD = re.compile(r"(?:ifndef\s+|if\s*!\s*defined\s*\(?\s*)(\w+)\s*\)?\s*")


def prepare(source: str | os.PathLike[str], options: str | Sequence[str] | None) -> Source:
    """Joins a program, its includes and its -D options into one text, keeping their lines."""
    folders, macros, passed_on = _split_options(options)
    if isinstance(source, os.PathLike):
        path: Path | None = Path(source)
        text = _read(Path(source))
    elif isinstance(source, str):
        if len(source) < 4096 and re.fullmatch(r"[^\n;{}]+\.(cl|ocl|c|h)", source):
            raise ValueError(f"{source!r} is not OpenCL C; to name a file, pass a pathlib.Path")
        path, text = None, _normalized(source)
    else:
        raise TypeError(f"a program is text or a pathlib.Path, not {type(source).__name__}")
    return Source(flatten(text, path, folders, macros, Path(), {}), shlex.join(passed_on))


def flatten(
    text: str,
    path: Path | None,
    folders: Sequence[Path],
    macros: Sequence[str],
    directory: Path,
    headers: Mapping[str, str],
) -> str:
    """Puts the includes and the -D and -U options, which `macros` lists, into the text.

    Relative paths start from `directory`. The `headers` are texts by name, and come before files.
    """
    # Drivers cut options at spaces and drop quotes, each in its own way, so macros go as text.
    prefix = "".join(map(_as_directive, macros))
    prefix = prefix and f'#line 1 "<options>"\n{prefix}'
    return prefix + _Flattener(text, path, folders, macros, directory, headers).expand(text, path)


def decode(contents: bytes) -> str:
    """Reads source as UTF-8. Other bytes become escapes, so that strings keep their values."""
    text = contents.decode(errors="surrogateescape")
    return _normalized(re.sub("[\udc80-\udcff]", lambda m: f"\\{ord(m[0]) & 0xFF:o}", text))


def _normalized(text: str) -> str:
    return re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))


def _split_options(options: str | Sequence[str] | None) -> tuple[list[Path], list[str], list[str]]:
    """Splits build options into the include folders, the -D and -U options, and the rest."""
    items: list[Any] = list(options) if isinstance(options, (list, tuple)) else [options or ""]
    if not all(isinstance(item, (str, os.PathLike)) for item in items):
        raise TypeError(f"build options are a string or a list of strings, not {options!r}")
    if sum(len(str(item)) for item in items) > _MAX_OPTIONS or "\0" in "".join(map(str, items)):
        raise ValueError(f"build options are limited to {_MAX_OPTIONS} characters of text")
    words: list[str] = []
    for item in map(os.fspath, items):
        words += _words(item, words[-1] if words else "", isinstance(options, str))
    folders, macros, passed_on, remaining = [], [], [], iter(words)
    for word in remaining:
        if not word.startswith(("-I", "-D", "-U")):
            passed_on.append(word)
        elif not (operand := word[2:].strip() or next(remaining, "")):
            raise ValueError(f"the build option {word} lacks its value")
        elif word.startswith("-I"):
            folders.append(Path(operand if os.path.isdir(operand) else operand.strip('"')))
        else:
            macros.append(word[:2] + operand)
    return folders, macros, passed_on


def _words(item: str, previous: str, is_command_line: bool) -> list[str]:
    """Splits one item into options. A lone string is quoted as for a shell; a list is not."""
    if previous == "-I" or (item.startswith("-I") and os.path.isdir(item[2:].strip())):
        return [item]
    if not is_command_line:
        return [word for word in _NEXT_OPTION.split(item.strip()) if word]
    try:
        return shlex.split(item.replace("\\", "/") if os.name == "nt" else item)
    except ValueError as error:
        raise ValueError(f"cannot read the build options {item!r:.200}: {error}") from None


def _as_directive(option: str) -> str:
    name, equals, value = option[2:].replace("\n", " ").partition("=")
    if option.startswith("-U"):
        return f"#undef {name}\n"
    return f"#define {name} {value if equals else 1}\n"


def _read(path: Path) -> str:
    with path.open("rb") as file:
        contents = file.read(2 * MAX_SOURCE + 5)  # too long even if it is all CRLF, after a BOM
    return decode(contents)


class _Flattener:
    """Replaces each #include with the file's text."""

    def __init__(
        self,
        text: str,
        path: Path | None,
        folders: Sequence[Path],
        macros: Sequence[str],
        directory: Path,
        headers: Mapping[str, str],
    ) -> None:
        pyopencl = importlib.util.find_spec("pyopencl")
        bundled = [Path(pyopencl.origin).parent / "cl"] if pyopencl and pyopencl.origin else []
        self._headers = {_tidy(_EMBEDDED / name): each for name, each in headers.items()}
        self._folders = [_EMBEDDED] * bool(headers)
        self._folders += (directory / each for each in (*folders, Path(), *bundled))
        self._directory = directory
        self._main = text, path, macros
        self._computed: dict[tuple[Path | None, int], set[Path]] | None = None
        self._open_files: list[Path] = []
        self._size = 0

    def expand(self, text: str, path: Path | None) -> str:
        name = self._name(path) if path else "<source>"
        self._size += len(text.encode())
        if self._size > MAX_SOURCE:
            raise ValueError(f"a program and its includes are limited to {MAX_SOURCE} bytes")
        if "\0" in text:
            raise ValueError(f"{name} holds NUL bytes, so it is not UTF-8 text; save it as UTF-8")
        text = _PRAGMA_ONCE.sub("#pragma once", text)
        label = re.sub(r'["\\\n\udc80-\udcff]', "_", name)
        line, position, has_grown, only_once = 1, 0, False, False
        depth = renumbered = 0  # of conditionals; how far the file's own #line has moved its lines

        def rewrite(match: re.Match[str]) -> str:
            nonlocal line, position, has_grown, only_once, depth, renumbered, label
            line, position = line + text.count("\n", position, match.end()), match.end()
            kind = name_of(match)
            depth += kind.startswith("if") - (kind == "endif")
            if kind == "line" and not depth and (mark := _LINE.match(match["rest"])):
                renumbered, label = int(mark[1]) - line - 1, mark[2] or label
            resume = f'\n#line {line + 1 + renumbered} "{label}"'
            if kind == "include":
                has_grown = True
                return self._include(match["rest"], path, line) + resume
            if kind == "pragma" and match["rest"].split()[:1] == ["once"]:
                only_once = True
                return "\n" * match[0].count("\n")
            directive = match[0]
            if kind in ("if", "elif", "define"):
                directive = _HAS_INCLUDE.sub(
                    lambda h: "1" if self._find(h, path) else "0", directive
                )
            # A #line in a branch that is not taken is ignored, so each branch says it again.
            if has_grown and kind in ("else", "elif", "endif"):
                return directive + resume
            return directive

        self._open_files += [path.resolve()] if path else []
        body = f'#line 1 "{label}"\n{DIRECTIVE.sub(rewrite, text)}\n\n'
        if path:
            guard = "CLSPAN_" + hashlib.sha256(bytes(self._open_files.pop())).hexdigest()[:16]
            return f"#ifndef {guard}\n#define {guard}\n{body}#endif\n" if only_once else body
        return body

    def _include(self, operand: str, includer: Path | None, line: int) -> str:
        """Gives an included file's text. A missing one is an #error, as it may be skipped."""
        if header := _HEADER_NAME.match(operand):
            name, found = header["quoted"] or header["angled"], self._find(header, includer)
        else:
            if self._computed is None:
                with LOCK:
                    self._computed = computed_includes(*self._main, self._folders, self._headers)
            name = operand.split("\n")[0].strip()
            choices = self._computed.get((includer and includer.resolve(), line), set())
            if len(choices) > 1:
                return f"#error the master cannot tell which file {name} means; name it directly"
            found = next(iter(choices), None)
        if not found:
            return f"#error the master cannot find the included file {name}"
        if len(self._open_files) > _MAX_INCLUDE_DEPTH:
            raise ValueError(f"includes nest more than {_MAX_INCLUDE_DEPTH} deep at {found}")
        text = self._headers[_tidy(found)] if _tidy(found) in self._headers else _read(found)
        depth = self._open_files.count(found.resolve())
        if depth and _is_guarded(text):
            return ""
        if depth > _MAX_SELF_INCLUDES:
            return f"#error {name} includes itself more than {_MAX_SELF_INCLUDES} deep"
        return self.expand(text, found)

    def _find(self, header: re.Match[str], includer: Path | None) -> Path | None:
        name = (header["quoted"] or header["angled"]).replace("\\", "/")
        beside = [includer.parent] if includer and header["quoted"] else []
        options = (folder / name for folder in [*beside, *self._folders])
        return next((p for p in options if _tidy(p) in self._headers or os.path.isfile(p)), None)

    def _name(self, path: Path) -> str:
        """Names a file as the user would, for build logs."""
        for start in _EMBEDDED, self._directory:
            if path.is_relative_to(start):
                return path.relative_to(start).as_posix()
        return path.as_posix()


def _tidy(path: Path) -> Path:
    return Path(os.path.normpath(path))


def _is_guarded(text: str) -> bool:
    """Whether a file gives nothing when it is included from within itself."""
    code = without_comments(_PRAGMA_ONCE.sub("#pragma once", text)).strip()
    if re.search(r"(?m)^[ \t]*#[ \t]*pragma\s+once\b", code):
        return True
    found = [match for match in DIRECTIVE.finditer(code) if match["name"]]
    guard = len(found) > 2 and _GUARD.fullmatch(found[0]["name"] + found[0]["rest"])
    if not guard or (found[1]["name"], found[1]["rest"].split()[:1]) != ("define", [guard[1]]):
        return False
    depth = 0
    for match in found:
        depth += match["name"].startswith("if") - (match["name"] == "endif")
        if depth == 0 or (depth == 1 and match["name"].startswith("el")):
            return depth == 0 and code[: found[0].start()] == code[match.end() :] == ""
    return False


def with_users_lines(log: str, text: str) -> str:
    """Puts the user's files and lines into a log of Oclgrind's, which ignores #line."""
    lines = text.split("\n")

    def original(place: re.Match[str]) -> str:
        for distance, line in enumerate(reversed(lines[: int(place[1]) - 1])):
            if mark := re.fullmatch(r'#line (\d+) "(.*)"', line):
                return f"{mark[2]}:{int(mark[1]) + distance}:"
        return place[0]

    return log if '"input.cl"' in text else re.sub(r"(?m)^input\.cl:(\d+):", original, log)


def users_line(text: str, file: str, number: int) -> str:
    """Finds the code on that line of one of the files that `text` was made of."""
    place = "", 0
    for line in text.split("\n"):
        if mark := re.fullmatch(r'#line (\d+) "(.*)"', line):
            place = mark[2], int(mark[1])
        elif place == (file, number) and line.strip():
            return line.strip()
        else:
            place = place[0], place[1] + 1
    return ""
