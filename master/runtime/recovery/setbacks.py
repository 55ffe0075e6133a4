"""Decides whether work that failed is tried again, once its arrays have been recovered."""

from __future__ import annotations

from ...errors import ClusterError
from ...net.link import NodeLost
from ..execute.dispatch import no_device_error
from ..tally import Tally
from .durable import DurableBuffer, is_crash, is_loss, is_refusal

# A crash can take a device's memory with it, and so look like a loss however often it is tried.
MOST_SETBACKS = 4


def may_pass(
    error: BaseException, arrays: list[DurableBuffer], tally: Tally, has_succeeded: bool = False
) -> bool:
    """Whether work on these arrays that failed so, and changed nothing, is worth another try."""
    if not isinstance(error, ClusterError):
        return False
    if any(buffer.lost() for buffer in arrays):
        return True
    if any(error is poison for buffer in arrays for _, poison in buffer.errors()):
        return False
    was_retried = is_refusal(error) or (is_crash(error) and tally.retries >= MOST_SETBACKS)
    return has_succeeded or (is_loss(error) and not was_retried)


def is_setback(error: BaseException, arrays: list[DurableBuffer]) -> bool:
    """Whether a failure counts towards giving up. Any number of nodes may be lost."""
    return not (isinstance(error, NodeLost) and any(buffer.lost() for buffer in arrays))


def last_word(error: BaseException, tally: Tally) -> BaseException:
    """A loss that keeps coming is only the effect of what went wrong on the devices."""
    is_effect = is_loss(error) and tally.left_out
    return no_device_error(tally.label, tally.left_out) if is_effect else error
