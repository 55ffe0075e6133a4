"""Analyses a program as each driver reads it. Of whatever is not proven, the worst is assumed."""

from __future__ import annotations

import functools
import math
import re
import shlex
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from ..plan.ndrange import NDRange
from ..plan.preamble import CARRIER_FUNCTIONS, RANGE_FUNCTIONS, with_own_range_functions
from ..plan.tasks import Source
from . import spreading
from .compiled import Compiled
from .frontend import parser
from .frontend.branches import keep_taken
from .frontend.dialect import doubts
from .frontend.directives import vocabulary
from .frontend.grid_stride import StridedLoop, strided_loops
from .frontend.images import SAMPLER_CONSTANTS, pixel_types, samplers_by_number
from .frontend.layouts import Layouts, shared_types
from .frontend.lengths import Length, length_of
from .frontend.libclang import kind_of
from .frontend.linkage import hidden_code
from .frontend.parameters import UNKNOWN_SPACE, Parameter, complete
from .frontend.shifting import shifted
from .frontend.syntax import AstNode
from .frontend.tree import Tree
from .frontend.walk import Walk, walk_of
from .solve.accesses import Trace
from .trace.inputs import Argument, Inputs
from .trace.kernel import trace, untraced
from .trace.relevance import relevance_of

_UNREADABLE = "the master cannot read the source as the drivers do"
_RANGE_FUNCTION = f"(?:{'|'.join(RANGE_FUNCTIONS)})"
# What forbids a split of a source that is known only as text.
_HAZARDS = {
    r"\b(atom(ic)?_\w+|__\w*atom\w+|__sync_\w+|__asm\w*|asm\b|volatile\b)|##|%:%:": (
        "mean global atomics"
    ),
    rf"\bdefine\s+{_RANGE_FUNCTION}\b|\b{_RANGE_FUNCTION}\b(?!\s*\()|\w*_macro\b|\b_Pragma\b"
    r"|\?\?[=/']": "undo what a split defines",
    r"\b(?!__attribute|__typeof|__kernel_exec)_\w+(?=\s*\()|\b(extern|alias|weakref)\b": (
        "ask the driver which work-group this is"
    ),
}


class Facts(NamedTuple):
    """What holds of a kernel in any launch."""

    parameters: list[Parameter]
    written: frozenset[str]  # the parameters that it may write through
    range_functions: frozenset[str]  # those that it may call
    why_whole: str | None  # holds for a launch that cannot be traced
    uses_double: bool
    layouts: Layouts
    widest_cast: int = 1  # the bytes of a number that it may write through a cast pointer
    has_loops: bool = True
    is_read: bool = False  # clang has parsed all the code that it can reach
    may_carry: bool = False  # a preamble may redefine CARRIER_FUNCTIONS too
    # For each image: the endings of the functions that read or write it, where they are known.
    pixel_types: Mapping[str, frozenset[str]] = MappingProxyType({})
    # If it has grid-stride loops: the numbers of the parameters that can bear on an address.
    strided_by: frozenset[int] | None = None
    length: Length = Length()
    # The numbers of the parameters whose values a trace may use to narrow a footprint.
    indexing: frozenset[int] = frozenset()

    def disagreement(self, other: Facts) -> str | None:
        """Says why a device that sees the kernel as `other` cannot share launches with this one."""
        # Drivers spell types differently, so the spellings are not compared.
        ours, theirs = (
            [(p.name, p.space, p.value.scalar, p.value.lanes, p.image) for p in facts.parameters]
            for facts in (self, other)
        )
        if ours != theirs:
            return "its compiler sees the kernel with other parameters"
        pairs = zip(self.parameters, other.parameters)
        name = next((p.type_name.rstrip("* ") for p, q in pairs if p.value != q.value), None)
        name = name or self.layouts.disagreement(other.layouts)
        return name and f"its compiler has another layout of {name} than the other devices'"

    def joined(self, other: Facts) -> Facts:
        """Combines the facts of two devices into what may be true on either."""
        return self._replace(
            written=self.written | other.written,
            range_functions=self.range_functions | other.range_functions,
            why_whole=self.why_whole or other.why_whole,
            may_carry=self.may_carry and other.may_carry,
            strided_by=self.strided_by if self.strided_by == other.strided_by else None,
            indexing=self.indexing | other.indexing,
            widest_cast=max(self.widest_cast, other.widest_cast),
        )


@functools.cache
def load_front_end() -> None:
    """Loads libclang ahead of need, since that takes as long as analysing a long kernel."""
    parser.parse("", [])


class Analysis:
    """Reads a program once for each way in which drivers read it.

    Only one thread at a time may analyse, as libclang's trees and the table of terms are shared.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self._readings: dict[tuple[Any, ...], _Reading] = {}
        self._facts: dict[Compiled, Facts] = {}
        self._split_texts: dict[Compiled, str] = {}
        self.studied: dict[Compiled, tuple[Facts, str | None]] = {}

    def facts(self, kernel: Compiled) -> Facts:
        if kernel not in self._facts:
            self._facts[kernel] = self._reading(kernel).facts(kernel)
        return self._facts[kernel]

    def study(self, kernel: Compiled, program: dict[str, Compiled]) -> tuple[Facts, str | None]:
        """Finds a kernel's facts, and rewrites the program with shifted pointers if it can."""
        reading, facts = self._reading(kernel), self.facts(kernel)
        text, rewritten = reading.shifted(program)
        self._split_texts[kernel] = reading.for_split(None, facts)
        can_shift = kernel.name in rewritten
        self.studied[kernel] = facts, reading.for_split(text, facts) if can_shift else None
        return self.studied[kernel]

    def position(self, kernel: Compiled) -> float:
        """Orders kernels as the source defines them. One that cannot be found comes last."""
        return self._reading(kernel).position(kernel)

    def split_text(self, kernel: Compiled) -> str:
        """Gives a studied kernel's program, in the form that follows a split's preamble."""
        return self._split_texts[kernel]

    def trace(self, kernel: Compiled, inputs: Inputs) -> Trace:
        """Finds the accesses of one launch, or with symbolic `inputs` of many."""
        return self._reading(kernel).trace(kernel, self.facts(kernel), inputs)

    def spread(
        self, kernel: Compiled, whole: NDRange, arguments: Sequence[Argument], largest_group: int
    ) -> NDRange | None:
        """Finds a range in which each turn of the kernel's grid-stride loops has a work-item."""
        loops, trace = (
            self._reading(kernel).strided_loops(kernel),
            functools.partial(self.trace, kernel),
        )
        return spreading.spread(loops, trace, whole, arguments, largest_group)

    def _reading(self, kernel: Compiled) -> _Reading:
        if (key := kernel.reading) not in self._readings:
            self._readings[key] = _Reading(self._source, kernel)
        return self._readings[key]


class _Reading:
    """The program as one kind of driver reads it.

    The reading is faithful if the probes settled all that the driver chooses, and clang then
    parsed the program. Otherwise little is assumed beyond what a search of the text shows.
    """

    def __init__(self, source: Source, kernel: Compiled) -> None:
        branches, dialect, bits = kernel.branches, kernel.dialect, kernel.address_bits
        self._knows_branches = branches is not None
        text = self._text = keep_taken(source.text, branches) if branches else source.text
        self._words = vocabulary(text)
        self._shifted: tuple[str, set[str]] | None = None
        self._untraced: dict[str, str | None] = {}  # by kernel: why it cannot be traced
        parse = parser.parse_as_driver(text, shlex.split(source.options), bits, dialect)
        samplers = samplers_by_number(
            dialect.samplers if dialect else (*SAMPLER_CONSTANTS.values(),)
        )
        self._unit, self._tree = parse.unit, Tree(parse.unit, bits, parse.broken, samplers)
        self._has_layout = parse.has_layout and kernel.is_understood
        self._is_faithful = self._knows_branches and self._has_layout and not parse.error
        self._error, self._broken = parse.error, parse.broken
        self._rules = (dialect and dialect.layout) if kernel.is_understood else kernel.compiler

    def facts(self, kernel: Compiled) -> Facts:
        function = self._definition(kernel)
        parameters = self._parameters(kernel, function)
        writable = frozenset(
            p.name
            for p in parameters
            if p.space in ("global", UNKNOWN_SPACE) or (p.space == "image" and not p.is_const)
        )
        root = function and self._is_faithful and self._tree.definition(function)
        walk = root and walk_of(self._tree, root)
        reached = sorted({kernel.name, *(walk.called if walk else ())} & self._broken.keys())
        if reached or not walk:
            error = self._error or next(map(self._broken.get, reached), None)
            why = f"{_UNREADABLE} (its clang stops at {error})" if error else _UNREADABLE
            self._untraced[kernel.name] = why
            return self._facts_from_text(parameters, writable, why)
        own = [each for _, each in self._functions if parser.is_in_program(each)]
        hidden = hidden_code(self._tree, own, walk.functions) or self._quoted(walk, RANGE_FUNCTIONS)
        self._untraced[kernel.name] = hidden
        return Facts(
            parameters,
            writable if hidden else writable & walk.written,
            frozenset(RANGE_FUNCTIONS) & walk.called,
            hidden or walk.why_whole,
            walk.uses_double,
            Layouts(self._rules, shared_types(walk.functions[0], walk.functions)),
            walk.widest_cast,
            walk.has_loops,
            is_read=True,
            may_carry=self._words.redefined.isdisjoint(CARRIER_FUNCTIONS)
            and not self._quoted(walk, CARRIER_FUNCTIONS),
            pixel_types=pixel_types(walk.functions),
            length=length_of(self._tree, walk.functions[0]),
            strided_by=None if hidden else self._strided_by(walk.functions[0]),
            indexing=frozenset() if hidden else self._indexing(walk.functions[0]),
        )

    def trace(self, kernel: Compiled, facts: Facts, inputs: Inputs) -> Trace:
        if why := self._untraced[kernel.name]:
            return untraced(inputs, why, facts.why_whole)
        root = self._tree.definition(self._definition(kernel))
        assert root
        return trace(self._tree, root, inputs)

    def strided_loops(self, kernel: Compiled) -> dict[AstNode, StridedLoop]:
        return strided_loops(self._tree, self._tree.definition(self._definition(kernel)))

    def position(self, kernel: Compiled) -> float:
        function = self._definition(kernel)
        return function.location.offset if function else math.inf

    def shifted(self, program: dict[str, Compiled]) -> tuple[str, set[str]]:
        """Rewrites the program with shifted pointers. Also returns the kernels that have them."""
        if not self._shifted:
            kernels = {
                name: (function, [each.space for each in self._parameters(kernel, function)])
                for name, kernel in program.items()
                if self._is_faithful and name not in self._broken
                if (function := self._definition(kernel))
            }
            self._shifted = shifted(self._text, kernels)
        return self._shifted

    def for_split(self, text: str | None, facts: Facts) -> str:
        """Adapts the text, or a rewritten one, so that a split's preamble changes nothing else.

        Where the branches are known, no conditional is left to notice the preamble's macros.
        """
        redefined = facts.range_functions & self._words.redefined
        return with_own_range_functions(text or self._text, redefined if facts.is_read else ())

    def _strided_by(self, root: AstNode) -> frozenset[int] | None:
        return self._relevant(root, True) if strided_loops(self._tree, root) else None

    def _indexing(self, root: AstNode) -> frozenset[int]:
        """A trace follows floating-point values only if an index is made from one."""
        return self._relevant(root, relevance_of(self._tree, root, False).rounds_reals)

    def _relevant(self, root: AstNode, with_reals: bool) -> frozenset[int]:
        relevance = relevance_of(self._tree, root, with_reals)
        return frozenset(
            n for n, each in enumerate(root.parameters) if each.declaration in relevance
        )

    def _quoted(self, walk: Walk, names: Sequence[str]) -> str | None:
        """Says if `#` may make a string of one of these functions, whose names a split changes."""
        for node in (node for each in walk.functions for node in each.walk() if self._words.quotes):
            if node.kind == "STRING_LITERAL" and (found := re.search("|".join(names), node.name)):
                return f"a macro may make a string of {found[0]}, which a split renames"
        return None

    def _parameters(self, kernel: Compiled, function: Any) -> list[Parameter]:
        is_known = function and self._knows_branches
        declared = function.get_arguments() if is_known else [None] * len(kernel.parameters)
        accesses = [access for _, access in kernel.details.qualifiers] or [0] * len(
            kernel.parameters
        )
        rows = enumerate(zip(kernel.parameters, accesses, declared))
        return [complete(index, *row, self._has_layout) for index, row in rows]

    def _facts_from_text(
        self, parameters: list[Parameter], writable: frozenset[str], why: str
    ) -> Facts:
        code = self._words.code
        called = frozenset(name for name in RANGE_FUNCTIONS if name in self._words)
        hazards = (
            f"{why}, and `{found[0]}` in it may {danger}"
            for pattern, danger in _HAZARDS.items()
            if (found := re.search(pattern, code))
        )
        uses_double = any(p.value.scalar == "f8" for p in parameters)
        layouts = Layouts(self._rules, None if doubts(self._text).needs_layout else {})
        return Facts(parameters, writable, called, next(hazards, None), uses_double, layouts)

    @functools.cached_property
    def _functions(self) -> list[tuple[str, Any]]:
        declared = self._unit.cursor.get_children() if self._unit else ()
        return [(each.spelling, each) for each in declared if kind_of(each) == "FUNCTION_DECL"]

    def _definition(self, kernel: Compiled) -> Any:
        names = [name for name, *_ in kernel.parameters]
        for name, declaration in self._functions:
            if function := name == kernel.name and declaration.get_definition():
                ours = [each.spelling for each in function.get_arguments()]
                if len(ours) == len(names) and all(b in ("", a) for a, b in zip(ours, names)):
                    return function
        return None
