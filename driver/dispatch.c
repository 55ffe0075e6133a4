/* What a loader sees: three exported functions, and the table to which every handle points. */
#include "driver.h"

#define EXPORTED __attribute__((visibility("default")))

/* The exported functions only pass on. Their names may resolve to the loader's own functions, so
 * nothing in the driver calls them or takes their addresses. */
EXPORTED void *clGetExtensionFunctionAddress(const char *name);
EXPORTED cl_int clIcdGetPlatformIDsKHR(cl_uint capacity, cl_platform_id *platforms,
                                       cl_uint *count_ret);
EXPORTED cl_int clGetPlatformInfo(cl_platform_id platform, cl_uint name, size_t capacity,
                                  void *value, size_t *size_ret);

static void *find_function(const char *name)
{
    if (name && !strcmp(name, "clIcdGetPlatformIDsKHR"))
        return (void *)(uintptr_t)get_platform_ids;
    if (name && !strcmp(name, "clGetPlatformInfo")) /* ocl-icd looks for it here too */
        return (void *)(uintptr_t)get_platform_info;
    return NULL;
}

static void *find_platform_function(cl_platform_id platform, const char *name)
{
    return platform == the_platform ? find_function(name) : NULL;
}

void *clGetExtensionFunctionAddress(const char *name)
{
    return find_function(name);
}

cl_int clIcdGetPlatformIDsKHR(cl_uint capacity, cl_platform_id *platforms, cl_uint *count_ret)
{
    return get_platform_ids(capacity, platforms, count_ret);
}

cl_int clGetPlatformInfo(cl_platform_id platform, cl_uint name, size_t capacity, void *value,
                         size_t *size_ret)
{
    return get_platform_info(platform, name, capacity, value, size_ret);
}

#define SLOT_AS(name, function) (any_function *)function
#define SLOT(name) SLOT_AS(name, name)

/* In the order that the cl_khr_icd extension fixes. */
any_function *const dispatch_table[] = {
    SLOT_AS(clGetPlatformIDs, get_platform_ids),
    SLOT_AS(clGetPlatformInfo, get_platform_info),
    SLOT(clGetDeviceIDs),
    SLOT(clGetDeviceInfo),
    SLOT(clCreateContext),
    SLOT(clCreateContextFromType),
    SLOT(clRetainContext),
    SLOT(clReleaseContext),
    SLOT(clGetContextInfo),
    SLOT(clCreateCommandQueue),
    SLOT(clRetainCommandQueue),
    SLOT(clReleaseCommandQueue),
    SLOT(clGetCommandQueueInfo),
    SLOT(clSetCommandQueueProperty),
    SLOT(clCreateBuffer),
    SLOT(clCreateImage2D),
    SLOT(clCreateImage3D),
    SLOT(clRetainMemObject),
    SLOT(clReleaseMemObject),
    SLOT(clGetSupportedImageFormats),
    SLOT(clGetMemObjectInfo),
    SLOT(clGetImageInfo),
    SLOT(clCreateSampler),
    SLOT(clRetainSampler),
    SLOT(clReleaseSampler),
    SLOT(clGetSamplerInfo),
    SLOT(clCreateProgramWithSource),
    SLOT(clCreateProgramWithBinary),
    SLOT(clRetainProgram),
    SLOT(clReleaseProgram),
    SLOT(clBuildProgram),
    SLOT(clUnloadCompiler),
    SLOT(clGetProgramInfo),
    SLOT(clGetProgramBuildInfo),
    SLOT(clCreateKernel),
    SLOT(clCreateKernelsInProgram),
    SLOT(clRetainKernel),
    SLOT(clReleaseKernel),
    SLOT(clSetKernelArg),
    SLOT(clGetKernelInfo),
    SLOT(clGetKernelWorkGroupInfo),
    SLOT(clWaitForEvents),
    SLOT(clGetEventInfo),
    SLOT(clRetainEvent),
    SLOT(clReleaseEvent),
    SLOT(clGetEventProfilingInfo),
    SLOT(clFlush),
    SLOT(clFinish),
    SLOT(clEnqueueReadBuffer),
    SLOT(clEnqueueWriteBuffer),
    SLOT(clEnqueueCopyBuffer),
    SLOT(clEnqueueReadImage),
    SLOT(clEnqueueWriteImage),
    SLOT(clEnqueueCopyImage),
    SLOT(clEnqueueCopyImageToBuffer),
    SLOT(clEnqueueCopyBufferToImage),
    SLOT(clEnqueueMapBuffer),
    SLOT(clEnqueueMapImage),
    SLOT(clEnqueueUnmapMemObject),
    SLOT(clEnqueueNDRangeKernel),
    SLOT(clEnqueueTask),
    SLOT(clEnqueueNativeKernel),
    SLOT(clEnqueueMarker),
    SLOT(clEnqueueWaitForEvents),
    SLOT(clEnqueueBarrier),
    SLOT_AS(clGetExtensionFunctionAddress, find_function),
    SLOT(clCreateFromGLBuffer),
    SLOT(clCreateFromGLTexture2D),
    SLOT(clCreateFromGLTexture3D),
    SLOT(clCreateFromGLRenderbuffer),
    SLOT(clGetGLObjectInfo),
    SLOT(clGetGLTextureInfo),
    SLOT(clEnqueueAcquireGLObjects),
    SLOT(clEnqueueReleaseGLObjects),
    SLOT(clGetGLContextInfoKHR),
    SLOT_AS(clGetDeviceIDsFromD3D10KHR, no_direct3d),
    SLOT_AS(clCreateFromD3D10BufferKHR, no_direct3d_object),
    SLOT_AS(clCreateFromD3D10Texture2DKHR, no_direct3d_object),
    SLOT_AS(clCreateFromD3D10Texture3DKHR, no_direct3d_object),
    SLOT_AS(clEnqueueAcquireD3D10ObjectsKHR, no_direct3d),
    SLOT_AS(clEnqueueReleaseD3D10ObjectsKHR, no_direct3d),
    SLOT(clSetEventCallback),
    SLOT(clCreateSubBuffer),
    SLOT(clSetMemObjectDestructorCallback),
    SLOT(clCreateUserEvent),
    SLOT(clSetUserEventStatus),
    SLOT(clEnqueueReadBufferRect),
    SLOT(clEnqueueWriteBufferRect),
    SLOT(clEnqueueCopyBufferRect),
    SLOT(clCreateSubDevicesEXT),
    SLOT_AS(clRetainDeviceEXT, clRetainDevice),
    SLOT_AS(clReleaseDeviceEXT, clReleaseDevice),
    SLOT(clCreateEventFromGLsyncKHR),
    SLOT(clCreateSubDevices),
    SLOT(clRetainDevice),
    SLOT(clReleaseDevice),
    SLOT(clCreateImage),
    SLOT(clCreateProgramWithBuiltInKernels),
    SLOT(clCompileProgram),
    SLOT(clLinkProgram),
    SLOT(clUnloadPlatformCompiler),
    SLOT(clGetKernelArgInfo),
    SLOT(clEnqueueFillBuffer),
    SLOT(clEnqueueFillImage),
    SLOT(clEnqueueMigrateMemObjects),
    SLOT(clEnqueueMarkerWithWaitList),
    SLOT(clEnqueueBarrierWithWaitList),
    SLOT_AS(clGetExtensionFunctionAddressForPlatform, find_platform_function),
    SLOT(clCreateFromGLTexture),
    SLOT_AS(clGetDeviceIDsFromD3D11KHR, no_direct3d),
    SLOT_AS(clCreateFromD3D11BufferKHR, no_direct3d_object),
    SLOT_AS(clCreateFromD3D11Texture2DKHR, no_direct3d_object),
    SLOT_AS(clCreateFromD3D11Texture3DKHR, no_direct3d_object),
    SLOT_AS(clCreateFromDX9MediaSurfaceKHR, no_direct3d_object),
    SLOT_AS(clEnqueueAcquireD3D11ObjectsKHR, no_direct3d),
    SLOT_AS(clEnqueueReleaseD3D11ObjectsKHR, no_direct3d),
    SLOT_AS(clGetDeviceIDsFromDX9MediaAdapterKHR, no_direct3d),
    SLOT_AS(clEnqueueAcquireDX9MediaSurfacesKHR, no_direct3d),
    SLOT_AS(clEnqueueReleaseDX9MediaSurfacesKHR, no_direct3d),
    SLOT(clCreateFromEGLImageKHR),
    SLOT(clEnqueueAcquireEGLObjectsKHR),
    SLOT(clEnqueueReleaseEGLObjectsKHR),
    SLOT(clCreateEventFromEGLSyncKHR),
    SLOT(clCreateCommandQueueWithProperties),
    SLOT(clCreatePipe),
    SLOT(clGetPipeInfo),
    SLOT(clSVMAlloc),
    SLOT(clSVMFree),
    SLOT(clEnqueueSVMFree),
    SLOT(clEnqueueSVMMemcpy),
    SLOT(clEnqueueSVMMemFill),
    SLOT(clEnqueueSVMMap),
    SLOT(clEnqueueSVMUnmap),
    SLOT(clCreateSamplerWithProperties),
    SLOT(clSetKernelArgSVMPointer),
    SLOT(clSetKernelExecInfo),
    SLOT_AS(clGetKernelSubGroupInfoKHR, clGetKernelSubGroupInfo),
    SLOT(clCloneKernel),
    SLOT(clCreateProgramWithIL),
    SLOT(clEnqueueSVMMigrateMem),
    SLOT(clGetDeviceAndHostTimer),
    SLOT(clGetHostTimer),
    SLOT(clGetKernelSubGroupInfo),
    SLOT(clSetDefaultDeviceCommandQueue),
    SLOT(clSetProgramReleaseCallback),
    SLOT(clSetProgramSpecializationConstant),
    SLOT(clCreateBufferWithProperties),
    SLOT(clCreateImageWithProperties),
    SLOT(clSetContextDestructorCallback),
};
