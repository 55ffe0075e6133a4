// What tracing.py puts before a rewritten program.
//
// A kernel's buffer k is replaced by the false address (k + 1) * SPACING, and trace_access turns
// that back into the real one. So an access that the rewriting missed crashes instead of going
// unrecorded, and a stray index cannot land in a neighbouring buffer.
//
// The log holds: a count of records, a fault, the room for records, whether an access strayed out
// of its buffer, each buffer's size; then, from SCRATCH, a place for stray accesses to go; then,
// from HEADER, the records. Only the bytes within a buffer are recorded.

typedef struct {
    global uint *log;
    ulong real[MOST_BUFFERS];
    uint item, turns;
} Tracer;

// Inline, and with no loop over the dimensions, or PoCL 7.1 fails to link it.
static inline __attribute__((always_inline)) void trace_start(Tracer *tracer, global uint *log)
{
    const size_t across = get_local_size(0), down = get_local_size(1);
    const size_t group_row = get_group_id(1) + get_num_groups(1) * get_group_id(2);
    const size_t group = get_group_id(0) + get_num_groups(0) * group_row;
    const size_t item = get_local_id(0) + across * (get_local_id(1) + down * get_local_id(2));
    const size_t items = across * down * get_local_size(2);
    tracer->log = log;
    tracer->item = group * items + item;
    tracer->turns = 0;
}

// Not inlined, since most of a test's time goes to the driver's compiler.
__attribute__((noinline))
ulong trace_access(Tracer *tracer, ulong address, uint size, uint kind, uint lanes, uint lane_size)
{
    global uint *log = tracer->log;
    const ulong buffer = (address + SPACING / 2) / SPACING - 1;
    const long offset = address - (buffer + 1) * SPACING;
    const long end = buffer < MOST_BUFFERS ? log[SIZES + buffer] : 0;
    for (long at = offset; lanes; lanes >>= 1, at += lane_size) {
        const long start = at > 0 ? at : 0, stop = at + lane_size < end ? at + lane_size : end;
        if (lanes & 1 && start < stop) {
            const uint4 record = (uint4)(tracer->item, buffer * 4 + kind, start, stop - start);
            const uint slot = atomic_inc(log);
            if (slot < log[ROOM]) ((global uint4 *)(log + HEADER))[slot] = record;
        }
    }
    if (offset >= 0 && offset + size <= end) return tracer->real[buffer] + offset;
    log[STRAYED] = 1;
    return (ulong)(log + SCRATCH);
}

#define TRACE_BUFFER(k, p) tracer->real[k] = (ulong)p; p = (__typeof__(p + 0))((k + 1) * SPACING);

#define TRACE(pointer, count, kind, lanes, lane_size) ({ \
    __auto_type p_ = (pointer); \
    (__typeof__(p_ + 0))trace_access( \
        tracer, (ulong)p_, (count) * sizeof *p_, kind, lanes, (count) * sizeof lane_size); })

// The rest is for generated programs, which may overflow, divide by zero or never end.

__attribute__((noinline)) bool trace_fault(Tracer *tracer, bool happened, uint fault)
{
    if (happened) tracer->log[FAULT] = fault;
    return happened;
}

// Signed overflow wraps, whatever the optimiser would make of it.
#define WRAPPING(a, op, b) ({ \
    __auto_type x_ = +(a); \
    __auto_type y_ = +(b); \
    (__typeof__(x_ op y_))((ulong)x_ op (ulong)y_); })

#define DIVIDING(a, op, b) ({ \
    __auto_type x_ = +(a); \
    __auto_type y_ = +(b); \
    const bool overflows_ = y_ == -1 && (x_ == INT_MIN || x_ == LONG_MIN); \
    trace_fault(tracer, y_ == 0 || overflows_, UNDEFINED) ? 0 : x_ op y_; })

#ifdef LIMITS_LOOPS
#define ANOTHER_TURN !trace_fault(tracer, ++tracer->turns > MOST_TURNS, ENDLESS)
#define for(...) for (__VA_ARGS__) if (!ANOTHER_TURN) break; else
#define while(...) while ((__VA_ARGS__) && ANOTHER_TURN)
#endif
