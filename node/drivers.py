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

from . import bootstrap, grants, replaced, signals, wire
from .problems import DRIVER_FIX, LINKER_FIX, Duplicate, Problem

POCL = "Portable Computing Language"
RUSTICL = "rusticl"
CLSPAN = "clspan"  # the driver of `clspan run`, through which a node would serve its own master
FPGA_EMULATOR = "Intel(R) FPGA Emulation Platform for OpenCL(TM)"
_PROBE_SECONDS = 30
# A slow or busy machine gets longer, for as long as the probe goes on computing.
_EXTRA_SECONDS, _IDLE_SECONDS = 150, 5
_NO_DEVICE = "has no usable device"
_ASK_FOR_GPUS = "ask for GPUs with Slurm's --gres=gpu:N or HTCondor's request_gpus"
_NO_LINKER = Problem(
    "PoCL needs the system linker, ld, and the C libraries that it links with", LINKER_FIX
)
# pip's NumPy on 32-bit Raspberry Pi OS does not bring it along.
_OPENBLAS_FIX = "run: sudo apt install libopenblas0-pthread"


class NoDeviceError(Exception):
    """This machine has nothing to compute on. Each argument is one of the reasons."""

    def __str__(self) -> str:
        return "; ".join(self.args)


class Found(NamedTuple):
    """A device, and how a worker opens it."""

    environment: dict[str, str]
    platform: int
    device: int
    traits: dict[str, Any]
    is_host_cpu: bool = False  # it computes on this machine's processor
    number: int = 0  # for --devices

    def __str__(self) -> str:
        return "{model} ({type}; {platform} {driver})".format(**self.traits)


def usable_cores() -> int:
    return grants.cores()


def describe_exit(status: int) -> str:
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


def find_devices(threads: int, wanted: str | None) -> tuple[list[Found], list[Problem]]:
    """The usable devices that match `wanted`, and why other drivers and devices are left out."""
    replaced.restore(os.environ)  # for this process's workers too
    listed, problems = _list_devices(threads)
    granted = _granted(listed)
    if len(granted) < len(listed):
        withheld = ", ".join(str(device) for device in listed if device not in granted)
        problems.append(Problem(f"this job was not granted {withheld}", _ASK_FOR_GPUS))
    usable = []
    for device in _numbered(granted):
        if device.traits.get("defect") and not device.traits["native_vector_width"]:
            kind = Duplicate if any(map(_is_sound_cpu, granted)) else Problem
            problems.append(kind.parse(device.traits["defect"]))
        else:
            usable.append(device)
    if not usable:
        if not any(any(word in each for word in ("apt install", "--gres")) for each in problems):
            problems.append(Problem("no OpenCL device was found", DRIVER_FIX))
        raise NoDeviceError(*problems)
    chosen = [device for device in usable if not wanted or _matches(device, wanted)]
    if not chosen:
        listing = ", ".join(f"{device.number}: {device}" for device in usable)
        cause = f"no device matches {wanted!r}. This machine has {listing}"
        if grants.gpus() == []:
            raise NoDeviceError(Problem(f"{cause}. This job has no GPU", _ASK_FOR_GPUS), *problems)
        raise NoDeviceError(Problem(cause), *problems)
    cpus = [device for device in chosen if device.is_host_cpu]
    best, *others = sorted(cpus, key=lambda cpu: _preference(cpu, wanted)) or [chosen[0]]
    for other in others:
        chosen.remove(other)
        cause = f"device {other.number}, {other}: device {best.number} is the same CPU"
        problems.append(Duplicate(cause))
    return chosen, problems


def _list_devices(threads: int) -> tuple[list[Found], list[Problem]]:
    base = _driver_settings(threads)
    probes = _probe([{**base, "OCL_ICD_VENDORS": str(file)} for file in _driver_files()])
    if all(problem and _NO_DEVICE in problem for _, problem in probes):
        # Some loaders, such as macOS's, cannot be pointed at one file.
        probes += [
            (devices, problem)
            for devices, problem in _probe([base])
            if not (probes and problem and _NO_DEVICE in problem)  # it would say the same again
        ]
    # Two files can name one driver, and some loaders list every driver whatever they are told.
    listings: dict[tuple[Any, ...], list[Found]] = {}
    for devices, _ in probes:
        names = tuple((str(device), device.traits.get("defect")) for device in devices)
        listings.setdefault(names, devices)
    problems = [problem for _, problem in probes if problem]
    listed = [device for devices in listings.values() for device in devices]
    if any(map(_is_pocl_cpu, listed)) and not shutil.which("ld"):
        problems.append(_NO_LINKER)
        listed = [device for device in listed if not _is_pocl_cpu(device)]
    return listed, list(dict.fromkeys(problems))


def _numbered(devices: list[Found]) -> list[Found]:
    """Numbers them in order, but the CPUs of any further PoCLs come last.

    So a newer PoCL takes over the old one's number, and no other device's number changes.
    """
    pocls = [device for device in devices if _is_pocl_cpu(device)]
    best_first = sorted(pocls, key=lambda cpu: _preference(cpu, None))
    in_order = [
        best_first[0] if device in pocls else device
        for device in devices
        if device not in pocls[1:]
    ]
    return [each._replace(number=number) for number, each in enumerate(in_order + best_first[1:])]


def _preference(cpu: Found, wanted: str | None) -> tuple[bool, ...]:
    """Sorts the drivers of one CPU, best first."""
    platform = cpu.traits["platform"]
    return (
        # "intel" means Intel's driver, though every driver gives the processor that name.
        not any(word in platform.lower() for word in _words(wanted or "") if not word.isdigit()),
        bool(cpu.traits.get("defect")) and not cpu.traits["native_vector_width"],
        bool(cpu.traits.get("defect")),
        platform != POCL,  # the only one that keeps to --threads
        platform in (RUSTICL, FPGA_EMULATOR),  # not made for computing on a CPU
    )


def _driver_settings(threads: int) -> dict[str, str]:
    # pyopencl's cache would hide build errors on some drivers, and keep a miscompiled binary.
    settings = {"POCL_MAX_PTHREAD_COUNT": str(threads), "PYOPENCL_NO_CACHE": "1"}
    # Unpinned, PoCL's threads often wake on one core, and a short kernel takes twice as long.
    # It pins thread i to core i, which is right only if those cores are ours.
    cores = grants.affinity()
    if not (set(range(threads)) <= cores and usable_cores() == len(cores)):
        settings["POCL_AFFINITY"] = "0"
    elif threads == os.cpu_count() and "POCL_AFFINITY" not in os.environ:
        settings["POCL_AFFINITY"] = "1"
    visible = _words(os.environ.get("ROCR_VISIBLE_DEVICES", ""))
    ordinals = _words(os.environ.get("GPU_DEVICE_ORDINAL", ""))
    if grants.in_job() and visible and set(visible) <= set(ordinals):
        # Slurm sets both to one list. ROCm counts the second within what the first left, and would
        # lose GPUs. Emptying the second is no cure: ROCm then lists no GPU at all.
        settings["GPU_DEVICE_ORDINAL"] = ",".join(map(str, range(len(visible))))
    if grants.in_job() and os.environ.get("CUDA_VISIBLE_DEVICES", "").startswith("CUDA"):
        # HTCondor can pass on its own names, such as CUDA0, which the driver does not know.
        settings["CUDA_VISIBLE_DEVICES"] = ",".join(grants.gpus() or [])
    return settings


def _granted(devices: list[Found]) -> list[Found]:
    """Leaves out the GPUs that a batch job was not given."""
    names = grants.gpus()
    if names is None:
        return devices
    gpus = [device for device in devices if device.traits["type"] == "gpu"]
    # Where a driver has applied the grant, any other GPU is one that the scheduler does not count.
    ours = [gpu for gpu in gpus if names and _driver_applies_grant(gpu)]
    if not ours:
        for platform in {gpu.traits["platform"] for gpu in gpus}:
            listed = [gpu for gpu in gpus if gpu.traits["platform"] == platform]
            if len(listed) > len(names):  # else the job's cgroup has hidden the others
                listed = [gpu for number, gpu in enumerate(listed) if str(number) in names]
            ours += listed
    return [device for device in devices if device in ours or device not in gpus]


def _driver_applies_grant(gpu: Found) -> bool:
    """Such a driver has renumbered what is left, so the grant must not be applied again."""
    platform, model = gpu.traits["platform"], gpu.traits["model"]
    if platform == "AMD Accelerated Parallel Processing":
        return any(map(os.environ.get, ("ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")))
    uses_cuda = platform == "NVIDIA CUDA" or (
        platform == POCL and any(word in model for word in ("NVIDIA", "Tesla", "Quadro"))
    )
    return uses_cuda and "CUDA_VISIBLE_DEVICES" in os.environ


def _is_pocl_cpu(device: Found) -> bool:
    return device.is_host_cpu and device.traits["platform"] == POCL


def _is_sound_cpu(device: Found) -> bool:
    return device.is_host_cpu and not device.traits.get("defect")


def _words(text: str) -> list[str]:
    return [word.strip().lower() for word in text.split(",") if word.strip()]


def _matches(device: Found, wanted: str) -> bool:
    for word in _words(wanted):
        if word.isdigit() or word in ("cpu", "gpu", "accelerator"):
            if word in (str(device.number), device.traits["type"]):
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
    return list({file.resolve(): file for file in files if file.stem != CLSPAN}.values())


def _probe(environments: list[dict[str, str]]) -> list[tuple[list[Found], Problem | None]]:
    """Runs them all at once, and leaves no process behind however it ends."""
    with contextlib.ExitStack() as stack:
        started = []
        for environment in environments:
            # Drivers print to stdout, and a helper that one starts could hold a pipe open.
            answer, errors = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(2))
            # PoCL's test build can fail in a cache that another process uses.
            cache = stack.enter_context(tempfile.TemporaryDirectory(prefix="clspan-probe-"))
            driver = environment.get("OCL_ICD_VENDORS", "")
            process = subprocess.Popen(
                [*bootstrap.command("probe"), str(answer.fileno()), str(os.getpid()), driver],
                env={**os.environ, **environment, "POCL_CACHE_DIR": cache},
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


def _wait(process: subprocess.Popen[bytes], deadline: float) -> int | None:
    """The exit status, or None if it takes too long."""
    seconds, used = deadline - time.monotonic(), None
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return signals.wait(process, seconds)
        seconds, used_before, used = _IDLE_SECONDS, used, _cpu_ticks(process.pid)
        if used == used_before or time.monotonic() > deadline + _EXTRA_SECONDS:
            return None


def _cpu_ticks(pid: int) -> int | None:
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:  # not Linux
        return None
    return sum(map(int, fields[11:13]))


def _collect(
    deadline: float,
    environment: dict[str, str],
    process: subprocess.Popen[bytes],
    answer: IO[bytes],
    errors: IO[bytes],
) -> tuple[list[Found], Problem | None]:
    driver = environment.get("OCL_ICD_VENDORS", "the default OpenCL loader")
    if (status := _wait(process, deadline)) is None:
        return [], Problem(f"{driver} did not list its devices in {_PROBE_SECONDS} s")
    answer.seek(0)
    listing = answer.read()
    if status or not listing:
        errors.seek(0)
        output = errors.read().decode(errors="replace").strip()
        last_words = "".join(output.splitlines()[-1:])
        cause = f"listing {driver} {describe_exit(status)}. {last_words}".strip(". ")
        return [], Problem(cause, _OPENBLAS_FIX if "libopenblas.so.0" in output else None)
    entries, why_none = wire.unpack(listing)
    if why_none:
        return [], Problem(f"{driver} {_NO_DEVICE}: {why_none[0]}", why_none[1])
    return [Found(environment, **entry) for entry in entries], None
