/* OpenCL's calls, by the file that has them. A test compares their types with Khronos's. */
#ifndef CLSPAN_CALLS_H
#define CLSPAN_CALLS_H

#include "types.h"

/* arguments.c */
cl_int clSetKernelArg(cl_kernel kernel, cl_uint index, size_t size, const void *value);

/* buffers.c */
cl_mem clCreateBuffer(cl_context context, cl_bitfield flags, size_t size, void *host,
                      cl_int *error_ret);
cl_mem clCreateBufferWithProperties(cl_context context, const cl_ulong *properties,
                                    cl_bitfield flags, size_t size, void *host, cl_int *error_ret);
cl_mem clCreateSubBuffer(cl_mem parent, cl_bitfield flags, cl_uint type, const void *region,
                         cl_int *error_ret);
cl_int clRetainMemObject(cl_mem buffer);
cl_int clReleaseMemObject(cl_mem buffer);
cl_int clGetMemObjectInfo(cl_mem buffer, cl_uint name, size_t capacity, void *value,
                          size_t *size_ret);
cl_int clSetMemObjectDestructorCallback(cl_mem buffer, buffer_destructor *notify, void *data);

/* contexts.c */
cl_context clCreateContext(const cl_context_properties *properties, cl_uint count,
                           const cl_device_id *devices, context_notify *notify, void *data,
                           cl_int *error_ret);
cl_context clCreateContextFromType(const cl_context_properties *properties, cl_bitfield type,
                                   context_notify *notify, void *data, cl_int *error_ret);
cl_int clRetainContext(cl_context context);
cl_int clReleaseContext(cl_context context);
cl_int clGetContextInfo(cl_context context, cl_uint name, size_t capacity, void *value,
                        size_t *size_ret);
cl_int clSetContextDestructorCallback(cl_context context, context_destructor *notify, void *data);

/* events.c */
cl_int clWaitForEvents(cl_uint count, const cl_event *events);
cl_int clGetEventInfo(cl_event event, cl_uint name, size_t capacity, void *value, size_t *size_ret);
cl_int clGetEventProfilingInfo(cl_event event, cl_uint name, size_t capacity, void *value,
                               size_t *size_ret);
cl_int clSetEventCallback(cl_event event, cl_int status, event_notify *notify, void *data);
cl_event clCreateUserEvent(cl_context context, cl_int *error_ret);
cl_int clSetUserEventStatus(cl_event event, cl_int status);
cl_int clRetainEvent(cl_event event);
cl_int clReleaseEvent(cl_event event);

/* formats.c */
cl_int clGetSupportedImageFormats(cl_context context, cl_bitfield flags, cl_uint type,
                                  cl_uint capacity, cl_image_format *formats, cl_uint *count_ret);

/* graphics.c */
cl_mem clCreateFromGLBuffer(cl_context context, cl_bitfield flags, cl_uint buffer,
                            cl_int *error_ret);
cl_mem clCreateFromGLTexture(cl_context context, cl_bitfield flags, cl_uint target, cl_int level,
                             cl_uint texture, cl_int *error_ret);
cl_mem clCreateFromGLTexture2D(cl_context context, cl_bitfield flags, cl_uint target, cl_int level,
                               cl_uint texture, cl_int *error_ret);
cl_mem clCreateFromGLTexture3D(cl_context context, cl_bitfield flags, cl_uint target, cl_int level,
                               cl_uint texture, cl_int *error_ret);
cl_mem clCreateFromGLRenderbuffer(cl_context context, cl_bitfield flags, cl_uint buffer,
                                  cl_int *error_ret);
cl_int clGetGLObjectInfo(cl_mem buffer, cl_uint *type_ret, cl_uint *name_ret);
cl_int clGetGLTextureInfo(cl_mem buffer, cl_uint name, size_t capacity, void *value,
                          size_t *size_ret);
cl_int clEnqueueAcquireGLObjects(cl_command_queue queue, cl_uint count, const cl_mem *objects,
                                 cl_uint wait_count, const cl_event *waits, cl_event *event_ret);
cl_int clEnqueueReleaseGLObjects(cl_command_queue queue, cl_uint count, const cl_mem *objects,
                                 cl_uint wait_count, const cl_event *waits, cl_event *event_ret);
cl_int clGetGLContextInfoKHR(const cl_context_properties *properties, cl_uint name,
                             size_t capacity, void *value, size_t *size_ret);
cl_event clCreateEventFromGLsyncKHR(cl_context context, cl_GLsync sync, cl_int *error_ret);
cl_mem clCreateFromEGLImageKHR(cl_context context, void *display, void *image, cl_bitfield flags,
                               const intptr_t *properties, cl_int *error_ret);
cl_int clEnqueueAcquireEGLObjectsKHR(cl_command_queue queue, cl_uint count, const cl_mem *objects,
                                     cl_uint wait_count, const cl_event *waits,
                                     cl_event *event_ret);
cl_int clEnqueueReleaseEGLObjectsKHR(cl_command_queue queue, cl_uint count, const cl_mem *objects,
                                     cl_uint wait_count, const cl_event *waits,
                                     cl_event *event_ret);
cl_event clCreateEventFromEGLSyncKHR(cl_context context, void *sync, void *display,
                                     cl_int *error_ret);

/* images.c */
cl_mem clCreateImage(cl_context context, cl_bitfield flags, const cl_image_format *format,
                     const cl_image_desc *shape, void *host, cl_int *error_ret);
cl_mem clCreateImageWithProperties(cl_context context, const cl_ulong *properties,
                                   cl_bitfield flags, const cl_image_format *format,
                                   const cl_image_desc *shape, void *host, cl_int *error_ret);
cl_mem clCreateImage2D(cl_context context, cl_bitfield flags, const cl_image_format *format,
                       size_t width, size_t height, size_t row_pitch, void *host,
                       cl_int *error_ret);
cl_mem clCreateImage3D(cl_context context, cl_bitfield flags, const cl_image_format *format,
                       size_t width, size_t height, size_t depth, size_t row_pitch,
                       size_t slice_pitch, void *host, cl_int *error_ret);
cl_int clGetImageInfo(cl_mem image, cl_uint name, size_t capacity, void *value, size_t *size_ret);

/* image_transfers.c */
cl_int clEnqueueReadImage(cl_command_queue queue, cl_mem image, cl_bool is_blocking,
                          const size_t *origin, const size_t *region, size_t row_pitch,
                          size_t slice_pitch, void *pointer, cl_uint wait_count,
                          const cl_event *waits, cl_event *event_ret);
cl_int clEnqueueWriteImage(cl_command_queue queue, cl_mem image, cl_bool is_blocking,
                           const size_t *origin, const size_t *region, size_t row_pitch,
                           size_t slice_pitch, const void *pointer, cl_uint wait_count,
                           const cl_event *waits, cl_event *event_ret);
cl_int clEnqueueFillImage(cl_command_queue queue, cl_mem image, const void *color,
                          const size_t *origin, const size_t *region, cl_uint wait_count,
                          const cl_event *waits, cl_event *event_ret);
cl_int clEnqueueCopyImage(cl_command_queue queue, cl_mem source, cl_mem target,
                          const size_t *source_origin, const size_t *target_origin,
                          const size_t *region, cl_uint wait_count, const cl_event *waits,
                          cl_event *event_ret);
cl_int clEnqueueCopyImageToBuffer(cl_command_queue queue, cl_mem image, cl_mem buffer,
                                  const size_t *origin, const size_t *region, size_t offset,
                                  cl_uint wait_count, const cl_event *waits, cl_event *event_ret);
cl_int clEnqueueCopyBufferToImage(cl_command_queue queue, cl_mem buffer, cl_mem image,
                                  size_t offset, const size_t *origin, const size_t *region,
                                  cl_uint wait_count, const cl_event *waits, cl_event *event_ret);

/* kernels.c */
cl_kernel clCreateKernel(cl_program program, const char *name, cl_int *error_ret);
cl_int clCreateKernelsInProgram(cl_program program, cl_uint capacity, cl_kernel *kernels,
                                cl_uint *count_ret);
cl_kernel clCloneKernel(cl_kernel source, cl_int *error_ret);
cl_int clRetainKernel(cl_kernel kernel);
cl_int clReleaseKernel(cl_kernel kernel);
cl_int clGetKernelInfo(cl_kernel kernel, cl_uint name, size_t capacity, void *value,
                       size_t *size_ret);
cl_int clGetKernelWorkGroupInfo(cl_kernel kernel, cl_device_id device, cl_uint name,
                                size_t capacity, void *value, size_t *size_ret);
cl_int clGetKernelArgInfo(cl_kernel kernel, cl_uint index, cl_uint name, size_t capacity,
                          void *value, size_t *size_ret);

/* launches.c */
cl_int clEnqueueNDRangeKernel(cl_command_queue queue, cl_kernel kernel, cl_uint dimensions,
                              const size_t *offset, const size_t *global, const size_t *local,
                              cl_uint wait_count, const cl_event *waits, cl_event *event_ret);
cl_int clEnqueueTask(cl_command_queue queue, cl_kernel kernel, cl_uint wait_count,
                     const cl_event *waits, cl_event *event_ret);

/* mappings.c */
void *clEnqueueMapBuffer(cl_command_queue queue, cl_mem buffer, cl_bool is_blocking,
                         cl_bitfield flags, size_t offset, size_t size, cl_uint wait_count,
                         const cl_event *waits, cl_event *event_ret, cl_int *error_ret);
void *clEnqueueMapImage(cl_command_queue queue, cl_mem image, cl_bool is_blocking,
                        cl_bitfield flags, const size_t *origin, const size_t *region,
                        size_t *row_pitch_ret, size_t *slice_pitch_ret, cl_uint wait_count,
                        const cl_event *waits, cl_event *event_ret, cl_int *error_ret);
cl_int clEnqueueUnmapMemObject(cl_command_queue queue, cl_mem buffer, void *pointer,
                               cl_uint wait_count, const cl_event *waits, cl_event *event_ret);

/* platform.c */
cl_int clGetDeviceIDs(cl_platform_id platform, cl_bitfield type, cl_uint capacity,
                      cl_device_id *devices, cl_uint *count_ret);
cl_int clGetDeviceInfo(cl_device_id device, cl_uint name, size_t capacity, void *value,
                       size_t *size_ret);
cl_int clRetainDevice(cl_device_id device);
cl_int clReleaseDevice(cl_device_id device);
cl_int clUnloadCompiler(void);
cl_int clUnloadPlatformCompiler(cl_platform_id platform);

/* programs.c */
cl_program clCreateProgramWithSource(cl_context context, cl_uint count, const char **strings,
                                     const size_t *lengths, cl_int *error_ret);
cl_program clCreateProgramWithBinary(cl_context context, cl_uint count, const cl_device_id *devices,
                                     const size_t *lengths, const unsigned char **binaries,
                                     cl_int *statuses_ret, cl_int *error_ret);
cl_int clBuildProgram(cl_program program, cl_uint count, const cl_device_id *devices,
                      const char *options, program_notify *notify, void *data);
cl_int clCompileProgram(cl_program program, cl_uint count, const cl_device_id *devices,
                        const char *options, cl_uint header_count, const cl_program *headers,
                        const char **names, program_notify *notify, void *data);
cl_program clLinkProgram(cl_context context, cl_uint count, const cl_device_id *devices,
                         const char *options, cl_uint input_count, const cl_program *inputs,
                         program_notify *notify, void *data, cl_int *error_ret);
cl_int clRetainProgram(cl_program program);
cl_int clReleaseProgram(cl_program program);
cl_int clGetProgramInfo(cl_program program, cl_uint name, size_t capacity, void *value,
                        size_t *size_ret);
cl_int clGetProgramBuildInfo(cl_program program, cl_device_id device, cl_uint name, size_t capacity,
                             void *value, size_t *size_ret);

/* queues.c */
cl_command_queue clCreateCommandQueue(cl_context context, cl_device_id device,
                                      cl_bitfield properties, cl_int *error_ret);
cl_command_queue clCreateCommandQueueWithProperties(cl_context context, cl_device_id device,
                                                    const cl_ulong *list, cl_int *error_ret);
cl_int clRetainCommandQueue(cl_command_queue queue);
cl_int clReleaseCommandQueue(cl_command_queue queue);
cl_int clGetCommandQueueInfo(cl_command_queue queue, cl_uint name, size_t capacity, void *value,
                             size_t *size_ret);
cl_int clSetCommandQueueProperty(cl_command_queue queue, cl_bitfield properties, cl_bool enable,
                                 cl_bitfield *before_ret);
cl_int clFlush(cl_command_queue queue);
cl_int clFinish(cl_command_queue queue);
cl_int clEnqueueMarkerWithWaitList(cl_command_queue queue, cl_uint wait_count,
                                   const cl_event *waits, cl_event *event_ret);
cl_int clEnqueueBarrierWithWaitList(cl_command_queue queue, cl_uint wait_count,
                                    const cl_event *waits, cl_event *event_ret);
cl_int clEnqueueMarker(cl_command_queue queue, cl_event *event_ret);
cl_int clEnqueueBarrier(cl_command_queue queue);
cl_int clEnqueueWaitForEvents(cl_command_queue queue, cl_uint count, const cl_event *events);

/* samplers.c */
cl_sampler clCreateSampler(cl_context context, cl_bool is_normalized, cl_uint addressing,
                           cl_uint filter, cl_int *error_ret);
cl_sampler clCreateSamplerWithProperties(cl_context context, const cl_ulong *properties,
                                         cl_int *error_ret);
cl_int clRetainSampler(cl_sampler sampler);
cl_int clReleaseSampler(cl_sampler sampler);
cl_int clGetSamplerInfo(cl_sampler sampler, cl_uint name, size_t capacity, void *value,
                        size_t *size_ret);

/* transfers.c */
cl_int clEnqueueReadBuffer(cl_command_queue queue, cl_mem buffer, cl_bool is_blocking,
                           size_t offset, size_t size, void *pointer, cl_uint wait_count,
                           const cl_event *waits, cl_event *event_ret);
cl_int clEnqueueWriteBuffer(cl_command_queue queue, cl_mem buffer, cl_bool is_blocking,
                            size_t offset, size_t size, const void *pointer, cl_uint wait_count,
                            const cl_event *waits, cl_event *event_ret);
cl_int clEnqueueReadBufferRect(cl_command_queue queue, cl_mem buffer, cl_bool is_blocking,
                               const size_t *origin, const size_t *host_origin,
                               const size_t *region, size_t row_pitch, size_t slice_pitch,
                               size_t host_row_pitch, size_t host_slice_pitch, void *pointer,
                               cl_uint wait_count, const cl_event *waits, cl_event *event_ret);
cl_int clEnqueueWriteBufferRect(cl_command_queue queue, cl_mem buffer, cl_bool is_blocking,
                                const size_t *origin, const size_t *host_origin,
                                const size_t *region, size_t row_pitch, size_t slice_pitch,
                                size_t host_row_pitch, size_t host_slice_pitch, const void *pointer,
                                cl_uint wait_count, const cl_event *waits, cl_event *event_ret);
cl_int clEnqueueCopyBuffer(cl_command_queue queue, cl_mem source, cl_mem target,
                           size_t source_offset, size_t target_offset, size_t size,
                           cl_uint wait_count, const cl_event *waits, cl_event *event_ret);
cl_int clEnqueueCopyBufferRect(cl_command_queue queue, cl_mem source, cl_mem target,
                               const size_t *source_origin, const size_t *target_origin,
                               const size_t *region, size_t source_row_pitch,
                               size_t source_slice_pitch, size_t target_row_pitch,
                               size_t target_slice_pitch, cl_uint wait_count, const cl_event *waits,
                               cl_event *event_ret);
cl_int clEnqueueFillBuffer(cl_command_queue queue, cl_mem buffer, const void *pattern,
                           size_t pattern_size, size_t offset, size_t size, cl_uint wait_count,
                           const cl_event *waits, cl_event *event_ret);
cl_int clEnqueueMigrateMemObjects(cl_command_queue queue, cl_uint count, const cl_mem *buffers,
                                  cl_bitfield flags, cl_uint wait_count, const cl_event *waits,
                                  cl_event *event_ret);

/* unsupported.c */
cl_int clCreateSubDevices(cl_device_id device, const intptr_t *properties, cl_uint capacity,
                          cl_device_id *devices, cl_uint *count_ret);
cl_int clCreateSubDevicesEXT(cl_device_id device, const cl_ulong *properties, cl_uint capacity,
                             cl_device_id *devices, cl_uint *count_ret);
cl_int clEnqueueNativeKernel(cl_command_queue queue, void (*function)(void *), void *arguments,
                             size_t size, cl_uint count, const cl_mem *buffers,
                             const void **places, cl_uint wait_count, const cl_event *waits,
                             cl_event *event_ret);
cl_program clCreateProgramWithBuiltInKernels(cl_context context, cl_uint count,
                                             const cl_device_id *devices, const char *names,
                                             cl_int *error_ret);
cl_program clCreateProgramWithIL(cl_context context, const void *code, size_t size,
                                 cl_int *error_ret);
cl_int clSetProgramSpecializationConstant(cl_program program, cl_uint id, size_t size,
                                          const void *value);
cl_int clSetProgramReleaseCallback(cl_program program, program_notify *notify, void *data);
cl_mem clCreatePipe(cl_context context, cl_bitfield flags, cl_uint packet_size, cl_uint packets,
                    const intptr_t *properties, cl_int *error_ret);
cl_int clGetPipeInfo(cl_mem pipe, cl_uint name, size_t capacity, void *value, size_t *size_ret);
void *clSVMAlloc(cl_context context, cl_bitfield flags, size_t size, cl_uint alignment);
void clSVMFree(cl_context context, void *pointer);
cl_int clEnqueueSVMFree(cl_command_queue queue, cl_uint count, void **pointers, svm_free *function,
                        void *data, cl_uint wait_count, const cl_event *waits, cl_event *event_ret);
cl_int clEnqueueSVMMemcpy(cl_command_queue queue, cl_bool is_blocking, void *target,
                          const void *source, size_t size, cl_uint wait_count,
                          const cl_event *waits, cl_event *event_ret);
cl_int clEnqueueSVMMemFill(cl_command_queue queue, void *pointer, const void *pattern,
                           size_t pattern_size, size_t size, cl_uint wait_count,
                           const cl_event *waits, cl_event *event_ret);
cl_int clEnqueueSVMMap(cl_command_queue queue, cl_bool is_blocking, cl_bitfield flags,
                       void *pointer, size_t size, cl_uint wait_count, const cl_event *waits,
                       cl_event *event_ret);
cl_int clEnqueueSVMUnmap(cl_command_queue queue, void *pointer, cl_uint wait_count,
                         const cl_event *waits, cl_event *event_ret);
cl_int clEnqueueSVMMigrateMem(cl_command_queue queue, cl_uint count, const void **pointers,
                              const size_t *sizes, cl_bitfield flags, cl_uint wait_count,
                              const cl_event *waits, cl_event *event_ret);
cl_int clSetKernelArgSVMPointer(cl_kernel kernel, cl_uint index, const void *pointer);
cl_int clSetKernelExecInfo(cl_kernel kernel, cl_uint name, size_t size, const void *value);
cl_int clGetKernelSubGroupInfo(cl_kernel kernel, cl_device_id device, cl_uint name,
                               size_t input_size, const void *input, size_t capacity, void *value,
                               size_t *size_ret);
cl_int clSetDefaultDeviceCommandQueue(cl_context context, cl_device_id device,
                                      cl_command_queue queue);
cl_int clGetDeviceAndHostTimer(cl_device_id device, cl_ulong *device_ret, cl_ulong *host_ret);
cl_int clGetHostTimer(cl_device_id device, cl_ulong *host_ret);

#endif
