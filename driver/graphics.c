/* Sharing with OpenGL, EGL and Direct3D, which a cluster cannot do. */
#include "driver.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

#define NO_GRAPHICS "a cluster cannot share memory with a graphics library"

cl_mem clCreateFromGLBuffer(cl_context context, cl_bitfield flags, cl_uint buffer,
                            cl_int *error_ret)
{
    ENTER_CREATE(error_ret);
    refuse(context, CONTEXT, CL_INVALID_CONTEXT, NO_GRAPHICS);
    return NULL;
}

cl_mem clCreateFromGLTexture(cl_context context, cl_bitfield flags, cl_uint target, cl_int level,
                             cl_uint texture, cl_int *error_ret)
{
    ENTER_CREATE(error_ret);
    refuse(context, CONTEXT, CL_INVALID_CONTEXT, NO_GRAPHICS);
    return NULL;
}

cl_mem clCreateFromGLTexture2D(cl_context context, cl_bitfield flags, cl_uint target, cl_int level,
                               cl_uint texture, cl_int *error_ret)
{
    ENTER_CREATE(error_ret);
    refuse(context, CONTEXT, CL_INVALID_CONTEXT, NO_GRAPHICS);
    return NULL;
}

cl_mem clCreateFromGLTexture3D(cl_context context, cl_bitfield flags, cl_uint target, cl_int level,
                               cl_uint texture, cl_int *error_ret)
{
    ENTER_CREATE(error_ret);
    refuse(context, CONTEXT, CL_INVALID_CONTEXT, NO_GRAPHICS);
    return NULL;
}

cl_mem clCreateFromGLRenderbuffer(cl_context context, cl_bitfield flags, cl_uint buffer,
                                  cl_int *error_ret)
{
    ENTER_CREATE(error_ret);
    refuse(context, CONTEXT, CL_INVALID_CONTEXT, NO_GRAPHICS);
    return NULL;
}

cl_int clGetGLObjectInfo(cl_mem buffer, cl_uint *type_ret, cl_uint *name_ret)
{
    ENTER();
    return refuse(buffer, MEMORY, CL_INVALID_GL_OBJECT, NO_GRAPHICS);
}

cl_int clGetGLTextureInfo(cl_mem buffer, cl_uint name, size_t capacity, void *value,
                          size_t *size_ret)
{
    ENTER();
    return refuse(buffer, MEMORY, CL_INVALID_GL_OBJECT, NO_GRAPHICS);
}

cl_int clEnqueueAcquireGLObjects(cl_command_queue queue, cl_uint count, const cl_mem *objects,
                                 cl_uint wait_count, const cl_event *waits, cl_event *event_ret)
{
    ENTER();
    return refuse(queue, QUEUE, CL_INVALID_CONTEXT, NO_GRAPHICS);
}

cl_int clEnqueueReleaseGLObjects(cl_command_queue queue, cl_uint count, const cl_mem *objects,
                                 cl_uint wait_count, const cl_event *waits, cl_event *event_ret)
{
    ENTER();
    return refuse(queue, QUEUE, CL_INVALID_CONTEXT, NO_GRAPHICS);
}

cl_int clGetGLContextInfoKHR(const cl_context_properties *properties, cl_uint name,
                             size_t capacity, void *value, size_t *size_ret)
{
    ENTER();
    return fail(CL_INVALID_OPERATION, NO_GRAPHICS);
}

cl_event clCreateEventFromGLsyncKHR(cl_context context, cl_GLsync sync, cl_int *error_ret)
{
    ENTER_CREATE(error_ret);
    refuse(context, CONTEXT, CL_INVALID_CONTEXT, NO_GRAPHICS);
    return NULL;
}

cl_mem clCreateFromEGLImageKHR(cl_context context, void *display, void *image, cl_bitfield flags,
                               const intptr_t *properties, cl_int *error_ret)
{
    ENTER_CREATE(error_ret);
    refuse(context, CONTEXT, CL_INVALID_OPERATION, NO_GRAPHICS);
    return NULL;
}

cl_int clEnqueueAcquireEGLObjectsKHR(cl_command_queue queue, cl_uint count, const cl_mem *objects,
                                     cl_uint wait_count, const cl_event *waits,
                                     cl_event *event_ret)
{
    ENTER();
    return refuse(queue, QUEUE, CL_INVALID_OPERATION, NO_GRAPHICS);
}

cl_int clEnqueueReleaseEGLObjectsKHR(cl_command_queue queue, cl_uint count, const cl_mem *objects,
                                     cl_uint wait_count, const cl_event *waits,
                                     cl_event *event_ret)
{
    ENTER();
    return refuse(queue, QUEUE, CL_INVALID_OPERATION, NO_GRAPHICS);
}

cl_event clCreateEventFromEGLSyncKHR(cl_context context, void *sync, void *display,
                                     cl_int *error_ret)
{
    ENTER_CREATE(error_ret);
    refuse(context, CONTEXT, CL_INVALID_OPERATION, NO_GRAPHICS);
    return NULL;
}

/* These two fill the places of the calls for Direct3D, which have no types outside Windows. */
cl_int no_direct3d(void)
{
    ENTER_AS("Direct3D", NULL);
    return fail(CL_INVALID_OPERATION, NO_GRAPHICS);
}

cl_mem no_direct3d_object(void)
{
    no_direct3d();
    return NULL;
}
