"""Runs a program so that, to whoever started this process, it is as if that were the program.

The program stays in this process group, so the terminal and the shell reach it directly.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import resource
import signal
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from .run_signals import GroupWitness, Relay, caught

# What cannot be caught, and what tells of this process's own faults.
_NOT_PASSED_ON = "KILL STOP SEGV BUS FPE ILL TRAP SYS PIPE XFSZ XCPU"
_IGNORED_BY_PYTHON = signal.SIGPIPE, signal.SIGXFSZ


class CannotExecute(Exception):
    """The program cannot be started. `code` is the exit code that a shell would give."""

    def __init__(self, name: str, number: int | None) -> None:
        is_missing = number in (errno.ENOENT, errno.ENOTDIR)
        is_command = is_missing and "/" not in name
        reason = "command not found" if is_command else os.strerror(number or errno.EIO)
        super().__init__(f"{name}: {reason}")
        self.code = 127 if is_missing else 126


def find(name: str) -> str:
    """Returns the file that a shell would execute for `name`, or raises CannotExecute."""
    paths = [name] if "/" in name else [os.path.join(d or ".", name) for d in os.get_exec_path()]
    problem = errno.ENOENT
    for path in paths:
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return path
        if os.path.isdir(path):
            problem = errno.EISDIR if "/" in name else problem
        elif os.path.exists(path):
            problem = errno.EACCES
    raise CannotExecute(name, problem)


def given_environment() -> dict[str, str]:
    """This process's environment, without the LC_CTYPE that Python sets in the C locale."""
    environment = dict(os.environ)
    with contextlib.suppress(OSError):
        entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
        environment.pop("LC_CTYPE", None)
        for name, _, value in (entry.partition("=") for entry in entries):
            if name == "LC_CTYPE":
                environment[name] = value
    return environment


class Descriptors:
    """Sets aside the descriptors that this process inherited, for the program.

    From now on this process, and the nodes that it starts, have /dev/null as standard input and
    output.
    """

    def __init__(self) -> None:
        inherited = [number for number in _open_descriptors() if os.get_inheritable(number)]
        self.others = [number for number in inherited if number > 2]
        self._standard = {
            number: fcntl.fcntl(number, fcntl.F_DUPFD_CLOEXEC, 3) if number in inherited else None
            for number in range(3)
        }
        null = os.open(os.devnull, os.O_RDWR)
        for number, copy in self._standard.items():
            if number < 2 or copy is None:
                os.dup2(null, number)
                os.set_inheritable(number, True)
        if null > 2:
            os.close(null)

    def file_actions(self) -> list[tuple[int, ...]]:
        """What gives them to the program, in `posix_spawn`."""
        return [
            (os.POSIX_SPAWN_CLOSE, number) if copy is None else (os.POSIX_SPAWN_DUP2, copy, number)
            for number, copy in self._standard.items()
        ]

    def close(self) -> None:
        """Leaves them to the program, so that the other end of a pipe sees it close one."""
        for number in *self.others, *self._standard.values():
            if number is not None:
                os.close(number)


def _open_descriptors() -> list[int]:
    try:
        numbers = list(map(int, os.listdir("/proc/self/fd")))
    except OSError:
        numbers = [0, 1, 2]
    return [number for number in numbers if _is_open(number)]  # the listing's own is not


def _is_open(number: int) -> bool:
    with contextlib.suppress(OSError):
        return bool(os.fstat(number))
    return False


def run(
    path: str, arguments: Sequence[str], environment: Mapping[str, str], descriptors: Descriptors
) -> int:
    """Runs the program, and passes signals on to it. Returns its exit code, or minus its signal.

    Afterwards this process ignores those signals, so that it can finish its report.
    """
    kept = {getattr(signal, f"SIG{name}") for name in _NOT_PASSED_ON.split()}
    numbers = {int(number) for number in signal.valid_signals() - kept}
    # The program inherits what is ignored, as under nohup. It may still choose to handle those.
    ignored = {number for number in numbers if signal.getsignal(number) == signal.SIG_IGN}
    witness = GroupWitness(descriptors.others)
    with contextlib.closing(witness), caught(numbers - (ignored - {signal.SIGCHLD})) as arrivals:
        child = _spawn(path, arguments, environment, descriptors)
        arrivals.add(ignored)
        descriptors.close()
        _allow_many_descriptors()
        return Relay(child, arrivals, witness).wait()


def end_as(code: int) -> NoReturn:
    """Ends this process at once, with that exit code, or if it is negative by that signal."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.flush()
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # it would replace the program's core
        with contextlib.suppress(OSError, ValueError):  # SIGKILL has no handler
            signal.signal(-code, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        os.kill(os.getpid(), -code)
    os._exit(128 - code if code < 0 else code)


def _spawn(
    path: str, arguments: Sequence[str], environment: Mapping[str, str], descriptors: Descriptors
) -> int:
    def spawn(file: str, *words: str) -> int:
        actions = descriptors.file_actions()
        named = {name: value for name, value in environment.items() if name}
        return os.posix_spawn(
            file, words, named, file_actions=actions, setsigdef=_IGNORED_BY_PYTHON
        )

    try:
        return spawn(path, *arguments)
    except OSError as error:
        if error.errno == errno.ENOEXEC and _is_text(path):  # a script without `#!`
            return spawn("/bin/sh", "sh", "--", path, *arguments[1:])
        name = f"{path}: its interpreter" if error.errno == errno.ENOENT else path
        raise CannotExecute(name, error.errno) from None


def _allow_many_descriptors() -> None:
    """Each of the program's processes costs us some. The program keeps the limit that it had."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _is_text(path: str) -> bool:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return b"\0" not in file.readline(80)
    return False
