/* Boxes of bytes in rows and slices: checks them, and copies them to and from their packed form. */
#include "driver.h"

#include <sched.h>

#define BYTES_PER_THREAD (4 * MIB) /* fewer are not worth a thread's start */
#define MOST_THREADS 4

struct box run_box(size_t offset, size_t size)
{
    return (struct box){offset, size, 1, 1, size, size};
}

size_t box_bytes(struct box box)
{
    return box.width * box.height * box.depth;
}

static size_t row_start(struct box box, size_t row)
{
    return box.offset + row / box.height * box.slice_pitch + row % box.height * box.row_pitch;
}

size_t box_end(struct box box)
{
    return row_start(box, box.height * box.depth - 1) + box.width;
}

/* Adds `count` times `pitch` to a total, unless the sum is too large. */
static bool add_product(size_t *total, size_t count, size_t pitch)
{
    size_t product;
    return !__builtin_mul_overflow(count, pitch, &product) &&
           !__builtin_add_overflow(*total, product, total);
}

cl_int place_box(struct box *box, const char *whose, const size_t *origin, const size_t *region,
                 size_t row_pitch, size_t slice_pitch)
{
    if (!origin || !region)
        return fail(CL_INVALID_VALUE, "the region or the %s origin is NULL", whose);
    size_t width = region[0], height = region[1], depth = region[2], slice = 0;
    if (!width || !height || !depth)
        return fail(CL_INVALID_VALUE, "the region %zu x %zu x %zu is empty", width, height, depth);
    if (!row_pitch)
        row_pitch = width;
    if (row_pitch < width)
        return fail(CL_INVALID_VALUE, "the %s row pitch, %zu, is less than a row's %zu bytes",
                    whose, row_pitch, width);
    bool fits = add_product(&slice, height, row_pitch);
    if (!slice_pitch)
        slice_pitch = slice;
    if (fits && slice_pitch < slice)
        return fail(CL_INVALID_VALUE, "the %s slice pitch, %zu, is less than a slice's %zu bytes",
                    whose, slice_pitch, slice);
    size_t offset = origin[0];
    fits = fits && add_product(&offset, origin[1], row_pitch) &&
           add_product(&offset, origin[2], slice_pitch);
    size_t end = offset;
    if (!fits || !add_product(&end, depth - 1, slice_pitch) ||
        !add_product(&end, height - 1, row_pitch) || !add_product(&end, 1, width))
        return fail(CL_INVALID_VALUE, "the %s region ends beyond any memory", whose);
    /* A pitch that is never used may be any number, even one too large to send. */
    if (height == 1)
        row_pitch = width;
    if (depth == 1)
        slice_pitch = height * row_pitch;
    *box = (struct box){offset, width, height, depth, row_pitch, slice_pitch};
    return CL_SUCCESS;
}

/* For a rectangle of a buffer, whose slices must be whole rows apart. */
cl_int make_box(struct box *box, const char *whose, const size_t *origin, const size_t *region,
                size_t row_pitch, size_t slice_pitch)
{
    if (place_box(box, whose, origin, region, row_pitch, slice_pitch))
        return CL_INVALID_VALUE;
    size_t row = row_pitch ? row_pitch : box->width;
    if (slice_pitch % row)
        return fail(CL_INVALID_VALUE, "the %s slice pitch, %zu, is no multiple of %zu", whose,
                    slice_pitch, row);
    return CL_SUCCESS;
}

/* Whether they share a byte. Each one's rows ascend, so one pass over both is enough. */
bool boxes_overlap(struct box first, struct box second)
{
    if (box_end(first) <= second.offset || box_end(second) <= first.offset)
        return false;
    size_t first_row = 0, second_row = 0;
    while (first_row < first.height * first.depth && second_row < second.height * second.depth) {
        size_t first_start = row_start(first, first_row);
        size_t second_start = row_start(second, second_row);
        if (first_start + first.width <= second_start)
            first_row++;
        else if (second_start + second.width <= first_start)
            second_row++;
        else
            return true;
    }
    return false;
}

/* One thread's part of a copy: the packed bytes from `start` to `stop`. */
struct share {
    struct host_memory host;
    char *packed;
    size_t start, stop;
    bool is_to_host;
};

static void *copy_share(void *argument)
{
    const struct share *share = argument;
    struct box box = share->host.box;
    for (size_t at = share->start, size; at < share->stop; at += size) {
        size_t column = at % box.width;
        char *host = share->host.base + row_start(box, at / box.width) + column;
        size = box.width - column < share->stop - at ? box.width - column : share->stop - at;
        if (share->is_to_host)
            memcpy(host, share->packed + at, size);
        else
            memcpy(share->packed + at, host, size);
    }
    return NULL;
}

static size_t thread_count(size_t bytes)
{
    cpu_set_t allowed;
    size_t count = bytes / BYTES_PER_THREAD;
    if (count < 2 || sched_getaffinity(0, sizeof allowed, &allowed))
        return 1;
    size_t cores = (size_t)CPU_COUNT(&allowed);
    if (count > cores)
        count = cores;
    return count < MOST_THREADS ? count : MOST_THREADS;
}

/* A large copy takes several threads, since one is limited by page faults and memory latency. */
static void copy(struct host_memory host, char *packed, bool is_to_host)
{
    size_t bytes = box_bytes(host.box), count = thread_count(bytes);
    struct share shares[MOST_THREADS];
    pthread_t threads[MOST_THREADS];
    size_t started = 0;
    if (box_end(host.box) - host.box.offset == bytes)
        host.box = run_box(host.box.offset, bytes);
    struct call *call = unlock();
    for (size_t index = 0; index < count; index++) {
        bool is_last = index + 1 == count;
        size_t start = bytes / count * index, stop = is_last ? bytes : start + bytes / count;
        shares[index] = (struct share){host, packed, start, stop, is_to_host};
        if (!is_last && start_thread(&threads[started], copy_share, &shares[index]))
            started++;
        else
            copy_share(&shares[index]);
    }
    while (started)
        pthread_join(threads[--started], NULL);
    lock(call);
}

void pack(char *packed, struct host_memory host)
{
    copy(host, packed, false);
}

void unpack(struct host_memory host, const char *packed)
{
    copy(host, (char *)(uintptr_t)packed, true);
}

/* Whether the host's memory has these bytes already. */
bool holds(struct host_memory host, const char *packed)
{
    struct box box = host.box;
    struct call *call = unlock();
    bool is_same = true;
    for (size_t row = 0; is_same && row < box.height * box.depth; row++)
        is_same = !memcmp(host.base + row_start(box, row), packed + row * box.width, box.width);
    lock(call);
    return is_same;
}
