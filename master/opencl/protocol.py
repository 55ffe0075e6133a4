"""The messages between a program and its master. `driver/protocol.h` describes each of them."""

from __future__ import annotations

import enum
import functools
import struct
from collections.abc import Iterable

VERSION = 2
SOCKET_VARIABLE = "CLSPAN_DRIVER_SOCKET"

HEADER = struct.Struct("=IIQ")  # of a message, and of a table's entry too


class Message(enum.IntEnum):
    """The kinds of message."""

    HELLO = 1
    BINARY = 2
    BUILD = 3
    COMPILE = 4
    LINK = 5
    PROGRAM_INFO = 6
    KERNEL = 7
    IMAGE = 9
    SOURCE = 10
    QUEUE = 11
    BUFFER = 12
    SUB_BUFFER = 13
    SEGMENT = 14
    RELEASE = 15
    USER_EVENT = 16
    SET_STATUS = 17
    WATCH = 18
    BYTES = 19
    WRITE = 20
    READ = 21
    COPY = 22
    FILL = 23
    MARKER = 24
    LAUNCH = 25
    REPLY = 30
    STATUS = 31
    FETCH = 32
    DONE = 33


class PrivateName(enum.IntEnum):
    """The entries of a table that are no part of OpenCL."""

    KERNEL_NUMBER = 1
    KERNEL_LARGEST_GROUP = 2
    ARGUMENT_KIND = 3
    ARGUMENT_SIZE = 4
    KERNEL_MAY_PRINT = 5
    ARGUMENT_IMAGE = 6
    ARGUMENT_ACCESS = 7
    DEVICE_TYPE_IS_SET = 8
    READABLE_FORMATS = 9
    WRITABLE_FORMATS = 10


class ArgumentKind(enum.IntEnum):
    """What a kernel's parameter takes."""

    VALUE = 0
    BUFFER = 1
    LOCAL = 2
    IMAGE = 3
    SAMPLER = 4
    UNKNOWN = 5


@functools.lru_cache(maxsize=1024)
def words_format(count: int) -> struct.Struct:
    """The format of a message's words. They are read as signed, since a status is."""
    return struct.Struct(f"={count}q")


def pack_table(entries: Iterable[tuple[int, int, bytes]]) -> bytes:
    """Joins entries of a name, an argument's index, a kind of image or 0, and a value."""
    return b"".join(
        HEADER.pack(name, index, len(value)) + value + bytes(-len(value) % 8)
        for name, index, value in entries
    )


def as_uint(*values: int) -> bytes:
    """Packs values of `cl_uint`, `cl_bool` or a 32-bit enumeration."""
    return struct.pack(f"={len(values)}I", *values)


def as_ulong(*values: int) -> bytes:
    """Packs values of `cl_ulong`, `size_t` or a bit field."""
    return struct.pack(f"={len(values)}Q", *values)


def as_text(text: str) -> bytes:
    """Packs a C string."""
    return text.encode(errors="replace") + b"\0"
