"""`clspan bench`: times two jobs on 1 to n nodes, and says what limits them."""

from __future__ import annotations

import argparse
import sys
from typing import Any

from ..display.markup import printable
from ..errors import ClusterError
from ..runtime.context import Context
from ..runtime.report import Run, format_size
from . import terminal
from .bench_jobs import Workload, limit, workloads
from .bench_link import link_rate
from .scan import NO_NODES, NodeScan, existing_key, only_on

_DETAILS = (
    "The fastest node comes first, and every result is checked. USED is how many of the nodes were "
    "worth using. KERNELS is the part of the time for which the busiest device computed, and "
    "TRANSFERS the part that the job's bytes need at the network's measured rate. "
    "Exits with 1 if there is no node, one cannot be used or is lost, or a result is wrong."
)
_HEADINGS = "NODES", "USED", "SECONDS", "SPEED-UP", "KERNELS", "TRANSFERS", "LIMIT"
_EVERY_COUNT_UP_TO = 8
_REPEATS = 3

Record = dict[str, Any]


def add_to(commands: Any) -> None:
    about = "time two jobs on 1 to n nodes, and say whether the network or the devices limit them"
    parser = terminal.add_command(commands, "bench", about, _DETAILS)
    terminal.add_seconds(parser, "--seconds", 1, "about how long a job should take on one node")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    with NodeScan(terminal.listed_nodes(options), existing_key()) as scan:
        unusable = scan.unusable()
        for each in unusable:
            _note(f"cannot use {each.node}: {each.problem}")
        names = _present(scan.context)
        if not names:
            problem = "no node can be used; run `clspan doctor`" if unusable else NO_NODES
            raise ClusterError(scan.browse_problem or problem)
        loads = workloads(scan.context)
        _note("compiling, and sizing the jobs")
        names = _fastest_first(scan.context, names, loads[0], options.seconds)
        if not options.json:
            print(printable(f"nodes, fastest first: {', '.join(names)}"), flush=True)
        links = {
            count: link_rate(only_on(scan.context, names[:count]), options.seconds / 2)
            for count in node_counts(len(names))
        }
        jobs = []
        for load in loads:
            jobs.append(_scale(scan.context, names, links, load, options.seconds))
            if not options.json:
                print(f"\n{_render(jobs[-1])}", flush=True)
    verdicts = list(map(_verdict, jobs))
    if options.json:
        report = {"nodes": names, "unusable": [each._asdict() for each in unusable], "jobs": jobs}
        terminal.print_json({**report, "verdict": " ".join(verdicts)})
    else:
        print("", *verdicts, sep="\n")
    return int(bool(unusable))


def _note(text: str) -> None:
    print(printable(f"clspan: {text}"), file=sys.stderr, flush=True)


def _present(context: Context) -> list[str]:
    return [node.name for node in context.fleet.nodes(context.scope)]


def _fastest_first(context: Context, names: list[str], load: Workload, seconds: float) -> list[str]:
    """Sorts the nodes by speed, since a slow first node would flatter the speed-up."""

    def rate(name: str) -> float:
        alone = only_on(context, [name])
        size = load.size_for(alone, seconds / 4)
        return size / load.cost(load.run(alone, size))

    return sorted(names, key=rate, reverse=True) if len(names) > 1 else names


def node_counts(most: int) -> list[int]:
    """The cluster sizes to time: each one for a small cluster, and doublings for a large one."""
    if most <= _EVERY_COUNT_UP_TO:
        return list(range(1, most + 1))
    return [1 << power for power in range((most - 1).bit_length())] + [most]


def _scale(
    context: Context, names: list[str], links: dict[int, float], load: Workload, seconds: float
) -> Record:
    """Times one job on each count of nodes. `links` has the network's rate for each count."""
    for name in names:  # so that no timed run compiles or tunes
        load.run(only_on(context, [name]), load.smallest)
    size = load.size_for(only_on(context, names[:1]), seconds)
    rows: list[Record] = []
    for count, link in links.items():
        team = only_on(context, names[:count])
        # The first run also teaches the planner the newcomer's speed.
        best = min((load.run(team, size) for _ in range(_REPEATS)), key=lambda run: run.seconds)
        if lost := set(names[:count]) - set(_present(context)):
            raise ClusterError(f"lost {', '.join(sorted(lost))}, so the times would mislead")
        alone = rows[0]["seconds"] if rows else best.seconds
        rows.append(_row(count, best, alone, link))
    work = load.describe(size)
    return {"name": load.name, "work": work, "runs": rows, "limit": rows[-1]["limit"]}


def _row(count: int, run: Run, alone: float, link: float) -> Record:
    in_transfers = max(run.bytes_sent, run.bytes_received) / link
    return {
        "nodes": count,
        "nodes_used": len({device.rpartition("/")[0] for device in run.work}),
        "seconds": run.seconds,
        "speed_up": alone / run.seconds,
        "kernel_seconds": run.kernel_seconds,
        "transfer_seconds": in_transfers,
        "link_bytes_per_second": link,
        "bytes_sent": run.bytes_sent,
        "bytes_received": run.bytes_received,
        "limit": limit(run.seconds, run.kernel_seconds, in_transfers),
    }


def _share(row: Record, field: str) -> str:
    return f"{min(row[field] / row['seconds'], 1):.0%}"


def _render(job: Record) -> str:
    rows = [
        (
            row["nodes"],
            row["nodes_used"],
            f"{row['seconds']:.3f}",
            f"{row['speed_up']:.2f}",
            _share(row, "kernel_seconds"),
            _share(row, "transfer_seconds"),
            row["limit"],
        )
        for row in job["runs"]
    ]
    return f"{job['name']}: {job['work']}\n{terminal.table([_HEADINGS, *rows], numeric=range(6))}"


def _verdict(job: Record) -> str:
    row, name = job["runs"][-1], job["name"]
    if job["limit"] == "devices":
        share = _share(row, "kernel_seconds")
        return f"The devices limit the {name} job: the busiest computes for {share} of the time."
    if job["limit"] == "network":
        return (
            f"The network limits the {name} job: at {format_size(row['link_bytes_per_second'])}/s, "
            f"its bytes take {_share(row, 'transfer_seconds')} of the time."
        )
    return (
        f"Neither the network nor the devices limit the {name} job: it is too brief "
        "(raise --seconds), round trips are slow, or the machines are busy."
    )
