/* The messages between a program and its master, over a Unix stream socket.
 *
 * Both ends are on one machine and come from one installation, so numbers are in native byte
 * order. master/opencl/protocol.py is the other half.
 *
 * A message is a header, then `words` 64-bit numbers, then `bytes` bytes of payload. The comment
 * on each kind lists its words, and after a semicolon its payload. A status is a signed number.
 *
 * The program names its queues, buffers, images, segments, programs, events and requests, with ids
 * from one counter that starts at 1. It has checked every argument that it can before it sends one.
 */
#ifndef CLSPAN_PROTOCOL_H
#define CLSPAN_PROTOCOL_H

#include <stdint.h>

#define PROTOCOL_VERSION 2
#define SOCKET_VARIABLE "CLSPAN_DRIVER_SOCKET"
/* A transfer of more bytes than this goes through a segment of shared memory, if it can. */
#define MAX_INLINE_BYTES 65536

#define SAMPLER_WORD(is_normalized, addressing, filter) \
    ((uint64_t)(is_normalized) << 32 | (addressing) << 16 | (filter))

struct header {
    uint32_t kind, words;
    uint64_t bytes;
};

enum message_kind {
    /* Requests. The first word is the request's id, which its REPLY repeats. */
    MSG_HELLO = 1,       /* request, version. Answer: a table of platform and device info. */
    MSG_BINARY = 2,      /* request, new program; a binary */
    MSG_BUILD = 3,       /* request, program; the working directory, and unless they are NULL, NUL
                            and the options */
    MSG_COMPILE = 4,     /* request, program, each header's program; the working directory, NUL,
                            options, and for each header NUL and its name */
    MSG_LINK = 5,        /* request, new program, each input program; options. The new program
                            exists if the status is 0 or CL_LINK_PROGRAM_FAILURE. */
    MSG_PROGRAM_INFO = 6, /* request, program, a CL_PROGRAM_* name, those of build info too.
                             Answer: the value. For CL_PROGRAM_BINARIES, the binary itself. */
    MSG_KERNEL = 7,      /* request, program; a kernel's name. Answer: a table, which holds until
                            the program is built again. */

    /* Objects. These have no answer. */
    MSG_IMAGE = 9,       /* new image, the buffer whose first bytes it shares or 0, its kind,
                            channel order, channel type, bytes in a pixel, columns, rows, and
                            slices or layers. Commands take it as a buffer of packed pixels. */
    MSG_SOURCE = 10,     /* new program; its source */
    MSG_QUEUE = 11,      /* new queue, whether it is out of order */
    MSG_BUFFER = 12,     /* new buffer, size */
    MSG_SUB_BUFFER = 13, /* new buffer, parent, offset, size */
    MSG_SEGMENT = 14,    /* new segment, size. Its descriptor comes along, as SCM_RIGHTS. */
    MSG_RELEASE = 15,    /* any object. Commands that use it go on. The master forgets an event
                            that succeeds by itself, so only failed and user events are released. */
    MSG_USER_EVENT = 16, /* new event */
    MSG_SET_STATUS = 17, /* user event, status. No DONE follows. */
    MSG_WATCH = 18,      /* event. Asks for a STATUS now and at each change, unless it is DONE. */
    MSG_BYTES = 19,      /* event, segment; the bytes if the segment is 0. Answers FETCH. */

    /* Commands. The words start with a new event and a queue, and end with the events to wait for.
     * Each gets one DONE, after the DONE of every command that it waits for or follows.
     *
     * A box is six words: offset, width, height, depth, row pitch and slice pitch, all in bytes or
     * rows. Its bytes travel packed, from the start of the segment, or as payload if that is 0.
     */
    MSG_WRITE = 20,  /* buffer, box, segment, whether it is late; bytes. A late write has no bytes
                        yet, and gets a FETCH when all that it follows has ended. Queue 0 stands for
                        none, and serves for a new buffer's contents. */
    MSG_READ = 21,   /* buffer, box, segment */
    MSG_COPY = 22,   /* source, box, target, box */
    MSG_FILL = 23,   /* buffer, box; the pattern */
    MSG_MARKER = 24, /* whether it follows all of the queue's commands, whether it is a barrier.
                        It also stands for any command that has nothing to do. */
    MSG_LAUNCH = 25, /* program, kernel's number, dimensions, 3 offsets, 3 global sizes, 3 local
                        sizes or zeros, then two words for each argument: its kind, and a buffer
                        (0 for NULL), an image, a SAMPLER_WORD or a size; the bytes of all ARG_VALUE
                        arguments, joined */

    /* From the master. With a negative status, the payload is the reason, in UTF-8. */
    MSG_REPLY = 30,  /* request, status; the answer */
    MSG_STATUS = 31, /* event, CL_QUEUED or CL_SUBMITTED or CL_RUNNING */
    MSG_FETCH = 32,  /* event */
    MSG_DONE = 33,   /* event, status, and when it was submitted, started and ended, in nanoseconds
                        of CLOCK_MONOTONIC; the bytes of a read, or what a kernel printed */
};

/* A table is a run of entries. Each is followed by its value, padded to a multiple of 8 bytes. */
struct entry {
    uint32_t name;  /* a CL_* name of an info query, or one of those below */
    uint32_t index; /* the argument or the kind of image that it describes, or 0 */
    uint64_t size;
};

/* What a kernel's table holds besides its info, work-group info and argument info. Each is a
 * uint64_t. An argument with no CL_KERNEL_ARG_* entries has no info available. */
enum private_name {
    KERNEL_NUMBER = 1,
    KERNEL_LARGEST_GROUP = 2, /* that some node runs; may exceed CL_KERNEL_WORK_GROUP_SIZE */
    ARGUMENT_KIND = 3,
    ARGUMENT_SIZE = 4, /* of a value, or 0 if any size will do */
    KERNEL_MAY_PRINT = 5,
    ARGUMENT_IMAGE = 6,  /* the kind of image that it takes, or 0 if that is not known */
    ARGUMENT_ACCESS = 7, /* to an image: a CL_KERNEL_ARG_ACCESS_*, or 0 */

    /* These are in the device's table. */
    DEVICE_TYPE_IS_SET = 8, /* by the user */
    READABLE_FORMATS = 9,   /* a list of cl_image_format, whose index is a kind of image */
    WRITABLE_FORMATS = 10,
};

enum argument_kind {
    ARG_VALUE = 0,
    ARG_BUFFER = 1,
    ARG_LOCAL = 2,
    ARG_IMAGE = 3,
    ARG_SAMPLER = 4,
    ARG_UNKNOWN = 5, /* nothing describes it, so what clSetKernelArg is given decides */
};

#endif
