/* Pixel formats: which OpenCL 1.2 defines, which the nodes share, and a colour's bytes in each. */
#include "driver.h"

enum component { RED, GREEN, BLUE, ALPHA };

/* In the order of their numbers, from CL_R on. An `x` only changes the border's colour. */
static const struct channel_order {
    size_t count;
    enum component components[4];
} orders[] = {
    {1, {RED}},
    {1, {ALPHA}},
    {2, {RED, GREEN}},
    {2, {RED, ALPHA}},
    {3, {RED, GREEN, BLUE}},
    {4, {RED, GREEN, BLUE, ALPHA}},
    {4, {BLUE, GREEN, RED, ALPHA}},
    {4, {ALPHA, RED, GREEN, BLUE}},
    {1, {RED}},              /* CL_INTENSITY */
    {1, {RED}},              /* CL_LUMINANCE */
    {1, {RED}},              /* CL_Rx */
    {2, {RED, GREEN}},       /* CL_RGx */
    {3, {RED, GREEN, BLUE}}, /* CL_RGBx */
};

/* In the order of their numbers, from CL_SNORM_INT8 on. */
static const struct channel_type {
    enum { SNORM, UNORM, PACKED, SIGNED, UNSIGNED, REAL } coding;
    size_t bytes;     /* of a channel, or if it is packed, of a pixel */
    unsigned bits[3]; /* of each packed channel, the highest first */
} types[] = {
    {SNORM, 1, {0}},        {SNORM, 2, {0}},        {UNORM, 1, {0}},           {UNORM, 2, {0}},
    {PACKED, 2, {5, 6, 5}}, {PACKED, 2, {5, 5, 5}}, {PACKED, 4, {10, 10, 10}},
    {SIGNED, 1, {0}},       {SIGNED, 2, {0}},       {SIGNED, 4, {0}},
    {UNSIGNED, 1, {0}},     {UNSIGNED, 2, {0}},     {UNSIGNED, 4, {0}},
    {REAL, 2, {0}},         {REAL, 4, {0}},
};

/* 0 if OpenCL 1.2 has no such format. */
size_t pixel_bytes(cl_image_format format)
{
    if (format.order - CL_R >= COUNT(orders) || format.type - CL_SNORM_INT8 >= COUNT(types))
        return 0;
    size_t count = orders[format.order - CL_R].count;
    struct channel_type type = types[format.type - CL_SNORM_INT8];
    bool is_grey = format.order == CL_INTENSITY || format.order == CL_LUMINANCE;
    bool is_reordered = format.order == CL_BGRA || format.order == CL_ARGB;
    if ((count == 3) != (type.coding == PACKED) || (is_reordered && type.bytes != 1) ||
        (is_grey && (type.coding == SIGNED || type.coding == UNSIGNED)))
        return 0;
    return type.coding == PACKED ? type.bytes : count * type.bytes;
}

cl_int check_format(const cl_image_format *format)
{
    if (!format)
        return fail(CL_INVALID_IMAGE_FORMAT_DESCRIPTOR, "the format is NULL");
    if (!pixel_bytes(*format))
        return fail(CL_INVALID_IMAGE_FORMAT_DESCRIPTOR,
                    "OpenCL 1.2 has no format of channel order %#x and channel type %#x",
                    format->order, format->type);
    return CL_SUCCESS;
}

static const cl_image_format *shared_formats(cl_uint kind, cl_bitfield flags, size_t *count)
{
    struct bytes listed =
        device_value(flags & CL_MEM_READ_ONLY ? READABLE_FORMATS : WRITABLE_FORMATS, kind);
    *count = listed.size / sizeof(cl_image_format);
    return (const void *)listed.start;
}

bool is_same_format(cl_image_format first, cl_image_format second)
{
    return first.order == second.order && first.type == second.type;
}

cl_int check_format_support(const struct image *image, cl_bitfield flags)
{
    size_t count;
    const cl_image_format *shared = shared_formats(image->kind, flags, &count);
    while (count--)
        if (is_same_format(shared[count], image->format))
            return CL_SUCCESS;
    return fail(CL_IMAGE_FORMAT_NOT_SUPPORTED,
                "some node cannot %s an %s of channel order %#x and channel type %#x",
                flags & CL_MEM_READ_ONLY ? "read" : "write", image_type_name(image->kind),
                image->format.order, image->format.type);
}

cl_int clGetSupportedImageFormats(cl_context context, cl_bitfield flags, cl_uint type,
                                  cl_uint capacity, cl_image_format *formats, cl_uint *count_ret)
{
    ENTER();
    if (check(context, CONTEXT) || check_memory_flags(flags))
        return call.status;
    if (!image_type_name(type))
        return fail(CL_INVALID_VALUE, "%#x is no type of image", type);
    if (formats && !capacity)
        return fail(CL_INVALID_VALUE, "the list has room for no entry");
    size_t count;
    cl_uint found = 0;
    const cl_image_format *shared = shared_formats(type, flags, &count);
    for (size_t index = 0; index < count; index++) {
        if (!pixel_bytes(shared[index])) /* it is a vendor's, or of a later version */
            continue;
        if (formats && found < capacity)
            formats[found] = shared[index];
        found++;
    }
    if (count_ret)
        *count_ret = found;
    return CL_SUCCESS;
}

static int64_t clamp(int64_t value, int64_t least, int64_t most)
{
    return value < least ? least : value > most ? most : value;
}

/* Scales a float by `most`, rounds to nearest even, and saturates. NaN gives 0. */
static int64_t normalize(uint32_t bits, int64_t least, int64_t most)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    if ((bits & 0x7FFFFFFF) > 0x7F800000)
        return 0;
    float size = value < 0 ? -value : value, scaled = (size < 2 ? size : 2) * (float)most;
    int64_t whole = (int64_t)scaled;
    float rest = scaled - (float)whole;
    whole += rest > 0.5f || (rest == 0.5f && whole % 2);
    return clamp(value < 0 ? -whole : whole, least, most);
}

/* Rounds a float to the nearest half, and a tie to the even one. */
static uint32_t to_half(uint32_t bits)
{
    uint32_t sign = bits >> 16 & 0x8000, exponent = bits >> 23 & 0xFF, fraction = bits & 0x7FFFFF;
    if (exponent > 142)
        return sign | (exponent == 0xFF && fraction ? 0x7E00 : 0x7C00);
    if (exponent < 102)
        return sign;
    bool is_normal = exponent > 112;
    uint32_t wide = (is_normal ? exponent - 112 : 1) << 23 | fraction;
    uint32_t dropped = is_normal ? 13 : 126 - exponent;
    /* A carry goes on into the exponent, and from the largest half to infinity. */
    return sign | (wide + (1u << (dropped - 1)) - 1 + (wide >> dropped & 1)) >> dropped;
}

static int64_t encode(struct channel_type type, uint32_t bits)
{
    int64_t most = ((int64_t)1 << 8 * type.bytes) - 1, most_signed = most / 2;
    switch (type.coding) {
    case SNORM:
        return normalize(bits, -most_signed - 1, most_signed);
    case UNORM:
        return normalize(bits, 0, most);
    case SIGNED:
        return clamp((int32_t)bits, -most_signed - 1, most_signed);
    case UNSIGNED:
        return clamp(bits, 0, most);
    default:
        return type.bytes == 2 ? to_half(bits) : bits;
    }
}

static void store(char *place, int64_t value, size_t bytes)
{
    if (bytes == 1)
        *place = (char)value;
    else if (bytes == 2)
        memcpy(place, &(uint16_t){(uint16_t)value}, bytes);
    else
        memcpy(place, &(uint32_t){(uint32_t)value}, bytes);
}

/* Converts four floats, ints or uints as write_imagef, write_imagei or write_imageui would. */
void color_to_pixel(char pixel[LARGEST_PIXEL], cl_image_format format, const void *color)
{
    struct channel_order order = orders[format.order - CL_R];
    struct channel_type type = types[format.type - CL_SNORM_INT8];
    uint32_t components[4];
    int64_t packed = 0;
    memcpy(components, color, sizeof components);
    for (size_t index = 0; index < order.count; index++) {
        uint32_t bits = components[order.components[index]];
        if (type.coding == PACKED)
            packed = packed << type.bits[index] | normalize(bits, 0, (1 << type.bits[index]) - 1);
        else
            store(pixel + index * type.bytes, encode(type, bits), type.bytes);
    }
    if (type.coding == PACKED)
        store(pixel, packed, type.bytes);
}
