#define TS 4
#define A(i, j) a[(i) + (j) * lda]

__kernel void axpy(const int n, const float alpha, __global const float *x, __global float *y)
{
    int i = get_global_id(0);
    if (i < n)
        y[i] += alpha * x[i];
}

kernel void axpy_float4(float alpha, global const float4 *restrict x, global float4 *restrict y)
{
    const size_t i = get_global_id(0);
    y[i] = alpha * x[i] + y[i];
}

kernel void axpy_vload4(uint n, float alpha, global const float *x, global float *y)
{
    uint i = get_global_id(0);
    if (4 * i + 3 < n) {
        vstore4(alpha * vload4(i, x) + vload4(i, y), i, y);
    } else {
        for (uint j = 4 * i; j < n; ++j)
            y[j] += alpha * x[j];
    }
}

kernel void copy_strided(int n, global const float *x, int offx, int incx, global float *y, int incy)
{
    x += offx;
    for (int i = get_global_id(0); i < n; i += get_global_size(0))
        y[i * incy] = x[i * incx];
}

float dot_row(global const float *p, global const float *q, int count)
{
    global const float *end = p + count;
    float sum = 0.0f;
    while (p < end)
        sum += *p++ * *q++;
    return sum;
}

kernel void gemv(int m, int n, global const float *a, global const float *x, global float *y)
{
    const int row = get_global_id(0);
    if (row >= m) return;
    y[row] = dot_row(&a[row * n], x, n);
}

kernel void gemv_transposed(int m, int n, global const float *a, global const float *x,
                            global float *y)
{
    const int col = get_global_id(0);
    if (col >= n) return;
    global const float *p = a + col;
    y[col] = 0;
    for (int row = 0; row < m; row++, p += n)
        y[col] += *p * x[row];
}

// Column-major, as in the reference BLAS.
__kernel void gemm_naive(int m, int n, int k, __global const float *a, int lda,
                         __global const float *b, int ldb, float beta, __global float *c, int ldc)
{
    int i = get_global_id(0), j = get_global_id(1);
    if (i >= m || j >= n)
        return;
    float acc = 0.0f;
    for (int l = 0; l < k; l++)
        acc += A(i, l) * b[l + j * ldb];
    c[i + j * ldc] = beta == 0.0f ? acc : acc + beta * c[i + j * ldc];
}

__kernel void gemm_tiled(const int M, const int N, const int K, const __global float *a,
                         const __global float *b, __global float *c)
{
    __local float Asub[TS][TS];
    __local float Bsub[TS][TS];
    const int tx = get_local_id(0), ty = get_local_id(1);
    const int col = TS * get_group_id(0) + tx;
    const int row = TS * get_group_id(1) + ty;
    float acc = 0.0f;
    for (int t = 0; t < (K + TS - 1) / TS; t++) {
        Asub[ty][tx] = (row < M && t * TS + tx < K) ? a[row * K + t * TS + tx] : 0.0f;
        if (t * TS + ty < K && col < N)
            Bsub[ty][tx] = b[(t * TS + ty) * N + col];
        else
            Bsub[ty][tx] = 0.0f;
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int k = 0; k < TS; k++)
            acc += Asub[ty][k] * Bsub[k][tx];
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    if (row < M && col < N)
        c[row * N + col] = acc;
}

kernel void transpose(global float *out, global const float *in)
{
    size_t i = get_global_id(0), j = get_global_id(1);
    out[i * get_global_size(1) + j] = in[j * get_global_size(0) + i];
}

__kernel void transpose_tiled(__global float *out, __global float *in, int width, int height,
                              __local float *block)
{
    unsigned int xIndex = get_global_id(0);
    unsigned int yIndex = get_global_id(1);
    if ((xIndex < width) && (yIndex < height))
        block[get_local_id(1) * (TS + 1) + get_local_id(0)] = in[yIndex * width + xIndex];
    barrier(CLK_LOCAL_MEM_FENCE);
    xIndex = get_group_id(1) * TS + get_local_id(0);
    yIndex = get_group_id(0) * TS + get_local_id(1);
    if ((xIndex < height) && (yIndex < width))
        out[yIndex * height + xIndex] = block[get_local_id(0) * (TS + 1) + get_local_id(1)];
}

kernel void triangular(int n, global const float *a, global const float *x, global float *y)
{
    int i = get_global_id(0);
    float sum = 0;
    for (int j = 0; j <= i; j++)
        sum += a[i * n + j] * x[j];
    y[i] = sum;
}
