"""Buffers on the cluster that have a NumPy twin to be checked against."""

import asyncio

import numpy as np
from numpy.testing import assert_array_equal

from master.ops import transfers
from master.plan.regions import Region
from master.runtime.device import Block


class Buffer:
    """A buffer as the OpenCL driver has it, with a NumPy array that is treated alike."""

    def __init__(self, cluster, nbytes, parent=None, start=0):
        self.engine, self.whole = cluster._context.engine, Region.span(0, nbytes)
        if parent:
            self.array = parent.array._view(start, (nbytes,), "V1")
            self.twin = parent.twin[start : start + nbytes]
        else:
            self.array, self.twin = cluster.zeros(nbytes, "V1"), np.zeros(nbytes, np.uint8)
        self.words = self.twin[: nbytes // 4 * 4].view(np.uint32)

    @property
    def places(self):
        """The devices, by name, and the kinds of other place that hold its bytes."""
        self.engine.call(lambda _: asyncio.sleep(0), reads=[self.array._buffer])
        places = (copy.place for copy in self.array._buffer.copies)
        return sorted(p.device.link.name if type(p) is Block else type(p).__name__ for p in places)

    def submit(self, operation):
        self.engine.submit(operation)
        return operation

    def write(self, region=None, seed=0):
        region = self.whole if region is None else region
        contents = np.random.default_rng(seed).integers(256, size=region.nbytes, dtype=np.uint8)
        self.twin[offsets(region)] = contents
        operation = transfers.write(self.array, region, contents)
        operation.listen(lambda: contents.fill(0xEE))  # as the driver reuses its memory
        return self.submit(operation)

    def fill(self, pattern, region=None):
        region = self.whole if region is None else region
        repeated = pattern * (region.nbytes // len(pattern) + 1)
        self.twin[offsets(region)] = np.frombuffer(repeated, np.uint8, region.nbytes)
        return self.submit(transfers.fill(self.array, region, pattern))

    def copy_from(self, source, origin=None, region=None):
        origin, region = origin or source.whole, region or self.whole
        self.twin[offsets(region)] = source.twin[offsets(origin)].copy()
        return self.submit(transfers.copy(source.array, origin, self.array, region))

    def read(self, region=None):
        """Queues a read. Returns what waits for it, and checks it."""
        region = self.whole if region is None else region
        into, expected = np.empty(region.nbytes, np.uint8), self.twin[offsets(region)].copy()
        operation = self.submit(transfers.read(self.array, region, into))

        def check():
            self.engine.wait(operation)
            assert_array_equal(into, expected)

        return check


def offsets(region):
    if len(region.spans) < 2:
        return slice(region.start, region.stop)
    starts, stops = region.spans.T
    return np.repeat(stops - np.cumsum(stops - starts), stops - starts) + np.arange(region.nbytes)
