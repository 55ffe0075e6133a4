"""Answers the calls that a program waits for: about the device, its programs and their kernels."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from ..errors import NoNodesError
from ..ops.user.program import Kernel
from ..runtime.context import Context
from .device import VirtualDevice, describe
from .programs import ProgramObject
from .protocol import VERSION, Message
from .status import OpenCLError, Status

Answer = Callable[[], "bytes | None"]


class Requests:
    """One process's OpenCL programs.

    Each handler runs in the event loop, so that it sees the objects as the messages before it left
    them. It returns the part that may take long, which the caller runs in another thread.
    """

    _device: VirtualDevice

    def __init__(self, context: Context, device_type: str | None) -> None:
        self._context, self._device_type = context, device_type
        self._programs: dict[int, ProgramObject] = {}
        self.handlers: dict[int, Callable[..., Answer]] = {
            Message.HELLO: self._hello,
            Message.BINARY: self._load,
            Message.BUILD: self._build,
            Message.COMPILE: self._compile,
            Message.LINK: self._link,
            Message.PROGRAM_INFO: self._program_info,
            Message.KERNEL: self._kernel,
        }

    def add_program(self, source: bytes, number: int) -> ProgramObject:
        program = self._programs[number] = ProgramObject(self._context, self._device, source)
        return program

    def release(self, number: int) -> None:
        self._programs.pop(number, None)

    def kernel(self, program: int, number: int) -> Kernel:
        return self._programs[program].kernels[number]

    def _hello(self, _: bytes, version: int) -> Answer:
        context = self._context

        def answer() -> bytes:
            if version != VERSION:
                raise OpenCLError(
                    Status.DEVICE_NOT_AVAILABLE,
                    f"this driver speaks protocol {version}, and its master {VERSION}; "
                    "start the program with `clspan run`, which builds the right driver",
                )
            try:
                devices = context.engine.call(lambda _: context.fleet.await_devices(context.scope))
            except NoNodesError as error:
                raise OpenCLError(Status.DEVICE_NOT_AVAILABLE, str(error)) from None
            self._device = describe(devices, self._device_type)
            return self._device.table

        return answer

    def _load(self, binary: bytes, number: int) -> Answer:
        program = self.add_program(b"", number)
        return self._forgetting_on_failure(number, lambda: program.load(binary))

    def _build(self, payload: bytes, number: int) -> Answer:
        program, (directory, *options) = self._programs[number], _texts(payload, 2)
        return lambda: program.build(options[0] if options else None, Path(directory))

    def _compile(self, payload: bytes, number: int, *headers: int) -> Answer:
        program, (directory, options, *names) = (
            self._programs[number],
            _texts(payload, 2 + len(headers)),
        )
        # Of headers with one name, OpenCL uses the first.
        named = {name: self._programs[each] for name, each in zip(names[::-1], headers[::-1])}
        return lambda: program.compile(options, Path(directory), named)

    def _link(self, payload: bytes, number: int, *inputs: int) -> Answer:
        program, (options,) = self.add_program(b"", number), _texts(payload, 1)
        units = [self._programs[each] for each in inputs]
        return self._forgetting_on_failure(number, lambda: program.link(options, units))

    def _program_info(self, _: bytes, number: int, name: int) -> Answer:
        program = self._programs[number]
        return lambda: program.info(name)

    def _kernel(self, payload: bytes, number: int) -> Answer:
        program, (name,) = self._programs[number], _texts(payload, 1)
        return lambda: program.describe_kernel(name)

    def _forgetting_on_failure(self, number: int, make: Callable[[], None]) -> Answer:
        """The process gets no handle to a program that is not made, so it cannot release it."""

        def answer() -> None:
            try:
                make()
            except Exception as error:
                if getattr(error, "status", None) != Status.LINK_PROGRAM_FAILURE:  # it has a log
                    self.release(number)
                raise

        return answer


def _texts(payload: bytes, count: int) -> list[str]:
    """Splits a payload at its NULs. File names that are not UTF-8 keep their bytes."""
    return os.fsdecode(payload).split("\0")[:count]
