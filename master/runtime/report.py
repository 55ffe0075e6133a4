"""What users learn of a run, before it and after."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..display import markup
from ..display.timeline import Timeline, format_duration
from .tally import Tally


class Run:
    """The report of one launch or product. Reading a field waits, and raises the run's error."""

    def __init__(self, tally: Tally, wait: Callable[[], object], is_done: Callable[[], bool]):
        self._tally, self._wait, self._is_done = tally, wait, is_done

    def wait(self) -> Run:
        self._wait()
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
    def mixed(self) -> bool:
        """Whether devices of different models or drivers took part. They may round differently."""
        return len(self.wait()._tally.arithmetics) > 1

    def trace(self, path: str | os.PathLike[str] | None = None) -> dict[str, Any]:
        """A trace for Perfetto or chrome://tracing. Given a path, it writes it there as JSON."""
        return self.timeline()._trace(path)

    def timeline(self, path: str | os.PathLike[str] | None = None) -> Timeline:
        """Each device's transfers and kernels. Given a path, it saves them there as SVG."""
        timeline = self.wait()._timeline()
        if path is not None:
            timeline.save(path)
        return timeline

    def __repr__(self) -> str:
        if not self._is_done():
            return f"<run of {self._tally.label}, not finished>"
        try:
            return str(self)
        except Exception as error:
            return f"<run of {self._tally.label}, failed: {error}>"

    def __str__(self) -> str:
        shares = (f"{name}: {share:.1%}" for name, share in self.work.items())
        return "\n  ".join([f"{self._tally.label}: {self._summary()}", *shares, *self._remarks()])

    def _repr_html_(self) -> str:
        tally = self._tally
        if not self._is_done():
            so_far = f", {tally.fraction_done:.0%} done" if tally.fraction_done else ""
            return markup.card(tally.label, f"not finished{so_far}")
        try:
            self.wait()
        except Exception as error:
            message = markup.failure(f"{type(error).__name__}: {error}")
            return markup.card(tally.label, "failed", message, self._timeline()._markup())
        rows = (
            (name, markup.share(share), format_duration(tally.busy.get(name, 0)))
            for name, share in self.work.items()
        )
        return markup.card(
            tally.label,
            self._summary(format_duration),
            markup.table(("device", "share", "in kernels"), rows),
            markup.notes(self._remarks()),
            self._timeline()._markup(),
        )

    def _timeline(self) -> Timeline:
        tally = self._tally
        return Timeline(tally.label, tally.started, tally.seconds, tally.traffic.events)

    def _summary(self, duration: Callable[[float], str] = "{:.3g} s".format) -> str:
        return (
            f"{duration(self.seconds)}, {duration(self.kernel_seconds)} in kernels; "
            f"sent {format_size(self.bytes_sent)}, received {format_size(self.bytes_received)}, "
            f"{format_size(self.bytes_between_nodes)} between nodes"
        )

    def _remarks(self) -> list[str]:
        lines = _reasons(self.left_out, self.why_whole)
        if self.retries:
            lines.append(f"retries: {self.retries}")
        if self.duplicates:
            lines.append(f"tasks duplicated for late devices: {self.duplicates}")
        if self.mixed:
            lines.append("mixed unlike devices, which may round differently")
        return lines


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
        lines = [f"{self.kernel}, {self._summary()}"]
        for name, share in self.work.items():
            sent, received = self._moved(name)
            lines.append(f"{name}: {share:.1%}; is sent {sent}; returns {received}")
        lines += (f"{name}: {fate}" for name, fate in self.buffers.items())
        return "\n  ".join(lines + _reasons(self.left_out, self.why_whole))

    __repr__ = __str__

    def _repr_html_(self) -> str:
        rows = ((name, markup.share(part), *self._moved(name)) for name, part in self.work.items())
        return markup.card(
            f"Plan for {self.kernel}",
            self._summary() if self.work else "",
            markup.table(("device", "share", "is sent", "returns"), rows),
            markup.table(("array", "what the kernel does with it"), self.buffers.items()),
            markup.notes(_reasons(self.left_out, self.why_whole)),
        )

    def _summary(self) -> str:
        cuts = " and ".join(map(str, self.cut_dimensions))
        return f"in work-groups of {self.local_size}{cuts and ', cut along dimension '}{cuts}"

    def _moved(self, device: str) -> list[str]:
        return [
            ", ".join(f"{what} {format_size(n)}" for what, n in sizes.items() if n) or "nothing"
            for sizes in (self.bytes_sent[device], self.bytes_received[device])
        ]


def as_shares(work: dict[str, float]) -> dict[str, float]:
    total = sum(work.values())
    return {name: amount / total for name, amount in sorted(work.items())}


def _reasons(left_out: dict[str, str], why_whole: str | None) -> list[str]:
    lines = [f"not split: {why_whole}"] if why_whole else []
    return lines + [f"{name} left out: {why}" for name, why in left_out.items()]


def format_size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB", "PB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:.3g} EB"
