"""Lets the launches that record one value each, as in `h[t] = ...`, share a class.

The index is widened to a window of consecutive values of the scalar. That costs nothing where
the array stays on the nodes, the window is small, and no two work-groups can contest it.
"""

from __future__ import annotations

from collections.abc import Collection

from ..plan.ndrange import NDRange
from .pieces import ArrayTraits
from .solve.accesses import READ, Trace
from .solve.footprints import Footprint, Footprints
from .solve.loads import sources_in
from .solve.substitution import Substitution
from .solve.terms import Atom, divide, number, variable

_WINDOW = 256  # values of the scalar
_MOST_BYTES = 4096  # that a widened footprint may have
_WHY = "an index is widened, so that launches with nearby scalars can share a plan"


def widened(trace: Trace, scalars: Collection[Atom], buffers: Collection[int]) -> Trace:
    """Makes the offsets in these buffers depend only on which window each scalar is in."""
    windows = {
        atom: divide(atom.value, number(_WINDOW)) * _WINDOW
        + variable((atom.name, "in window"), 0, _WINDOW - 1, _WHY)
        for atom in scalars
    }
    widen = Substitution(windows)
    accesses = (
        a._replace(offset=widen(a.offset)) if a.buffer in buffers else a for a in trace.accesses
    )
    return trace._replace(accesses=tuple(accesses))


def is_harmless(trace: Trace, whole: NDRange, buffer: int, array: ArrayTraits) -> bool:
    """Whether a widened buffer's footprint is small, and only read or all one work-group's."""
    ours = tuple(each._replace(buffer=0) for each in trace.accesses if each.buffer == buffer)
    footprints = Footprints(Trace(ours, (), None), whole, [array.nbytes])

    def touched(block: NDRange) -> int:
        found: Footprint = footprints.of(block)[0]
        return (found.reads | found.writes).nbytes

    if any(sources_in(each.variables) for each in ours):
        return False
    if not array.is_resident or touched(whole) > _MOST_BYTES:
        return False
    blocks = [whole] if any(each.use != READ for each in ours) else []
    while len(blocks) == 1 and (most := max(blocks[0].groups)) > 1:
        blocks = list(filter(touched, blocks[0].cut(blocks[0].groups.index(most), 2)))
    return len(blocks) < 2
