"""Passes signals on to a child, except those that it gets anyway, and stops when it does."""

from __future__ import annotations

import contextlib
import os
import re
import select
import signal
from collections.abc import Iterable, Iterator
from pathlib import Path

_STOPS = signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU
# These wipe each other out while they are pending. The program then has the later one already.
_OPPOSITES: dict[int, tuple[int, ...]] = dict.fromkeys(_STOPS, (signal.SIGCONT,))
_OPPOSITES[signal.SIGCONT] = _STOPS
_CATCH_SECONDS = 1  # for whichever thread got a signal to have its turn on a busy machine


class Arrivals:
    """The signals that have been caught, in order."""

    def __init__(self, pipe: int) -> None:
        self._pipe = pipe

    def add(self, numbers: Iterable[int]) -> None:
        """Catches these too."""
        for number in numbers:
            signal.signal(number, lambda *_: None)

    def take(self) -> list[int]:
        """Waits for a signal, and returns the numbers of all that have come."""
        return list(os.read(self._pipe, 4096))

    def has_any_soon(self) -> bool:
        return bool(select.select([self._pipe], [], [], _CATCH_SECONDS)[0])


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

    def __init__(self, unwanted: Iterable[int]) -> None:
        """`unwanted` are the inheritable descriptors, which it must not hold open."""
        self._unwanted = [2, *unwanted]
        self._reader, self._writer = os.pipe()  # it ends with this process, even after SIGKILL
        self._seen: set[int] = set()
        self._process = self._start()
        self._unwanted = [2]  # the caller closes the others, whose numbers may be used again

    def saw(self, number: int) -> bool:
        """Whether the signal that this process has just caught was sent to the group."""
        pending = _pending(self._process)
        if number in pending:
            # A pending signal cannot be cleared from outside, so a new process takes over.
            former, self._process = self._process, self._start()
            self._seen |= pending | _pending(former)
            _end(former)
        signs = {number, *_OPPOSITES.get(number, ())}
        was_seen = bool(signs & (self._seen | pending))
        self._seen -= signs
        return was_seen

    def is_ahead(self) -> bool:
        """Whether the group has had a signal that `saw` has not been asked about."""
        return bool(self._seen or _pending(self._process))

    def close(self) -> None:
        _end(self._process)
        os.close(self._reader)
        os.close(self._writer)

    def _start(self) -> int | None:
        actions: list[tuple[int, ...]] = [(os.POSIX_SPAWN_DUP2, self._reader, 0)]
        actions += ((os.POSIX_SPAWN_CLOSE, number) for number in self._unwanted)
        with contextlib.suppress(OSError):  # without it, a signal may reach the program twice
            blocked = signal.valid_signals()
            return os.posix_spawn("/bin/cat", ["cat"], {}, file_actions=actions, setsigmask=blocked)
        return None


class Relay:
    """Stands between a child and whoever signals or waits for this process."""

    def __init__(self, child: int, arrivals: Arrivals, witness: GroupWitness) -> None:
        self._child, self._arrivals, self._witness = child, arrivals, witness
        self._stopped_by = 0  # the signal, while the child is stopped
        self._is_asked_to_stop = self._has_sent_stop = False

    def wait(self) -> int:
        """Returns the child's exit code, or minus the signal that ended it."""
        while True:
            numbers = [each for each in self._arrivals.take() if each != signal.SIGCHLD]
            # The witness shows a signal once, however many times it came while we were busy.
            of_group = {number for number in numbers if self._witness.saw(number)}
            for number in numbers:
                self._pass_on(number, number in of_group)
            changed, status = os.waitpid(self._child, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            if changed and (os.WIFEXITED(status) or os.WIFSIGNALED(status)):
                return os.waitstatus_to_exitcode(status)
            if changed:
                self._stopped_by = os.WSTOPSIG(status) if os.WIFSTOPPED(status) else 0
                self._has_sent_stop &= not self._stopped_by
            if self._should_stop():
                # A signal that is caught only after the stop would be taken for a later one.
                if self._witness.is_ahead() and self._arrivals.has_any_soon():
                    continue
                _stop(self._stopped_by)
                self._stopped_by = 0
                self._pass_on(signal.SIGCONT, self._witness.saw(signal.SIGCONT))

    def _pass_on(self, number: int, is_of_group: bool) -> None:
        is_needed = not is_of_group or os.getpgid(self._child) != os.getpgrp()
        if number in _STOPS:
            self._is_asked_to_stop, self._has_sent_stop = True, is_needed
        elif number == signal.SIGCONT:
            is_needed |= self._has_sent_stop  # ours may have come after the group's SIGCONT
            self._is_asked_to_stop = self._has_sent_stop = False
        if is_needed:
            with contextlib.suppress(PermissionError):  # it has become another user, as sudo does
                os.kill(self._child, number)

    def _should_stop(self) -> bool:
        """Whether the child has stopped as a job does, so that a shell expects the same of us.

        A debugger or a scheduler that stops only the child would never continue this process.
        """
        if self._stopped_by and self._is_asked_to_stop:
            return True
        return self._stopped_by in _STOPS and _is_in_foreground()


def _is_in_foreground() -> bool:
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _stop(number: int) -> None:
    """Stops this process by that signal, and returns when it is continued.

    That SIGCONT is not caught, as another thread might tell of it after the next Ctrl-Z.
    """
    catchable = {number, signal.SIGCONT} - {signal.SIGSTOP}
    handlers = {each: signal.signal(each, signal.SIG_DFL) for each in catchable}
    signal.raise_signal(number)
    for each, handler in handlers.items():
        signal.signal(each, handler)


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
