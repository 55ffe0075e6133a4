"""Reads the weights that an ONNX model keeps in other files, which must lie in its own folders."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

# Hugging Face's cache can keep the large files of all its repositories in one store, spread over
# subfolders, and marks it with this file. See `huggingface_hub/utils/_shared_blobs.py`.
_SHARED_STORE_MARKER = "blobs/.huggingface-shared-blobs"


class ExternalData:
    """Loads external weights, but only from the folders that the model's own path leads through."""

    def __init__(self, model_path: str) -> None:
        path = Path(model_path)
        self._homes = [_resolved(path.parent)]
        while path.is_symlink():  # it has been opened, so the links come to an end
            path = self._homes[-1] / os.readlink(path)
            self._homes.append(_resolved(path.parent))
        marker = self._homes[-1].parent.parent / _SHARED_STORE_MARKER
        self._allowed = [*self._homes, marker.parent] if marker.is_file() else self._homes

    def load(self, tensor: Any) -> None:
        """Moves the tensor's bytes into it. Raises ValueError or OSError if they cannot be read."""
        import onnx
        from onnx.external_data_helper import load_external_data_for_tensor

        given = {entry.key: entry.value for entry in tensor.external_data}
        file = self._find(given.get("location", ""))
        size, start = file.stat().st_size, _byte_count(given, "offset", 0)
        length = _byte_count(given, "length", max(size - start, 0))
        if start + length > size:
            raise ValueError(f"it ends at byte {start + length}, but {file} has only {size}")
        del tensor.external_data[:]
        for key, value in ("location", file.name), ("offset", start), ("length", length):
            tensor.external_data.add(key=key, value=str(value))
        try:
            load_external_data_for_tensor(tensor, str(file.parent))
        except onnx.checker.ValidationError as error:
            raise ValueError(str(error)) from None
        tensor.data_location = onnx.TensorProto.DEFAULT  # older releases of onnx leave this

    def _find(self, location: str) -> Path:
        relative = Path(os.path.normpath(location))
        if relative.anchor or relative.parts[:1] == ("..",):
            raise ValueError(f"{location!r} is outside the model's folder")
        candidates = [home / relative for home in self._homes]
        named = next(filter(os.path.lexists, candidates), candidates[0])
        file = _resolved(named)
        if not any(map(file.is_relative_to, self._allowed)):
            raise ValueError(f"{location!r} leads to {file}, which is outside the model's folder")
        if not file.is_file():
            raise ValueError(f"there is no file {named}")
        return file


def _resolved(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `Path.resolve` raises RuntimeError on a loop of links


def _byte_count(entries: dict[str, str], key: str, default: int) -> int:
    text = entries.get(key, str(default))
    if not text.strip().isdecimal():
        raise ValueError(f"its {key} is {text!r:.80}, which is not a number of bytes")
    return int(text)
