"""Decides which pipelines run a network that is too large for one device, and remembers them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from ..ops.builtin import Room
from ..plan.caching import cached
from ..plan.costs import interleave
from ..plan.cuts import Candidate, StageCost, StageCutter
from ..plan.micro_batches import Dealing, deal_batches, sizes_up_to
from ..plan.pipelines import (
    FULL_DEPTH,
    LayerNeeds,
    StageGraph,
    layer_needs,
    stage_graph,
    stage_needs,
)
from ..plan.tiles import steps_of
from ..runtime.device import RemoteDevice
from ..runtime.execute.job import Pipeline, PipelineStage
from ..runtime.execute.workspace import holds
from ..runtime.memory.buffer import Buffer
from .graph.network import Form
from .runnable import Runnable

T = TypeVar("T")

_RESULTS_KEPT = 256  # for each network
_CLEARLY_FASTER = 0.9  # estimates are rough
_LINK_NOISE = 8  # links of one speed can measure so many times apart while weights are sent
_SHARE_OF_LOADING = 0.5  # weights stay for later calls, so one call bears only part of their cost


class Setting(NamedTuple):
    """A device, with its room and the form of its launches."""

    device: RemoteDevice
    room: Room
    form: Form


Cut = dict[Setting, StageCost]  # a pipeline's stages, in order


class StageMemo:
    """Where a model's weights were put. Later calls, of any size, leave them there if they can."""

    def __init__(self) -> None:
        self.orders: list[list[RemoteDevice]] = []  # the devices of each pipeline
        self.held: weakref.WeakKeyDictionary[RemoteDevice, weakref.WeakSet[Buffer]]
        self.held = weakref.WeakKeyDictionary()
        self.version = 0  # changes with `held`
        self.settled_for: Hashable = None  # what no other cut was found to suit better
        self.lost_seconds = 0.0  # that calls would have saved, had more weights been sent
        self.results: weakref.WeakKeyDictionary[Runnable, dict[Hashable, Any]]
        self.results = weakref.WeakKeyDictionary()


class _Option(NamedTuple):
    cuts: list[Cut]
    dealing: Dealing
    loading: float  # seconds to send the weights that its devices lack
    layout: list[Cut] | None  # all the pipelines that it is some of; None for whole networks


class StagePlanner:
    """Plans one call's pipelines."""

    def __init__(
        self,
        network: Runnable,
        input_ports: int,
        memo: StageMemo,
        rates: Mapping[RemoteDevice, float],
        setting: Callable[[RemoteDevice, list[RemoteDevice]], Setting],
        always_split: bool,
    ) -> None:
        """`rates` lists the devices. `setting` takes one, and all that are used with it."""
        self._network, self._input_ports, self._memo = network, input_ports, memo
        self._rates, self._setting, self._always_split = rates, setting, always_split
        self._links = _link_speeds(rates)
        self._results = memo.results.setdefault(network, {})

    def plan(self, samples: range, whole_on: list[RemoteDevice]) -> list[Pipeline]:
        """Returns none if nothing fits, or if it is better to run all of it on `whole_on`."""
        memo, count = self._memo, len(samples)
        wholes = [self._whole(self._setting(device, whole_on)) for device in whole_on]
        options = self._options(wholes, count, None)
        kept = self._kept()
        options += self._options(kept, count, kept)
        if (state := (frozenset(self._rates), len(kept))) != memo.settled_for or not kept:
            fresh = self._fresh()
            if self._always_split or self._speed(kept) < _CLEARLY_FASTER * self._speed(fresh):
                options += self._options(fresh, count, fresh)
            else:
                memo.settled_for = state
        if not options:
            return []
        chosen = self._choose(options)
        if chosen.layout is None:
            return []
        if chosen.layout is not kept:
            memo.orders = [[setting.device for setting in cut] for cut in chosen.layout]
            memo.settled_for = frozenset(self._rates), len(memo.orders)
            memo.held.clear()
        self._note_held(chosen.layout)
        return self._pipelines(chosen, samples)

    def _kept(self) -> list[Cut]:
        """The last cut's pipelines that still have all their devices, and room for this input."""
        memo = self._memo
        memo.orders = [own for own in memo.orders if not any(d.link.ended.done for d in own)]
        orders = [order for order in memo.orders if all(device in self._rates for device in order)]
        team = [device for order in orders for device in order]
        cuts = [self._refit(tuple(self._setting(d, team) for d in order)) for order in orders]
        return [cut for cut in cuts if cut]

    def _refit(self, order: tuple[Setting, ...]) -> Cut:
        key = "refit", order, self._memo.version
        return self._cached(key, lambda: self._cutter(order).refit(order) or {})

    def _fresh(self) -> list[Cut]:
        """Cuts the network anew. Devices share their node's memory, so fewer may do better."""

        def cut(team: list[RemoteDevice]) -> list[Cut]:
            order = tuple(self._setting(device, team) for device in team)
            key = "fresh", order, self._memo.version
            return self._cached(key, lambda: self._cutter(order).pipelines())

        devices = list(self._rates)
        nodes: dict[Hashable, list[RemoteDevice]] = {}
        for device in sorted(devices, key=self._rates.__getitem__, reverse=True):
            nodes.setdefault(device.link, []).append(device)
        teams = [
            [device for device in devices if device in nodes[device.link][:most]]
            for most in range(max(map(len, nodes.values()), default=0), 0, -1)
        ]
        layouts = filter(None, map(cut, teams))
        return (
            next(layouts, []) if self._always_split else max(layouts, key=self._speed, default=[])
        )

    def _cutter(self, settings: Iterable[Setting]) -> StageCutter[Setting]:
        candidates = {
            each: Candidate(
                self._needs(each, 1),
                *self._speeds(each),
                each.room.memory,
                each.room.largest_buffer,
                self._memo.held.get(each.device, ()),
            )
            for each in settings
        }
        return StageCutter(candidates, self._always_split)

    def _whole(self, setting: Setting) -> Cut:
        """All the network, as a pipeline of one stage."""
        needs, ports = self._needs(setting, 1), self._network.port_bytes
        moved = sum(ports[: self._input_ports]), sum(ports[self._input_ports :])
        return {setting: StageCost(range(len(needs)), sum(each.work for each in needs), *moved)}

    def _options(self, cuts: list[Cut], samples: int, layout: list[Cut] | None) -> list[_Option]:
        """Using the first of these pipelines, the first two, and so on."""
        options, loading = [], 0.0
        for count, cut in enumerate(cuts, 1):
            loading += sum(self._loading(setting, cost.layers) for setting, cost in cut.items())
            if dealing := self._deal(cuts[:count], samples, samples):
                options.append(_Option(cuts[:count], dealing, loading, layout))
        return options

    def _choose(self, options: list[_Option]) -> _Option:
        """Sends more weights only once that would have paid, in this call and those before it."""
        memo = self._memo

        def cost(option: _Option) -> tuple[int, float]:
            # Whole networks are preferred, since their devices can take each other's tasks.
            seconds = option.dealing.seconds * (_CLEARLY_FASTER if option.layout is None else 1)
            devices = sum(map(len, option.cuts)) if self._always_split else 0
            unpaid = max(_SHARE_OF_LOADING * option.loading - memo.lost_seconds, 0)
            return -devices, seconds + unpaid

        chosen = min(options, key=cost)
        memo.lost_seconds = max(memo.lost_seconds - _SHARE_OF_LOADING * chosen.loading, 0)
        least = min(option.dealing.seconds for option in options)
        if least < _CLEARLY_FASTER * chosen.dealing.seconds:
            memo.lost_seconds += chosen.dealing.seconds - least
        return chosen

    def _note_held(self, layout: list[Cut]) -> None:
        weights = self._network.weights
        for setting, cost in (item for cut in layout for item in cut.items()):
            needs = self._needs(setting, 1)
            held = self._memo.held.setdefault(setting.device, weakref.WeakSet())
            own = {weight.array for number in cost.layers for weight in needs[number].weights}
            if own != weights.intersection(held):
                held -= weights
                held |= own
                self._memo.version += 1

    def _pipelines(self, option: _Option, samples: range) -> list[Pipeline]:
        """Makes micro-batches smaller until each stage has room for two, or they cannot be."""
        dealing = option.dealing
        while True:
            sizes = dict.fromkeys([dealing.size, len(samples) % dealing.size or dealing.size])
            stages = [[self._stage(*item, sizes) for item in cut.items()] for cut in option.cuts]
            if dealing.size == 1 or all(stage.depth > 1 for own in stages for stage in own):
                break
            smaller = self._deal(option.cuts, len(samples), dealing.size - 1)
            assert smaller  # it has more micro-batches, so each pipeline still gets one
            dealing = smaller
        pipelines = [Pipeline(own, []) for own in stages]
        for owner, part in zip(interleave(dealing.counts), steps_of(len(samples), dealing.size)):
            pipelines[owner].batches.append(samples[part.start : part.stop])
        return pipelines

    def _stage(self, setting: Setting, cost: StageCost, sizes: Iterable[int]) -> PipelineStage:
        """The stage at the greatest depth that fits, or else at a depth of 1."""
        device, room, _ = setting
        needs = stage_needs([self._needs(setting, size) for size in sizes], cost.layers)
        deepest = FULL_DEPTH if needs.largest_buffer <= room.largest_buffer else 1
        depths = (depth for depth in range(deepest, 1, -1) if needs.memory(depth) <= room.memory)
        graphs = {size: self._graph(setting, cost.layers, size) for size in sizes}
        return PipelineStage(device, graphs, needs, next(depths, 1), room.memory)

    def _deal(self, cuts: list[Cut], samples: int, most: int) -> Dealing | None:
        form = next(iter(cuts[0])).form
        usual = min(setting.form.usual_samples for cut in cuts for setting in cut)
        sizes = [size for size in sizes_up_to(samples, usual) if size <= most]
        slowdowns = {size: self._slowdown(form, size) for size in sizes}
        dealing = deal_batches(samples, list(map(self._seconds, cuts)), slowdowns)
        # However many pipelines there are, their inputs share the master's link.
        link = max(self._speeds(next(iter(cut)))[1] for cut in cuts)
        least = samples * sum(self._network.port_bytes[: self._input_ports]) / link
        return dealing and dealing._replace(seconds=max(dealing.seconds, least))

    def _speeds(self, setting: Setting) -> tuple[float, float]:
        """The device's work a second, and its link's bytes a second."""
        return self._rates[setting.device], self._links[setting.device]

    def _seconds(self, cut: Cut) -> list[float]:
        return [cost.seconds(*self._speeds(setting)) for setting, cost in cut.items()]

    def _speed(self, cuts: Sequence[Cut]) -> float:
        """Samples a second, once the pipelines are full."""
        return sum(1 / max(self._seconds(cut)) for cut in cuts)

    def _loading(self, setting: Setting, layers: range) -> float:
        needs, device = self._needs(setting, 1), setting.device
        weights = (weight for number in layers for weight in needs[number].weights)
        missing = {each.array: each.sent for each in weights if not holds(device, each.argument)}
        return sum(missing.values()) / self._links[device]

    def _slowdown(self, form: Form, samples: int) -> float:
        """How many times longer a sample takes among so many than among the form's usual number."""
        work, fewer = self._network.work, form._replace(usual_samples=samples)
        return self._cached(("slowdown", form, samples), lambda: work(fewer) / work(form))

    def _needs(self, setting: Setting, samples: int) -> list[LayerNeeds]:
        form, page = setting.form, setting.room.page
        return self._cached(
            ("needs", form, page, samples),
            lambda: layer_needs(self._network.lowered(form, samples), self._input_ports, page),
        )

    def _graph(self, setting: Setting, layers: range, samples: int) -> StageGraph:
        def make() -> StageGraph:
            lowered, needs = self._network.lowered(form, samples), self._needs(setting, samples)
            graph = stage_graph(lowered, needs, layers, room.traits.shares_host_memory)
            # Or a small call would make the device seem slow.
            return graph._replace(work=graph.work * self._slowdown(form, samples))

        _, room, form = setting
        return self._cached(("graph", form, room, layers, samples), make)

    def _cached(self, key: Hashable, make: Callable[[], T]) -> T:
        result: T = cached(self._results, key, _RESULTS_KEPT, make)
        return result


def _link_speeds(devices: Iterable[RemoteDevice]) -> dict[RemoteDevice, float]:
    """Each device's bytes a second: the most of any link that noise could make look like it."""
    speeds = {device: device.link.pipe.bytes_per_second for device in devices}
    return {
        device: max(other for other in speeds.values() if other < _LINK_NOISE * own)
        for device, own in speeds.items()
    }
