/* What the driver's files share.
 *
 * One lock guards all state. Each OpenCL call holds it from ENTER to its return, and so does the
 * reader thread while it handles messages. The functions here expect it to be held. Those marked
 * "unlocks" let it go for a while, to wait, send or copy.
 *
 * A function that returns cl_int gives 0, or the error that it has passed to `fail`.
 */
#ifndef CLSPAN_DRIVER_H
#define CLSPAN_DRIVER_H

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif

#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "constants.h"
#include "objects.h"

/* The loader has functions of the same names, which must never be called in place of ours. */
#pragma GCC visibility push(hidden)

#include "calls.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define MIB ((size_t)1 << 20)

extern any_function *const dispatch_table[];

/* map.c: a hash table. No key or value is 0. */

struct map {
    struct slot {
        uint64_t key;
        uintptr_t value;
    } *slots;
    size_t capacity, count;
};

uintptr_t map_get(const struct map *map, uint64_t key);
bool map_put(struct map *map, uint64_t key, uintptr_t value);
void map_remove(struct map *map, uint64_t key);

/* threads.c */

extern struct call *current_call;

void lock(struct call *call);
struct call *unlock(void);
void await_condition(pthread_cond_t *condition); /* unlocks */
void await_change(void);                         /* unlocks */
bool await_change_until(uint64_t deadline);      /* unlocks; false once the time has come */
void announce_change(void);
uint64_t nanoseconds(void);
bool start_thread(pthread_t *thread, void *(*run)(void *), void *argument);
void reset_condition(void);

/* callbacks.c: calls of the program's functions, which run once the lock is free. */

struct callback {
    struct callback *next;
    enum { ON_EVENT, ON_BUILD, ON_ERROR, ON_BUFFER_END, ON_CONTEXT_END } kind;
    any_function *function;
    void *subject; /* a handle, or for ON_ERROR a text to free */
    void *data;
    cl_int status;
};

struct callbacks {
    struct callback *first, *last;
};

struct callback *new_callback(unsigned kind, any_function *function, void *subject, void *data);
cl_int add_callback(struct callback **list, unsigned kind, any_function *function, void *subject,
                    void *data);
cl_int check_user_data(bool has_callback, const void *data);
void schedule(struct callback *callback);
void schedule_all(struct callback *first);
void run_callbacks(struct callbacks *due); /* unlocks */
cl_int start_callback_thread(void);
void let_callbacks_run(void); /* unlocks */
void forget_callbacks(void);

/* errors.c: the call in progress, and what goes wrong in it. */

struct call {
    const char *name;
    cl_int status, *status_ret;
    cl_context context; /* which hears of an error */
    struct callbacks due;
    int cancel_state;
};

#define ENTER_AS(call_name, error_ret)                                              \
    struct call call __attribute__((cleanup(leave))) = {.name = (call_name),        \
                                                        .status_ret = (error_ret)}; \
    enter(&call)
#define ENTER() ENTER_AS(__func__, NULL)
/* For a call that returns a pointer. Its status is stored when it returns. */
#define ENTER_CREATE(error_ret) ENTER_AS(__func__, error_ret)
#define FAIL_NULL(...) ((void)fail(__VA_ARGS__), NULL)

void enter(struct call *call);
void leave(struct call *call);
cl_int fail(cl_int status, const char *format, ...) __attribute__((format(printf, 2, 3)));
cl_int fail_quietly(cl_int status);
cl_int fail_with(cl_int status, struct bytes reason);
cl_int out_of_memory(void);
void *allocate(size_t size); /* zeroed; fails the call if it gives NULL */
void report(cl_context context, const char *where, cl_int status, struct bytes reason);
void warn(const char *line);
void write_all(int descriptor, const char *start, size_t size);

/* info.c: the answers to clGet*Info. */

struct query {
    size_t capacity;
    void *value;
    size_t *size_ret;
};

#define ANSWER(query, type, value) answer(query, &(type){value}, sizeof(type))

cl_int answer(struct query query, const void *value, size_t size);
cl_int answer_from(struct query query, struct bytes table, cl_uint name, cl_uint index);
cl_int unknown_name(void);
struct bytes table_value(struct bytes table, cl_uint name, cl_uint index);
uint64_t table_number(struct bytes table, cl_uint name, cl_uint index);
void table_sizes(struct bytes table, cl_uint name, size_t sizes[3]);

/* objects.c: handles and their lifetimes. */

uint64_t new_id(void);
void *new_object(enum kind kind, size_t size, cl_context context, void (*destroy)(void *));
bool is_live(const void *handle, enum kind kind);
cl_int check(const void *handle, enum kind kind);
cl_int check_in(cl_context context, const void *handle, enum kind kind);
cl_int retain(void *handle, enum kind kind);
cl_int release(void *handle, enum kind kind);
void *hold(void *handle);
void drop(void *handle);
void *give(void *handle); /* turns a hold into the program's reference */
void *give_if_sent(void *handle, cl_int status);
void stop_using(void *handle);
void forget_objects(void);

/* platform.c */

struct limits {
    size_t work_items[3];
    uint64_t largest_buffer, local_memory, alignment, largest_index;
    cl_bitfield type;
};

extern struct limits limits;
extern const cl_device_id the_device;
extern const cl_platform_id the_platform;

cl_int get_platform_ids(cl_uint capacity, cl_platform_id *platforms, cl_uint *count_ret);
cl_int get_platform_info(cl_platform_id platform, cl_uint name, size_t capacity, void *value,
                         size_t *size_ret);
cl_int greet_master(void); /* unlocks */
struct bytes device_value(cl_uint name, cl_uint index);
uint64_t device_number(cl_uint name);
cl_int check_platform(cl_platform_id platform);
cl_int check_device(cl_device_id device);
cl_int check_devices(cl_uint count, const cl_device_id *devices);
cl_int check_device_type(cl_bitfield type);
void note_device_request(cl_bitfield type);

/* connection.c and reader.c. All that send or ask unlock. */

struct words {
    const uint64_t *start;
    size_t count;
};

struct message {
    enum message_kind kind;
    struct words words[3]; /* sent one after another */
    const void *payload;
    size_t bytes;
    const int *descriptor;
};

#define WORDS(...) \
    ((struct words){(const uint64_t[]){__VA_ARGS__}, COUNT(((const uint64_t[]){__VA_ARGS__}))})
#define SEND(message_kind, ...) \
    send_message(&(struct message){.kind = (message_kind), .words = {WORDS(__VA_ARGS__)}})

cl_int open_connection(void);
cl_int check_connection(void);
bool is_connection_lost(void);
cl_int send_message(const struct message *message);
/* Puts the request's id in words[0]. An answer ends with an extra NUL, and is the caller's. */
cl_int ask(struct message message, struct bytes *answer_ret);
void take_reply(uint64_t id, cl_int status, struct bytes payload);
void release_on_master(uint64_t id);
void send_releases(void);
void break_connection(void);
void end_connection(void);
void *read_messages(void *descriptor);

/* boxes.c: bytes in rows and slices. */

#define BOX_WORDS(box) \
    (box).offset, (box).width, (box).height, (box).depth, (box).row_pitch, (box).slice_pitch

struct box run_box(size_t offset, size_t size);
cl_int place_box(struct box *box, const char *whose, const size_t *origin, const size_t *region,
                 size_t row_pitch, size_t slice_pitch);
cl_int make_box(struct box *box, const char *whose, const size_t *origin, const size_t *region,
                size_t row_pitch, size_t slice_pitch);
size_t box_bytes(struct box box);
size_t box_end(struct box box);
bool boxes_overlap(struct box first, struct box second);

void pack(char *packed, struct host_memory host);         /* unlocks */
void unpack(struct host_memory host, const char *packed); /* unlocks */
bool holds(struct host_memory host, const char *packed);  /* unlocks */

/* segments.c: memory shared with the master. */

struct segment {
    struct segment *next;
    uint64_t id;
    char *start;
    size_t capacity, touched, size;
};

void await_segment_room(size_t size);      /* unlocks */
struct segment *take_segment(size_t size); /* unlocks */
void return_segment(struct segment *segment);
void forget_segments(void);

/* events.c and commands.c */

/* What an enqueue call gathers for `submit`. */
struct command {
    cl_command_queue queue;
    cl_uint type, wait_count;
    const cl_event *waits;
    cl_event *event_ret;
    bool is_blocking, may_print;
    cl_mem *buffers;
    size_t buffer_count;
    enum host_access access;
    struct host_memory host;
    struct segment *segment; /* which `submit` takes over */
};

/* From the parameters that every enqueue call has, with room for a copy's two buffers. */
#define COMMAND(command_type)                                                          \
    {.queue = queue, .type = (command_type), .wait_count = wait_count, .waits = waits, \
     .event_ret = event_ret, .buffers = (cl_mem[2]){NULL, NULL}}

cl_event new_event(cl_context context, cl_uint type, size_t buffer_count, bool waits_for_program);
cl_event unfinished_event(uint64_t id);
void advance_event(cl_event event, cl_int status);
void await_event(cl_event event); /* unlocks */
cl_int check_events(cl_uint count, const cl_event *events);
void end_all_events(cl_int status);
bool has_unset_user_events(void);
bool may_hold_commands(void);
void forget_events(void);

cl_int check_command(const struct command *command);
cl_int submit(struct command *command, enum message_kind kind, struct words words,
              const void *payload, size_t bytes); /* unlocks */
cl_int submit_nothing(struct command *command);   /* unlocks */
void end_command(cl_event event);
bool must_write_late(struct host_memory host);
bool is_end_observable(cl_command_queue queue);
void note_user_error(void);
void forget_commands(void);

/* buffers.c, mappings.c and transfers.c. Those that submit or send unlock. */

#define HOST_CANNOT_READ (CL_MEM_HOST_WRITE_ONLY | CL_MEM_HOST_NO_ACCESS)
#define HOST_CANNOT_WRITE (CL_MEM_HOST_READ_ONLY | CL_MEM_HOST_NO_ACCESS)

cl_mem root_of(cl_mem buffer);
cl_int check_memory_flags(cl_bitfield flags);
cl_int check_memory_properties(const cl_ulong *properties);
cl_int check_host_pointer(cl_bitfield flags, const void *host);
cl_int inherit_flags(cl_bitfield *flags, cl_bitfield parent);
cl_mem new_memory(cl_context context, cl_bitfield flags, cl_mem parent, size_t offset, size_t size,
                  void *host);
cl_mem give_filled(cl_mem memory, struct host_memory contents, cl_int status); /* unlocks */
cl_int check_buffer(cl_context context, cl_mem buffer); /* of any context, if that is NULL */
cl_int check_buffer_command(const struct command *command, cl_mem buffer);
cl_int check_range(cl_mem buffer, size_t offset, size_t size);
cl_int check_host_access(cl_mem buffer, cl_bitfield forbidding);
cl_int submit_read(struct command *command, cl_mem buffer, struct box box, struct host_memory host);
cl_int submit_write(struct command *command, cl_mem buffer, struct box box,
                    struct host_memory host);
cl_int submit_transfer(struct command *command, cl_mem buffer, struct box box, const void *pointer,
                       struct box host_box);
cl_int submit_copy(struct command *command, cl_mem source, struct box from, cl_mem target,
                   struct box to);
cl_int submit_fill(struct command *command, cl_mem buffer, struct box box, const void *pattern,
                   size_t pattern_size);
void send_late_bytes(cl_event event);
void warn_if_mapped(cl_mem buffer);

/* images.c, image_transfers.c and formats.c */

#define LARGEST_PIXEL 16

const char *image_type_name(cl_uint kind);
bool has_slices(const struct image *image);
cl_int check_image_support(void);
cl_int check_image(cl_context context, cl_mem image); /* of any context, if that is NULL */
cl_int check_image_command(const struct command *command, cl_mem image);
cl_int image_box(struct box *box, struct box *mapped, cl_mem memory, const size_t *origin,
                 const size_t *region);
size_t pixel_bytes(cl_image_format format);
bool is_same_format(cl_image_format first, cl_image_format second);
cl_int check_format(const cl_image_format *format);
cl_int check_format_support(const struct image *image, cl_bitfield flags);
void color_to_pixel(char pixel[LARGEST_PIXEL], cl_image_format format, const void *color);

/* programs.c and arguments.c */

/* How a reason names an argument: a piece of its format, and the values for that. */
#define ARGUMENT "argument %u (%s) of %s"
#define NAMES(kernel, index) \
    index, (kernel)->signature->parameters[index].name, (kernel)->signature->name

cl_int ask_program_info(cl_program program, cl_uint name, struct bytes *value); /* unlocks */
cl_int check_argument_index(cl_kernel kernel, cl_uint index);
cl_int set_argument(struct argument *argument, struct argument given);
uint64_t local_bytes(cl_kernel kernel);

/* unsupported.c and graphics.c */

cl_int refuse(const void *handle, enum kind kind, cl_int status, const char *reason);
cl_int no_direct3d(void);
cl_mem no_direct3d_object(void);

#pragma GCC visibility pop

#endif
