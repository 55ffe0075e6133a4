"""Checks a launch's sizes and arguments against the kernel's parameters."""

from __future__ import annotations

import functools
import math
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Union

import numpy as np

from node.scalars import DoesNotFit

from ...analysis.frontend.parameters import UNKNOWN_SPACE, Parameter, ValueType
from ...analysis.program import Facts
from ...plan.images import ImageKind, ImageShape, Sampler
from ...plan.ndrange import Sizes
from ...plan.regions import Region
from ...plan.tasks import Local
from ...runtime.context import Context
from ...runtime.memory.buffer import Buffer
from ..arrays import ClusterArray
from ..images import Image, ShapedImage
from .values import HeldValue, check_elements, value_bytes

_UNTYPED = np.dtype("V1")  # suits any pointer, whatever its length
_is_unsupported = functools.lru_cache(1024)(re.compile(r"(\w+ )*queue_t|pipe .*").fullmatch)


@dataclass(eq=False)
class Array:
    """One array of a launch, however many parameters it is passed for."""

    buffer: Buffer
    start: int  # of its bytes in the buffer
    nbytes: int
    name: str
    is_written: bool = False
    unit: int = 1  # the size of the elements that are written
    offsets: tuple[int, ...] = ()  # where in it the views start, if it joins some that overlap

    @property
    def region(self) -> Region:
        """Its bytes in the buffer."""
        return Region.span(self.start, self.start + self.nbytes)


class ArrayPart(NamedTuple):
    """A view that starts so many bytes into a joined array."""

    array: Array
    offset: int


Bound = Union[Array, ArrayPart, Local, Sampler, HeldValue, bytes, None]


class Binding(NamedTuple):
    """A value for each parameter, the distinct arrays among them, and the images by number."""

    arguments: list[Bound]
    arrays: list[Array]
    images: tuple[tuple[int, ImageShape], ...]
    held: tuple[
        tuple[int, HeldValue], ...
    ] = ()  # the 0-d arrays that are passed by value, likewise

    @property
    def reads(self) -> list[Buffer]:
        """The buffers that the launch comes after the writers of."""
        reads = [array.buffer for array in self.arrays]
        return reads + [value.buffer for _, value in self.held] if self.held else reads


def check_sizes(
    global_size: Any, local_size: Any, offset: Any, required: Sizes
) -> tuple[Sizes, Sizes | None, Sizes]:
    """`required` is the kernel's reqd_work_group_size, or zeros."""
    size = _sizes("global_size", global_size, 0)
    local = None if local_size is None else _sizes("local_size", local_size, 1, size)
    start = (0,) * len(size) if offset is None else _sizes("global_offset", offset, 0, size)
    if required[0]:
        local = local or required[: len(size)]
        if (*local, 1, 1)[:3] != required:
            raise ValueError(f"the kernel requires work-groups of {required}, not {local}")
    if local and any(whole % part for whole, part in zip(size, local)):
        raise ValueError(f"local_size {local} does not divide global_size {size}")
    if math.prod(size) + max(start) >= 2**63:
        raise ValueError(f"global_size {size} at offset {start} is past the limit of 2**63")
    return size, local, start


def _sizes(name: str, given: Any, least: int, like: Sizes | None = None) -> Sizes:
    try:
        sizes = tuple(map(operator.index, given if np.iterable(given) else [given]))
    except TypeError:
        raise TypeError(f"{name} must be a tuple of integers, not {given!r:.80}") from None
    if not 1 <= len(sizes) <= 3 or min(sizes) < least:
        raise ValueError(f"{name} must be one to three integers of {least} or more: {given!r:.80}")
    if like and len(sizes) != len(like):
        raise ValueError(f"{name} {sizes} and global_size {like} differ in dimensions")
    return sizes


def bind(context: Context, kernel: str, facts: Facts, arguments: Sequence[Any]) -> Binding:
    """Raises TypeError or ValueError, naming the parameter, if an argument does not suit it."""
    parameters = facts.parameters
    for parameter in parameters:
        if _is_unsupported(parameter.type_name):
            raise TypeError(f"{_describe(kernel, parameter)}: pipes and queues are not supported")
    if len(arguments) != len(parameters):
        listed = ", ".join(f"{each.type_name} {each.name}" for each in parameters)
        missing = ", ".join(each.name for each in parameters[len(arguments) :])
        raise TypeError(
            f"{kernel}({listed}) takes {len(parameters)} arguments after the two sizes, "
            f"but got {len(arguments)}" + (f"; missing: {missing}" if missing else "")
        )
    bound: list[Bound] = []
    arrays: dict[Any, Array] = {}
    images: list[tuple[int, ImageShape]] = []
    held: list[tuple[int, HeldValue]] = []
    for parameter, argument in zip(parameters, arguments):
        is_packed = type(argument) is bytes and 0 < len(argument) == parameter.value.size
        if is_packed and parameter.space == "private":  # as OpenCL programs give every value
            bound.append(argument)
            continue
        space = _space_of(argument) if parameter.space == UNKNOWN_SPACE else parameter.space
        try:
            if space == "private" and isinstance(argument, ClusterArray):
                value = HeldValue.of(context, argument, parameter, len(bound) in facts.indexing)
                held.append((len(bound), value))
                bound.append(value)
            elif space == "private":
                bound.append(value_bytes(parameter.value, argument))
            elif space == "local":
                bound.append(_local(argument))
            elif space == "sampler":
                bound.append(_sampler(argument))
            elif space == "image":
                pixels, shape = _image(parameter, facts, argument)
                images.append((len(bound), shape))
                of_pixels = parameter._replace(value=ValueType(size=shape.pixel_bytes))
                bound.append(_array(context, of_pixels, facts, pixels, arrays))
            else:
                bound.append(_array(context, parameter, facts, argument, arrays))
        except (TypeError, ValueError) as error:
            kind = ValueError if isinstance(error, DoesNotFit) else type(error)
            raise kind(f"{_describe(kernel, parameter)}: {error}") from None
    distinct = list(arrays.values())
    if len({array.buffer for array in distinct}) < len(distinct):
        bound, distinct = _with_overlaps_joined(kernel, parameters, bound, distinct)
    for number, shape in images:
        if parameters[number].name in facts.written and _is_aliased(bound, dict(images), number):
            raise ValueError(
                f"{_describe(kernel, parameters[number])}: an image of {shape.size} pixels is "
                "written, so no other parameter can have its bytes in another form"
            )
    return Binding(bound, distinct, tuple(images), tuple(held))


def _is_aliased(bound: list[Bound], images: dict[int, ImageShape], number: int) -> bool:
    """Whether an image that a device may copy shares its array with an argument unlike it."""
    arrays = [each.array if type(each) is ArrayPart else each for each in bound]
    forms = {(bound[n], images.get(n)) for n, each in enumerate(arrays) if each is arrays[number]}
    return len(forms) > 1 and images[number].kind is not ImageKind.IMAGE1D_BUFFER


def _with_overlaps_joined(
    kernel: str, parameters: Sequence[Parameter], bound: list[Bound], arrays: list[Array]
) -> tuple[list[Bound], list[Array]]:
    """Makes one array of views that overlap, if any of them is written.

    They then share memory on each device, and the analysis sees their accesses together.
    """
    groups: list[list[Array]] = []
    stop = 0
    for array in sorted(arrays, key=lambda each: (id(each.buffer), each.start)):
        if not (groups and groups[-1][0].buffer is array.buffer and array.start < stop):
            groups.append([])
            stop = 0
        groups[-1].append(array)
        stop = max(stop, array.start + array.nbytes)
    joined: dict[Array, Array] = {}
    for group in groups:
        if len(group) > 1 and (written := [each for each in group if each.is_written]):
            start = group[0].start
            nbytes = max(each.start + each.nbytes for each in group) - start
            name = " and ".join(each.name for each in arrays if each in group)
            unit = math.lcm(*(each.unit for each in written))
            unit = math.gcd(unit, nbytes, start, *(each.start for each in written))
            offsets = tuple(each.start - start for each in group)
            whole = Array(group[0].buffer, start, nbytes, name, True, unit, offsets)
            joined.update(dict.fromkeys(group, whole))
    for number, (parameter, view) in enumerate(zip(parameters, bound)):
        if type(view) is Array and view in joined:
            offset, pointee = view.start - joined[view].start, parameter.value
            if pointee.scalar is not None and offset % pointee.size:
                raise ValueError(
                    f"{_describe(kernel, parameter)}: the array starts {offset} bytes into another "
                    f"that it overlaps, which is not a multiple of its {pointee.size}-byte elements"
                )
            bound[number] = ArrayPart(joined[view], offset) if offset else joined[view]
    return bound, list(dict.fromkeys(joined.get(each, each) for each in arrays))


def has_layout(parameters: Sequence[Parameter], arguments: Sequence[Any]) -> bool:
    """Whether each NumPy record among the arguments has its members where its struct has them."""
    for parameter, argument in zip(parameters, arguments):
        fields = getattr(getattr(argument, "dtype", None), "fields", None)
        if fields and not {*parameter.value.offsets} <= {each[1] for each in fields.values()}:
            return False
    return True


def _space_of(argument: Any) -> str:
    """Where nothing is known of a parameter, the argument decides, as it does in pyopencl."""
    if argument is None or isinstance(argument, (ClusterArray, np.ndarray)):
        return "global"
    if isinstance(argument, (Image, ShapedImage, Sampler)):
        return "sampler" if type(argument) is Sampler else "image"
    return "local" if _is_local_memory(argument) else "private"


def _is_local_memory(argument: Any) -> bool:
    # pyopencl's class is known by name, as a master need not load OpenCL.
    return type(argument) is Local or type(argument).__name__ == "LocalMemory"


def _describe(kernel: str, parameter: Parameter) -> str:
    return f"parameter {parameter.name} ({parameter.type_name}) of {kernel}"


def _local(argument: Any) -> Local:
    if not _is_local_memory(argument):
        raise TypeError(f"it takes a pyopencl.LocalMemory, not {type(argument).__name__}")
    local = argument if type(argument) is Local else Local(argument.size)
    if local.nbytes < 1:
        raise ValueError("local memory must have at least one byte")
    return local


def _sampler(argument: Any) -> Sampler:
    if type(argument) is Sampler:
        return argument
    if type(argument).__name__ != "Sampler":  # pyopencl's
        raise TypeError(f"it takes a Sampler, not {type(argument).__name__}")
    numbers = argument.normalized_coords, argument.addressing_mode, argument.filter_mode
    return Sampler.of_numbers(*map(int, numbers))


def _image(parameter: Parameter, facts: Facts, argument: Any) -> ShapedImage:
    if type(argument) is ShapedImage:
        if parameter.space == "image" and argument.shape.kind != parameter.image:
            raise TypeError(f"it cannot take an {argument.shape.kind.name.lower()}_t")
        return argument
    if not isinstance(argument, Image):
        raise TypeError(f"it takes an image from cluster.image, not {type(argument).__name__}")
    if not parameter.image:
        raise TypeError("it is not known to take an image of a kind that is supported")
    return argument.shaped(parameter.image, facts.pixel_types.get(parameter.name, ()))


def _array(
    context: Context, parameter: Parameter, facts: Facts, argument: Any, arrays: dict[Any, Array]
) -> Array | None:
    if argument is None:
        return None
    if not isinstance(argument, (ClusterArray, np.ndarray)):
        raise TypeError(f"it takes a NumPy or cluster array, not {type(argument).__name__}")
    pointee, dtype, writes = parameter.value, argument.dtype, parameter.name in facts.written
    if dtype is not pointee.scalar and dtype != _UNTYPED:
        check_elements(pointee, dtype)
    if pointee.lanes == 3 and argument.shape[1:][-1:] == (3,) and dtype == pointee.scalar:
        raise ValueError("a vector of 3 takes the room of 4; pad the array's last axis to 4")
    memory, nbytes = None, argument.nbytes
    if isinstance(argument, ClusterArray):
        memory, start = argument._buffer_for(context), argument._start
    else:
        if not argument.flags.c_contiguous:
            raise ValueError("the array is not C-contiguous; pass numpy.ascontiguousarray of it")
        if writes and not argument.flags.writeable:
            if not parameter.is_const:
                raise ValueError("the array is read-only, and the kernel may write it")
            writes = False
        start = argument.ctypes.data
    if not nbytes:
        return None
    if not (array := arrays.get(key := (memory, start, nbytes))):
        for (other, first, length), array in () if memory else arrays.items():
            if not other and first < start + nbytes and start < first + length:
                raise ValueError(f"the array partly overlaps the one given for {array.name}")
        buffer = memory or Buffer.borrow(np.asarray(argument))
        array = arrays[key] = Array(buffer, start if memory else 0, nbytes, parameter.name)
    if writes:
        if isinstance(argument, np.ndarray):  # the first view given may have been read-only
            array.buffer.home = Buffer.borrow(argument).home
        element = pointee.size if pointee.size > 1 else dtype.itemsize
        unit = math.lcm(array.unit, element, facts.widest_cast)
        array.is_written, array.unit = True, math.gcd(unit, nbytes, array.start)
    return array
