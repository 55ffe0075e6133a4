"""A resident stencil split between two services, beside plain pyopencl on the same driver."""

from __future__ import annotations

import functools
import os
from types import SimpleNamespace
from typing import Any

import numpy as np
from comparison import comparison
from contender import Configurations, Work, only, tls_cluster
from measure import CORES, IS_TINY
from splitting import SOURCE, STEPS, Plate

SIZE = 256 if IS_TINY else 4096
LOCAL_SIZES = None, (SIZE, 1), (256, 1), (64, 1), (64, 4), (16, 16)


def in_clspan(_: Any, start: np.ndarray) -> Configurations:
    def from_the_start(_: object) -> np.ndarray:
        fresh = Plate(tls_cluster(2), start)
        fresh.advance(STEPS)
        return fresh.now.get()

    return only(
        Work(functools.partial(Plate(tls_cluster(2), start).advance, STEPS), from_the_start)
    )


def in_pyopencl(found: Any, start: np.ndarray) -> Configurations:
    os.environ.update(found.environment)
    import pyopencl as cl

    device = cl.get_platforms()[found.platform].get_devices()[found.device]
    queue = cl.CommandQueue(cl.Context([device]))
    kernel = cl.Program(queue.context, SOURCE).build().diffuse
    buffers = [cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, start.nbytes) for _ in range(2)]
    cl.enqueue_copy(queue, buffers[0], start)

    def configure(local: tuple[int, int] | None, _: int) -> Work:
        def advance() -> None:
            for _ in range(STEPS):
                kernel(queue, start.shape, local, *buffers, np.int32(len(start)))
                buffers.reverse()
            queue.finish()

        def from_the_start(_: object) -> np.ndarray:
            cl.enqueue_copy(queue, buffers[0], start)
            advance()
            cl.enqueue_copy(queue, result := np.empty_like(start), buffers[0])
            return result

        return Work(advance, from_the_start)

    sizes = [x for x in LOCAL_SIZES if not x or np.prod(x) <= device.max_work_group_size]
    return {f"local size {local}": functools.partial(configure, local) for local in sizes}


def against_pyopencl() -> None:
    from node.drivers import find_devices

    # As plain data, since an earlier commit in the peer's place may not have the same class.
    found = SimpleNamespace(**find_devices(CORES, None)[0][0]._asdict())
    start = np.random.default_rng(0).random((SIZE, SIZE), np.float32)
    with comparison("pyopencl", threads=[CORES]) as sides:
        outcome = sides.measure(in_clspan, in_pyopencl, found, start)
    np.testing.assert_array_equal(*outcome.results)
    outcome.show(f"a step, {SIZE}²", lambda seconds: f"{seconds / STEPS * 1e3:.1f} ms", ">= 0.8")
