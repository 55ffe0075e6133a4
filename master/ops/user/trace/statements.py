"""Runs statements and the user's own functions. Both arms of a branch are run, and then joined."""

from __future__ import annotations

from abc import abstractmethod

from ....plan.ndrange import NDRange
from ....plan.terms import FALSE, ZERO, either, equal
from ..libclang import kind_of
from ..tree import Node, Tree
from .library import Library
from .machine import State
from .values import Unsupported, Value

LOOPS = "FOR_STMT", "WHILE_STMT", "DO_STMT"
_LABELS = "CASE_STMT", "DEFAULT_STMT"
_RESULT = 0  # the variable that holds what a function returns
_LABEL = 1  # the one that holds where a `goto` leads. Until there, its state is among the returns


class Statements(Library):
    def __init__(self, tree: Tree, whole: NDRange, with_reals: bool) -> None:
        super().__init__(tree, whole, with_reals)
        self.breaks: list[State] = []
        self.continues: list[State] = []
        self.returns: list[State] = []
        self._running: list[Node] = []

    @abstractmethod
    def loop(self, node: Node) -> None: ...

    def run(self, function: Node, arguments: list[Value]) -> Value:
        if function in self._running:
            raise Unsupported(f"{function.place}: {function.name} calls itself")
        path, names = self.state.path, set(self.state.variables)
        outer, self.returns = self.returns, []
        self._running.append(function)
        for parameter, argument in zip(function.parameters, arguments):
            self.declare(parameter.declaration, parameter.type.as_parameter, argument, parameter)
        self.execute(next(each for each in function.operands if each.kind == "COMPOUND_STMT"))
        self.join([*self.returns, *self.leave()], function, path)
        if not self.is_live:
            raise Unsupported(f"{function.place}: {function.name} never returns")
        result, self.returns = self.state.variables.pop(_RESULT, None), outer
        self._running.pop()
        for name in self.state.variables.keys() - names:
            del self.state.variables[name]
        return result

    def call(self, node: Node) -> Value:
        callee, *operands = node.operands
        while callee.kind != "DECL_REF_EXPR" and len(callee.operands) == 1:
            callee = callee.operands[0]
        if not callee.referent or kind_of(callee.referent) != "FUNCTION_DECL":
            raise Unsupported(f"{node.place}: a function is called through a value")
        values = [self.value(each) for each in operands]
        if not (function := self.tree.definition(callee.referent)):
            return self.built_in(callee.name, node, operands, values)
        if len(function.parameters) != len(values):
            raise Unsupported(f"{node.place}: a call does not match its function")
        return self.known(self.run(function, values), node.type, node)

    def block_value(self, block: Node) -> Value:
        jumps = len(self.breaks), len(self.continues), len(self.returns)
        *leading, last = block.operands or [block]
        for statement in leading:
            self.execute(statement)
        value = self.execute(last)
        if not self.is_live or jumps != (len(self.breaks), len(self.continues), len(self.returns)):
            raise Unsupported(f"{block.place}: a jump leaves an expression")
        return value

    def execute(self, node: Node) -> Value:
        """Returns the value of a statement that is an expression."""
        kind, operands = node.kind, node.operands
        if not self.is_live or kind == "NULL_STMT":
            return None
        if kind in ("COMPOUND_STMT", "UNEXPOSED_STMT", "LABEL_STMT"):  # the second has attributes
            self._block(node)
        elif kind == "DECL_STMT":
            for each in operands:
                if each.kind == "VAR_DECL":
                    value = self.initial(next(iter(each.operands), None), each.type)
                    self.declare(each.declaration, each.type, value, each)
        elif kind == "IF_STMT":
            self._branch(node)
        elif kind in LOOPS:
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
        else:
            return self.value(node)
        return None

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
            self.execute(statement)
        self.forget(node.operands)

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
                matches.append(next((equal(chosen, value) for value in values), None))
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
    return node.kind in _LABELS or (
        node.kind != "SWITCH_STMT"
        and node.kind.endswith("_STMT")
        and any(map(_has_label, node.operands))
    )
