"""Images and samplers, as plain data. Their numbers are OpenCL's."""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

ADDRESSING_MODES = "none", "clamp_to_edge", "clamp", "repeat", "mirrored_repeat"
FILTERS = "nearest", "linear"
FIRST_ADDRESSING_MODE, FIRST_FILTER = 0x1130, 0x1140

# By the number of a kind: the orders and channel types that can be read, and that can be written.
Formats = Mapping[int, Sequence[Sequence[tuple[int, int]]]]


class ImageKind(enum.IntEnum):
    """With `_t`, each name in lower case is a type of OpenCL C."""

    IMAGE2D = 0x10F1
    IMAGE3D = 0x10F2
    IMAGE2D_ARRAY = 0x10F3
    IMAGE1D = 0x10F4
    IMAGE1D_ARRAY = 0x10F5
    IMAGE1D_BUFFER = 0x10F6

    @property
    def is_array(self) -> bool:
        return self.name.endswith("ARRAY")

    @property
    def limits(self) -> tuple[str, ...]:
        """Names the device query that limits each axis."""
        if self is ImageKind.IMAGE1D_BUFFER:
            return ("image_max_buffer_size",)
        prefix = "image3d" if self is ImageKind.IMAGE3D else "image2d"
        sides = ("width", "height", "depth")[: int(self.name[5])]
        return *(f"{prefix}_max_{side}" for side in sides), *[
            "image_max_array_size"
        ] * self.is_array


class ImageShape(NamedTuple):
    """How some bytes are an image. Pixels are packed, with no gap between rows or slices."""

    kind: ImageKind
    order: int
    channel_type: int
    size: tuple[int, ...]  # in pixels: the width first, and an array's number of layers last
    pixel_bytes: int

    @property
    def sides(self) -> tuple[int, ...]:
        """The size without an array's number of layers."""
        return self.size[: len(self.size) - self.kind.is_array]

    @property
    def nbytes(self) -> int:
        return self.pixel_bytes * math.prod(self.size)

    def obstacle(
        self, queries: Mapping[str, int], formats: Formats, is_written: bool
    ) -> str | None:
        """Says why a device with these answers cannot give a kernel the image, if it cannot."""
        if not formats:
            return "it does not support images"
        type_name = f"{self.kind.name.lower()}_t"
        if (self.order, self.channel_type) not in formats[self.kind][is_written]:
            return (
                f"it cannot {'write' if is_written else 'read'} an {type_name} of channel order "
                f"{self.order:#X} and channel type {self.channel_type:#X}".replace("0X", "0x")
            )
        most = tuple(queries[name] for name in self.kind.limits)
        if any(side > limit for side, limit in zip(self.size, most)):
            return f"an {type_name} of {self.size} pixels is past its limit of {most}"
        return None


@dataclass(frozen=True)
class Sampler:
    """How a kernel reads an image, for its `sampler_t` parameters."""

    normalized: bool = False  # coordinates run from 0 to 1, and do not count pixels
    addressing: str = "clamp_to_edge"
    filter: str = "nearest"

    def __post_init__(self) -> None:
        for name, choices in ("addressing", ADDRESSING_MODES), ("filter", FILTERS):
            if (given := getattr(self, name)) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}, not {given!r:.80}")
        if self.normalized not in (False, True):
            raise TypeError(f"normalized must be True or False, not {self.normalized!r:.80}")
        if "repeat" in self.addressing and not self.normalized:
            raise ValueError(f"addressing={self.addressing!r} needs normalized=True")

    @classmethod
    def of_numbers(cls, normalized: int, addressing: int, filter: int) -> Sampler:
        """Takes the arguments of `clCreateSampler`."""
        mode = ADDRESSING_MODES[addressing - FIRST_ADDRESSING_MODE]
        return cls(bool(normalized), mode, FILTERS[filter - FIRST_FILTER])

    @property
    def numbers(self) -> tuple[bool, int, int]:
        """The arguments of `clCreateSampler`."""
        mode = FIRST_ADDRESSING_MODE + ADDRESSING_MODES.index(self.addressing)
        return bool(self.normalized), mode, FIRST_FILTER + FILTERS.index(self.filter)
