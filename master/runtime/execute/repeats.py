"""Queues launches that change cluster arrays where they lie, so the next need not wait for them."""

from __future__ import annotations

from collections.abc import Sequence

from ...errors import ClusterError, KernelError
from ...net.outcome import Outcome, together
from ...plan.regions import Region
from ...plan.tasks import Window, footprint
from ..device import RemoteDevice, encode_launch
from ..fleet import Fleet, Scope
from ..losses import is_loss
from ..memory.blocks import reservation
from ..memory.buffer import Buffer, Copy
from ..queue.operation import Operation
from .job import Assignment, DeviceFailed, Job, Update, credit

# Enough to keep a device busy. What is queued further ahead is planned on stale rates.
_UPDATES_AHEAD, _SECONDS_AHEAD = 2, 0.3


def repeat(job: Job, fleet: Fleet, scope: Scope, operation: Operation) -> Outcome | None:
    """Skips planning and the coroutine, which cost several times more than a tiny kernel does.

    Returns None, having done nothing, if the job must take the usual road.
    """
    if not (last := job.repeat(fleet.within(scope))):
        return None
    update, tally = last.update, operation.tally
    device, copies = update.device, {}
    if device.has_refused and device.refusal(update.launch):
        return None
    for window in update.launch.arguments:
        if type(window) is Window:
            if not (copy := window.array.current_on(device, window.frame.layout)):
                return None
            copies[window] = copy
            device.memory.touch(copy.on_device)
    (outcome,) = _launch([update], copies, scope, operation)

    def account() -> None:
        if outcome.error:
            _note_failure(update, outcome)
        else:
            credit(job, tally, device, update.work, outcome.value[0])
            tally.traffic.note_kernels(device, outcome)

    tally.left_out, tally.why_whole = dict(last.left_out), last.why_whole
    outcome.when_done(account)
    operation.set_interrupt(lambda: device.cancel([outcome]))
    return outcome


async def update_in_place(
    job: Job, assignment: Assignment, scope: Scope, operation: Operation
) -> None:
    updates = [
        Update(device, task.work, task.steps(device.traits)[0][0])
        for device, (task,) in assignment.tasks.items()
    ]
    copies: dict[Window, Copy] = {}

    async def place(update: Update) -> None:
        # Those that are there come first, or making room for the others might evict them.
        windows = _windows(update)
        windows.sort(key=lambda each: not each.array.suiting(update.device, each.frame))
        try:
            for window in windows:
                traffic = operation.tally.traffic
                copies[window] = await window.array.expose(update.device, window.frame, traffic)
        except ClusterError as error:
            raise DeviceFailed(update.device, error) from None

    needs = {}
    for device, _, launch in updates:
        await _await_turn(device)
        needs[device.memory] = sum(footprint([[launch]], device.memory.page))
    async with reservation(needs):
        try:
            await together(map(place, updates))
            # Only now, since one device may have needed the old bytes of another.
            outcomes = _launch(updates, copies, scope, operation)
        finally:
            for copy in copies.values():
                copy.on_device.unpin()
    for (device, work, _), outcome in zip(updates, outcomes):
        device.updates.append((outcome, work / assignment.rates[device]))
    operation.issue()

    def cancel() -> None:
        for update, outcome in zip(updates, outcomes):
            update.device.cancel([outcome])

    for outcome in outcomes:
        await outcome.settled_despite_cancel(cancel)
    if errors := [outcome.error for outcome in outcomes if outcome.error]:
        for update, outcome in zip(updates, outcomes):
            _note_failure(update, outcome)
        raise min(errors, key=is_loss)  # one that no replay would mend comes first
    for (device, work, _), outcome in zip(updates, outcomes):
        credit(job, operation.tally, device, work, outcome.value[0])
        operation.tally.traffic.note_kernels(device, outcome)


def _note_failure(update: Update, outcome: Outcome) -> None:
    """One that was inherited from an earlier run says nothing of this launch."""
    if not isinstance(outcome.error, KernelError) or outcome.error._ticket == outcome.ticket:
        update.device.note_refusal(update.launch, outcome.error)


async def _await_turn(device: RemoteDevice) -> None:
    """Waits for half of a full queue, since launches cost far less when they are sent in bursts."""
    ahead = device.updates
    while ahead and ahead[0][0].done:
        ahead.popleft()
    if len(ahead) >= _UPDATES_AHEAD and len(ahead) * ahead[-1][1] > _SECONDS_AHEAD:
        await ahead[(len(ahead) - 1) // 2][0].settled()


def _windows(update: Update) -> list[Window]:
    return list({each: None for each in update.launch.arguments if type(each) is Window})


def _launch(
    updates: Sequence[Update], copies: dict[Window, Copy], scope: Scope, operation: Operation
) -> list[Outcome]:
    outcomes = []
    written: dict[Buffer, dict[Copy, Region]] = {}
    starts = {window: copy.layout.start for window, copy in copies.items()}
    for update in updates:
        device, _, launch = update
        reads, writes = [], []
        for window in _windows(update):
            copy = copies[window]
            if window.frame.writes:
                written.setdefault(window.array, {})[copy] = window.frame.writes
                writes.append(copy.on_device)
            else:
                reads.append(copy.on_device)
        encoded = encode_launch(launch, lambda window: copies[window].on_device.reference, starts)
        command = "launch", device.program(launch.source), *encoded
        label = f"{operation.tally.label} on {device.name}"
        outcomes.append(device.compute([command], reads, writes, label, scope.kernel_timeout))
    for buffer, parts in written.items():
        buffer.supersede(parts)
    return outcomes
