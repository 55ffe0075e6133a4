// CPU products that use each element too few times to repay packing.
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
#define BLOCK_VECTORS 2048  // room for the sums of one block of strips
#endif

#define STRIP_VECTORS 8
#define DOT_ROWS 4

// A block of C, and the operands from its first row and column and the first p of a sweep.
typedef struct {
    global const real *a, *b;
    int a_row_step, a_k_step, b_k_step;
    int rows, vectors;  // `vectors` is rounded up to whole strips
} Block;

// Continues the block's sums for `steps` values of p, in strips of `height` rows. Rows past the
// block's repeat its last, and lanes past the end of a row of B take what follows it in the buffer.
// Neither reaches C.
INLINE void extend_strips(Block block, vector *block_sums, int height, int steps, bool fresh)
{
    const int span = STRIP_VECTORS / height;
    ROLLED for (int i = 0; i < block.rows; i += height)
        ROLLED for (int v = 0; v < block.vectors; v += span) {
            vector sums[STRIP_VECTORS], *kept = block_sums + i * block.vectors + v;
            UNROLLED for (int s = 0; s < STRIP_VECTORS; s++)
                sums[s] = 0;
            if (!fresh)
                UNROLLED for (int s = 0; s < STRIP_VECTORS; s++)
                    sums[s] = kept[s / span * block.vectors + s % span];

            global const real *a = block.a + i * block.a_row_step, *b = block.b + v * WIDTH;
            ROLLED for (int p = 0; p < steps; p++, a += block.a_k_step, b += block.b_k_step)
                UNROLLED for (int s = 0; s < STRIP_VECTORS; s++)
                    sums[s] += a[LESSER(s / span, block.rows - 1 - i) * block.a_row_step]
                               * LOAD(b + s % span * WIDTH);

            UNROLLED for (int s = 0; s < STRIP_VECTORS; s++)
                kept[s / span * block.vectors + s % span] = sums[s];
        }
}

// `b_left` is how many elements B's buffer has from block->b on.
APART void sweep_block(const Block *block, vector *restrict sums, int height, int steps, bool fresh,
                       int b_left)
{
    int whole = steps;
    while (whole > 0 && b_left - (whole - 1) * block->b_k_step < block->vectors * WIDTH)
        whole--;

    if (height == 1)
        extend_strips(*block, sums, 1, whole, fresh);
    else if (height == 4)
        extend_strips(*block, sums, 4, whole, fresh);
    else
        extend_strips(*block, sums, 8, whole, fresh);

    // The very end of the buffer, where whole vectors cannot be read.
    ROLLED for (int p = whole; p < steps; p++)
        ROLLED for (int v = 0; v < block->vectors; v++) {
            const int offset = p * block->b_k_step + v * WIDTH;
            vector right = 0;
            ROLLED for (int lane = 0; lane < LESSER(b_left - offset, WIDTH); lane++)
                ((real *)&right)[lane] = block->b[offset + lane];
            ROLLED for (int i = 0; i < block->rows; i++)
                sums[i * block->vectors + v] +=
                    block->a[i * block->a_row_step + p * block->a_k_step] * right;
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
    vector sums[BLOCK_VECTORS];
    const int left = get_group_id(0) * block_columns, top = get_group_id(1) * block_rows;
    const int rows = LESSER(block_rows, m - top), columns = LESSER(block_columns, n - left);
    const int span = STRIP_VECTORS / height, vectors = CEILING(columns, span * WIDTH) * span;
    const Range work = share(batch * slices, 2);

    for (int w = work.first; w < work.end; w++) {
        const int z = w / slices, first = w % slices * slice_depth;
        const int end = first + LESSER(slice_depth, k - first);
        global const real *a_top = a + pairs[2 * z + swapped] * m * k + top * a_row_step;
        const int b_corner = pairs[2 * z + 1 - swapped] * k * n + left;

        for (int start = first, stop; start < end; start = stop) {
            stop = start + LESSER(DEPTH, end - start);
            for (int p = start; p < stop; p += sweep) {
                const int b_offset = b_corner + p * n;
                const Block block = {a_top + p * a_k_step, b + b_offset, a_row_step, a_k_step, n,
                                     rows, vectors};
                sweep_block(&block, sums, height, LESSER(sweep, stop - p), p == start,
                            b_size - b_offset);
            }
            write_corner(c + (w * m + top) * n + left, n, sums, vectors, rows, columns,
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
                        global real *target =
                            c + w * m * n + (swapped ? j * m + i + row : (i + row) * n + j);
                        *target = accumulate ? *target + sums[row] : sums[row];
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
    for (int z = matrices.first; z < matrices.end; z++)
        ROLLED for (int j = across.first; j < across.end; j++)
            ROLLED for (int i = down.first; i < down.end; i++)
                target[(z * columns + j) * rows + i] = source[(z * rows + i) * columns + j];
}
