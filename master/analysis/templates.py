"""Traces a kernel once for many launches, with the numbers that change left symbolic.

A symbolic trace is sound for every value, as it is for every work-item. It may be less tight than
a trace of one launch, so it is kept only if it gives that launch the same footprints, and it serves
another launch only if it has no new doubts there. Otherwise the launch is traced by itself.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from ..plan.ndrange import NDRange
from . import steps, widening
from .classes import Class, Classifier
from .compiled import Compiled
from .pieces import ArrayTraits
from .program import Analysis
from .solve.accesses import Access, Trace, global_id
from .solve.footprints import Footprints
from .solve.logic import conjuncts
from .solve.substitution import Substitution
from .solve.terms import Atom, Sum, number
from .trace.inputs import Argument, Input, Inputs, RangeNumber

Launch = tuple[tuple[Compiled, ...], NDRange, tuple[ArrayTraits, ...]]

_RECENT = 10  # new classes in a row, after which widening is tried
_TEMPLATES_KEPT = _CLASSIFIERS_KEPT = 8
_CHEAP_TRACE = steps.USUAL // 10
_MOST_FOLLOWED = 12  # traces that follow one launch's branches, until the next fresh start
_SETTLED_RANGES = 2  # so many ranges are traced one by one, as most kernels never see more


class Template:
    """The traces of a kernel, one for each way in which devices read it, and where they hold."""

    def __init__(self, kernels: tuple[Compiled, ...], inputs: Inputs, traces: list[Trace]) -> None:
        self.kernels, self.symbols, self.traces = kernels, inputs.symbols, traces
        self._inputs = inputs
        self.classifier = Classifier(inputs, (a for trace in traces for a in trace.accesses))
        self._constants = self.classifier.constants(inputs.arguments)
        self._axes = len(inputs.whole.size)
        self._variables = {a: a.variables for trace in traces for a in trace.accesses}
        self._conjuncts = functools.cache(conjuncts)
        # The latest instance, of which the next redoes only the accesses that change.
        self._values: dict[Atom, Sum] = {}
        self._instances: dict[Access, Access | None] = {each: each for each in self._variables}
        self._doubts: set[str] | None = None  # of the first instance

    def instance(self, whole: NDRange, arguments: Sequence[Argument]) -> list[Trace] | None:
        """Makes the traces of one launch. Returns None if the template may not suit it."""
        found = len(whole.size) == self._axes and self.classifier.class_of(arguments)
        if not found or found[1] != self._constants:
            return None
        values = {}
        for which, symbol in self.symbols.items():
            if not symbol.low <= (value := which.read(whole, arguments)) <= symbol.high:
                return None
            if symbol.atom:
                values[symbol.atom] = number(value)
                if type(which) is RangeNumber and which.part == "size":
                    ((position, _),) = global_id(which.axis, symbol.high).terms
                    values[position] = global_id(which.axis, value)
        changed = {atom for atom, value in values.items() if self._values.get(atom) is not value}
        substitute = Substitution(values)
        redone = {
            access: _substituted(access, substitute, self._conjuncts)
            for access, variables in self._variables.items()
            if not changed.isdisjoint(variables)
        }
        if self._doubts is None:
            self._doubts = _doubts({**self._instances, **redone}.values())
        if not _doubts(redone.values()) <= self._doubts:
            return None
        self._values = values
        self._instances.update(redone)
        instances = (filter(None, map(self._instances.get, each.accesses)) for each in self.traces)
        return [t._replace(accesses=tuple(each)) for t, each in zip(self.traces, instances)]

    def widened(self, launch: Launch, recent: list[Sequence[Argument]]) -> Template | None:
        """Widens what it harmlessly can, if that would have put `recent` launches in few classes.

        The last of them is the one that it is checked for.
        """
        _, whole, arrays = launch
        values = {s.atom: {e.read(whole, a) for a in recent} for e, s in self.symbols.items()}
        scalars = [atom for atom in values if atom and len(values[atom]) > 1]

        def within(buffers: set[int]) -> Template:
            traces = [widening.widened(trace, scalars, buffers) for trace in self.traces]
            return Template(self.kernels, self._inputs, traces)

        moved = {a.buffer for a in self._variables if not a.offset.variables.isdisjoint(scalars)}
        traces = within(moved).instance(whole, recent[-1]) or []
        wide = within(
            {n for n in moved if all(widening.is_harmless(t, whole, n, arrays[n]) for t in traces)}
        )
        classes = set(map(wide.classifier.class_of, recent))
        is_gain = wide.traces != self.traces and 2 * len(classes) <= len(recent)
        return wide if traces and is_gain else None


class Templates:
    """Gives the traces of one kernel's launches, and learns which numbers to leave symbolic."""

    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self._templates: list[Template] = []  # the latest first, as are the classifiers
        self.classifiers: tuple[Classifier, ...] = ()
        self._first_values: dict[Input, int] = {}
        self._ranges: set[NDRange] = set()
        self._changed: set[Input] = set()
        self._fixed: set[Input] = set()  # those that would cost tightness if they were symbolic
        self._followed = self.traced = 0
        self._recent: list[Sequence[Argument]] = []  # of launches that were not widened
        self._narrow, self._next_widening = 0, _RECENT  # how many those are; when to try next
        self.wide: set[Classifier] = set()  # the classifiers of widened templates

    def instance(
        self, launch: Launch, arguments: Sequence[Argument], may_widen: bool = False
    ) -> tuple[Class, list[Trace]] | None:
        """Finds a launch's class and traces, if a template has them."""
        kernels, whole, _ = launch
        for template in self._templates:
            if template.kernels == kernels and (traces := template.instance(whole, arguments)):
                break
        else:
            return None
        if may_widen and self._narrow >= self._next_widening:
            wide = template.widened(launch, [*self._recent, arguments])
            if wide and (wide_traces := wide.instance(whole, arguments)):
                found = self._class_of(wide, arguments)
                self.wide = {e for e in self.classifiers if e in self.wide or e is found[0]}
                return found, wide_traces
            self._next_widening = 2 * self._narrow
        self._narrow += may_widen
        self._recent = [*self._recent[1 - _RECENT :], arguments]
        return self._class_of(template, arguments), traces

    def trace(self, launch: Launch, arguments: Sequence[Argument]) -> tuple[Class, list[Trace]]:
        """Traces a launch, and tries to make a template of it."""
        kernels, whole, sizes = *launch[:2], [each.nbytes for each in launch[2]]
        self.traced += 1
        if not self.traced & (self.traced - 1):  # what failed may suit later values
            self._fixed, self._followed = set(), 0
        budget, before = steps.current(), steps.spent()
        best = exact = self._template(kernels, Inputs(whole, arguments))
        is_cheap = steps.spent() - before < _CHEAP_TRACE and not budget.ran_out
        traces, expected = exact.traces, list[Any]()

        def succeeds(free: Collection[Input], follows: bool = False, narrow: bool = False) -> bool:
            """Makes a template with these numbers free, and keeps it if it loses nothing."""
            nonlocal best, traces
            self._followed += follows
            with steps.StepBudget(budget.size) as spare:  # like the first, so that the two compare
                inputs = Inputs(whole, arguments, free, follows, narrow)
                template = self._template(kernels, inputs)
                found = template.instance(whole, arguments)
            doubts = _doubts(access for trace in template.traces for access in trace.accesses)
            if any(each.startswith(inputs.lost_loops) for each in doubts):
                return False
            if template.traces != exact.traces:
                # Unlike accesses, these have no conditions that another launch could make false.
                has_hazards = any(each.escapes or each.signals for each in template.traces)
                if not found or spare.ran_out or (has_hazards and not follows):
                    return False
                expected[:] = expected or _sample(exact.traces, whole, sizes)
                if _sample(found, whole, sizes) != expected:
                    return False
            best, traces = template, found or traces
            return True

        free = self._free(exact, whole)
        may_follow = is_cheap and self._followed < _MOST_FOLLOWED
        ways = [(False, False), *[(True, False), (True, True)] * may_follow]
        if free and not any(succeeds(free, *way) for way in ways):
            kept: list[Input] = []
            for each in free:
                if len(free) > 1 and succeeds([*kept, each]):
                    kept.append(each)
            self._fixed.update(each for each in free if each not in kept)
        if best is not exact:
            self._templates = [best, *self._templates[: _TEMPLATES_KEPT - 1]]
        return self._class_of(best, arguments), traces

    def _template(self, kernels: tuple[Compiled, ...], inputs: Inputs) -> Template:
        return Template(kernels, inputs, [self._analysis.trace(each, inputs) for each in kernels])

    def _free(self, exact: Template, whole: NDRange) -> list[Input]:
        """Notes which of a launch's numbers have changed. Returns those to leave symbolic."""
        for which, symbol in exact.symbols.items():
            if self._first_values.setdefault(which, symbol.constant) != symbol.constant:
                self._changed.add(which)
        if len(self._ranges) <= _SETTLED_RANGES:
            self._ranges.add(whole)
        range_changes = len(self._ranges) > _SETTLED_RANGES
        free = (each for each in exact.symbols if each in self._changed - self._fixed)
        return [each for each in free if range_changes or type(each) is not RangeNumber]

    def _class_of(self, template: Template, arguments: Sequence[Argument]) -> Class:
        """Uses an older classifier with the same rule, if there is one, to keep them few."""
        new = template.classifier
        kept = next((each for each in self.classifiers if each.rule == new.rule), new)
        others = [each for each in self.classifiers if each is not kept]
        self.classifiers = kept, *others[: _CLASSIFIERS_KEPT - 1]
        found = kept.class_of(arguments)
        assert found
        return found


def _substituted(
    access: Access, substitute: Substitution, parts_of: Callable[[Sum], Iterable[Sum]]
) -> Access | None:
    """Puts a launch's numbers into an access. Returns None if it is then never made."""
    conditions = [substitute(part) for each in access.conditions for part in parts_of(each)]
    if any(each.high < 0 for each in conditions):
        return None
    kept = tuple([each for each in conditions if each.low < 0])
    guard = access.guard if any(each.doubt for each in kept) else None
    return access._replace(offset=substitute(access.offset), conditions=kept, guard=guard)


def _doubts(accesses: Iterable[Access | None]) -> set[str]:
    unsure = (each for each in accesses if each and not each.is_sure)
    return {variable.doubt for each in unsure for variable in each.variables if variable.doubt}


def _sample(traces: list[Trace], whole: NDRange, sizes: Sequence[int]) -> list[Any]:
    """Solves the traces for the whole range and for one work-group, to compare them by."""
    at = tuple(s + g // 2 * n for s, g, n in zip(whole.offset, whole.groups, whole.local))
    found: list[Any] = [(t.escapes, t.signals, _doubts(t.accesses)) for t in traces]
    with steps.StepBudget():
        for footprints in (Footprints(trace, whole, sizes) for trace in traces):
            for block in whole, NDRange(whole.local, whole.local, at):
                solved = footprints.with_proofs(block)
                found += [(each._replace(why=None), proof) for each, proof in solved]
    return found
