"""How fast the master's own link and each node's are, judged from the transfers that jobs make."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator

from node import wire

from ..plan.rates import Rate
from .outcome import Outcome

_MEASURABLE_BYTES = 256 << 10
_GUESSED_BYTES_PER_SECOND = 100e6
_UNTRIED_WIDTH = 4  # the master's link is taken to feed this many nodes, until several have run
_CONTENDED = 1.3  # transfers at once, on average
_UNFAIR = 5  # TCP may give one transfer this much less than its share
_PERIOD_SECONDS = 1.0
_FULL_LOAD = 2.5  # over 1, to cover the pause between one transfer and the next
_STUCK_SECONDS, _OVERDUE = 0.02, 3


class _Direction:
    """The uploads, or the downloads, that are under way on the master's link."""

    def __init__(self) -> None:
        self.slots: dict[Outcome, float] = {}  # with the part of the trunk that each could fill
        self.active = self.period_bytes = self.period_transfers = 0
        self.period_start = self.period_load = self._load = self._at = 0.0

    def load(self) -> float:
        """Returns the seconds of all transfers so far, added up."""
        now = time.perf_counter()
        self._load += self.active * (now - self._at)
        self._at = now
        return self._load

    def begin_period(self) -> None:
        self.period_transfers = 0
        self.period_load, self.period_start, self.period_bytes = self.load(), time.perf_counter(), 0


class Trunk:
    """The master's link, which all its transfers share."""

    def __init__(self) -> None:
        self.links = 0
        self.relays = 0  # so far. They crowd the nodes' links as another transfer would.
        self._directions = {wire.UPLOAD: _Direction(), wire.DOWNLOAD: _Direction()}
        self._rate = Rate()  # with several transfers at once
        self._best_link = Rate()  # that link's own

    @property
    def bytes_per_second(self) -> float:
        best = self.untried_link()
        return max(self._rate.current(_UNTRIED_WIDTH * best, time.monotonic()), best)

    def untried_link(self) -> float:
        """The speed to assume for a node's link: the best so far, or it might never be tried."""
        return self._best_link.value or self._rate.value or _GUESSED_BYTES_PER_SECOND

    @contextlib.asynccontextmanager
    async def slot(self, kind: str, nbytes: int, link_speed: float) -> AsyncIterator[None]:
        """Admits only enough transfers to fill the link, in the order in which they came.

        More would overflow its queue, and a lost control message holds up a node for long.
        """
        slots, loop = self._directions[kind].slots, asyncio.get_running_loop()
        turn = Outcome()

        def admit() -> None:
            load = 0.0
            for other, share in slots.items():
                if load > _FULL_LOAD:
                    return
                other.settle()
                load += share

        def leave() -> None:
            slots.pop(turn, None)
            admit()

        slots[turn] = min(link_speed / self.bytes_per_second, 1)
        admit()
        try:
            await turn.settled()
            # One that is stuck must not keep the others waiting.
            timer = loop.call_later(_STUCK_SECONDS + _OVERDUE * nbytes / link_speed, leave)
            try:
                yield
            finally:
                timer.cancel()
        finally:
            leave()

    @contextlib.contextmanager
    def carrying(self, kind: str, nbytes: int, link: Rate) -> Iterator[None]:
        """Times a transfer, and updates the speeds of its node's link and of the master's."""
        relays = self.relays
        direction = self._directions[kind]
        if not direction.active:
            direction.begin_period()
        load, started = direction.load(), time.perf_counter()
        direction.active += 1
        try:
            yield
        finally:
            load = direction.load() - load
            direction.active -= 1
        direction.period_bytes += nbytes
        direction.period_transfers += 1
        seconds = time.perf_counter() - started
        self._judge_trunk(direction)
        if nbytes >= _MEASURABLE_BYTES:
            self._judge_link(link, nbytes, seconds, load / seconds + (self.relays != relays))

    def _judge_trunk(self, direction: _Direction) -> None:
        seconds = time.perf_counter() - direction.period_start
        # Bytes count when their transfer ends, so those under way must be a small part.
        is_long = seconds > _PERIOD_SECONDS and direction.period_transfers > 8 * direction.active
        if is_long or not direction.active:
            is_contended = direction.load() - direction.period_load > _CONTENDED * seconds
            if is_contended and direction.period_bytes >= _MEASURABLE_BYTES:
                nbytes = direction.period_bytes
                self._rate.observe(nbytes / seconds, _weight(nbytes), time.monotonic())
            direction.begin_period()

    def _judge_link(self, link: Rate, nbytes: int, seconds: float, transfers: float) -> None:
        speed, now, usual = nbytes / seconds, time.monotonic(), self.untried_link()
        # A transfer that had its share of the trunk shows only that its link is no slower.
        had_its_share = transfers > _CONTENDED and _UNFAIR * speed * transfers > self._rate.value
        if had_its_share and speed < link.current(usual, now):
            return
        link.observe(speed, _weight(nbytes), now, usual if transfers > _CONTENDED else 0)
        if link.value > self._best_link.current(0, now):
            self._best_link = link


def _weight(nbytes: int) -> float:
    return min(nbytes / (8 * _MEASURABLE_BYTES), 1) / 2
