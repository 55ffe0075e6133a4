/* OpenCL's types, so that the driver builds without Khronos's headers. A test compares them.
 *
 * Enumerations and bit fields that the driver only passes on are plain cl_uint and cl_bitfield.
 */
#ifndef CLSPAN_TYPES_H
#define CLSPAN_TYPES_H

#include <stddef.h>
#include <stdint.h>

typedef int32_t cl_int;
typedef uint32_t cl_uint;
typedef uint64_t cl_ulong;
typedef cl_uint cl_bool;
typedef cl_ulong cl_bitfield;
typedef intptr_t cl_context_properties;

typedef struct _cl_platform_id *cl_platform_id;
typedef struct _cl_device_id *cl_device_id;
typedef struct _cl_context *cl_context;
typedef struct _cl_command_queue *cl_command_queue;
typedef struct _cl_mem *cl_mem;
typedef struct _cl_program *cl_program;
typedef struct _cl_kernel *cl_kernel;
typedef struct _cl_event *cl_event;
typedef struct _cl_sampler *cl_sampler;
typedef struct _cl_image_format cl_image_format;
typedef struct _cl_image_desc cl_image_desc;
typedef struct __GLsync *cl_GLsync;

typedef void context_notify(const char *reason, const void *details, size_t size, void *data);
typedef void context_destructor(cl_context context, void *data);
typedef void buffer_destructor(cl_mem buffer, void *data);
typedef void program_notify(cl_program program, void *data);
typedef void event_notify(cl_event event, cl_int status, void *data);
typedef void svm_free(cl_command_queue queue, cl_uint count, void **pointers, void *data);

#endif
