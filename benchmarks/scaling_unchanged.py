"""The plain OpenCL samples under `clspan run` on eight emulated nodes, beside the lab's bound."""

from __future__ import annotations

import os
import re
import statistics
import sys
import time
from collections.abc import Sequence
from typing import Any

from lab import Lab, duty_for
from measure import IS_TINY, TREE, judge, print_row, services
from scaling import GFLOPS, bound
from unchanged import clspan_run, compiled

NODES = 2 if IS_TINY else 8
ROUNDS = int(os.environ.get("ROUNDS", "1" if IS_TINY else "2"))  # each takes over half a minute
_REFERENCE_DUTY = 0.5  # below full duty a node counts CPU time, as the lab's nodes do


def unsplit(command: Sequence[Any], warm_up: Sequence[Any]) -> tuple[str, float, int, int]:
    """On one node: the output, a core's seconds in the kernels, and the bytes sent and received."""
    with services(1, "--threads", 1, "--duty", _REFERENCE_DUTY) as (address,):  # noqa: SIM117
        with clspan_run("--nodes", address) as alone:
            alone.run(*warm_up)
            printed, _ = alone.run(*command)
            seconds, sent, received = (
                sum(kernel[name] for kernel in alone.kernels())
                for name in ("kernel_seconds", "bytes_sent", "bytes_received")
            )
    return printed, seconds * _REFERENCE_DUTY, sent, received


def efficiency(work: str, command: Sequence[Any], warm_up: Sequence[Any]) -> None:
    """Each sample prints a checksum, and on standard error the time of its launches and reads."""
    expected, core_seconds, sent, received = unsplit(command, warm_up)
    times = []
    with Lab(NODES, "1gbit", gflops=GFLOPS) as lab, lab.as_master():
        least, origin = bound(lab, core_seconds / (NODES * duty_for(GFLOPS)), sent, received)
        with clspan_run("--min-nodes", NODES, prefix=lab.master.machine.prefix) as cluster:
            cluster.run(*warm_up)
            for _ in range(ROUNDS):
                started = time.perf_counter()
                printed, errors = cluster.run(*command)
                assert printed == expected, f"{printed} is not {expected}"
                own = float(re.search(r"(?m)^([\d.]+) seconds", errors)[1])
                times.append((time.perf_counter() - started, own))
            used = {device for kernel in cluster.kernels() for device in kernel["work"]}
    whole, own = map(statistics.median, zip(*times))
    title = f"emulated: {work}, {len(used)} of {NODES} nodes, 1gbit"
    cells = {"work": title, "beside": origin, "the whole command": f"{whole:.1f} s"}
    cells |= {"efficiency": f"{least / whole:.2f}", "by its own clock": f"{own:.1f} s"}
    print_row({**cells, "efficiency by that": f"{least / own:.2f}"})
    judge(title, least / whole, ">= 0.85")


def c_sample() -> None:
    side, charges, planes = (128, 256, 1) if IS_TINY else (512, 4096, 4)
    with compiled(TREE / "samples/opencl_potential.c") as program:
        work = f"opencl_potential.c, {planes} planes of {side}², {charges} charges"
        efficiency(work, [program, side, charges, planes], [program, side, 64, 2])


def pyopencl_sample() -> None:
    bodies, steps = (512, 1) if IS_TINY else (32768, 4)
    command = [sys.executable, TREE / "samples/opencl_nbody.py", bodies]
    efficiency(f"opencl_nbody.py, {bodies} bodies, {steps} steps", [*command, steps], [*command, 1])
