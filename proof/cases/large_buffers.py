"""Plain pyopencl programs with more bytes than any of their three nodes has: each has 64 MiB."""

import numpy as np
import pyopencl as cl
import pytest

MIB = 1 << 20
SOURCE = """
kernel void number(global uint *x, uint seed)
{
    x[get_global_id(0)] = get_global_id(0) * seed;
}

kernel void stir(global uint *x)
{
    x[get_global_id(0)] ^= x[get_global_id(0)] >> 7;
}

kernel void add(global const uint *x, global const uint *y, global uint *sum)
{
    sum[get_global_id(0)] = x[get_global_id(0)] + y[get_global_id(0)];
}
"""


@pytest.fixture
def queue():
    return cl.CommandQueue(cl.create_some_context(interactive=False))


@pytest.fixture
def program(queue):
    return cl.Program(queue.context, SOURCE).build()


def numbered(nbytes, seed):
    return np.arange(nbytes // 4, dtype=np.uint32) * np.uint32(seed)


def empty(queue, nbytes):
    assert nbytes <= queue.device.max_mem_alloc_size
    return cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, nbytes)


def contents(queue, buffer):
    values = np.empty(buffer.size // 4, np.uint32)
    cl.enqueue_copy(queue, values, buffer)
    return values


def test_three_buffers_of_one_launch(queue, program):
    nbytes = 36 * MIB
    assert 3 * nbytes <= queue.device.global_mem_size
    x, y, total = (empty(queue, nbytes) for _ in range(3))
    cl.enqueue_copy(queue, x, numbered(nbytes, 3))
    program.number(queue, (nbytes // 4,), None, y, np.uint32(5))
    program.add(queue, (nbytes // 4,), None, x, y, total)
    assert np.array_equal(contents(queue, total), numbered(nbytes, 8))


def test_many_buffers_used_one_at_a_time(queue, program):
    nbytes, number = 10 * MIB, program.number
    buffers = [empty(queue, nbytes) for _ in range(11)]
    for seed, buffer in enumerate(buffers):
        number(queue, (nbytes // 4,), None, buffer, np.uint32(seed))
    for seed, buffer in enumerate(buffers):
        assert np.array_equal(contents(queue, buffer), numbered(nbytes, seed))


@pytest.mark.parametrize("origin", ["kernel", "write", "fill", "creation"])
def test_one_buffer(queue, program, origin):
    nbytes = 80 * MIB
    values = np.full(nbytes // 4, 0xABCDEF, np.uint32) if origin == "fill" else numbered(nbytes, 3)
    if origin == "creation":
        buffer = cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=values)
    else:
        buffer = empty(queue, nbytes)
    if origin == "kernel":
        program.number(queue, values.shape, None, buffer, np.uint32(3))
    elif origin == "write":
        cl.enqueue_copy(queue, buffer, values)
    elif origin == "fill":
        cl.enqueue_fill_buffer(queue, buffer, values[0], 0, nbytes)
    program.stir(queue, values.shape, None, buffer)
    assert np.array_equal(contents(queue, buffer), values ^ (values >> 7))
