/* Answers the clGet*Info calls, from a value or from one of the master's tables. */
#include "driver.h"

cl_int answer(struct query query, const void *value, size_t size)
{
    if (query.value && query.capacity < size)
        return fail(CL_INVALID_VALUE, "the value takes %zu bytes, and there is room for %zu", size,
                    query.capacity);
    if (query.value && size)
        memcpy(query.value, value, size);
    if (query.size_ret)
        *query.size_ret = size;
    return CL_SUCCESS;
}

/* Programs such as clinfo ask for every name that any driver has, so this prints nothing. */
cl_int unknown_name(void)
{
    return fail_quietly(CL_INVALID_VALUE);
}

/* Its start is NULL if the table has no such entry. */
struct bytes table_value(struct bytes table, cl_uint name, cl_uint index)
{
    struct entry entry;
    for (size_t at = 0; at + sizeof entry <= table.size; at += (entry.size + 7) / 8 * 8) {
        memcpy(&entry, table.start + at, sizeof entry);
        at += sizeof entry;
        if (entry.size > table.size - at)
            break;
        if (entry.name == name && entry.index == index)
            return (struct bytes){table.start + at, entry.size};
    }
    return (struct bytes){NULL, 0};
}

cl_int answer_from(struct query query, struct bytes table, cl_uint name, cl_uint index)
{
    struct bytes value = table_value(table, name, index);
    return value.start ? answer(query, value.start, value.size) : unknown_name();
}

/* Reads a number of either width, or gives 0. */
uint64_t table_number(struct bytes table, cl_uint name, cl_uint index)
{
    struct bytes value = table_value(table, name, index);
    uint32_t narrow = 0;
    uint64_t wide = 0;
    if (value.size == sizeof narrow)
        memcpy(&narrow, value.start, sizeof narrow);
    else if (value.size == sizeof wide)
        memcpy(&wide, value.start, sizeof wide);
    return narrow | wide;
}

void table_sizes(struct bytes table, cl_uint name, size_t sizes[3])
{
    struct bytes value = table_value(table, name, 0);
    if (value.size >= 3 * sizeof *sizes)
        memcpy(sizes, value.start, 3 * sizeof *sizes);
}
