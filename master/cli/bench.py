"""`clspan bench`: times two jobs on 1 to n nodes, and says what they gain and what limits them."""

from __future__ import annotations

import argparse
import sys
from collections import defaultdict
from typing import Any

from ..display.markup import printable
from ..errors import ClusterError
from ..runtime.context import Context
from . import bench_machines, terminal
from .bench_jobs import Workload, workloads
from .bench_link import LinkProbe, probe_link
from .bench_verdicts import FEWEST_REPEATS, JobSample, Record, judge, nodes_used, share, verdict
from .scan import NO_NODES, NodeScan, existing_key, only_on

_DETAILS = (
    "The fastest node comes first, and every result is checked. SECONDS is the median of the "
    "repeats, and a SPEED-UP is given only if its whole RANGE lies clear of 1. USED is how "
    "many of the nodes were worth using. KERNELS is the part of the time for which the busiest "
    "device computed, and TRANSFERS the part that the job's bytes need at the measured rate. "
    "Exits with 1 if there is no node, one cannot be used or is lost, or a result is wrong."
)
_HEADINGS = (
    "NODES",
    "USED",
    "SECONDS",
    "NOISE",
    "SPEED-UP",
    "RANGE",
    "KERNELS",
    "TRANSFERS",
    "LIMIT",
)
_EVERY_COUNT_UP_TO = 8
_RANKING_ROUNDS = 3
_MOST_REPEATS = 1000
_PROBE_SHARE, _LEAST_PROBE_SECONDS = 0.1, 0.1  # of --seconds, for each direction


def add_to(commands: Any) -> None:
    about = "time two jobs on 1 to n nodes, and say whether the network or the devices limit them"
    parser = terminal.add_command(commands, "bench", about, _DETAILS)
    terminal.add_seconds(parser, "--seconds", 1, "about how long a job should take on one node")
    parser.add_argument(
        "--repeats",
        type=terminal.at_least(FEWEST_REPEATS, _MOST_REPEATS),
        default=FEWEST_REPEATS,
        metavar="N",
        help="how often to time each job on each number of nodes (default: %(default)s)",
    )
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
        trial = _BenchTrial(scan.context, names, loads, options.seconds)
        for number in range(options.repeats):
            _note(f"round {number + 1} of {options.repeats}")
            trial.run_round(backwards=number % 2 == 1)
    jobs, warnings = trial.jobs(), bench_machines.warnings(trial.machines)
    verdicts = [line for job in jobs for line in verdict(job["name"], job["runs"][-1])] + warnings
    if options.json:
        report = {"nodes": names, "unusable": [each._asdict() for each in unusable], "jobs": jobs}
        terminal.print_json({**report, "warnings": warnings, "verdict": " ".join(verdicts)})
    else:
        print(*(f"\n{_render(job)}" for job in jobs), "", *map(printable, verdicts), sep="\n")
    return int(bool(unusable))


class _BenchTrial:
    """Takes the samples. Each round has one of every kind, so a passing load touches all alike."""

    def __init__(
        self, context: Context, names: list[str], loads: list[Workload], seconds: float
    ) -> None:
        self.machines: dict[str, list[bench_machines.RestSample]] = defaultdict(list)
        self._context, self._names = context, names
        self._probe_seconds = max(_PROBE_SHARE * seconds, _LEAST_PROBE_SECONDS)
        self._teams = {count: only_on(context, names[:count]) for count in node_counts(len(names))}
        self._sizes = {load: self._prepare(load, seconds) for load in loads}
        self._runs: dict[tuple[Workload, int], list[JobSample]] = defaultdict(list)
        self._probes: dict[int, list[LinkProbe]] = defaultdict(list)

    def run_round(self, backwards: bool) -> None:
        """Turning the order round evens out a drift, as when the processors warm up."""
        counts = sorted(self._teams, reverse=backwards)
        for count in counts:
            self._probes[count].append(probe_link(self._teams[count], self._probe_seconds))
        for name, sample in bench_machines.rest(self._context).items():
            self.machines[name].append(sample)
        for load in self._sizes:
            for count in counts:
                self._runs[load, count].append(self._time(load, count))

    def jobs(self) -> list[Record]:
        jobs = []
        for load, size in self._sizes.items():
            rows = [self._row(load, count) for count in self._teams]
            work = load.describe(size)
            jobs.append({"name": load.name, "work": work, "runs": rows, "limit": rows[-1]["limit"]})
        return jobs

    def _prepare(self, load: Workload, seconds: float) -> int:
        """Returns the job's size, after all that a timed run must not have to do."""
        for name in self._names:  # compiling and tuning
            load.run(only_on(self._context, [name]), load.smallest)
        size = load.size_for(self._teams[1], seconds)
        for team in self._teams.values():  # teaches the planner each newcomer's speed
            load.run(team, size)
        return size

    def _time(self, load: Workload, count: int) -> JobSample:
        run = load.run(self._teams[count], self._sizes[load])
        if lost := set(self._names) - set(_present(self._context)):
            raise ClusterError(f"lost {', '.join(sorted(lost))}, so the times would mislead")
        used = len({device.rpartition("/")[0] for device in run.work})
        return JobSample(run.seconds, run.kernel_seconds, used, run.bytes_sent, run.bytes_received)

    def _row(self, load: Workload, count: int) -> Record:
        runs = self._runs[load, count]
        # The rate to nodes that were left out says nothing of these runs.
        probes = self._probes[min(each for each in self._teams if each >= nodes_used(runs))]
        link = [probe.sample(self.machines) for probe in probes]
        return judge(count, runs, self._runs[load, 1], link)


def _note(text: str) -> None:
    print(printable(f"clspan: {text}"), file=sys.stderr, flush=True)


def _present(context: Context) -> list[str]:
    return [node.name for node in context.fleet.nodes(context.scope)]


def _fastest_first(context: Context, names: list[str], load: Workload, seconds: float) -> list[str]:
    """Sorts the nodes by their best speed, since a slow first node would flatter the speed-up."""
    if len(names) == 1:
        return names
    alone = {name: only_on(context, [name]) for name in names}
    sizes = {name: load.size_for(alone[name], seconds / 8) for name in names}
    rates = dict.fromkeys(names, 0.0)
    for name in names * _RANKING_ROUNDS:
        rates[name] = max(rates[name], sizes[name] / load.cost(load.run(alone[name], sizes[name])))
    return sorted(names, key=rates.__getitem__, reverse=True)


def node_counts(most: int) -> list[int]:
    """The cluster sizes to time: each one for a small cluster, and doublings for a large one."""
    if most <= _EVERY_COUNT_UP_TO:
        return list(range(1, most + 1))
    return [1 << power for power in range((most - 1).bit_length())] + [most]


def _render(job: Record) -> str:
    rows = [_HEADINGS, *map(_cells, job["runs"])]
    return f"{job['name']}: {job['work']}\n{terminal.table(rows, numeric=range(8))}"


def _cells(row: Record) -> tuple[object, ...]:
    (least, most), spread = row["seconds_range"], row["speed_up_range"]
    speed_up = {"one node": "-", "unclear": "unclear"}.get(row["gain"], f"{row['speed_up']:.2f}")
    return (
        row["nodes"],
        row["nodes_used"],
        f"{row['seconds']:.3f}",
        f"{(most - least) / row['seconds']:.0%}",
        speed_up,
        "{:.2f}-{:.2f}".format(*spread) if spread else "-",
        share(row, "kernel_seconds"),
        share(row, "transfer_seconds"),
        row["limit"],
    )
