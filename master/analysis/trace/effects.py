"""Collects what the traced work-item does to buffers."""

from __future__ import annotations

from ..frontend.syntax import AstNode
from ..solve.accesses import Access
from ..steps import spend
from .unknowns import Unknowns
from .values import take

_ACCESS_STEPS = 40  # with its sorting into groups, later


class Effects:
    """The accesses so far, and the reasons why they may not tell the whole story."""

    def __init__(self, unknowns: Unknowns) -> None:
        self._unknowns = unknowns
        self.accesses: list[Access] = []
        self.escapes: dict[int, str] = {}  # the buffers that may have other accesses too, and why
        self.signals: str | None = None  # why work-groups may see each other's work

    def record(self, access: Access, node: AstNode) -> None:
        spend(_ACCESS_STEPS + len(access.conditions) // 2)
        offset, *conditions = (
            self._unknowns.shallow(e, node) for e in (access.offset, *access.conditions)
        )
        self.accesses.append(access._replace(offset=offset, conditions=tuple(conditions)))

    def take_back(self, kept: int) -> list[Access]:
        """Removes all but the first `kept` accesses, and returns them."""
        return take(self.accesses, kept)

    def lose(self, buffer: int, node: AstNode, why: str) -> None:
        """Notes that a pointer into the buffer can no longer be followed."""
        self.escapes.setdefault(buffer, f"{node.place}: {why}")

    def signal(self, why: str | None, node: AstNode | None = None) -> None:
        """Notes that work-groups may see each other's work, if there is a reason."""
        self.signals = self.signals or (f"{why}, at {node.place}" if node else why)
