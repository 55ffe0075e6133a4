// The `pairs` of gemm_common.cl for two stacks of one length. The table is (products, 1).
kernel void pair_up(global int *pairs, TABLE_PARAMETERS)
{
    EACH_ROW(z) {
        pairs[2 * z] = pairs[2 * z + 1] = z;
    }
}
