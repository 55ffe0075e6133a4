"""The job that runs one launch of a user's kernel, whole or in pieces."""

from __future__ import annotations

import functools
import itertools
import math
import time
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from ...analysis.pieces import Piece
from ...analysis.program import Facts
from ...errors import BuildError, ClusterError, KernelError
from ...net.outcome import together
from ...plan.costs import NOT_WORTHWHILE
from ...plan.ndrange import NDRange, Sizes
from ...plan.patterns import ZEROS
from ...plan.preamble import Preamble, preamble_for
from ...plan.rates import KernelRate
from ...plan.regions import EMPTY, Region
from ...plan.tasks import Frame, Interior, Launch, Local, Origin, Source, Task, Variable, Window
from ...runtime.device import RemoteDevice
from ...runtime.execute.job import Assignment, Job, Restrictions
from ...runtime.memory.buffer import Buffer
from ...runtime.report import Plan
from ...runtime.tally import Traffic
from .arguments import Array, ArrayPart, Binding
from .dealing import LONG_SECONDS
from .division import Divider, Division
from .explain import explain, overrun_in_words, race_in_words
from .fit import Demand, Fit, KernelState
from .question import addressing_values, graph_keys, planned_key, question_for, values_of
from .survey import SLIGHT_BYTES, Survey, remember
from .values import HeldValue

_BRIEF_SECONDS = 0.002  # no split or move can save enough of this to pay
_LARGE_BYTES = 4 << 20
_SURVEYS_ON_TRUST = 8


class LaunchJob(Job):
    def __init__(
        self,
        kernel: KernelState,
        written: frozenset[str],
        sizes: tuple[Sizes, Sizes | None, Sizes],
        binding: Binding,
        always_split: bool,
    ) -> None:
        self._kernel, self._always_split = kernel, always_split
        self._given, self._arrays, self._images = binding, binding.arrays, binding.images
        self._take(binding)
        local_bytes = sum(each.nbytes for each in self.arguments if type(each) is Local)
        self._demand = Demand(*sizes, local_bytes, written, self._images)

    async def gather(self, traffic: Traffic) -> None:
        given = self._given
        if wanted := [(n, value) for n, value in given.held if not value.stays]:
            arguments, name = list(given.arguments), self._kernel.name
            contents = await together(value.fetch(name, traffic) for _, value in wanted)
            for (number, _), content in zip(wanted, contents):
                arguments[number] = content
            held = tuple(each for each in given.held if each[1].stays)
            self._take(given._replace(arguments=arguments, held=held))

    def let_go(self) -> None:
        self._take(self._given)  # a replay may come to other values

    async def plan(self, devices: list[RemoteDevice], restrictions: Restrictions) -> Assignment:
        kernel = self._kernel
        fit = await kernel.fit(devices, self._demand)
        if not fit.kernels:
            return Assignment({}, {}, fit.left_out)
        kernel.guess_rate(self.arguments)
        given, fit = fit.range, await self._spread(fit)
        self._planned, question = fit, self._question(fit)
        survey, is_known = None, bool(kernel.surveys.find(*question))
        if not (division := self._unsurveyed(fit, restrictions, is_known)):
            survey, divider, division = await self._divide(fit, restrictions)
            divider.keep_placement(division)
        why_whole = self._why_whole(fit, survey, restrictions)
        left_out = {**fit.left_out, **division.left_out}
        pieces = [piece for listed in division.pieces.values() for piece in listed]
        if not pieces:
            return Assignment({}, {}, left_out)
        if len(pieces) > 1 or restrictions.why_whole:
            remember(kernel.seen, fit.range, restrictions.why_whole or kernel.seen.get(fit.range))
        hazard = self._hazard(survey) if survey else kernel.facts.why_whole
        footprints = survey.cutter.overall if survey else []
        sums_floats = any(how.is_float for each in footprints for how, _ in each.reductions)
        self.is_racy = bool(hazard or kernel.seen.get(fit.range) or sums_floats)
        self._is_shifted = division.is_shifted
        self._preamble = _preamble(fit.range, pieces, kernel.facts)
        # With the kernel's name. By the identity of each device's traits, as two devices with equal
        # ones may still take other branches of the source.
        self._programs: dict[int, tuple[Source, str]] = {}
        sources = {device: self._enrol(device, fit) for device in division.pieces}
        try:
            await together(
                _build_or_fail_later(device, source)
                for device, source in sources.items()
                if source is not kernel.source and not device.has_built(source)
            )
        except BuildError as error:
            if division.is_shifted:
                kernel.may_shift = False
            else:
                restrictions.why_whole = (
                    f"it does not build with the range functions replaced: {error}"
                )
            return await self.plan(devices, restrictions)
        demand, binding, is_spread = self._demand, self._binding, fit.range is not given
        self._key = planned_key(kernel, demand, binding, survey, is_spread)
        changed = kernel.replans.changed(
            self._key, kernel.facts, demand[:3], binding, question[1], survey, is_spread
        )
        in_place = len(pieces) == len(division.pieces) and _are_apart(pieces)
        return Assignment(
            {device: list(map(self._task, listed)) for device, listed in division.pieces.items()},
            {device: kernel.rate_on(device) for device in division.pieces},
            left_out,
            why_whole,
            self._task(max(pieces, key=_memory)) if len(pieces) > 1 else None,
            in_place,
            any(frame.is_shared and frame.writes for piece in pieces for frame in piece.frames),
            changed=changed,
        )

    async def admit(self, device: RemoteDevice) -> float:
        planned = self._planned
        demand = self._demand._replace(size=planned.range.size, local=planned.range.local)
        fit = await self._kernel.fit([device], demand)
        if not fit.kernels:
            raise KernelError(fit.left_out[device.name])
        if fit.readings[0].reading not in (each.reading for each in planned.readings):
            raise KernelError("it came late, and its compiler reads the source otherwise")
        await device.build(self._enrol(device, fit))
        return self._kernel.rate_on(device)

    def graph_keys(self) -> Iterable[Hashable]:
        for _, value in self._binding.held:
            if not value.stays:  # and is yet to be gathered
                return ()
        return graph_keys(self._kernel, self._demand, self._binding)

    def planned_key(self) -> Hashable:
        return self._key

    def name_of(self, buffer: Buffer) -> str:
        held = (value.parameter.name for _, value in self._given.held if value.buffer is buffer)
        return next(itertools.chain((a.name for a in self._arrays if a.buffer is buffer), held))

    def observe(self, device: RemoteDevice, work: float, seconds: float) -> None:
        self._kernel.rates.setdefault(device, KernelRate()).add(work, seconds, time.monotonic())

    observe_queued = observe

    async def explain(self, devices: list[RemoteDevice]) -> Plan | dict[str, str]:
        """The plan, or why no device can run the launch."""
        kernel, restrictions = self._kernel, Restrictions()
        await self.gather(restrictions.traffic)
        fit = await kernel.likely_fit(devices, self._demand)
        if not fit.kernels:
            return fit.left_out
        kernel.guess_rate(self.arguments)
        fit = await self._spread(fit)
        if division := self._unsurveyed(fit, restrictions, is_known=True):
            survey = await kernel.surveys.get(*self._question(fit), exact=True)
        else:
            survey, _, division = await self._divide(fit, restrictions, exact=True)
        left_out = {**fit.left_out, **division.left_out}
        if not division.pieces:
            return left_out
        why_whole, overruns = self._why_whole(fit, survey, restrictions), await survey.overruns()
        return explain(
            kernel, survey.cutter, self._arrays, division.pieces, left_out, why_whole, overruns
        )

    async def why_it_crashed(self) -> str | None:
        kernel = self._kernel
        survey = await kernel.surveys.get(*self._question(self._planned), exact=True)
        found = [
            f"{kernel.name} {overrun_in_words(each, self._arrays[n], kernel.source.text)}"
            for n, overruns in (await survey.overruns()).items()
            for each in overruns
        ]
        return "\n".join(found) or None

    def _take(self, binding: Binding) -> None:
        self._binding, self.arguments, self.buffers = binding, binding.arguments, binding.reads

    async def _divide(
        self, fit: Fit, restrictions: Restrictions, exact: bool = False
    ) -> tuple[Survey, Divider, Division]:
        kernel, (launch, values) = self._kernel, self._question(fit)
        survey = await kernel.surveys.get(launch, values, exact=exact)
        if survey.hangs_on_data:
            survey, values = await kernel.data_bounds.narrowed(
                *(survey, (launch, values), self._arrays, list(fit.kernels)),
                *(restrictions.traffic, self._always_split),
            )
        while True:
            why_whole = self._why_whole(fit, survey, restrictions)
            divider = Divider(
                self._kernel, fit, survey, self._arrays, restrictions, why_whole, self._always_split
            )
            division = await divider.divide()
            pieces = (piece for listed in division.pieces.values() for piece in listed)
            if not division.pieces and survey.may_improve:  # it fits on no device
                survey = await kernel.surveys.improve(survey, launch, values)
            elif why_whole or not await survey.find_race(pieces):
                return survey, divider, division

    async def _spread(self, fit: Fit) -> Fit:
        """Widens the range of a grid-stride kernel, so that each device gets one run of its turns.

        A CPU gains by that even alone, as it then walks through memory in order.
        """
        kernel, devices = self._kernel, list(fit.kernels)
        if kernel.facts.strided_by is None or (
            len(devices) == 1 and devices[0].traits.type != "cpu"
        ):
            return fit
        least = SLIGHT_BYTES if len(kernel.spreads) < _SURVEYS_ON_TRUST else _LARGE_BYTES
        is_forced = self._always_split and len(devices) > 1
        if not (is_forced or any(array.nbytes > least for array in self._arrays)):
            return fit
        return await kernel.spread(
            fit, self._demand, addressing_values(kernel, values_of(kernel, self._binding))
        )

    def _question(self, fit: Fit) -> tuple[Any, list[Any]]:
        return question_for(self._kernel, self._binding, fit)

    def _unsurveyed(self, fit: Fit, restrictions: Restrictions, is_known: bool) -> Division | None:
        """The whole launch, on whole arrays, if footprints could not save what they cost."""
        kernel, arrays, is_alone = self._kernel, self._arrays, len(fit.kernels) == 1
        if self._always_split and not is_alone:
            return None
        if any(copy.error for array in arrays for copy in array.buffer.copies):
            return None  # it may not need the bytes that have failed
        # A kernel whose indices hang on a counter needs a new survey for each launch.
        is_dear = not is_known and kernel.surveys.made > _SURVEYS_ON_TRUST
        if not is_dear and self._spares_much_work():
            return None
        fetched = sum(a.buffer.nbytes for a in arrays if a.is_written and a.buffer.home is not None)
        work, costs = math.prod(fit.range.size), {}
        is_queued = all(array.buffer.home is None for array in arrays)
        for device in fit.kernels:
            seconds, link = work / kernel.rate_on(device), device.link.pipe.bytes_per_second
            allowance = kernel.surveys.seconds if is_dear else 0
            # A long launch is cut even for one device, since another may come.
            is_short = is_queued or seconds < LONG_SECONDS
            if (is_alone and is_short) or seconds < _BRIEF_SECONDS + allowance:
                moved = fetched + sum(a.buffer.missing_from(device, a.region) for a in arrays)
                held = sum(array.nbytes + device.memory.page for array in arrays)
                room = min(restrictions.memory_of(device), device.traits.largest_buffer)
                if moved <= SLIGHT_BYTES + allowance * link and held <= room:
                    costs[device] = seconds + moved / link
        if not costs:
            return None
        best, why = min(costs, key=costs.__getitem__), NOT_WORTHWHILE
        piece = Piece(fit.range, tuple(map(_whole_frame, arrays)))
        return Division({best: [piece]}, {d.name: why for d in fit.kernels if d is not best})

    def _spares_much_work(self) -> bool:
        """Whether footprints may spare filling a large new array, or a checkpoint at each read.

        Without them, any global atomic counts as a race.
        """
        large = [array for array in self._arrays if array.nbytes >= _LARGE_BYTES]
        if large and self._kernel.facts.why_whole:
            return True
        new = (copy for array in large if array.is_written for copy in array.buffer.copies)
        return any(copy.place is ZEROS and copy.valid.nbytes >= _LARGE_BYTES for copy in new)

    def _hazard(self, survey: Survey) -> str | None:
        if survey.signals:
            return survey.signals
        for array, footprint in zip(self._arrays, survey.cutter.overall):
            if footprint.has_atomics and not footprint.reductions:
                return f"it uses global atomics on {array.name}, which it also uses in other ways"
            if any(part != part.widened(how.itemsize) for how, part in footprint.reductions):
                return f"it uses global atomics on {array.name}, which may not be aligned"
        return survey.race and race_in_words(survey.race, self._arrays)

    def _why_whole(self, fit: Fit, survey: Survey | None, restrictions: Restrictions) -> str | None:
        if survey and (hazard := self._hazard(survey)):
            return hazard
        if restrictions.why_whole:
            return restrictions.why_whole
        if max(fit.range.groups) == 1:
            return "it has a single work-group"
        earlier = None if self._always_split else self._kernel.seen.get(fit.range)
        return earlier and f"in an earlier launch, {earlier}"

    def _enrol(self, device: RemoteDevice, fit: Fit) -> Source:
        """Notes the program that the device is to run the pieces with."""
        source, compiled = self._kernel.source, fit.kernels[device]
        if self._preamble.text or self._is_shifted:
            analysis = self._kernel.analysis
            text = fit.shifted[compiled] if self._is_shifted else analysis.split_text(compiled)
            source = _source(self._preamble.text, text, source.options)
        self._programs[id(device.traits)] = source, compiled.driver_name
        return source

    def _task(self, piece: Piece) -> Task:
        (size, local, offset), programs = self._preamble.launched(piece.range), self._programs
        arguments, images = self._bind(piece.frames)
        rest: Any = size, local, arguments, offset if any(offset) else None, images
        return Task(piece.work, lambda traits: [[Launch(*programs[id(traits)], *rest)]])

    def _bind(self, frames: Sequence[Frame]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Gives a piece's arguments, and the images among them. A shift adds some arguments."""
        windows = {
            a: Window(a.buffer, frame.shifted(a.start) if a.start else frame, a.unit)
            for a, frame in zip(self._arrays, frames)
        }
        bound: list[Any] = []
        shapes, images = dict(self._images), []
        for number, argument in enumerate(self.arguments):
            origin: Origin | bytes | None = None
            if type(argument) is bytes:
                bound.append(Variable(number, argument))
            elif type(argument) is Array:
                bound.append(windows[argument])
                origin = Origin(windows[argument])
            elif type(argument) is ArrayPart:
                bound.append(Interior(windows[argument.array], argument.offset))
                origin = Origin(*bound[-1])
            elif type(argument) is HeldValue:
                bound.append(argument.as_argument())
            else:
                bound.append(argument)
                origin = bytes(4) if argument is None else None
            if number in shapes:
                images.append((len(bound) - 1, shapes[number]))
            elif self._is_shifted and origin:
                bound.append(origin)
        return tuple(bound), tuple(images)


@functools.lru_cache(maxsize=64)
def _source(preamble: str, text: str, options: str) -> Source:
    """Kept, as joining and hashing a long text at each launch would take a while."""
    return Source(preamble + text, f"{options} -w".lstrip())  # the first build gave the warnings


def _preamble(whole: NDRange, pieces: list[Piece], facts: Facts) -> Preamble:
    axes = [d for d, n in enumerate(whole.size) if any(p.range.size[d] < n for p in pieces)]
    if not (axes and facts.range_functions):
        return Preamble()
    return preamble_for(whole, tuple(axes), facts.range_functions, facts.may_carry)


def _whole_frame(array: Array) -> Frame:
    whole = Region.span(0, array.nbytes)
    return Frame(whole, whole, whole, whole, whole if array.is_written else EMPTY)


def _memory(piece: Piece) -> int:
    return sum(frame.room.nbytes * (2 if frame.unsure else 1) for frame in piece.frames)


def _are_apart(pieces: list[Piece]) -> bool:
    """Whether each piece's writes can stand as they are, with nothing to merge or combine."""
    return len(pieces) == 1 or all(
        not any(frame.reductions for frame in frames)
        and Region.are_disjoint([frame.writes for frame in frames])
        for frames in zip(*(piece.frames for piece in pieces))
    )


async def _build_or_fail_later(device: RemoteDevice, source: Source) -> None:
    """A device that is lost or crashes here fails its first task too, and is handled there."""
    try:
        await device.build(source)
    except ClusterError as error:
        if isinstance(error, BuildError):
            raise
