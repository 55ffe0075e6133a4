/* Buffers and sub-buffers, and what images have in common with them. Their bytes are on the nodes;
 * see transfers.c and mappings.c. */
#include "driver.h"

#define KERNEL_ACCESS (CL_MEM_READ_WRITE | CL_MEM_WRITE_ONLY | CL_MEM_READ_ONLY)
#define HOST_ACCESS (HOST_CANNOT_READ | HOST_CANNOT_WRITE)
#define HOST_POINTER (CL_MEM_USE_HOST_PTR | CL_MEM_ALLOC_HOST_PTR | CL_MEM_COPY_HOST_PTR)

static void destroy_memory(void *object)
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

cl_int check_memory_properties(const cl_ulong *properties)
{
    if (properties && *properties)
        return fail(CL_INVALID_PROPERTY, "property %#lx is not supported", *properties);
    return CL_SUCCESS;
}

cl_int check_host_pointer(cl_bitfield flags, const void *host)
{
    if (!host != !(flags & (CL_MEM_USE_HOST_PTR | CL_MEM_COPY_HOST_PTR)))
        return fail(CL_INVALID_HOST_PTR,
                    "host_ptr is %s CL_MEM_USE_HOST_PTR or CL_MEM_COPY_HOST_PTR",
                    host ? "given without" : "NULL, despite");
    return CL_SUCCESS;
}

/* With a parent, it shares that buffer's bytes from `offset` on. The caller holds it. */
cl_mem new_memory(cl_context context, cl_bitfield flags, cl_mem parent, size_t offset, size_t size,
                  void *host)
{
    cl_mem memory = new_object(MEMORY, sizeof *memory, context, destroy_memory);
    if (!memory)
        return NULL;
    memory->flags = flags || parent ? flags : CL_MEM_READ_WRITE;
    memory->size = size;
    if (parent) {
        memory->parent = hold(parent);
        memory->offset = parent->offset + offset;
    } else if (flags & CL_MEM_USE_HOST_PTR) {
        memory->host = host;
    }
    return memory;
}

/* Ends the making of a buffer or an image, as `give_if_sent` does, and sends any contents. */
cl_mem give_filled(cl_mem memory, struct host_memory contents, cl_int status)
{
    memory->object.is_on_master = !status;
    if (!status && contents.base)
        status = submit_write(&(struct command){.type = CL_COMMAND_WRITE_BUFFER}, memory,
                              run_box(0, memory->size), contents);
    return give_if_sent(memory, status);
}

static cl_mem create_buffer(cl_context context, cl_bitfield flags, size_t size, void *host)
{
    if (check_memory_flags(flags))
        return NULL;
    if (!size || size > limits.largest_buffer)
        return FAIL_NULL(CL_INVALID_BUFFER_SIZE, "a buffer has from 1 to %lu bytes, not %zu",
                         limits.largest_buffer, size);
    if (check_host_pointer(flags, host))
        return NULL;
    cl_mem buffer = new_memory(context, flags, NULL, 0, size, host);
    if (!buffer)
        return NULL;
    return give_filled(buffer, (struct host_memory){host, run_box(0, size)},
                       SEND(MSG_BUFFER, buffer->object.id, size));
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
    if (check(context, CONTEXT) || check_memory_properties(properties))
        return NULL;
    cl_mem buffer = create_buffer(context, flags, size, host);
    if (buffer)
        buffer->has_property_list = properties;
    return buffer;
}

/* What shares a buffer's bytes may allow less, but not more. It inherits what it leaves open. */
cl_int inherit_flags(cl_bitfield *flags, cl_bitfield parent)
{
    cl_bitfield kernel = *flags & KERNEL_ACCESS, host = *flags & HOST_ACCESS;
    if (check_memory_flags(*flags))
        return CL_INVALID_VALUE;
    if (*flags & HOST_POINTER)
        return fail(CL_INVALID_VALUE, "it takes its CL_MEM_*_HOST_PTR from its parent buffer");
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
    if (check_buffer(NULL, parent))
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
    cl_mem buffer = new_memory(parent->object.context, flags, parent, offset, size, NULL);
    if (!buffer)
        return NULL;
    return give_if_sent(buffer,
                        SEND(MSG_SUB_BUFFER, buffer->object.id, parent->object.id, offset, size));
}

cl_int clRetainMemObject(cl_mem buffer)
{
    ENTER();
    return retain(buffer, MEMORY);
}

cl_int clReleaseMemObject(cl_mem buffer)
{
    ENTER();
    return release(buffer, MEMORY);
}

cl_mem root_of(cl_mem buffer)
{
    return buffer->parent ? root_of(buffer->parent) : buffer;
}

cl_int clGetMemObjectInfo(cl_mem buffer, cl_uint name, size_t capacity, void *value,
                          size_t *size_ret)
{
    ENTER();
    struct query query = {capacity, value, size_ret};
    if (check(buffer, MEMORY))
        return call.status;
    cl_uint kind = buffer->image.kind;
    switch (name) {
    case CL_MEM_TYPE:
        return ANSWER(query, cl_uint, kind ? kind : CL_MEM_OBJECT_BUFFER);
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
        return ANSWER(query, size_t, kind ? 0 : buffer->offset);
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
    if (check(buffer, MEMORY))
        return call.status;
    return add_callback(&buffer->destructors, ON_BUFFER_END, (any_function *)notify, buffer, data);
}

cl_int check_buffer(cl_context context, cl_mem buffer)
{
    if (context ? check_in(context, buffer, MEMORY) : check(buffer, MEMORY))
        return current_call->status;
    if (buffer->image.kind)
        return fail(CL_INVALID_MEM_OBJECT, "an image is given in place of a buffer");
    return CL_SUCCESS;
}

cl_int check_buffer_command(const struct command *command, cl_mem buffer)
{
    if (check_command(command))
        return current_call->status;
    return check_buffer(command->queue->object.context, buffer);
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
    return fail(CL_INVALID_OPERATION, "the %s was made with CL_MEM_HOST_%s",
                buffer->image.kind ? "image" : "buffer",
                flag == CL_MEM_HOST_NO_ACCESS   ? "NO_ACCESS"
                : flag == CL_MEM_HOST_READ_ONLY ? "READ_ONLY"
                                                : "WRITE_ONLY");
}
