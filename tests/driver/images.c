/* Images: their making, their queries and their transfers. */
#include "cases.h"

#define USE CL_MEM_USE_HOST_PTR
#define COPY CL_MEM_COPY_HOST_PTR
#define IMAGE_INFO(image, name) INFO(size_t, clGetImageInfo, image, CL_IMAGE_##name)
#define ONE SIZES(1, 1, 1)

static const cl_image_format ints = {CL_R, CL_SIGNED_INT32};

/* A whole image of each kind that has its own bytes, and a part of it, as calls give them. */
static const struct example {
    cl_image_desc shape;
    size_t whole[3], origin[3], region[3];
} examples[] = {
    {{CL_MEM_OBJECT_IMAGE1D, 7}, {7, 1, 1}, {2}, {3, 1, 1}},
    {{CL_MEM_OBJECT_IMAGE1D_ARRAY, 7, 0, 0, 5}, {7, 5, 1}, {2, 1}, {3, 2, 1}},
    {{CL_MEM_OBJECT_IMAGE2D, 7, 5}, {7, 5, 1}, {2, 1}, {3, 2, 1}},
    {{CL_MEM_OBJECT_IMAGE2D, 300, 200}, {300, 200, 1}, {9, 5}, {280, 190, 1}},
    {{CL_MEM_OBJECT_IMAGE2D_ARRAY, 7, 5, 0, 4}, {7, 5, 4}, {2, 1, 1}, {3, 2, 2}},
    {{CL_MEM_OBJECT_IMAGE3D, 7, 5, 4}, {7, 5, 4}, {0, 1, 1}, {7, 2, 3}},
};

#define EACH_EXAMPLE(it) \
    for (const struct example *it = examples; it < examples + COUNT(examples); it++)
#define EACH_PIXEL(size)                       \
    for (size_t z = 0; z < (size)[2]; z++)     \
        for (size_t y = 0; y < (size)[1]; y++) \
            for (size_t x = 0; x < (size)[0]; x++)

static size_t volume(const size_t size[3])
{
    return size[0] * size[1] * size[2];
}

static bool is_sliced(const struct example *it)
{
    return it->shape.image_depth || it->shape.image_array_size;
}

/* Which int a pixel is, in memory with these pitches. */
static size_t pitched(const struct example *it, size_t row, size_t slice, size_t x, size_t y,
                      size_t z)
{
    bool is_of_rows = it->shape.image_type == CL_MEM_OBJECT_IMAGE1D_ARRAY;
    return x + (y * (is_of_rows ? slice : row) + z * slice) / sizeof(int);
}

/* Which of the image's pixels one of the part's is. */
static size_t in_whole(const struct example *it, size_t x, size_t y, size_t z)
{
    const size_t *origin = it->origin;
    return origin[0] + x + it->whole[0] * (origin[1] + y + it->whole[1] * (origin[2] + z));
}

static cl_mem numbered_image(const struct example *it)
{
    return new_image(COPY, ints, it->shape, new_numbers(volume(it->whole), 0));
}

static void check_image(cl_mem image, const size_t whole[3], const int *expected)
{
    int *found = new_numbers(volume(whole), -1);
    OK(clEnqueueReadImage(queue, image, true, SIZES(0), whole, 0, 0, found, NO_EVENTS));
    CHECK(!memcmp(found, expected, volume(whole) * sizeof *found));
}

CASE(images_answer_queries)
{
    EACH_EXAMPLE(it) {
        cl_mem image = new_image(CL_MEM_ALLOC_HOST_PTR, ints, it->shape, NULL);
        size_t row = 4 * it->whole[0], rows = it->shape.image_height ?: 1;
        EQUAL(INFO(cl_image_format, clGetImageInfo, image, CL_IMAGE_FORMAT).image_channel_order,
              CL_R);
        EQUAL(IMAGE_INFO(image, ELEMENT_SIZE), 4);
        EQUAL(IMAGE_INFO(image, ROW_PITCH), row);
        EQUAL(IMAGE_INFO(image, SLICE_PITCH), is_sliced(it) ? row * rows : 0);
        EQUAL(IMAGE_INFO(image, WIDTH), it->shape.image_width);
        EQUAL(IMAGE_INFO(image, HEIGHT), it->shape.image_height);
        EQUAL(IMAGE_INFO(image, DEPTH), it->shape.image_depth);
        EQUAL(IMAGE_INFO(image, ARRAY_SIZE), it->shape.image_array_size);
        EQUAL(IMAGE_INFO(image, BUFFER), 0);
        EQUAL(INFO(cl_uint, clGetImageInfo, image, CL_IMAGE_NUM_SAMPLES), 0);
        EQUAL(INFO(cl_uint, clGetMemObjectInfo, image, CL_MEM_TYPE), it->shape.image_type);
        EQUAL(INFO(size_t, clGetMemObjectInfo, image, CL_MEM_SIZE), 4 * volume(it->whole));
    }
    cl_mem others[] = {
        MADE(clCreateImage2D(context, 0, &ints, 3, 2, 0, NULL, &error)),
        MADE(clCreateImage3D(context, USE, &ints, 3, 2, 4, 16, 48, text, &error)),
        MADE(clCreateImageWithProperties(context, (cl_mem_properties[]){0}, 0, &ints,
                                         &examples->shape, NULL, &error))};
    EQUAL(IMAGE_INFO(others[0], HEIGHT), 2);
    EQUAL(IMAGE_INFO(others[1], SLICE_PITCH), 48);
    EQUAL(INFO(cl_ulong, clGetMemObjectInfo, others[2], CL_MEM_PROPERTIES), 0);
    for (size_t index = 0; index < COUNT(others); index++)
        OK(clReleaseMemObject(others[index]));
    cl_image_format listed[2] = {0};
    cl_uint count;
    OK(clGetSupportedImageFormats(context, 0, CL_MEM_OBJECT_IMAGE2D, 1, listed, &count));
    CHECK(count > 10 && listed[0].image_channel_order && !listed[1].image_channel_order);
    EQUAL(clGetSupportedImageFormats(context, 0, 1, 0, NULL, &count), CL_INVALID_VALUE);
}

CASE(images_are_read_written_and_filled_in_part)
{
    EACH_EXAMPLE(it) {
        cl_mem image = numbered_image(it);
        /* Unlike a rectangle's, these slices need not be whole rows apart. */
        size_t row = 4 * it->region[0] + 8, slice = is_sliced(it) ? row * it->region[1] + 4 : 0;
        int *expected = new_numbers(volume(it->whole), 0), *host = new_memory(4 * row * 200);
        cl_event *read = new_event(), *written = new_event(), *filled = new_event();
        OK(clEnqueueReadImage(queue, image, true, it->origin, it->region, row, slice, host, 0, NULL,
                              read));
        EQUAL(host[it->region[0]], 0);
        EACH_PIXEL(it->region) {
            int *pixel = &host[pitched(it, row, slice, x, y, z)];
            EQUAL(*pixel, in_whole(it, x, y, z));
            expected[in_whole(it, x, y, z)] = *pixel = -*pixel;
        }
        OK(clEnqueueWriteImage(queue, image, false, it->origin, it->region, row, slice, host, 0,
                               NULL, written));
        check_image(image, it->whole, expected);
        OK(clEnqueueFillImage(queue, image, (int[4]){123456789}, it->origin, it->region, 0, NULL,
                              filled));
        EACH_PIXEL(it->region)
            expected[in_whole(it, x, y, z)] = 123456789;
        check_image(image, it->whole, expected);
        EQUAL(TYPE(*read), CL_COMMAND_READ_IMAGE);
        EQUAL(TYPE(*written), CL_COMMAND_WRITE_IMAGE);
        EQUAL(TYPE(*filled), CL_COMMAND_FILL_IMAGE);
    }
}

/* test_driver_images.py has every format. */
CASE(a_fill_converts_its_colour)
{
    const float reals[] = {0.5f, -2.0f, 1e-7f, 1e30f};
    const int integers[] = {INT32_MIN, 300, -1, 7};
    const struct {
        cl_image_format format;
        const void *color;
        uint64_t pixel;
    } fills[] = {
        {{CL_BGRA, CL_UNORM_INT8}, reals, 0xFF800000},
        {{CL_RGBA, CL_SNORM_INT16}, reals, 0x7FFF000080004000},
        {{CL_RGBA, CL_HALF_FLOAT}, reals, 0x7C000002C0003800},
        {{CL_RGBA, CL_SIGNED_INT8}, integers, 0x07FF7F80},
        {{CL_RGBA, CL_UNSIGNED_INT16}, integers, 0x0007FFFF012CFFFF},
    };
    for (size_t index = 0; index < COUNT(fills); index++) {
        cl_mem image = new_image(0, fills[index].format, examples->shape, NULL);
        uint64_t pixel = 0;
        OK(clEnqueueFillImage(queue, image, fills[index].color, SIZES(1), SIZES(3, 1, 1), NO_EVENTS));
        OK(clEnqueueReadImage(queue, image, true, SIZES(2), ONE, 0, 0, &pixel, NO_EVENTS));
        EQUAL(pixel, fills[index].pixel);
    }
}

static void map_with_pitches(const struct example *it, cl_mem_flags flags)
{
    cl_image_desc shape = it->shape;
    size_t row = shape.image_row_pitch = 4 * it->whole[0] + 12;
    size_t slice = shape.image_slice_pitch = is_sliced(it) ? row * (shape.image_height + 2) : 0;
    int *host = new_memory(4 * row * 200), *expected = new_numbers(volume(it->whole), 0), next = 0;
    EACH_PIXEL(it->whole)
        host[pitched(it, row, slice, x, y, z)] = next++;
    cl_mem image = new_image(flags, ints, shape, host);
    OK(clEnqueueFillImage(queue, image, (int[4]){-5}, it->origin, ONE, NO_EVENTS));
    expected[in_whole(it, 0, 0, 0)] = -5;
    cl_event *mapped = new_event();
    int *view = MADE(clEnqueueMapImage(queue, image, true, CL_MAP_READ | CL_MAP_WRITE, it->origin,
                                       it->region, &row, &slice, 0, NULL, mapped, &error));
    EQUAL(TYPE(*mapped), CL_COMMAND_MAP_IMAGE);
    EQUAL(INFO(cl_uint, clGetMemObjectInfo, image, CL_MEM_MAP_COUNT), 1);
    EQUAL(row, IMAGE_INFO(image, ROW_PITCH));
    EQUAL(slice, IMAGE_INFO(image, SLICE_PITCH));
    if (flags & USE) {
        EQUAL(row, shape.image_row_pitch);
        EQUAL(slice, shape.image_slice_pitch);
        EQUAL(view - host, pitched(it, row, slice, it->origin[0], it->origin[1], it->origin[2]));
    }
    EACH_PIXEL(it->region) {
        EQUAL(view[pitched(it, row, slice, x, y, z)], expected[in_whole(it, x, y, z)]);
        view[pitched(it, row, slice, x, y, z)] = expected[in_whole(it, x, y, z)] = --next;
    }
    OK(clEnqueueUnmapMemObject(queue, image, view, NO_EVENTS));
    EQUAL(clEnqueueUnmapMemObject(queue, image, view, NO_EVENTS), CL_INVALID_VALUE);
    check_image(image, it->whole, expected);
}

CASE(images_take_host_memory_and_map_with_pitches)
{
    EACH_EXAMPLE(it) {
        map_with_pitches(it, USE);
        map_with_pitches(it, COPY | CL_MEM_ALLOC_HOST_PTR);
    }
    static const int constants[] = {1, 2, 0, 3, 4, 0}; /* in memory that cannot be written */
    cl_image_desc shape = {CL_MEM_OBJECT_IMAGE2D, 2, 2, .image_row_pitch = 12};
    cl_mem image = new_image(USE | CL_MEM_READ_ONLY, ints, shape, (void *)constants);
    size_t row;
    CHECK(MADE(clEnqueueMapImage(queue, image, true, CL_MAP_READ, SIZES(0), SIZES(2, 2, 1), &row,
                                 NULL, NO_EVENTS, &error)) == constants);
}

CASE(images_are_copied_to_images_and_buffers)
{
    EACH_EXAMPLE(it) {
        size_t count = volume(it->region), next = 0;
        cl_mem image = numbered_image(it), buffer = numbered_buffer(count + 1, 1000000);
        int *part = new_memory(4 * count), *expected = new_numbers(volume(it->whole), 0);
        cl_event *across = new_event(), *in = new_event(), *out = new_event();
        cl_image_desc cube = {CL_MEM_OBJECT_IMAGE3D, it->region[0], it->region[1], it->region[2]};
        cl_mem other = new_image(0, ints, cube, NULL), back = new_buffer(0, 4 * count, NULL);
        OK(clEnqueueCopyImage(queue, image, other, it->origin, SIZES(0), it->region, 0, NULL,
                              across));
        OK(clEnqueueCopyBufferToImage(queue, buffer, image, 4, it->origin, it->region, 0, NULL,
                                      in));
        OK(clEnqueueCopyImageToBuffer(queue, image, back, it->origin, it->region, 0, 0, NULL, out));
        EACH_PIXEL(it->region) {
            part[next++] = in_whole(it, x, y, z);
            expected[in_whole(it, x, y, z)] = 1000000 + next;
        }
        check_image(other, it->region, part);
        check_image(image, it->whole, expected);
        check_buffer(back, count, 1000001);
        EQUAL(TYPE(*across), CL_COMMAND_COPY_IMAGE);
        EQUAL(TYPE(*in), CL_COMMAND_COPY_BUFFER_TO_IMAGE);
        EQUAL(TYPE(*out), CL_COMMAND_COPY_IMAGE_TO_BUFFER);
    }
}

CASE(an_image_of_a_buffer_shares_its_bytes)
{
    int *host = new_numbers(1024, 0);
    cl_mem root = new_buffer(USE | CL_MEM_READ_ONLY, 4096, host);
    cl_mem buffer = new_sub_buffer(root, 0, 2048, 64);
    cl_image_desc shape = {CL_MEM_OBJECT_IMAGE1D_BUFFER, 8, .buffer = buffer};
    cl_mem image = new_image(0, ints, shape, NULL);
    check_image(image, SIZES(8, 1, 1), host + 512);
    EQUAL(IMAGE_INFO(image, BUFFER), buffer);
    EQUAL(INFO(cl_mem, clGetMemObjectInfo, image, CL_MEM_ASSOCIATED_MEMOBJECT), buffer);
    EQUAL(INFO(cl_mem_flags, clGetMemObjectInfo, image, CL_MEM_FLAGS), USE | CL_MEM_READ_ONLY);
    EQUAL(INFO(size_t, clGetMemObjectInfo, image, CL_MEM_OFFSET), 0);
    OK(clEnqueueFillBuffer(queue, root, &(int){-1}, 4, 2052, 4, NO_EVENTS));
    size_t row;
    CHECK(MADE(clEnqueueMapImage(queue, image, true, CL_MAP_READ, SIZES(1), ONE, &row, NULL,
                                 NO_EVENTS, &error)) == host + 513);
    EQUAL(host[513], -1);
    EQUAL(clEnqueueCopyImageToBuffer(queue, image, buffer, SIZES(0), ONE, 32, NO_EVENTS),
          CL_INVALID_MEM_OBJECT);
    EQUAL(clEnqueueCopyImageToBuffer(queue, image, root, SIZES(0), ONE, 2048, NO_EVENTS),
          CL_MEM_COPY_OVERLAP);
    REFUSED(clCreateImage(context, CL_MEM_READ_WRITE, &ints, &shape, NULL, &error),
            CL_INVALID_VALUE);
    REFUSED(clCreateImage(context, COPY, &ints, &shape, host, &error), CL_INVALID_VALUE);
    shape.image_width = 17;
    REFUSED(clCreateImage(context, 0, &ints, &shape, NULL, &error), CL_INVALID_IMAGE_DESCRIPTOR);
}

CASE(wrong_images_are_not_made)
{
    const cl_uint flat = CL_MEM_OBJECT_IMAGE2D, cube = CL_MEM_OBJECT_IMAGE3D;
    const cl_image_desc good = {flat, 2, 2};
    const cl_image_desc wrong[] = {
        {CL_MEM_OBJECT_BUFFER, 2}, {flat, 2, 0}, {CL_MEM_OBJECT_IMAGE2D_ARRAY, 2, 2, 2, 0},
        {flat, 2, 2, .image_row_pitch = 4}, {flat, 2, 2, .image_row_pitch = 9},
        {flat, 2, 4, .image_row_pitch = 1ul << 63}, {cube, 2, 2, 2, .image_slice_pitch = 8},
        {cube, 2, 2, 2, .image_slice_pitch = 20}, {flat, 2, 2, .num_mip_levels = 1},
        {flat, 2, 2, .buffer = new_buffer(0, 64, NULL)}, {CL_MEM_OBJECT_IMAGE1D_BUFFER, 2},
        {CL_MEM_OBJECT_IMAGE1D_BUFFER, 2, .buffer = new_image(0, ints, good, NULL)}};
    for (size_t index = 0; index < COUNT(wrong); index++)
        REFUSED(clCreateImage(context, COPY, &ints, &wrong[index], text, &error),
                CL_INVALID_IMAGE_DESCRIPTOR);
    const cl_image_format undefined[] = {{0, CL_FLOAT}, {CL_R, 0}, {CL_RGB, CL_FLOAT},
                                         {CL_RGBA, CL_UNORM_SHORT_565}, {CL_BGRA, CL_FLOAT},
                                         {CL_LUMINANCE, CL_SIGNED_INT8}};
    for (size_t index = 0; index <= COUNT(undefined); index++)
        REFUSED(clCreateImage(context, 0, index ? &undefined[index - 1] : NULL, &good, NULL, &error),
                CL_INVALID_IMAGE_FORMAT_DESCRIPTOR);
    size_t widest = INFO(size_t, clGetDeviceInfo, device, CL_DEVICE_IMAGE2D_MAX_WIDTH);
    new_image(0, ints, (cl_image_desc){flat, widest, 1}, NULL);
    REFUSED(clCreateImage2D(context, 0, &ints, widest + 1, 1, 0, NULL, &error),
            CL_INVALID_IMAGE_SIZE);
    REFUSED(clCreateImage2D(context, 0, &ints, 2, 2, 8, NULL, &error), CL_INVALID_IMAGE_SIZE);
    REFUSED(clCreateImage2D(context, 0, &(cl_image_format){CL_RGBx, CL_UNORM_SHORT_555}, 2, 2, 0,
                            NULL, &error), CL_IMAGE_FORMAT_NOT_SUPPORTED);
    REFUSED(clCreateImage(context, 0, &ints, NULL, NULL, &error), CL_INVALID_IMAGE_DESCRIPTOR);
    REFUSED(clCreateImage(context, USE, &ints, &good, NULL, &error), CL_INVALID_HOST_PTR);
    REFUSED(clCreateImage(context, USE | COPY, &ints, &good, text, &error), CL_INVALID_VALUE);
    REFUSED(clCreateImage((cl_context)queue, 0, &ints, &good, NULL, &error), CL_INVALID_CONTEXT);
    REFUSED(clCreateImageWithProperties(context, (cl_mem_properties[]){1, 1, 0}, 0, &ints, &good,
                                        NULL, &error), CL_INVALID_PROPERTY);
}

CASE(wrong_commands_on_images_are_refused)
{
    const cl_int other = CL_INVALID_MEM_OBJECT, value = CL_INVALID_VALUE;
    const cl_image_desc shape = {CL_MEM_OBJECT_IMAGE2D_ARRAY, 4, 4, 0, 2};
    cl_mem image = new_image(0, ints, shape, NULL), buffer = new_buffer(0, 64, NULL);
    cl_mem floats = new_image(CL_MEM_HOST_NO_ACCESS, (cl_image_format){CL_R, CL_FLOAT}, shape, NULL);
    size_t *zero = SIZES(0), *two = SIZES(2, 2, 2), row;
    EQUAL(clEnqueueReadBuffer(queue, image, true, 0, 4, text, NO_EVENTS), other);
    EQUAL(clEnqueueFillBuffer(queue, image, text, 4, 0, 4, NO_EVENTS), other);
    EQUAL(clEnqueueCopyBuffer(queue, buffer, image, 0, 0, 4, NO_EVENTS), other);
    REFUSED(clEnqueueMapBuffer(queue, image, true, CL_MAP_READ, 0, 4, NO_EVENTS, &error), other);
    REFUSED(clCreateSubBuffer(image, 0, CL_BUFFER_CREATE_TYPE_REGION, SIZES(0, 4), &error), other);
    EQUAL(clGetImageInfo(buffer, CL_IMAGE_WIDTH, 0, NULL, NULL), other);
    EQUAL(clEnqueueFillImage(queue, buffer, text, zero, ONE, NO_EVENTS), other);
    EQUAL(clEnqueueCopyImage(queue, image, buffer, zero, zero, ONE, NO_EVENTS), other);
    EQUAL(clEnqueueCopyImageToBuffer(queue, image, floats, zero, ONE, 0, NO_EVENTS), other);
    OK(clEnqueueMigrateMemObjects(queue, 1, &image, 0, NO_EVENTS));

    EQUAL(clEnqueueFillImage(queue, image, NULL, zero, ONE, NO_EVENTS), value);
    EQUAL(clEnqueueFillImage(queue, image, text, NULL, ONE, NO_EVENTS), value);
    EQUAL(clEnqueueFillImage(queue, image, text, zero, SIZES(1, 1, 0), NO_EVENTS), value);
    EQUAL(clEnqueueFillImage(queue, image, text, SIZES(3), two, NO_EVENTS), value);
    EQUAL(clEnqueueFillImage(queue, image, text, SIZES(0, SIZE_MAX), two, NO_EVENTS), value);
    EQUAL(clEnqueueReadImage(queue, image, true, zero, two, 4, 0, text, NO_EVENTS), value);
    EQUAL(clEnqueueReadImage(queue, image, true, zero, two, 8, 8, text, NO_EVENTS), value);
    EQUAL(clEnqueueWriteImage(queue, image, true, zero, two, 0, 0, NULL, NO_EVENTS), value);
    EQUAL(clEnqueueCopyImageToBuffer(queue, image, buffer, zero, two, 33, NO_EVENTS), value);
    EQUAL(clEnqueueCopyBufferToImage(queue, buffer, image, SIZE_MAX, zero, two, NO_EVENTS), value);
    REFUSED(clEnqueueMapImage(queue, image, true, CL_MAP_READ, zero, ONE, &row, NULL, NO_EVENTS,
                              &error), value);
    EQUAL(clEnqueueReadImage(queue, floats, true, zero, ONE, 0, 0, text, NO_EVENTS),
          CL_INVALID_OPERATION);
    EQUAL(clEnqueueCopyImage(queue, image, floats, zero, zero, ONE, NO_EVENTS),
          CL_IMAGE_FORMAT_MISMATCH);
    EQUAL(clEnqueueCopyImage(queue, image, image, zero, SIZES(1, 1), two, NO_EVENTS),
          CL_MEM_COPY_OVERLAP);
    OK(clEnqueueCopyImage(queue, image, image, zero, SIZES(2, 1), two, NO_EVENTS));
}
