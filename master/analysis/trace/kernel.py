"""Traces one launch."""

from __future__ import annotations

import ctypes

from ...plan.tasks import Reduction
from .. import steps
from ..frontend.syntax import AstNode
from ..frontend.tree import Tree
from ..frontend.walk import walk_of
from ..solve.accesses import READ, Trace
from .inputs import Inputs
from .machine import Machine
from .tracer import Tracer
from .unknowns import FROM_REAL
from .values import Unsupported

FAULT = "the analysis met a fault of its own"
_SHARE = 0.6  # of the steps that are left; the rest are for solving


def trace(tree: Tree, kernel: AstNode, inputs: Inputs) -> Trace:
    """Finds a launch's accesses. If the kernel cannot be followed to its end, all buffers escape.

    Floating-point values are followed only in a second run, if the first finds an index from one.
    """
    with steps.budgeted(), steps.portion(_SHARE):
        found, _ = _run(tree, kernel, inputs, with_reals=False)
        offsets = dict.fromkeys(access.offset for access in found.accesses)
        doubts = (v.doubt for offset in offsets for v in offset.variables if v.doubt)
        if not any(doubt.endswith(FROM_REAL) for doubt in doubts):
            return found
        better, is_complete = _run(tree, kernel, inputs, with_reals=True)
        return better if is_complete and len(better.escapes) <= len(found.escapes) else found


def _run(tree: Tree, kernel: AstNode, inputs: Inputs, with_reals: bool) -> tuple[Trace, bool]:
    """Interprets the kernel once. Returns the trace, and whether it reached the kernel's end."""
    machine = Machine(tree, kernel, inputs, with_reals)
    tracer, effects = Tracer(kernel, machine), machine.effects
    try:
        kinds = enumerate(each.type for each in kernel.parameters)
        tracer.run(kernel, [inputs.argument(*each, with_reals) for each in kinds])
    except Unsupported as reason:
        why = str(reason)
    except steps.OutOfSteps:
        steps.note_shortage()
        why = f"{tracer.effort.latest.place}: {steps.RAN_OUT}"
    except (RuntimeError, ctypes.ArgumentError):  # no stack is left, or no thread can be started
        why = f"{kernel.place}: the kernel is nested too deeply to follow"
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        why = f"{kernel.place}: {FAULT} ({error!r})"  # it still runs, as one that is not understood
    else:
        accesses, escapes = effects.distinct(), effects.escapes
        for access in accesses:
            if isinstance(access.use, Reduction) and access.buffer in escapes:
                effects.signal(f"it uses global atomics, and at {escapes[access.buffer]}")
        written = {each.buffer for each in accesses if each.use != READ}.union(escapes)
        if not written.isdisjoint(tracer.loads.followed):
            inputs.distrust(written)
            return _run(tree, kernel, inputs, with_reals)
        lost, wanted = tuple(sorted(escapes.items())), tracer.loads.wanted(accesses)
        wanted = tuple(each for each in wanted if each.buffer not in written)
        return Trace(accesses, lost, effects.signals, wanted), True
    # The statements before the one that failed can still prove a race or an overrun.
    settled = [] if tracer.loads.followed else effects.accesses[: tracer.settled]
    sure = dict.fromkeys(each for each in settled if each.is_sure)
    return untraced(inputs, why, walk_of(tree, kernel).why_whole)._replace(
        accesses=tuple(sure)
    ), False


def untraced(inputs: Inputs, why: str, signals: str | None) -> Trace:
    """Gives the trace of a kernel that may do anything to its buffers."""
    buffers = sorted(set(inputs.buffers))
    return Trace((), tuple((buffer, why) for buffer in buffers), signals)
