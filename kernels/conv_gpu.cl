// Convolution on a GPU, in the tiles of gpu_tiles.cl: TILE_ROWS pixels by one panel of
// TILE_COLUMNS outputs. Windows are gathered as their slab is fetched. Requires a WIDTH of 4.

// One work-group for each tile of each group, all along dimension 0.
kernel WHOLE_GROUP void convolve(CONVOLUTION_PARAMETERS)
{
    local real4 a_slabs[2][TILE_DEPTH * PITCH(TILE_ROWS)];
    local real4 b_slabs[2][TILE_DEPTH * PITCH(TILE_COLUMNS)];

    const int depth = window_height * window_width * inputs;
    const int across = CEILING(outputs, TILE_COLUMNS), down = CEILING(pixels, TILE_ROWS);
    const int tile = get_group_id(0), group = tile / across / down, panel = tile % across;
    const int first_pixel = tile / across % down * TILE_ROWS;
    const int item = get_local_id(0), item_x = item % GROUP_COLUMNS, item_y = item / GROUP_COLUMNS;
    weights += (group * across + panel) * (depth + 1) * TILE_COLUMNS;

    real4 sums[ITEM_ROWS][ITEM_COLUMNS / 4];
    UNROLLED for (int row = 0; row < ITEM_ROWS; row++)
        UNROLLED for (int q = 0; q < ITEM_COLUMNS / 4; q++)
            sums[row][q] = ((global const real4 *)weights)[q * GROUP_COLUMNS + item_x];
    weights += TILE_COLUMNS;

    // The windows that this work-item fetches from. Pixels past the end repeat the last.
    int images[ITEM_QUADS(TILE_ROWS)], tops[ITEM_QUADS(TILE_ROWS)], lefts[ITEM_QUADS(TILE_ROWS)];
    UNROLLED for (int turn = 0; turn < ITEM_QUADS(TILE_ROWS); turn++) {
        const int line = (turn * GROUP_SIZE + item) / (TILE_DEPTH / 4);
        const int pixel = LESSER(first_pixel + line, pixels - 1);
        images[turn] = x_start + pixel / out_width / out_height * image_step + group * inputs;
        tops[turn] = pixel / out_width % out_height * row_stride - top;
        lefts[turn] = pixel % out_width * column_stride - left;
    }
    const bool in_quads =
        ((inputs | x_start | image_step | row_step | column_step) & 3) == 0;

    real4 a_held[ITEM_QUADS(TILE_ROWS)], b_held[ITEM_QUADS(TILE_COLUMNS)];
    // Each turn fetches the slabs at `start`, and multiplies those that the turn before fetched.
    for (int start = 0, side = 0; start < depth + TILE_DEPTH; start += TILE_DEPTH, side ^= 1) {
        UNROLLED for (int turn = 0; turn < ITEM_QUADS(TILE_ROWS); turn++) {
            const int p = start + (turn * GROUP_SIZE + item) % (TILE_DEPTH / 4) * 4;
            real4 held = 0;
            ROLLED for (int lane = in_quads ? 0 : 3; lane >= 0; lane--) {
                const int tap = (p + lane) / inputs, u = tap / window_width;
                const int row = tops[turn] + u * row_dilation;
                const int column = lefts[turn] + (tap - u * window_width) * column_dilation;
                const int at = images[turn] + row * row_step + column * column_step
                               + (p + lane - tap * inputs);
                const bool exists =
                    p + lane < depth && (uint)row < (uint)height && (uint)column < (uint)width;
                if (!in_quads)
                    held = (real4)(exists ? x[at] : 0, held.xyz);
                else if (exists)
                    held = *(global const real4 *)(x + at);
            }
            a_held[turn] = held;
        }
        fetch_slab(b_held, TILE_COLUMNS, weights, TILE_COLUMNS, depth, false, 0, start);
        if (start)
            multiply_slabs(sums, a_slabs[side ^ 1], b_slabs[side ^ 1], item_x, item_y);
        stage_slab(a_slabs[side], a_held, TILE_ROWS, true);
        stage_slab(b_slabs[side], b_held, TILE_COLUMNS, false);
        barrier(CLK_LOCAL_MEM_FENCE);
    }

    UNROLLED for (int row = 0; row < ITEM_ROWS; row++)
        UNROLLED for (int q = 0; q < ITEM_COLUMNS / 4; q++) {
            const int pixel = first_pixel + (row / 4 * GROUP_ROWS + item_y) * 4 + row % 4;
            const int output = panel * TILE_COLUMNS + (q * GROUP_COLUMNS + item_x) * 4;
            if (pixel < pixels && output < outputs)
                FINISH(sums[row][q], pixel, group * outputs + output, outputs - output);
        }
}
