"""What a kernel's source says about splitting it. Whatever is not proven is assumed the worst."""

from __future__ import annotations

import functools
import re
import shlex
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...plan.footprints import Trace
from ...plan.ndrange import RANGE_FUNCTIONS, NDRange
from ...plan.tasks import Source
from . import frontend
from .branches import keep_taken
from .builds import Compiled
from .libclang import kind_of
from .shifting import shifted
from .source import DIRECTIVE, without_comments
from .trace.kernel import Argument, trace
from .trace.values import Unsupported
from .tree import Tree
from .walk import Walk

_DTYPES = {
    **{"char": "i1", "short": "i2", "int": "i4", "long": "i8"},
    **{"uchar": "u1", "ushort": "u2", "uint": "u4", "ulong": "u8"},
    **{"half": "f2", "float": "f4", "double": "f8"},
}
_CLANG_NAMES = {"CHAR_S": "char", "SCHAR": "char", "LONGLONG": "long", "ULONGLONG": "ulong"}
_MAY_BE_ATOMIC = re.compile(
    r"\b(atom(ic)?_\w+|__\w*atom\w+|__sync_\w+|__asm\w*|asm\b|volatile\b)|##"
)
_ERROR = 3
# Neither libclang's trees nor the table of terms is safe to share between threads.
LOCK = threading.RLock()


class ValueType(NamedTuple):
    """A scalar or vector type, or with no `scalar` anything else. `size` is 0 if unknown."""

    scalar: np.dtype[Any] | None = None
    lanes: int = 1
    size: int = 0

    @classmethod
    def named(cls, name: str) -> ValueType | None:
        match = re.fullmatch(r"([a-z]+)(2|3|4|8|16)?", name.replace("unsigned ", "u"))
        if not match or match[1] not in _DTYPES:
            return None
        scalar, lanes = np.dtype(_DTYPES[match[1]]), int(match[2] or 1)
        return cls(scalar, lanes, scalar.itemsize * (lanes + (lanes == 3)))


class Parameter(NamedTuple):
    name: str
    type_name: str
    space: str  # "global", "constant", "local", or "private" for a value
    is_const: bool
    value: ValueType = ValueType()  # of the pointee, for a pointer


class Facts(NamedTuple):
    parameters: list[Parameter]
    written: frozenset[str]  # the parameters that it may write through
    range_functions: frozenset[str]  # those that it may call
    why_whole: str | None  # holds for a launch that cannot be traced
    uses_double: bool
    widest_cast: int = 1  # the bytes of a number that it may write through a cast pointer
    has_loops: bool = True

    def takes_same_arguments(self, other: Facts) -> bool:
        """Drivers spell types differently, so the spellings are not compared."""
        ours, theirs = ([(p.name, p.space, p.value) for p in f.parameters] for f in (self, other))
        return ours == theirs

    def joined(self, other: Facts) -> Facts:
        """What may be true of the kernel on either of two devices."""
        return self._replace(
            written=self.written | other.written,
            range_functions=self.range_functions | other.range_functions,
            why_whole=self.why_whole or other.why_whole,
            widest_cast=max(self.widest_cast, other.widest_cast),
        )


@functools.cache
def load_front_end() -> None:
    """Loading libclang takes as long as analysing a long kernel."""
    frontend.parse("", [])


class Analysis:
    """Reads a program once for each way in which drivers preprocess it."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._readings: dict[tuple[str | None, int], _Reading] = {}
        self._facts: dict[Compiled, Facts] = {}
        self.studied: dict[Compiled, tuple[Facts, str | None]] = {}

    def facts(self, kernel: Compiled) -> Facts:
        with LOCK:
            if kernel not in self._facts:
                self._facts[kernel] = self._reading(kernel).facts(kernel)
            return self._facts[kernel]

    def study(self, kernel: Compiled, program: dict[str, Compiled]) -> tuple[Facts, str | None]:
        """Its facts, and the program with its pointers shifted if they can be."""
        with LOCK:
            text, rewritten = self._reading(kernel).shifted(program)
            self.studied[kernel] = self.facts(kernel), text if kernel.name in rewritten else None
            return self.studied[kernel]

    def split_text(self, kernel: Compiled) -> str:
        """The program's text, as it follows a split's preamble."""
        return self._source.text

    def trace(self, kernel: Compiled, whole: NDRange, arguments: Sequence[Argument]) -> Trace:
        with LOCK:
            try:
                return self._reading(kernel).trace(kernel, whole, arguments)
            except Unsupported as reason:
                buffers = sorted({each for each in arguments if type(each) is int})
                escapes = tuple((buffer, str(reason)) for buffer in buffers)
                return Trace((), escapes, self.facts(kernel).why_whole)

    def _reading(self, kernel: Compiled) -> _Reading:
        if (key := kernel.reading) not in self._readings:
            self._readings[key] = _Reading(self._source, *key)
        return self._readings[key]


class _Reading:
    def __init__(self, source: Source, branches: str | None, address_bits: int) -> None:
        text = self._text = keep_taken(source.text, branches) if branches else source.text
        self._shifted: tuple[str, set[str]] | None = None
        self._code = without_comments(text)
        self._probed_function = next(
            (
                name
                for match in DIRECTIVE.finditer(source.text)
                if (match["name"] or "").startswith(("if", "elif"))
                for name in RANGE_FUNCTIONS
                if name in without_comments(match["rest"])
            ),
            None,
        )
        self._unit = frontend.parse(text, shlex.split(source.options), address_bits=address_bits)
        self._tree = Tree(self._unit, address_bits)
        parsed = bool(self._unit) and all(d.severity < _ERROR for d in self._unit.diagnostics)
        self._is_faithful = parsed and branches is not None

    def facts(self, kernel: Compiled) -> Facts:
        facts = self._facts(kernel)
        if name := self._probed_function:  # a split defines it as a macro
            return facts._replace(why_whole=facts.why_whole or f"an #if asks about {name}")
        return facts

    def trace(self, kernel: Compiled, whole: NDRange, arguments: Sequence[Argument]) -> Trace:
        function = self._definition(kernel)
        if not (function and self._is_faithful):
            raise Unsupported("the master cannot read the source as the drivers do")
        if self._probed_function:
            raise Unsupported(f"an #if asks about {self._probed_function}")
        for macro in frontend.UNSURE_MACRO.finditer(re.sub(r"#\s*pragma.*", "", self._code)):
            if not re.search(rf"#\s*define\s+{macro[0]}\b", self._code):
                raise Unsupported(f"only the drivers know the value of {macro[0]}")
        root = self._tree.definition(function)
        assert root
        return trace(self._tree, root, whole, arguments)

    def shifted(self, program: dict[str, Compiled]) -> tuple[str, set[str]]:
        if not self._shifted:
            kernels = {
                name: (function, [space for _, _, space, _ in kernel.parameters])
                for name, kernel in program.items()
                if self._is_faithful and (function := self._definition(kernel))
            }
            self._shifted = shifted(self._text, kernels)
        return self._shifted

    def _facts(self, kernel: Compiled) -> Facts:
        parameters = [Parameter(*fields) for fields in kernel.parameters]
        function = self._definition(kernel)
        declared = list(function.get_arguments()) if function else [None] * len(parameters)
        parameters = [p._replace(value=_value_type(p, d)) for p, d in zip(parameters, declared)]
        writable = frozenset(p.name for p in parameters if p.space == "global")
        if root := function and self._is_faithful and self._tree.definition(function):
            walk = Walk(self._tree, root)
            called = frozenset(RANGE_FUNCTIONS) & walk.called
            written = writable & walk.written
            traits = walk.uses_double, walk.widest_cast, walk.has_loops
            return Facts(parameters, written, called, walk.why_whole, *traits)
        called = frozenset(n for n in RANGE_FUNCTIONS if "##" in self._code or n in self._code)
        uses_double = any(p.value.scalar == "f8" for p in parameters)
        return Facts(parameters, writable, called, self._hazard_in_text(), uses_double)

    @functools.cached_property
    def _functions(self) -> list[tuple[str, Any]]:
        declared = self._unit.cursor.get_children() if self._unit else ()
        return [(each.spelling, each) for each in declared if kind_of(each) == "FUNCTION_DECL"]

    def _definition(self, kernel: Compiled) -> Any:
        names = [name for name, *_ in kernel.parameters]
        for name, declaration in self._functions:
            function = name == kernel.name and declaration.get_definition()
            if function and [each.spelling for each in function.get_arguments()] == names:
                return function
        return None

    def _hazard_in_text(self) -> str | None:
        if hazard := _MAY_BE_ATOMIC.search(self._code):
            return (
                "the master cannot read the source as the drivers do, "
                f"and `{hazard[0]}` in it may mean global atomics"
            )
        return None


def _value_type(parameter: Parameter, declaration: Any) -> ValueType:
    if named := ValueType.named(parameter.type_name.rstrip("* ")):
        return named
    if not declaration or not frontend.is_valid(declaration):
        return ValueType()
    kind = declaration.type.get_canonical()
    if parameter.space != "private":
        kind = kind.element_type if kind.kind.name.endswith("ARRAY") else kind.get_pointee()
    lanes, size = 1, max(kind.get_size(), 0)
    if kind.kind.name == "EXTVECTOR":
        kind, lanes = kind.element_type, kind.element_count
    elif kind.kind.name == "ENUM":
        return ValueType(np.dtype("i4"), 1, 4)
    name = _CLANG_NAMES.get(kind.kind.name, kind.kind.name.lower())
    return (
        ValueType(np.dtype(_DTYPES[name]), lanes, size) if name in _DTYPES else ValueType(size=size)
    )
