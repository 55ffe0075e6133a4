// What the CPU kernels share: a tile of ROWS x COLUMNS sums in registers, in work-groups of one.

#ifndef ROWS
#define ROWS 6
#endif
#ifndef VECTORS
#define VECTORS 2  // across a tile
#endif
#ifndef UNROLL  // steps of p in one turn of the innermost loop
#ifdef __arm__
#define UNROLL 1  // any more, and LLVM spills the tile on 32-bit ARM
#else
#define UNROLL 4
#endif
#endif

#define COLUMNS (VECTORS * WIDTH)
#define CACHE_LINE (64 / (int)sizeof(real))
#define SINGLE_ITEM __attribute__((reqd_work_group_size(1, 1, 1)))

// PoCL compiles a kernel's body three times over, but a function that stays apart only once.
// Unless told the width, clang may cut 512-bit vectors in two, and then runs out of registers.
#if defined(__clang__) && defined(__x86_64__)
#define APART static __attribute__((noinline, min_vector_width(WIDTH * PRECISION)))
#else
#define APART static __attribute__((noinline))
#endif

// OpenCL's own prefetch() does nothing on PoCL.
#if defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__) || defined(__arm__))
#define PREFETCH(pointer) __builtin_prefetch(pointer)
#else
#define PREFETCH(pointer)
#endif

typedef struct {
    int first, end;
} Range;

// This work-group's even share of `count` things, among the groups along `dimension`.
INLINE Range share(int count, int dimension)
{
    const int group = get_group_id(dimension), groups = get_num_groups(dimension);
    const int each = count / groups, spare = count % groups;
    const int first = group * each + LESSER(group, spare);
    const Range range = {first, first + each + (group < spare)};
    return range;
}
