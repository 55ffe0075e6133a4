"""Keeps what is known of a kernel, and finds which devices can run a launch of it."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ...analysis.compiled import Compiled
from ...analysis.program import Analysis, Facts
from ...errors import BuildError, ClusterError
from ...net.outcome import together
from ...plan.images import ImageShape
from ...plan.ndrange import NDRange, Sizes, choose_local_size
from ...plan.rates import KernelRate, Recurring
from ...plan.tasks import Source
from ...runtime.device import RemoteDevice
from .builds import build
from .data_bounds import DataBounds
from .replans import Replans
from .survey import Surveys, in_background, remember

# Lane-cycles for one work-item of a kernel that has never run: without loops, and with them.
_GUESSED_CYCLES = {False: 4000, True: 100_000}
_CYCLES_PER_NODE = 8  # of its syntax tree, where long loops show that it takes more


class Demand(NamedTuple):
    """What a launch asks of a device, apart from room for its arrays."""

    size: Sizes
    local: Sizes | None
    offset: Sizes
    local_bytes: int
    written: frozenset[str]
    images: tuple[tuple[int, ImageShape], ...]  # by their parameters' numbers


class Fit(NamedTuple):
    """The devices that can run a launch, and its range with the local size fixed."""

    kernels: dict[RemoteDevice, Compiled]
    left_out: dict[str, str]
    range: NDRange
    readings: tuple[Compiled, ...]  # one for each way in which those devices read the source
    shifted: dict[Compiled, str]  # the source with shifted pointers, where it can be had


@dataclass(eq=False)
class KernelState:
    """A kernel, and what its launches have taught."""

    source: Source
    name: str
    analysis: Analysis
    facts: Facts  # joined over every device that has been asked
    rates: WeakKeyDictionary[RemoteDevice, KernelRate] = field(default_factory=WeakKeyDictionary)
    fits: dict[Any, Fit] = field(default_factory=dict)
    seen: dict[Any, str | None] = field(default_factory=dict)  # ranges; why one was rerun whole
    spreads: dict[Any, NDRange | None] = field(default_factory=dict)  # for grid-stride loops
    # The bytes that a device of a split lacks, because other kernels cut the arrays another way.
    shuffled: Recurring = field(default_factory=Recurring)
    may_shift: bool = True  # until a driver refuses to build it so
    _views: WeakKeyDictionary[RemoteDevice, Compiled] = field(default_factory=WeakKeyDictionary)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def __post_init__(self) -> None:
        self.surveys = Surveys(self.analysis)
        self.replans = Replans()
        self.data_bounds = DataBounds(self.surveys)
        self._guessed_cycles: float = _GUESSED_CYCLES[self.facts.has_loops]

    def learn(self, facts: Facts) -> str | None:
        """Merges in another device's facts, or says why it cannot share launches with these."""
        with self._lock:
            if not (disagreement := self.facts.disagreement(facts)):
                self.facts = self.facts.joined(facts)
        return disagreement

    @property
    def has_long_loops(self) -> bool:
        """Whether its code shows that a work-item takes longer than one of most kernels does."""
        return self._guessed_cycles > _GUESSED_CYCLES[True]

    def guess_rate(self, arguments: Sequence[Any]) -> None:
        """Has the loops that these arguments imply stand in for a rate, until one is measured."""
        integers = {
            number: int.from_bytes(each, "little", signed=True)
            for number, each in enumerate(arguments)
            if type(each) is bytes
        }
        cycles = _CYCLES_PER_NODE * self.facts.length.nodes(integers)
        self._guessed_cycles = max(cycles, _GUESSED_CYCLES[self.facts.has_loops])

    def rate_on(self, device: RemoteDevice) -> float:
        """Estimates the device's speed, in work-items a second."""
        if device in self.rates and (rate := self.rates[device].current(0, time.monotonic())):
            return rate
        known = (rate.value / other.nominal_speed for other, rate in self.rates.items())
        return float(max(known, default=1 / self._guessed_cycles) * device.nominal_speed)

    async def fit(self, devices: list[RemoteDevice], demand: Demand) -> Fit:
        """Finds which of the devices can run a launch, and chooses its local size if need be."""
        if fit := self.fits.get(key := (*devices, demand)):
            return fit
        new = [device for device in devices if device not in self._views]
        errors = dict(zip(new, await together(map(self._study, new))))
        left_out = {device.name: str(error) for device, error in errors.items() if error}
        shifted: dict[Compiled, str] = {}
        able: dict[RemoteDevice, Compiled] = {}
        for device in (device for device in devices if not errors.get(device)):
            compiled = self._views[device]
            facts, text = self.analysis.studied[compiled]
            if reason := self.learn(facts) or _obstacle(device, compiled, facts, demand):
                left_out[device.name] = reason
            else:
                able[device] = compiled
                shifted.update({compiled: text} if text else {})
        size, local, offset = demand[:3]
        if not local and able:
            limit = min(min(able[d].group_limit, d.traits.max_work_group_size) for d in able)
            axis_limits = [min(each) for each in zip(*(d.traits.max_work_item_sizes for d in able))]
            local = choose_local_size(size, limit, axis_limits)
        readings = {each.reading: each for each in able.values()}
        whole = NDRange(size, local or size, offset)
        fit = Fit(able, left_out, whole, tuple(readings.values()), shifted)
        may_change = any(each and not isinstance(each, BuildError) for each in errors.values())
        return fit if may_change else remember(self.fits, key, fit)

    async def likely_fit(self, devices: list[RemoteDevice], demand: Demand) -> Fit:
        """Also leaves out the devices whose reported limits the local size exceeds.

        A launch tries them instead, since some drivers run larger work-groups than they report.
        """
        fit = await self.fit(devices, demand)
        items = math.prod(demand.local or ())
        too_small = {
            device.name: f"a work-group of {items} is too large: it reports {compiled.group_limit}"
            for device, compiled in fit.kernels.items()
            if items > compiled.group_limit and not compiled.required_group[0]
        }
        if too_small:
            fit = await self.fit([each for each in devices if each.name not in too_small], demand)
        return fit._replace(left_out={**fit.left_out, **too_small})

    async def spread(self, fit: Fit, demand: Demand, arguments: tuple[Any, ...]) -> Fit:
        """Gives each turn of the kernel's grid-stride loops a work-item, if that is proved safe."""
        limits = (
            0 if each.required_group[0] else min(each.group_limit, d.traits.max_work_item_sizes[0])
            for d, each in fit.kernels.items()
        )
        question = fit.range, arguments, min(limits)

        def find() -> NDRange | None:
            first, *others = (self.analysis.spread(each, *question) for each in fit.readings)
            return first if all(each == first for each in others) else None

        if (key := (fit.readings, question)) in self.spreads:
            larger = self.spreads[key]
        else:
            larger = remember(self.spreads, key, await in_background(find).result())
        if not larger:
            return fit
        wider = await self.fit(list(fit.kernels), demand._replace(size=larger[0], local=larger[1]))
        return fit._replace(range=larger) if wider.kernels == fit.kernels else fit

    async def _study(self, device: RemoteDevice) -> ClusterError | None:
        """Builds the kernel on a device, and reads it as that does. Returns the error, if any."""
        try:
            program = (await build(device, self.source)).kernels
        except ClusterError as error:
            has_images = any(each.space == "image" for each in self.facts.parameters)
            is_unsupported = has_images and not device.traits.image_formats
            return BuildError("it does not support images") if is_unsupported else error
        if not (compiled := program.get(self.name)):
            return BuildError("its compiler sees no kernel of that name")
        if compiled not in self.analysis.studied:
            await in_background(lambda: self.analysis.study(compiled, program)).result()
        self._views[device] = compiled
        return None


def _obstacle(device: RemoteDevice, compiled: Compiled, facts: Facts, demand: Demand) -> str | None:
    """Says why the device cannot run the launch, if it cannot."""
    traits, (size, _, offset, local_bytes, written, images) = device.traits, demand
    if unforeseen := facts.written - written:
        return f"it came after the call, and its version of the kernel writes {min(unforeseen)}"
    if facts.uses_double and not traits.has_double:
        return "the kernel uses double, which it does not support"
    for number, shape in images:
        name = facts.parameters[number].name
        if reason := shape.obstacle(traits.queries, traits.image_formats, name in written):
            return f"{name} is an image, and {reason}"
    # A work-group's size is left to the driver: some run larger ones than they report.
    if (needed := compiled.local_bytes + local_bytes) > traits.local_memory:
        return f"the kernel needs {needed} bytes of local memory; it has {traits.local_memory}"
    if max(n + start for n, start in zip(size, offset)) >= 2**traits.address_bits:
        return f"the range is too large for its {traits.address_bits}-bit indices"
    for parameter in facts.parameters:
        scalar = parameter.value.scalar
        is_wide = scalar is not None and scalar.itemsize == 8
        if is_wide and parameter.space == "private" and "VideoCore" in traits.platform:
            return f"{parameter.name} is a 64-bit value, which VC4CL does not pass correctly"
    return None
