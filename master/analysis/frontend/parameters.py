"""A kernel's parameters: what its driver says of them, completed from the master's own parse."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import numpy as np

from ...plan.images import ImageKind
from . import parser
from .syntax import CONSTANT, GLOBAL, LOCAL
from .tree import QUALIFIERS

_DTYPES = {
    **{"char": "i1", "short": "i2", "int": "i4", "long": "i8"},
    **{"uchar": "u1", "ushort": "u2", "uint": "u4", "ulong": "u8"},
    **{"half": "f2", "float": "f4", "double": "f8"},
}
_CLANG_NAMES = {"CHAR_S": "char", "CHAR_U": "char", "SCHAR": "char"}
_CLANG_NAMES |= {"LONGLONG": "long", "ULONGLONG": "ulong"}
_SPACES = {GLOBAL: "global", LOCAL: "local", CONSTANT: "constant"}
UNKNOWN_SPACE = ""
READ_ONLY = 0x11A0  # CL_KERNEL_ARG_ACCESS_READ_ONLY
_IMAGE = re.compile(r"\b(image[123]d(_array|_buffer)?(_msaa)?(_depth)?)_t$")


class ValueType(NamedTuple):
    """A scalar or vector type, or with no `scalar` anything else. `size` is 0 if unknown."""

    scalar: np.dtype[Any] | None = None
    lanes: int = 1
    size: int = 0
    offsets: tuple[int, ...] = ()  # of a struct's members

    @classmethod
    def named(cls, name: str) -> ValueType | None:
        match = re.fullmatch(r"([a-z]+)(2|3|4|8|16)?", name.replace("unsigned ", "u"))
        if not match or match[1] not in _DTYPES:
            return None
        scalar, lanes = np.dtype(_DTYPES[match[1]]), int(match[2] or 1)
        return cls(scalar, lanes, scalar.itemsize * (lanes + (lanes == 3)))


class Parameter(NamedTuple):
    """One parameter of a kernel."""

    name: str
    type_name: str
    # "global", "constant", "local", "image", "sampler", "private" for a value, or UNKNOWN_SPACE
    space: str
    is_const: bool
    value: ValueType = ValueType()  # of the pointee, for a pointer
    image: ImageKind | None = None  # for an image of a kind that is supported


def complete(
    index: int,
    described: tuple[str, str, str, bool],
    access: int,
    declaration: Any,
    has_layout: bool,
) -> Parameter:
    """Adds what clang's `declaration`, if any, says. Some drivers, as Mali's, describe nothing.

    `access` is OpenCL's number for the access qualifier, or 0. A struct's size is left unknown
    unless clang `has_layout` of the driver.
    """
    parameter = Parameter(*described)
    is_valid = declaration is not None and parser.is_valid(declaration)
    if not parameter.name:
        name = (declaration and declaration.spelling) or f"number {index + 1}"
        parameter = _declared(name, declaration) if is_valid else parameter._replace(name=name)
    spelling = declaration.type.get_canonical().spelling if is_valid else parameter.type_name
    if image := _IMAGE.search(spelling):
        is_const = access == READ_ONLY or "read_only" in spelling
        kind = ImageKind.__members__.get(image[1].upper())
        return parameter._replace(space="image", is_const=is_const, image=kind)
    if spelling.split()[-1:] == ["sampler_t"]:
        return parameter._replace(space="sampler")
    if not (value := ValueType.named(parameter.type_name.rstrip("* "))):
        value = _value_type(parameter, declaration) if is_valid else ValueType()
    return parameter._replace(
        value=value if has_layout or value.scalar is not None else ValueType()
    )


def _declared(name: str, declaration: Any) -> Parameter:
    type_name = QUALIFIERS.sub("", declaration.type.spelling).replace(" *", "*").strip()
    if not (pointee := _pointee(kind := declaration.type.get_canonical())):
        return Parameter(name, type_name, "private", False)
    holder = kind if kind.kind.name.endswith("ARRAY") else pointee  # of the qualifiers
    space = _SPACES.get(holder.get_address_space(), UNKNOWN_SPACE)
    return Parameter(name, type_name, space, space == "constant" or holder.is_const_qualified())


def _pointee(kind: Any) -> Any:
    if kind.kind.name.endswith("ARRAY"):
        return kind.element_type
    return kind.get_pointee() if kind.kind.name == "POINTER" else None


def _value_type(parameter: Parameter, declaration: Any) -> ValueType:
    kind = declaration.type.get_canonical()
    if parameter.space != "private" and not (kind := _pointee(kind)):
        return ValueType()
    lanes, size = 1, max(kind.get_size(), 0)
    if kind.kind.name == "RECORD":
        offsets = (field.get_field_offsetof() // 8 for field in kind.get_fields())
        return ValueType(size=size, offsets=tuple(offsets))
    if kind.kind.name == "EXTVECTOR":
        kind, lanes = kind.element_type, kind.element_count
    elif kind.kind.name == "ENUM":
        return ValueType(np.dtype(f"i{size}"), 1, size)
    name = _CLANG_NAMES.get(kind.kind.name, kind.kind.name.lower())
    if name not in _DTYPES:
        return ValueType(size=size)
    return ValueType(np.dtype(_DTYPES[name]), lanes, size)
