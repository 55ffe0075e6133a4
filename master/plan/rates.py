"""A measured speed."""

from __future__ import annotations

import time

# What was left out for being slow is never measured again, so after this it gets another chance.
_STALE_SECONDS = 120.0


class Rate:
    def __init__(self) -> None:
        self.value = 0.0  # until measured
        self._at = 0.0

    def observe(self, value: float, weight: float, prior: float = 0) -> None:
        self.value = self.current(prior or value) ** (1 - weight) * value**weight
        self._at = time.monotonic()

    def current(self, otherwise: float) -> float:
        return (
            self.value if self.value and time.monotonic() - self._at < _STALE_SECONDS else otherwise
        )
