// The maximum, sum or mean of each channel over a window. The table is (pixels, channels).

// As in master/ops/tensor/pools.py. PADDED_MEAN also counts the taps in the padding, which ends
// at row `padded_height` and column `padded_width`.
enum { MAXIMUM, SUM, MEAN, PADDED_MEAN };

kernel void pool(IMAGE_PARAMETERS, global real *restrict y, int kind, int padded_height,
                 int padded_width, WINDOW_PARAMETERS, TABLE_PARAMETERS)
{
    EACH_ROW(pixel) {
        LOCATE_WINDOW(pixel);
        int taps = (end_u - first_u) * (end_v - first_v);
        const bool is_empty = taps == 0;
        if (kind == PADDED_MEAN)
            taps = taps_before(padded_height, row, row_dilation, window_height)
                   * taps_before(padded_width, column, column_dilation, window_width);
        EACH_VECTOR(channel) {
            const int count = columns - channel;
            vector total = 0;
            if (kind == MAXIMUM && !is_empty) {
                total = load_lanes(x + TAP(first_u, first_v) + channel, 1, count);
                ROLLED for (int u = first_u; u < end_u; u++)
                    ROLLED for (int v = first_v; v < end_v; v++) {
                        const vector value = load_lanes(x + TAP(u, v) + channel, 1, count);
                        total = value > total || value != value ? value : total;
                    }
            } else if (!is_empty) {
                ROLLED for (int u = first_u; u < end_u; u++) {
                    vector part = 0;  // by rows, which rounds less over a large window
                    ROLLED for (int v = first_v; v < end_v; v++)
                        part += load_lanes(x + TAP(u, v) + channel, 1, count);
                    total += part;
                }
                if (kind != SUM)
                    total /= (real)taps;
            }
            store_lanes(total, y + pixel * columns + channel, 1, count);
        }
    }
}
