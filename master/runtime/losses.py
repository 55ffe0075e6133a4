"""Sorts errors by whether the work that met them may succeed if it is run again."""

from __future__ import annotations

from node import wire

from ..errors import BuildError, KernelError
from ..net.link import NodeLost


def is_loss(error: BaseException | None) -> bool:
    """Whether the error may come from a lost node, worker or device, and not from the work."""
    if isinstance(error, KernelError) and error._kind in (wire.LOST, wire.UNDELIVERED):
        return True
    return isinstance(error, NodeLost) or is_crash(error) or is_refusal(error)


def is_crash(error: BaseException | None) -> bool:
    """Whether a worker died while it had the work."""
    return isinstance(error, KernelError) and error._kind == wire.CRASHED


def is_refusal(error: BaseException | None) -> bool:
    """Whether one device would not compile or run the work. Another may."""
    kinds = wire.BUILD_FAILED, wire.NO_LAUNCH, wire.BAD_GROUP
    return isinstance(error, (BuildError, KernelError)) and error._kind in kinds
