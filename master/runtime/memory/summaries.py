"""Summarises a buffer's numbers where its bytes are, and keeps that until the buffer changes."""

from __future__ import annotations

from collections.abc import Coroutine
from typing import Any

import numpy as np

from node import extremes

from ...net.outcome import in_thread, together
from ...net.pipes import THREAD_BYTES, Bytes
from ...plan.graphs import Command
from ...plan.patterns import ZEROS
from ...plan.regions import Region
from ...plan.summaries import Column, Summary
from ..tally import Traffic
from .buffer import Buffer, Copy

_Indices = list[list[int]]  # of runs of numbers, each of which lies in one span of bytes

_KEPT = 256  # for each buffer
_MOST_RUNS = 1024  # a copy in more parts than this is quicker to fetch


async def summarize(buffer: Buffer, column: Column, traffic: Traffic) -> Summary:
    """Finds or makes a column's summary. No operation may write the buffer meanwhile."""
    if not (summary := buffer.summaries.get(column)):
        summary = await _summary(buffer, column, traffic)
        if len(buffer.summaries) >= _KEPT:
            del buffer.summaries[next(iter(buffer.summaries))]
        buffer.summaries[column] = summary
    return summary


async def _summary(buffer: Buffer, column: Column, traffic: Traffic) -> Summary:
    table = extremes.empty_table(column.dtype, -(-column.length // column.chunk))
    left, unseen, scans = Region.span(0, column.length), buffer.whole, {}
    for copy in buffer.nearest_first(None):
        is_scannable = copy.block or copy.place is ZEROS or isinstance(copy.place, np.ndarray)
        part = copy.valid & unseen
        if is_scannable and not copy.error and len(part.spans) <= _MOST_RUNS:
            if indices := column.runs_in(part):
                scans[indices[0][0]] = _scan(copy, column, indices)
            left, unseen = left - Region(indices), unseen - part
    if left:
        scans[left.start] = _fetch(buffer, column, left, traffic)
    for first, found in zip(scans, await together(scans.values())):
        extremes.include(table, first // column.chunk, found)
    return Summary(column, table)


def _scan(copy: Copy, column: Column, indices: _Indices) -> Coroutine[Any, Any, Any]:
    """Queues a device's scan at once, before its block can be evicted."""
    if copy.place is ZEROS:
        runs = [(0, first, stop - first) for first, stop in indices]
        return _on_master(np.zeros(8, np.uint8), runs, column._replace(stride=0))
    runs = _runs(column, indices, copy.layout)
    if isinstance(copy.place, np.ndarray):
        return _on_master(copy.place, runs, column)
    block = copy.on_device
    command = Command("extremes", (block, np.array(runs, "<i8").tobytes(), *_settings(column)))
    block.pin_until(execution := block.device.run([command]))

    async def table() -> extremes.Table:
        _, (packed,) = await execution.result()
        return np.frombuffer(packed, column.dtype.replace("u", "i")).reshape(4, -1)

    return table()


async def _fetch(buffer: Buffer, column: Column, indices: Region, traffic: Traffic) -> Any:
    """Scans numbers that no one copy can: those cut in two, scattered, or in a pattern."""
    starts = column.start + indices.spans * column.stride
    region = Region.covering(starts[:, 0], starts[:, 1] - column.stride + column.itemsize)
    memory = await buffer.read(region, traffic)
    return await _on_master(memory, _runs(column, indices.spans.tolist(), region), column)


async def _on_master(memory: Bytes, runs: list[Any], column: Column) -> extremes.Table:
    def scan() -> extremes.Table:
        return extremes.table_of(memory, runs, *_settings(column))

    is_brief = column.length * column.itemsize < THREAD_BYTES
    table: extremes.Table = scan() if is_brief else await in_thread(scan)
    return table


def _settings(column: Column) -> tuple[int, str, int]:
    return column.stride, column.dtype, column.chunk


def _runs(column: Column, indices: _Indices, layout: Region) -> list[tuple[int, int, int]]:
    """Lists the runs of these numbers, in a place that holds `layout` packed."""
    runs = []
    for first, stop in indices:
        start = column.start + first * column.stride
        runs.append((Region.span(start, start + 1).within(layout).start, first, stop - first))
    return runs
