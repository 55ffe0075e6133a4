"""The doctor's check of a Raspberry Pi's power and cooling."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from node.throttling import PiFirmware

from ..net.outcome import together
from ..runtime.context import Context
from . import throttling
from .doctor_findings import OK, WARNING, Finding

_PARTLY_KNOWN = (
    "For throttling, and for what has happened since boot, it needs `vcgencmd` and a user in "
    "the group video"
)


def this_machine() -> Iterator[Finding]:
    yield from findings("this machine", PiFirmware().throttling())


def nodes(context: Context) -> Iterator[Finding]:
    links = context.fleet.links
    statuses = context.engine.call(lambda _: together(link.status() for link in links))
    for link, status in zip(links, statuses):
        yield from findings(link.name, status.get("throttling"))


def findings(name: str, report: dict[str, Any] | None) -> Iterator[Finding]:
    """Judges one machine's report. A machine that is no Pi has none, and gets no finding."""
    if not report:
        return
    if conditions := throttling.describe(report):
        yield Finding("throttling", WARNING, f"{name}: {conditions}", throttling.cure(report))
    elif report["since_boot"] is None:
        yield Finding("throttling", OK, f"{name}: no under-voltage now\n{_PARTLY_KNOWN}")
    else:
        yield Finding("throttling", OK, f"{name}: no throttling or under-voltage since boot")
