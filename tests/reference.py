"""Plain pyopencl on the driver that nodes choose: the answer that a cluster must match.

It runs in a process of its own, so that the tests' process never loads a driver.
"""

import functools
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from typing import NamedTuple

import numpy as np
import pyopencl as cl
import pytest


class Local(NamedTuple):
    size: int


class Picture(NamedTuple):
    """An image, in a form that needs no clspan where the driver runs."""

    pixels: np.ndarray
    kind: int
    form: tuple
    size: tuple


class Sampling(NamedTuple):
    numbers: tuple


def _plain(argument):
    if type(argument).__name__ == "ShapedImage":
        pixels, (kind, order, channel_type, size, _) = argument
        return Picture(pixels, int(kind), (order, channel_type), size)
    if type(argument).__name__ == "Sampler":
        return Sampling(argument.numbers)
    return Local(argument.size) if isinstance(argument, cl.LocalMemory) else argument


class Reference:
    def __init__(self, **environment):
        from node.drivers import find_devices

        found = find_devices(1, None)[0][0]
        self.traits = found.traits
        self._cache = tempfile.TemporaryDirectory()  # PoCL fails if processes share one
        environment = {**found.environment, "POCL_CACHE_DIR": self._cache.name, **environment}
        self._process = subprocess.Popen(
            [sys.executable, "-c", "import reference; reference.serve()"],
            cwd=os.path.dirname(__file__),
            env={**os.environ, **environment},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._send((found.platform, found.device))

    def run(self, source, kernel, size, local, *arguments, global_offset=None, options=""):
        """Returns the arguments as they are afterwards. The given ones stay as they were."""
        plain = list(map(_plain, arguments))
        self._send((source, options, kernel, size, local, global_offset, plain))
        answer = pickle.load(self._process.stdout)
        assert not isinstance(answer, str), answer
        return answer

    def check(self, cluster, source, kernel, size, local, *arguments, options="", **offset):
        """Launches on both, compares every array bit for bit, and returns the cluster's run."""
        if local and np.prod(local) > self.traits["max_work_group_size"]:
            pytest.skip(f"the device has no work-groups of {local}")
        expected = self.run(source, kernel, size, local, *arguments, options=options, **offset)
        run = cluster.program(source, options)[kernel](size, local, *arguments, **offset)
        for ours, theirs in zip(arguments, expected):
            if isinstance(theirs, Picture):
                ours, theirs = ours.pixels, theirs.pixels
            if isinstance(ours, np.ndarray):
                np.testing.assert_array_equal(as_bytes(ours), as_bytes(theirs))
        return run

    def close(self):
        self._process.communicate()
        self._cache.cleanup()

    def _send(self, message):
        pickle.dump(message, self._process.stdin)
        self._process.stdin.flush()


def as_bytes(array):
    return array.reshape(-1).view(np.uint8)


def is_split(run):
    return run.why_whole is None and len({name.split("/")[0] for name in run.work}) > 1


def _image(context, pixels, kind, form, size):
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
    described, contents = cl.ImageDescriptor(), as_bytes(pixels)
    described.image_type, described.pitches = kind, (0, 0)
    is_array = kind in (cl.mem_object_type.IMAGE1D_ARRAY, cl.mem_object_type.IMAGE2D_ARRAY)
    described.shape = size[: len(size) - is_array]
    described.array_size = size[-1]
    described.num_mip_levels = described.num_samples = 0
    return cl.Image(context, flags, cl.ImageFormat(*form), hostbuf=contents, desc=described)


def serve():
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # drivers print
    platform, device = pickle.load(sys.stdin.buffer)
    context = cl.Context([cl.get_platforms()[platform].get_devices()[device]])
    queue = cl.CommandQueue(context)
    build = functools.cache(lambda source, options: cl.Program(context, source).build(options))

    def launch(source, options, name, size, local, offset, arguments):
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        arrays = {id(a): a for a in arguments if isinstance(a, np.ndarray)}
        buffers = {key: cl.Buffer(context, flags, hostbuf=as_bytes(a)) for key, a in arrays.items()}
        images = [a for a in arguments if isinstance(a, Picture)]
        buffers.update({id(a): _image(context, *a) for a in images})
        samplers = [a for a in arguments if isinstance(a, Sampling)]
        buffers.update({id(a): cl.Sampler(context, *a.numbers) for a in samplers})
        kernel = cl.Kernel(build(source, options), name)
        for index, a in enumerate(arguments):
            value = cl.LocalMemory(a.size) if isinstance(a, Local) else buffers.get(id(a), a)
            kernel.set_arg(index, value.tobytes() if isinstance(value, np.generic) else value)
        cl.enqueue_nd_range_kernel(queue, kernel, size, local, offset).wait()  # raises if it fails
        for key, array in arrays.items():
            cl.enqueue_copy(queue, as_bytes(array), buffers[key])
        for image in images:
            box = {"origin": (0, 0, 0), "region": (*image.size, 1, 1)[:3]}
            cl._cl._enqueue_read_image(
                queue, buffers[id(image)], hostbuf=as_bytes(image.pixels), **box
            )
        return arguments

    while sys.stdin.buffer.peek():
        request = pickle.load(sys.stdin.buffer)
        try:
            answer = launch(*request)
        except cl.Error:
            answer = traceback.format_exc()
        pickle.dump(answer, answers)
        answers.flush()
