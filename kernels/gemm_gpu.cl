// Matrix products on a GPU, in the tiles of gpu_tiles.cl.

// One work-group for each tile of each product, all along dimension 0, the only one whose size
// no driver limits to 65535.
kernel WHOLE_GROUP void multiply_tiles(PRODUCT_PARAMETERS, int a_transposed, int b_transposed)
{
    local real4 a_slabs[2][TILE_DEPTH * PITCH(TILE_ROWS)];
    local real4 b_slabs[2][TILE_DEPTH * PITCH(TILE_COLUMNS)];

    const int across = CEILING(n, TILE_COLUMNS), down = CEILING(m, TILE_ROWS);
    const int tile = get_group_id(0), z = tile / across / down;
    const int top = tile / across % down * TILE_ROWS, left = tile % across * TILE_COLUMNS;
    const int x = get_local_id(0) % GROUP_COLUMNS, y = get_local_id(0) / GROUP_COLUMNS;
    a += pairs[2 * z] * m * k;
    b += pairs[2 * z + 1] * k * n;

    real4 sums[ITEM_ROWS][ITEM_COLUMNS / 4];
    UNROLLED for (int row = 0; row < ITEM_ROWS; row++)
        UNROLLED for (int q = 0; q < ITEM_COLUMNS / 4; q++)
            sums[row][q] = 0;

    real4 a_held[ITEM_QUADS(TILE_ROWS)], b_held[ITEM_QUADS(TILE_COLUMNS)];
    fetch_slab(a_held, TILE_ROWS, a, m, k, !a_transposed, top, 0);
    fetch_slab(b_held, TILE_COLUMNS, b, n, k, b_transposed, left, 0);

    for (int start = 0, side = 0; start < k; start += TILE_DEPTH, side ^= 1) {
        stage_slab(a_slabs[side], a_held, TILE_ROWS, !a_transposed);
        stage_slab(b_slabs[side], b_held, TILE_COLUMNS, b_transposed);
        barrier(CLK_LOCAL_MEM_FENCE);
        fetch_slab(a_held, TILE_ROWS, a, m, k, !a_transposed, top, start + TILE_DEPTH);
        fetch_slab(b_held, TILE_COLUMNS, b, n, k, b_transposed, left, start + TILE_DEPTH);
        multiply_slabs(sums, a_slabs[side], b_slabs[side], x, y);
    }

    UNROLLED for (int row = 0; row < ITEM_ROWS; row++)
        UNROLLED for (int q = 0; q < ITEM_COLUMNS / 4; q++) {
            const int i = top + (row / 4 * GROUP_ROWS + y) * 4 + row % 4;
            const int j = left + (q * GROUP_COLUMNS + x) * 4;
            if (i < m && j < n)
                store_quad(c + (z * m + i) * n + j, sums[row][q], n - j, (n & 3) == 0, accumulate);
        }
}

// For products that would leave most of a tile empty. A team of work-items sums each of the
// `total` elements of c, member t taking every `team`th p from t. Members are neighbours if
// `teams_adjacent`, which coalesces reads along p; otherwise neighbours take neighbouring elements.
// Matrix z * slices + s of c covers `slice_depth` values of p from s * slice_depth.
//
// Requires that `team` divides GROUP_SIZE.
kernel WHOLE_GROUP void multiply_thin(PRODUCT_PARAMETERS, int total, int slices, int slice_depth,
                                      int a_row_step, int a_k_step, int b_k_step,
                                      int b_column_step, int team, int teams_adjacent)
{
    local real parts[GROUP_SIZE];
    const int item = get_local_id(0), teams = GROUP_SIZE / team;
    const int member = teams_adjacent ? item % team : item / teams;
    const uint element = get_group_id(0) * teams + (teams_adjacent ? item / team : item % teams);

    real sum = 0;
    if (element < (uint)total) {
        const int w = element / n / m, i = element / n % m, j = element % n;
        const int z = w / slices, first = w % slices * slice_depth;
        const int depth = LESSER(slice_depth, k - first);
        a += pairs[2 * z] * m * k + i * a_row_step + first * a_k_step;
        b += pairs[2 * z + 1] * k * n + j * b_column_step + first * b_k_step;
        _Pragma("unroll 4") for (int p = member; p < depth; p += team)
            sum += a[p * a_k_step] * b[p * b_k_step];
    }
    parts[item] = sum;
    barrier(CLK_LOCAL_MEM_FENCE);

    if (member == 0 && element < (uint)total) {
        for (int other = 1; other < team; other++)
            sum += parts[item + other * (teams_adjacent ? 1 : teams)];
        c[element] = accumulate ? c[element] + sum : sum;
    }
}
