"""How many samples go through a pipeline together, and how many such micro-batches each gets."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .costs import apportion
from .tiles import ceiling

_STAGE_SECONDS = 0.002  # what a micro-batch costs in each stage, however small it is
_LONGEST_SECONDS = 2.0  # in one stage, since that much may have to be cancelled


class Dealing(NamedTuple):
    seconds: float  # until all samples are done
    size: int  # of a micro-batch
    counts: list[int]  # of micro-batches, for each pipeline


def sizes_up_to(samples: int, most: int) -> list[int]:
    """The sizes worth trying. They are few, so that calls find each other's command graphs."""
    return sorted({min(1 << n, samples, most) for n in range(min(samples, most).bit_length() + 1)})


def deal_batches(
    samples: int, pipelines: Sequence[Sequence[float]], slowdowns: Mapping[int, float]
) -> Dealing | None:
    """Chooses the size that ends soonest. Returns None if some pipeline would get no samples.

    Each pipeline is its stages' seconds for a sample. `slowdowns` says how many times longer a
    sample takes in a micro-batch of each size. Large ones run better, but while the first goes in
    and the last comes out, most stages are idle.
    """
    paces = list(map(max, pipelines))
    dealings = []
    for size, slowdown in slowdowns.items():
        count, scale = ceiling(samples, size), size * slowdown
        if count >= len(pipelines) and (size == 1 or scale * max(paces) <= _LONGEST_SECONDS):
            counts = apportion(count, [1 / pace for pace in paces])
            seconds = max(
                scale * (sum(stages) + (own - 1) * pace) + (len(stages) + own - 1) * _STAGE_SECONDS
                for stages, pace, own in zip(pipelines, paces, counts)
            )
            dealings.append(Dealing(seconds, size, counts))
    return min(dealings, default=None)
