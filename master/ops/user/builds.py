"""What one device's compiler makes of a program."""

from __future__ import annotations

from typing import NamedTuple

from ...errors import BuildError
from ...plan.ndrange import Sizes
from ...plan.tasks import Source
from ...runtime.device import RemoteDevice
from .branches import PROBE_KERNEL, probe
from .source import with_users_lines

# PoCL renames its built-ins with macros, which also catch a user's `step`, `length` or `dot`.
_POCL_PREFIX = "_cl_"


class Compiled(NamedTuple):
    """A kernel, as a driver describes it."""

    name: str
    driver_name: str
    parameters: tuple[tuple[str, str, str, bool], ...]  # name, type, address space, const
    group_limit: int
    required_group: Sizes  # or zeros
    local_bytes: int
    branches: str | None  # the answer to `probe`; None if the driver gave none
    address_bits: int = 64

    @property
    def reading(self) -> tuple[str | None, int]:
        """Equal for drivers to which the source means the same."""
        return self.branches, self.address_bits


async def build(device: RemoteDevice, source: Source) -> dict[str, Compiled]:
    try:
        described = await device.build(source)
    except BuildError as error:
        raise BuildError(with_users_lines(str(error), source.text)) from None
    branches = await _branches(device, source)
    kernels = (
        Compiled(
            name.removeprefix(_POCL_PREFIX),
            name,
            tuple((each.removeprefix(_POCL_PREFIX), *rest) for each, *rest in parameters),
            group_limit,
            tuple(required_group),
            local_bytes,
            branches,
            device.traits.address_bits,
        )
        for name, (parameters, group_limit, required_group, local_bytes) in described.items()
    )
    return {kernel.name: kernel for kernel in kernels}


async def _branches(device: RemoteDevice, source: Source) -> str | None:
    if not (question := probe(source)):
        return ""
    try:
        parameters, *_ = (await device.build(question))[PROBE_KERNEL]
    except BuildError:
        return None
    return str(parameters[0][0])
