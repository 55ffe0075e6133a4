// y = activate(a OPERATION b), element by element. Each has a step of its own along each of four
// axes, so this also copies, broadcasts, slices and permutes. The table's rows count through
// axes 3, 2 and 1, and its columns through axis 0.

// As in master/ops/tensor/maps.py. AFFINE is a * b + c, where c lies `shift` elements after b.
enum { COPY, ADD, SUBTRACT, MULTIPLY, DIVIDE, SLOPE, AFFINE };

#define STEPS(name) int name##_start, int name##_0, int name##_1, int name##_2, int name##_3
#define ROW_OF(name) (name + name##_start + i1 * name##_1 + i2 * name##_2 + i3 * name##_3)

kernel void map(global real *y, STEPS(y), global const real *a, STEPS(a), global const real *b,
                STEPS(b), int size_1, int size_2, int operation, int shift, int activation,
                real alpha, real beta, TABLE_PARAMETERS)
{
    EACH_ROW(row) {
        const int outer = row / size_1, i3 = outer / size_2;
        const int i1 = row - outer * size_1, i2 = outer - i3 * size_2;
        global const real *a_row = ROW_OF(a), *b_row = ROW_OF(b);
        global real *y_row = ROW_OF(y);
        EACH_VECTOR(column) {
            const int count = columns - column;
            vector value = load_lanes(a_row + column * a_0, a_0, count);
            if (operation != COPY) {
                const vector other = load_lanes(b_row + column * b_0, b_0, count);
                if (operation == AFFINE)
                    value = value * other + load_lanes(b_row + column * b_0 + shift, b_0, count);
                else if (operation == ADD)
                    value += other;
                else if (operation == SUBTRACT)
                    value -= other;
                else if (operation == MULTIPLY)
                    value *= other;
                else if (operation == DIVIDE)
                    value /= other;
                else
                    value = value < 0 ? value * other : value;
            }
            store_lanes(activate(value, activation, alpha, beta), y_row + column * y_0, y_0, count);
        }
    }
}
