/* The commands that read, write, copy and fill buffers, which those on images end in too. */
#include "driver.h"

#define LARGEST_PATTERN 128
#define MIGRATION_FLAGS (CL_MIGRATE_MEM_OBJECT_HOST | CL_MIGRATE_MEM_OBJECT_CONTENT_UNDEFINED)

static uint64_t id_of(const struct segment *segment)
{
    return segment ? segment->id : 0;
}

cl_int submit_read(struct command *command, cl_mem buffer, struct box box, struct host_memory host)
{
    await_segment_room(box_bytes(box));
    command->segment = take_segment(box_bytes(box));
    command->access = FILLS_HOST;
    command->host = host;
    command->buffers[command->buffer_count++] = buffer;
    return submit(command, MSG_READ,
                  WORDS(buffer->object.id, BOX_WORDS(box), id_of(command->segment)), NULL, 0);
}

/* A write's bytes, ready to send: in a segment, or else as payload. */
struct captured {
    struct segment *segment;
    const char *payload;
    size_t bytes;
    char *copy; /* to free, if the payload had to be packed */
};

static bool capture(struct captured *captured, struct host_memory host)
{
    size_t bytes = box_bytes(host.box);
    if ((captured->segment = take_segment(bytes))) {
        pack(captured->segment->start, host);
        return true;
    }
    captured->bytes = bytes;
    captured->payload = host.base + host.box.offset;
    if (box_end(host.box) - host.box.offset == bytes)
        return true;
    if (!(captured->payload = captured->copy = allocate(bytes)))
        return false;
    pack(captured->copy, host);
    return true;
}

/* A command without a queue gives a new buffer its contents. */
cl_int submit_write(struct command *command, cl_mem buffer, struct box box, struct host_memory host)
{
    struct captured captured = {0};
    bool is_late = command->queue && must_write_late(host);
    if (is_late) {
        command->access = LATE_WRITE;
        command->host = host;
    } else {
        await_segment_room(box_bytes(box));
        if (!capture(&captured, host))
            return current_call->status;
        command->segment = captured.segment;
    }
    if (command->queue) {
        command->buffers[command->buffer_count++] = buffer;
        /* The program may reuse its memory already, and whatever uses the buffer comes later. */
        if (!is_late && !command->event_ret && !command->wait_count &&
            !is_end_observable(command->queue))
            command->is_blocking = false;
    }
    cl_int status =
        submit(command, MSG_WRITE,
               WORDS(buffer->object.id, BOX_WORDS(box), id_of(captured.segment), is_late),
               captured.payload, captured.bytes);
    free(captured.copy);
    return status;
}

/* Answers FETCH, on the reader's thread. */
void send_late_bytes(cl_event event)
{
    struct captured captured = {0};
    if (!capture(&captured, event->host)) {
        break_connection(); /* there is no other way to fail the write, and those behind it */
        return;
    }
    event->segment = captured.segment;
    send_message(&(struct message){.kind = MSG_BYTES,
                                   .words = {WORDS(event->object.id, id_of(captured.segment))},
                                   .payload = captured.payload, .bytes = captured.bytes});
    free(captured.copy);
}

static cl_int check_box(cl_mem buffer, struct box box)
{
    return check_range(buffer, box.offset, box_end(box) - box.offset);
}

cl_int submit_transfer(struct command *command, cl_mem buffer, struct box box, const void *pointer,
                       struct box host_box)
{
    cl_uint type = command->type;
    bool is_read = type == CL_COMMAND_READ_BUFFER || type == CL_COMMAND_READ_BUFFER_RECT ||
                   type == CL_COMMAND_READ_IMAGE;
    if (check_box(buffer, box))
        return CL_INVALID_VALUE;
    if (!pointer)
        return fail(CL_INVALID_VALUE, "the pointer to the host's memory is NULL");
    if (check_host_access(buffer, is_read ? HOST_CANNOT_READ : HOST_CANNOT_WRITE))
        return CL_INVALID_OPERATION;
    if (!box.width) /* an error in OpenCL 1.2, but later versions and common drivers allow it */
        return submit_nothing(command);
    struct host_memory host = {(char *)(uintptr_t)pointer, host_box};
    return (is_read ? submit_read : submit_write)(command, buffer, box, host);
}

cl_int clEnqueueReadBuffer(cl_command_queue queue, cl_mem buffer, cl_bool is_blocking,
                           size_t offset, size_t size, void *pointer, cl_uint wait_count,
                           const cl_event *waits, cl_event *event_ret)
{
    ENTER();
    struct command command = COMMAND(CL_COMMAND_READ_BUFFER);
    command.is_blocking = is_blocking;
    if (check_buffer_command(&command, buffer))
        return call.status;
    return submit_transfer(&command, buffer, run_box(offset, size), pointer, run_box(0, size));
}

cl_int clEnqueueWriteBuffer(cl_command_queue queue, cl_mem buffer, cl_bool is_blocking,
                            size_t offset, size_t size, const void *pointer, cl_uint wait_count,
                            const cl_event *waits, cl_event *event_ret)
{
    ENTER();
    struct command command = COMMAND(CL_COMMAND_WRITE_BUFFER);
    command.is_blocking = is_blocking;
    if (check_buffer_command(&command, buffer))
        return call.status;
    return submit_transfer(&command, buffer, run_box(offset, size), pointer, run_box(0, size));
}

cl_int clEnqueueReadBufferRect(cl_command_queue queue, cl_mem buffer, cl_bool is_blocking,
                               const size_t *origin, const size_t *host_origin,
                               const size_t *region, size_t row_pitch, size_t slice_pitch,
                               size_t host_row_pitch, size_t host_slice_pitch, void *pointer,
                               cl_uint wait_count, const cl_event *waits, cl_event *event_ret)
{
    ENTER();
    struct command command = COMMAND(CL_COMMAND_READ_BUFFER_RECT);
    struct box box, host_box;
    command.is_blocking = is_blocking;
    if (check_buffer_command(&command, buffer) ||
        make_box(&box, "buffer's", origin, region, row_pitch, slice_pitch) ||
        make_box(&host_box, "host's", host_origin, region, host_row_pitch, host_slice_pitch))
        return call.status;
    return submit_transfer(&command, buffer, box, pointer, host_box);
}

cl_int clEnqueueWriteBufferRect(cl_command_queue queue, cl_mem buffer, cl_bool is_blocking,
                                const size_t *origin, const size_t *host_origin,
                                const size_t *region, size_t row_pitch, size_t slice_pitch,
                                size_t host_row_pitch, size_t host_slice_pitch, const void *pointer,
                                cl_uint wait_count, const cl_event *waits, cl_event *event_ret)
{
    ENTER();
    struct command command = COMMAND(CL_COMMAND_WRITE_BUFFER_RECT);
    struct box box, host_box;
    command.is_blocking = is_blocking;
    if (check_buffer_command(&command, buffer) ||
        make_box(&box, "buffer's", origin, region, row_pitch, slice_pitch) ||
        make_box(&host_box, "host's", host_origin, region, host_row_pitch, host_slice_pitch))
        return call.status;
    return submit_transfer(&command, buffer, box, pointer, host_box);
}

static struct box in_root(cl_mem buffer, struct box box)
{
    box.offset += buffer->offset;
    return box;
}

cl_int submit_copy(struct command *command, cl_mem source, struct box from, cl_mem target,
                   struct box to)
{
    if (check_box(source, from) || check_box(target, to))
        return CL_INVALID_VALUE;
    if (root_of(source) == root_of(target) &&
        boxes_overlap(in_root(source, from), in_root(target, to)))
        return fail(CL_MEM_COPY_OVERLAP, "the source and the target share some bytes");
    warn_if_mapped(source);
    command->buffers[command->buffer_count++] = source;
    command->buffers[command->buffer_count++] = target;
    return submit(command, MSG_COPY,
                  WORDS(source->object.id, BOX_WORDS(from), target->object.id, BOX_WORDS(to)), NULL,
                  0);
}

cl_int clEnqueueCopyBuffer(cl_command_queue queue, cl_mem source, cl_mem target,
                           size_t source_offset, size_t target_offset, size_t size,
                           cl_uint wait_count, const cl_event *waits, cl_event *event_ret)
{
    ENTER();
    struct command command = COMMAND(CL_COMMAND_COPY_BUFFER);
    if (check_buffer_command(&command, source) || check_buffer(queue->object.context, target))
        return call.status;
    if (!size)
        return fail(CL_INVALID_VALUE, "the size is 0");
    return submit_copy(&command, source, run_box(source_offset, size), target,
                       run_box(target_offset, size));
}

cl_int clEnqueueCopyBufferRect(cl_command_queue queue, cl_mem source, cl_mem target,
                               const size_t *source_origin, const size_t *target_origin,
                               const size_t *region, size_t source_row_pitch,
                               size_t source_slice_pitch, size_t target_row_pitch,
                               size_t target_slice_pitch, cl_uint wait_count, const cl_event *waits,
                               cl_event *event_ret)
{
    ENTER();
    struct command command = COMMAND(CL_COMMAND_COPY_BUFFER_RECT);
    struct box from, to;
    if (check_buffer_command(&command, source) || check_buffer(queue->object.context, target) ||
        make_box(&from, "source's", source_origin, region, source_row_pitch, source_slice_pitch) ||
        make_box(&to, "target's", target_origin, region, target_row_pitch, target_slice_pitch))
        return call.status;
    if (source == target && from.row_pitch != to.row_pitch && from.slice_pitch != to.slice_pitch)
        return fail(CL_INVALID_VALUE, "a copy within one buffer needs the same pitches twice");
    return submit_copy(&command, source, from, target, to);
}

cl_int submit_fill(struct command *command, cl_mem buffer, struct box box, const void *pattern,
                   size_t pattern_size)
{
    command->buffers[command->buffer_count++] = buffer;
    return submit(command, MSG_FILL, WORDS(buffer->object.id, BOX_WORDS(box)), pattern,
                  pattern_size);
}

cl_int clEnqueueFillBuffer(cl_command_queue queue, cl_mem buffer, const void *pattern,
                           size_t pattern_size, size_t offset, size_t size, cl_uint wait_count,
                           const cl_event *waits, cl_event *event_ret)
{
    ENTER();
    struct command command = COMMAND(CL_COMMAND_FILL_BUFFER);
    if (check_buffer_command(&command, buffer) || check_range(buffer, offset, size))
        return call.status;
    if (!pattern)
        return fail(CL_INVALID_VALUE, "the pattern is NULL");
    if (!pattern_size || pattern_size > LARGEST_PATTERN || pattern_size & (pattern_size - 1))
        return fail(CL_INVALID_VALUE, "a pattern's size is a power of two up to %d, not %zu",
                    LARGEST_PATTERN, pattern_size);
    if (offset % pattern_size || size % pattern_size)
        return fail(CL_INVALID_VALUE, "the offset %zu and the size %zu must be multiples of %zu",
                    offset, size, pattern_size);
    if (!size)
        return submit_nothing(&command);
    return submit_fill(&command, buffer, run_box(offset, size), pattern, pattern_size);
}

/* There is one device, and the master decides which node has which bytes. */
cl_int clEnqueueMigrateMemObjects(cl_command_queue queue, cl_uint count, const cl_mem *buffers,
                                  cl_bitfield flags, cl_uint wait_count, const cl_event *waits,
                                  cl_event *event_ret)
{
    ENTER();
    struct command command = COMMAND(CL_COMMAND_MIGRATE_MEM_OBJECTS);
    if (check_command(&command))
        return call.status;
    if (!count || !buffers)
        return fail(CL_INVALID_VALUE, "the list of buffers is empty or NULL");
    for (cl_uint index = 0; index < count; index++)
        if (check_in(queue->object.context, buffers[index], MEMORY))
            return call.status;
    if (flags & ~(cl_bitfield)MIGRATION_FLAGS)
        return fail(CL_INVALID_VALUE, "some of the flags %#lx are unknown", flags);
    return submit_nothing(&command);
}
