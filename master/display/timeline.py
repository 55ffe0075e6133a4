"""Shows when each device computed and when its bytes moved: as a trace, as text and as SVG."""

from __future__ import annotations

import html
import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..runtime.tally import Interval
from .markup import Markup, printable


class _Look(NamedTuple):
    character: str
    colour: str  # told apart with any common colour blindness


_LOOKS = {
    "upload": _Look(">", "#56b4e9"),
    "relay": _Look("~", "#cc79a7"),
    "compute": _Look("#", "#009e73"),
    "download": _Look("<", "#e69f00"),
}
_LONGEST_NAME = 28
_LEAST_FILLED = 0.5  # of a run; if its events span less, the axis covers only them
_PLOT_WIDTH, _BAR_HEIGHT, _GAP, _MARGIN, _LETTER_WIDTH = 720, 7, 9, 12, 7.3  # pixels

Span = tuple[float, float]


class _TimeAxis(NamedTuple):
    """The part of a run that is drawn."""

    start: float  # in seconds after the call
    seconds: float


class Timeline:
    """A run's transfers and kernels, for each device. Print it, or show it in a notebook."""

    def __init__(
        self, label: str, started: float, seconds: float, events: Iterable[Interval]
    ) -> None:
        self._label = printable(label)
        self._rows: dict[str, dict[str, list[Interval]]] = {}  # by device, then by kind
        self._seconds = max(seconds, 1e-6)
        for event in sorted(events, key=lambda event: (event.device, event.start)):
            # A start is worked out from an end and a duration, so it may come before the call.
            start = max(event.start - started, 0)
            event = event._replace(start=start, end=max(event.end - started, start))
            self._rows.setdefault(event.device, {}).setdefault(event.kind, []).append(event)
            self._seconds = max(self._seconds, event.end)
        shown = [event for kinds in self._rows.values() for own in kinds.values() for event in own]
        first = min((event.start for event in shown), default=0)
        span = max((event.end - first for event in shown), default=self._seconds)
        # A wait in the queue, or for a compiler, would squeeze all the bars into one column.
        self._is_zoomed = span < _LEAST_FILLED * self._seconds
        self._axis = (
            _TimeAxis(first, max(span, 1e-6)) if self._is_zoomed else _TimeAxis(0, self._seconds)
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes it as SVG."""
        Path(path).write_text(self._repr_svg_(), encoding="utf-8")

    def __repr__(self) -> str:
        names = [_shortened(device) for device in self._rows]
        indent = max(map(len, names), default=0) + len(" download ")
        width = max(min(shutil.get_terminal_size().columns, 160) - indent - len("|| 100%") - 1, 20)
        lines = [self._title]
        for name, kinds in zip(names, self._rows.values()):
            for kind in (kind for kind in _LOOKS if kind in kinds):
                cells = [" "] * width
                for start, end in _merged(kinds[kind], self._axis, width, 0):
                    first = min(round(start), width - 1)
                    last = max(round(end), first + 1)
                    cells[first:last] = _LOOKS[kind].character * (last - first)
                heading, name = f"{name:{indent - 10}} {kind:8} ", ""
                lines.append(f"{heading}|{''.join(cells)}| {self._share(kinds[kind]):4.0%}")
        if self._rows:
            lines.append(f"{'':{indent}}0{format_duration(self._axis.seconds):>{width + 1}}")
        if self._is_zoomed:
            lines.append(f"{'':{indent}}{self._origin}")
        return "\n".join(lines)

    def _repr_svg_(self) -> str:
        return self._svg(inline=False)

    def _markup(self) -> Markup:
        return Markup(self._svg(inline=True) if self._rows else "")

    def _svg(self, inline: bool) -> str:
        """Draws it.

        An `inline` picture takes the page's colours; a file gets a title and background.
        """
        longest = max((len(_shortened(device)) for device in self._rows), default=0)
        left, top = round(2 * _MARGIN + longest * _LETTER_WIDTH), 56
        pitch, scale = len(_LOOKS) * _BAR_HEIGHT + _GAP, _PLOT_WIDTH / self._axis.seconds
        right, bottom = left + _PLOT_WIDTH, top + pitch * len(self._rows)
        width, height = right + 56 + _MARGIN, bottom + 10 + _MARGIN
        title = _text(_MARGIN, 20, self._title, 'font-weight="bold"')
        parts = [] if inline else [_box(0, 0, width, height, "#fff"), title]
        ink, cropped = ("currentColor", 28) if inline else ("#222", 0)
        for number, (kind, look) in enumerate(_LOOKS.items()):
            key = left + 100 * number
            parts += _box(key, 33, 10, 10, look.colour), _text(key + 15, 42, kind)
        if self._is_zoomed:
            parts.append(_text(left + 100 * len(_LOOKS) + 20, 42, self._origin))
        parts.append(_text(right + 56, 42, "computing", 'text-anchor="end"'))
        for number, (device, kinds) in enumerate(self._rows.items()):
            y = top + pitch * number
            parts.append(_box(left, y, _PLOT_WIDTH, pitch - _GAP, ink, 'opacity="0.06"'))
            parts.append(_text(_MARGIN, y + 18, _shortened(device)))
            share = f"{self._share(kinds.get('compute', [])):.0%}"
            parts.append(_text(right + 56, y + 18, share, 'text-anchor="end"'))
            for place, (kind, look) in enumerate(_LOOKS.items()):
                parts += (
                    _box(left + start, y + place * _BAR_HEIGHT, end - start, 6, look.colour)
                    for start, end in _merged(kinds.get(kind, []), self._axis, _PLOT_WIDTH, 0.5)
                )
        for tick in _ticks(self._axis.seconds):
            x = left + tick * scale
            parts.append(_box(x, top, 1, bottom - top - 4, ink, 'opacity="0.15"'))
            parts.append(_text(x, bottom + 10, format_duration(tick), 'text-anchor="middle"'))
        height -= cropped
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 {cropped} {width} {height}" style="max-width:100%;height:auto" '
            f'font-family="monospace" font-size="12" fill="{ink}">\n'
            + "\n".join([*parts, "</svg>\n"])
        )

    def _trace(self, path: str | os.PathLike[str] | None) -> dict[str, Any]:
        """Chrome's trace format, with a process for each device and a thread for each kind."""

        def about(what: str, process: int, thread: int, **values: object) -> None:
            entries.append({"ph": "M", "name": what, "pid": process, "tid": thread, "args": values})

        entries: list[dict[str, Any]] = []
        threads = 0
        for process, (device, kinds) in enumerate(self._rows.items(), 1):
            about("process_name", process, 0, name=printable(device))
            for kind in _LOOKS:
                for track in _tracks(kinds.get(kind, [])):
                    threads += 1
                    about("thread_name", process, threads, name=kind)
                    entries += (
                        {
                            "ph": "X",
                            "name": self._label if kind == "compute" else kind,
                            "cat": kind,
                            "pid": process,
                            "tid": threads,
                            "ts": round(1e6 * event.start),
                            "dur": round(1e6 * event.end) - round(1e6 * event.start),
                            "args": {"bytes": int(event.nbytes)} if event.nbytes else {},
                        }
                        for event in track
                    )
        trace = {"traceEvents": entries, "displayTimeUnit": "ms"}
        if path is not None:
            Path(path).write_text(json.dumps(trace), encoding="utf-8")
        return trace

    @property
    def _title(self) -> str:
        title = f"{self._label}: {format_duration(self._seconds)}"
        return title if self._rows else f"{title}, on no device"

    @property
    def _origin(self) -> str:
        return f"0 is {format_duration(self._axis.start)} after the call"

    def _share(self, events: list[Interval]) -> float:
        return sum(end - start for start, end in _merged(events, self._axis, 1, 0))


def _merged(events: list[Interval], axis: _TimeAxis, width: float, grain: float) -> list[Span]:
    """Lays events along `width` as spans at least `grain` long, and joins those that touch.

    Joining bounds the size of a picture.
    """
    spans: list[Span] = []
    scale = width / axis.seconds
    for event in events:
        start = (event.start - axis.start) * scale
        end = max((event.end - axis.start) * scale, start + grain)
        if spans and start <= spans[-1][1]:
            spans[-1] = spans[-1][0], max(end, spans[-1][1])
        else:
            spans.append((start, end))
    return spans


def _tracks(events: list[Interval]) -> list[list[Interval]]:
    """Deals events to tracks on which none overlap, since trace viewers drop those that do."""
    tracks: list[list[Interval]] = []
    for event in events:
        if track := next((each for each in tracks if each[-1].end <= event.start), None):
            track.append(event)
        else:
            tracks.append([event])
    return tracks


def _ticks(seconds: float) -> Iterator[float]:
    unit = 10.0 ** math.floor(math.log10(seconds / 8))
    step = next(unit * each for each in (1, 2, 5, 10, 20) if seconds / (unit * each) <= 8)
    return (step * number for number in range(int(seconds / step) + 1))


def format_duration(seconds: float) -> str:
    if seconds >= 0.9995 or not seconds:
        return f"{seconds:.0f} s" if seconds >= 100 else f"{seconds:.3g} s"
    return f"{1e3 * seconds:.3g} ms"


def _shortened(device: str) -> str:
    name, half = printable(device), _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[: half - 2]}..{name[-half:]}"


def _box(x: float, y: float, width: float, height: float, colour: str, style: str = "") -> str:
    size = f'width="{width:.1f}" height="{height}"'
    return f'<rect x="{x:.1f}" y="{y}" {size} fill="{colour}" {style}/>'


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {style}>{html.escape(text)}</text>'
