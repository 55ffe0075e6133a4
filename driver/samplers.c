/* Samplers. The master has no such object: each launch carries a sampler's settings. */
#include "driver.h"

static cl_sampler create_sampler(cl_context context, cl_ulong is_normalized, cl_ulong addressing,
                                 cl_ulong filter)
{
    if (is_normalized > CL_TRUE)
        return FAIL_NULL(CL_INVALID_VALUE, "%#lx is neither CL_TRUE nor CL_FALSE", is_normalized);
    if (addressing < CL_ADDRESS_NONE || addressing > CL_ADDRESS_MIRRORED_REPEAT)
        return FAIL_NULL(CL_INVALID_VALUE, "%#lx is no addressing mode", addressing);
    if (filter != CL_FILTER_NEAREST && filter != CL_FILTER_LINEAR)
        return FAIL_NULL(CL_INVALID_VALUE, "%#lx is no filter mode", filter);
    if (addressing >= CL_ADDRESS_REPEAT && !is_normalized)
        return FAIL_NULL(CL_INVALID_VALUE, "only normalized coordinates can repeat");
    cl_sampler sampler = new_object(SAMPLER, sizeof *sampler, context, NULL);
    if (!sampler)
        return NULL;
    sampler->is_normalized = (cl_bool)is_normalized;
    sampler->addressing = (cl_uint)addressing;
    sampler->filter = (cl_uint)filter;
    return give(sampler);
}

cl_sampler clCreateSampler(cl_context context, cl_bool is_normalized, cl_uint addressing,
                           cl_uint filter, cl_int *error_ret)
{
    ENTER_CREATE(error_ret);
    if (check(context, CONTEXT) || check_image_support())
        return NULL;
    return create_sampler(context, is_normalized, addressing, filter);
}

cl_sampler clCreateSamplerWithProperties(cl_context context, const cl_ulong *properties,
                                         cl_int *error_ret)
{
    ENTER_CREATE(error_ret);
    if (check(context, CONTEXT) || check_image_support())
        return NULL;
    cl_ulong settings[] = {CL_TRUE, CL_ADDRESS_CLAMP, CL_FILTER_NEAREST};
    bool is_given[COUNT(settings)] = {false};
    size_t count = 0;
    for (; properties && properties[count]; count += 2) {
        cl_ulong index = properties[count] - CL_SAMPLER_NORMALIZED_COORDS;
        if (index >= COUNT(settings) || is_given[index])
            return FAIL_NULL(CL_INVALID_VALUE, "property %#lx is not supported, or is given twice",
                             properties[count]);
        is_given[index] = true;
        settings[index] = properties[count + 1];
    }
    cl_sampler sampler = create_sampler(context, settings[0], settings[1], settings[2]);
    if (sampler && properties) {
        sampler->listed_count = count + 1;
        memcpy(sampler->listed, properties, sampler->listed_count * sizeof *properties);
    }
    return sampler;
}

cl_int clRetainSampler(cl_sampler sampler)
{
    ENTER();
    return retain(sampler, SAMPLER);
}

cl_int clReleaseSampler(cl_sampler sampler)
{
    ENTER();
    return release(sampler, SAMPLER);
}

cl_int clGetSamplerInfo(cl_sampler sampler, cl_uint name, size_t capacity, void *value,
                        size_t *size_ret)
{
    ENTER();
    struct query query = {capacity, value, size_ret};
    if (check(sampler, SAMPLER))
        return call.status;
    switch (name) {
    case CL_SAMPLER_REFERENCE_COUNT:
        return ANSWER(query, cl_uint, sampler->object.retained);
    case CL_SAMPLER_CONTEXT:
        return ANSWER(query, cl_context, sampler->object.context);
    case CL_SAMPLER_NORMALIZED_COORDS:
        return ANSWER(query, cl_bool, sampler->is_normalized);
    case CL_SAMPLER_ADDRESSING_MODE:
        return ANSWER(query, cl_uint, sampler->addressing);
    case CL_SAMPLER_FILTER_MODE:
        return ANSWER(query, cl_uint, sampler->filter);
    case CL_SAMPLER_PROPERTIES:
        return answer(query, sampler->listed, sampler->listed_count * sizeof *sampler->listed);
    default:
        return unknown_name();
    }
}
