/* Memory shared with the master, for large transfers. It is reused, since fresh pages are slow. */
#include "driver.h"

#include <errno.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifndef MFD_CLOEXEC /* before glibc 2.27 */
#define MFD_CLOEXEC 1u
#endif

#define MOST_SEGMENTS 64 /* in use, and as many idle; each costs the master a descriptor */
#define MOST_BUSY_BYTES (256 * MIB)
#define IDLE_SHARE 16 /* idle segments keep at most this fraction of the machine's memory */

static struct segment *idle; /* the latest first */
static size_t busy_count, busy_bytes;

static bool is_crowded(void)
{
    return busy_count >= MOST_SEGMENTS || busy_bytes > MOST_BUSY_BYTES;
}

/* Keeps a program from getting too far ahead, unless its commands may be waiting for it. */
void await_segment_room(void)
{
    while (is_crowded() && !has_unset_user_events())
        await_change();
}

static void free_segment(struct segment *segment)
{
    munmap(segment->start, segment->capacity);
    free(segment);
}

static struct segment *new_segment(size_t size)
{
    struct segment *segment = allocate(sizeof *segment);
    if (!segment)
        return NULL;
    segment->id = new_id();
    /* A round capacity fits more transfers, and pages cost nothing until they are touched. */
    for (segment->capacity = MAX_INLINE_BYTES; segment->capacity < size;)
        segment->capacity *= 2;
    void *start = MAP_FAILED;
    int descriptor = (int)syscall(SYS_memfd_create, "clspan", MFD_CLOEXEC);
    if (descriptor >= 0 && !ftruncate(descriptor, (off_t)segment->capacity))
        start = mmap(NULL, segment->capacity, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (start == MAP_FAILED) {
        fail(CL_OUT_OF_HOST_MEMORY, "cannot share %zu bytes with the master (%s)", size,
             strerror(errno));
        free(segment);
        segment = NULL;
    } else {
        segment->start = start;
        madvise(start, segment->capacity, MADV_DONTFORK);
        if (send_message(&(struct message){.kind = MSG_SEGMENT, .descriptor = &descriptor,
                                           .words = {WORDS(segment->id, segment->capacity)}})) {
            free_segment(segment);
            segment = NULL;
        }
    }
    if (descriptor >= 0)
        close(descriptor);
    return segment;
}

struct segment *take_segment(size_t size)
{
    struct segment **best = NULL, *segment;
    for (struct segment **link = &idle; *link; link = &(*link)->next)
        if ((*link)->capacity >= size && (!best || (*link)->capacity < (*best)->capacity))
            best = link;
    if (best) {
        segment = *best;
        *best = segment->next;
    } else if (!(segment = new_segment(size))) {
        return NULL;
    }
    segment->size = size;
    if (segment->touched < size)
        segment->touched = size;
    busy_count++;
    busy_bytes += size;
    return segment;
}

static size_t most_idle_bytes(void)
{
    static size_t most;
    if (!most)
        most = (size_t)sysconf(_SC_PHYS_PAGES) / IDLE_SHARE * (size_t)sysconf(_SC_PAGESIZE);
    return most;
}

void return_segment(struct segment *segment)
{
    if (is_crowded())
        announce_change();
    busy_count--;
    busy_bytes -= segment->size;
    segment->next = idle;
    idle = segment;
    size_t count = 0, bytes = 0;
    for (struct segment **link = &idle; (segment = *link);) {
        if (count < MOST_SEGMENTS && bytes + segment->touched <= most_idle_bytes()) {
            count++;
            bytes += segment->touched;
            link = &segment->next;
        } else {
            *link = segment->next;
            release_on_master(segment->id);
            free_segment(segment);
        }
    }
}

/* A child of fork has none of their pages. */
void forget_segments(void)
{
    while (idle) {
        struct segment *next = idle->next;
        free(idle);
        idle = next;
    }
    busy_count = busy_bytes = 0;
}
