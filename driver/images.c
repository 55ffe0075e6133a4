/* Makes images, and answers queries about them. An image is a buffer of packed pixels. */
#include "driver.h"

#define WIDTH CL_DEVICE_IMAGE2D_MAX_WIDTH
#define HEIGHT CL_DEVICE_IMAGE2D_MAX_HEIGHT
#define LAYERS CL_DEVICE_IMAGE_MAX_ARRAY_SIZE

/* In the order of their numbers. */
static const struct image_kind {
    const char *name;
    cl_uint limits[3]; /* the query that limits each side, or 0 if the kind has no such side */
} kinds[] = {
    {"image2d_t", {WIDTH, HEIGHT, 0}},
    {"image3d_t",
     {CL_DEVICE_IMAGE3D_MAX_WIDTH, CL_DEVICE_IMAGE3D_MAX_HEIGHT, CL_DEVICE_IMAGE3D_MAX_DEPTH}},
    {"image2d_array_t", {WIDTH, HEIGHT, LAYERS}},
    {"image1d_t", {WIDTH, 0, 0}},
    {"image1d_array_t", {WIDTH, 0, LAYERS}},
    {"image1d_buffer_t", {CL_DEVICE_IMAGE_MAX_BUFFER_SIZE, 0, 0}},
};

/* NULL if there is no such kind. */
const char *image_type_name(cl_uint kind)
{
    cl_uint index = kind - CL_MEM_OBJECT_IMAGE2D;
    return index < COUNT(kinds) ? kinds[index].name : NULL;
}

static cl_uint limit_of(const struct image *image, size_t axis)
{
    return kinds[image->kind - CL_MEM_OBJECT_IMAGE2D].limits[axis];
}

bool has_slices(const struct image *image)
{
    return limit_of(image, 2);
}

cl_int check_image_support(void)
{
    if (!device_number(CL_DEVICE_IMAGE_SUPPORT))
        return fail(CL_INVALID_OPERATION, "no node's device has images or samplers");
    return CL_SUCCESS;
}

static cl_int set_sides(struct image *image, const cl_image_desc *shape, cl_int invalid)
{
    size_t slices = limit_of(image, 2) == LAYERS ? shape->layers : shape->depth;
    const size_t given[3] = {shape->width, shape->height, slices};
    for (size_t axis = 0; axis < 3; axis++) {
        cl_uint limit = limit_of(image, axis);
        size_t side = image->sides[axis] = limit ? given[axis] : 1;
        const char *units = axis == 0 ? "columns" : axis == 1 ? "rows" : "slices";
        if (limit && (!side || side > device_number(limit)))
            return fail(side ? CL_INVALID_IMAGE_SIZE : invalid,
                        "an %s has from 1 to %lu %s, not %zu", image_type_name(image->kind),
                        device_number(limit), limit == LAYERS ? "layers" : units, side);
    }
    return CL_SUCCESS;
}

/* Finds how the pixels lie at `host`, or else how they lie packed. */
static cl_int set_pitches(struct image *image, const cl_image_desc *shape, const void *host,
                          cl_int invalid)
{
    size_t row = shape->row_pitch, slice = has_slices(image) ? shape->slice_pitch : 0;
    size_t least_row = image->sides[0] * image->pixel_bytes, least_slice, total;
    if (!host && (row || slice))
        return fail(invalid, "the pitches must be 0, as host_ptr is NULL");
    if (!row)
        row = least_row;
    if (row < least_row || row % image->pixel_bytes)
        return fail(invalid, "the row pitch, %zu, must be a multiple of %zu and at least %zu", row,
                    image->pixel_bytes, least_row);
    bool is_endless = __builtin_mul_overflow(row, image->sides[1], &least_slice);
    if (!slice)
        slice = least_slice;
    if (is_endless || __builtin_mul_overflow(slice, image->sides[2], &total))
        return fail(invalid, "with these pitches, the image ends beyond any memory");
    if (slice < least_slice || slice % row)
        return fail(invalid, "the slice pitch, %zu, must be a multiple of %zu and at least %zu",
                    slice, row, least_slice);
    image->row_pitch = row;
    image->slice_pitch = slice;
    return CL_SUCCESS;
}

/* Checks all that an image's description says, but for its pitches and its buffer's size. */
static cl_int describe(struct image *image, cl_context context, const cl_image_format *format,
                       const cl_image_desc *shape, cl_int invalid)
{
    if (check_format(format))
        return CL_INVALID_IMAGE_FORMAT_DESCRIPTOR;
    if (!shape)
        return fail(invalid, "the description is NULL");
    if (!image_type_name(shape->kind))
        return fail(invalid, "%#x is no type of image", shape->kind);
    if (shape->mip_levels || shape->samples)
        return fail(invalid, "the numbers of mipmap levels and of samples must be 0");
    cl_mem buffer = shape->buffer;
    if (shape->kind != CL_MEM_OBJECT_IMAGE1D_BUFFER && buffer)
        return fail(invalid, "only an image1d_buffer_t can be made from a buffer");
    if (shape->kind == CL_MEM_OBJECT_IMAGE1D_BUFFER &&
        (!is_live(buffer, MEMORY) || buffer->image.kind || buffer->object.context != context))
        return fail(invalid, "an image1d_buffer_t needs a buffer of its own context");
    *image = (struct image){.kind = shape->kind, .format = *format,
                            .pixel_bytes = pixel_bytes(*format)};
    return set_sides(image, shape, invalid);
}

/* `invalid` is the status for a wrong description, which OpenCL 1.2 changed. */
static cl_mem create_image(cl_context context, cl_bitfield flags, const cl_image_format *format,
                           const cl_image_desc *shape, void *host, cl_int invalid)
{
    struct image image = {0};
    if (check(context, CONTEXT) || check_image_support() || check_memory_flags(flags) ||
        describe(&image, context, format, shape, invalid))
        return NULL;
    cl_mem buffer = shape->buffer;
    cl_bitfield given_flags = flags;
    if ((buffer && inherit_flags(&flags, buffer->flags)) || check_host_pointer(given_flags, host) ||
        set_pitches(&image, shape, host, invalid) || check_format_support(&image, flags))
        return NULL;
    const size_t *sides = image.sides;
    size_t row = sides[0] * image.pixel_bytes, slice = row * sides[1], size = slice * sides[2];
    if (buffer && size > buffer->size)
        return FAIL_NULL(invalid, "%zu bytes of pixels do not fit in a buffer of %zu", size,
                         buffer->size);
    if (size > limits.largest_buffer)
        return FAIL_NULL(CL_MEM_OBJECT_ALLOCATION_FAILURE,
                         "an image has at most %lu bytes, not %zu", limits.largest_buffer, size);
    struct host_memory contents = {
        host, {0, row, sides[1], sides[2], image.row_pitch, image.slice_pitch}};
    if (!(flags & CL_MEM_USE_HOST_PTR)) { /* so its maps are in memory of the driver's */
        image.row_pitch = row;
        image.slice_pitch = slice;
    }
    cl_mem made = new_memory(context, flags, buffer, 0, size, host);
    if (!made)
        return NULL;
    made->image = image;
    return give_filled(made, contents,
                       SEND(MSG_IMAGE, made->object.id, buffer ? buffer->object.id : 0, image.kind,
                            image.format.order, image.format.type, image.pixel_bytes, sides[0],
                            sides[1], sides[2]));
}

cl_mem clCreateImage(cl_context context, cl_bitfield flags, const cl_image_format *format,
                     const cl_image_desc *shape, void *host, cl_int *error_ret)
{
    ENTER_CREATE(error_ret);
    return create_image(context, flags, format, shape, host, CL_INVALID_IMAGE_DESCRIPTOR);
}

cl_mem clCreateImageWithProperties(cl_context context, const cl_ulong *properties,
                                   cl_bitfield flags, const cl_image_format *format,
                                   const cl_image_desc *shape, void *host, cl_int *error_ret)
{
    ENTER_CREATE(error_ret);
    if (check(context, CONTEXT) || check_memory_properties(properties))
        return NULL;
    cl_mem image = create_image(context, flags, format, shape, host, CL_INVALID_IMAGE_DESCRIPTOR);
    if (image)
        image->has_property_list = properties;
    return image;
}

cl_mem clCreateImage2D(cl_context context, cl_bitfield flags, const cl_image_format *format,
                       size_t width, size_t height, size_t row_pitch, void *host,
                       cl_int *error_ret)
{
    ENTER_CREATE(error_ret);
    cl_image_desc shape = {CL_MEM_OBJECT_IMAGE2D, width, height, .row_pitch = row_pitch};
    return create_image(context, flags, format, &shape, host, CL_INVALID_IMAGE_SIZE);
}

cl_mem clCreateImage3D(cl_context context, cl_bitfield flags, const cl_image_format *format,
                       size_t width, size_t height, size_t depth, size_t row_pitch,
                       size_t slice_pitch, void *host, cl_int *error_ret)
{
    ENTER_CREATE(error_ret);
    /* OpenCL 1.1 refuses a depth of 1, but later versions allow it. */
    cl_image_desc shape = {CL_MEM_OBJECT_IMAGE3D, width, height, depth, .row_pitch = row_pitch,
                           .slice_pitch = slice_pitch};
    return create_image(context, flags, format, &shape, host, CL_INVALID_IMAGE_SIZE);
}

cl_int check_image(cl_context context, cl_mem image)
{
    if (context ? check_in(context, image, MEMORY) : check(image, MEMORY))
        return current_call->status;
    if (!image->image.kind)
        return fail(CL_INVALID_MEM_OBJECT, "a buffer is given in place of an image");
    return CL_SUCCESS;
}

cl_int clGetImageInfo(cl_mem memory, cl_uint name, size_t capacity, void *value, size_t *size_ret)
{
    ENTER();
    struct query query = {capacity, value, size_ret};
    if (check_image(NULL, memory))
        return call.status;
    const struct image *image = &memory->image;
    switch (name) {
    case CL_IMAGE_FORMAT:
        return answer(query, &image->format, sizeof image->format);
    case CL_IMAGE_ELEMENT_SIZE:
        return ANSWER(query, size_t, image->pixel_bytes);
    case CL_IMAGE_ROW_PITCH:
        return ANSWER(query, size_t, image->row_pitch);
    case CL_IMAGE_SLICE_PITCH:
        return ANSWER(query, size_t, has_slices(image) ? image->slice_pitch : 0);
    case CL_IMAGE_WIDTH:
        return ANSWER(query, size_t, image->sides[0]);
    case CL_IMAGE_HEIGHT:
        return ANSWER(query, size_t, limit_of(image, 1) ? image->sides[1] : 0);
    case CL_IMAGE_DEPTH:
        return ANSWER(query, size_t, image->kind == CL_MEM_OBJECT_IMAGE3D ? image->sides[2] : 0);
    case CL_IMAGE_ARRAY_SIZE:
        return ANSWER(query, size_t, limit_of(image, 2) == LAYERS ? image->sides[2] : 0);
    case CL_IMAGE_BUFFER:
        return ANSWER(query, cl_mem, memory->parent);
    case CL_IMAGE_NUM_MIP_LEVELS:
    case CL_IMAGE_NUM_SAMPLES:
        return ANSWER(query, cl_uint, 0);
    default:
        return unknown_name();
    }
}
