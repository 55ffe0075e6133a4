/* Buffers and sub-buffers. Their bytes are on the nodes; see transfers.c and mappings.c. */
#include "driver.h"

#define KERNEL_ACCESS (CL_MEM_READ_WRITE | CL_MEM_WRITE_ONLY | CL_MEM_READ_ONLY)
#define HOST_ACCESS (HOST_CANNOT_READ | HOST_CANNOT_WRITE)
#define HOST_POINTER (CL_MEM_USE_HOST_PTR | CL_MEM_ALLOC_HOST_PTR | CL_MEM_COPY_HOST_PTR)

static void destroy_buffer(void *object)
{
    cl_mem buffer = object;
    while (buffer->mappings) {
        struct mapping *mapping = buffer->mappings;
        buffer->mappings = mapping->next;
        free(mapping);
    }
    schedule_all(buffer->destructors);
    if (buffer->parent)
        drop(buffer->parent);
    else if (!(buffer->flags & CL_MEM_USE_HOST_PTR))
        free(buffer->host);
}

static bool has_several(cl_bitfield flags)
{
    return flags & (flags - 1);
}

cl_int check_memory_flags(cl_bitfield flags)
{
    if (flags & ~(cl_bitfield)(KERNEL_ACCESS | HOST_ACCESS | HOST_POINTER))
        return fail(CL_INVALID_VALUE, "some of the flags %#lx are unknown", flags);
    if (has_several(flags & KERNEL_ACCESS) || has_several(flags & HOST_ACCESS) ||
        (flags & CL_MEM_USE_HOST_PTR && has_several(flags & HOST_POINTER)))
        return fail(CL_INVALID_VALUE, "some of the flags %#lx exclude each other", flags);
    return CL_SUCCESS;
}

static cl_mem create_buffer(cl_context context, cl_bitfield flags, size_t size, void *host)
{
    if (check_memory_flags(flags))
        return NULL;
    if (!size || size > limits.largest_buffer)
        return FAIL_NULL(CL_INVALID_BUFFER_SIZE, "a buffer has from 1 to %lu bytes, not %zu",
                         limits.largest_buffer, size);
    if (!host != !(flags & (CL_MEM_USE_HOST_PTR | CL_MEM_COPY_HOST_PTR)))
        return FAIL_NULL(CL_INVALID_HOST_PTR,
                         "host_ptr is %s CL_MEM_USE_HOST_PTR or CL_MEM_COPY_HOST_PTR",
                         host ? "given without" : "NULL, despite");
    cl_mem buffer = new_object(BUFFER, sizeof *buffer, context, destroy_buffer);
    if (!buffer)
        return NULL;
    buffer->flags = flags ? flags : CL_MEM_READ_WRITE;
    buffer->size = size;
    if (flags & CL_MEM_USE_HOST_PTR)
        buffer->host = host;
    cl_int status = SEND(MSG_BUFFER, buffer->object.id, size);
    buffer->object.is_on_master = !status;
    if (!status && host)
        status = submit_write(&(struct command){.type = CL_COMMAND_WRITE_BUFFER}, buffer,
                              run_box(0, size), (struct host_memory){host, run_box(0, size)});
    return give_if_sent(buffer, status);
}

cl_mem clCreateBuffer(cl_context context, cl_bitfield flags, size_t size, void *host,
                      cl_int *error_ret)
{
    ENTER_CREATE(error_ret);
    return check(context, CONTEXT) ? NULL : create_buffer(context, flags, size, host);
}

cl_mem clCreateBufferWithProperties(cl_context context, const cl_ulong *properties,
                                    cl_bitfield flags, size_t size, void *host, cl_int *error_ret)
{
    ENTER_CREATE(error_ret);
    if (check(context, CONTEXT))
        return NULL;
    if (properties && *properties)
        return FAIL_NULL(CL_INVALID_PROPERTY, "property %#lx is not supported", *properties);
    cl_mem buffer = create_buffer(context, flags, size, host);
    if (buffer)
        buffer->has_property_list = properties;
    return buffer;
}

/* A sub-buffer may allow less than its parent, but not more. It inherits what it leaves open. */
static cl_int inherit_flags(cl_bitfield *flags, cl_bitfield parent)
{
    cl_bitfield kernel = *flags & KERNEL_ACCESS, host = *flags & HOST_ACCESS;
    if (check_memory_flags(*flags))
        return CL_INVALID_VALUE;
    if (*flags & HOST_POINTER)
        return fail(CL_INVALID_VALUE, "a sub-buffer takes its CL_MEM_*_HOST_PTR from its parent");
    if ((kernel && parent & (CL_MEM_WRITE_ONLY | CL_MEM_READ_ONLY) && !(parent & kernel)) ||
        (host & ~(cl_bitfield)CL_MEM_HOST_NO_ACCESS && parent & HOST_ACCESS && !(parent & host)))
        return fail(CL_INVALID_VALUE, "the flags %#lx allow what the parent's, %#lx, forbid",
                    *flags, parent);
    *flags |= parent & (HOST_POINTER | (kernel ? 0 : KERNEL_ACCESS) | (host ? 0 : HOST_ACCESS));
    return CL_SUCCESS;
}

cl_mem clCreateSubBuffer(cl_mem parent, cl_bitfield flags, cl_uint type, const void *region,
                         cl_int *error_ret)
{
    ENTER_CREATE(error_ret);
    if (check(parent, BUFFER))
        return NULL;
    if (parent->parent)
        return FAIL_NULL(CL_INVALID_MEM_OBJECT, "a sub-buffer cannot have sub-buffers");
    if (inherit_flags(&flags, parent->flags))
        return NULL;
    if (type != CL_BUFFER_CREATE_TYPE_REGION || !region)
        return FAIL_NULL(CL_INVALID_VALUE, "it needs CL_BUFFER_CREATE_TYPE_REGION and a region");
    const size_t *numbers = region;
    size_t offset = numbers[0], size = numbers[1];
    if (!size)
        return FAIL_NULL(CL_INVALID_BUFFER_SIZE, "the region is empty");
    if (check_range(parent, offset, size))
        return NULL;
    if (limits.alignment && offset % limits.alignment)
        return FAIL_NULL(CL_MISALIGNED_SUB_BUFFER_OFFSET, "the origin %zu is no multiple of %lu",
                         offset, limits.alignment);
    cl_mem buffer = new_object(BUFFER, sizeof *buffer, parent->object.context, destroy_buffer);
    if (!buffer)
        return NULL;
    buffer->flags = flags;
    buffer->parent = hold(parent);
    buffer->offset = offset;
    buffer->size = size;
    return give_if_sent(buffer,
                        SEND(MSG_SUB_BUFFER, buffer->object.id, parent->object.id, offset, size));
}

cl_int clRetainMemObject(cl_mem buffer)
{
    ENTER();
    return retain(buffer, BUFFER);
}

cl_int clReleaseMemObject(cl_mem buffer)
{
    ENTER();
    return release(buffer, BUFFER);
}

cl_mem root_of(cl_mem buffer)
{
    return buffer->parent ? buffer->parent : buffer;
}

cl_int clGetMemObjectInfo(cl_mem buffer, cl_uint name, size_t capacity, void *value,
                          size_t *size_ret)
{
    ENTER();
    struct query query = {capacity, value, size_ret};
    if (check(buffer, BUFFER))
        return call.status;
    switch (name) {
    case CL_MEM_TYPE:
        return ANSWER(query, cl_uint, CL_MEM_OBJECT_BUFFER);
    case CL_MEM_FLAGS:
        return ANSWER(query, cl_bitfield, buffer->flags);
    case CL_MEM_SIZE:
        return ANSWER(query, size_t, buffer->size);
    case CL_MEM_HOST_PTR:
        if (!(buffer->flags & CL_MEM_USE_HOST_PTR))
            return ANSWER(query, void *, NULL);
        return ANSWER(query, void *, root_of(buffer)->host + buffer->offset);
    case CL_MEM_MAP_COUNT:
        return ANSWER(query, cl_uint, buffer->map_count);
    case CL_MEM_REFERENCE_COUNT:
        return ANSWER(query, cl_uint, buffer->object.retained);
    case CL_MEM_CONTEXT:
        return ANSWER(query, cl_context, buffer->object.context);
    case CL_MEM_ASSOCIATED_MEMOBJECT:
        return ANSWER(query, cl_mem, buffer->parent);
    case CL_MEM_OFFSET:
        return ANSWER(query, size_t, buffer->offset);
    case CL_MEM_USES_SVM_POINTER:
        return ANSWER(query, cl_bool, CL_FALSE);
    case CL_MEM_PROPERTIES:
        return answer(query, &(cl_ulong){0}, buffer->has_property_list ? sizeof(cl_ulong) : 0);
    default:
        return unknown_name();
    }
}

cl_int clSetMemObjectDestructorCallback(cl_mem buffer, buffer_destructor *notify, void *data)
{
    ENTER();
    if (check(buffer, BUFFER))
        return call.status;
    return add_callback(&buffer->destructors, ON_BUFFER_END, (any_function *)notify, buffer, data);
}

cl_int check_buffer_command(const struct command *command, cl_mem buffer)
{
    if (check_command(command) || check_in(command->queue->object.context, buffer, BUFFER))
        return current_call->status;
    return CL_SUCCESS;
}

cl_int check_range(cl_mem buffer, size_t offset, size_t size)
{
    if (offset > buffer->size || size > buffer->size - offset)
        return fail(CL_INVALID_VALUE, "%zu bytes at offset %zu do not fit in a buffer of %zu", size,
                    offset, buffer->size);
    return CL_SUCCESS;
}

cl_int check_host_access(cl_mem buffer, cl_bitfield forbidding)
{
    cl_bitfield flag = buffer->flags & forbidding;
    if (!flag)
        return CL_SUCCESS;
    return fail(CL_INVALID_OPERATION, "the buffer was made with CL_MEM_HOST_%s",
                flag == CL_MEM_HOST_NO_ACCESS   ? "NO_ACCESS"
                : flag == CL_MEM_HOST_READ_ONLY ? "READ_ONLY"
                                                : "WRITE_ONLY");
}
