"""Captures what a worker's kernels print."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import sys
import tempfile

from .printed import KEPT_BYTES

_STDOUT = 1


class Capture:
    """Points standard output at a file while kernels run, since that is where drivers print.

    A pipe would block a driver that runs kernels while it holds Python's lock.
    """

    def __init__(self) -> None:
        self.is_on = False
        self._flush = ctypes.CDLL(None).fflush  # some drivers print through C's buffers
        self._stdout = os.dup(_STDOUT)
        self._file: int | None = None

    def start(self) -> None:
        """Captures all that is printed from now on, unless it is doing so already."""
        if not self.is_on:
            if self._file is None:
                self._file = _new_file()
            self._flush(None)
            os.dup2(self._file, _STDOUT)
            self.is_on = True

    def stop(self) -> bytes:
        """Returns what was printed since `start`, up to the limit."""
        assert self._file is not None
        self._flush(None)
        os.dup2(self._stdout, _STDOUT)
        self.is_on = False
        if not (length := os.lseek(self._file, 0, os.SEEK_CUR)):
            return b""
        with open(self._file, "rb") as file:  # closing it frees its memory
            self._file = None
            file.seek(0)
            return file.read(min(length, KEPT_BYTES))


def _new_file() -> int:
    """An empty file. On Linux it is in memory, and writes far past the limit fail."""
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError, OSError):  # an old Python or kernel, or no /proc
            flags = os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING
            with open(os.memfd_create("clspan-printed", flags), "wb") as file:
                # A write that would pass the end may fail whole, and must not leave a gap.
                file.truncate(2 * KEPT_BYTES)
                fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_GROW)
                # Linux keeps threads' writes apart only in a file that was opened by a name.
                return os.open(f"/proc/self/fd/{file.fileno()}", os.O_RDWR)
    with tempfile.TemporaryFile() as temporary:
        return os.dup(temporary.fileno())
