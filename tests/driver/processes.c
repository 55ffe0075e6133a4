/* The driver as part of a process: forks, signals, output, and a master that goes away. */
#include "cases.h"

#include <signal.h>
#include <sys/time.h>
#include <sys/wait.h>

static void await_child(pid_t child)
{
    int status;
    EQUAL(waitpid(child, &status, 0), child);
    EQUAL(status, 0);
}

CASE(a_child_of_fork_starts_afresh)
{
    enum { NUMBERS = 50000 };
    cl_mem buffer = numbered_buffer(NUMBERS, 0);
    check_buffer(buffer, NUMBERS, 0); /* which leaves an idle segment */
    cl_event gate = new_user_event();
    add(queue, buffer, NUMBERS, 1, gate, NULL);
    pid_t child = fork();
    if (!child) {
        EQUAL(clFinish(queue), CL_INVALID_COMMAND_QUEUE);
        EQUAL(clWaitForEvents(1, &gate), CL_INVALID_EVENT);
        REFUSED(clCreateBuffer(context, 0, 4, NULL, &error), CL_INVALID_CONTEXT);
        OK(clReleaseMemObject(buffer));
        OK(clGetDeviceInfo(device, CL_DEVICE_NAME, sizeof text, text, NULL));
        context = new_context();
        queue = new_queue(0);
        cl_mem own = numbered_buffer(NUMBERS, 7);
        add(queue, own, NUMBERS, 1, NULL, NULL);
        check_buffer(own, NUMBERS, 8);
        _exit(0);
    }
    await_child(child);
    OK(clSetUserEventStatus(gate, CL_COMPLETE));
    check_buffer(buffer, NUMBERS, 1);
}

CASE(no_descriptor_passes_to_another_program)
{
    check_buffer(numbered_buffer(50000, 0), 50000, 0);
    OK(system("! ls -l /proc/self/fd/ | grep -E 'socket|memfd'"));
}

static pthread_t main_thread;
static volatile sig_atomic_t signals, stray_signals;

static void count_signal(int number)
{
    signals++;
    stray_signals += !pthread_equal(pthread_self(), main_thread);
}

CASE(signals_interrupt_no_call_and_reach_no_thread_of_the_driver)
{
    enum { NUMBERS = 16000 };
    main_thread = pthread_self();
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = count_signal}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 500}, {0, 500}}, NULL);
    cl_mem buffer = numbered_buffer(NUMBERS, 0);
    for (int round = 0; round < 40; round++) /* enough to fill the socket */
        OK(clEnqueueWriteBuffer(queue, buffer, false, 0, NUMBERS * sizeof(int),
                                new_numbers(NUMBERS, round), NO_EVENTS));
    check_buffer(buffer, NUMBERS, 39);
    AWAIT(signals);
    sigset_t alarms;
    sigemptyset(&alarms);
    sigaddset(&alarms, SIGALRM);
    pthread_sigmask(SIG_BLOCK, &alarms, NULL);
    check_buffer(buffer, NUMBERS, 39);
    EQUAL(stray_signals, 0);
}

static void enqueue_say(cl_command_queue on, int number)
{
    cl_kernel kernel = new_kernel("say");
    OK(clSetKernelArg(kernel, 0, sizeof number, &number));
    OK(clEnqueueTask(on, kernel, NO_EVENTS));
}

static void say(int number)
{
    enqueue_say(queue, number);
    OK(clFinish(queue));
}

static cl_mem released_at_exit;

static void release_and_end(int number)
{
    (void)number;
    clReleaseMemObject(released_at_exit);
    _exit(0);
}

/* The test stops the master, so that the alarm comes in the middle of a send. */
PROGRAM(releasing_in_a_handler)
{
    cl_kernel kernel = adder(new_buffer(0, 4, NULL), 1);
    released_at_exit = MADE(clCreateBuffer(context, 0, 4, NULL, &error));
    signal(SIGALRM, release_and_end);
    puts("waiting");
    fflush(stdout);
    getchar();
    alarm(1);
    for (;;)
        OK(clEnqueueTask(queue, kernel, NO_EVENTS));
}

CASE(read_only_memory_can_be_lent_and_mapped)
{
    static const int table[] = {5, 6, 7};
    cl_mem buffer = new_buffer(CL_MEM_READ_ONLY | CL_MEM_USE_HOST_PTR, sizeof table, (void *)table);
    void *mapped =
        MADE(clEnqueueMapBuffer(queue, buffer, true, CL_MAP_READ, 0, sizeof table, NO_EVENTS, &error));
    check_numbers(mapped, COUNT(table), 5);
    OK(clEnqueueUnmapMemObject(queue, buffer, mapped, NO_EVENTS));
}

PROGRAM(launching_while_mapped)
{
    cl_mem buffer = numbered_buffer(4, 0);
    MADE(clEnqueueMapBuffer(queue, buffer, true, CL_MAP_WRITE, 0, 4, NO_EVENTS, &error));
    for (int round = 0; round < 2; round++)
        add(queue, buffer, 4, 1, NULL, NULL);
    check_buffer(buffer, 4, 2);
}

PROGRAM(printing)
{
    printf("host 1\n");
    say(2);
    printf("host 3\n");
    fflush(stdout);
    flockfile(stdout);
    say(4);
    funlockfile(stdout);
    enqueue_say(queue, 5);
    OK(clEnqueueWriteBuffer(queue, new_buffer(0, 4, NULL), true, 0, 4, text, NO_EVENTS));
    printf("host 6\n");
    cl_command_queue brief = MADE(clCreateCommandQueueWithProperties(context, device, NULL, &error));
    enqueue_say(brief, 7);
    OK(clReleaseCommandQueue(brief));
    printf("host 8\n");
}

PROGRAM(mistakes)
{
    cl_kernel kernel = new_kernel("add");
    cl_mem buffer = new_buffer(0, 4, NULL);
    cl_uint count;
    for (size_t round = 0; round < 100; round++) {
        clSetKernelArg(kernel, 1, 8, text);
        clEnqueueReadBuffer(queue, buffer, true, round + 1, 4, text, NO_EVENTS);
    }
    clGetDeviceIDs(platform, CL_DEVICE_TYPE_ACCELERATOR, 0, NULL, &count);
    clGetDeviceInfo(device, 0x4000, sizeof text, text, NULL);
}

PROGRAM(failing_kernel)
{
    cl_program program = new_program(
        "kernel void stray(global int *out, ulong far) { out[far + get_global_id(0)] = 1; }");
    OK(clBuildProgram(program, 0, NULL, NULL, NULL, NULL));
    cl_kernel kernel = MADE(clCreateKernel(program, "stray", &error));
    cl_mem buffer = new_buffer(0, 4, NULL);
    cl_event *launch = new_event();
    OK(clSetKernelArg(kernel, 0, sizeof buffer, &buffer));
    OK(clSetKernelArg(kernel, 1, sizeof(cl_ulong), &(cl_ulong){1ul << 50}));
    OK(clEnqueueTask(queue, kernel, 0, NULL, launch));
    OK(clReleaseKernel(kernel));
    EQUAL(clFinish(queue), CL_OUT_OF_RESOURCES);
    OK(clFinish(queue));
    CHECK(STATUS(*launch) < 0);
    EQUAL(clWaitForEvents(1, launch), WAIT_FAILED);
    EQUAL(clEnqueueReadBuffer(queue, numbered_buffer(1, 0), true, 0, 4, text, 1, launch, NULL),
          WAIT_FAILED);
    check_buffer(numbered_buffer(8, 3), 8, 3);
}

static void *read_in_vain(void *buffer)
{
    CHECK(clEnqueueReadBuffer(queue, buffer, true, 0, 400000, new_memory(400000), NO_EVENTS) < 0);
    return NULL;
}

static void keep_status(cl_event event, cl_int status, void *kept)
{
    *(atomic_int *)kept = status;
}

/* Prints "waiting", and expects its master to be killed then. */
PROGRAM(losing_the_master)
{
    static atomic_int heard;
    cl_mem buffer = numbered_buffer(100000, 0);
    cl_program program = new_program("");
    cl_event gate = new_user_event(), *marker = new_event();
    pthread_t reader;
    OK(clEnqueueMarkerWithWaitList(queue, 1, &gate, marker));
    OK(clSetEventCallback(*marker, CL_COMPLETE, keep_status, &heard));
    OK(pthread_create(&reader, NULL, read_in_vain, buffer));
    CHECK(STATUS(*marker) > CL_COMPLETE);
    puts("waiting");
    fflush(stdout);
    EQUAL(clFinish(queue), CL_OUT_OF_RESOURCES);
    OK(pthread_join(reader, NULL));
    EQUAL(clWaitForEvents(1, &gate), WAIT_FAILED);
    AWAIT(heard < 0);
    EQUAL(clSetUserEventStatus(gate, CL_COMPLETE), CL_OUT_OF_RESOURCES);
    EQUAL(clEnqueueWriteBuffer(queue, buffer, false, 0, 4, text, NO_EVENTS), CL_OUT_OF_RESOURCES);
    EQUAL(clBuildProgram(program, 0, NULL, NULL, NULL, NULL), CL_OUT_OF_RESOURCES);
    REFUSED(clCreateBuffer(context, 0, 4, NULL, &error), CL_OUT_OF_RESOURCES);
    REFUSED(clCreateContext(NULL, 1, &device, NULL, NULL, &error), CL_OUT_OF_RESOURCES);
    EQUAL(clFinish(queue), CL_OUT_OF_RESOURCES);
}
