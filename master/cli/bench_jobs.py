"""The two jobs of `clspan bench`."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..errors import KernelError
from ..ops.matmul import matmul
from ..runtime.context import Context
from ..runtime.report import Run
from .known_answer import generate

# Few, so that they travel fast, unless a GPU needs more to fill it. VC4CL's work-groups are of 12.
_FEW_GENERATORS, _MANY_GENERATORS = 3 << 12, 3 << 16
_LARGE_GROUP = 256
_WIDTH = 256  # 64 FLOP for each byte that moves
_MOST_BYTES = 512 << 20
_MOST_GROWTH, _NEAR_ENOUGH = 8, 1.5


class Workload(NamedTuple):
    """A job that can be run at any size."""

    name: str
    run: Callable[[Context, int], Run]  # at a size, checking the result
    cost: Callable[[Run], float]  # the seconds that the size is chosen by
    describe: Callable[[int], str]
    smallest: int
    largest: int

    def size_for(self, context: Context, seconds: float) -> int:
        """Finds the size that takes about `seconds`, by growing it from the smallest."""
        size = self.smallest
        while size < self.largest:
            # The faster of two, since a new size may need compiling.
            cost = min(self.cost(self.run(context, size)) for _ in range(2))
            growth = min(max(seconds / max(cost, 1e-6), 1), _MOST_GROWTH)
            size = min(round(size * growth), self.largest)
            if growth < _NEAR_ENOUGH:
                break
        return size


def workloads(context: Context) -> list[Workload]:
    traits = [device.traits for device in context.fleet.devices]
    has_gpu = any(t.type != "cpu" and t.max_work_group_size >= _LARGE_GROUP for t in traits)
    count = _MANY_GENERATORS if has_gpu else _FEW_GENERATORS
    return [
        Workload(
            "compute-heavy",
            lambda context, steps: generate(context, count, steps),
            lambda run: run.kernel_seconds,
            lambda steps: f"{count:,} random number generators take {steps:,} steps",
            16,
            1 << 30,
        ),
        Workload(
            "transfer-heavy",
            _multiply,
            lambda run: run.seconds,
            lambda rows: f"a {rows:,} x {_WIDTH} matrix times a {_WIDTH} x {_WIDTH} one",
            1024,
            _room() // (4 * _WIDTH),
        ),
    ]


def _room() -> int:
    """The most bytes for one operand. The master may have as little memory as a Pi."""
    if not hasattr(os, "sysconf"):
        return _MOST_BYTES // 2
    return min(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 16, _MOST_BYTES)


def _multiply(context: Context, rows: int) -> Run:
    # Whole numbers so small that every sum is exact, the check's too.
    random = np.random.default_rng(0)
    a, b = (random.integers(-2, 3, (n, _WIDTH), np.int8).astype(np.float32) for n in (rows, _WIDTH))
    probe = random.integers(1, 17, _WIDTH).astype(np.float32)
    product = matmul(context, a, b)
    run: Run = context.per_thread.last_run
    # Not `@`, whose BLAS threads would go on spinning through the next run.
    found = np.einsum("ij,j", product, probe)
    if wrong := np.count_nonzero(found != np.einsum("ij,j", a, np.einsum("ij,j", b, probe))):
        raise KernelError(f"{wrong} of {rows} rows from {', '.join(run.work)} are wrong")
    return run
