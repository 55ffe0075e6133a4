"""Measured speeds and amounts, which are smoothed and in time forgotten."""

from __future__ import annotations

from collections import deque

# What was left out for being slow is never measured again, so after this it gets another chance.
_STALE_SECONDS = 120.0
_REPEATS = 3


class Rate:
    """Times are the caller's, in seconds on any one clock."""

    def __init__(self) -> None:
        self.value = 0.0  # until measured
        self._at = 0.0

    def observe(self, value: float, weight: float, now: float, prior: float = 0) -> None:
        """Moves the rate towards `value`: all the way if `weight` is 1, or nothing is known."""
        self.value = self.current(prior or value, now) ** (1 - weight) * value**weight
        self._at = now

    def current(self, otherwise: float, now: float) -> float:
        """The rate, if it was measured lately."""
        return self.value if self.value and now - self._at < _STALE_SECONDS else otherwise


class KernelRate(Rate):
    """A device's work-items a second in a user's kernel, with the totals that are not used yet."""

    work = seconds = 0.0

    def add(self, work: float, seconds: float, now: float) -> None:
        """Takes in one launch, or the sums of many."""
        seconds = max(seconds, 1e-6)
        self.observe(work / seconds, 0.75, now)  # arguments change it quickly
        self.work, self.seconds = self.work + work, self.seconds + seconds

    def clear_totals(self) -> None:
        self.work = self.seconds = 0.0


class Recurring:
    """The part of an amount that comes every time: the least of the latest few."""

    def __init__(self) -> None:
        self._amounts: deque[float] = deque([0.0] * _REPEATS, _REPEATS)
        self._at = 0.0

    def observe(self, amount: float, now: float) -> None:
        self._amounts.append(amount)
        self._at = now

    def current(self, now: float) -> float:
        return min(self._amounts) if now - self._at < _STALE_SECONDS else 0
