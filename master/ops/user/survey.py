"""Keeps the footprints of a kernel's launches, and works out new ones off the event loop."""

from __future__ import annotations

import functools
import itertools
import math
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from ...analysis import steps
from ...analysis.classes import Class
from ...analysis.memo import Memo
from ...analysis.pieces import ArrayTraits, Cutter, Piece
from ...analysis.program import Analysis
from ...analysis.solve.accesses import READ, WRITE, Trace
from ...analysis.solve.footprints import Footprint, Footprints
from ...analysis.solve.loads import Question, sources_in
from ...analysis.solve.proofs import Overrun, Race, find_clash, find_overruns
from ...analysis.templates import Launch, Templates
from ...analysis.trace.inputs import Argument, KnownData
from ...analysis.trace.unknowns import FROM_MEMORY
from ...net.outcome import Outcome, start_thread
from ...plan.ndrange import NDRange
from ...plan.regions import EMPTY, Region

T = TypeVar("T")


LOCK = threading.RLock()  # held for all analysis
SLIGHT_BYTES = 64 << 10  # moving these costs less than finding out which of them are needed
_SURVEYS_KEPT, _SPANS_KEPT = 1024, 1 << 21
_ANSWERS_KEPT, _QUICK_SURVEYS_KEPT = 24, 32
_SPAN_BYTES, _MOST_QUESTIONS = 16, 96
_TYPICAL_BLOCKS = 3
_QUICK_STEPS, _HARD_BLOCK_STEPS = 8000, 30_000  # these limit how long the event loop is held up
_STEP_SECONDS = 1.5e-6
# A thread's own time is missing from some builds for macOS, and is too coarse on Windows.
_clock = time.thread_time if sys.platform == "linux" else time.perf_counter


def remember(memo: dict[Any, T], key: Hashable, value: T, most: int = 64) -> T:
    """Stores the value, and drops the oldest entry if there are `most` already."""
    if len(memo) >= most and key not in memo:
        del memo[next(iter(memo))]
    memo[key] = value
    return value


def in_background(work: Callable[[], object], is_quick: bool = False) -> Outcome:
    """Runs analysis on a thread, so that it holds up no other operation.

    Quick work is done at once if nothing else is being analysed, as a thread would cost more.
    """

    def locked() -> object:
        with LOCK:
            return work()

    if not (is_quick and LOCK.acquire(blocking=False)):
        return start_thread(locked)
    outcome = Outcome()
    try:
        outcome.settle(work())
    except Exception as error:
        outcome.settle(None, error)
    finally:
        LOCK.release()
    return outcome


class _Blocks:
    """Solves the blocks of a launch for every reading of its kernel, and measures the work."""

    def __init__(self, readings: list[Footprints]) -> None:
        self._readings = readings
        self.solved: list[NDRange] = []
        self.is_quick = True  # all of them took little work, and one more would not take long
        self._steps_left = _QUICK_STEPS
        # What a block costs: the least so far, as the first ones cost most.
        self.least_seconds = self.least_steps = math.inf

    def footprints(self, block: NDRange) -> list[Footprint]:
        started, before = time.perf_counter(), steps.spent()
        found = [reading.of(block) for reading in self._readings]
        spent, seconds = steps.spent() - before, time.perf_counter() - started
        cost = sum(reading.cost(block) for reading in self._readings)
        self.solved.append(block)
        self._steps_left -= spent
        self.is_quick &= self._steps_left > 0 and cost < _HARD_BLOCK_STEPS
        self.least_steps = min(self.least_steps, cost)
        reused = max(cost - spent, 0) * _STEP_SECONDS  # a new block would not be spared these
        self.least_seconds = min(self.least_seconds, seconds + reused)
        return [functools.reduce(Footprint.joined, each) for each in zip(*found)]


class Survey:
    """One launch's footprints, as every device that may run it reads the kernel.

    They hold for all the arguments in the class `scalars`, and so does a plan made from them.
    The `budget`, which must be in force, has paid for the traces. Whatever this launch has in
    common with an `earlier` one is taken from that.
    """

    def __init__(
        self,
        scalars: Class,
        traces: Sequence[Trace],
        whole: NDRange,
        operands: Sequence[ArrayTraits],
        budget: steps.StepBudget,
        earlier: Survey | None = None,
    ) -> None:
        self.scalars, self._budget, self._ran_out = scalars, budget, False
        self._memo: Memo = Memo(earlier._memo if earlier else None)
        self._follows_quick: bool = bool(earlier and earlier.is_quick)
        self._sizes = [operand.nbytes for operand in operands]
        self._readings = [
            Footprints(trace, whole, self._sizes, self._memo) for trace in dict.fromkeys(traces)
        ]
        self._blocks = _Blocks(self._readings)
        self.race: Race | None = None  # between the pieces of some cut
        verbs = {(a.buffer, a.use) for trace in traces for a in trace.accesses}
        self._updated = [n for n in range(len(operands)) if {(n, READ), (n, WRITE)} <= verbs]
        self.cutter = Cutter(whole, operands, self._blocks.footprints, self._memo)
        self.signals = next((trace.signals for trace in traces if trace.signals), None)
        self.wanted = tuple({each: None for trace in traces for each in trace.wanted})
        self.questions = self.wanted[:_MOST_QUESTIONS]  # with those that their answers have raised
        self._unsure = [each for trace in traces for each in trace.accesses if not each.is_sure]
        self._answers: dict[Hashable, Outcome] = {}

    @functools.cached_property
    def hangs_on_data(self) -> dict[int, bool]:
        """The arrays whose footprints data may bear on, and whether by an index or a loop."""
        found: dict[int, bool] = {}
        for access in self._unsure:
            if self.wanted or any((e.doubt or "").endswith(FROM_MEMORY) for e in access.variables):
                moves = bool(access.offset.doubt or access.guard)
                found[access.buffer] = moves or found.get(access.buffer, False)
        return found

    @functools.cached_property
    def has_bounded_loops(self) -> bool:
        """Whether the bounds of data tell how long some loop runs."""
        conditions = (each for access in self._unsure if access.guard for each in access.conditions)
        return any(source.summary for each in conditions for source in sources_in(each.variables))

    def ask_too(self, questions: Iterable[Question]) -> bool:
        """Adds to its questions, up to a limit. Returns whether any is new."""
        before = self.questions
        self.questions = tuple(dict.fromkeys([*before, *questions]))[:_MOST_QUESTIONS]
        return self.questions != before

    @property
    def is_quick(self) -> bool:
        return self._blocks.is_quick

    @property
    def block_seconds(self) -> float:
        return self._blocks.least_seconds

    @property
    def may_improve(self) -> bool:
        """Whether a generous budget might give narrower footprints."""
        return (self._ran_out or self._budget.ran_out) and self._budget.size < steps.GENEROUS

    @property
    def affordable_blocks(self) -> float:
        """How many blocks leave room in the budget, as each may take only part of what is left."""
        return self._budget.size / 2 / max(self._blocks.least_steps, 1)

    def renew_budget(self) -> None:
        """Starts a new budget for another launch, whose pieces may differ."""
        self._ran_out |= self._budget.ran_out
        self._budget = steps.StepBudget(self._budget.size)

    async def ask(self, question: Callable[..., T], *arguments: Hashable) -> T:
        """Calls a method of the cutter, or recalls what it said."""
        return await self._recall(question, self.cutter, *arguments)

    async def find_race(self, pieces: Iterable[Piece]) -> Race | None:
        """Finds whether one of these pieces is sure to read what another is sure to write."""
        if self._updated and not self.race and len(blocks := tuple(p.range for p in pieces)) > 1:
            self.race = await self._recall(Survey._find_race, self, blocks) or self.race
        return self.race

    async def overruns(self) -> dict[int, list[Overrun]]:
        """Finds how far the launch is sure to reach outside each array."""
        return await self._recall(Survey._find_overruns, self)

    async def _recall(self, work: Callable[..., T], worker: object, *arguments: Hashable) -> T:
        budget = self._budget

        def charged() -> T:
            with budget:
                return work(worker, *arguments)

        if not (answer := self._answers.get(key := (work, arguments))):
            answer = in_background(charged, self._follows_quick and self.is_quick)
            remember(self._answers, key, answer, _ANSWERS_KEPT)
        await answer.settled()
        if answer.error:
            raise answer.error.with_traceback(None)
        value: T = answer.value
        return value

    def _find_race(self, blocks: tuple[NDRange, ...]) -> Race | None:
        solved = [[each.with_proofs(block) for each in self._readings] for block in blocks]
        for number in self._updated:
            inside = Region.span(0, self._sizes[number])
            proofs = [[reading[number][1] for reading in each] for each in solved]
            reads, writes = (
                [Region.union([p.get(verb, EMPTY) for p in each]) & inside for each in proofs]
                for verb in (READ, WRITE)
            )
            if clash := find_clash(reads, writes):
                places = (
                    self._readings[0].place_of(blocks[piece], number, verb, clash.region)
                    for piece, verb in ((clash.reader, READ), (clash.writer, WRITE))
                )
                return Race(number, *places)
        return None

    def _find_overruns(self) -> dict[int, list[Overrun]]:
        blocks, (size, local, offset) = self._blocks.solved, self.cutter.whole
        if self.cutter.doubts:  # an index that overflows in the whole range may not in one group
            last = tuple(start + n - each for n, each, start in zip(size, local, offset))
            blocks = [*blocks, NDRange(local, local, offset), NDRange(local, local, last)]
        placed: dict[int, list[Overrun]] = {}
        for number, nbytes in enumerate(self._sizes):
            found = [
                (overrun, reading, block)
                for block, reading in itertools.product(blocks, self._readings)
                for overrun in find_overruns(reading.with_proofs(block)[number][1], nbytes)
            ]
            for side in dict.fromkeys(each[0].is_past_end for each in found):
                ours = (each for each in found if each[0].is_past_end == side)
                overrun, reading, block = max(ours, key=lambda each: each[0].distance)
                place = reading.place_of(block, number, overrun.verb, overrun.furthest_byte(nbytes))
                placed.setdefault(number, []).append(overrun._replace(place=place))
        return placed


class Surveys:
    """Keeps one kernel's surveys, by launch and by the class of the arguments."""

    def __init__(self, analysis: Analysis) -> None:
        self._templates = Templates(analysis)
        self._known: dict[tuple[Hashable, Class], Survey] = {}
        self._on_trial: list[tuple[Hashable, Class]] = []  # quick ones that were made only once
        self._made_before: dict[int, None] = {}
        self._latest: Survey | None = None
        self._spans_added = 0  # since they were last counted
        self.made = 0
        self.seconds = 0.0  # about what the latest cost, with its pieces

    def classes(self, arguments: Sequence[Argument]) -> Iterator[Class]:
        """Yields the classes that the arguments belong to. All in one have the same footprints."""
        for classifier in self._templates.classifiers:
            if found := classifier.class_of(arguments):
                yield found

    def find(self, launch: Hashable, arguments: Sequence[Argument]) -> Survey | None:
        """Finds a kept survey that holds for the launch: an exact one rather than a widened one."""
        known = filter(None, [self._known.get((launch, each)) for each in self.classes(arguments)])
        return min(known, key=self._is_widened, default=None)

    async def get(
        self, launch: Launch, arguments: Sequence[Argument], exact: bool = False
    ) -> Survey:
        """Finds or makes the launch's survey, with a new budget for whatever it is asked next.

        Unless it must be `exact`, it may be widened to serve more launches.
        """
        survey = self.find(launch, arguments)
        if not survey or (exact and self._is_widened(survey)):
            return await self._make(launch, arguments, steps.USUAL, self._latest, exact)
        survey.renew_budget()
        return survey

    async def improve(
        self, survey: Survey, launch: Launch, arguments: Sequence[Argument]
    ) -> Survey:
        """Replaces the survey with one that has a generous budget."""
        self._known = {key: each for key, each in self._known.items() if each is not survey}
        return await self._make(launch, arguments, steps.GENEROUS, None, exact=True)

    def _is_widened(self, survey: Survey) -> bool:
        return survey.scalars[0] in self._templates.wide

    async def _make(
        self,
        launch: Launch,
        arguments: Sequence[Argument],
        size: int,
        earlier: Survey | None,
        exact: bool,
    ) -> Survey:
        _, whole, operands = launch

        def work(may_trace: bool) -> Survey | None:
            started = _clock()
            with steps.StepBudget(size) as budget:
                found = earlier and self._templates.instance(launch, arguments, not exact)
                if not found and may_trace:
                    found = self._templates.trace(launch, arguments)
                if not found:
                    return None
                survey = self._known.get((launch, found[0]))
                survey = survey or Survey(*found, whole, operands, budget, earlier)
            self.seconds = _clock() - started + _TYPICAL_BLOCKS * survey.block_seconds
            return survey

        made = None
        if earlier and earlier.is_quick:
            made = await in_background(lambda: work(may_trace=False), is_quick=True).result()
        survey = made or await in_background(lambda: work(may_trace=True)).result()
        key = launch, survey.scalars
        if arguments and type(data := arguments[-1]) is KnownData:  # the key holds its summaries
            survey.cutter.spans_held += sum(each.nbytes for _, each in data.answers) // _SPAN_BYTES
        self.made += 1
        self._make_room()
        # Most quick ones are never wanted again, and would only slow the garbage collector down.
        if made and (mark := hash(key)) not in self._made_before:
            remember(self._made_before, mark, None, _SURVEYS_KEPT)
            self._on_trial.append(key)
            if len(self._on_trial) > _QUICK_SURVEYS_KEPT:
                self._known.pop(self._on_trial.pop(0), None)
        self._latest = remember(self._known, key, survey, _SURVEYS_KEPT)
        return self._latest

    def _make_room(self) -> None:
        """Drops the oldest surveys if they hold too many spans. Counting is slow, so it is rare."""
        self._spans_added += self._latest.cutter.spans_held if self._latest else 0
        if self._spans_added > _SPANS_KEPT // 8:
            self._spans_added = 0
            held = sum(each.cutter.spans_held for each in self._known.values())
            while held > _SPANS_KEPT:
                held -= self._known.pop(next(iter(self._known))).cutter.spans_held
