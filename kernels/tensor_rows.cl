// Work that goes through each row of a matrix of ELEMENT in order. The table is (rows, 1).

#define ROW_PARAMETERS global const ELEMENT *x, int x_start, int row_step, int step, int length

// y[row][n] = the sum of the row's elements up to and with n.
kernel void accumulate(ROW_PARAMETERS, global ELEMENT *y, TABLE_PARAMETERS)
{
    EACH_ROW(row) {
        ELEMENT total = 0;
        ROLLED for (int n = 0; n < length; n++)
            y[row * length + n] = total += x[x_start + row * row_step + n * step];
    }
}

// Whether element i comes before element j. NaN is the largest, and ties go by position.
INLINE bool precedes(global const ELEMENT *row, int step, int is_largest, int i, int j)
{
    const ELEMENT a = row[(is_largest ? i : j) * step], b = row[(is_largest ? j : i) * step];
    if (a == b || (a != a && b != b))
        return i < j;
    return a > b || a != a;
}

// Puts `index` at `place` or below it, in a heap whose root comes after all its other elements.
INLINE void sift(global const ELEMENT *row, int step, int is_largest, global int *heap, int size,
                 int place, int index)
{
    while (place < size / 2) {
        int child = 2 * place + 1;
        if (child + 1 < size && precedes(row, step, is_largest, heap[child], heap[child + 1]))
            child++;
        if (precedes(row, step, is_largest, heap[child], index))
            break;
        heap[place] = heap[child];
        place = child;
    }
    heap[place] = index;
}

// y[row] = the positions of the row's k largest or smallest elements, in order.
kernel void top_k(ROW_PARAMETERS, global int *y, int k, int is_largest, TABLE_PARAMETERS)
{
    EACH_ROW(row) {
        global const ELEMENT *own = x + x_start + row * row_step;
        global int *heap = y + row * k;
        ROLLED for (int n = k - 1; n >= 0; n--)
            sift(own, step, is_largest, heap, k, n, n);
        ROLLED for (int n = k; n < length; n++)
            if (precedes(own, step, is_largest, n, heap[0]))
                sift(own, step, is_largest, heap, k, 0, n);
        ROLLED for (int size = k - 1; size > 0; size--) {
            const int last = heap[size];
            heap[size] = heap[0];
            sift(own, step, is_largest, heap, size, 0, last);
        }
    }
}
