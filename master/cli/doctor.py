"""`clspan doctor`: checks this machine and the nodes, and gives the fix for each failure."""

from __future__ import annotations

import argparse
import functools
import logging
import platform
from collections.abc import Iterator
from typing import Any

from node import bootstrap, wire
from node.keys import ClusterKey
from node.version import VERSION

from ..cluster import Cluster
from ..net.addresses import Address
from ..runtime.context import Context
from . import doctor_network as network
from . import doctor_throttling, terminal
from .doctor_findings import FAILED, OK, WARNING, Check, Finding
from .known_answer import generate
from .scan import NodeScan, only_on

if bootstrap.can_run_nodes():
    from . import doctor_machine as machine

_DETAILS = (
    "It changes no setting and makes no key. Exits with 1 if a check failed; warnings do not "
    "count. Having no other nodes is not a failure, nor is lacking a driver if a node computes."
)
_QUICK_SECONDS = 20
_LISTING_SECONDS = 220  # a busy driver gets 180 s, and then the default loader gets 30
_UPGRADE = "install the same release of clspan on both; `clspan deploy HOST` upgrades a node"
_MULTICAST_FIX = "let UDP port 5353 through the firewall, or list the nodes in CLSPAN_NODES"
_KERNEL_FIX = (
    "read the node's log (`journalctl -u clspan`), or let `clspan deploy HOST` test each device; "
    "install gcc and libc6-dev for PoCL, reinstall the driver, "
    "or leave the device out with the node's --devices"
)
_FIXES = {
    "key": "every machine needs the same key file: copy the node's here, or copy this "
    "machine's there as `clspan key` shows and restart the node",
    "protocol": _UPGRADE,
    "name": "check the spelling, or give its IP address",
    "connection": "check its address and port, that its service runs (`systemctl status clspan`), "
    "and that its firewall passes that TCP port",
}


def add_to(commands: Any) -> None:
    about = "check this machine and the nodes, and give the fix for each failure"
    parser = terminal.add_command(commands, "doctor", about, _DETAILS)
    port = "the port that a node on this machine uses or would use (default: %(default)s)"
    parser.add_argument("--port", type=_port, default=wire.DEFAULT_PORT, help=port)
    timeout = "how long a device may take to build and run the kernel"
    terminal.add_seconds(parser, "--timeout", 90, timeout)
    parser.set_defaults(run=run)


def _port(word: str) -> int:
    if not (word.isdecimal() and 0 < int(word) < 65536):
        raise argparse.ArgumentTypeError(f"give a port from 1 to 65535, not {word!r}")
    return int(word)


def run(options: argparse.Namespace) -> int:
    logging.getLogger("clspan").setLevel(logging.ERROR)  # the findings say it all
    findings = []
    for finding in _examine(options):
        findings.append(finding)
        if not options.json:
            _show(finding)
    failures = sum(finding.status == FAILED for finding in findings)
    warnings = sum(finding.status == WARNING for finding in findings)
    if options.json:
        terminal.print_json({"ok": not failures, "checks": [each._asdict() for each in findings]})
    else:
        print(f"\nfailures: {failures}, warnings: {warnings}")
    return int(failures > 0)


def _show(finding: Finding) -> None:
    margin = "\n" + " " * 21
    text = finding.detail.strip() + (f"\nfix: {finding.fix}" if finding.fix else "")
    text = terminal.printable_lines(text).replace("\n", margin)
    print(f"{finding.status:9}{finding.check:12}{text}", flush=True)


def _examine(options: argparse.Namespace) -> Iterator[Finding]:
    """Runs every check, and yields the findings as they come."""
    versions = f"clspan {VERSION}, protocol {wire.PROTOCOL}, Python {platform.python_version()}"
    yield Finding("version", OK, versions)
    drivers = Check("driver", _drivers, _LISTING_SECONDS, _driver_fix())
    yield (encryption := network.encryption())
    has_working_node = False
    if encryption.status != FAILED:  # or the key and the nodes would seem to be at fault
        keys: list[ClusterKey] = []
        key_file = functools.partial(network.key_file, keys)
        yield from Check("key", key_file, _QUICK_SECONDS, network.KEY_FIX).findings()
        for finding in _network(options, keys[0] if keys else None):
            has_working_node |= finding[:2] == ("kernel", OK)
            yield finding

    fix = "check that `vcgencmd get_throttled` answers"
    yield from Check("throttling", doctor_throttling.this_machine, _QUICK_SECONDS, fix).findings()
    found = drivers.findings()
    for finding in found:
        if finding.status == FAILED and has_working_node:
            detail = f"{finding.detail}. This machine can be a master, but not a node"
            finding = finding._replace(status=WARNING, detail=detail)
        yield finding
    if any(finding[:2] == ("driver", OK) for finding in found):
        seconds = _LISTING_SECONDS + options.timeout
        own = functools.partial(_own_devices, options.timeout)
        yield from Check("kernel", own, seconds, _driver_fix(), "this machine").findings()


def _drivers() -> Iterator[Finding]:
    if bootstrap.can_run_nodes():
        yield from machine.drivers()
    else:
        yield Finding("driver", FAILED, bootstrap.NEEDS_UNIX, _driver_fix())


def _driver_fix() -> str:
    return machine.DRIVER_FIX if bootstrap.can_run_nodes() else "use nodes on other machines"


def _network(options: argparse.Namespace, key: ClusterKey | None) -> Iterator[Finding]:
    found = Check("interfaces", network.interfaces, _QUICK_SECONDS, network.INTERFACES_FIX)
    yield from found.findings()
    has_interfaces = all(finding.status == OK for finding in found.findings())
    own_nodes: list[str] = []
    if has_interfaces and bootstrap.can_run_nodes():
        port = functools.partial(network.port, options.port, key, own_nodes)
        yield from Check("port", port, _QUICK_SECONDS, "try another with --port").findings()
    try:
        addresses = terminal.listed_nodes(options)
    except ValueError as error:
        yield Finding("node", FAILED, str(error), "correct CLSPAN_NODES, or unset it")
        return
    if addresses:
        yield Finding("discovery", OK, "not used, since the nodes are listed")
    elif has_interfaces:
        yield from Check("discovery", network.multicast, _QUICK_SECONDS, _MULTICAST_FIX).findings()
    else:
        return
    nodes = functools.partial(_nodes, addresses, key, own_nodes, options.timeout)
    seconds = _QUICK_SECONDS + options.timeout
    yield from Check("node", nodes, seconds, _FIXES["connection"]).findings()


def _nodes(
    addresses: list[Address], key: ClusterKey | None, own_nodes: list[str], timeout: float
) -> Iterator[Finding]:
    with NodeScan(addresses, key) as scan:
        links = scan.context.fleet.links
        unusable = scan.unusable()
        if scan.browse_problem:
            yield Finding("discovery", WARNING, scan.browse_problem, _MULTICAST_FIX)
        elif not addresses:
            heard = {link.description["instance"] for link in links}
            yield _discovery(len(links) + len(unusable), heard.issuperset(own_nodes))
        for each in unusable:
            yield Finding("node", FAILED, f"{each.node}: {each.problem}", _FIXES[each.cause])
        for link in links:
            version = link.description.get("version")
            accepts = f"{link.name} ({link.address}) accepts the key"
            cipher = link.description["cipher"]
            if version == VERSION:
                yield Finding("node", OK, f"{accepts}, and runs clspan {version}\ncipher: {cipher}")
            else:
                release = f"clspan {version}" if version else "an earlier clspan"
                detail = f"{accepts} and can be used, but runs {release}"
                yield Finding("node", WARNING, detail, _UPGRADE)
        yield from doctor_throttling.nodes(scan.context)
        yield from _kernels(scan.context, timeout, _KERNEL_FIX)


def _discovery(count: int, hears_own_node: bool) -> Finding:
    if not hears_own_node:
        return Finding("discovery", FAILED, "this machine's own node is not heard", _MULTICAST_FIX)
    if count:
        return Finding("discovery", OK, f"nodes heard: {count}")
    detail = "no node is heard"
    if bootstrap.can_run_nodes():
        detail += ", so Cluster() will start one on this machine"
    return Finding("discovery", OK, f"{detail}\nIf you expect some, {_MULTICAST_FIX}")


def _own_devices(timeout: float) -> Iterator[Finding]:
    with Cluster.local() as cluster:
        yield from _kernels(cluster._context, timeout, machine.DRIVER_FIX)
        cluster._shut_down()  # without waiting for a kernel that hangs


def _kernels(context: Context, timeout: float, fix: str) -> Iterator[Finding]:
    def examine(name: str) -> Iterator[Finding]:
        generate(only_on(context, [name]), count=768, steps=10)
        yield Finding("kernel", OK, f"{name} gives the known answer")

    names = [device.name for device in context.fleet.devices]
    checks = [Check("kernel", functools.partial(examine, n), timeout, fix, n) for n in names]
    for check in checks:
        yield from check.findings()
