"""Finds the variables and calls of a kernel that can bear on an address, from the code alone.

It starts from each use of a pointer into a buffer, and follows values and conditions backwards.
The tracer skips code that bears on none, and takes whatever that changes to be unknown. So a
mistake here can widen a footprint, but never narrow one.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from ..frontend.images import IMAGE_ACCESS
from ..frontend.syntax import CONSTANT, GENERIC, GLOBAL, LOCAL, LOOPS, AstNode, Type
from ..frontend.tree import Tree
from ..frontend.walk import walk_of
from .values import is_followed

_CHOICES = "IF_STMT", "SWITCH_STMT", "CONDITIONAL_OPERATOR"
_TESTS = "<", "<=", ">", ">=", "==", "!=", "&&", "||", "!"


class _Entered(NamedTuple):
    """Stands for whether a work-item gets into this branch, loop or function."""

    code: AstNode


class _Result(NamedTuple):
    function: AstNode
    is_result: bool = True  # or it would be equal to a _Entered


class Relevance:
    """A graph of what depends on what. A variable stands in it as its declaration's number."""

    def __init__(self, tree: Tree, kernel: AstNode, with_reals: bool) -> None:
        self._tree, self._with_reals = tree, with_reals
        self._needs: dict[Hashable, list[Hashable]] = {}
        self._needed: set[Hashable] = set()
        pending: list[Hashable] = []
        for function in walk_of(tree, kernel).functions:
            for node in function.walk():
                self._note(node, function)
                pending += _addressing(node)
        while pending:
            if (item := pending.pop()) not in self._needed:
                self._needed.add(item)
                pending += self._needs.get(item, ())
                if isinstance(item, AstNode):
                    pending += self._sources(item)

    def __contains__(self, item: AstNode | int) -> bool:
        """Whether a variable, or the value of an expression, can bear on an address."""
        return item in self._needed and (isinstance(item, int) or self._is_followed(item))

    @property
    def rounds_reals(self) -> bool:
        """Whether a floating-point value becomes an integer on its way, other than by a test."""
        return any(
            isinstance(node, AstNode)
            and node.type.is_integer
            and node.op not in _TESTS
            and any(each.type.kind == "float" for each in node.operands)
            for node in self._needed
        )

    def hazard_in(self, code: AstNode) -> str | None:
        """Says why this code, or what it calls, may let work-groups see each other's work."""
        return walk_of(self._tree, code).why_whole

    def _note(self, node: AstNode, function: AstNode) -> None:
        """Adds the edges that a declaration, an assignment, a call, a jump or a branch makes."""
        kind, operands = node.kind, node.operands
        if kind == "VAR_DECL" and operands:
            self._flow(node.declaration, node.type, operands[0], node)
        elif node.assigns:
            for variable in _variables(operands[0]):
                self._needs.setdefault(variable, []).append(operands[0])
                self._flow(variable, operands[0].type, operands[-1], node)
        elif kind == "CALL_EXPR" and (callee := self._callee(node)):
            self._needs.setdefault(_Entered(callee), []).append(_around(node))
            for parameter, argument in zip(callee.parameters, operands[1:]):
                self._flow(parameter.declaration, parameter.type, argument, node)
        elif kind in ("RETURN_STMT", "GOTO_STMT"):
            self._needs.setdefault(_Entered(function), []).append(_around(node))
            if kind == "RETURN_STMT" and operands:
                self._flow(_Result(function), operands[0].type, operands[0], node)
        elif kind in ("BREAK_STMT", "CONTINUE_STMT"):
            targets = (*LOOPS, "SWITCH_STMT") if kind == "BREAK_STMT" else LOOPS
            left = node
            while left.parent and left.kind not in targets:
                left = left.parent
            self._needs.setdefault(_Entered(left), []).append(_around(node))
        elif _is_branching(node):
            self._needs.setdefault(_Entered(node), []).extend([*_tests(node), _around(node)])

    def _flow(self, target: Hashable, kind: Type, value: AstNode, place: AstNode) -> None:
        self._needs.setdefault(target, []).extend([value, _around(place)])
        if _holds_private_pointer(kind):  # what is stored through it changes those variables
            for node in value.walk():
                callee = node.kind == "CALL_EXPR" and self._callee(node)
                if callee or node.kind == "DECL_REF_EXPR":
                    source = _Result(callee) if callee else node.declaration
                    self._needs.setdefault(source, []).append(target)

    def _sources(self, node: AstNode) -> list[Hashable]:
        """Lists what an expression's value is made from."""
        if not self._is_followed(node):
            return []
        if node.kind == "DECL_REF_EXPR":
            return [node.declaration]
        if node.kind == "CALL_EXPR" and (callee := self._callee(node)):
            return [_Result(callee)]
        return [*node.operands]

    def _is_followed(self, node: AstNode) -> bool:
        return (
            "_STMT" in node.kind or not node.type.size or is_followed(node.type, self._with_reals)
        )

    def _callee(self, call: AstNode) -> AstNode | None:
        named = call.callee
        return self._tree.definition(named.referent) if named else None


relevance_of = functools.lru_cache(maxsize=64)(Relevance)


def _addressing(node: AstNode) -> list[Hashable]:
    """Lists what decides where and whether this node reaches a buffer, if it may."""
    pointee = node.type.pointee
    if not (pointee and pointee.space in (GLOBAL, CONSTANT, GENERIC) and node.parent):
        return []
    outer = node.parent
    indices = outer.operands if outer.kind == "ARRAY_SUBSCRIPT_EXPR" else []
    if outer.kind == "CALL_EXPR" and outer.name.startswith(("vload", "vstore", "async_")):
        indices = outer.operands[-2:] if outer.name.startswith("v") else outer.operands
    if outer.kind == "CALL_EXPR" and (access := IMAGE_ACCESS.fullmatch(outer.name)):
        indices = outer.operands[:-1] if access[1] == "write" else outer.operands
    return [node, *indices, _around(node)]


def _variables(node: AstNode) -> Iterator[int]:
    """Yields the variables that a store to this place may change, or that point to it."""
    if node.type.space in (GLOBAL, LOCAL):
        return
    if node.kind == "DECL_REF_EXPR":
        yield node.declaration
    for each in node.operands:
        if not each.type.is_integer or node.kind == "PAREN_EXPR":  # an index is only read
            yield from _variables(each)


def _holds_private_pointer(kind: Type) -> bool:
    if kind.pointee and kind.pointee.space in (GLOBAL, CONSTANT, LOCAL):
        return False
    return bool(kind.pointee) or any(_holds_private_pointer(each) for *_, each in kind.fields)


def _is_branching(node: AstNode) -> bool:
    return node.kind in LOOPS or node.kind in _CHOICES or node.op in ("&&", "||")


def _tests(node: AstNode) -> list[AstNode]:
    """Lists the operands that decide whether the others run."""
    if node.kind == "FOR_STMT":  # its start and step count too, as they cannot always be told apart
        return [each for each in node.operands[:-1] if each.kind != "DECL_STMT"]
    return [node.operands[-1 if node.kind == "DO_STMT" else 0]]


def _around(node: AstNode) -> _Entered:
    """Finds the innermost branch, loop or function that a node is in."""
    node = node.parent
    while node.parent and not _is_branching(node):
        node = node.parent
    return _Entered(node)
