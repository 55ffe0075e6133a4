"""The budget that all the analysis of one launch shares: tracing, simplifying, solving and cutting.

It is counted in steps, so a launch gets the same footprints on any machine and under any load. A
step is one or two microseconds of a desktop CPU. Like the table of terms, the budget in force is
global, so only one thread at a time may analyse.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

USUAL = 700_000  # about a second
GENEROUS = 10 * USUAL  # for a launch whose widened footprints do not fit in memory
_MOST_EXTENDED = 60 * USUAL
RESERVE = 0.2  # the share of a budget that is kept for cheap work, once hard work has run out
RAN_OUT = "its budget of steps ran out"


class OutOfSteps(Exception):
    """The innermost portion of the budget is spent."""


class StepBudget:
    """A number of steps. Within `with budget:`, work is charged to it."""

    def __init__(self, size: int = USUAL) -> None:
        self.size = self.end = size
        self.spent = 0
        self.limit = math.inf  # where the innermost portion ends
        self.ran_out = False  # something was widened for lack of steps

    def __enter__(self) -> StepBudget:
        _budgets.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _budgets.pop()


_budgets = [StepBudget()]  # the last is in force; the first only stands in for none


def spend(count: int) -> None:
    """Charges steps. If the portion has too few left, raises `OutOfSteps` and charges nothing."""
    budget = _budgets[-1]
    if budget.spent + count > budget.limit:
        raise OutOfSteps
    budget.spent += count


def current() -> StepBudget:
    return _budgets[-1]


def spent() -> int:
    return _budgets[-1].spent


def left() -> int:
    """Counts the steps that are left in the innermost portion."""
    budget = _budgets[-1]
    return max(int(min(budget.limit, budget.end)) - budget.spent, 0)


def budgeted() -> contextlib.AbstractContextManager[object]:
    """Gives the work a budget of its own, if its caller has none."""
    return StepBudget() if len(_budgets) == 1 else contextlib.nullcontext()


@contextlib.contextmanager
def portion(share: float, keep: float = 0) -> Iterator[None]:
    """Limits the work to a share of the steps that are left, less `keep` times the whole budget."""
    budget = _budgets[-1]
    spare = max(left() - keep * budget.size, 0)
    outer, budget.limit = budget.limit, budget.spent + int(share * spare)
    try:
        yield
    finally:
        budget.limit = outer


def note_shortage() -> None:
    """Records that something is being widened for lack of steps."""
    _budgets[-1].ran_out = True


def extend() -> None:
    """Refills the budget for a cut that memory requires.

    A kernel that has proved too hard gets only the reserve, which pays for each piece's bounds.
    """
    budget = _budgets[-1]
    is_hard = budget.ran_out or budget.spent > _MOST_EXTENDED / 2
    refill = int(RESERVE * budget.size) if is_hard else budget.size
    budget.end = max(budget.end, min(budget.spent + refill, _MOST_EXTENDED))
