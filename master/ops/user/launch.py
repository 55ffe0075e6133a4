"""The job that runs one launch of a user's kernel, whole or in pieces."""

from __future__ import annotations

import functools
import math
import threading
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ...errors import BuildError, ClusterError
from ...net.outcome import start_thread, together
from ...plan.costs import Choice, Offer, apportion, interleave
from ...plan.ndrange import NDRange, Sizes, choose_local_size
from ...plan.tasks import Launch, Local, Merge, Read, Source, Task, Write
from ...runtime.device import RemoteDevice
from ...runtime.job import Assignment, Job, Lessons, Repeat, transfer_seconds
from ...runtime.report import Plan, as_shares
from .analysis import Analysis, Facts
from .arguments import Array, Bound
from .builds import Compiled, build

_GUESSED_CYCLES = 4000  # lane-cycles for one work-item of a kernel that has never run
_TASK_SECONDS = 0.005
_FEWEST_TASKS, _MOST_TASKS = 4, 32  # for each device
_BUILD_SECONDS = 0.5
_COMPARE_BYTES_PER_SECOND = 2e9  # copying a buffer on a node, and later comparing the two
_MEMO_SIZE = 64
_BRIEF_SECONDS = 0.002  # no split or move can save enough of this to pay


@dataclass
class KernelState:
    """A kernel, and what its launches have taught."""

    source: Source
    name: str
    analysis: Analysis
    facts: Facts  # joined over every device that has been asked
    rates: WeakKeyDictionary[RemoteDevice, float] = field(default_factory=WeakKeyDictionary)
    fits: dict[Any, Fit] = field(default_factory=dict)
    seen: dict[Any, str | None] = field(default_factory=dict)  # ranges; why one was rerun whole
    repeats: dict[Any, Repeat] = field(default_factory=dict)  # launches that ran whole
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def learn(self, facts: Facts) -> bool:
        """Takes in another device's view. Returns False if it cannot share launches with these."""
        with self._lock:
            if agrees := self.facts.takes_same_arguments(facts):
                self.facts = self.facts.joined(facts)
        return agrees

    def rate_on(self, device: RemoteDevice) -> float:
        """Work-items a second."""
        if device in self.rates:
            return self.rates[device]
        known = (rate / other.nominal_speed for other, rate in self.rates.items())
        return float(max(known, default=1 / _GUESSED_CYCLES) * device.nominal_speed)


class Fit(NamedTuple):
    """The devices that can run a launch, and its range with the local size fixed."""

    devices: list[RemoteDevice]
    left_out: dict[str, str]
    range: NDRange
    names: dict[tuple[str, str, str], str]  # what each kind of device calls the kernel


class LaunchJob(Job):
    def __init__(
        self,
        kernel: KernelState,
        written: frozenset[str],
        sizes: tuple[Sizes, Sizes | None, Sizes],
        arguments: list[Bound],
        arrays: list[Array],
        always_split: bool,
    ) -> None:
        self._kernel, self._written, self._sizes = kernel, written, sizes
        self._arguments, self._arrays = arguments, arrays
        self._always_split = always_split
        self._local_bytes = sum(each.nbytes for each in arguments if type(each) is Local)

    async def plan(
        self, devices: list[RemoteDevice], lessons: Lessons, dry_run: bool = False
    ) -> Assignment:
        kernel = self._kernel
        devices, left_out, whole, _ = self._fit = await self._find_fit(devices, lessons)
        if not devices:
            return Assignment({}, {}, left_out)
        why_whole = kernel.facts.why_whole or lessons.why_whole
        self._may_repeat = not (lessons.why_whole or dry_run)
        if not why_whole and max(whole.groups) == 1:
            why_whole = "it has a single work-group"
        if len(devices) == 1:
            return self._assign_whole(devices[0], left_out, why_whole)
        if not (why_whole or self._always_split):
            why_whole = (earlier := kernel.seen.get(whole)) and f"in an earlier launch, {earlier}"
        axis = whole.best_axis(_FEWEST_TASKS * len(devices))
        preamble = whole.preamble(axis, kernel.facts.range_functions)
        build_seconds = _BUILD_SECONDS if preamble and whole not in kernel.seen else 0
        if not dry_run:
            _remember(kernel.seen, whole, lessons.why_whole or kernel.seen.get(whole))
        cramped = {d for d in devices if self._memory(d, merging=True) > lessons.memory_of(d)}
        if not why_whole and len(devices) - len(cramped) < 2:
            why_whole = "too few devices have room for a second copy of what it writes"
        if not why_whole:
            left_out = {**left_out, **{d.name: "it has no room to take a share" for d in cramped}}
            devices = [device for device in devices if device not in cramped]
        offers = {device: self._offer(device, build_seconds / len(devices)) for device in devices}
        choice = Choice(offers, 1 if why_whole else whole.groups[axis], self._always_split)
        left_out = {**left_out, **{d.name: why_whole or why for d, why in choice.left_out.items()}}
        if len(choice.chosen) == 1:
            return self._assign_whole(choice.chosen[0], left_out, why_whole)
        source = Source(preamble + kernel.source.text, kernel.source.options)
        if preamble and not dry_run:
            try:
                await together(_build_or_fail_later(device, source) for device in choice.chosen)
            except BuildError as error:
                lessons.why_whole = f"it does not build with the range functions replaced: {error}"
                return await self.plan(self._fit.devices, lessons)
        return self._assign_pieces(choice, axis, source, left_out)

    def repeat(self, devices: list[RemoteDevice]) -> Repeat | None:
        kernel = self._kernel
        last = kernel.repeats.get(self._key(devices))
        if not last or (
            len(devices) > 1 and last.work > _BRIEF_SECONDS * kernel.rate_on(last.device)
        ):
            return None
        source, name, size, local, _, offset = last.launch
        launch = Launch(source, name, size, local, self._buffers(merging=False), offset)
        return Repeat(last.device, last.work, launch, last.left_out, last.why_whole)

    def observe(self, device: RemoteDevice, work: float, seconds: float) -> None:
        rates, rate = self._kernel.rates, work / max(seconds, 1e-6)
        rates[device] = (rates.get(device, rate) * rate**3) ** 0.25  # arguments change it quickly

    async def explain(self, devices: list[RemoteDevice]) -> Plan | dict[str, str]:
        """The plan, or why no device can run the launch."""
        assignment = await self.plan(devices, Lessons(), dry_run=True)
        if not assignment.tasks:
            return assignment.left_out
        is_split = len(assignment.tasks) > 1

        def fate(array: Array) -> str:
            if not array.is_written:
                return "only read; each device gets all of it"
            back = "stay on the nodes" if array.store.home is None else "come back"
            if is_split:
                return f"may be written; each device gets all of it, and the changes {back}"
            return f"may be written; the device gets all of it, and the contents {back}"

        return Plan(
            self._kernel.name,
            self._fit.range.local,
            as_shares(
                {d.name: sum(t.work for t in tasks) for d, tasks in assignment.tasks.items()}
            ),
            {
                device.name: {each.name: each.store.missing_from(device) for each in self._arrays}
                for device in assignment.tasks
            },
            {array.name: fate(array) for array in self._arrays},
            assignment.left_out,
            assignment.why_whole,
        )

    def _assign_whole(
        self, device: RemoteDevice, left_out: dict[str, str], why_whole: str | None
    ) -> Assignment:
        task = self._task(self._kernel.source, self._fit.range, self._buffers(merging=False))
        if self._may_repeat and self._kernel.fits.get(self._fit_key) is self._fit:
            # Without its arguments, which would keep the arrays alive.
            launch = task.steps(device.traits)[0][0]._replace(arguments=())
            repeat = Repeat(device, task.work, launch, left_out, why_whole)
            _remember(self._kernel.repeats, self._fit_key, repeat)
        return Assignment(
            {device: [task]}, {device: self._kernel.rate_on(device)}, left_out, why_whole
        )

    def _assign_pieces(
        self, choice: Choice[RemoteDevice], axis: int, source: Source, left_out: dict[str, str]
    ) -> Assignment:
        kernel, devices = self._kernel, choice.chosen
        each = int(choice.seconds / _TASK_SECONDS) if kernel.rates else _MOST_TASKS
        count = min(max(each, _FEWEST_TASKS), _MOST_TASKS) * len(devices)
        pieces, buffers = self._fit.range.cut(axis, count), self._buffers(merging=True)
        tasks: dict[RemoteDevice, list[Task]] = {device: [] for device in devices}
        # Dealt in turns, so that cheap and costly parts of the range are shared alike.
        for piece, owner in zip(pieces, interleave(apportion(len(pieces), choice.speeds))):
            tasks[devices[owner]].append(self._task(source, piece, buffers))
        return Assignment(tasks, {device: kernel.rate_on(device) for device in devices}, left_out)

    def _buffers(self, merging: bool) -> tuple[Any, ...]:
        def buffer(array: Array) -> Read | Write | Merge:
            store = array.store
            if not array.is_written:
                return Read(store, store.whole)
            return (
                Merge(store, store.whole, array.unit)
                if merging
                else Write(store, store.whole, True)
            )

        return tuple(buffer(each) if type(each) is Array else each for each in self._arguments)

    def _task(self, source: Source, piece: NDRange, arguments: tuple[Any, ...]) -> Task:
        offset, names = piece.offset if any(piece.offset) else None, self._fit.names
        steps = {
            name: [[Launch(source, name, piece.size, piece.local, arguments, offset)]]
            for name in names.values()
        }
        return Task(math.prod(piece.size), lambda traits: steps[names[traits.arithmetic]])

    def _offer(self, device: RemoteDevice, build_seconds: float) -> Offer:
        setup = stream = 0.0
        join, link_speed = build_seconds, device.link.pipe.bytes_per_second
        for array in self._arrays:
            store = array.store
            setup += transfer_seconds(store, device, array.is_written)
            if array.is_written:
                join += store.nbytes / _COMPARE_BYTES_PER_SECOND
                if store.home is not None:
                    stream += store.nbytes / link_speed
                else:  # the next launch will have to gather its scattered parts
                    join += store.nbytes / link_speed
        return Offer(math.prod(self._sizes[0]) / self._kernel.rate_on(device), stream, setup, join)

    def _memory(self, device: RemoteDevice, merging: bool) -> int:
        page = device.memory.page
        return sum(
            -(array.store.nbytes // -page) * page * (2 if merging and array.is_written else 1)
            for array in self._arrays
        )

    def _key(self, devices: list[RemoteDevice]) -> Any:
        """Equal for launches that fit the same devices."""
        sizes = tuple([array.store.nbytes for array in self._arrays])
        return *devices, self._sizes, self._local_bytes, sizes, self._written, self._always_split

    async def _find_fit(self, devices: list[RemoteDevice], lessons: Lessons) -> Fit:
        kernel, (size, local, offset) = self._kernel, self._sizes
        key = self._fit_key = self._key(devices)
        if not lessons.room and (fit := kernel.fits.get(key)):
            return fit
        left_out: dict[str, str] = {}
        suited: dict[RemoteDevice, Compiled] = {}
        may_change = bool(lessons.room)

        async def examine(device: RemoteDevice) -> None:
            nonlocal may_change
            try:
                compiled = (await build(device, kernel.source)).get(kernel.name)
            except ClusterError as error:
                left_out[device.name] = str(error)
                may_change |= not isinstance(error, BuildError)
                return
            if not compiled:
                left_out[device.name] = "its compiler sees no kernel of that name"
                return
            facts = kernel.analysis.known.get(compiled)
            if not facts:  # parsing would hold up every other operation
                read = functools.partial(kernel.analysis.facts, compiled)
                facts = await start_thread(read).result()
            if not kernel.learn(facts):
                left_out[device.name] = "its compiler sees the kernel with other parameters"
            elif reason := self._obstacle(device, compiled, facts, lessons.memory_of(device)):
                left_out[device.name] = reason
            else:
                suited[device] = compiled

        await together(examine(device) for device in devices)
        able = [device for device in devices if device in suited]
        if not local and able:
            limit = min(min(suited[d].group_limit, d.traits.max_work_group_size) for d in able)
            axis_limits = [min(each) for each in zip(*(d.traits.max_work_item_sizes for d in able))]
            local = choose_local_size(size, limit, axis_limits)
        names = {device.traits.arithmetic: suited[device].driver_name for device in able}
        fit = Fit(able, left_out, NDRange(size, local or size, offset), names)
        if not may_change:
            _remember(kernel.fits, key, fit)
        return fit

    def _obstacle(
        self, device: RemoteDevice, compiled: Compiled, facts: Facts, memory: int
    ) -> str | None:
        traits, (size, local, offset) = device.traits, self._sizes
        if unforeseen := facts.written - self._written:
            return f"it came after the call, and its version of the kernel writes {min(unforeseen)}"
        if facts.uses_double and not traits.has_double:
            return "the kernel uses double, which it does not support"
        group_limit = min(compiled.group_limit, traits.max_work_group_size)
        if local and math.prod(local) > group_limit:
            return f"a work-group of {math.prod(local)} is too large: its limit is {group_limit}"
        if local and any(n > limit for n, limit in zip(local, traits.max_work_item_sizes)):
            return f"work-group {local} is too large: its limits are {traits.max_work_item_sizes}"
        if (needed := compiled.local_bytes + self._local_bytes) > traits.local_memory:
            return f"the kernel needs {needed} bytes of local memory; it has {traits.local_memory}"
        if max(n + start for n, start in zip(size, offset)) >= 2**traits.address_bits:
            return f"the range is too large for its {traits.address_bits}-bit indices"
        if (needed := self._memory(device, merging=False)) > memory:
            return f"the arrays need {needed} bytes of memory; it has {memory}"
        for array in self._arrays:
            if array.store.nbytes > traits.largest_buffer:
                return f"{array.name} is larger than its buffers of {traits.largest_buffer} bytes"
        for parameter in facts.parameters:
            scalar = parameter.value.scalar
            is_wide = scalar is not None and scalar.itemsize == 8
            if is_wide and parameter.space == "private" and "VideoCore" in traits.platform:
                return f"{parameter.name} is a 64-bit value, which VC4CL does not pass correctly"
        return None


async def _build_or_fail_later(device: RemoteDevice, source: Source) -> None:
    """A device that is lost or crashes here fails its first task too, and is handled there."""
    try:
        await device.build(source)
    except ClusterError as error:
        if isinstance(error, BuildError):
            raise


def _remember(memo: dict[Any, Any], key: Any, value: Any) -> None:
    if len(memo) >= _MEMO_SIZE and key not in memo:
        del memo[next(iter(memo))]
    memo[key] = value
