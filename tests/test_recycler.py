"""Memory on the master is used again only once nothing refers to it."""

import weakref

from master.runtime import recycler
from master.runtime.recycler import Recycler

MIB = 1 << 20


def memory_of(lent):
    return weakref.ref(lent.base.obj)


def test_memory_comes_back_when_its_last_view_is_dropped():
    spares = Recycler(8)
    first = spares.take(MIB)
    memory, view = memory_of(first), first[5:]
    del first
    second = spares.take(MIB)
    assert memory_of(second)() is not memory()
    del view
    assert memory_of(spares.take(MIB))() is memory() is not None


def test_sizes_may_alternate_but_a_new_one_takes_the_place_of_spares():
    spares = Recycler(8)
    memories = [memory_of(each) for each in [spares.take(MIB), spares.take(2 * MIB)]]
    for size, memory in zip([MIB, 2 * MIB] * 2, memories * 2):
        assert memory_of(spares.take(size))() is memory() is not None
    spares.take(3 * MIB)
    assert [memory() for memory in memories] == [None, None]


def test_spares_are_few_and_do_not_last(monkeypatch):
    spares = Recycler(2)
    memories = [memory_of(each) for each in [spares.take(MIB) for _ in range(5)]]
    spares.release_stale()
    assert sum(memory() is not None for memory in memories) == 2
    monkeypatch.setattr(recycler, "_SPARE_SECONDS", -1)
    spares.release_stale()
    assert all(memory() is None for memory in memories)
    last = spares.take(MIB)
    memory = memory_of(last)
    spares.close()
    del last
    assert memory() is None
