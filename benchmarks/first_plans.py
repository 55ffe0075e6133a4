"""How long a new master takes over the first launch of each kernel of real programs."""

from __future__ import annotations

import json
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

import programs
from measure import ROUNDS, judge, print_row, services
from programs import Program
from unchanged import clspan_run

SERVICES = 4
TIMED_PLANS = Path(__file__).with_name("timed_plans.py")


def timed(program: Program, addresses: list[str]) -> dict[str, tuple[float, float]]:
    """Seconds of reading and of planning in one run. Of kernels with one name, the slowest's."""
    options = "--nodes", ",".join(addresses), "--min-nodes", len(addresses), "--split", "always"
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "plans")
        with clspan_run(*options, script=[TIMED_PLANS, file]) as cluster:
            cluster.run(*program.command)
            launched = {kernel["name"] for kernel in cluster.kernels()}
        plans = list(map(json.loads, file.read_text().splitlines()))
    found: dict[str, tuple[float, float]] = {}
    for plan in plans:
        seconds = plan["reading"], plan["planning"]
        found[plan["name"]] = max(found.get(plan["name"], seconds), seconds, key=sum)
    assert found.keys() == launched, (found, launched)
    return found


def first_plans(program: Program) -> None:
    times = defaultdict(list)
    with services(SERVICES, "--threads", 1) as addresses:
        timed(program, addresses)  # so that the nodes' compilers do not take the master's core
        for _ in range(ROUNDS):
            for name, seconds in timed(program, addresses).items():
                times[name].append(seconds)
    for name, runs in times.items():
        reading, planning = map(statistics.median, zip(*runs))
        both = statistics.median(map(sum, runs))
        cells = {"program": program.title, "kernel": f"`{name}`", "reading": f"{reading:.3f} s"}
        print_row({**cells, "planning": f"{planning:.3f} s", "first plan": f"{both:.3f} s"})
        judge(f"the first plan of {name}", both, "<= 0.5")


def conjugate_gradients() -> None:
    first_plans(programs.conjugate_gradients(1))


def photons() -> None:
    first_plans(programs.photons())


def cylinders() -> None:
    first_plans(programs.cylinders())


def non_local_means() -> None:
    first_plans(programs.non_local_means())
