/* Memory shared with the master, for large transfers. It is reused, since fresh pages are slow. */
#include "driver.h"

#include <sys/mman.h>
#include <sys/resource.h>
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
void await_segment_room(size_t size)
{
    while (size > MAX_INLINE_BYTES && is_crowded() && !has_unset_user_events())
        await_change();
}

static struct segment *new_segment(size_t size)
{
    size_t capacity = MAX_INLINE_BYTES;
    while (capacity < size) /* to fit more transfers; pages cost nothing until they are touched */
        capacity *= 2;
    struct rlimit files; /* a larger one would kill the program with SIGXFSZ */
    if (getrlimit(RLIMIT_FSIZE, &files) || capacity > files.rlim_cur)
        return NULL;
    int descriptor = (int)syscall(SYS_memfd_create, "clspan", MFD_CLOEXEC);
    if (descriptor < 0)
        return NULL;
    struct segment *segment = malloc(sizeof *segment);
    void *start = MAP_FAILED;
    if (segment && !ftruncate(descriptor, (off_t)capacity))
        start = mmap(NULL, capacity, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (start == MAP_FAILED) {
        free(segment);
        segment = NULL;
    } else {
        *segment = (struct segment){.id = new_id(), .start = start, .capacity = capacity};
        madvise(start, capacity, MADV_DONTFORK);
        /* If this fails, so does the command that follows. */
        send_message(&(struct message){.kind = MSG_SEGMENT, .words = {WORDS(segment->id, capacity)},
                                       .descriptor = &descriptor});
    }
    close(descriptor);
    return segment;
}

/* Gives NULL if a transfer is small, or no segment can be had. Its bytes then go in a message. */
struct segment *take_segment(size_t size)
{
    if (size <= MAX_INLINE_BYTES || busy_count >= MOST_SEGMENTS)
        return NULL;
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
            munmap(segment->start, segment->capacity);
            free(segment);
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
