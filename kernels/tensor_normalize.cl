// Layer normalisation. The table is (rows, 1), and each row has `length` elements:
//
//     y = (x - the row's mean) / sqrt(the row's variance + epsilon) * scale + shift

constant real LANE_NUMBERS[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

#define SUM_2(v) ((v).s0 + (v).s1)
#define SUM_4(v) SUM_2((v).lo + (v).hi)
#define SUM_8(v) SUM_4((v).lo + (v).hi)
#define SUM_16(v) SUM_8((v).lo + (v).hi)
#define SUM_LANES JOIN(SUM_, WIDTH)

kernel void normalize_rows(global const real *x, int x_start, int x_step, global real *y,
                           int y_start, int y_step, global const real *scale, int scale_start,
                           global const real *shift, int shift_start, int length, real epsilon,
                           TABLE_PARAMETERS)
{
    EACH_ROW(row) {
        global const real *source = x + x_start + row * x_step;
        vector sum = 0, squares = 0;
        ROLLED for (int at = 0; at < length; at += WIDTH)
            sum += load_lanes(source + at, 1, length - at);
        const real mean = SUM_LANES(sum) / length;
        ROLLED for (int at = 0; at < length; at += WIDTH) {
            const vector distance = load_lanes(source + at, 1, length - at) - mean;
            squares += LOAD(LANE_NUMBERS) < (real)(length - at) ? distance * distance : 0;
        }
        const real inverse = 1 / sqrt(SUM_LANES(squares) / length + epsilon);
        ROLLED for (int at = 0; at < length; at += WIDTH) {
            const int count = length - at;
            const vector normal = (load_lanes(source + at, 1, count) - mean) * inverse;
            store_lanes(normal * load_lanes(scale + scale_start + at, 1, count)
                            + load_lanes(shift + shift_start + at, 1, count),
                        y + y_start + row * y_step + at, 1, count);
        }
    }
}
