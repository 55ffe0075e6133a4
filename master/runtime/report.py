"""The reports that users get: a `Plan` before a launch, and a `Run` after it.

They print as plain text. HTML and pictures are left to a `Renderer`, which display/ provides.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

from ..plan.slowness import Cause, Fault
from .tally import Tally

FLOAT_SUMS = "split floating-point atomic sums, whose rounding depends on their order"
_FAULTS = {
    Fault.NUMPY: (
        "{label} moves {names} to or from NumPy at each launch, and blocks: "
        "pass cluster arrays, and get() them after the loop"
    ),
    Fault.THROUGH_MASTER: (
        "{label} moves {names} between the master and the nodes at each launch: "
        "read and write less often, or add memory if the nodes are full"
    ),
    Fault.BETWEEN_NODES: (
        "{label} moves {names} between nodes at each launch: "
        "have work-items read near where they write, or use fewer nodes"
    ),
    Fault.NEW_PLANS: (
        "{label} needs a new plan at each launch, for each new value of {names}: "
        "keep to a few values, or do more work in each launch"
    ),
    Fault.OVERHEAD: (
        "launch overhead takes most of the loop, whose kernels take about {milliseconds:.2g} ms: "
        "do more work in each launch, and wait for results less often"
    ),
}


class Picture(Protocol):
    """A drawing that can be printed, shown in a notebook, or saved as SVG."""

    def save(self, path: str | os.PathLike[str]) -> None: ...


class Renderer(Protocol):
    """Draws reports."""

    def run_html(self, run: Run, tally: Tally, is_done: bool) -> str: ...
    def plan_html(self, plan: Plan) -> str: ...
    def timeline(self, tally: Tally) -> Picture: ...
    def trace(self, tally: Tally, path: str | os.PathLike[str] | None) -> dict[str, Any]: ...


_renderer: Renderer


def set_renderer(renderer: Renderer) -> None:
    """Chooses what draws all reports. Importing `master.cluster` calls it."""
    global _renderer
    _renderer = renderer


class Ending(Protocol):
    """The part of an operation's event that a report reads."""

    done: bool


class Run:
    """The report of one launch or product. Reading a field waits, and raises the run's error."""

    def __init__(self, tally: Tally, event: Ending, wait: Callable[[Any], object]) -> None:
        self._tally, self._event, self._wait = tally, event, wait

    def wait(self) -> Run:
        """Waits for the work to end, and raises its error if it failed."""
        self._wait(self._event)
        return self

    @property
    def seconds(self) -> float:
        """From the call to the end of its work."""
        return self.wait()._tally.seconds

    @property
    def kernel_seconds(self) -> float:
        """How long the busiest device spent in kernels."""
        return self.wait()._tally.kernel_seconds

    @property
    def work(self) -> dict[str, float]:
        """The share of each device that did some. They add up to 1."""
        return as_shares(self.wait()._tally.work)

    @property
    def bytes_sent(self) -> int:
        return self.wait()._tally.traffic.sent

    @property
    def bytes_received(self) -> int:
        return self.wait()._tally.traffic.received

    @property
    def bytes_between_nodes(self) -> int:
        """Any that had to pass through the master count as received and sent too."""
        return self.wait()._tally.traffic.between_nodes

    @property
    def retries(self) -> int:
        return self.wait()._tally.retries

    @property
    def duplicates(self) -> int:
        """How many tasks were started a second time, because their device was late."""
        return self.wait()._tally.duplicates

    @property
    def left_out(self) -> dict[str, str]:
        """Why each other device did nothing."""
        tally = self.wait()._tally
        return {name: why for name, why in tally.left_out.items() if name not in tally.work}

    @property
    def why_whole(self) -> str | None:
        """Why the launch could not be split, if it could not."""
        return self.wait()._tally.why_whole

    @property
    def why_slow(self) -> str | None:
        """Why the loop that led up to this run spends much of its time outside kernels, if so."""
        return "; ".join(describe_causes(self.wait()._tally.slowness())) or None

    @property
    def mixed(self) -> bool:
        """Whether devices of different models or drivers took part. They may round differently."""
        return len(self.wait()._tally.arithmetics) > 1

    @property
    def sums_floats(self) -> bool:
        """Whether floating-point atomic sums were split. Their order, and so rounding, may vary."""
        return self.wait()._tally.sums_floats

    def trace(self, path: str | os.PathLike[str] | None = None) -> dict[str, Any]:
        """A trace for Perfetto or chrome://tracing. Given a path, it writes it there as JSON."""
        return _renderer.trace(self.wait()._tally, path)

    def timeline(self, path: str | os.PathLike[str] | None = None) -> Picture:
        """Each device's transfers and kernels. Given a path, it saves them there as SVG."""
        timeline = _renderer.timeline(self.wait()._tally)
        if path is not None:
            timeline.save(path)
        return timeline

    def __repr__(self) -> str:
        if not self._event.done:
            return f"<run of {self._tally.label}, not finished>"
        try:
            return str(self)
        except Exception as error:
            return f"<run of {self._tally.label}, failed: {error}>"

    def __str__(self) -> str:
        shares = (f"{name}: {share:.1%}" for name, share in self.work.items())
        return "\n  ".join([f"{self._tally.label}: {describe_run(self)}", *shares, *remarks(self)])

    def _repr_html_(self) -> str:
        return _renderer.run_html(self, self._tally, self._event.done)


@dataclass(frozen=True)
class Plan:
    """What a launch would do. At run time, faster devices take work from slower ones."""

    kernel: str
    local_size: tuple[int, ...]
    work: dict[str, float]
    bytes_sent: dict[str, dict[str, int]]  # by device, then by parameter
    buffers: dict[str, str]  # what was inferred of each parameter's array
    left_out: dict[str, str]
    why_whole: str | None
    cut_dimensions: tuple[int, ...] = ()
    bytes_received: dict[str, dict[str, int]] = field(default_factory=dict)  # at most

    def __str__(self) -> str:
        lines = [f"{self.kernel}, {describe_plan(self)}"]
        for name, share in self.work.items():
            sent, received = describe_traffic(self, name)
            lines.append(f"{name}: {share:.1%}; is sent {sent}; returns {received}")
        lines += (f"{name}: {fate}" for name, fate in self.buffers.items())
        return "\n  ".join(lines + remarks(self))

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return _renderer.plan_html(self)


def describe_run(run: Run, duration: Callable[[float], str] = "{:.3g} s".format) -> str:
    """A run's times and traffic, in one line."""
    return (
        f"{duration(run.seconds)}, {duration(run.kernel_seconds)} in kernels; "
        f"sent {format_size(run.bytes_sent)}, received {format_size(run.bytes_received)}, "
        f"{format_size(run.bytes_between_nodes)} between nodes"
    )


def describe_plan(plan: Plan) -> str:
    """A plan's work-group size and cuts, in one line."""
    cuts = " and ".join(map(str, plan.cut_dimensions))
    return f"in work-groups of {plan.local_size}{cuts and ', cut along dimension '}{cuts}"


def describe_traffic(plan: Plan, device: str) -> list[str]:
    """What the device would be sent, and what it would return."""
    return [
        ", ".join(f"{what} {format_size(n)}" for what, n in sizes.items() if n) or "nothing"
        for sizes in (plan.bytes_sent[device], plan.bytes_received[device])
    ]


def describe_causes(causes: Iterable[Cause]) -> list[str]:
    """Says what holds a loop up and what may help, in a line for each kernel and fault."""
    groups: dict[tuple[Fault, str], list[Cause]] = {}
    for cause in causes:
        groups.setdefault((cause.fault, cause.label), []).append(cause)
    lines = []
    for (fault, label), own in groups.items():
        names = (f"{e.name} ({format_size(e.nbytes)})" if e.nbytes else e.name for e in own)
        listed, milliseconds = " and ".join(sorted(names)), 1000 * own[0].kernel_seconds
        lines.append(_FAULTS[fault].format(label=label, names=listed, milliseconds=milliseconds))
    return lines


def remarks(report: Run | Plan) -> list[str]:
    """A line for each thing that limited or disturbed the work."""
    lines = [f"not split: {report.why_whole}"] if report.why_whole else []
    lines += (f"{name} left out: {why}" for name, why in report.left_out.items())
    if isinstance(report, Run):
        if report.retries:
            lines.append(f"retries: {report.retries}")
        if report.duplicates:
            lines.append(f"tasks duplicated for late devices: {report.duplicates}")
        if report.mixed:
            lines.append("mixed unlike devices, which may round differently")
        if report.sums_floats:
            lines.append(FLOAT_SUMS)
        lines += (f"slow: {each}" for each in describe_causes(report._tally.slowness()))
    return lines


def as_shares(work: dict[str, float]) -> dict[str, float]:
    total = sum(work.values())
    return {name: amount / total for name, amount in sorted(work.items())}


def format_size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB", "PB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:.3g} EB"
