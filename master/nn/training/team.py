"""Chooses the devices that train a network, and how many samples of each batch they take."""

from __future__ import annotations

import itertools
import time
import weakref
from collections.abc import Mapping

from ...ops.builtin import Room
from ...ops.tensor.methods import MOVE_COST
from ...plan.caching import cached
from ...plan.costs import apportion, capped
from ...plan.graphs import Routine
from ...plan.rates import Rate
from ...plan.totals import Recruit, choose_team
from ...runtime.context import Context
from ...runtime.device import RemoteDevice
from .passes import Recipe
from .step import Lineup, StepBuilder

_PLANNERS_KEPT, _ROUTINES_KEPT = 16, 8
_PASSES = 3  # forward, and the two gradients
_MOVES_PER_WEIGHT = 4  # in packing and updating
_STATE_COPIES = 10  # of the weights: two versions, moments, gradient, inbox and packed forms
# Dealing again moves data, so it must save this part of each step, and pay for itself this soon.
# It also waits until the old deal has lost as much time as it takes, since speeds may soon change.
_LEAST_GAIN, _PAYBACK_SECONDS = 0.08, 20.0
_FRESH_BYTES_PER_SECOND, _LONGEST_JOB_SECONDS = 1e8, 5.0
_WEIGHT = 0.3  # of a new measurement
# How many timings of a team's steps are needed, and how long they hold.
_TIMINGS, _STALE_SECONDS = 4, 120.0

Slots = dict[RemoteDevice, range]


class TeamPlanner:
    """Plans the steps of one recipe. It keeps its measurements and routines between jobs."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.sample_work = _PASSES * recipe.chain.work
        self.slots: Slots = {}
        self._lost = self._dealt_at = 0.0  # the seconds that keeping those slots has lately cost
        self._speeds: weakref.WeakKeyDictionary[RemoteDevice, Rate] = weakref.WeakKeyDictionary()
        self._timings: dict[frozenset[RemoteDevice], list[tuple[float, float]]] = {}
        self._routines: dict[tuple[Lineup, int], Routine] = {}  # least recently used first

    @classmethod
    def of(cls, context: Context, recipe: Recipe) -> TeamPlanner:
        planners: dict[object, TeamPlanner] = context.memos.setdefault(cls, {})
        return cached(planners, (recipe, context.scope), _PLANNERS_KEPT, lambda: cls(recipe))

    def routine(self, lineup: Lineup, batch: int) -> Routine:
        def build() -> Routine:
            return StepBuilder(self.recipe, lineup).build(batch)

        return cached(self._routines, (lineup, batch), _ROUTINES_KEPT, build)

    def speed(self, device: RemoteDevice) -> float:
        """The device's speed in training, as a share of its rate on matmul."""
        usual = max((rate.value for rate in self._speeds.values()), default=0.5)
        return self._speeds.get(device, Rate()).current(usual, time.monotonic())

    def observe_speed(self, device: RemoteDevice, speed: float) -> None:
        self._speeds.setdefault(device, Rate()).observe(speed, _WEIGHT, time.monotonic())

    def observe_step(self, team: Slots, seconds: float) -> None:
        key, now = frozenset(team), time.monotonic()
        timings = {**self._timings, key: [*self._timings.get(key, ())[-_TIMINGS:], (now, seconds)]}
        self._timings = {
            k: each for k, each in timings.items() if each[-1][0] > now - _STALE_SECONDS
        }

    def _step_seconds(self, team: frozenset[RemoteDevice]) -> float:
        """The time that a team's step takes, or 0 if it is not yet known.

        It is the best of several, since a compile or a busy moment must not condemn a team.
        """
        timings = self._timings.get(team, ())
        return min(seconds for _, seconds in timings) if len(timings) >= _TIMINGS else 0

    def deal(
        self,
        rates: Mapping[RemoteDevice, float],
        rooms: Mapping[RemoteDevice, Room],
        data_bytes: int,
        always_split: bool,
    ) -> Slots:
        """Chooses the team and its slots. The last choice stays unless a change would pay."""
        chain, slots = self.recipe.chain, self.recipe.layout.slots
        state = _STATE_COPIES * chain.size * chain.dtype.itemsize
        held = data_bytes + bool(chain.norms) * slots * chain.working_size * chain.dtype.itemsize
        caps = {
            device: min(0.8 * max(room.memory - state, 1), room.largest_buffer) / held
            for device, room in rooms.items()
        }
        team = self._team(rates, caps, always_split)
        shares = capped({device: rates[device] for device in team}, caps)
        weights = [shares[device] for device in team]
        counts = dict(zip(team, apportion(slots, weights)))
        now = time.monotonic()
        waited, self._dealt_at = min(now - self._dealt_at, _LONGEST_JOB_SECONDS), now
        if self.slots.keys() == counts.keys():
            old = {device: len(run) for device, run in self.slots.items()}
            before, after = (max(n / rates[d] for d, n in each.items()) for each in (old, counts))
            moved = sum(
                max(counts[d] - n, 0) / d.link.pipe.bytes_per_second for d, n in old.items()
            )
            least = _LEAST_GAIN + moved * data_bytes / slots / _PAYBACK_SECONDS
            fits = all(n <= max(caps[device] * slots, counts[device]) for device, n in old.items())
            # A device whose slots change gets all its samples anew, in fresh memory.
            cost = max(counts.values()) / slots * data_bytes / _FRESH_BYTES_PER_SECOND
            is_better = after <= (1 - least) * before
            self._lost = (self._lost + (1 - after / before) * waited) * is_better
            if fits and not (is_better and self._lost >= cost):
                return self.slots
        self._lost = 0.0
        # Those that stay keep their order, and so most of their samples.
        team = [*(d for d in self.slots if d in counts), *(d for d in team if d not in self.slots)]
        edges = [0, *itertools.accumulate(counts[device] for device in team)]
        self.slots = dict(zip(team, map(range, edges, edges[1:])))
        return self.slots

    def _team(
        self, rates: Mapping[RemoteDevice, float], caps: dict[RemoteDevice, float], is_all: bool
    ) -> list[RemoteDevice]:
        recipe, chain = self.recipe, self.recipe.chain
        work, repeated = recipe.layout.slots * self.sample_work, _MOVES_PER_WEIGHT * chain.size
        recruits = {}
        for device, rate in rates.items():
            # Noise must not swap a member for its like.
            rate *= 1 + _LEAST_GAIN * 2 * (device in self.slots)
            link = device.link.pipe.bytes_per_second
            recruits[device] = Recruit(work / rate, MOVE_COST * repeated / rate, link)
        most = min(len(recruits), recipe.layout.slots)
        room = itertools.accumulate(caps[d] for d in sorted(recruits, key=recruits.__getitem__))
        least = min(most if is_all else 1 + sum(each < 1 for each in room), most)
        return choose_team(
            recruits,
            [len(bucket) * chain.dtype.itemsize for bucket in recipe.buckets],
            1 + 2 * chain.norms,
            range(least, most + 1),
            self._step_seconds,
        )
