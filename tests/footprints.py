"""Asks the analysis for footprints, with no driver."""

import functools
import shlex

import numpy as np

from master import Sampler
from master.analysis.compiled import Compiled
from master.analysis.frontend import parser
from master.analysis.memo import Memo
from master.analysis.pieces import ArrayTraits
from master.analysis.program import Analysis
from master.analysis.solve.footprints import Footprints
from master.analysis.steps import StepBudget
from master.analysis.templates import Template, Templates
from master.analysis.trace.inputs import BufferOffset, Inputs, KnownData
from master.analysis.trace.kernel import FAULT
from master.ops.images import ShapedImage
from master.ops.user.source import prepare
from master.plan.ndrange import NDRange
from master.plan.summaries import Summary
from master.plan.tasks import Local
from node import extremes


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


def launch_of(source, kernel, size, local, arguments, offset=None, options="", address_bits=64):
    analysis, functions = _program(source, options)
    arrays, values, parameters = {}, [], []
    for name, argument in zip(functions[kernel], arguments):
        argument, shape = argument if isinstance(argument, ShapedImage) else (argument, None)
        is_array = isinstance(argument, np.ndarray)
        parameters.append((name, "unknown", "global" if is_array else "private", False))
        if is_array:
            arrays.setdefault(id(argument), ([], argument.nbytes))[0].append(name)
            number = list(arrays).index(id(argument))
            values.append(BufferOffset(number, 0, shape) if shape else number)
        elif isinstance(argument, Sampler):
            values.append(argument)
        elif isinstance(argument, np.generic):
            values.append(argument.tobytes())
        else:
            values.append(argument and Local(argument.size))
    compiled = Compiled(kernel, kernel, tuple(parameters), 1, (), 0, "", address_bits)
    whole = NDRange(tuple(size), tuple(local), tuple(offset or [0] * len(size)))
    return analysis, compiled, whole, values, list(arrays.values())


def traced(*launch, **settings):
    """The launch's trace and range, and for each array its parameters' names and its size."""
    analysis, compiled, whole, values, arrays = launch_of(*launch, **settings)
    trace = analysis.trace(compiled, Inputs(whole, values))
    assert not [why for _, why in trace.escapes if FAULT in why], trace.escapes
    return trace, whole, arrays


def summary_of(array, column):
    column, memory = column.within(0, array.nbytes), array.reshape(-1).view(np.uint8)
    if not column.length:
        return Summary(column, extremes.empty_table(column.dtype, 0))
    runs = [(column.start, 0, column.length)]
    return Summary(
        column, extremes.table_of(memory, runs, column.stride, column.dtype, column.chunk)
    )


def traced_with_data(source, kernel, size, local, arguments, *rest, **settings):
    """`traced`, with every question on the arrays' contents answered."""
    launch = launch_of(source, kernel, size, local, arguments, *rest, **settings)
    analysis, compiled, whole, values, arrays = launch
    given = (each.pixels if isinstance(each, ShapedImage) else each for each in arguments)
    contents = list({id(each): each for each in given if isinstance(each, np.ndarray)}.values())
    answers = {}
    for _ in range(5):
        known = KnownData(frozenset(range(len(arrays))), tuple(answers.items()))
        trace = analysis.trace(compiled, Inputs(whole, [*values, known]))
        assert not [why for _, why in trace.escapes if FAULT in why], trace.escapes
        if not trace.wanted:
            break
        answers.update({q: summary_of(contents[q.buffer], q.column) for q in trace.wanted})
    return trace, whole, arrays


def spread(*launch, **settings):
    """The range in which each turn of a grid-stride loop has a work-item, or None."""
    analysis, compiled, whole, values, _ = launch_of(*launch, **settings)
    is_strided = analysis.facts(compiled).strided_by is not None
    return analysis.spread(compiled, whole, values, 8) if is_strided else None


def solved(trace, whole, arrays, block, memo=None):
    """By parameter. `block` has a range of work-group ids for each dimension."""
    piece = NDRange(
        tuple(len(ids) * n for ids, n in zip(block, whole.local)),
        whole.local,
        tuple(start + ids.start * n for ids, n, start in zip(block, whole.local, whole.offset)),
    )
    found = Footprints(trace, whole, [nbytes for _, nbytes in arrays], memo).of(piece)
    return {name: each for (names, _), each in zip(arrays, found) for name in names}


def footprints(source, kernel, size, local, arguments, block, offset=None, options="", **device):
    launch = source, kernel, size, local, arguments, offset, options
    return solved(*traced(*launch, **device), block)


class Series:
    """Launches of one kernel, each of which reuses what it can of those before, as on a cluster.

    `classes` has the trace of each class that a launch has fallen into.
    """

    def __init__(self, source, kernel, may_widen=False):
        self._kernel, self._may_widen = (source, kernel), may_widen
        self.templates = Templates(_program(source, "")[0])
        self.classes, self._memo = {}, Memo()

    def footprints(self, size, local, arguments, blocks, offset=None):
        """For each of the blocks."""
        _, compiled, whole, values, arrays = launch_of(
            *self._kernel, size, local, arguments, offset
        )
        keys = ((whole, each.class_of(values)) for each in self.templates.classifiers)
        if not (key := next((each for each in keys if each in self.classes), None)):
            launch = (compiled,), whole, tuple(ArrayTraits(n, True, True) for _, n in arrays)
            with StepBudget():
                found = self.templates.instance(launch, values, self._may_widen)
                found = found or self.templates.trace(launch, values)
            key = whole, found[0]
            self.classes[key] = found[1][0]
        self._memo = Memo(self._memo)
        return [solved(self.classes[key], whole, arrays, block, self._memo) for block in blocks]


def symbolic(source, kernel, size, local, arguments, offset=None, follows=False):
    """Traces a launch with all its numbers left symbolic, whether or not that loses tightness.

    Returns a function that gives another launch's footprints, or None where the trace does not
    hold. Launches of one class get the footprints of the first.
    """
    analysis, compiled, whole, values, _ = launch_of(source, kernel, size, local, arguments, offset)
    analysis.trace(compiled, exact := Inputs(whole, values))
    inputs = Inputs(whole, values, exact.symbols, follows)
    template, classes = Template((compiled,), inputs, [analysis.trace(compiled, inputs)]), {}
    assert not [why for _, why in template.traces[0].escapes if FAULT in why]

    def instance(size, local, arguments, blocks, offset=None):
        _, _, whole, values, arrays = launch_of(source, kernel, size, local, arguments, offset)
        if traces := template.instance(whole, values):
            trace = classes.setdefault((whole, template.classifier.class_of(values)), traces[0])
            return [solved(trace, whole, arrays, block) for block in blocks]
        return None

    return instance
