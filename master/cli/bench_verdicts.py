"""What the samples of `clspan bench` show, and no more than their noise allows. Pure."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..runtime.report import format_size

Record = dict[str, Any]

FEWEST_REPEATS = 5  # the range of fewer misses the median too often
_DOUBT = 0.1  # the chance that a spread misses the true median
_LEAST_CHANGE = 1.03  # clocks and caches shift times by this much, however steady the runs are
_MOST_EFFICIENCY = 1.1  # neither job can gain more than its nodes number
_EXPLAINED = 0.5  # the part of a run's time that kernels and transfers must account for
_MOST_TRANSFER_SHARE = 1.25  # a job that beats the probe by more shows that the probe was wrong
_PROCESSOR_BOUND = 0.5  # of a core, used for moving bytes


class JobSample(NamedTuple):
    """One timed run of a job."""

    seconds: float
    kernel_seconds: float
    nodes_used: int
    bytes_sent: int
    bytes_received: int


class LinkSample(NamedTuple):
    """One probe of the way between the master and some nodes."""

    bytes_per_second: float
    # The cores that the master and the busiest node used for it, scaled up if they were contended.
    processor_use: float
    is_loopback: bool


class Spread(NamedTuple):
    """A median of samples, and a range that holds the true median at least nine times in ten."""

    low: float
    median: float
    high: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> Spread:
        """Assumes no distribution. The more samples there are, the more outliers it leaves out."""
        ordered, count, dropped = sorted(samples), len(samples), 0
        # The range misses if at most `dropped` samples fall on one side of the true median.
        while 2 * sum(math.comb(count, n) for n in range(dropped + 2)) / 2**count <= _DOUBT:
            dropped += 1
        return cls(ordered[dropped], statistics.median(ordered), ordered[-1 - dropped])


def judge(
    nodes: int, runs: Sequence[JobSample], alone: Sequence[JobSample], link: Sequence[LinkSample]
) -> Record:
    """The row for the `runs` on so many nodes. `alone` are the runs on one."""
    seconds = Spread.of([run.seconds for run in runs])
    rate = Spread.of([probe.bytes_per_second for probe in link])
    sent = statistics.median_low(run.bytes_sent for run in runs)
    received = statistics.median_low(run.bytes_received for run in runs)
    return {
        "nodes": nodes,
        "nodes_used": nodes_used(runs),
        "seconds": seconds.median,
        "seconds_range": [seconds.low, seconds.high],
        **_gain(nodes_used(runs), seconds, Spread.of([run.seconds for run in alone])),
        "kernel_seconds": statistics.median(run.kernel_seconds for run in runs),
        "transfer_seconds": max(sent, received) / rate.median,
        "link_bytes_per_second": rate.median,
        "bytes_sent": sent,
        "bytes_received": received,
        "limit": _limit(runs, link, rate),
    }


def nodes_used(runs: Sequence[JobSample]) -> int:
    return statistics.median_low(run.nodes_used for run in runs)


def _gain(used: int, seconds: Spread, alone: Spread) -> Record:
    """The speed-up is 1 unless several nodes did the work, and the two spreads lie apart."""
    if used == 1:
        return {"gain": "one node", "speed_up": 1.0, "speed_up_range": None}
    low, high = alone.low / seconds.high, alone.high / seconds.low
    gain = "unclear"
    if _LEAST_CHANGE < low <= _MOST_EFFICIENCY * used:
        gain = "faster"
    elif high < 1 / _LEAST_CHANGE:
        gain = "slower"
    speed_up = 1.0 if gain == "unclear" else alone.median / seconds.median
    return {"gain": gain, "speed_up": speed_up, "speed_up_range": [low, high]}


def _limit(runs: Sequence[JobSample], link: Sequence[LinkSample], rate: Spread) -> str:
    """Names what limited the runs. Kernels and transfers overlap, so the longer sets the pace."""
    kernels = Spread.of([run.kernel_seconds / run.seconds for run in runs])
    flow = Spread.of([max(run.bytes_sent, run.bytes_received) / run.seconds for run in runs])
    least, most = flow.low / rate.high, flow.high / rate.low  # the transfers' share of the time
    # A job of few tasks overlaps nothing, so both directions may account for its time.
    both_ways = Spread.of([(run.bytes_sent + run.bytes_received) / run.seconds for run in runs])
    if kernels.high + both_ways.high / rate.low < _EXPLAINED:
        return "overhead"
    if kernels.low + both_ways.low / rate.high >= _EXPLAINED:
        if kernels.low > most:
            return "devices"
        if kernels.high < least <= _MOST_TRANSFER_SHARE:
            return "network" if _is_network_bound(link) else "copying"
    return "unclear"


def _is_network_bound(link: Sequence[LinkSample]) -> bool:
    """Whether the bytes crossed a network, and both ends had processor time to send more."""
    uses = [each.processor_use for each in link]
    return not any(each.is_loopback for each in link) and Spread.of(uses).high < _PROCESSOR_BOUND


def share(row: Record, field: str) -> str:
    return f"{min(row[field] / row['seconds'], 1):.0%}"


def verdict(name: str, row: Record) -> list[str]:
    """Says in words what a job's row shows: the gain, if there are several nodes, and the limit."""
    job = f"the {name} job"
    gain = [_describe_gain(row, job)] if row["nodes"] > 1 else []
    return [*gain, _describe_limit(row, job)]


def _describe_gain(row: Record, job: str) -> str:
    if row["gain"] == "one node":
        return f"Only one of {row['nodes']} nodes was used for {job}, so there is no speed-up."
    nodes, (low, high) = f"On {row['nodes_used']} nodes", row["speed_up_range"]
    spread = f"{low:.2f} to {high:.2f}"
    if row["gain"] == "faster":
        return f"{nodes}, {job} is {row['speed_up']:.2f} times as fast as on one ({spread})."
    if row["gain"] == "slower":
        return f"{nodes}, {job} is slower than on one: {row['speed_up']:.2f} as fast ({spread})."
    if low > _LEAST_CHANGE:
        return f"{nodes}, {job} gained more than they can give ({spread}), so one was disturbed."
    return f"{nodes}, {job} shows no gain or loss beyond the noise ({spread})."


def _describe_limit(row: Record, job: str) -> str:
    kernels, transfers = share(row, "kernel_seconds"), share(row, "transfer_seconds")
    moving = (
        f"at {format_size(row['link_bytes_per_second'])}/s, the busier direction takes {transfers}"
    )
    return {
        "devices": f"The devices limit {job}: the busiest computes for {kernels} of the time.",
        "network": f"The network limits {job}: {moving} of the time.",
        "copying": f"Moving data limits {job}: {moving} of the time. The processors, which copy "
        "and encrypt the bytes, may set that pace; nothing shows that a network does.",
        "overhead": f"Neither the network nor the devices limit {job}: it is too brief "
        "(raise --seconds), round trips are slow, or the machines are busy.",
        "unclear": f"What limits {job} is unclear: kernels take {kernels} of the time and "
        f"transfers {transfers}, but the samples agree on no one cause (try more --repeats).",
    }[row["limit"]]
