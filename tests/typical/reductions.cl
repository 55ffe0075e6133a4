#define BINS 16

__kernel void sum_tree(__global const float *in, __global float *out, __local float *part, uint n)
{
    uint tid = get_local_id(0);
    uint i = get_group_id(0) * (get_local_size(0) * 2) + tid;
    part[tid] = (i < n) ? in[i] : 0;
    if (i + get_local_size(0) < n)
        part[tid] += in[i + get_local_size(0)];
    barrier(CLK_LOCAL_MEM_FENCE);
    for (uint s = get_local_size(0) / 2; s > 0; s >>= 1) {
        if (tid < s) part[tid] += part[tid + s];
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    if (tid == 0) out[get_group_id(0)] = part[0];
}

kernel void dot_grid_stride(global const float *a, global const float *b, global float *out, int n)
{
    int i = get_global_id(0);
    float sum = 0;
    while (i < n) {
        sum += a[i] * b[i];
        i += get_global_size(0);
    }
    out[get_global_id(0)] = sum;
}

kernel void argmax_chunks(global const float *in, global int *where, int n)
{
    const int chunk = (n + get_global_size(0) - 1) / get_global_size(0);
    const int first = get_global_id(0) * chunk, last = min(first + chunk, n);
    float best = -INFINITY;
    int found = -1;
    for (int i = first; i < last; i++)
        if (in[i] > best) { best = in[i]; found = i; }
    where[get_global_id(0)] = found;
}

kernel void column_sums(global const float *in, global float *out, uint rows, uint columns)
{
    const uint column = get_global_id(0);
    float sum = 0;
    for (uint row = rows; row-- > 0;)
        sum += in[row * columns + column];
    out[column] = sum;
}

kernel void scan_blocks(global const int *in, global int *out, global int *totals, local int *part)
{
    const int me = get_local_id(0), n = get_local_size(0);
    event_t copied = async_work_group_copy(part, in + get_group_id(0) * n, n, 0);
    wait_group_events(1, &copied);
    for (int step = 1; step < n; step *= 2) {
        int before = me >= step ? part[me - step] : 0;
        barrier(CLK_LOCAL_MEM_FENCE);
        part[me] += before;
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    out[get_global_id(0)] = part[me];
    if (me == n - 1) totals[get_group_id(0)] = part[me];
}

kernel void softmax_rows(global const float *in, global float *out, int n)
{
    in += get_global_id(0) * n;
    out += get_global_id(0) * n;
    float top = in[0], total = 0;
    for (int i = 1; i < n; i++) top = fmax(top, in[i]);
    for (int i = 0; i < n; i++) total += out[i] = exp(in[i] - top);
    for (int i = 0; i != n; i++) out[i] /= total;
}

kernel void histogram(global const uchar *in, int n, global uint *counts)
{
    int i = get_global_id(0);
    if (i < n) atomic_inc(&counts[in[i]]);
}

kernel void histogram_local(global const uchar *in, int n, volatile global uint *counts)
{
    local uint bins[BINS];
    for (int b = get_local_id(0); b < BINS; b += get_local_size(0)) bins[b] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (size_t i = get_global_id(0); i < n; i += get_global_size(0))
        atomic_inc(bins + in[i] % BINS);
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int b = get_local_id(0); b < BINS; b += get_local_size(0))
        atomic_add(counts + b, bins[b]);
}
