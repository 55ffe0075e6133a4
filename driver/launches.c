/* Checks a launch against the kernel's and the device's limits, and sends it with its arguments. */
#include "driver.h"

/* The words of LAUNCH that come before its arguments. */
struct launch {
    uint64_t program, number, dimensions, offset[3], global[3], local[3];
};

static cl_int set_range(struct launch *launch, cl_uint dimensions, const size_t *offset,
                        const size_t *global)
{
    if (dimensions < 1 || dimensions > 3)
        return fail(CL_INVALID_WORK_DIMENSION, "a launch has 1 to 3 dimensions, not %u",
                    dimensions);
    if (!global)
        return fail(CL_INVALID_GLOBAL_WORK_SIZE, "the global size is NULL");
    launch->dimensions = dimensions;
    for (cl_uint axis = 0; axis < 3; axis++) {
        uint64_t size = launch->global[axis] = axis < dimensions ? global[axis] : 1;
        uint64_t start = launch->offset[axis] = axis < dimensions && offset ? offset[axis] : 0;
        if (size > limits.largest_index)
            return fail(CL_INVALID_GLOBAL_WORK_SIZE, "the global size %lu is over the device's %lu",
                        size, limits.largest_index);
        if (start > limits.largest_index - size)
            return fail(CL_INVALID_GLOBAL_OFFSET,
                        "%lu work-items from offset %lu pass the device's largest index, %lu", size,
                        start, limits.largest_index);
    }
    return CL_SUCCESS;
}

static cl_int set_group(struct launch *launch, const struct signature *signature,
                        const size_t *given)
{
    const size_t *required = signature->required_group;
    uint64_t *local = launch->local, items = 1;
    if (!given && !required[0])
        return CL_SUCCESS;
    for (size_t axis = 0; axis < 3; axis++) {
        /* OpenCL 1.2 wants a required size to be given too; later versions do not. */
        local[axis] = axis < launch->dimensions ? (given ? given : required)[axis] : 1;
        if (__builtin_mul_overflow(items, local[axis], &items))
            items = UINT64_MAX;
    }
    for (size_t axis = 0; axis < 3; axis++)
        if (required[0] && local[axis] != required[axis])
            return fail(CL_INVALID_WORK_GROUP_SIZE,
                        "%s requires work-groups of %zu x %zu x %zu, not %lu x %lu x %lu",
                        signature->name, required[0], required[1], required[2], local[0], local[1],
                        local[2]);
    if (!items || items > signature->largest_group)
        return fail(CL_INVALID_WORK_GROUP_SIZE,
                    "a work-group of %s has from 1 to %lu work-items, not %lu x %lu x %lu",
                    signature->name, signature->largest_group, local[0], local[1], local[2]);
    for (size_t axis = 0; axis < 3; axis++) {
        if (local[axis] > limits.work_items[axis])
            return fail(CL_INVALID_WORK_ITEM_SIZE,
                        "the local size %lu is over the device's %zu in dimension %zu", local[axis],
                        limits.work_items[axis], axis);
        if (launch->global[axis] % local[axis])
            return fail(CL_INVALID_WORK_GROUP_SIZE,
                        "the global size %lu of %s is no multiple of its local size %lu",
                        launch->global[axis], signature->name, local[axis]);
    }
    return CL_SUCCESS;
}

static cl_int check_arguments(cl_kernel kernel, size_t *value_bytes)
{
    for (cl_uint index = 0; index < kernel->signature->count; index++) {
        const struct argument *argument = &kernel->arguments[index];
        cl_mem buffer = argument->buffer;
        if (!argument->is_set)
            return fail(CL_INVALID_KERNEL_ARGS, ARGUMENT " has not been set", NAMES(kernel, index));
        /* By its id too, since a newer buffer may have the same address. */
        if (buffer && (!is_live(buffer, MEMORY) || buffer->object.id != argument->word))
            return fail(CL_INVALID_KERNEL_ARGS, ARGUMENT " is %s that has been released",
                        NAMES(kernel, index),
                        argument->kind == ARG_IMAGE ? "an image" : "a buffer");
        if (argument->value)
            *value_bytes += argument->word;
    }
    if (local_bytes(kernel) > limits.local_memory)
        return fail(CL_OUT_OF_RESOURCES, "%s needs %lu bytes of local memory; the device has %lu",
                    kernel->signature->name, local_bytes(kernel), limits.local_memory);
    return CL_SUCCESS;
}

static cl_int send_launch(struct command *command, cl_kernel kernel, const struct launch *launch,
                          size_t value_bytes)
{
    /* One block holds the words, then the buffers, then the values. */
    size_t count = kernel->signature->count, first = sizeof *launch / sizeof(uint64_t);
    size_t word_count = first + 2 * count;
    uint64_t *words = allocate(word_count * sizeof *words + count * sizeof(cl_mem) + value_bytes);
    if (!words)
        return CL_OUT_OF_HOST_MEMORY;
    command->buffers = (void *)(words + word_count);
    char *values = (char *)(command->buffers + count), *end = values;
    memcpy(words, launch, sizeof *launch);
    for (size_t index = 0; index < count; index++) {
        const struct argument *argument = &kernel->arguments[index];
        words[first + 2 * index] = argument->kind;
        words[first + 2 * index + 1] = argument->word;
        if (argument->buffer) {
            warn_if_mapped(argument->buffer);
            command->buffers[command->buffer_count++] = argument->buffer;
        }
        if (argument->value)
            end = mempcpy(end, argument->value, argument->word);
    }
    cl_int status =
        submit(command, MSG_LAUNCH, (struct words){words, word_count}, values, value_bytes);
    free(words);
    return status;
}

static cl_int launch_kernel(struct command *command, cl_kernel kernel, cl_uint dimensions,
                            const size_t *offset, const size_t *global, const size_t *local)
{
    struct launch launch = {0};
    size_t value_bytes = 0;
    if (check_command(command) || check_in(command->queue->object.context, kernel, KERNEL) ||
        set_range(&launch, dimensions, offset, global) || check_arguments(kernel, &value_bytes))
        return current_call->status;
    /* An error in OpenCL 1.2, but later versions and common drivers allow it. */
    if (!launch.global[0] || !launch.global[1] || !launch.global[2])
        return submit_nothing(command);
    if (set_group(&launch, kernel->signature, local))
        return current_call->status;
    command->may_print = kernel->signature->may_print;
    launch.program = kernel->program->object.id;
    launch.number = kernel->signature->number;
    return send_launch(command, kernel, &launch, value_bytes);
}

cl_int clEnqueueNDRangeKernel(cl_command_queue queue, cl_kernel kernel, cl_uint dimensions,
                              const size_t *offset, const size_t *global, const size_t *local,
                              cl_uint wait_count, const cl_event *waits, cl_event *event_ret)
{
    ENTER();
    struct command command = COMMAND(CL_COMMAND_NDRANGE_KERNEL);
    return launch_kernel(&command, kernel, dimensions, offset, global, local);
}

cl_int clEnqueueTask(cl_command_queue queue, cl_kernel kernel, cl_uint wait_count,
                     const cl_event *waits, cl_event *event_ret)
{
    ENTER();
    struct command command = COMMAND(CL_COMMAND_TASK);
    const size_t one = 1;
    return launch_kernel(&command, kernel, 1, NULL, &one, &one);
}
