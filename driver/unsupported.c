/* The optional parts of OpenCL that the device lacks. Each call gives the error meant for that. */
#include "driver.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

#define NO_SUB_DEVICES "the device cannot be partitioned"
#define NO_IL "the device takes no SPIR-V or other intermediate language"
#define NO_PIPES "the device has no pipes"
#define NO_SVM "the device has no shared virtual memory"
#define NO_TIMERS "the device does not synchronize timers with the host"

/* A handle that is not valid is the first thing wrong with a call, as everywhere. */
cl_int refuse(const void *handle, enum kind kind, cl_int status, const char *reason)
{
    return check(handle, kind) ? current_call->status : fail(status, "%s", reason);
}

cl_int clCreateSubDevices(cl_device_id device, const intptr_t *properties, cl_uint capacity,
                          cl_device_id *devices, cl_uint *count_ret)
{
    ENTER();
    return check_device(device) ? call.status : fail(CL_INVALID_VALUE, NO_SUB_DEVICES);
}

cl_int clCreateSubDevicesEXT(cl_device_id device, const cl_ulong *properties, cl_uint capacity,
                             cl_device_id *devices, cl_uint *count_ret)
{
    ENTER();
    return check_device(device) ? call.status : fail(CL_INVALID_VALUE, NO_SUB_DEVICES);
}

cl_int clEnqueueNativeKernel(cl_command_queue queue, void (*function)(void *), void *arguments,
                             size_t size, cl_uint count, const cl_mem *buffers,
                             const void **places, cl_uint wait_count, const cl_event *waits,
                             cl_event *event_ret)
{
    ENTER();
    return refuse(queue, QUEUE, CL_INVALID_OPERATION, "the nodes cannot run host functions");
}

cl_program clCreateProgramWithBuiltInKernels(cl_context context, cl_uint count,
                                             const cl_device_id *devices, const char *names,
                                             cl_int *error_ret)
{
    ENTER_CREATE(error_ret);
    refuse(context, CONTEXT, CL_INVALID_VALUE, "the device has no built-in kernels");
    return NULL;
}

cl_program clCreateProgramWithIL(cl_context context, const void *code, size_t size,
                                 cl_int *error_ret)
{
    ENTER_CREATE(error_ret);
    refuse(context, CONTEXT, CL_INVALID_OPERATION, NO_IL);
    return NULL;
}

cl_int clSetProgramSpecializationConstant(cl_program program, cl_uint id, size_t size,
                                          const void *value)
{
    ENTER();
    return refuse(program, PROGRAM, CL_INVALID_OPERATION, NO_IL);
}

cl_int clSetProgramReleaseCallback(cl_program program, program_notify *notify, void *data)
{
    ENTER();
    return refuse(program, PROGRAM, CL_INVALID_OPERATION, "programs have no global destructors");
}

cl_mem clCreatePipe(cl_context context, cl_bitfield flags, cl_uint packet_size, cl_uint packets,
                    const intptr_t *properties, cl_int *error_ret)
{
    ENTER_CREATE(error_ret);
    refuse(context, CONTEXT, CL_INVALID_OPERATION, NO_PIPES);
    return NULL;
}

cl_int clGetPipeInfo(cl_mem pipe, cl_uint name, size_t capacity, void *value, size_t *size_ret)
{
    ENTER();
    return refuse(pipe, MEMORY, CL_INVALID_MEM_OBJECT, NO_PIPES);
}

void *clSVMAlloc(cl_context context, cl_bitfield flags, size_t size, cl_uint alignment)
{
    ENTER();
    refuse(context, CONTEXT, CL_INVALID_OPERATION, NO_SVM);
    return NULL;
}

void clSVMFree(cl_context context, void *pointer)
{
    ENTER();
    refuse(context, CONTEXT, CL_INVALID_OPERATION, NO_SVM);
}

cl_int clEnqueueSVMFree(cl_command_queue queue, cl_uint count, void **pointers, svm_free *function,
                        void *data, cl_uint wait_count, const cl_event *waits, cl_event *event_ret)
{
    ENTER();
    return refuse(queue, QUEUE, CL_INVALID_OPERATION, NO_SVM);
}

cl_int clEnqueueSVMMemcpy(cl_command_queue queue, cl_bool is_blocking, void *target,
                          const void *source, size_t size, cl_uint wait_count,
                          const cl_event *waits, cl_event *event_ret)
{
    ENTER();
    return refuse(queue, QUEUE, CL_INVALID_OPERATION, NO_SVM);
}

cl_int clEnqueueSVMMemFill(cl_command_queue queue, void *pointer, const void *pattern,
                           size_t pattern_size, size_t size, cl_uint wait_count,
                           const cl_event *waits, cl_event *event_ret)
{
    ENTER();
    return refuse(queue, QUEUE, CL_INVALID_OPERATION, NO_SVM);
}

cl_int clEnqueueSVMMap(cl_command_queue queue, cl_bool is_blocking, cl_bitfield flags,
                       void *pointer, size_t size, cl_uint wait_count, const cl_event *waits,
                       cl_event *event_ret)
{
    ENTER();
    return refuse(queue, QUEUE, CL_INVALID_OPERATION, NO_SVM);
}

cl_int clEnqueueSVMUnmap(cl_command_queue queue, void *pointer, cl_uint wait_count,
                         const cl_event *waits, cl_event *event_ret)
{
    ENTER();
    return refuse(queue, QUEUE, CL_INVALID_OPERATION, NO_SVM);
}

cl_int clEnqueueSVMMigrateMem(cl_command_queue queue, cl_uint count, const void **pointers,
                              const size_t *sizes, cl_bitfield flags, cl_uint wait_count,
                              const cl_event *waits, cl_event *event_ret)
{
    ENTER();
    return refuse(queue, QUEUE, CL_INVALID_OPERATION, NO_SVM);
}

cl_int clSetKernelArgSVMPointer(cl_kernel kernel, cl_uint index, const void *pointer)
{
    ENTER();
    return refuse(kernel, KERNEL, CL_INVALID_OPERATION, NO_SVM);
}

cl_int clSetKernelExecInfo(cl_kernel kernel, cl_uint name, size_t size, const void *value)
{
    ENTER();
    return refuse(kernel, KERNEL, CL_INVALID_OPERATION, NO_SVM);
}

cl_int clGetKernelSubGroupInfo(cl_kernel kernel, cl_device_id device, cl_uint name,
                               size_t input_size, const void *input, size_t capacity, void *value,
                               size_t *size_ret)
{
    ENTER();
    return refuse(kernel, KERNEL, CL_INVALID_OPERATION, "the device has no sub-groups");
}

cl_int clSetDefaultDeviceCommandQueue(cl_context context, cl_device_id device,
                                      cl_command_queue queue)
{
    ENTER();
    return refuse(context, CONTEXT, CL_INVALID_OPERATION, "there are no queues on the device");
}

cl_int clGetDeviceAndHostTimer(cl_device_id device, cl_ulong *device_ret, cl_ulong *host_ret)
{
    ENTER();
    return check_device(device) ? call.status : fail(CL_INVALID_OPERATION, NO_TIMERS);
}

cl_int clGetHostTimer(cl_device_id device, cl_ulong *host_ret)
{
    ENTER();
    return check_device(device) ? call.status : fail(CL_INVALID_OPERATION, NO_TIMERS);
}
