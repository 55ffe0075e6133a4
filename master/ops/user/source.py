"""Makes one self-contained text of a program, since nodes cannot see the master's files."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from node.wire import MAX_SOURCE

from ...plan.tasks import Source
from .frontend import computed_includes

_MAX_OPTIONS = 64 << 10
_MAX_INCLUDE_DEPTH = 100
_SKIPPED = r"""/\*.*?(?:\*/|\Z)|//(?:\\\n|[^\n])*|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'"""
_DIRECTIVE = re.compile(
    rf"^(?:[ \t]|/\*[^\n]*?\*/)*#[ \t]*(?P<name>\w+)(?P<rest>(?:{_SKIPPED}|\\\n|[^\n])*)|{_SKIPPED}",
    re.DOTALL | re.MULTILINE,
)
_HEADER_NAME = re.compile(r'\s*(?:"(?P<quoted>[^"]+)"|<(?P<angled>[^>]+)>)')


def prepare(source: str | os.PathLike[str], options: str | Sequence[str] | None) -> Source:
    """`#line` directives keep the compiler's messages pointing into the user's own files."""
    folders, passed_on = _split_options(options)
    if isinstance(source, os.PathLike):
        path: Path | None = Path(source)
        text = _read(Path(source))
    elif isinstance(source, str):
        if len(source) < 4096 and re.fullmatch(r"[^\n;{}]+\.(cl|ocl|c|h)", source):
            raise ValueError(f"{source!r} is not OpenCL C; to name a file, pass a pathlib.Path")
        path, text = None, re.sub(r"\r\n?", "\n", source.removeprefix("\ufeff"))
    else:
        raise TypeError(f"a program is text or a pathlib.Path, not {type(source).__name__}")
    flattener = _Flattener(folders, passed_on, text, path)
    return Source(flattener.expand(text, path), shlex.join(passed_on))


def _split_options(options: str | Sequence[str] | None) -> tuple[list[Path], list[str]]:
    """Takes out the include folders. A list's items may hold several options, as in pyopencl."""
    items = [options] if isinstance(options, str) else list(options or ())
    if not all(isinstance(item, (str, os.PathLike)) for item in items):
        raise TypeError(f"build options are a string or a list of strings, not {options!r}")
    if sum(len(str(item)) for item in items) > _MAX_OPTIONS or "\0" in "".join(map(str, items)):
        raise ValueError(f"build options are limited to {_MAX_OPTIONS} characters of text")
    words: list[str] = []
    for item in map(os.fspath, items):
        if words[-1:] == ["-I"] or (item.startswith("-I") and os.path.isdir(item[2:].strip())):
            words.append(item)
        else:
            words += shlex.split(item.replace("\\", "/") if os.name == "nt" else item)
    folders, passed_on, remaining = [], [], iter(words)
    for word in remaining:
        if word.startswith("-I"):
            folders.append(Path(word[2:].strip() or next(remaining, ".")))
        else:
            passed_on.append(word)
    return folders, passed_on


def _read(path: Path) -> str:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(MAX_SOURCE + 1)


class _Flattener:
    def __init__(self, folders: list[Path], options: list[str], text: str, path: Path | None):
        pyopencl = importlib.util.find_spec("pyopencl")
        bundled = [Path(pyopencl.origin).parent / "cl"] if pyopencl and pyopencl.origin else []
        self._folders = [*folders, Path(), *bundled]
        self._main = text, path, options
        self._computed: dict[tuple[Path | None, int], Path] | None = None
        self._open_files: list[Path] = []
        self._size = 0

    def expand(self, text: str, path: Path | None) -> str:
        name = path.as_posix() if path else "<source>"
        self._size += len(text.encode())
        if self._size > MAX_SOURCE:
            raise ValueError(f"a program and its includes are limited to {MAX_SOURCE} bytes")
        if "\0" in text:
            raise ValueError(f"{name} holds NUL bytes, so it is not UTF-8 text; save it as UTF-8")
        label = re.sub(r'["\\\n]', "_", name)
        line, position, has_grown, only_once = 1, 0, False, False

        def rewrite(match: re.Match[str]) -> str:
            nonlocal line, position, has_grown, only_once
            line, position = line + text.count("\n", position, match.end()), match.end()
            resume = f'\n#line {line + 1} "{label}"'
            if match["name"] == "include":
                has_grown = True
                return self._include(match["rest"], path, line) + resume
            if match["name"] == "pragma" and match["rest"].split()[:1] == ["once"]:
                only_once = True
                return "\n" * match[0].count("\n")
            # A #line in a branch that is not taken is ignored, so each branch says it again.
            if has_grown and match["name"] in ("else", "elif", "endif"):
                return match[0] + resume
            return match[0]

        self._open_files += [path.resolve()] if path else []
        body = f'#line 1 "{label}"\n{_DIRECTIVE.sub(rewrite, text)}\n\n'
        if path:
            guard = "CLSPAN_" + hashlib.sha256(bytes(self._open_files.pop())).hexdigest()[:16]
            return f"#ifndef {guard}\n#define {guard}\n{body}#endif\n" if only_once else body
        return body

    def _include(self, operand: str, includer: Path | None, line: int) -> str:
        """A missing file is an #error, since it may be in a branch that is not taken."""
        if header := _HEADER_NAME.match(operand):
            name = (header["quoted"] or header["angled"]).replace("\\", "/")
            beside = [includer.parent] if includer and header["quoted"] else []
            options = (folder / name for folder in [*beside, *self._folders])
            found = next((path for path in options if os.path.isfile(path)), None)
        else:
            if self._computed is None:
                self._computed = computed_includes(*self._main, self._folders)
            name = operand.split("\n")[0].strip()
            found = self._computed.get((includer and includer.resolve(), line))
        if not found:
            return f"#error the master cannot find the included file {name}"
        if len(self._open_files) > _MAX_INCLUDE_DEPTH:
            raise ValueError(f"includes nest more than {_MAX_INCLUDE_DEPTH} deep at {found}")
        if found.resolve() in self._open_files:  # a cycle, which the file's own guard would end
            return ""
        return self.expand(_read(found), found)


def conditions(text: str) -> str:
    """All the expressions that the preprocessor tests."""
    tests = ("if", "ifdef", "ifndef", "elif")
    return " ".join(match["rest"] for match in _DIRECTIVE.finditer(text) if match["name"] in tests)


def without_comments(text: str) -> str:
    return re.sub(_SKIPPED, " ", text, flags=re.DOTALL).replace("\\\n", "")
