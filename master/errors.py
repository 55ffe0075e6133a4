"""The errors that users catch."""

from __future__ import annotations


class ClusterError(Exception):
    """Base of everything that goes wrong in the cluster, as opposed to in the arguments."""

    _kind: str | None = None  # one of the failures in node.wire, if a device reported this
    _ticket = 0  # where that began

    @classmethod
    def of_failure(cls, text: str, kind: str, ticket: int) -> ClusterError:
        """The error for a failure that a node reported."""
        error = cls(text)
        error._kind, error._ticket = kind, ticket
        return error


class NoNodesError(ClusterError):
    """There is no node or device to run on, or too few."""


class AuthError(ClusterError):
    """The cluster key is unusable, or the nodes hold another one."""


class BuildError(ClusterError):
    """A program did not compile. The message holds the compiler's log, or the limit it passed."""


class KernelError(ClusterError):
    """A kernel crashed, ran too long, or fits no device."""


class ScalarError(KernelError, ValueError):
    """A 0-d cluster array's value is out of range for the parameter that it was passed for."""
