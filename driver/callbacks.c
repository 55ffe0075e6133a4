/* Runs the program's callbacks, never under the lock, so that they can call OpenCL.
 *
 * One that a call makes due runs on the caller's thread, as the call returns. One that the master
 * makes due runs on a thread of its own, since the reader must never wait for the program.
 */
#include "driver.h"

#define GRACE_NANOSECONDS 20000000u

static struct callbacks waiting;
static pthread_cond_t has_waiting = PTHREAD_COND_INITIALIZER;
static bool is_started, is_busy;
static pthread_t callback_thread;

struct callback *new_callback(unsigned kind, any_function *function, void *subject, void *data)
{
    struct callback *callback = malloc(sizeof *callback);
    if (callback)
        *callback = (struct callback){NULL, kind, function, subject, data, CL_SUCCESS};
    return callback;
}

void schedule(struct callback *callback)
{
    struct callbacks *due = current_call ? &current_call->due : &waiting;
    if (callback->kind == ON_EVENT || callback->kind == ON_BUILD)
        hold(callback->subject);
    callback->next = NULL;
    *(due->first ? &due->last->next : &due->first) = callback;
    due->last = callback;
    if (!current_call)
        pthread_cond_signal(&has_waiting);
}

void schedule_all(struct callback *first)
{
    while (first) {
        struct callback *next = first->next;
        schedule(first);
        first = next;
    }
}

static void invoke(const struct callback *callback)
{
    any_function *function = callback->function;
    switch (callback->kind) {
    case ON_EVENT:
        ((event_notify *)function)(callback->subject, callback->status, callback->data);
        break;
    case ON_BUILD:
        ((program_notify *)function)(callback->subject, callback->data);
        break;
    case ON_ERROR:
        ((context_notify *)function)(callback->subject, NULL, 0, callback->data);
        free(callback->subject);
        break;
    case ON_BUFFER_END:
        ((buffer_destructor *)function)(callback->subject, callback->data);
        break;
    case ON_CONTEXT_END:
        ((context_destructor *)function)(callback->subject, callback->data);
        break;
    }
}

void run_callbacks(struct callbacks *due)
{
    while (due->first) {
        struct callback *callback = due->first;
        due->first = callback->next;
        struct call *call = unlock();
        invoke(callback);
        lock(call);
        if (callback->kind == ON_EVENT || callback->kind == ON_BUILD)
            drop(callback->subject);
        free(callback);
    }
}

__attribute__((noreturn)) static void *serve(void *unused)
{
    (void)unused;
    lock(NULL);
    callback_thread = pthread_self();
    for (;;) {
        while (!waiting.first)
            await_condition(&has_waiting);
        is_busy = true;
        run_callbacks(&waiting);
        is_busy = false;
        announce_change();
        send_releases();
    }
}

/* Called when the program registers a callback, where a failure can still be returned. */
cl_int start_callback_thread(void)
{
    if (!is_started && !start_thread(NULL, serve, NULL))
        return fail(CL_OUT_OF_HOST_MEMORY, "cannot start a thread for callbacks");
    is_started = true;
    return CL_SUCCESS;
}

/* Puts a callback first in a list of those that are not due yet. */
cl_int add_callback(struct callback **list, unsigned kind, any_function *function, void *subject,
                    void *data)
{
    if (!function)
        return fail(CL_INVALID_VALUE, "the callback is NULL");
    if (start_callback_thread())
        return CL_OUT_OF_HOST_MEMORY;
    struct callback *callback = new_callback(kind, function, subject, data);
    if (!callback)
        return out_of_memory();
    callback->next = *list;
    *list = callback;
    return CL_SUCCESS;
}

cl_int check_user_data(bool has_callback, const void *data)
{
    if (data && !has_callback)
        return fail(CL_INVALID_VALUE, "there is user data, but no callback");
    return CL_SUCCESS;
}

/* OpenCL does not promise that an event's callbacks have run when a wait for it returns, but
 * programs count on it. The wait is short, as a callback may need something that the caller has. */
void let_callbacks_run(void)
{
    if (!(waiting.first || is_busy) || pthread_equal(pthread_self(), callback_thread))
        return;
    uint64_t deadline = nanoseconds() + GRACE_NANOSECONDS;
    while ((waiting.first || is_busy) && await_change_until(deadline))
        continue;
}

void forget_callbacks(void)
{
    waiting.first = NULL;
    is_started = is_busy = false;
    pthread_cond_init(&has_waiting, NULL);
}
