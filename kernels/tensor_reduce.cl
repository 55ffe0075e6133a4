// y = the sum, maximum or the like of an expression along one axis, by the generated COMBINE.
// That axis has `length` elements, and is cut into slices of `each`, which each get a result: in y,
// its step is the one between slices. The table's rows count through the slices, and then through
// axes 3 and 2 of tensor_operands.cl.
//
// With ALONG, lanes run along the reduced axis, which is axis 0, and the table's columns are axis 1.
// Otherwise the reduced axis is axis 1, and the columns are axis 0.

kernel void reduce(global ELEMENT *y, STEPS(y), OPERANDS ELEMENT identity, ELEMENT divisor,
                   int length, int each, int size_2, int size_3, TABLE_PARAMETERS)
{
    EACH_ROW(row) {
        const int outer = row / size_2, slice = outer / size_3;
        const int i2 = row - outer * size_2, i3 = outer - slice * size_3;
        const int first = slice * each, end = first + LESSER(each, length - first);
        EACH_VECTOR(column) {
            RESULT total = identity;
#ifdef ALONG
            const int i1 = column;
            ELEMENT lanes[LANES], result = identity;
            int i0 = first;
            ROLLED for (; i0 + LANES <= end; i0 += LANES) {
                const int count = LANES;
                EVALUATE
                total = COMBINE(total, value);
            }
            STORE_ANY(total, lanes);
            ROLLED for (int lane = 0; lane < LANES; lane++)
                result = COMBINE_LANES(result, lanes[lane]);
            if (i0 < end) {
                const int count = end - i0;
                EVALUATE
                STORE_ANY(value, lanes);
                ROLLED for (int lane = 0; lane < count; lane++)
                    result = COMBINE_LANES(result, lanes[lane]);
            }
            i0 = slice;
            *AT(y) = FINAL(result);
#else
            const int i0 = column, count = columns - column;
            int i1 = first;
            ROLLED for (; i1 < end; i1++) {
                EVALUATE
                total = COMBINE(total, value);
            }
            i1 = slice;
            WRITE(FINAL(total), y);
#endif
        }
    }
}
