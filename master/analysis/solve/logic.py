"""Conditions and bit operations on terms. A condition is a term, and holds when it is >= 0."""

from __future__ import annotations

import math

from .terms import FALSE, ONE, TRUE, ZERO, Sum, divide, minimum, modulo, number, operation, select

_MOST_CONJUNCTS = 32
_MOST_BIT_FIELDS = 4


def both(a: Sum, b: Sum) -> Sum:
    if a.high < 0 or b.high < 0 or a is ~b:
        return FALSE
    return b if a.low >= 0 else a if b.low >= 0 else minimum(a, b)


def either(a: Sum, b: Sum) -> Sum:
    return ~both(~a, ~b)


def equal(a: Sum, b: Sum) -> Sum:
    return ~nonzero(a - b)


def nonzero(a: Sum) -> Sum:
    """Gives the condition that a term is not zero."""
    if (atom := a.atom) and atom.op == "select":
        condition, *arms = atom.operands
        if not any(arm.terms for arm in arms):
            first, second = (arm.constant * a.terms[0][1] + a.constant != 0 for arm in arms)
            return (TRUE if first else FALSE) if first == second else (~condition, condition)[first]
    return either(a - 1, ~a)


def truth(condition: Sum) -> Sum:
    """Gives 1 where the condition holds, and 0 elsewhere."""
    return select(condition, ONE, ZERO)


def conjuncts(condition: Sum) -> tuple[Sum, ...]:
    """Splits a condition into simpler ones, which all hold exactly when it does."""
    pending, found = [condition], []
    for _ in range(_MOST_CONJUNCTS):
        if not pending:
            break
        each = pending.pop()
        if each.high < 0:
            return (FALSE,)
        if each.low >= 0:
            continue
        for atom, factor in each.terms:
            if atom.op == "min" and factor > 0:
                pending += (each + (side - atom.value) * factor for side in atom.operands)
                break
        else:
            found.append(each if each.step == 1 else divide(each, number(each.step)))
    return (*found, *pending)


def bitwise(op: str, a: Sum, b: Sum) -> Sum:
    """Applies a bit operator: and, or, or exclusive or, written as in C."""
    for first, second in (a, b), (b, a):
        if (shared := _shared_bits(first, second)) is not None:
            return shared if op == "&" else a + b - shared * (1 if op == "|" else 2)
    if min(a.low, b.low) >= 0 and max(a.high, b.high) <= 1 and op != "^":
        return truth((both if op == "&" else either)(nonzero(a), nonzero(b)))
    top = 1 << max(each.bit_length() for each in (a.low, a.high, b.low, b.high))
    if op == "&" and max(a.low, b.low) >= 0:
        return operation(op, (a, b), 0, min(each.high for each in (a, b) if each.low >= 0))
    return operation(op, (a, b), 0 if min(a.low, b.low) >= 0 else -top, top - 1)


def _shared_bits(a: Sum, b: Sum) -> Sum | None:
    """Gives `a & b` as plain arithmetic, if it can."""
    if not b.terms:
        mask, fields = b.constant if b.constant >= 0 else ~b.constant, []
        while mask:
            start = mask & -mask
            stop = (mask + start) & ~mask
            fields.append((start, stop // start))
            mask -= stop - start
        if a.terms and len(fields) > _MOST_BIT_FIELDS:
            return None
        parts = (modulo(divide(a, number(start)), number(size)) * start for start, size in fields)
        total = sum(parts, ZERO)
        return total if b.constant >= 0 else a - total
    unit = math.gcd(a.step, a.constant)
    return ZERO if b.low >= 0 and b.high < unit & -unit else None
