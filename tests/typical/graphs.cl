kernel void spmv_csr(int rows, global const int *starts, global const int *columns,
                     global const float *values, global const float *x, global float *y)
{
    int row = get_global_id(0);
    if (row < rows) {
        float sum = 0;
        for (int e = starts[row]; e < starts[row + 1]; e++)
            sum += values[e] * x[columns[e]];
        y[row] = sum;
    }
}

kernel void bfs_level(global const int *starts, global const int *columns, global const int *level,
                      global int *next, global int *changed, int depth)
{
    int v = get_global_id(0);
    if (level[v] != depth) return;
    for (int e = starts[v], end = starts[v + 1]; e != end; ++e) {
        int w = columns[e];
        if (level[w] < 0) {
            next[w] = depth + 1;
            *changed = 1;
        }
    }
}

kernel void floyd_warshall(global const uint *before, global uint *after, uint n, uint k)
{
    uint i = get_global_id(1), j = get_global_id(0);
    after[i * n + j] = min(before[i * n + j], before[i * n + k] + before[k * n + j]);
}
