"""Names for where a buffer's valid copies lie, by which command graphs are found again."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from ...plan.patterns import ZEROS
from ...plan.regions import Region
from ..device import Block


class Residence:
    """Stands for where a buffer's valid copies lie. Buffers that lie alike share one."""


_residences: weakref.WeakValueDictionary[Any, Residence] = weakref.WeakValueDictionary()


class Change(NamedTuple):
    """What a command graph does to a buffer with a given residence."""

    written: Region
    valid: list[Region]  # for each copy that it had
    dropped: list[int]  # the places of those that go, last first
    added: list[tuple[int, Region, Region, Region]]  # block number, layout, valid, room
    residence: Residence


def residence_of(nbytes: int, copies: Iterable[Any]) -> Residence:
    """The residence of a buffer of this size that has these copies."""
    key = nbytes, *[(_kind(c.place), c.layout, c.room, c.valid, not c.error) for c in copies]
    return _residences.get(key) or _residences.setdefault(key, Residence())


def _kind(place: object) -> object:
    """All that a graph depends on of a place. Of patterns, it can make only zeros itself."""
    if isinstance(place, Block):
        return place.device
    return ZEROS if place is ZEROS else type(place)
