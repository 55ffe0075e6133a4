"""clspan: the OpenCL devices of many machines, used as one."""

from .cluster import Cluster
from .errors import AuthError, BuildError, ClusterError, KernelError, NoNodesError
from .ops.arrays import ClusterArray

__all__ = [
    "AuthError",
    "BuildError",
    "Cluster",
    "ClusterArray",
    "ClusterError",
    "KernelError",
    "NoNodesError",
]
