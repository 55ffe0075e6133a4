// Moves values between dense channels-last images and the windows on them, with no dilation.

// Of numbers that are not negative. With signed division, VC4CL often gets `fold` wrong.
#define QUOTIENT(x, y) ((int)((uint)(x) / (uint)(y)))

// y[output pixel][u][v][channel] = what the window sees there, or zero in the padding.
// The table is (output pixels x window_height, window_width x channels).
kernel void unfold(IMAGE_PARAMETERS, global real *restrict y, int channels, WINDOW_PARAMETERS,
                   TABLE_PARAMETERS)
{
    EACH_ROW(run) {
        const int pixel = QUOTIENT(run, window_height), line = QUOTIENT(pixel, out_width);
        const int image = QUOTIENT(line, out_height), u = run - pixel * window_height;
        const int row = (line - image * out_height) * row_stride - top + u;
        const int start = ((pixel - line * out_width) * column_stride - left) * channels;
        const int length = row >= 0 && row < height ? width * channels : 0;
        global const real *source = x + x_start + image * image_step + row * row_step + start;
        EACH_VECTOR(at) {
            const int first = -(start + at), end = length - (start + at);
            vector value = 0;
            if (first <= 0 && end >= WIDTH)
                value = LOAD(source + at);
            else if (first < WIDTH && end > GREATER(first, 0))
                value = gather(source + at, 1, first, end);
            store_lanes(value, y + run * columns + at, 1, columns - at);
        }
    }
}

// These two have a table of (lines of all images, the line's pixels x channels in whole vectors).
#define PADDED_CHANNELS (CEILING(channels, WIDTH) * WIDTH)

// A pool that also notes which tap won: the first of the largest.
kernel void pool_winners(IMAGE_PARAMETERS, global real *restrict y, global real *restrict winners,
                         int channels, WINDOW_PARAMETERS, TABLE_PARAMETERS)
{
    EACH_ROW(line) {
        const int image = QUOTIENT(line, out_height);
        const int row = (line - image * out_height) * row_stride - top;
        const int first_u = GREATER(-row, 0), end_u = LESSER(height - row, window_height);
        EACH_VECTOR(at) {
            const int j = QUOTIENT(at, PADDED_CHANNELS), channel = at - j * PADDED_CHANNELS;
            const int column = j * column_stride - left, count = channels - channel;
            const int first_v = GREATER(-column, 0), end_v = LESSER(width - column, window_width);
            global const real *corner =
                x + x_start + image * image_step + row * row_step + column * column_step + channel;
            vector best = load_lanes(corner + first_u * row_step + first_v * column_step, 1, count);
            vector winner = first_u * window_width + first_v;
            ROLLED for (int u = first_u; u < end_u; u++)
                ROLLED for (int v = first_v; v < end_v; v++) {
                    const vector value =
                        load_lanes(corner + u * row_step + v * column_step, 1, count);
                    winner = value > best ? (vector)(u * window_width + v) : winner;
                    best = value > best || value != value ? value : best;
                }
            const int place = (line * out_width + j) * channels + channel;
            store_lanes(best, y + place, 1, count);
            store_lanes(winner, winners + place, 1, count);
        }
    }
}

// The reverse of unfolding and of pooling: each input gets the sum of what its windows owe it.
// That is at dy[output pixel * pixel_step + tap * tap_step + channel], if the tap won or there are
// no winners.
kernel void fold(global const real *restrict dy, int pixel_step, int tap_step,
                 global const real *winners, int has_winners, real scale, global real *restrict dx,
                 int channels, WINDOW_PARAMETERS, TABLE_PARAMETERS)
{
    EACH_ROW(line) {
        const int image = QUOTIENT(line, height), down = line - image * height + top;
        const int last_i = LESSER(QUOTIENT(down, row_stride), out_height - 1);
        const int first_u = down - last_i * row_stride, end_u = LESSER(down + 1, window_height);
        EACH_VECTOR(at) {
            const int column = QUOTIENT(at, PADDED_CHANNELS);
            const int channel = at - column * PADDED_CHANNELS;
            const int across = column + left, count = channels - channel;
            const int last_j = LESSER(QUOTIENT(across, column_stride), out_width - 1);
            const int first_v = across - last_j * column_stride;
            const int end_v = LESSER(across + 1, window_width);
            int last = ((image * out_height + last_i) * out_width + last_j) * pixel_step + channel;
            global real *target = dx + (line * width + column) * channels + channel;
            vector sum = 0;
            // From the last window that sees this input to the first, as the taps go the other way.
            ROLLED for (int u = first_u; u < end_u; u += row_stride, last -= out_width * pixel_step)
                ROLLED for (int v = first_v, place = last; v < end_v;
                            v += column_stride, place -= pixel_step) {
                    const int tap = u * window_width + v;
                    vector owed = load_lanes(dy + place + tap * tap_step, 1, count);
                    if (has_winners)
                        owed = load_lanes(winners + place, 1, count) == (real)tap ? owed : 0;
                    sum += owed;
                }
            store_lanes(sum * scale, target, 1, count);
        }
    }
}
