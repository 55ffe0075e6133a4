"""Keeps tracing within the budget of steps, and within Python's stack.

When steps run short, the costliest code is skipped. Every variable that it may change and every
buffer that it may reach is then unknown, while the rest of the kernel is still followed.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from .. import steps
from ..frontend.syntax import CAST, AstNode
from ..frontend.walk import Walk
from .machine import Machine
from .storage import Storage
from .values import Pointer, Unsupported, Value, VariableRef

_NODE_STEPS, _THREAD_STEPS = 3, 200
_LEVELS_PER_THREAD, _MOST_THREADS = 48, 200
_FOR_ACCESSES = 1 / 3  # the share of the steps that private arithmetic must leave
_JUMPS = "GOTO_STMT", "INDIRECT_GOTO_STMT", "StmtExpr"


class Effort:
    """Meters the tracer's work, and skips the code that it cannot afford."""

    def __init__(self, kernel: AstNode, machine: Machine, storage: Storage) -> None:
        self._kernel, self._machine, self._storage = kernel, machine, storage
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
                raise Unsupported(f"{node.place}: the kernel is nested too deeply to follow")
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

    def skip_call(self, arguments: list[Value], node: AstNode) -> Value:
        """Gives up on all that a call can reach, and returns an unknown result."""
        self._give_up(tuple(arguments), node)
        return self._unknowns.any(node.type, node, steps.RAN_OUT)

    def skip(self, code: AstNode) -> bool:
        """Skips a statement or an expression. Returns False if it cannot, as for a `goto`."""
        nodes = list(code.walk())
        steps.spend(len(nodes) // 2)
        if any(each.kind in _JUMPS for each in nodes):
            return False
        variables, reached = self._machine.variables, []
        for each in nodes:
            if each.kind == "DECL_REF_EXPR" and (name := each.declaration) in variables:
                if (
                    each.parent.kind == CAST and self._storage.types[name].kind != "array"
                ):  # only read
                    self._machine.note_use(VariableRef(name), is_write=False)
                    reached.append(variables[name])
                else:
                    reached.append(VariableRef(name))
        self._give_up(tuple(reached), code)
        return True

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

    @functools.cached_property
    def _hazard(self) -> str | None:
        """Why code that is skipped may let work-groups see each other's work."""
        return Walk(self._machine.tree, self._kernel).why_whole

    def _give_up(self, reached: Value, node: AstNode) -> None:
        steps.note_shortage()
        self._machine.escape(reached, node, steps.RAN_OUT)
        self._effects.signal(self._hazard)


def _may_give_index(node: AstNode) -> bool:
    """Whether an expression is a pointer into a buffer, or asks for an id."""
    if node.kind == "CALL_EXPR":
        return node.name.startswith("get_")
    return node.type.points_to_global
