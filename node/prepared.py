"""Stages that a worker runs again and again, with a kernel object for each of their launches.

Such a kernel keeps its constant arguments, and setting those is most of the cost of a small launch.
"""

from __future__ import annotations

from collections.abc import Container
from typing import Any, NamedTuple

from .programs import Programs

_STAGES_KEPT, _LAUNCHES_KEPT = 64, 4096
# Making kernel objects must repay itself, which takes a short stage more runs.
_LONG_STAGE, _FEWEST_RUNS, _SHORT_STAGES_RUNS, _FEWEST_ARGUMENTS = 4, 2, 8, 12
_RUNS_TO_RETRY = 32  # after a stage has had to make room


class PreparedLaunch(NamedTuple):
    kernel: Any
    sizes: tuple[Any, ...]  # global, local and offset
    slots: list[tuple[int, Any]]  # the arguments that each run gives, by their numbers


class PreparedStages:
    def __init__(self, programs: Programs, printing: Container[int]) -> None:
        """Stages with programs that are `printing` are left alone."""
        self._programs, self._printing = programs, printing
        self._runs: dict[int, int] = {}  # by a stage's hash
        self._stages: dict[tuple[bytes, Any], list[PreparedLaunch]] = {}  # the oldest first

    def find(self, packed: bytes, programs: Any) -> list[PreparedLaunch] | None:
        return self._stages.get((packed, programs)) if self._stages else None

    def note_success(self, packed: bytes, programs: Any, commands: Any) -> None:
        """Takes a stage whose kernels are all compiled now, and prepares it if it keeps coming."""
        is_long = len(commands) >= _LONG_STAGE
        has_many = is_long or (commands and len(commands[0][1]) >= _FEWEST_ARGUMENTS)
        if not has_many or len(commands) > _LAUNCHES_KEPT:
            return
        mark = hash((packed, programs))
        runs = self._runs[mark] = self._runs.pop(mark, 0) + 1
        if len(self._runs) > 4 * _STAGES_KEPT:
            del self._runs[next(iter(self._runs))]
        is_due = runs % _RUNS_TO_RETRY == (_FEWEST_RUNS if is_long else _SHORT_STAGES_RUNS)
        if is_due and all(self._suits(programs, *each) for each in commands):
            self._stages[packed, programs] = [self._prepare(programs, *each) for each in commands]
            stages = self._stages
            while len(stages) > _STAGES_KEPT or sum(map(len, stages.values())) > _LAUNCHES_KEPT:
                del stages[next(iter(stages))]

    def forget(self, program: int) -> None:
        self._stages = {key: each for key, each in self._stages.items() if program not in key[1]}

    def _suits(self, programs: Any, name: str, fields: Any, *launch: Any) -> bool:
        is_plain = name == "launch" and all(type(field) in (bytes, tuple) for field in fields)
        return is_plain and programs[launch[0]] not in self._printing

    def _prepare(self, programs: Any, _: str, fields: Any, *launch: Any) -> PreparedLaunch:
        program, name, *sizes = launch
        kernel, slots = self._programs.new_kernel(programs[program], name), []
        for number, field in enumerate(fields):
            if type(field) is bytes:
                kernel._set_arg_buf(number, field)
            else:
                slots.append((number, field))
        return PreparedLaunch(kernel, tuple(sizes), slots)
