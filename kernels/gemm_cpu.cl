// Matrix products on a CPU: packed panels and a tile of C in registers. Work-groups of one.
//
// The lines of an operand are the rows of A or the columns of B. Packing cuts k into blocks of
// DEPTH, and the lines into panels of `width` (ROWS for A, COLUMNS for B), padded with zeros:
//
//     packed[start * padded_lines + panel * depth * width + (p - start) * width + line % width]
//
// where `start` is the first p of the block and `depth` is DEPTH, or less in the last block.
//
//                            B panels: a work-group's block of them stays in cache
//                            +----+----+----+
//                      depth | 0  | 1  | 2  |
//                  depth     +----+----+----+
//               +---------+  +----+----+----+
//     A panel,  |    0    |  |tile| -> | -> |   a tile is ROWS x COLUMNS
//     in L1     +---------+  +----+----+----+
//               |    1    |  | -> | -> | -> |
//               +---------+  +----+----+----+
//
// With IN_PLACE, an A that is row-major may be read where it lies, which saves packing it.
//
// Each element sums a block in order of p, then adds that to C, wherever it lies in its tile.

INLINE void pack_whole_piece(global const real *source, global real *target, int width, int steps,
                             int line_step, int k_step)
{
    if (line_step == 1) {
        ROLLED for (int p = 0; p < steps; p++, source += k_step, target += width)
            UNROLLED for (int line = 0; line < width; line++)
                target[line] = source[line];
    } else {
        ROLLED for (int p = 0; p < steps; p++, source++, target += width)
            _Pragma("unroll 8") for (int line = 0; line < width; line++)
                target[line] = source[line * line_step];
    }
}

// Packs `steps` values of p of one panel. `lines` is what is left of the operand from it on.
APART void pack_piece(global const real *restrict source, global real *restrict target, int width,
                      int lines, int steps, int line_step, int k_step)
{
    if (lines < width)
        ROLLED for (int p = 0; p < steps; p++)
            ROLLED for (int line = 0; line < width; line++)
                target[p * width + line] = line < lines ? source[line * line_step + p * k_step] : 0;
    else if (width == ROWS)
        pack_whole_piece(source, target, ROWS, steps, line_step, k_step);
    else
        pack_whole_piece(source, target, COLUMNS, steps, line_step, k_step);
}

// Work-groups share (panels, blocks of k, matrices).
// Requires that width is ROWS or COLUMNS, and that line_step or k_step is 1.
kernel SINGLE_ITEM void pack(global const real *restrict source, global real *restrict packed,
                             int count, int lines, int k, int line_step, int k_step, int width)
{
    const int panel_count = CEILING(lines, width);
    const Range panels = share(panel_count, 0), blocks = share(CEILING(k, DEPTH), 1);
    const Range matrices = share(count, 2);
    // Read the source along its rows, few enough at a time for the hardware to prefetch them.
    const int sweep = line_step == 1 ? 16 : DEPTH;

    for (int matrix = matrices.first; matrix < matrices.end; matrix++)
        for (int block = blocks.first; block < blocks.end; block++) {
            const int start = block * DEPTH, depth = LESSER(DEPTH, k - start);
            global const real *from = source + matrix * lines * k + start * k_step;
            global real *to = packed + (matrix * k + start) * panel_count * width;
            for (int p = 0; p < depth; p += sweep)
                for (int panel = panels.first; panel < panels.end; panel++) {
                    const int line = panel * width, steps = LESSER(sweep, depth - p);
                    pack_piece(from + line * line_step + p * k_step, to + line * depth + p * width,
                               width, lines - line, steps, line_step, k_step);
                }
        }
}

INLINE void add_outer_product(vector sums[ROWS][VECTORS], global const real *a[ROWS], size_t at,
                              global const vector *b)
{
    UNROLLED for (int row = 0; row < ROWS; row++)
        UNROLLED for (int v = 0; v < VECTORS; v++)
            sums[row][v] += a[row][at] * b[v];
}

// `rows` and `columns` are what is left of C from this tile on. A's rows are `row_step` apart, or if
// that is 0, it is a panel.
APART void multiply_tile(global const real *first, int row_step, global const vector *b,
                         global real *c, int n, int depth, int rows, int columns, bool add)
{
    const bool is_panel = !IN_PLACE || !row_step;
    const size_t step = is_panel ? ROWS : 1;
    global const real *a[ROWS];
    UNROLLED for (int row = 0; row < ROWS; row++)
        a[row] = first + (is_panel ? row : LESSER(row, rows - 1) * row_step);
    vector sums[ROWS][VECTORS];
    UNROLLED for (int row = 0; row < ROWS; row++) {
        UNROLLED for (int v = 0; v < VECTORS; v++)
            sums[row][v] = 0;
        UNROLLED for (int column = 0; column < COLUMNS; column += CACHE_LINE)
            PREFETCH(c + (size_t)row * n + column);
        PREFETCH(c + (size_t)row * n + COLUMNS - 1);
    }

    size_t at = 0;
    ROLLED for (int turns = depth / UNROLL; turns > 0; turns--)
        UNROLLED for (int p = 0; p < UNROLL; p++, at += step, b += VECTORS)
            add_outer_product(sums, a, at, b);
    ROLLED for (int p = 0; p < depth % UNROLL; p++, at += step, b += VECTORS)
        add_outer_product(sums, a, at, b);

    if (rows >= ROWS && columns >= COLUMNS) {
        UNROLLED for (int row = 0; row < ROWS; row++)
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                global real *target = c + row * n + v * WIDTH;
                STORE(add ? LOAD(target) + sums[row][v] : sums[row][v], target);
            }
    } else {
        // A copy, because an array that is indexed at run time cannot live in registers.
        vector edge[ROWS * VECTORS];
        UNROLLED for (int row = 0; row < ROWS; row++)
            UNROLLED for (int v = 0; v < VECTORS; v++)
                edge[row * VECTORS + v] = sums[row][v];
        write_corner(c, n, edge, VECTORS, LESSER(rows, ROWS), LESSER(columns, COLUMNS), add);
    }
}

// Work-groups share (panels of A, panels of B, the batch). B is packed.
kernel SINGLE_ITEM void multiply_panels(PRODUCT_PARAMETERS, int batch, int is_a_packed)
{
    const int a_panel_count = CEILING(m, ROWS), b_panel_count = CEILING(n, COLUMNS);
    const Range a_panels = share(a_panel_count, 0), b_panels = share(b_panel_count, 1);
    const Range products = share(batch, 2);

    for (int z = products.first; z < products.end; z++)
        for (int start = 0; start < k; start += DEPTH) {
            const int depth = LESSER(DEPTH, k - start);
            global const real *a_block =
                a + (is_a_packed ? (pairs[2 * z] * k + start) * a_panel_count * ROWS
                                 : pairs[2 * z] * m * k + start);
            global const real *b_block =
                b + (pairs[2 * z + 1] * k + start) * b_panel_count * COLUMNS;
            for (int i = a_panels.first * ROWS; i < a_panels.end * ROWS; i += ROWS)
                for (int j = b_panels.first * COLUMNS; j < b_panels.end * COLUMNS; j += COLUMNS)
                    multiply_tile(a_block + i * (is_a_packed ? depth : k), is_a_packed ? 0 : k,
                                  (global const vector *)(b_block + j * depth),
                                  c + (z * m + i) * n + j, n, depth, m - i, n - j,
                                  accumulate || start > 0);
        }
}
