// Convolution on a CPU. A tile is ROWS pixels by one panel of COLUMNS outputs, in registers.
// Each pixel has a pointer of its own, so tiles run on across rows and images, and no window is
// ever copied. A work-group's block of panels stays in cache while its pixels pass by.

typedef struct {
    global const real *zeros;
    int inputs, height, width, window_height, window_width, row_dilation, column_dilation;
    int row_step, column_step, y_step, residual_step, activation;
    real alpha, beta;
} Layer;

typedef struct {
    global const real *corner[ROWS];  // tap (0, 0) of each window
    int row[ROWS], column[ROWS];
    int pixels;      // that exist; the others repeat the last
    int run;         // taps that follow one another in memory
    bool is_inside;  // no window reaches the padding
} Tile;

INLINE void add_run(vector sums[ROWS][VECTORS], global const real *a[ROWS],
                    global const vector *b, int length)
{
    size_t p = 0;
    ROLLED for (; p + UNROLL <= length; p += UNROLL, b += UNROLL * VECTORS)
        UNROLLED for (int step = 0; step < UNROLL; step++)
            UNROLLED for (int row = 0; row < ROWS; row++)
                UNROLLED for (int v = 0; v < VECTORS; v++)
                    sums[row][v] += a[row][p + step] * b[step * VECTORS + v];
    ROLLED for (; p < length; p++, b += VECTORS)
        UNROLLED for (int row = 0; row < ROWS; row++)
            UNROLLED for (int v = 0; v < VECTORS; v++)
                sums[row][v] += a[row][p] * b[v];
}

APART void finish_any_tile(const Layer *layer, const vector *sums, global real *y,
                           global const real *residual, int pixels, int count)
{
    ROLLED for (int row = 0; row < pixels; row++)
        ROLLED for (int column = 0; column < LESSER(count, COLUMNS); column += WIDTH)
            finish(sums[row * VECTORS + column / WIDTH], y + row * layer->y_step + column,
                   residual + row * layer->residual_step + column, layer->residual_step,
                   count - column, layer->activation, layer->alpha, layer->beta);
}

// `count` is what is left of the group's outputs from this panel on.
APART void convolve_tile(const Layer *restrict layer, const Tile *restrict tile,
                         global const vector *b, global real *restrict y,
                         global const real *residual, int count)
{
    const size_t y_step = layer->y_step, residual_step = layer->residual_step;
    vector sums[ROWS][VECTORS];
    UNROLLED for (int row = 0; row < ROWS; row++) {
        UNROLLED for (int v = 0; v < VECTORS; v++)
            sums[row][v] = b[v];
        UNROLLED for (int column = 0; column < COLUMNS; column += CACHE_LINE) {
            PREFETCH(y + row * y_step + column);
            PREFETCH(residual + row * residual_step + column);
        }
    }
    b += VECTORS;

    const int length = tile->run * layer->inputs;
    ROLLED for (int u = 0; u < layer->window_height; u++)
        ROLLED for (int v = 0; v < layer->window_width; v += tile->run, b += length * VECTORS) {
            const int down = u * layer->row_dilation, across = v * layer->column_dilation;
            const int offset = down * layer->row_step + across * layer->column_step;
            global const real *a[ROWS];
            UNROLLED for (int row = 0; row < ROWS; row++)
                a[row] = tile->corner[row] + offset;
            int outside = 0;
            if (!tile->is_inside)
                UNROLLED for (int row = 0; row < ROWS; row++)
                    if ((uint)(tile->row[row] + down) >= (uint)layer->height
                        || (uint)(tile->column[row] + across) >= (uint)layer->width) {
                        a[row] = layer->zeros;
                        outside++;
                    }
            if (outside < ROWS)
                add_run(sums, a, b, length);
        }

    if (tile->pixels >= ROWS && count >= COLUMNS && layer->activation <= CLAMP) {
        const real low = layer->alpha, high = layer->beta;  // infinite for IDENTITY
        if (residual_step)
            UNROLLED for (int row = 0; row < ROWS; row++)
                UNROLLED for (int v = 0; v < VECTORS; v++)
                    sums[row][v] += LOAD(residual + row * residual_step + v * WIDTH);
        UNROLLED for (int row = 0; row < ROWS; row++)
            UNROLLED for (int v = 0; v < VECTORS; v++)
                STORE(limit(sums[row][v], low, high), y + row * y_step + v * WIDTH);
    } else {
        // A copy, because an array that is indexed at run time cannot live in registers.
        vector edge[ROWS * VECTORS];
        UNROLLED for (int row = 0; row < ROWS; row++)
            UNROLLED for (int v = 0; v < VECTORS; v++)
                edge[row * VECTORS + v] = sums[row][v];
        finish_any_tile(layer, edge, y, residual, LESSER(tile->pixels, ROWS), count);
    }
}

// Work-groups share (tiles of pixels, panels, groups).
kernel SINGLE_ITEM void convolve(CONVOLUTION_PARAMETERS)
{
    const int panel_count = CEILING(outputs, COLUMNS);
    const int panel_size = (window_height * window_width * inputs + 1) * COLUMNS;
    const Range tiles = share(CEILING(pixels, ROWS), 0), panels = share(panel_count, 1);
    const Range own_groups = share(groups, 2);
    const int last_row = height - 1 - (window_height - 1) * row_dilation;
    const int last_column = width - 1 - (window_width - 1) * column_dilation;
    const bool rows_are_runs = column_dilation * column_step == inputs;
    const Layer layer = {weights + groups * panel_count * panel_size,
                         inputs, height, width, window_height, window_width, row_dilation,
                         column_dilation, row_step, column_step, y_step, residual_step, activation,
                         alpha, beta};
    // The next tile's inputs are fetched a little at a time, between this one's panels.
    const int ahead = ROWS * column_stride * column_step;
    const int each = CEILING(inputs, CACHE_LINE * (panels.end - panels.first)) * CACHE_LINE;

    for (int group = own_groups.first; group < own_groups.end; group++) {
        int pixel = tiles.first * ROWS;
        int j = pixel % out_width, i = pixel / out_width % out_height;
        global const real *image =
            x + x_start + pixel / out_width / out_height * image_step + group * inputs;
        for (; pixel < tiles.end * ROWS; pixel += ROWS) {
            Tile tile;
            bool fits_down = true, fits_across = true;
            if (j + ROWS < out_width) {  // all in one row, which takes less to work out
                const int row = i * row_stride - top, column = j * column_stride - left;
                global const real *corner = image + row * row_step + column * column_step;
                UNROLLED for (int n = 0; n < ROWS; n++) {
                    tile.row[n] = row;
                    tile.column[n] = column + n * column_stride;
                    tile.corner[n] = corner + n * (ptrdiff_t)(column_stride * column_step);
                }
                fits_down = row >= 0 && row <= last_row;
                fits_across = column >= 0 && column + (ROWS - 1) * column_stride <= last_column;
                j += ROWS;
            } else
                ROLLED for (int n = 0; n < ROWS; n++) {
                    const int row = tile.row[n] = i * row_stride - top;
                    const int column = tile.column[n] = j * column_stride - left;
                    tile.corner[n] = image + row * row_step + column * column_step;
                    fits_down &= row >= 0 && row <= last_row;
                    fits_across &= column >= 0 && column <= last_column;
                    if (pixel + n + 1 < pixels && ++j == out_width) {
                        j = 0;
                        if (++i == out_height) {
                            i = 0;
                            image += image_step;
                        }
                    }
                }
            tile.pixels = pixels - pixel;
            tile.run = fits_across && rows_are_runs ? window_width : 1;
            tile.is_inside = fits_down && fits_across;

            for (int panel = panels.first, fetched = 0; panel < panels.end; panel++) {
                const int end = LESSER(fetched + LESSER(each, 8 * CACHE_LINE), inputs);
                ROLLED for (; fetched < end; fetched += CACHE_LINE)
                    UNROLLED for (int n = 0; n < ROWS; n++)
                        PREFETCH(tile.corner[n] + ahead + fetched);
                const int output = group * outputs + panel * COLUMNS;
                convolve_tile(
                    &layer, &tile,
                    (global const vector *)(weights + (group * panel_count + panel) * panel_size),
                    y + y_start + pixel * y_step + output,
                    residual + residual_start + pixel * residual_step + output,
                    outputs - panel * COLUMNS);
            }
        }
    }
}
