"""Functions that a kernel applies to each result as it writes it."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from .expressions import Expression, applied, evaluate, flattened, scalar
from .operations import OPERATIONS

# The operations that every program holds, with how many constants each takes. They are in the order
# of the enum in tensor_common.cl.
PLAIN = {"identity": 0, "clamp": 2, "leaky": 1, "hard_sigmoid": 2, "hard_swish": 2}
_CHECKED_INPUTS = np.linspace(0.01, 12, 1024)  # the sums that checks give a curve lie among these
_STEEPEST = 32


class Activation(NamedTuple):
    """One of PLAIN with its constants, or a `curve`, which needs programs built for it."""

    name: str = "identity"
    alpha: float = -math.inf
    beta: float = math.inf
    curve: Expression | None = None  # of scalars and the variable

    @classmethod
    def of_expression(cls, expression: Expression) -> Activation | None:
        """The activation that computes an expression of the variable, if there can be one."""
        name, _, arguments, _ = expression
        if name == "variable":
            return cls()
        if name == "multiply":  # x * hard_sigmoid(x), as in opsets that lack hard swish
            for x, gate in arguments, arguments[::-1]:
                if gate.operation == "hard_sigmoid" and gate.arguments[0] == x:
                    name, arguments = "hard_swish", gate.arguments
        if name in PLAIN and arguments[0].operation == "variable":
            constants: Any = [each.number for each in arguments[1:]]
            if None not in constants:
                return cls(name, *map(float, constants))  # type: ignore[arg-type]
        terms, _ = flattened(expression)
        if expression.views or any(term.dtype != expression.dtype for term in terms):
            return None
        # A build's check would fail on the rounding of a curve that is steep or jumps.
        curved = cls("curve", curve=expression)
        with np.errstate(invalid="ignore"):
            slopes = np.diff(curved.of(_CHECKED_INPUTS)) / np.diff(_CHECKED_INPUTS)
        return curved if (abs(slopes) < _STEEPEST).all() else None

    @property
    def parameters(self) -> tuple[int, float, float]:
        code = len(PLAIN) if self.curve else list(PLAIN).index(self.name)
        return code, float(self.alpha), float(self.beta)

    def applied_to(self, x: Expression) -> Expression:
        if self.curve:
            return self.curve.with_variable(x)
        constants = [scalar(each, x.dtype) for each in self[1 : 1 + PLAIN[self.name]]]
        return applied(self.name, x, *constants) if constants else x

    def of(self, values: Any) -> Any:
        """What it must give, for known-answer checks."""
        if self.curve:
            terms, leaves = flattened(self.curve)
            result = evaluate(terms, [values if leaf is None else leaf for leaf in leaves])
            return np.broadcast_to(result, values.shape)
        constants = self[1 : 1 + PLAIN[self.name]]
        return OPERATIONS[self.name].function(values, *constants) if constants else values


IDENTITY = Activation()


def examples(curve: Expression | None) -> list[Activation]:
    """Lists one activation of each kind that a program holds."""
    plain = [IDENTITY, *(Activation(name, 0.25, 0.75) for name in list(PLAIN)[1:])]
    return [*plain, Activation("curve", curve=curve)] if curve else plain
