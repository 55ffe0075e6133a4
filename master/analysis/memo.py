"""Lets the analysis of a launch reuse what the launch before it worked out."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")


class Memo:
    """Remembers the results of calls. Of an earlier memo's, it keeps those that are asked for."""

    def __init__(self, earlier: Memo | None = None) -> None:
        self._results: dict[Hashable, Any] = {}
        self._earlier: dict[Hashable, Any] = earlier._results if earlier else {}

    def call(self, function: Callable[..., T], *arguments: Hashable) -> T:
        key = function, arguments
        found: tuple[T] = (
            self._results.get(key) or self._earlier.get(key) or (function(*arguments),)
        )
        self._results[key] = found
        return found[0]
