"""How long a new master takes over the first launch of each kernel of real programs."""

from __future__ import annotations

import json
import statistics
import tempfile
import unittest
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import programs
from measure import IS_TINY, ROUNDS, judge, print_row, services
from programs import Program
from unchanged import clspan_run

from proof.packages import ProofError, from_debian, library_path

SERVICES = 4
TIMED_PLANS = Path(__file__).with_name("timed_plans.py")


def timed(command: Sequence[Any], addresses: list[str]) -> dict[str, tuple[float, float]]:
    """Seconds of reading and of planning in one run. Of kernels with one name, the slowest's."""
    options = "--nodes", ",".join(addresses), "--min-nodes", len(addresses), "--split", "always"
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "plans")
        with clspan_run(*options, script=[TIMED_PLANS, file]) as cluster:
            cluster.run(*command)
            launched = {kernel["name"] for kernel in cluster.kernels()}
        plans = list(map(json.loads, file.read_text().splitlines()))
    found: dict[str, tuple[float, float]] = {}
    for plan in plans:
        seconds = plan["reading"], plan["planning"]
        found[plan["name"]] = max(found.get(plan["name"], seconds), seconds, key=sum)
    assert found.keys() == launched, (found, launched)
    return found


def first_plans(title: str, command: Sequence[Any]) -> None:
    times = defaultdict(list)
    with services(SERVICES, "--threads", 1) as addresses:
        timed(command, addresses)  # so that the nodes' compilers do not take the master's core
        for _ in range(ROUNDS):
            for name, seconds in timed(command, addresses).items():
                times[name].append(seconds)
    for name, runs in times.items():
        reading, planning = map(statistics.median, zip(*runs))
        both = statistics.median(map(sum, runs))
        cells = {"program": title, "kernel": f"`{name}`", "reading": f"{reading:.3f} s"}
        print_row({**cells, "planning": f"{planning:.3f} s", "first plan": f"{both:.3f} s"})
        judge(f"the first plan of {name}", both, "<= 0.5")


def of_program(program: Program) -> None:
    first_plans(program.title, program.command)


def conjugate_gradients() -> None:
    of_program(programs.conjugate_gradients(1))


def photons() -> None:
    of_program(programs.photons())


def cylinders() -> None:
    of_program(programs.cylinders())


def non_local_means() -> None:
    of_program(programs.non_local_means())


def ffmpeg_filters() -> None:
    try:
        tree = from_debian("ffmpeg", None)
    except ProofError as error:
        raise unittest.SkipTest(f"ffmpeg cannot be had: {error}") from None
    size = "128x96" if IS_TINY else "1280x720"
    ffmpeg = ["env", f"LD_LIBRARY_PATH={library_path(tree)}", tree / "usr/bin/ffmpeg", "-nostdin"]
    ffmpeg += ["-init_hw_device", "opencl=device:0.0", "-filter_hw_device", "device"]
    ffmpeg += ["-f", "lavfi", "-i", f"testsrc2=size={size}", "-frames:v", 1]
    # nlmeans repeats its launches for each offset in its search, so a small one is enough.
    for name in "nlmeans_opencl=r=5", "unsharp_opencl":
        filters = f"format=yuv420p,hwupload,{name},hwdownload,format=yuv420p"
        first_plans(f"ffmpeg's {name}, {size}", [*ffmpeg, "-vf", filters, "-f", "null", "-"])
