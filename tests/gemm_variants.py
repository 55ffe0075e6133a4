"""Every variant of the matrix product, whatever device it is meant for."""

import numpy as np

from master.ops.gemm.cpu import cpu_candidates
from master.ops.gemm.gpu import gpu_variants
from master.ops.gemm.videocore import videocore_variants


def families(dtype):
    dtype = np.dtype(dtype)
    cpu = (each for lanes in (8, 16, 4) for each in cpu_candidates(dtype, lanes, cores=2))
    return {
        "cpu": list(dict.fromkeys(cpu)),
        "gpu": gpu_variants(dtype),
        "videocore": videocore_variants(dtype),
    }
