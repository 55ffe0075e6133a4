"""Times clspan and a peer in turns, so that both meet the same noise."""

from __future__ import annotations

import contextlib
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from services import Service

ROUNDS = int(os.environ.get("ROUNDS", "11"))
# OpenBLAS's threads spin for a while after a product, which would slow whoever runs next.
_SETTLE_SECONDS = 0.2


def medians(*contenders: Callable[[], object], settle: float = _SETTLE_SECONDS) -> list[float]:
    """Each one's median seconds, after two runs that warm it up."""
    times: list[list[float]] = [[] for _ in contenders]
    for _ in range(ROUNDS + 2):
        for contender, own in zip(contenders, times):
            time.sleep(settle)
            started = time.perf_counter()
            contender()
            own.append(time.perf_counter() - started)
    return [statistics.median(own[2:]) for own in times]


def report(work: str, ours: str, peer: str, figure: float, target: str) -> None:
    """`target` is a comparison such as ">= 0.9"."""
    relation, bound = target.split()
    met = figure >= float(bound) if relation == ">=" else figure <= float(bound)
    print(f"| {work} | {ours} | {peer} | {figure:.2f} | {target}{'' if met else ', MISSED'} |")
    sys.stdout.flush()


@contextlib.contextmanager
def services(count: int, *options: Any) -> Iterator[list[str]]:
    """Starts services on loopback, and gives their addresses."""
    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(Service(*options)) for _ in range(count)]
        yield [service.address for service in started]
