// Attention on a CPU, which never holds more than a block of the scores:
//
//     y(query, :) = sum over keys of softmax(EVALUATE of q(query, :) . k(key, :)) * v(key, :)
//
// A vector holds one number of each of WIDTH queries, so a softmax needs no sum across lanes, and
// keys and values are read where they lie. COLUMNS queries meet KEYS keys at a time:
//
//     scores[key][queries]  = sum over p of k(key, p) * queries[p][queries]
//     sums[p][queries]     += sum over keys of v(key, p) * exp(scores[key][queries] - largest)
//
// Whenever a query's largest score grows, what it has summed so far shrinks to match.
//
// In the axes of tensor_operands.cl, 2 and 3 tell the matrices apart. Axis 0 is that of the queries
// in q, y and the expression's operands, and of the keys in k and v. Axis 1 is that of the keys in
// the operands, and p in the others. The table is (matrices, queries), with a STRIDE of COLUMNS.

#define KEYS (8 * ROWS)

// c[row] = c[row] * factors + the sum over p of a[row * row_step + p * step] * b[p].
// Rows past `rows` repeat the last. Without factors, c is not read.
APART void multiply_tile(global const real *a, int row_step, int step, int rows,
                         const vector *restrict b, int length, vector *restrict c,
                         const vector *factors)
{
    vector sums[ROWS][VECTORS];
    global const real *starts[ROWS];
    UNROLLED for (int row = 0; row < ROWS; row++) {
        starts[row] = a + LESSER(row, rows - 1) * row_step;
        UNROLLED for (int v = 0; v < VECTORS; v++)
            sums[row][v] = factors ? c[row * VECTORS + v] * factors[v] : 0;
    }
    ptrdiff_t at = 0;
    ROLLED for (int p = 0; p < length; p++, at += step, b += VECTORS)
        UNROLLED for (int row = 0; row < ROWS; row++)
            UNROLLED for (int v = 0; v < VECTORS; v++)
                sums[row][v] += starts[row][at] * b[v];
    UNROLLED for (int row = 0; row < ROWS; row++)
        UNROLLED for (int v = 0; v < VECTORS; v++)
            c[row * VECTORS + v] = sums[row][v];
}

// exp() of a number that is not positive. It never gives a denormal, which some CPUs take long over.
INLINE vector decay(vector x)
{
    const real least = PRECISION == 32 ? -80 : -700;
    return step((vector)least, x) * exp(RAISED(x, (vector)least));
}

#define MATRIX(name) (name + name##_start + i3 * name##_3 + i2 * name##_2)

// With `zeroes_nan`, a query whose softmax is not a number gives zeros.
kernel void attend(global real *y, STEPS(y), global const real *q, STEPS(q), global const real *k,
                   STEPS(k), global const real *v, STEPS(v), OPERANDS int keys, int size_2,
                   int zeroes_nan, TABLE_PARAMETERS)
{
    vector queries[DEPTH * VECTORS], scores[KEYS * VECTORS];
    vector sums[CEILING(VALUE_DEPTH, ROWS) * ROWS * VECTORS];
    vector largest[VECTORS], totals[VECTORS], factors[VECTORS];
    EACH_ROW(matrix) {
        const int i3 = matrix / size_2, i2 = matrix - i3 * size_2;
        EACH_VECTOR(first) {
            // Lanes past the last query repeat it, which keeps their numbers ordinary.
            ROLLED for (int n = 0; n < COLUMNS; n++) {
                global const real *query = MATRIX(q) + LESSER(first + n, columns - 1) * q_0;
                _Pragma("unroll 8") for (int p = 0; p < DEPTH; p++)
                    ((real *)queries)[p * COLUMNS + n] = query[p * q_1];
            }
            // Rows lie far apart, so the hardware does not fetch the next matrix's by itself.
            ROLLED for (int n = first; n < LESSER(first + COLUMNS, columns); n++) {
                UNROLLED for (int p = 0; p < DEPTH; p += CACHE_LINE) {
                    PREFETCH(MATRIX(q) + q_2 + n * q_0 + p);
                    PREFETCH(MATRIX(k) + k_2 + n * k_0 + p);
                }
                UNROLLED for (int p = 0; p < VALUE_DEPTH; p += CACHE_LINE) {
                    PREFETCH(MATRIX(v) + v_2 + n * v_0 + p);
                    PREFETCH(MATRIX(y) + n * y_0 + p);
                }
            }
            ROLLED for (int n = 0; n < CEILING(VALUE_DEPTH, ROWS) * ROWS * VECTORS; n++)
                sums[n] = 0;
            UNROLLED for (int n = 0; n < VECTORS; n++) {
                largest[n] = -INFINITY;
                totals[n] = 0;
            }
            for (int start = 0; start < keys; start += KEYS) {
                const int block = LESSER(KEYS, keys - start);
                ROLLED for (int key = 0; key < block; key += ROWS)
                    multiply_tile(MATRIX(k) + (start + key) * k_0, k_0, k_1, block - key, queries,
                                  DEPTH, scores + key * VECTORS, 0);
                ROLLED for (int n = 0; n < VECTORS; n++) {
                    const int i0 = LESSER(first + n * WIDTH, columns - 1), count = columns - i0;
                    vector top = largest[n];
                    ROLLED for (int i1 = start; i1 < start + block; i1++) {
                        const vector variable = scores[(i1 - start) * VECTORS + n];
                        EVALUATE
                        scores[(i1 - start) * VECTORS + n] = value;
                        top = value > top ? value : top;
                    }
                    const vector base = top == -INFINITY ? 0 : top;
                    vector total = 0;
                    ROLLED for (int key = 0; key < block; key++)
                        total += scores[key * VECTORS + n] = decay(scores[key * VECTORS + n] - base);
                    factors[n] = decay(largest[n] - base);
                    totals[n] = totals[n] * factors[n] + total;
                    largest[n] = top;
                }
                ROLLED for (int p = 0; p < VALUE_DEPTH; p += ROWS)
                    multiply_tile(MATRIX(v) + start * v_0 + p * v_1, v_1, v_0, VALUE_DEPTH - p,
                                  scores, block, sums + p * VECTORS, factors);
            }
            ROLLED for (int n = 0; n < VECTORS; n++) {
                const vector inverse = 1 / totals[n];
                ROLLED for (int p = 0; p < VALUE_DEPTH; p++) {
                    const vector mean = sums[p * VECTORS + n] * inverse;
                    sums[p * VECTORS + n] = zeroes_nan ? (totals[n] > 0 ? mean : 0) : mean;
                }
            }
            ROLLED for (int n = 0; n < LESSER(COLUMNS, columns - first); n++) {
                global real *result = MATRIX(y) + (first + n) * y_0;
                _Pragma("unroll 8") for (int p = 0; p < VALUE_DEPTH; p++)
                    result[p * y_1] = ((const real *)sums)[p * COLUMNS + n];
            }
        }
    }
}
