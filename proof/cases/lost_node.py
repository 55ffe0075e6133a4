"""A plain pyopencl loop, two of whose three nodes are killed in turn while it has steps queued."""

import hashlib
import os

import numpy as np
import psutil
import pyopencl as cl

SIZE, STEPS = 512, 300
SOURCE = """
kernel void advance(global const uint *old, global uint *new, uint time)
{
    const int x = get_global_id(0), y = get_global_id(1), n = get_global_size(0);
    const int up = max(y - 1, 0), down = min(y + 1, n - 1);
    new[y * n + x] = 3 * old[up * n + x] + old[y * n + x] + 5 * old[down * n + x] + time;
}
"""


def kill(pid):
    """Kills a service with its workers, as a crash of their machine would."""
    service = psutil.Process(pid)
    for process in [service, *service.children()]:
        process.kill()


def test_a_loop_outlives_its_nodes(record_property):
    # On the plain driver there are no services, and the loop runs undisturbed.
    services = map(int, os.environ.get("PROOF_SERVICES", "").split())
    victims = dict(zip([STEPS // 3, 2 * STEPS // 3], services))
    queue = cl.CommandQueue(cl.create_some_context(interactive=False))
    advance = cl.Program(queue.context, SOURCE).build().advance
    grid = np.random.default_rng(0).integers(0, 1 << 32, (SIZE, SIZE), np.uint32)
    old, new = (cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=grid) for _ in "12")
    events = []
    for time in range(STEPS):
        events.append(advance(queue, grid.shape, None, old, new, np.uint32(time)))
        old, new = new, old
        if time in victims:
            events[time - 50].wait()  # so the node has done work, whose results only it holds
            kill(victims[time])
        padded = np.pad(grid, [(1, 1), (0, 0)], "edge")
        grid = 3 * padded[:-2] + grid + 5 * padded[2:] + np.uint32(time)
    result = np.empty_like(grid)
    cl.enqueue_copy(queue, result, old)
    assert np.array_equal(result, grid)
    assert {x.command_execution_status for x in events} == {cl.command_execution_status.COMPLETE}
    record_property("grid", hashlib.sha256(result.tobytes()).hexdigest()[:16])
