"""A kernel as one driver describes it."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..plan.ndrange import Sizes
from .frontend.dialect import Dialect


class Details(NamedTuple):
    """What else a driver says of a kernel. Only OpenCL's queries need it."""

    private_bytes: int = 0
    group_multiple: int = 1
    attributes: str = ""
    # OpenCL's numbers for each parameter's type qualifiers and access qualifier, or zeros.
    qualifiers: tuple[tuple[int, int], ...] = ()


class Compiled(NamedTuple):
    """A kernel, as a driver describes it."""

    name: str
    driver_name: str
    # Name, type, address space and const. The texts are empty if the driver does not tell.
    parameters: tuple[tuple[str, str, str, bool], ...]
    group_limit: int
    required_group: Sizes  # or zeros
    local_bytes: int
    branches: str | None  # those of `#if` that it takes; None if that is not established
    address_bits: int = 64
    dialect: Dialect | None = None  # None if the source uses nothing that drivers choose
    compiler: tuple[str, ...] = ()  # the device's model and driver
    is_understood: bool = True  # the probes have established how it reads the source
    details: Details = Details()

    @property
    def reading(self) -> tuple[Any, ...]:
        """A key that is equal for drivers to which the source means the same."""
        compiler = () if self.is_understood else self.compiler
        return self.branches, self.dialect or self.address_bits, *compiler

    @property
    def has_standard_layout(self) -> bool:
        return not self.dialect or self.dialect.aligns_by_size
