"""OpenCL's program objects: building, compiling and linking, and the queries about them."""

from __future__ import annotations

import contextlib
import enum
import re
import shlex
import threading
from collections.abc import Iterator
from pathlib import Path

from node.wire import UNLINKED

from ..errors import BuildError, ClusterError
from ..ops.user.builds import Build
from ..ops.user.program import Executable, Kernel
from ..ops.user.source import decode, flatten
from ..plan.tasks import Source
from ..runtime.context import Context
from . import binaries
from .binaries import Binary, BinaryType
from .device import VirtualDevice
from .kernels import kernel_table
from .linking import join, users_names
from .options import CompilerOptions, asks_for_library, compiler_options
from .protocol import as_text, as_uint, as_ulong
from .status import OpenCLError, Status

_SOURCE, _BINARY_SIZES, _BINARIES, _NUM_KERNELS, _KERNEL_NAMES = range(0x1164, 0x1169)
_BUILD_STATUS, _BUILD_OPTIONS, _BUILD_LOG, _BINARY_TYPE = range(0x1181, 0x1185)
# pyopencl adds this to get past a driver's cache, which might miss a change in an included file.
# The nodes get the included text, so their caches are safe to use.
_CACHE_DEFEATER = re.compile(r"\n\n__constant int pyopencl_defeat_cache_\w+ = 0;\Z")
# PoCL adds its optimiser's remarks to the log of a failed link.
_REMARKS = re.compile(r"(?m)^<unknown>:0:0: .*\n?")


class BuildStatus(enum.IntEnum):
    """The values of CL_PROGRAM_BUILD_STATUS."""

    SUCCESS = 0
    NONE = -1
    ERROR = -2
    IN_PROGRESS = -3


class ProgramObject:
    """A `cl_program`. Its methods may block, and raise OpenCLError."""

    def __init__(self, context: Context, device: VirtualDevice, source: bytes = b"") -> None:
        self._context, self._device = context, device
        self._source: bytes | None = source.partition(b"\0")[0]  # drivers read it as a C string
        self._binary: Binary | None = None
        self._executable: Executable | None = None
        self._status, self._options, self._log = BuildStatus.NONE, "", ""
        self._has_argument_info = True
        self._building = threading.RLock()
        self.kernels: dict[int, Kernel] = {}  # by their numbers, once they have been described

    def load(self, binary: bytes) -> None:
        """Makes it a program from a binary."""
        self._source, self._binary = None, binaries.unpack(binary)

    def build(self, options: str | None, directory: Path) -> None:
        """Makes an executable of its source or its binary. A binary keeps its own options."""
        if self._source is None and not self._binary:
            raise OpenCLError(Status.INVALID_OPERATION, "the program has no source and no binary")
        with self._attempt(options or "", Status.BUILD_PROGRAM_FAILURE):
            with _checking(Status.INVALID_BUILD_OPTIONS):
                parsed = compiler_options(options or "", directory)
            # The specification wants the option. Drivers also give the info for no options at all.
            self._has_argument_info = (
                options is None or self._source is None or "-cl-kernel-arg-info" in options.split()
            )
            units = self._binary.units if self._binary else (self._unit(parsed, directory, {}),)
            self._make(Binary(BinaryType.EXECUTABLE, units))

    def compile(self, options: str, directory: Path, headers: dict[str, ProgramObject]) -> None:
        """Makes a compiled object of its source. It may include the `headers` by their names."""
        if self._source is None:
            raise OpenCLError(
                Status.INVALID_OPERATION, "only a program with source can be compiled"
            )
        with self._attempt(options, Status.COMPILE_PROGRAM_FAILURE):
            with _checking(Status.INVALID_COMPILER_OPTIONS):
                parsed = compiler_options(options, directory)
            texts = {name: decode(header._source or b"") for name, header in headers.items()}
            self._make(Binary(BinaryType.COMPILED_OBJECT, (self._unit(parsed, directory, texts),)))

    def link(self, options: str, inputs: list[ProgramObject]) -> None:
        """Makes this new program an executable or a library, of compiled objects and libraries."""
        self._source = None
        with self._attempt(options, Status.LINK_PROGRAM_FAILURE):
            with _checking(Status.INVALID_LINKER_OPTIONS):
                kind = BinaryType.LIBRARY if asks_for_library(options) else BinaryType.EXECUTABLE
            units: list[Source] = []
            for number, binary in enumerate(each._binary for each in inputs):
                if not binary or binary.type is BinaryType.EXECUTABLE:
                    reason = f"input program {number} is neither a compiled object nor a library"
                    raise OpenCLError(Status.INVALID_OPERATION, reason)
                units += binary.units
            self._make(Binary(kind, tuple(units)))

    def info(self, name: int) -> bytes:
        """Answers a query of clGetProgramInfo or clGetProgramBuildInfo."""
        binary = self._binary
        if name in (_BINARY_SIZES, _BINARIES):
            packed = binaries.pack(binary) if binary else b""
            return packed if name == _BINARIES else as_ulong(len(packed))
        if name in (_NUM_KERNELS, _KERNEL_NAMES):
            built = self._built()
            if name == _NUM_KERNELS:
                return as_ulong(len(built.names))
            return as_text(";".join(built.names_in_order()))
        answers = {
            _SOURCE: (self._source or b"") + b"\0",
            _BUILD_STATUS: as_uint(self._status % 2**32),
            _BUILD_OPTIONS: self._options.encode(errors="surrogateescape") + b"\0",
            _BUILD_LOG: as_text(self._log),
            _BINARY_TYPE: as_uint(binary.type if binary else BinaryType.NONE),
        }
        if name not in answers:
            raise OpenCLError(Status.INVALID_VALUE, f"{name:#x} is not a query about a program")
        return answers[name]

    def describe_kernel(self, name: str) -> bytes:
        """Returns a kernel's table, and puts the kernel into `kernels`."""
        executable = self._built()
        try:
            kernel = executable.kernel(name)
        except KeyError as error:
            # pyopencl looks for this attribute of its own among the kernels, which is no mistake.
            reason = "" if name == "_source" else error.args[0]
            raise OpenCLError(Status.INVALID_KERNEL_NAME, reason) from None
        self.kernels[executable.names.index(name)] = kernel
        return kernel_table(executable, name, self._device, self._has_argument_info)

    def _built(self) -> Executable:
        with self._building:
            is_loaded = self._binary and self._binary.type is BinaryType.EXECUTABLE
            if is_loaded and self._status is BuildStatus.NONE:  # some drivers need no build of it
                with contextlib.suppress(OpenCLError):
                    self.build(None, Path())
            if not self._executable:
                reason = "the program has not been built into an executable"
                raise OpenCLError(Status.INVALID_PROGRAM_EXECUTABLE, reason)
            return self._executable

    @contextlib.contextmanager
    def _attempt(self, options: str, failure: Status) -> Iterator[None]:
        """Forgets the last build, and records how this one goes."""
        if self._status is BuildStatus.IN_PROGRESS:
            raise OpenCLError(Status.INVALID_OPERATION, "the program is being built already")
        self._building.acquire()
        self._status, self._options, self._log = BuildStatus.IN_PROGRESS, options, ""
        self._executable, self.kernels = None, {}
        if self._source is not None:
            self._binary = None
        status = BuildStatus.ERROR
        try:
            yield
            status = BuildStatus.SUCCESS
        except OpenCLError as error:
            self._log = f"{error}\n"
            raise
        except (BuildError, ValueError, OSError) as error:
            self._log = _tidied(str(error))
            raise OpenCLError(failure, _first_error(self._log)) from None
        except ClusterError as error:
            self._log = f"{error}\n"
            raise OpenCLError(Status.OUT_OF_RESOURCES, str(error)) from None
        finally:
            self._status = status
            self._building.release()

    def _unit(self, options: CompilerOptions, directory: Path, headers: dict[str, str]) -> Source:
        text = _CACHE_DEFEATER.sub("", decode(self._source or b""))
        macros = [decode(each.encode(errors="surrogateescape")) for each in options.macros]
        text = flatten(text, None, options.folders, macros, directory, headers)
        return Source(text, shlex.join(options.passed_on))

    def _make(self, binary: Binary) -> None:
        """Has the nodes build the binary's source, or only compile it if it is no executable."""
        is_executable = binary.type is BinaryType.EXECUTABLE
        source = join(binary.units, self._device, is_executable)
        if not is_executable:
            source = Source(source.text, f"{source.options} {UNLINKED}".lstrip())
        built = Executable(self._context, source)
        # A kernel's parameters are those of its first build, and a compiler without images may
        # have seen others than the program expects.
        built.builds.sort(key=_image_parameters, reverse=True)
        # Some drivers also tell of their progress, and pyopencl warns of any log that is not empty.
        logs = (each.log for each in built.builds if "warning" in each.log.lower())
        self._log = _tidied("\n".join(dict.fromkeys(logs)))
        self._binary, self._executable = binary, built if is_executable else None


@contextlib.contextmanager
def _checking(status: Status) -> Iterator[None]:
    """Gives a ValueError that status."""
    try:
        yield
    except ValueError as error:
        raise OpenCLError(status, str(error)) from None


def _image_parameters(build: Build) -> int:
    types = (each[1] for kernel in build.kernels.values() for each in kernel.parameters)
    return sum(bool(re.search(r"\bimage[123]d\w*_t$", each)) for each in types)


def _tidied(log: str) -> str:
    """Says each diagnostic once, though PoCL repeats those of the preprocessor."""
    lines, seen = [], set()
    for line in users_names(_REMARKS.sub("", log)).strip().splitlines():
        if line not in seen:
            lines.append(f"{line}\n")
        if line.startswith(("warning: ", "error: ")):
            seen.add(line)
    return "".join(lines)


def _first_error(log: str) -> str:
    """Picks the line of a log that best says why the build failed."""
    lines = [line for line in log.splitlines() if not line.rstrip().endswith(":")] or [
        "the build failed"
    ]
    errors = (line for line in lines if re.search(r"(?i)\berror\b|undefined|cannot find", line))
    return next(errors, lines[0]).strip()[:300]
