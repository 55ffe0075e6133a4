"""Decides which devices run a launch, and which pieces of it each one starts with."""

from __future__ import annotations

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...analysis import balance
from ...analysis.pieces import Cutter, Load, Parts, Piece, PieceLimits, TooLarge
from ...plan.costs import (
    GRAPH_SECONDS,
    NO_MORE_PARTS,
    NOT_WORTHWHILE,
    Choice,
    Offer,
    capped,
    seconds_with,
)
from ...plan.placement import Part, Placement, Split
from ...plan.regions import Region
from ...plan.tasks import ALIGNMENT
from ...plan.work_profile import EVEN
from ...runtime.device import RemoteDevice
from ...runtime.execute.job import Restrictions, offer
from ...runtime.memory.buffer import Buffer
from ..shares import FULLEST, Shares, by_speed, oldest_placement, with_timings
from .arguments import Array
from .dealing import Dealer
from .explain import doubt_in_words
from .fit import Fit, KernelState
from .survey import Survey

_BUILD_SECONDS = 0.5
_COMPARE_BYTES_PER_SECOND = 2e9  # copying a buffer on a node, and later comparing the two
_SHIFT_BYTES = 1 << 20  # for smaller arrays, whole blocks cost less than one more build


class Division(NamedTuple):
    pieces: dict[RemoteDevice, list[Piece]]
    left_out: dict[str, str]
    is_shifted: bool = False


class Divider:
    """Divides one launch. It changes nothing until `keep_placement`, so it can also explain."""

    def __init__(
        self,
        kernel: KernelState,
        fit: Fit,
        survey: Survey,
        arrays: Sequence[Array],
        restrictions: Restrictions,
        why_whole: str | None,
        always_split: bool,
    ) -> None:
        self._kernel, self._fit, self._survey = kernel, fit, survey
        self._memory = restrictions.memory_of
        self._why_whole, self._always_split = why_whole, always_split
        self._whole, self._arrays = fit.range, arrays
        self._buffers = [array.buffer for array in arrays]
        self._resident = [array for array in arrays if array.buffer.home is None]
        self._largest = max((array.nbytes for array in arrays), default=0)
        self._split: Split[RemoteDevice] | None = None
        self._profile = EVEN

    async def divide(self) -> Division:
        devices, cramped = list(self._fit.kernels), {}
        while devices:
            shares, left_out = await self._shares(devices)
            loads, may_cut = list(zip(self._buffers, self._loads)), not self._why_whole
            dealer = Dealer(
                self._kernel, self._survey, self._axis, self._profile, loads, self._offers, may_cut
            )
            limits = self._limits(shares, dealer.is_cut(shares))
            try:
                pieces = await dealer.deal(shares, limits, tuple(map(self._memory, shares)))
            except TooLarge as error:
                smallest = min(shares, key=lambda d: min(self._memory(d), d.traits.largest_buffer))
                cramped[smallest.name] = self._explained(error, limits)
                devices.remove(smallest)
            else:
                return Division(pieces, {**cramped, **left_out}, limits.may_shift)
        return Division({}, cramped)

    def keep_placement(self, division: Division) -> None:
        """Has later launches on these cluster arrays divided as this one is."""
        is_settled = (
            self._former and self._split and self._former.split.shares == self._split.shares
        )
        if is_settled and len(division.pieces) > 1:
            most = max(itertools.starmap(self._bytes_from_others, division.pieces.items()))
            self._kernel.shuffled.observe(most, time.monotonic())
        for rate in self._kernel.rates.values():
            rate.clear_totals()
        if self._split:
            placement = self._former or Placement(self._split)
            placement.change_to(self._split)
            placement.groups = round(self._whole.groups[self._axis] * self._profile.busy)
            for array in self._resident:
                array.buffer.follow(placement)

    def _bytes_from_others(self, device: RemoteDevice, pieces: list[Piece]) -> int:
        """Counts what the device needs of changing arrays that only other devices hold."""
        total = 0
        for array, frames in zip(self._arrays, zip(*(piece.frames for piece in pieces))):
            if (buffer := array.buffer).home is None and buffer.version > 1:
                needs = Region.union([frame.needs for frame in frames]).shifted(array.start)
                total += buffer.missing_from(device, needs) - buffer.only_on_master(needs)
        return total

    async def _shares(self, devices: list[RemoteDevice]) -> tuple[Shares, dict[str, str]]:
        sizes = ((array.buffer, array.nbytes) for array in self._resident)
        former = self._former = oldest_placement(sizes, devices)
        parts: Parts = max(len(devices), 2)
        # Not by the shares, which follow timings: another axis would move all the arrays.
        self._axis = await self._survey.ask(Cutter.best_axis, parts)
        if former and 2 <= len(former.split.shares) == len(devices) <= max(self._whole.groups):
            parts = tuple(former.split.shares.values())  # so the sample is a piece, solved once
        self._loads = await self._survey.ask(Cutter.loads, self._axis, parts)
        self._offers = {device: self._offer(device) for device in devices}
        most = 1 if self._why_whole else self._whole.groups[self._axis]
        if min(most, len(devices)) > 1:
            await self._estimate_profile(parts)
        # Otherwise they would pass through one device at every launch.
        resident_bytes = sum(array.nbytes for array in self._resident)
        must_split = self._always_split or resident_bytes > max(map(self._memory, devices))
        self._split, (_, part) = None, self._main_array()
        if former and len(former.split.shares) <= most and not self._why_whole:
            split = self._reviewed(former.split, part, most, must_split)
            split = self._split = split.snapped(round(most * self._profile.busy))
            shares = split.shares if self._always_split else split.shares_of(part)
        else:
            offers = {device: self._first_offer(device) for device in devices}
            shares = self._by_speed(Choice(offers, most, must_split).chosen, self._offers)
            if self._resident and not (former or self._why_whole):
                self._split = Split(shares, part).snapped(round(most * self._profile.busy))
                shares = self._split.shares
        why = NOT_WORTHWHILE
        if len(shares) == most:
            why = self._why_whole or NO_MORE_PARTS
        return shares, {device.name: why for device in devices if device not in shares}

    async def _estimate_profile(self, parts: Parts) -> None:
        if self._survey.has_bounded_loops:
            self._profile = await self._survey.ask(balance.implied_by_data, self._axis)
        elif (array := self._main_array()[0]) is not None:
            self._profile = await self._survey.ask(balance.with_idle_end, self._axis, parts, array)

    def _seconds(self, shares: Shares, offers: dict[RemoteDevice, Offer]) -> float:
        return seconds_with(self._profile.in_work(shares), offers)

    def _reviewed(
        self, split: Split[RemoteDevice], part: Part, most: int, must_split: bool
    ) -> Split[RemoteDevice]:
        """Weighs the split against what the kernel's launches have taken since its last plan."""
        work = math.prod(self._whole.size)
        offers, launches = with_timings(self._offers, self._kernel.rates, work, split)
        ideal = self._by_speed(Choice(offers, most, must_split).chosen, offers)
        if must_split and ideal.keys() != split.shares.keys():
            return replace(split, shares=ideal)
        seconds = functools.partial(self._seconds, offers=offers)
        return split.reviewed(Split(ideal, part), launches, seconds, self._move_seconds)

    def _by_speed(
        self, chosen: Iterable[RemoteDevice], offers: dict[RemoteDevice, Offer]
    ) -> Shares:
        """Shares of the arrays, by speed and within memory. They keep the fleet's order."""
        taken = set(chosen)
        is_settled = self._former and self._former.split.shares.keys() == taken
        shares = by_speed(taken, offers, is_new=bool(self._resident) and not is_settled)
        held = [
            max(loads, key=sum) for s, loads in zip(self._buffers, self._loads) if s.home is None
        ]
        if not (divided := sum(load.divided for load in held)):
            return self._profile.in_arrays(shares)
        fixed = sum(load.fixed for load in held)
        caps = {d: max(FULLEST * self._memory(d) - fixed, 0) / divided for d in shares}
        return self._profile.in_arrays(capped(shares, caps))

    def _main_array(self) -> tuple[int | None, Part]:
        """Finds the cluster array that the launch divides most, and what it touches of that."""
        uses, loads = self._survey.cutter.uses(self._whole), self._loads
        used = (n for n, a in enumerate(self._arrays) if a.buffer.home is None and uses[n].touched)
        if (
            main := max(used, key=lambda n: sum(e.divided for e in loads[n]), default=None)
        ) is None:
            return None, (0, 1)
        touched, nbytes = uses[main].touched, self._arrays[main].nbytes
        return main, (touched.start / nbytes, touched.stop / nbytes)

    def _explained(self, error: TooLarge, limits: PieceLimits) -> str:
        doubt = self._survey.cutter.doubts.get(error.operand)
        text = f"{error}; most is for {self._arrays[error.operand].name}"
        text += doubt_in_words(doubt, self._kernel.source.text)
        if self._why_whole:
            return f"{text}; it cannot be cut, since {self._why_whole}"
        if not (limits.may_shift or doubt):
            text += "; the kernel's pointers cannot be shifted, as when it has a prototype"
        return text

    def _offer(self, device: RemoteDevice) -> Offer:
        """The device's costs for each launch, once the cluster arrays are in place."""
        setup = sent = received = halo = merged = 0.0
        for buffer, (up, down) in zip(self._buffers, self._loads):
            if buffer.home is not None:
                setup += up.fixed
                sent += up.divided
                received += down.divided
            elif buffer.version > 1:  # it changes, so what several devices read travels again
                halo += up.fixed
            merged += down.fixed
        halo = max(halo, self._kernel.shuffled.current(time.monotonic()))
        link = device.link.pipe.bytes_per_second
        compute = math.prod(self._whole.size) / self._kernel.rate_on(device)
        found = offer(device, compute, setup / link, sent / link, received / link, merged / link)
        is_graph = len(self._resident) == len(self._buffers) and not merged
        return found._replace(halo=halo / link, master=GRAPH_SECONDS if is_graph else found.master)

    def _first_offer(self, device: RemoteDevice) -> Offer:
        """The device's costs for this launch, with its build and the arrays that it lacks."""
        steady = self._offers[device]
        missing = self._seconds_to_send(device, lambda b, needs: b.missing_from(device, needs))
        # Bytes that no device has yet must pass the master's link once, wherever they go. So
        # they are no reason to use one device, from which a later split would send them again.
        unplaced = self._seconds_to_send(device, Buffer.only_on_master).divided
        unavoidable = unplaced * steady.trunk_share
        return steady._replace(
            stream=steady.stream + missing.divided - unavoidable,
            setup=steady.setup + missing.fixed,
            once=max(self._build_seconds() - unavoidable, 0),
        )

    def _seconds_to_send(
        self, device: RemoteDevice, count: Callable[[Buffer, Region], int]
    ) -> Load:
        """The time to send the device those of the cluster arrays' needed bytes that `count`."""
        fixed = divided = 0.0
        uses = self._survey.cutter.uses(self._whole)
        for array, use, (up, _) in zip(self._arrays, uses, self._loads):
            if array.buffer.home is None and use.needs:
                part = count(array.buffer, use.needs.shifted(array.start)) / use.needs.nbytes
                fixed, divided = fixed + part * up.fixed, divided + part * up.divided
        link = device.link.pipe.bytes_per_second
        return Load(fixed / link, divided / link)

    def _build_seconds(self) -> float:
        is_rebuilt = self._kernel.facts.range_functions or self._largest > _SHIFT_BYTES
        seen = self._kernel.seen
        is_built = bool(seen) if self._kernel.facts.may_carry else self._whole in seen
        return _BUILD_SECONDS if is_rebuilt and not is_built else 0

    def _move_seconds(self, shares: Shares) -> float:
        """The time to move to these shares. Whole arrays count, as other kernels may use them."""
        return sum(
            share * a.buffer.missing_from(device, a.region) / device.link.pipe.bytes_per_second
            for device, share in shares.items()
            for a in self._resident
        )

    def _limits(self, shares: Shares, is_cut: bool) -> PieceLimits:
        memory = min(map(self._memory, shares))
        largest_buffer = min(device.traits.largest_buffer for device in shares)
        page = max(device.memory.page for device in shares)
        total = sum(array.nbytes + page for array in self._arrays)
        is_cramped = total > memory or self._largest > largest_buffer
        saves_much = is_cut and (self._largest > _SHIFT_BYTES or 8 * total > memory)
        can_shift = all(self._fit.kernels[device] in self._fit.shifted for device in shares)
        if offsets := [offset for array in self._arrays for offset in array.offsets if offset]:
            # A block starts on any multiple of ALIGNMENT, and a view in it must be a sub-buffer.
            can_shift &= not any(offset % ALIGNMENT for offset in offsets)
            can_shift &= all(device.alignment == ALIGNMENT for device in shares)
        return PieceLimits(
            memory,
            largest_buffer,
            page,
            may_be_sparse=(is_cramped or is_cut)
            and all(device.traits.shares_host_memory for device in shares),
            may_shift=(is_cramped or saves_much) and can_shift and self._kernel.may_shift,
            is_far=any(d.link.pipe.bytes_per_second < _COMPARE_BYTES_PER_SECOND for d in shares),
        )
