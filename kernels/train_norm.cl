// Batch normalisation of a matrix of (pixels, channels). Each of these is a row of channels:
//
//     moments: the count of values, their mean, and their sum of squares about it
//     factors: scale and shift, so that y = x * scale + shift; the mean; 1 / deviation
//     sums:    of dy * (x - mean) / deviation, and of dy, which are also the weights' gradients
//
// Unlike plain sums of squares, moments lose nothing when the mean is far from zero.

#define ROW(array, n) load_lanes(array + (n) * columns + channel, 1, columns - channel)
#define SET_ROW(array, n, value)                                                                \
    store_lanes(value, array + (n) * columns + channel, 1, columns - channel)

// The table is (slices of `each` pixels, channels).
kernel void slice_moments(global const real *restrict x, int x_start, global real *restrict parts,
                          int pixels, int each, TABLE_PARAMETERS)
{
    EACH_ROW(slice) {
        const int first = slice * each, end = LESSER(first + each, pixels);
        EACH_VECTOR(channel) {
            const vector guess = ROW(x + x_start, first);
            vector mean = 0, squares = 0;
            ROLLED for (int pixel = first; pixel < end; pixel++)
                mean += ROW(x + x_start, pixel) - guess;
            mean = guess + mean / (real)(end - first);
            ROLLED for (int pixel = first; pixel < end; pixel++) {
                const vector distance = ROW(x + x_start, pixel) - mean;
                squares += distance * distance;
            }
            SET_ROW(parts, 3 * slice, (vector)(end - first));
            SET_ROW(parts, 3 * slice + 1, mean);
            SET_ROW(parts, 3 * slice + 2, squares);
        }
    }
}

// The table is (1, channels), as it is for the next kernel.
kernel void merge_moments(global const real *restrict parts, int count, global real *restrict total,
                          int accumulate, TABLE_PARAMETERS)
{
    EACH_ROW(only) {
        EACH_VECTOR(channel) {
            vector values = 0, mean = 0, squares = 0;
            if (accumulate) {
                values = ROW(total, 0);
                mean = ROW(total, 1);
                squares = ROW(total, 2);
            }
            ROLLED for (int part = 0; part < count; part++) {
                const vector more = ROW(parts, 3 * part);
                const vector distance = ROW(parts, 3 * part + 1) - mean;
                const vector share = more / max(values + more, (vector)1);
                mean += distance * share;
                squares += ROW(parts, 3 * part + 2) + values * share * distance * distance;
                values += more;
            }
            SET_ROW(total, 0, values);
            SET_ROW(total, 1, mean);
            SET_ROW(total, 2, squares);
        }
    }
}

// `weights` has a scale and a shift from `start` on, and a running mean and variance from `running`
// on. In training, the batch's moments are used, and the next running ones go to `kept`.
kernel void norm_factors(global const real *weights, int start, int running, int is_training,
                         global const real *moments, global real *kept, real momentum, real epsilon,
                         global real *factors, TABLE_PARAMETERS)
{
    EACH_ROW(only) {
        EACH_VECTOR(channel) {
            vector mean = ROW(weights + running, 0), variance = ROW(weights + running, 1);
            if (is_training) {
                const vector values = ROW(moments, 0), squares = ROW(moments, 2);
                const vector unbiased = squares / max(values - 1, (vector)1);
                SET_ROW(kept + running, 0, mean + momentum * (ROW(moments, 1) - mean));
                SET_ROW(kept + running, 1, variance + momentum * (unbiased - variance));
                mean = ROW(moments, 1);
                variance = squares / max(values, (vector)1);
            }
            const vector inverse = 1 / sqrt(variance + epsilon);
            const vector scale = ROW(weights + start, 0) * inverse;
            SET_ROW(factors, 0, scale);
            SET_ROW(factors, 1, ROW(weights + start, 1) - mean * scale);
            SET_ROW(factors, 2, mean);
            SET_ROW(factors, 3, inverse);
        }
    }
}

// The table is (slices of `each` pixels, channels).
kernel void slice_norm_sums(global const real *restrict x, int x_start,
                            global const real *restrict dy, global const real *restrict factors,
                            global real *restrict parts, int pixels, int each, TABLE_PARAMETERS)
{
    EACH_ROW(slice) {
        const int first = slice * each, end = LESSER(first + each, pixels);
        EACH_VECTOR(channel) {
            const vector mean = ROW(factors, 2);
            vector weighted = 0, plain = 0;
            ROLLED for (int pixel = first; pixel < end; pixel++) {
                const vector slope = ROW(dy, pixel);
                weighted += slope * (ROW(x + x_start, pixel) - mean);
                plain += slope;
            }
            SET_ROW(parts, 2 * slice, weighted * ROW(factors, 3));
            SET_ROW(parts, 2 * slice + 1, plain);
        }
    }
}

// `share` is 1 / the pixels of the whole batch. The table is (pixels, channels).
kernel void norm_back(global const real *restrict x, int x_start, global const real *restrict dy,
                      global const real *restrict factors, global const real *restrict sums,
                      real share, global real *restrict dx, TABLE_PARAMETERS)
{
    EACH_ROW(pixel) {
        EACH_VECTOR(channel) {
            const vector normal = (ROW(x + x_start, pixel) - ROW(factors, 2)) * ROW(factors, 3);
            const vector common = (ROW(sums, 1) + normal * ROW(sums, 0)) * share;
            SET_ROW(dx, pixel, (ROW(dy, pixel) - common) * ROW(factors, 0));
        }
    }
}
