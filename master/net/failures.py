"""Turns the failures that a node reports into errors."""

from __future__ import annotations

import weakref

from node import wire

from ..errors import BuildError, ClusterError, KernelError, ScalarError


class Failures:
    """Gives work that fails because earlier work did the very same error, so it is raised once."""

    def __init__(self) -> None:
        self._by_origin = weakref.WeakValueDictionary[tuple[str, int], ClusterError]()
        self._recent: list[ClusterError] = []  # tickets in flight may inherit these

    def error(self, ticket: int, label: str, kind: str, text: str, origin: int) -> ClusterError:
        """The error of the run with this ticket and label, whose failure began at `origin`."""
        error: ClusterError | None
        if kind == wire.BUILD_FAILED and origin >= ticket:
            return BuildError.of_failure(text, kind, origin)
        if not (error := self._by_origin.get((kind, origin))):
            cls = ScalarError if kind == wire.BAD_VALUE else KernelError
            error = self._by_origin[kind, origin] = cls.of_failure(f"{label}: {text}", kind, origin)
            self._recent.append(error)
        return error

    def forget_recent(self) -> None:
        """Lets go of the errors that nothing else holds. No ticket may be in flight."""
        self._recent.clear()
