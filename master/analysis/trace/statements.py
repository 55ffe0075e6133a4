"""Runs statements and the user's own functions. Both arms of a branch are run, and then joined."""

from __future__ import annotations

from abc import abstractmethod
from functools import partial

from ..frontend.libclang import kind_of
from ..frontend.tree import Node, Tree
from ..solve.accesses import READ
from ..solve.logic import either, equal
from ..solve.terms import FALSE, ZERO
from ..steps import RAN_OUT, OutOfSteps, Portion, spend
from .inputs import Inputs
from .library import Library
from .machine import UNORDERED, State
from .values import Unsupported, Value

LOOPS = "FOR_STMT", "WHILE_STMT", "DO_STMT"
_LABELS = "CASE_STMT", "DEFAULT_STMT"
_UNEVALUATED = ("constant_p", "assume", "classify_type", "object_size", "dynamic_object_size")
_CALL_STEPS = 30
_FOR_LATER = 0.1  # the share of the budget that a statement must leave for those after it
_RESULT = 0  # the variable that holds what a function returns
_LABEL = 1  # the one that holds where a `goto` leads. Until there, its state is among the returns


class Statements(Library):
    def __init__(self, tree: Tree, inputs: Inputs, with_reals: bool) -> None:
        super().__init__(tree, inputs, with_reals)
        self.breaks: list[State] = []
        self.continues: list[State] = []
        self.returns: list[State] = []
        self.settled = 0  # how many accesses the kernel's finished outermost statements made
        self._has_run_out = False

    @abstractmethod
    def loop(self, node: Node) -> None: ...

    def run(self, function: Node, arguments: list[Value]) -> Value:
        if function in self.running:
            raise Unsupported(f"{function.place}: {function.name} calls itself")
        path, names = self.state.path, set(self.state.variables)
        spend(_CALL_STEPS + len(names) // 16)
        outer, self.returns = self.returns, []
        self.running.append(function)
        for parameter, argument in zip(function.parameters, arguments):
            self.declare(parameter.declaration, parameter.type.as_parameter, argument, parameter)
        self.execute(next(each for each in function.operands if each.kind == "COMPOUND_STMT"))
        self.join([*self.returns, *self.leave()], function, path)
        if not self.is_live:
            raise Unsupported(f"{function.place}: {function.name} never returns")
        result, self.returns = self.state.variables.pop(_RESULT, None), outer
        self.running.pop()
        for name in self.state.variables.keys() - names:
            del self.state.variables[name]
        return result

    def call(self, node: Node) -> Value:
        callee, *operands = node.operands
        while callee.kind != "DECL_REF_EXPR" and len(callee.operands) == 1:
            callee = callee.operands[0]
        if not callee.referent or kind_of(callee.referent) != "FUNCTION_DECL":
            raise Unsupported(f"{node.place}: a function is called through a value")
        if callee.name.startswith("__builtin_") and callee.name[10:] in _UNEVALUATED:
            values = self.perhaps(partial(self.values, operands, node), node)
        else:
            values = self.values(operands, node)
        if not (function := self.tree.definition(callee.referent)):
            return self.built_in(callee.name, node, operands, values)
        if len(function.parameters) != len(values):
            raise Unsupported(f"{node.place}: a call does not match its function")
        if self.is_too_dear(function):
            return self.skip_call(values, node)
        accesses, uses = len(self.accesses), len(self.uses)
        with self.metered(function):
            result = self.run(function, values)
        # A compiler may drop or merge the calls of a function that claims to have no effects.
        if any(each.kind in ("CONST_ATTR", "PURE_ATTR") for each in function.operands):
            changed = {each.address.variable for each in self.uses[uses:] if each.is_write}
            writes = any(each.use != READ for each in self.accesses[accesses:])
            if writes or not changed.isdisjoint(self.state.variables):
                raise Unsupported(f"{node.place}: {function.name} is declared pure, but is not")
        return self.known(result, node.type, node)

    def block_value(self, block: Node) -> Value:
        jumps = len(self.breaks), len(self.continues), len(self.returns)
        value = None
        for statement in block.operands:
            if self.is_live and statement is block.operands[-1] and "_STMT" not in statement.kind:
                value = self.value(statement)
            else:
                self.execute(statement)
        if not self.is_live or jumps != (len(self.breaks), len(self.continues), len(self.returns)):
            raise Unsupported(f"{block.place}: a jump leaves an expression")
        return value

    def execute(self, node: Node) -> None:
        if self.is_live:
            self.descend(self._execute, node)

    def _execute(self, node: Node) -> None:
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
            if not (self.is_too_dear(node) and self._skip_statement(node)):
                with self.metered(node):
                    self.loop(node)
        elif kind == "SWITCH_STMT":
            self._switch(node)
        elif kind == "RETURN_STMT":
            if operands:
                value = self.value(operands[0])
                self.state.variables[_RESULT] = value
            self.returns += self.leave()
        elif kind in ("BREAK_STMT", "CONTINUE_STMT"):
            (self.breaks if kind == "BREAK_STMT" else self.continues).extend(self.leave())
        elif kind == "GOTO_STMT" and (label := _label_ahead(node)):
            self.state.variables[_LABEL] = label
            self.returns += self.leave()
        elif kind.endswith("_STMT"):
            what = kind.removesuffix("_STMT").lower()
            raise Unsupported(f"{node.place}: a `{what}` statement is not followed")
        elif not self.skip_if_short(node):
            self.value(node)

    def _define(self, variable: Node) -> None:
        name, kind, given = variable.declaration, variable.type, next(iter(variable.operands), None)
        # It exists while its initializer runs, which may take its address or change it.
        address, first_use = self.declare(name, kind, None, variable), len(self.uses)
        if given and self.skip_if_short(given):
            self.escape(address, variable, RAN_OUT)
            return
        value = self.initial(given, kind)
        if any(each.is_write and each.address.variable == name for each in self.uses[first_use:]):
            self.escape((value, address), variable, UNORDERED)
        else:
            self.declare(name, kind, value, variable)

    def forget(self, statements: list[Node]) -> None:
        """Their variables go out of scope."""
        for statement in statements if self.is_live else ():
            if statement.kind == "DECL_STMT":
                for each in statement.operands:
                    self.state.variables.pop(each.declaration, None)

    def _jumps(self) -> int:
        return len(self.breaks) + len(self.continues) + len(self.returns)

    def _block(self, node: Node) -> None:
        path, jumps, returned = self.state.path, self._jumps(), len(self.returns)
        for statement in node.operands:
            if statement.kind == "LABEL_STMT":
                away, arriving = self.returns[returned:], []
                del self.returns[returned:]
                for state in away:
                    if state.variables.get(_LABEL) is statement:
                        del state.variables[_LABEL]
                        arriving.append(state)
                    else:
                        self.returns.append(state)
                all_arrive = jumps == self._jumps()
                self.join([*arriving, *self.leave()], statement, path if all_arrive else None)
            if self.is_live and node.parent is self.running[0]:
                self._execute_or_skip(statement)
                self.settled = len(self.accesses)
            else:
                self.execute(statement)
        self.forget(node.operands)

    def _execute_or_skip(self, statement: Node) -> None:
        """One of the kernel's outermost statements. If it takes too long, later ones still run."""
        if self._has_run_out and self.adds_nothing(statement) and self._skip_statement(statement):
            return
        state, accesses, level = self.state.fork(), len(self.accesses), self.level
        returns = [*self.returns]
        try:
            with Portion(1 / 2) if self._has_run_out else Portion(1, keep=_FOR_LATER):
                self.execute(statement)
        except OutOfSteps:
            self.state, self.is_live, self.level, self.hidden = state, True, level, set()
            self.breaks, self.continues, self.returns = [], [], returns
            del self.accesses[accesses:], self.running[1:]
            self._has_run_out = True
            if not self._skip_statement(statement):
                raise

    def _skip_statement(self, statement: Node) -> bool:
        if not self.skip(statement):
            return False
        if any(each.kind == "RETURN_STMT" for each in statement.walk()):
            returned = self.maybe(statement, RAN_OUT)
            self.returns.append(self.state.fork(returned))
            self.returns[-1].variables[_RESULT] = None
            self.state = self.state.fork(~returned)
        return True

    def _branch(self, node: Node) -> None:
        test, then, *otherwise = node.operands
        condition = self.test(test)
        path, jumps, other = self.state.path, self._jumps(), self.split(condition, test)
        self.execute(then)
        states = self.leave()
        if other:
            self.join([other], node)
            for each in otherwise:
                self.execute(each)
        self.join([*states, *self.leave()], node, path if jumps == self._jumps() else None)

    def _switch(self, node: Node) -> None:
        subject, body = node.operands
        chosen, statements = self.value(subject), []
        for statement in body.operands if body.kind == "COMPOUND_STMT" else [body]:
            matches = []
            while statement.kind in _LABELS:
                *label, statement = statement.operands
                if len(label) > 1 or (label and type(label[0].constant) is not int):
                    raise Unsupported(f"{statement.place}: a range of cases is not followed")
                values = (
                    self.scalar(ZERO + int(e.constant or 0), subject.type, node) for e in label
                )
                matches.append(next((self.inputs.decided(equal(chosen, v)) for v in values), None))
            if _has_label(statement):
                raise Unsupported(f"{statement.place}: a `case` is inside another statement")
            statements.append((matches, statement))
        labels = [each for matches, _ in statements for each in matches]
        is_listed = FALSE
        for each in labels:
            is_listed = either(is_listed, each or FALSE)
        (entry,), outer, self.breaks = self.leave(), self.breaks, []
        jumps = self._jumps()
        for matches, statement in statements:
            conditions = [each or ~is_listed for each in matches]
            for each in conditions:
                self.note_guard(each, subject)
            entering = [entry.fork(each) for each in conditions if each.high >= 0]
            if entering:
                self.join([*entering, *self.leave()], node)
            self.execute(statement)
        missed = [entry.fork(~is_listed)] if None not in labels and is_listed.low < 0 else []
        ends, self.breaks = [*self.breaks, *self.leave(), *missed], []
        self.join(ends, node, entry.path if jumps == self._jumps() else None)
        self.breaks = outer


def _label_ahead(goto: Node) -> Node | None:
    """Its label, if that comes later in a plain block around it."""
    name, inner = goto.operands[0].name, goto
    while (block := inner.parent).parent:
        if block.kind == "COMPOUND_STMT" and block.parent.kind not in ("SWITCH_STMT", "StmtExpr"):
            for each in block.operands[block.operands.index(inner) + 1 :]:
                if each.kind == "LABEL_STMT" and each.name == name:
                    return each
        inner = block
    return None


def _has_label(node: Node) -> bool:
    statements = [node]
    for each in statements:  # grows as it goes
        if each.kind.endswith("_STMT") and each.kind != "SWITCH_STMT":
            statements += each.operands
    spend(len(statements) // 2)
    return any(each.kind in _LABELS for each in statements)
