"""`clspan deploy`: installs, upgrades or removes nodes over SSH."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

from node.keys import ClusterKey

from ..cluster import Cluster
from ..errors import ClusterError
from ..launch.deploy import Deployment, HostReport
from ..launch.deploy_key import replace_key
from ..launch.ssh import Ssh
from ..net.addresses import Address, HostEntry, parse_hosts, read_hosts

_ABOUT = """\
Installs or upgrades the node on each host over SSH: the driver packages, this
version of the node, the cluster key and the systemd unit. Then checks that it
computes. A host runs Raspberry Pi OS, Debian or Ubuntu, and lets you in by SSH
key, as root or with sudo that needs no password."""
_EXAMPLES = """\
examples:
  clspan deploy pi@pi1.local pi@pi2.local
  clspan deploy --hosts hosts.txt --replace-key
  clspan deploy -i key.pem ubuntu@gpu1

exit codes: 0 every host succeeded, 1 one failed, 2 bad arguments, 130 interrupted"""
_KERNEL = "kernel void square(global int *x) { int i = get_global_id(0); x[i] = i * i; }"


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "deploy",
        help="install, upgrade or remove nodes over SSH",
        description=_ABOUT,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("hosts", nargs="*", metavar="HOST", help="[user@]host[:port]; the port is SSH's")
    listed = "a file of hosts; # starts a comment"
    add("-f", "--hosts", dest="files", action="append", type=Path, metavar="FILE", help=listed)
    either = parser.add_mutually_exclusive_group().add_argument
    either("--remove", action="store_true", help="delete the node, its settings and its key")
    either("--replace-key", action="store_true", help="move the hosts and this one to a new key")
    add("-j", "--jobs", type=int, default=16, metavar="N", help="hosts at once (default: 16)")
    add("--json", action="store_true", help="print a list with one object for each host")
    to_ssh = parser.add_argument_group("passed to ssh").add_argument
    to_ssh("-i", action="append", default=[], metavar="FILE", help="an SSH key, such as EC2's")
    to_ssh("-F", action="append", default=[], metavar="FILE", help="an SSH configuration file")
    to_ssh("-o", action="append", default=[], metavar="OPTION", help="such as ProxyJump=gateway")
    parser.set_defaults(run=functools.partial(run, parser))


def run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    try:
        hosts, ssh_options = _hosts(options), _ssh_options(options)
        if options.jobs < 1:
            raise ValueError("--jobs must be at least 1")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    deployment = Deployment(Ssh(ssh_options), options.jobs, _log, _check)
    key = None if options.remove else ClusterKey()
    if key and key.is_new:
        _log("clspan", f"made a new cluster key, {key.path}")
    if key and options.replace_key:
        advice = "some nodes may hold the new key, so run the same command again"
        try:
            reports, kept = replace_key(deployment, hosts, key)
        except KeyboardInterrupt:
            _log("clspan", advice)
            raise
        change = f"is new, and the old key is in {kept}" if kept else f"is unchanged; {advice}"
        _log("clspan", f"{key.path} {change}")
    else:
        reports = deployment.run(hosts, "install" if key else "remove", key)
    if options.json:
        print(json.dumps(list(map(dataclasses.asdict, reports)), indent=2))
    else:
        print("\n".join(map(_describe, reports)))
    return 0 if all(report.ok for report in reports) else 1


def _hosts(options: argparse.Namespace) -> list[HostEntry]:
    hosts = []
    for word in options.hosts:
        if "@" not in word and os.path.isfile(word):
            raise ValueError(f"{word} is a file: write --hosts {word}, or USER@{word} for a host")
        hosts += parse_hosts(word)
    for file in options.files or ():
        hosts += read_hosts(file)
    if not hosts:
        raise ValueError("no host is listed; name some, or a file of them with --hosts")
    return list(dict.fromkeys(hosts))


def _ssh_options(options: argparse.Namespace) -> list[str]:
    for file in options.i:  # ssh would only warn, and then blame the login
        if not os.path.exists(os.path.expanduser(file)):
            raise ValueError(f"the SSH key {file} does not exist")
    return [
        word for flag in "iFo" for value in getattr(options, flag) for word in (f"-{flag}", value)
    ]


def _check(address: Address, key: ClusterKey) -> list[str]:
    """Runs a kernel on each device of a new node, and returns the devices' models."""
    with Cluster([str(address)], key=key.path, kernel_timeout=180) as cluster:
        for device in cluster.devices:
            squares = np.zeros(96, np.int32)
            cluster.on(device).program(_KERNEL).square(squares.shape, None, squares)
            if not np.array_equal(squares, np.arange(96) ** 2):
                raise ClusterError(f"{device.name} ({device.model}) gave a wrong answer")
        return [device.model for device in cluster.devices]


def _describe(report: HostReport) -> str:
    line = f"{report.host}: {report.status}"
    if report.ok and report.checked:
        line += f"; {report.address} computes on {', '.join(report.devices)}"
        line += f" (checked {report.checked})"
    elif not report.ok and report.status != "failed":
        line += ", but the check failed"
    return "\n  ".join(map(_printable, [line, *(report.error or "").splitlines(), *report.notes]))


def _log(subject: object, text: str) -> None:
    sys.stderr.write(_printable(f"{subject}: {text}") + "\n")


def _printable(text: str) -> str:
    """Blanks control characters, so that a host's output cannot steer the terminal."""
    return "".join(each if each.isprintable() else " " for each in text)
