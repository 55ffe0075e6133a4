"""Cuts a batch of matrix products into tiles."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .costs import apportion, interleave

# Thinner tiles compute poorly, and their rows are too short to move well.
_THINNEST = 64
_BYTE_WEIGHT = 32  # fetching an element from memory, in floating-point operations


class Extent(NamedTuple):
    """`batch` products of m by k and k by n matrices."""

    batch: int
    m: int
    n: int
    k: int

    @property
    def work(self) -> float:
        batch, m, n, k = self
        return float(batch * (2 * m * n * k + _BYTE_WEIGHT * (m * k + k * n + m * n)))

    def count(self, tile: Extent) -> int:
        """How many tasks `tile` cuts this into. One task takes all the steps along k."""
        return -(self.batch // -tile.batch) * -(self.m // -tile.m) * -(self.n // -tile.n)


class Tile(NamedTuple):
    batch: range
    rows: range
    columns: range


def choose_tile(
    whole: Extent,
    multiples: tuple[int, int],
    fits: Callable[[Extent], bool],
    wanted: int,
    needed: int,
    is_square: bool = False,
) -> Extent | None:
    """The largest tile that fits and gives `needed` tasks, or `wanted` if not too thin."""
    units = {"batch": 1, "m": multiples[0], "n": multiples[1], "k": 1}

    def halve(tile: Extent, thinnest: int, **weights: float) -> Extent | None:
        floors = {axis: 1 if axis == "batch" else thinnest for axis in weights}
        axes = [axis for axis in weights if getattr(tile, axis) >= 2 * floors[axis]]
        if not axes:
            return None
        axis = max(axes, key=lambda axis: weights[axis] * getattr(tile, axis))
        half, unit = -(getattr(tile, axis) // -2), units[axis]
        return tile._replace(**{axis: -(half // -unit) * unit if half > 2 * unit else half})

    # Batches share nothing, so they are cut first. Rows come before columns, being contiguous.
    first = float("inf")
    tile = whole
    m = 0.95 if is_square else 2
    while whole.count(tile) < wanted and (half := halve(tile, _THINNEST, batch=first, m=m, n=1)):
        tile = half
    while whole.count(tile) < needed and (half := halve(tile, 1, batch=first, m=2, n=1)):
        tile = half
    while not fits(tile):
        # Operands are sent again for each tile but not for each step, so k gives way first.
        if not (half := halve(tile, 1, batch=first, m=1, n=1, k=2)):
            return None
        tile = half
    return tile


def ceiling(count: int, unit: int) -> int:
    """How many units it takes to cover `count`."""
    return -(-count // unit)


def round_up(count: int, unit: int) -> int:
    return ceiling(count, unit) * unit


def even_parts(length: int, count: int, unit: int = 1) -> list[range]:
    """At most `count` parts, as equal as can be, that start at multiples of `unit`."""
    units = ceiling(length, unit)
    count = min(count, units)
    edges = [min(-(units * part // -count) * unit, length) for part in range(count + 1)]
    return [range(start, stop) for start, stop in zip(edges, edges[1:])]


def steps_of(length: int, step: int) -> list[range]:
    return [range(start, min(start + step, length)) for start in range(0, length, step)]


def order_tiles(whole: Extent, tile: Extent, devices: int) -> list[Tile]:
    """An order in which equal runs of tiles, one a device, need the fewest operand bytes."""
    columns = steps_of(whole.n, tile.n)
    bands = min(
        range(1, min(devices, len(columns)) + 1),
        key=lambda bands: bands * whole.m + -(devices // -bands) * whole.n,
    )
    return [
        Tile(batch, rows, panel)
        for batch in steps_of(whole.batch, tile.batch)
        for band in range(bands)
        for number, rows in enumerate(steps_of(whole.m, tile.m))
        # Back and forth, so that a device short of memory reuses the panel that it still has.
        for panel in columns[len(columns) * band // bands : len(columns) * (band + 1) // bands][
            :: -1 if number % 2 else 1
        ]
    ]


def deal_in_grid(
    whole: Extent, tile: Extent, speeds: Sequence[float], seconds_per_element: float
) -> list[list[Tile]] | None:
    """Each device's tiles of one product, for when operands arrive slowly. None if too few.

    Devices form teams, which each take a band of columns and share out its rows. A device goes
    through its tiles in growing squares, since those give the most work for the bytes so far.
    `speeds` are in products a second.
    """
    rows, columns = steps_of(whole.m, tile.m), steps_of(whole.n, tile.n)

    def grid(bands: int) -> list[tuple[list[range], list[range]]]:
        teams: list[list[int]] = [[] for _ in range(bands)]
        totals = [0.0] * bands
        for device in sorted(range(len(speeds)), key=lambda device: -speeds[device]):
            slowest = totals.index(min(totals))
            teams[slowest].append(device)
            totals[slowest] += speeds[device]
        parts, start = {}, 0
        for team, width in zip(teams, apportion(len(columns), totals)):
            if len(team) > len(rows):
                return []
            # In turns, so that all teams want the same rows at the same time.
            owners = interleave(apportion(len(rows), [speeds[device] for device in team]))
            for place, device in enumerate(team):
                own = [each for each, owner in zip(rows, owners) if owner == place]
                parts[device] = own, columns[start : start + width]
            start += width
        return [parts[device] for device in range(len(speeds))]

    def seconds(parts: list[tuple[list[range], list[range]]]) -> float:
        sizes = [(sum(map(len, own)), sum(map(len, band))) for own, band in parts]
        # Others take over the tiles that a device has too many of, so half of that excess counts.
        excess = max(m * n / (whole.m * whole.n * speed) for (m, n), speed in zip(sizes, speeds))
        return excess / 2 + max(m + n for m, n in sizes) * whole.k * seconds_per_element

    most = min(len(speeds), len(columns), 2 * math.isqrt(len(speeds)) + 1)
    grids = [parts for parts in map(grid, range(1, most + 1)) if parts]
    if whole.batch > 1 or not grids:
        return None
    return [
        [
            Tile(range(1), own[row], band[column])
            for row, column in sorted(
                itertools.product(range(len(own)), range(len(band))),
                key=lambda place: max(place[0] / len(own), place[1] / len(band)),
            )
        ]
        for own, band in min(grids, key=seconds)
    ]
