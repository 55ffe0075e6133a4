/* Programs. The master has their source and their builds, and answers for them. */
#include "driver.h"

#include <stdio.h>
#include <unistd.h>

static void forget_signatures(void *object)
{
    cl_program program = object;
    while (program->signatures) {
        struct signature *signature = program->signatures;
        program->signatures = signature->next;
        free(signature->table.start);
        free(signature);
    }
}

static cl_program new_program(cl_context context)
{
    return new_object(PROGRAM, sizeof(struct _cl_program), context, forget_signatures);
}

/* Closes a stream from open_memstream, which leaves what was written in `text`. */
static cl_int close_text(FILE *stream, struct bytes *text)
{
    bool has_failed = ferror(stream);
    if (fclose(stream) || has_failed) {
        free(text->start);
        return out_of_memory();
    }
    return CL_SUCCESS;
}

cl_program clCreateProgramWithSource(cl_context context, cl_uint count, const char **strings,
                                     const size_t *lengths, cl_int *error_ret)
{
    ENTER_CREATE(error_ret);
    if (check(context, CONTEXT))
        return NULL;
    if (!count || !strings)
        return FAIL_NULL(CL_INVALID_VALUE, "the list of strings is empty or NULL");
    for (cl_uint index = 0; index < count; index++)
        if (!strings[index])
            return FAIL_NULL(CL_INVALID_VALUE, "string %u is NULL", index);
    struct bytes source;
    FILE *stream = open_memstream(&source.start, &source.size);
    if (!stream) {
        out_of_memory();
        return NULL;
    }
    /* Programs often count a string's NUL, or more, in its length. */
    for (cl_uint index = 0; index < count; index++) {
        const char *string = strings[index];
        bool has_length = lengths && lengths[index];
        fwrite(string, 1, has_length ? strnlen(string, lengths[index]) : strlen(string), stream);
    }
    if (close_text(stream, &source))
        return NULL;
    cl_program program = new_program(context);
    if (program) {
        struct message message = {.kind = MSG_SOURCE, .words = {WORDS(program->object.id)},
                                  .payload = source.start, .bytes = source.size};
        program = give_if_sent(program, send_message(&message));
    }
    free(source.start);
    return program;
}

cl_program clCreateProgramWithBinary(cl_context context, cl_uint count, const cl_device_id *devices,
                                     const size_t *lengths, const unsigned char **binaries,
                                     cl_int *statuses_ret, cl_int *error_ret)
{
    ENTER_CREATE(error_ret);
    if (check(context, CONTEXT) || check_devices(count, devices))
        return NULL;
    if (!count || !lengths || !binaries)
        return FAIL_NULL(CL_INVALID_VALUE, "the devices, the lengths or the binaries are NULL");
    for (cl_uint index = 0; index < count && !call.status; index++)
        if (!lengths[index] || !binaries[index])
            fail(CL_INVALID_VALUE, "binary %u is empty or NULL", index);
    cl_program program = call.status ? NULL : new_program(context);
    if (program) { /* every entry of the list is the same device, so the first binary serves */
        struct message message = {.kind = MSG_BINARY, .words[1] = WORDS(program->object.id),
                                  .payload = binaries[0], .bytes = lengths[0]};
        program = give_if_sent(program, ask(message, NULL));
    }
    for (cl_uint index = 0; statuses_ret && index < count; index++)
        statuses_ret[index] = call.status;
    return program;
}

/* Gives the ids of some programs, to be freed. */
static uint64_t *list_programs(cl_context context, cl_uint count, const cl_program *programs)
{
    for (cl_uint index = 0; index < count; index++)
        if (check_in(context, programs[index], PROGRAM))
            return NULL;
    uint64_t *ids = allocate(count * sizeof *ids);
    for (cl_uint index = 0; ids && index < count; index++)
        ids[index] = programs[index]->object.id;
    return ids;
}

/* Builds are waited for, so the callback runs before the call returns. */
static void notify_of_build(cl_program program, program_notify *notify, void *data)
{
    struct callback *callback;
    if (notify && (callback = new_callback(ON_BUILD, (any_function *)notify, program, data)))
        schedule(callback);
}

/* The payload of BUILD and COMPILE. Includes are looked for where the program is now. */
static cl_int describe_build(struct bytes *text, const char *options, cl_uint count,
                             const char **names)
{
    FILE *stream = open_memstream(&text->start, &text->size);
    if (!stream)
        return out_of_memory();
    char *directory = getcwd(NULL, 0);
    fputs(directory ? directory : "/", stream);
    free(directory);
    if (options)
        fprintf(stream, "%c%s", '\0', options);
    for (cl_uint index = 0; index < count; index++)
        fprintf(stream, "%c%s", '\0', names[index]);
    return close_text(stream, text);
}

static cl_int build(cl_program program, enum message_kind kind, const char *options,
                    struct words headers, const char **names, program_notify *notify, void *data)
{
    struct bytes text;
    if (program->is_building)
        return fail(CL_INVALID_OPERATION, "another thread is building the program");
    if (program->kernels)
        return fail(CL_INVALID_OPERATION, "the program still has %zu kernels; release them first",
                    program->kernels);
    if (describe_build(&text, options, (cl_uint)headers.count, names))
        return CL_OUT_OF_HOST_MEMORY;
    forget_signatures(hold(program));
    program->is_building = true;
    cl_int status = ask((struct message){.kind = kind, .words[1] = WORDS(program->object.id),
                                         .words[2] = headers, .payload = text.start,
                                         .bytes = text.size}, NULL);
    program->is_building = false;
    free(text.start);
    notify_of_build(program, notify, data);
    drop(program);
    return status;
}

cl_int clBuildProgram(cl_program program, cl_uint count, const cl_device_id *devices,
                      const char *options, program_notify *notify, void *data)
{
    ENTER();
    if (check(program, PROGRAM) || check_devices(count, devices) || check_user_data(notify, data))
        return call.status;
    return build(program, MSG_BUILD, options, (struct words){NULL, 0}, NULL, notify, data);
}

cl_int clCompileProgram(cl_program program, cl_uint count, const cl_device_id *devices,
                        const char *options, cl_uint header_count, const cl_program *headers,
                        const char **names, program_notify *notify, void *data)
{
    ENTER();
    if (check(program, PROGRAM) || check_devices(count, devices) || check_user_data(notify, data))
        return call.status;
    if (!header_count != !headers || !header_count != !names)
        return fail(CL_INVALID_VALUE, "the lists of %u headers and their names must %sbe NULL",
                    header_count, header_count ? "not " : "");
    for (cl_uint index = 0; index < header_count; index++)
        if (!names[index])
            return fail(CL_INVALID_VALUE, "the name of header %u is NULL", index);
    uint64_t *ids = list_programs(program->object.context, header_count, headers);
    if (ids)
        build(program, MSG_COMPILE, options ? options : "", (struct words){ids, header_count},
              names, notify, data);
    free(ids);
    return call.status;
}

cl_program clLinkProgram(cl_context context, cl_uint count, const cl_device_id *devices,
                         const char *options, cl_uint input_count, const cl_program *inputs,
                         program_notify *notify, void *data, cl_int *error_ret)
{
    ENTER_CREATE(error_ret);
    if (check(context, CONTEXT) || check_devices(count, devices) || check_user_data(notify, data))
        return NULL;
    if (!input_count || !inputs)
        return FAIL_NULL(CL_INVALID_VALUE, "the list of programs is empty or NULL");
    uint64_t *ids = list_programs(context, input_count, inputs);
    cl_program program = ids ? new_program(context) : NULL;
    if (program) {
        struct message message = {.kind = MSG_LINK, .words[1] = WORDS(program->object.id),
                                  .words[2] = {ids, input_count}, .payload = options,
                                  .bytes = options ? strlen(options) : 0};
        cl_int status = ask(message, NULL);
        /* After a failed link there is a program too, for its log. */
        program = give_if_sent(program, status == CL_LINK_PROGRAM_FAILURE ? CL_SUCCESS : status);
    }
    free(ids);
    if (program)
        notify_of_build(program, notify, data);
    return program;
}

cl_int clRetainProgram(cl_program program)
{
    ENTER();
    return retain(program, PROGRAM);
}

cl_int clReleaseProgram(cl_program program)
{
    ENTER();
    return release(program, PROGRAM);
}

cl_int ask_program_info(cl_program program, cl_uint name, struct bytes *value)
{
    return ask((struct message){.kind = MSG_PROGRAM_INFO,
                                .words[1] = WORDS(program->object.id, name)}, value);
}

static cl_int answer_from_master(struct query query, cl_program program, cl_uint name)
{
    struct bytes value;
    if (ask_program_info(program, name, &value))
        return current_call->status;
    cl_int status = answer(query, value.start, value.size);
    free(value.start);
    return status;
}

/* The value is a list of one pointer, which the program sets to say where it wants the binary. */
static cl_int answer_binary(struct query query, cl_program program)
{
    char *target = NULL;
    struct bytes binary;
    if (query.value && query.capacity >= sizeof target)
        memcpy(&target, query.value, sizeof target);
    if (target) {
        if (ask_program_info(program, CL_PROGRAM_BINARIES, &binary))
            return current_call->status;
        memcpy(target, binary.start, binary.size);
        free(binary.start);
    }
    return ANSWER(query, char *, target);
}

cl_int clGetProgramInfo(cl_program program, cl_uint name, size_t capacity, void *value,
                        size_t *size_ret)
{
    ENTER();
    struct query query = {capacity, value, size_ret};
    if (check(program, PROGRAM))
        return call.status;
    switch (name) {
    case CL_PROGRAM_REFERENCE_COUNT:
        return ANSWER(query, cl_uint, program->object.retained);
    case CL_PROGRAM_CONTEXT:
        return ANSWER(query, cl_context, program->object.context);
    case CL_PROGRAM_NUM_DEVICES:
        return ANSWER(query, cl_uint, 1);
    case CL_PROGRAM_DEVICES:
        return ANSWER(query, cl_device_id, the_device);
    case CL_PROGRAM_BINARIES:
        return answer_binary(query, program);
    case CL_PROGRAM_SOURCE:
    case CL_PROGRAM_BINARY_SIZES:
    case CL_PROGRAM_NUM_KERNELS:
    case CL_PROGRAM_KERNEL_NAMES:
        return answer_from_master(query, program, name);
    case CL_PROGRAM_IL:
        return answer(query, NULL, 0);
    case CL_PROGRAM_SCOPE_GLOBAL_CTORS_PRESENT:
    case CL_PROGRAM_SCOPE_GLOBAL_DTORS_PRESENT:
        return ANSWER(query, cl_bool, CL_FALSE);
    default:
        return unknown_name();
    }
}

cl_int clGetProgramBuildInfo(cl_program program, cl_device_id device, cl_uint name, size_t capacity,
                             void *value, size_t *size_ret)
{
    ENTER();
    struct query query = {capacity, value, size_ret};
    if (check(program, PROGRAM) || check_device(device))
        return call.status;
    if (name == CL_PROGRAM_BUILD_STATUS && program->is_building)
        return ANSWER(query, cl_int, CL_BUILD_IN_PROGRESS);
    if (name == CL_PROGRAM_BUILD_GLOBAL_VARIABLE_TOTAL_SIZE)
        return ANSWER(query, size_t, 0);
    if (name < CL_PROGRAM_BUILD_STATUS || name > CL_PROGRAM_BINARY_TYPE)
        return unknown_name();
    return answer_from_master(query, program, name);
}
