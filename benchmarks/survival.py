"""Nodes that die, freeze and are cut off: how soon work resumes."""

from __future__ import annotations

import time
from collections.abc import Callable

import numpy as np
from lab import Host, Lab
from measure import report
from services import wait_until

from master import Cluster

HANG_SECONDS = 60

SOURCE = """
kernel void spin(global uint *x, int turns)
{
    uint value = x[0];
    for (int turn = 0; turn < turns; turn++) value = value * value + 12345;
    x[0] = value;
}
"""


def mend(lab: Lab, cluster: Cluster) -> None:
    """Undoes every fault, and waits until all are members."""
    lab.heal()
    for node in lab.nodes:
        lab.reconnect(node)
        lab.thaw(node)
        if not node.processes:
            lab.restart(node, wait=False)
    wait_until(lambda: len(cluster.nodes) == len(lab.nodes), HANG_SECONDS / 2)


def recovery() -> None:
    """The job is one task, and its node fails while computing it."""

    def cpu_seconds(node: Host) -> float:
        return sum(worker.cpu_times().user for worker in node.processes[1:])

    def measure(fault: Callable[[Host], None]) -> float:
        mend(lab, cluster)
        for node in lab.nodes:
            expected = np.ones(1, np.uint32)
            cluster.on(node.name).program(SOURCE).spin((1,), (1,), expected, turns)
        x, before = np.ones(1, np.uint32), {node: cpu_seconds(node) for node in lab.nodes}
        future = cluster.submit(cluster.program(SOURCE).spin, (1,), (1,), x, turns)
        (victim,) = wait_until(lambda: [n for n in before if cpu_seconds(n) > before[n] + 0.05])
        failed_at = time.perf_counter()
        fault(victim)
        events = future.result(HANG_SECONDS)._tally.traffic.events
        assert x == expected
        elsewhere = (each for each in events if not each.device.startswith(f"{victim.name}/"))
        return min(each.start for each in elsewhere if each.kind == "compute") - failed_at

    turns = 300_000_000
    with Lab(2, "100mbit") as lab, lab.cluster() as cluster:
        for name, fault in ("killed", lab.kill), ("frozen", lab.freeze), ("cut off", lab.cut):
            seconds = measure(fault)
            title = f"emulated: seconds until the work of a node that is {name} resumes elsewhere"
            report(title, f"{seconds:.2f} s", "", seconds, "<= 5")
