/* Runs the case that the first argument names, with a context and a queue. */
#include "cases.h"

cl_platform_id platform;
cl_device_id device;
cl_context context;
cl_command_queue queue;
_Thread_local cl_int error;
_Thread_local char text[4096];

static const char *kernels =
    "kernel void add(global int *numbers, int n) { numbers[get_global_id(0)] += n; }\n"
    "kernel void say(int n) { printf(\"kernel %d\\n\", n); }\n"
    "typedef struct { char small; int4 wide; } pair;\n"
    "kernel void mix(global int *out, constant int *in, local int *scratch, int3 v, pair p) {\n"
    "    scratch[get_local_id(0)] = in ? in[get_global_id(0)] : -1;\n"
    "    barrier(CLK_LOCAL_MEM_FENCE);\n"
    "    out[get_global_id(0)] = scratch[get_local_size(0) - 1 - get_local_id(0)]\n"
    "        + v.z + p.small + p.wide.w;\n"
    "}\n"
    "kernel __attribute__((reqd_work_group_size(4, 1, 1)))\n"
    "void by_four(global int *out) { out[get_global_id(0)] = get_local_size(0); }\n"
    "kernel void place(global int *out) {\n"
    "    int x = get_global_id(0), y = get_global_id(1), z = get_global_id(2);\n"
    "    out[z * 64 + y * 8 + x] = 1;\n"
    "}\n";

static struct {
    const char *name;
    void (*run)(void);
} cases[200];
static size_t case_count;

enum kind { CONTEXT, QUEUE, BUFFER, PROGRAM_OBJECT, KERNEL, EVENT, MEMORY };

static struct {
    enum kind kind;
    void *handle;
} owned[4096];
static atomic_size_t owned_count;

void add_case(const char *name, void (*run)(void))
{
    cases[case_count].name = name;
    cases[case_count++].run = run;
}

void expect(long long actual, long long expected, const char *what, const char *file, int line)
{
    if (actual != expected) {
        fprintf(stderr, "%s:%d: %s is %lld, not %lld\n", file, line, what, actual, expected);
        _exit(1);
    }
}

static void **own(enum kind kind, void *handle)
{
    size_t index = owned_count++;
    CHECK(index < COUNT(owned));
    owned[index].kind = kind;
    owned[index].handle = handle;
    return &owned[index].handle;
}

static void release_all(void)
{
    while (owned_count) {
        void *handle = owned[--owned_count].handle;
        owned[owned_count].handle = NULL;
        switch (owned[owned_count].kind) {
        case CONTEXT: OK(clReleaseContext(handle)); break;
        case QUEUE: OK(clReleaseCommandQueue(handle)); break;
        case BUFFER: OK(clReleaseMemObject(handle)); break;
        case PROGRAM_OBJECT: OK(clReleaseProgram(handle)); break;
        case KERNEL: OK(clReleaseKernel(handle)); break;
        case EVENT: OK(clReleaseEvent(handle)); break;
        case MEMORY: free(handle); break;
        }
    }
}

cl_context new_context(void)
{
    return *own(CONTEXT, MADE(clCreateContext(NULL, 1, &device, NULL, NULL, &error)));
}

cl_command_queue new_queue(cl_command_queue_properties properties)
{
    return *own(QUEUE, MADE(clCreateCommandQueue(context, device, properties, &error)));
}

cl_mem new_buffer(cl_mem_flags flags, size_t size, void *host)
{
    return *own(BUFFER, MADE(clCreateBuffer(context, flags, size, host, &error)));
}

cl_mem new_sub_buffer(cl_mem parent, cl_mem_flags flags, size_t offset, size_t size)
{
    cl_buffer_region region = {offset, size};
    return *own(BUFFER, MADE(clCreateSubBuffer(parent, flags, CL_BUFFER_CREATE_TYPE_REGION, &region,
                                               &error)));
}

cl_mem new_image(cl_mem_flags flags, cl_image_format format, cl_image_desc shape, void *host)
{
    return *own(BUFFER, MADE(clCreateImage(context, flags, &format, &shape, host, &error)));
}

cl_program new_program(const char *source)
{
    return *own(PROGRAM_OBJECT, MADE(clCreateProgramWithSource(context, 1, &source, NULL, &error)));
}

cl_kernel new_kernel(const char *name)
{
    static cl_program *program;
    static cl_context built_in;
    if (built_in != context) {
        built_in = context;
        program = (cl_program *)own(
            PROGRAM_OBJECT, MADE(clCreateProgramWithSource(context, 1, &kernels, NULL, &error)));
        OK(clBuildProgram(*program, 0, NULL, "-cl-kernel-arg-info", NULL, NULL));
    }
    return *own(KERNEL, MADE(clCreateKernel(*program, name, &error)));
}

cl_event new_user_event(void)
{
    return *own(EVENT, MADE(clCreateUserEvent(context, &error)));
}

cl_event *new_event(void)
{
    return (cl_event *)own(EVENT, NULL);
}

void *new_memory(size_t size)
{
    return *own(MEMORY, calloc(1, size));
}

int *new_numbers(size_t count, int first)
{
    int *numbers = new_memory(count * sizeof *numbers);
    for (size_t index = 0; index < count; index++)
        numbers[index] = first + (int)index;
    return numbers;
}

cl_mem numbered_buffer(size_t count, int first)
{
    return new_buffer(CL_MEM_COPY_HOST_PTR, count * sizeof(int), new_numbers(count, first));
}

void check_numbers(const int *numbers, size_t count, int first)
{
    for (size_t index = 0; index < count; index++)
        EQUAL(numbers[index], first + (int)index);
}

void check_buffer(cl_mem buffer, size_t count, int first)
{
    int *numbers = malloc(count * sizeof *numbers);
    OK(clEnqueueReadBuffer(queue, buffer, true, 0, count * sizeof *numbers, numbers, NO_EVENTS));
    check_numbers(numbers, count, first);
    free(numbers);
}

cl_kernel adder(cl_mem buffer, int amount)
{
    cl_kernel kernel = new_kernel("add");
    OK(clSetKernelArg(kernel, 0, sizeof buffer, &buffer));
    OK(clSetKernelArg(kernel, 1, sizeof amount, &amount));
    return kernel;
}

void add(cl_command_queue on, cl_mem buffer, size_t count, int amount, cl_event after,
         cl_event *event_ret)
{
    OK(clEnqueueNDRangeKernel(on, adder(buffer, amount), 1, NULL, &count, NULL, after != NULL,
                              after ? &after : NULL, event_ret));
}

int main(int count, char **words)
{
    size_t index = 0;
    while (count > 1 && index < case_count && strcmp(cases[index].name, words[1]))
        index++;
    CHECK(count > 1 && index < case_count);
    OK(clGetPlatformIDs(1, &platform, NULL));
    CHECK(!strcmp(TEXT(clGetPlatformInfo, platform, CL_PLATFORM_NAME), "clspan"));
    OK(clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL));
    context = new_context();
    queue = new_queue(0);
    cases[index].run();
    clFinish(queue);
    release_all();
    context = NULL;
    queue = NULL;
    return 0;
}
