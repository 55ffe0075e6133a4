"""How much time, memory and disk compiling may take, and the watch that is kept on a compile."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from . import grants

T = TypeVar("T")

LOOK_SECONDS = 0.1  # between two measurements of a compile's memory
_LEAST_SIZE = 1 << 20
_PRIVATE_KB = re.compile(rb"^(?:RssAnon|VmSwap):\s*(\d+)", re.MULTILINE)


def parse_size(text: str) -> int:
    """The bytes in a size such as 512M, 1.5GiB or 2GB. It must be at least 1M."""
    match = re.fullmatch(r"(\d+\.?\d*(?:e\d{1,2})?) *(?:([kmgt])(i?b?)|b?)", text.strip().lower())
    if not match:
        raise ValueError(f"{text!r} is not a size such as 512M or 2G")
    base = 1000 if match[3] == "b" else 1024
    size = int(float(match[1]) * base ** " kmgt".index(match[2] or " "))
    if not _LEAST_SIZE <= size < 1 << 60:
        raise ValueError(f"{size} bytes is out of range; give a size such as 512M")
    return size


def _parse_seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise ValueError(f"{text!r} is not a number of seconds above 0")


def _setting(name: str, parse: Callable[[str], T], default: T) -> T:
    try:
        return parse(text) if (text := os.environ.get(name)) else default
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


class Limits(NamedTuple):
    compile_seconds: float
    compile_bytes: int
    cache_bytes: int

    @classmethod
    def from_environment(cls) -> Limits:
        """Raises a ValueError that names the variable if one is malformed."""
        memory = min(max(grants.memory() // 2, 256 << 20), 1 << 30)
        return cls(
            _setting("CLSPAN_COMPILE_SECONDS", _parse_seconds, 300.0),
            _setting("CLSPAN_COMPILE_MEMORY", parse_size, memory),
            _setting("CLSPAN_CACHE_SIZE", parse_size, 256 << 20),
        )


class Compile:
    """A compile that a worker has begun. The supervisor watches it, as the driver may be stuck."""

    def __init__(self, subject: tuple[Any, ...], worker: int, limits: Limits) -> None:
        self.subject = subject  # the program's id, and for a compile at launch, which launch
        self._worker, self._limits = worker, limits
        self._started = self._last_look = time.monotonic()
        self._bytes_before = _private_bytes(worker)

    @property
    def is_at_launch(self) -> bool:
        """If so, the kernel starts a moment before the worker can say that the compile is over."""
        return len(self.subject) > 1

    def excess(self) -> str | None:
        """Says which limit it has passed, if any."""
        seconds, nbytes, _ = self._limits
        now = time.monotonic()
        if now > self._started + seconds:
            return f"compiling ran past the node's limit of {seconds:g} s (CLSPAN_COMPILE_SECONDS)"
        if now >= self._last_look + LOOK_SECONDS:
            self._last_look = now
            if sum(map(_private_bytes, _session(self._worker))) > self._bytes_before + nbytes:
                limit = f"{nbytes / 2**20:.0f} MiB of memory"
                return f"compiling ran past the node's limit of {limit} (CLSPAN_COMPILE_MEMORY)"
        return None


def _session(leader: int) -> list[int]:
    """A worker and the processes that its driver has started, such as a linker. Only on Linux."""
    members = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, ValueError):
            if os.getsid(int(entry.name)) == leader:
                members.append(int(entry.name))
    return members


def _private_bytes(process: int) -> int:
    """In RAM or swapped out. Libraries and the masters' arrays are shared, and do not count."""
    try:
        status = Path(f"/proc/{process}/status").read_bytes()
    except OSError:
        return 0
    return 1024 * sum(map(int, _PRIVATE_KB.findall(status)))
