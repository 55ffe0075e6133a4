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
            const int count = columns - channel;
            vector sum = LOAD(weights + channel);
            ROLLED for (int u = first_u; u < end_u; u++)
                ROLLED for (int v = first_v; v < end_v; v++)
                    sum += load_lanes(x + TAP(u, v) + channel, 1, count)
                           * LOAD(weights + (u * window_width + v + 1) * panel + channel);
            FINISH(sum, pixel, channel, count);
        }
    }
}
