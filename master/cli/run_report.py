"""Writes the kernels' report of `clspan run`, as a table or as JSON."""

from __future__ import annotations

import json
import os
import stat
from typing import TextIO

from ..display.markup import printable
from ..errors import ClusterError
from ..opencl.report import KernelReport, KernelTotals
from ..runtime.report import format_size
from . import terminal

_HEADINGS = "KERNEL", "LAUNCHES", "SECONDS", "SENT", "RECEIVED", "BETWEEN NODES", "WORK"
_MOST_SHARES = 4
_NO_KERNELS = (
    "clspan: no kernel ran on clspan. Either the program launched none, or it reached another "
    "OpenCL driver without the ICD loader"
)


def open_file(path: str) -> TextIO:
    """Opens the file for the JSON, and empties it so that an old report is never taken for new."""
    try:
        file = open(path, "a", encoding="utf-8")  # noqa: SIM115
        status = os.fstat(file.fileno())
        # /dev/stdout may be a file, which the program writes to as well.
        is_stream = os.path.abspath(path).startswith(("/dev/std", "/dev/fd/", "/proc/self/fd/"))
        if stat.S_ISREG(status.st_mode) and not is_stream:
            file.truncate(0)
    except OSError as error:
        raise ClusterError(f"cannot write the report to {path!r}: {error.strerror}") from None
    return file


def write_json(report: KernelReport, file: TextIO) -> None:
    """Writes the report, and closes the file."""
    try:
        with file:
            file.write(json.dumps(report.as_json(), indent=2) + "\n")
    except OSError as error:
        raise ClusterError(f"cannot write the report to {file.name!r}: {error.strerror}") from None


def as_text(report: KernelReport) -> str:
    """A table with the longest kernel first, and under it the remarks on each."""
    kernels = sorted(report.kernels, key=lambda kernel: -kernel.kernel_seconds)
    if not kernels:
        return _NO_KERNELS
    table = terminal.table([_HEADINGS, *map(_row, kernels)], numeric=range(1, 6))
    remarks = [printable(f"{each.name}: {line}") for each in kernels for line in each.remarks()]
    return "\n".join([table, "", *remarks]) if remarks else table


def _row(kernel: KernelTotals) -> list[object]:
    work = kernel.work
    shares = ", ".join(f"{device} {share:.0%}" for device, share in work.items())
    if len(work) > _MOST_SHARES:
        shares = f"{len(work)} devices, {min(work.values()):.1%} to {max(work.values()):.1%} each"
    sizes = map(format_size, (kernel.bytes_sent, kernel.bytes_received, kernel.bytes_between_nodes))
    return [kernel.name, kernel.launches, f"{kernel.kernel_seconds:.4f}", *sizes, shares or "none"]
