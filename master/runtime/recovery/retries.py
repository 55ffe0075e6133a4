"""Decides whether work that failed is tried again, once its arrays have been recovered."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable

from ...errors import ClusterError
from ...net.link import NodeLost
from ..execute.dispatch import no_device_error
from ..losses import is_crash, is_loss, is_refusal
from ..queue.operation import Operation
from .durable import DurableBuffer, durable

# A crash can take a device's memory with it, and so look like a loss however often it is tried.
MOST_FAILURES = 4


class Retries:
    """Counts the failures of each piece of work."""

    def __init__(self) -> None:
        self._failures: Counter[Hashable] = Counter()

    def final_error(
        self,
        work: Hashable,
        operation: Operation,
        error: BaseException,
        has_succeeded: bool = False,
    ) -> BaseException | None:
        """Takes a failure that changed nothing. Returns the error to end with, or None to retry."""
        arrays, tally = durable((*operation.reads, *operation.writes)), operation.tally
        if not isinstance(error, ClusterError):
            return error
        if not any(buffer.lost() for buffer in arrays):
            is_inherited = any(error is own for buffer in arrays for _, own in buffer.errors())
            was_retried = is_refusal(error) or (is_crash(error) and tally.retries >= MOST_FAILURES)
            if is_inherited or not (has_succeeded or (is_loss(error) and not was_retried)):
                return error
        self._failures[work] += counts_as_failure(error, arrays)
        if self._failures[work] < MOST_FAILURES:
            return None
        # A loss that keeps coming is only the effect of what went wrong on the devices.
        is_effect = is_loss(error) and tally.left_out
        return no_device_error(tally.label, tally.left_out) if is_effect else error

    def forget(self, work: Hashable) -> None:
        """Drops the count of work that has ended."""
        self._failures.pop(work, None)


def counts_as_failure(error: BaseException, arrays: Iterable[DurableBuffer]) -> bool:
    """Whether an error counts towards giving up. Any number of nodes may be lost."""
    return not (isinstance(error, NodeLost) and any(buffer.lost() for buffer in arrays))
