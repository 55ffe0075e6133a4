"""Cuts the devices' shares of a launch into pieces: one each, or many that can be balanced."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...analysis.pieces import Cutter, Load, Piece, PieceLimits
from ...plan.costs import Offer, apportion, interleave, seconds_with
from ...plan.ndrange import NDRange
from ...plan.work_profile import EVEN, WorkProfile
from ...runtime.device import RemoteDevice
from ...runtime.memory.buffer import Buffer
from ..shares import Shares
from .fit import KernelState
from .survey import Survey

LONG_SECONDS = 1.0
_OVERLAP_SECONDS = 0.05  # what cutting a launch for one device must save
_TASK_SECONDS = 0.01
_FEWEST_TASKS, _MOST_TASKS = 4, 32  # for each device
_ANALYSIS_SECONDS, _ANALYSIS_SHARE = 0.06, 0.04  # what finer pieces may cost: flat, and of the job
# Devices help each other with a launch on cluster arrays only if it lasts this long, and this
# many times longer than moving the arrays would.
_BALANCE_SECONDS, _BALANCE_RATIO = 0.05, 10
_SCATTER_RATIO = 100  # likewise, for giving each device pieces from all over the range


class Dealer:
    """Deals out one launch. `loads` has each buffer's bytes to and from a device."""

    def __init__(
        self,
        kernel: KernelState,
        survey: Survey,
        axis: int,
        profile: WorkProfile,
        loads: Sequence[tuple[Buffer, tuple[Load, Load]]],
        offers: dict[RemoteDevice, Offer],
        may_cut: bool,
    ) -> None:
        self._kernel, self._survey, self._whole = kernel, survey, survey.cutter.whole
        self._axis, self._profile, self._offers, self._may_cut = axis, profile, offers, may_cut
        self._resident = [load for buffer, load in loads if buffer.home is None]
        self._passing = [load for buffer, load in loads if buffer.home is not None]

    def is_cut(self, shares: Shares) -> bool:
        return len(shares) > 1 or self._gains_from_pieces(next(iter(shares)))

    async def deal(
        self, shares: Shares, limits: PieceLimits, memories: tuple[int, ...]
    ) -> dict[RemoteDevice, list[Piece]]:
        """Takes shares of the arrays, and each device's memory."""
        blocks = self._whole.divide(self._axis, list(self._profile.in_range(shares).values()))
        if not self.is_cut(shares) or (len(shares) > 1 and self._is_static(shares)):
            cuts = await self._survey.ask(
                Cutter.pieces, tuple(blocks), limits, memories, self._may_cut
            )
            owners = list(range(len(shares)))
        else:
            cuts, owners = await self._cut_finely(shares, blocks, limits)
        pieces: list[list[Piece]] = [[] for _ in shares]
        for cut, owner in zip(cuts, owners):
            pieces[owner] += map(self._weighed, cut)
        return dict(zip(shares, pieces))

    async def _cut_finely(
        self, shares: Shares, blocks: list[NDRange], limits: PieceLimits
    ) -> tuple[list[list[Piece]], list[int]]:
        """Cuts several pieces for each device. Also returns the number of each one's device."""
        ask, whole, axis, profile = self._survey.ask, self._whole, self._axis, self._profile
        each = self._tasks_for_each(shares)
        fewest = min(each, _FEWEST_TASKS) * len(shares)
        count = await ask(Cutter.thrifty_count, axis, fewest, each * len(shares))
        if self._resident:  # along the lines that the arrays are divided on
            parts = [block.cut(axis, count // len(shares)) for block in blocks]
            ranges, counts = [each for part in parts for each in part], list(map(len, parts))
            if self._may_scatter(shares):
                lengths = [[each.groups[axis] for each in part] for part in parts]
                owners = interleave(counts)
                ranges = whole.divide(axis, [lengths[owner].pop() for owner in owners])
                return await ask(Cutter.pieces, tuple(ranges), limits, (), True), owners
        else:
            ranges = whole.cut(axis, count)
            if profile is not EVEN:
                equal = dict.fromkeys(range(len(ranges)), 1.0)
                ranges = whole.divide(axis, list(profile.in_arrays(equal).values()))
            counts = apportion(len(ranges), list(profile.in_work(shares).values()))
        cuts = await ask(Cutter.pieces, tuple(ranges), limits, (), True)
        frames = zip(cuts[0][0].frames, cuts[-1][0].frames)
        if self._resident or any(a.is_shared and a.needs != b.needs for a, b in frames):
            return cuts, [owner for owner, taken in enumerate(counts) for _ in range(taken)]
        return cuts, interleave(counts)  # so cheap and costly parts of the range are shared alike

    def _weighed(self, piece: Piece) -> Piece:
        if self._profile is EVEN:
            return piece
        whole, block, axis = self._whole, piece.range, self._axis
        start = (block.offset[axis] - whole.offset[axis]) / whole.size[axis]
        share = block.size[axis] / whole.size[axis]
        return piece._replace(density=self._profile.between(start, start + share) / share)

    def _gains_from_pieces(self, device: RemoteDevice) -> bool:
        """Whether to cut a launch for one device, so that transfers overlap or others can join."""
        if not (self._may_cut and self._passing):
            return False
        steady, link = self._offers[device], device.link.pipe.bytes_per_second
        compute = steady.compute if self._kernel.rates or self._kernel.facts.has_loops else 0
        in_turn = compute + sum(up.divided + down.divided for up, down in self._passing) / link
        saved = in_turn - max(compute, steady.stream)
        return compute > LONG_SECONDS or (steady.relays and saved > _OVERLAP_SECONDS)

    def _is_static(self, shares: Shares) -> bool:
        """Whether each device should keep to its own share, however the others fare."""
        kernel, seconds = self._kernel, self._seconds(shares)
        if not (
            self._resident and (kernel.rates or (kernel.has_long_loops and seconds > LONG_SECONDS))
        ):
            return any(up.divided for up, _ in self._resident)
        # If work-items cost alike, a device is behind by chance, which is not worth moving arrays
        # for, or for good, which the placement follows.
        least = 0 if self._passing else LONG_SECONDS if self._is_even() else _BALANCE_SECONDS
        return seconds < max(_BALANCE_RATIO * self._moving_seconds(shares), least)

    def _may_scatter(self, shares: Shares) -> bool:
        """Whether evening out costly parts of the range is worth leaving the arrays in pieces."""
        is_unknown = self._profile is EVEN and not self._is_even()
        moving = self._moving_seconds(shares)
        return is_unknown and self._seconds(shares) > max(_SCATTER_RATIO * moving, LONG_SECONDS)

    def _is_even(self) -> bool:
        """Whether work-items cost alike, as they do if their loops do, and in stencils."""
        has_halo = any(0 < up.fixed < up.divided for up, _ in self._resident)
        return self._kernel.facts.length.is_even or has_halo

    def _seconds(self, shares: Shares) -> float:
        return seconds_with(self._profile.in_work(shares), self._offers)

    def _moving_seconds(self, shares: Shares) -> float:
        link = min(device.link.pipe.bytes_per_second for device in shares)
        return sum(up.divided + down.divided for up, down in self._resident) / link / len(shares)

    def _tasks_for_each(self, shares: Shares) -> int:
        """How many tasks a device gets: a power of two, so that the cut outlasts drifting rates."""
        seconds = 1 / sum(1 / self._offers[device].pace for device in shares)
        wanted = max(seconds / _TASK_SECONDS, _FEWEST_TASKS) if self._kernel.rates else _MOST_TASKS
        allowance = max(_ANALYSIS_SECONDS, _ANALYSIS_SHARE * seconds)
        survey = self._survey
        affordable = min(allowance / max(survey.block_seconds, 1e-6), survey.affordable_blocks)
        return 1 << int(math.log2(max(min(wanted, affordable / len(shares), _MOST_TASKS), 2)))
