"""Keeps what the analysis has found out about a kernel's launches, so that none pays twice."""

from __future__ import annotations

import functools
import math
import sys
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from ...analysis import steps
from ...analysis.compiled import Compiled
from ...analysis.pieces import Cutter, Operand, Piece
from ...analysis.program import LOCK, Analysis
from ...analysis.solve.footprints import READ, WRITE, Footprint, Footprints, Trace
from ...analysis.solve.proofs import Overrun, Race, find_clash, find_overruns
from ...analysis.trace.kernel import VARYING, Argument
from ...net.outcome import Outcome, start_thread
from ...plan.ndrange import NDRange
from ...plan.regions import EMPTY, Region

T = TypeVar("T")
Launch = tuple[tuple[Compiled, ...], NDRange, tuple[Operand, ...]]

_SURVEYS_KEPT, _SPANS_KEPT = 1024, 1 << 21
_ANSWERS_KEPT = 24
_TYPICAL_BLOCKS = 3
# A thread's own time is missing from some builds for macOS, and is too coarse on Windows.
_clock = time.thread_time if sys.platform == "linux" else time.perf_counter


def remember(memo: dict[Any, T], key: Hashable, value: T, most: int = 64) -> T:
    if len(memo) >= most and key not in memo:
        del memo[next(iter(memo))]
    memo[key] = value
    return value


def in_background(work: Callable[[], object]) -> Outcome:
    """Analysis would hold up every other operation."""

    def locked() -> object:
        with LOCK:
            return work()

    return start_thread(locked)


class Survey:
    """One launch's footprints, as every device that may run it reads the kernel."""

    def __init__(
        self,
        traces: Sequence[Trace],
        whole: NDRange,
        operands: Sequence[Operand],
        budget: steps.Budget,
    ) -> None:
        """The budget, which is in force, has paid for the traces."""
        self._budget, self._ran_out = budget, False
        self._sizes = [operand.nbytes for operand in operands]
        self._readings = [Footprints(trace, whole, self._sizes) for trace in dict.fromkeys(traces)]
        # What a block costs: the least so far, as the first ones cost most.
        self.block_seconds = self._block_steps = math.inf
        self.race: Race | None = None  # between the pieces of some cut
        self._overruns: dict[tuple[int, bool], tuple[Overrun, Footprints, NDRange]] = {}
        verbs = {(a.buffer, a.use) for trace in traces for a in trace.accesses if a.is_sure}
        # For each array that is both read and written: by block, the bytes that are sure to be.
        self._proven: dict[int, dict[str, dict[NDRange, Region]]] = {
            number: {READ: {}, WRITE: {}}
            for number in range(len(operands))
            if {(number, READ), (number, WRITE)} <= verbs
        }
        self.cutter = Cutter(whole, operands, self._footprints)
        self.signals = next((trace.signals for trace in traces if trace.signals), None)
        self._answers: dict[Hashable, Outcome] = {}

    @property
    def may_improve(self) -> bool:
        """Whether a generous budget might give narrower footprints."""
        return (self._ran_out or self._budget.ran_out) and self._budget.size < steps.GENEROUS

    @property
    def affordable_blocks(self) -> float:
        """How many blocks leave room in the budget, as each may take only part of what is left."""
        return self._budget.size / 2 / max(self._block_steps, 1)

    def renew_budget(self) -> None:
        """For another launch, whose pieces may differ."""
        self._ran_out |= self._budget.ran_out
        self._budget = steps.Budget(self._budget.size)

    async def ask(self, question: Callable[..., T], *arguments: Hashable) -> T:
        """Calls a method of the cutter, or recalls what it said."""
        return await self._recall(question, self.cutter, *arguments)

    async def find_race(self, pieces: Iterable[Piece]) -> Race | None:
        """Whether one of these pieces is sure to read what another is sure to write."""
        if self._proven and not self.race and len(blocks := tuple(p.range for p in pieces)) > 1:
            self.race = await self._recall(Survey._find_race, self, blocks) or self.race
        return self.race

    async def overruns(self) -> dict[int, list[Overrun]]:
        """By array: how far the launch is sure to reach outside it."""
        return await self._recall(Survey._find_overruns, self)

    async def _recall(self, work: Callable[..., T], worker: object, *arguments: Hashable) -> T:
        budget = self._budget

        def charged() -> T:
            with budget:
                return work(worker, *arguments)

        if not (answer := self._answers.get(key := (work, arguments))):
            answer = remember(self._answers, key, in_background(charged), _ANSWERS_KEPT)
        await answer.settled()
        if answer.error:
            raise answer.error.with_traceback(None)
        value: T = answer.value
        return value

    def _footprints(self, block: NDRange) -> list[Footprint]:
        started, spent = time.perf_counter(), steps.spent()
        found = [reading.with_proofs(block) for reading in self._readings]
        self.block_seconds = min(self.block_seconds, time.perf_counter() - started)
        self._block_steps = min(self._block_steps, steps.spent() - spent)
        for reading, by_array in zip(self._readings, found):
            for number, (_, proof) in enumerate(by_array):
                for verb, by_block in self._proven.get(number, {}).items():
                    inside = proof.get(verb, EMPTY) & Region.span(0, self._sizes[number])
                    by_block[block] = by_block.get(block, EMPTY) | inside
                for overrun in find_overruns(proof, self._sizes[number]):
                    known = self._overruns.get(key := (number, overrun.is_past_end))
                    if not known or overrun.distance > known[0].distance:
                        self._overruns[key] = overrun, reading, block
        return [functools.reduce(Footprint.joined, (f for f, _ in each)) for each in zip(*found)]

    def _find_race(self, blocks: tuple[NDRange, ...]) -> Race | None:
        for number, proven in self._proven.items():
            if clash := find_clash(*([proven[verb][b] for b in blocks] for verb in (READ, WRITE))):
                places = (
                    self._readings[0].place_of(blocks[piece], number, verb, clash.region)
                    for piece, verb in ((clash.reader, READ), (clash.writer, WRITE))
                )
                return Race(number, *places)
        return None

    def _find_overruns(self) -> dict[int, list[Overrun]]:
        if self.cutter.doubts:  # an index that overflows in the whole range may not in one group
            size, local, offset = self.cutter.whole
            last = tuple(start + n - each for n, each, start in zip(size, local, offset))
            for corner in offset, last:
                self._footprints(NDRange(local, local, corner))
        placed: dict[int, list[Overrun]] = {}
        for (number, _), (overrun, reading, block) in self._overruns.items():
            byte = overrun.furthest_byte(self._sizes[number])
            place = reading.place_of(block, number, overrun.verb, byte)
            placed.setdefault(number, []).append(overrun._replace(place=place))
        return placed


class Surveys:
    """A scalar that bears on no index, such as a time, is left out of the key once it changes."""

    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self._known: dict[Hashable, Survey] = {}
        self._latest: Sequence[Argument] = ()
        self._masks: list[frozenset[int]] = [frozenset()]  # scalars left out together; most first
        self._varying: set[int] = set()
        self._relevant: set[int] = set()
        self.made = 0
        self.seconds = 0.0  # about what the latest cost, with its pieces

    def find(self, launch: Hashable, arguments: Sequence[Argument]) -> Survey | None:
        return self._known.get((launch, *(self.class_of(launch, arguments) or ())))

    def classes(self, arguments: Sequence[Argument]) -> Iterator[tuple[Hashable, ...]]:
        """The classes that these arguments belong to. All in one class have the same footprints."""
        return (tuple(_masked(arguments, mask)) for mask in self._masks)

    def class_of(
        self, launch: Hashable, arguments: Sequence[Argument]
    ) -> tuple[Hashable, ...] | None:
        """The one of `classes` whose footprints are known, if there is one."""
        return next(
            (each for each in self.classes(arguments) if (launch, *each) in self._known), None
        )

    async def get(self, launch: Launch, arguments: Sequence[Argument]) -> Survey:
        """With a new budget for whatever it is asked next."""
        if not (survey := self.find(launch, arguments)):
            return await self._make(launch, arguments, steps.USUAL)
        survey.renew_budget()
        return survey

    async def improve(
        self, survey: Survey, launch: Launch, arguments: Sequence[Argument]
    ) -> Survey:
        """Replaces the survey with one that has a generous budget."""
        self._known = {key: each for key, each in self._known.items() if each is not survey}
        return await self._make(launch, arguments, steps.GENEROUS)

    async def _make(self, launch: Launch, arguments: Sequence[Argument], size: int) -> Survey:
        kernels, whole, operands = launch
        retraced = 0

        def traces(given: Sequence[Argument]) -> list[Trace]:
            return [self._analysis.trace(kernel, whole, given) for kernel in kernels]

        def traces_without(mask: frozenset[int]) -> list[Trace]:
            """On a budget like the first trace's, or the two could not be compared."""
            nonlocal retraced
            with steps.Budget(size) as budget:
                found = traces(_masked(arguments, mask))
            retraced += budget.spent
            return found

        def can_retrace() -> bool:
            return retraced < steps.USUAL // 4  # the next launch can go on from here

        def work() -> tuple[Sequence[Argument], Survey]:
            started, budget = _clock(), steps.Budget(size)
            with budget:
                exact = traces(arguments)
            masks = (m for m in self._masks if m and can_retrace() and traces_without(m) == exact)
            mask = next(masks, frozenset[int]())
            pairs = enumerate(zip(arguments, self._latest))
            self._varying |= {n for n, (new, old) in pairs if type(new) is bytes and new != old}
            for number in sorted(self._varying - self._relevant - mask):
                if traces_without(mask | {number}) == exact:
                    mask |= {number}
                else:
                    self._relevant.add(number)
                if not can_retrace():
                    break
            self._masks = sorted({*self._masks, mask}, key=len, reverse=True)
            with budget:
                survey = self._known.get((launch, *arguments))
                survey = survey or Survey(exact, whole, operands, budget)
            self._latest = arguments
            self.seconds = _clock() - started + _TYPICAL_BLOCKS * survey.block_seconds
            return _masked(arguments, mask), survey

        key, survey = await in_background(work).result()
        self.made += 1
        held = sum(each.cutter.spans_held for each in self._known.values())
        while held > _SPANS_KEPT:
            held -= self._known.pop(next(iter(self._known))).cutter.spans_held
        kept: Survey = remember(self._known, (launch, *key), survey, _SURVEYS_KEPT)
        return kept


def _masked(arguments: Sequence[Argument], numbers: frozenset[int]) -> Sequence[Argument]:
    return [VARYING if number in numbers else each for number, each in enumerate(arguments)]
