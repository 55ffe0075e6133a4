/* Events: their status, their callbacks and times, waiting for them, and user events. */
#include "driver.h"

static struct map unfinished; /* by id; it holds them */
static size_t unset_user_events;
/* User events, late writes, and the commands made while there were any such: these the master
 * may hold back, while later commands of other queues pass them. */
static size_t held_count;

bool has_unset_user_events(void)
{
    return unset_user_events;
}

bool may_hold_commands(void)
{
    return held_count;
}

static bool is_ended(cl_event event)
{
    return event->status <= CL_COMPLETE;
}

static void destroy_event(void *object)
{
    cl_event event = object;
    if (event->queue)
        drop(event->queue);
}

/* The caller holds it, and must send the message that leads to its end. */
cl_event new_event(cl_context context, cl_uint type, size_t buffer_count, bool waits_for_program)
{
    if (check_connection())
        return NULL;
    cl_event event =
        new_object(EVENT, sizeof *event + buffer_count * sizeof(cl_mem), context, destroy_event);
    if (!event)
        return NULL;
    if (!map_put(&unfinished, event->object.id, (uintptr_t)event)) {
        drop(event);
        out_of_memory();
        return NULL;
    }
    event->type = type;
    event->call_name = current_call->name;
    event->status = CL_QUEUED;
    event->times[0] = nanoseconds();
    event->may_be_held = waits_for_program || held_count;
    held_count += event->may_be_held;
    return hold(event);
}

cl_event unfinished_event(uint64_t id)
{
    return (cl_event)map_get(&unfinished, id);
}

static void schedule_due_callbacks(cl_event event)
{
    /* The list has the newest first, so this gives the earliest status first, then the oldest. */
    for (cl_int status = CL_SUBMITTED; status >= CL_COMPLETE && status >= event->status; status--) {
        struct callback *due = NULL, *callback;
        for (struct callback **link = &event->callbacks; (callback = *link);) {
            if (callback->status != status) {
                link = &callback->next;
                continue;
            }
            *link = callback->next;
            callback->next = due;
            due = callback;
            if (event->status < 0)
                callback->status = event->status;
        }
        schedule_all(due);
    }
}

/* Moves an unfinished event on. Its status never goes back. */
void advance_event(cl_event event, cl_int status)
{
    if (status < event->status)
        event->status = status;
    event->has_status = true;
    schedule_due_callbacks(event);
    if (event->is_awaited)
        announce_change();
    if (!is_ended(event))
        return;
    if (event->type == CL_COMMAND_USER)
        unset_user_events--;
    else
        end_command(event);
    held_count -= event->may_be_held;
    map_remove(&unfinished, event->object.id);
    drop(event);
}

void end_all_events(cl_int status)
{
    /* A removal moves other entries, so this goes round until none is left. */
    for (size_t index = 0; unfinished.count; index = (index + 1) % unfinished.capacity)
        if (unfinished.slots[index].key)
            advance_event((cl_event)unfinished.slots[index].value, status);
}

void forget_events(void)
{
    free(unfinished.slots);
    unfinished = (struct map){0};
    unset_user_events = held_count = 0;
}

void await_event(cl_event event)
{
    hold(event);
    event->is_awaited = true;
    while (!is_ended(event))
        await_change();
    drop(event);
}

/* For the calls that take a list of events which is not a wait list. */
cl_int check_events(cl_uint count, const cl_event *events)
{
    if (!count || !events)
        return fail(CL_INVALID_VALUE, "the list of events is empty or NULL");
    for (cl_uint index = 0; index < count; index++)
        if (check(events[0], EVENT) || check_in(events[0]->object.context, events[index], EVENT))
            return current_call->status;
    return CL_SUCCESS;
}

cl_int clWaitForEvents(cl_uint count, const cl_event *events)
{
    ENTER();
    if (check_events(count, events))
        return call.status;
    /* A callback may release them, and reuse their list, as soon as one ends. */
    cl_event *held = allocate(count * sizeof *held);
    if (!held)
        return call.status;
    for (cl_uint index = 0; index < count; index++)
        held[index] = hold(events[index]);
    for (cl_uint index = count; index--;) /* the last is likely to end last */
        await_event(held[index]);
    for (cl_uint index = 0; index < count; index++) {
        if (held[index]->status < 0 && !call.status)
            fail(CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST, "event %u, from %s, %s", index,
                 held[index]->call_name,
                 is_connection_lost() ? "failed, as the master is lost" : "failed");
        drop(held[index]);
    }
    free(held);
    let_callbacks_run();
    return call.status;
}

/* Asks the master to tell of the states before the end, which it otherwise leaves out. */
static void watch(cl_event event)
{
    if (event->is_watched || event->has_status)
        return;
    event->is_watched = true;
    SEND(MSG_WATCH, event->object.id); /* if this fails, the event is about to fail too */
}

static cl_int current_status(cl_event event)
{
    watch(hold(event));
    while (!event->has_status) {
        event->is_awaited = true;
        await_change();
    }
    cl_int status = event->status;
    drop(event);
    return status;
}

cl_int clGetEventInfo(cl_event event, cl_uint name, size_t capacity, void *value, size_t *size_ret)
{
    ENTER();
    struct query query = {capacity, value, size_ret};
    if (check(event, EVENT))
        return call.status;
    switch (name) {
    case CL_EVENT_COMMAND_QUEUE:
        return ANSWER(query, cl_command_queue, event->queue);
    case CL_EVENT_CONTEXT:
        return ANSWER(query, cl_context, event->object.context);
    case CL_EVENT_COMMAND_TYPE:
        return ANSWER(query, cl_uint, event->type);
    case CL_EVENT_COMMAND_EXECUTION_STATUS:
        return ANSWER(query, cl_int, value ? current_status(event) : 0);
    case CL_EVENT_REFERENCE_COUNT:
        return ANSWER(query, cl_uint, event->object.retained);
    default:
        return unknown_name();
    }
}

cl_int clGetEventProfilingInfo(cl_event event, cl_uint name, size_t capacity, void *value,
                               size_t *size_ret)
{
    ENTER();
    if (check(event, EVENT))
        return call.status;
    if (!event->is_profiled)
        return fail(CL_PROFILING_INFO_NOT_AVAILABLE,
                    "the event is not from a queue with CL_QUEUE_PROFILING_ENABLE");
    if (event->status != CL_COMPLETE)
        return fail(CL_PROFILING_INFO_NOT_AVAILABLE, "the command has not completed");
    if (name == CL_PROFILING_COMMAND_COMPLETE) /* they differ only for kernels with children */
        name = CL_PROFILING_COMMAND_END;
    if (name < CL_PROFILING_COMMAND_QUEUED || name > CL_PROFILING_COMMAND_END)
        return unknown_name();
    struct query query = {capacity, value, size_ret};
    return ANSWER(query, cl_ulong, event->times[name - CL_PROFILING_COMMAND_QUEUED]);
}

cl_int clSetEventCallback(cl_event event, cl_int status, event_notify *notify, void *data)
{
    ENTER();
    if (check(event, EVENT))
        return call.status;
    if (status != CL_SUBMITTED && status != CL_RUNNING && status != CL_COMPLETE)
        return fail(CL_INVALID_VALUE, "%d is not CL_SUBMITTED, CL_RUNNING or CL_COMPLETE", status);
    if (add_callback(&event->callbacks, ON_EVENT, (any_function *)notify, event, data))
        return call.status;
    event->callbacks->status = status;
    schedule_due_callbacks(event);
    if (status != CL_COMPLETE)
        watch(event);
    return CL_SUCCESS;
}

cl_event clCreateUserEvent(cl_context context, cl_int *error_ret)
{
    ENTER_CREATE(error_ret);
    cl_event event;
    if (check(context, CONTEXT) || !(event = new_event(context, CL_COMMAND_USER, 0, true)))
        return NULL;
    unset_user_events++;
    advance_event(event, CL_SUBMITTED);
    announce_change(); /* a call that waits for a segment must not wait any longer */
    return give_if_sent(event, SEND(MSG_USER_EVENT, event->object.id));
}

cl_int clSetUserEventStatus(cl_event event, cl_int status)
{
    ENTER();
    if (check(event, EVENT))
        return call.status;
    if (event->type != CL_COMMAND_USER)
        return fail(CL_INVALID_EVENT, "the event is from %s, and no user event", event->call_name);
    if (status > CL_COMPLETE)
        return fail(CL_INVALID_VALUE, "%d is neither CL_COMPLETE nor negative", status);
    if (check_connection())
        return call.status;
    if (is_ended(event))
        return fail(CL_INVALID_OPERATION, "the event's status has been set already");
    if (status < 0)
        note_user_error();
    advance_event(hold(event), status);
    SEND(MSG_SET_STATUS, event->object.id, (uint64_t)(int64_t)status);
    drop(event);
    return call.status;
}

cl_int clRetainEvent(cl_event event)
{
    ENTER();
    return retain(event, EVENT);
}

cl_int clReleaseEvent(cl_event event)
{
    ENTER();
    /* A user event that nothing waits for, and nobody can set, would make every write late. */
    if (is_live(event, EVENT) && event->type == CL_COMMAND_USER && !is_ended(event) &&
        event->object.retained == 1 && !event->is_awaited && !event->callbacks)
        advance_event(event, CL_COMPLETE);
    return release(event, EVENT);
}
