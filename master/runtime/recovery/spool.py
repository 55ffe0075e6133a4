"""Room on the master for bytes that it keeps only in case a node is lost.

Large ones go to files that have no name, so that the master's RAM does not limit cluster arrays
and nothing outlives the process. Where a file cannot be had, RAM serves.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import tempfile
from typing import IO

import numpy as np
import platformdirs

from ...net.outcome import Outcome, start_thread
from ...net.pipes import THREAD_BYTES, Bytes
from ..recycler import Recycler

_FILE_BYTES = 64 << 20
_FRESH_PAGES_COST = 4  # times as long to fill as those that have been used before


def zeros(nbytes: int) -> Bytes:
    """New zeroed memory, which is a mapped file if it is large."""
    if nbytes > _FILE_BYTES:
        with contextlib.suppress(OSError), _new_file() as file:
            if hasattr(os, "posix_fallocate"):  # or a full disk would be met as SIGBUS
                os.posix_fallocate(file.fileno(), 0, nbytes)
            file.truncate(nbytes)
            return _mapped(file)
    return np.zeros(nbytes, np.uint8)


def duplicate(contents: Bytes, recycler: Recycler | None = None) -> Bytes:
    """A copy of the bytes, which is a mapped file if it is large."""
    if len(contents) > _FILE_BYTES:
        with contextlib.suppress(OSError), _new_file() as file:
            file.write(contents.data)
            file.flush()
            return _mapped(file)
    if not recycler:
        return contents.copy()
    copy = recycler.take(len(contents))
    copy[:] = contents
    return copy


def start_duplicating(contents: Bytes, recycler: Recycler | None = None) -> Outcome:
    """Runs `duplicate` without holding up the event loop."""
    if len(contents) * (1 if recycler else _FRESH_PAGES_COST) >= THREAD_BYTES:
        return start_thread(lambda: duplicate(contents, recycler))
    outcome = Outcome()
    outcome.settle(duplicate(contents, recycler))
    return outcome


def _new_file() -> IO[bytes]:
    """Opens a nameless file in the cache folder, since the temporary one is often in RAM."""
    folder = platformdirs.user_cache_path("clspan")
    folder.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryFile(dir=folder)


def _mapped(file: IO[bytes]) -> Bytes:
    return np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
