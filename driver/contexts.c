/* Contexts. The master knows nothing of them: they only say which objects may be used together. */
#include "driver.h"

static void destroy_context(void *object)
{
    cl_context context = object;
    schedule_all(context->destructors);
}

static cl_int check_properties(const cl_context_properties *properties)
{
    for (size_t at = 0; properties && properties[at]; at += 2) {
        cl_context_properties name = properties[at], value = properties[at + 1];
        for (size_t before = 0; before < at; before += 2)
            if (properties[before] == name)
                return fail(CL_INVALID_PROPERTY, "property %#lx is given twice", (size_t)name);
        if (name == CL_CONTEXT_PLATFORM) {
            if (value != (cl_context_properties)the_platform)
                return fail(CL_INVALID_PLATFORM, "CL_CONTEXT_PLATFORM is not clspan's platform");
        } else if (name != CL_CONTEXT_INTEROP_USER_SYNC) {
            return fail(CL_INVALID_PROPERTY, "property %#lx is not supported%s", (size_t)name,
                        name == CL_GL_CONTEXT_KHR ? ": a cluster cannot share with OpenGL" : "");
        } else if (value != CL_TRUE && value != CL_FALSE) {
            return fail(CL_INVALID_PROPERTY, "CL_CONTEXT_INTEROP_USER_SYNC is not true or false");
        }
    }
    return CL_SUCCESS;
}

static cl_context new_context(const cl_context_properties *properties, context_notify *notify,
                              void *data)
{
    if (open_connection() || (notify && start_callback_thread()))
        return NULL;
    cl_context context = new_object(CONTEXT, sizeof *context, NULL, destroy_context);
    if (!context)
        return NULL;
    if (properties) { /* they fit, as there are two names and neither comes twice */
        while (properties[context->property_count])
            context->property_count += 2;
        memcpy(context->properties, properties, ++context->property_count * sizeof *properties);
    }
    context->notify = notify;
    context->notify_data = data;
    return give(context);
}

cl_context clCreateContext(const cl_context_properties *properties, cl_uint count,
                           const cl_device_id *devices, context_notify *notify, void *data,
                           cl_int *error_ret)
{
    ENTER_CREATE(error_ret);
    if (check_properties(properties) || check_user_data(notify, data) ||
        check_devices(count, devices))
        return NULL;
    if (!count)
        return FAIL_NULL(CL_INVALID_VALUE, "a context needs a device");
    return new_context(properties, notify, data);
}

cl_context clCreateContextFromType(const cl_context_properties *properties, cl_bitfield type,
                                   context_notify *notify, void *data, cl_int *error_ret)
{
    ENTER_CREATE(error_ret);
    if (check_properties(properties) || check_user_data(notify, data) || check_device_type(type))
        return NULL;
    note_device_request(type);
    return new_context(properties, notify, data);
}

cl_int clRetainContext(cl_context context)
{
    ENTER();
    return retain(context, CONTEXT);
}

cl_int clReleaseContext(cl_context context)
{
    ENTER();
    return release(context, CONTEXT);
}

cl_int clGetContextInfo(cl_context context, cl_uint name, size_t capacity, void *value,
                        size_t *size_ret)
{
    ENTER();
    struct query query = {capacity, value, size_ret};
    if (check(context, CONTEXT))
        return call.status;
    switch (name) {
    case CL_CONTEXT_REFERENCE_COUNT:
        return ANSWER(query, cl_uint, context->object.retained);
    case CL_CONTEXT_NUM_DEVICES:
        return ANSWER(query, cl_uint, 1);
    case CL_CONTEXT_DEVICES:
        return ANSWER(query, cl_device_id, the_device);
    case CL_CONTEXT_PROPERTIES:
        return answer(query, context->properties,
                      context->property_count * sizeof *context->properties);
    default:
        return unknown_name();
    }
}

cl_int clSetContextDestructorCallback(cl_context context, context_destructor *notify, void *data)
{
    ENTER();
    if (check(context, CONTEXT))
        return call.status;
    return add_callback(&context->destructors, ON_CONTEXT_END, (any_function *)notify, context,
                        data);
}
