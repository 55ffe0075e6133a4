"""`clspan nodes`: lists the nodes, with their devices, memory, speed, load and temperature."""

from __future__ import annotations

import argparse
import asyncio
import itertools
import logging
import shutil
import sys
import time
import weakref
from typing import Any

import numpy as np

from node import wire

from ..display.markup import printable
from ..errors import ClusterError
from ..net.link import Link
from ..net.outcome import Outcome, spawn, together
from ..ops.tuning import Tuner
from ..runtime.device import RemoteDevice
from ..runtime.report import format_size
from . import terminal
from .scan import NO_NODES, NodeScan, existing_key

_DETAILS = (
    "GFLOP/s is the float32 matrix product's rate, measured once for each model of device and "
    "then remembered. LOAD is the one-minute load average over the number of cores. "
    "Exits with 1 if there is no node, or one cannot be used."
)
_HEADINGS = "NODE", "ADDRESS", "VERSION", "LOAD", "TEMP", "IN USE"
_DEVICE_HEADINGS = "DEVICE", "MEMORY", "GFLOP/s", "MODEL"
_STATUS_SECONDS = 2
_TUNING_SECONDS = 300  # several builds, of up to 30 s each on a slow Pi
_HOME_AND_CLEAR = "\x1b[H\x1b[J"

Record = dict[str, Any]


def add_to(commands: Any) -> None:
    about = "list the nodes, with their devices, memory, speed, load and temperature"
    parser = terminal.add_command(commands, "nodes", about, _DETAILS)
    add = parser.add_argument
    add("--watch", action="store_true", help="until Ctrl-C; with --json, one line each time")
    terminal.add_seconds(parser, "--interval", 2, "how often --watch looks")
    add("--no-speed", action="store_true", help="run nothing on the devices")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    with NodeScan(terminal.listed_nodes(options), existing_key()) as scan:
        if scan.browse_problem:
            raise ClusterError(f"{scan.browse_problem}; run `clspan doctor`, or name the nodes")
        lister = _Lister(scan, measures=not options.no_speed)
        if options.watch:
            _watch(lister, options)
        report = lister.take(_TUNING_SECONDS)
    if options.json:
        terminal.print_json(report)
    elif report["nodes"] or report["unusable"]:
        print(_render(report))
    if report["unusable"]:
        print("clspan: `clspan doctor` gives the fixes", file=sys.stderr)
    elif not report["nodes"]:
        raise ClusterError(NO_NODES)
    devices = (device for node in report["nodes"] for device in node["devices"])
    return int(bool(report["unusable"]) or any(device["problem"] for device in devices))


def _watch(lister: _Lister, options: argparse.Namespace) -> None:
    logging.getLogger("clspan").setLevel(logging.ERROR)  # the table tells who has left
    terminal.allow_escape_codes()
    while True:
        report = lister.take(patience=0)
        if options.json:
            terminal.print_json(report, indent=None)
        else:
            is_screen = sys.stdout.isatty()
            text = _render(report, shutil.get_terminal_size().columns if is_screen else None)
            heading = _HOME_AND_CLEAR * is_screen + time.strftime("%X")
            print(f"{heading}\n{text or 'no node yet'}\n", flush=True)
        time.sleep(options.interval)


class _Lister:
    """Asks the nodes about themselves, and measures each device's speed once."""

    def __init__(self, scan: NodeScan, measures: bool) -> None:
        self._scan, self._measures = scan, measures
        self._speeds = weakref.WeakKeyDictionary[RemoteDevice, Outcome]()
        self._tasks: set[asyncio.Future[None]] = set()

    def take(self, patience: float) -> Record:
        """Returns the report. Speeds not known after `patience` seconds wait for the next one."""
        report: Record = self._scan.context.engine.call(lambda _: self._take(patience))
        return report

    async def _take(self, patience: float) -> Record:
        fleet = self._scan.context.fleet
        # First, since measuring speeds would add to the load and the heat.
        links = list(dict.fromkeys(device.link for device in fleet.devices))
        nodes = dict(zip(links, await together(map(_describe, links))))
        if self._measures:
            await together([self._speed(device).settled(patience) for device in fleet.devices])
        present = []
        for link, devices in itertools.groupby(fleet.devices, lambda device: device.link):
            if link in nodes:
                present.append({**nodes[link], "devices": list(map(self._device, devices))})
        return {"nodes": present, "unusable": [each._asdict() for each in self._scan.unusable()]}

    def _speed(self, device: RemoteDevice) -> Outcome:
        async def measure(outcome: Outcome) -> None:
            try:
                tuned = await Tuner.of(self._scan.context, np.dtype(np.float32)).tuned_for(device)
                outcome.settle(tuned.usual / 1e9)
            except ClusterError as error:
                outcome.settle(error=error)

        if device not in self._speeds:
            self._speeds[device] = Outcome()
            spawn(measure(self._speeds[device]), self._tasks)
        return self._speeds[device]

    def _device(self, device: RemoteDevice) -> Record:
        speed = self._speeds.get(device, Outcome())
        fields = "name", "type", "model", "platform", "driver", "memory"
        return {
            **{field: getattr(device.record, field) for field in fields},
            "gflops": speed.value,
            "problem": str(speed.error) if speed.error else None,
        }


async def _describe(link: Link) -> Record:
    status: Record = {}
    if wire.STATUS in link.description.get("extras", ()):
        answer = link.ask(wire.STATUS)
        await answer.settled(_STATUS_SECONDS)
        status = answer.value or {}
    return {
        "name": link.name,
        "address": link.address,
        "version": link.description.get("version"),
        "cipher": link.description["cipher"],
        "memory": link.memory,
        # The figure comes with every answer, so without one it is not yet known.
        "memory_in_use": link.memory - link.free_memory if status else None,
        **{field: status.get(field) for field in ("load", "cores", "temperature")},
    }


def _render(report: Record, width: int | None = None) -> str:
    """Formats a report as a table cut to `width`, followed by the problems in full."""
    rows: list[tuple[str, ...]] = [(*_HEADINGS, *_DEVICE_HEADINGS)]
    problems = [(each["node"], each["problem"]) for each in report["unusable"]]
    for node in report["nodes"]:
        own: tuple[str, ...] = (
            node["name"],
            node["address"],
            node["version"] or "-",
            "-" if node["load"] is None else f"{node['load']:.2f}/{node['cores']}",
            "-" if node["temperature"] is None else f"{node['temperature']:.0f} C",
            "-" if node["memory_in_use"] is None else format_size(node["memory_in_use"]),
        )
        for device in node["devices"]:
            speed = "-" if device["gflops"] is None else f"{device['gflops']:.1f}"
            name = device["name"].rpartition("/")[2]
            rows.append((*own, name, format_size(device["memory"]), speed, device["model"]))
            own = ("",) * len(own)
            if device["problem"]:
                problems.append((device["name"], device["problem"]))
    table = terminal.table(rows, numeric=(3, 4, 5, 7, 8)) if report["nodes"] else ""
    lines = [line[:width] for line in table.splitlines()]
    lines += (printable(f"cannot use {who}: {why}") for who, why in problems)
    return "\n".join(lines)
