"""A tiny launch on a resident array, beside PoCL-Remote, which does not encrypt.

POCL_REMOTE names the prefix of a PoCL built with its remote driver, such as one made by
`micromamba create -p PREFIX -c conda-forge pocl-remote pocl-cpu`.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
from measure import medians, report, services

from master import Cluster

SOURCE = "kernel void bump(global int *x) { x[get_global_id(0)] += 1; }"
SIZE, LAUNCHES = 64, 1000
_PORT, _ATTEMPTS = 10998, 50


def tiny_launch() -> None:
    if "POCL_REMOTE" not in os.environ:
        print("latency is skipped: POCL_REMOTE is not set", file=sys.stderr)
        return
    # pocld listens on every address, with no authentication, so it gets a network of its own.
    inside = 'ip link set lo up && exec "$0" "$1"'
    subprocess.run(["unshare", "-rn", "sh", "-c", inside, sys.executable, __file__], check=True)


def drive_peer(orders: Connection) -> None:
    os.environ.update(POCL_DEVICES="remote", POCL_REMOTE0_PARAMETERS=f"127.0.0.1:{_PORT}/0")
    import pyopencl as cl

    (platform,) = (each for each in cl.get_platforms() if "REMOTE" in each.version)
    queue = cl.CommandQueue(cl.Context(platform.get_devices()))
    orders.send("connected")
    kernel = cl.Program(queue.context, SOURCE).build().bump
    buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, 4 * SIZE)
    while work := orders.recv():
        for _ in range(LAUNCHES):
            event = kernel(queue, (SIZE,), None, buffer)
            if work == "blocking":
                event.wait()
        orders.send(queue.finish())


def order(client: int, orders: Connection, work: str) -> None:
    """The client spins on two threads even when idle, so it is stopped between its turns."""
    os.kill(client, signal.SIGCONT)
    orders.send(work)
    orders.recv()
    os.kill(client, signal.SIGSTOP)


@contextlib.contextmanager
def pocl_remote() -> Iterator[Callable[[str], None]]:
    """Its handshake often hangs, so it is started until it connects."""
    prefix = Path(os.environ["POCL_REMOTE"])
    os.environ.update(OCL_ICD_VENDORS=str(prefix / "etc/OpenCL/vendors"), POCL_DISCOVERY="0")
    for _ in range(_ATTEMPTS):
        daemon = subprocess.Popen(
            [prefix / "bin/pocld", "-a", "127.0.0.1", "-p", str(_PORT)],
            env={**os.environ, "POCL_DEVICES": "cpu"},
            stdout=subprocess.DEVNULL,
        )
        time.sleep(0.5)
        orders, theirs = multiprocessing.Pipe()
        client = multiprocessing.get_context("spawn").Process(target=drive_peer, args=[theirs])
        client.start()
        try:
            if orders.poll(2) and orders.recv():
                yield functools.partial(order, client.pid, orders)
                return
        finally:
            client.kill()
            daemon.kill()
            daemon.wait()
    raise TimeoutError("PoCL-Remote never connected")


def main() -> None:
    def ours(work: str) -> None:
        for _ in range(LAUNCHES):
            run = bump((SIZE,), None, array)
            if work == "blocking":
                run.wait()
        cluster.finish()

    with services(1) as addresses, Cluster(addresses) as cluster, pocl_remote() as peer:
        bump, array = cluster.program(SOURCE).bump, cluster.zeros(SIZE, np.int32)
        for work, target in ("blocking", "<= 1.5"), ("queued", "<= 0.5"):
            seconds = medians(functools.partial(ours, work), functools.partial(peer, work))
            times = (f"{each / LAUNCHES * 1e6:.0f} µs" for each in seconds)
            ratio = seconds[0] / seconds[1]
            report(f"tiny launch, {work}, beside PoCL-Remote", *times, ratio, target)
        assert array[0] % LAUNCHES == 0 < array[0]


if __name__ == "__main__":
    main()
