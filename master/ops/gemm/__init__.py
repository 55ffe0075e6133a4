"""The matrix product kernels: which variants suit a device, and the launches each one takes.

Nothing here touches OpenCL or a socket.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ...plan.hardware import Traits
from .cpu import cpu_candidates, cpu_variants
from .gpu import gpu_candidates, gpu_variants
from .variant import Matrices, Variant
from .videocore import videocore_variants

__all__ = ["Matrices", "Variant", "candidates", "families"]


def candidates(traits: Traits, dtype: np.dtype[Any]) -> list[Variant]:
    """The variants worth timing on a device, likeliest winner first; none if it lacks `dtype`."""
    dtype = _supported(dtype)
    if dtype == np.float64 and not traits.has_double:
        return []
    group_limit = min(traits.max_work_group_size, traits.max_work_item_sizes[0])
    if "VideoCore" in traits.platform:
        return [*videocore_variants(dtype, group_limit)]
    if traits.type == "cpu":
        return [*cpu_candidates(dtype, traits.vector_width, traits.compute_units)]
    return [*gpu_candidates(dtype, group_limit, traits.local_memory)]


def families(dtype: np.dtype[Any]) -> dict[str, list[Variant]]:
    """Every variant by family, whatever device it is meant for."""
    dtype = _supported(dtype)
    return {
        "cpu": [*cpu_variants(dtype)],
        "gpu": [*gpu_variants(dtype)],
        "videocore": [*videocore_variants(dtype)],
    }


def _supported(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype not in (np.float32, np.float64):
        raise TypeError(f"matrix products take float32 or float64, not {dtype}")
    return np.dtype(dtype)
