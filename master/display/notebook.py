"""Closes the clusters that a notebook has replaced, and that only IPython's history still holds.

A cluster ends with the last reference to it or to its arrays, programs and estimators. But IPython
keeps every result that it showed, and the last error, so each run of a cell would leave its nodes.

After a cell, this does what the cycle collector does, as if the history were gone: it subtracts the
history's references from the reference counts. Any that remain come from elsewhere, be it a name,
a thread or an extension, and keep the cluster open. So what is overlooked here can only keep one.
"""

from __future__ import annotations

import contextlib
import gc
import re
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from ..errors import ClusterError
from ..runtime.context import Context, KeepAlive
from ..runtime.fleet import Fleet
from ..runtime.queue.engine import Engine
from ..runtime.recovery.journal import Journal

_RESULT_NAME = re.compile(r"_{1,3}|_\d+")
_MOST_OBJECTS = 20_000  # followed from one result, which may be any size
_PACKAGE = __name__.partition(".")[0] + "."


@dataclass(eq=False)
class _Watched:
    """A cluster that may have to be closed. It holds nothing that would keep the cluster alive."""

    keep_alive: weakref.ref[KeepAlive]
    engine: Engine
    fleet: Fleet
    state_holders: weakref.WeakSet[Any]
    endings: tuple[Callable[[], object], ...]
    cell: int

    def close(self) -> None:
        """Fetches the estimators' weights from the nodes, and shuts the cluster down."""
        if self.fleet.devices:  # or fetching would wait for a node
            with contextlib.suppress(ClusterError):
                for holder in list(self.state_holders):
                    holder.withdraw()
        for end in self.endings:
            end()


class _Watcher:
    """Looks for replaced clusters after each cell."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._clusters: list[_Watched] = []
        self._cell = self._latest = 0  # this cell's number, and that of the last to make a cluster
        shell.events.register("post_run_cell", self._after_cell)

    def add(self, context: Context, endings: tuple[Callable[[], object], ...]) -> None:
        keep_alive, self._latest = weakref.ref(context.keep_alive), self._cell
        self._clusters.append(
            _Watched(
                keep_alive,
                context.engine,
                context.fleet,
                context.state_holders,
                endings,
                self._cell,
            )
        )

    def _after_cell(self, _: object = None) -> None:
        self._cell += 1
        for each in [each for each in self._clusters if each.engine.closed]:
            self._clusters.remove(each)  # in place, since another thread may be adding one
        replaced = [each for each in self._clusters if each.cell < self._latest]
        if not replaced or self._are_named(replaced):
            return
        gc.collect()  # references from garbage would count too
        forsaken = _held_only_by(self._history, self._shell)
        for each in replaced:
            if id(each.keep_alive()) in forsaken and each.engine.is_idle:
                each.close()

    def _are_named(self, clusters: list[_Watched]) -> bool:
        """Whether the user's variables plainly hold all these clusters.

        That is the usual case with several clusters, and should not cost a collection in each cell.
        """
        ours = [
            value
            for name, value in list(self._shell.user_ns.items())
            if str(type(value).__module__).startswith(_PACKAGE) and not self._is_result(name)
        ]
        reached = _reached(ours, self._shell)
        return all(id(each.keep_alive()) in reached for each in clusters)

    def _is_result(self, name: object) -> bool:
        """Whether IPython set this variable to a result.

        A `_` that the user assigned is not one.
        """
        names, hidden = self._shell.user_ns, self._shell.user_ns_hidden
        return bool(_RESULT_NAME.fullmatch(str(name))) and names.get(name) is hidden.get(name)

    def _history(self) -> list[object]:
        """An item for each reference that IPython keeps to a result or to the last error."""
        shell = self._shell
        names, hidden = dict(shell.user_ns), dict(shell.user_ns_hidden)
        holders = [
            (shell.displayhook, "_ __ ___"),
            (shell.last_execution_result, "result error_in_exec"),
            (shell.InteractiveTB, "tb"),
            (sys, "last_exc last_value last_traceback"),
        ]
        return [
            *names.get("_oh", {}).values(),
            *(value for name, value in names.items() if self._is_result(name)),
            *(value for name, value in hidden.items() if _RESULT_NAME.fullmatch(name)),
            *(
                getattr(holder, "__dict__", {}).get(name)
                for holder, listed in holders
                for name in listed.split()
            ),
        ]


_watcher: _Watcher | None = None


def watch(context: Context, *endings: Callable[[], object]) -> None:
    """Under IPython, calls `endings` once this cluster is replaced and only history holds it."""
    global _watcher
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if shell is not None and sys.implementation.name == "cpython":
        _watcher = _watcher or _Watcher(shell)
        _watcher.add(context, endings)


def _reached(roots: Iterable[object], shell: Any) -> dict[int, object]:
    """Finds the objects that the roots refer to, by id.

    It stops at modules, classes and the shell.
    """
    modules = [each for each in list(sys.modules.values()) if type(each) is ModuleType]
    walls = {id(shell), id(shell.user_ns), *(id(vars(module)) for module in modules)}
    found: dict[int, object] = {}
    for root in roots:
        level, room = [root], _MOST_OBJECTS
        while level and room:
            fresh = {
                id(each): each
                for each in level[:room]
                if gc.is_tracked(each)
                and id(each) not in found
                and id(each) not in walls
                and not issubclass(type(each), (type, ModuleType, Engine, Fleet, Journal))
                and not _is_bulky(each)
            }
            found.update(fresh)
            level, room = gc.get_referents(*fresh.values()), room - len(fresh)
    return found


def _is_bulky(thing: Any) -> bool:
    """Whether it is a container too large to follow. Its items could hide a cluster beside it."""
    return type(thing) in (list, tuple, dict, set) and len(thing) > _MOST_OBJECTS // 10


def _held_only_by(history: Callable[[], list[object]], shell: Any) -> set[int]:
    """The ids of objects that would be garbage without the references that `history` lists."""
    # The first has no other reference, so its count is what the counting itself adds.
    objects = [object(), *_reached(history(), shell).values()]
    counts = list(map(sys.getrefcount, objects))  # in one step, so no thread runs in between
    children = {id(each): list(map(id, gc.get_referents(each))) for each in objects}
    known = Counter(map(id, history()))
    for each in children.values():
        known.update(each)
    held = [key for key, count in zip(map(id, objects), counts) if count - counts[0] != known[key]]
    while held:
        held += children.pop(held.pop(), ())
    return set(children)
