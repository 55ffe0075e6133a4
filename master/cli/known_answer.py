"""A test kernel that runs for as long as asked, and whose answer NumPy can check at once."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from ..errors import KernelError
from ..ops.user.program import Program
from ..runtime.context import Context
from ..runtime.report import Run

_FACTOR, _TERM, _MODULUS = 1664525, 1013904223, 1 << 32
# Integers, since devices round differently.
_SOURCE = f"""
kernel void generate(global uint *states, uint steps)
{{
    uint state = states[get_global_id(0)];
    for (uint step = 0; step < steps; step++)
        state = state * {_FACTOR}u + {_TERM}u;
    states[get_global_id(0)] = state;
}}
"""


def generate(context: Context, count: int, steps: int) -> Run:
    """Steps `count` random number generators, and checks every one."""
    seeds = np.arange(count, dtype=np.uint32)
    states = seeds.copy()
    run = Program(context, _SOURCE, "")["generate"]((count,), None, states, np.uint32(steps))
    if wrong := np.count_nonzero(states != _jump(seeds, steps)):
        raise KernelError(f"{wrong} of {count} results from {', '.join(run.work)} are wrong")
    return run


def _jump(states: NDArray[np.uint32], steps: int) -> NDArray[np.uint32]:
    """Computes the states after `steps` steps in closed form, from a geometric series."""
    power = pow(_FACTOR, steps, _MODULUS * (_FACTOR - 1))
    term = (power - 1) // (_FACTOR - 1) * _TERM
    return states * np.uint32(power % _MODULUS) + np.uint32(term % _MODULUS)
