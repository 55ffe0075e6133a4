"""A cluster array's store, which also has an earlier version that is safe on the master."""

from __future__ import annotations

from typing import TYPE_CHECKING

from node import wire

from ...errors import BuildError, KernelError
from ...net.link import NodeLost
from ...net.pipes import Bytes
from ...plan.regions import EMPTY, Region
from ..memory.buffer import Buffer, Copy
from ..memory.moves import ZEROS

if TYPE_CHECKING:
    from .log import Log

Errors = list[tuple[Region, BaseException]]


def is_loss(error: BaseException | None) -> bool:
    """Whether the error may be no fault of the work that met it, which may then succeed later."""
    if isinstance(error, KernelError) and error._kind in (wire.LOST, wire.UNDELIVERED):
        return True
    return isinstance(error, NodeLost) or is_crash(error) or is_refusal(error)


def is_crash(error: BaseException | None) -> bool:
    return isinstance(error, KernelError) and error._kind == wire.CRASHED


def is_refusal(error: BaseException | None) -> bool:
    """Whether one device would not compile or run the work. Another may."""
    kinds = wire.BUILD_FAILED, wire.NO_LAUNCH, wire.BAD_GROUP
    return isinstance(error, (BuildError, KernelError)) and error._kind in kinds


class _Poison(Copy):
    """Holds the last word on a failed operation, which no replay would change."""


class DurableBuffer(Buffer):
    """Its base, with its log's entries done over it, gives its present contents.

    The base is not among the copies until bytes are lost, so reads come from the nodes.
    """

    def __init__(self, nbytes: int) -> None:
        super().__init__(nbytes)
        self.base: Bytes | None = None  # None for zeros
        self.base_errors: Errors = []
        self.log: Log | None = None
        self.unsaved = EMPTY  # the bytes whose values only nodes know
        self.is_racy = False  # a replay might give it other values
        self.is_freed = False
        Copy(self, ZEROS, self.whole, self.whole)

    def note_written(self, region: Region) -> None:
        super().note_written(region)
        if self.unsaved.nbytes < self.nbytes:
            self.unsaved |= region

    def fail(self, error: BaseException) -> None:
        self.clear()
        _Poison(self, error, self.whole, self.whole)
        self.unsaved = self.whole

    def free(self) -> None:
        self.clear()
        self.is_freed, self.unsaved = True, EMPTY

    def disavow(self) -> None:
        """Takes back what was written without an entry, by having the array made again."""
        super().fail(NodeLost("the array's contents were taken back"))

    def lost(self) -> Region:
        """The bytes that are gone, and that a replay would bring back."""
        lost = Region.union([copy.valid for copy in self.copies if _is_lost(copy)])
        return lost and lost - self._sound()

    def errors(self) -> Errors:
        """The bytes that are gone for good, and why."""
        failed = [(c.valid, error) for c in self.copies if (error := c.error) and not _is_lost(c)]
        return [(part, error) for valid, error in failed if (part := valid - self._sound())]

    def put(self, region: Region, contents: Bytes) -> None:
        """Gives these bytes values from the master's memory."""
        self.adopt([Copy(self, contents, region, region)])
        self.unsaved -= region

    def revert(self, region: Region) -> None:
        """Gives these bytes the base's values, and forgets the copies that were lost."""
        copies: list[Copy] = [
            _Poison(self, error, self.whole, part & region) for part, error in self.base_errors
        ]
        rest = region - Region.union([copy.valid for copy in copies])
        copies.append(Copy(self, ZEROS if self.base is None else self.base, self.whole, rest))
        self.adopt(copies)
        self.unsaved -= region
        for copy in list(filter(_is_lost, self.copies)):
            copy.drop()

    def _sound(self) -> Region:
        return Region.union([copy.valid for copy in self.copies if not copy.error])


def _is_lost(copy: Copy) -> bool:
    return type(copy) is not _Poison and is_loss(copy.error)
