/* Samplers, and kernels that take them with images. */
#include "cases.h"

#define SAMPLER_INFO(sampler, name) INFO(cl_uint, clGetSamplerInfo, sampler, CL_SAMPLER_##name)
#define SET(kernel, index, handle) clSetKernelArg(kernel, index, sizeof(void *), &(void *){handle})
#define SIDE 64

static const cl_image_format ints = {CL_R, CL_SIGNED_INT32};
static const cl_image_desc square = {CL_MEM_OBJECT_IMAGE2D, SIDE, SIDE};

CASE(samplers_keep_their_settings)
{
    cl_sampler first =
        MADE(clCreateSampler(context, true, CL_ADDRESS_REPEAT, CL_FILTER_LINEAR, &error));
    EQUAL(SAMPLER_INFO(first, NORMALIZED_COORDS), true);
    EQUAL(SAMPLER_INFO(first, ADDRESSING_MODE), CL_ADDRESS_REPEAT);
    EQUAL(SAMPLER_INFO(first, FILTER_MODE), CL_FILTER_LINEAR);
    EQUAL(INFO(cl_context, clGetSamplerInfo, first, CL_SAMPLER_CONTEXT), context);
    OK(clRetainSampler(first));
    EQUAL(SAMPLER_INFO(first, REFERENCE_COUNT), 2);
    OK(clReleaseSampler(first));
    OK(clReleaseSampler(first));
    EQUAL(clReleaseSampler(first), CL_INVALID_SAMPLER);
    EQUAL(clRetainSampler((cl_sampler)queue), CL_INVALID_SAMPLER);

    cl_sampler_properties listed[] = {CL_SAMPLER_NORMALIZED_COORDS, false, 0, true, 0};
    cl_sampler second = MADE(clCreateSamplerWithProperties(context, listed, &error));
    EQUAL(SAMPLER_INFO(second, NORMALIZED_COORDS), false);
    EQUAL(SAMPLER_INFO(second, ADDRESSING_MODE), CL_ADDRESS_CLAMP);
    EQUAL(SAMPLER_INFO(second, FILTER_MODE), CL_FILTER_NEAREST);
    size_t size;
    OK(clGetSamplerInfo(second, CL_SAMPLER_PROPERTIES, sizeof text, text, &size));
    CHECK(size == 3 * sizeof *listed && !memcmp(text, listed, size));
    OK(clReleaseSampler(second));

    const cl_int wrong = CL_INVALID_VALUE;
    listed[2] = CL_SAMPLER_NORMALIZED_COORDS;
    REFUSED(clCreateSamplerWithProperties(context, listed, &error), wrong);
    listed[2] = CL_SAMPLER_LOD_MIN;
    REFUSED(clCreateSamplerWithProperties(context, listed, &error), wrong);
    REFUSED(clCreateSampler(context, true, 0, CL_FILTER_LINEAR, &error), wrong);
    REFUSED(clCreateSampler(context, true, CL_ADDRESS_NONE, 0, &error), wrong);
    REFUSED(clCreateSampler(context, false, CL_ADDRESS_REPEAT, CL_FILTER_LINEAR, &error), wrong);
}

static cl_kernel shifter(void)
{
    cl_program program = new_program(
        "kernel void shift(read_only image2d_t in, sampler_t how, write_only image2d_t out) {\n"
        "    int2 at = (int2)(get_global_id(0), get_global_id(1));\n"
        "    write_imagei(out, at, read_imagei(in, how, at + 1));\n"
        "}\n");
    OK(clBuildProgram(program, 0, NULL, NULL, NULL, NULL));
    return MADE(clCreateKernel(program, "shift", &error));
}

static void check_arguments(cl_kernel kernel, cl_mem in, cl_mem out, cl_sampler sampler)
{
    cl_mem row = new_image(0, ints, (cl_image_desc){CL_MEM_OBJECT_IMAGE1D, 4}, NULL);
    EQUAL(SET(kernel, 0, new_buffer(0, 4, NULL)), CL_INVALID_MEM_OBJECT);
    EQUAL(SET(kernel, 0, NULL), CL_INVALID_MEM_OBJECT);
    EQUAL(SET(kernel, 0, sampler), CL_INVALID_MEM_OBJECT);
    EQUAL(SET(kernel, 0, row), CL_INVALID_ARG_VALUE);
    EQUAL(SET(kernel, 0, out), CL_INVALID_ARG_VALUE);
    EQUAL(SET(kernel, 2, in), CL_INVALID_ARG_VALUE);
    EQUAL(SET(kernel, 1, in), CL_INVALID_SAMPLER);
    EQUAL(clSetKernelArg(kernel, 1, 4, &sampler), CL_INVALID_ARG_SIZE);
    EQUAL(SET(new_kernel("add"), 0, in), CL_INVALID_MEM_OBJECT);
    EQUAL(INFO(cl_bitfield, clGetKernelArgInfo, kernel, 0, CL_KERNEL_ARG_TYPE_QUALIFIER), 0);
}

PROGRAM(shifting_an_image)
{
    cl_kernel kernel = shifter();
    int *pixels = new_numbers(SIDE * SIDE, 0);
    cl_mem in = MADE(clCreateImage(context, CL_MEM_READ_ONLY | CL_MEM_COPY_HOST_PTR, &ints, &square,
                                   pixels, &error));
    cl_mem out = new_image(CL_MEM_WRITE_ONLY, ints, square, NULL);
    cl_sampler sampler =
        MADE(clCreateSampler(context, false, CL_ADDRESS_CLAMP_TO_EDGE, CL_FILTER_NEAREST, &error));
    check_arguments(kernel, in, out, sampler);
    OK(SET(kernel, 0, in));
    OK(SET(kernel, 1, sampler));
    OK(SET(kernel, 2, out));
    size_t *size = SIZES(SIDE, SIDE, 1);
    OK(clEnqueueNDRangeKernel(queue, kernel, 2, NULL, size, SIZES(8, 8), NO_EVENTS));
    OK(clReleaseSampler(sampler));
    OK(clReleaseMemObject(in));
    EQUAL(clEnqueueTask(queue, kernel, NO_EVENTS), CL_INVALID_KERNEL_ARGS);
    OK(clEnqueueReadImage(queue, out, true, SIZES(0), size, 0, 0, pixels, NO_EVENTS));
    for (int y = 0; y < SIDE; y++)
        for (int x = 0; x < SIDE; x++)
            EQUAL(pixels[y * SIDE + x], (y + (y < SIDE - 1)) * SIDE + x + (x < SIDE - 1));
    OK(clReleaseKernel(kernel));
}

PROGRAM(lacking_images)
{
    const cl_int lacking = CL_INVALID_OPERATION;
    cl_mem buffer = new_buffer(0, 64, NULL);
    cl_uint count = 1;
    CHECK(!INFO(cl_bool, clGetDeviceInfo, device, CL_DEVICE_IMAGE_SUPPORT));
    OK(clGetSupportedImageFormats(context, 0, CL_MEM_OBJECT_IMAGE2D, 0, NULL, &count));
    EQUAL(count, 0);
    REFUSED(clCreateImage(context, 0, &ints, &square, NULL, &error), lacking);
    REFUSED(clCreateImage2D(context, 0, &ints, 1, 1, 0, NULL, &error), lacking);
    REFUSED(clCreateImage3D(context, 0, &ints, 1, 1, 2, 0, 0, NULL, &error), lacking);
    REFUSED(clCreateSampler(context, false, CL_ADDRESS_NONE, CL_FILTER_NEAREST, &error), lacking);
    REFUSED(clCreateSamplerWithProperties(context, NULL, &error), lacking);
    EQUAL(clEnqueueFillImage(queue, buffer, text, SIZES(0), SIZES(1, 1, 1), NO_EVENTS), lacking);
}
