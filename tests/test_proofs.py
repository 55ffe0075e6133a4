"""Overruns and races are claimed only where they are proven. No driver is needed."""

import pytest
from footprints import traced
from small_kernel import LENGTH, arguments, ints, source

from master.analysis.solve.footprints import Footprints
from master.analysis.solve.proofs import Clash, Overrun, find_clash, find_overruns
from master.plan.regions import EMPTY

PAST_END = Overrun("write", 4, is_past_end=True)
READ_PAST_END = PAST_END._replace(verb="read")


@pytest.mark.parametrize(
    ("body", "length", "expected"),
    [
        ("a[i + 1] = 1;", 64, [PAST_END]),
        ("b[i] = a[i - 2];", 64, [Overrun("read", 8, is_past_end=False)]),
        ("b[i] = a[get_global_id(0) - 1];", 64, [Overrun("read", 4, is_past_end=False)]),
        ("b[i] = a[i - 1u];", 64, [Overrun("read", 4 * (2**32 - 64), is_past_end=True)]),
        ("for (int j = 0; j <= n; j++) a[j] = 1;", 40, [PAST_END]),
        ("atomic_inc(a + i + 1);", 64, [PAST_END._replace(verb="update")]),
        ("b[i] = atomic_xchg(a + n, i);", 40, [PAST_END._replace(verb="update")]),
        (
            "for (int j = 0; j < 9999; j++) a[2 * (i * 9999 + j)] = 1;",
            2 * 64 * 9999 - 2,
            [PAST_END],
        ),
        ("a[i + 1] = (size_t)a;", 64, [PAST_END]),
        ("if (b[i]) b[i] = a[i + 1]; else b[i] = -a[i + 1];", 64, [READ_PAST_END]),
        ("do b[i] += a[i + 1]; while (b[i] < 9);", 64, [READ_PAST_END]),
        ("a[i + 1] = 1; again: if (++b[i] < 9) goto again;", 64, [PAST_END]),
        ("((global Padded *)a)[i] = (Padded){1, 2};", 127, [PAST_END]),
        ("while (b[i]--) a[i + 1] = 1;", 64, []),
        ("do if (b[i]) a[i + 1] = 1; while (b[i]--);", 64, []),
        ("if (i < 63) a[i + 1] = 1;", 64, []),
        ("if (b[i]) a[i + 1] = 1;", 64, []),
        ("a[b[i]] = 1;", 64, []),
        ("a[i * 0x20000000] = 1;", 64, []),
        ("a[(int)(i * 0.99f + 1)] = 1;", 64, []),
    ],
)
def test_overruns_are_claimed_only_if_proven(body, length, expected):
    trace, whole, _ = traced(source(body), "k", (64,), (8,), arguments(length))
    (_, proof), _ = Footprints(trace, whole, [4 * length] * 2).with_proofs(whole)
    assert find_overruns(proof, 4 * length) == expected


@pytest.mark.parametrize(
    ("body", "used"),
    [
        ("Pair p = pairs[0]; b[i] = p.high;", [1]),
        ("Pair p, q; p = pairs[0]; q = p; p = q; b[i] = q.high;", [1]),
        ("b[i] = low_of(pairs[0]);", [0]),
        ("Item t = *(global Item *)a; b[i] = t.value[n];", [1, 2, 3]),
        ("int4 v = vload4(0, a); b[i] = v.x + v.hi.y;", [0, 2, 3]),
        ("Pair p = pairs[0];", []),
        ("Pair p = pairs[0]; ((global Pair *)b)[i] = p;", [0, 1]),
        ("Pair p = pairs[0]; b[i] = ((int *)&p)[n];", [0, 1]),
        ("int2 v = vload2(0, a); b[i] = (v + v.yx).x;", [0, 1]),
    ],
)
def test_only_the_members_that_are_used_are_proven_to_be_read(body, used):
    text = source(f"global Pair *pairs = (global Pair *)a; {body} a[99] = 1;")
    trace, whole, _ = traced(text, "k", (64,), (8,), arguments())
    (footprint, proof), _ = Footprints(trace, whole, [4 * LENGTH] * 2).with_proofs(whole)
    assert proof.get("read", EMPTY) == ints(used)
    assert not ints([0, 1]) - footprint.reads


@pytest.mark.parametrize(("reader", "writer"), [(0, 1), (1, 0), (6, 0), (2, 6), (3, 4)])
def test_a_clash_is_found_between_any_two_pieces(reader, writer):
    writes = [ints([number]) for number in range(7)]
    assert find_clash(writes, writes) is None
    reads = [ints([n, writer]) if n == reader else each for n, each in enumerate(writes)]
    assert find_clash(reads, writes) == Clash(reader, writer, writes[writer])
