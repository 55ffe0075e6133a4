// What the GPU kernels share: a work-group stages slabs of A and B in local memory, and each
// work-item keeps ITEM_ROWS x ITEM_COLUMNS of C in registers.
//
// The lines of an operand are the rows of A or the columns of B. Whatever their layout in global
// memory, a slab holds TILE_DEPTH values of p for the lines of one tile, in quads of four lines:
//
//     slab[p * PITCH(lines) + line / 4], component line % 4
//
// Work-item (x, y) owns row quads y, y + GROUP_ROWS, ... and column quads x, x + GROUP_COLUMNS, ...
// so that neighbours read neighbouring quads, free of bank conflicts, and write C coalesced:
//
//              x=0  x=1  ..  x=0  x=1  ..
//            +----+----+----+----+----+----+
//       y=0  |4x4 |    |    |4x4 |    |    |     the four marked blocks are one
//       y=1  |    |    |    |    |    |    |     work-item's, when it owns 8 x 8
//       y=0  |4x4 |    |    |4x4 |    |    |
//       y=1  |    |    |    |    |    |    |
//            +----+----+----+----+----+----+
//
// There are two slabs of each operand. The next is fetched while this one is multiplied, which
// hides the latency of global memory and takes one barrier a step.

#ifndef GROUP_ROWS
#define GROUP_ROWS 16
#endif
#ifndef GROUP_COLUMNS
#define GROUP_COLUMNS 16
#endif
#ifndef ITEM_ROWS
#define ITEM_ROWS 8  // a multiple of 4, as are the next two
#endif
#ifndef ITEM_COLUMNS
#define ITEM_COLUMNS 8
#endif
#ifndef TILE_DEPTH
#define TILE_DEPTH 8
#endif

#define GROUP_SIZE (GROUP_ROWS * GROUP_COLUMNS)
#define TILE_ROWS (GROUP_ROWS * ITEM_ROWS)
#define TILE_COLUMNS (GROUP_COLUMNS * ITEM_COLUMNS)
#define PITCH(lines) ((lines) / 4 + 1)  // the spare quad spreads transposing stores over the banks
#define SLAB_QUADS(lines) ((lines) * TILE_DEPTH / 4)
#define ITEM_QUADS(lines) CEILING(SLAB_QUADS(lines), GROUP_SIZE)
#define WHOLE_GROUP __attribute__((reqd_work_group_size(GROUP_SIZE, 1, 1)))

typedef JOIN(SCALAR, 4) real4;  // a quad, but OpenCL C reserves that name

// The four elements from `source` on, with zeros after the first `count`.
INLINE real4 load_quad(global const real *source, int count, bool aligned)
{
    if (aligned && count >= 4)
        return *(global const real4 *)source;
    return (real4)(count > 0 ? source[0] : 0, count > 1 ? source[1] : 0,
                  count > 2 ? source[2] : 0, count > 3 ? source[3] : 0);
}

INLINE void store_quad(global real *target, real4 value, int count, bool aligned, bool add)
{
    if (add)
        value += load_quad(target, count, aligned);
    if (aligned && count >= 4) {
        *(global real4 *)target = value;
        return;
    }
    if (count > 0) target[0] = value.x;
    if (count > 1) target[1] = value.y;
    if (count > 2) target[2] = value.z;
    if (count > 3) target[3] = value.w;
}

// Reads this work-item's part of a slab, in quads that lie along p if `k_contiguous` and along the
// lines if not. Both operands are zero past k, so no Inf or NaN ever meets the padding.
INLINE void fetch_slab(real4 *held, int tile_lines, global const real *matrix, int lines, int k,
                       bool k_contiguous, int first_line, int start)
{
    UNROLLED for (int turn = 0; turn < ITEM_QUADS(tile_lines); turn++) {
        const uint index = turn * GROUP_SIZE + get_local_id(0);
        if (SLAB_QUADS(tile_lines) % GROUP_SIZE && index >= SLAB_QUADS(tile_lines))
            continue;
        const int line =
            first_line + (k_contiguous ? index / (TILE_DEPTH / 4) : index % (tile_lines / 4) * 4);
        const int p =
            start + (k_contiguous ? index % (TILE_DEPTH / 4) * 4 : index / (tile_lines / 4));
        held[turn] = 0;
        if (line < lines && p < k)
            held[turn] = load_quad(matrix + (k_contiguous ? line * k + p : p * lines + line),
                                   k_contiguous ? k - p : lines - line,
                                   ((k_contiguous ? k : lines) & 3) == 0);
    }
}

INLINE void stage_slab(local real4 *slab, const real4 *held, int tile_lines, bool k_contiguous)
{
    UNROLLED for (int turn = 0; turn < ITEM_QUADS(tile_lines); turn++) {
        const uint index = turn * GROUP_SIZE + get_local_id(0);
        if (SLAB_QUADS(tile_lines) % GROUP_SIZE && index >= SLAB_QUADS(tile_lines))
            continue;
        if (k_contiguous) {
            const int pitch = 4 * PITCH(tile_lines);
            local real *target = (local real *)slab + index % (TILE_DEPTH / 4) * 4 * pitch
                                 + index / (TILE_DEPTH / 4);
            target[0] = held[turn].x;
            target[pitch] = held[turn].y;
            target[2 * pitch] = held[turn].z;
            target[3 * pitch] = held[turn].w;
        } else {
            slab[index / (tile_lines / 4) * PITCH(tile_lines) + index % (tile_lines / 4)] =
                held[turn];
        }
    }
}

INLINE void multiply_slabs(real4 sums[ITEM_ROWS][ITEM_COLUMNS / 4], local const real4 *a_slab,
                           local const real4 *b_slab, int x, int y)
{
    UNROLLED for (int p = 0; p < TILE_DEPTH; p++)
        UNROLLED for (int row = 0; row < ITEM_ROWS; row += 4) {
            const real4 factors = a_slab[p * PITCH(TILE_ROWS) + row / 4 * GROUP_ROWS + y];
            UNROLLED for (int q = 0; q < ITEM_COLUMNS / 4; q++) {
                const real4 right = b_slab[p * PITCH(TILE_COLUMNS) + q * GROUP_COLUMNS + x];
                sums[row][q] += factors.x * right;
                sums[row + 1][q] += factors.y * right;
                sums[row + 2][q] += factors.z * right;
                sums[row + 3][q] += factors.w * right;
            }
        }
}
