/* Images and samplers. The device has none, and says so. */
#include "driver.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

#define NO_IMAGES "the device has no images or samplers"

cl_mem clCreateImage(cl_context context, cl_bitfield flags, const cl_image_format *format,
                     const cl_image_desc *shape, void *host, cl_int *error_ret)
{
    ENTER_CREATE(error_ret);
    refuse(context, CONTEXT, CL_INVALID_OPERATION, NO_IMAGES);
    return NULL;
}

cl_mem clCreateImageWithProperties(cl_context context, const cl_ulong *properties,
                                   cl_bitfield flags, const cl_image_format *format,
                                   const cl_image_desc *shape, void *host, cl_int *error_ret)
{
    ENTER_CREATE(error_ret);
    refuse(context, CONTEXT, CL_INVALID_OPERATION, NO_IMAGES);
    return NULL;
}

cl_mem clCreateImage2D(cl_context context, cl_bitfield flags, const cl_image_format *format,
                       size_t width, size_t height, size_t row_pitch, void *host,
                       cl_int *error_ret)
{
    ENTER_CREATE(error_ret);
    refuse(context, CONTEXT, CL_INVALID_OPERATION, NO_IMAGES);
    return NULL;
}

cl_mem clCreateImage3D(cl_context context, cl_bitfield flags, const cl_image_format *format,
                       size_t width, size_t height, size_t depth, size_t row_pitch,
                       size_t slice_pitch, void *host, cl_int *error_ret)
{
    ENTER_CREATE(error_ret);
    refuse(context, CONTEXT, CL_INVALID_OPERATION, NO_IMAGES);
    return NULL;
}

cl_int clGetSupportedImageFormats(cl_context context, cl_bitfield flags, cl_uint type,
                                  cl_uint capacity, cl_image_format *formats, cl_uint *count_ret)
{
    ENTER();
    if (check(context, CONTEXT) || check_memory_flags(flags))
        return call.status;
    if (type < CL_MEM_OBJECT_IMAGE2D || type > CL_MEM_OBJECT_IMAGE1D_BUFFER)
        return fail(CL_INVALID_VALUE, "%#x is no type of image", type);
    if (formats && !capacity)
        return fail(CL_INVALID_VALUE, "the list has room for no entry");
    if (count_ret)
        *count_ret = 0;
    return CL_SUCCESS;
}

cl_int clGetImageInfo(cl_mem image, cl_uint name, size_t capacity, void *value, size_t *size_ret)
{
    ENTER();
    return refuse(image, BUFFER, CL_INVALID_MEM_OBJECT, NO_IMAGES);
}

cl_int clEnqueueReadImage(cl_command_queue queue, cl_mem image, cl_bool is_blocking,
                          const size_t *origin, const size_t *region, size_t row_pitch,
                          size_t slice_pitch, void *pointer, cl_uint wait_count,
                          const cl_event *waits, cl_event *event_ret)
{
    ENTER();
    return refuse(queue, QUEUE, CL_INVALID_OPERATION, NO_IMAGES);
}

cl_int clEnqueueWriteImage(cl_command_queue queue, cl_mem image, cl_bool is_blocking,
                           const size_t *origin, const size_t *region, size_t row_pitch,
                           size_t slice_pitch, const void *pointer, cl_uint wait_count,
                           const cl_event *waits, cl_event *event_ret)
{
    ENTER();
    return refuse(queue, QUEUE, CL_INVALID_OPERATION, NO_IMAGES);
}

cl_int clEnqueueFillImage(cl_command_queue queue, cl_mem image, const void *color,
                          const size_t *origin, const size_t *region, cl_uint wait_count,
                          const cl_event *waits, cl_event *event_ret)
{
    ENTER();
    return refuse(queue, QUEUE, CL_INVALID_OPERATION, NO_IMAGES);
}

cl_int clEnqueueCopyImage(cl_command_queue queue, cl_mem source, cl_mem target,
                          const size_t *source_origin, const size_t *target_origin,
                          const size_t *region, cl_uint wait_count, const cl_event *waits,
                          cl_event *event_ret)
{
    ENTER();
    return refuse(queue, QUEUE, CL_INVALID_OPERATION, NO_IMAGES);
}

cl_int clEnqueueCopyImageToBuffer(cl_command_queue queue, cl_mem image, cl_mem buffer,
                                  const size_t *origin, const size_t *region, size_t offset,
                                  cl_uint wait_count, const cl_event *waits, cl_event *event_ret)
{
    ENTER();
    return refuse(queue, QUEUE, CL_INVALID_OPERATION, NO_IMAGES);
}

cl_int clEnqueueCopyBufferToImage(cl_command_queue queue, cl_mem buffer, cl_mem image,
                                  size_t offset, const size_t *origin, const size_t *region,
                                  cl_uint wait_count, const cl_event *waits, cl_event *event_ret)
{
    ENTER();
    return refuse(queue, QUEUE, CL_INVALID_OPERATION, NO_IMAGES);
}

void *clEnqueueMapImage(cl_command_queue queue, cl_mem image, cl_bool is_blocking,
                        cl_bitfield flags, const size_t *origin, const size_t *region,
                        size_t *row_pitch_ret, size_t *slice_pitch_ret, cl_uint wait_count,
                        const cl_event *waits, cl_event *event_ret, cl_int *error_ret)
{
    ENTER_CREATE(error_ret);
    refuse(queue, QUEUE, CL_INVALID_OPERATION, NO_IMAGES);
    return NULL;
}

cl_sampler clCreateSampler(cl_context context, cl_bool is_normalized, cl_uint addressing,
                           cl_uint filter, cl_int *error_ret)
{
    ENTER_CREATE(error_ret);
    refuse(context, CONTEXT, CL_INVALID_OPERATION, NO_IMAGES);
    return NULL;
}

cl_sampler clCreateSamplerWithProperties(cl_context context, const cl_ulong *properties,
                                         cl_int *error_ret)
{
    ENTER_CREATE(error_ret);
    refuse(context, CONTEXT, CL_INVALID_OPERATION, NO_IMAGES);
    return NULL;
}

cl_int clRetainSampler(cl_sampler sampler)
{
    ENTER();
    return fail(CL_INVALID_SAMPLER, NO_IMAGES);
}

cl_int clReleaseSampler(cl_sampler sampler)
{
    ENTER();
    return fail(CL_INVALID_SAMPLER, NO_IMAGES);
}

cl_int clGetSamplerInfo(cl_sampler sampler, cl_uint name, size_t capacity, void *value,
                        size_t *size_ret)
{
    ENTER();
    return fail(CL_INVALID_SAMPLER, NO_IMAGES);
}
