"""Sums a program's launches by kernel name, for `clspan run --report` and `--report-json`."""

from __future__ import annotations

from collections import Counter
from typing import Any

from ..plan.costs import NOT_WORTHWHILE
from ..plan.slowness import BRIEF_SECONDS, MOST_TURNS, Cause, Fault
from ..runtime.report import FLOAT_SUMS, as_shares, describe_causes
from ..runtime.tally import Tally

# Reasons may quote indices, so that every launch could bring a new one.
_MOST_REASONS = 4


class KernelTotals:
    """What all launches of the kernels with one name have done."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.launches = self.split_launches = self.retries = self.duplicates = 0
        self.bytes_sent = self.bytes_received = self.bytes_between_nodes = 0
        self.kernel_seconds = self.transfer_seconds = 0.0
        self.work_items: dict[str, float] = {}
        self._why_whole: Counter[str] = Counter()  # with the number of launches
        self._left_out: dict[str, str] = {}  # each device's latest reason
        self._arithmetics: set[tuple[str, str, str]] = set()
        self._sums_floats = False
        self._latest: Tally | None = None  # unless it has been judged
        self._judged = 0  # stretches of launches
        self._causes: dict[tuple[Fault, str], tuple[Cause, int]] = {}  # and in how many stretches

    def add(self, tally: Tally) -> None:
        """Counts a launch that has ended."""
        traffic, work = tally.traffic, tally.work
        self.launches += 1
        self.split_launches += len(work) > 1
        self.retries += tally.retries
        self.duplicates += tally.duplicates
        self.kernel_seconds += tally.kernel_seconds
        self.bytes_sent += traffic.sent
        self.bytes_received += traffic.received
        self.bytes_between_nodes += traffic.between_nodes
        if traffic.sent or traffic.received or traffic.between_nodes:
            self.transfer_seconds += _transfer_seconds(tally)
        for device, items in work.items():
            self.work_items[device] = self.work_items.get(device, 0) + items
        reason = tally.why_whole
        if reason and (reason in self._why_whole or len(self._why_whole) < _MOST_REASONS):
            self._why_whole[reason] += 1
        for device, why in tally.left_out.items():
            if device not in work and why != reason:
                self._left_out[device] = why
        self._arithmetics |= tally.arithmetics
        self._sums_floats |= tally.sums_floats
        self._latest = tally
        if self.launches % MOST_TURNS == 0:
            self._judge_latest()

    def slowness(self) -> list[str]:
        """Names what held up the loops of at least half of its launches."""
        self._judge_latest()
        usual = (cause for cause, count in self._causes.values() if 2 * count >= self._judged)
        return describe_causes(usual)

    @property
    def work(self) -> dict[str, float]:
        """Each device's share of the work-items. They add up to 1."""
        return as_shares({device: items for device, items in self.work_items.items() if items})

    def as_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "launches": self.launches,
            "kernel_seconds": self.kernel_seconds,
            "work": self.work,
            "why_whole": "; ".join(self._why_whole) or None,
            "why_slow": "; ".join(self.slowness()) or None,
            "bytes_sent": self.bytes_sent,
            "bytes_received": self.bytes_received,
            "bytes_between_nodes": self.bytes_between_nodes,
        }

    def remarks(self) -> list[str]:
        """A line for each thing that limited or disturbed the kernel."""
        lines = [f"not split{self._in(count)}: {why}" for why, count in self._why_whole.items()]
        devices_by_reason: dict[str, list[str]] = {}
        for device, why in sorted(self._left_out.items()):
            devices_by_reason.setdefault(why, []).append(device)
        for why, devices in devices_by_reason.items():
            when = "" if self.work_items.keys().isdisjoint(devices) else " at times"
            lines.append(f"{', '.join(devices)} left out{when}: {why}")
        each = self.kernel_seconds / self.launches
        could_gain = self.split_launches or NOT_WORTHWHILE in devices_by_reason
        if could_gain and 0 < each < BRIEF_SECONDS:
            lines.append(f"too brief to gain from more devices: {1000 * each:.2g} ms a launch")
        if self.transfer_seconds > self.kernel_seconds:
            lines.append(
                f"transfers took longer than computing: {self.transfer_seconds:.3g} s "
                f"against {self.kernel_seconds:.3g} s"
            )
        if self.retries:
            lines.append(f"retries: {self.retries}")
        if self.duplicates:
            lines.append(f"tasks duplicated for late devices: {self.duplicates}")
        if len(self._arithmetics) > 1:
            lines.append("mixed unlike devices, which may round differently")
        if self._sums_floats:
            lines.append(FLOAT_SUMS)
        return lines + [f"slow: {each}" for each in self.slowness()]

    def _judge_latest(self) -> None:
        tally, self._latest = self._latest, None
        if tally:
            self._judged += 1
            for cause in (each for each in tally.slowness() if each.label == self.name):
                _, count = self._causes.get(key := (cause.fault, cause.name), (cause, 0))
                self._causes[key] = cause, count + 1

    def _in(self, count: int) -> str:
        return "" if count == self.launches else f" in {count} of {self.launches} launches"


class KernelReport:
    """The totals of each kernel name. Its memory does not grow with the number of launches."""

    def __init__(self) -> None:
        self._kernels: dict[str, KernelTotals] = {}

    def add(self, name: str, tally: Tally) -> None:
        """Counts a launch that has ended. It suits a `Server`'s `on_launch`."""
        if name not in self._kernels:
            self._kernels[name] = KernelTotals(name)
        self._kernels[name].add(tally)

    @property
    def kernels(self) -> list[KernelTotals]:
        """In the order of their first launches."""
        return list(self._kernels.values())

    def as_json(self) -> dict[str, Any]:
        return {"kernels": [kernel.as_json() for kernel in self.kernels]}


def _transfer_seconds(tally: Tally) -> float:
    """For how long some device was sending or receiving."""
    moves = sorted((e.start, e.end) for e in tally.traffic.events if e.kind != "compute")
    seconds, counted_until = 0.0, -float("inf")
    for start, end in moves:
        seconds += max(end - max(start, counted_until), 0)
        counted_until = max(counted_until, end)
    return seconds
