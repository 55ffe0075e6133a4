"""The cost model: which devices are worth using, and how much each should start with."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

D = TypeVar("D", bound=Hashable)

# Why a device is left out. The report of `clspan run` looks for the first.
NOT_WORTHWHILE = "it would cost more time than it saves"
NO_MORE_PARTS = "the job cannot be cut into more parts"

_SPLIT_SECONDS = 0.002  # tasks, and gathering their results
# The master's time for each further device: for tasks, and for a graph that nodes keep.
_TASK_SECONDS, GRAPH_SECONDS = 0.0005, 0.00005
CHUNK_SECONDS = 0.06  # of a relay. Shorter reach the last node sooner; longer cost the master less.
_HOP_LOSS = 0.04  # of the set-up's time, for each doubling of the nodes that it is relayed to
_LEAST_EFFICIENCY = 0.12
_NOISE = 1.3  # how far one timing may be from the usual
_WORTHWHILE = 0.9  # estimates are rough, so a split must promise a clear gain


class Offer(NamedTuple):
    """One device's estimated seconds for a job."""

    compute: float  # for all of the work
    stream: float  # to move what is divided with the work, which overlaps with computing
    setup: float  # to move what it needs for any share
    join: float = 0.0  # what it costs more as one of several
    trunk_share: float = 1.0  # how much of the master's link its own can fill
    relays: bool = False  # nodes pass the set-up on to each other, so the master sends it once
    halo: float = 0.0  # to trade bytes with the other devices, which all do at the same time
    master: float = _TASK_SECONDS
    once: float = 0.0  # what any split costs, among however many devices
    split: float = _SPLIT_SECONDS  # likewise, but at every call

    @property
    def pace(self) -> float:
        return max(self.compute, self.stream, 1e-9)

    @property
    def alone(self) -> float:
        return self.setup + self.pace


class Choice(Generic[D]):
    """Chooses the devices to use, best first, and says why each other one is left out."""

    def __init__(self, offers: dict[D, Offer], most: int, always_split: bool) -> None:
        ranked = sorted(offers, key=lambda device: offers[device].alone)
        self.chosen = ranked[:most]
        reason = NO_MORE_PARTS
        if most > 1 and not always_split:
            self.chosen = _worthwhile(ranked, offers, most)
            reason = NOT_WORTHWHILE
        taken = set(self.chosen)
        self.left_out = {device: reason for device in ranked if device not in taken}
        self.speeds = [1 / offers[device].pace for device in self.chosen]  # in jobs a second
        self.seconds = 1 / sum(self.speeds)
        self.compute_seconds = 1 / sum(1 / max(offers[d].compute, 1e-9) for d in self.chosen)


class _Group(NamedTuple):
    """The sums and maxima of some devices' offers, which decide how long they take together."""

    size: int = 0
    speed: float = 0.0
    join: float = 0.0
    direct_setup: float = 0.0  # of those that the master serves one after another
    relayed_setup: float = 0.0
    halo: float = 0.0
    trunk: float = math.inf  # the streamed bytes' time on the master's one link
    split: float = 0.0

    def including(self, offer: Offer) -> _Group:
        return _Group(
            self.size + 1,
            self.speed + 1 / offer.pace,
            self.join + offer.join + offer.master * bool(self.size),
            self.direct_setup + (0 if offer.relays else offer.setup),
            max(self.relayed_setup, offer.setup if offer.relays else 0),
            max(self.halo, offer.halo),
            min(self.trunk, offer.stream * offer.trunk_share),
            offer.split,
        )

    def seconds(self, longest_share: float) -> float:
        fixed = self.split + self.join + self.halo
        hop = min(self.relayed_setup, CHUNK_SECONDS) + _HOP_LOSS * self.relayed_setup
        setup = self.direct_setup + self.relayed_setup + hop * math.log2(self.size)
        # Computing and streaming never overlap fully, so the shorter still counts for a little.
        return float(fixed + setup + (longest_share**4 + self.trunk**4) ** 0.25)


def seconds_with(shares: dict[D, float], offers: dict[D, Offer]) -> float:
    """How long a job takes if no device helps another with its share."""
    if not shares.keys() <= offers.keys():
        return math.inf
    if len(shares) == 1:
        return offers[next(iter(shares))].alone
    group = functools.reduce(_Group.including, map(offers.__getitem__, shares), _Group())
    return group.seconds(max(share * offers[device].pace for device, share in shares.items()))


def _worthwhile(ranked: list[D], offers: dict[D, Offer], most: int) -> list[D]:
    first = offers[ranked[0]]
    chosen, group = [ranked[0]], _Group().including(first)
    best = group.seconds(first.pace)
    for device in ranked[1:]:
        larger = group.including(offers[device])
        seconds = larger.seconds(1 / larger.speed)
        # A device must give a fair part of the gain that its speed promises.
        least_gain = _LEAST_EFFICIENCY * best * (1 - group.speed / larger.speed)
        if seconds < best - least_gain and len(chosen) < most:
            chosen.append(device)
            best, group = seconds, larger
    return chosen if best + first.once < _WORTHWHILE * first.alone else chosen[:1]


def levelled(speeds: dict[D, float], kinds: Callable[[D], Hashable]) -> dict[D, float]:
    """Gives devices of one kind their median speed, where noise could explain the difference."""
    alike: dict[Hashable, list[float]] = {}
    for device, speed in speeds.items():
        alike.setdefault(kinds(device), []).append(speed)
    medians = {device: statistics.median(alike[kinds(device)]) for device in speeds}
    return {d: m if 1 / _NOISE < speeds[d] / m < _NOISE else speeds[d] for d, m in medians.items()}


def capped(shares: dict[D, float], caps: dict[D, float]) -> dict[D, float]:
    """Limits each share to its cap, and gives the rest to the others, if they can take it all."""
    if sum(caps[device] for device in shares) < 1:
        return shares
    result, left, weight = dict(shares), 1.0, sum(shares.values())
    for device in sorted(shares, key=lambda device: caps[device] / shares[device]):
        result[device] = min(caps[device], left * shares[device] / weight)
        left, weight = left - result[device], weight - shares[device]
    return {device: share for device, share in result.items() if share > 0}


def apportion(count: int, weights: Sequence[float]) -> list[int]:
    """Divides `count` by weight, giving each at least one."""
    total = sum(weights)
    counts = [max(int(count * weight / total), 1) for weight in weights]
    indices = range(len(counts))
    while sum(counts) > count:
        counts[max(indices, key=lambda i: (counts[i] > 1, counts[i] / weights[i]))] -= 1
    for _ in range(count - sum(counts)):
        counts[min(indices, key=lambda i: (counts[i] + 1) / weights[i])] += 1
    return counts


def interleave(counts: Sequence[int]) -> list[int]:
    """Gives each position an owner, with each owner's `counts` positions spread evenly."""
    turns = [((turn + 0.5) / n, owner) for owner, n in enumerate(counts) for turn in range(n)]
    return [owner for _, owner in sorted(turns)]
