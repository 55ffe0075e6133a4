// Depthwise convolution on a CPU, for windows that are 3 or 5 wide, at a stride of 1 or 2 across.
// A strip is PIXELS neighbouring outputs of a row, for one vector of channels. Each input is loaded
// once, and serves all the pixels of the strip that see it.
//
// The weights are those of conv_depthwise.cl. The table is (strips of all rows, 1).
// Requires at least WIDTH channels, and no dilation across.

#define PIXELS 7

// `x` and `weights` are at the first of `count` rows of taps. `column` is that of x[0].
INLINE void sum_strip(vector *result, vector bias, global const real *x, int row_step,
                      int column_step, global const real *weights, int panel, int count, int column,
                      int width, const int taps, const int stride)
{
    vector sums[PIXELS];
    UNROLLED for (int pixel = 0; pixel < PIXELS; pixel++)
        sums[pixel] = bias;
    ROLLED for (; count > 0; count--, x += row_step, weights += taps * panel) {
        vector factors[5];
        global const real *source = x;
        UNROLLED for (int tap = 0; tap < taps; tap++)
            factors[tap] = LOAD(weights + tap * panel);
        UNROLLED for (int n = 0; n < (PIXELS - 1) * stride + taps; n++, source += column_step)
            if ((uint)(column + n) < (uint)width) {
                const vector value = LOAD(source);
                UNROLLED for (int tap = 0; tap < taps; tap++)
                    if (n >= tap && (n - tap) % stride == 0 && (n - tap) / stride < PIXELS)
                        sums[(n - tap) / stride] += value * factors[tap];
            }
    }
    UNROLLED for (int pixel = 0; pixel < PIXELS; pixel++)
        result[pixel] = sums[pixel];
}

APART void convolve_strip(IMAGE_PARAMETERS, global const real *restrict weights, WINDOW_PARAMETERS,
                          RESULT_PARAMETERS, int channels, int strip)
{
    const int panel = CEILING(channels, WIDTH) * WIDTH, across = CEILING(out_width, PIXELS);
    const int line = strip / across, image = line / out_height;
    const int j = (strip - line * across) * PIXELS, pixels = LESSER(PIXELS, out_width - j);
    const int row = (line - image * out_height) * row_stride - top;
    const int column = j * column_stride - left, first = line * out_width + j;
    const int first_u = taps_before(0, row, row_dilation, window_height);
    const int count = taps_before(height, row, row_dilation, window_height) - first_u;
    x += x_start + image * image_step + (row + first_u * row_dilation) * row_step
         + column * column_step;
    ROLLED for (int next = 0; next < channels; next += WIDTH) {
        const int channel = LESSER(next, channels - WIDTH);  // the last overlaps the one before
        vector sums[PIXELS];
#define SUM_STRIP(taps, stride)                                                                 \
    sum_strip(sums, LOAD(weights + channel), x + channel, row_dilation * row_step, column_step, \
              weights + (first_u * taps + 1) * panel + channel, panel, count, column, width,    \
              taps, stride)
        if (window_width == 3 && column_stride == 1)
            SUM_STRIP(3, 1);
        else if (window_width == 3)
            SUM_STRIP(3, 2);
        else if (column_stride == 1)
            SUM_STRIP(5, 1);
        else
            SUM_STRIP(5, 2);
        if (activation <= CLAMP && !residual_step) {
            global real *target = y + y_start + first * y_step + channel;
            ROLLED for (int pixel = 0; pixel < pixels; pixel++, target += y_step)
                STORE(limit(sums[pixel], alpha, beta), target);  // they are infinite for IDENTITY
        } else
            ROLLED for (int pixel = 0; pixel < pixels; pixel++)
                FINISH(sums[pixel], first + pixel, channel, WIDTH);
    }
}

kernel void convolve_strips(IMAGE_PARAMETERS, global const real *restrict weights, WINDOW_PARAMETERS,
                            RESULT_PARAMETERS, int channels, TABLE_PARAMETERS)
{
    EACH_ROW(strip)
        convolve_strip(x, x_start, image_step, row_step, column_step, weights, height, out_height,
                       window_height, row_stride, row_dilation, top, width, out_width, window_width,
                       column_stride, column_dilation, left, y, y_start, y_step, residual,
                       residual_start, residual_step, activation, alpha, beta, channels, strip);
}
