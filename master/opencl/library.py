"""Compiles the driver with the system's C compiler, and keeps it in the user's cache."""

from __future__ import annotations

import contextlib
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import platformdirs

from node import bootstrap

from ..errors import ClusterError

_FLAGS = "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread"
_MACHINES = "x86_64", "aarch64"
_COMPILERS = "cc", "gcc", "clang"
_INSTALL_COMMANDS = {
    "apt-get": "apt-get install gcc libc6-dev",
    "dnf": "dnf install gcc",
    "zypper": "zypper install gcc",
    "pacman": "pacman -S gcc",
    "apk": "apk add gcc musl-dev",
}
_SHOWN_LINES = 20


class Libraries(NamedTuple):
    """The compiled driver, and the library that leads Khronos's ICD loader to it."""

    driver: Path
    for_khronos: Path


def check_machine() -> None:
    """Raises ClusterError unless the driver works on this machine."""
    is_64_bit = sys.maxsize > 1 << 32  # a 32-bit Raspberry Pi OS often has a 64-bit kernel
    is_linux = sys.platform == "linux" and bootstrap.can_run_nodes()
    if not is_linux or platform.machine() not in _MACHINES or not is_64_bit:
        here = f"{'' if is_64_bit else '32-bit '}{platform.system()} on {platform.machine()}"
        raise ClusterError(
            f"`clspan run` needs 64-bit Linux on x86-64 or aarch64, and this is {here}. "
            "Only the machine that runs the program needs that: its nodes may be of any kind"
        )


def source_folder() -> Path:
    """Where the driver's C is: inside `master` once installed, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "driver" if (package / "driver").exists() else package.parent / "driver"


def build(scratch: Path, settings: Mapping[str, str] = os.environ) -> Libraries:
    """Returns the libraries, after compiling those that the cache lacks.

    `scratch` is a folder that the caller will remove. The libraries stay there if the cache cannot
    be used. `settings` may hold CC and CFLAGS.
    """
    source = source_folder()
    return Libraries(
        _library("libclspan", source, scratch, settings),
        _library("libclspan-khronos", source / "loaders", scratch, settings),
    )


def can_load_from(folder: Path) -> bool:
    """False if the folder's file system is mounted `noexec`."""
    return not os.statvfs(folder).f_flag & os.ST_NOEXEC


def _library(stem: str, source: Path, scratch: Path, settings: Mapping[str, str]) -> Path:
    compiler, flags = _words(settings, "CC"), [*_FLAGS, *_words(settings, "CFLAGS")]
    files = sorted(source.glob("*.[ch]"))
    if not any(file.suffix == ".c" for file in files):
        raise ClusterError(f"the driver's source is missing from {source}. Install clspan again")
    name = f"{stem}-{_key(files, compiler, flags)}.so"
    cache = _cache_folder()
    if cache and _is_usable(cache / name):
        return cache / name
    made = scratch / name
    sources = [str(file) for file in files if file.suffix == ".c"]
    _run([*(compiler or [_system_compiler()]), *flags, *sources, "-o", str(made), "-ldl"])
    with contextlib.suppress(OSError):  # the cache may be read-only, or full
        if cache:
            _publish(made, cache / name)
            return cache / name
    return made


def _cache_folder() -> Path | None:
    with contextlib.suppress(OSError, RuntimeError):  # the latter, if there is no home
        folder = platformdirs.user_cache_path("clspan").absolute() / "driver"
        # `sudo -E` keeps the user's home, where root's folders would be in the user's way.
        owner = next(each for each in (folder, *folder.parents) if each.exists()).stat().st_uid
        if os.geteuid() or not owner:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            return folder if can_load_from(folder) else None
    return None


def _words(settings: Mapping[str, str], name: str) -> list[str]:
    try:
        return shlex.split(settings.get(name, ""))
    except ValueError as error:
        raise ClusterError(f"cannot read {name}: {str(error).lower()}") from None


def _key(files: list[Path], compiler: list[str], flags: list[str]) -> str:
    """A hash of all that the library depends on. Unlike machines may share one home folder."""
    try:
        libc = os.confstr("CS_GNU_LIBC_VERSION")
    except (OSError, ValueError):
        libc = None
    is_tuned = any("=native" in word for word in compiler + flags)
    machine = platform.machine(), libc, is_tuned and platform.node()
    contents = [(file.name, file.read_bytes()) for file in files]
    return hashlib.sha256(repr((contents, compiler, flags, machine)).encode()).hexdigest()[:20]


def _is_usable(library: Path) -> bool:
    """Whether it is there, and is neither damaged nor the work of another user."""
    try:
        with open(library, "rb") as file:
            is_trusted = os.fstat(file.fileno()).st_uid in (os.geteuid(), 0)
            return is_trusted and file.read(4) == b"\x7fELF"
    except OSError:
        return False


def _publish(made: Path, target: Path) -> None:
    """Copies a file by way of a rename, so that other processes never see a part of it."""
    descriptor, partial = tempfile.mkstemp(dir=target.parent, suffix=".partial")
    try:
        with open(descriptor, "wb") as file:
            file.write(made.read_bytes())
            file.flush()
            os.fsync(descriptor)
        os.replace(partial, target)
    finally:
        Path(partial).unlink(missing_ok=True)


def _system_compiler() -> str:
    if found := next(filter(None, map(shutil.which, _COMPILERS)), None):
        return found
    raise ClusterError(
        f"`clspan run` compiles its driver on first use, but there is no C compiler. {_advice()}"
    )


def _run(command: list[str]) -> None:
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
    except OSError as error:
        raise ClusterError(
            f"cannot run the C compiler {command[0]}: {error.strerror}. Check CC. {_advice()}"
        ) from None
    if done.returncode:
        lines = done.stdout.strip().splitlines()[:_SHOWN_LINES]
        heading = f"{command[0]} could not compile the driver:"
        raise ClusterError("\n".join([heading, *lines, f"Check CC and CFLAGS. {_advice()}"]))


def _advice() -> str:
    for manager, command in _INSTALL_COMMANDS.items():
        if shutil.which(manager):
            return f"To install a compiler, run: {'sudo ' if os.geteuid() else ''}{command}"
    return "Install gcc or clang, with the C library's headers (on Debian: apt-get install gcc)"
