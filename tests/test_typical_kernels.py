"""Typical kernels: exact when split, with footprints that are sound and tight."""

import contextlib
import functools
import json

import numpy as np
import pytest
from footprints import footprints
from reference import as_bytes, is_split
from services import Service
from tracing import QUICK_DRIVER, QUICK_OPTIONS, Tracer, excess, unsound
from typical_kernels import FOLDER, LAUNCHES

from master import ClusterArray
from master.ops.user import division

pytestmark = [pytest.mark.heavy, pytest.mark.slow, pytest.mark.parametrize("name", LAUNCHES)]


@pytest.fixture(scope="module")
def services():
    start = functools.partial(Service, "--threads", 1, environment=QUICK_DRIVER)
    with start("--name", "a") as a, start("--name", "b") as b:
        yield [a, b]


@pytest.fixture(scope="module")
def tracer():
    with contextlib.closing(Tracer()) as tracer:
        yield tracer


@functools.cache
def traced(tracer, name):
    it = LAUNCHES[name]
    return tracer.run(it.source, name, it.size, it.local, it.arguments, it.offset)


@functools.cache
def inferred(name):
    it = LAUNCHES[name]
    launch = it.source, name, it.size, it.local, it.arguments
    return {block: footprints(*launch, block, it.offset) for block in it.blocks()}


def copies(arguments):
    return [each.copy() if isinstance(each, np.ndarray) else each for each in arguments]


def arrays(arguments):
    return [as_bytes(each) for each in arguments if isinstance(each, np.ndarray)]


@pytest.mark.parametrize("is_resident", [False, True])
def test_a_split_is_exact(cluster, tracer, name, is_resident, monkeypatch):
    monkeypatch.setattr(division, "_SHIFT_BYTES", 0)  # as if the arrays were large
    it, arguments = LAUNCHES[name], copies(LAUNCHES[name].arguments)
    given = [
        cluster.array(a) if is_resident and isinstance(a, np.ndarray) else a for a in arguments
    ]
    kernel = cluster.program(it.source, QUICK_OPTIONS)[name]
    run = kernel(it.size, it.local, *given, global_offset=it.offset)
    arguments = [each.get() if isinstance(each, ClusterArray) else each for each in given]
    for ours, expected in zip(arrays(arguments), arrays(traced(tracer, name).results)):
        np.testing.assert_array_equal(ours, expected)
    assert is_split(run), run.why_whole


def test_the_trace_explains_the_results(tracer, name):
    """Bytes that it does not need can be spoilt, and those that it does not write stay so."""
    it, trace = LAUNCHES[name], traced(tracer, name)
    truth, spoilt = trace.of().values(), copies(it.arguments)
    assert any(real.writes.any() for real in truth)
    assert not trace.strayed
    for array, real in zip(arrays(spoilt), truth):
        array[~real.needs] ^= 0x55
    again = tracer.run(it.source, name, it.size, it.local, spoilt, it.offset)
    states = map(arrays, (spoilt, again.results, trace.results))
    for before, after, expected, real in zip(*states, truth):
        np.testing.assert_array_equal(after, np.where(real.writes, expected, before))


def test_footprints_are_sound(tracer, name):
    for block, found in inferred(name).items():
        assert not unsound(found, traced(tracer, name).of(block)), block


def test_footprints_are_tight_where_data_does_not_choose(tracer, name):
    for block, found in inferred(name).items():
        for buffer, real in traced(tracer, name).of(block).items():
            if buffer not in LAUNCHES[name].by_data:
                assert excess(found[buffer], real) <= 1.2, (block, buffer, found[buffer])


def test_footprints_are_no_wider_than_recorded(name):
    """The record has the bytes read, written and not sure to be written, summed over the blocks."""
    for buffer, most in json.loads((FOLDER / "footprints.json").read_text())[name].items():
        found = [each[buffer] for each in inferred(name).values()]
        regions = zip(*((f.reads, f.writes, f.writes - f.overwrites) for f in found))
        sizes = [sum(region.nbytes for region in each) for each in regions]
        assert all(size <= limit for size, limit in zip(sizes, most)), (buffer, sizes, most)
