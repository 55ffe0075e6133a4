"""Installs the system packages that are missing, as root or through sudo, after saying which.

`make` and `clspan deploy` both use it before anything else is installed, so it imports only the
standard library.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import platform
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

POCL = "pocl-opencl-icd"

_LOCK_ATTEMPTS, _LOCK_PAUSE_SECONDS = 60, 5
_APT_SECONDS = 3600
_PROXIES = "http_proxy", "https_proxy", "no_proxy"
# What shows that a package is there, on a system without dpkg.
_COMMANDS = {"iproute2": "ip", "openssh-client": "ssh", "util-linux": "unshare"}


class PackageError(Exception):
    """The message is for the user."""


def for_pip(machine: str, is_32_bit: bool) -> list[str]:
    """What a Linux machine needs to make a venv, and to run the packages that pip puts there."""
    names = ["binutils", "python3-venv"]
    if machine == "x86_64":
        names += ["gcc", "libc6-dev"]  # pip's PoCL links each kernel with -lgcc and -lc
    elif is_32_bit:  # a 32-bit Raspberry Pi OS often has a 64-bit kernel, so `machine` cannot tell
        names += ["libopenblas0-pthread", "ocl-icd-libopencl1"]  # its wheels bundle no libraries
    return names


def missing(names: Iterable[str]) -> list[str]:
    return [name for name in dict.fromkeys(names) if not _is_present(name)]


def ensure(names: Iterable[str], say: Callable[[str], object] = print) -> None:
    """Installs those that are missing. If none is, it says nothing and needs no privileges."""
    if absent := missing(names):
        _install([_venv_package() if name == "python3-venv" else name for name in absent], say)


def _is_present(name: str) -> bool:
    """Where it can, it looks for what the package provides, which may have come another way."""
    if name == "python3-venv":  # pyenv's and conda's Pythons need no package
        module = importlib.util.find_spec("ensurepip")
        return bool(module and module.origin)
    if name in ("binutils", "gcc"):
        return bool(shutil.which("ld" if name == "binutils" else name))
    if name == "libc6-dev" and shutil.which("gcc"):
        return os.path.isabs(_run(["gcc", "-print-file-name=libc.so"]).stdout)
    if shutil.which("dpkg-query"):
        return "ok installed" in _run(["dpkg-query", "-Wf", "${Status}", name]).stdout
    return bool(shutil.which(_COMMANDS.get(name, name)))


def _venv_package() -> str:
    if os.path.realpath(sys.executable) == os.path.realpath("/usr/bin/python3"):
        return "python3-venv"
    return "python{}.{}-venv".format(*sys.version_info)


def _install(names: list[str], say: Callable[[str], object]) -> None:
    listing = " ".join(names)
    lack = f"these system packages are missing: {listing}"
    by_hand = f"Run this as root, and try again: apt-get update && apt-get install {listing}"
    if not shutil.which("apt-get"):
        raise PackageError(
            f"{lack}. This system has no apt, so install its equivalents of those Debian packages, "
            "and try again"
        )
    sudo = []
    if os.geteuid():
        if not shutil.which("sudo"):
            raise PackageError(f"{lack}. This user is not root, and there is no sudo. {by_hand}")
        proxies = ",".join(name for name in _PROXIES if name in os.environ)
        sudo = ["sudo", f"--preserve-env={proxies}"] if proxies else ["sudo"]
    say(f"installing {', '.join(names)}" + (", through sudo" if sudo else ""))
    if sudo and (refusal := _run([*sudo, "true"])).returncode:
        raise PackageError(f"{lack}, and sudo refused:\n{_last_words(refusal)}\n{by_hand}")
    # A new cloud machine updates itself at first boot, and holds apt's locks meanwhile.
    quiet = ["env", "DEBIAN_FRONTEND=noninteractive", "NEEDRESTART_MODE=l", "LC_ALL=C.UTF-8"]
    apt = [*sudo, *quiet, "apt-get", "-qq", "-o", "DPkg::Lock::Timeout=600"]
    for _ in range(_LOCK_ATTEMPTS):
        if "Could not get lock" not in _run([*apt, "update"]).stderr:
            break  # one broken source is no reason to stop: the install decides
        time.sleep(_LOCK_PAUSE_SECONDS)
    result = _run([*apt, "install", "-y", "--no-install-recommends", *names])
    if result.returncode:
        raise PackageError(f"apt-get failed to install {listing}:\n{_last_words(result)}")


def _run(command: list[str]) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,  # sudo asks for a password on the terminal itself
            capture_output=True,
            errors="replace",
            timeout=_APT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))


def _last_words(result: subprocess.CompletedProcess[str]) -> str:
    return "\n".join((result.stderr.strip() or result.stdout.strip()).splitlines()[-6:])


def ensure_driver(check: Callable[[], str | None], say: Callable[[str], object]) -> str | None:
    """Installs the distribution's PoCL if `check` says why the CPU has no sound driver.

    Returns what is still wrong afterwards. That need not stop a node: most programs may work.
    """
    if not (reason := check()) or not missing([POCL]):
        return reason
    try:
        ensure([POCL], lambda text: say(f"{text}, because {reason}"))
    except PackageError as error:
        return f"{reason}; {error}"
    return check()


def _check_driver() -> str | None:
    bootstrap = Path(__file__).with_name("bootstrap.py")
    result = _run([sys.executable, str(bootstrap), "selftest", "driver"])
    if result.returncode:
        raise PackageError(f"cannot list the OpenCL drivers:\n{_last_words(result)}")
    reason: str | None = json.loads(result.stdout.splitlines()[-1])
    return reason


def _say(text: str) -> None:
    print(f"clspan: {text}", file=sys.stderr, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("names", nargs="*", metavar="PACKAGE", help="needed beside those of any node")
    add("--optional", nargs="*", default=[], metavar="PACKAGE", help="to go without, if need be")
    add("--driver", action="store_true", help="also PoCL, if this Python finds no sound CPU driver")
    options = parser.parse_args()
    is_linux = sys.platform == "linux"
    basics = for_pip(platform.machine(), sys.maxsize < 1 << 32) if is_linux else []
    try:
        ensure(basics + options.names, _say)
        if options.driver and (reason := ensure_driver(_check_driver, _say)):
            _say(f"warning: {reason}")
    except PackageError as error:
        sys.exit(f"clspan: {error}")
    try:
        ensure(options.optional, _say)
    except PackageError as error:
        _say(f"warning: some tests will be skipped, because {error}")


if __name__ == "__main__":
    main()
