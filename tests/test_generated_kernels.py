"""Footprints hold every access that random kernels really make.

KERNEL_SEEDS chooses the kernels: `5000` is the first five thousand, and `5000:6000` the next.
"""

import contextlib
import functools
import os
import random
from typing import NamedTuple

import pytest
from footprints import footprints
from generated_kernels import Kernel, program
from tracing import Fault, Tracer, excess, unsound

from master.analysis.steps import Budget

pytestmark = [pytest.mark.heavy, pytest.mark.slow]

SEEDS = range(*map(int, os.environ.get("KERNEL_SEEDS", "40").split(":")))
PROGRAMS = [SEEDS[first : first + 20] for first in range(0, len(SEEDS), 20)]
LAUNCHES = 3  # of each kernel


class Comparison(NamedTuple):
    case: str
    found: dict
    hurried: dict  # found with too few steps
    truth: dict


def comparisons(tracer, seeds):
    """A driver builds one program of many kernels much faster than many programs."""
    traced = program(Kernel(seed, traced=True) for seed in seeds)
    for seed in seeds:
        kernel, chooser = Kernel(seed), random.Random(seed)
        for number in range(LAUNCHES):
            size, local, offset, arguments, blocks = kernel.launch(number)
            launch = kernel.name, size, local, arguments
            try:
                trace = tracer.run(traced, *launch, offset, "-DLIMITS_LOOPS", room=1 << 15)
            except Fault:
                continue
            for block in blocks:
                case = f"{kernel.text}{size=} {local=} {offset=} {block=} {arguments[7:]}"
                question = program([kernel]), *launch, block, offset
                with Budget() as budget:
                    found = footprints(*question)
                with Budget(int(budget.spent * chooser.uniform(0.2, 3))):
                    hurried = footprints(*question)
                yield Comparison(case, found, hurried, trace.of(block))


@pytest.fixture(scope="module")
def compared():
    with contextlib.closing(Tracer()) as tracer:
        yield functools.lru_cache(2)(lambda seeds: list(comparisons(tracer, seeds)))


@pytest.mark.parametrize("seeds", PROGRAMS, ids=lambda seeds: f"{seeds.start}:{seeds.stop}")
def test_footprints_are_sound(compared, seeds):
    assert compared(seeds)
    for case, found, hurried, truth in compared(seeds):
        assert not unsound(found, truth), case
        assert not unsound(hurried, truth), case


def test_soundness_is_not_won_by_giving_up(compared):
    written = [
        (found[name], real)
        for seeds in PROGRAMS[-2:]
        for _, found, _, truth in compared(seeds)
        for name, real in truth.items()
        if real.writes.any()
    ]
    assert sum(excess(*each) <= 1.2 for each in written) > len(written) / 2
    assert sum(bool(footprint.overwrites) for footprint, _ in written) > len(written) / 2
