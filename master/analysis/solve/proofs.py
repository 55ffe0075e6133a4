"""Proves from sure accesses that pieces of a launch race, or that it leaves an array."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ...plan.regions import Region
from .footprints import Proof
from .spread import spend_on


class Clash(NamedTuple):
    """Bytes that one piece reads and another writes. The pieces are given by their numbers."""

    reader: int
    writer: int
    region: Region


class Race(NamedTuple):
    """An array that one piece of a launch is sure to read where another writes."""

    array: int
    read_at: str | None  # file and line
    written_at: str | None


class Overrun(NamedTuple):
    """The furthest that a launch is sure to reach outside an array, at one of its ends."""

    verb: str
    distance: int  # in bytes
    is_past_end: bool  # or else before the start
    place: str | None = None  # file and line

    def furthest_byte(self, nbytes: int) -> Region:
        at = nbytes + self.distance - 1 if self.is_past_end else -self.distance
        return Region.span(at, at + 1)


def find_clash(reads: Sequence[Region], writes: Sequence[Region]) -> Clash | None:
    """Finds a piece that reads what another writes, given each one's regions in an array.

    Neighbouring runs of pieces are compared and then merged, as there may be thousands of pieces.
    """
    runs = [
        (range(n, n + 1), read, written) for n, (read, written) in enumerate(zip(reads, writes))
    ]
    while len(runs) > 1:
        merged = []
        for a, b in zip(runs[::2], runs[1::2]):
            spend_on(*a[1:], *b[1:])
            for (readers, read, _), (writers, _, written) in (a, b), (b, a):
                if shared := read & written:
                    reader = next(n for n in readers if reads[n] & shared)
                    writer = next(n for n in writers if writes[n] & reads[reader])
                    return Clash(reader, writer, reads[reader] & writes[writer])
            if len(runs) == 2:
                return None
            merged.append((range(a[0].start, b[0].stop), a[1] | b[1], a[2] | b[2]))
        runs = merged + runs[2 * len(merged) :]
    return None


def find_overruns(proof: Proof, nbytes: int) -> list[Overrun]:
    found = []
    for verb, region in proof.items():
        found += [Overrun(verb, -region.start, False), Overrun(verb, region.stop - nbytes, True)]
    return [each for each in found if each.distance > 0]
