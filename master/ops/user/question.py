"""Describes a launch to the analysis, and makes the keys by which its graph is found again."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

from ...analysis.pieces import ArrayTraits
from ...analysis.templates import Launch
from ...analysis.trace.inputs import BufferOffset, Slight, Unseen
from .arguments import Array, ArrayPart, Binding
from .fit import Demand, Fit, KernelState
from .survey import SLIGHT_BYTES, Survey

_TABLE_BYTES = 4096


def values_of(kernel: KernelState, binding: Binding) -> list[Any]:
    """Gives the arguments as the analysis takes them, with its number in place of each array."""
    arguments, arrays, images, held = binding
    number = arrays.index
    values: list[Any] = [number(a) if type(a) is Array else a for a in arguments]
    if ArrayPart in map(type, values):
        values = [BufferOffset(number(a[0]), a[1]) if type(a) is ArrayPart else a for a in values]
    for index, shape in images:
        start = BufferOffset(values[index], 0) if type(values[index]) is int else values[index]
        values[index] = start._replace(image=shape)
    if held:
        for index, value in held:
            values[index] = bytes(value.parameter.value.size)
        values.append(Unseen(tuple([index for index, _ in held])))
    if kernel.facts.has_loops and any(a.nbytes > SLIGHT_BYTES for a in arrays):
        small = [n for n, a in enumerate(arrays) if a.nbytes <= _TABLE_BYTES and not a.is_written]
        values += [Slight(frozenset(small))] if small else []
    return values


def addressing_values(kernel: KernelState, values: list[Any]) -> tuple[Any, ...]:
    """Blanks the scalars of a grid-stride kernel that bear on no address."""
    kept = kernel.facts.strided_by or ()
    return tuple([b"" if type(e) is bytes and n not in kept else e for n, e in enumerate(values)])


def question_for(kernel: KernelState, binding: Binding, fit: Fit) -> tuple[Launch, list[Any]]:
    """Gathers all that footprints depend on."""
    values = values_of(kernel, binding)
    images = {values[number].buffer for number, _ in binding.images}
    operands = [
        ArrayTraits(a.nbytes, a.buffer.home is None, a.is_written, number in images)
        for number, a in enumerate(binding.arrays)
    ]
    return (fit.readings, fit.range, tuple(operands)), values


def graph_keys(kernel: KernelState, demand: Demand, binding: Binding) -> Iterator[Hashable]:
    """Yields every key under which a graph for this launch may be kept."""
    values = values_of(kernel, binding)
    for is_spread in (False,) if kernel.facts.strided_by is None else (True, False):
        launch = _launch_key(kernel, demand, binding, values, is_spread)
        yield launch, *_unanalysed(values)
        for data in kernel.data_bounds.at_hand(binding.arrays):
            for scalars in kernel.surveys.classes([*values, data]):
                yield launch, scalars
        for scalars in kernel.surveys.classes(values):
            yield launch, scalars


def planned_key(
    kernel: KernelState, demand: Demand, binding: Binding, survey: Survey | None, is_spread: bool
) -> Hashable:
    """Gives the one of those keys for which a plan holds."""
    values = values_of(kernel, binding)
    launch = _launch_key(kernel, demand, binding, values, is_spread)
    return (launch, survey.scalars) if survey else (launch, *_unanalysed(values))


def _launch_key(
    kernel: KernelState, demand: Demand, binding: Binding, values: list[Any], is_spread: bool
) -> Hashable:
    """What a graph depends on, apart from the class of the scalars and how the buffers lie."""
    buffers = binding.reads
    views: list[Hashable] = [(buffers.index(a.buffer), a.start, a.nbytes) for a in binding.arrays]
    for _, value in binding.held:
        views.append((buffers.index(value.buffer), value.start, value.dtype))
    return kernel, demand, is_spread and addressing_values(kernel, values), *views


def _unanalysed(values: list[Any]) -> list[Any]:
    """Gives the arguments without the scalars' values, on which no whole launch depends."""
    return [bytes if type(each) is bytes else each for each in values]
