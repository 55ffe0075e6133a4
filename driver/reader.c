/* The thread that reads the master's messages and acts on them, in the order in which they come. */
#include "driver.h"

#include <errno.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#define BUFFER_BYTES (4 * (size_t)MAX_INLINE_BYTES)
#define MOST_WORDS 5 /* that a message from the master has */
#define STDOUT_TRIES 100

/* Writes what a kernel printed, after what the program has printed so far. */
static void print(struct bytes text)
{
    struct call *call = unlock();
    /* The thread that has the stream locked may be waiting for this very kernel. */
    bool is_locked = false;
    for (int tries = 0; tries < STDOUT_TRIES && !(is_locked = !ftrylockfile(stdout)); tries++)
        usleep(1000);
    if (is_locked)
        fflush(stdout);
    write_all(STDOUT_FILENO, text.start, text.size);
    if (is_locked)
        funlockfile(stdout);
    lock(call);
}

static bool finish(cl_event event, cl_int status, const uint64_t times[3], struct bytes payload)
{
    if (status < 0) {
        /* Otherwise the cause has been told already, or is the program's own doing. */
        if (status != CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST)
            report(event->object.context, event->call_name, status, payload);
        event->object.is_on_master = true;
    } else if (event->access == FILLS_HOST) {
        if (!event->segment && payload.size != box_bytes(event->host.box))
            return false;
        const char *packed = event->segment ? event->segment->start : payload.start;
        /* The memory that a program lends a buffer may be read-only, if no command changes it. */
        bool is_map = event->type == CL_COMMAND_MAP_BUFFER || event->type == CL_COMMAND_MAP_IMAGE;
        bool is_lent = is_map && event->buffers[0]->flags & CL_MEM_USE_HOST_PTR;
        if (!(is_lent && holds(event->host, packed)))
            unpack(event->host, packed);
    } else if (payload.size) {
        print(payload);
    }
    for (size_t index = 1; index < COUNT(event->times); index++) {
        cl_ulong before = event->times[index - 1], time = times[index - 1];
        event->times[index] = time > before ? time : before;
    }
    advance_event(event, status < 0 ? status : CL_COMPLETE);
    return true;
}

/* Returns whether the message made sense. */
static bool handle(uint32_t kind, const uint64_t words[MOST_WORDS], struct bytes payload)
{
    cl_int status = (cl_int)words[1];
    if (kind == MSG_REPLY) {
        take_reply(words[0], status, payload);
        return true;
    }
    cl_event event = unfinished_event(words[0]);
    if (!event)
        return kind == MSG_STATUS;
    switch (kind) {
    case MSG_STATUS:
        if (status > CL_COMPLETE) /* only DONE ends a command */
            advance_event(event, status);
        return true;
    case MSG_FETCH:
        if (event->access != LATE_WRITE || event->segment)
            return false;
        send_late_bytes(event);
        return true;
    case MSG_DONE:
        return finish(event, status, words + 2, payload);
    default:
        return false;
    }
}

/* Handles the whole messages among `filled` bytes and removes them. Returns how many bytes the
 * next one needs, or 0 if one made no sense. */
static size_t handle_all(char *buffer, size_t *filled)
{
    size_t at = 0, needed;
    for (;; at += needed) {
        struct header header;
        uint64_t words[MOST_WORDS] = {0};
        if (*filled - at < (needed = sizeof header))
            break;
        memcpy(&header, buffer + at, sizeof header);
        if (header.words > MOST_WORDS || header.bytes > SIZE_MAX / 2)
            return 0;
        size_t start = sizeof header + header.words * sizeof *words;
        if (*filled - at < (needed = start + header.bytes))
            break;
        memcpy(words, buffer + at + sizeof header, header.words * sizeof *words);
        if (!handle(header.kind, words, (struct bytes){buffer + at + start, header.bytes}))
            return 0;
    }
    *filled -= at;
    if (at)
        memmove(buffer, buffer + at, *filled);
    return needed;
}

void *read_messages(void *descriptor)
{
    char *buffer = NULL;
    size_t capacity = 0, filled = 0, needed = 1;
    while (needed) {
        size_t wanted = needed > BUFFER_BYTES ? needed : BUFFER_BYTES;
        if (wanted != capacity) {
            char *resized = realloc(buffer, wanted);
            if (!resized)
                break;
            buffer = resized;
            capacity = wanted;
        }
        ssize_t received = recv((int)(intptr_t)descriptor, buffer + filled, capacity - filled, 0);
        if (received < 0 && errno == EINTR)
            continue;
        if (received <= 0)
            break;
        filled += (size_t)received;
        lock(NULL);
        needed = handle_all(buffer, &filled);
        if (!needed)
            fail(CL_OUT_OF_RESOURCES, "the master sent a message that makes no sense");
        send_releases();
        unlock();
    }
    free(buffer);
    lock(NULL);
    end_connection();
    unlock();
    return NULL;
}
