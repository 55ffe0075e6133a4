/* The commands that read, write, copy and fill images. Each turns its pixels into a box. */
#include "driver.h"

cl_int check_image_command(const struct command *command, cl_mem image)
{
    if (check_command(command) || check_image_support())
        return current_call->status;
    return check_image(command->queue->object.context, image);
}

/* Finds a region's bytes among the image's packed ones, and if asked, where its maps have them. */
cl_int image_box(struct box *box, struct box *mapped, cl_mem memory, const size_t *origin,
                 const size_t *region)
{
    const struct image *image = &memory->image;
    if (!origin || !region)
        return fail(CL_INVALID_VALUE, "the origin or the region is NULL");
    /* The second coordinate in an array of rows counts layers, which are slices here. */
    size_t y = image->kind == CL_MEM_OBJECT_IMAGE1D_ARRAY ? 2 : 1, z = 3 - y;
    const size_t *sides = image->sides;
    size_t start[3] = {origin[0], origin[y], origin[z]};
    size_t size[3] = {region[0], region[y], region[z]};
    for (size_t axis = 0; axis < 3; axis++)
        if (!size[axis] || start[axis] > sides[axis] || size[axis] > sides[axis] - start[axis])
            return fail(CL_INVALID_VALUE,
                        "the region %zu x %zu x %zu at (%zu, %zu, %zu) is empty, or does not fit "
                        "in an image of %zu x %zu x %zu",
                        region[0], region[1], region[2], origin[0], origin[1], origin[2], sides[0],
                        sides[y], sides[z]);
    size_t row = sides[0] * image->pixel_bytes;
    start[0] *= image->pixel_bytes;
    size[0] *= image->pixel_bytes;
    if (mapped && place_box(mapped, "host's", start, size, image->row_pitch, image->slice_pitch))
        return CL_INVALID_VALUE;
    return place_box(box, "image's", start, size, row, row * sides[1]);
}

static cl_int transfer(struct command *command, cl_mem image, const size_t *origin,
                       const size_t *region, size_t row_pitch, size_t slice_pitch,
                       const void *pointer)
{
    struct box box, host_box;
    /* OpenCL wants a slice pitch of 0 where there are no slices, but common drivers ignore it. */
    if (check_image_command(command, image) || image_box(&box, NULL, image, origin, region) ||
        place_box(&host_box, "host's", (size_t[3]){0}, (size_t[]){box.width, box.height, box.depth},
                  row_pitch, has_slices(&image->image) ? slice_pitch : 0))
        return current_call->status;
    return submit_transfer(command, image, box, pointer, host_box);
}

cl_int clEnqueueReadImage(cl_command_queue queue, cl_mem image, cl_bool is_blocking,
                          const size_t *origin, const size_t *region, size_t row_pitch,
                          size_t slice_pitch, void *pointer, cl_uint wait_count,
                          const cl_event *waits, cl_event *event_ret)
{
    ENTER();
    struct command command = COMMAND(CL_COMMAND_READ_IMAGE);
    command.is_blocking = is_blocking;
    return transfer(&command, image, origin, region, row_pitch, slice_pitch, pointer);
}

cl_int clEnqueueWriteImage(cl_command_queue queue, cl_mem image, cl_bool is_blocking,
                           const size_t *origin, const size_t *region, size_t row_pitch,
                           size_t slice_pitch, const void *pointer, cl_uint wait_count,
                           const cl_event *waits, cl_event *event_ret)
{
    ENTER();
    struct command command = COMMAND(CL_COMMAND_WRITE_IMAGE);
    command.is_blocking = is_blocking;
    return transfer(&command, image, origin, region, row_pitch, slice_pitch, pointer);
}

cl_int clEnqueueFillImage(cl_command_queue queue, cl_mem image, const void *color,
                          const size_t *origin, const size_t *region, cl_uint wait_count,
                          const cl_event *waits, cl_event *event_ret)
{
    ENTER();
    struct command command = COMMAND(CL_COMMAND_FILL_IMAGE);
    struct box box;
    if (check_image_command(&command, image) || image_box(&box, NULL, image, origin, region))
        return call.status;
    if (!color)
        return fail(CL_INVALID_VALUE, "the colour is NULL");
    char pixel[LARGEST_PIXEL];
    color_to_pixel(pixel, image->image.format, color);
    return submit_fill(&command, image, box, pixel, image->image.pixel_bytes);
}

cl_int clEnqueueCopyImage(cl_command_queue queue, cl_mem source, cl_mem target,
                          const size_t *source_origin, const size_t *target_origin,
                          const size_t *region, cl_uint wait_count, const cl_event *waits,
                          cl_event *event_ret)
{
    ENTER();
    struct command command = COMMAND(CL_COMMAND_COPY_IMAGE);
    struct box from, to;
    if (check_image_command(&command, source) || check_image(queue->object.context, target))
        return call.status;
    if (!is_same_format(source->image.format, target->image.format))
        return fail(CL_IMAGE_FORMAT_MISMATCH, "the source and the target differ in format");
    if (image_box(&from, NULL, source, source_origin, region) ||
        image_box(&to, NULL, target, target_origin, region))
        return call.status;
    return submit_copy(&command, source, from, target, to);
}

static cl_int copy_with_buffer(struct command *command, cl_mem image, const size_t *origin,
                               const size_t *region, cl_mem buffer, size_t offset)
{
    struct box box;
    if (check_image_command(command, image) ||
        check_buffer(command->queue->object.context, buffer))
        return current_call->status;
    if (image->parent == buffer)
        return fail(CL_INVALID_MEM_OBJECT, "the image was made from this very buffer");
    if (image_box(&box, NULL, image, origin, region))
        return CL_INVALID_VALUE;
    struct box run = run_box(offset, box_bytes(box));
    if (command->type == CL_COMMAND_COPY_IMAGE_TO_BUFFER)
        return submit_copy(command, image, box, buffer, run);
    return submit_copy(command, buffer, run, image, box);
}

cl_int clEnqueueCopyImageToBuffer(cl_command_queue queue, cl_mem image, cl_mem buffer,
                                  const size_t *origin, const size_t *region, size_t offset,
                                  cl_uint wait_count, const cl_event *waits, cl_event *event_ret)
{
    ENTER();
    struct command command = COMMAND(CL_COMMAND_COPY_IMAGE_TO_BUFFER);
    return copy_with_buffer(&command, image, origin, region, buffer, offset);
}

cl_int clEnqueueCopyBufferToImage(cl_command_queue queue, cl_mem buffer, cl_mem image,
                                  size_t offset, const size_t *origin, const size_t *region,
                                  cl_uint wait_count, const cl_event *waits, cl_event *event_ret)
{
    ENTER();
    struct command command = COMMAND(CL_COMMAND_COPY_BUFFER_TO_IMAGE);
    return copy_with_buffer(&command, image, origin, region, buffer, offset);
}
