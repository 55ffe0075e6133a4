// What the two programs for matrix products on a CPU share.

#ifndef DEPTH
#define DEPTH 512
#endif

// Stores, or adds, the top left corner of `sums`, whose rows are `pitch` vectors apart.
APART void write_corner(global real *c, int n, const vector *sums, int pitch, int rows,
                        int columns, bool add)
{
    ROLLED for (int row = 0; row < rows; row++) {
        global real *target = c + row * n;
        const vector *source = sums + row * pitch;
        int column = 0;
        ROLLED for (; column + WIDTH <= columns; column += WIDTH) {
            const vector sum = source[column / WIDTH];
            STORE(add ? LOAD(target + column) + sum : sum, target + column);
        }
        ROLLED for (; column < columns; column++) {
            const real sum = ((const real *)source)[column];
            target[column] = add ? target[column] + sum : sum;
        }
    }
}
