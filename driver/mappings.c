/* Maps buffers and images. A map reads into the host's memory, and its unmap may write back. */
#include "driver.h"

#define PAGE_BYTES 4096
#define WIDEST_TYPE 128
#define WRITING (CL_MAP_WRITE | CL_MAP_WRITE_INVALIDATE_REGION)

/* Where a buffer appears on the host. All of its maps and its sub-buffers' share this memory, which
 * lasts as long as the buffer does. Only the pages that are used cost anything. */
static char *host_view(cl_mem buffer)
{
    cl_mem root = root_of(buffer);
    if (!root->host) {
        void *memory;
        if (posix_memalign(&memory, root->size < PAGE_BYTES ? WIDEST_TYPE : PAGE_BYTES, root->size))
            return FAIL_NULL(CL_MAP_FAILURE, "there is no memory for a buffer of %zu bytes",
                             root->size);
        root->host = memory;
    }
    return root->host + buffer->offset;
}

static cl_int check_map_flags(cl_mem buffer, cl_bitfield flags)
{
    if (flags & ~(cl_bitfield)(CL_MAP_READ | WRITING) ||
        (flags & CL_MAP_WRITE_INVALIDATE_REGION && flags != CL_MAP_WRITE_INVALIDATE_REGION))
        return fail(CL_INVALID_VALUE, "the flags %#lx are unknown, or exclude each other", flags);
    return check_host_access(buffer, (flags & CL_MAP_READ ? HOST_CANNOT_READ : 0u) |
                                         (flags & WRITING ? HOST_CANNOT_WRITE : 0u));
}

static void add_mapping(cl_mem buffer, struct mapping *mapping)
{
    mapping->next = buffer->mappings;
    buffer->mappings = mapping;
    buffer->map_count++;
}

/* OpenCL leaves this undefined, but it works on a driver that computes in the host's memory. */
void warn_if_mapped(cl_mem buffer)
{
    for (struct mapping *mapping = buffer->mappings; mapping; mapping = mapping->next)
        if (mapping->is_written)
            warn("clspan: a command uses a buffer or an image that is mapped for writing. What the "
                 "program writes there reaches the device only at clEnqueueUnmapMemObject\n");
}

/* `in_view` is where the box's bytes appear in the host's view. Gives the first of them. */
static void *map_box(struct command *command, cl_mem buffer, cl_bitfield flags, struct box box,
                     struct box in_view)
{
    char *view = host_view(buffer);
    struct mapping *mapping = view ? allocate(sizeof *mapping) : NULL;
    if (!mapping)
        return NULL;
    /* No flags at all are taken for both reading and writing, as other drivers take them. */
    bool is_written = flags & WRITING || (!flags && !(buffer->flags & HOST_CANNOT_WRITE));
    *mapping = (struct mapping){NULL, box, {view, in_view}, is_written};
    hold(buffer);
    cl_int status = flags == CL_MAP_WRITE_INVALIDATE_REGION
                        ? submit_nothing(command)
                        : submit_read(command, buffer, box, mapping->host);
    if (status)
        free(mapping);
    else
        add_mapping(buffer, mapping);
    drop(buffer);
    return status ? NULL : view + in_view.offset;
}

void *clEnqueueMapBuffer(cl_command_queue queue, cl_mem buffer, cl_bool is_blocking,
                         cl_bitfield flags, size_t offset, size_t size, cl_uint wait_count,
                         const cl_event *waits, cl_event *event_ret, cl_int *error_ret)
{
    ENTER_CREATE(error_ret);
    struct command command = COMMAND(CL_COMMAND_MAP_BUFFER);
    command.is_blocking = is_blocking;
    if (check_buffer_command(&command, buffer) || check_range(buffer, offset, size) ||
        check_map_flags(buffer, flags))
        return NULL;
    if (!size)
        return FAIL_NULL(CL_INVALID_VALUE, "the size is 0");
    return map_box(&command, buffer, flags, run_box(offset, size), run_box(offset, size));
}

void *clEnqueueMapImage(cl_command_queue queue, cl_mem image, cl_bool is_blocking,
                        cl_bitfield flags, const size_t *origin, const size_t *region,
                        size_t *row_pitch_ret, size_t *slice_pitch_ret, cl_uint wait_count,
                        const cl_event *waits, cl_event *event_ret, cl_int *error_ret)
{
    ENTER_CREATE(error_ret);
    struct command command = COMMAND(CL_COMMAND_MAP_IMAGE);
    struct box box, in_view;
    command.is_blocking = is_blocking;
    if (check_image_command(&command, image) || image_box(&box, &in_view, image, origin, region) ||
        check_map_flags(image, flags))
        return NULL;
    bool is_sliced = has_slices(&image->image);
    if (!row_pitch_ret || (is_sliced && !slice_pitch_ret))
        return FAIL_NULL(CL_INVALID_VALUE, "the place for the %s pitch is NULL",
                         row_pitch_ret ? "slice" : "row");
    *row_pitch_ret = image->image.row_pitch;
    if (slice_pitch_ret)
        *slice_pitch_ret = is_sliced ? image->image.slice_pitch : 0;
    return map_box(&command, image, flags, box, in_view);
}

cl_int clEnqueueUnmapMemObject(cl_command_queue queue, cl_mem buffer, void *pointer,
                               cl_uint wait_count, const cl_event *waits, cl_event *event_ret)
{
    ENTER();
    struct command command = COMMAND(CL_COMMAND_UNMAP_MEM_OBJECT);
    if (check_command(&command) || check_in(queue->object.context, buffer, MEMORY))
        return call.status;
    struct mapping **link = &buffer->mappings;
    while (*link && (*link)->host.base + (*link)->host.box.offset != pointer)
        link = &(*link)->next;
    struct mapping *mapping = *link;
    if (!mapping)
        return fail(CL_INVALID_VALUE, "the pointer is not from a map of this buffer or image");
    *link = mapping->next;
    buffer->map_count--;
    hold(buffer);
    cl_int status = mapping->is_written
                        ? submit_write(&command, buffer, mapping->box, mapping->host)
                        : submit_nothing(&command);
    if (status)
        add_mapping(buffer, mapping);
    else
        free(mapping);
    drop(buffer);
    return status;
}
