"""Copies between scattered bytes of two memories. Masters use this too, so it loads no OpenCL."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Spans = NDArray[np.int64]  # a row of start and stop for each


def unpack(packed: bytes) -> Spans:
    return np.frombuffer(packed, "<i8").reshape(-1, 2)


def copy(target: Bytes, to: Spans, source: Bytes, origin: Spans) -> None:
    """Copies the bytes at `origin`, in order, to the equally many at `to`."""
    if len(origin) == 1:
        scatter(target, to, source[origin.item(0) : origin.item(1)])
    elif len(to) == 1:
        gather(source, origin, target[to.item(0) : to.item(1)])
    elif len(to):
        packed = np.empty((to[:, 1] - to[:, 0]).sum(), np.uint8)
        gather(source, origin, packed)
        scatter(target, to, packed)


def scatter(memory: Bytes, spans: Spans, packed: Bytes) -> None:
    done = 0
    for rows in _as_rows(memory, spans):
        rows[:] = packed[done : done + rows.size].reshape(rows.shape)
        done += rows.size


def gather(memory: Bytes, spans: Spans, packed: Bytes) -> None:
    done = 0
    for rows in _as_rows(memory, spans):
        packed[done : done + rows.size].reshape(rows.shape)[:] = rows
        done += rows.size


def _as_rows(memory: Bytes, spans: Spans) -> list[Bytes]:
    """Views of the spans: a single strided one if they are evenly laid out."""
    if len(spans) > 2:
        steps, (start, stop) = np.diff(spans, axis=0), spans[0].tolist()
        if (steps == steps[0, 0]).all():
            shape, strides = (len(spans), stop - start), (int(steps[0, 0]), 1)
            return [np.ndarray(shape, np.uint8, memory.data, start, strides)]
    return [memory[start:stop] for start, stop in spans.tolist()]
