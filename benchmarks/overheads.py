"""What `clspan run` adds to a program: at its start, for each launch, and for each byte."""

from __future__ import annotations

import contextlib
import os
import re
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from latency import ATTEMPTS, SOURCE, pocl_daemon
from measure import IS_TINY, ROUNDS, judge, medians, print_row, print_text, services
from unchanged import (
    QUEUED,
    READING,
    TIMED_CALLS,
    WAITING,
    Launcher,
    TimedCalls,
    clspan_run,
    compiled,
    in_turns,
    plain,
)

KERNEL_SECONDS = 0.010
HEAVY_LAUNCHES, TINY_LAUNCHES = (3, 10) if IS_TINY else (100, 2000)
LARGE_BYTES = 1 << (20 if IS_TINY else 28)
_CONNECT_SECONDS = 6  # PoCL-Remote's handshake, and a build with an empty cache

FIRST_KERNEL = f"""
import numpy as np, pyopencl as cl, pyopencl.array
queue = cl.CommandQueue(cl.create_some_context(interactive=False))
x = cl.array.to_device(queue, np.zeros(64, np.int32))
cl.Program(queue.context, {SOURCE!r}).build().bump(queue, x.shape, None, x.data)
assert (x.get() == 1).all()
"""


def start_up() -> None:
    """Whole processes that run one tiny kernel, with warm caches."""
    with compiled(TIMED_CALLS) as program:
        programs = {"C": [program], "pyopencl": [sys.executable, "-c", FIRST_KERNEL]}
        for count in (1,) if IS_TINY else (1, 4):
            with services(count) as addresses, clspan_run("--nodes", ",".join(addresses)) as ours:
                for name, command in programs.items():
                    times = medians(*(partial(x.run, *command) for x in (ours, plain())))
                    work = f"{name}, {count} listed node{'s' * (count > 1)}"
                    cells = (f"{x:.2f} s" for x in [*times, times[0] - times[1]])
                    print_row({"work": work, **dict(zip(["clspan", "plain", "more"], cells))})
                    judge(f"{work}: seconds more", times[0] - times[1], "<= 1")


def on_a_local_node() -> None:
    """The plain driver is timed with its threads pinned and not, and the better counts."""
    with contextlib.ExitStack() as stack:
        program = stack.enter_context(compiled(TIMED_CALLS))
        ours = stack.enter_context(clspan_run("--local", 1))
        launchers = [ours, plain(POCL_AFFINITY="0"), plain(POCL_AFFINITY="1")]
        sides = [stack.enter_context(TimedCalls(launcher, program)) for launcher in launchers]
        assert all(side.platform() for side in sides)
        rounds = 100
        for _ in range(3):  # towards kernels of 10 ms on the plain driver
            for side in sides:
                side("rounds", rounds)
            seconds = min(side("heavy", 5, QUEUED) / 5 for side in sides[1:] * 2)
            rounds = max(round(rounds * KERNEL_SECONDS / seconds), 1)
        paces = {"queued": QUEUED, "waiting for each": WAITING, "reading 1 MiB after each": READING}
        for work, pace in paces.items():
            own, *peers = in_turns(*(partial(x, "heavy", HEAVY_LAUNCHES, pace) for x in sides))
            cells = [f"{each / HEAVY_LAUNCHES * 1e3:.2f} ms" for each in (own, min(peers))]
            ratio = own / min(peers)
            print_row(
                {"a launch": work, "clspan": cells[0], "plain": cells[1], "over": f"{ratio:.2f}"}
            )
            judge(f"{work}, over the plain driver's time", ratio, "<= 1.1")


def in_own_network(function: Callable[[], None]) -> None:
    """Calls a function of this file in a process whose loopback nobody else can use."""
    inside = 'ip link set lo up && exec "$0" "$@"'
    command = [sys.executable, __file__, function.__name__]
    subprocess.run(["unshare", "-rn", "sh", "-c", inside, *command], check=True)


@contextlib.contextmanager
def over_tls(program: Path) -> Iterator[TimedCalls]:
    with services(1) as (address,), clspan_run("--nodes", address) as launcher:  # noqa: SIM117
        with TimedCalls(launcher, program) as ours:
            assert ours.platform()
            yield ours


def tiny_launch() -> None:
    from machines import NotAllowed

    if "POCL_REMOTE" not in os.environ:
        raise NotAllowed("POCL_REMOTE is not set")
    in_own_network(compare_launches)  # pocld listens on every address, with no authentication


@contextlib.contextmanager
def on_pocl_remote(program: Path) -> Iterator[tuple[TimedCalls, str]]:
    """The program, and its platform's version. The handshake often hangs, so it has many tries."""
    for _ in range(ATTEMPTS):
        with pocl_daemon() as settings, TimedCalls(Launcher([], settings), program) as peer:
            alarm = threading.Timer(_CONNECT_SECONDS, peer.process.kill)
            alarm.start()
            version = peer.platform()
            alarm.cancel()
            if version:
                assert "REMOTE" in version, version
                yield peer, version
                return
    raise TimeoutError(f"PoCL-Remote did not connect in {ATTEMPTS} tries")


def compare_launches() -> None:
    with compiled(TIMED_CALLS) as program, on_pocl_remote(program) as (peer, version):  # noqa: SIM117
        with over_tls(program) as ours:
            sides = [(side, pace) for pace in (WAITING, QUEUED) for side in (ours, peer)]
            times = in_turns(*(partial(side, "tiny", TINY_LAUNCHES, pace) for side, pace in sides))
    rows = [("waiting for each", *times[:2], "<= 1.0"), ("queued", *times[2:], "<= 0.25")]
    for work, own, peers, target in rows:
        cells = {"work": work, "clspan": own, "peer": peers}
        cells |= {
            side: f"{cells[side] / TINY_LAUNCHES * 1e6:.0f} µs" for side in ("clspan", "peer")
        }
        cells["over the peer's"] = f"{own / peers:.2f}"
        cells["over the peer's wait"] = f"{own / times[1]:.2f}"
        print_row(cells)
        judge(f"{work}, over the peer's time when it waits for each", own / times[1], target)
    print_text(f"The peer is {re.search(r'PoCL [^ ,]+', version)[0]}, with its remote driver.")


def large_buffer() -> None:
    in_own_network(compare_transfers)  # so that the bytes on loopback can be counted


def compare_transfers() -> None:
    """Each turn writes a buffer, changes it with a kernel, and reads it."""
    from master import Cluster

    def on_cluster_array(work: str, _: int = 0) -> float:
        if work == "write":
            values[:] = values[0] + 1000
        started = time.perf_counter()
        if work == "write":
            array.set(values)
        elif work == "change":
            bump(array.shape, None, array)
        else:
            fetched = array.get()
        cluster.finish()
        seconds = time.perf_counter() - started
        assert work != "read" or np.array_equal(fetched, values + 1)
        return seconds

    def carried() -> int:
        return psutil.net_io_counters(pernic=True)["lo"].bytes_sent

    def turn(side: Callable[..., float]) -> dict[str, float]:
        """Leaves out work whose bytes did not travel, as when a checkpoint has fetched them."""
        times = {}
        for work in "write", "change", "read":
            before = carried()
            seconds = side(work, LARGE_BYTES)
            if carried() - before >= LARGE_BYTES:
                times[work] = seconds
        time.sleep(0.2)
        return times

    values = np.zeros(LARGE_BYTES // 4, np.int32)
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(over_tls(stack.enter_context(compiled(TIMED_CALLS))))
        cluster = stack.enter_context(Cluster(stack.enter_context(services(1))))
        bump, array = cluster.program(SOURCE).bump, cluster.array(values)
        turns = [(turn(ours), turn(on_cluster_array)) for _ in range(2 * ROUNDS + 1)][1:]
    for work in "write", "read":
        times = [[each[work] for each in side if work in each] for side in zip(*turns)]
        assert all(times), f"in no turn did a {work} carry its bytes: {times}"
        own, peers = (LARGE_BYTES / statistics.median(each) for each in times)
        cells = {
            "work": f"{work}, {LARGE_BYTES / 1e6:.0f} MB",
            "clspan run": f"{own / 1e6:.0f} MB/s",
        }
        cells |= {"cluster array": f"{peers / 1e6:.0f} MB/s", "ratio": f"{own / peers:.2f}"}
        print_row({**cells, "turns that count": f"{len(times[0])}; {len(times[1])}"})
        judge(f"{work}, over a cluster array's rate", own / peers, ">= 0.9")


if __name__ == "__main__":
    globals()[sys.argv[1]]()
