"""Turns a node's failures into errors, and finds out when both sides can forget them."""

from __future__ import annotations

import weakref

from node import wire

from ..errors import BuildError, ClusterError, KernelError
from .outcome import Outcome


class Failures:
    """Only an outcome can name a failed ticket, so its failure matters while its error lives."""

    def __init__(self) -> None:
        self._by_origin = weakref.WeakValueDictionary[tuple[str, int], ClusterError]()
        self._by_ticket: dict[int, weakref.ref[ClusterError]] = {}
        self._recent: list[ClusterError] = []  # tickets in flight may inherit these

    def error(self, outcome: Outcome, kind: str, text: str, origin: int) -> ClusterError:
        """Work that fails because earlier work did shares its error."""
        error: ClusterError | None
        if kind == wire.BUILD_FAILED and origin == outcome.ticket:
            error = BuildError(text)
            error._kind = kind
        elif not (error := self._by_origin.get((kind, origin))):
            error = self._by_origin[kind, origin] = KernelError(f"{outcome.label}: {text}")
            error._kind, error._ticket = kind, origin
        self._by_ticket[outcome.ticket] = weakref.ref(error)
        self._recent.append(error)
        return error

    def blame(self, receive: Outcome, error: KernelError) -> None:
        self._recent.append(self._by_origin.setdefault((wire.UNDELIVERED, receive.ticket), error))

    def take_forgotten(self) -> list[int]:
        """The failed tickets that nothing can name again. No ticket may be in flight."""
        self._recent.clear()
        forgotten = [ticket for ticket, error in self._by_ticket.items() if not error()]
        for ticket in forgotten:
            del self._by_ticket[ticket]
        return forgotten
