"""Cuts a batch of matrix products into tiles."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from .costs import apportion, interleave

# Thinner tiles compute poorly, and their rows are too short to move well.
_THINNEST = 64
_BYTE_WEIGHT = 32  # fetching an element from memory, in floating-point operations
_GRIDS_TRIED = 4
_EXPOSED = 0.5  # of the time that a device's operands take to arrive, the part that it waits


class Extent(NamedTuple):
    """The size of `batch` products of m by k and k by n matrices."""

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
) -> Extent | None:
    """Finds the largest tile that fits and gives `needed` tasks, or `wanted` if it can."""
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
    while whole.count(tile) < wanted and (half := halve(tile, _THINNEST, batch=first, m=2, n=1)):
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
    """Cuts a length into at most `count` nearly equal parts, which start at multiples of `unit`."""
    units = ceiling(length, unit)
    count = min(count, units)
    edges = [min(-(units * part // -count) * unit, length) for part in range(count + 1)]
    return [range(start, stop) for start, stop in zip(edges, edges[1:])]


def steps_of(length: int, step: int) -> list[range]:
    return [range(start, min(start + step, length)) for start in range(0, length, step)]


def order_tiles(whole: Extent, tile: Extent, devices: int) -> list[Tile]:
    """Lists the tiles so that equal runs of them, one a device, need the fewest operand bytes."""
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
    whole: Extent,
    multiples: tuple[int, int],
    speeds: Sequence[float],
    each: int,
    seconds_per_element: float,
) -> list[list[Tile]] | None:
    """Gives each device about `each` tiles of one product, for when operands arrive slowly.

    Devices form teams, which each take a band of columns and share out its rows. All teams cut the
    rows into the same panels, so that they can pass them on to each other. A device goes through
    its tiles in growing squares, since those give the most work for the bytes so far.
    `speeds` are in products a second. Returns None if the product is too small, or is a batch.
    """
    _, m, n, k = whole
    count = len(speeds)
    least_rows, least_columns = (max(_THINNEST, multiple) for multiple in multiples)
    most_rows, most_columns = max(m // least_rows, 1), max(n // least_columns, 1)

    def grids(bands: int) -> Iterator[_Grid]:
        teams = _teams(speeds, bands)
        across = min(math.sqrt(each * count * n / m), most_columns) / bands  # for square tiles
        usual = each / min(max(across, 1), each) * count / bands
        fewest = max(min(int(0.85 * usual), most_rows), *map(len, teams))
        for panels in range(fewest, min(max(int(1.2 * usual), fewest), most_rows) + 1):
            dealt = [apportion(panels, [speeds[device] for device in team]) for team in teams]
            # A team is as fast as its busiest member allows, and its band is as wide as that.
            weights = [min(speeds[d] / c for d, c in zip(*pair)) for pair in zip(teams, dealt)]
            fetched = max(
                m * max(own) / panels + n * weight / sum(weights)
                for own, weight in zip(dealt, weights)
            )
            seconds = 1 / (panels * sum(weights)) + _EXPOSED * fetched * k * seconds_per_element
            yield _Grid(seconds, teams, dealt, weights)

    leanest = sorted(range(1, min(count, most_columns) + 1), key=lambda b: m * b / count + n / b)
    best = min((grid for bands in leanest[:_GRIDS_TRIED] for grid in grids(bands)), default=None)
    if whole.batch > 1 or not best:
        return None
    rows = even_parts(m, sum(best.panels[0]), multiples[0])
    tiles, start = {}, 0
    widths = apportion(ceiling(n, multiples[1]), best.weights)
    for team, panels, units in zip(best.teams, best.panels, widths):
        width = min(units * multiples[1], n - start)
        across = max(min(round(each * len(team) / len(rows)), width // least_columns), 1)
        parts = even_parts(width, across, multiples[1])
        band = [range(start + part.start, start + part.stop) for part in parts]
        # In turns, so that all teams want the same rows at the same time.
        owners = interleave(panels)
        for place, device in enumerate(team):
            own = [panel for panel, owner in zip(rows, owners) if owner == place]
            tiles[device] = _in_growing_squares(own, band)
        start += width
    return [tiles[device] for device in range(count)]


class _Grid(NamedTuple):
    seconds: float
    teams: list[list[int]]
    panels: list[list[int]]  # how many panels of rows each member of each team takes
    weights: list[float]  # of the teams' bands


def _teams(speeds: Sequence[float], count: int) -> list[list[int]]:
    """Deals the devices into `count` teams of nearly equal speed."""
    teams: list[list[int]] = [[] for _ in range(count)]
    totals = [0.0] * count
    for device in sorted(range(len(speeds)), key=lambda device: -speeds[device]):
        slowest = totals.index(min(totals))
        teams[slowest].append(device)
        totals[slowest] += speeds[device]
    return teams


def _in_growing_squares(rows: list[range], columns: list[range]) -> list[Tile]:
    places = sorted(
        itertools.product(range(len(rows)), range(len(columns))),
        key=lambda place: max((place[0] + 0.5) / len(rows), (place[1] + 0.5) / len(columns)),
    )
    return [Tile(range(1), rows[row], columns[column]) for row, column in places]
