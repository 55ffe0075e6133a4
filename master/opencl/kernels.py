"""Answers OpenCL's queries about a kernel, for the cluster as one device."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ..analysis.compiled import Compiled
from ..analysis.frontend.parameters import UNKNOWN_SPACE, Parameter
from ..ops.user.program import Executable
from .device import VirtualDevice
from .protocol import ArgumentKind, PrivateName, as_text, as_uint, as_ulong, pack_table

_FUNCTION_NAME, _NUM_ARGS, _ATTRIBUTES = 0x1190, 0x1191, 0x1195
_ADDRESS_QUALIFIER, _ACCESS_QUALIFIER, _TYPE_NAME, _TYPE_QUALIFIER, _NAME = range(0x1196, 0x119B)
_GROUP_SIZE, _REQUIRED_GROUP, _LOCAL_MEMORY, _GROUP_MULTIPLE, _PRIVATE_MEMORY = range(
    0x11B0, 0x11B5
)
_ADDRESS_QUALIFIERS = {"global": 0x119B, "local": 0x119C, "constant": 0x119D, "private": 0x119E}
_READ_ONLY, _ACCESS_NONE = 0x11A0, 0x11A3
_IMAGE = re.compile(r"\bimage[123]d\w*_t$")


def kernel_table(executable: Executable, name: str, number: int, device: VirtualDevice) -> bytes:
    """Packs the table that answers MSG_KERNEL."""
    parameters, views = executable.kernel(name).parameters, executable.views(name)
    first, limits = views[0], [view.group_limit for view in views]
    group_size = min(*limits, device.max_work_group_size)
    # Some drivers run larger work-groups than they report, if the kernel asks for them.
    x, y, z = first.required_group
    largest = max(*limits, x * y * z)
    entries = {
        PrivateName.KERNEL_NUMBER: as_ulong(number),
        PrivateName.KERNEL_LARGEST_GROUP: as_ulong(largest),
        _FUNCTION_NAME: as_text(name),
        _NUM_ARGS: as_uint(len(parameters)),
        _ATTRIBUTES: as_text(first.details.attributes),
        _GROUP_SIZE: as_ulong(group_size),
        _REQUIRED_GROUP: as_ulong(*first.required_group),
        _LOCAL_MEMORY: as_ulong(max(view.local_bytes for view in views)),
        _GROUP_MULTIPLE: as_ulong(min(group_size, max(v.details.group_multiple for v in views))),
        _PRIVATE_MEMORY: as_ulong(max(view.details.private_bytes for view in views)),
    }
    listed = [(query, 0, value) for query, value in entries.items()]
    for index, parameter in enumerate(parameters):
        listed += ((query, index, value) for query, value in _argument(parameter, index, first))
    return pack_table(listed)


def _argument(parameter: Parameter, index: int, view: Compiled) -> Iterator[tuple[int, bytes]]:
    qualifiers, access = view.details.qualifiers[index]
    kind = _kind(parameter, access)
    yield PrivateName.ARGUMENT_KIND, as_ulong(kind)
    yield PrivateName.ARGUMENT_SIZE, as_ulong(parameter.value.size * (kind is ArgumentKind.VALUE))
    if kind is not ArgumentKind.UNKNOWN:
        is_image = kind is ArgumentKind.IMAGE
        yield _NAME, as_text(parameter.name)
        yield _TYPE_NAME, as_text(parameter.type_name)
        yield _TYPE_QUALIFIER, as_ulong(qualifiers | parameter.is_const)
        yield _ACCESS_QUALIFIER, as_uint(access or (_READ_ONLY if is_image else _ACCESS_NONE))
        space = "global" if is_image else parameter.space
        yield _ADDRESS_QUALIFIER, as_uint(_ADDRESS_QUALIFIERS[space])


def _kind(parameter: Parameter, access: int) -> ArgumentKind:
    if _IMAGE.search(parameter.type_name) or access not in (0, _ACCESS_NONE):
        return ArgumentKind.IMAGE
    if parameter.type_name == "sampler_t":
        return ArgumentKind.SAMPLER
    others = {
        UNKNOWN_SPACE: ArgumentKind.UNKNOWN,
        "private": ArgumentKind.VALUE,
        "local": ArgumentKind.LOCAL,
    }
    return others.get(parameter.space, ArgumentKind.BUFFER)
