"""The cost model: which devices are worth using, and how much each should start with."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

D = TypeVar("D", bound=Hashable)

_SPLIT_SECONDS = 0.002  # tasks, and gathering their results
_SECONDS_PER_DEVICE = 0.0005
_WORTHWHILE = 0.9  # estimates are rough, so a split must promise a clear gain


class Offer(NamedTuple):
    """One device's estimated seconds for a job."""

    compute: float  # for all of the work
    stream: float  # to move what is divided with the work, which overlaps with computing
    setup: float  # to move what it needs for any share; the master sends to one device at a time
    join: float = 0.0  # what it costs more as one of several

    @property
    def pace(self) -> float:
        return max(self.compute, self.stream, 1e-9)

    @property
    def alone(self) -> float:
        return self.setup + self.pace


class Choice(Generic[D]):
    """The devices to use, best first, and why not the others."""

    def __init__(self, offers: dict[D, Offer], most: int, always_split: bool) -> None:
        ranked = sorted(offers, key=lambda device: offers[device].alone)
        self.chosen = ranked[:most]
        reason = "the job cannot be cut into more parts"
        if most > 1 and not always_split:
            self.chosen = _worthwhile(ranked, offers, most)
            reason = "it would cost more time than it saves"
        taken = set(self.chosen)
        self.left_out = {device: reason for device in ranked if device not in taken}
        self.speeds = [1 / offers[device].pace for device in self.chosen]  # in jobs a second
        self.seconds = 1 / sum(self.speeds)


def seconds_with(shares: dict[D, float], offers: dict[D, Offer]) -> float:
    """How long a job takes if no device helps another with its share."""
    if not shares.keys() <= offers.keys():
        return math.inf
    seconds = max(share * offers[device].pace for device, share in shares.items())
    seconds += sum(offers[device].setup for device in shares)
    if len(shares) > 1:
        seconds += _SPLIT_SECONDS + _SECONDS_PER_DEVICE * (len(shares) - 1)
        seconds += sum(offers[device].join for device in shares)
    return seconds


def _worthwhile(ranked: list[D], offers: dict[D, Offer], most: int) -> list[D]:
    first = offers[ranked[0]]
    group, speed, stream = [ranked[0]], 1 / first.pace, first.stream
    fixed = _SPLIT_SECONDS + first.setup + first.join
    best = fixed + first.pace
    for device in ranked[1:]:
        offer = offers[device]
        extra = _SECONDS_PER_DEVICE + offer.setup + offer.join
        # However many devices there are, the streamed bytes cross the master's one link.
        seconds = fixed + extra + max(1 / (speed + 1 / offer.pace), min(stream, offer.stream))
        if seconds < best and len(group) < most:
            group.append(device)
            best, fixed, speed = seconds, fixed + extra, speed + 1 / offer.pace
            stream = min(stream, offer.stream)
    return group if best < _WORTHWHILE * first.alone else group[:1]


def capped(shares: dict[D, float], caps: dict[D, float]) -> dict[D, float]:
    """What one may not take goes to the others. Caps that leave work undone are ignored."""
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
    """An owner for each position, with each owner's positions spread evenly."""
    turns = [((turn + 0.5) / n, owner) for owner, n in enumerate(counts) for turn in range(n)]
    return [owner for _, owner in sorted(turns)]
