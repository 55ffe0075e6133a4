// Convolution of dense NCHW images on a CPU, which needs no change of layout and no packed filters.
// A tile is ROWS filters by COLUMNS pixels, and pixels run on across rows and images.
//
// A work-item unfolds the windows of `block` pixels, for `channels` channels at a time (im2col):
//
//     unfolded[p * pitch + pixel], where p = (channel * window_height + u) * window_width + v
//
// That is the order of a filter's weights, and the result stays in cache while all filters pass by.

constant real LANE_NUMBERS[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

#if PRECISION == 64
typedef JOIN(long, WIDTH) mask;
#else
typedef JOIN(int, WIDTH) mask;
#endif

#define FETCH_AHEAD 8  // channels

// Unfolds one tap of `length` neighbouring pixels of a row, for each of `channels` channels. The
// first pixel's input is x[at], in column `column`. It writes whole vectors, so up to one too many.
APART void unfold_run(global const real *restrict x, int size, int at, int plane, int channels,
                      int column, int width, int stride, int length, real *restrict target, int step)
{
    const size_t ahead = (size_t)FETCH_AHEAD * plane;
    const int end = at + (channels - 1) * plane;
    const bool is_safe = at >= 0 && stride <= 2 && size - end >= (length + WIDTH) * stride;
    if (is_safe && stride == 1 && length > 2 * WIDTH && column >= 0 && column + length <= width) {
        ROLLED for (x += at; channels > 0; channels--, x += plane, target += step)
            ROLLED for (int n = 0; n < length; n += WIDTH) {
                PREFETCH(x + n + ahead);
                STORE(LOAD(x + n), target + n);
            }
        return;
    }
    ROLLED for (int n = 0; n < length; n += WIDTH, column += WIDTH * stride) {
        global const real *source = x + at + n * stride;
        real *own = target + n;
        const vector distance = LOAD(LANE_NUMBERS) * (real)stride;
        const mask is_inside = distance >= (real)-column && distance < (real)(width - column);
#define EACH_CHANNEL ROLLED for (int c = channels; c > 0; c--, source += plane, own += step)
        if (!is_safe)
            EACH_CHANNEL STORE(gather(source, stride, column < 0 ? CEILING(-column, stride) : 0,
                                      column < width ? CEILING(width - column, stride) : 0),
                               own);
        else if (stride == 1)
            EACH_CHANNEL {
                PREFETCH(source + ahead);
                STORE(is_inside ? LOAD(source) : 0, own);
            }
        else
            EACH_CHANNEL {
                PREFETCH(source + ahead);
                PREFETCH(source + ahead + WIDTH);
                STORE(is_inside ? (vector)(LOAD(source).even, LOAD(source + WIDTH).even) : 0, own);
            }
    }
}

// Copies between a tile and the images that it lies in, from pixel `offset` of the first on.
INLINE void copy_tile(real *tile, global real *y, int offset, int plane,
                      int image_step, int rows, int pixels, bool is_store)
{
    ROLLED for (int done = 0; done < pixels; done += plane - offset, offset = 0, y += image_step) {
        const int length = LESSER(plane - offset, pixels - done);
        // The last vector overlaps the one before.
        ROLLED for (int n = 0; n < length; n += length < WIDTH ? 1 : WIDTH) {
            const int at = length < WIDTH ? n : LESSER(n, length - WIDTH);
            real *own = tile + done + at;
            global real *other = y + offset + at;
            UNROLLED for (int row = 0; row < ROWS; row++, own += COLUMNS, other += plane)
                if (row < rows && length < WIDTH && is_store)
                    *other = *own;
                else if (row < rows && length < WIDTH)
                    *own = *other;
                else if (row < rows && is_store)
                    STORE(LOAD(own), other);
                else if (row < rows)
                    STORE(LOAD(other), own);
        }
    }
}

typedef struct {
    int filter_step, pitch, depth, plane, image_step;
    bool is_first;  // of the channels, so that sums start from the biases
} Block;

// `y` is the first filter's plane in the tile's first image. Rows past `rows` repeat the last.
APART void multiply_columns(const Block *restrict block, global const real *restrict filters,
                            const real *restrict biases, const vector *restrict b,
                            global real *restrict y, int offset, int rows, int pixels)
{
    const size_t plane = block->plane, pitch = block->pitch / WIDTH;
    const bool is_whole = rows >= ROWS && pixels >= COLUMNS && offset + COLUMNS <= plane;
    vector sums[ROWS][VECTORS], edge[ROWS * VECTORS];
    global const real *a[ROWS];
    UNROLLED for (int row = 0; row < ROWS; row++) {
        a[row] = filters + LESSER(row, rows - 1) * block->filter_step;
        UNROLLED for (int v = 0; v < VECTORS; v++)
            sums[row][v] = biases[row];
    }
    ROLLED for (int column = 0; column < COLUMNS + CACHE_LINE; column += CACHE_LINE) {
        const int at = offset + LESSER(column, COLUMNS - 1);
        global real *target = y + (at < plane ? at : at - plane + block->image_step);
        UNROLLED for (int row = 0; row < ROWS; row++)
            PREFETCH(target + row * plane);
    }
    const size_t depth = block->depth;
    size_t p = 0;
    ROLLED for (; p + UNROLL <= depth; p += UNROLL)
        UNROLLED for (int step = 0; step < UNROLL; step++, b += pitch)
            UNROLLED for (int row = 0; row < ROWS; row++)
                UNROLLED for (int v = 0; v < VECTORS; v++)
                    sums[row][v] += a[row][p + step] * b[v];
    ROLLED for (; p < depth; p++, b += pitch)
        UNROLLED for (int row = 0; row < ROWS; row++)
            UNROLLED for (int v = 0; v < VECTORS; v++)
                sums[row][v] += a[row][p] * b[v];

    if (is_whole) {
        UNROLLED for (int row = 0; row < ROWS; row++)
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                global real *target = y + row * plane + offset + v * WIDTH;
                STORE(block->is_first ? sums[row][v] : LOAD(target) + sums[row][v], target);
            }
        return;
    }
    // A copy, because an array that is indexed at run time cannot live in registers.
    UNROLLED for (int row = 0; row < ROWS; row++)
        UNROLLED for (int v = 0; v < VECTORS; v++)
            edge[row * VECTORS + v] = sums[row][v];
    rows = LESSER(rows, ROWS), pixels = LESSER(pixels, COLUMNS);
    if (!block->is_first) {
        vector earlier[ROWS * VECTORS] = {0};
        copy_tile((real *)earlier, y, offset, plane, block->image_step, rows, pixels, false);
        ROLLED for (int n = 0; n < ROWS * VECTORS; n++)
            edge[n] += earlier[n];
    }
    copy_tile((real *)edge, y, offset, plane, block->image_step, rows, pixels, true);
}

// Work-groups share (tiles of pixels, tiles of filters, groups).
// Requires that `block` is a multiple of COLUMNS, and that its unfolded windows fit in ROOM vectors.
kernel SINGLE_ITEM void convolve_columns(global const real *restrict x,
                                         global const real *restrict filters, BIAS_PARAMETERS,
                                         global real *restrict y, int images, int groups, int inputs,
                                         int outputs, int block, int channels, WINDOW_PARAMETERS)
{
    const int taps = window_height * window_width, plane = out_height * out_width;
    const int pitch = block + WIDTH, size = images * groups * inputs * height * width;
    const Range tiles = share(CEILING(images * plane, COLUMNS), 0);
    const Range rows = share(CEILING(outputs, ROWS), 1), own_groups = share(groups, 2);
    const int last = LESSER(tiles.end * COLUMNS, images * plane);
    vector unfolded[ROOM];

    for (int group = own_groups.first; group < own_groups.end; group++)
        for (int first = tiles.first * COLUMNS; first < last; first += block)
            for (int channel = 0; channel < inputs; channel += channels) {
                const int pixels = LESSER(block, last - first);
                const int count = LESSER(channels, inputs - channel);
                for (int done = 0, length; done < pixels; done += length) {
                    const int line = (first + done) / out_width, image = line / out_height;
                    const int j = first + done - line * out_width, i = line - image * out_height;
                    const int lines = ((image * groups + group) * inputs + channel) * height;
                    length = LESSER(out_width - j, pixels - done);
                    ROLLED for (int u = 0; u < window_height; u++)
                        ROLLED for (int v = 0; v < window_width; v++) {
                            const int row = i * row_stride + u * row_dilation - top;
                            const int column = j * column_stride + v * column_dilation - left;
                            const bool is_inside = (uint)row < (uint)height;
                            unfold_run(x, size, (lines + (is_inside ? row : 0)) * width + column,
                                       height * width, count, column, is_inside ? width : 0,
                                       column_stride, length,
                                       (real *)unfolded + (u * window_width + v) * pitch + done,
                                       taps * pitch);
                        }
                }
                const Block own = {inputs * taps, pitch, count * taps, plane,
                                   groups * outputs * plane, channel == 0};
                for (int output = rows.first * ROWS; output < rows.end * ROWS; output += ROWS) {
                    const int filter = group * outputs + output;
                    real biases[ROWS];
                    ROLLED for (int row = 0; row < ROWS; row++)
                        biases[row] = has_bias && !channel && output + row < outputs
                                          ? bias[bias_start + filter + row]
                                          : 0;
                    int image = first / plane, offset = first - image * plane;
                    for (int done = 0; done < pixels; done += COLUMNS, offset += COLUMNS) {
                        ROLLED for (; offset >= plane; offset -= plane)
                            image++;
                        multiply_columns(&own, filters + (filter * inputs + channel) * taps, biases,
                                         unfolded + done / WIDTH,
                                         y + image * own.image_step + filter * plane, offset,
                                         outputs - output, pixels - done);
                    }
                }
            }
}
