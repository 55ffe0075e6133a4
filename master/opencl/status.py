"""OpenCL's status codes, and the error that carries one to a program."""

from __future__ import annotations

import enum

from ..errors import ClusterError


class Status(enum.IntEnum):
    """The codes that the master gives. Their names are OpenCL's, less the `CL_`."""

    QUEUED = 3
    SUBMITTED = 2
    RUNNING = 1
    SUCCESS = 0
    DEVICE_NOT_AVAILABLE = -2
    MEM_OBJECT_ALLOCATION_FAILURE = -4
    OUT_OF_RESOURCES = -5
    OUT_OF_HOST_MEMORY = -6
    BUILD_PROGRAM_FAILURE = -11
    EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST = -14
    COMPILE_PROGRAM_FAILURE = -15
    LINK_PROGRAM_FAILURE = -17
    INVALID_VALUE = -30
    INVALID_BINARY = -42
    INVALID_BUILD_OPTIONS = -43
    INVALID_PROGRAM = -44
    INVALID_PROGRAM_EXECUTABLE = -45
    INVALID_KERNEL_NAME = -46
    INVALID_OPERATION = -59
    INVALID_COMPILER_OPTIONS = -66
    INVALID_LINKER_OPTIONS = -67


class OpenCLError(ClusterError):
    """Makes the program's call return `status`, and print the reason."""

    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(reason)
        self.status = status


def status_of(error: BaseException | None) -> Status:
    """The code that a program gets for an error, or for none."""
    if isinstance(error, OpenCLError):
        return error.status
    if isinstance(error, MemoryError):
        return Status.OUT_OF_HOST_MEMORY
    return Status.OUT_OF_RESOURCES if error else Status.SUCCESS
