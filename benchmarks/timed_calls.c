/* An ordinary OpenCL program that times its own calls, on whichever device comes first.
 *
 * It runs one kernel, and prints its platform's version. Then it answers each line of its input,
 * which is a word and two numbers, with the seconds that the work took. Wrong results end it.
 *
 *   tiny LAUNCHES PACE    launches of 64 work-items
 *   rounds ROUNDS 0       sets how long each work-item of `heavy` computes
 *   heavy LAUNCHES PACE   launches that update 1 MiB
 *   write BYTES 0         writes a buffer of that size
 *   change 0 0            adds 1 to each of its numbers, on the device
 *   read 0 0              reads it
 */
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum pace { QUEUED, WAITING, READING }; /* what the host does after each launch */
enum { TINY_ITEMS = 64, HEAVY_ITEMS = 1 << 18 };

static const char *SOURCE =
    "kernel void bump(global uint *x) { x[get_global_id(0)] += 1; }\n"
    "kernel void stir(global uint *x, uint rounds) {\n"
    "    uint value = x[get_global_id(0)];\n"
    "    for (uint i = 0; i < rounds; i++) value = (value ^ value >> 15) * 2654435761u + 1;\n"
    "    x[get_global_id(0)] = value;\n"
    "}\n";

/* A buffer, the host's copy, and what each of its numbers should be. All start as zeros. */
struct array {
    cl_mem buffer;
    cl_uint *host, expected;
    size_t items;
};

static cl_context context;
static cl_command_queue queue;

#define CHECK(call) check(call, __LINE__)
static void check(cl_int status, int line)
{
    if (status != CL_SUCCESS) {
        fprintf(stderr, "timed_calls.c:%d: error %d\n", line, status);
        exit(1);
    }
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static void write_array(struct array *array)
{
    size_t bytes = array->items * sizeof(cl_uint);
    CHECK(clEnqueueWriteBuffer(queue, array->buffer, CL_TRUE, 0, bytes, array->host, 0, 0, 0));
    CHECK(clFinish(queue));
}

static void read_array(struct array *array)
{
    size_t bytes = array->items * sizeof(cl_uint);
    CHECK(clEnqueueReadBuffer(queue, array->buffer, CL_TRUE, 0, bytes, array->host, 0, 0, 0));
}

static void verify(const struct array *array)
{
    for (size_t i = 0; i < array->items; i++)
        if (array->host[i] != array->expected) {
            fprintf(stderr, "number %zu is %u, not %u\n", i, array->host[i], array->expected);
            exit(1);
        }
}

static void create(struct array *array, size_t items)
{
    cl_int status;
    if (array->items == items)
        return;
    if (array->buffer)
        CHECK(clReleaseMemObject(array->buffer));
    free(array->host);
    *array = (struct array){.host = calloc(items, sizeof(cl_uint)), .items = items};
    CHECK(array->host ? CL_SUCCESS : CL_OUT_OF_HOST_MEMORY);
    array->buffer = clCreateBuffer(context, CL_MEM_READ_WRITE, items * sizeof(cl_uint), 0, &status);
    CHECK(status);
    write_array(array);
}

static double launch(cl_kernel kernel, struct array *array, size_t launches, enum pace pace)
{
    CHECK(clSetKernelArg(kernel, 0, sizeof(cl_mem), &array->buffer));
    double started = now();
    while (launches--) {
        CHECK(clEnqueueNDRangeKernel(queue, kernel, 1, 0, &array->items, 0, 0, 0, 0));
        if (pace == WAITING)
            CHECK(clFinish(queue));
        if (pace == READING)
            read_array(array);
    }
    CHECK(clFinish(queue));
    return now() - started;
}

int main(void)
{
    cl_platform_id platform;
    cl_device_id device;
    cl_int status;
    char text[1024];
    /* PoCL-Remote's client has been seen to hang when orders came on descriptor 0. */
    FILE *orders = fdopen(dup(STDIN_FILENO), "r");
    int idle[2];
    CHECK(!orders || pipe(idle) || dup2(idle[0], STDIN_FILENO) < 0);
    CHECK(clGetPlatformIDs(1, &platform, 0));
    CHECK(clGetPlatformInfo(platform, CL_PLATFORM_VERSION, sizeof text, text, 0));
    CHECK(clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, 0));
    context = clCreateContext(0, 1, &device, 0, 0, &status);
    CHECK(status);
    queue = clCreateCommandQueue(context, device, 0, &status);
    CHECK(status);
    cl_program program = clCreateProgramWithSource(context, 1, &SOURCE, 0, &status);
    CHECK(status);
    CHECK(clBuildProgram(program, 1, &device, "", 0, 0));
    cl_kernel bump = clCreateKernel(program, "bump", &status);
    CHECK(status);
    cl_kernel stir = clCreateKernel(program, "stir", &status);
    CHECK(status);

    struct array tiny = {0}, heavy = {0}, large = {0};
    create(&tiny, TINY_ITEMS);
    launch(bump, &tiny, ++tiny.expected, READING);
    verify(&tiny);
    setvbuf(stdout, 0, _IOLBF, 0);
    puts(text);

    size_t count;
    unsigned pace;
    cl_uint rounds = 0;
    while (fscanf(orders, "%15s %zu %u", text, &count, &pace) == 3) {
        double seconds = 0, started;
        if (!strcmp(text, "tiny")) {
            seconds = launch(bump, &tiny, count, pace);
            tiny.expected += count;
            read_array(&tiny);
            verify(&tiny);
        } else if (!strcmp(text, "rounds")) {
            rounds = count;
            CHECK(clSetKernelArg(stir, 1, sizeof rounds, &rounds));
        } else if (!strcmp(text, "heavy")) {
            create(&heavy, HEAVY_ITEMS);
            seconds = launch(stir, &heavy, count, pace);
            for (size_t i = 0; i < count * rounds; i++)
                heavy.expected = (heavy.expected ^ heavy.expected >> 15) * 2654435761u + 1;
            read_array(&heavy);
            verify(&heavy);
        } else if (!strcmp(text, "write")) {
            create(&large, count / sizeof(cl_uint));
            large.expected += 1000;
            for (size_t i = 0; i < large.items; i++)
                large.host[i] = large.expected;
            started = now();
            write_array(&large);
            seconds = now() - started;
        } else if (!strcmp(text, "change")) {
            seconds = launch(bump, &large, 1, QUEUED);
            large.expected++;
        } else if (!strcmp(text, "read")) {
            started = now();
            read_array(&large);
            seconds = now() - started;
            verify(&large);
        } else {
            fprintf(stderr, "there is no work called %s\n", text);
            return 1;
        }
        printf("%.9f\n", seconds);
    }
    return 0;
}
