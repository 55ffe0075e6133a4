"""A cluster array's buffer, which also has an earlier version that is safe on the master."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Union

import numpy as np

from ...net.link import NodeLost
from ...net.pipes import Bytes
from ...plan.patterns import ZEROS, Pattern
from ...plan.regions import EMPTY, Region
from ..losses import is_loss
from ..memory.buffer import Buffer, Copy
from . import spool

Errors = list[tuple[Region, BaseException]]
Contents = Union[Bytes, Pattern]

# Copies on the master beyond so many are joined, if each is at most this part of its buffer.
_LOOSE_COPIES, _LOOSE_SHARE = 8, 1 / 64
_PACKED_BYTES = 1 << 20


class _FinalError(Copy):
    """Stands for bytes whose operation failed in a way that no replay would change."""


class _Joined(Copy):
    """Memory on the master that has room for a whole buffer, and that nothing else refers to."""


class DurableBuffer(Buffer):
    """A buffer that can be made again, by running its log's entries over its base.

    The base is not among the copies until bytes are lost, so reads come from the nodes.
    """

    def __init__(self, nbytes: int) -> None:
        super().__init__(nbytes)
        self.base: Contents | None = None  # None for zeros
        self.unsaved = EMPTY  # the bytes whose values only nodes know
        self.is_freed = False
        self._base_errors: Errors = []
        self._last_written = EMPTY  # within `unsaved`, so that a loop need not add it again
        Copy(self, ZEROS, self.whole, self.whole)

    @property
    def base_nbytes(self) -> int:
        """How much of the master's memory or disk its base takes."""
        return self.nbytes if isinstance(self.base, np.ndarray) else 0

    def note_written(self, region: Region) -> None:
        super().note_written(region)
        if region is not self._last_written and self.unsaved.nbytes < self.nbytes:
            self.unsaved = region if self.unsaved is EMPTY else self.unsaved | region
            self._last_written = region

    def note_saved(self, region: Region) -> None:
        """Notes that the master knows these bytes, from the base or from the log."""
        self.unsaved, self._last_written = self.unsaved - region, EMPTY

    def set_base(self, contents: Contents | None, errors: Errors) -> None:
        """Takes a base that holds the present contents, but for the parts that have `errors`."""
        self.base, self._base_errors = contents, errors
        self.unsaved = self._last_written = EMPTY

    def fail(self, error: BaseException) -> None:
        self.clear()
        _FinalError(self, error, self.whole, self.whole)
        self.unsaved = self.whole

    def fail_part(self, region: Region, error: BaseException) -> None:
        """Gives only these bytes an error."""
        self.adopt([_FinalError(self, error, self.whole, region)])

    def free(self) -> None:
        """Drops its copies. The base stays, since a replay of other arrays may need it."""
        self.clear()
        self.is_freed, self.unsaved = True, EMPTY

    def discard(self) -> None:
        """Drops its copies and its base."""
        if self.copies or not self.is_freed:
            self.free()
        self.base, self._base_errors = None, []

    def invalidate(self) -> None:
        """Marks it as lost, so that a recovery undoes a write that has no entry in the log."""
        super().fail(NodeLost("the array's contents were taken back"))

    def lost(self) -> Region:
        """The bytes that are gone, and that a replay would bring back."""
        lost = [copy.valid for copy in self.copies if copy.error and _is_lost(copy)]
        return Region.union(lost) - self._intact() if lost else EMPTY

    def errors(self) -> Errors:
        """The bytes that are gone for good, and why."""
        failed = [(c.valid, error) for c in self.copies if (error := c.error) and not _is_lost(c)]
        return [(part, error) for valid, error in failed if (part := valid - self._intact())]

    def put(self, region: Region, contents: Contents) -> None:
        """Gives these bytes values from the master's memory."""
        self.adopt([Copy(self, contents, region, region)])
        self.note_saved(region)
        self.consolidate()

    def consolidate(self) -> None:
        """Joins its small copies on the master, since each slows every later operation on it."""
        loose, zeros, joined = [], [], None
        for copy in self.copies:
            if copy.place is ZEROS:
                zeros.append(copy)
            elif type(copy) is _Joined:
                joined = copy
            elif not (copy.block or copy.error) and copy.valid.nbytes <= _LOOSE_SHARE * self.nbytes:
                loose.append(copy)
        for copy in zeros[1:]:
            zeros[0].layout = zeros[0].room = self.whole
            zeros[0].add(copy.valid)
            copy.drop()
        if len(loose) <= (0 if joined else _LOOSE_COPIES):
            return
        into: Copy | None = joined
        if not into:
            # Room for all of a long buffer would be a file, for the sake of a few bytes.
            held = Region.union([copy.valid for copy in loose])
            is_few = held.nbytes <= _PACKED_BYTES < self.nbytes * _LOOSE_SHARE
            kind, layout = (Copy, held) if is_few else (_Joined, self.whole)
            into = kind(self, spool.zeros(layout.nbytes), layout, EMPTY)
        assert isinstance(into.place, np.ndarray)
        for copy in loose:
            here, there = (copy.valid.within(each.layout) for each in (into, copy))
            copy.read_on_master(into.place, here, there)
            into.add(copy.valid)
            copy.drop()

    def revert(self, region: Region) -> None:
        """Gives these bytes the base's values, and forgets the copies that were lost."""
        copies: list[Copy] = [
            _FinalError(self, error, self.whole, part & region) for part, error in self._base_errors
        ]
        rest = region - Region.union([copy.valid for copy in copies])
        copies.append(Copy(self, ZEROS if self.base is None else self.base, self.whole, rest))
        self.adopt(copies)
        self.note_saved(region)
        for copy in list(filter(_is_lost, self.copies)):
            copy.drop()

    def _intact(self) -> Region:
        return Region.union([copy.valid for copy in self.copies if not copy.error])


def durable(buffers: Iterable[Buffer]) -> list[DurableBuffer]:
    """Those of the buffers that belong to cluster arrays."""
    return [buffer for buffer in buffers if type(buffer) is DurableBuffer]


def _is_lost(copy: Copy) -> bool:
    return type(copy) is not _FinalError and is_loss(copy.error)
