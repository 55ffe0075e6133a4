"""A cache of bounded size, kept in a plain dict."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


def cached(cache: dict[K, V], key: K, most: int, make: Callable[[], V]) -> V:
    """Returns the value for `key`, making it if need be. Keeps the `most` that were used last.

    Unlike `functools.lru_cache` on a method, it makes no reference cycle, so the owner of the
    cache, and the owner's memory on the nodes, are freed as soon as it is dropped.
    """
    value = cache.pop(key, None)
    value = cache[key] = make() if value is None else value
    for oldest in list(cache)[:-most]:
        cache.pop(oldest, None)
    return value
