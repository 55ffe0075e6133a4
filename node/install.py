"""Installs this folder as a systemd service, for `clspan deploy`.

It runs as root on a bare machine, so it needs only the standard library. Each release is built
and tried beside the running one. Then a link is switched, and switched back if the node does not
answer.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .packages import POCL, PackageError, ensure, ensure_driver, for_pip

CURRENT = Path("/opt/clspan")
RELEASES = Path("/opt/clspan-releases")
SETTINGS = Path("/etc/clspan")
KEY = SETTINGS / "cluster.pem"
UNIT = Path("/etc/systemd/system/clspan.service")
CACHE = Path("/var/cache/clspan")
USER = "clspan"
MARK = "clspan-install: "  # tells our lines from those of a login script

_MANUAL = RELEASES / "manual"
_OLD_KEY = SETTINGS / "cluster.pem.old"
_VENDORS = Path("/etc/OpenCL/vendors")
_NVIDIA = "libnvidia-opencl.so.1"
# The driver makes its device files on first use, with privileges that the unit gives up.
_NVIDIA_UNIT = """\
[Service]
ExecStartPre=-+/usr/bin/nvidia-smi -L
ExecStartPre=-+/usr/bin/nvidia-modprobe -u -c=0
"""
_TEST_UNIT = Path("/run/systemd/system/clspan-selftest.service")
# Follows the text of the service's unit, whose other settings stay.
_TEST_SETTINGS = """\
[Service]
Type=oneshot
Restart=no
ExecStart=
ExecStart={release}/bin/python -m node.selftest {test}
StandardOutput=file:{folder}/output
StandardError=file:{folder}/errors
"""
_STEP_SECONDS = 3600  # a Pi may have to compile a Python package


class InstallError(Exception):
    """The message is for the user."""


def main(request: dict[str, Any]) -> None:
    os.umask(0o022)
    os.chdir("/")
    os.environ["LC_ALL"] = "C.UTF-8"
    os.environ["PATH"] = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
    try:
        if not Path("/run/systemd/system").is_dir():
            raise InstallError("systemd is not running there; start node/service.py yourself")
        with _only_installer():
            if request["action"] == "remove":
                result = _remove()
            elif request["action"] == "replace-key":
                result = _replace_key(request["key"])
            else:
                result = _install(request["files"], request["key"], request["known_keys"])
        _say(result=result)
    except (InstallError, PackageError, OSError) as error:
        _say(error=str(error))


def key_digest(pem: str) -> str:
    return hashlib.sha256("".join(pem.split()).encode()).hexdigest()


def _install(files: dict[str, str], key: str, known_keys: list[str]) -> dict[str, Any]:
    if KEY.exists() and key_digest(KEY.read_text(errors="replace")) not in known_keys:
        raise InstallError(
            "it holds another cluster's key. Copy that key to this machine, or lock that "
            f"cluster's masters out with --replace-key or by deleting {KEY} there"
        )
    if sys.version_info < (3, 9):  # noqa: UP036
        raise InstallError(f"its Python is {platform.python_version()}, and 3.9 is needed")
    _install_packages()
    _add_user()
    old = CURRENT.resolve() if CURRENT.exists() else None
    content = json.dumps([files, sys.version_info[:2]], sort_keys=True)
    digest = hashlib.sha256(content.encode()).hexdigest()[:12]
    try:
        is_same = old is not None and old.name.startswith(digest)
        release = old if old and is_same and _imports(old) else _build(digest, files)
        unit = files["clspan.service"]
        if defect := ensure_driver(lambda: _selftest(release, unit, "driver"), _say_step):
            _say(note=f"Its CPU has no sound driver: {defect}.")
        devices = _compute(release, unit)
        node = _switch(release, unit, key)
    finally:
        _prune()
    status = "restarted" if release == old else "upgraded" if old else "installed"
    return {**node, "status": status, "devices": devices}


def _replace_key(key: str) -> dict[str, Any]:
    if not (CURRENT.is_symlink() and UNIT.exists()):
        raise InstallError("no node was deployed there; run `clspan deploy` on it first")
    release, unit = CURRENT.resolve(), UNIT.read_text()
    node = _switch(release, unit, key)  # first, even if a device is broken
    try:
        devices = _compute(release, unit)
    except InstallError as error:
        _say(note=str(error))
        devices = []
    return {**node, "status": "key replaced", "devices": devices}


def _remove() -> dict[str, Any]:
    folders = [CURRENT, RELEASES, SETTINGS, CACHE, Path(f"{UNIT}.d")]
    was_there = UNIT.exists() or any(map(os.path.lexists, folders))
    if UNIT.exists():
        _run("systemctl", "disable", "--now", UNIT.name)
        UNIT.unlink()
    for folder in folders:
        if folder.is_symlink():
            folder.unlink()
        elif folder.exists():
            shutil.rmtree(folder)
    _run("systemctl", "daemon-reload")
    _succeeds("systemctl", "reset-failed", UNIT.name)
    if _succeeds("id", USER):
        _run("userdel", USER)
    return {"status": "removed" if was_there else "absent"}


def packages(machine: str, has_nvidia: bool, is_32_bit: bool = sys.maxsize < 1 << 32) -> list[str]:
    names = [*for_pip(machine, is_32_bit), "ca-certificates"]
    if has_nvidia or machine != "x86_64":
        names.append("ocl-icd-libopencl1")
    if machine != "x86_64":
        # PyPI has no PoCL for these machines, and a Pi would take hours to compile the rest.
        names += [POCL, "python3-cryptography", "python3-numpy", "python3-pyopencl"]
    return list(dict.fromkeys(names))


def _install_packages() -> None:
    if not shutil.which("apt-get"):
        raise InstallError("it has no apt; deploy supports Raspberry Pi OS, Debian and Ubuntu")
    has_nvidia = _NVIDIA in _run("ldconfig", "-p")
    ensure(packages(platform.machine(), has_nvidia), _say_step)
    if has_nvidia:
        if not any(_NVIDIA in file.read_text() for file in _VENDORS.glob("*.icd")):
            _write(_VENDORS / "nvidia.icd", f"{_NVIDIA}\n")
        _write(Path(f"{UNIT}.d/nvidia.conf"), _NVIDIA_UNIT)
    elif Path("/proc/driver/nvidia").exists():
        _say(note=f"NVIDIA's driver lacks {_NVIDIA}, so its GPUs are not served.")


def _add_user() -> None:
    for group in USER, "video", "render":
        _run("groupadd", "--system", "--force", group)
    if not _succeeds("id", USER):
        _run("useradd", "--system", "-g", USER, "-M", "-d", CACHE, "-s", "/usr/sbin/nologin", USER)
    _run("install", "-d", "-o", USER, "-g", USER, CACHE)


def _imports(release: Path) -> bool:
    return _succeeds(release / "bin/python", "-c", "import node.service, node.selftest, pyopencl")


def _build(digest: str, files: dict[str, str]) -> Path:
    _say(step="installing the node and its Python packages")
    RELEASES.mkdir(parents=True, exist_ok=True)
    release = Path(tempfile.mkdtemp(prefix=f"{digest}-", dir=RELEASES))
    release.chmod(0o755)
    shared = [] if platform.machine() == "x86_64" else ["--system-site-packages"]
    _run(sys.executable, "-m", "venv", *shared, release)
    folder = next(release.glob("lib/python*/site-packages")) / "node"
    for name, text in files.items():
        _write(folder / name, text)
    python = release / "bin/python"
    pip = ["-m", "pip", "install", "--quiet", "--no-input", "--prefer-binary"]
    _run(python, *pip, "-r", folder / "requirements.txt", name="pip")
    _run(python, "-m", "compileall", "-q", folder)  # the service cannot write here
    os.sync()  # a power cut must not leave the link pointing at empty files
    return release


def _compute(release: Path, unit: str) -> Any:
    _say(step="running a kernel on each device")
    return _selftest(release, unit, "compute")


def _selftest(release: Path, unit: str, test: str) -> Any:
    """Runs it under a copy of the service's unit, with the changes that the host has made."""
    drop_ins = [file.read_text() for file in sorted(Path(f"{UNIT}.d").glob("*.conf"))]
    with tempfile.TemporaryDirectory(dir="/run") as folder:
        settings = _TEST_SETTINGS.format(release=release, test=test, folder=folder)
        _write(_TEST_UNIT, "\n".join([unit, *drop_ins, settings]), 0o600)
        try:
            _run("systemctl", "daemon-reload")
            start = _attempt("systemctl", "start", _TEST_UNIT.name)
        finally:
            for action in "stop", "reset-failed":
                _succeeds("systemctl", action, _TEST_UNIT.name)
            _TEST_UNIT.unlink()
            _succeeds("systemctl", "daemon-reload")
        output, errors = (
            file.read_text(errors="replace") if file.exists() else ""
            for file in (Path(folder, "output"), Path(folder, "errors"))
        )
    if start.returncode:
        raise _failure("the self-test", errors.strip() or start.stderr + _journal(_TEST_UNIT))
    return json.loads(output.splitlines()[-1])


def _journal(unit: Path) -> str:
    return _attempt("journalctl", "-u", unit.name, "-n", "6", "-o", "cat", "-q").stdout


def _switch(release: Path, unit: str, key: str) -> dict[str, Any]:
    """Leaves a node that answers, or else whatever was there."""
    if CURRENT.is_dir() and not CURRENT.is_symlink():
        CURRENT.rename(_MANUAL)
        CURRENT.symlink_to(_MANUAL)
        _say(note=f"The installation that was in {CURRENT} is now in {_MANUAL}.")
    old = CURRENT.resolve() if CURRENT.exists() else None
    old_unit, old_key = (file.read_text() if file.exists() else None for file in (UNIT, KEY))
    if old_key and old_key != key:
        _write(_OLD_KEY, old_key, 0o600)
        _say(note=f"The key that it held is kept there in {_OLD_KEY}.")
    _say(step="starting the service")
    try:
        _arrange(release, unit, key)
        _start()
        return dict(_selftest(release, unit, "greet"))
    except (InstallError, OSError) as error:
        problem = f"{error}\n{_journal(UNIT)}".strip()
    try:
        _succeeds("systemctl", "disable", "--now", UNIT.name)
        _arrange(old, old_unit, old_key)
        if old_unit:
            _start()
            problem += "\nThe earlier release, unit and key were put back."
    except (InstallError, OSError) as error:
        problem += f"\nPutting the earlier node back failed too: {error}"
    raise InstallError(problem)


def _arrange(release: Path | None, unit: str | None, key: str | None) -> None:
    """Removes what is None."""
    for path, text, mode, group in (KEY, key, 0o640, USER), (UNIT, unit, 0o644, "root"):
        if text is None:
            path.unlink(missing_ok=True)
        else:
            _write(path, text, mode, group)
    if release:
        link = RELEASES / "link"
        link.unlink(missing_ok=True)
        link.symlink_to(release)
        link.replace(CURRENT)
    else:
        CURRENT.unlink(missing_ok=True)
    _run("systemctl", "daemon-reload")


def _start() -> None:
    _run("systemctl", "enable", UNIT.name)
    _succeeds("systemctl", "reset-failed", UNIT.name)  # or the start limit may refuse
    _run("systemctl", "restart", UNIT.name)


def _prune() -> None:
    for release in RELEASES.glob("*"):
        if release.resolve() not in (CURRENT.resolve(), _MANUAL.resolve()):
            shutil.rmtree(release, ignore_errors=True)


def _write(path: Path, text: str, mode: int = 0o644, group: str = "root") -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent)  # mode 600
    try:
        with open(descriptor, "w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(descriptor)
        shutil.chown(draft, "root", group)
        os.chmod(draft, mode)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


@contextlib.contextmanager
def _only_installer() -> Iterator[None]:
    import fcntl

    with open("/run/clspan-install.lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            _say(step="waiting for another deploy to this host")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _attempt(*command: object) -> subprocess.CompletedProcess[str]:
    words = list(map(str, command))
    try:
        return subprocess.run(
            words, input="", capture_output=True, errors="replace", timeout=_STEP_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(words, 1, "", str(error))


def _succeeds(*command: object) -> bool:
    return not _attempt(*command).returncode


def _run(*command: object, name: str = "") -> str:
    result = _attempt(*command)
    if result.returncode:
        raise _failure(name or str(command[0]), result.stderr.strip() or result.stdout)
    return result.stdout


def _failure(name: str, output: str) -> InstallError:
    return InstallError("\n".join([f"{name} failed:", *output.strip().splitlines()[-6:]]))


def _say_step(step: str) -> None:
    _say(step=step)


def _say(**message: object) -> None:
    with contextlib.suppress(OSError):  # a lost connection must not stop a switch half way
        os.write(1, f"\n{MARK}{json.dumps(message)}\n".encode())
