"""Cutting launches and placing arrays, for imaginary devices."""

import numpy as np
import pytest
from footprints import traced

from master.analysis.pieces import ArrayTraits, Cutter, PieceLimits, TooLarge
from master.analysis.solve.footprints import Footprints
from master.plan.costs import capped
from master.plan.ndrange import NDRange
from master.plan.regions import Region

ROOMY = PieceLimits(1 << 30, 1 << 30, 4096, may_be_sparse=False, may_shift=True, is_far=True)
STENCIL = """kernel void k(global const float *u, global float *v) {
    int x = get_global_id(0), y = get_global_id(1);
    v[y * 256 + x] = u[max(y - 1, 0) * 256 + x] + u[min(y + 1, 255) * 256 + x];
}"""


def cutter(source, size, *lengths):
    arrays = [np.empty(length, np.float32) for length in lengths]
    trace, whole, _ = traced(source, "k", size, [1] * len(size), arrays)
    sizes = [array.nbytes for array in arrays]
    operands = [ArrayTraits(size, is_resident=False, is_written=True) for size in sizes]
    return Cutter(whole, operands, Footprints(trace, whole, sizes).of)


def rows(start, stop):
    return Region.span(1024 * start, 1024 * stop)


def test_a_stencil_is_framed_with_its_halos():
    it = cutter(STENCIL, (256, 256), 65536, 65536)
    assert it.best_axis(4) == 1
    _, (second,), *_ = it.pieces(tuple(it.whole.cut(1, 4)), ROOMY, (1 << 30,) * 4, may_cut=True)
    u, v = second.frames
    assert (u.layout, u.needs, bool(u.writes)) == (rows(63, 129), rows(63, 129), False)
    assert (v.layout, v.writes, bool(v.needs)) == (rows(64, 128), rows(64, 128), False)
    assert it.thrifty_count(1, 2, 64) == 2


def test_the_larger_operand_of_a_product_is_the_one_that_is_divided():
    source = """kernel void k(global const float *a, global const float *b, global float *c) {
        int x = get_global_id(0), y = get_global_id(1);
        float sum = 0;
        for (int i = 0; i < 512; i++) sum += a[y * 512 + i] * b[x * 512 + i];
        c[y * get_global_size(0) + x] = sum;
    }"""
    assert cutter(source, (16, 400), 400 * 512, 16 * 512, 6400).best_axis(4) == 1
    assert cutter(source, (400, 16), 16 * 512, 400 * 512, 6400).best_axis(4) == 0


def test_pieces_are_cut_to_fit_and_cover_the_range():
    it = cutter(STENCIL, (256, 256), 65536, 65536)
    (pieces,) = it.pieces((it.whole,), ROOMY._replace(memory=100_000), (100_000,), may_cut=True)
    assert all(sum(frame.room.nbytes for frame in each.frames) <= 100_000 for each in pieces)
    writes = [each.frames[1].writes for each in pieces]
    assert Region.are_disjoint(writes)
    assert Region.union(writes) == rows(0, 256)
    with pytest.raises(TooLarge, match="needs 524288 bytes of memory, and it has 100000"):
        it.pieces((it.whole,), ROOMY._replace(memory=100_000), (100_000,), may_cut=False)


def test_every_share_gets_a_work_group():
    whole = NDRange((40,), (4,), (8,))
    pieces = whole.divide(0, [0.001, 0.7, 0.298, 0.001])
    assert [(*each.offset, *each.size) for each in pieces] == [(8, 4), (12, 24), (36, 8), (44, 4)]


def test_a_share_is_no_more_than_its_device_holds():
    shares = dict.fromkeys("abc", 1 / 3)
    assert capped(shares, {"a": 2, "b": 0.1, "c": 2}) == pytest.approx(
        {"a": 0.45, "b": 0.1, "c": 0.45}
    )
    assert capped(shares, dict.fromkeys("abc", 0.2)) == shares
