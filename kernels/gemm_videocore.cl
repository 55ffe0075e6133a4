// Matrix products for VC4CL. Each work-item has a 16-lane core to itself, so all speed comes from
// vectors of 16; local memory is ordinary RAM, and is not used.
//
//     multiply_rows: lanes along j                    multiply_dots: lanes along p
//     C(i, j..j+15) += A(i, p) * B(p, j..j+15)        C(i, j) += A(i, p..p+15) . B(p..p+15, j)
//
//        A          B            C                       A            B         C
//     | x . |   | ====> |    | ====> |               | ====> |     | | . |   | x . |
//     | x . |   | . . . |    | ====> |               | . . . |     | v . |   | . . |
//
// Its compiler miscompiles kernels that hold many vectors, so these are kept plain, and no
// work-item takes more than two rows. Work-items past the end of dimension 0 do nothing.

#ifndef ROWS
#define ROWS 2  // 1 or 2
#endif

// Writes the lanes from `skip` on.
INLINE void write_lanes(global real *target, vector sums, int skip, int accumulate)
{
    if (skip == 0) {
        if (accumulate)
            sums += vload16(0, target);
        vstore16(sums, 0, target);
        return;
    }
    ROLLED for (int lane = 15; lane >= skip; lane--) {
        sums = sums.sf0123456789abcde;
        real sum = sums.s0;
        if (accumulate)
            sum += target[lane];
        target[lane] = sum;
    }
}

// One work-item for each (ROWS rows, 16 columns, product). Requires a row-major B, and n >= 16.
kernel void multiply_rows(PRODUCT_PARAMETERS, int a_row_step, int a_k_step)
{
    const int i = get_global_id(0) * ROWS, z = get_global_id(2);
    if (i >= m)
        return;
    // The last vector of a row moves left to fit, and leaves the overlap to its neighbour.
    const int wanted = get_global_id(1) * 16, j = LESSER(wanted, n - 16);
    a += pairs[2 * z] * m * k + i * a_row_step;
    b += pairs[2 * z + 1] * k * n + j;
    c += (z * m + i) * n + j;

    vector upper = 0;
#if ROWS == 2
    vector lower = 0;
    const int below = i + 1 < m ? a_row_step : 0;
#endif
    ROLLED for (int p = 0; p < k; p++, a += a_k_step, b += n) {
        const vector right = vload16(0, b);
        upper += a[0] * right;
#if ROWS == 2
        lower += a[below] * right;
#endif
    }
    write_lanes(c, upper, wanted - j, accumulate);
#if ROWS == 2
    if (i + 1 < m)
        write_lanes(c + n, lower, wanted - j, accumulate);
#endif
}

// One work-item for each (row, column, product). Requires a row-major A and a column-major B.
kernel void multiply_dots(PRODUCT_PARAMETERS)
{
    const int i = get_global_id(0), j = get_global_id(1), z = get_global_id(2);
    if (i >= m)
        return;
    a += (pairs[2 * z] * m + i) * k;
    b += (pairs[2 * z + 1] * n + j) * k;
    c += (z * m + i) * n + j;

    vector lanes = 0;
    int p = 0;
    ROLLED for (; p + 16 <= k; p += 16)
        lanes += vload16(0, a + p) * vload16(0, b + p);
    lanes += lanes.s89abcdef01234567;
    lanes += lanes.s456789abcdef0123;
    lanes += lanes.s23456789abcdef01;
    real sum = lanes.s0 + lanes.s1;
    ROLLED for (; p < k; p++)
        sum += a[p] * b[p];
    if (accumulate)
        sum += *c;
    *c = sum;
}

// target(j, i) = source(i, j), for row-major matrices. One work-item for each (i, nothing, matrix).
kernel void transpose(global const real *restrict source, global real *restrict target, int rows,
                      int columns)
{
    const int i = get_global_id(0), corner = get_global_id(2) * rows * columns;
    if (i >= rows)
        return;
    ROLLED for (int j = 0; j < columns; j++)
        target[corner + j * rows + i] = source[corner + i * columns + j];
}
