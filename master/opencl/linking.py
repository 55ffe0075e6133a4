"""Links separately compiled sources, by joining them into one text."""

from __future__ import annotations

from collections.abc import Sequence

from ..plan.tasks import Source
from .device import VirtualDevice


def join(units: Sequence[Source], device: VirtualDevice) -> Source:
    """Makes the one source that the nodes build."""
    return Source("".join(unit.text for unit in units), units[0].options)
