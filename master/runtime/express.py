"""Queues a launch whose arrays are all in place, with no planning and no coroutine.

Those two cost several times more than a tiny kernel does.
"""

from __future__ import annotations

from typing import Any

from ..net.outcome import Outcome
from ..plan.tasks import Read, Write
from .device import encode_launch
from .engine import Operation
from .fleet import Fleet, Scope
from .job import Job, credit
from .store import Copy


def run_express(job: Job, fleet: Fleet, scope: Scope, operation: Operation) -> Outcome | None:
    """Returns None, having done nothing, if the job must take the usual road."""
    if not (repeat := job.repeat(fleet.within(scope))):
        return None
    device, launch, tally = repeat.device, repeat.launch, operation.tally
    copies: dict[int, Copy] = {}
    reads: list[Copy] = []
    writes: list[Copy] = []
    for buffer in launch.arguments:
        if type(buffer) is Read or type(buffer) is Write:
            if not (copy := buffer.array.current_on(device, buffer.region)):
                return None
            copies[id(buffer)] = copy
            (reads if type(buffer) is Read else writes).append(copy)

    def reference(buffer: Any) -> Any:
        block = copies[id(buffer)].on_device
        device.memory.touch(block)
        return block.reference

    outcome = device.compute(
        [("launch", device.program(launch.source), *encode_launch(launch, reference))],
        [copy.on_device for copy in reads],
        [copy.on_device for copy in writes],
        f"{tally.label} on {device.name}",
        scope.kernel_timeout,
    )
    for copy in writes:
        copy.store.adopt([copy])

    def account() -> None:
        if not outcome.error:
            credit(job, tally, device, repeat.work, outcome.value[0])

    tally.left_out, tally.why_whole = repeat.left_out, repeat.why_whole
    outcome.when_done(account)
    operation.interrupt = lambda: device.cancel([outcome])
    return outcome
