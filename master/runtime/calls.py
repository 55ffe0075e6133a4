"""Runs a job as an operation, and leaves in the journal what is needed to run it again."""

from __future__ import annotations

import functools
from collections.abc import Collection

from ..net.outcome import together
from . import spool
from .checkpoint import fetch_unsaved
from .dispatch import Dispatch
from .fleet import Fleet, Scope
from .in_place import run_express
from .job import Job
from .log import Deed, durable
from .operation import Operation
from .store import Store


def operation_for(
    job: Job,
    label: str,
    reads: Collection[Store],
    writes: Collection[Store],
    fleet: Fleet,
    scope: Scope,
    lasting_scope: Scope,
) -> Operation:
    """`lasting_scope` is for a replay."""
    borrowed = {store: store.home for store in (*reads, *writes) if store.home is not None}
    run = functools.partial(_dispatch, job, fleet)
    operation = Operation(lambda it: run(it, scope), label, reads, writes, queued=not borrowed)
    if not borrowed:
        operation.express = lambda operation: run_express(job, fleet, scope, operation)
    else:
        operation.reveals = any(store in borrowed for store in writes)
    if not borrowed or durable(writes):
        deed = Deed(label, reads, writes, run, lasting_scope)
        deed.job, operation.entries = job, [deed]
        if borrowed:
            deed.inputs = {store: spool.duplicate(home) for store, home in borrowed.items()}
        if operation.reveals:
            operation.body = lambda operation: _run_mixed(deed, operation, scope)
    return operation


async def _dispatch(job: Job, fleet: Fleet, operation: Operation, scope: Scope) -> None:
    for store in job.temporaries:  # an earlier run has cleared them
        assert store.home is not None
        store.lend(store.home)
    await Dispatch(job, fleet, scope, operation).run()


async def _run_mixed(deed: Deed, operation: Operation, scope: Scope) -> None:
    """The user is about to see part of its result, which a racy launch might not give again."""
    await deed.redo(operation, scope)
    if deed.job and deed.job.is_racy:
        try:
            operation.entries = await together(map(fetch_unsaved, durable(deed.writes)))
        except BaseException:
            for store in durable(deed.writes):
                store.disavow()
            for borrowed in deed.inputs.keys() & deed.writes:
                assert borrowed.home is not None
                borrowed.home[:] = deed.inputs[borrowed]
            raise
