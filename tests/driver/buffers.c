/* Buffers, sub-buffers, transfers and maps. */
#include "cases.h"

#include <sys/resource.h>

#define INT sizeof(int)
#define LARGE 100000 /* numbers, too many to travel within a message */
#define BOTH (CL_MAP_READ | CL_MAP_WRITE)

static void *map(cl_mem buffer, cl_map_flags flags, size_t offset, size_t size)
{
    return MADE(clEnqueueMapBuffer(queue, buffer, true, flags, offset, size, NO_EVENTS, &error));
}

CASE(buffers_check_their_flags_and_sizes)
{
    cl_ulong largest = INFO(cl_ulong, clGetDeviceInfo, device, CL_DEVICE_MAX_MEM_ALLOC_SIZE);
    cl_mem_flags wrong[] = {CL_MEM_READ_ONLY | CL_MEM_WRITE_ONLY, 1 << 20,
                            CL_MEM_USE_HOST_PTR | CL_MEM_ALLOC_HOST_PTR,
                            CL_MEM_USE_HOST_PTR | CL_MEM_COPY_HOST_PTR,
                            CL_MEM_HOST_READ_ONLY | CL_MEM_HOST_NO_ACCESS};
    for (size_t index = 0; index < COUNT(wrong); index++)
        REFUSED(clCreateBuffer(context, wrong[index], 4, text, &error), CL_INVALID_VALUE);
    REFUSED(clCreateBuffer(context, 0, 0, NULL, &error), CL_INVALID_BUFFER_SIZE);
    REFUSED(clCreateBuffer(context, 0, largest + 1, NULL, &error), CL_INVALID_BUFFER_SIZE);
    REFUSED(clCreateBuffer(context, 0, 4, text, &error), CL_INVALID_HOST_PTR);
    REFUSED(clCreateBuffer(context, CL_MEM_USE_HOST_PTR, 4, NULL, &error), CL_INVALID_HOST_PTR);
    cl_mem_properties none[] = {0}, some[] = {1, 1, 0};
    REFUSED(clCreateBufferWithProperties(context, some, 0, 4, NULL, &error), CL_INVALID_PROPERTY);
    cl_mem buffer = MADE(clCreateBufferWithProperties(context, none, 0, 4, NULL, &error));
    EQUAL(INFO(cl_mem_properties, clGetMemObjectInfo, buffer, CL_MEM_PROPERTIES), 0);
    EQUAL(INFO(cl_mem_flags, clGetMemObjectInfo, buffer, CL_MEM_FLAGS), CL_MEM_READ_WRITE);
    EQUAL(INFO(cl_uint, clGetMemObjectInfo, buffer, CL_MEM_TYPE), CL_MEM_OBJECT_BUFFER);
    EQUAL(INFO(cl_uint, clGetMemObjectInfo, buffer, CL_MEM_REFERENCE_COUNT), 1);
    OK(clReleaseMemObject(buffer));
}

CASE(every_host_pointer_flag_carries_the_bytes)
{
    cl_mem_flags flags[] = {CL_MEM_COPY_HOST_PTR, CL_MEM_USE_HOST_PTR,
                            CL_MEM_COPY_HOST_PTR | CL_MEM_ALLOC_HOST_PTR};
    for (size_t count = 16; count <= LARGE; count += LARGE - 16) {
        for (size_t index = 0; index < COUNT(flags); index++) {
            int *host = new_numbers(count, 5);
            bool is_used = flags[index] == CL_MEM_USE_HOST_PTR;
            cl_mem buffer = new_buffer(flags[index], count * INT, host);
            EQUAL(INFO(void *, clGetMemObjectInfo, buffer, CL_MEM_HOST_PTR), is_used ? host : NULL);
            if (!is_used)
                memset(host, 0, count * INT);
            add(queue, buffer, count, 2, NULL, NULL);
            int *mapped = map(buffer, CL_MAP_READ, 4 * INT, (count - 4) * INT);
            EQUAL(mapped == host + 4, is_used);
            check_numbers(mapped, count - 4, 11);
            OK(clEnqueueUnmapMemObject(queue, buffer, mapped, NO_EVENTS));
        }
    }
}

CASE(sub_buffers_share_their_parents_bytes)
{
    size_t step = INFO(cl_uint, clGetDeviceInfo, device, CL_DEVICE_MEM_BASE_ADDR_ALIGN) / 8;
    size_t count = step / INT;
    int *host = new_numbers(3 * count, 0);
    cl_mem parent = MADE(clCreateBuffer(context, CL_MEM_USE_HOST_PTR, 3 * step, host, &error));
    cl_mem middle = new_sub_buffer(parent, 0, step, step);
    EQUAL(INFO(cl_mem, clGetMemObjectInfo, middle, CL_MEM_ASSOCIATED_MEMOBJECT), parent);
    EQUAL(INFO(size_t, clGetMemObjectInfo, middle, CL_MEM_OFFSET), step);
    EQUAL(INFO(size_t, clGetMemObjectInfo, middle, CL_MEM_SIZE), step);
    EQUAL(INFO(void *, clGetMemObjectInfo, middle, CL_MEM_HOST_PTR), host + count);
    add(queue, middle, count, 1000, NULL, NULL);
    int *all = new_memory(3 * step);
    OK(clEnqueueReadBuffer(queue, parent, true, 0, 3 * step, all, NO_EVENTS));
    for (size_t part = 0; part < 3; part++)
        check_numbers(all + part * count, count, (int)(part * count) + (part == 1) * 1000);
    EQUAL(clEnqueueCopyBuffer(queue, parent, middle, step, 4, 8, NO_EVENTS), CL_MEM_COPY_OVERLAP);
    OK(clEnqueueCopyBuffer(queue, parent, middle, 0, 0, step, NO_EVENTS));
    OK(clReleaseMemObject(parent));
    EQUAL(map(middle, CL_MAP_READ, 0, step), host + count);
    check_numbers(host + count, count, 0);
}

static cl_int sub_buffer_status(cl_mem parent, cl_mem_flags flags, size_t offset, size_t size)
{
    cl_buffer_region region = {offset, size};
    CHECK(!clCreateSubBuffer(parent, flags, CL_BUFFER_CREATE_TYPE_REGION, &region, &error));
    return error;
}

CASE(sub_buffers_check_their_regions_and_inherit_flags)
{
    cl_mem_flags flags = CL_MEM_READ_ONLY | CL_MEM_HOST_WRITE_ONLY | CL_MEM_ALLOC_HOST_PTR;
    cl_mem parent = new_buffer(flags, 4096, NULL), child = new_sub_buffer(parent, 0, 0, 4);
    EQUAL(INFO(cl_mem_flags, clGetMemObjectInfo, child, CL_MEM_FLAGS), flags);
    cl_mem closed = new_sub_buffer(parent, CL_MEM_HOST_NO_ACCESS, 0, 4);
    EQUAL(INFO(cl_mem_flags, clGetMemObjectInfo, closed, CL_MEM_FLAGS),
          flags ^ CL_MEM_HOST_WRITE_ONLY ^ CL_MEM_HOST_NO_ACCESS);
    EQUAL(sub_buffer_status(child, 0, 0, 4), CL_INVALID_MEM_OBJECT);
    EQUAL(sub_buffer_status(parent, CL_MEM_READ_WRITE, 0, 4), CL_INVALID_VALUE);
    EQUAL(sub_buffer_status(parent, CL_MEM_HOST_READ_ONLY, 0, 4), CL_INVALID_VALUE);
    EQUAL(sub_buffer_status(parent, CL_MEM_ALLOC_HOST_PTR, 0, 4), CL_INVALID_VALUE);
    EQUAL(sub_buffer_status(parent, 0, 0, 0), CL_INVALID_BUFFER_SIZE);
    EQUAL(sub_buffer_status(parent, 0, 2048, SIZE_MAX), CL_INVALID_VALUE);
    EQUAL(sub_buffer_status(parent, 0, 4, 4), CL_MISALIGNED_SUB_BUFFER_OFFSET);
    REFUSED(clCreateSubBuffer(parent, 0, 1, &(cl_buffer_region){0, 4}, &error), CL_INVALID_VALUE);
}

CASE(transfers_check_their_arguments)
{
    cl_mem buffer = new_buffer(0, 64, NULL), other = new_buffer(0, 64, NULL);
    cl_event event = NULL;
    const cl_int invalid = CL_INVALID_VALUE;
    EQUAL(clEnqueueReadBuffer(queue, buffer, true, 60, 8, text, 0, NULL, &event), invalid);
    CHECK(!event);
    EQUAL(clEnqueueReadBuffer(queue, buffer, true, SIZE_MAX, 2, text, NO_EVENTS), invalid);
    EQUAL(clEnqueueWriteBuffer(queue, buffer, true, 0, 8, NULL, NO_EVENTS), invalid);
    EQUAL(clEnqueueReadBuffer(queue, buffer, true, 0, 8, text, 1, NULL, NULL),
          CL_INVALID_EVENT_WAIT_LIST);
    EQUAL(clEnqueueReadBuffer(queue, buffer, true, 0, 8, text, 0, &event, NULL),
          CL_INVALID_EVENT_WAIT_LIST);
    EQUAL(clEnqueueCopyBuffer(queue, buffer, other, 0, 0, 0, NO_EVENTS), invalid);
    EQUAL(clEnqueueCopyBuffer(queue, buffer, other, 0, 1, 64, NO_EVENTS), invalid);
    EQUAL(clEnqueueCopyBuffer(queue, buffer, buffer, 0, 7, 8, NO_EVENTS), CL_MEM_COPY_OVERLAP);
    EQUAL(clEnqueueFillBuffer(queue, buffer, text, 3, 0, 6, NO_EVENTS), invalid);
    EQUAL(clEnqueueFillBuffer(queue, buffer, text, 4, 2, 8, NO_EVENTS), invalid);
    EQUAL(clEnqueueFillBuffer(queue, buffer, NULL, 4, 0, 8, NO_EVENTS), invalid);
    EQUAL(clEnqueueFillBuffer(queue, buffer, text, 4, 0, 68, NO_EVENTS), invalid);
    EQUAL(clEnqueueMigrateMemObjects(queue, 0, NULL, 0, NO_EVENTS), invalid);
    EQUAL(clEnqueueMigrateMemObjects(queue, 1, &buffer, 8, NO_EVENTS), invalid);
    REFUSED(clEnqueueMapBuffer(queue, buffer, true, BOTH, 0, 0, NO_EVENTS, &error), invalid);
    REFUSED(clEnqueueMapBuffer(queue, buffer, true, 5, 0, 4, NO_EVENTS, &error), invalid);
    EQUAL(clEnqueueUnmapMemObject(queue, buffer, text, NO_EVENTS), invalid);
    OK(clEnqueueWriteBuffer(queue, buffer, true, 64, 0, text, NO_EVENTS));

    cl_mem written = new_buffer(CL_MEM_HOST_WRITE_ONLY, 4, NULL);
    cl_mem read = new_buffer(CL_MEM_HOST_READ_ONLY, 4, NULL);
    const cl_int forbidden = CL_INVALID_OPERATION;
    EQUAL(clEnqueueReadBuffer(queue, written, true, 0, 4, text, NO_EVENTS), forbidden);
    EQUAL(clEnqueueWriteBuffer(queue, read, true, 0, 4, text, NO_EVENTS), forbidden);
    REFUSED(clEnqueueMapBuffer(queue, written, true, BOTH, 0, 4, NO_EVENTS, &error), forbidden);
    REFUSED(clEnqueueMapBuffer(queue, read, true, BOTH, 0, 4, NO_EVENTS, &error), forbidden);
    OK(clFinish(queue));
}

CASE(transfers_of_every_size_arrive)
{
    size_t counts[] = {1, 16384, 16385, LARGE, 3000001};
    for (size_t index = 0; index < COUNT(counts); index++) {
        size_t count = counts[index], size = count * INT;
        cl_mem first = new_buffer(0, size + 3, NULL), second = new_buffer(0, size, NULL);
        OK(clEnqueueWriteBuffer(queue, first, false, 3, size, new_numbers(count, 9), NO_EVENTS));
        OK(clEnqueueCopyBuffer(queue, first, second, 3, 0, size, NO_EVENTS));
        OK(clEnqueueMigrateMemObjects(queue, 1, &second, CL_MIGRATE_MEM_OBJECT_HOST, NO_EVENTS));
        add(queue, second, count, 1, NULL, NULL);
        check_buffer(second, count, 10);
    }
}

CASE(fills_repeat_patterns_of_every_size)
{
    char *pattern = (char *)new_numbers(32, 0x01020304), found[512];
    for (size_t size = 1; size <= 128; size *= 2) {
        cl_mem buffer = new_buffer(CL_MEM_COPY_HOST_PTR, sizeof found, new_memory(sizeof found));
        OK(clEnqueueFillBuffer(queue, buffer, pattern, size, 128, 256, NO_EVENTS));
        OK(clEnqueueReadBuffer(queue, buffer, true, 0, sizeof found, found, NO_EVENTS));
        for (size_t at = 0; at < sizeof found; at++)
            EQUAL(found[at], at >= 128 && at < 384 ? pattern[at % size] : 0);
    }
}

CASE(more_transfers_than_segments_may_be_queued)
{
    enum { MANY = 150, EACH = 17000 };
    cl_mem buffer = numbered_buffer(EACH + MANY, 0);
    for (int is_gated = 0; is_gated < 2; is_gated++) {
        int *found = new_memory(MANY * EACH * INT);
        cl_event gate = is_gated ? new_user_event() : NULL;
        for (size_t index = 0; index < MANY; index++)
            OK(clEnqueueReadBuffer(queue, buffer, false, index * INT, EACH * INT,
                                   found + index * EACH, is_gated, gate ? &gate : NULL, NULL));
        if (gate)
            OK(clSetUserEventStatus(gate, CL_COMPLETE));
        OK(clFinish(queue));
        for (int index = 0; index < MANY; index++)
            check_numbers(found + index * EACH, EACH, index);
    }
}

CASE(more_late_writes_than_segments_may_be_due_at_once)
{
    enum { MANY = 80, EACH = 17000 };
    cl_mem buffer = new_buffer(0, MANY * EACH * INT, NULL);
    int *numbers = new_numbers(MANY * EACH, 0);
    cl_command_queue unordered = new_queue(OUT_OF_ORDER);
    cl_event gate = new_user_event();
    for (size_t at = 0; at < MANY * EACH; at += EACH)
        OK(clEnqueueWriteBuffer(unordered, buffer, false, at * INT, EACH * INT, numbers + at, 1,
                                &gate, NULL));
    OK(clSetUserEventStatus(gate, CL_COMPLETE));
    OK(clFinish(unordered));
    check_buffer(buffer, MANY * EACH, 0);
}

CASE(large_transfers_work_where_no_memory_can_be_shared)
{
    OK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){4096, 4096}));
    cl_mem buffer = numbered_buffer(10 * LARGE, 0);
    add(queue, buffer, 10 * LARGE, 1, NULL, NULL);
    check_buffer(buffer, 10 * LARGE, 1);
}

CASE(maps_agree_and_write_back_only_their_region)
{
    cl_mem buffer = numbered_buffer(LARGE, 0);
    int *whole = map(buffer, CL_MAP_READ, 0, LARGE * INT);
    EQUAL(map(new_sub_buffer(buffer, 0, 1024, 64), CL_MAP_READ, 8, 8), whole + 258);
    EQUAL(map(buffer, CL_MAP_READ, 0, 8), whole);
    EQUAL(INFO(cl_uint, clGetMemObjectInfo, buffer, CL_MEM_MAP_COUNT), 2);
    whole[0] = -1; /* which a map for reading does not bring back */
    OK(clEnqueueUnmapMemObject(queue, buffer, whole, NO_EVENTS));
    OK(clEnqueueUnmapMemObject(queue, buffer, whole, NO_EVENTS));
    EQUAL(clEnqueueUnmapMemObject(queue, buffer, whole, NO_EVENTS), CL_INVALID_VALUE);
    add(queue, buffer, 10, 7, NULL, NULL);
    int *head = map(buffer, BOTH, 10 * INT, 10 * INT);
    int *tail = map(buffer, CL_MAP_WRITE_INVALIDATE_REGION, 20 * INT, (LARGE - 20) * INT);
    for (int index = 0; index < 10; index++)
        head[index] += 7;
    memcpy(tail, new_numbers(LARGE - 20, 27), (LARGE - 20) * INT);
    OK(clEnqueueUnmapMemObject(queue, buffer, head, NO_EVENTS));
    OK(clEnqueueUnmapMemObject(queue, buffer, tail, NO_EVENTS));
    check_buffer(buffer, LARGE, 7);
}

CASE(a_map_that_is_never_unmapped_serves_as_host_memory)
{
    int *pinned = map(new_buffer(CL_MEM_ALLOC_HOST_PTR, LARGE * INT, NULL), BOTH, 0, LARGE * INT);
    cl_mem buffer = new_buffer(0, LARGE * INT, NULL);
    memcpy(pinned, new_numbers(LARGE, 0), LARGE * INT);
    for (int round = 0; round < 3; round++) {
        OK(clEnqueueWriteBuffer(queue, buffer, false, 0, LARGE * INT, pinned, NO_EVENTS));
        add(queue, buffer, LARGE, 1, NULL, NULL);
        OK(clEnqueueReadBuffer(queue, buffer, false, 0, LARGE * INT, pinned, NO_EVENTS));
    }
    OK(clFinish(queue));
    check_numbers(pinned, LARGE, 3);
}

CASE(a_write_takes_what_an_earlier_read_brings)
{
    for (size_t count = 8; count <= LARGE; count += LARGE - 8) {
        cl_mem first = numbered_buffer(count, 1), second = new_buffer(0, count * INT, NULL);
        int *between = new_memory(count * INT);
        add(queue, first, count, 1, NULL, NULL);
        OK(clEnqueueReadBuffer(queue, first, false, 0, count * INT, between, NO_EVENTS));
        OK(clEnqueueWriteBuffer(queue, second, false, 0, count * INT, between, NO_EVENTS));
        void *mapped = MADE(clEnqueueMapBuffer(queue, second, false, BOTH, 0, count * INT,
                                               NO_EVENTS, &error));
        OK(clEnqueueUnmapMemObject(queue, second, mapped, NO_EVENTS));
        check_buffer(second, count, 2);
    }
}

CASE(a_blocking_write_ends_the_commands_before_it)
{
    cl_mem first = numbered_buffer(8, 0), second = new_buffer(0, 8 * INT, NULL);
    int found[8] = {0}, *numbers = new_numbers(8, 50);
    add(queue, first, 8, 1, NULL, NULL);
    OK(clEnqueueReadBuffer(queue, first, false, 0, sizeof found, found, NO_EVENTS));
    OK(clEnqueueWriteBuffer(queue, second, true, 0, sizeof found, numbers, NO_EVENTS));
    check_numbers(found, 8, 1);
    cl_event *launch = new_event();
    add(queue, first, 8, 1, NULL, launch);
    OK(clEnqueueWriteBuffer(queue, second, true, 0, sizeof found, numbers, NO_EVENTS));
    EQUAL(STATUS(*launch), CL_COMPLETE);
    add(queue, first, 8, 1, NULL, NULL);
    OK(clEnqueueWriteBuffer(queue, first, true, 0, sizeof found, numbers, NO_EVENTS));
    memset(numbers, 0, sizeof found);
    queue = new_queue(0);
    check_buffer(first, 8, 50);
}

static atomic_int destroyed;

static void note_destroyed(cl_mem buffer, void *digit)
{
    destroyed = 10 * destroyed + (int)(intptr_t)digit;
}

CASE(a_released_buffer_lasts_until_its_commands_end)
{
    cl_mem buffer = MADE(clCreateBuffer(context, CL_MEM_USE_HOST_PTR, 32, new_numbers(8, 0), &error));
    cl_event gate = new_user_event();
    int found[8];
    OK(clSetMemObjectDestructorCallback(buffer, note_destroyed, (void *)1));
    OK(clSetMemObjectDestructorCallback(buffer, note_destroyed, (void *)2));
    add(queue, buffer, 8, 3, gate, NULL);
    OK(clEnqueueReadBuffer(queue, buffer, false, 0, sizeof found, found, NO_EVENTS));
    OK(clReleaseMemObject(buffer));
    EQUAL(destroyed, 0);
    OK(clSetUserEventStatus(gate, CL_COMPLETE));
    OK(clFinish(queue));
    check_numbers(found, 8, 3);
    AWAIT(destroyed > 9);
    EQUAL(destroyed, 21);
}
