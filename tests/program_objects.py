"""Makes and queries OpenCL's program objects on a cluster, with no driver in between."""

import enum
import struct
from pathlib import Path

import numpy as np
import pytest

from master.opencl.device import describe
from master.opencl.programs import ProgramObject
from master.opencl.protocol import HEADER, PrivateName
from master.opencl.status import OpenCLError


class Query(enum.IntEnum):
    SOURCE, BINARY_SIZES, BINARIES, NUM_KERNELS, KERNEL_NAMES = range(0x1164, 0x1169)
    BUILD_STATUS, BUILD_OPTIONS, BUILD_LOG, BINARY_TYPE = range(0x1181, 0x1185)


class Programs:
    def __init__(self, cluster, device=None):
        self._cluster, self._context = cluster, cluster._context
        self.device = device or describe(self._context.fleet.devices, None)

    def new(self, source=b""):
        encoded = source.encode() if isinstance(source, str) else source
        return ProgramObject(self._context, self.device, encoded)

    def built(self, source, options=""):
        program = self.new(source)
        program.build(options, Path())
        return program

    def loaded(self, binary):
        program = self.new()
        program.load(binary)
        return program

    def compiled(self, source, options="", headers=()):
        program = self.new(source)
        program.compile(options, Path(), {name: self.new(headers[name]) for name in headers})
        return program

    def linked(self, *inputs, options=""):
        program = self.new()
        program.link(options, list(inputs))
        return program

    def kernel(self, program, name="k"):
        (number,) = struct.unpack("=Q", table_of(program, name)[PrivateName.KERNEL_NUMBER, 0])
        return program.kernels[number]

    def result(self, program):
        """The number that the kernel `k` writes throughout its array, when it is split."""
        out = np.full(4096, -1, np.int32)
        run = self.kernel(program)(out.shape, (16,), out)
        assert len(run.work) == len(self._cluster.devices), run
        assert run.bytes_sent < out.nbytes, "the master could not tell what it writes"
        (value,) = set(out)
        return value


def table_of(program, name):
    """A kernel's table, by each entry's name and index."""
    packed, table = program.describe_kernel(name), {}
    while packed:
        query, index, size = HEADER.unpack_from(packed)
        table[query, index] = packed[HEADER.size : HEADER.size + size]
        packed = packed[HEADER.size + size + -size % 8 :]
    return table


def text_of(program, name):
    value = program.info(name)
    assert value.endswith(b"\0")
    return value[:-1].decode()


def refusal(call, *arguments, **options):
    with pytest.raises(OpenCLError) as caught:
        call(*arguments, **options)
    return caught.value
