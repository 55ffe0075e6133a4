"""Programs and kernels, as users hold them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from node import wire

from ...analysis.compiled import Compiled
from ...analysis.program import Analysis, load_front_end
from ...errors import BuildError, ClusterError, KernelError
from ...net.outcome import together
from ...plan.tasks import Source
from ...runtime.context import Context
from ...runtime.device import RemoteDevice
from ...runtime.execute.dispatch import no_device_error
from ...runtime.queue.operation import Operation
from ...runtime.report import Plan, Run
from .arguments import Array, bind, check_sizes, has_layout
from .builds import build
from .fit import KernelState
from .launch import LaunchJob
from .source import prepare
from .survey import LOCK, in_background

_PROGRAMS_REMEMBERED = 256


class Kernel:
    """Call it as a pyopencl kernel, less the queue."""

    def __init__(
        self, context: Context, states: Sequence[KernelState], required_group: Sequence[int]
    ) -> None:
        """There is a state for each set of devices that agree on the parameters and layouts."""
        self._context, self._states, self._state = context, states, states[0]
        self._required_group = tuple(required_group)

    def __call__(
        self, global_size: Any, local_size: Any, *arguments: Any, global_offset: Any = None
    ) -> Run:
        """Blocks if any argument is a NumPy array. Otherwise the launch is queued."""
        job, arrays = self._job(global_size, local_size, arguments, global_offset)
        reads = [array.buffer for array in arrays]
        if not job:
            return self._context.skip(self._state.name, reads)
        writes = [array.buffer for array in arrays if array.is_written]
        run = self._context.run(job, self._state.name, reads, writes)
        # An empty array is passed as a null pointer, so the runtime does not know to block.
        return run.wait() if any(isinstance(each, np.ndarray) for each in arguments) else run

    def explain(
        self, global_size: Any, local_size: Any, *arguments: Any, global_offset: Any = None
    ) -> Plan:
        """What that launch would do: who gets what, which bytes move, and why. Runs nothing."""
        job, arrays = self._job(global_size, local_size, arguments, global_offset)
        context, name = self._context, self._state.name
        if not job:
            return Plan(name, (), {}, {}, {}, {}, "its range is empty")

        async def plan(_: Operation) -> Plan:
            found = await job.explain(await context.fleet.await_devices(context.scope))
            if not isinstance(found, Plan):
                raise no_device_error(name, found)
            return found

        found: Plan = context.engine.call(plan, reads=[array.buffer for array in arrays])
        return found

    def __repr__(self) -> str:
        listed = ", ".join(f"{p.type_name} {p.name}" for p in self._state.facts.parameters)
        return f"<kernel {self._state.name}({listed})>"

    def _job(
        self, global_size: Any, local_size: Any, arguments: Sequence[Any], offset: Any
    ) -> tuple[LaunchJob | None, list[Array]]:
        context = self._context
        context.engine.check_open()
        sizes = check_sizes(global_size, local_size, offset, self._required_group)
        state = self._state if len(self._states) == 1 else self._state_for(arguments)
        facts = state.facts
        bound, arrays = bind(context, state.name, facts, arguments)
        if 0 in sizes[0]:
            return None, arrays
        return LaunchJob(
            state, facts.written, sizes, bound, arrays, context.scope.always_split
        ), arrays

    def _state_for(self, arguments: Sequence[Any]) -> KernelState:
        """The first whose devices take these arguments as they are laid out."""
        suited = []
        for state in self._states:
            with contextlib.suppress(TypeError, ValueError):
                bind(self._context, state.name, state.facts, arguments)
                suited.append(state)
        exact = (state for state in suited if has_layout(state.facts.parameters, arguments))
        return next(exact, (suited or self._states)[0])


class Program:
    """Its kernels are its attributes. `program["name"]` reaches any of them, whatever the name."""

    def __init__(
        self, context: Context, source: str | os.PathLike[str], options: str | Sequence[str] | None
    ) -> None:
        context.engine.check_open()
        self.__context = context
        self.__source = prepare(source, options)
        self.__described = context.engine.call(lambda _: _build(context, self.__source))
        self.__analysis = Analysis(self.__source)
        self.__kernels: dict[str, Kernel] = {}

    def __getitem__(self, name: str) -> Kernel:
        if name not in self.__kernels:
            if name not in self.__described:
                known = ", ".join(self.__described) or "none"
                raise KeyError(f"the program has no kernel {name!r}; its kernels: {known}")
            # Untyped bytes must mean the same in every launch, so the standard layout goes first.
            views = sorted(self.__described[name], key=lambda each: not each.has_standard_layout)
            states: list[KernelState] = []
            with LOCK:
                for view in views:
                    for state in states:
                        if state.learn(state.analysis.facts(view)) is None:  # they agree
                            break
                    else:
                        states.append(self.__state(view))
            self.__kernels[name] = Kernel(self.__context, states, views[0].required_group)
        return self.__kernels[name]

    def __state(self, kernel: Compiled) -> KernelState:
        """Kept by the cluster, so that making the program again does not forget its rates."""
        states: dict[Any, KernelState] = self.__context.memos.setdefault(KernelState, {})
        if (key := (self.__source, kernel)) not in states:
            facts = self.__analysis.facts(kernel)
            if len(states) >= _PROGRAMS_REMEMBERED:
                states.clear()
            states[key] = KernelState(self.__source, kernel.name, self.__analysis, facts)
        return states[key]

    def __getattr__(self, name: str) -> Kernel:
        if name.startswith("_Program__"):  # not made yet, as when it is copied
            raise AttributeError(name)
        try:
            kernel = vars(self)[name] = self[name]
        except KeyError as error:
            raise AttributeError(*error.args) from None
        return kernel

    def __iter__(self) -> Any:
        """The kernels' names."""
        return iter(self.__described)

    def __dir__(self) -> list[str]:
        return list(self.__described)

    def __repr__(self) -> str:
        return f"<program with kernels {', '.join(self.__described) or 'none'}>"


async def _build(context: Context, source: Source) -> dict[str, list[Compiled]]:
    """Builds on every device. Returns the kernels, each as every device that has it saw it."""
    failures: dict[str, ClusterError] = {}  # by device

    async def attempt(device: RemoteDevice) -> dict[str, Compiled] | None:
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
            names = (name for each in built for name in each)
            return {name: [each[name] for each in built if name in each] for name in names}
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
