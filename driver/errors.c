/* Begins and ends each OpenCL call, and tells the user and the context why one fails. */
#include "driver.h"

#include <errno.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

/* A program that fails in a loop must not flood its terminal. */
#define MOST_REPEATS 3 /* of one line */
#define MOST_ALIKE 20  /* of lines that differ only in their numbers and names */

static struct map times_printed;

void enter(struct call *call)
{
    /* A thread that was cancelled while it waits here would leave the lock taken. */
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &call->cancel_state);
    lock(call);
}

void leave(struct call *call)
{
    if (call->status_ret)
        *call->status_ret = call->status;
    run_callbacks(&call->due);
    send_releases();
    unlock();
    pthread_setcancelstate(call->cancel_state, NULL);
}

static const char *status_name(cl_int status)
{
#define NAMED(code) \
    case code:      \
        return #code
    switch (status) {
        NAMED(CL_DEVICE_NOT_AVAILABLE);
        NAMED(CL_MEM_OBJECT_ALLOCATION_FAILURE);
        NAMED(CL_OUT_OF_RESOURCES);
        NAMED(CL_OUT_OF_HOST_MEMORY);
        NAMED(CL_PROFILING_INFO_NOT_AVAILABLE);
        NAMED(CL_MEM_COPY_OVERLAP);
        NAMED(CL_IMAGE_FORMAT_MISMATCH);
        NAMED(CL_IMAGE_FORMAT_NOT_SUPPORTED);
        NAMED(CL_BUILD_PROGRAM_FAILURE);
        NAMED(CL_MAP_FAILURE);
        NAMED(CL_MISALIGNED_SUB_BUFFER_OFFSET);
        NAMED(CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST);
        NAMED(CL_COMPILE_PROGRAM_FAILURE);
        NAMED(CL_LINK_PROGRAM_FAILURE);
        NAMED(CL_INVALID_VALUE);
        NAMED(CL_INVALID_DEVICE_TYPE);
        NAMED(CL_INVALID_PLATFORM);
        NAMED(CL_INVALID_DEVICE);
        NAMED(CL_INVALID_CONTEXT);
        NAMED(CL_INVALID_QUEUE_PROPERTIES);
        NAMED(CL_INVALID_COMMAND_QUEUE);
        NAMED(CL_INVALID_HOST_PTR);
        NAMED(CL_INVALID_MEM_OBJECT);
        NAMED(CL_INVALID_IMAGE_FORMAT_DESCRIPTOR);
        NAMED(CL_INVALID_IMAGE_SIZE);
        NAMED(CL_INVALID_SAMPLER);
        NAMED(CL_INVALID_BINARY);
        NAMED(CL_INVALID_BUILD_OPTIONS);
        NAMED(CL_INVALID_PROGRAM);
        NAMED(CL_INVALID_PROGRAM_EXECUTABLE);
        NAMED(CL_INVALID_KERNEL_NAME);
        NAMED(CL_INVALID_KERNEL_DEFINITION);
        NAMED(CL_INVALID_KERNEL);
        NAMED(CL_INVALID_ARG_INDEX);
        NAMED(CL_INVALID_ARG_VALUE);
        NAMED(CL_INVALID_ARG_SIZE);
        NAMED(CL_INVALID_KERNEL_ARGS);
        NAMED(CL_INVALID_WORK_DIMENSION);
        NAMED(CL_INVALID_WORK_GROUP_SIZE);
        NAMED(CL_INVALID_WORK_ITEM_SIZE);
        NAMED(CL_INVALID_GLOBAL_OFFSET);
        NAMED(CL_INVALID_EVENT_WAIT_LIST);
        NAMED(CL_INVALID_EVENT);
        NAMED(CL_INVALID_OPERATION);
        NAMED(CL_INVALID_GL_OBJECT);
        NAMED(CL_INVALID_BUFFER_SIZE);
        NAMED(CL_INVALID_GLOBAL_WORK_SIZE);
        NAMED(CL_INVALID_PROPERTY);
        NAMED(CL_INVALID_IMAGE_DESCRIPTOR);
        NAMED(CL_INVALID_COMPILER_OPTIONS);
        NAMED(CL_INVALID_LINKER_OPTIONS);
    default:
        return "error";
    }
}

void write_all(int descriptor, const char *start, size_t size)
{
    while (size) {
        ssize_t written = write(descriptor, start, size);
        if (written >= 0) {
            start += written;
            size -= (size_t)written;
        } else if (errno == EAGAIN) {
            poll(&(struct pollfd){.fd = descriptor, .events = POLLOUT}, 1, -1);
        } else if (errno != EINTR) {
            return;
        }
    }
}

/* Counts one more printing of `text`, unless there have been `most`. */
static bool may_print(const char *text, uintptr_t most)
{
    uint64_t hash = 0xCBF29CE484222325u; /* FNV-1a */
    for (; *text; text++)
        hash = (hash ^ (unsigned char)*text) * 0x100000001B3u;
    uintptr_t times = map_get(&times_printed, hash | 1);
    return times < most && map_put(&times_printed, hash | 1, times + 1);
}

static void tell(cl_context context, const char *where, cl_int status, struct bytes reason,
                 const char *format)
{
    char *line;
    while (reason.size && reason.start[reason.size - 1] == '\n')
        reason.size--;
    int length = asprintf(&line, "clspan: %s: %s: %.*s\n", where, status_name(status),
                          (int)(reason.size < MIB ? reason.size : MIB), reason.start);
    if (length < 0)
        return;
    if ((!format || map_get(&times_printed, (uintptr_t)format << 1) < MOST_ALIKE) &&
        may_print(line, MOST_REPEATS)) {
        write_all(STDERR_FILENO, line, (size_t)length);
        if (format) { /* its key is even, and a line's is odd */
            uint64_t key = (uintptr_t)format << 1;
            map_put(&times_printed, key, map_get(&times_printed, key) + 1);
        }
    }
    line[length - 1] = '\0';
    struct callback *callback = NULL;
    if (is_live(context, CONTEXT) && context->notify)
        callback = new_callback(ON_ERROR, (any_function *)context->notify, line,
                                context->notify_data);
    if (callback)
        schedule(callback);
    else
        free(line);
}

/* Tells, once, of something that is no error but may not do what the program expects. */
void warn(const char *line)
{
    if (may_print(line, 1))
        write_all(STDERR_FILENO, line, strlen(line));
}

/* Tells of a failure that no call returns. */
void report(cl_context context, const char *where, cl_int status, struct bytes reason)
{
    tell(context, where, status, reason, NULL);
}

/* For what programs ask in order to learn what the device has. */
cl_int fail_quietly(cl_int status)
{
    if (current_call)
        current_call->status = status;
    return status;
}

static cl_int fail_call(cl_int status, struct bytes reason, const char *format)
{
    const struct call *call = current_call;
    tell(call ? call->context : NULL, call ? call->name : "driver", status, reason, format);
    return fail_quietly(status);
}

/* Fails the call for a reason that the master gave, or quietly if it gave none. */
cl_int fail_with(cl_int status, struct bytes reason)
{
    return reason.size ? fail_call(status, reason, NULL) : fail_quietly(status);
}

cl_int fail(cl_int status, const char *format, ...)
{
    char reason[512];
    va_list values;
    va_start(values, format);
    vsnprintf(reason, sizeof reason, format, values);
    va_end(values);
    return fail_call(status, (struct bytes){reason, strlen(reason)}, format);
}

cl_int out_of_memory(void)
{
    return fail(CL_OUT_OF_HOST_MEMORY, "this process is out of memory");
}

void *allocate(size_t size)
{
    void *memory = calloc(1, size ? size : 1);
    if (!memory)
        out_of_memory();
    return memory;
}
