/* Reads, writes and copies of rectangles. */
#include "cases.h"

struct rectangle {
    size_t origin[3], row, slice, size;
};

static struct rectangle any_rectangle(const size_t region[3])
{
    struct rectangle made = {{rand() % 5, rand() % 3, rand() % 2}, region[0] + rand() % 4};
    made.slice = made.row * (region[1] + rand() % 3);
    made.size = (made.origin[2] + region[2] + 3) * made.slice + 8;
    return made;
}

static size_t place(const struct rectangle *in, size_t x, size_t y, size_t z)
{
    return in->origin[0] + x + (in->origin[1] + y) * in->row + (in->origin[2] + z) * in->slice;
}

static void copy_here(char *target, const struct rectangle *to, const char *source,
                      const struct rectangle *from, const size_t region[3])
{
    for (size_t z = 0; z < region[2]; z++)
        for (size_t y = 0; y < region[1]; y++)
            memcpy(target + place(to, 0, y, z), source + place(from, 0, y, z), region[0]);
}

CASE(rectangles_match_a_plain_copy)
{
    size_t regions[][3] = {{1, 1, 1}, {7, 1, 1}, {1, 5, 1}, {3, 1, 4}, {5, 4, 3}, {301, 70, 4},
                           {30011, 150, 2}};
    for (size_t index = 0; index < COUNT(regions); index++) {
        const size_t *region = regions[index];
        struct rectangle a = any_rectangle(region), b = any_rectangle(region);
        char *host = (char *)new_numbers(a.size / sizeof(int) + 1, 77777), *found = new_memory(b.size);
        char *expected = new_memory(b.size), *back = new_memory(a.size);
        cl_mem first = new_buffer(CL_MEM_COPY_HOST_PTR, b.size, expected);
        cl_mem second = new_buffer(CL_MEM_COPY_HOST_PTR, a.size, back);
        OK(clEnqueueWriteBufferRect(queue, first, false, b.origin, a.origin, region, b.row, b.slice,
                                    a.row, a.slice, host, NO_EVENTS));
        OK(clEnqueueReadBuffer(queue, first, true, 0, b.size, found, NO_EVENTS));
        copy_here(expected, &b, host, &a, region);
        CHECK(!memcmp(found, expected, b.size));
        OK(clEnqueueCopyBufferRect(queue, first, second, b.origin, a.origin, region, b.row, b.slice,
                                   a.row, a.slice, NO_EVENTS));
        memset(found, 0, b.size);
        OK(clEnqueueReadBufferRect(queue, second, true, a.origin, b.origin, region, a.row, a.slice,
                                   b.row, b.slice, found, NO_EVENTS));
        CHECK(!memcmp(found, expected, b.size));
    }
}

static cl_int read_rectangle(cl_mem buffer, size_t *origin, size_t *region, size_t row, size_t slice)
{
    return clEnqueueReadBufferRect(queue, buffer, true, origin, SIZES(0), region, row, slice, 0, 0,
                                   text, NO_EVENTS);
}

CASE(rectangles_check_pitches_bounds_and_overlap)
{
    cl_mem buffer = numbered_buffer(64, 0);
    OK(read_rectangle(buffer, SIZES(0), SIZES(16, 4, 4), 0, 0));
    EQUAL(read_rectangle(buffer, SIZES(1), SIZES(16, 4, 4), 0, 0), CL_INVALID_VALUE);
    EQUAL(read_rectangle(buffer, SIZES(0), SIZES(16, 0, 1), 0, 0), CL_INVALID_VALUE);
    EQUAL(read_rectangle(buffer, SIZES(0), SIZES(16, 2, 1), 8, 0), CL_INVALID_VALUE);
    EQUAL(read_rectangle(buffer, SIZES(0), SIZES(16, 2, 2), 16, 16), CL_INVALID_VALUE);
    EQUAL(read_rectangle(buffer, SIZES(0), SIZES(16, 2, 2), 16, 40), CL_INVALID_VALUE);
    EQUAL(read_rectangle(buffer, SIZES(0, 1ul << 60), SIZES(16, 1, 1), 16, 0), CL_INVALID_VALUE);
    EQUAL(read_rectangle(buffer, NULL, SIZES(1, 1, 1), 0, 0), CL_INVALID_VALUE);
    /* The two halves of each row interleave, but share no byte. */
    EQUAL(clEnqueueCopyBufferRect(queue, buffer, buffer, SIZES(0), SIZES(7, 1), SIZES(8, 4, 1), 16,
                                  0, 16, 0, NO_EVENTS), CL_MEM_COPY_OVERLAP);
    OK(clEnqueueCopyBufferRect(queue, buffer, buffer, SIZES(0), SIZES(8), SIZES(8, 4, 1), 16, 0, 16,
                               0, NO_EVENTS));
    int found[8];
    OK(clEnqueueReadBuffer(queue, buffer, true, 0, sizeof found, found, NO_EVENTS));
    CHECK(!memcmp(found, (int[]){0, 1, 0, 1, 4, 5, 4, 5}, sizeof found));
}
