"""A tiny launch on a resident array, beside PoCL-Remote, which does not encrypt.

POCL_REMOTE names the prefix of a PoCL built with its remote driver, such as one made by
`micromamba create -p PREFIX -c conda-forge pocl-remote pocl-cpu`.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from measure import medians, report, services

from master import Cluster

SOURCE = "kernel void bump(global int *x) { x[get_global_id(0)] += 1; }"
SIZE, LAUNCHES = 64, 1000
_PORT = 10998


def tiny_launch() -> None:
    if "POCL_REMOTE" not in os.environ:
        print("latency is skipped: POCL_REMOTE is not set", file=sys.stderr)
        return
    # pocld listens on every address, with no authentication, so it gets a network of its own.
    inside = 'ip link set lo up && exec "$0" "$1"'
    subprocess.run(["unshare", "-rn", "sh", "-c", inside, sys.executable, __file__], check=True)


@contextlib.contextmanager
def pocl_remote() -> Iterator[Any]:
    prefix = Path(os.environ["POCL_REMOTE"])
    common = {"OCL_ICD_VENDORS": str(prefix / "etc/OpenCL/vendors"), "POCL_DISCOVERY": "0"}
    daemon = subprocess.Popen(
        [prefix / "bin/pocld", "-a", "127.0.0.1", "-p", str(_PORT)],
        env={**os.environ, **common, "POCL_DEVICES": "cpu"},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    try:
        time.sleep(2)
        os.environ.update(
            common, POCL_DEVICES="remote", POCL_REMOTE0_PARAMETERS=f"127.0.0.1:{_PORT}/0"
        )
        import pyopencl as cl

        (platform,) = (each for each in cl.get_platforms() if "remote" in each.version.lower())
        yield cl.CommandQueue(cl.Context(platform.get_devices()))
    finally:
        daemon.kill()


def main() -> None:
    with services(1) as addresses, Cluster(addresses) as cluster, pocl_remote() as queue:
        import pyopencl as cl

        bump, array = cluster.program(SOURCE).bump, cluster.zeros(SIZE, np.int32)
        kernel = cl.Program(queue.context, SOURCE).build().bump
        buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, 4 * SIZE)
        turns = range(LAUNCHES)
        for work, ours, peer, target in [
            (
                "blocking",
                lambda: all(bump((SIZE,), None, array).wait() for _ in turns),
                lambda: [kernel(queue, (SIZE,), None, buffer).wait() for _ in turns],
                "<= 1.5",
            ),
            (
                "queued",
                lambda: (all(bump((SIZE,), None, array) for _ in turns), cluster.finish()),
                lambda: (all(kernel(queue, (SIZE,), None, buffer) for _ in turns), queue.finish()),
                "<= 0.5",
            ),
        ]:
            seconds = medians(ours, peer)
            times = (f"{each / LAUNCHES * 1e6:.0f} µs" for each in seconds)
            ratio = seconds[0] / seconds[1]
            report(f"tiny launch, {work}, beside PoCL-Remote", *times, ratio, target)
        assert array[0] % LAUNCHES == 0 < array[0]


if __name__ == "__main__":
    main()
