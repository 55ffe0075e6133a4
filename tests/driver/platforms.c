/* The platform, the device, contexts, queues, handles, and what the device lacks. */
#include "cases.h"

#include <CL/cl_gl.h>
#include <CL/cl_icd.h>

CASE(queries_check_names_and_room)
{
    size_t size;
    OK(clGetPlatformInfo(platform, CL_PLATFORM_NAME, 0, NULL, &size));
    EQUAL(size, sizeof "clspan");
    EQUAL(clGetPlatformInfo(platform, CL_PLATFORM_NAME, size - 1, text, NULL), CL_INVALID_VALUE);
    EQUAL(clGetPlatformInfo(platform, CL_DEVICE_NAME, 0, NULL, &size), CL_INVALID_VALUE);
    EQUAL(clGetDeviceInfo(device, CL_PLATFORM_NAME, 0, NULL, &size), CL_INVALID_VALUE);
    EQUAL(clGetDeviceInfo((cl_device_id)queue, CL_DEVICE_NAME, 0, NULL, &size), CL_INVALID_DEVICE);
    EQUAL(INFO(cl_platform_id, clGetDeviceInfo, device, CL_DEVICE_PLATFORM), platform);
    EQUAL(INFO(cl_device_id, clGetDeviceInfo, device, CL_DEVICE_PARENT_DEVICE), NULL);
    for (cl_uint name = CL_DEVICE_TYPE; name <= CL_DEVICE_PRINTF_BUFFER_SIZE; name++)
        if (name != CL_DEVICE_HALF_FP_CONFIG)
            OK(clGetDeviceInfo(device, name, sizeof text, text, NULL));
    OK(clRetainDevice(device));
    OK(clReleaseDevice(device));
    OK(clUnloadCompiler());
    OK(clUnloadPlatformCompiler(platform));
    CHECK(clGetExtensionFunctionAddressForPlatform(platform, "clIcdGetPlatformIDsKHR"));
    CHECK(!clGetExtensionFunctionAddressForPlatform(platform, "clNothing"));
}

CASE(a_request_for_a_gpu_or_a_cpu_gets_the_device)
{
    cl_device_type types[] = {CL_DEVICE_TYPE_GPU, CL_DEVICE_TYPE_CPU, CL_DEVICE_TYPE_DEFAULT,
                              CL_DEVICE_TYPE_ALL, CL_DEVICE_TYPE_GPU | CL_DEVICE_TYPE_CUSTOM};
    cl_context_properties properties[] = {CL_CONTEXT_PLATFORM, (intptr_t)platform, 0};
    cl_device_id found;
    cl_uint count;
    for (size_t index = 0; index < COUNT(types); index++) {
        OK(clGetDeviceIDs(platform, types[index], 1, &found, &count));
        CHECK(found == device && count == 1);
        if (index < 2)
            EQUAL(INFO(cl_device_type, clGetDeviceInfo, device, CL_DEVICE_TYPE), types[index]);
        cl_context other = MADE(clCreateContextFromType(properties, types[index], 0, 0, &error));
        EQUAL(INFO(cl_device_id, clGetContextInfo, other, CL_CONTEXT_DEVICES), device);
        OK(clReleaseContext(other));
    }
    EQUAL(clGetDeviceIDs(platform, CL_DEVICE_TYPE_CUSTOM, 0, NULL, &count), CL_DEVICE_NOT_FOUND);
    EQUAL(count, 0);
    REFUSED(clCreateContextFromType(properties, CL_DEVICE_TYPE_CUSTOM, NULL, NULL, &error),
            CL_DEVICE_NOT_FOUND);
    EQUAL(clGetDeviceIDs(platform, 0, 0, NULL, &count), CL_INVALID_DEVICE_TYPE);
    EQUAL(clGetDeviceIDs(platform, 1 << 20, 0, NULL, &count), CL_INVALID_DEVICE_TYPE);
    EQUAL(clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 0, &found, NULL), CL_INVALID_VALUE);
    EQUAL(clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 0, NULL, NULL), CL_INVALID_VALUE);
}

CASE(contexts_check_and_keep_their_properties)
{
    typedef cl_context_properties list[5];
    list both = {CL_CONTEXT_PLATFORM, (intptr_t)platform, CL_CONTEXT_INTEROP_USER_SYNC, CL_TRUE};
    cl_context other = MADE(clCreateContext(both, 1, &device, NULL, NULL, &error));
    CHECK(!memcmp(TEXT(clGetContextInfo, other, CL_CONTEXT_PROPERTIES), both, sizeof both));
    EQUAL(INFO(cl_uint, clGetContextInfo, other, CL_CONTEXT_NUM_DEVICES), 1);
    OK(clRetainContext(other));
    EQUAL(INFO(cl_uint, clGetContextInfo, other, CL_CONTEXT_REFERENCE_COUNT), 2);
    OK(clReleaseContext(other));
    OK(clReleaseContext(other));
    size_t size;
    OK(clGetContextInfo(context, CL_CONTEXT_PROPERTIES, 0, NULL, &size));
    EQUAL(size, 0);
    list wrong[] = {{CL_CONTEXT_PLATFORM, both[1], CL_CONTEXT_PLATFORM, both[1]},
                    {CL_GL_CONTEXT_KHR, 1}, {CL_DEVICE_NAME, 1}, {CL_CONTEXT_INTEROP_USER_SYNC, 7}};
    for (size_t index = 0; index < COUNT(wrong); index++)
        REFUSED(clCreateContext(wrong[index], 1, &device, NULL, NULL, &error), CL_INVALID_PROPERTY);
    REFUSED(clCreateContext(both, 0, &device, NULL, NULL, &error), CL_INVALID_VALUE);
    REFUSED(clCreateContext(both, 1, NULL, NULL, NULL, &error), CL_INVALID_VALUE);
    REFUSED(clCreateContext(both, 1, &device, NULL, &size, &error), CL_INVALID_VALUE);
    REFUSED(clCreateContext(both, 1, (cl_device_id *)&queue, 0, 0, &error), CL_INVALID_DEVICE);
}

static void keep_reason(const char *reason, const void *details, size_t size, void *kept)
{
    strcpy(kept, reason);
    OK(clFlush(queue)); /* so no lock is held */
}

static char endings[4];

static void note_ending(cl_context ended, void *letter)
{
    strcat(endings, letter);
}

CASE(a_context_hears_of_errors_and_outlives_its_objects)
{
    cl_context other = MADE(clCreateContext(NULL, 1, &device, keep_reason, text, &error));
    REFUSED(clCreateBuffer(other, 0, 0, NULL, &error), CL_INVALID_BUFFER_SIZE);
    CHECK(strstr(text, "clCreateBuffer: CL_INVALID_BUFFER_SIZE: a buffer has from 1 to"));
    OK(clSetContextDestructorCallback(other, note_ending, "a"));
    OK(clSetContextDestructorCallback(other, note_ending, "b"));
    EQUAL(clSetContextDestructorCallback(other, NULL, NULL), CL_INVALID_VALUE);
    cl_mem buffer = MADE(clCreateBuffer(other, 0, 4, NULL, &error));
    OK(clReleaseContext(other));
    EQUAL(clReleaseContext(other), CL_INVALID_CONTEXT);
    OK(clRetainContext(INFO(cl_context, clGetMemObjectInfo, buffer, CL_MEM_CONTEXT)));
    OK(clReleaseMemObject(buffer));
    CHECK(!*endings);
    OK(clReleaseContext(other));
    CHECK(!strcmp(endings, "ba"));
}

CASE(queues_check_and_keep_their_properties)
{
    cl_queue_properties list[] = {CL_QUEUE_PROPERTIES, CL_QUEUE_PROFILING_ENABLE, 0};
    cl_command_queue other = MADE(clCreateCommandQueueWithProperties(context, device, list, &error));
    EQUAL(INFO(cl_bitfield, clGetCommandQueueInfo, other, CL_QUEUE_PROPERTIES), list[1]);
    CHECK(!memcmp(TEXT(clGetCommandQueueInfo, other, CL_QUEUE_PROPERTIES_ARRAY), list, sizeof list));
    EQUAL(INFO(cl_context, clGetCommandQueueInfo, other, CL_QUEUE_CONTEXT), context);
    EQUAL(INFO(cl_device_id, clGetCommandQueueInfo, other, CL_QUEUE_DEVICE), device);
    OK(clRetainCommandQueue(other));
    EQUAL(INFO(cl_uint, clGetCommandQueueInfo, other, CL_QUEUE_REFERENCE_COUNT), 2);
    OK(clReleaseCommandQueue(other));
    OK(clReleaseCommandQueue(other));
    OK(clReleaseCommandQueue(MADE(clCreateCommandQueueWithProperties(context, device, 0, &error))));
    list[1] = CL_QUEUE_ON_DEVICE | OUT_OF_ORDER;
    REFUSED(clCreateCommandQueueWithProperties(context, device, list, &error),
            CL_INVALID_QUEUE_PROPERTIES);
    list[0] = CL_DEVICE_NAME;
    REFUSED(clCreateCommandQueueWithProperties(context, device, list, &error), CL_INVALID_VALUE);
    REFUSED(clCreateCommandQueue(context, device, 0xFFFF, &error), CL_INVALID_VALUE);
    REFUSED(clCreateCommandQueue(context, NULL, 0, &error), CL_INVALID_DEVICE);
}

CASE(a_queue_can_be_put_out_of_order)
{
    cl_bitfield before = 7;
    cl_mem buffer = numbered_buffer(8, 0);
    OK(clSetCommandQueueProperty(queue, OUT_OF_ORDER, true, &before));
    EQUAL(before, 0);
    cl_event gate = new_user_event();
    OK(clEnqueueMarkerWithWaitList(queue, 1, &gate, NULL));
    check_buffer(buffer, 8, 0); /* in order, this would never return */
    OK(clSetUserEventStatus(gate, CL_COMPLETE));
    OK(clSetCommandQueueProperty(queue, OUT_OF_ORDER, false, &before));
    EQUAL(before, OUT_OF_ORDER);
    EQUAL(clSetCommandQueueProperty(queue, 0xFF, true, NULL), CL_INVALID_VALUE);
}

CASE(released_and_wrong_handles_are_refused)
{
    cl_context gone_context = MADE(clCreateContext(NULL, 1, &device, NULL, NULL, &error));
    cl_command_queue gone_queue = MADE(clCreateCommandQueue(context, device, 0, &error));
    cl_mem gone_buffer = MADE(clCreateBuffer(context, 0, 4, NULL, &error));
    cl_event gone_event = MADE(clCreateUserEvent(context, &error));
    OK(clReleaseContext(gone_context));
    OK(clReleaseCommandQueue(gone_queue));
    OK(clReleaseMemObject(gone_buffer));
    OK(clReleaseEvent(gone_event));
    void *handles[] = {gone_context, gone_queue, gone_buffer, gone_event, device, platform};
    for (size_t index = 0; index < COUNT(handles); index++) {
        void *handle = handles[index];
        EQUAL(clRetainContext(handle), CL_INVALID_CONTEXT);
        REFUSED(clCreateBuffer(handle, 0, 4, NULL, &error), CL_INVALID_CONTEXT);
        EQUAL(clFinish(handle), CL_INVALID_COMMAND_QUEUE);
        EQUAL(clReleaseMemObject(handle), CL_INVALID_MEM_OBJECT);
        EQUAL(clEnqueueReadBuffer(queue, handle, true, 0, 4, text, NO_EVENTS),
              CL_INVALID_MEM_OBJECT);
        EQUAL(clBuildProgram(handle, 0, NULL, NULL, NULL, NULL), CL_INVALID_PROGRAM);
        EQUAL(clEnqueueTask(queue, handle, NO_EVENTS), CL_INVALID_KERNEL);
        EQUAL(clWaitForEvents(1, (cl_event *)&handle), CL_INVALID_EVENT);
        EQUAL(clEnqueueMarkerWithWaitList(queue, 1, (cl_event *)&handle, NULL),
              CL_INVALID_EVENT_WAIT_LIST);
    }
    EQUAL(clRetainMemObject((cl_mem)queue), CL_INVALID_MEM_OBJECT);
}

CASE(many_handles_stay_valid_while_others_end)
{
    enum { MANY = 6000 };
    cl_context *all = new_memory(MANY * sizeof *all);
    for (size_t index = 0; index < MANY; index++)
        all[index] = MADE(clCreateContext(NULL, 1, &device, NULL, NULL, &error));
    for (size_t step = 0; step < MANY; step++)
        OK(clReleaseContext(all[step * 7 % MANY]));
}

CASE(objects_of_two_contexts_do_not_mix)
{
    cl_command_queue first_queue = queue;
    cl_mem first_buffer = new_buffer(0, 4, NULL);
    cl_event events[2] = {new_user_event()};
    context = new_context();
    events[1] = new_user_event();
    cl_mem buffer = new_buffer(0, 4, NULL);
    EQUAL(clEnqueueReadBuffer(first_queue, buffer, true, 0, 4, text, NO_EVENTS), CL_INVALID_CONTEXT);
    EQUAL(clEnqueueCopyBuffer(first_queue, first_buffer, buffer, 0, 0, 4, NO_EVENTS),
          CL_INVALID_CONTEXT);
    EQUAL(clEnqueueBarrierWithWaitList(first_queue, 2, events, NULL), CL_INVALID_CONTEXT);
    EQUAL(clWaitForEvents(2, events), CL_INVALID_CONTEXT);
    cl_kernel kernel = adder(buffer, 1);
    EQUAL(clEnqueueTask(first_queue, kernel, NO_EVENTS), CL_INVALID_CONTEXT);
    EQUAL(clSetKernelArg(kernel, 0, sizeof buffer, &first_buffer), CL_INVALID_MEM_OBJECT);
}

CASE(every_slot_of_the_dispatch_table_is_filled)
{
    void **slots = *(void ***)platform;
    for (size_t index = 0; index < sizeof(cl_icd_dispatch) / sizeof *slots; index++)
        CHECK(slots[index]);
}

CASE(what_the_device_lacks_gives_errors)
{
    const cl_int lacking = CL_INVALID_OPERATION;
    cl_mem buffer = new_buffer(0, 64, NULL);
    cl_uint count = 1;
    cl_ulong time;
    CHECK(!clSVMAlloc(context, 0, 64, 0));
    EQUAL(clEnqueueSVMMemcpy(queue, true, text, text + 8, 8, NO_EVENTS), lacking);
    REFUSED(clCreatePipe(context, 0, 4, 4, NULL, &error), lacking);
    REFUSED(clCreateProgramWithIL(context, text, 8, &error), lacking);
    REFUSED(clCreateProgramWithBuiltInKernels(context, 1, &device, "x", &error), CL_INVALID_VALUE);
    REFUSED(clCreateFromGLBuffer(context, 0, 1, &error), CL_INVALID_CONTEXT);
    EQUAL(clGetGLObjectInfo(buffer, NULL, NULL), CL_INVALID_GL_OBJECT);
    EQUAL(clEnqueueNativeKernel(queue, free, NULL, 0, 0, NULL, NULL, NO_EVENTS), lacking);
    EQUAL(clGetHostTimer(device, &time), lacking);
    cl_device_partition_property equally[] = {CL_DEVICE_PARTITION_EQUALLY, 1, 0};
    EQUAL(clCreateSubDevices(device, equally, 0, NULL, &count), CL_INVALID_VALUE);
}
