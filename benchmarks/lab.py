"""Builds an emulated cluster on this Linux machine, and runs a command or a shell as its master."""

from __future__ import annotations

import argparse
import contextlib
import functools
import itertools
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import psutil
from measure import services  # which also puts tests/ on the path

# isort: split
from machines import Lan, Machine, NotAllowed, has_ended
from services import Service, wait_until

from master import Cluster
from node.keys import ClusterKey
from node.wire import DEFAULT_PORT

MOST_NODES = 250


class Counters(NamedTuple):
    """Bytes that have left and reached a machine, with their headers."""

    sent: int
    received: int


@dataclass(eq=False)
class Host:
    """A machine of the lab. All but the master's run a service."""

    name: str
    machine: Machine
    address: str
    options: tuple[Any, ...] = ()
    service: Service | None = None

    @property
    def processes(self) -> list[psutil.Process]:
        """The supervisor, and then its workers."""
        if not self.service or self.service.process.poll() is not None:
            return []
        return [psutil.Process(self.service.process.pid), *self.service.workers]


def bits_per_second(speed: str) -> float:
    match = re.fullmatch(r"(\d+\.?\d*)([kmg])bit", speed.lower())
    if not match or not float(match[1]):
        raise ValueError(f"{speed!r} is not a speed such as 100mbit or 1gbit")
    return float(match[1]) * 1000 ** " kmg".index(match[2])


def matmul_rate(cluster: Cluster, n: int) -> float:
    """Operations a second, in kernels, of a cluster that has one device."""
    a = cluster.zeros((n, n), np.float32)
    cluster.matmul(a, a)
    assert cluster.last_run
    return 2 * n**3 / cluster.last_run.kernel_seconds


@functools.cache
def core_gflops() -> float:
    """Below full duty a node counts CPU time, so other work on this machine matters little."""
    duty = 0.5
    with mock.patch.dict(os.environ, CLSPAN_INTERFACES="127.0.0.1"):  # noqa: SIM117
        with services(1, "--threads", 1, "--duty", duty) as addresses, Cluster(addresses) as alone:
            return float(np.median([matmul_rate(alone, 1280) for _ in range(7)])) / duty / 1e9


def duty_for(gflops: float) -> float:
    if gflops > core_gflops():
        raise ValueError(f"a core of this machine makes only {core_gflops():.0f} GFLOP/s")
    return gflops / core_gflops()


class Lab(Lan):
    """A master's machine and `nodes` one-core nodes, named n1, n2 and so on, on one switch.

    `duty` and `gflops` are a number, or a list that is dealt to the nodes in turn. A link of None
    is not shaped. `options` go to every service.
    """

    def __init__(
        self,
        nodes: int,
        link: str | None = "100mbit",
        *,
        master_link: str | None = None,
        duty: float | Sequence[float] = 1.0,
        gflops: float | Sequence[float] | None = None,
        options: Sequence[Any] = (),
    ) -> None:
        super().__init__()
        self.nodes: list[Host] = []
        self._link, self._options = link, tuple(options)
        self._numbers = itertools.count(1)
        self._blocked: set[tuple[Host, str]] = set()
        try:
            self.master = self._host("master", master_link or link)
            duties = np.ravel(duty) if gflops is None else map(duty_for, np.ravel(gflops))
            self._duties = itertools.cycle(duties)
            for node in [self.add(wait=False) for _ in range(nodes)]:
                self.await_service(node)
        except BaseException:
            self.close()
            raise

    @contextlib.contextmanager
    def cluster(self, **options: Any) -> Iterator[Cluster]:
        """A cluster of this process, on the master's machine. It waits for every node."""
        options = {"min_nodes": len(options.get("nodes") or self.nodes), **options}
        with self.as_master(), self.master.machine.call(lambda: Cluster(**options)) as cluster:
            yield cluster

    def as_master(self) -> contextlib.AbstractContextManager[Any]:
        """Gives this process the master's environment."""
        return mock.patch.dict(os.environ, CLSPAN_INTERFACES=self.master.address, CLSPAN_NODES="")

    def add(self, duty: float | None = None, link: str | None = None, wait: bool = True) -> Host:
        node = self._host(f"n{len(self.nodes) + 1}", link or self._link)
        node.options = "--name", node.name, "--duty", duty or next(self._duties), *self._options
        self.nodes.append(node)
        self.restart(node, wait=wait)
        return node

    def await_service(self, node: Host) -> None:
        assert node.service and node.service.port

    def kill(self, node: Host) -> None:
        """Its machine stays up, and so resets its connections. For a power cut, `cut` it first."""
        processes = self._signal(node, signal.SIGKILL)
        if node.service:
            node.service.process.wait()
        wait_until(lambda: all(map(has_ended, processes)))

    def freeze(self, node: Host) -> None:
        """Stops its processes. Its machine still acknowledges packets."""
        self._signal(node, signal.SIGSTOP)

    def thaw(self, node: Host) -> None:
        self._signal(node, signal.SIGCONT)

    def restart(self, node: Host, new_address: bool = False, wait: bool = True) -> None:
        self.kill(node)
        if new_address:
            old, node.address = node.address, self._new_address()
            node.machine.ip(
                f"address delete {old}/16 dev eth0", f"address add {node.address}/16 dev eth0"
            )
            self._blocked = {pair for pair in self._blocked if pair[0] is not node}
        node.service = node.machine.service("--port", DEFAULT_PORT, *node.options)
        if wait:
            self.await_service(node)

    def cut(self, host: Host) -> None:
        """Drops all that it sends or is sent, and tells nobody."""
        self.switch.ip(f"link set dev {host.machine.port} nomaster")

    def reconnect(self, host: Host) -> None:
        self.switch.ip(f"link set dev {host.machine.port} master hub")

    def partition(self, some: Iterable[Host], others: Iterable[Host]) -> None:
        """Drops packets between the two groups, but for multicast. Both still reach the rest."""
        for pair in itertools.product(some, others):
            for host, other in pair, pair[::-1]:
                wrong = f"{other.address} lladdr {self.SWITCH_ADDRESS}"
                host.machine.ip(f"neighbour replace {wrong} dev eth0 nud permanent")
                self._blocked.add((host, other.address))

    def heal(self) -> None:
        """Ends every partition."""
        while self._blocked:
            host, address = self._blocked.pop()
            host.machine.ip(f"neighbour delete {address} dev eth0")

    def counters(self, host: Host) -> Counters:
        table = Path(f"/proc/{host.machine.pid}/net/dev").read_text()
        columns = table.partition("eth0:")[2].split()
        return Counters(sent=int(columns[8]), received=int(columns[0]))

    def _host(self, name: str, link: str | None) -> Host:
        address = self._new_address()
        machine = self.machine(f"{address}/16")
        if link:
            self.shape(machine, bits_per_second(link))
        return Host(name, machine, address)

    def _new_address(self) -> str:
        return "10.77.{}.{}".format(*divmod(next(self._numbers), 256))

    def _signal(self, node: Host, number: int) -> list[psutil.Process]:
        processes = node.processes
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        return processes


def parse_options() -> argparse.Namespace:
    def numbers(text: str) -> list[float]:
        return [float(word) for word in text.split(",")]

    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--nodes", type=int, default=4, help="default: %(default)s")
    add("--link", default="100mbit", help="each link's speed, each way (default: %(default)s)")
    add("--master-link", help="the master's, if it differs")
    add("--memory", help="each node's budget, such as 512M")
    slowing = parser.add_mutually_exclusive_group().add_argument
    slowing("--duty", type=numbers, default=[1.0], metavar="F[,F...]", help="of one core, in turn")
    slowing("--gflops", type=numbers, metavar="G[,G...]", help="the same, calibrated by matmul")
    add("command", nargs="*", help="after --; the default is a shell")
    options = parser.parse_args()
    if not 1 <= options.nodes <= MOST_NODES:
        parser.error(f"--nodes must be from 1 to {MOST_NODES}")
    if not all(0 < duty <= 1 for duty in options.duty):
        parser.error("--duty must be above 0 and at most 1")
    if not all(gflops > 0 for gflops in options.gflops or ()):
        parser.error("--gflops must be above 0")
    return options


def run_as_master(lab: Lab, command: list[str]) -> int:
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
    environment = {**os.environ, "PATH": path}
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the command
    inside = [*lab.master.machine.prefix, "env", "-C", os.getcwd(), *command]
    status = subprocess.run(inside, env=environment).returncode
    return status if status >= 0 else 128 - status


def main() -> int:
    options = parse_options()
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="clspan-lab-") as folder:
        os.environ["CLSPAN_KEY"] = f"{folder}/cluster.pem"
        ClusterKey()
        try:
            lab = Lab(
                options.nodes,
                options.link,
                master_link=options.master_link,
                duty=options.duty,
                gflops=options.gflops,
                options=("--memory", options.memory) if options.memory else (),
            )
        except (NotAllowed, ValueError, AssertionError) as error:
            sys.exit(f"lab: {error}")
        with lab, lab.as_master():
            for node in lab.nodes:
                pid = node.processes[0].pid
                line = f"{node.name} at {node.address}, process {pid}, duty {node.options[3]:.3g}"
                print(f"lab: {line}, emulated {options.link}", file=sys.stderr)
            if not options.command:
                print("lab: this shell is the master's; leave it to end the lab", file=sys.stderr)
            return run_as_master(lab, options.command or [os.environ.get("SHELL", "sh")])


if __name__ == "__main__":
    sys.exit(main())
