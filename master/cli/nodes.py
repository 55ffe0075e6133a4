"""`clspan nodes`: lists the nodes and their devices, or shows live what they are doing."""

from __future__ import annotations

import argparse
import itertools
import logging
import os
import shutil
import sys
import time
from typing import Any

from ..errors import ClusterError
from . import nodes_tables, terminal
from .nodes_activity import Record
from .nodes_report import NodeLister
from .scan import NO_NODES, NodeScan, existing_key

_DETAILS = (
    "GFLOP/s is the float32 matrix product's rate, measured once for each model of device and "
    "then remembered. LOAD is the one-minute load average over the number of cores. With --watch, "
    "BUSY is the part of the interval in which the device had work, and IN/s and OUT/s are the "
    "bytes that it received and sent. Exits with 1 if there is no node, or one cannot be used."
)
_FIRST_LOOK_SECONDS = 1  # at most, so that a long interval does not begin with a blank screen
_HOME_AND_CLEAR = "\x1b[H\x1b[J"


def add_to(commands: Any) -> None:
    about = "list the nodes and their devices, or watch what they are doing"
    parser = terminal.add_command(commands, "nodes", about, _DETAILS)
    add = parser.add_argument
    watch = "show each device's work, traffic, master and kernel until Ctrl-C"
    add("--watch", action="store_true", help=f"{watch}; with --json, one line for each update")
    terminal.add_seconds(parser, "--interval", 2, "how often --watch updates")
    add("--count", type=terminal.at_least(1), metavar="N", help="end --watch after N updates")
    add("--no-speed", action="store_true", help="run nothing on the devices")
    parser.set_defaults(run=run, refuse=parser.error)


def run(options: argparse.Namespace) -> int:
    if options.count and not options.watch:
        options.refuse("--count needs --watch")
    if options.watch:
        logging.getLogger("clspan").setLevel(logging.ERROR)  # the table tells who has left
    with NodeScan(terminal.listed_nodes(options), existing_key()) as scan:
        if scan.browse_problem:
            raise ClusterError(f"{scan.browse_problem}; run `clspan doctor`, or name the nodes")
        shows_speeds = options.json or not options.watch
        lister = NodeLister(scan, measures=shows_speeds and not options.no_speed)
        report = _watch(lister, options) if options.watch else _list(lister, options)
    if report["unusable"]:
        print("clspan: `clspan doctor` gives the fixes", file=sys.stderr)
    elif not report["nodes"]:
        raise ClusterError(NO_NODES)
    devices = (device for node in report["nodes"] for device in node["devices"])
    return int(bool(report["unusable"]) or any(device["problem"] for device in devices))


def _list(lister: NodeLister, options: argparse.Namespace) -> Record:
    report = lister.listing()
    if options.json:
        terminal.print_json(report)
    elif report["nodes"] or report["unusable"]:
        print(nodes_tables.listing(report), flush=True)
    return report


def _watch(lister: NodeLister, options: argparse.Namespace) -> Record:
    """Prints a report after each interval. Returns the last, if `--count` sets an end."""
    terminal.allow_escape_codes()
    report = lister.look()  # shares and rates need a start
    pause = min(options.interval, _FIRST_LOOK_SECONDS)
    for _ in range(options.count) if options.count else itertools.count():
        time.sleep(pause)
        report, pause = lister.look(), options.interval
        if options.json:
            terminal.print_json({"time": time.time(), **report}, indent=None)
        elif sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
            text = nodes_tables.live(report, time.strftime("%X"), shutil.get_terminal_size())
            print(_HOME_AND_CLEAR + text, flush=True)
        else:
            print(nodes_tables.live(report, time.strftime("%X")), end="\n\n", flush=True)
    return report
