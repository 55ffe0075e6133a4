"""Records that describe nodes and devices."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field

from .images import Formats


@dataclass(frozen=True)
class Node:
    """A service that the master is connected to."""

    name: str
    address: str
    memory: int


@dataclass(frozen=True)
class Device:
    """An OpenCL device, as users see it. `node` is its node's name."""

    name: str
    node: str
    platform: str
    type: str
    memory: int
    max_work_group_size: int
    preferred_vector_width: int
    model: str
    driver: str


@dataclass(frozen=True)
class Traits:
    """What a driver says of a device. Devices with equal traits behave alike."""

    platform: str
    model: str
    driver: str
    type: str  # "cpu", "gpu" or "accelerator"
    compute_units: int
    clock_mhz: int
    global_memory: int
    local_memory: int
    largest_buffer: int
    max_work_group_size: int
    max_work_item_sizes: tuple[int, ...]
    preferred_vector_width: int  # of float
    address_bits: int
    extensions: tuple[str, ...]
    shares_host_memory: bool
    native_vector_width: int = 1  # of float
    defect: str | None = None  # what its driver cannot compile, and the remedy
    is_embedded: bool = False  # it has OpenCL's embedded profile, and not the full one
    queries: dict[str, int] = field(default_factory=dict, hash=False)  # see `node.queries`
    image_formats: Formats = field(default_factory=dict, hash=False, repr=False)

    @property
    def has_double(self) -> bool:
        return "cl_khr_fp64" in self.extensions

    @property
    def arithmetic(self) -> tuple[str, str, str]:
        """Equal for devices that round alike."""
        return self.platform, self.model, self.driver

    @property
    def vector_width(self) -> int:
        """Floats in a register. Intel's runtime prefers 1, since it vectorises by itself."""
        return max(self.preferred_vector_width, self.native_vector_width)

    @property
    def nominal_speed(self) -> float:
        """Rough lane-cycles a second, to rank devices until they are measured."""
        lanes = max(self.vector_width, 16 if self.type == "gpu" else 1)
        return max(self.compute_units, 1) * max(self.clock_mhz, 100) * 1e6 * lanes


def has_long(is_embedded: bool, extensions: Container[str]) -> bool:
    """Whether a device has 64-bit integers, which only the embedded profile may leave out."""
    return not is_embedded or "cles_khr_int64" in extensions
