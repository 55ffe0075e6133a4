// y = an expression, element by element. The table's rows count through axes 3, 2 and 1 of
// tensor_operands.cl, and its columns through axis 0.

kernel void map(global ELEMENT *y, STEPS(y), OPERANDS int size_1, int size_2, TABLE_PARAMETERS)
{
    EACH_ROW(row) {
        const int outer = row / size_1, i3 = outer / size_2;
        const int i1 = row - outer * size_1, i2 = outer - i3 * size_2;
        EACH_VECTOR(i0) {
            const int count = columns - i0;
            EVALUATE
            WRITE(value, y);
        }
    }
}
