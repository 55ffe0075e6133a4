"""Lists what a source declares at file scope, so that it can be linked with others."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from . import parser
from .directives import without_comments
from .libclang import kind_of, printed

_TAGS = "STRUCT_DECL", "UNION_DECL", "ENUM_DECL"
_LINKED = "FUNCTION_DECL", "VAR_DECL"
_NAMED = (*_TAGS, *_LINKED, "TYPEDEF_DECL", "ENUM_CONSTANT_DECL")
_PLACE = re.compile(r"\((?:unnamed|anonymous)[^()]*\)")  # clang's name for a type that has none


class Name(NamedTuple):
    """A name at file scope. The tags of structs, unions and enums are apart from all others."""

    spelling: str
    is_tag: bool = False


@dataclass(eq=False)
class Declaration:
    """Declarations that share text, as `typedef struct {...} T` and those of one macro call do."""

    start: int  # in bytes
    stop: int
    text: str = ""  # with its macros expanded
    private: set[Name] = field(default_factory=set)  # what it defines for its own source alone
    uses: set[Name] = field(default_factory=set)


@dataclass
class FileScope:
    """What one source declares."""

    declarations: list[Declaration] = field(default_factory=list)
    exported: set[str] = field(default_factory=set)  # functions and variables that it defines
    imported: dict[str, bool] = field(default_factory=dict)  # others, and whether each is data
    inline: set[str] = field(default_factory=set)  # private, but others may call them too
    members: dict[int, str] = field(default_factory=dict)  # of structs, by where they are declared


def file_scope(text: str, options: Sequence[str], macros: Mapping[str, str | None]) -> FileScope:
    """Reads a source with these `macros` set or unset. What clang cannot parse is left out."""
    defined = ((name, value) for name, value in macros.items() if value is not None)
    unit = parser.parse(text, options, epilogue=parser.redefining(macros, defined))
    scope = FileScope()
    for cursor in filter(parser.is_in_program, unit.cursor.get_children() if unit else ()):
        found = Declaration(cursor.extent.start.offset, cursor.extent.end.offset)
        while scope.declarations and _overlap(earlier := scope.declarations[-1], found):
            scope.declarations.pop()
            found = Declaration(
                *(min(found.start, earlier.start), max(found.stop, earlier.stop)),
                *(earlier.text + found.text, earlier.private | found.private),
                earlier.uses | found.uses,
            )
        found.text += _PLACE.sub("", printed(cursor, is_whole=True))
        _read(cursor, found, scope)
        scope.declarations.append(found)
    private = {name.spelling for each in scope.declarations for name in each.private}
    for name in private | scope.exported:
        scope.imported.pop(name, None)
    return scope


def _overlap(earlier: Declaration, later: Declaration) -> bool:
    return later.start < earlier.stop or later.start <= earlier.start


def _read(root: Any, declaration: Declaration, scope: FileScope) -> None:
    """Notes the names that one cursor defines and uses."""
    for cursor in _walk(root):
        kind = kind_of(cursor)
        if kind == "FIELD_DECL":
            scope.members[cursor.location.offset] = cursor.spelling
        elif kind in ("TYPE_REF", "DECL_REF_EXPR"):
            if (target := cursor.referenced) is not None and _is_at_file_scope(target):
                declaration.uses.add(_name(target))
        elif _is_at_file_scope(cursor) and cursor.spelling.isidentifier():
            if not cursor.is_definition():
                if kind in _LINKED:
                    scope.imported[cursor.spelling] = kind == "VAR_DECL"
            elif kind not in _LINKED or cursor.linkage.name == "INTERNAL":
                declaration.private.add(_name(cursor))
            elif re.search(r"\binline\b", without_comments(printed(cursor, is_whole=False))):
                declaration.private.add(_name(cursor))
                scope.inline.add(cursor.spelling)
            else:
                scope.exported.add(cursor.spelling)


def _walk(root: Any) -> Iterator[Any]:
    pending = [root]
    while pending:
        yield (cursor := pending.pop())
        pending += cursor.get_children()


def _is_at_file_scope(cursor: Any) -> bool:
    if kind_of(cursor) not in _NAMED:
        return False
    outer = cursor.semantic_parent
    while outer is not None and kind_of(outer) in _TAGS:
        outer = outer.semantic_parent
    return outer is None or kind_of(outer) != "FUNCTION_DECL"


def _name(cursor: Any) -> Name:
    return Name(cursor.spelling, kind_of(cursor) in _TAGS)
