"""The plain data that operations hand to the runtime: launches, and the buffers they name."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar, Union

import numpy as np

from .hardware import Traits
from .images import ImageShape, Sampler
from .regions import EMPTY, Region

T = TypeVar("T")

ALIGNMENT = 128  # of the widest OpenCL type


class Reduction(NamedTuple):
    """An atomic whose result is not used."""

    operation: str  # a NumPy ufunc's name
    dtype: str

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def is_float(self) -> bool:
        """Whether it is a floating-point sum, whose rounding depends on the order."""
        return np.dtype(self.dtype).kind == "f"

    @property
    def identity(self) -> bytes:
        if self.is_float:
            return np.array(-0.0, self.dtype).tobytes()
        limits = np.iinfo(self.dtype)
        values = {"minimum": limits.max, "maximum": limits.min, "bitwise_and": limits.max}
        return np.array(values.get(self.operation, 0), self.dtype).tobytes()


@dataclass(frozen=True)
class Source:
    """An OpenCL program. A node runs no binary of it that fails `check`."""

    text: str = field(repr=False)
    options: str = ""
    check: Callable[[], Sequence[Launch]] | None = field(default=None, compare=False, repr=False)


class ByValue(NamedTuple):
    """Has a kernel get the one number that a buffer holds, in place of a pointer to it."""

    stored: str  # its NumPy type
    declared: str  # the parameter's
    parameter: str  # for the error, if it does not fit


@dataclass(frozen=True)
class Read:
    """The bytes of `region` of `array`, packed in order.

    If they are read `once`, a copy that is made for the step goes when the step ends.
    """

    array: Any
    region: Region
    once: bool = False
    by_value: ByValue | None = None

    @property
    def frame(self) -> Frame:
        return Frame(self.region, self.region, self.region, self.region)

    @property
    def nbytes(self) -> int:
        return self.region.nbytes


@dataclass(frozen=True)
class Write:
    """The next version of `region` of `array`, packed in order. The task writes all of it."""

    array: Any
    region: Region

    @property
    def nbytes(self) -> int:
        return self.region.nbytes


class Frame(NamedTuple):
    """The part of an array that one piece of a launch uses. Bytes keep their distances."""

    touched: Region  # any block with room for this will do
    layout: Region  # of a new block: one span, which starts on ALIGNMENT
    room: Region  # the part of a new block that needs memory
    needs: Region  # must hold the present contents
    writes: Region = EMPTY  # is taken as the next version
    unsure: Region = EMPTY  # the part of `writes` that is taken only where it changed
    reductions: tuple[tuple[Reduction, Region], ...] = ()  # `writes`, as partial results
    is_shared: bool = False  # one block serves all of a device's pieces
    is_anchored: bool = True  # the block must start no later than the array does
    base: int = 0  # where the array starts in its buffer, in which all these regions lie

    def shifted(self, base: int) -> Frame:
        """This frame, for an array that starts so far into its buffer."""
        regions: Any = (region.shifted(base) for region in self[:6])
        reductions = tuple((how, part.shifted(base)) for how, part in self.reductions)
        return Frame._make((*regions, reductions, self.is_shared, self.is_anchored, base))


class Window:
    """A frame on an array whose elements have `unit` bytes."""

    __slots__ = ("array", "frame", "is_written", "unit")

    def __init__(self, array: Any, frame: Frame, unit: int, is_written: bool = False) -> None:
        """It `is_written` anyway if the frame takes some bytes as the array's next version."""
        self.array, self.frame, self.unit = array, frame, unit
        self.is_written = is_written or bool(frame.writes)


class Origin(NamedTuple):
    """Passes where in its array a window's block starts, as a `uint` count of ALIGNMENT."""

    window: Window
    offset: int = 0  # from which the count starts, for an `Interior` pointer


class Interior(NamedTuple):
    """Passes a pointer so many bytes into the array of a window that the launch also names."""

    window: Window
    offset: int


class Offset(NamedTuple):
    """Passes how many elements into a window's block one of its array's lies, as an `int`."""

    window: Window
    element: int


@dataclass(frozen=True)
class Derived:
    """A buffer that `launch` fills through its `OUTPUT` argument, such as packed panels.

    Equal values are one buffer, so a device makes it once for all the tasks of a job. If it is
    `lasting`, it also serves later jobs, until an array that its launch reads changes.
    """

    nbytes: int
    launch: Launch
    lasting: bool = False

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self.launch)  # which is slow, and a network asks it of each layer in each call

    @functools.cached_property
    def sources(self) -> list[Any]:
        """The buffers that it is made from."""
        return [each for each in self.launch.arguments if isinstance(each, _BUFFERS)]


@dataclass(frozen=True)
class Scratch:
    """A device's working memory, shared by its tasks. It keeps its contents through one task.

    Those with one name are one buffer, as large as the largest. Making it larger empties it.
    """

    name: Hashable
    nbytes: int


@dataclass(frozen=True, eq=False)
class Known:
    """A buffer of a known-answer check: its contents, and what they must become.

    A `tolerance` is the numbers' NumPy type and how far off they may be. Without one, bits count.
    """

    before: bytes
    after: bytes | None = None
    tolerance: tuple[str, float] | None = None

    @property
    def nbytes(self) -> int:
        return len(self.before)


@dataclass(frozen=True)
class Port:
    """Stands for a buffer in launches that are made once, and bound to arrays for each task."""

    number: int
    nbytes: int


@dataclass(frozen=True)
class Variable:
    """A scalar that each run of a graph gives anew. `value` serves where none is given."""

    name: Any
    value: bytes = field(default=b"", compare=False)


@dataclass(frozen=True)
class Local:
    """A `local` pointer argument."""

    nbytes: int


class Output:
    """Stands for a `Derived` buffer in the launch that fills it."""


OUTPUT = Output()

BufferArgument = Union[Read, Write, Window, Derived, Scratch, Known, Port]
_BUFFERS = Read, Write, Window, Derived, Scratch, Known, Port
# Bytes are passed by value.
Argument = Union[
    BufferArgument, Origin, Interior, Offset, Sampler, Variable, Local, Output, bytes, None
]


class Launch(NamedTuple):
    source: Source
    kernel: str
    global_size: tuple[int, ...]
    local_size: tuple[int, ...]
    arguments: tuple[Argument, ...]
    global_offset: tuple[int, ...] | None = None
    images: tuple[tuple[int, ImageShape], ...] = ()  # the arguments that are images, by number


class PortedLaunches:
    """Many launches that tasks share, each with its own buffers in their ports.

    They are searched and encoded once, which would otherwise take longer than a small network runs.
    No derived buffer may be made from a port.
    """

    def __init__(self, launches: Sequence[Launch]) -> None:
        self.launches, named = launches, buffers_of(launches)
        self.ports = {each.number for each in named if type(each) is Port}
        self.buffers = [each for each in named if type(each) is not Port]
        self.memo: dict[Any, Any] = {}  # what has been worked out of them


class PortedStep(NamedTuple):
    """A step that is some shared launches, with a buffer for each port."""

    shared: PortedLaunches
    ports: Sequence[BufferArgument]


Step = Union[Sequence[Launch], PortedStep]


class Task(NamedTuple):
    """The unit of dispatch and of retry.

    Its steps run in order on one device. What a step reads needs room only during that step;
    what it writes stays until the task ends.
    """

    work: float
    steps: Callable[[Traits], Sequence[Step]]


def bind(launches: Iterable[Launch], buffers: Sequence[BufferArgument]) -> list[Launch]:
    """Puts each port's buffer in its place."""
    remade: dict[int, Derived] = {}

    def bound(argument: Any) -> Any:
        if type(argument) is Port:
            return buffers[argument.number]
        if type(argument) is not Derived:
            return argument
        if id(argument) not in remade:
            launch = rebuilt(argument.launch)
            remade[id(argument)] = Derived(argument.nbytes, launch, argument.lasting)
        return remade[id(argument)]

    def rebuilt(launch: Launch) -> Launch:
        arguments = [each if type(each) is bytes else bound(each) for each in launch.arguments]
        return Launch(*launch[:4], tuple(arguments), *launch[5:])

    return [rebuilt(launch) for launch in launches]


def launches_of(steps: Iterable[Step]) -> Iterator[Launch]:
    for step in steps:
        yield from bind(step.shared.launches, step.ports) if isinstance(step, PortedStep) else step


def buffers_of(step: Step) -> Collection[Any]:
    """The different buffers that a step's launches name, in order."""
    if isinstance(step, PortedStep):
        return [*(step.ports[number] for number in step.shared.ports), *step.shared.buffers]
    return {x: None for launch in step for x in launch.arguments if isinstance(x, _BUFFERS)}


def _remembered(measure: Callable[..., T]) -> Callable[..., T]:
    """Has a measure of steps work only once for shared launches, whose sizes are fixed."""

    @functools.wraps(measure)
    def recall(steps: Sequence[Step], *others: Any) -> T:
        if len(steps) != 1 or not isinstance(steps[0], PortedStep):
            return measure(steps, *others)
        memo: dict[Any, T] = steps[0].shared.memo
        if (key := (measure, *others)) not in memo:
            memo[key] = measure(steps, *others)
        return memo[key]

    return recall


@_remembered
def footprint(steps: Sequence[Step], page: int) -> tuple[int, int]:
    """The memory that a task holds at most: (shared by all tasks of the job, its own)."""

    def pages(nbytes: int) -> int:
        return -(-nbytes // page) * page

    def making(buffer: Read | Derived) -> int:
        """What is held only while the buffer is made."""
        inputs = buffer.sources if isinstance(buffer, Derived) else ()
        return sum(pages(a.nbytes) + making(a) for a in inputs if isinstance(a, (Read, Derived)))

    written: set[Write] = set()
    windows: set[Window] = set()
    passing, named = 0, list(map(buffers_of, steps))
    for buffers in named:
        written.update(each for each in buffers if isinstance(each, Write))
        windows.update(each for each in buffers if isinstance(each, Window))
        reads = [each for each in buffers if isinstance(each, (Read, Derived))]
        held = sum(pages(each.nbytes) for each in reads)
        passing = max(passing, held + max(map(making, reads), default=0))
    shared = sum(map(pages, scratch_sizes(each for buffers in named for each in buffers).values()))
    own = sum(pages(each.nbytes) for each in written) + passing
    for frame in (window.frame for window in windows):
        size = pages(frame.room.nbytes) * (2 if frame.unsure else 1)  # as changed, and as it was
        shared, own = (shared + size, own) if frame.is_shared else (shared, own + size)
    return shared, max(own, page)


def fits(steps: Sequence[Step], traits: Traits, memory: int, page: int) -> bool:
    """Whether a device can hold a task that was cut for others."""
    frames = [each.frame for each in inputs(steps) if isinstance(each, Window)]
    is_dense = all(frame.room == frame.layout for frame in frames)
    longest = max([largest_buffer(steps), *(frame.layout.nbytes for frame in frames)])
    is_small = sum(footprint(steps, page)) <= memory and longest <= traits.largest_buffer
    return is_small and (is_dense or traits.shares_host_memory)


def inputs(
    steps: Sequence[Step], is_made: Callable[[Derived], bool] = lambda _: False
) -> dict[Read | Window, None]:
    """What the steps take from arrays, in order, less that for derived buffers that exist."""

    def sources(buffers: Iterable[Any]) -> Iterator[Read | Window]:
        for buffer in buffers:
            if isinstance(buffer, (Read, Window)):
                yield buffer
            elif isinstance(buffer, Derived) and not is_made(buffer):
                yield from sources(buffer.sources)

    return {each: None for step in steps for each in sources(buffers_of(step))}


def scratch_sizes(buffers: Iterable[Any]) -> dict[Hashable, int]:
    sizes: dict[Hashable, int] = {}
    for buffer in buffers:
        if type(buffer) is Scratch:
            sizes[buffer.name] = max(buffer.nbytes, sizes.get(buffer.name, 0))
    return sizes


@_remembered
def largest_buffer(steps: Sequence[Step]) -> int:
    def largest(buffer: Any) -> int:
        if isinstance(buffer, Derived):
            return max([buffer.nbytes, *map(largest, buffer.sources)])
        return 0 if isinstance(buffer, (Window, Known)) else int(buffer.nbytes)

    return max((largest(each) for step in steps for each in buffers_of(step)), default=0)
