/* Events, user events, callbacks, markers, barriers, profiling and threads. */
#include "cases.h"

CASE(a_user_event_holds_back_only_its_own_queue)
{
    cl_mem held = numbered_buffer(8, 0), free_to_go = numbered_buffer(8, 0);
    cl_command_queue other = new_queue(0);
    cl_event gate = new_user_event(), *launch = new_event();
    EQUAL(STATUS(gate), CL_SUBMITTED);
    EQUAL(TYPE(gate), CL_COMMAND_USER);
    EQUAL(INFO(cl_command_queue, clGetEventInfo, gate, CL_EVENT_COMMAND_QUEUE), NULL);
    add(other, held, 8, 1, gate, launch);
    add(queue, free_to_go, 8, 2, NULL, NULL);
    check_buffer(free_to_go, 8, 2);
    check_buffer(held, 8, 0);
    CHECK(STATUS(*launch) > CL_RUNNING);
    EQUAL(clSetUserEventStatus(gate, CL_RUNNING), CL_INVALID_VALUE);
    EQUAL(clSetUserEventStatus(*launch, CL_COMPLETE), CL_INVALID_EVENT);
    OK(clSetUserEventStatus(gate, CL_COMPLETE));
    EQUAL(clSetUserEventStatus(gate, CL_COMPLETE), CL_INVALID_OPERATION);
    AWAIT(STATUS(*launch) == CL_COMPLETE);
    check_buffer(held, 8, 1);
    EQUAL(INFO(cl_command_queue, clGetEventInfo, *launch, CL_EVENT_COMMAND_QUEUE), other);
    EQUAL(INFO(cl_context, clGetEventInfo, *launch, CL_EVENT_CONTEXT), context);
}

CASE(a_write_behind_a_user_event_takes_the_later_bytes)
{
    for (size_t count = 8; count <= 50008; count += 50000) {
        int *numbers = new_numbers(count, 0);
        cl_mem buffer = new_buffer(0, count * sizeof(int), NULL);
        cl_event gate = new_user_event();
        OK(clEnqueueWriteBuffer(queue, buffer, false, 0, count * sizeof(int), numbers, 1, &gate, 0));
        memcpy(numbers, new_numbers(count, 40), count * sizeof(int));
        OK(clSetUserEventStatus(gate, CL_COMPLETE));
        check_buffer(buffer, count, 40);
    }
}

static void keep_status(cl_event event, cl_int status, void *kept)
{
    CHECK(STATUS(event) <= status);
    *(atomic_int *)kept = status;
}

CASE(a_failed_user_event_fails_what_waits_for_it)
{
    static atomic_int heard = 9;
    cl_mem buffer = numbered_buffer(8, 0);
    cl_event gate = new_user_event(), *write = new_event(), *marker = new_event();
    OK(clEnqueueWriteBuffer(queue, buffer, false, 0, 32, text, 1, &gate, write));
    OK(clEnqueueMarkerWithWaitList(new_queue(0), 1, write, marker));
    OK(clSetEventCallback(*write, CL_COMPLETE, keep_status, &heard));
    OK(clSetUserEventStatus(gate, -1234));
    EQUAL(STATUS(gate), -1234);
    EQUAL(clWaitForEvents(1, marker), WAIT_FAILED);
    CHECK(STATUS(*write) < 0);
    AWAIT(heard < 0);
    EQUAL(clEnqueueReadBuffer(queue, buffer, true, 0, 32, text, 1, &gate, NULL), WAIT_FAILED);
    EQUAL(clEnqueueWriteBuffer(queue, buffer, true, 0, 32, text, 1, write, NULL), WAIT_FAILED);
    OK(clFinish(queue));
    check_buffer(buffer, 8, 0);
}

CASE(callbacks_come_for_each_status)
{
    static atomic_int heard[3] = {9, 9, 9};
    cl_event gate = new_user_event(), launch;
    add(queue, numbered_buffer(8, 0), 8, 1, gate, &launch);
    for (cl_int status = CL_COMPLETE; status <= CL_SUBMITTED; status++)
        OK(clSetEventCallback(launch, status, keep_status, &heard[status]));
    EQUAL(clSetEventCallback(launch, CL_QUEUED, keep_status, NULL), CL_INVALID_VALUE);
    EQUAL(clSetEventCallback(launch, CL_COMPLETE, NULL, NULL), CL_INVALID_VALUE);
    OK(clReleaseEvent(launch));
    CHECK(heard[CL_RUNNING] == 9 && heard[CL_COMPLETE] == 9);
    OK(clSetUserEventStatus(gate, CL_COMPLETE));
    AWAIT(heard[CL_COMPLETE] == CL_COMPLETE);
    CHECK(heard[CL_RUNNING] == CL_RUNNING && heard[CL_SUBMITTED] == CL_SUBMITTED);
    heard[0] = 9;
    OK(clSetEventCallback(gate, CL_COMPLETE, keep_status, &heard[0]));
    EQUAL(heard[0], CL_COMPLETE);
}

static cl_mem chained;
static cl_event chain_end;

static void continue_chain(cl_event event, cl_int status, void *left)
{
    cl_event next;
    OK(clReleaseEvent(event));
    if (!left) {
        check_buffer(chained, 8, 5);
        OK(clSetUserEventStatus(chain_end, CL_COMPLETE));
        return;
    }
    add(queue, chained, 8, 1, NULL, &next);
    OK(clSetEventCallback(next, CL_COMPLETE, continue_chain, (void *)((intptr_t)left - 1)));
}

CASE(callbacks_may_call_opencl)
{
    cl_event first;
    chained = numbered_buffer(8, 0);
    chain_end = new_user_event();
    add(queue, chained, 8, 1, NULL, &first);
    OK(clSetEventCallback(first, CL_COMPLETE, continue_chain, (void *)4));
    OK(clWaitForEvents(1, &chain_end));
}

CASE(markers_and_barriers_order_a_queue_that_is_out_of_order)
{
    queue = new_queue(OUT_OF_ORDER);
    cl_mem buffer = numbered_buffer(8, 0);
    cl_event gate = new_user_event(), *marker = new_event(), *read = new_event();
    int found[8];
    add(queue, buffer, 8, 1, gate, NULL);
    OK(clEnqueueMarker(queue, marker));
    check_buffer(buffer, 8, 0); /* passes both */
    OK(clEnqueueBarrier(queue));
    OK(clEnqueueReadBuffer(queue, buffer, false, 0, sizeof found, found, 0, NULL, read));
    CHECK(STATUS(*marker) > CL_COMPLETE && STATUS(*read) > CL_COMPLETE);
    OK(clSetUserEventStatus(gate, CL_COMPLETE));
    OK(clWaitForEvents(1, read));
    check_numbers(found, 8, 1);
    EQUAL(STATUS(*marker), CL_COMPLETE);

    cl_event gates[40], *launch = new_event();
    for (size_t index = 0; index < COUNT(gates); index++)
        gates[index] = new_user_event();
    OK(clEnqueueWaitForEvents(queue, COUNT(gates), gates));
    add(queue, buffer, 8, 1, NULL, launch);
    for (size_t index = 0; index < COUNT(gates); index++) {
        CHECK(STATUS(*launch) > CL_RUNNING);
        OK(clSetUserEventStatus(gates[index], CL_COMPLETE));
    }
    OK(clFinish(queue));
    EQUAL(STATUS(*launch), CL_COMPLETE);
    EQUAL(clEnqueueMarker(queue, NULL), CL_INVALID_VALUE);
    EQUAL(clEnqueueWaitForEvents(queue, 0, NULL), CL_INVALID_VALUE);
}

CASE(events_know_their_commands_and_times)
{
    cl_command_queue plain = queue;
    queue = new_queue(CL_QUEUE_PROFILING_ENABLE);
    cl_mem a = numbered_buffer(8, 0), b = numbered_buffer(8, 0);
    cl_event events[8], gate = new_user_event(), *unprofiled = new_event();
    cl_uint types[] = {CL_COMMAND_WRITE_BUFFER, CL_COMMAND_NDRANGE_KERNEL, CL_COMMAND_COPY_BUFFER,
                       CL_COMMAND_FILL_BUFFER, CL_COMMAND_TASK, CL_COMMAND_MAP_BUFFER,
                       CL_COMMAND_UNMAP_MEM_OBJECT, CL_COMMAND_BARRIER};
    OK(clEnqueueWriteBuffer(queue, a, false, 0, 32, text, 1, &gate, &events[0]));
    add(queue, a, 8, 1, NULL, &events[1]);
    OK(clEnqueueCopyBuffer(queue, a, b, 0, 0, 32, 0, NULL, &events[2]));
    OK(clEnqueueFillBuffer(queue, b, text, 4, 0, 32, 0, NULL, &events[3]));
    OK(clEnqueueTask(queue, adder(b, 1), 0, NULL, &events[4]));
    void *mapped =
        MADE(clEnqueueMapBuffer(queue, a, false, CL_MAP_READ, 0, 32, 0, NULL, &events[5], &error));
    OK(clEnqueueUnmapMemObject(queue, a, mapped, 0, NULL, &events[6]));
    OK(clEnqueueBarrierWithWaitList(queue, 0, NULL, &events[7]));
    OK(clEnqueueMarker(plain, unprofiled));
    OK(clFinish(plain));
    cl_event untimed[] = {gate, events[0], *unprofiled};
    for (size_t index = 0; index < COUNT(untimed); index++)
        EQUAL(clGetEventProfilingInfo(untimed[index], CL_PROFILING_COMMAND_END, 8, text, NULL),
              CL_PROFILING_INFO_NOT_AVAILABLE);
    OK(clSetUserEventStatus(gate, CL_COMPLETE));
    OK(clWaitForEvents(COUNT(events), events));
    cl_ulong last_end = 0;
    for (size_t index = 0; index < COUNT(events); index++) {
        cl_ulong times[4];
        for (cl_uint step = 0; step < 4; step++) {
            cl_uint name = CL_PROFILING_COMMAND_QUEUED + step;
            times[step] = INFO(cl_ulong, clGetEventProfilingInfo, events[index], name);
            CHECK(times[step] >= (step ? times[step - 1] : 1));
        }
        CHECK(times[2] >= last_end);
        CHECK(types[index] != CL_COMMAND_NDRANGE_KERNEL || times[3] > times[2]);
        last_end = times[3];
        EQUAL(TYPE(events[index]), types[index]);
        EQUAL(INFO(cl_uint, clGetEventInfo, events[index], CL_EVENT_REFERENCE_COUNT), 1);
        OK(clReleaseEvent(events[index]));
    }
}

CASE(a_released_queue_still_runs_its_commands)
{
    cl_command_queue other = MADE(clCreateCommandQueue(context, device, 0, &error));
    cl_mem buffer = numbered_buffer(8, 0);
    cl_event gate = new_user_event(), *launch = new_event();
    add(other, buffer, 8, 4, gate, launch);
    OK(clReleaseCommandQueue(other));
    OK(clSetUserEventStatus(gate, CL_COMPLETE));
    OK(clWaitForEvents(1, launch));
    check_buffer(buffer, 8, 4);
}

CASE(a_program_may_run_far_ahead_of_its_master)
{
    cl_mem buffer = numbered_buffer(1, 0);
    cl_kernel kernel = adder(buffer, 1);
    for (int count = 0; count < 2500; count++)
        OK(clEnqueueTask(queue, kernel, NO_EVENTS));
    check_buffer(buffer, 1, 2500);
}

static void *work(void *on)
{
    enum { NUMBERS = 20000 };
    for (int round = 0; round < 4; round++) {
        cl_mem buffer = numbered_buffer(NUMBERS, round);
        cl_event *launch = new_event(), gate = round % 2 ? new_user_event() : NULL;
        int *found = new_memory(NUMBERS * sizeof(int));
        add(on, buffer, NUMBERS, 3, gate, launch);
        if (gate)
            OK(clSetUserEventStatus(gate, CL_COMPLETE));
        CHECK(STATUS(*launch) >= CL_COMPLETE);
        OK(clEnqueueReadBuffer(on, buffer, false, 0, NUMBERS * sizeof(int), found, NO_EVENTS));
        OK(clFinish(on));
        check_numbers(found, NUMBERS, round + 3);
    }
    return NULL;
}

CASE(threads_share_a_context_and_a_queue)
{
    pthread_t threads[6];
    new_kernel("add");
    for (size_t index = 0; index < COUNT(threads); index++)
        OK(pthread_create(&threads[index], NULL, work, index % 2 ? queue : new_queue(0)));
    for (size_t index = 0; index < COUNT(threads); index++)
        OK(pthread_join(threads[index], NULL));
}
