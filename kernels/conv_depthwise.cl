// Convolution of each channel by itself. The weights are one panel, as wide as all the channels
// in whole vectors.
// The table is (pixels, channels).

// Long enough to hide the latency of the sums, where a work-item has that many channels.
#define BLOCK 4

kernel void convolve_depthwise(IMAGE_PARAMETERS, global const real *restrict weights,
                               WINDOW_PARAMETERS, RESULT_PARAMETERS, TABLE_PARAMETERS)
{
    const int panel = CEILING(columns, WIDTH) * WIDTH;
    EACH_ROW(pixel) {
        LOCATE_WINDOW(pixel);
        EACH_VECTOR(channel) {
#ifdef IS_CPU
            if (channel + BLOCK * WIDTH <= end_column) {
                vector sums[BLOCK];
                UNROLLED for (int n = 0; n < BLOCK; n++)
                    sums[n] = LOAD(weights + channel + n * WIDTH);
                ROLLED for (int u = first_u; u < end_u; u++)
                    ROLLED for (int v = first_v; v < end_v; v++) {
                        global const real *a = x + TAP(u, v) + channel;
                        global const real *b =
                            weights + (u * window_width + v + 1) * panel + channel;
                        UNROLLED for (int n = 0; n < BLOCK; n++)
                            sums[n] += LOAD(a + n * WIDTH) * LOAD(b + n * WIDTH);
                    }
                UNROLLED for (int n = 0; n < BLOCK; n++)
                    FINISH(sums[n], pixel, channel + n * WIDTH, WIDTH);
                channel += (BLOCK - 1) * WIDTH;
                continue;
            }
#endif
            // Few variables in the loops: VC4CL miscompiles them when it runs short of registers.
            const int count = columns - channel, across = end_v - first_v;
            const int a_step = column_dilation * column_step;
            const int a_skip = row_dilation * row_step - across * a_step;
            const int b_skip = (window_width - across) * panel;
            int a = TAP(first_u, first_v) + channel;
            int b = (first_u * window_width + first_v + 1) * panel + channel;
            vector sum = LOAD(weights + channel);
            ROLLED for (int u = end_u - first_u; u > 0; u--, a += a_skip, b += b_skip)
                ROLLED for (int v = across; v > 0; v--, a += a_step, b += panel)
                    sum += load_lanes(x + a, 1, count) * LOAD(weights + b);
            FINISH(sum, pixel, channel, count);
        }
    }
}
