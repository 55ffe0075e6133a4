"""Traces one launch."""

from __future__ import annotations

import ctypes

from ...plan.tasks import Reduction
from .. import steps
from ..frontend.tree import Node, Tree
from ..frontend.walk import Walk
from ..solve.accesses import Trace
from .inputs import Inputs
from .loops import Loops
from .machine import FROM_REAL
from .values import Unsupported

FAULT = "the analysis met a fault of its own"
_SHARE = 0.6  # of the steps that are left; the rest are for solving


def trace(tree: Tree, kernel: Node, inputs: Inputs) -> Trace:
    """If the kernel cannot be followed to its end, every buffer escapes."""
    with steps.budgeted(), steps.Portion(_SHARE):
        machine = Loops(tree, inputs, with_reals=False)
        try:
            found = _trace(machine, kernel)
        except Unsupported as reason:
            # The statements before the one that failed can still prove a race or an overrun.
            sure = dict.fromkeys(e for e in machine.accesses[: machine.settled] if e.is_sure)
            buffers = sorted({each for each in inputs.arguments if type(each) is int})
            escapes = tuple((buffer, str(reason)) for buffer in buffers)
            return Trace(tuple(sure), escapes, Walk(tree, kernel).why_whole)
        offsets = dict.fromkeys(access.offset for access in found.accesses)
        doubts = (v.doubt for offset in offsets for v in offset.variables if v.doubt)
        if not any(doubt.endswith(FROM_REAL) for doubt in doubts):
            return found
        try:
            better = _trace(Loops(tree, inputs, with_reals=True), kernel)
        except Unsupported:  # the steps may have run out
            return found
        return better if len(better.escapes) <= len(found.escapes) else found


def _trace(machine: Loops, kernel: Node) -> Trace:
    inputs, arguments = machine.inputs, machine.inputs.arguments
    machine.aliased = {n for n in arguments if type(n) is int and arguments.count(n) > 1}
    try:
        kinds = enumerate(each.type for each in kernel.parameters)
        machine.run(kernel, [inputs.argument(*each, machine.with_reals) for each in kinds])
    except steps.OutOfSteps:
        steps.note_shortage()
        raise Unsupported(f"{(machine.latest or kernel).place}: {steps.RAN_OUT}") from None
    except (RuntimeError, ctypes.ArgumentError):  # no stack is left, or no thread can be started
        raise Unsupported(f"{kernel.place}: the kernel is nested too deeply to follow") from None
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        # The kernel still runs, as one that is not understood.
        raise Unsupported(f"{kernel.place}: {FAULT} ({error!r})") from error
    accesses, signals = tuple(dict.fromkeys(machine.accesses)), machine.signals
    for access in accesses:
        if isinstance(access.use, Reduction) and access.buffer in machine.escapes:
            signals = signals or f"it uses global atomics, and at {machine.escapes[access.buffer]}"
    return Trace(accesses, tuple(sorted(machine.escapes.items())), signals)
