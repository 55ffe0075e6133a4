"""A worker's OpenCL programs: built on first use, and checked before any other."""

from __future__ import annotations

import secrets
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from . import pocl, signatures, wire

# VC4CL's compiler is not deterministic, so a wrong binary may be followed by a right one.
# One build in three of some programs is wrong, and a node that gives up is left out.
_BUILD_ATTEMPTS = 8


class BuildFailure(Exception):
    """The program did not compile, or computed wrong answers."""


class _Built(NamedTuple):
    kernels: dict[str, Any]
    log: str
    program: Any  # on Intel's runtime, its kernels do not keep it usable


class Programs:
    def __init__(self, queue: Any, traits: dict[str, Any]) -> None:
        self._queue, self._traits = queue, traits
        self._definitions: dict[int, tuple[str, str, Any]] = {}
        self._built: dict[int, _Built] = {}

    def define(self, program: int, text: str, options: str, check: Any) -> None:
        self._definitions[program] = text, options, check

    def forget(self, program: int) -> None:
        self._definitions.pop(program, None)
        self._built.pop(program, None)

    def is_built(self, program: int) -> bool:
        return program in self._built

    def kernels(self, program: int) -> dict[str, Any]:
        if program not in self._built:
            self._built[program] = self._build_checked(*self._definitions[program])
        return self._built[program].kernels

    def new_kernel(self, program: int, name: str) -> Any:
        """Makes another object for a kernel of a built program, with arguments of its own."""
        return cl.Kernel(self._built[program].program, name)

    def describe(self, program: int) -> dict[str, Any]:
        """Builds the program. Returns what the driver says of each kernel, and its log."""
        kernels, device = self.kernels(program), self._queue.device
        described = {name: signatures.describe(each, device) for name, each in kernels.items()}
        return {"kernels": described, "log": self._built[program].log}

    def enqueue(self, kernel: Any, launch: Any, find_object: Callable[[Any], Any]) -> Any:
        global_size, local_size, offset, arguments = launch
        for index, argument in enumerate(arguments):
            if type(argument) is bytes:
                # set_arg would first try every other kind, which takes a hundred times as long.
                kernel._set_arg_buf(index, argument)
                continue
            if type(argument) in (tuple, dict):
                argument = find_object(argument)
            elif type(argument) is int:
                argument = cl.LocalMemory(argument)
            kernel.set_arg(index, argument)
        return cl.enqueue_nd_range_kernel(self._queue, kernel, global_size, local_size, offset)

    def _build_checked(self, text: str, options: str, check: Any) -> _Built:
        self._refuse_if_miscompiled(text, options)
        for attempt in range(_BUILD_ATTEMPTS):
            # A new name in the code keeps the driver's own cache from returning the same binary.
            salt = f"\nconstant int clspan_{secrets.token_hex(8)} = 0;\n" if attempt else ""
            built = self._build(text + salt, options)
            if not check or self._passes(built.kernels, *check):
                return built
        failure = f"{_BUILD_ATTEMPTS} builds in a row failed their known-answer check"
        raise BuildFailure(f"{failure}, of {', '.join(built.kernels)}")

    def _refuse_if_miscompiled(self, text: str, options: str) -> None:
        if defect := self._traits["defect"]:
            safe_bytes = 4 * self._traits["native_vector_width"]
            if names := pocl.wide_calls(self._queue.context, text, options, safe_bytes):
                raise BuildFailure(
                    f"the program uses {', '.join(names)} with vectors wider than {safe_bytes} "
                    f"bytes. {defect}."
                )

    def _build(self, text: str, options: str) -> _Built:
        program = cl.Program(self._queue.context, text)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # pyopencl warns of any compiler output
                if wire.UNLINKED in options.split():
                    program.compile(options)
                    return _Built({}, self._log(program), program)
                program.build(f"{options} -cl-kernel-arg-info")
            return _Built(_kernels_of(program), self._log(program), program)
        except ValueError as error:  # pyopencl could not split the options
            raise BuildFailure(str(error)) from None
        except cl.Error as error:
            status = cl.status_code.to_string(error.code, "error %d")
            raise BuildFailure(f"{self._log(program)}\n({status})".lstrip()) from None

    def _log(self, program: Any) -> str:
        try:
            log: str = program.get_build_info(self._queue.device, cl.program_build_info.LOG)
        except UnicodeDecodeError as error:
            log = error.object.decode(errors="replace")
        return log.strip()[: wire.MAX_GREETING]

    def _passes(self, kernels: dict[str, Any], contents: Any, launches: Any) -> bool:
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        buffers = [cl.Buffer(self._queue.context, flags, hostbuf=before) for before, *_ in contents]
        for name, *launch in launches:
            event = self.enqueue(kernels[name], launch, lambda reference: buffers[reference[0]])
            self._queue.finish()
            if event.command_execution_status < 0:  # a miscompiled kernel may not even run
                return False
        for buffer, (_, expected, tolerance) in zip(buffers, contents):
            if expected is not None:
                result = bytearray(len(expected))
                cl.enqueue_copy(self._queue, result, buffer)
                if not _agree(result, expected, tolerance):
                    return False
        return True


def _kernels_of(program: Any) -> dict[str, Any]:
    try:
        return {kernel.function_name: kernel for kernel in program.all_kernels()}
    except cl.Error as error:
        if error.code != cl.status_code.INVALID_PROGRAM_EXECUTABLE:  # Rusticl's word for none
            raise
        return {}


def _agree(result: bytearray, expected: bytes, tolerance: tuple[str, float] | None) -> bool:
    if not tolerance:
        return result == expected
    dtype, most = tolerance
    return np.allclose(np.frombuffer(result, dtype), np.frombuffer(expected, dtype), most, most)
