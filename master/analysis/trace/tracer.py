"""Runs statements and the user's own functions. Both arms of a branch are run, and then joined."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from ..frontend.syntax import LOOPS, AstNode
from ..solve.accesses import READ
from ..solve.logic import either, equal
from ..solve.terms import FALSE, ZERO
from ..steps import RAN_OUT, OutOfSteps, portion, spend
from .arithmetic import Arithmetic
from .effort import Effort
from .expressions import Expressions
from .library import Library
from .loads import Loads
from .loops import Loops
from .machine import Machine
from .relevance import relevance_of
from .storage import Storage
from .unknowns import UNORDERED
from .values import Unsupported, Value, take

_LABELS = "CASE_STMT", "DEFAULT_STMT"
_UNEVALUATED = ("constant_p", "assume", "classify_type", "object_size", "dynamic_object_size")
_CALL_STEPS = 30
_FOR_LATER = 0.1  # the share of the budget that a statement must leave for those after it
_RESULT = 0  # the variable that holds what a function returns
_LABEL = 1  # the one that holds where a `goto` leads. Until there, its state is among the returns


class Tracer:
    """Runs a kernel as one symbolic work-item. What it touches is left in `machine.effects`."""

    def __init__(self, kernel: AstNode, machine: Machine) -> None:
        self._machine, self._jumps = machine, machine.jumps
        self._unknowns, self._effects = machine.unknowns, machine.effects
        relevance = relevance_of(machine.tree, kernel, machine.with_reals)
        self.loads = Loads(machine, relevance)
        storage = self._storage = Storage(machine, self.loads)
        arithmetic = self._arithmetic = Arithmetic(machine, storage)
        self.effort = Effort(kernel, machine, storage, relevance)
        self._library = Library(machine, storage, arithmetic)
        self._expressions = Expressions(machine, storage, arithmetic, self.effort, self._run_within)
        self._loops = Loops(machine, storage, self._expressions.test, self._execute)
        self.settled = 0  # how many accesses the kernel's finished outermost statements made
        self._has_run_out = False

    def run(self, function: AstNode, arguments: list[Value]) -> Value:
        """Runs a function, and returns its result."""
        if function in self._machine.running:
            raise Unsupported(function, f"{function.name} calls itself")
        path, names = self._machine.path, set(self._machine.variables)
        spend(_CALL_STEPS + len(names) // 16)
        returned = len(self._jumps.returns)
        self._machine.running.append(function)
        for each, argument in zip(function.parameters, arguments):
            self._storage.declare(each.declaration, each.type.as_parameter, argument, each)
        self._execute(next(each for each in function.operands if each.kind == "COMPOUND_STMT"))
        self._machine.join(take(self._jumps.returns, returned), function, path)
        if not self._machine.is_live:
            raise Unsupported(function, f"{function.name} never returns")
        result = self._machine.variables.pop(_RESULT, None)
        self._machine.running.pop()
        for name in self._machine.variables.keys() - names:
            del self._machine.variables[name]
        return result

    def _run_within(self, node: AstNode) -> Value:
        return self._call(node) if node.kind == "CALL_EXPR" else self._block_value(node.operands[0])

    def _call(self, node: AstNode) -> Value:
        callee, operands = node.callee, node.operands[1:]
        if not callee:
            raise Unsupported(node, "a function is called through a value")
        evaluate = partial(self._expressions.values, operands, node)
        is_optional = callee.name.startswith("__builtin_") and callee.name[10:] in _UNEVALUATED
        values = self._expressions.perhaps(evaluate, node) if is_optional else evaluate()
        if not (function := self._machine.tree.definition(callee.referent)):
            return self._library.built_in(callee.name, node, operands, values)
        if len(function.parameters) != len(values):
            raise Unsupported(node, "a call does not match its function")
        arguments = tuple(values)
        if self.effort.skip_irrelevant_call(function, arguments, node):
            return self._unknowns.any(node.type, node, f"{function.name} is not followed")
        if self.effort.is_too_costly(function):
            return self.effort.skip_call(function, arguments, node)
        accesses, uses = len(self._effects.accesses), len(self._machine.uses)
        undo = self._undoing()
        try:
            with self.effort.metered(function):
                result = self.run(function, values)
        except Unsupported as fault:
            undo()
            return self.effort.skip_call(function, arguments, node, fault)
        # A compiler may drop or merge the calls of a function that claims to have no effects.
        if any(each.kind in ("CONST_ATTR", "PURE_ATTR") for each in function.operands):
            changed = self._machine.changed_since(uses)
            writes = any(each.use != READ for each in self._effects.accesses[accesses:])
            if writes or not changed.isdisjoint(self._machine.variables):
                raise Unsupported(node, f"{function.name} is declared pure, but is not")
        return self._unknowns.simple(result, node.type, node)

    def _block_value(self, block: AstNode) -> Value:
        """Runs a statement expression."""
        jumps = self._jumps.counts()
        value = None
        for statement in block.operands:
            is_result = statement is block.operands[-1] and "_STMT" not in statement.kind
            if self._machine.is_live and is_result:
                value = self._expressions.value(statement)
            else:
                self._execute(statement)
        if not self._machine.is_live or jumps != self._jumps.counts():
            raise Unsupported(block, "a jump leaves an expression")
        return value

    def _execute(self, node: AstNode) -> None:
        if self._machine.is_live:
            self.effort.descend(self._dispatch, node)

    def _dispatch(self, node: AstNode) -> None:
        kind, operands = node.kind, node.operands
        if kind == "NULL_STMT":
            return
        if kind in ("COMPOUND_STMT", "UNEXPOSED_STMT", "LABEL_STMT"):  # the second has attributes
            self._block(node)
        elif kind == "DECL_STMT":
            for each in operands:
                if each.kind == "VAR_DECL":
                    self._define(each)
        elif kind == "IF_STMT":
            self._branch(node)
        elif kind in LOOPS:
            is_skipped = self.effort.skip_irrelevant_loop(node)
            if not (is_skipped or (self.effort.is_too_costly(node) and self._skip_statement(node))):
                with self.effort.metered(node):
                    self._loops.run(node)
                self._forget(operands[:1])
        elif kind == "SWITCH_STMT":
            self._switch(node)
        elif kind == "RETURN_STMT":
            if operands:
                value = self._expressions.value(operands[0])
                self._machine.variables[_RESULT] = value
            self._jumps.returns.extend(self._machine.leave())
        elif kind in ("BREAK_STMT", "CONTINUE_STMT"):
            waiting = self._jumps.breaks if kind == "BREAK_STMT" else self._jumps.continues
            waiting.extend(self._machine.leave())
        elif kind == "GOTO_STMT" and (label := _label_ahead(node)):
            self._machine.variables[_LABEL] = label
            self._jumps.returns.extend(self._machine.leave())
        elif kind.endswith("_STMT"):
            what = kind.removesuffix("_STMT").lower()
            raise Unsupported(node, f"a `{what}` statement is not followed")
        elif not self.effort.skip_if_short(node):
            self._expressions.value(node)

    def _define(self, variable: AstNode) -> None:
        name, kind, given = variable.declaration, variable.type, next(iter(variable.operands), None)
        # It exists while its initializer runs, which may take its address or change it.
        address = self._storage.declare(name, kind, None, variable)
        first_use = len(self._machine.uses)
        if given and self.effort.skip_if_short(given):
            self._machine.escape(address, variable, RAN_OUT)
            return
        value = self._expressions.initial(given, kind)
        if name in self._machine.changed_since(first_use):
            self._machine.escape((value, address), variable, UNORDERED)
        else:
            self._storage.declare(name, kind, value, variable)

    def _forget(self, statements: list[AstNode]) -> None:
        """Drops the variables that these statements declare, as they go out of scope."""
        for statement in statements if self._machine.is_live else ():
            if statement.kind == "DECL_STMT":
                for each in statement.operands:
                    self._machine.variables.pop(each.declaration, None)

    def _block(self, node: AstNode) -> None:
        path, jumps, returned = self._machine.path, self._jumps.counts(), len(self._jumps.returns)
        for statement in node.operands:
            if statement.kind == "LABEL_STMT":
                arriving = []
                for state in take(self._jumps.returns, returned):
                    if state.variables.get(_LABEL) is statement:
                        del state.variables[_LABEL]
                        arriving.append(state)
                    else:
                        self._jumps.returns.append(state)
                all_arrive = jumps == self._jumps.counts()
                self._machine.join(arriving, statement, path if all_arrive else None)
            if self._machine.is_live and node.parent is self._machine.running[0]:
                self._execute_or_skip(statement)
                self.settled = len(self._effects.accesses)
            else:
                self._execute(statement)
        self._forget(node.operands)

    def _execute_or_skip(self, statement: AstNode) -> None:
        """Runs an outermost statement, or skips it if it is too hard, so that later ones run."""
        is_needless = self._has_run_out and self.effort.adds_nothing(statement)
        if is_needless and self._skip_statement(statement):
            return
        undo = self._undoing()
        try:
            with portion(1 / 2) if self._has_run_out else portion(1, keep=_FOR_LATER):
                self._execute(statement)
        except (OutOfSteps, Unsupported) as error:
            undo()
            fault = error if isinstance(error, Unsupported) else None
            self._has_run_out |= not fault
            if not self._skip_statement(statement, fault):
                raise

    def _undoing(self) -> Callable[[], None]:
        """Gives a function that takes the trace back to here. What has escaped stays so."""
        state, jumps = self._machine.state.fork(), self._jumps.counts()
        accesses, depth = len(self._effects.accesses), len(self._machine.running)

        def undo() -> None:
            self._machine.resume(state)
            self._effects.take_back(accesses)
            take(self._machine.running, depth)
            for states, kept in zip(self._jumps, jumps):
                take(states, kept)

        return undo

    def _skip_statement(self, statement: AstNode, fault: Unsupported | None = None) -> bool:
        if not self.effort.skip(statement, fault):
            return False
        if any(each.kind == "RETURN_STMT" for each in statement.walk()):
            returned = self._unknowns.maybe(statement, fault.why if fault else RAN_OUT)
            self._jumps.returns.append(self._machine.state.fork(returned))
            self._jumps.returns[-1].variables[_RESULT] = None
            self._machine.resume(self._machine.state.fork(~returned))
        return True

    def _branch(self, node: AstNode) -> None:
        test, then, *otherwise = node.operands
        condition = self._expressions.test(test)
        path, jumps = self._machine.path, self._jumps.counts()
        other = self._machine.split(condition, test)
        self._execute(then)
        states = self._machine.leave()
        if other:
            self._machine.resume(other)
            for each in otherwise:
                self._execute(each)
        self._machine.join(states, node, path if jumps == self._jumps.counts() else None)

    def _switch(self, node: AstNode) -> None:
        subject, body = node.operands
        chosen, statements = self._expressions.value(subject), []
        for statement in body.operands if body.kind == "COMPOUND_STMT" else [body]:
            matches = []
            while statement.kind in _LABELS:
                *label, statement = statement.operands
                if len(label) > 1 or (label and type(label[0].constant) is not int):
                    raise Unsupported(statement, "a range of cases is not followed")
                given = (ZERO + int(each.constant or 0) for each in label)
                tests = (
                    equal(chosen, self._arithmetic.scalar(v, subject.type, node)) for v in given
                )
                matches.append(next(map(self._machine.inputs.decided, tests), None))
            if _has_label(statement):
                raise Unsupported(statement, "a `case` is inside another statement")
            statements.append((matches, statement))
        labels = [each for matches, _ in statements for each in matches]
        is_listed = FALSE
        for each in labels:
            is_listed = either(is_listed, each or FALSE)
        (entry,), jumps = self._machine.leave(), self._jumps.counts()
        for matches, statement in statements:
            conditions = [each or ~is_listed for each in matches]
            for each in conditions:
                self._machine.note_guard(each, subject)
            entering = [entry.fork(each) for each in conditions if each.high >= 0]
            if entering:
                self._machine.join(entering, node)
            self._execute(statement)
        missed = [entry.fork(~is_listed)] if None not in labels and is_listed.low < 0 else []
        ends = [*take(self._jumps.breaks, jumps[0]), *self._machine.leave(), *missed]
        self._machine.join(ends, node, entry.path if jumps == self._jumps.counts() else None)


def _label_ahead(goto: AstNode) -> AstNode | None:
    """Finds the label of a `goto`, if it comes later in a plain block around it."""
    name, inner = goto.operands[0].name, goto
    while (block := inner.parent).parent:
        if block.kind == "COMPOUND_STMT" and block.parent.kind not in ("SWITCH_STMT", "StmtExpr"):
            for each in block.operands[block.operands.index(inner) + 1 :]:
                if each.kind == "LABEL_STMT" and each.name == name:
                    return each
        inner = block
    return None


def _has_label(node: AstNode) -> bool:
    statements = [node]
    for each in statements:  # grows as it goes
        if each.kind.endswith("_STMT") and each.kind != "SWITCH_STMT":
            statements += each.operands
    spend(len(statements) // 2)
    return any(each.kind in _LABELS for each in statements)
