"""Reads a folder of texts, and cuts each into passages that a model can take whole."""

from __future__ import annotations

import contextlib
import re
import sys
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import webencodings
from folders import files_in, printable

LARGEST_FILE = 100 << 20  # or a film would be read into memory, only to be found binary
BINARY = re.compile(r"[\x00-\x06\x0e-\x19]")  # control codes that texts have no use for
# Where to cut, from best to worst: after a paragraph, a sentence, a line or a word.
BREAKS = [re.compile(x) for x in (r"\n\n", r"[.!?][\"')\]]*\s|[\u3002\uff01\uff1f]", r"\n", " ")]


class Passage(NamedTuple):
    path: Path
    line: int
    text: str


def read_text(path: Path, encoding: str) -> str:
    """Takes UTF-8, UTF-16 with a BOM, and else `encoding`. Raises ValueError for the rest."""
    if path.stat().st_size > LARGEST_FILE:
        raise ValueError(f"larger than {LARGEST_FILE >> 20} MiB")
    content = path.read_bytes()
    with contextlib.suppress(UnicodeError):
        if "\0" not in (text := webencodings.decode(content, "utf-8", "strict")[0]):
            return text
    with contextlib.suppress(UnicodeError):
        if not BINARY.search(text := content.decode(encoding)):
            print(f"{printable(path)} is not UTF-8, so it is read as {encoding}", file=sys.stderr)
            return text
    raise ValueError("not text, or in an encoding that --encoding must name")


def tidied(text: str) -> str:
    """Evens out what depends on the editor, and keeps each line's number."""
    lines = re.split(r"\r\n?|\n", unicodedata.normalize("NFC", text.replace("\ufeff", "")))
    return "\n".join(" ".join(line.split()) for line in lines)


def cut(text: str, fits: Callable[[str], bool], line: int = 1) -> Iterator[tuple[int, str]]:
    """Halves the text at its best break until each part fits. Gives each with its first line."""
    line += text.count("\n", 0, len(text) - len(text.lstrip()))
    if not (text := text.strip()):
        return
    if len(text) == 1 or fits(whole := " ".join(text.split())):
        yield line, text if len(text) == 1 else whole
        return
    middle, margin = len(text) // 2, len(text) // 5
    for pattern in BREAKS:
        if ends := [
            found.end() for found in pattern.finditer(text, margin, len(text) - margin - 1)
        ]:
            middle = min(ends, key=lambda end: abs(end - len(text) // 2))
            break
    yield from cut(text[:middle], fits, line)
    yield from cut(text[middle:], fits, line + text.count("\n", 0, middle))


def read_texts(place: Path, encoding: str) -> dict[Path, str]:
    """Names each file that it leaves out, unless that is hidden."""

    def skip(path: Path, reason: object) -> None:
        print(f"skipped {printable(path)}: {reason}", file=sys.stderr)

    if not place.exists():
        raise ValueError(f"{place}: there is no such folder or file")
    texts = {}
    for path in files_in(place, skip) if place.is_dir() else [place]:
        try:
            text = tidied(read_text(path, encoding))
        except (OSError, ValueError) as error:
            skip(path, getattr(error, "strerror", None) or error)
        else:
            if text.strip():
                texts[path] = text
            else:
                skip(path, "empty")
    if not texts:
        raise ValueError(f"{place} holds no text")
    return texts
