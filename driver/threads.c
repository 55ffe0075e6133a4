/* The driver's lock, the condition on which calls wait, and its own threads. */
#include "driver.h"

#include <dlfcn.h>
#include <signal.h>
#include <time.h>

#define SECOND 1000000000u

/* Of the thread that has the lock. A thread-local variable in a library that is loaded late would
 * crash the leak checker of a program that is built with gcc's AddressSanitizer. */
struct call *current_call;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed;

/* It also runs in a child of fork, which has none of the threads that were waiting. */
__attribute__((constructor)) void reset_condition(void)
{
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&changed, &attributes);
    pthread_condattr_destroy(&attributes);
}

/* Loaders close drivers, at exit or when they find no platform, while our threads still run. */
__attribute__((constructor)) static void stay_loaded(void)
{
    Dl_info library;
    if (dladdr(&mutex, &library))
        dlopen(library.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_NODELETE);
}

/* `call` is the OpenCL call that this thread is in, if any. */
void lock(struct call *call)
{
    pthread_mutex_lock(&mutex);
    current_call = call;
}

/* Returns what to pass to `lock` in order to go on. */
struct call *unlock(void)
{
    struct call *call = current_call;
    pthread_mutex_unlock(&mutex);
    return call;
}

void await_condition(pthread_cond_t *condition)
{
    struct call *call = current_call;
    pthread_cond_wait(condition, &mutex);
    current_call = call;
}

void await_change(void)
{
    await_condition(&changed);
}

bool await_change_until(uint64_t deadline)
{
    struct timespec when = {(time_t)(deadline / SECOND), (long)(deadline % SECOND)};
    struct call *call = current_call;
    int error = pthread_cond_timedwait(&changed, &mutex, &when);
    current_call = call;
    return !error;
}

void announce_change(void)
{
    pthread_cond_broadcast(&changed);
}

uint64_t nanoseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * SECOND + (uint64_t)now.tv_nsec;
}

/* Starts a thread that takes none of the program's signals. Without `thread`, it is detached. */
bool start_thread(pthread_t *thread, void *(*run)(void *), void *argument)
{
    pthread_t started;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&started, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error)
        return false;
    if (thread)
        *thread = started;
    else
        pthread_detach(started);
    return true;
}
