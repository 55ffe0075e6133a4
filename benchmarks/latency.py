"""A tiny launch on a resident array, beside PoCL-Remote, which does not encrypt.

POCL_REMOTE names the prefix of a PoCL built with its remote driver, such as one made by
`micromamba create -p PREFIX -c conda-forge pocl-remote pocl-cpu`.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from comparison import AGAINST, NOTES, Comparison, comparison
from contender import Configurations, Work, contender, only, tls_cluster
from measure import CORES, IS_TINY, ROUNDS, judge, print_row, print_text

SOURCE = "kernel void bump(global int *x) { x[get_global_id(0)] += 1; }"
SIZE, LAUNCHES = 64, 10 if IS_TINY else 1000
# clspan's time, over the peer's when that waits for each launch.
TARGETS = {"waiting for each": "<= 0.8", "queued": "<= 0.15"}
_PORT, ATTEMPTS, _HANDSHAKE_SECONDS = 10998, 15, 2


def tiny_launch() -> None:
    from machines import NotAllowed

    if AGAINST:
        with comparison() as sides:
            for work in TARGETS:
                sides.measure(in_clspan, in_clspan, work != "queued").show(work, per_launch)
        return
    if "POCL_REMOTE" not in os.environ:
        raise NotAllowed("POCL_REMOTE is not set")
    # pocld listens on every address, with no authentication, so it gets a network of its own.
    inside = 'ip link set lo up && exec "$0" "$1"'
    subprocess.run(["unshare", "-rn", "sh", "-c", inside, sys.executable, __file__], check=True)


def in_clspan(is_blocking: bool) -> Configurations:
    def launch_all() -> None:
        for _ in range(LAUNCHES):
            run = bump((SIZE,), None, array)
            if is_blocking:
                run.wait()
        cluster.finish()

    cluster = tls_cluster()
    bump, array = cluster.program(SOURCE).bump, cluster.zeros(SIZE, np.int32)
    return only(Work(launch_all, lambda _: array.get()))


@functools.cache
def remote_queue() -> Any:
    import pyopencl as cl

    signal.alarm(_HANDSHAKE_SECONDS)  # ends the process
    (platform,) = (each for each in cl.get_platforms() if "REMOTE" in each.version)
    queue = cl.CommandQueue(cl.Context(platform.get_devices()))
    signal.alarm(0)
    return queue


def connect() -> Configurations:
    return only(Work(remote_queue, lambda queue: queue.device.platform.version))


def in_pocl_remote(is_blocking: bool) -> Configurations:
    import pyopencl as cl

    def launch_all() -> None:
        for _ in range(LAUNCHES):
            event = cl.enqueue_nd_range_kernel(queue, kernel, (SIZE,), None)
            if is_blocking:
                event.wait()
        queue.finish()

    def fetch(_: object) -> np.ndarray:
        cl.enqueue_copy(queue, counts, buffer)
        return counts

    queue, counts = remote_queue(), np.zeros(SIZE, np.int32)
    kernel = cl.Program(queue.context, SOURCE).build().bump
    buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, counts.nbytes)
    cl.enqueue_copy(queue, buffer, counts)
    kernel.set_args(buffer)
    return only(Work(launch_all, fetch))


@contextlib.contextmanager
def pocl_daemon() -> Iterator[dict[str, str]]:
    """Starts pocld, and gives the environment of its client. Call it in a private network."""
    prefix = Path(os.environ["POCL_REMOTE"])
    driver = {"OCL_ICD_VENDORS": str(prefix / "etc/OpenCL/vendors"), "POCL_DISCOVERY": "0"}
    client = {"POCL_DEVICES": "remote", "POCL_REMOTE0_PARAMETERS": f"127.0.0.1:{_PORT}/0"}
    with contextlib.ExitStack() as stack:
        cache = stack.enter_context(tempfile.TemporaryDirectory())
        daemon = subprocess.Popen(
            [prefix / "bin/pocld", "-a", "127.0.0.1", "-p", str(_PORT)],
            env={**os.environ, **driver, "POCL_DEVICES": "cpu", "POCL_CACHE_DIR": cache},
            stdout=subprocess.DEVNULL,
        )
        stack.enter_context(daemon)
        stack.callback(daemon.kill)
        time.sleep(0.5)
        yield {**driver, **client}


@contextlib.contextmanager
def pocl_remote() -> Iterator[tuple[Callable[..., Any], float] | None]:
    """The peer, and its seconds to connect. Its handshake often hangs, so it has many tries.

    Gives None if they all fail.
    """
    for _ in range(ATTEMPTS):
        with pocl_daemon() as settings, contender(True, **settings) as peer:
            try:
                seconds = peer("begin", connect, (), 1)
            except EOFError:
                continue
            yield peer, seconds
            return
    yield None


def alone(ours: Callable[..., Any]) -> None:
    for number, work in enumerate(TARGETS):
        first = ours("begin", in_clspan, [work != "queued"], CORES)
        seconds = statistics.median(ours("turn") for _ in range(ROUNDS))
        assert (ours("result") % LAUNCHES == 0).all()
        cold = "" if number else f"{first:.2f} s"
        print_row({"work": work, "clspan": per_launch(seconds), "clspan, cold": cold})
    print_text(f"There is no peer: PoCL-Remote did not connect in {ATTEMPTS} tries.")


def per_launch(seconds: float) -> str:
    return f"{seconds / LAUNCHES * 1e6:.0f} µs"


def main() -> None:
    with contender(False) as ours, pocl_remote() as connected:
        if not connected:
            alone(ours)
            return
        peer, connecting = connected
        sides, version = Comparison([ours, peer], [], [1]), peer("result")
        for work, target in TARGETS.items():
            outcome = sides.measure(in_clspan, in_pocl_remote, work != "queued")
            assert all(counts.all() and not (counts % LAUNCHES).any() for counts in outcome.results)
            if outcome.cold:
                outcome.cold[1] += connecting
            if work != "queued":
                blocking = outcome.warm[1]
            figure = outcome.warm[0] / blocking
            outcome.show(work, per_launch, **{"over the peer's wait": f"{figure:.2f}"})
            judge(f"{work}, over the peer's time when it waits for each", figure, target)
    release = re.search(r"PoCL [^ ,]+", version)[0]
    print_text(" ".join([f"The peer is {release}, with its remote driver.", *NOTES]))


if __name__ == "__main__":
    main()
