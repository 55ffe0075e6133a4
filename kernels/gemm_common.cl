// What every matrix product program starts with. For each z < batch,
//
//     C[z](i, j) (+)= sum over p < k of A[pairs[2z]](i, p) * B[pairs[2z + 1]](p, j)
//
//             k             n             n
//         +-------+     +-------+     +-------+    A(i, p) = a[i * a_row_step + p * a_k_step]
//       m |   A   |   k |   B   |   m |   C   |    B(p, j) = b[p * b_k_step + j * b_column_step]
//         +-------+     +-------+     +-------+    C(i, j) = c[i * n + j]
//
// Matrices follow one another without padding, and no buffer reaches 2^31 elements.
// Unless `accumulate` is set, C may hold anything and is never read.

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
#define CEILING(count, unit) (((count) - 1) / (unit) + 1)

typedef SCALAR real;

// Every kernel that multiplies begins with these.
#define PRODUCT_PARAMETERS                                                                    \
    global const real *restrict a, global const real *restrict b, global real *restrict c,    \
        global const int *restrict pairs, int m, int n, int k, int accumulate
