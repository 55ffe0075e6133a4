"""Times clspan and a peer at its best, in turns, so that both meet the same noise."""

from __future__ import annotations

import contextlib
import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from contender import Setup, contender, earlier
from measure import CORES, ROUNDS, judge, print_row

THREADS = sorted({CORES, max(CORES // 2, 1), 1}, reverse=True)
AGAINST = os.environ.get("AGAINST")  # a commit, whose clspan then takes every peer's place
NOTES: dict[str, None] = {}  # sentences to print below the present benchmark's table
_NO_SLOWER = ">= 0.9"  # a ratio varies by about a tenth


class Outcome(NamedTuple):
    """Each pair is clspan's and then the peer's."""

    warm: list[float]  # median seconds
    cold: list[float] | None  # seconds, if this was the processes' first work
    results: list[Any]
    best: str  # the peer's configuration

    @property
    def ratio(self) -> float:
        """clspan's speed over the peer's."""
        return self.warm[1] / self.warm[0]

    def show(self, work: str, warm: Callable[[float], str], target: str = "", **more: str) -> None:
        """`warm` writes a warm time, or the rate that it stands for."""
        cold = [f"{each:.2f} s" for each in self.cold] if self.cold else ["", ""]
        cells = {"work": work, "clspan": warm(self.warm[0]), "peer": warm(self.warm[1])}
        cells |= {"ratio": f"{self.ratio:.2f}", "clspan, cold": cold[0], "peer, cold": cold[1]}
        print_row({**cells, **({"peer's best": self.best} if self.best else {}), **more})
        if target or AGAINST:
            judge(work, self.ratio, _NO_SLOWER if AGAINST else target)


class Comparison:
    def __init__(
        self, sides: Sequence[Callable[..., Any]], packages: Sequence[str], threads: Sequence[int]
    ) -> None:
        self._sides, self._packages, self._threads = sides, packages, threads
        self._is_cold = True

    def measure(self, ours: Setup, peer: Setup, *inputs: Any, rounds: int = ROUNDS) -> Outcome:
        sides, threads = self._sides, self._threads
        if AGAINST:
            peer, threads = ours, threads[:1]
        first = [
            side("begin", setup, inputs, threads[0]) for side, setup in zip(sides, [ours, peer])
        ]
        sides[0]("choose", threads[:1])
        name, count = sides[1]("choose", threads)
        turns = [[side("turn") for side in sides] for _ in range(rounds)]
        if AGAINST:
            NOTES[f"The peer is clspan at commit {AGAINST}."] = None
        elif versions := sides[1]("versions", self._packages):
            NOTES[f"The peer has {versions}."] = None
        NOTES[f"Warm figures are medians of {rounds}."] = None
        counted = f"{count} thread{'s' * (count > 1)}" if threads is THREADS else ""
        cold, self._is_cold = first if self._is_cold else None, False
        warm, results = (
            list(map(statistics.median, zip(*turns))),
            [side("result") for side in sides],
        )
        return Outcome(warm, cold, results, ", ".join(filter(None, [name, counted])))


@contextlib.contextmanager
def comparison(
    *packages: str, threads: Sequence[int] = THREADS, **settings: str
) -> Iterator[Comparison]:
    """Starts the two processes. `packages` are the peer's, and `settings` its environment."""
    other = earlier(AGAINST) if AGAINST else contender(True, **settings)
    with contender(False) as ours, other as peer:
        yield Comparison([ours, peer], packages, threads)
