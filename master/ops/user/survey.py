"""Keeps what the analysis has found out about a kernel's launches, so that none pays twice."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from ...net.outcome import Outcome, start_thread
from ...plan.footprints import Footprint, Footprints, Trace
from ...plan.ndrange import NDRange
from ...plan.pieces import Cutter, Operand
from .analysis import LOCK, Analysis
from .builds import Compiled
from .trace.kernel import VARYING, Argument

T = TypeVar("T")

_SURVEYS_KEPT, _SPANS_KEPT = 1024, 1 << 21
_ANSWERS_KEPT = 16
_TYPICAL_BLOCKS = 3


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
        self, traces: Sequence[Trace], whole: NDRange, operands: Sequence[Operand]
    ) -> None:
        sizes = [operand.nbytes for operand in operands]
        self.block_seconds = math.inf  # the least so far, as the first blocks take longest
        readings = [Footprints(trace, whole, sizes) for trace in dict.fromkeys(traces)]

        def footprints(block: NDRange) -> list[Footprint]:
            started = time.perf_counter()
            by_array = zip(*(reading.of(block) for reading in readings))
            self.block_seconds = min(self.block_seconds, time.perf_counter() - started)
            return [functools.reduce(Footprint.joined, each) for each in by_array]

        self.cutter = Cutter(whole, operands, footprints)
        self.signals = next((trace.signals for trace in traces if trace.signals), None)
        self._answers: dict[Hashable, Outcome] = {}

    async def ask(self, question: Callable[..., T], *arguments: Hashable) -> T:
        """Calls a method of the cutter, or recalls what it said."""
        if not (answer := self._answers.get(key := (question, arguments))):
            answer = in_background(lambda: question(self.cutter, *arguments))
            remember(self._answers, key, answer, _ANSWERS_KEPT)
        await answer.settled()
        if answer.error:
            raise answer.error.with_traceback(None)
        value: T = answer.value
        return value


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
        keys = ((launch, *_masked(arguments, mask)) for mask in self._masks)
        return next(filter(None, map(self._known.get, keys)), None)

    async def make(
        self,
        launch: tuple[tuple[Compiled, ...], NDRange, tuple[Operand, ...]],
        arguments: Sequence[Argument],
    ) -> Survey:
        kernels, whole, operands = launch

        def traces(given: Sequence[Argument]) -> list[Trace]:
            return [self._analysis.trace(kernel, whole, given) for kernel in kernels]

        def work() -> tuple[Sequence[Argument], Survey]:
            started, exact = time.thread_time(), traces(arguments)
            fitting = (m for m in self._masks if not m or traces(_masked(arguments, m)) == exact)
            mask = next(fitting)
            pairs = enumerate(zip(arguments, self._latest))
            self._varying |= {n for n, (new, old) in pairs if type(new) is bytes and new != old}
            for number in self._varying - self._relevant - mask:
                if traces(_masked(arguments, mask | {number})) == exact:
                    mask |= {number}
                else:
                    self._relevant.add(number)
            self._masks = sorted({*self._masks, mask}, key=len, reverse=True)
            survey = self._known.get((launch, *arguments)) or Survey(exact, whole, operands)
            self._latest = arguments
            self.seconds = time.thread_time() - started + _TYPICAL_BLOCKS * survey.block_seconds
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
