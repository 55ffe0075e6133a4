"""Finds OpenCL devices without loading OpenCL: each driver is tried in a process of its own."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import IO, Any, NamedTuple

from . import bootstrap, wire

POCL = "Portable Computing Language"
_PROBE_SECONDS = 30
_NO_DRIVER = (
    "no OpenCL device was found. Install a driver: `sudo apt install pocl-opencl-icd` on Debian, "
    "Ubuntu or Raspberry Pi OS, or `pip install pocl-binary-distribution` on x86-64 Linux"
)
_NO_DEVICE = "has no usable device"
_NO_LINKER = "PoCL needs the system linker, ld. Install it: `sudo apt install binutils`"


class NoDeviceError(Exception):
    """This machine has nothing to compute on."""


class Found(NamedTuple):
    """A device, and how a worker opens it."""

    environment: dict[str, str]
    platform: int
    device: int
    traits: dict[str, Any]

    def __str__(self) -> str:
        return "{model} ({type}; {platform} {driver})".format(**self.traits)


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def describe_exit(status: int) -> str:
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


def find_devices(threads: int, wanted: str | None) -> tuple[list[Found], list[str]]:
    """The usable devices that match `wanted`, and what was wrong with the other drivers."""
    # pyopencl's cache would hide build errors on some drivers, and keep a miscompiled binary.
    base = {"POCL_MAX_PTHREAD_COUNT": str(threads), "PYOPENCL_NO_CACHE": "1"}
    if threads == os.cpu_count() == usable_cores() and "POCL_AFFINITY" not in os.environ:
        # Otherwise PoCL's threads often wake on one core, and a short kernel takes twice as long.
        # It pins thread i to core i, which is right only if they are all ours.
        base["POCL_AFFINITY"] = "1"
    probes = _probe([{**base, "OCL_ICD_VENDORS": str(file)} for file in _driver_files()])
    if all(problem and problem.endswith(_NO_DEVICE) for _, problem in probes):
        probes += _probe([base])  # loaders that cannot be pointed at one file, such as macOS's
    # Two files can name one driver, and some loaders list every driver whatever they are told.
    listings: dict[tuple[str, ...], list[Found]] = {}
    for devices, _ in probes:
        listings.setdefault(tuple(map(str, devices)), devices)
    problems = [problem for _, problem in probes if problem]
    usable: list[Found] = []
    for device in (device for devices in listings.values() for device in devices):
        if _is_pocl_cpu(device) and not shutil.which("ld"):
            problems.append(_NO_LINKER)
        elif not (_is_pocl_cpu(device) and any(map(_is_pocl_cpu, usable))):  # one CPU, used once
            usable.append(device)
    problems = list(dict.fromkeys(problems))
    if not usable:
        raise NoDeviceError("; ".join(problems + [_NO_DRIVER] * (_NO_LINKER not in problems)))
    chosen = [
        device for i, device in enumerate(usable) if not wanted or _matches(device, i, wanted)
    ]
    if not chosen:
        listing = ", ".join(f"{i}: {device}" for i, device in enumerate(usable))
        raise NoDeviceError(f"no device matches {wanted!r}. This machine has {listing}")
    return chosen, problems


def _is_pocl_cpu(device: Found) -> bool:
    return bool(device.traits["platform"] == POCL and device.traits["type"] == "cpu")


def _matches(device: Found, number: int, wanted: str) -> bool:
    for word in filter(None, (word.strip().lower() for word in wanted.split(","))):
        if word.isdigit() or word in ("cpu", "gpu", "accelerator"):
            if word in (str(number), device.traits["type"]):
                return True
        elif word in str(device).lower().replace(POCL.lower(), f"pocl {POCL.lower()}"):
            return True
    return False


def _driver_files() -> list[Path]:
    """What the ICD loader would read, in its order."""
    chosen = os.environ.get("OCL_ICD_VENDORS")
    if chosen and not os.path.isdir(chosen):
        return [Path(chosen)]
    vendors = Path("etc/OpenCL/vendors")
    folders = [Path(chosen)] if chosen else [Path(sys.prefix) / vendors, Path("/") / vendors]
    pyopencl = importlib.util.find_spec("pyopencl")
    if pyopencl and pyopencl.origin:
        folders.append(Path(pyopencl.origin).parent / ".libs")
    files = [file for folder in folders for file in sorted(folder.glob("*.icd"))]
    return list({file.resolve(): file for file in files}.values())


def _probe(environments: list[dict[str, str]]) -> list[tuple[list[Found], str | None]]:
    """Runs them all at once, and leaves no process behind however it ends."""
    with contextlib.ExitStack() as stack:
        started = []
        for environment in environments:
            # Drivers print to stdout, and a helper that one starts could hold a pipe open.
            answer, errors = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(2))
            process = subprocess.Popen(
                [*bootstrap.command("probe"), str(answer.fileno()), str(os.getpid())],
                env={**os.environ, **environment},
                pass_fds=[answer.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=errors,
            )
            stack.callback(_end, process)
            started.append((environment, process, answer, errors))
        deadline = time.monotonic() + _PROBE_SECONDS
        return [_collect(deadline, *probe) for probe in started]


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):  # stuck inside the operating system
        process.wait(1)


def _collect(
    deadline: float,
    environment: dict[str, str],
    process: subprocess.Popen[bytes],
    answer: IO[bytes],
    errors: IO[bytes],
) -> tuple[list[Found], str | None]:
    driver = environment.get("OCL_ICD_VENDORS", "the default OpenCL loader")
    try:
        status = process.wait(deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        return [], f"{driver} did not list its devices in {_PROBE_SECONDS} s"
    answer.seek(0)
    listing = answer.read()
    if status or not listing:
        errors.seek(0)
        last_words = "".join(errors.read().decode(errors="replace").strip().splitlines()[-1:])
        return [], f"listing {driver} {describe_exit(status)}. {last_words}".strip()
    devices = [Found(environment, *entry) for entry in wire.unpack(listing)]
    return devices, None if devices else f"{driver} {_NO_DEVICE}"
