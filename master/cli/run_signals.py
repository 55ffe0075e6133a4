"""Catches signals, and tells those for this process from those for its whole process group."""

from __future__ import annotations

import contextlib
import os
import re
import signal
from collections.abc import Iterable, Iterator
from pathlib import Path


class Arrivals:
    """The signals that have been caught, in order."""

    def __init__(self, pipe: int) -> None:
        self.numbers: set[int] = set()
        self._pipe = pipe

    def add(self, numbers: Iterable[int]) -> None:
        """Catches these too."""
        for number in numbers:
            signal.signal(number, lambda *_: None)
            self.numbers.add(number)

    def next(self) -> int:
        """Waits for a signal, and returns its number."""
        return os.read(self._pipe, 1)[0]


@contextlib.contextmanager
def caught(numbers: Iterable[int]) -> Iterator[Arrivals]:
    """Catches these signals, in the main thread. Afterwards they have no effect."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)  # whichever thread the kernel picks
    arrivals = Arrivals(reader)
    try:
        arrivals.add(numbers)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        yield arrivals
    finally:
        # If these were caught, a write to the terminal from the background would retry for ever.
        for number in signal.SIGTTIN, signal.SIGTTOU:
            signal.signal(number, signal.SIG_IGN)
        signal.set_wakeup_fd(-1)
        os.close(reader)
        os.close(writer)


class GroupWitness:
    """Tells whether a signal went to the whole process group, so that the program has it already.

    Ctrl-C does, and so does a shell's `kill %1`, but the signal itself does not say so. This keeps
    an idle process in the group, with every signal blocked, and looks at what is pending there.
    """

    def __init__(self) -> None:
        self._reader, self._writer = os.pipe()  # it ends with this process, even after SIGKILL
        self._seen: set[int] = set()
        self._process = self._start()

    def saw(self, number: int) -> bool:
        """Whether the signal that this process has just caught was sent to the group."""
        if number not in self._seen and number in _pending(self._process):
            # A pending signal cannot be cleared from outside, so a new process takes over.
            former, self._process = self._process, self._start()
            self._seen |= _pending(former)
            _end(former)
        was_seen = number in self._seen
        self._seen.discard(number)
        return was_seen

    def close(self) -> None:
        _end(self._process)
        os.close(self._reader)
        os.close(self._writer)

    def _start(self) -> int | None:
        actions = [(os.POSIX_SPAWN_DUP2, self._reader, 0), (os.POSIX_SPAWN_CLOSE, 2)]
        with contextlib.suppress(OSError):  # without it, a signal may reach the program twice
            blocked = signal.valid_signals()
            return os.posix_spawn("/bin/cat", ["cat"], {}, file_actions=actions, setsigmask=blocked)
        return None


def _pending(process: int | None) -> set[int]:
    try:
        status = Path(f"/proc/{process}/status").read_text()
    except OSError:
        return set()
    line = re.search(r"^ShdPnd:\s*(\w+)", status, re.MULTILINE)
    mask = int(line[1], 16) if line else 0
    return {bit + 1 for bit in range(mask.bit_length()) if mask >> bit & 1}


def _end(process: int | None) -> None:
    if process:
        os.kill(process, signal.SIGKILL)
        os.waitpid(process, 0)
