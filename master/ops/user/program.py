"""Programs and kernels, as users hold them."""

from __future__ import annotations

import contextlib
import copy
import os
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any, Optional

import numpy as np

from node import wire

from ...analysis.compiled import Compiled
from ...analysis.frontend.parameters import Parameter
from ...analysis.program import Analysis, load_front_end
from ...errors import BuildError, ClusterError, KernelError
from ...net.outcome import together
from ...plan.ndrange import Sizes
from ...plan.tasks import Source
from ...runtime.context import Context
from ...runtime.device import RemoteDevice
from ...runtime.execute.dispatch import no_device_error
from ...runtime.queue.operation import Operation
from ...runtime.report import Plan, Run
from .. import fetched
from ..habits import refuse_queue
from ..images import Image
from .arguments import Binding, bind, check_sizes, has_layout
from .builds import Build, build
from .fit import KernelState
from .launch import LaunchJob
from .source import prepare
from .survey import LOCK, in_background, remember

_PROGRAMS_REMEMBERED = 256
Geometry = tuple[Sizes, Optional[Sizes], Sizes]  # a launch's global size, local size and offset


class Kernel:
    """Call it as a pyopencl kernel, less the queue."""

    def __init__(
        self, context: Context, states: Sequence[KernelState], required_group: Sequence[int]
    ) -> None:
        """There is a state for each set of devices that agree on the parameters and layouts."""
        self._context, self._states, self._state = context, states, states[0]
        self._required_group = tuple(required_group)
        self.name, self.argument_count = self._state.name, len(self.parameters)

    @property
    def parameters(self) -> list[Parameter]:
        return self._state.facts.parameters

    def __call__(
        self, global_size: Any, local_size: Any, *arguments: Any, global_offset: Any = None
    ) -> Run:
        """Blocks if any argument is a NumPy array. Otherwise the launch is queued."""
        sizes = self._checked(global_size, local_size, global_offset, arguments)
        # An empty array is passed as a null pointer, so the runtime does not know to block.
        if must_wait := any(map(_is_on_master, arguments)):
            arguments = self._lent(arguments, sys._getframe().f_back)
        operation = self.operation(*sizes, arguments)
        operation.tally.echo_printed()
        run = self._context.submit(operation)
        return run.wait() if must_wait or 0 in sizes[0] else run

    def operation(
        self, global_size: Sizes, local_size: Sizes | None, offset: Sizes, arguments: Sequence[Any]
    ) -> Operation:
        """Makes a launch's operation, which is not yet submitted. The sizes are not checked."""
        if not local_size and self._required_group[0]:
            local_size = self._required_group[: len(global_size)]
        sizes = global_size, local_size, offset or (0,) * len(global_size)
        job, binding = self._job(sizes, arguments)
        if not job:
            return self._context.skipped(self.name, binding.reads, queued=True)
        writes = [array.buffer for array in binding.arrays if array.is_written]
        return self._context.operation(job, self.name, job.buffers, writes)

    def explain(
        self, global_size: Any, local_size: Any, *arguments: Any, global_offset: Any = None
    ) -> Plan:
        """What that launch would do: who gets what, which bytes move, and why. Runs nothing."""
        sizes = self._checked(global_size, local_size, global_offset, arguments)
        job, binding = self._job(sizes, arguments)
        context, name = self._context, self._state.name
        if not job:
            return Plan(name, (), {}, {}, {}, {}, "its range is empty")

        async def plan(_: Operation) -> Plan:
            found = await job.explain(await context.fleet.await_devices(context.scope))
            if not isinstance(found, Plan):
                raise no_device_error(name, found)
            return found

        found: Plan = context.engine.call(plan, reads=binding.reads)
        return found

    def __repr__(self) -> str:
        listed = ", ".join(f"{p.type_name} {p.name}" for p in self._state.facts.parameters)
        return f"<kernel {self._state.name}({listed})>"

    def _checked(
        self, global_size: Any, local_size: Any, offset: Any, arguments: Sequence[Any]
    ) -> Geometry:
        self._context.engine.check_open()
        try:
            return check_sizes(global_size, local_size, offset, self._required_group)
        except TypeError as error:
            call = f"{self.name}(global_size, local_size, ...)"
            refuse_queue(call, [global_size])
            if len(arguments) == self.argument_count + 1:  # something else stands for the queue
                raise TypeError(f"{error}. {call} takes no queue: drop that argument") from None
            raise

    def _lent(self, arguments: tuple[Any, ...], caller: FrameType | None) -> tuple[Any, ...]:
        """Has fetched copies among the arguments warn if the kernel's work on them is lost."""
        written, lent = self._state.facts.written, list(arguments)
        for number, (parameter, argument) in enumerate(zip(self.parameters, arguments)):
            name = f"parameter {parameter.name} of {self.name}"
            written_as = name if parameter.name in written else None
            if isinstance(argument, np.ndarray):
                lent[number] = fetched.lent(argument, written_as, caller)
            elif _is_on_master(argument):
                lent[number] = copy.copy(argument)
                lent[number].array = fetched.lent(argument.array, written_as, caller)
        return tuple(lent)

    def _job(self, sizes: Geometry, arguments: Sequence[Any]) -> tuple[LaunchJob | None, Binding]:
        context = self._context
        state = self._state if len(self._states) == 1 else self._state_for(arguments)
        facts = state.facts
        binding = bind(context, state.name, facts, arguments)
        if 0 in sizes[0]:
            return None, binding
        job = LaunchJob(state, facts.written, sizes, binding, context.scope.always_split)
        return job, binding

    def _state_for(self, arguments: Sequence[Any]) -> KernelState:
        """The first whose devices take these arguments as they are laid out."""
        suited = []
        for state in self._states:
            with contextlib.suppress(TypeError, ValueError):
                bind(self._context, state.name, state.facts, arguments)
                suited.append(state)
        exact = (state for state in suited if has_layout(state.facts.parameters, arguments))
        return next(exact, (suited or self._states)[0])


class Executable:
    """A program that the devices have built, and its kernels."""

    def __init__(self, context: Context, source: Source) -> None:
        """Waits for the builds. Raises BuildError if no device can build it."""
        context.engine.check_open()
        self._context, self.source = context, source
        self.builds: list[Build] = context.engine.call(lambda _: _build(context, source))
        self.names = list({name: None for each in self.builds for name in each.kernels})
        # Kept by the cluster, so that the same program is not parsed again.
        analyses = context.memos.setdefault(Analysis, {})
        with LOCK:
            self._analysis = analyses.get(source) or remember(analyses, source, Analysis(source))
        self._kernels: dict[str, Kernel] = {}

    def views(self, name: str) -> list[Compiled]:
        """Lists a kernel as each device that has it describes it."""
        views = (each.kernels[name] for each in self.builds if name in each.kernels)
        # Untyped bytes must mean the same in every launch, so the standard layout goes first.
        return sorted(views, key=lambda each: not each.has_standard_layout)

    def names_in_order(self) -> list[str]:
        """Lists the kernels as the source does. Drivers have orders of their own."""
        with LOCK:
            return sorted(self.names, key=lambda name: self._analysis.position(self.views(name)[0]))

    def kernel(self, name: str) -> Kernel:
        """Analyses the kernel at the first call. Raises KeyError if there is none of that name."""
        if name not in self._kernels:
            if not (views := self.views(name)):
                known = ", ".join(self.names) or "none"
                raise KeyError(f"the program has no kernel {name!r}; its kernels: {known}")
            states: list[KernelState] = []
            with LOCK:
                for view in views:
                    for state in states:
                        if state.learn(state.analysis.facts(view)) is None:  # they agree
                            break
                    else:
                        states.append(self._state(view))
            self._kernels[name] = Kernel(self._context, states, views[0].required_group)
        return self._kernels[name]

    def _state(self, kernel: Compiled) -> KernelState:
        """Kept by the cluster, so that making the program again does not forget its rates."""
        states: dict[Any, KernelState] = self._context.memos.setdefault(KernelState, {})
        if (key := (self.source, kernel)) not in states:
            facts = self._analysis.facts(kernel)
            if len(states) >= _PROGRAMS_REMEMBERED:
                states.clear()
            states[key] = KernelState(self.source, kernel.name, self._analysis, facts)
        return states[key]


class Program:
    """Its kernels are its attributes. `program["name"]` reaches any of them, whatever the name."""

    def __init__(
        self, context: Context, source: str | os.PathLike[str], options: str | Sequence[str] | None
    ) -> None:
        context.engine.check_open()
        self.__executable = Executable(context, prepare(source, options))

    def __getitem__(self, name: str) -> Kernel:
        return self.__executable.kernel(name)

    def __getattr__(self, name: str) -> Kernel:
        if name.startswith("_Program__"):  # not made yet, as when it is copied
            raise AttributeError(name)
        try:
            kernel = vars(self)[name] = self[name]
        except KeyError as error:
            hint = ". It is built already: drop .build()" if name == "build" else ""
            raise AttributeError(error.args[0] + hint) from None
        return kernel

    def __iter__(self) -> Any:
        """The kernels' names."""
        return iter(self.__executable.names)

    def __dir__(self) -> list[str]:
        return list(self.__executable.names)

    def __repr__(self) -> str:
        return f"<program with kernels {', '.join(self.__executable.names) or 'none'}>"


def _is_on_master(argument: Any) -> bool:
    """Whether it is a NumPy array, or an image of one."""
    return isinstance(argument.array if type(argument) is Image else argument, np.ndarray)


async def _build(context: Context, source: Source) -> list[Build]:
    """Builds on every device. Those that fail are left out, unless all do."""
    failures: dict[str, ClusterError] = {}  # by device

    async def attempt(device: RemoteDevice) -> Build | None:
        try:
            return await build(device, source)
        except ClusterError as error:
            failures[device.name] = error
            return None

    loaded = in_background(load_front_end)  # while the nodes compile
    while True:
        failures.clear()
        devices = await context.fleet.await_devices(context.scope)
        built = [each for each in await together(map(attempt, devices)) if each is not None]
        await loaded.settled()
        if built:
            return built
        if not all(device.link.ended.done for device in devices):
            raise _why_not_built(failures)


def _why_not_built(failures: dict[str, ClusterError]) -> ClusterError:
    """A BuildError, unless no compiler judged the source, as when the nodes' disks are full."""
    by_log: dict[str, list[str]] = {}
    for name, error in failures.items():
        by_log.setdefault(str(error), []).append(name)
    logs = "\n".join(f"on {', '.join(names)}:\n{log}" for log, names in by_log.items())
    if all(isinstance(e, KernelError) and e._kind == wire.NO_LAUNCH for e in failures.values()):
        return KernelError(f"no compiler could run {logs}")
    return BuildError(f"the program does not build {logs}")
