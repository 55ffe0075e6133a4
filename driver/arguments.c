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

static void *handle_in(const void *value, size_t size)
{
    void *handle = NULL;
    if (value && size == sizeof handle)
        memcpy(&handle, value, sizeof handle);
    return handle;
}

/* For a parameter that no node could describe. */
static enum argument_kind guess_kind(const void *value, size_t size)
{
    if (!value)
        return ARG_LOCAL;
    void *handle = handle_in(value, size);
    if (is_live(handle, MEMORY))
        return ((cl_mem)handle)->image.kind ? ARG_IMAGE : ARG_BUFFER;
    return is_live(handle, SAMPLER) ? ARG_SAMPLER : ARG_VALUE;
}

static bool suits(cl_kernel kernel, const void *handle, enum kind kind)
{
    return is_live(handle, kind) &&
           ((const struct object *)handle)->context == kernel->object.context;
}

static cl_int check_image_argument(cl_kernel kernel, cl_uint index, cl_mem image)
{
    const struct parameter *parameter = &kernel->signature->parameters[index];
    if (!suits(kernel, image, MEMORY) || !image->image.kind)
        return fail(CL_INVALID_MEM_OBJECT,
                    ARGUMENT " takes an image of the kernel's context that is not released",
                    NAMES(kernel, index));
    if (parameter->image_kind && parameter->image_kind != image->image.kind)
        return fail(CL_INVALID_ARG_VALUE, ARGUMENT " takes an %s, not an %s", NAMES(kernel, index),
                    image_type_name((cl_uint)parameter->image_kind),
                    image_type_name(image->image.kind));
    uint64_t access = parameter->access;
    if (access && access != CL_KERNEL_ARG_ACCESS_WRITE_ONLY && image->flags & CL_MEM_WRITE_ONLY)
        return fail(CL_INVALID_ARG_VALUE, ARGUMENT " is read, but the image is CL_MEM_WRITE_ONLY",
                    NAMES(kernel, index));
    if (access && access != CL_KERNEL_ARG_ACCESS_READ_ONLY && image->flags & CL_MEM_READ_ONLY)
        return fail(CL_INVALID_ARG_VALUE, ARGUMENT " is written, but the image is CL_MEM_READ_ONLY",
                    NAMES(kernel, index));
    return CL_SUCCESS;
}

/* Completes an argument that is a buffer, an image or a sampler. */
static cl_int take_handle(struct argument *given, cl_kernel kernel, cl_uint index, void *handle)
{
    if (given->kind == ARG_SAMPLER) {
        cl_sampler sampler = handle;
        if (!suits(kernel, sampler, SAMPLER))
            return fail(CL_INVALID_SAMPLER,
                        ARGUMENT " takes a sampler of the kernel's context that is not released",
                        NAMES(kernel, index));
        given->word = SAMPLER_WORD(sampler->is_normalized, sampler->addressing, sampler->filter);
        return CL_SUCCESS;
    }
    cl_mem memory = given->buffer = handle;
    if (given->kind == ARG_IMAGE && check_image_argument(kernel, index, memory))
        return current_call->status;
    if (given->kind == ARG_BUFFER && memory &&
        (!suits(kernel, memory, MEMORY) || memory->image.kind))
        return fail(CL_INVALID_MEM_OBJECT,
                    ARGUMENT " takes a buffer of the kernel's context that is not released",
                    NAMES(kernel, index));
    given->word = memory ? memory->object.id : 0;
    return CL_SUCCESS;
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
    if (given.kind == ARG_VALUE)
        given.value = (void *)(uintptr_t)value;
    if (is_handle && take_handle(&given, kernel, index, handle_in(value, size)))
        return call.status;
    return set_argument(&kernel->arguments[index], given);
}
