"""Footprints hold every access that random kernels really make.

KERNEL_SEEDS chooses the kernels: `5000` is the first five thousand, and `5000:6000` the next.
"""

import contextlib
import functools
import os
import random
from typing import NamedTuple

import pytest
from footprints import Series, footprints, solved, symbolic, traced_with_data
from generated_kernels import Kernel, program
from tracing import Fault, Tracer, excess, unsound

from master.analysis.steps import StepBudget

pytestmark = [pytest.mark.heavy, pytest.mark.slow]

SEEDS = range(*map(int, os.environ.get("KERNEL_SEEDS", "40").split(":")))
PROGRAMS = [SEEDS[first : first + 20] for first in range(0, len(SEEDS), 20)]
LAUNCHES, IN_A_SERIES = 3, 12  # of each kernel


class Comparison(NamedTuple):
    case: str
    found: dict
    hurried: dict  # found with too few steps
    bounded: dict  # found with the arrays' contents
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
            with_data = traced_with_data(program([kernel]), *launch, offset)
            for block in blocks:
                case = f"{kernel.text}{size=} {local=} {offset=} {block=} {arguments[7:]}"
                question = program([kernel]), *launch, block, offset
                with StepBudget() as budget:
                    found = footprints(*question)
                with StepBudget(int(budget.spent * chooser.uniform(0.2, 3))):
                    hurried = footprints(*question)
                yield Comparison(case, found, hurried, solved(*with_data, block), trace.of(block))


def series_of(kernel):
    """Launches whose scalars change, a few at a time, and now and then the range."""
    chooser, launch = random.Random(kernel.name), kernel.launch(0)
    for number in range(1, IN_A_SERIES + 1):
        other = kernel.launch(number)
        pairs = zip(launch.arguments, other.arguments)
        arguments = tuple(new if chooser.random() < 0.25 else old for old, new in pairs)
        launch = (other if number % 4 == 0 else launch)._replace(arguments=arguments)
        yield launch


@pytest.fixture(scope="module")
def tracer():
    with contextlib.closing(Tracer()) as tracer:
        yield tracer


@pytest.fixture(scope="module")
def compared(tracer):
    return functools.lru_cache(2)(lambda seeds: list(comparisons(tracer, seeds)))


@pytest.mark.parametrize("seeds", PROGRAMS, ids=lambda seeds: f"{seeds.start}:{seeds.stop}")
def test_footprints_are_sound(compared, seeds):
    assert compared(seeds)
    for case, *every, truth in compared(seeds):
        for found in every:
            assert not unsound(found, truth), case


@pytest.mark.parametrize("seeds", PROGRAMS[::2], ids=lambda seeds: f"{seeds.start}:{seeds.stop}")
def test_footprints_from_templates_are_sound(tracer, seeds):
    """Both those that a cluster would use, and those of traces in which everything is symbolic."""
    traced, checked = program(Kernel(seed, traced=True) for seed in seeds), 0
    for seed in seeds:
        kernel, instance = Kernel(seed), None
        series = Series(source := program([kernel]), kernel.name)
        for size, local, offset, arguments, blocks in series_of(kernel):
            launch = kernel.name, size, local, arguments
            try:
                trace = tracer.run(traced, *launch, offset, "-DLIMITS_LOOPS", room=1 << 15)
            except Fault:
                continue
            question = size, local, arguments, blocks, offset
            if forced := instance and instance(*question):
                checked += 1
            else:
                instance = symbolic(source, *launch, offset, follows=seed % 2)
                forced = instance(*question)
            for block, *found in zip(blocks, series.footprints(*question), forced):
                case = f"{kernel.text}{size=} {local=} {offset=} {block=} {arguments[7:]}"
                for each in found:
                    assert not unsound(each, trace.of(block)), case
    assert checked > len(seeds)


def test_soundness_is_not_won_by_giving_up(compared):
    written = [
        (found[name], real)
        for seeds in PROGRAMS[-2:]
        for _, found, _, _, truth in compared(seeds)
        for name, real in truth.items()
        if real.writes.any()
    ]
    assert sum(excess(*each) <= 1.2 for each in written) > len(written) / 2
    assert sum(bool(footprint.overwrites) for footprint, _ in written) > len(written) / 2
