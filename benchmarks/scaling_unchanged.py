"""Unchanged OpenCL programs under `clspan run` on emulated nodes, beside the lab's bound."""

from __future__ import annotations

import os
import statistics
import time

import programs
from lab import Lab, duty_for
from measure import IS_TINY, TREE, judge, print_row, services
from programs import Outcome, Program
from scaling import GFLOPS, bound
from unchanged import clspan_run, compiled

NODES, CG_NODES = (2, 2) if IS_TINY else (8, 4)
ROUNDS = int(os.environ.get("ROUNDS", "1" if IS_TINY else "2"))  # each takes over half a minute
_REFERENCE_DUTY = 0.5  # below full duty a node counts CPU time, as the lab's nodes do


def unsplit(program: Program) -> tuple[Outcome, float, int, int]:
    """On one node: the result, a core's seconds in the kernels, and the bytes sent and received."""
    with services(1, "--threads", 1, "--duty", _REFERENCE_DUTY) as (address,):  # noqa: SIM117
        with clspan_run("--nodes", address) as alone:
            alone.run(*program.warm_up)
            outcome = program.run(alone)
            seconds, sent, received = (
                sum(kernel[name] for kernel in alone.kernels())
                for name in ("kernel_seconds", "bytes_sent", "bytes_received")
            )
    return outcome, seconds * _REFERENCE_DUTY, sent, received


def efficiency(program: Program, nodes: int = NODES, target: str = ">= 0.85") -> None:
    expected = program.on_the_plain_driver()
    outcome, core_seconds, sent, received = unsplit(program)
    outcome.check(expected)
    times = []
    with Lab(nodes, "1gbit", gflops=GFLOPS) as lab, lab.as_master():
        least, origin = bound(lab, core_seconds / (nodes * duty_for(GFLOPS)), sent, received)
        with clspan_run("--min-nodes", nodes, prefix=lab.master.machine.prefix) as cluster:
            cluster.run(*program.warm_up)
            for _ in range(ROUNDS):
                started = time.perf_counter()
                outcome = program.run(cluster)
                seconds = time.perf_counter() - started
                computing = sum(kernel["kernel_seconds"] for kernel in cluster.kernels())
                times.append((seconds, outcome.seconds, computing))
                outcome.check(expected)
            used = {device for kernel in cluster.kernels() for device in kernel["work"]}
    whole, own, computing = map(statistics.median, zip(*times))
    title = f"emulated: {program.title}, {len(used)} of {nodes} nodes, 1gbit"
    cells = {"work": title, "beside": origin, "the whole command": f"{whole:.1f} s"}
    cells |= {"efficiency": f"{least / whole:.2f}", "by its own clock": f"{own:.1f} s"}
    cells |= {"efficiency by that": f"{least / own:.2f}"}
    # Unlike the bound, this comes from the same run, so a change in the host's speed cancels out.
    print_row({**cells, "share in kernels": f"{computing / whole:.2f}"})
    judge(title, least / whole, target)


def c_sample() -> None:
    side, charges, planes = (128, 256, 1) if IS_TINY else (512, 4096, 4)
    with compiled(TREE / "samples/opencl_potential.c") as file:
        title = f"opencl_potential.c, {planes} planes of {side}², {charges} charges"
        efficiency(Program(title, [file, side, charges, planes], [file, side, 64, 2]))


def pyopencl_sample() -> None:
    efficiency(programs.nbody())


def conjugate_gradients() -> None:
    efficiency(programs.conjugate_gradients(2 if IS_TINY else 100), CG_NODES, ">= 0.75")


def photons() -> None:
    efficiency(programs.photons())


def cylinders() -> None:
    efficiency(programs.cylinders())


def non_local_means() -> None:
    efficiency(programs.non_local_means())
