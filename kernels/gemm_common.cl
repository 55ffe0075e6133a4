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

// Every kernel that multiplies begins with these.
#define PRODUCT_PARAMETERS                                                                    \
    global const real *restrict a, global const real *restrict b, global real *restrict c,    \
        global const int *restrict pairs, int m, int n, int k, int accumulate
