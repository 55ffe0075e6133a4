"""How a driver lays out the data that a kernel shares, so that devices can be compared."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from .syntax import CAST, CONSTANT, UNEXPOSED, AstNode, Type

_MEASURES = "CXX_UNARY_EXPR", UNEXPOSED  # sizeof and alignof; offsetof


class Layouts(NamedTuple):
    """How one driver lays out the types that a kernel shares."""

    rules: Hashable = None  # equal for drivers that lay out every type alike
    types: Mapping[str, frozenset[Hashable]] | None = None  # None if they are not all known

    def disagreement(self, other: Layouts) -> str | None:
        """Names a type that the two drivers may lay out differently, if there is one."""
        if self.types is None or other.types is None:
            return None if self.rules == other.rules else "the kernel's structs"
        ours, theirs = self.types, other.types
        return next((name for name in ours if theirs.get(name, ours[name]) != ours[name]), None)


def shared_types(kernel: AstNode, functions: Iterable[AstNode]) -> dict[str, frozenset[Hashable]]:
    """Finds, by name, the layout of each type that another device or the host may see."""
    kinds = [each.type.pointee or each.type for each in kernel.parameters]
    found: dict[str, set[Hashable]] = {}
    for node in (node for function in functions for node in function.walk()):
        kind = node.type.pointee or node.type
        if kind.is_union or kind.may_be_global or kind.space == CONSTANT:
            kinds.append(kind)
        if node.kind in (CAST, "CSTYLE_CAST_EXPR") and node.operands:
            pointees = node.type.pointee, node.operands[-1].type.pointee
            if not (all(pointees) and pointees[0].is_like(pointees[1])):
                kinds += filter(None, pointees)  # their bytes are read as something else
        if node.kind in _MEASURES and node.type.is_integer:
            found.setdefault(f"the type that is measured at {node.place}", set()).add(node.constant)
    for kind in dict.fromkeys(kinds):
        found.setdefault(kind.name, set()).add(_layout(kind))
    return {name: frozenset(layouts) for name, layouts in found.items()}


def _layout(kind: Type) -> Hashable:
    if kind.count:
        return kind.count, _layout(kind.element)
    return kind.size, *((offset, _layout(member)) for _, offset, member in kind.fields)
