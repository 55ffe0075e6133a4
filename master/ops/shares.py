"""Helps a job divide cluster arrays: finds the split to follow, and weighs it against timings."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

from ..plan.costs import Offer, levelled
from ..plan.placement import Placement, Split
from ..plan.rates import KernelRate
from ..runtime.device import RemoteDevice
from ..runtime.memory.buffer import Buffer

Shares = dict[RemoteDevice, float]
Offers = dict[RemoteDevice, Offer]

FULLEST = 0.95  # of a device's memory, that its share of the cluster arrays may take


def oldest_placement(
    arrays: Iterable[tuple[Buffer, int]], devices: Collection[RemoteDevice]
) -> Placement[RemoteDevice] | None:
    """The oldest placement among the larger arrays, so that arrays used together agree.

    Each array is given as its buffer and its size in bytes.
    """
    placed = [
        (nbytes, placement)
        for buffer, nbytes in arrays
        if (placement := buffer.placement) and placement.split.shares.keys() <= set(devices)
    ]
    largest = max((nbytes for nbytes, _ in placed), default=0)
    large = (placement for nbytes, placement in placed if 4 * nbytes >= largest)
    return min(large, key=lambda placement: placement.number, default=None)


def with_timings(
    offers: Offers, rates: Mapping[RemoteDevice, KernelRate], work: int, split: Split[RemoteDevice]
) -> tuple[Offers, float]:
    """Corrects offers by what launches have taken since the last plan. Also counts those."""
    timed, launches = dict(offers), 0.0
    for device, rate in rates.items():
        if rate.work and device in timed:
            timed[device] = timed[device]._replace(compute=work * rate.seconds / rate.work)
            launches += rate.work / work
    if len(split.shares) == 1 and rates:
        launches = max(launches, 1)  # this one, or many would be queued before any is timed
    return timed, launches


def by_speed(chosen: Iterable[RemoteDevice], offers: Offers, is_new: bool) -> Shares:
    """Shares for the chosen devices, in the order of the offers.

    Shares of arrays last long. So in a set that `is_new`, and has had few timings, like devices
    get equal ones.
    """
    taken = set(chosen)
    speeds = {device: 1 / each.pace for device, each in offers.items() if device in taken}
    if is_new:
        speeds = levelled(speeds, lambda device: (device.traits, device.duty))
    total = sum(speeds.values())
    return {device: speed / total for device, speed in speeds.items()}
