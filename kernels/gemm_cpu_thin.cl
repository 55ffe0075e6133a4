// CPU products that use each element too few times to repay packing. Follows gemm_cpu.cl.
//
//     multiply_strips: vectors along j                multiply_dots: vectors along p
//
//        A          B            C                       A            B         C
//     | x . |   | ====> |    | ====> |               | ====> |     | | . |   | x . |
//     | x . |   | . . . |    | ====> |               | ====> |     | v . |   | x . |
//
// Both work on (product, slice) number w = z * slices + s, which covers `slice_depth` values of p
// from s * slice_depth, and write matrix w of c. If `swapped`, the host has exchanged the operands
// to compute the transpose of C, so a is indexed by pairs[2z + 1] and b by pairs[2z].

#ifndef BLOCK_VECTORS
#define BLOCK_VECTORS 1024  // room for the sums of one block of strips
#endif

#define MOST_STRIP_VECTORS 8
#define DOT_ROWS 4

INLINE vector load_some(global const real *source, int count)
{
    vector result = 0;
    ROLLED for (int lane = 0; lane < LESSER(count, WIDTH); lane++)
        ((real *)&result)[lane] = source[lane];
    return result;
}

// Continues, for `steps` values of p, the sums of a strip of `height` rows by `span` vectors.
// Rows past `rows` repeat the last, and lanes past the end of a row of B take what follows it,
// up to the `b_left` elements that the buffer still has. Neither is ever written to C.
INLINE void extend_strip(int height, int span, vector *block, int pitch, bool fresh,
                         global const real *a, int a_row_step, int a_k_step, int rows,
                         global const real *b, int n, int b_left, int steps)
{
    vector sums[MOST_STRIP_VECTORS];
    global const real *a_rows[MOST_STRIP_VECTORS];
    UNROLLED for (int row = 0; row < height; row++) {
        a_rows[row] = a + LESSER(row, rows - 1) * a_row_step;
        UNROLLED for (int v = 0; v < span; v++)
            sums[row * span + v] = fresh ? 0 : block[row * pitch + v];
    }

    size_t along = 0;
    ROLLED for (; steps > 0 && b_left >= span * WIDTH; steps--) {
        UNROLLED for (int v = 0; v < span; v++) {
            const vector right = LOAD(b + v * WIDTH);
            UNROLLED for (int row = 0; row < height; row++)
                sums[row * span + v] += a_rows[row][along] * right;
        }
        along += a_k_step, b += n, b_left -= n;
    }
    UNROLLED for (int row = 0; row < height; row++)
        UNROLLED for (int v = 0; v < span; v++)
            block[row * pitch + v] = sums[row * span + v];

    // The very end of the buffer, where a whole vector cannot be read.
    ROLLED for (; steps > 0; steps--) {
        ROLLED for (int v = 0; v < span; v++) {
            const vector right = load_some(b + v * WIDTH, b_left - v * WIDTH);
            ROLLED for (int row = 0; row < LESSER(height, rows); row++)
                block[row * pitch + v] += a[row * a_row_step + along] * right;
        }
        along += a_k_step, b += n, b_left -= n;
    }
}

// One work-group for each block of C along dimensions 0 (columns) and 1 (rows); those along 2
// share the batch. It passes over its block once for every `sweep` values of p, so that a wide
// operand is read along its rows. Elements are summed in the same order as in multiply_panels.
//
// Requires a row-major B in a buffer of `b_size` elements; that `height` is 1, 4 or 8; and that a
// block is whole strips, of `height` rows by 8 / `height` vectors, and at most BLOCK_VECTORS.
kernel SINGLE_ITEM void multiply_strips(PRODUCT_PARAMETERS, int batch, int slices, int slice_depth,
                                        int swapped, int a_row_step, int a_k_step, int b_size,
                                        int height, int block_rows, int block_columns, int sweep)
{
    vector block[BLOCK_VECTORS];
    const int left = get_group_id(0) * block_columns, top = get_group_id(1) * block_rows;
    const int rows = LESSER(block_rows, m - top), columns = LESSER(block_columns, n - left);
    const int pitch = block_columns / WIDTH, strip_columns = MOST_STRIP_VECTORS / height * WIDTH;
    const Range work = share(batch * slices, 2);

    for (int w = work.first; w < work.end; w++) {
        const int z = w / slices, first = w % slices * slice_depth;
        const int end = first + LESSER(slice_depth, k - first);
        global const real *a_top = a + pairs[2 * z + swapped] * m * k + top * a_row_step;
        const int b_corner = pairs[2 * z + 1 - swapped] * k * n + left;

        for (int start = first, stop; start < end; start = stop) {
            stop = start + LESSER(DEPTH, end - start);
            for (int p = start; p < stop; p += sweep)
                for (int i = 0; i < rows; i += height)
                    for (int j = 0; j < columns; j += strip_columns) {
                        const int b_offset = b_corner + p * n + j;
#define EXTEND_STRIP(HEIGHT)                                                                  \
    extend_strip(HEIGHT, MOST_STRIP_VECTORS / HEIGHT, block + i * pitch + j / WIDTH, pitch,   \
                 p == start, a_top + i * a_row_step + p * a_k_step, a_row_step, a_k_step,     \
                 rows - i, b + b_offset, n, b_size - b_offset, LESSER(sweep, stop - p))
                        if (height == 1)
                            EXTEND_STRIP(1);
                        else if (height == 4)
                            EXTEND_STRIP(4);
                        else
                            EXTEND_STRIP(8);
                    }
            write_corner(c + (w * m + top) * n + left, n, block, pitch, rows, columns,
                         accumulate || start > first);
        }
    }
}

INLINE real sum_lanes(vector lanes)
{
#if WIDTH == 16
    const JOIN(SCALAR, 8) eight = lanes.lo + lanes.hi;
#elif WIDTH == 8
    const vector eight = lanes;
#endif
#if WIDTH >= 8
    const JOIN(SCALAR, 4) four = eight.lo + eight.hi;
#elif WIDTH == 4
    const vector four = lanes;
#endif
#if WIDTH >= 4
    const JOIN(SCALAR, 2) two = four.lo + four.hi;
#else
    const vector two = lanes;
#endif
    return two.lo + two.hi;
}

// Work-groups share (rows, nothing, the batch). Requires a row-major A and a column-major B.
kernel SINGLE_ITEM void multiply_dots(PRODUCT_PARAMETERS, int batch, int slices, int slice_depth,
                                      int swapped)
{
    const Range bands = share(CEILING(m, DOT_ROWS), 0), work = share(batch * slices, 2);

    for (int w = work.first; w < work.end; w++) {
        const int z = w / slices, first = w % slices * slice_depth;
        const int depth = LESSER(slice_depth, k - first);
        for (int i = bands.first * DOT_ROWS; i < bands.end * DOT_ROWS; i += DOT_ROWS)
            for (int j = 0; j < n; j++) {
                global const real *column = b + (pairs[2 * z + 1 - swapped] * n + j) * k + first;
                global const real *rows[DOT_ROWS];
                vector lanes[DOT_ROWS];
                UNROLLED for (int row = 0; row < DOT_ROWS; row++) {
                    const int line = i + LESSER(row, m - 1 - i);
                    rows[row] = a + (pairs[2 * z + swapped] * m + line) * k + first;
                    lanes[row] = 0;
                }
                int p = 0;
                ROLLED for (; p <= depth - WIDTH; p += WIDTH)
                    UNROLLED for (int row = 0; row < DOT_ROWS; row++)
                        lanes[row] += LOAD(rows[row] + p) * LOAD(column + p);

                real sums[DOT_ROWS];
                UNROLLED for (int row = 0; row < DOT_ROWS; row++)
                    sums[row] = sum_lanes(lanes[row]);
                ROLLED for (; p < depth; p++)
                    UNROLLED for (int row = 0; row < DOT_ROWS; row++)
                        sums[row] += rows[row][p] * column[p];

                UNROLLED for (int row = 0; row < DOT_ROWS; row++)
                    if (row < m - i) {
                        const int index = w * m * n + (swapped ? j * m + i + row : (i + row) * n + j);
                        c[index] = accumulate ? c[index] + sums[row] : sums[row];
                    }
            }
    }
}

// target(j, i) = source(i, j), for `count` row-major matrices.
// Work-groups share (bands of rows, bands of columns, matrices).
kernel SINGLE_ITEM void transpose(global const real *restrict source, global real *restrict target,
                                  int count, int rows, int columns)
{
    const Range down = share(rows, 0), across = share(columns, 1), matrices = share(count, 2);
    for (int matrix = matrices.first; matrix < matrices.end; matrix++)
        ROLLED for (int j = across.first; j < across.end; j++)
            ROLLED for (int i = down.first; i < down.end; i++)
                target[(matrix * columns + j) * rows + i] = source[(matrix * rows + i) * columns + j];
}
