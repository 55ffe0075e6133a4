"""The `clspan` command, which also notes how long each kernel's first plan takes.

python timed_plans.py FILE run [OPTIONS] PROGRAM [ARGUMENT ...]

FILE gets a line of JSON for each kernel. `reading` is the seconds that its program has taken to
parse and to describe, shared or not with other kernels. `planning` is those of its first launch's
plan, less the waits for nodes to compile.
"""

from __future__ import annotations

import functools
import json
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from master import cli
from master.analysis.program import Analysis
from master.ops.user.launch import LaunchJob
from master.runtime.device import RemoteDevice

_reading: dict[Analysis, float] = defaultdict(float)
_planned: set[object] = set()
_builds: ContextVar[list[tuple[float, float]]] = ContextVar("those that this plan waits for")


def covered(spans: list[tuple[float, float]]) -> float:
    """For how long at least one of them lasts."""
    seconds, until = 0.0, -float("inf")
    for start, end in sorted(spans):
        seconds += max(end - max(start, until), 0)
        until = max(until, end)
    return seconds


def timed_reading(method: Callable[..., Any]) -> Callable[..., Any]:
    def read(analysis: Analysis, *arguments: Any) -> Any:
        started = time.perf_counter()
        found = method(analysis, *arguments)
        _reading[analysis] += time.perf_counter() - started
        return found

    return read


def timed_build(method: Callable[..., Any]) -> Callable[..., Any]:
    async def build(*arguments: Any) -> Any:
        started = time.perf_counter()
        try:
            return await method(*arguments)
        finally:
            _builds.get([]).append((started, time.perf_counter()))

    return build


def timed_plan(method: Callable[..., Any], note: Callable[[str], None]) -> Callable[..., Any]:
    async def plan(job: LaunchJob, *arguments: Any) -> Any:
        if (kernel := job._kernel) in _planned:
            return await method(job, *arguments)
        _planned.add(kernel)
        reading, builds = _reading[kernel.analysis], []
        token, started = _builds.set(builds), time.perf_counter()
        try:
            assignment = await method(job, *arguments)
        finally:
            _builds.reset(token)
        planning = time.perf_counter() - started - covered(builds)
        note(json.dumps({"name": kernel.name, "reading": reading, "planning": planning}))
        return assignment

    return plan


if __name__ == "__main__":
    with open(sys.argv.pop(1), "w") as file:
        Analysis.facts, Analysis.position = map(timed_reading, (Analysis.facts, Analysis.position))
        RemoteDevice.build = timed_build(RemoteDevice.build)
        LaunchJob.plan = timed_plan(LaunchJob.plan, functools.partial(print, file=file, flush=True))
        cli.main()
