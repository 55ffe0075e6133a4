"""The JSON in a checkpoint. Reading raises ValueError for whatever writing would not have made."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import json
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from . import layers, optimizers

_KINDS: dict[str, Any] = {kind.__name__: kind for kind in (*layers.KINDS, *optimizers.KINDS)}
_LATER_FIELDS = {"Conv": {"dilation", "groups"}}  # which older checkpoints lack
_MOST_DEPTH = 32
# An array of text is as wide as its type says, so a few bytes could ask for any amount of memory.
_FREE_ARRAY_BYTES, _ARRAY_BYTES_PER_CHARACTER = 256 << 20, 64


def to_json(value: Any) -> str:
    return json.dumps(value, default=_plain)


def from_json(text: str) -> Any:
    """The reverse of `to_json`, but that tuples come back as lists."""
    room = _FREE_ARRAY_BYTES + _ARRAY_BYTES_PER_CHARACTER * len(text)

    def revived(value: Any, depth: int) -> Any:
        nonlocal room
        if depth > _MOST_DEPTH:
            raise ValueError("its JSON is nested too deeply")
        if isinstance(value, list):
            return [revived(each, depth + 1) for each in value]
        if not isinstance(value, dict):
            return value
        record = {name: revived(each, depth + 1) for name, each in value.items()}
        if "kind" not in record:
            return record
        if (kind := record.pop("kind")) != "array":
            return _instance(kind, record)
        array = _array(record, room)
        room -= array.nbytes
        return array

    try:
        return revived(json.loads(text), 0)
    except json.JSONDecodeError as error:
        raise ValueError(f"its JSON is damaged: {error}") from None
    except RecursionError:  # the parser has no limit of its own
        raise ValueError("its JSON is nested too deeply") from None


def expect(name: str, value: Any, *types: type) -> Any:
    """Returns the value, if it has one of the types."""
    if type(value) not in types:
        raise ValueError(f"{name} cannot be {value!r:.80}")
    return value


def expect_keys(name: str, record: Any, keys: Iterable[str], optional: Iterable[str] = ()) -> None:
    given, keys = set(expect(name, record, dict)), set(keys)
    if missing := keys - given:
        raise ValueError(f"{min(missing)!r} is missing from {name}")
    if unknown := given - keys - set(optional):
        raise ValueError(f"{min(unknown)!r:.80} does not belong in {name}")


def expect_count(name: str, value: Any, least: int = 0, most: int = 2**63 - 1) -> int:
    if not least <= expect(name, value, int) <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {value!r:.80}")
    return int(value)


def expect_real(name: str, value: Any) -> float:
    is_whole = type(expect(name, value, float, int)) is int
    return float(expect_count(name, value, -(2**63)) if is_whole else value)


def expect_dtype(name: Any) -> np.dtype[Any]:
    """Of one number, date, string or object. NumPy would take more, and evaluate some of it."""
    if isinstance(name, str) and re.fullmatch(r"[<>|=]?[A-Za-z]\w*(\[\w+\])?", name):
        with contextlib.suppress(TypeError, OverflowError):
            return np.dtype(name)
    raise ValueError(f"{name!r:.80} is not a dtype")


def _instance(kind: Any, record: dict[str, Any]) -> Any:
    if not isinstance(kind, str) or kind not in _KINDS:
        raise ValueError(f"{kind!r:.80} is not a layer or an optimiser")
    later = _LATER_FIELDS.get(kind, set())
    expect_keys(f"a {kind}", record, set(_fields(_KINDS[kind])) - later, later)
    try:
        return _KINDS[kind](**record)
    except (TypeError, OverflowError) as error:  # from its checks of its settings
        raise ValueError(f"in a {kind}, {error}") from None


def _fields(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def _array(record: dict[str, Any], room: int) -> np.ndarray:
    expect_keys("an array", record, ("dtype", "values"))
    dtype, values = expect_dtype(record["dtype"]), record["values"]
    if not 0 < dtype.itemsize <= room // max(np.array(values, object).size, 1):
        raise ValueError(f"an array cannot have elements as wide as {dtype.str}")
    try:
        return np.array(values, dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"an array's values are not of its type, {dtype}: {error}") from None


def _plain(value: Any) -> Any:
    if type(value) in _KINDS.values():
        return {
            "kind": type(value).__name__,
            **{name: getattr(value, name) for name in _fields(value)},
        }
    if isinstance(value, np.ndarray):
        values = value if value.dtype.kind in "biufUO" else value.astype(str)
        return {"kind": "array", "dtype": value.dtype.str, "values": values.tolist()}
    if isinstance(value, (datetime.date, bytes)):
        return str(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, (type, np.dtype)):
        return np.dtype(value).name
    if isinstance(value, range):
        return list(value)
    if isinstance(value, np.random.RandomState):
        return None  # the seeds that were drawn from it are kept
    raise TypeError(f"a checkpoint cannot hold {value!r:.80}")
