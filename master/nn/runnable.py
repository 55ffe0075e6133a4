"""The interface between a network and the jobs that run it."""

from __future__ import annotations

from typing import Protocol

from ..plan.tasks import PortedLaunches
from ..runtime.memory.buffer import Buffer
from .graph.network import Form, LoweredNode


class Runnable(Protocol):
    """What a forward pass needs of a network. `Network` describes each member."""

    scales: bool
    port_bytes: list[int]

    @property
    def weights(self) -> set[Buffer]: ...

    @property
    def working_bytes(self) -> int: ...

    def work(self, form: Form) -> float: ...

    def lowered(self, form: Form, samples: int) -> list[LoweredNode]: ...

    def whole(self, form: Form, samples: int) -> PortedLaunches: ...
