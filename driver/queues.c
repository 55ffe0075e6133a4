/* Command queues, and the commands that only put others in order. */
#include "driver.h"

#define OUT_OF_ORDER CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE
#define SUPPORTED (OUT_OF_ORDER | CL_QUEUE_PROFILING_ENABLE)

static cl_int check_properties(cl_bitfield properties)
{
    if (properties & ~(cl_bitfield)SUPPORTED)
        return fail(CL_INVALID_VALUE, "%#lx is no set of a queue's properties", properties);
    return CL_SUCCESS;
}

static cl_int send_queue(uint64_t id, cl_bitfield properties)
{
    return SEND(MSG_QUEUE, id, (properties & OUT_OF_ORDER) != 0);
}

static cl_command_queue new_queue(cl_context context, cl_bitfield properties)
{
    cl_command_queue queue;
    if (check_properties(properties) || !(queue = new_object(QUEUE, sizeof *queue, context, NULL)))
        return NULL;
    queue->properties = properties;
    return give_if_sent(queue, send_queue(queue->object.id, properties));
}

cl_command_queue clCreateCommandQueue(cl_context context, cl_device_id device,
                                      cl_bitfield properties, cl_int *error_ret)
{
    ENTER_CREATE(error_ret);
    if (check(context, CONTEXT) || check_device(device))
        return NULL;
    return new_queue(context, properties);
}

cl_command_queue clCreateCommandQueueWithProperties(cl_context context, cl_device_id device,
                                                    const cl_ulong *list, cl_int *error_ret)
{
    ENTER_CREATE(error_ret);
    if (check(context, CONTEXT) || check_device(device))
        return NULL;
    size_t count = 0;
    for (; list && list[count]; count += 2) {
        cl_ulong name = list[count];
        if (name == CL_QUEUE_SIZE ||
            (name == CL_QUEUE_PROPERTIES && list[count + 1] & CL_QUEUE_ON_DEVICE))
            return FAIL_NULL(CL_INVALID_QUEUE_PROPERTIES, "there are no queues on the device");
        if (name != CL_QUEUE_PROPERTIES || count)
            return FAIL_NULL(CL_INVALID_VALUE, "property %#lx is unknown, or given twice", name);
    }
    cl_command_queue queue = new_queue(context, count ? list[1] : 0);
    if (queue && list) {
        queue->listed_count = count + 1;
        memcpy(queue->listed, list, queue->listed_count * sizeof *list);
    }
    return queue;
}

cl_int clRetainCommandQueue(cl_command_queue queue)
{
    ENTER();
    return retain(queue, QUEUE);
}

/* Waits for the commands that the queue has now, but not for those that other threads add. */
static void drain(cl_command_queue queue)
{
    uint64_t later = new_id();
    for (;;) {
        cl_event event = queue->newest;
        while (event && event->object.id > later)
            event = event->in_queue.older;
        if (!event)
            return;
        await_event(event);
    }
}

cl_int clReleaseCommandQueue(cl_command_queue queue)
{
    ENTER();
    /* The program may end next, which would cancel the kernels and lose what they print. */
    if (is_live(queue, QUEUE) && queue->object.retained == 1 && queue->printing &&
        !has_unset_user_events())
        drain(queue);
    return release(queue, QUEUE);
}

cl_int clGetCommandQueueInfo(cl_command_queue queue, cl_uint name, size_t capacity, void *value,
                             size_t *size_ret)
{
    ENTER();
    struct query query = {capacity, value, size_ret};
    if (check(queue, QUEUE))
        return call.status;
    switch (name) {
    case CL_QUEUE_CONTEXT:
        return ANSWER(query, cl_context, queue->object.context);
    case CL_QUEUE_DEVICE:
        return ANSWER(query, cl_device_id, the_device);
    case CL_QUEUE_REFERENCE_COUNT:
        return ANSWER(query, cl_uint, queue->object.retained);
    case CL_QUEUE_PROPERTIES:
        return ANSWER(query, cl_bitfield, queue->properties);
    case CL_QUEUE_PROPERTIES_ARRAY:
        return answer(query, queue->listed, queue->listed_count * sizeof *queue->listed);
    case CL_QUEUE_DEVICE_DEFAULT:
        return ANSWER(query, cl_command_queue, NULL);
    case CL_QUEUE_SIZE: /* only a queue on the device has one */
        return fail_quietly(CL_INVALID_COMMAND_QUEUE);
    default:
        return unknown_name();
    }
}

cl_int clSetCommandQueueProperty(cl_command_queue queue, cl_bitfield properties, cl_bool enable,
                                 cl_bitfield *before_ret)
{
    ENTER();
    if (check(queue, QUEUE) || check_properties(properties))
        return call.status;
    cl_bitfield before = queue->properties;
    cl_bitfield after = enable ? before | properties : before & ~properties;
    if ((before ^ after) & OUT_OF_ORDER) { /* the master's queues never change, so take a new one */
        uint64_t id = new_id();
        drain(queue);
        if (send_queue(id, after))
            return call.status;
        release_on_master(queue->object.id);
        queue->object.id = id;
    }
    queue->properties = after;
    if (before_ret)
        *before_ret = before;
    return CL_SUCCESS;
}

/* Each command has been sent by the call that made it. */
cl_int clFlush(cl_command_queue queue)
{
    ENTER();
    return check(queue, QUEUE) ? call.status : check_connection();
}

cl_int clFinish(cl_command_queue queue)
{
    ENTER();
    if (check(queue, QUEUE))
        return call.status;
    drain(hold(queue));
    bool has_failed = queue->has_failed;
    queue->has_failed = false;
    drop(queue);
    let_callbacks_run();
    if (check_connection())
        return call.status;
    return has_failed ? fail(CL_OUT_OF_RESOURCES, "a command of the queue failed") : CL_SUCCESS;
}

static cl_int mark(cl_command_queue queue, cl_uint type, cl_uint wait_count, const cl_event *waits,
                   cl_event *event_ret)
{
    struct command command = COMMAND(type);
    if (check_command(&command))
        return current_call->status;
    return submit(&command, MSG_MARKER, WORDS(!wait_count, type == CL_COMMAND_BARRIER), NULL, 0);
}

cl_int clEnqueueMarkerWithWaitList(cl_command_queue queue, cl_uint wait_count,
                                   const cl_event *waits, cl_event *event_ret)
{
    ENTER();
    return mark(queue, CL_COMMAND_MARKER, wait_count, waits, event_ret);
}

cl_int clEnqueueBarrierWithWaitList(cl_command_queue queue, cl_uint wait_count,
                                    const cl_event *waits, cl_event *event_ret)
{
    ENTER();
    return mark(queue, CL_COMMAND_BARRIER, wait_count, waits, event_ret);
}

cl_int clEnqueueMarker(cl_command_queue queue, cl_event *event_ret)
{
    ENTER();
    if (check(queue, QUEUE))
        return call.status;
    if (!event_ret)
        return fail(CL_INVALID_VALUE, "the place for the marker's event is NULL");
    return mark(queue, CL_COMMAND_MARKER, 0, NULL, event_ret);
}

cl_int clEnqueueBarrier(cl_command_queue queue)
{
    ENTER();
    return mark(queue, CL_COMMAND_BARRIER, 0, NULL, NULL);
}

cl_int clEnqueueWaitForEvents(cl_command_queue queue, cl_uint count, const cl_event *events)
{
    ENTER();
    if (check(queue, QUEUE) || check_events(count, events))
        return call.status;
    return mark(queue, CL_COMMAND_BARRIER, count, events, NULL);
}
