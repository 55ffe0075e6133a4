"""What all benchmarks share: their settings, and their Markdown on standard output."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

# The checkout whose master and nodes are measured. It differs in a contender of an earlier commit.
TREE = Path(os.environ.get("BENCHMARK_TREE") or Path(__file__).resolve().parents[1])
sys.path[:0] = [str(TREE), str(Path(__file__).resolve().parents[1] / "tests")]

from services import Service  # noqa: E402

IS_TINY = bool(os.environ.get("TINY"))  # only to see that the benchmarks work
ROUNDS = int(os.environ.get("ROUNDS", "1" if IS_TINY else "5"))
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_SETTLE_SECONDS = 0.2

_open_table: list[str] = []  # its column names


def medians(*contenders: Callable[[], object]) -> list[float]:
    """Each one's median seconds, taking turns, after two runs that warm it up."""
    times: list[list[float]] = [[] for _ in contenders]
    for _ in range(ROUNDS + 2):
        for contender, own in zip(contenders, times):
            time.sleep(_SETTLE_SECONDS)
            started = time.perf_counter()
            contender()
            own.append(time.perf_counter() - started)
    return [statistics.median(own[2:]) for own in times]


def print_row(cells: dict[str, str]) -> None:
    """Starts a table first, unless the one before has the same columns."""
    if list(cells) != _open_table:
        _open_table[:] = cells
        print(f"\n| {' | '.join(cells)} |\n|{' --- |' * len(cells)}")
    print(f"| {' | '.join(cells.values())} |", flush=True)


def print_text(text: str) -> None:
    _open_table.clear()
    print(f"\n{text}", flush=True)


def judge(work: str, figure: float, target: str) -> None:
    """Says on standard error if a figure misses its target, a comparison such as ">= 0.9"."""
    relation, bound = target.split()
    if not (figure >= float(bound) if relation == ">=" else figure <= float(bound)):
        print(f"MISSED: {work}: {figure:.2f} should be {target}", file=sys.stderr, flush=True)


def report(work: str, ours: str, beside: str, figure: float, target: str) -> None:
    print_row({"work": work, "clspan": ours, "beside": beside, "figure": f"{figure:.2f}"})
    judge(work, figure, target)


@functools.cache
def machine() -> str:
    """The CPU, and the driver that a node chooses here."""
    from master import Cluster

    cpuinfo = Path("/proc/cpuinfo")
    facts = dict(
        re.findall(r"(?m)^(.+?)\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    )
    notes = [f"{name} {facts[name]}" for name in ("cpu family", "model") if name in facts]
    notes += [name for name in ("avx512f", "avx2") if name in facts.get("flags", "").split()][:1]
    cpu = f"{facts.get('model name', platform.machine())} ({', '.join(notes)})".removesuffix(" ()")
    with Cluster.local() as cluster:
        drivers = "; ".join(f"{x.platform} {x.driver} (`{x.model}`)" for x in cluster.devices)
    return f"{CORES} cores of {cpu}, with Python {platform.python_version()} and {drivers}"


@contextlib.contextmanager
def private_settings() -> Iterator[None]:
    """Keeps this process and its children to loopback, with a key of their own."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(CLSPAN_INTERFACES="127.0.0.1", CLSPAN_KEY=f"{folder}/cluster.pem")
        yield


@contextlib.contextmanager
def services(count: int, *options: Any) -> Iterator[list[str]]:
    """Starts services on loopback, and gives their addresses."""
    with contextlib.ExitStack() as stack:
        script = TREE / "node/service.py"
        started = [stack.enter_context(Service(*options, script=script)) for _ in range(count)]
        yield [service.address for service in started]
