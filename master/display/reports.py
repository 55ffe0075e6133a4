"""Draws runs and plans: as HTML for notebooks, as timelines and as traces.

This module is the `Renderer` of runtime/report.py.
"""

from __future__ import annotations

import os
from typing import Any

from ..runtime.report import Plan, Run, describe_plan, describe_run, describe_traffic, remarks
from ..runtime.tally import Tally
from . import markup
from .timeline import Timeline, format_duration


def timeline(tally: Tally) -> Timeline:
    return Timeline(tally.label, tally.started, tally.seconds, tally.traffic.events)


def trace(tally: Tally, path: str | os.PathLike[str] | None) -> dict[str, Any]:
    return timeline(tally)._trace(path)


def run_html(run: Run, tally: Tally, is_done: bool) -> str:
    if not is_done:
        so_far = f", {tally.fraction_done:.0%} done" if tally.fraction_done else ""
        return markup.card(tally.label, f"not finished{so_far}")
    try:
        run.wait()
    except Exception as error:
        message = markup.failure(f"{type(error).__name__}: {error}")
        return markup.card(tally.label, "failed", message, timeline(tally)._markup())
    rows = (
        (name, markup.share(share), format_duration(tally.busy.get(name, 0)))
        for name, share in run.work.items()
    )
    return markup.card(
        tally.label,
        describe_run(run, format_duration),
        markup.table(("device", "share", "in kernels"), rows),
        markup.notes(remarks(run)),
        timeline(tally)._markup(),
    )


def plan_html(plan: Plan) -> str:
    rows = ((name, markup.share(x), *describe_traffic(plan, name)) for name, x in plan.work.items())
    return markup.card(
        f"Plan for {plan.kernel}",
        describe_plan(plan) if plan.work else "",
        markup.table(("device", "share", "is sent", "returns"), rows),
        markup.table(("array", "what the kernel does with it"), plan.buffers.items()),
        markup.notes(remarks(plan)),
    )
