"""Collects what the traced work-item does to buffers."""

from __future__ import annotations

from ...plan.regions import EMPTY
from ..frontend.syntax import AstNode
from ..solve.accesses import READ, Access, is_from_launch
from ..solve.terms import Sum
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
        self._stores: dict[tuple[str, Sum], frozenset[str]] = {}

    def record(self, access: Access, node: AstNode) -> None:
        spend(_ACCESS_STEPS + len(access.conditions) // 2)
        offset, *conditions = (
            self._unknowns.shallow(e, node) for e in (access.offset, *access.conditions)
        )
        self.accesses.append(access._replace(offset=offset, conditions=tuple(conditions)))

    def note_stores(self, read: Access, places: frozenset[str]) -> None:
        """Notes that a read's value goes nowhere but into the stores on these lines."""
        self._stores[read.place, read.offset] = places

    def distinct(self) -> tuple[Access, ...]:
        """Lists the accesses. A read is proof of a race only in work-items that use its value."""
        found: list[Access] = []
        for access in dict.fromkeys(self.accesses):
            places = self._stores.get((access.place, access.offset)) if access.use == READ else None
            uses = [
                tuple(c for c in each.conditions if all(map(is_from_launch, c.variables)))
                for each in self.accesses
                if places and each.use != READ and each.place in places
            ]
            if not uses or not all({*each} - {*access.conditions} for each in uses):
                found.append(access)
                continue
            found.append(access._replace(used=EMPTY))
            found += (access._replace(conditions=(*access.conditions, *each)) for each in uses)
        return tuple(dict.fromkeys(found))

    def take_back(self, kept: int) -> list[Access]:
        """Removes all but the first `kept` accesses, and returns them."""
        return take(self.accesses, kept)

    def lose(self, buffer: int, node: AstNode, why: str) -> None:
        """Notes that a pointer into the buffer can no longer be followed."""
        self.escapes.setdefault(buffer, f"{node.place}: {why}")

    def signal(self, why: str | None, node: AstNode | None = None) -> None:
        """Notes that work-groups may see each other's work, if there is a reason."""
        self.signals = self.signals or (f"{why}, at {node.place}" if node else why)
