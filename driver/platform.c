/* The one platform and its one device, which the master describes. */
#include "driver.h"

#define ANY_DEVICE (CL_DEVICE_TYPE_DEFAULT | CL_DEVICE_TYPE_CPU | CL_DEVICE_TYPE_GPU)
#define DEVICE_TYPES (ANY_DEVICE | CL_DEVICE_TYPE_ACCELERATOR | CL_DEVICE_TYPE_CUSTOM)

static struct _cl_platform_id {
    any_function *const *dispatch;
} platform_object = {dispatch_table};

static struct _cl_device_id {
    any_function *const *dispatch;
} device_object = {dispatch_table};

const cl_platform_id the_platform = &platform_object;
const cl_device_id the_device = &device_object;
struct limits limits;
static struct bytes table;
static cl_bitfield asked_type; /* that the device says it is, or 0 for its own */

cl_int greet_master(void)
{
    struct bytes described;
    if (ask((struct message){.kind = MSG_HELLO, .words[1] = WORDS(PROTOCOL_VERSION)}, &described))
        return current_call->status;
    free(table.start);
    table = described;
    table_sizes(table, CL_DEVICE_MAX_WORK_ITEM_SIZES, limits.work_items);
    limits.largest_buffer = table_number(table, CL_DEVICE_MAX_MEM_ALLOC_SIZE, 0);
    limits.local_memory = table_number(table, CL_DEVICE_LOCAL_MEM_SIZE, 0);
    limits.alignment = table_number(table, CL_DEVICE_MEM_BASE_ADDR_ALIGN, 0) / 8;
    limits.type = table_number(table, CL_DEVICE_TYPE, 0);
    bool is_narrow = table_number(table, CL_DEVICE_ADDRESS_BITS, 0) == 32;
    limits.largest_index = is_narrow ? UINT32_MAX : (uint64_t)INT64_MAX;
    return CL_SUCCESS;
}

struct bytes device_value(cl_uint name, cl_uint index)
{
    return table_value(table, name, index);
}

uint64_t device_number(cl_uint name)
{
    return table_number(table, name, 0);
}

/* NULL stands for the default platform. */
cl_int check_platform(cl_platform_id platform)
{
    if (platform && platform != the_platform)
        return fail(CL_INVALID_PLATFORM, "the platform is not clspan's");
    return CL_SUCCESS;
}

cl_int check_device(cl_device_id device)
{
    if (device != the_device)
        return fail(CL_INVALID_DEVICE, "the device is %s", device ? "not clspan's" : "NULL");
    return CL_SUCCESS;
}

/* An empty list passes. */
cl_int check_devices(cl_uint count, const cl_device_id *devices)
{
    if (!count != !devices)
        return fail(CL_INVALID_VALUE, "the list of %u devices is %s", count,
                    devices ? "not NULL" : "NULL");
    for (cl_uint index = 0; index < count; index++)
        if (check_device(devices[index]))
            return CL_INVALID_DEVICE;
    return CL_SUCCESS;
}

/* Many programs ask for a GPU, or for a CPU, and nothing else. The cluster serves as either. */
cl_int check_device_type(cl_bitfield type)
{
    if ((type & CL_DEVICE_TYPE_ALL) == CL_DEVICE_TYPE_ALL)
        return CL_SUCCESS;
    if (!type || type & ~(cl_bitfield)DEVICE_TYPES)
        return fail(CL_INVALID_DEVICE_TYPE, "%#lx is no type of device", type);
    return type & (ANY_DEVICE | limits.type) ? CL_SUCCESS : fail_quietly(CL_DEVICE_NOT_FOUND);
}

/* Programs check that they got the kind that they asked for. Only `--type` overrides that. */
void note_device_request(cl_bitfield type)
{
    bool is_free = !table_number(table, DEVICE_TYPE_IS_SET, 0);
    asked_type = is_free && (type == CL_DEVICE_TYPE_CPU || type == CL_DEVICE_TYPE_GPU) ? type : 0;
}

static cl_int check_room(cl_uint capacity, const void *list, const cl_uint *count_ret)
{
    if (list && !capacity)
        return fail(CL_INVALID_VALUE, "the list has room for no entry");
    if (!list && !count_ret)
        return fail(CL_INVALID_VALUE, "both the list and the place for its length are NULL");
    return CL_SUCCESS;
}

cl_int get_platform_ids(cl_uint capacity, cl_platform_id *platforms, cl_uint *count_ret)
{
    ENTER_AS("clGetPlatformIDs", NULL);
    if (check_room(capacity, platforms, count_ret))
        return call.status;
    bool exists = table.start || !open_connection();
    if (count_ret)
        *count_ret = exists;
    if (platforms && exists)
        *platforms = the_platform;
    return exists ? CL_SUCCESS : CL_PLATFORM_NOT_FOUND_KHR;
}

cl_int get_platform_info(cl_platform_id platform, cl_uint name, size_t capacity, void *value,
                         size_t *size_ret)
{
    ENTER_AS("clGetPlatformInfo", NULL);
    if (check_platform(platform))
        return call.status;
    if (name >= CL_DEVICE_TYPE || name == DEVICE_TYPE_IS_SET)
        return unknown_name();
    return answer_from((struct query){capacity, value, size_ret}, table, name, 0);
}

cl_int clGetDeviceIDs(cl_platform_id platform, cl_bitfield type, cl_uint capacity,
                      cl_device_id *devices, cl_uint *count_ret)
{
    ENTER();
    if (count_ret)
        *count_ret = 0;
    if (check_platform(platform) || check_room(capacity, devices, count_ret) ||
        check_device_type(type))
        return call.status;
    if (devices) { /* a loader only counts them */
        *devices = the_device;
        note_device_request(type);
    }
    if (count_ret)
        *count_ret = 1;
    return CL_SUCCESS;
}

cl_int clGetDeviceInfo(cl_device_id device, cl_uint name, size_t capacity, void *value,
                       size_t *size_ret)
{
    ENTER();
    struct query query = {capacity, value, size_ret};
    if (check_device(device))
        return call.status;
    if (name == CL_DEVICE_TYPE && asked_type)
        return ANSWER(query, cl_bitfield, asked_type);
    if (name == CL_DEVICE_PLATFORM)
        return ANSWER(query, cl_platform_id, the_platform);
    if (name == CL_DEVICE_PARENT_DEVICE)
        return ANSWER(query, cl_device_id, NULL);
    return name < CL_DEVICE_TYPE ? unknown_name() : answer_from(query, table, name, 0);
}

cl_int clRetainDevice(cl_device_id device)
{
    ENTER();
    return check_device(device);
}

cl_int clReleaseDevice(cl_device_id device)
{
    ENTER();
    return check_device(device);
}

/* The compilers are on the nodes, so there is none to unload. */
cl_int clUnloadCompiler(void)
{
    return CL_SUCCESS;
}

cl_int clUnloadPlatformCompiler(cl_platform_id platform)
{
    ENTER();
    return platform ? check_platform(platform) : fail(CL_INVALID_PLATFORM, "the platform is NULL");
}
