/* Makes handles, counts their references, and tells valid ones from others without reading them. */
#include "driver.h"

#define KIND_BITS 8

static const struct {
    const char *name;
    cl_int invalid;
} kinds[] = {
    [CONTEXT] = {"context", CL_INVALID_CONTEXT},
    [QUEUE] = {"queue", CL_INVALID_COMMAND_QUEUE},
    [MEMORY] = {"buffer or image", CL_INVALID_MEM_OBJECT},
    [PROGRAM] = {"program", CL_INVALID_PROGRAM},
    [KERNEL] = {"kernel", CL_INVALID_KERNEL},
    [EVENT] = {"event", CL_INVALID_EVENT},
    [SAMPLER] = {"sampler", CL_INVALID_SAMPLER},
};

static struct map handles;  /* each valid handle's kind, and the value of `forks` at its making */
static uintptr_t forks;     /* between the first process and this one */
static uint64_t last_id;

/* The loader reads a handle before the driver can check it, so the latest to end are not freed. */
static void *ended[4096];
static size_t ended_count;

/* Inverted, or leak checkers would take the table for a reference to every object. */
static uint64_t key_of(const void *handle)
{
    return ~(uintptr_t)handle;
}

static uintptr_t tag_of(enum kind kind)
{
    return forks << KIND_BITS | kind;
}

uint64_t new_id(void)
{
    return ++last_id;
}

/* The caller holds the new object, and passes it to `give` or `drop`. */
void *new_object(enum kind kind, size_t size, cl_context context, void (*destroy)(void *))
{
    struct object *object = allocate(size);
    if (!object)
        return NULL;
    if (!map_put(&handles, key_of(object), tag_of(kind))) {
        free(object);
        out_of_memory();
        return NULL;
    }
    *object = (struct object){.dispatch = dispatch_table, .kind = kind, .id = new_id(),
                              .context = context ? hold(context) : (void *)object,
                              .holders = 1, .destroy = destroy};
    return object;
}

bool is_live(const void *handle, enum kind kind)
{
    return map_get(&handles, key_of(handle)) == tag_of(kind);
}

static bool is_inherited(const void *handle)
{
    uintptr_t tag = map_get(&handles, key_of(handle));
    return tag && tag >> KIND_BITS != forks;
}

cl_int check(const void *handle, enum kind kind)
{
    const char *name = kinds[kind].name;
    cl_int invalid = kinds[kind].invalid;
    if (is_live(handle, kind)) {
        if (!current_call->context)
            current_call->context = ((const struct object *)handle)->context;
        return CL_SUCCESS;
    }
    if (!handle)
        return fail(invalid, "the %s is NULL", name);
    if (is_inherited(handle))
        return fail(invalid, "the %s belongs to the parent process; after fork, make a new context",
                    name);
    return fail(invalid, "the %s has been released, or is no %s", name, name);
}

cl_int check_in(cl_context context, const void *handle, enum kind kind)
{
    if (check(handle, kind))
        return current_call->status;
    if (((const struct object *)handle)->context != context)
        return fail(CL_INVALID_CONTEXT, "the %s belongs to another context", kinds[kind].name);
    return CL_SUCCESS;
}

void *hold(void *handle)
{
    ((struct object *)handle)->holders++;
    return handle;
}

void *give(void *handle)
{
    ((struct object *)handle)->retained++;
    return handle;
}

/* Ends the making of an object that the master has too, by the status of its message. */
void *give_if_sent(void *handle, cl_int status)
{
    if (status) {
        drop(handle);
        return NULL;
    }
    ((struct object *)handle)->is_on_master = true;
    return give(handle);
}

static void destroy_if_unused(struct object *object)
{
    if (object->holders || object->users)
        return;
    if (object->destroy)
        object->destroy(object);
    if (object->kind != CONTEXT)
        drop(object->context);
    void **place = &ended[ended_count++ % COUNT(ended)];
    free(*place);
    *place = object;
}

void drop(void *handle)
{
    struct object *object = handle;
    if (--object->holders)
        return;
    map_remove(&handles, key_of(object));
    /* Without waiting for its commands, so that the nodes free it as soon as they have run. */
    if (object->is_on_master)
        release_on_master(object->id);
    destroy_if_unused(object);
}

void stop_using(void *handle)
{
    struct object *object = handle;
    object->users--;
    destroy_if_unused(object);
}

cl_int retain(void *handle, enum kind kind)
{
    if (check(handle, kind))
        return current_call->status;
    give(hold(handle));
    return CL_SUCCESS;
}

cl_int release(void *handle, enum kind kind)
{
    struct object *object = handle;
    if (is_inherited(handle)) /* a child's destructors and garbage collector do this unasked */
        return CL_SUCCESS;
    if (check(handle, kind))
        return current_call->status;
    if (!object->retained)
        return fail(kinds[kind].invalid, "the %s has been released already", kinds[kind].name);
    object->retained--;
    drop(object);
    return CL_SUCCESS;
}

void forget_objects(void)
{
    forks++;
}
