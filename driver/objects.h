/* What OpenCL's handles point to. */
#ifndef CLSPAN_OBJECTS_H
#define CLSPAN_OBJECTS_H

#include <stdbool.h>

#include "protocol.h"
#include "types.h"

typedef void any_function(void);

struct bytes {
    char *start;
    size_t size;
};

/* Bytes in rows and slices. */
struct box {
    size_t offset, width, height, depth, row_pitch, slice_pitch;
};

/* The program's side of a transfer. */
struct host_memory {
    char *base;
    struct box box;
};

enum kind { CONTEXT = 1, QUEUE, MEMORY, PROGRAM, KERNEL, EVENT, SAMPLER };

struct object {
    any_function *const *dispatch; /* first, where the loader looks */
    enum kind kind;
    uint64_t id;
    cl_context context;
    cl_uint retained;    /* the program's references */
    size_t holders;      /* those and the driver's; the handle is valid while there are any */
    size_t users;        /* unfinished commands, which keep the memory but not the handle */
    bool is_on_master;   /* so it needs a RELEASE */
    void (*destroy)(void *object);
};

struct _cl_context {
    struct object object;
    cl_context_properties properties[5];
    size_t property_count;
    context_notify *notify;
    void *notify_data;
    struct callback *destructors;
};

struct _cl_command_queue {
    struct object object;
    cl_bitfield properties;
    cl_ulong listed[3]; /* the properties as they were given, if as a list */
    size_t listed_count;
    cl_event newest;    /* of its unfinished commands */
    size_t visible;     /* how many of those gave the program an event */
    size_t printing;    /* and how many may print */
    bool has_failed;    /* since the last clFinish */
};

struct _cl_image_format {
    cl_uint order, type;
};

struct _cl_image_desc {
    cl_uint kind;
    size_t width, height, depth, layers, row_pitch, slice_pitch;
    cl_uint mip_levels, samples;
    cl_mem buffer;
};

struct image {
    cl_uint kind; /* a CL_MEM_OBJECT_IMAGE*, or 0 in a buffer */
    cl_image_format format;
    size_t pixel_bytes;
    size_t sides[3];               /* columns, rows, and slices or layers; 1 if it has none */
    size_t row_pitch, slice_pitch; /* in the host's memory. On the nodes, pixels are packed. */
};

/* A buffer or an image. */
struct _cl_mem {
    struct object object;
    cl_bitfield flags;
    struct image image;
    cl_mem parent;       /* the buffer whose bytes it shares */
    size_t offset, size; /* among the bytes of the root, which has no parent */
    char *host; /* the program's with CL_MEM_USE_HOST_PTR, or else ours, from the first map on */
    struct mapping {
        struct mapping *next;
        struct box box;
        struct host_memory host;
        bool is_written;
    } *mappings;
    cl_uint map_count;
    bool has_property_list;
    struct callback *destructors;
};

struct _cl_sampler {
    struct object object;
    cl_bool is_normalized;
    cl_uint addressing, filter;
    cl_ulong listed[7]; /* the properties as they were given, if as a list */
    size_t listed_count;
};

/* What the master says of a kernel. Its program keeps it until the next build. */
struct signature {
    struct signature *next;
    struct bytes table;
    const char *name;
    uint64_t number, largest_group, local_bytes;
    size_t required_group[3];
    bool may_print;
    cl_uint count;
    struct parameter {
        uint64_t kind, size, image_kind, access;
        const char *name;
    } parameters[];
};

struct _cl_program {
    struct object object;
    struct signature *signatures;
    size_t kernels;
    bool is_building;
};

struct _cl_kernel {
    struct object object;
    cl_program program;
    const struct signature *signature;
    struct argument {
        bool is_set;
        enum argument_kind kind;
        uint64_t word; /* a size, a buffer's or an image's id, or a sampler's settings */
        cl_mem buffer; /* or an image; not held, as OpenCL says, so it may be gone */
        void *value;
    } arguments[];
};

enum host_access { NO_ACCESS, FILLS_HOST, LATE_WRITE };

struct links {
    cl_event older, newer;
};

struct _cl_event {
    struct object object;
    cl_command_queue queue; /* NULL for a user event, and for a new buffer's contents */
    cl_uint type;
    const char *call_name;
    cl_int status;
    cl_ulong times[4]; /* queued, submitted, started, ended */
    bool is_profiled, is_visible, is_awaited, is_watched, has_status, may_be_held, may_print;
    struct callback *callbacks;
    struct links in_queue, in_accesses;
    enum host_access access;
    struct host_memory host;
    struct segment *segment;
    size_t buffer_count;
    cl_mem buffers[];
};

#endif
