/* What all commands have in common: their checks, their event, their sending and their end. */
#include "driver.h"

#define FEW_WAITS 16

static cl_event newest_access; /* of the unfinished commands that will touch the host's memory */
static bool has_user_error;    /* some user event has been given a negative status */

#define IN_QUEUE offsetof(struct _cl_event, in_queue)
#define IN_ACCESSES offsetof(struct _cl_event, in_accesses)

static struct links *links_of(cl_event event, size_t list)
{
    return (void *)((char *)event + list);
}

static void append(cl_event *newest, cl_event event, size_t list)
{
    links_of(event, list)->older = *newest;
    if (*newest)
        links_of(*newest, list)->newer = event;
    *newest = event;
}

static void unlist(cl_event *newest, cl_event event, size_t list)
{
    struct links links = *links_of(event, list);
    if (links.older)
        links_of(links.older, list)->newer = links.newer;
    *(links.newer ? &links_of(links.newer, list)->older : newest) = links.older;
    *links_of(event, list) = (struct links){NULL, NULL};
}

cl_int check_command(const struct command *command)
{
    if (check(command->queue, QUEUE))
        return CL_INVALID_COMMAND_QUEUE;
    if (!command->wait_count != !command->waits)
        return fail(CL_INVALID_EVENT_WAIT_LIST, "the wait list of %u events is %s",
                    command->wait_count, command->waits ? "not NULL" : "NULL");
    for (cl_uint index = 0; index < command->wait_count; index++) {
        if (!is_live(command->waits[index], EVENT))
            return fail(CL_INVALID_EVENT_WAIT_LIST,
                        "entry %u of the wait list has been released, or is no event", index);
        if (check_in(command->queue->object.context, command->waits[index], EVENT))
            return CL_INVALID_CONTEXT;
    }
    return CL_SUCCESS;
}

/* Whether these bytes may yet change before a write of them, enqueued now, has its turn. */
bool must_write_late(struct host_memory host)
{
    if (has_unset_user_events())
        return true;
    uintptr_t base = (uintptr_t)host.base;
    for (cl_event other = newest_access; other; other = other->in_accesses.older) {
        uintptr_t other_base = (uintptr_t)other->host.base;
        if (base + host.box.offset < other_base + box_end(other->host.box) &&
            other_base + other->host.box.offset < base + box_end(host.box))
            return true;
    }
    return false;
}

/* Whether a program could tell, if a blocking call returned before the queue's commands ended. */
bool is_end_observable(cl_command_queue queue)
{
    return newest_access || may_hold_commands() || queue->visible || queue->printing;
}

static cl_event start_command(const struct command *command)
{
    cl_command_queue queue = command->queue;
    cl_event event = new_event(queue ? queue->object.context : current_call->context, command->type,
                               command->buffer_count, command->access == LATE_WRITE);
    if (!event)
        return NULL;
    if (queue) {
        event->queue = hold(queue);
        event->is_profiled = queue->properties & CL_QUEUE_PROFILING_ENABLE;
        event->is_visible = command->event_ret;
        queue->visible += event->is_visible;
        queue->printing += event->may_print = command->may_print;
        append(&queue->newest, event, IN_QUEUE);
    }
    event->segment = command->segment;
    event->host = command->host;
    event->access = command->access;
    if (event->access)
        append(&newest_access, event, IN_ACCESSES);
    for (; event->buffer_count < command->buffer_count; event->buffer_count++) {
        cl_mem buffer = event->buffers[event->buffer_count] = command->buffers[event->buffer_count];
        buffer->object.users++;
    }
    return event;
}

void end_command(cl_event event)
{
    cl_command_queue queue = event->queue;
    if (queue) {
        unlist(&queue->newest, event, IN_QUEUE);
        queue->visible -= event->is_visible;
        queue->printing -= event->may_print;
        bool is_cancelled =
            has_user_error && event->status == CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST;
        if (event->status < 0 && !is_cancelled)
            queue->has_failed = true;
    }
    if (event->access)
        unlist(&newest_access, event, IN_ACCESSES);
    if (event->segment)
        return_segment(event->segment);
    event->segment = NULL;
    while (event->buffer_count)
        stop_using(event->buffers[--event->buffer_count]);
}

/* Leaves out the events that are complete. A failed one stays, to make the command fail too. */
static struct words list_waits(const struct command *command, uint64_t *ids)
{
    size_t count = 0;
    for (cl_uint index = 0; index < command->wait_count; index++) {
        cl_event event = command->waits[index];
        if (event->status != CL_COMPLETE)
            ids[count++] = event->object.id;
        if (event->type == CL_COMMAND_USER)
            event->is_awaited = true;
    }
    return (struct words){ids, count};
}

static cl_int await_command(cl_event event)
{
    await_event(event);
    let_callbacks_run();
    if (event->status == CL_COMPLETE)
        return CL_SUCCESS;
    if (event->status == CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST)
        return fail(event->status, "an event that the command waits for has failed");
    /* The reader has printed any other reason. */
    return check_connection() ? current_call->status : fail_quietly(event->status);
}

/* Sends a command. `words` are those between its queue and its wait list. */
cl_int submit(struct command *command, enum message_kind kind, struct words words,
              const void *payload, size_t bytes)
{
    uint64_t few[FEW_WAITS];
    uint64_t *ids =
        command->wait_count <= FEW_WAITS ? few : allocate(command->wait_count * sizeof *ids);
    cl_event event = ids ? start_command(command) : NULL;
    cl_int status = current_call->status;
    if (event) {
        uint64_t queue = command->queue ? command->queue->object.id : 0;
        status = send_message(&(struct message){
            kind, {WORDS(event->object.id, queue), words, list_waits(command, ids)}, payload, bytes,
            NULL});
        if (!status && command->is_blocking)
            status = await_command(event);
        if (!status && command->event_ret)
            *command->event_ret = give(event);
        else
            drop(event);
    } else if (command->segment) {
        return_segment(command->segment);
    }
    if (ids != few)
        free(ids);
    return status;
}

/* For a command with nothing to do but to take its place among the others. */
cl_int submit_nothing(struct command *command)
{
    return submit(command, MSG_MARKER, WORDS(false, false), NULL, 0);
}

void note_user_error(void)
{
    has_user_error = true;
}

void forget_commands(void)
{
    newest_access = NULL;
    has_user_error = false;
}
