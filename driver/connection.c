/* The process's connection to its master: opens it, sends on it, and waits for replies. */
#include "driver.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

struct request {
    struct request *next;
    uint64_t id;
    bool is_answered;
    cl_int status;
    struct bytes payload;
};

struct release {
    struct header header;
    uint64_t id;
};

static enum { UNOPENED, GREETING, OPEN, LOST } state;
static int master = -1; /* never closed, so that no thread sends to a descriptor that is reused */
static pthread_mutex_t sending; /* made by `reset_sending` */
static struct request *requests;
static struct release *releases; /* not sent yet */
static size_t release_count, release_capacity;

/* A signal's handler may call exit(), and so release objects, while its thread is sending. This
 * kind of mutex then gives an error instead of waiting for ever. */
static void reset_sending(void)
{
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_settype(&attributes, PTHREAD_MUTEX_ERRORCHECK);
    pthread_mutex_init(&sending, &attributes);
    pthread_mutexattr_destroy(&attributes);
}

static void before_fork(void)
{
    lock(NULL);
}

static void after_fork_in_parent(void)
{
    unlock();
}

/* The child shares nothing with its parent's master, and starts afresh at its first context. */
static void after_fork_in_child(void)
{
    if (master >= 0)
        close(master);
    master = -1;
    state = UNOPENED;
    requests = NULL;
    release_count = 0;
    reset_sending();
    reset_condition();
    forget_objects();
    forget_callbacks();
    forget_events();
    forget_commands();
    forget_segments();
    unlock();
}

__attribute__((constructor)) static void watch_forks(void)
{
    reset_sending();
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

/* Gives a connected socket, or -1 and errno. */
static int dial(const char *path)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (strlen(path) >= sizeof address.sun_path) {
        errno = ENAMETOOLONG;
        return -1;
    }
    strcpy(address.sun_path, path);
    int first = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (first < 0)
        return -1;
    /* It must not take the place of a standard stream that is closed. */
    int descriptor = fcntl(first, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    close(first);
    while (descriptor >= 0 && connect(descriptor, (struct sockaddr *)&address, sizeof address)) {
        int error = errno;
        if (error != EINTR) {
            close(descriptor);
            errno = error;
            return -1;
        }
    }
    return descriptor;
}

cl_int open_connection(void)
{
    while (state == GREETING)
        await_change();
    if (state != UNOPENED)
        return check_connection();
    const char *path = getenv(SOCKET_VARIABLE);
    if (!path || !*path)
        return fail_quietly(CL_DEVICE_NOT_AVAILABLE);
    master = dial(path);
    if (master < 0)
        return fail(CL_DEVICE_NOT_AVAILABLE,
                    "cannot reach the master at %s (%s); is its `clspan run` still running?", path,
                    strerror(errno));
    if (!start_thread(NULL, read_messages, (void *)(intptr_t)master)) {
        state = LOST;
        return fail(CL_OUT_OF_HOST_MEMORY, "cannot start a thread to read from the master");
    }
    state = GREETING;
    cl_int status = greet_master();
    if (status)
        break_connection();
    if (state == GREETING)
        state = status ? LOST : OPEN;
    announce_change();
    return status;
}

static cl_int fail_as_lost(void)
{
    return fail(CL_OUT_OF_RESOURCES, "the connection to the master (`clspan run`) is lost");
}

bool is_connection_lost(void)
{
    return state == LOST;
}

cl_int check_connection(void)
{
    return state == LOST ? fail_as_lost() : CL_SUCCESS;
}

/* The reader then sees the end of the stream, and calls `end_connection`. */
void break_connection(void)
{
    shutdown(master, SHUT_RDWR);
}

void end_connection(void)
{
    break_connection();
    state = LOST;
    end_all_events(CL_OUT_OF_RESOURCES);
    announce_change();
}

static bool send_all(struct msghdr *unsent)
{
    while (unsent->msg_iovlen) {
        ssize_t sent = sendmsg(master, unsent, MSG_NOSIGNAL);
        if (sent < 0 && errno == EINTR)
            continue;
        if (sent < 0)
            return false;
        unsent->msg_control = NULL;
        unsent->msg_controllen = 0;
        size_t left = (size_t)sent;
        for (; unsent->msg_iovlen && left >= unsent->msg_iov->iov_len; unsent->msg_iovlen--)
            left -= unsent->msg_iov++->iov_len;
        if (left) {
            unsent->msg_iov->iov_base = (char *)unsent->msg_iov->iov_base + left;
            unsent->msg_iov->iov_len -= left;
        }
    }
    return true;
}

/* The lock is let go because the master stops reading when the program is far ahead. */
static bool send_unlocked(struct msghdr *message)
{
    struct call *call = unlock();
    bool is_sent = !pthread_mutex_lock(&sending) && send_all(message);
    if (!is_sent)
        break_connection(); /* first, so that nothing follows half a message */
    pthread_mutex_unlock(&sending);
    lock(call);
    return is_sent;
}

static struct iovec part(const void *start, size_t size)
{
    return (struct iovec){(void *)(uintptr_t)start, size};
}

cl_int send_message(const struct message *message)
{
    if (state == LOST)
        return fail_as_lost();
    struct header header = {.kind = message->kind, .bytes = message->bytes};
    struct iovec parts[COUNT(message->words) + 2] = {part(&header, sizeof header)};
    struct msghdr whole = {.msg_iov = parts, .msg_iovlen = 1};
    for (size_t index = 0; index < COUNT(message->words); index++) {
        struct words words = message->words[index];
        header.words += (uint32_t)words.count;
        if (words.count)
            parts[whole.msg_iovlen++] = part(words.start, words.count * sizeof *words.start);
    }
    if (message->bytes)
        parts[whole.msg_iovlen++] = part(message->payload, message->bytes);

    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {0};
    if (message->descriptor) {
        whole.msg_control = control;
        whole.msg_controllen = sizeof control;
        struct cmsghdr *rights = (void *)control;
        rights->cmsg_len = CMSG_LEN(sizeof(int));
        rights->cmsg_level = SOL_SOCKET;
        rights->cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(rights), message->descriptor, sizeof(int));
    }
    return send_unlocked(&whole) ? CL_SUCCESS : fail_as_lost();
}

cl_int ask(struct message message, struct bytes *answer_ret)
{
    struct request request = {.next = requests, .id = new_id()};
    requests = &request;
    message.words[0] = (struct words){&request.id, 1};
    cl_int status = send_message(&message);
    while (!status && !request.is_answered && !(status = check_connection()))
        await_change();
    struct request **link = &requests;
    while (*link != &request)
        link = &(*link)->next;
    *link = request.next;

    if (!status && !request.payload.start)
        status = out_of_memory();
    if (!status && request.status)
        status = fail_with(request.status, request.payload);
    if (!status && answer_ret)
        *answer_ret = request.payload;
    else
        free(request.payload.start);
    return status;
}

void take_reply(uint64_t id, cl_int status, struct bytes payload)
{
    struct request *request = requests;
    while (request && request->id != id)
        request = request->next;
    if (!request)
        return;
    request->is_answered = true;
    request->status = status;
    request->payload = (struct bytes){calloc(1, payload.size + 1), payload.size};
    if (request->payload.start)
        memcpy(request->payload.start, payload.start, payload.size);
    announce_change();
}

/* Objects end where the lock cannot be let go, so the message waits for `send_releases`. */
void release_on_master(uint64_t id)
{
    if (release_count == release_capacity) {
        size_t capacity = 2 * release_capacity + 4;
        struct release *grown = realloc(releases, capacity * sizeof *grown);
        if (!grown)
            return; /* the master frees it when the process ends */
        releases = grown;
        release_capacity = capacity;
    }
    releases[release_count++] = (struct release){{.kind = MSG_RELEASE, .words = 1}, id};
}

void send_releases(void)
{
    if (!release_count)
        return;
    struct iovec all = {releases, release_count * sizeof *releases};
    struct release *taken = releases;
    releases = NULL;
    release_count = release_capacity = 0;
    if (state == OPEN)
        send_unlocked(&(struct msghdr){.msg_iov = &all, .msg_iovlen = 1});
    free(taken);
}
