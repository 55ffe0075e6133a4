"""The accesses that a kernel really makes, on a real driver: the truth for footprints.

The source is rewritten so that each access to a buffer is logged as it happens. To share no
mistakes with the analysis, that is done on the text, with no compiler front end. It asks a little
of the source:

- a name that is declared as a global or constant pointer is subscripted as nothing else;
- `(...)[i]` and `*(...)` are accesses to buffers;
- binary `*` and `&` have a space after them;
- an access inside a macro is not assigned to from outside it.
"""

from __future__ import annotations

import math
import os
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from reference import Reference

# Compiling takes most of the time. With these, PoCL compiles a kernel once for all shapes of
# work-group, and does little to optimise it.
QUICK_DRIVER = {"POCL_WORK_GROUP_SPECIALIZATION": "0", "POCL_WORK_GROUP_METHOD": "loops"}
QUICK_OPTIONS = os.environ.get("KERNEL_OPTIONS", "-cl-opt-disable")

READ, WRITE = 1, 2
FAULTS = {"UNDEFINED": 1, "ENDLESS": 2}
_FAULT, _ROOM, _STRAYED, _SIZES, _HEADER = 1, 2, 3, 4, 128
_CONSTANTS = {
    **FAULTS,
    **{"FAULT": _FAULT, "ROOM": _ROOM, "STRAYED": _STRAYED, "SIZES": _SIZES, "HEADER": _HEADER},
    **{"SCRATCH": 32, "MOST_BUFFERS": 12, "MOST_TURNS": 300, "SPACING": "0x0123456789AB0000UL"},
}
_PRELUDE = "".join(f"#define {name} {value}\n" for name, value in _CONSTANTS.items())
_PRELUDE += Path(__file__).with_suffix(".cl").read_text()

_COMMENT = re.compile(r"//.*|/\*[\s\S]*?\*/")
_TOKEN = re.compile(r"\s*(?:\w+|->|\+\+|--|&&|(?:<<|>>|[-+*/%&|^<>=!])=|\S)")
_POINTER = re.compile(
    r"\b(?:__)?(?:global|constant)\b[\w\s]*\*\s*(?:(?:const|restrict)\s+)*(\w+)\b(?!\s*[\[(])"
    r"|, \*(\w+) ="
)
_FUNCTION = re.compile(r"(?m)^(?!#)\w[\w *]*?\b(\w+)\s*\(([^()]*)\)\s*\{")
_KERNEL = re.compile(r"(?:__)?kernel\b")
_ASSIGNMENT = re.compile(r"(<<|>>|[-+*/%&|^])=|\+\+|--")
_SWIZZLE = re.compile(r"[xyzw]{1,4}|s[0-9a-f]+")
_CLOSERS = {"(": ")", "[": "]", "{": "}"}


class Fault(Exception):
    """The launch has no defined behaviour, or is too long to record."""


class Accesses(NamedTuple):
    """One flag for each byte of a buffer."""

    reads: np.ndarray
    needs: np.ndarray  # read by a work-item that had not written it
    writes: np.ndarray


class Trace:
    """A launch's accesses, whether any `strayed` out of its buffer, and the `results`."""

    def __init__(self, log, sizes, groups, group_size, results):
        self.strayed, self.results = bool(log[_STRAYED]), results
        records = log[_HEADER:].reshape(-1, 4)[: log[0]]
        self._sizes, self._groups, self._bytes = sizes, groups, {}
        for number, (name, size) in enumerate(sizes.items()):
            items, kinds, starts, lengths = records[records[:, 1] // 4 == number].T.astype(np.int64)
            owner = np.repeat(np.arange(len(items)), lengths)
            offsets = (starts - np.cumsum(lengths) + lengths)[owner] + np.arange(len(owner))
            is_read, is_write = (kinds[owner] & kind > 0 for kind in (READ, WRITE))
            is_first = np.ones(len(owner), bool)
            if is_read.any() and is_write.any():  # a work-item's records are in its own order
                is_first[:] = False
                is_first[np.unique(items[owner] * size + offsets, return_index=True)[1]] = True
            flags = is_read, is_read & is_first, is_write
            self._bytes[name] = items[owner] // group_size, offsets, flags

    def of(self, block=None):
        """By parameter, for one range of work-group ids in each dimension; by default all."""
        inside = np.zeros(self._groups, bool)
        inside[np.ix_(*block) if block else ...] = True
        inside = inside.ravel(order="F")
        found = {}
        for name, (groups, offsets, flags) in self._bytes.items():
            found[name] = Accesses(*np.zeros((3, self._sizes[name]), bool))
            ours = inside[groups]
            for mask, flag in zip(found[name], flags):
                mask[offsets[ours & flag]] = True
        return found


class Tracer:
    def __init__(self):
        self._driver = Reference(**QUICK_DRIVER)
        self._sources = {}

    def run(self, source, kernel, size, local, arguments, offset=None, options="", room=1 << 17):
        """`room` is the most accesses that can be recorded."""
        if source not in self._sources:
            self._sources[source] = _Rewriter(source)
        rewritten = self._sources[source]
        named = zip(rewritten.parameters[kernel], arguments)
        sizes = {name: each.nbytes for name, each in named if isinstance(each, np.ndarray)}
        log = np.zeros(_HEADER + 4 * room, np.uint32)
        log[_ROOM], log[_SIZES : _SIZES + len(sizes)] = room, list(sizes.values())
        launch = rewritten.text, kernel, size, local, log, *arguments
        options = f"-w {QUICK_OPTIONS} {options}"
        log, *results = self._driver.run(*launch, global_offset=offset, options=options)
        if log[_FAULT] or log[0] > room:
            raise Fault(next((name for name, n in FAULTS.items() if n == log[_FAULT]), "TOO_LONG"))
        groups = tuple(n // each for n, each in zip(size, local))
        return Trace(log, sizes, groups, math.prod(local), results)

    def close(self):
        self._driver.close()


def as_mask(region, nbytes):
    assert region.start >= 0 and region.stop <= nbytes, f"{region} leaves its {nbytes} bytes"
    edges = np.zeros(nbytes + 1, bool)
    edges[region.spans.ravel()] = True
    return np.logical_xor.accumulate(edges)[:-1]


def unsound(footprints, truth):
    """Says each way in which the footprints are wrong."""
    problems = []
    for name, real in truth.items():
        claim = footprints[name]
        reads, writes, overwrites = (
            as_mask(each, len(real.reads)) for each in (claim.reads, claim.writes, claim.overwrites)
        )
        for wrong, what in [
            (real.needs & ~reads, f"are read, outside {claim.reads}"),
            (real.writes & ~writes, f"are written, outside {claim.writes}"),
            (overwrites & ~real.writes, f"are not written, yet in overwrites, {claim.overwrites}"),
        ]:
            if wrong.any():
                problems.append(f"{name}: {wrong.sum()} bytes, from {wrong.argmax()} on, {what}")
    return problems


def excess(footprint, real):
    """The footprint's size over the truth's, for reads or for writes, whichever is worse."""
    pairs = (footprint.reads, real.reads), (footprint.writes, real.writes)
    return max(max(region.nbytes, 1) / max(int(mask.sum()), 1) for region, mask in pairs)


class _Piece(NamedTuple):
    """A token with the space before it, or brackets with what they hold."""

    text: str
    inner: tuple[_Piece, ...] = ()

    @property
    def word(self):
        return self.text.strip()


def _nest(tokens, closer=None):
    pieces = []
    for token in tokens:
        word = token.strip()
        pieces.append(_Piece(token, _nest(tokens, _CLOSERS[word]) if word in _CLOSERS else ()))
        if word == closer:
            break
    return tuple(pieces)


class _Rewriter:
    def __init__(self, source):
        source = _COMMENT.sub("", source)
        self._pointers = {first or later for first, later in _POINTER.findall(source)}
        self._helpers, self.parameters = set(), {}
        for function in _FUNCTION.finditer(source):
            if not _KERNEL.match(function[0]):
                self._helpers.add(function[1])
        text = self._rewrite(_nest(iter(_TOKEN.findall(source))), in_statements=True)
        self.text = f"{_PRELUDE}#line 1\n{_FUNCTION.sub(self._open_function, text)}\n"

    def _open_function(self, function):
        head, name, parameters = function[0], function[1], function[2].split(",")
        if not _KERNEL.match(head):
            return head.replace("(tracer", "(Tracer *tracer", 1)
        names = self.parameters[name] = [re.findall(r"\w+", each)[-1] for each in parameters]
        buffers = [each for each, text in zip(names, parameters) if _POINTER.search(text)]
        return (
            head.replace("(", "(global uint *trace_log, ", 1)
            + " Tracer tracer[1]; trace_start(tracer, trace_log);"
            + "".join(f" TRACE_BUFFER({k}, {each})" for k, each in enumerate(buffers))
        )

    def _plain(self, pieces):
        """These pieces are no access themselves, but their brackets may hold some."""
        return "".join(p.text + self._rewrite(p.inner, p.word == "{") for p in pieces)

    def _rewrite(self, pieces, in_statements=False):
        words = [*(piece.word for piece in pieces), "", "", ""]
        text, at = [], 0
        while at < len(pieces):
            if stop := self._end_of_access(pieces, words, at, in_statements):
                text.append(self._access(pieces, words, at, stop))
            elif words[at].isidentifier() and words[at + 1] == "(":
                stop = at + 2
                text.append(self._call(*pieces[at:stop]))
                if words[at] in ("return", "else"):  # the brackets may begin an access
                    text[-1], stop = pieces[at].text, at + 1
            else:
                stop = at + 1
                text.append(self._plain(pieces[at:stop]))
            at = stop
        return "".join(text)

    def _end_of_access(self, pieces, words, at, in_statements):
        def is_pointer(word):
            return word == "(" or word in self._pointers

        if words[at] == "*" and is_pointer(words[at + 1]) and pieces[at + 1].text == words[at + 1]:
            before = words[at - 1]
            follows_type = before.isidentifier() and before not in ("return", "else")
            follows_star = before == "*" and pieces[at].text == "*"
            if follows_type or follows_star or (before == "," and in_statements):
                return None  # a declaration
            return at + 2 + (words[at + 2] in ("++", "--"))
        if not (is_pointer(words[at]) and words[at + 1] in ("[", "->")):
            return None
        at += 1
        while words[at] in ("[", "->", "."):
            at += 1 if words[at] == "[" else 2
        return at

    def _access(self, pieces, words, at, stop):
        if words[at - 1] == "&" and pieces[at].text == words[at]:
            return self._plain(pieces[at:stop])
        kind = WRITE if words[stop] == "=" else READ
        if _ASSIGNMENT.fullmatch(words[stop]) or words[at - 1] in ("++", "--"):
            kind = READ | WRITE
        lanes, lane, swizzle = 1, "*p_", ""
        if words[stop - 2] == "." and _SWIZZLE.fullmatch(name := words[stop - 1]):
            # A vector's components have no addresses.
            picked = [int(c, 16) for c in name[1:]] if name[0] == "s" else map("xyzw".index, name)
            lanes, lane, swizzle = sum({1 << n for n in picked}), "(*p_).x", f".{name}"
            stop -= 2
        space = pieces[at].text[: -len(words[at])]
        place = self._plain(pieces[at:stop]).lstrip()
        return f"{space}(*TRACE(&({place}), 1, {kind}, {lanes}, {lane})){swizzle}"

    def _call(self, function, brackets):
        name, groups = function.word, [[]]
        for piece in brackets.inner[:-1]:
            groups.append([]) if piece.word == "," else groups[-1].append(piece)
        arguments = [self._rewrite(each) for each in groups]

        def trace(index, count, kind, skip=0):
            first = re.search(r"\w+", arguments[index])[0]
            if is_buffer := first in self._pointers or first == "global":
                pointer = f"({arguments[index]}) + (size_t)({skip}) * {count}"
                arguments[index] = f"TRACE({pointer}, {count}, {kind}, 1, *p_)"
            return is_buffer

        if name in self._helpers:
            arguments = ["tracer", *(each for each in arguments if each not in ("", "void"))]
        elif vector := re.fullmatch(r"v(load|store)(\d+)", name):
            if trace(-1, vector[2], READ if vector[1] == "load" else WRITE, arguments[-2]):
                arguments[-2] = "0"
        elif re.match(r"atom(ic)?_", name):
            trace(0, 1, READ | WRITE)
        elif name == "async_work_group_copy":
            trace(0, arguments[2], WRITE)
            trace(1, arguments[2], READ)
        return f"{function.text}{brackets.text}{','.join(arguments)})"
