"""Pieces answer for the whole range, from one program for all ranges."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from master.plan.ndrange import NDRange
from master.plan.preamble import RANGE_FUNCTIONS, preamble_for
from master.runtime.device import RemoteDevice

SOURCE = """
#define ASK(what) get_##what(d)
void ask(global uint *out, uint d) {
    out[0] = ASK(global_id), out[1] = ASK(global_size), out[2] = ASK(global_offset);
    out[3] = ASK(group_id), out[4] = ASK(num_groups), out[5] = ASK(local_id);
    out[6] = ASK(local_size), out[7] = get_work_dim();
}
kernel void k(global uint *out) {
    size_t at = 0;
    for (int d = 2; d >= 0; d--)
        at = at * get_global_size(d) + get_global_id(d) - get_global_offset(d);
    for (uint d = 0; d < 3; d++) ask(out + 24 * at + 8 * d, d);
}
"""


def expected(size, offset):
    rank, more = len(size), 3 - len(size)
    local, size, offset = (2,) * rank + (1,) * more, size + (1,) * more, offset + (0,) * more
    ids = np.indices(size[::-1]).reshape(3, -1)[::-1]
    columns = [
        np.broadcast_arrays(i + start, n, start, i // group, n // group, i % group, group, rank)
        for i, n, start, group in zip(ids, size, offset, local)
    ]
    return np.transpose(columns, (2, 0, 1))


@pytest.mark.parametrize(
    "ranges",
    [
        [((n,), (100 - n,)) for n in (64, 40, 34)],
        [((n, n + 8), (50 - n, 60 - n)) for n in (16, 12, 10)],
        pytest.param([((4, 2, n), (0, 0, 0)) for n in (32, 24, 20)], marks=pytest.mark.slow),
    ],
)
def test_a_shrinking_range_is_not_compiled_for_each_size(cluster, monkeypatch, ranges):
    kernel, sources, program = cluster.program(SOURCE).k, set(), RemoteDevice.program
    monkeypatch.setattr(RemoteDevice, "program", lambda d, s: sources.add(s) or program(d, s))
    for size, offset in ranges:
        out = cluster.zeros((np.prod(size), 3, 8), np.uint32)
        run = kernel(size, (2,) * len(size), out, global_offset=offset).wait()
        assert len(run.work) == 2
        assert_array_equal(out.get(), expected(size, offset))
    count = sum("clspan_get_global_size" in each.text for each in sources)
    assert 1 <= count <= min(len(size), 2)  # one for each axis that a range was cut along


@pytest.mark.parametrize(
    ("size", "offset"), [((1 << 30,), (1 << 31,)), ((8, 1 << 15), (1, 1)), ((8, 8, 8), (1, 1, 1))]
)
def test_numbers_that_cannot_be_carried_are_written_in(size, offset):
    whole = NDRange(size, (1,) * len(size), offset)
    preamble = preamble_for(whole, (len(size) - 1,), frozenset(RANGE_FUNCTIONS[:-1]), True)
    assert f"(size_t){offset[-1]}u" in preamble.text
    assert max(preamble.launched(whole).offset) in (size[-1], offset[-1])
