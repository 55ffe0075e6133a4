"""Cuts a launch into pieces, and frames the part of each array that each piece needs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Union

from ..plan.ndrange import NDRange
from ..plan.regions import EMPTY, Region
from ..plan.tasks import ALIGNMENT, Frame
from . import steps
from .memo import Memo
from .solve.footprints import Footprint, Reductions
from .solve.spread import spend_on

Parts = Union[int, tuple[float, ...]]  # how many equal parts, or the share of each

_SPAN_BYTES = 16  # what it takes to name a span
_FEW_SPANS, _GAP_BYTES = 4096, 128  # among more spans, such gaps are quicker to send than to skip
_SLIGHT_OVERLAP, _HEAVY_OVERLAP = 1.03, 1.1
_PLAIN_SPANS = 16  # for each array
_MOST_PIECES = 4096
_PIECES_IN_MEMORY = 4  # a device works on three at once
_MARGIN = 16  # a lasting block is longer by this part at each end, for other kernels' halos
_WORTH_COMPARING = 4096
_ENDLESS = 1 << 60


class ArrayTraits(NamedTuple):
    """What cutting needs to know of one of a launch's arrays."""

    nbytes: int
    is_resident: bool
    is_written: bool
    is_image: bool = False  # so a block must be as long as the array, to answer for all of it


class PieceLimits(NamedTuple):
    """What holds of every device that may run the pieces."""

    memory: int
    largest_buffer: int
    page: int
    may_be_sparse: bool  # untouched pages cost nothing
    may_shift: bool  # the kernel can be told that a block starts inside its array
    is_far: bool  # comparing bytes is quicker than fetching them


class Use(NamedTuple):
    """The bytes of one array that are moved for a block: its footprint, with small gaps filled."""

    needs: Region
    writes: Region
    unsure: Region
    touched: Region


class Piece(NamedTuple):
    """A block of work-groups, with its frame in each array."""

    range: NDRange
    frames: tuple[Frame, ...]
    density: float = 1  # the work of its work-items, beside the launch's average

    @property
    def work(self) -> float:
        return math.prod(self.range.size) * self.density


class Load(NamedTuple):
    """The bytes of an array that move in one direction, for a share `s`: fixed + s * divided."""

    fixed: float
    divided: float


class TooLarge(Exception):
    """Raised if even the smallest piece does not fit. Array `operand` takes most of the room."""

    def __init__(self, reason: str, operand: int) -> None:
        super().__init__(reason)
        self.operand = operand


class Cutter:
    """Cuts one launch into pieces, given a function that finds any block's footprints."""

    def __init__(
        self,
        whole: NDRange,
        operands: Sequence[ArrayTraits],
        footprints: Callable[[NDRange], list[Footprint]],
        memo: Memo | None = None,
    ) -> None:
        self._memo = memo or Memo()
        self.whole, self._operands, self._footprints = whole, operands, footprints
        self.overall = footprints(whole)
        self.spans_held = 0
        self.doubts: dict[int, str] = {}  # by array: what defeated the analysis in some block
        self._known: dict[NDRange, list[Use]] = {}
        self._used(whole, self.overall)

    def uses(self, block: NDRange) -> list[Use]:
        return self._known.get(block) or self._used(block, self._footprints(block))

    def best_axis(self, parts: int) -> int:
        """Chooses, of the axes that give the most parts, the one that moves the fewest bytes."""
        groups = self.whole.groups
        wanted = min(parts, max(groups))
        axes = [axis for axis, count in enumerate(groups) if count >= wanted]
        if len(axes) == 1 or self._cuts_cleanly(axes[-1], parts):
            return axes[-1]
        moved = {axis: self._moved(axis, parts) for axis in axes}
        # The last axis usually runs over rows, which kernels walk fastest.
        return max(axis for axis in axes if moved[axis] <= 1.001 * min(moved.values()))

    def traffic(self, parts: int) -> float:
        """Estimates the bytes that a cut into so many parts moves, if no device has any yet."""
        return self._moved(self.best_axis(parts), parts)

    def loads(self, axis: int, parts: Parts) -> list[tuple[Load, Load]]:
        """Estimates, for each array, the bytes that go to a device and those that come from it."""
        middle, share = self.middle(axis, parts)

        def load(part: Region, whole: Region) -> Load:
            fixed = (part.nbytes - share * whole.nbytes) / (1 - share) if share < 1 else 0
            fixed = min(max(fixed, 0), whole.nbytes)
            return Load(fixed, whole.nbytes - fixed)

        return [
            (load(part.needs, whole.needs), load(part.writes, whole.writes))
            for part, whole in zip(self.uses(middle), self.uses(self.whole))
        ]

    def thrifty_count(self, axis: int, fewest: int, most: int) -> int:
        """Finds the most pieces that can be had before their halos add noticeably to traffic."""
        whole = self.uses(self.whole)
        middle, share = self.middle(axis, fewest)
        divided = [  # the others go to each device once, however many pieces it takes
            number
            for number, part in enumerate(self.uses(middle))
            if 2 * part.needs.nbytes < (1 + share) * whole[number].needs.nbytes
        ]
        while most >= 2 * fewest:
            middle, share = self.middle(axis, most)
            sent = sum(self.uses(middle)[number].needs.nbytes for number in divided) / share
            if sent <= _SLIGHT_OVERLAP * sum(whole[number].needs.nbytes for number in divided):
                return most
            most //= 2
        return fewest

    def pieces(
        self,
        blocks: tuple[NDRange, ...],
        limits: PieceLimits,
        memories: tuple[int, ...],
        may_cut: bool,
    ) -> list[list[Piece]]:
        """Cuts each block into as many pieces as memory requires, and frames them.

        Blocks that stay with their devices come with those devices' `memories`.
        """
        spares = [memory - self._memory(each, limits) for each, memory in zip(blocks, memories)]
        is_static = bool(spares) and min(spares) >= 0
        most = _MOST_PIECES if may_cut else 1
        cuts = [[block] if is_static else self._fitted(block, limits, most) for block in blocks]
        ranges = [each for cut in cuts for each in cut]
        if not is_static:
            spares = [limits.memory - max(self._memory(each, limits) for each in ranges)]
        # Half of what is spare may go to margins.
        margins = [each // (4 * len(self._operands) or 1) for each in spares] if is_static else []
        spare = min(spares) // (1 + (is_static and any(o.is_resident for o in self._operands)))
        columns = []
        for number, uses in enumerate(zip(*map(self.uses, ranges))):
            array = self._operands[number], self.overall[number].reductions
            frames, taken = self._memo.call(_frames, *array, uses, limits, tuple(margins), spare)
            columns.append(frames)
            spare -= taken
        framed = (Piece(each, tuple(c[row] for c in columns)) for row, each in enumerate(ranges))
        return [[next(framed) for _ in cut] for cut in cuts]

    def _used(self, block: NDRange, footprints: Sequence[Footprint]) -> list[Use]:
        uses = self._known[block] = [
            self._memo.call(_use, footprint, overall.reductions, operand.is_written)
            for footprint, overall, operand in zip(footprints, self.overall, self._operands)
        ]
        self.spans_held += sum(
            len(each.reads.spans) + len(each.writes.spans) for each in footprints
        )
        self.doubts.update({n: each.why for n, each in enumerate(footprints) if each.why})
        return uses

    def middle(self, axis: int, parts: Parts) -> tuple[NDRange, float]:
        """Picks a typical piece. Also returns its share of the range."""
        middle = _middle_piece(self.whole, axis, parts)
        return middle, middle.size[axis] / self.whole.size[axis]

    def _moved(self, axis: int, parts: int) -> float:
        middle, share = self.middle(axis, parts)
        return _traffic(self.uses(middle)) / share

    def _cuts_cleanly(self, axis: int, parts: int) -> bool:
        """Whether no other axis could do much better. Trying one across the rows takes long."""
        whole, (middle, _) = self.uses(self.whole), self.middle(axis, parts)
        ours, least = (
            sum(len(u.touched.spans) for u in each) for each in (self.uses(middle), whole)
        )
        is_plain = ours <= least + _PLAIN_SPANS * len(whole)
        return is_plain and self._moved(axis, parts) <= _SLIGHT_OVERLAP * _traffic(whole)

    def _memory(self, block: NDRange, limits: PieceLimits) -> int:
        """Adds up the memory that a block needs. It is endless if a buffer would be too long."""
        total = 0
        for use, operand in zip(self.uses(block), self._operands):
            layout, room = self._memo.call(_extent, use.touched, operand, limits)
            total += _paged(room, limits) + _ENDLESS * (layout.nbytes > limits.largest_buffer)
        return total

    def _fitted(self, block: NDRange, limits: PieceLimits, most: int) -> list[NDRange]:
        """Halves a block until its parts fit in memory, into at most `most` parts."""
        needed = self._memory(block, limits)
        axes = [axis for axis, count in enumerate(block.groups) if count > 1]
        may_cut = bool(axes) and most > 1
        if needed > limits.memory:
            smallest = block._replace(size=block.local) if may_cut else block
            if self._memory(smallest, limits) > limits.memory:
                raise self._excess(smallest, limits)
        elif not may_cut or needed * _PIECES_IN_MEMORY <= limits.memory:
            return [block]

        steps.extend()

        def burden(halves: list[NDRange]) -> tuple[int, int]:
            memory = max(self._memory(half, limits) for half in halves)
            return round(8 * math.log2(memory or 1)), _traffic(self.uses(halves[0]))

        halves = min((block.cut(axis, 2) for axis in reversed(axes)), key=burden)
        saves_little = max(self._memory(half, limits) for half in halves) > 0.8 * needed
        if saves_little and needed <= limits.memory:
            return [block]
        return [each for half in halves for each in self._fitted(half, limits, most // 2)]

    def _excess(self, block: NDRange, limits: PieceLimits) -> TooLarge:
        what = "the launch" if block == self.whole else "even a small part of the launch"
        extents = [
            _extent(use.touched, operand, limits)
            for use, operand in zip(self.uses(block), self._operands)
        ]
        sizes = [_paged(room, limits) for _, room in extents]
        reason = f"{sum(sizes)} bytes of memory, and it has {limits.memory}"
        if sum(sizes) <= limits.memory:
            sizes = [layout.nbytes for layout, _ in extents]
            reason = f"a buffer of {max(sizes)} bytes, and its limit is {limits.largest_buffer}"
        return TooLarge(f"{what} needs {reason}", sizes.index(max(sizes)))


@functools.lru_cache(maxsize=64)
def _middle_piece(whole: NDRange, axis: int, parts: Parts) -> NDRange:
    pieces = whole.cut(axis, parts) if isinstance(parts, int) else whole.divide(axis, parts)
    return pieces[len(pieces) // 2]


def _frames(
    operand: ArrayTraits,
    reductions: Reductions,
    uses: Sequence[Use],
    limits: PieceLimits,
    margins: Sequence[int],
    spare: int,
) -> tuple[list[Frame], int]:
    """Frames one array in each piece. Also returns how much of the spare memory that takes.

    Only pieces that stay with their devices have `margins`: the most that each may have.
    """
    extents = [_extent(use.touched, operand, limits) for use in uses]
    least = size = max(_paged(room, limits) for _, room in extents)
    touched = Region.union([use.touched for use in uses])
    overlaps = sum(use.touched.nbytes for use in uses) > _HEAVY_OVERLAP * touched.nbytes
    is_alone = len(uses) == 1
    is_shared = not (margins or is_alone) and (overlaps or operand.is_resident)
    if is_shared:
        layout, room = _extent(touched, operand, limits)
        is_short = layout.nbytes <= limits.largest_buffer
        if is_shared := is_short and _paged(room, limits) - least <= spare // 4:
            extents, size = [(layout, room)] * len(uses), _paged(room, limits)
    elif margins and operand.is_resident:
        extents = [
            _with_margin(*extent, most, operand.nbytes, limits)
            for extent, most in zip(extents, margins)
        ]
    written = Region.union([use.writes for use in uses])
    collides = sum(use.writes.nbytes for use in uses) > _HEAVY_OVERLAP * written.nbytes
    compares = (
        (collides or (limits.is_far and not operand.is_resident))
        and max(use.unsure.nbytes for use in uses) > _WORTH_COMPARING
        and 2 * size - least <= spare
    )
    frames = [
        Frame(
            _held(use.touched, operand),
            *extent,
            use.writes if reductions and is_alone else use.needs,
            use.writes,
            use.unsure if compares else EMPTY,
            tuple((how, use.writes & region) for how, region in reductions if not is_alone),
            is_shared,
            operand.is_image or not limits.may_shift,
        )
        for use, extent in zip(uses, extents)
    ]
    return frames, size * (1 + compares) - least


def _use(footprint: Footprint, reductions: Reductions, is_written: bool) -> Use:
    """Turns a footprint into the bytes to move. `reductions` are those of the whole range."""
    if reductions and is_written:
        parts = ((footprint.writes & r).widened(how.itemsize) & r for how, r in reductions)
        reduced = Region.union(list(parts))
        use = Use(EMPTY, reduced, EMPTY, reduced)
    else:
        writes = _bridged(footprint.writes) if is_written else EMPTY
        needs = _bridged(footprint.reads | (writes - footprint.overwrites))
        unsure = _bridged(footprint.writes - footprint.overwrites) & writes
        use = Use(needs, writes, unsure, needs | writes)
    spend_on(*use)  # for what is done with them here, and later to frame them
    return use


def _bridged(region: Region) -> Region:
    return region.bridged(_GAP_BYTES) if len(region.spans) > _FEW_SPANS else region


def _traffic(uses: Sequence[Use]) -> int:
    regions = (region for use in uses for region in (use.needs, use.writes))
    return sum(region.nbytes + _SPAN_BYTES * len(region.spans) for region in regions)


def _held(touched: Region, array: ArrayTraits) -> Region:
    """Adds the last byte for an image, and for an untouched array, whose pointer may be tested."""
    last = Region.span(array.nbytes - 1, array.nbytes)
    return touched | last if array.is_image or not touched else touched


def _extent(touched: Region, array: ArrayTraits, limits: PieceLimits) -> tuple[Region, Region]:
    """Finds the layout of a device's copy of an array, and the part of it that needs memory."""
    touched = _held(touched, array)
    whole = layout = Region.span(0, array.nbytes)
    # Rounding up also covers a load of 3 lanes that is made as one of 4.
    if limits.may_shift and not array.is_image:
        layout = Region.span(touched.start, touched.stop).widened(ALIGNMENT) & whole
    if limits.may_be_sparse and layout.nbytes > limits.memory // 8:
        inside = (touched.widened(ALIGNMENT) & layout).shifted(-layout.start)
        room = inside.widened(limits.page).shifted(layout.start) & layout
        if 4 * room.nbytes < 3 * layout.nbytes:
            return layout, room
    return layout, layout


def _with_margin(
    layout: Region, room: Region, most: int, nbytes: int, limits: PieceLimits
) -> tuple[Region, Region]:
    most = min(most, (limits.largest_buffer - layout.nbytes) // 2) - limits.page
    margin = min(layout.nbytes // _MARGIN, most)
    if room != layout or margin <= 0:
        return layout, room
    wider = Region.span(layout.start - margin, layout.stop + margin).widened(ALIGNMENT)
    wider &= Region.span(0, nbytes)
    return wider, wider


def _paged(room: Region, limits: PieceLimits) -> int:
    return -(-room.nbytes // limits.page) * limits.page
