"""Narrows footprints whose indices come from data, where that is worth reading the data for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from ...analysis.pieces import Cutter
from ...analysis.solve.loads import Question
from ...analysis.templates import Launch
from ...analysis.trace.inputs import KnownData
from ...errors import ClusterError
from ...net.outcome import together
from ...plan.summaries import Summary
from ...runtime.device import RemoteDevice
from ...runtime.memory.summaries import summarize
from ...runtime.tally import Traffic
from .arguments import Array
from .survey import SLIGHT_BYTES, Survey, Surveys, remember

_Inquiry = tuple[frozenset[int], tuple[Question, ...]]  # the readable arrays, and what is asked

_SLIGHT_IF_FORCED = 1 << 10  # bytes that bounds must be able to save
_LEAST_GAIN = 0.02  # of the traffic
_SCANS_ON_TRUST, _SCAN_BYTES_PER_SECOND = 8, 2e9
_MOST_ROUNDS, _INQUIRIES_KEPT = 5, 4


class DataBounds:
    """Gives one kernel's launches surveys that know their data, and learns when that pays."""

    def __init__(self, surveys: Surveys) -> None:
        self._surveys = surveys
        self._inquiries: dict[_Inquiry, None] = {}  # of the latest launches that gained
        self._scans = self._futile = 0  # in all; in a row
        self._seconds = 0.0  # about what the latest scan cost, with its analysis

    def at_hand(self, arrays: Sequence[Array]) -> Iterator[KnownData]:
        """Yields the data that earlier launches used, as far as these arrays still have it."""
        for readable, questions in self._inquiries:
            if (answers := _kept(questions, arrays)) is not None:
                yield KnownData(readable, answers)

    async def narrowed(
        self,
        plain: Survey,
        question: tuple[Launch, list[Any]],
        arrays: Sequence[Array],
        devices: Sequence[RemoteDevice],
        traffic: Traffic,
        is_forced: bool,
    ) -> tuple[Survey, list[Any]]:
        """Gives a survey that is narrower than `plain`, or else that one, with its arguments."""
        _, values = question
        footprints = enumerate(plain.cutter.overall)
        readable = frozenset(n for n, each in footprints if each.reads and not each.writes)
        slight = _SLIGHT_IF_FORCED if is_forced else SLIGHT_BYTES
        if not readable or (stake := _stake(plain, arrays, devices)) <= slight:
            return plain, values
        if is_new := _kept(plain.questions, arrays) is None:
            link = min(device.link.pipe.bytes_per_second for device in devices)
            is_dear = stake / link < self._seconds * (1 + self._futile)
            if is_dear and self._scans >= _SCANS_ON_TRUST and not is_forced:
                return plain, values
            self._scans += 1
        try:
            survey, known = await self._inquire(plain, question, readable, arrays, traffic)
        except ClusterError:  # the launch will meet the same fault, and knows how to go on
            return plain, values
        if not known.answers:
            return plain, values
        parts = max(len(devices), 2)
        before, after = [await each.ask(Cutter.traffic, parts) for each in (plain, survey)]
        is_gain = before - after > max(slight, _LEAST_GAIN * before)
        if is_new:
            scanned = sum(arrays[n].nbytes for n in {q.buffer for q, _ in known.answers})
            self._seconds = self._surveys.seconds + scanned / _SCAN_BYTES_PER_SECOND
            self._futile = 0 if is_gain else self._futile + 1
        if not is_gain:  # and without the data, a graph outlasts changes to it
            return plain, values
        remember(self._inquiries, (readable, tuple(dict(known.answers))), None, _INQUIRIES_KEPT)
        return survey, [*values, known]

    async def _inquire(
        self,
        plain: Survey,
        question: tuple[Launch, list[Any]],
        readable: frozenset[int],
        arrays: Sequence[Array],
        traffic: Traffic,
    ) -> tuple[Survey, KnownData]:
        """Traces the launch again while that raises new questions, as a chain of loads does."""
        launch, values = question
        for _ in range(_MOST_ROUNDS):
            questions = plain.questions
            summaries = await together(_answer(q, arrays[q.buffer], traffic) for q in questions)
            known = KnownData(readable, tuple(zip(questions, summaries)))
            survey = await self._surveys.get(launch, [*values, known], exact=True)
            if not plain.ask_too(survey.wanted):
                break
        return survey, known


async def _answer(question: Question, array: Array, traffic: Traffic) -> Summary:
    return await summarize(array.buffer, question.column.within(array.start, array.nbytes), traffic)


def _kept(
    questions: Sequence[Question], arrays: Sequence[Array]
) -> tuple[tuple[Question, Summary], ...] | None:
    """Answers the questions from the summaries that the arrays have. None if any is missing."""
    answers = []
    for question in questions:
        if question.buffer >= len(arrays):
            return None
        array = arrays[question.buffer]
        column = question.column.within(array.start, array.nbytes)
        if not (summary := array.buffer.summaries.get(column)):
            return None
        answers.append((question, summary))
    return tuple(answers)


def _stake(survey: Survey, arrays: Sequence[Array], devices: Sequence[RemoteDevice]) -> int:
    """Counts the most bytes that bounds could keep from travelling to one device."""
    total = 0
    for number, moves_index in survey.hangs_on_data.items():
        array = arrays[number]
        buffer, changes = array.buffer, array.is_written or array.buffer.version > 1
        if buffer.home is not None or (moves_index and changes and len(devices) > 1):
            total += array.nbytes
        elif moves_index:
            total += max(buffer.missing_from(device, array.region) for device in devices)
    return total
