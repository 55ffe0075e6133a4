"""Finds the files in a folder, and the parts of a model that is laid out as on Hugging Face."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from pathlib import Path


def files_in(folder: Path, complain: Callable[[Path, object], None]) -> Iterator[Path]:
    """In order of name, with those of subfolders and without hidden ones.

    Links are followed, but no folder is entered twice.
    """
    seen = set()
    for place, folders, names in os.walk(
        folder, onerror=lambda error: complain(error.filename, error.strerror), followlinks=True
    ):
        if (real := os.path.realpath(place)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(name for name in names if not name.startswith(".")):
            if os.path.isfile(path := Path(place, name)):
                yield path
            else:  # reading a pipe would never end
                complain(path, "a broken link, or not a plain file")


def printable(text: object) -> str:
    """Spells out what would break a line or steer a terminal, as a file's name may."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(text))


def model_file(path: Path) -> Path:
    """The ONNX file that `path` is, or that it holds."""
    if not path.is_dir():
        if not path.exists():
            raise ValueError(f"{path}: there is no such model file or folder")
        return path
    usual = [file for file in (path / "model.onnx", path / "onnx/model.onnx") if file.is_file()]
    found = usual[:1] or [*path.glob("[!.]*.onnx"), *path.glob("onnx/[!.]*.onnx")]
    if len(found) != 1:
        raise ValueError(
            f"{path} holds {'several ONNX files; name one' if found else 'no ONNX file'}"
        )
    return found[0]


def beside(model: Path, name: str) -> Path | None:
    """Finds a file in the model's folder, or above it if that folder is the hub's `onnx`."""
    places = [model.parent]
    if model.absolute().parent.name == "onnx":
        places.append(model.absolute().parent.parent)
    return next((place / name for place in places if (place / name).is_file()), None)
