// What every built-in program starts with.

#ifndef PRECISION
#define PRECISION 32
#endif

#if PRECISION == 64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#define SCALAR double
#else
#define SCALAR float
#endif

#define PASTE(left, right) left##right
#define JOIN(left, right) PASTE(left, right)
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define INLINE static inline __attribute__((always_inline))

#define LESSER(x, y) ((x) < (y) ? (x) : (y))
#define GREATER(x, y) ((x) > (y) ? (x) : (y))
#define CEILING(count, unit) (((count) - 1) / (unit) + 1)

typedef SCALAR real;

#ifndef WIDTH
#define WIDTH 8  // elements in a vector
#endif
#define LOAD(pointer) JOIN(vload, WIDTH)(0, pointer)
#define STORE_ANY(value, pointer) JOIN(vstore, WIDTH)(value, 0, pointer)

typedef JOIN(SCALAR, WIDTH) vector;

#if defined(__clang__) && defined(__x86_64__)
// Passing a vector wider than the CPU's to a built-in function is harmless.
#pragma clang diagnostic ignored "-Wunknown-warning-option"
#pragma clang diagnostic ignored "-Wpsabi"

// PoCL's vstore16 writes a register in three pieces.
typedef vector __attribute__((aligned(sizeof(real)))) unaligned_vector;
#define DEFINE_STORE(space)                                                                     \
    INLINE __attribute__((overloadable)) void store_vector(vector value, space real *pointer)   \
    {                                                                                           \
        *(space unaligned_vector *)pointer = value;                                             \
    }
DEFINE_STORE(global)
DEFINE_STORE()  // a plain pointer is private in OpenCL 1.2, but not in PoCL 7's OpenCL 3.0
#define STORE store_vector
#else
#define STORE STORE_ANY
#endif
