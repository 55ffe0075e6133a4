"""The order of a program's commands, through pyopencl and the driver."""

import pytest
from opencl_programs import driver  # noqa: F401

START = """
import numpy as np, pyopencl as cl, pytest
from pyopencl import command_execution_status as status, command_queue_properties as kinds

context = cl.create_some_context()
queue = cl.CommandQueue(context, properties=kinds.PROFILING_ENABLE)
program = cl.Program(context, '''
kernel void mix(global uint *x, global const uint *y, uint k) {
    size_t i = get_global_id(0);
    x[i] = x[i] * 3 + y[(i + 1) % get_global_size(0)] + k;
}
kernel void crash(global uint *x, ulong far) { x[far] = 1; }
''').build()
mix, N = program.mix, 64

def buffer(value=0):
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
    return cl.Buffer(context, flags, hostbuf=np.full(N, value, np.uint32))

def step(x, y, k, on=queue, **how):
    return mix(on, (N,), (8,), x, y, np.uint32(k), **how)

def read(x, on=queue):
    cl.enqueue_copy(on, values := np.empty(N, np.uint32), x)
    return values
"""


@pytest.fixture
def run(driver):  # noqa: F811
    def run(script):
        lines = [line.removeprefix(8 * " ") for line in script.split("\n")]
        done = driver.python(START + "\n".join(lines))
        assert driver.kernels["mix"]["launches"]
        return done

    return run


def test_a_user_event_holds_up_only_the_commands_behind_it(run):
    run("""
        x, y, z, zero, gate = buffer(1), buffer(2), buffer(5), buffer(), cl.UserEvent(context)
        other = cl.CommandQueue(context)
        first, second = step(x, zero, 1, wait_for=[gate]), step(y, x, 0)
        step(x, zero, 7, other)  # the same buffer, from another queue
        assert (read(x, other) == 10).all() and (read(y, other) == 2).all()
        assert first.command_execution_status == second.command_execution_status == status.QUEUED

        free = cl.CommandQueue(context, properties=kinds.OUT_OF_ORDER_EXEC_MODE_ENABLE)
        held = step(z, zero, 1, free, wait_for=[gate])
        step(z, zero, 0, free).wait()
        marker = cl.enqueue_marker(free)
        cl.enqueue_barrier(free)
        last = step(z, zero, 2, free)
        assert marker.command_execution_status > 0 < last.command_execution_status

        gate.set_status(status.COMPLETE)
        last.wait()
        assert held.command_execution_status == marker.command_execution_status == 0
        assert (read(y) == 6 + 31).all() and (read(z) == (15 * 3 + 1) * 3 + 2).all()
    """)


def test_a_terminated_command_leaves_its_buffers_as_they_were(run):
    run("""
        x, zero, gate = buffer(4), buffer(), cl.UserEvent(context)
        other = cl.CommandQueue(context)
        first = step(x, zero, 1, wait_for=[gate])
        second = cl.enqueue_copy(other, x, np.ones(N, "u4"), is_blocking=False, wait_for=[first])
        gate.set_status(-7)
        for event in first, second, step(x, zero, 1, wait_for=[gate]):
            with pytest.raises(cl.Error, match="EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST"):
                event.wait()
            assert event.command_execution_status < 0
        step(x, zero, 0)
        assert (read(x) == 12).all()
    """)


@pytest.mark.slow
def test_a_crashed_kernel_fails_its_event_and_says_why(run):
    done = run("""
        x, y, zero = buffer(), buffer(1), buffer()
        crash = program.crash(queue, (1,), None, x, np.uint64(1 << 44))
        waiter = cl.enqueue_marker(queue, wait_for=[crash])
        with pytest.raises(cl.Error, match="OUT_OF_RESOURCES"):
            queue.finish()
        assert crash.command_execution_status == cl.status_code.OUT_OF_RESOURCES
        assert waiter.command_execution_status < 0
        with pytest.raises(cl.Error):
            read(x)
        cl.enqueue_copy(queue, x, np.full(N, 2, np.uint32))
        step(y, x, 0)
        assert (read(y) == 5).all()
    """)
    assert "crash" in done.stderr
    assert "signal" in done.stderr


@pytest.mark.slow
def test_thousands_of_commands_may_be_queued_or_held(run):
    run("""
        x, y, gate = buffer(), buffer(1), cl.UserEvent(context)
        expected, events = np.zeros(N, np.uint32), []
        for k in range(6000):
            events.append(step(x, y, k, wait_for=[gate] if k == 3000 else None))
            expected = expected * 3 + 1 + k
        events[2999].wait()
        gate.set_status(status.COMPLETE)
        assert (read(x) == expected).all()
        times = [t for e in events for t in (e.profile.start, e.profile.end)]
        assert times == sorted(times)
        assert all(e.profile.queued <= e.profile.submit <= e.profile.start for e in events)
    """)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_any_mixture_of_commands_acts_as_if_run_one_by_one(run, seed):
    """Host arrays are reused without waiting, which an in-order queue makes safe."""
    run(f"""
        random, queues = np.random.default_rng({seed}), [queue, cl.CommandQueue(context)]
        buffers, hosts = [buffer(n) for n in range(4)], np.zeros((3, N), np.uint32)
        models, host_models = np.arange(4, dtype=np.uint32).repeat(N).reshape(4, N), hosts.copy()
        events, gates = [cl.enqueue_marker(queue)], []
        for k in range(600):
            (a, b), h = random.choice(4, 2, replace=False), random.integers(3)
            on, waits = queues[random.integers(2)], events[-1:]
            if random.random() < 0.03:
                gates.append(cl.UserEvent(context))
                waits.append(gates[-1])
            start, stop = sorted(map(int, random.choice(N + 1, 2, replace=False)))
            part, how = slice(start, stop), dict(wait_for=waits)
            kind = random.integers(5)
            if kind == 0:
                event = step(buffers[a], buffers[b], k, on, **how)
                models[a] = models[a] * 3 + np.roll(models[b], -1) + k
            elif kind == 1:
                how.update(dst_offset=4 * start, is_blocking=False)
                event = cl.enqueue_copy(on, buffers[a], hosts[h, part], **how)
                models[a, part] = host_models[h, part]
            elif kind == 2:
                how.update(src_offset=4 * start, is_blocking=False)
                event = cl.enqueue_copy(on, hosts[h, part], buffers[a], **how)
                host_models[h, part] = models[a, part]
            elif kind == 3:
                how.update(src_offset=4 * start, dst_offset=0, byte_count=4 * (stop - start))
                event = cl.enqueue_copy(on, buffers[a], buffers[b], **how)
                models[a, : stop - start] = models[b, part]
            else:
                span = 4 * start, 4 * (stop - start)
                event = cl.enqueue_fill_buffer(on, buffers[a], np.uint32(k), *span, **how)
                models[a, part] = k
            events.append(event)
            if gates and random.random() < 0.1:
                gates.pop(random.integers(len(gates))).set_status(status.COMPLETE)
        for gate in gates:
            gate.set_status(status.COMPLETE)
        events[-1].wait()
        assert all(event.command_execution_status == 0 for event in events)
        assert (hosts == host_models).all()
        assert all((read(each) == model).all() for each, model in zip(buffers, models))
    """)


def test_every_command_takes_some_time_and_follows_the_last(run):
    run("""
        x, y, large = buffer(), buffer(), np.ones(1 << 20, np.uint32)
        a, b = (cl.Buffer(context, 0, large.nbytes) for _ in "ab")
        events = []
        for _ in range(2):
            events += step(x, buffer(), 1), step(y, buffer(), 1)
            events.append(cl.enqueue_copy(queue, a, large, is_blocking=False))
            events.append(cl.enqueue_copy(queue, b, a))
            events.append(cl.enqueue_fill_buffer(queue, a, np.uint32(7), 0, a.size))
            events.append(cl.enqueue_copy(queue, large, b))
        assert all(each.profile.start < each.profile.end for each in events)
        assert all(a.profile.end <= b.profile.start for a, b in zip(events, events[1:]))
    """)


@pytest.mark.parametrize("is_early", [True, False])
def test_one_failed_event_fails_a_command_while_another_is_unset(run, is_early):
    run(f"""
        x, zero, (failing, unset) = buffer(), buffer(), (cl.UserEvent(context) for _ in "ab")
        if {is_early}:
            failing.set_status(-5)
        held = step(x, zero, 1, wait_for=[unset, failing, unset])
        if not {is_early}:
            failing.set_status(-5)
        with pytest.raises(cl.RuntimeError):
            held.wait()
        step(x, zero, 2)
        assert (read(x) == 2).all()
        unset.set_status(0)
        assert (read(x) == 2).all()
    """)
