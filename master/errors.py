"""The errors that users catch."""

from __future__ import annotations


class ClusterError(Exception):
    """Base of everything that goes wrong in the cluster, as opposed to in the arguments."""


class NoNodesError(ClusterError):
    """There is no node or device to run on, or too few."""


class AuthError(ClusterError):
    """The cluster key is unusable, or the nodes hold another one."""


class BuildError(ClusterError):
    """A program did not compile. The message holds the compiler's log, or the limit it passed."""

    _kind: str | None = None  # as in KernelError, if this is one device's failure


class KernelError(ClusterError):
    """A kernel crashed, ran too long, or fits no device."""

    _kind: str | None = None  # one of the failures in node.wire
    _ticket = 0  # where it began
