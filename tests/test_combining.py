"""Partial reductions and colliding writes to cluster arrays are combined on the nodes."""

import contextlib

import numpy as np
import pytest
from farm import Farm
from numpy.testing import assert_array_equal
from services import Service

from master import Cluster
from master.runtime.execute import combine

SOURCE = """
typedef struct { uint count; int most; } Bin;
kernel void tally(global Bin *bins, global const int *x, int shift) {
    int value = x[get_global_id(0)];
    atomic_inc(&bins[value].count);
    atomic_max(&bins[value].most, shift - (int)get_global_id(0));
}
kernel void scatter(global int3 *y, global const int *x, int shift) {
    y[x[get_global_id(0)]].xy = (int2)(get_global_id(0) + shift, 7);
}
"""


def run_both(cluster, n):
    """Returns the runs, after checking their results."""
    program, random = cluster.program(SOURCE), np.random.default_rng(n)
    keys, order = random.integers(n // 2, size=n, dtype="i4"), random.permutation(n).astype("i4")
    bins, y = np.tile(np.int32([3, -n // 2]), (n // 2, 1)), np.ones((n, 4), np.int32)
    there = [cluster.array(each) for each in (bins, keys, y, order)]
    runs = []
    for shift in range(2):
        runs.append(program.tally((n,), (8,), *there[:2], shift).wait())
        runs.append(program.scatter((n,), (8,), *there[2:], shift).wait())
        np.add.at(bins[:, 0], keys, 1)
        np.maximum.at(bins[:, 1], keys, shift - np.arange(n, dtype="i4"))
        y[order, 0], y[order, 1] = np.arange(n) + shift, 7
    assert_array_equal(there[0].get(), bins)
    assert_array_equal(there[2].get(), y)
    return runs


@pytest.mark.parametrize(("n", "piece_bytes"), [(64, 1 << 20), (40_000, 50_000)])
def test_nothing_comes_back(cluster, monkeypatch, n, piece_bytes):
    monkeypatch.setattr(combine, "_PIECE_BYTES", piece_bytes)
    for run in run_both(cluster, n):
        assert (len(run.work), run.why_whole, run.bytes_received) == (2, None, 0)


def test_a_conflict_is_found_on_the_nodes(cluster):
    x, y = cluster.zeros(4096, np.int32), cluster.zeros((8, 4), np.int32)
    run = cluster.program(SOURCE).scatter((4096,), (8,), y, x, 1).wait()
    assert "changed one element differently" in run.why_whole
    assert y.get()[0, 1] == 7


@pytest.mark.slow
def test_devices_with_their_own_memory(oclgrind_environment):
    with contextlib.ExitStack() as stack:
        nodes = [stack.enter_context(Service(environment=oclgrind_environment)) for _ in "ab"]
        cluster = stack.enter_context(
            Cluster([x.address for x in nodes], min_nodes=2, split="always")
        )
        assert not any(run.bytes_received for run in run_both(cluster, 512))


@pytest.mark.slow
@pytest.mark.parametrize("lost", [0, 1])
@pytest.mark.parametrize("fault", ["kill", "kill_workers"])
@pytest.mark.parametrize("turn", [2, 3])
def test_a_fault_while_they_are_combined(monkeypatch, lost, fault, turn):
    work, pieces = combine._work, []

    async def disturbed(piece, *rest):
        pieces.append(piece)
        if len(pieces) == turn:
            getattr(farm, fault)(lost)
        await work(piece, *rest)

    monkeypatch.setattr(combine, "_work", disturbed)
    with contextlib.ExitStack() as stack:
        farm = Farm(stack, 2)
        run_both(stack.enter_context(farm.connect()), 40_000)
    assert len(pieces) >= turn
