"""The plain data that operations hand to the runtime: launches, and the buffers they name."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Union

from .hardware import Traits
from .regions import Region


@dataclass(frozen=True)
class Source:
    """An OpenCL program. A node runs no binary of it that fails `check`."""

    text: str = field(repr=False)
    options: str = ""
    check: Callable[[], Sequence[Launch]] | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Read:
    """The bytes of `region` of `array`, packed in order."""

    array: Any
    region: Region

    @property
    def nbytes(self) -> int:
        return self.region.nbytes


@dataclass(frozen=True)
class Write:
    """The next version of `region` of `array`, packed in order.

    It starts with the present contents if `keep`; otherwise the task must write all of it.
    """

    array: Any
    region: Region
    keep: bool = False

    @property
    def nbytes(self) -> int:
        return self.region.nbytes


@dataclass(frozen=True)
class Merge:
    """A device's own copy of `region`, shared by all its tasks in the job.

    The elements, of `unit` bytes, that each device changed are merged at the end.
    """

    array: Any
    region: Region
    unit: int

    @property
    def nbytes(self) -> int:
        return self.region.nbytes


@dataclass(frozen=True)
class Derived:
    """A buffer that `launch` fills through its `OUTPUT` argument, such as packed panels.

    Equal values are one buffer, so a device makes it once for all the tasks of a job.
    """

    nbytes: int
    launch: Launch


@dataclass(frozen=True, eq=False)
class Known:
    """A buffer of a known-answer check: its contents, and what they must become."""

    before: bytes
    after: bytes | None = None

    @property
    def nbytes(self) -> int:
        return len(self.before)


@dataclass(frozen=True)
class Local:
    """A `local` pointer argument."""

    nbytes: int


class Output:
    """Stands for a `Derived` buffer in the launch that fills it."""


OUTPUT = Output()

Buffer = Union[Read, Write, Merge, Derived, Known]
Argument = Union[Buffer, Local, Output, bytes, None]  # bytes: by value; None: a null pointer


class Launch(NamedTuple):
    source: Source
    kernel: str
    global_size: tuple[int, ...]
    local_size: tuple[int, ...]
    arguments: tuple[Argument, ...]
    global_offset: tuple[int, ...] | None = None


Step = Sequence[Launch]


class Task(NamedTuple):
    """The unit of dispatch and of retry.

    Its steps run in order on one device. What a step reads needs room only during that step;
    what it writes stays until the task ends.
    """

    work: float
    steps: Callable[[Traits], Sequence[Step]]


def footprint(steps: Sequence[Step], page: int) -> tuple[int, int]:
    """The memory that a task holds at most: (shared by all tasks of the job, its own)."""

    def size(buffer: Buffer) -> int:
        inputs = buffer.launch.arguments if isinstance(buffer, Derived) else ()
        needed = sum(size(each) for each in inputs if isinstance(each, (Read, Derived)))
        return needed + -(-buffer.nbytes // page) * page

    lasting: dict[Write | Merge, int] = {}
    passing = 0
    for step in steps:
        buffers = {argument for launch in step for argument in launch.arguments}
        lasting.update((each, size(each)) for each in buffers if isinstance(each, (Write, Merge)))
        reads = (size(each) for each in buffers if isinstance(each, (Read, Derived)))
        passing = max(passing, sum(reads))
    merged = sum(nbytes for buffer, nbytes in lasting.items() if isinstance(buffer, Merge))
    # A merged buffer is held twice: as changed, and as it was.
    return 2 * merged, max(sum(lasting.values()) - merged + passing, page)


def largest_buffer(steps: Sequence[Step]) -> int:
    largest = 0
    for argument in (each for step in steps for launch in step for each in launch.arguments):
        if isinstance(argument, (Read, Write, Merge, Derived)):
            largest = max(largest, argument.nbytes)
        if isinstance(argument, Derived):
            largest = max(largest, largest_buffer([[argument.launch]]))
    return largest
