"""Keeps tracing within the budget of steps, and within Python's stack.

Code that cannot bear on an address is skipped. So is code that cannot be followed, and when steps
run short, the costliest. Every variable that it may change and every buffer that it may reach is
then unknown, while the rest of the kernel is still followed.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from .. import steps
from ..frontend.syntax import CAST, AstNode
from .machine import Machine
from .relevance import Relevance
from .storage import Storage
from .values import Pointer, Unsupported, Value, VariableRef

_NODE_STEPS, _THREAD_STEPS = 3, 200
_LEVELS_PER_THREAD, _MOST_THREADS = 48, 200
_FOR_ACCESSES = 1 / 3  # the share of the steps that private arithmetic must leave
_IRRELEVANT = "code that seemed to bear on no address is skipped"


class Effort:
    """Meters the tracer's work, and skips the code that it does not need or cannot follow."""

    def __init__(
        self, kernel: AstNode, machine: Machine, storage: Storage, relevance: Relevance
    ) -> None:
        self._machine, self._storage, self._relevance = machine, storage, relevance
        self._unknowns, self._effects = machine.unknowns, machine.effects
        self.allowance = steps.left()
        self.latest = kernel  # the node that was entered last
        self._level = 0  # in the tree, counted through calls
        self._costs: dict[AstNode, int] = {}  # the steps spent so far on each function and loop

    def descend(self, follow: Callable[[AstNode], Value], node: AstNode) -> Value:
        """Calls `follow(node)`. Deep in the tree it does so on a new thread, for a new stack.

        Python's limit on recursion belongs to the user's program, and so is left as it is.
        """
        self.latest = node
        steps.spend(_NODE_STEPS)
        self._level += 1
        try:
            if self._level % _LEVELS_PER_THREAD:
                return follow(node)
            if self._level > _LEVELS_PER_THREAD * _MOST_THREADS:
                raise Unsupported(node, "the kernel is nested too deeply to follow")
            steps.spend(_THREAD_STEPS)
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(follow, node).result()
        finally:
            self._level -= 1

    @contextlib.contextmanager
    def metered(self, node: AstNode) -> Iterator[None]:
        """Adds the steps of the work inside to the cost of a function or a loop."""
        before = steps.spent()
        yield
        self._costs[node] = self._costs.get(node, 0) + steps.spent() - before

    def is_too_costly(self, node: AstNode) -> bool:
        """Whether a function or a loop has already taken more steps than are left."""
        return self._costs.get(node, 0) > steps.left()

    def skip_irrelevant_call(self, function: AstNode, arguments: Value, call: AstNode) -> bool:
        """Skips a call, if neither its result nor what it can reach bears on an address."""
        return call not in self._relevance and self._skip_irrelevant(function, arguments, call)

    def skip_irrelevant_loop(self, loop: AstNode) -> bool:
        outline = _outline(loop)
        if outline.returns or not outline.is_closed:
            return False
        steps.spend(1 + len(outline.uses) // 4)
        return self._skip_irrelevant(loop, self._all_reached(outline), loop)

    def skip_call(
        self, function: AstNode, arguments: Value, call: AstNode, fault: Unsupported | None = None
    ) -> Value:
        """Gives up on all that a call can reach, and returns an unknown result."""
        self._give_up(function, arguments, call, fault)
        return self._unknowns.any(call.type, *_blame(call, fault))

    def skip(self, code: AstNode, fault: Unsupported | None = None) -> bool:
        """Skips a statement or an expression, for a `fault` or else for lack of steps.

        Returns False if it cannot, as when a `goto` leaves it.
        """
        outline = _outline(code)
        steps.spend(outline.size // 2)
        if outline.is_closed:
            self._give_up(code, self._all_reached(outline), code, fault)
        return outline.is_closed

    def skip_if_short(self, expression: AstNode) -> bool:
        """Skips private arithmetic, such as a hash's rounds, to keep steps for the accesses."""
        if steps.left() > _FOR_ACCESSES * self.allowance:
            return False
        return not any(map(_may_give_index, expression.walk())) and self.skip(expression)

    def adds_nothing(self, statement: AstNode) -> bool:
        """Whether a statement names buffers, but only ones that have escaped already."""
        held = [self._machine.variables.get(each.declaration) for each in statement.walk()]
        steps.spend(len(held) // 2)
        buffers = {n for each in held if type(each) is Pointer for n in each.targets if n >= 0}
        return bool(buffers) and buffers <= self._effects.escapes.keys()

    def _all_reached(self, outline: _Outline) -> Value:
        variables = self._machine.variables
        return tuple([self._reached(*use) for use in outline.uses if use[0] in variables])

    def _reached(self, name: int, is_loaded: bool) -> Value:
        """Gives what code can change by this use of a variable: that, or what it points to."""
        if not is_loaded or self._storage.types[name].kind == "array":
            return VariableRef(name)
        self._machine.note_use(VariableRef(name), is_write=False)
        return self._machine.variables[name]

    def _skip_irrelevant(self, code: AstNode, reached: Value, node: AstNode) -> bool:
        values, seen = [reached], set()
        for value in values:  # grows as it goes
            if type(value) is Pointer and max(value.targets) >= 0:
                return False
            if type(value) is tuple:
                values += value
            elif type(value) is VariableRef and value.variable not in seen:
                if value.variable in self._relevance:
                    return False
                seen.add(value.variable)
                values.append(self._machine.variables.get(value.variable))
        if self._relevance.hazard_in(code):
            return False
        self._machine.escape(reached, node, _IRRELEVANT)
        return True

    def _give_up(
        self, code: AstNode, reached: Value, node: AstNode, fault: Unsupported | None
    ) -> None:
        if not fault:
            steps.note_shortage()
        self._machine.escape(reached, *_blame(node, fault))
        self._effects.signal(self._relevance.hazard_in(code))


class _Outline(NamedTuple):
    """What must be known of some code in order to skip it."""

    size: int
    uses: list[tuple[int, bool]]  # of each variable that it names: whether it is only loaded
    is_closed: bool  # no jump but `return` can leave it
    returns: bool


@functools.lru_cache(maxsize=1024)
def _outline(code: AstNode) -> _Outline:
    nodes = list(code.walk())
    kinds = {each.kind for each in nodes}
    uses = ((e.declaration, e.parent.kind == CAST) for e in nodes if e.kind == "DECL_REF_EXPR")
    labels = {each.name for each in nodes if each.kind == "LABEL_STMT"}
    is_closed = kinds.isdisjoint(["INDIRECT_GOTO_STMT", "StmtExpr"]) and all(
        each.operands[0].name in labels for each in nodes if each.kind == "GOTO_STMT"
    )
    return _Outline(len(nodes), list(dict.fromkeys(uses)), is_closed, "RETURN_STMT" in kinds)


def _blame(node: AstNode, fault: Unsupported | None) -> tuple[AstNode, str]:
    return (fault.node, fault.why) if fault else (node, steps.RAN_OUT)


def _may_give_index(node: AstNode) -> bool:
    """Whether an expression is a pointer into a buffer, or asks for an id."""
    if node.kind == "CALL_EXPR":
        return node.name.startswith("get_")
    return node.type.points_to_global
