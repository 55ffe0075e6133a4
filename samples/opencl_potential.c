/* Maps the electric potential of point charges, on planes at several heights, with plain OpenCL.
 *
 *     cc -O2 opencl_potential.c -o potential -lOpenCL -lm
 *     ./potential [SIDE] [CHARGES] [PLANES]
 */
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static const char *source =
    "// A charge is x, y, z and its size. The map covers the unit square.\n"
    "__kernel void potential(__global const float4 *charges, int count,\n"
    "                        __global float *map, int side, float z) {\n"
    "    int column = get_global_id(0), row = get_global_id(1);\n"
    "    if (column >= side || row >= side) return;\n"
    "    float x = (float)column / side, y = (float)row / side, sum = 0;\n"
    "    for (int i = 0; i < count; i++) {\n"
    "        float4 charge = charges[i];\n"
    "        float dx = charge.x - x, dy = charge.y - y, dz = charge.z - z;\n"
    "        sum += charge.w / sqrt(dx * dx + dy * dy + dz * dz);\n"
    "    }\n"
    "    map[row * side + column] = sum;\n"
    "}\n";

static cl_int status;
#define CHECK(call) ((call), check(#call))
#define CALL(call) (status = (call), check(#call))

static void check(const char *call) {
    if (status == CL_SUCCESS) return;
    fprintf(stderr, "error %d from %s\n", status, call);
    exit(1);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

/* Works some points out again on the host, from all over the map. */
static int is_correct(const float *map, int side, const cl_float4 *charges, int count, float z) {
    for (int point = 0; point < 32; point++) {
        int row = point * (side - 1) / 31, column = point * 37 % side;
        double sum = 0;
        for (int i = 0; i < count; i++) {
            const float *charge = charges[i].s;
            double dx = charge[0] - (double)column / side, dy = charge[1] - (double)row / side;
            sum += charge[3] / sqrt(dx * dx + dy * dy + (charge[2] - z) * (charge[2] - z));
        }
        if (!(fabs(map[row * side + column] - sum) <= 1e-3 * sum)) return 0;
    }
    return 1;
}

int main(int argc, char **argv) {
    int side = argc > 1 ? atoi(argv[1]) : 512, count = argc > 2 ? atoi(argv[2]) : 4096;
    int planes = argc > 3 ? atoi(argv[3]) : 4;
    if (side < 1 || side > 32768 || count < 1 || planes < 1) {
        fprintf(stderr, "usage: %s [SIDE] [CHARGES] [PLANES]\n", argv[0]);
        return 2;
    }
    size_t charge_bytes = count * sizeof(cl_float4), map_bytes = sizeof(float) * side * side;
    cl_float4 *charges = malloc(charge_bytes);
    float *map = malloc(map_bytes);
    if (!charges || !map) return perror("malloc"), 1;
    unsigned random = 1, checksum = 0;
    for (int i = 0; i < count; i++)
        for (int j = 0; j < 4; j++)
            charges[i].s[j] = ((random = random * 1664525 + 1013904223) >> 8) / 16777216.0f;

    cl_platform_id platform;
    cl_device_id device;
    cl_context context;
    cl_command_queue queue;
    cl_program program;
    cl_kernel kernel;
    cl_mem input, output;
    CALL(clGetPlatformIDs(1, &platform, NULL));
    CALL(clGetDeviceIDs(platform, CL_DEVICE_TYPE_DEFAULT, 1, &device, NULL));
    CHECK(context = clCreateContext(NULL, 1, &device, NULL, NULL, &status));
    CHECK(queue = clCreateCommandQueue(context, device, 0, &status));
    CHECK(program = clCreateProgramWithSource(context, 1, &source, NULL, &status));
    CALL(clBuildProgram(program, 1, &device, "", NULL, NULL));
    CHECK(kernel = clCreateKernel(program, "potential", &status));
    cl_mem_flags copied = CL_MEM_READ_ONLY | CL_MEM_COPY_HOST_PTR;
    CHECK(input = clCreateBuffer(context, copied, charge_bytes, charges, &status));
    CHECK(output = clCreateBuffer(context, CL_MEM_WRITE_ONLY, map_bytes, NULL, &status));
    CALL(clSetKernelArg(kernel, 0, sizeof input, &input));
    CALL(clSetKernelArg(kernel, 1, sizeof count, &count));
    CALL(clSetKernelArg(kernel, 2, sizeof output, &output));
    CALL(clSetKernelArg(kernel, 3, sizeof side, &side));

    size_t group[] = {8, 1}, items[] = {(side + 7) / 8 * 8, side};
    double started = now();
    for (int plane = 0; plane < planes; plane++) {
        float z = 1.1f + 0.1f * plane;
        CALL(clSetKernelArg(kernel, 4, sizeof z, &z));
        CALL(clEnqueueNDRangeKernel(queue, kernel, 2, NULL, items, group, 0, NULL, NULL));
        CALL(clEnqueueReadBuffer(queue, output, CL_TRUE, 0, map_bytes, map, 0, NULL, NULL));
        if (!is_correct(map, side, charges, count, z)) {
            fprintf(stderr, "wrong result in plane %d\n", plane);
            return 1;
        }
        for (size_t i = 0; i < map_bytes; i++) checksum = checksum * 31 + ((unsigned char *)map)[i];
    }
    fprintf(stderr, "%.3f seconds\n", now() - started);
    printf("%d planes of %d x %d points, %d charges: correct, checksum %08x\n", planes, side, side,
           count, checksum);

    clReleaseMemObject(input);
    clReleaseMemObject(output);
    clReleaseKernel(kernel);
    clReleaseProgram(program);
    clReleaseCommandQueue(queue);
    clReleaseContext(context);
    free(charges);
    free(map);
    return 0;
}
