"""Formats the reports of `clspan nodes` as text, in which no name can act on the terminal."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

from ..display.markup import printable
from ..runtime.report import format_size
from . import terminal, throttling
from .nodes_activity import Record

Row = dict[str, str]  # by heading

_MACHINE = "LOAD", "TEMP", "IN USE"
_LISTING = "NODE", "ADDRESS", "VERSION", *_MACHINE, "DEVICE", "MEMORY", "GFLOP/s", "MODEL"
_LIVE = "NODE", "ADDRESS", *_MACHINE, "DEVICE", "BUSY", "IN/s", "OUT/s", "KERNEL", "MASTER"
_DISPENSABLE = "ADDRESS", "IN USE", "LOAD"  # in the order in which a narrow screen loses them
_NUMERIC = *_MACHINE, "MEMORY", "GFLOP/s", "BUSY", "IN/s", "OUT/s"
_LONGEST_KERNEL = 32  # on a screen, or one name would push every master off it


def listing(report: Record) -> str:
    """The table of nodes and devices, followed by their problems."""
    rows = _rows(report, lambda device: [_hardware(device)])
    return "\n".join([*_table(_LISTING, rows), *_notes(report)])


def live(report: Record, heading: str, screen: os.terminal_size | None = None) -> str:
    """The table of what each device is doing. On a screen, it is cut to fit."""
    rows, notes = _rows(report, _activity), _notes(report)
    if not rows and not notes:
        notes = ["no node yet"]
    if not screen:
        return "\n".join([heading, *_table(_LIVE, rows), *notes])
    table = _narrowed(
        [{**row, "KERNEL": _shortened(row["KERNEL"])} for row in rows], screen.columns
    )
    notes = [line for note in notes for line in textwrap.wrap(note, screen.columns)]
    room = max(screen.lines - 2, 2)  # the heading has a line, and so has the cursor
    notes = _at_most(notes, max(room - len(table), room // 2))
    lines = [heading, *_at_most(table, room - len(notes)), *notes]
    return "\n".join(line[: screen.columns] for line in lines)


def _narrowed(rows: list[Row], width: int) -> list[str]:
    for count in range(len(_DISPENSABLE) + 1):
        table = _table([each for each in _LIVE if each not in _DISPENSABLE[:count]], rows)
        if all(len(line) <= width for line in table):
            break
    return table


def _shortened(kernel: str) -> str:
    return kernel if len(kernel) <= _LONGEST_KERNEL else kernel[: _LONGEST_KERNEL - 3] + "..."


def _at_most(lines: list[str], count: int) -> list[str]:
    if len(lines) <= count:
        return lines
    return [*lines[: count - 1], f"... and {len(lines) - count + 1} more lines"]


def _table(headings: Sequence[str], rows: list[Row]) -> list[str]:
    cells = [[row.get(heading, "") for heading in headings] for row in rows]
    numeric = [column for column, heading in enumerate(headings) if heading in _NUMERIC]
    return terminal.table([headings, *cells], numeric).split("\n") if rows else []


def _rows(report: Record, rows_of: Callable[[Record], list[Row]]) -> list[Row]:
    """The rows of every device. Only the first of a node or device has that one's own cells."""
    rows: list[Row] = []
    for node in report["nodes"]:
        own = {
            "NODE": node["name"],
            "ADDRESS": node["address"],
            "VERSION": node["version"] or "-",
            "LOAD": _known(node["load"], f"{{:.2f}}/{node['cores']}".format),
            "TEMP": _known(node["temperature"], "{:.0f} C".format),
            "IN USE": _known(node["memory_in_use"], format_size),
        }
        for device in node["devices"]:
            first, *others = rows_of(device)
            rows += {**own, "DEVICE": device["name"].rpartition("/")[2], **first}, *others
            own = {}
    return rows


def _hardware(device: Record) -> Row:
    return {
        "MEMORY": format_size(device["memory"]),
        "GFLOP/s": _known(device["gflops"], "{:.1f}".format),
        "MODEL": device["model"],
    }


def _activity(device: Record) -> list[Row]:
    """A row for each of the device's masters, or one if it has none."""
    nobody = "-" if device["masters"] is None else ""
    first, *others = [
        {"KERNEL": _doing(master), "MASTER": _who(master)} for master in device["masters"] or ()
    ] or [{"KERNEL": nobody, "MASTER": nobody}]
    figures = {
        "BUSY": _known(device["busy"], "{:.0%}".format),
        "IN/s": _known(device["bytes_in_per_second"], _rate),
        "OUT/s": _known(device["bytes_out_per_second"], _rate),
    }
    return [{**figures, **first}, *others]


def _rate(bytes_per_second: float) -> str:
    return format_size(round(bytes_per_second))


def _doing(master: Record) -> str:
    state = None if master["state"] == "computing" else f"({master['state']})"
    return " ".join(filter(None, [master["kernel"], state]))


def _who(master: Record) -> str:
    """As in `ana@desk heat.py (4711)`. The address stands in for a missing host name."""
    place = "@".join(filter(None, [master["user"], master["host"] or master["address"]]))
    return " ".join(
        filter(None, [place, master["program"], master["pid"] and f"({master['pid']})"])
    )


def _known(value: Any, show: Callable[[Any], str]) -> str:
    return "-" if value is None else show(value)


def _notes(report: Record) -> list[str]:
    """A line for each node or device that cannot be used, and for each Pi that was throttled."""
    notes = [f"cannot use {each['node']}: {each['problem']}" for each in report["unusable"]]
    for node in report["nodes"]:
        notes += (
            f"cannot use {d['name']}: {d['problem']}" for d in node["devices"] if d["problem"]
        )
        if conditions := throttling.describe(node["throttling"]):
            notes.append(f"{node['name']}: {conditions}")
    return list(map(printable, notes))
