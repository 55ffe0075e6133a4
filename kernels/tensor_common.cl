// What the convolution, pooling and element-wise kernels share.
//
// Images are channels-last, so that a vector holds WIDTH channels of one pixel:
//
//     x(image, row, column, channel) =
//         x[x_start + image * image_step + row * row_step + column * column_step + channel]
//     y(pixel, channel) = y[y_start + pixel * y_step + channel]
//
// where `pixel` counts through the output's images, rows and columns. Output (i, j) sees, at tap
// (u, v) of its window, input row i * row_stride + u * row_dilation - top, and column likewise.

#define IMAGE_PARAMETERS                                                                        \
    global const real *restrict x, int x_start, int image_step, int row_step, int column_step

#define WINDOW_PARAMETERS                                                                       \
    int height, int out_height, int window_height, int row_stride, int row_dilation, int top,   \
        int width, int out_width, int window_width, int column_stride, int column_dilation,     \
        int left

// Taps are counted row by row.
#define FILTER_PARAMETERS                                                                       \
    global const real *restrict filters, int filter_start, int filter_step, int input_step,     \
        int tap_step
#define FILTER(filter, input, tap)                                                              \
    (filters + filter_start + (filter) * filter_step + (input) * input_step + (tap) * tap_step)
#define BIAS_PARAMETERS global const real *bias, int bias_start, int has_bias

// y = activate(sum + residual). A residual_step of 0 means that there is no residual.
#define RESULT_PARAMETERS                                                                       \
    global real *restrict y, int y_start, int y_step, global const real *residual,              \
        int residual_start, int residual_step, int activation, real alpha, real beta

// Writes `count` channels of a pixel, in a kernel that has RESULT_PARAMETERS.
#define FINISH(sum, pixel, channel, count)                                                      \
    finish(sum, y + y_start + (pixel) * y_step + (channel),                                     \
           residual + residual_start + (pixel) * residual_step + (channel), residual_step,      \
           count, activation, alpha, beta)

// Most kernels cover a table of rows and columns, a block to each work-item: on a CPU a large
// one, and elsewhere a single vector.
#ifndef STRIDE
#define STRIDE WIDTH  // the columns that one turn covers
#endif
#define TABLE_PARAMETERS int rows, int columns, int rows_each, int columns_each
#ifdef IS_VIDEOCORE
// With no loop, whatever is used up leaves its register, and these kernels need them all.
#define EACH_ROW(row)                                                                           \
    const int row = get_global_id(1);                                                           \
    if (row < rows)
#define EACH_VECTOR(column)                                                                     \
    const int column = get_global_id(0) * STRIDE;                                               \
    if (column < columns)
#else
#define EACH_ROW(row)                                                                           \
    for (int row = get_global_id(1) * rows_each, end_row = LESSER(row + rows_each, rows);       \
         row < end_row; row++)
#define EACH_VECTOR(column)                                                                     \
    for (int column = get_global_id(0) * columns_each,                                          \
             end_column = LESSER(column + columns_each, columns);                               \
         column < end_column; column += STRIDE)
#endif

// gather: lanes `first` to `end` come from source[lane * step], and the others are zero.
// scatter: the first `count` lanes go to target[lane * step].
#ifdef IS_VIDEOCORE
// VC4CL cannot index a private array at run time, so the lanes rotate past lane 0.
INLINE vector gather(global const real *source, int step, int first, int end)
{
    vector value = 0;
    ROLLED for (int lane = LESSER(end, WIDTH) - 1; lane >= 0; lane--) {
        value = value.sf0123456789abcde;
        if (lane >= first)
            value.s0 = source[lane * step];
    }
    return value;
}

INLINE void scatter(vector value, global real *target, int step, int count)
{
    ROLLED for (int lane = 0; lane < LESSER(count, WIDTH); lane++) {
        target[lane * step] = value.s0;
        value = value.s123456789abcdef0;
    }
}
#else
// These stay out of line on a CPU, where each copy would add to the compile time.
#ifdef IS_CPU
#define RARE static __attribute__((noinline))
#else
#define RARE INLINE
#endif

RARE void read_lanes(real *lanes, global const real *source, int step, int first, int end)
{
    STORE((vector)0, lanes);
    source += GREATER(first, 0) * step;
    ROLLED for (int lane = GREATER(first, 0); lane < LESSER(end, WIDTH); lane++, source += step)
        lanes[lane] = *source;
}

RARE void write_lanes(const real *lanes, global real *target, int step, int count)
{
    if (count >= WIDTH)
        UNROLLED for (int lane = 0; lane < WIDTH; lane++, target += step)
            *target = lanes[lane];
    else
        ROLLED for (int lane = 0; lane < count; lane++, target += step)
            *target = lanes[lane];
}

INLINE vector gather(global const real *source, int step, int first, int end)
{
    real lanes[WIDTH];
    read_lanes(lanes, source, step, first, end);
    return LOAD(lanes);
}

INLINE void scatter(vector value, global real *target, int step, int count)
{
    real lanes[WIDTH];
    STORE(value, lanes);
    write_lanes(lanes, target, step, count);
}
#endif

// `count` is how many elements are left, which may be more than a vector holds.
INLINE vector load_lanes(global const real *source, int step, int count)
{
    if (step == 1 && count >= WIDTH)
        return LOAD(source);
    if (step == 0)
        return (vector)(*source);
#ifdef IS_CPU
    if (count == 1) {  // as in a softmax
        vector only = 0;
        only.s0 = *source;
        return only;
    }
#endif
    return gather(source, step, 0, count);
}

INLINE void store_lanes(vector value, global real *target, int step, int count)
{
    if (step == 1 && count >= WIDTH)
        STORE(value, target);
    else
        scatter(value, target, step, count);
}

// Unlike clamp(), these keep NaN.
#define RAISED(value, low) ((value) < (low) ? (low) : (value))
#define LIMITED(value, low, high) (RAISED(value, low) > (high) ? (high) : RAISED(value, low))
INLINE vector limit(vector value, real low, real high)
{
    return LIMITED(value, (vector)low, (vector)high);
}

#ifdef IS_VIDEOCORE
#define TANH(v) (2 / (1 + exp(-2 * clamp(v, -20.0f, 20.0f))) - 1)  // its own is wrong
#else
#define TANH tanh
#endif

#if defined(IS_CPU) && PRECISION == 32 && (!defined(LANES) || LANES > 1)
// A rational fit, within 5e-7. PoCL's own takes ten times as long.
INLINE vector ERF(vector value)
{
    const vector x = limit(value, -3.925f, 3.925f), t = x * x;
    vector p = 2.04602009e-06f * t + 0.000284845118f, q = 3.80477821e-05f * t + 0.00116387271f;
    p = (((p * t + 0.00377260976f) * t + 0.0527694823f) * t + 0.190595114f) * t + 1.12837915f;
    q = (((q * t + 0.0149833169f) * t + 0.114183287f) * t + 0.502243252f) * t + 1;
    return limit(x * p / q, -1, 1);
}

// In PoCL, one huge lane, or a NaN, spoils the sines of the small lanes beside it.
#define IS_SMALL(v) (fabs(v) < 0x1p23f)
#define PERIODIC(f, v) (all(IS_SMALL(v)) ? f(v) : IS_SMALL(v) ? f(IS_SMALL(v) ? v : 0) : f(v))
#else
#define ERF erf
#define PERIODIC(f, v) f(v)
#endif

// As in master/ops/tensor/activations.py. A program holds at most one CURVE, which is generated.
enum { IDENTITY, CLAMP, LEAKY, HARD_SIGMOID, HARD_SWISH, CURVED };

INLINE vector activate(vector value, int activation, real alpha, real beta)
{
#ifdef CURVE
    if (activation == CURVED) {
        const vector variable = value;
        CURVE
    }
#endif
    if (activation == IDENTITY)
        return value;
    if (activation == CLAMP)
        return limit(value, alpha, beta);
    if (activation == LEAKY)
        return value < 0 ? alpha * value : value;
    const vector gate = limit(alpha * value + beta, 0, 1);
    return activation == HARD_SWISH ? gate * value : gate;
}

INLINE void finish(vector sum, global real *target, global const real *residual, int has_residual,
                   int count, int activation, real alpha, real beta)
{
    if (has_residual)
        sum += load_lanes(residual, 1, count);
    store_lanes(activate(sum, activation, alpha, beta), target, 1, count);
}

// How many of a window's taps, the first of which is at `origin`, lie before `edge`.
INLINE int taps_before(int edge, int origin, int dilation, int taps)
{
    if (origin >= edge)
        return 0;
    return origin + (taps - 1) * dilation < edge ? taps : CEILING(edge - origin, dilation);
}

// The part of an output pixel's window that lies in the image, and where its tap (0, 0) would be.
#define LOCATE_WINDOW(pixel)                                                                    \
    const int line = (pixel) / out_width, image = line / out_height;                            \
    const int row = (line - image * out_height) * row_stride - top;                             \
    const int column = ((pixel) - line * out_width) * column_stride - left;                     \
    const int first_u = taps_before(0, row, row_dilation, window_height);                       \
    const int end_u = taps_before(height, row, row_dilation, window_height);                    \
    const int first_v = taps_before(0, column, column_dilation, window_width);                  \
    const int end_v = taps_before(width, column, column_dilation, window_width);                \
    const int corner = x_start + image * image_step + row * row_step + column * column_step
#define TAP(u, v) (corner + (u) * row_dilation * row_step + (v) * column_dilation * column_step)
