"""Where compiled kernels are kept, in a home folder that many hosts may share."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import hashlib
import itertools
import os
import platform
import shutil
import socket
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

_TRIMMED_SHARE = 0.75  # of the limit, so that the next program does not pass it again
_COMPILING_PER_SCAN = 20  # measuring the cache takes a twentieth as long as compiling does
_LOW_DISK_BYTES, _LOW_DISK_FILES = 16 << 20, 256
_TRIAL_BYTES, _TRIAL_FILES = 1 << 20, 8  # what one compile may need to write
_BLOCK_BYTES = 4096


def _host_folder() -> Path:
    """Each host has its own: its CPU may differ, and its file locks may not reach the others."""
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    root = Path(os.environ.get("POCL_CACHE_DIR") or Path(home) / "clspan")
    adapters = []  # cloned machines share a name
    for device in Path("/sys/class/net").glob("*/device"):
        with contextlib.suppress(OSError):
            if (device.parent / "addr_assign_type").read_text().strip() == "0":  # not made up
                adapters.append((device.parent / "address").read_text())
    identity = repr((socket.gethostname(), platform.machine(), min(adapters, default="")))
    return root / f"host-{hashlib.sha256(identity.encode()).hexdigest()[:12]}"


def check() -> None:
    """Raises OSError unless files can be made and locked there. Some NFS mounts have no locks."""
    folder = _host_folder()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder) as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def full_disk() -> str | None:
    """Says so if a folder that compilers write in has no room. Writing also finds a spent quota."""
    for folder in _host_folder(), Path(os.environ.get("TMPDIR") or "/tmp"):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with contextlib.ExitStack() as stack:
                for _ in range(_TRIAL_FILES):
                    file = stack.enter_context(tempfile.TemporaryFile(dir=folder))
                    file.write(os.urandom(_TRIAL_BYTES // _TRIAL_FILES))  # zeros may be compressed
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                return (
                    f"the node's disk is full: the compiler cannot write in {folder} "
                    f"({error.strerror}). Free some space there"
                )
    return None


def claim() -> Path:
    """PoCL builds can fail when processes share a cache, so each live worker has its own slot."""
    root = _host_folder()
    for number in itertools.count():
        slot = root / f"pocl-{number}"
        slot.mkdir(parents=True, exist_ok=True)
        if _lock(slot) is not None:  # held until the process ends
            break
    return slot


def _lock(slot: Path) -> int | None:
    """The descriptor that now holds the slot, or None if another does."""
    lock = os.open(slot / "lock", os.O_CREAT | os.O_RDWR, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        return None
    return lock


class _Entry(NamedTuple):
    """One program's folder, or a temporary file that PoCL left."""

    used_at: float
    nbytes: int
    path: Path
    slot: Path


class Trimmer:
    """Keeps this host's slots within a limit, by deleting the least recently built programs.

    It deletes in idle slots, and in its worker's own while PoCL is at rest. A program that is in
    use lives on in memory, and PoCL compiles again any file of it that is missing.
    """

    def __init__(self, slot: Path, limit: int) -> None:
        self._slot, self._limit = slot, limit
        # Seconds of compiling until the next scan. It is in a file, as most workers compile little.
        self._countdown = slot / "countdown"

    def before_compile(self) -> None:
        """On a disk that is nearly full, the cache makes way for the compiler."""
        with contextlib.suppress(OSError):
            self._slot.mkdir(parents=True, exist_ok=True)  # the user may have deleted the cache
            disk = os.statvfs(self._slot)
            lacks_files = disk.f_files and disk.f_favail < _LOW_DISK_FILES
            if lacks_files or disk.f_bavail * disk.f_frsize < _LOW_DISK_BYTES:
                self._trim(0)

    def after_compile(self, seconds: float) -> None:
        left = -seconds
        with contextlib.suppress(OSError, ValueError):
            left += float(self._countdown.read_text())
        with contextlib.suppress(OSError):
            if not left > 0:
                started = time.perf_counter()
                self._trim(self._limit)
                left = _COMPILING_PER_SCAN * (time.perf_counter() - started)
            self._countdown.write_text(str(left))

    def _trim(self, limit: int) -> None:
        entries = sorted(
            _measure(path, slot)
            for slot in self._slot.parent.glob("pocl-*")
            for path in (*slot.glob("??/*"), *slot.glob("temp*"))
        )
        total = sum(entry.nbytes for entry in entries)
        if total <= limit:
            return
        is_ours = {self._slot: True}
        with contextlib.ExitStack() as locks:
            for _, nbytes, path, slot in entries:
                if total <= _TRIMMED_SHARE * limit:
                    break
                if slot not in is_ours:
                    if (lock := _lock(slot)) is not None:
                        locks.callback(os.close, lock)
                    is_ours[slot] = lock is not None
                if is_ours[slot]:
                    _delete(path, slot)
                    total -= nbytes


def _measure(path: Path, slot: Path) -> _Entry:
    used_at, nbytes = 0.0, 0
    inside = (f"{at}/{name}" for at, folders, files in os.walk(path) for name in folders + files)
    for each in (str(path), *inside):
        with contextlib.suppress(OSError):  # another worker has just deleted it
            status = os.lstat(each)
            used_at = max(used_at, status.st_mtime)
            nbytes += max(512 * status.st_blocks, status.st_size, _BLOCK_BYTES)
    return _Entry(used_at, nbytes, path, slot)


def _delete(path: Path, slot: Path) -> None:
    with contextlib.suppress(OSError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
        if path.parent != slot:
            path.parent.rmdir()  # fails unless it is empty
