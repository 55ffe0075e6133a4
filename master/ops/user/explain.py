"""Puts a launch's plan into words."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ...analysis.pieces import Cutter, Piece
from ...analysis.solve.footprints import Footprint
from ...analysis.solve.loads import BOUNDED
from ...analysis.solve.proofs import Overrun, Race
from ...plan.regions import Region
from ...plan.tasks import Frame
from ...runtime.device import RemoteDevice
from ...runtime.report import Plan, as_shares, format_size
from .arguments import Array
from .fit import KernelState
from .source import users_line

_OPERATIONS = {"minimum": "min", "maximum": "max"}


def explain(
    kernel: KernelState,
    cutter: Cutter,
    arrays: Sequence[Array],
    pieces: dict[RemoteDevice, list[Piece]],
    left_out: dict[str, str],
    why_whole: str | None,
    overruns: dict[int, list[Overrun]],
) -> Plan:
    """Describes a planned launch: who gets what, which bytes move, and why."""
    every, whole = [piece for listed in pieces.values() for piece in listed], cutter.whole
    frames = {d: list(zip(*(piece.frames for piece in listed))) for d, listed in pieces.items()}
    return Plan(
        kernel.name,
        whole.local,
        as_shares({d.name: sum(piece.work for piece in ps) for d, ps in pieces.items()}),
        {
            device.name: {a.name: _sent(a, device, each) for a, each in zip(arrays, listed)}
            for device, listed in frames.items()
        },
        {
            array.name: _inferred(array, cutter.overall[number])
            + "".join(
                f"; {overrun_in_words(each, array, kernel.source.text)}"
                for each in overruns.get(number, ())
            )
            + doubt_in_words(cutter.doubts.get(number), kernel.source.text)
            for number, array in enumerate(arrays)
        },
        left_out,
        why_whole,
        tuple(d for d, n in enumerate(whole.size) if any(p.range.size[d] < n for p in every)),
        {
            device.name: {
                array.name: _received(
                    array, listed[n], [f for d in frames if d is not device for f in frames[d][n]]
                )
                for n, array in enumerate(arrays)
            }
            for device, listed in frames.items()
        },
    )


def _sent(array: Array, device: RemoteDevice, frames: Sequence[Frame]) -> int:
    needs = [frame.needs for frame in frames]
    if frames[0].is_shared or array.buffer.home is None:
        return array.buffer.missing_from(device, Region.union(needs).shifted(array.start))
    return sum(each.nbytes for each in needs)


def _received(array: Array, frames: Sequence[Frame], others: Sequence[Frame]) -> int:
    written = Region.union([frame.writes for frame in frames])
    if array.buffer.home is None and not frames[0].reductions:  # only to be merged
        written &= Region.union([frame.writes for frame in others])
    return written.nbytes


def _inferred(array: Array, footprint: Footprint) -> str:
    def amount(region: Region) -> str:
        total = array.nbytes
        if region.nbytes == total:
            return f"all {format_size(total)}"
        return f"{format_size(region.nbytes)} of {format_size(total)}"

    if footprint.reductions:
        names = (how.operation.removeprefix("bitwise_") for how, _ in footprint.reductions)
        listed = ", ".join(dict.fromkeys(_OPERATIONS.get(name, name) for name in names))
        return f"reduces into {amount(footprint.writes)} by atomic {listed}, which can be combined"
    unsure = footprint.writes - footprint.overwrites
    verbs = [("reads", footprint.reads)]
    if array.is_written:
        verbs += [("overwrites", footprint.overwrites), ("may write", unsure)]
    return ", ".join(f"{verb} {amount(part)}" for verb, part in verbs if part) or "not touched"


def doubt_in_words(why: str | None, text: str) -> str:
    if not why:
        return ""
    if not (place := re.match(r"(.*?:\d+): (.*)", why)):
        return f"; the analysis stops, since {why}"
    if why.endswith(BOUNDED):
        return f"; bounded by the data that is read at {_quoted(place[1], text)}"
    return f"; the analysis stops at {_quoted(place[1], text)} ({place[2]})"


def overrun_in_words(overrun: Overrun, array: Array, text: str) -> str:
    side = "past the end" if overrun.is_past_end else "before the start"
    where = f", at {_quoted(overrun.place, text)}" if overrun.place else ""
    distance, size = map(format_size, (overrun.distance, array.nbytes))
    return f"{overrun.verb}s {distance} {side} of {array.name} ({size}){where}"


def race_in_words(race: Race, arrays: Sequence[Array]) -> str:
    read, written = (f" (at {each})" if each else "" for each in (race.read_at, race.written_at))
    name = arrays[race.array].name
    return f"work-groups race: one reads bytes of {name}{read} that another writes{written}"


def _quoted(place: str, text: str) -> str:
    file, _, line = place.rpartition(":")
    return f"{place}: `{users_line(text, file, int(line)):.100}`"
