"""Chooses the devices that compute a formula, and the cells that each of them gets."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...plan.costs import GRAPH_SECONDS, Choice, Offer, capped, seconds_with
from ...plan.placement import Placement, Split
from ...plan.rates import KernelRate
from ...plan.regions import Region
from ...runtime.device import RemoteDevice
from ...runtime.execute.job import Restrictions, offer
from ...runtime.memory.buffer import Buffer
from ..shares import FULLEST, Shares, by_speed, oldest_placement, with_timings
from .formulas import ArraySpec, Formula

_SPLIT_SECONDS = 0.0003  # one graph on several devices costs far less than tasks do
_MOST_OF_A_BUFFER = 0.9


class Sharer:
    """Divides a formula as its large arrays are divided, until another split is worth the move."""

    def __init__(
        self,
        formula: Formula,
        buffers: Sequence[Buffer],
        seconds: Mapping[RemoteDevice, float],
        restrictions: Restrictions,
        always_split: bool,
    ) -> None:
        """`seconds` is how long each device would take alone."""
        self._formula, self._buffers, self._memory = formula, buffers, restrictions.memory_of
        self._offers = {device: _offer(device, each) for device, each in seconds.items()}
        self._large = [array for array in formula.arrays if 4 * array.size >= formula.size]
        self._nbytes = sum(array.nbytes for array in self._large)
        self._must_split = always_split or self._nbytes > max(map(self._memory, seconds))
        self.most = formula.cells // formula.grain  # the devices that it could keep busy

    def divide(self, rates: Mapping[RemoteDevice, KernelRate]) -> dict[RemoteDevice, range]:
        """Gives each device its cells, and has later work on these arrays divided alike."""
        formula, shares = self._formula, self._shares(rates)
        reached = itertools.accumulate(shares.values())
        borders = [0, *(formula.cell_at(min(each, 1)) for each in reached)]
        runs = map(range, borders, [*borders[1:-1], formula.cells])
        return {device: run for device, run in zip(shares, runs) if run}

    def _shares(self, rates: Mapping[RemoteDevice, KernelRate]) -> Shares:
        buffers = [self._buffers[array.number] for array in self._large]
        former = oldest_placement(zip(buffers, (a.nbytes for a in self._large)), self._offers)
        if self.most == 1:
            return self._first_split().shares
        if former and (where := self._where_part_lies(former.split)):
            split, former = Split(where), None
            buffers = [b for b, a in zip(buffers, self._large) if not _is_part(a, b)]
        elif former:
            split = self._reviewed(former.split, rates)
        else:
            split = self._first_split()
        placement = former or Placement(split)
        placement.change_to(split)
        for buffer in [*buffers, self._buffers[self._formula.result.number]]:
            if buffer in buffers or not buffer.placement:
                buffer.follow(placement)
        return placement.kernel_shares

    def _first_split(self) -> Split[RemoteDevice]:
        """The best split for this one call, which must first bring the devices their inputs."""
        offers = {
            device: each._replace(stream=self._move_seconds({device: 1}))
            for device, each in self._offers.items()
        }
        chosen = Choice(offers, self.most, self._must_split).chosen
        split, held = self._split_among(chosen, self._offers, is_new=True), self._as_held()
        is_wide_enough = len(chosen) <= len(held) <= self.most
        if is_wide_enough and self._move_seconds(held) < self._move_seconds(split.shares) / 2:
            return Split(held)
        return split

    def _as_held(self) -> Shares:
        """The shares that the devices hold of the largest input, such as a product's result."""
        if not (array := max(self._formula.inputs, key=lambda each: each.nbytes, default=None)):
            return {}
        left, buffer, held = _region(array, 0, 1), self._buffers[array.number], {}
        for device in self._offers:
            if own := left & Region.union([copy.valid for copy in buffer.held_by(device)]):
                held[device], left = own, left - own
        ordered = sorted(held, key=lambda device: held[device].start)
        shares = {device: held[device].nbytes / array.nbytes for device in ordered}
        fits = all(share * self._nbytes <= self._memory(d) for d, share in shares.items())
        return shares if fits and not left else {}

    def _reviewed(
        self, split: Split[RemoteDevice], rates: Mapping[RemoteDevice, KernelRate]
    ) -> Split[RemoteDevice]:
        offers, launches = with_timings(self._offers, rates, self._formula.size, split)
        chosen = Choice(offers, self.most, self._must_split).chosen
        ideal = self._split_among(chosen, offers, is_new=set(chosen) != split.shares.keys())
        if self._must_split and not ideal.shares.keys() <= split.shares.keys():
            return ideal
        # A brief formula has no say: its timings are mostly overhead.
        if self._must_split or min(each.compute for each in offers.values()) > _SPLIT_SECONDS:
            seconds = functools.partial(seconds_with, offers=offers)
            return split.reviewed(ideal, launches, seconds, self._move_seconds)
        return split

    def _split_among(
        self, chosen: Sequence[RemoteDevice], offers: dict[RemoteDevice, Offer], is_new: bool
    ) -> Split[RemoteDevice]:
        shares = by_speed(chosen, offers, is_new)
        caps = {device: FULLEST * self._memory(device) / max(self._nbytes, 1) for device in shares}
        # Between rows if it can. A kernel may yet move the borders to those of its work-groups.
        return replace(Split(capped(shares, caps)).snapped(self._formula.rows), grain=math.inf)

    def _where_part_lies(self, split: Split[RemoteDevice]) -> Shares | None:
        """For views of part of an array, the shares that follow the whole, if those move less."""
        for array in self._large:
            buffer = self._buffers[array.number]
            if _is_part(array, buffer) and buffer.placement:
                region = _region(array, 0, 1)
                part = region.start / buffer.nbytes, region.stop / buffer.nbytes
                shares = buffer.placement.split.shares_of(part)
                if shares.keys() <= self._offers.keys():
                    is_less = self._move_seconds(shares) < self._move_seconds(split.shares)
                    return shares if is_less else None
        return None

    def _move_seconds(self, shares: Shares) -> float:
        """The time to bring the devices what they lack for these shares."""
        seconds = start = 0.0
        for device, share in shares.items():
            for array in self._formula.inputs:
                part = (start, start + share) if array in self._large else (0, 1)
                region = _region(array, *part)
                missing = self._buffers[array.number].missing_from(device, region)
                seconds += missing / device.link.pipe.bytes_per_second
            start += share
        return seconds


def _offer(device: RemoteDevice, seconds: float) -> Offer:
    return offer(device, seconds, 0, 0, 0)._replace(master=GRAPH_SECONDS, split=_SPLIT_SECONDS)


def _is_part(array: ArraySpec, buffer: Buffer) -> bool:
    return array.nbytes < _MOST_OF_A_BUFFER * buffer.nbytes


def _region(array: ArraySpec, start: float, stop: float) -> Region:
    """The bytes between two fractions of an array."""
    ends = (array.start + round(min(each, 1) * array.size) for each in (start, stop))
    return Region.span(*(each * array.dtype.itemsize for each in ends))
