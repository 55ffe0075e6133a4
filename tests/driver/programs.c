/* Programs, kernels, their arguments and their launches. */
#include "cases.h"

#define SET "kernel void set(global int *out) { *out = VALUE; }"
#define BUILD_INFO(type, program, name) INFO(type, clGetProgramBuildInfo, program, device, name)

/* Runs the program's kernel `set`. */
static int value_set_by(cl_program program)
{
    cl_kernel kernel = MADE(clCreateKernel(program, "set", &error));
    cl_mem buffer = new_buffer(0, sizeof(int), NULL);
    int value;
    OK(clSetKernelArg(kernel, 0, sizeof buffer, &buffer));
    OK(clEnqueueTask(queue, kernel, NO_EVENTS));
    OK(clReleaseKernel(kernel));
    OK(clEnqueueReadBuffer(queue, buffer, true, 0, sizeof value, &value, NO_EVENTS));
    return value;
}

static void keep_build_status(cl_program program, void *kept)
{
    *(cl_int *)kept = BUILD_INFO(cl_int, program, CL_PROGRAM_BUILD_STATUS);
}

CASE(a_source_is_joined_from_its_strings)
{
    const char *strings[] = {"one ignored", " two", " three\0after"};
    size_t lengths[] = {3, 0, 12};
    cl_program program = MADE(clCreateProgramWithSource(context, 3, strings, lengths, &error));
    CHECK(!strcmp(TEXT(clGetProgramInfo, program, CL_PROGRAM_SOURCE), "one two three"));
    EQUAL(INFO(cl_context, clGetProgramInfo, program, CL_PROGRAM_CONTEXT), context);
    EQUAL(INFO(cl_device_id, clGetProgramInfo, program, CL_PROGRAM_DEVICES), device);
    EQUAL(BUILD_INFO(cl_int, program, CL_PROGRAM_BUILD_STATUS), CL_BUILD_NONE);
    REFUSED(clCreateKernel(program, "one", &error), CL_INVALID_PROGRAM_EXECUTABLE);
    EQUAL(clCreateKernelsInProgram(program, 0, NULL, NULL), CL_INVALID_PROGRAM_EXECUTABLE);
    EQUAL(clGetProgramInfo(program, CL_PROGRAM_BUILD_LOG, 0, NULL, NULL), CL_INVALID_VALUE);
    EQUAL(clBuildProgram(program, 1, NULL, NULL, NULL, NULL), CL_INVALID_VALUE);
    EQUAL(clBuildProgram(program, 0, NULL, NULL, NULL, text), CL_INVALID_VALUE);
    EQUAL(clBuildProgram(program, 1, (cl_device_id *)&queue, NULL, NULL, NULL), CL_INVALID_DEVICE);
    OK(clReleaseProgram(program));
    strings[1] = NULL;
    REFUSED(clCreateProgramWithSource(context, 3, strings, NULL, &error), CL_INVALID_VALUE);
    REFUSED(clCreateProgramWithSource(context, 0, strings, NULL, &error), CL_INVALID_VALUE);
}

CASE(a_program_is_built_again_and_loaded_from_its_binary)
{
    cl_program program = new_program(SET);
    cl_int status = 9;
    EQUAL(clBuildProgram(program, 0, NULL, NULL, keep_build_status, &status),
          CL_BUILD_PROGRAM_FAILURE);
    EQUAL(status, CL_BUILD_ERROR);
    CHECK(strstr(TEXT(clGetProgramBuildInfo, program, device, CL_PROGRAM_BUILD_LOG), "VALUE"));
    OK(clBuildProgram(program, 1, &device, "-DVALUE=1", keep_build_status, &status));
    EQUAL(status, CL_BUILD_SUCCESS);
    EQUAL(value_set_by(program), 1);
    cl_kernel kernel = MADE(clCreateKernel(program, "set", &error));
    EQUAL(clBuildProgram(program, 0, NULL, "-DVALUE=2", NULL, NULL), CL_INVALID_OPERATION);
    OK(clReleaseKernel(kernel));
    OK(clBuildProgram(program, 0, NULL, "-DVALUE=2", NULL, NULL));
    EQUAL(value_set_by(program), 2);

    size_t size = INFO(size_t, clGetProgramInfo, program, CL_PROGRAM_BINARY_SIZES);
    const unsigned char *binary = new_memory(size);
    OK(clGetProgramInfo(program, CL_PROGRAM_BINARIES, sizeof binary, &binary, NULL));
    cl_program loaded =
        MADE(clCreateProgramWithBinary(context, 1, &device, &size, &binary, &status, &error));
    OK(status);
    OK(clBuildProgram(loaded, 0, NULL, NULL, NULL, NULL));
    EQUAL(value_set_by(loaded), 2);
    OK(clReleaseProgram(loaded));
    size /= 2;
    REFUSED(clCreateProgramWithBinary(context, 1, &device, &size, &binary, &status, &error),
            CL_INVALID_BINARY);
    EQUAL(status, CL_INVALID_BINARY);
    size = 0;
    REFUSED(clCreateProgramWithBinary(context, 1, &device, &size, &binary, NULL, &error),
            CL_INVALID_VALUE);
}

CASE(programs_are_compiled_and_linked_with_both_kinds_of_header)
{
    char folder[] = "includesXXXXXX";
    CHECK(mkdtemp(folder) && !chdir(folder));
    FILE *file = fopen("here.h", "w");
    fputs("#define HERE 40\n", file);
    fclose(file);
    cl_program header = new_program("int two(void);\n#define VALUE (HERE + two())\n");
    cl_program units[] = {new_program("#include \"here.h\"\n#include \"given.h\"\n" SET),
                          new_program("int two(void) { return 2; }")};
    const char *name = "given.h";
    EQUAL(clCompileProgram(units[0], 0, NULL, "", 1, &header, NULL, NULL, NULL), CL_INVALID_VALUE);
    OK(clCompileProgram(units[0], 0, NULL, NULL, 1, &header, &name, NULL, NULL));
    OK(clCompileProgram(units[1], 0, NULL, "", 0, NULL, NULL, NULL, NULL));
    cl_int status = 9;
    cl_program linked =
        MADE(clLinkProgram(context, 0, NULL, NULL, 2, units, keep_build_status, &status, &error));
    EQUAL(status, CL_BUILD_SUCCESS);
    EQUAL(value_set_by(linked), 42);
    OK(clReleaseProgram(linked));
    linked = clLinkProgram(context, 0, NULL, NULL, 1, units, NULL, NULL, &error);
    EQUAL(error, CL_LINK_PROGRAM_FAILURE);
    CHECK(strstr(TEXT(clGetProgramBuildInfo, linked, device, CL_PROGRAM_BUILD_LOG), "two"));
    OK(clReleaseProgram(linked));
    REFUSED(clLinkProgram(context, 0, NULL, "", 1, &header, 0, 0, &error), CL_INVALID_OPERATION);
    REFUSED(clLinkProgram(context, 0, NULL, "", 0, NULL, NULL, NULL, &error), CL_INVALID_VALUE);
}

CASE(kernels_describe_themselves)
{
    cl_kernel kernel = new_kernel("mix"), all[5];
    cl_program program = INFO(cl_program, clGetKernelInfo, kernel, CL_KERNEL_PROGRAM);
    CHECK(!strcmp(TEXT(clGetKernelInfo, kernel, CL_KERNEL_FUNCTION_NAME), "mix"));
    EQUAL(INFO(cl_uint, clGetKernelInfo, kernel, CL_KERNEL_NUM_ARGS), 5);
    EQUAL(INFO(cl_context, clGetKernelInfo, kernel, CL_KERNEL_CONTEXT), context);
    CHECK(!strcmp(TEXT(clGetKernelArgInfo, kernel, 2, CL_KERNEL_ARG_NAME), "scratch"));
    EQUAL(INFO(cl_uint, clGetKernelArgInfo, kernel, 2, CL_KERNEL_ARG_ADDRESS_QUALIFIER),
          CL_KERNEL_ARG_ADDRESS_LOCAL);
    EQUAL(clGetKernelArgInfo(kernel, 5, CL_KERNEL_ARG_NAME, 0, NULL, NULL), CL_INVALID_ARG_INDEX);
    EQUAL(clGetKernelInfo(kernel, 1, 0, NULL, NULL), CL_INVALID_VALUE);
    cl_ulong own = INFO(cl_ulong, clGetKernelWorkGroupInfo, kernel, NULL, CL_KERNEL_LOCAL_MEM_SIZE);
    OK(clSetKernelArg(kernel, 2, 100, NULL));
    EQUAL(INFO(cl_ulong, clGetKernelWorkGroupInfo, kernel, device, CL_KERNEL_LOCAL_MEM_SIZE),
          own + 100);
    REFUSED(clCreateKernel(program, "missing", &error), CL_INVALID_KERNEL_NAME);
    REFUSED(clCreateKernel(program, NULL, &error), CL_INVALID_VALUE);
    cl_uint count;
    EQUAL(clCreateKernelsInProgram(program, 4, all, NULL), CL_INVALID_VALUE);
    OK(clCreateKernelsInProgram(program, 5, all, &count));
    EQUAL(count, 5);
    char names[64] = "";
    for (cl_uint index = 0; index < count; index++) {
        strcat(strcat(names, index ? ";" : ""),
               TEXT(clGetKernelInfo, all[index], CL_KERNEL_FUNCTION_NAME));
        OK(clReleaseKernel(all[index]));
    }
    CHECK(!strcmp(names, TEXT(clGetProgramInfo, program, CL_PROGRAM_KERNEL_NAMES)));
}

CASE(arguments_of_every_kind_are_captured_at_the_launch)
{
    cl_kernel kernel = new_kernel("mix");
    cl_mem in = numbered_buffer(8, 0), out = new_buffer(0, 32, NULL), last = new_buffer(0, 32, NULL);
    cl_int3 vector = {{0, 0, 100}};
    struct {
        cl_char small;
        cl_int4 wide;
    } pair = {10, {{0, 0, 0, 1000}}};
    cl_event gate = new_user_event();
    OK(clSetKernelArg(kernel, 0, sizeof out, &out));
    OK(clSetKernelArg(kernel, 1, sizeof in, &in));
    OK(clSetKernelArg(kernel, 2, 4 * sizeof(int), NULL));
    OK(clSetKernelArg(kernel, 3, sizeof vector, &vector));
    OK(clSetKernelArg(kernel, 4, sizeof pair, &pair));
    cl_kernel clone = MADE(clCloneKernel(kernel, &error));
    OK(clEnqueueNDRangeKernel(queue, kernel, 1, NULL, SIZES(8), SIZES(4), 1, &gate, NULL));
    vector.z = 0;
    OK(clSetKernelArg(kernel, 3, sizeof vector, &vector));
    OK(clSetKernelArg(clone, 0, sizeof last, &last));
    OK(clSetKernelArg(clone, 1, sizeof in, NULL));
    OK(clEnqueueNDRangeKernel(queue, clone, 1, NULL, SIZES(8), SIZES(4), NO_EVENTS));
    OK(clReleaseKernel(clone));
    OK(clSetUserEventStatus(gate, CL_COMPLETE));
    int found[8];
    OK(clEnqueueReadBuffer(queue, out, true, 0, sizeof found, found, NO_EVENTS));
    for (int index = 0; index < 8; index++)
        EQUAL(found[index], 1110 + (index ^ 3));
    check_buffer(last, 1, 1109);

    OK(clSetKernelArg(kernel, 2, SIZE_MAX, NULL));
    EQUAL(clEnqueueTask(queue, kernel, NO_EVENTS), CL_OUT_OF_RESOURCES);
}

CASE(arguments_are_checked)
{
    cl_kernel kernel = new_kernel("mix");
    cl_mem buffer = MADE(clCreateBuffer(context, 0, 4, NULL, &error));
    uintptr_t stray = 0x1234;
    EQUAL(clSetKernelArg(kernel, 5, 4, text), CL_INVALID_ARG_INDEX);
    EQUAL(clSetKernelArg(kernel, 0, 4, &buffer), CL_INVALID_ARG_SIZE);
    EQUAL(clSetKernelArg(kernel, 0, sizeof stray, &stray), CL_INVALID_MEM_OBJECT);
    EQUAL(clSetKernelArg(kernel, 0, sizeof queue, &queue), CL_INVALID_MEM_OBJECT);
    EQUAL(clSetKernelArg(kernel, 2, 0, NULL), CL_INVALID_ARG_SIZE);
    EQUAL(clSetKernelArg(kernel, 2, 4, text), CL_INVALID_ARG_VALUE);
    EQUAL(clSetKernelArg(kernel, 3, 12, text), CL_INVALID_ARG_SIZE);
    EQUAL(clSetKernelArg(kernel, 3, 16, NULL), CL_INVALID_ARG_VALUE);
    EQUAL(clEnqueueTask(queue, kernel, NO_EVENTS), CL_INVALID_KERNEL_ARGS);
    kernel = adder(buffer, 1);
    OK(clReleaseMemObject(buffer));
    EQUAL(clEnqueueTask(queue, kernel, NO_EVENTS), CL_INVALID_KERNEL_ARGS);
}

static cl_int launch(cl_kernel kernel, cl_uint axes, size_t *offset, size_t *global, size_t *local)
{
    return clEnqueueNDRangeKernel(queue, kernel, axes, offset, global, local, NO_EVENTS);
}

CASE(launches_check_their_sizes)
{
    cl_mem buffer = numbered_buffer(8, 0);
    cl_kernel kernel = adder(buffer, 1), by_four = new_kernel("by_four");
    size_t large = 2 * INFO(size_t, clGetDeviceInfo, device, CL_DEVICE_MAX_WORK_GROUP_SIZE);
    const cl_int wrong_group = CL_INVALID_WORK_GROUP_SIZE;
    EQUAL(launch(kernel, 0, NULL, SIZES(8), NULL), CL_INVALID_WORK_DIMENSION);
    EQUAL(launch(kernel, 4, NULL, SIZES(8), NULL), CL_INVALID_WORK_DIMENSION);
    EQUAL(launch(kernel, 1, NULL, NULL, NULL), CL_INVALID_GLOBAL_WORK_SIZE);
    EQUAL(launch(kernel, 1, NULL, SIZES(SIZE_MAX), NULL), CL_INVALID_GLOBAL_WORK_SIZE);
    EQUAL(launch(kernel, 1, SIZES(SIZE_MAX), SIZES(8), NULL), CL_INVALID_GLOBAL_OFFSET);
    EQUAL(launch(kernel, 1, NULL, SIZES(8), SIZES(3)), wrong_group);
    EQUAL(launch(kernel, 1, NULL, SIZES(8), SIZES(0)), wrong_group);
    EQUAL(launch(kernel, 1, NULL, SIZES(large), SIZES(large)), wrong_group);
    EQUAL(launch(kernel, 2, NULL, SIZES(1ul << 32, 1ul << 32), SIZES(1ul << 32, 1ul << 32)),
          wrong_group);
    OK(launch(kernel, 1, NULL, SIZES(0), NULL));
    check_buffer(buffer, 8, 0);
    OK(clSetKernelArg(by_four, 0, sizeof buffer, &buffer));
    EQUAL(launch(by_four, 1, NULL, SIZES(8), SIZES(2)), wrong_group);
    EQUAL(launch(by_four, 1, NULL, SIZES(6), NULL), wrong_group);
    EQUAL(clEnqueueTask(queue, by_four, NO_EVENTS), wrong_group);
    OK(launch(by_four, 1, NULL, SIZES(8), NULL));
    check_buffer(buffer, 1, 4);
}

CASE(a_launch_has_offsets_in_three_dimensions)
{
    int *found = new_memory(512 * sizeof(int));
    cl_mem buffer = new_buffer(CL_MEM_COPY_HOST_PTR, 512 * sizeof(int), found);
    cl_kernel kernel = new_kernel("place");
    OK(clSetKernelArg(kernel, 0, sizeof buffer, &buffer));
    OK(launch(kernel, 3, SIZES(1, 2, 3), SIZES(6, 4, 2), SIZES(3, 2, 1)));
    OK(clEnqueueReadBuffer(queue, buffer, true, 0, 512 * sizeof(int), found, NO_EVENTS));
    for (int at = 0; at < 512; at++) {
        int x = at % 8, y = at / 8 % 8, z = at / 64;
        EQUAL(found[at], x >= 1 && x < 7 && y >= 2 && y < 6 && z >= 3 && z < 5);
    }
}
