"""Tells those who come from pyopencl to drop the queue or context that they pass."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

_NEEDLESS = {"CommandQueue": "queue", "Context": "context"}


def refuse_queue(call: str, arguments: Iterable[Any]) -> None:
    """Raises TypeError if an argument is pyopencl's queue or context."""
    for kind in (kind for each in arguments for kind in type(each).__mro__):
        # Its classes are known by name, as a master need not load OpenCL.
        if kind.__name__ in _NEEDLESS and str(kind.__module__).startswith("pyopencl"):
            what = _NEEDLESS[kind.__name__]
            raise TypeError(
                f"{call} takes no pyopencl {what}, since the cluster has its own: drop the {what}"
            ) from None


def takes_no_queue(function: Function) -> Function:
    """Has a call that refuses its arguments say so, if a queue or context is among them."""

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        try:
            return function(*arguments, **options)
        except (TypeError, ValueError):
            refuse_queue(f"{function.__name__}()", [*arguments, *options.values()])
            raise

    return cast(Function, call)
