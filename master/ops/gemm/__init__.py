"""The matrix product kernels: which variants suit a device, and the launches each one takes.

Nothing here touches OpenCL or a socket.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ...plan.hardware import Traits
from .cpu import cpu_candidates
from .gpu import gpu_candidates
from .variant import Matrices, Variant
from .videocore import videocore_variants

__all__ = ["Matrices", "Variant", "candidates"]


def candidates(traits: Traits, dtype: np.dtype[Any]) -> list[Variant]:
    """The variants worth timing on a device, likeliest winner first; none if it lacks `dtype`."""
    if dtype not in (np.float32, np.float64):
        raise TypeError(f"matrix products take float32 or float64, not {dtype}")
    dtype = np.dtype(dtype)
    if dtype == np.float64 and not traits.has_double:
        return []
    group_limit = min(traits.max_work_group_size, traits.max_work_item_sizes[0])
    if "VideoCore" in traits.platform:
        return [*videocore_variants(dtype, group_limit)]
    if traits.type == "cpu":
        return [*cpu_candidates(dtype, traits.vector_width, traits.compute_units)]
    return [*gpu_candidates(dtype, group_limit, traits.local_memory)]
