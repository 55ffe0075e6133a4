"""Why a driver or device is not served, and what to do about it."""

from __future__ import annotations

DRIVER_FIX = (
    "install a driver: `sudo apt install pocl-opencl-icd` on Debian, Ubuntu or Raspberry Pi OS, "
    "or `pip install pocl-binary-distribution` on x86-64 Linux"
)
POCL_FIX = (
    "install a newer PoCL, which is then used instead: `sudo apt install pocl-opencl-icd` on "
    "Debian 12, Ubuntu 24.04 or later, or conda-forge's `pocl`"
)
LINKER_FIX = "run: sudo apt install binutils gcc libc6-dev"
_BEFORE_FIX = ". To fix it, "


class Problem(str):
    """A message that keeps its parts, since `clspan doctor` shows them apart."""

    cause: str
    fix: str | None

    def __new__(cls, cause: str, fix: str | None = None) -> Problem:
        problem = super().__new__(cls, cause + _BEFORE_FIX + fix if fix else cause)
        problem.cause, problem.fix = cause, fix
        return problem

    @classmethod
    def parse(cls, message: str) -> Problem:
        """Recovers the parts from the message."""
        cause, _, fix = message.partition(_BEFORE_FIX)
        return cls(cause, fix or None)


class Duplicate(Problem):
    """Nothing is wrong: another driver serves the device."""
