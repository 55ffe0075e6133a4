"""Asks the analysis for footprints, with no driver."""

import functools
import shlex

import numpy as np

from master.analysis.compiled import Compiled
from master.analysis.frontend import parser
from master.analysis.program import Analysis
from master.analysis.solve.footprints import Footprints
from master.analysis.trace.kernel import FAULT
from master.ops.user.source import prepare
from master.plan.ndrange import NDRange
from master.plan.tasks import Local


@functools.lru_cache(maxsize=8)
def _program(source, options):
    """Its analysis, and each function's parameters. No driver chooses `#if` branches."""
    prepared = prepare(source, options)
    unit = parser.parse(prepared.text, shlex.split(prepared.options))
    assert not [each.spelling for each in unit.diagnostics if each.severity >= 3]
    functions = (each for each in unit.cursor.get_children() if each.kind.name == "FUNCTION_DECL")
    return Analysis(prepared), {
        f.spelling: [p.spelling for p in f.get_arguments()] for f in functions
    }


def traced(source, kernel, size, local, arguments, offset=None, options="", address_bits=64):
    """The launch's trace and range, and for each array its parameters' names and its size."""
    analysis, functions = _program(source, options)
    arrays, values, parameters = {}, [], []
    for name, argument in zip(functions[kernel], arguments):
        is_array = isinstance(argument, np.ndarray)
        parameters.append((name, "unknown", "global" if is_array else "private", False))
        if is_array:
            arrays.setdefault(id(argument), ([], argument.nbytes))[0].append(name)
            values.append(list(arrays).index(id(argument)))
        elif isinstance(argument, np.generic):
            values.append(argument.tobytes())
        else:
            values.append(argument and Local(argument.size))
    compiled = Compiled(kernel, kernel, tuple(parameters), 1, (), 0, "", address_bits)
    whole = NDRange(tuple(size), tuple(local), tuple(offset or [0] * len(size)))
    trace = analysis.trace(compiled, whole, values)
    assert not [why for _, why in trace.escapes if FAULT in why]
    return trace, whole, list(arrays.values())


def footprints(source, kernel, size, local, arguments, block, offset=None, options="", **device):
    """By parameter. `block` has a range of work-group ids for each dimension."""
    trace, whole, arrays = traced(source, kernel, size, local, arguments, offset, options, **device)
    piece = NDRange(
        tuple(len(ids) * n for ids, n in zip(block, whole.local)),
        whole.local,
        tuple(start + ids.start * n for ids, n, start in zip(block, whole.local, whole.offset)),
    )
    found = Footprints(trace, whole, [nbytes for _, nbytes in arrays]).of(piece)
    return {name: each for (names, _), each in zip(arrays, found) for name in names}
