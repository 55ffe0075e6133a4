/* Checks a kernel's arguments against its parameters, and keeps them for its launches. */
#include "driver.h"

cl_int check_argument_index(cl_kernel kernel, cl_uint index)
{
    const struct signature *signature = kernel->signature;
    if (index >= signature->count)
        return fail(CL_INVALID_ARG_INDEX, "%s has %u arguments, so none has the index %u",
                    signature->name, signature->count, index);
    return CL_SUCCESS;
}

/* Takes a copy of the given value's bytes. */
cl_int set_argument(struct argument *argument, struct argument given)
{
    void *copy = NULL;
    if (given.value) {
        if (!(copy = realloc(argument->value, given.word)))
            return out_of_memory();
        memcpy(copy, given.value, given.word);
    } else {
        free(argument->value);
    }
    *argument = given;
    argument->value = copy;
    return CL_SUCCESS;
}

/* The local memory that a work-group takes, with that of the arguments set so far. */
uint64_t local_bytes(cl_kernel kernel)
{
    uint64_t total = kernel->signature->local_bytes;
    for (cl_uint index = 0; index < kernel->signature->count; index++) {
        const struct argument *argument = &kernel->arguments[index];
        if (argument->kind == ARG_LOCAL && __builtin_add_overflow(total, argument->word, &total))
            return UINT64_MAX;
    }
    return total;
}

static cl_mem handle_in(const void *value, size_t size)
{
    cl_mem handle = NULL;
    if (value && size == sizeof handle)
        memcpy(&handle, value, sizeof handle);
    return handle;
}

/* For a parameter that no node could describe. */
static enum argument_kind guess_kind(const void *value, size_t size)
{
    if (!value)
        return ARG_LOCAL;
    return is_live(handle_in(value, size), BUFFER) ? ARG_BUFFER : ARG_VALUE;
}

cl_int clSetKernelArg(cl_kernel kernel, cl_uint index, size_t size, const void *value)
{
    ENTER();
    if (check(kernel, KERNEL) || check_argument_index(kernel, index))
        return call.status;
    const struct parameter *parameter = &kernel->signature->parameters[index];
    struct argument given = {.is_set = true, .word = size};
    given.kind = parameter->kind == ARG_UNKNOWN ? guess_kind(value, size)
                                                : (enum argument_kind)parameter->kind;
    if (given.kind == ARG_VALUE && !value)
        return fail(CL_INVALID_ARG_VALUE, ARGUMENT " takes a value, not NULL",
                    NAMES(kernel, index));
    if (given.kind == ARG_LOCAL && value)
        return fail(CL_INVALID_ARG_VALUE, ARGUMENT " is __local, and takes only a size and NULL",
                    NAMES(kernel, index));
    bool is_handle = given.kind != ARG_VALUE && given.kind != ARG_LOCAL;
    size_t wanted = is_handle ? sizeof(cl_mem) : parameter->size;
    if (wanted && size != wanted)
        return fail(CL_INVALID_ARG_SIZE, ARGUMENT " takes %zu bytes, not %zu", NAMES(kernel, index),
                    wanted, size);
    if (!size)
        return fail(CL_INVALID_ARG_SIZE, ARGUMENT " cannot have 0 bytes", NAMES(kernel, index));
    if (given.kind == ARG_IMAGE || given.kind == ARG_SAMPLER)
        return fail(given.kind == ARG_IMAGE ? CL_INVALID_MEM_OBJECT : CL_INVALID_SAMPLER,
                    ARGUMENT " is an image or a sampler, and the device has neither",
                    NAMES(kernel, index));
    if (given.kind == ARG_VALUE)
        given.value = (void *)(uintptr_t)value;
    if (given.kind == ARG_BUFFER) {
        cl_mem buffer = given.buffer = handle_in(value, size);
        if (buffer && (!is_live(buffer, BUFFER) || buffer->object.context != call.context))
            return fail(CL_INVALID_MEM_OBJECT,
                        ARGUMENT " takes a buffer of the kernel's context that is not released",
                        NAMES(kernel, index));
        given.word = buffer ? buffer->object.id : 0;
    }
    return set_argument(&kernel->arguments[index], given);
}
