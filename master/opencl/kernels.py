"""Answers OpenCL's queries about a kernel, for the cluster as one device."""

from __future__ import annotations

import re

from node.printed import may_print

from ..analysis.compiled import Compiled
from ..analysis.frontend.parameters import UNKNOWN_SPACE, Parameter
from ..ops.user.program import Executable
from .device import VirtualDevice
from .linking import users_names
from .protocol import ArgumentKind, PrivateName, as_text, as_uint, as_ulong, pack_table

_FUNCTION_NAME, _NUM_ARGS, _ATTRIBUTES = 0x1190, 0x1191, 0x1195
_ADDRESS_QUALIFIER, _ACCESS_QUALIFIER, _TYPE_NAME, _TYPE_QUALIFIER, _NAME = range(0x1196, 0x119B)
_GROUP_SIZE, _REQUIRED_GROUP, _LOCAL_MEMORY, _GROUP_MULTIPLE, _PRIVATE_MEMORY = range(
    0x11B0, 0x11B5
)
_ADDRESS_QUALIFIERS = {"global": 0x119B, "local": 0x119C, "constant": 0x119D, "private": 0x119E}
_ADDRESS_QUALIFIERS["sampler"] = _ADDRESS_QUALIFIERS["private"]
_READ_ONLY, _WRITE_ONLY, _READ_WRITE, _ACCESS_NONE = range(0x11A0, 0x11A4)


def kernel_table(
    executable: Executable, name: str, device: VirtualDevice, has_argument_info: bool
) -> bytes:
    """Packs the table that answers MSG_KERNEL."""
    parameters, views = executable.kernel(name).parameters, executable.views(name)
    source, first, limits = executable.source, views[0], [view.group_limit for view in views]
    group_size = min(*limits, device.max_work_group_size)
    # Some drivers run larger work-groups than they report, if the kernel asks for them.
    x, y, z = first.required_group
    largest = max(*limits, x * y * z)
    entries: dict[int, bytes] = {
        PrivateName.KERNEL_NUMBER: as_ulong(executable.names.index(name)),
        PrivateName.KERNEL_LARGEST_GROUP: as_ulong(largest),
        PrivateName.KERNEL_MAY_PRINT: as_ulong(may_print(source.text, source.options)),
        _FUNCTION_NAME: as_text(name),
        _NUM_ARGS: as_uint(len(parameters)),
        _ATTRIBUTES: as_text(_attributes(first)),
        _GROUP_SIZE: as_ulong(group_size),
        _REQUIRED_GROUP: as_ulong(*first.required_group),
        _LOCAL_MEMORY: as_ulong(max(view.local_bytes for view in views)),
        _GROUP_MULTIPLE: as_ulong(min(group_size, max(v.details.group_multiple for v in views))),
        _PRIVATE_MEMORY: as_ulong(max(view.details.private_bytes for view in views)),
    }
    listed = [(query, 0, value) for query, value in entries.items()]
    for index, parameter in enumerate(parameters):
        qualifiers, access = first.details.qualifiers[index]
        kind = _kind(parameter, access)
        size = parameter.value.size if kind is ArgumentKind.VALUE else 0
        entries = {PrivateName.ARGUMENT_KIND: as_ulong(kind)}
        entries[PrivateName.ARGUMENT_SIZE] = as_ulong(size)
        if kind is ArgumentKind.IMAGE:
            access = access or _declared_access(parameter)
            entries[PrivateName.ARGUMENT_IMAGE] = as_ulong(parameter.image or 0)
            entries[PrivateName.ARGUMENT_ACCESS] = as_ulong(access)
        if has_argument_info and kind is not ArgumentKind.UNKNOWN:
            entries.update(_argument_info(parameter, kind, qualifiers, access))
        listed += ((query, index, value) for query, value in entries.items())
    return pack_table(listed)


def _attributes(kernel: Compiled) -> str:
    """Gives them bare, as the specification asks. PoCL wraps each, and some drivers give none."""
    text = re.sub(r"\s+(?=[(),])|(?<=[(,])\s+", "", kernel.details.attributes)
    text = re.sub(r"__attribute__\(\((\w+(?:\([^()]*\))?)\)\)", r"\1", text)
    if kernel.required_group[0] and "reqd_work_group_size" not in text:
        text += f" reqd_work_group_size({','.join(map(str, kernel.required_group))})"
    return text.strip()


def _declared_access(image: Parameter) -> int:
    if image.is_const:
        return _READ_ONLY
    return _READ_WRITE if "read_write" in image.type_name else _WRITE_ONLY


def _argument_info(
    parameter: Parameter, kind: ArgumentKind, qualifiers: int, access: int
) -> dict[int, bytes]:
    """`qualifiers` and `access` are 0 if the nodes' driver does not tell."""
    space, type_name = parameter.space, users_names(parameter.type_name)
    if kind is ArgumentKind.IMAGE:
        space, type_name = "global", type_name.rpartition(" ")[2]
    else:
        qualifiers |= parameter.is_const
    return {
        _NAME: as_text(users_names(parameter.name)),
        _TYPE_NAME: as_text(type_name.replace("unsigned ", "u")),
        _TYPE_QUALIFIER: as_ulong(qualifiers),
        _ACCESS_QUALIFIER: as_uint(access or _ACCESS_NONE),
        _ADDRESS_QUALIFIER: as_uint(_ADDRESS_QUALIFIERS[space]),
    }


def _kind(parameter: Parameter, access: int) -> ArgumentKind:
    if access not in (0, _ACCESS_NONE):
        return ArgumentKind.IMAGE
    others = {
        "image": ArgumentKind.IMAGE,
        "sampler": ArgumentKind.SAMPLER,
        UNKNOWN_SPACE: ArgumentKind.UNKNOWN,
        "private": ArgumentKind.VALUE,
        "local": ArgumentKind.LOCAL,
    }
    return others.get(parameter.space, ArgumentKind.BUFFER)
