"""Finds why a loop of jobs is slow, from a record of its latest steps.

A cause counts only if it recurs, and if the loop loses much of its time outside kernels. Losses are
taken as medians, so that a compile, a first upload or a checkpoint raises no alarm.
"""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Hashable, Sequence
from statistics import fmean, median, median_low
from typing import NamedTuple

FEWEST_TURNS, MOST_TURNS = 4, 16  # that are judged, after a first one
BRIEF_SECONDS = 0.002  # about what it takes to hand out and collect the pieces of a launch
_PAUSE_SECONDS = 1.0  # a longer rest ends a loop
_DRIVER_SECONDS = 50e-6  # of a kernel's measured time, about so much is the driver's launch
_LEAST_SECONDS = 150e-6  # that a job costs. Jobs are sent in bursts, so most seem to cost less.
_BLOCKING_SECONDS = 0.01  # beside a longer kernel, a wait for its end costs little
_HELD_UP_SECONDS = 0.05  # the longest that a brief kernel may seem to take under load
_MOST_STRETCH = 5  # that load may give to the mean time of brief kernels
_USUALLY = 0.75  # of the turns
_HALO_SHARE, _SLIGHT_BYTES = 0.25, 16 << 10  # moving less of a cluster array is no fault


class Fault(enum.Enum):
    """What a loop loses its time to."""

    NUMPY = enum.auto()  # a NumPy array is passed
    THROUGH_MASTER = enum.auto()  # a cluster array is written, read or spilled
    BETWEEN_NODES = enum.auto()
    NEW_PLANS = enum.auto()
    OVERHEAD = enum.auto()


class Movement(NamedTuple):
    """The bytes of one array that travelled for a job."""

    fault: Fault  # that it would be, if it kept happening
    name: str
    nbytes: int
    array_bytes: int


class Turn(NamedTuple):
    """One job that has ended. Its time is counted from the end of the one before."""

    label: str
    form: Hashable  # tells apart jobs with one label that do unlike work
    idle_seconds: float  # before it, in which the cluster had no work
    seconds: float  # with the reads and writes since the last job
    kernel_seconds: float
    movements: Sequence[Movement] = ()
    changed: Sequence[str] = ()  # the arguments whose new values it had to be planned for


class Cause(NamedTuple):
    """Why the jobs with this label hold a loop up."""

    fault: Fault
    label: str
    name: str = ""  # of the argument
    nbytes: float = 0  # that move for each job
    kernel_seconds: float = 0  # of the loop's usual job, if the fault is overhead


def causes(turns: Sequence[Turn]) -> list[Cause]:
    """Judges the loop that ends with the last of these turns. It may run several kinds of job."""
    if not (loop := _loop(turns)):
        return []
    by_kind: dict[Hashable, list[Turn]] = {}
    for turn in loop:
        by_kind.setdefault(turn[:2], []).append(turn)
    kinds = list(by_kind.values())
    kernels = [seconds for own in kinds for seconds in _kernel_times(own)]
    idle = sum(len(own) * median(turn.idle_seconds for turn in own) for own in kinds)
    useful = idle + sum(map(_computing, kernels))  # the idle time is the caller's own work
    named: dict[tuple[Fault, str, str], Cause] = {}
    lost = explained = 0.0
    for own in (own for own in kinds if len(own) >= FEWEST_TURNS):
        loss, found = len(own) * median(map(_lost, own)), _recurring(own)
        lost, explained = lost + loss, explained + loss * bool(found)
        named.update({cause[:3]: cause for cause in found})
    if 2 * explained > useful:
        return list(named.values())
    if fmean(kernels) >= BRIEF_SECONDS or loop[-1].kernel_seconds >= _HELD_UP_SECONDS:
        return []
    # On a loaded machine, many brief kernels are timed with a wait for the processor.
    usual = [seconds for own in kinds for seconds in [median(_kernel_times(own))] * len(own)]
    useful = max(idle + sum(map(_computing, usual)), useful / _MOST_STRETCH)
    if max(lost, _lost_between_bursts(loop)) > useful:
        return [Cause(Fault.OVERHEAD, loop[-1].label, kernel_seconds=fmean(usual))]
    return []


def _loop(turns: Sequence[Turn]) -> Sequence[Turn]:
    """Gives the turns since an earlier job like the last one, if enough such have come."""
    starts = []
    for number in reversed(range(len(turns))):
        if turns[number][:2] == turns[-1][:2]:
            starts.append(number + 1)
        if len(starts) > MOST_TURNS or turns[number].idle_seconds > _PAUSE_SECONDS:
            break
    return turns[starts[-1] :] if len(starts) > FEWEST_TURNS else ()


def _kernel_times(turns: list[Turn]) -> list[float]:
    """Lists the times of one kind of job, without the longest: the system may have held it up."""
    times = sorted(turn.kernel_seconds for turn in turns)
    return times if len(times) < FEWEST_TURNS else [*times[:-1], times[-2]]


def _lost_between_bursts(loop: Sequence[Turn]) -> float:
    """Estimates the time outside kernels from the loop's quarters, of which two may have stalled.

    Jobs that end in bursts leave it all to a few turns, which a median of the turns would miss.
    """
    quarters = (loop[len(loop) * n // 4 : len(loop) * (n + 1) // 4] for n in range(4))
    gaps = (fmean(turn.seconds - turn.kernel_seconds for turn in own) for own in quarters)
    return len(loop) * median_low(gaps)


def _computing(kernel_seconds: float) -> float:
    return max(kernel_seconds - _DRIVER_SECONDS, 0)


def _lost(turn: Turn) -> float:
    return max(max(turn.seconds, _LEAST_SECONDS) - _computing(turn.kernel_seconds), 0)


def _recurring(turns: list[Turn]) -> list[Cause]:
    """Lists the faults that the last turn has, and most of the others too."""
    faults = list(map(_faults, turns))
    counts = Counter(key for each in faults for key in each)
    return [
        Cause(key[0], turns[-1].label, key[1], median(e[key] for e in faults if key in e))
        for key in faults[-1]
        if counts[key] >= _USUALLY * len(turns)
    ]


def _faults(turn: Turn) -> dict[tuple[Fault, str], int]:
    """Gives the bytes that moved, for each fault and argument."""
    found = {}
    for fault, name, nbytes, array_bytes in turn.movements:
        if fault is Fault.NUMPY:  # even a small one makes its caller wait
            matters = nbytes >= _SLIGHT_BYTES or turn.kernel_seconds < _BLOCKING_SECONDS
        else:
            matters = nbytes >= max(_SLIGHT_BYTES, _HALO_SHARE * array_bytes)
        if matters:
            found[fault, name] = nbytes
    return {**found, **{(Fault.NEW_PLANS, name): 0 for name in turn.changed}}
