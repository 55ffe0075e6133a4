// A product with few results and a long k has too little parallel work, so its kernel cuts k into
// slices and writes a matrix for each. This adds them up:
//
//     c[z * size + e] (+)= sum over s < slices of parts[(z * slices + s) * size + e]
//
//     parts:  | z=0 s=0 | z=0 s=1 | ... | z=1 s=0 | ...      `size` elements each
//
// One work-item for each of the `total` elements of c.

kernel void sum_slices(global const real *restrict parts, global real *restrict c, int size,
                       int slices, int total, int accumulate)
{
    if (get_global_id(0) >= (uint)total)
        return;
    const int index = get_global_id(0);
    parts += index / size * slices * size + index % size;
    real sum = 0;
    ROLLED for (int slice = 0; slice < slices; slice++)
        sum += parts[slice * size];
    c[index] = accumulate ? c[index] + sum : sum;
}
