"""clspan: the OpenCL devices of many machines, used as one."""

import importlib
from typing import TYPE_CHECKING

from .errors import AuthError, BuildError, ClusterError, KernelError, NoNodesError

# These bring in NumPy and the runtime, which the `clspan` command imports when it suits it.
_HOMES = {
    "Cluster": ".cluster",
    "ClusterArray": ".ops.arrays",
    "Image": ".ops.images",
    "Sampler": ".plan.images",
}

if TYPE_CHECKING:
    from .cluster import Cluster
    from .ops.arrays import ClusterArray
    from .ops.images import Image
    from .plan.images import Sampler
else:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name], __name__), name)

    def __dir__():
        return sorted({*globals(), *_HOMES})


__all__ = [
    "AuthError",
    "BuildError",
    "Cluster",
    "ClusterArray",
    "ClusterError",
    "Image",
    "KernelError",
    "NoNodesError",
    "Sampler",
]
