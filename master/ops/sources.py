"""The built-in OpenCL programs, put together from the files in kernels/."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ..plan.tasks import Launch, Source

MAX_ELEMENTS = 2**31 - 1  # in one buffer: the kernels index with int


def builtin_source(
    files: Sequence[str],
    dtype: np.dtype[Any],
    tunables: Mapping[str, object],
    check: Callable[[], Sequence[Launch]],
    macros: str = "",
) -> Source:
    text = macros + "\n".join(_kernel_text(name) for name in ("common.cl", *files))
    defined = {"PRECISION": 8 * dtype.itemsize, **tunables}
    return Source(text, " ".join(f"-D{name}={value}" for name, value in defined.items()), check)


@cache
def _kernel_text(name: str) -> str:
    package = Path(__file__).resolve().parents[1]
    installed = package / "kernels" / name
    path = installed if installed.exists() else package.parent / "kernels" / name
    return path.read_text(encoding="utf-8")
