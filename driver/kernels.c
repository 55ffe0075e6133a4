/* Kernel objects: makes them from the master's description, and answers queries about them. */
#include "driver.h"

static const char *table_text(struct bytes table, cl_uint name, cl_uint index)
{
    struct bytes text = table_value(table, name, index);
    return text.size > 1 ? text.start : "unnamed";
}

/* Asks the master only once for each kernel, since pyopencl makes a new object at every launch. */
static const struct signature *find_signature(cl_program program, const char *name)
{
    struct signature *signature;
    for (signature = program->signatures; signature; signature = signature->next)
        if (!strcmp(signature->name, name))
            return signature;
    struct bytes table;
    if (ask((struct message){.kind = MSG_KERNEL, .words[1] = WORDS(program->object.id),
                             .payload = name, .bytes = strlen(name)}, &table))
        return NULL;
    cl_uint count = (cl_uint)table_number(table, CL_KERNEL_NUM_ARGS, 0);
    if (!(signature = allocate(sizeof *signature + count * sizeof *signature->parameters))) {
        free(table.start);
        return NULL;
    }
    signature->table = table;
    signature->name = table_text(table, CL_KERNEL_FUNCTION_NAME, 0);
    signature->number = table_number(table, KERNEL_NUMBER, 0);
    signature->largest_group = table_number(table, KERNEL_LARGEST_GROUP, 0);
    signature->local_bytes = table_number(table, CL_KERNEL_LOCAL_MEM_SIZE, 0);
    table_sizes(table, CL_KERNEL_COMPILE_WORK_GROUP_SIZE, signature->required_group);
    signature->may_print = table_number(table, KERNEL_MAY_PRINT, 0);
    signature->count = count;
    for (cl_uint index = 0; index < count; index++)
        signature->parameters[index] = (struct parameter){
            table_number(table, ARGUMENT_KIND, index), table_number(table, ARGUMENT_SIZE, index),
            table_number(table, ARGUMENT_IMAGE, index), table_number(table, ARGUMENT_ACCESS, index),
            table_text(table, CL_KERNEL_ARG_NAME, index)};
    signature->next = program->signatures;
    return program->signatures = signature;
}

static void destroy_kernel(void *object)
{
    cl_kernel kernel = object;
    for (cl_uint index = 0; index < kernel->signature->count; index++)
        free(kernel->arguments[index].value);
    kernel->program->kernels--;
    drop(kernel->program);
}

/* The caller holds the kernel. */
static cl_kernel new_kernel(cl_program program, const char *name)
{
    if (program->is_building)
        return FAIL_NULL(CL_INVALID_PROGRAM_EXECUTABLE, "another thread is building the program");
    hold(program);
    program->kernels++; /* already, so that no build starts while the master is asked */
    const struct signature *signature = find_signature(program, name);
    cl_kernel kernel = NULL;
    if (signature)
        kernel = new_object(KERNEL, sizeof *kernel + signature->count * sizeof *kernel->arguments,
                            program->object.context, destroy_kernel);
    if (kernel) {
        kernel->program = program;
        kernel->signature = signature;
    } else {
        program->kernels--;
        drop(program);
    }
    return kernel;
}

cl_kernel clCreateKernel(cl_program program, const char *name, cl_int *error_ret)
{
    ENTER_CREATE(error_ret);
    if (check(program, PROGRAM))
        return NULL;
    if (!name)
        return FAIL_NULL(CL_INVALID_VALUE, "the kernel's name is NULL");
    cl_kernel kernel = new_kernel(program, name);
    return kernel ? give(kernel) : NULL;
}

/* Makes a kernel for each of `count` names that semicolons divide, or none at all. */
static void create_kernels(cl_program program, char *names, cl_uint count, cl_kernel *kernels)
{
    cl_uint made = 0;
    while (made < count && (kernels[made] = new_kernel(program, strsep(&names, ";"))))
        made++;
    for (cl_uint index = 0; index < made; index++) {
        if (made == count)
            give(kernels[index]);
        else
            drop(kernels[index]);
    }
}

cl_int clCreateKernelsInProgram(cl_program program, cl_uint capacity, cl_kernel *kernels,
                                cl_uint *count_ret)
{
    ENTER();
    struct bytes names;
    if (check(program, PROGRAM) || ask_program_info(program, CL_PROGRAM_KERNEL_NAMES, &names))
        return call.status;
    cl_uint count = *names.start != '\0';
    for (const char *at = names.start; *at; at++)
        count += *at == ';';
    if (kernels && capacity < count)
        fail(CL_INVALID_VALUE, "the program has %u kernels, and there is room for %u", count,
             capacity);
    else if (kernels)
        create_kernels(program, names.start, count, kernels);
    free(names.start);
    if (count_ret && !call.status)
        *count_ret = count;
    return call.status;
}

cl_kernel clCloneKernel(cl_kernel source, cl_int *error_ret)
{
    ENTER_CREATE(error_ret);
    cl_kernel kernel;
    if (check(source, KERNEL) || !(kernel = new_kernel(source->program, source->signature->name)))
        return NULL;
    for (cl_uint index = 0; index < kernel->signature->count; index++) {
        struct argument argument = source->arguments[index];
        if (set_argument(&kernel->arguments[index], argument)) {
            drop(kernel);
            return NULL;
        }
    }
    return give(kernel);
}

cl_int clRetainKernel(cl_kernel kernel)
{
    ENTER();
    return retain(kernel, KERNEL);
}

cl_int clReleaseKernel(cl_kernel kernel)
{
    ENTER();
    return release(kernel, KERNEL);
}

cl_int clGetKernelInfo(cl_kernel kernel, cl_uint name, size_t capacity, void *value,
                       size_t *size_ret)
{
    ENTER();
    struct query query = {capacity, value, size_ret};
    if (check(kernel, KERNEL))
        return call.status;
    switch (name) {
    case CL_KERNEL_REFERENCE_COUNT:
        return ANSWER(query, cl_uint, kernel->object.retained);
    case CL_KERNEL_CONTEXT:
        return ANSWER(query, cl_context, kernel->object.context);
    case CL_KERNEL_PROGRAM:
        return ANSWER(query, cl_program, kernel->program);
    case CL_KERNEL_FUNCTION_NAME:
    case CL_KERNEL_NUM_ARGS:
    case CL_KERNEL_ATTRIBUTES:
        return answer_from(query, kernel->signature->table, name, 0);
    default:
        return unknown_name();
    }
}

cl_int clGetKernelWorkGroupInfo(cl_kernel kernel, cl_device_id device, cl_uint name,
                                size_t capacity, void *value, size_t *size_ret)
{
    ENTER();
    struct query query = {capacity, value, size_ret};
    if (check(kernel, KERNEL) || (device && check_device(device)))
        return call.status;
    if (name == CL_KERNEL_LOCAL_MEM_SIZE)
        return ANSWER(query, cl_ulong, local_bytes(kernel));
    if (name < CL_KERNEL_WORK_GROUP_SIZE || name > CL_KERNEL_PRIVATE_MEM_SIZE)
        return unknown_name();
    return answer_from(query, kernel->signature->table, name, 0);
}

cl_int clGetKernelArgInfo(cl_kernel kernel, cl_uint index, cl_uint name, size_t capacity,
                          void *value, size_t *size_ret)
{
    ENTER();
    if (check(kernel, KERNEL) || check_argument_index(kernel, index))
        return call.status;
    if (name < CL_KERNEL_ARG_ADDRESS_QUALIFIER || name > CL_KERNEL_ARG_NAME)
        return unknown_name();
    struct bytes found = table_value(kernel->signature->table, name, index);
    if (!found.start) /* libraries try this, and do without */
        return fail_quietly(CL_KERNEL_ARG_INFO_NOT_AVAILABLE);
    return answer((struct query){capacity, value, size_ret}, found.start, found.size);
}
