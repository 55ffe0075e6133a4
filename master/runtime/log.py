"""What has been done to a group of cluster arrays since their bases."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Union

from ..net.outcome import Outcome
from ..net.pipes import Bytes
from ..plan.regions import EMPTY, Region
from .durable import DurableStore
from .store import Store

if TYPE_CHECKING:
    from .fleet import Scope
    from .operation import Operation
    from .report import Tally

_NO_INPUTS: Mapping[Store, Bytes] = MappingProxyType({})


class Deed(ABC):
    """An operation that computes on the nodes, and can be done again."""

    def __init__(
        self, label: str, reads: Collection[Store], writes: Collection[Store], scope: Scope
    ) -> None:
        self.label, self.reads, self.writes, self.scope = label, reads, writes, scope
        self.inputs = _NO_INPUTS  # what its NumPy arrays held before it
        self.nbytes = 0  # of those
        self.seconds = 0.0  # in kernels
        self.error: BaseException | None = None  # if it has failed for good
        self.tally: Tally | None = None  # until its operation ends
        self.verdict: Outcome | None = None  # while only a replay can tell whether it succeeds
        self.is_suspect = False  # it may be what crashed, or what a device refused
        self.setbacks = 0

    @property
    def is_racy(self) -> bool:
        """Whether doing it again may give another result, even on the same device."""
        return False

    @abstractmethod
    async def run(self, operation: Operation, scope: Scope) -> None: ...

    def resolve(self) -> None:
        verdict, self.verdict = self.verdict, None
        if verdict:
            verdict.settle()


class Patch:
    """Values that the master has seen in an array, because the user wrote them or read them."""

    def __init__(self, store: DurableStore, region: Region, contents: Bytes) -> None:
        self.store, self.region, self.contents = store, region, contents
        self.nbytes, self.seconds = region.nbytes, 0.0
        self.is_whole = region.nbytes == store.nbytes
        self.reads: Collection[Store] = ()
        self.writes: Collection[Store] = (store,)


Entry = Union[Deed, Patch]


def durable(stores: Iterable[Store]) -> list[DurableStore]:
    return [store for store in stores if type(store) is DurableStore]


class Log:
    """Arrays that are used together share one. Work on other arrays never waits for it."""

    def __init__(self) -> None:
        self.stores: dict[DurableStore, None] = {}
        self.entries: list[Entry] = []
        self.running = 0  # operations on its arrays
        self.hold: Outcome | None = None  # while set, no more may start
        self.drained = Outcome()  # of running operations, since the hold began
        self.wants_checkpoint = False
        self.interrupt: Callable[[], object] = bool  # makes a replay start again

    @property
    def nbytes(self) -> int:
        """Of the master's memory or disk, that a checkpoint would free."""
        bases = (store.base for store in self.stores if store.is_freed)
        freed = sum(len(base) for base in bases if base is not None)
        return freed + sum(entry.nbytes for entry in self.entries)

    def absorb(self, other: Log) -> None:
        """They have had no array in common, so either's entries may come first."""
        for store in other.stores:
            store.log = self
        self.stores.update(other.stores)
        self.entries += other.entries
        self.running += other.running

    def prune(self) -> None:
        """Drops the entries that no live array and no unfinished operation depends on."""
        needed: set[Store] = {store for store in self.stores if not store.is_freed}
        if len(needed) == len(self.stores) and Patch not in map(type, self.entries):
            return
        used, kept = set(needed), []
        for entry in reversed(self.entries):
            is_unfinished = isinstance(entry, Deed) and entry.tally
            if is_unfinished or not needed.isdisjoint(entry.writes):
                kept.append(entry)
                used.update(entry.reads, entry.writes)
                needed.update(entry.reads, entry.writes)
                if isinstance(entry, Patch) and entry.is_whole:
                    needed.remove(entry.store)
        self.entries = kept[::-1]
        for store in [store for store in self.stores if store not in used]:
            if not (store.writer or store.readers):
                self.remove(store)

    def abandon(self, error: BaseException) -> None:
        """Gives up the arrays that have changed, and all that waits for their replay."""
        for store in self.stores:
            if not store.is_freed and any(store in entry.writes for entry in self.entries):
                store.fail(error)
                store.base_errors, store.unsaved = store.errors(), EMPTY
        for entry in self.entries:
            if isinstance(entry, Deed) and entry.verdict:
                entry.error = error
                entry.resolve()
        self.entries.clear()

    def remove(self, store: DurableStore) -> None:
        del self.stores[store]
        store.log, store.is_racy = None, False
        if store.is_freed:
            store.free()
            store.base = None
