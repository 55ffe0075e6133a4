// Transposes a stack of matrices, as between NCHW and channels-last, in blocks of 8 x 8:
//
//     y[y_start + z * y_matrix + j * y_row + i] = x[x_start + z * x_matrix + i * x_row + j]
//
// for i < height and j < columns. The table is (bands of `band` values of i of each matrix, j).
// Requires a WIDTH of 8, and that `band` is a multiple of 8.

// Shuffles that stay within each half of a vector are the quickest on x86.
#define ZIP(a, b, p, q, r, t)                                                                   \
    (vector)(a.s##p, b.s##p, a.s##q, b.s##q, a.s##r, b.s##r, a.s##t, b.s##t)

INLINE void transpose_block(global const real *x, size_t x_row, global real *y, size_t y_row)
{
    UNROLLED for (int part = 0; part < 8; part += 4) {
        vector r[4];
        UNROLLED for (int n = 0; n < 4; n++)
            r[n] = (vector)(vload4(0, x + n * x_row + part), vload4(0, x + (n + 4) * x_row + part));
        const vector low01 = ZIP(r[0], r[1], 0, 1, 4, 5), high01 = ZIP(r[0], r[1], 2, 3, 6, 7);
        const vector low23 = ZIP(r[2], r[3], 0, 1, 4, 5), high23 = ZIP(r[2], r[3], 2, 3, 6, 7);
        STORE((vector)(low01.s01, low23.s01, low01.s45, low23.s45), y + part * y_row);
        STORE((vector)(low01.s23, low23.s23, low01.s67, low23.s67), y + (part + 1) * y_row);
        STORE((vector)(high01.s01, high23.s01, high01.s45, high23.s45), y + (part + 2) * y_row);
        STORE((vector)(high01.s23, high23.s23, high01.s67, high23.s67), y + (part + 3) * y_row);
    }
}

kernel void transpose(global const real *restrict x, int x_start, int x_matrix, int x_row,
                      global real *restrict y, int y_start, int y_matrix, int y_row, int height,
                      int band, TABLE_PARAMETERS)
{
    const int down = CEILING(height, band);
    EACH_ROW(row) {
        const int z = row / down, top = (row - z * down) * band;
        const int bottom = LESSER(top + band, height);
        global const real *source = x + x_start + z * x_matrix;
        global real *target = y + y_start + z * y_matrix;
        EACH_VECTOR(j)
            ROLLED for (int i = top; i < bottom; i += 8)
                if (i + 8 <= bottom && j + 8 <= columns)
                    transpose_block(source + i * x_row + j, x_row, target + j * y_row + i, y_row);
                else
                    ROLLED for (int u = i; u < LESSER(i + 8, bottom); u++)
                        ROLLED for (int v = j; v < LESSER(j + 8, columns); v++)
                            target[v * y_row + u] = source[u * x_row + v];
    }
}
