"""Program binaries, which hold source. Users store them, so every later release must read them.

docs/builds.md describes the format.
"""

from __future__ import annotations

import enum
import json
import struct
import zlib
from typing import NamedTuple

from node.wire import MAX_SOURCE

from ..plan.tasks import Source
from .status import OpenCLError, Status

_MAGIC, _VERSION = b"CLSPANBN", 1
_HEADER = struct.Struct("<8sII")  # the magic, the version, and the length of the rest
_MAX_CONTENTS = 8 * MAX_SOURCE  # JSON's escapes make text longer


class BinaryType(enum.IntEnum):
    """The values of CL_PROGRAM_BINARY_TYPE."""

    NONE = 0
    COMPILED_OBJECT = 1
    LIBRARY = 2
    EXECUTABLE = 4


class Binary(NamedTuple):
    """What a build, a compilation or a link makes."""

    type: BinaryType
    units: tuple[Source, ...]  # each source that was compiled, with its includes and macros in it


def pack(binary: Binary) -> bytes:
    units = [{"text": unit.text, "options": unit.options} for unit in binary.units]
    body = zlib.compress(json.dumps({"type": binary.type.name.lower(), "units": units}).encode())
    return _HEADER.pack(_MAGIC, _VERSION, len(body)) + body


def unpack(packed: bytes) -> Binary:
    """Raises OpenCLError unless `pack` made it. Programs may add a NUL, as they do to source."""
    if len(packed) < _HEADER.size or not packed.startswith(_MAGIC):
        raise OpenCLError(Status.INVALID_BINARY, "the binary was not made by clspan")
    _, version, length = _HEADER.unpack_from(packed)
    if version > _VERSION:
        raise OpenCLError(Status.INVALID_BINARY, "the binary was made by a later release of clspan")
    try:
        if version != _VERSION or len(packed) < _HEADER.size + length:
            raise ValueError
        if any(packed[_HEADER.size + length :]):
            raise ValueError
        return _read(packed[_HEADER.size : _HEADER.size + length])
    except (zlib.error, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise OpenCLError(Status.INVALID_BINARY, "the binary is damaged") from None


def _read(body: bytes) -> Binary:
    stream = zlib.decompressobj()
    text = stream.decompress(body, _MAX_CONTENTS)
    if not stream.eof:  # so its checksum has not been checked
        raise ValueError
    contents = json.loads(text)
    units = tuple(Source(unit["text"], unit["options"]) for unit in contents["units"])
    kind = BinaryType[contents["type"].upper()]
    if not (kind and units) or any(b"\0" in (each.text + each.options).encode() for each in units):
        raise ValueError
    return Binary(kind, units)
