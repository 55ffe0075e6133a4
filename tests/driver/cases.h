/* What the C tests share. Each CASE runs in a process of its own, through the system's loader. */
#ifndef CASES_H
#define CASES_H

#define _GNU_SOURCE
#define CL_TARGET_OPENCL_VERSION 300
#define CL_USE_DEPRECATED_OPENCL_1_0_APIS

#include <CL/cl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* test_driver_calls.py runs every CASE. A PROGRAM is for a test that watches it from outside. */
#define CASE(name)                                                                       \
    static void name(void);                                                              \
    __attribute__((constructor)) static void add_##name(void) { add_case(#name, name); } \
    static void name(void)
#define PROGRAM CASE

#define EQUAL(actual, expected) \
    expect((long long)(actual), (long long)(expected), #actual, __FILE__, __LINE__)
#define CHECK(condition) EQUAL(!!(condition), 1)
#define OK(call) EQUAL(call, CL_SUCCESS)
/* For calls that give an object, and store their status in `error`. */
#define MADE(call) ({ __auto_type made = (call); OK(error); CHECK(made); made; })
#define REFUSED(call, status) do { CHECK(!(call)); EQUAL(error, status); } while (0)
/* The answer of a clGet*Info, which must have the size of `type`. */
#define INFO(type, function, ...)                               \
    ({                                                          \
        type value;                                             \
        size_t length;                                          \
        OK(function(__VA_ARGS__, sizeof value, &value, &length)); \
        EQUAL(length, sizeof value);                            \
        value;                                                  \
    })
/* The same for a string, in memory that lasts as long as the enclosing block. */
#define TEXT(function, ...)                                                 \
    ((char *)memcpy((char[4096]){0},                                        \
                    (OK(function(__VA_ARGS__, sizeof text, text, NULL)), text), sizeof text))
#define STATUS(event) INFO(cl_int, clGetEventInfo, event, CL_EVENT_COMMAND_EXECUTION_STATUS)
#define TYPE(event) INFO(cl_command_type, clGetEventInfo, event, CL_EVENT_COMMAND_TYPE)
#define AWAIT(condition) while (!(condition)) usleep(1000)
#define SIZES(...) ((size_t[3]){__VA_ARGS__})
#define NO_EVENTS 0, NULL, NULL
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define OUT_OF_ORDER CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE
#define WAIT_FAILED CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST

extern cl_platform_id platform;
extern cl_device_id device;
extern cl_context context;
extern cl_command_queue queue;
extern _Thread_local cl_int error;
extern _Thread_local char text[4096];

void add_case(const char *name, void (*run)(void));
void expect(long long actual, long long expected, const char *what, const char *file, int line);

/* What these give is released when the case ends, so the leak checker sees only the driver's. */
cl_context new_context(void);
cl_command_queue new_queue(cl_command_queue_properties properties);
cl_mem new_buffer(cl_mem_flags flags, size_t size, void *host);
cl_mem new_sub_buffer(cl_mem parent, cl_mem_flags flags, size_t offset, size_t size);
cl_mem new_image(cl_mem_flags flags, cl_image_format format, cl_image_desc shape, void *host);
cl_program new_program(const char *source);
cl_kernel new_kernel(const char *name); /* of those in cases.c */
cl_event new_user_event(void);
cl_event *new_event(void); /* a place for an enqueue call's event */
void *new_memory(size_t size);
int *new_numbers(size_t count, int first); /* first, first + 1, and so on */

cl_mem numbered_buffer(size_t count, int first);
void check_numbers(const int *numbers, size_t count, int first);
void check_buffer(cl_mem buffer, size_t count, int first);
cl_kernel adder(cl_mem buffer, int amount);
void add(cl_command_queue on, cl_mem buffer, size_t count, int amount, cl_event after,
         cl_event *event_ret);

#endif
